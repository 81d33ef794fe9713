"""The pages' routes. Cancelling, deleting and uploading have none: the scripts call the API for those."""

from emserve_service.dashboard.routes import datasets, fits, new_fit, public

routers = [public.router, new_fit.router, fits.router, datasets.router]  # /fits/new before /fits/{fit_id}
