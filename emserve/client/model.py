"""What a fitted model can do, whether a service holds it or a file."""

import io
import json
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, Unpack

import pyarrow as pa

from emserve.client.payload import Data, FileOptions, Payload, payload_of
from emserve.client.table import Table, read_parquet, table_of_rows, with_arrays
from emserve.errors import InvalidRequest, Notice


class Model(ABC):
    """A fitted model: a `Fit`, a `LocalFit`, or what `Client.model` or `emserve.load` gives.

    For sequence families, `resume=True` says that the rows follow the end of the training sequence of
    their name, and False that they start afresh. It is the API's `continue`.
    """

    @property
    def parameters(self) -> dict[str, Any]:
        """The family's parameters, with arrays for lists of numbers."""
        return with_arrays(self._parameters())

    def predict(
        self,
        data: Data,
        *,
        keep: str | Sequence[str] = (),
        resume: bool | None = None,
        **file_options: Unpack[FileOptions],
    ) -> Table:
        """Score rows, in their order. `keep` carries input columns through."""
        keep = kept_names(keep)
        with self._payload(data, file_options, keep) as payload:
            cells, fit_id, warnings = self._predict(payload, keep, resume)
        return Table(cells, fit_id, warnings, len(keep))

    def impute(self, data: Data, *, resume: bool | None = None, **file_options: Unpack[FileOptions]) -> Table:
        """The same rows, with their missing cells filled by the model."""
        with self._payload(data, file_options) as payload:
            return table_of_rows(self._impute(payload, resume))

    def sample(self, n: int, *, seed: int = 0) -> Table:
        """Draw `n` new rows."""
        return table_of_rows(self._sample(n, seed))

    def forecast(
        self,
        steps: int,
        data: Data | None = None,
        *,
        coverage: float = 0.95,
        resume: bool | None = None,
        **file_options: Unpack[FileOptions],
    ) -> dict[str, Any]:
        """The steps after the training data, or after `data`.

        Each of `["sequences"]` has `mean`, `lower` and `upper`, as arrays [steps, columns].
        """
        if data is None:
            reply = self._forecast(steps, None, resume, coverage)
        else:
            with self._payload(data, file_options) as payload:
                reply = self._forecast(steps, payload, resume, coverage)
        return reply | {"sequences": with_arrays(reply["sequences"])}

    def export(self, path: str | os.PathLike[str]) -> Path:
        """Write the one file that `emserve.load` needs."""
        document, path = self._export(), Path(path).expanduser()
        with replacing(path) as draft:
            draft.write_text(json.dumps(document))
        return path

    @abstractmethod
    def summary(self) -> dict[str, Any]:
        """Each component's size, certainty and typical values, and the family's own tables."""

    @contextmanager
    def _payload(self, data: Data, options: FileOptions, keep: Sequence[str] = ()) -> Iterator[Payload]:
        try:
            with payload_of(
                data, options, may_inline=True, keep=keep, default_names=self._input_columns
            ) as payload:
                yield payload
        except InvalidRequest as error:
            if error.code == "continue_required":
                error.add_note("In Python that is resume=True or resume=False.")
            raise

    def _predict(
        self, payload: Payload | None, keep: list[str], resume: bool | None
    ) -> tuple[pa.Table, str | None, list[Notice]]:
        fit_id, warnings = self._write_predictions(sink := io.BytesIO(), payload, keep, resume)
        return read_parquet(sink.getbuffer()), fit_id, warnings

    @abstractmethod
    def _input_columns(self) -> list[str]: ...

    @abstractmethod
    def _parameters(self) -> dict[str, Any]: ...

    @abstractmethod
    def _export(self) -> dict[str, Any]: ...

    @abstractmethod
    def _write_predictions(
        self, sink: IO[bytes], payload: Payload | None, keep: list[str], resume: bool | None
    ) -> tuple[str | None, list[Notice]]:
        """As Parquet; with no payload, of the training rows. Gives the fit that answered, and the warnings."""

    @abstractmethod
    def _impute(self, payload: Payload, resume: bool | None) -> dict[str, Any]: ...

    @abstractmethod
    def _sample(self, n: int, seed: int) -> dict[str, Any]: ...

    @abstractmethod
    def _forecast(
        self, steps: int, payload: Payload | None, resume: bool | None, coverage: float
    ) -> dict[str, Any]: ...


def kept_names(keep: str | Sequence[str]) -> list[str]:
    return [keep] if isinstance(keep, str) else list(dict.fromkeys(keep))


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A draft that takes the place of `path` once it is whole, so no reader sees half a file."""
    if path.exists() and not path.is_file():  # a device or a pipe must stay one
        yield path
        return
    path = path.resolve()
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        yield draft
        draft.replace(path)
    except OSError as error:
        if error.filename == str(draft):
            error.filename = str(path)
        raise
    finally:
        draft.unlink(missing_ok=True)
