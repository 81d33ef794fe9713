import pytest

from tests.service.helpers import FAITHFUL, endless_request, quick_request, wait_for_iterations


@pytest.fixture
def api(embedded_service):
    """For behaviour that does not depend on the database."""
    return embedded_service


@pytest.fixture(scope="session")
def geyser(embedded_service):
    """A succeeded fit on `api`, which no test changes."""
    dataset = embedded_service.upload(FAITHFUL)
    return embedded_service.fit(quick_request(data={"dataset_id": dataset["id"]}))


@pytest.fixture(scope="session")
def sweep(embedded_service, geyser):
    """A succeeded fit on `api` with candidates of 1, 2 and 3 components."""
    model = {"n_components": [1, 2, 3], "covariance": "full"}
    return embedded_service.fit({"data": {"dataset_id": geyser["dataset_id"]}, "model": model})


@pytest.fixture
def running(service):
    """The id of a fit on `service` that has a trace and would go on for minutes."""
    fit_id = service.submit(endless_request())
    try:
        wait_for_iterations(service, fit_id)
        yield fit_id
    finally:
        service.http.delete(f"/v1/fits/{fit_id}")
