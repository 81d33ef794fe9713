"""A column's figures and levels, gathered batch by batch."""

import math
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

import msgpack
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from emserve.limits import MIB
from emserve.tables.cells import as_levels, is_numeric, is_time
from emserve.tables.columns import Column, ColumnType
from emserve.tables.dates import TIMESTAMP
from emserve.tables.kinds.categories import MAY_BE_NO_ANSWER
from emserve.tables.kinds.row_order import RowOrder, row_order
from emserve.tables.levels import count_levels
from emserve.tables.numbers import EXACT_INTEGERS, PLAIN_NUMBER, matches

MAX_NUMBER_LEVELS = 50
MAX_LEVEL_BYTES = 4 * MIB  # free text is no set of levels, however few its rows
MAX_TABLE_LEVEL_BYTES = 96 * MIB
STRING_BYTES = 100  # that Python and JSON add to each level
MIN_COUNTED_ROWS = 4  # 1, 2, 3 may as well be data

# All that a converted column can be.
CELL_TYPES = {
    str(kind): kind for kind in (pa.float64(), pa.int64(), pa.bool_(), pa.string(), pa.date32(), TIMESTAMP)
}

_FIGURES = ("n_missing", "n_values", "minimum", "maximum", "mean", "squares", "is_whole", "is_consecutive")
_IS_NUMBER = re.compile(PLAIN_NUMBER).match


class Profile:
    def __init__(self, kind: pa.DataType, max_levels: int) -> None:
        self.kind = kind
        self.max_levels = max_levels
        self.distinct: pa.Array | None = pa.array([], kind)
        self.n_missing = self.n_values = 0
        self.minimum = math.inf
        self.maximum = -math.inf
        self.mean = self.squares = 0.0  # squares: Σ (x − mean)²
        self.is_whole = True
        self.is_consecutive = is_numeric(kind)  # each value is 1 above the one before
        self.row_order = RowOrder()
        self.level_counts: Counter[str] = Counter()  # of text that may stand for no answer

    def add(self, cells: pa.Array) -> None:
        self.n_missing += cells.null_count
        cells = cells.drop_null()
        if not len(cells):
            return
        self._add_distinct(cells)
        if is_numeric(self.kind) or self.kind == pa.bool_():
            self._add_numbers(cells.cast(pa.float64(), safe=False).to_numpy())
        elif self.kind == pa.string() and self.distinct is not None:
            self._count_doubtful_levels(cells, self.distinct)
        self.n_values += len(cells)

    def _count_doubtful_levels(self, cells: pa.Array, distinct: pa.Array) -> None:
        doubtful = distinct.filter(matches(distinct, MAY_BE_NO_ANSWER))
        if len(doubtful):
            self.level_counts.update(count_levels(cells.filter(pc.is_in(cells, doubtful))))

    def _add_distinct(self, cells: pa.Array) -> None:
        # Measurements pass the limit within the first part, which spares hashing the rest.
        for part in (cells[: self.max_levels + 100], cells[self.max_levels + 100 :]):
            if self.distinct is not None and len(part):
                found = pc.unique(pa.concat_arrays([self.distinct, part]))
                too_many = len(found) > self.max_levels or found.nbytes > MAX_LEVEL_BYTES
                self.distinct = None if too_many else found

    def _add_numbers(self, values: np.ndarray) -> None:
        before = self.n_values
        added = len(values)
        self.minimum, self.maximum = min(self.minimum, values.min()), max(self.maximum, values.max())
        self.is_whole = self.is_whole and bool((values == np.floor(values)).all())
        if not before:
            with np.errstate(over="ignore", invalid="ignore"):
                self.row_order = row_order(values)
        self.is_consecutive = self.is_consecutive and np.array_equal(
            values, self.minimum + np.arange(before, before + added)
        )
        with np.errstate(over="ignore", invalid="ignore"):
            mean = values.mean()
            self._add_moments(added, float(mean), float(np.square(values - mean).sum()))

    def _add_moments(self, added: int, mean: float, squares: float) -> None:
        """Chan's update for merging two samples."""
        shift = mean - self.mean
        share = added / (self.n_values + added)
        self.squares += squares + self.n_values * share * shift * shift
        self.mean += shift * share

    def extend(self, later: "Profile", kind: pa.DataType) -> None:
        """Take in the profile of the rows that follow. `kind` is a type that holds the cells of both."""
        self.n_missing += later.n_missing
        if not later.n_values:
            return
        if self.distinct is None or later.distinct is None:
            self.distinct = None
        else:
            self.distinct = self.distinct.cast(kind, safe=False) if self.n_values else pa.array([], kind)
            self._add_distinct(later.distinct.cast(kind, safe=False))
        if self.n_values:
            self.is_consecutive &= later.is_consecutive and later.minimum == self.maximum + 1
        else:
            self.is_consecutive = later.is_consecutive
            self.row_order = later.row_order
        self.kind = kind
        self.minimum = min(self.minimum, later.minimum)
        self.maximum = max(self.maximum, later.maximum)
        self.is_whole &= later.is_whole
        self._add_moments(later.n_values, later.mean, later.squares)
        self.level_counts += later.level_counts
        self.n_values += later.n_values

    @property
    def has_levels(self) -> bool:
        return self.distinct is not None and (self.is_whole or len(self.distinct) <= MAX_NUMBER_LEVELS)

    @property
    def level_bytes(self) -> int:
        """The memory that its distinct values take, once they are listed."""
        if self.distinct is None:
            return 0
        return int(self.distinct.nbytes + self.has_levels * STRING_BYTES * len(self.distinct))

    def _type(self) -> ColumnType:
        if pa.types.is_floating(self.kind):
            # pandas, numpy and spreadsheets keep counts as floats: the values decide, not the file's format.
            is_exact = self.n_values > 0 and max(-self.minimum, self.maximum) < EXACT_INTEGERS
            return "integer" if self.is_whole and is_exact else "number"
        if is_time(self.kind):
            return "datetime"
        return "integer" if is_numeric(self.kind) else "boolean" if self.kind == pa.bool_() else "text"

    def column(self, name: str) -> Column:
        kind = self._type()
        figures: dict[str, Any] = {}
        if self.minimum <= self.maximum:
            std = math.sqrt(self.squares / self.n_values) if self.minimum < self.maximum else 0.0
            found = {"minimum": self.minimum, "maximum": self.maximum, "mean": self.mean, "std": std}
            figures = {key: float(value) for key, value in found.items() if math.isfinite(value)}
        if self.distinct is not None:
            figures["n_distinct"] = len(self.distinct)
            if kind != "number" or len(self.distinct) <= MAX_NUMBER_LEVELS:
                levels = pc.unique(as_levels(self.distinct.sort())).to_pylist()
                if kind == "text":
                    levels.sort(key=_numbers_first)
                figures.update(levels=levels, n_distinct=len(levels))
        counts_rows = self.is_consecutive and self.minimum in (0, 1) and self.n_values >= MIN_COUNTED_ROWS
        return Column(name=name, type=kind, n_missing=self.n_missing, is_row_number=counts_rows, **figures)


def limit_levels(profiles: Iterable[Profile]) -> None:
    """Where a table's levels take too much memory together, measurements give theirs up, then the largest."""
    n_bytes = 0
    for profile in sorted(profiles, key=lambda profile: (not profile.has_levels, profile.level_bytes)):
        if (n_bytes := n_bytes + profile.level_bytes) > MAX_TABLE_LEVEL_BYTES:
            profile.distinct = None


def pack_profiles(profiles: Iterable[Profile]) -> bytes:
    def packed(profile: Profile) -> dict[str, Any]:
        distinct = profile.distinct
        return {
            "kind": str(profile.kind),
            "figures": {name: getattr(profile, name) for name in _FIGURES},
            "distinct": None
            if distinct is None
            else pa.record_batch({"": distinct}).serialize().to_pybytes(),
            "row_order": asdict(profile.row_order),
            "level_counts": profile.level_counts,
        }

    return bytes(msgpack.packb(list(map(packed, profiles))))


def unpack_profiles(content: bytes, max_levels: int) -> list[Profile]:
    profiles = []
    for packed in msgpack.unpackb(content, use_list=False):
        profile = Profile(CELL_TYPES[packed["kind"]], max_levels)
        vars(profile).update(packed["figures"])
        schema = pa.schema({"": profile.kind})
        profile.distinct = packed["distinct"] and pa.ipc.read_record_batch(packed["distinct"], schema)[0]
        profile.row_order = RowOrder(**packed["row_order"])
        profile.level_counts.update(packed["level_counts"])
        profiles.append(profile)
    return profiles


def _numbers_first(level: str) -> tuple[bool, float, str]:
    return (False, float(level), level) if _IS_NUMBER(level) else (True, 0.0, level)
