"""The first pass over a column: counting what its cells could be, to choose its type from all of them."""

import re
from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from emserve.errors import InvalidRequest
from emserve.tables import numbers
from emserve.tables.cells import first_true, is_numeric, is_time, without_codes
from emserve.tables.columns import quoted
from emserve.tables.dates import TIMESTAMP, has_clock, may_hold_dates, parse_dates
from emserve.tables.durations import DURATION, SECONDS, are_durations, count_durations
from emserve.tables.kinds.identifiers import TELEPHONE
from emserve.tables.numbers import keep_where, matches, scalar
from emserve.tables.units import Suffixes, read_suffixes
from emserve.tables.zones import shared_zones, zones_of

MISSING_WORDS = frozenset(
    spelling
    for word in ("NA", "N/A", "N.A.", "NaN", "-NaN", "NaT", "Null", "None", "#N/A", "#NULL!", "<NA>", "\\N")
    for spelling in (word, word.lower(), word.upper())
) | {"CONSENT_REVOKED", "DATA_EXPIRED"}  # Prolific writes these in place of any answer
INVALID_SHARE = 0.1  # with more words than this among its numbers, a column is text
MAX_SUFFIXES = 100  # different ones that are told apart
PADDING = " \t\r\n\0\u00a0\u2009\u202f\u3000\u200b\ufeff"
# A colon may have a flag. Not #, which a spreadsheet shows for a number too wide for its cell.
MARKS = "^[-–—*.?_:…]+$|^: [a-z]{1,3}$"

_TELEPHONE = re.compile(TELEPHONE)
_IS_MARK = re.compile(MARKS).fullmatch
_FEW_CELLS = 100  # up to here Python's regular expressions beat compiling Arrow's
_CHOICES = re.compile(numbers.CHOICES)
_TWO_READINGS = re.compile(numbers.TWO_READINGS)


def trimmed(text: pa.Array) -> pa.Array:
    """Without padding; null where nothing else is left."""
    text = pc.utf8_trim(text, PADDING)
    is_filled = pc.not_equal(text, scalar(""))
    return text if is_filled.false_count == 0 else keep_where(is_filled, text)


def is_missing_word(text: pa.Array) -> pa.Array:
    if len(text) <= _FEW_CELLS:
        found = [cell in MISSING_WORDS or bool(cell and _IS_MARK(cell)) for cell in text.to_pylist()]
        return pa.array(found, pa.bool_())
    return pc.or_(pc.is_in(text, pa.array(MISSING_WORDS)), matches(text, MARKS).fill_null(False))


@dataclass
class TypeInference:
    """Counts of cells, by what they can be read as.

    whole: the same number with either decimal mark; "." and ",": a number only with that mark;
    "1.234" and "1,234": a different number with each; padded: 007; long: too many digits for float64;
    choices: 1,2; scaled: with K, M, B or T; loss: (5) or 5.00-.
    """

    is_typed: bool
    codes: list[str]
    default_missing: bool
    declared_zone: str | None = None
    time_zones: list[str] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)
    examples: dict[str, tuple[int, str]] = field(default_factory=dict)  # (row, cell)
    units: Counter[str] = field(default_factory=Counter)  # cells with each unit or flag
    time_type: pa.DataType | None = None
    has_values: bool = False
    has_real_values: bool = False  # numbers or booleans that the format itself marked as such
    is_text: bool = False  # the upload says so, or its numbers are lists of choices

    def add(self, cells: pa.Array, first_row: int, is_mixed: bool) -> pa.Array | None:
        """Returns the cells as numbers if they were plainly that, to save parsing them again."""
        if cells.null_count == len(cells):
            return None
        if cells.type != pa.string():
            self.has_values = self.has_real_values = True
            kind = "boolean" if cells.type == pa.bool_() else "whole"
            if is_time(cells.type):
                kind = "time"
                self.time_type = cells.type
                self.time_zones = shared_zones(self.time_zones, zones_of(cells, self.declared_zone))
            elif is_numeric(cells.type) and not pa.types.is_integer(cells.type):
                kind = "."
            self._count_all(kind, cells)
            return None
        self.has_real_values |= is_mixed
        if not self.is_typed and (clean := self._add_clean(cells, first_row)) is not None:
            return None if self.counts[","] or self.counts["1,234"] else clean
        text = cells if self.is_typed else trimmed(cells)
        self.has_values |= text.null_count < len(text)
        text = without_codes(text, self.codes)
        if self.default_missing and not self.is_typed:
            is_word = is_missing_word(text)
            self.counts["missing words"] += pc.and_(is_word, pc.not_equal(text, scalar("NA"))).true_count
            text = keep_where(pc.invert(is_word), text)
        if self._add_clean(text, first_row) is None:
            self._add_text(text, first_row)
        return None

    def _count_all(self, kind: str, cells: pa.Array) -> None:
        self.counts.update(dict.fromkeys(("filled", kind), len(cells) - cells.null_count))

    def _add_clean(self, text: pa.Array, first_row: int) -> pa.Array | None:
        """Counts the cells at one stroke if they are all plain numbers, and their first few show the mark."""
        probe = [cell or "" for cell in text[: numbers.PROBE_CELLS].to_pylist()]
        if any(map(_TELEPHONE.match, probe)):
            return None
        mark = "," if any("," in cell for cell in probe) else "."
        choices = [row for row, cell in enumerate(probe) if mark == "," and _CHOICES.match(cell)]
        if choices:
            self.examples.setdefault("choices", (first_row + choices[0] + 1, probe[choices[0]]))
            if len(choices) == sum("," in cell for cell in probe):
                return None
        clean = numbers.clean_numbers(text, mark)
        if clean is None:
            return None
        kind = "whole"
        if pa.types.is_floating(clean.type):
            shown = (row for row, cell in enumerate(probe) if mark in cell and not _TWO_READINGS.match(cell))
            kind = mark
            row = next(shown, None)
            if row is None:
                two_readings = matches(text, numbers.TWO_READINGS)
                if two_readings.false_count:
                    return None
                kind = f"1{mark}234"
                row = first_true(two_readings)
            self.examples.setdefault(kind, (first_row + row + 1, text[row].as_py()))
        self.has_values |= clean.null_count < len(clean)
        self._count_all(kind, clean)
        return clean

    def _add_text(self, text: pa.Array, first_row: int) -> None:
        distinct, repeats = pc.value_counts(text.drop_null()).flatten()

        def count(kind: str, mask: pa.Array) -> None:
            if mask.true_count:
                self.counts[kind] += pc.sum(repeats.filter(mask)).as_py()
                if kind not in self.examples:
                    cell = distinct.filter(mask)[0]
                    self.examples[kind] = (first_row + pc.index(text, cell).as_py() + 1, cell.as_py())

        count("filled", distinct.is_valid())
        count("boolean", pc.is_in(pc.ascii_lower(distinct), pa.array(["true", "false"])))
        count("infinite", matches(distinct, numbers.INFINITY))
        if not matches(distinct, r"\d").true_count:
            count("word", distinct.is_valid())
            return

        digits = distinct
        if not self.is_typed and (amounts := numbers.split_amounts(distinct)):
            digits = amounts.digits
            count("scaled", pc.not_equal(amounts.exponent, ""))
            count("loss", amounts.is_loss)
            count("with unit", pc.not_equal(amounts.unit, ""))
            units = amounts.unit.dictionary_encode()
            n_cells = np.bincount(units.indices.to_numpy(), repeats.to_numpy())
            for unit, n in zip(units.dictionary.to_pylist(), n_cells, strict=True):
                if unit:
                    self.units[unit if len(self.units) < MAX_SUFFIXES else "…"] += int(n)
        if not self.is_typed and matches(distinct, DURATION).true_count:
            self.counts.update(count_durations(text))
        count("with unit", matches(distinct, r"^-?[\d., ]+ \pL{1,4}$"))

        point, comma = (matches(digits, numbers.NUMBER[mark]) for mark in ".,")
        is_padded = matches(digits, numbers.LEADING_ZERO)
        count("padded", is_padded)
        count("telephone", matches(distinct, TELEPHONE))
        count("word", pc.invert(pc.or_(point, comma)))
        if point.true_count or comma.true_count:
            two_readings = matches(digits, numbers.TWO_READINGS)
            count("whole", pc.and_not(pc.and_not(pc.and_(point, comma), two_readings), is_padded))
            count(".", pc.and_not(point, comma))
            count(",", pc.and_not(comma, point))
            count("choices", pc.and_(comma, matches(distinct, numbers.CHOICES)))
            count("1.234", pc.and_(two_readings, pc.match_substring(digits, ".")))
            count("1,234", pc.and_(two_readings, pc.match_substring(digits, ",")))
            count("exponent", pc.and_(pc.and_(point, comma), matches(digits, "[eE]")))
            long = keep_where(matches(digits, rf"^{numbers.SIGN}[\d{numbers.SPACERS}]{{16,}}$"), digits)
            size = pc.abs(numbers.parse_numbers(long, ".").cast(pa.float64()))
            count("long", pc.greater_equal(size, float(numbers.EXACT_INTEGERS)))

        if may_hold_dates(distinct):
            by_day, by_month = parse_dates(distinct, day_first=True), parse_dates(distinct, day_first=False)
            count("day first", by_day.is_valid())
            count("month first", by_month.is_valid())
            count("padded date", pc.and_(by_day.is_valid(), pc.starts_with(distinct, "0")))
            count("two dates", pc.not_equal(by_day, by_month))
            dates = pc.coalesce(by_day, by_month)
            self.counts["clock"] += has_clock(dates)
            if matches(distinct, r"\d:\d\d|\d[Tt]\d").true_count:
                zones = zones_of(distinct.filter(dates.is_valid()), self.declared_zone)
                self.time_zones = shared_zones(self.time_zones, zones)

    @property
    def suffixes(self) -> Suffixes:
        return read_suffixes(self.units, self.counts["filled"], self.counts["scaled"] > 0)

    @property
    def is_duration(self) -> bool:
        return are_durations(self.counts) and self._nearly_all(self.counts["duration"])

    @property
    def unit(self) -> str:
        return SECONDS if self.is_duration else self.suffixes.unit

    @property
    def may_be_choices(self) -> bool:
        """Whether every decimal comma could as well separate two small whole numbers."""
        return 0 < self.counts["choices"] == self.counts[","] and self.own_decimal() == ","

    def n_numbers(self) -> int:
        marked = max(self.counts["."], self.counts[","])
        _, spellings, flags = self.suffixes
        in_other_units = self.units.total() - sum(self.units[suffix] for suffix in {*spellings, *flags})
        return (
            marked
            + sum(self.counts[kind] for kind in ("whole", "1.234", "1,234", "infinite"))
            - in_other_units
        )

    def _nearly_all(self, count: int) -> bool:
        others = self.counts["filled"] - count
        return count > 0 and others <= min(count, max(2, INVALID_SHARE * self.counts["filled"]))

    def arrow_type(self) -> pa.DataType:
        counts = self.counts
        if self.is_text:
            return pa.string()
        if self.time_type is not None:
            return self.time_type
        if not counts["filled"]:
            return pa.string() if counts["missing words"] else pa.float64()
        if self.is_duration:
            return pa.float64() if counts["part of a second"] else pa.int64()
        if not self.is_typed or self.has_real_values:
            if counts["boolean"] == counts["filled"]:
                return pa.bool_()
            has_decimals = any(counts[kind] for kind in (".", ",", "1.234", "1,234"))
            is_identifier = (counts["padded"] or counts["long"]) and not has_decimals
            is_identifier = is_identifier or 2 * counts["telephone"] > counts["filled"]
            is_month = counts["padded date"] and counts["day first"] == counts["filled"]  # 01.2021
            # Where every cell is in parentheses they are more likely standard errors or references.
            is_aside = counts["loss"] == counts["filled"] and not self.units
            if self._nearly_all(self.n_numbers()) and not (is_identifier or is_month or is_aside):
                return pa.float64() if has_decimals or counts["exponent"] or counts["scaled"] else pa.int64()
        if self._nearly_all(max(counts["day first"], counts["month first"])):
            return TIMESTAMP if counts["clock"] else pa.date32()
        return pa.string()

    def own_decimal(self) -> str | None:
        """The decimal mark that this column's cells show, if they show one."""
        return max(".,", key=self.counts.__getitem__) if self.counts["."] or self.counts[","] else None

    def unsettled_decimal(self, name: str, usual: str | None) -> str:
        """The mark to use where no cell of the file shows one."""
        for kind in ("1,234",) if usual else ("1,234", "1.234"):
            if kind in self.examples:
                row, cell = self.examples[kind]
                mark = kind[1]
                other = "," if kind[1] == "." else "."
                raise InvalidRequest(
                    "ambiguous_number",
                    f"Column {quoted(name)} has {quoted(cell)} in row {row}, and nothing in the file "
                    f"shows what '{mark}' means. Upload with decimal={mark} if it is the decimal mark, "
                    f"or with decimal={other} if it separates thousands.",
                    field="decimal",
                )
        return "."

    def own_day_first(self) -> bool | None:
        by_day, by_month = self.counts["day first"], self.counts["month first"]
        return None if by_day == by_month and "two dates" in self.examples else by_day >= by_month

    def ambiguous_date(self, name: str) -> InvalidRequest:
        row, cell = self.examples["two dates"]
        return InvalidRequest(
            "ambiguous_date",
            f"Column {quoted(name)} has {quoted(cell)} in row {row}, and its dates do not show whether "
            "the day or the month comes first. Upload with day_first=true or day_first=false.",
            field="day_first",
        )
