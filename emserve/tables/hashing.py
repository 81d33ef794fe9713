"""A digest of a table's names and values, which does not depend on the file that they came from."""

import hashlib
import json
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from emserve.tables.cells import is_numeric, is_time, one_array
from emserve.tables.columns import Column
from emserve.tables.dates import TIMESTAMP
from emserve.tables.numbers import EXACT_INTEGERS


class ContentHash:
    """SHA-256 of typed rows that come in batches, whose sizes do not count."""

    def __init__(self, n_columns: int) -> None:
        self._digests = [[hashlib.sha256() for _ in range(3)] for _ in range(n_columns)]

    def add(self, batch: pa.Table) -> None:
        for cells, digests in zip(batch.columns, self._digests, strict=True):
            for digest, content in zip(digests, _canonical_bytes(one_array(cells)), strict=False):
                digest.update(content)

    def hexdigest(self, columns: Sequence[Column]) -> str:
        described = [
            [c.name, c.type, c.stray and [c.stray.row, c.stray.value], *(d.hexdigest() for d in digests)]
            for c, digests in zip(columns, self._digests, strict=True)
        ]
        return hashlib.sha256(json.dumps(described).encode()).hexdigest()


def _canonical_bytes(cells: pa.Array) -> Iterator[bytes]:
    """Which cells are missing, then the others in one form for each type: 3 is 3.0, and a day its midnight."""
    yield cells.is_null().to_numpy(zero_copy_only=False).tobytes()
    cells = cells.drop_null()
    if cells.type == pa.string():
        yield pc.binary_length(cells).to_numpy().astype("<i8").tobytes()
        yield pc.binary_join(pa.ListArray.from_arrays([0, len(cells)], cells), "")[0].as_py().encode()
    elif is_numeric(cells.type):
        values = cells.to_numpy()
        floats = np.add(values, 0.0, dtype="<f8")  # −0 + 0 = 0
        yield floats.tobytes()
        if values.dtype.kind == "i":
            yield values[np.abs(floats) >= EXACT_INTEGERS].astype("<i8").tobytes()
    else:
        cells = cells.cast(TIMESTAMP) if is_time(cells.type) else cells
        yield np.asarray(cells.cast(pa.int64()), "<i8").tobytes()
