"""One folder for each family, under its API name: `spec.py` is the request, and `model.py` the mathematics."""
