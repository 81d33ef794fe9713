"""A digest of a table's names and values, which does not depend on the file that they came from."""

import hashlib
import json
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from emserve.tables.cells import one_array
from emserve.tables.columns import ColumnType
from emserve.tables.dates import TIMESTAMP
from emserve.tables.table import Table


def content_hash(table: Table) -> str:
    """SHA-256, in hexadecimal. The table is read a batch at a time, and the batches' sizes do not count."""
    columns = table.columns
    digests = [[hashlib.sha256() for _ in range(3)] for _ in columns]
    for batch in table.batches(table.names):
        for column, cells, own in zip(columns, batch.columns, digests, strict=True):
            for digest, part in zip(own, _parts(one_array(cells), column.type), strict=False):
                digest.update(part)
    described = [
        [c.name, c.type, c.stray and [c.stray.row, c.stray.value], *(digest.hexdigest() for digest in own)]
        for c, own in zip(columns, digests, strict=True)
    ]
    return hashlib.sha256(json.dumps(described).encode()).hexdigest()


def _parts(cells: pa.Array, kind: ColumnType) -> Iterator[bytes]:
    """Which cells are missing, then the others in one form for each type: 3 is 3.0, and a day its midnight."""
    yield cells.is_null().to_numpy(zero_copy_only=False).tobytes()
    cells = cells.drop_null()
    if kind == "text":
        yield pc.binary_length(cells).to_numpy().astype("<i8").tobytes()
        yield pc.binary_join(pa.ListArray.from_arrays([0, len(cells)], cells), "")[0].as_py().encode()
    elif kind == "number":
        yield (np.asarray(cells, "<f8") + 0.0).tobytes()  # −0 + 0 = 0
    else:
        cells = cells.cast(TIMESTAMP) if kind == "datetime" else cells
        yield np.asarray(cells.cast(pa.int64()), "<i8").tobytes()
