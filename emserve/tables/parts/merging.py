"""A table's columns from its parts' profiles, as an upload of all their rows would describe them."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import accumulate

import pyarrow as pa

from emserve.errors import InvalidRequest, Notice
from emserve.limits import Limits
from emserve.row_groups import row_group_rows
from emserve.tables.cells import as_numbers, is_code, is_numeric
from emserve.tables.columns import Column, Declared, InvalidCell, quoted
from emserve.tables.conversion import FEW_LEVELS, INDEX_NAME
from emserve.tables.converter import LISTED_STRAYS
from emserve.tables.kinds.categories import no_answers
from emserve.tables.kinds.row_order import LEADING_ROWS, row_order
from emserve.tables.kinds.rules import with_kind
from emserve.tables.parts.part import Part, PartProfile
from emserve.tables.parts.table import common_types
from emserve.tables.profile import Profile, limit_levels
from emserve.tables.source import enforce_columns
from emserve.tables.table import Table
from emserve.tables.units import singular
from emserve.tables.zones import shared_zones

MOST_WARNINGS = 100
NAMED_COLUMNS = 10


def chained_hashes(parts: Iterable[Part]) -> list[str]:
    """The content hash of the first part, of the first two, and so on."""

    def chained(before: str, added: str) -> str:
        return hashlib.sha256((before + added).encode()).hexdigest()

    return list(accumulate((part.content_hash for part in parts), chained))


def merge_profiles(
    parts: list[Part], profiles: Iterable[PartProfile], table: Table, limits: Limits
) -> PartProfile:
    """Of `table` only the first rows are read, and only if the first part is too short to show their order."""
    types = common_types(parts)
    enforce_columns(len(types), limits)
    merged = {name: _MergedColumn(name, Profile(kind, limits.max_levels)) for name, kind in types.items()}
    warnings: list[Notice] = []
    n_rows = 0
    for part, of_part in zip(parts, profiles, strict=True):
        for column, profile in zip(of_part.columns, of_part.profiles, strict=True):
            merged[column.name].add(part, n_rows, column, profile)
        n_rows += part.n_rows
        limit_levels(each.profile for each in merged.values())
        warnings += [Notice(each.code, f"In {part.label}: {each.detail}") for each in of_part.warnings]

    unordered = [name for name, each in merged.items() if each.order_spans_parts]
    leading = table.read(unordered, 0, row_group_rows(len(types)))
    for name in unordered:
        merged[name].profile.row_order = row_order(as_numbers(leading[name].drop_null(), name))
    columns = [each.column(n_rows) for each in merged.values()]
    warnings = [*_absent_columns(parts, types), *dict.fromkeys(warnings)]
    return PartProfile(columns, [each.profile for each in merged.values()], warnings[:MOST_WARNINGS])


def _absent_columns(parts: list[Part], names: Iterable[str]) -> Iterator[Notice]:
    absent = [name for name in names if not all(name in part.types for part in parts)]
    if absent:
        example = next(part.label for part in parts if absent[0] not in part.types)
        more = f" and {len(absent) - NAMED_COLUMNS:,} more" if len(absent) > NAMED_COLUMNS else ""
        yield Notice(
            "column_absent",
            f"Not every part has {', '.join(map(quoted, absent[:NAMED_COLUMNS]))}{more}. For example, {example} "
            f"lacks {quoted(absent[0])}. A column is missing in the rows of a part that lacks it.",
        )


@dataclass
class _MergedColumn:
    name: str
    profile: Profile
    order_spans_parts: bool = False
    stray: InvalidCell | None = None
    n_strays: int = 0
    codes: list[str] = field(default_factory=list)
    codes_by_part: list[tuple[list[str], pa.Array]] = field(default_factory=list)  # with values that it holds
    read_as_missing: Counter[str] = field(default_factory=Counter)
    other_names: list[str] = field(default_factory=list)
    keeps_words: bool = False  # an upload said that words such as N/A are answers
    is_row_number: bool = True  # in every part
    unit: str | None = None
    time_zones: list[str] = field(default_factory=list)
    declared: Declared | None = None

    def add(self, part: Part, first_row: int, column: Column, profile: Profile) -> None:
        # Words for no answer are still in the cells. Which they are is worked out anew, from all the levels.
        words = {word: n for word, n in profile.level_counts.items() if word in column.missing_codes}
        if part.types[self.name] is None:  # its cells are read as null
            self.read_as_missing.update(column.read_as_missing)
            return
        codes = [code for code in column.missing_codes if code not in words]
        self.codes = list(dict.fromkeys([*self.codes, *codes]))
        self.codes_by_part.append((codes, _some_values(profile)))
        self.read_as_missing += Counter(column.read_as_missing) - Counter(words)
        if column.stray:
            self._add_strays(column.stray, first_row, profile.n_missing - column.n_missing)
        if column.type == "text" and column.kind in ("nominal", "ordinal"):
            self.keeps_words |= bool(set(no_answers(column.levels or [])) - set(column.declared.order or ()))
        self.is_row_number &= column.is_row_number
        self.other_names = list(dict.fromkeys([*self.other_names, *column.other_names]))
        if self.unit and column.unit and singular(self.unit) != singular(column.unit):
            raise self._conflict(part, f"is in {quoted(column.unit)}", f"in {quoted(self.unit)}")
        self.unit = self.unit or column.unit
        self.time_zones = shared_zones(self.time_zones, column.time_zones)
        self._add_declared(part, column.declared)
        self.order_spans_parts |= is_numeric(profile.kind) and 0 < self.profile.n_values < LEADING_ROWS
        self.profile.extend(profile, self.profile.kind)

    def _add_strays(self, stray: InvalidCell, first_row: int, count: int) -> None:
        rows = [first_row + row for row in stray.rows]
        if self.stray is None:
            self.stray = stray.model_copy(update={"row": first_row + stray.row, "rows": rows})
        else:
            self.stray.is_only_word &= stray.is_only_word and stray.value == self.stray.value
            if len(self.stray.rows) == self.n_strays:  # the list has no gaps
                self.stray.rows = [*self.stray.rows, *rows][:LISTED_STRAYS]
        self.n_strays += count
        self.stray.count = self.n_strays

    def _add_declared(self, part: Part, later: Declared) -> None:
        before = self.declared or later
        if not (before.holds_labels or later.holds_labels):
            for code, label in later.value_labels.items():
                if (earlier := before.value_labels.get(code, label)) != label:
                    raise self._conflict(
                        part, f"labels the code {quoted(code)} {quoted(label)}", quoted(earlier)
                    )
        orders = [each.order for each in (before, later) if each.order]
        longest = max(orders, key=len, default=[])
        agree = all([level for level in longest if level in order] == order for order in orders)
        self.declared = before.model_copy(
            update={
                "is_categorical": before.is_categorical or later.is_categorical,
                "is_ordered": agree and (before.is_ordered or later.is_ordered),
                "order": longest if agree and longest else None,
                "value_labels": later.value_labels | before.value_labels,
                "holds_labels": before.holds_labels or later.holds_labels,
            }
        )

    def _conflict(self, part: Part, here: str, earlier: str) -> InvalidRequest:
        detail = f"Column {quoted(self.name)} {here} in {part.label}, and {earlier} in an earlier one. Make them agree."
        return InvalidRequest("parts_differ", detail)

    def column(self, n_rows: int) -> Column:
        profile = self.profile
        profile.n_missing = n_rows - profile.n_values
        column = profile.column(self.name)
        column.stray = self.stray
        column.n_missing -= self.n_strays
        # A fit applies these to every row, so a code goes if a part that did not name it has it as a value.
        column.missing_codes = [
            code
            for code in self.codes
            if not any(
                code not in own and is_code(held, [code]).true_count for own, held in self.codes_by_part
            )
        ]
        column.read_as_missing = dict(self.read_as_missing.most_common(FEW_LEVELS))
        column.other_names = self.other_names
        column.unit = self.unit
        column.time_zones = self.time_zones
        column.declared = self.declared or Declared()
        if self.is_row_number and (self.name == "index" or INDEX_NAME.fullmatch(self.name)):
            column.is_row_number = True
        count = None if self.keeps_words else profile.level_counts.__getitem__
        return with_kind(column, n_rows, profile.row_order, count)


def _some_values(profile: Profile) -> pa.Array:
    """All of them or, where they are too many, the extremes, among which a code for missing would be."""
    return pa.array([profile.minimum, profile.maximum]) if profile.distinct is None else profile.distinct
