"""Parts, read in their order as one table."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import accumulate, chain

import numpy as np
import pyarrow as pa

from emserve.errors import InvalidRequest
from emserve.limits import Limits
from emserve.row_groups import row_group_rows
from emserve.tables.cells import is_numeric, is_time
from emserve.tables.columns import Column, quoted
from emserve.tables.dates import TIMESTAMP
from emserve.tables.parts.in_place import InPlaceRows
from emserve.tables.parts.part import Part
from emserve.tables.parts.sources import Sources
from emserve.tables.profile import CELL_TYPES
from emserve.tables.storage import Storage
from emserve.tables.stored import StoredTable, rows_at, store_sample
from emserve.tables.table import SampleDraw


def common_types(parts: Iterable[Part]) -> dict[str, pa.DataType]:
    """Columns come in the order in which they first appear. A part in which one has no value has no say."""
    types: dict[str, pa.DataType | None] = {}
    first_holders: dict[str, Part] = {}
    for part in parts:
        for name, key in part.types.items():
            before = types.setdefault(name, None)
            if key is None or before == (kind := CELL_TYPES[key]):
                continue
            first_holders.setdefault(name, part)
            if before is None:
                types[name] = kind
            elif is_numeric(before) and is_numeric(kind):
                types[name] = pa.float64()
            elif is_time(before) and is_time(kind):
                types[name] = TIMESTAMP
            else:
                raise InvalidRequest(
                    "parts_differ",
                    f"Column {quoted(name)} holds {_content(before)} in {first_holders[name].label}, and "
                    f"{_content(kind)} in {part.label}. Give it one type, as by uploading with text={name[:60]}.",
                )
    return {name: pa.float64() if kind is None else kind for name, kind in types.items()}


def _content(kind: pa.DataType) -> str:
    if is_numeric(kind) or is_time(kind):
        return "dates" if is_time(kind) else "numbers"
    return "text" if kind == pa.string() else "booleans"


def unprofiled_columns(names: Iterable[str]) -> list[Column]:
    """Reading cells needs only their columns' names."""
    return [Column(name=name, type="text", kind="nominal") for name in names]


class PartsTable(StoredTable):
    """Only its sample is stored under its own key."""

    def __init__(
        self,
        storage: Storage,
        key: str,
        columns: list[Column],
        parts: list[Part],
        sources: Sources,
        limits: Limits,
    ) -> None:
        self._parts = parts
        self._part_edges = list(accumulate((part.n_rows for part in parts), initial=0))
        self._types = common_types(parts)
        super().__init__(storage, key, self._part_edges[-1], columns)

        @lru_cache(maxsize=3)
        def rows_of(number: int) -> StoredTable | InPlaceRows:
            part = parts[number]
            if part.in_place:
                return InPlaceRows(sources, part, limits)
            return StoredTable(storage, part.id, part.n_rows, unprofiled_columns(part.types))

        self._rows_of = rows_of

    def read(self, names: Sequence[str], start: int = 0, stop: int | None = None) -> pa.Table:
        start, stop, _ = slice(start, stop).indices(self.n_rows)
        own = self._own_names(names)
        if stop <= start or not names:
            return self._conformed(_no_columns(max(stop - start, 0)), names)
        pieces = []
        while start < stop:
            number = bisect_right(self._part_edges, start) - 1
            first = self._part_edges[number]
            end = min(stop, self._part_edges[number + 1])
            held = self._held(number, own)
            rows = (
                self._rows_of(number).read(held, start - first, end - first)
                if held
                else _no_columns(end - start)
            )
            pieces.append(self._conformed(rows, names))
            start = end
        return pa.concat_tables(pieces)

    def row_groups(self, names: Sequence[str], first_part: int = 0) -> Iterator[pa.Table]:
        own = self._own_names(names)
        size = row_group_rows(len(self.names))
        for number, part in enumerate(self._parts[first_part:], first_part):
            blanks = (_no_columns(min(size, part.n_rows - start)) for start in range(0, part.n_rows, size))
            held = self._held(number, own)
            for rows in self._rows_of(number).row_groups(held) if held else blanks:
                yield self._conformed(rows, names)

    def part_hashes(self) -> list[str]:
        return [part.content_hash for part in self._parts]

    def store_sample(self, beginning: StoredTable | None) -> None:
        """The sample that an upload of the same rows would have.

        `beginning` has the rows of some first parts, which are then not read: its sample holds all that is needed.
        """
        earlier = beginning.sample_draw() if beginning else SampleDraw()
        draw = earlier.extended(self.n_rows)
        n_earlier = np.searchsorted(draw.places, earlier.n_rows)
        first_part = self._part_edges.index(earlier.n_rows)
        rows = rows_at(draw.places[n_earlier:] - earlier.n_rows, self.row_groups(self.names, first_part))
        if beginning:
            held = list(
                {name: None for number in range(first_part) for name in self._held(number, self.names)}
            )
            kept = rows_at(
                np.searchsorted(earlier.places, draw.places[:n_earlier]), beginning.sample_groups(held)
            )
            rows = chain((self._conformed(each, self.names) for each in kept), rows)
        store_sample(self._storage, self._key, pa.schema(self._types), draw, rows)

    def _own_names(self, names: Sequence[str]) -> list[str]:
        return [self.names[place] for place in self.places(names)]

    def _held(self, number: int, names: Sequence[str]) -> list[str]:
        return [name for name in dict.fromkeys(names) if self._parts[number].types.get(name)]

    def _conformed(self, rows: pa.Table, names: Sequence[str]) -> pa.Table:
        """The named columns in the whole table's types. One that the rows lack is missing."""
        if not names:
            return rows
        given = dict(zip(rows.column_names, rows.columns, strict=True))
        columns = [
            given[name].cast(self._types[name], safe=False)
            if name in given
            else pa.nulls(len(rows), self._types[name])
            for name in self._own_names(names)
        ]
        return pa.table(columns, names=list(names))


def _no_columns(n_rows: int) -> pa.Table:
    return pa.table({"": pa.nulls(n_rows)}).select([])
