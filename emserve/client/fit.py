"""A fit: its state, its result and how it got there."""

import math
import time
from collections.abc import Sequence
from typing import Any, Self

import pyarrow as pa

from emserve.client.connection import Connection
from emserve.client.dataset import Dataset, discard, notices
from emserve.client.model import kept_names
from emserve.client.progress import progress_report
from emserve.client.remote import RemoteModel
from emserve.client.table import Table, with_arrays
from emserve.errors import Conflict, FitFailed, Notice, Unavailable

UNFINISHED = ("queued", "running")
REDRAW_SECONDS, HOLD_SECONDS = 0.25, 20.0
FLOAT, INTEGER = pa.float64(), pa.int64()
TRACE = pa.schema(
    {"run": INTEGER, "iteration": INTEGER, "step": pa.string()}
    | dict.fromkeys(
        ["elapsed_seconds", "expected_log_joint", "entropy", "elbo", "log_likelihood", "kl"], FLOAT
    )
)
RUNS = pa.schema(
    {"run": INTEGER, "candidate": INTEGER, "initial_log_likelihood": FLOAT, "log_likelihood": FLOAT}
    | {"n_iterations": INTEGER, "stop_reason": pa.string()}
)
CHOICES = {"n_components": INTEGER, "covariance": pa.string()}
FIGURES = {"log_likelihood": FLOAT, "n_parameters": INTEGER, "aic": FLOAT, "bic": FLOAT, "icl": FLOAT}
WARNINGS = pa.list_(pa.struct({"code": pa.string(), "detail": pa.string()}))


class Fit(RemoteModel):
    """A fit as it was when last read. `refresh` and `wait` read it again."""

    def __init__(
        self, connection: Connection, document: dict[str, Any], upload: Dataset | None = None
    ) -> None:
        """`upload` was made for this fit alone."""
        super().__init__(connection, document["id"])
        self.id: str = document["id"]
        self.document = document
        self._upload = upload

    def __repr__(self) -> str:
        return f"<Fit {self.id}: {self.document['model']['family']}, {self.status}>"

    @property
    def status(self) -> str:
        return self.document["status"]

    @property
    def url(self) -> str:
        """Its page on the dashboard."""
        return f"{self._connection.url}/fits/{self.id}"

    @property
    def warnings(self) -> list[Notice]:
        return notices(self.document["warnings"])

    @property
    def result(self) -> dict[str, Any]:
        """The winning model and its figures, as plain JSON values. Raises unless the fit has succeeded."""
        if self.status in UNFINISHED and self.refresh().status in UNFINISHED:
            raise Conflict("fit_not_succeeded", f"Fit {self.id} is still {self.status}. Call wait() first.")
        self._raise_unless_succeeded()
        return self.document["result"]

    @property
    def standard_errors(self) -> dict[str, Any] | None:
        """Shaped like `parameters`, if the fit had `bootstrap` among its options."""
        return with_arrays(self._whole_result().get("standard_errors"))

    @property
    def intervals(self) -> dict[str, Any] | None:
        """The same, with a last axis of [lower, upper] for 95% intervals."""
        return with_arrays(self._whole_result().get("intervals"))

    def refresh(self) -> Self:
        self.document = self._connection.call("GET", self._path)
        return self

    def wait(self, timeout: float | None = None, *, progress: bool | None = None) -> Self:
        """Return once the fit has succeeded, or raise FitFailed. After a TimeoutError the fit goes on.

        By default a progress bar shows if standard error is a terminal or a notebook.
        """
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        with progress_report(progress if self.status in UNFINISHED else False) as report:
            hold = min(REDRAW_SECONDS if report else HOLD_SECONDS, self._connection.timeout / 2)
            while self.status in UNFINISHED:
                if report:
                    report(self.document["progress"])
                self._hold(hold, deadline)
                if self.status in UNFINISHED and time.monotonic() >= deadline:
                    raise TimeoutError(
                        f"Fit {self.id} is still {self.status} after {timeout:g} s, and goes on."
                    )
        self._raise_unless_succeeded()
        return self

    def cancel(self) -> Self:
        """Does nothing to a finished fit."""
        self.document = self._connection.call("POST", f"{self._path}/cancel")
        return self

    def delete(self) -> None:
        """Also deletes the data set, if `Client.fit` uploaded it in making this object."""
        self._connection.send("DELETE", self._path)
        if self._upload:
            discard(self._upload)

    def predictions(self, *, keep: str | Sequence[str] = (), candidate: int | None = None) -> Table:
        """As `predict`, for the training rows."""
        keep = kept_names(keep)
        return Table(*RemoteModel(self._connection, self.id, candidate)._predict(None, keep, None), len(keep))

    def trace(self, run: int | None = None) -> Table:
        """Each iteration of the winning run (before there is one, of the leading run), or of `run`."""
        rows = list(self._connection.items(f"{self._path}/iterations", run=run))
        return Table(pa.Table.from_pylist(rows, TRACE), self.id)

    def runs(self) -> Table:
        """The starts that have a trace."""
        return Table(pa.Table.from_pylist(list(self._connection.items(f"{self._path}/runs")), RUNS), self.id)

    def candidates(self) -> Table:
        """Every model that was tried."""
        rows = [row["model"] | row for row in self._connection.items(f"{self._path}/candidates")]
        choices = {name: kind for name, kind in CHOICES.items() if name in self.document["model"]}
        fields = {"candidate": INTEGER, **choices, **FIGURES, "selected": pa.bool_(), "warnings": WARNINGS}
        return Table(pa.Table.from_pylist(rows, pa.schema(fields)), self.id)

    def _input_columns(self) -> list[str]:
        return self.result["model"].get("columns") or super()._input_columns()

    def _parameters(self) -> dict[str, Any]:
        return self._whole_result()["parameters"]

    def _whole_result(self) -> dict[str, Any]:
        if not self.result.get("parameters"):  # lists leave them out
            self.refresh()
        return self.result

    def _hold(self, seconds: float, deadline: float) -> None:
        """A fit outlives a restart of the service, so waiting does too, for as long as the client's timeout."""
        patience = min(time.monotonic() + seconds + self._connection.timeout, deadline)
        while True:
            query = {"wait": round(max(min(seconds, deadline - time.monotonic()), 0), 3)}
            try:
                self.document = self._connection.call("GET", self._path, query=query)
                return
            except Unavailable:
                if time.monotonic() >= patience:
                    raise
                time.sleep(REDRAW_SECONDS)

    def _raise_unless_succeeded(self) -> None:
        if self.status == "cancelled":
            raise FitFailed("cancelled", f"Fit {self.id} was cancelled.")
        if self.status == "failed":
            error = self.document["error"]
            raise FitFailed(error["code"], f"Fit {self.id} failed. {error['detail']}")
