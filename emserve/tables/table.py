"""A table as the models see it, whether it is in memory or in storage."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pyarrow as pa

from emserve.errors import InvalidRequest
from emserve.limits import Limits
from emserve.row_groups import row_group_rows
from emserve.tables.arrow_source import table_source
from emserve.tables.columns import Column, describe_invalid_cell, quoted
from emserve.tables.conversion import Conversion
from emserve.tables.hashing import ContentHash
from emserve.tables.options import ReadOptions

__all__ = ["SAMPLE_ROWS", "MemoryTable", "SampleDraw", "Table", "sample_places"]

SAMPLE_ROWS = 20_000
KEYS_AT_ONCE = 2**20


class Table(ABC):
    names: list[str]
    n_rows: int
    _is_converted = True

    @property
    @abstractmethod
    def columns(self) -> list[Column]: ...

    @abstractmethod
    def read(self, names: Sequence[str], start: int = 0, stop: int | None = None) -> pa.Table:
        """Rows start to stop of the named columns, in that order. Safe to call from several threads."""

    @abstractmethod
    def sample(self, names: Sequence[str]) -> pa.Table:
        """Up to SAMPLE_ROWS rows, drawn uniformly with a fixed seed, in the table's order."""

    def batches(self, names: Sequence[str]) -> Iterator[pa.Table]:
        size = row_group_rows(len(self.names))
        return (self.read(names, start, start + size) for start in range(0, self.n_rows, size))

    def content_hash(self) -> str:
        """Reads every row."""
        digest = ContentHash(len(self.names))
        for batch in self._typed_batches():
            digest.add(batch)
        return digest.hexdigest(self.columns)

    def _typed_batches(self) -> Iterator[pa.Table]:
        return self.batches(self.names)

    def part_hashes(self) -> list[str]:
        """The content hash of each upload or file that it comes down to, in order. Most tables are one part."""
        return [self.content_hash()]

    def given_places(self, rows: np.ndarray) -> np.ndarray:
        """Where these rows stood in the caller's data, of which a table may be only a part."""
        return rows

    def _converted_columns(self) -> list[Column]:
        """Without reading any cell."""
        return self.columns if self._is_converted else []

    def converted(self, names: Sequence[str]) -> dict[str, Column]:
        """How the named columns' cells were converted. Empty if the cells are still as they were given."""
        columns = self._converted_columns()
        return {name: columns[self._place_of[name]] for name in names if columns and self.has(name)}

    def refuse_strays(self, names: Sequence[str], codes: Mapping[str, Sequence[str]] | None = None) -> None:
        """A file's stray words are stored as null, and must not pass as missing unless `codes` say so."""
        for name, column in self.converted(names).items():
            stray = column.stray
            if stray and not (stray.is_only_word and stray.value in (codes or {}).get(name, ())):
                raise InvalidRequest("stray_value", describe_invalid_cell(column.name, stray, column.type))

    @cached_property
    def _place_of(self) -> dict[str, int]:
        """A column also answers to its other names, where no other column has the same."""
        columns = self._converted_columns()
        others = [(name, place) for place, column in enumerate(columns) for name in set(column.other_names)]
        counts = Counter(name for name, _ in others)
        unique = {name: place for name, place in others if counts[name] == 1}
        return unique | {name: place for place, name in enumerate(self.names)}

    def has(self, name: str) -> bool:
        return name in self._place_of

    def places(self, names: Sequence[str]) -> list[int]:
        try:
            return [self._place_of[name] for name in names]
        except KeyError as error:
            known = ", ".join(map(quoted, self.names[:20])) + (", …" if len(self.names) > 20 else "")
            detail = f"The data has no column {quoted(error.args[0])}. Its columns are {known}."
            if self._is_converted:
                detail += " If its file should be split or named otherwise, set delimiter or header_row."
            raise InvalidRequest("unknown_column", detail) from None


class MemoryTable(Table):
    """Holds cells as they were given; `columns` describes them as storing them would type them."""

    def __init__(
        self, cells: pa.Table, columns: list[Column] | None = None, limits: Limits | None = None
    ) -> None:
        self.cells = cells
        self.names = cells.schema.names
        self.n_rows = cells.num_rows
        self._columns = columns
        self._limits = limits
        self._is_converted = columns is not None

    @property
    def columns(self) -> list[Column]:
        if self._columns is None:
            conversion = self.conversion(self._limits or Limits())
            for _ in conversion.batches():
                pass
            self._columns = conversion.columns
        return self._columns

    def conversion(self, limits: Limits) -> Conversion:
        return Conversion(table_source(self.cells), ReadOptions(), limits, is_upload=False)

    def _typed_batches(self) -> Iterator[pa.Table]:
        if self._is_converted:
            return super()._typed_batches()
        return self.conversion(self._limits or Limits()).batches()

    def read(self, names: Sequence[str], start: int = 0, stop: int | None = None) -> pa.Table:
        start, stop, _ = slice(start, stop).indices(self.n_rows)
        cells = self.cells.select(self.places(names)).slice(start, max(stop - start, 0))
        return cells if cells.schema.names == list(names) else cells.rename_columns(list(names))

    def sample(self, names: Sequence[str]) -> pa.Table:
        if self.n_rows <= SAMPLE_ROWS or not names:
            return self.read(names, 0, SAMPLE_ROWS)
        return self.read(names).take(sample_places(self.n_rows))


def sample_places(n_rows: int) -> np.ndarray:
    return SampleDraw().extended(n_rows).places


@dataclass(frozen=True)
class SampleDraw:
    """The SAMPLE_ROWS rows with the lowest random keys. A row's key depends only on its place.

    So a longer table's sample holds no row of a shorter one that is not in that one's sample.
    """

    n_rows: int = 0
    places: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))  # ascending
    keys: np.ndarray = field(default_factory=lambda: np.empty(0))

    def extended(self, n_rows: int) -> "SampleDraw":
        """The draw for a table that goes on to this many rows."""
        random = np.random.Generator(np.random.PCG64(0).advance(self.n_rows))
        keys = self.keys
        places = self.places
        for first in range(self.n_rows, n_rows, KEYS_AT_ONCE):
            drawn = random.random(min(KEYS_AT_ONCE, n_rows - first))
            low = np.flatnonzero(drawn <= (keys.max() if len(keys) == SAMPLE_ROWS else 1.0))
            keys = np.append(keys, drawn[low])
            places = np.append(places, first + low)
            if len(keys) > SAMPLE_ROWS:
                lowest = np.sort(np.argpartition(keys, SAMPLE_ROWS)[:SAMPLE_ROWS])
                keys = keys[lowest]
                places = places[lowest]
        return SampleDraw(n_rows, places, keys)
