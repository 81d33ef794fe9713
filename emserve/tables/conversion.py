"""Raw cells to a typed table, in two passes: one to choose the types, one to convert and describe."""

import re
from collections import deque
from collections.abc import Iterator
from functools import cached_property

import pyarrow as pa

from emserve.errors import InvalidRequest, Notice
from emserve.limits import MIB, Limits
from emserve.tables.cells import is_numeric, is_time, one_array
from emserve.tables.columns import UNDECLARED, Column, quoted, refuse_repeated_names
from emserve.tables.converter import Converter
from emserve.tables.inference import TypeInference
from emserve.tables.kinds.rules import with_kind
from emserve.tables.options import ReadOptions
from emserve.tables.profile import Profile, limit_levels
from emserve.tables.source import MIXED, Source, enforce_columns
from emserve.wire import no_rows

FEW_LEVELS = 100
HELD_BYTES = 48 * MIB  # a source up to this size is read only once

# What pandas and R call an index or row names once they have been written as a column.
INDEX_NAME = re.compile(r"__index_level_\d+__|Unnamed: 0|row\.?names")


class Conversion:
    """Building one infers the types. `columns` and `warnings` are complete once `batches` is exhausted."""

    def __init__(
        self, source: Source, options: ReadOptions, limits: Limits, *, is_upload: bool = True
    ) -> None:
        self._source = source
        self._options = options
        self._inferences: list[TypeInference] = []
        self._held: deque[tuple[pa.Table, list[pa.Array | None]]] | None = deque()
        self._warnings: list[Notice] = []
        self._is_upload = is_upload
        self.n_rows = 0
        self.encoding = source.encoding
        self._infer_types(limits)
        self._converters = {place: self._converter(place, name) for place, name in self._name_at.items()}
        self._profiles = {place: Profile(c.type, limits.max_levels) for place, c in self._converters.items()}
        self.schema = pa.schema([(converter.name, converter.type) for converter in self._converters.values()])

    def _infer_types(self, limits: Limits) -> None:
        source = self._source
        n_bytes = 0
        for batch in source.batches():
            enforce_columns(len(source.names), limits)
            self._inferences += [
                TypeInference(
                    source.is_typed,
                    self._codes(name),
                    self._options.default_missing,
                    source.declared.get(name, UNDECLARED).time_zone,
                )
                for name in source.names[len(self._inferences) :]
            ]
            parsed = [
                inference.add(one_array(cells), self.n_rows, is_mixed=field.metadata == MIXED)
                for inference, cells, field in zip(
                    self._inferences, batch.columns, batch.schema, strict=False
                )
            ]
            self.n_rows += batch.num_rows
            n_bytes += batch.nbytes
            if self._held is not None and n_bytes <= HELD_BYTES:
                self._held.append((batch, parsed))
            else:
                self._held = None
        if not self.n_rows:
            raise no_rows()
        self._refuse_unknown_columns()
        self._name_at = self._names()
        self._mark_text_columns()
        if source.delimiter in (",", "\t") and self._options.decimal is None:
            self._mark_choices()
        numeric = [inference for inference in self._inferences if is_numeric(inference.arrow_type())]
        self._decimals = {inference.own_decimal() for inference in numeric} - {None}

    def _codes(self, name: str) -> list[str]:
        given = self._options.missing
        own = [code.removeprefix(f"{name}:") for code in given if code.startswith(f"{name}:")]
        return list(dict.fromkeys(code.strip() for code in [*(c for c in given if ":" not in c), *own]))

    def _refuse_unknown_columns(self) -> None:
        prefixes = tuple(f"{name}:" for name in self._source.names)
        for code in self._options.missing:
            if ":" in code and not code.startswith(prefixes):
                raise InvalidRequest(
                    "unknown_column",
                    f"missing={code[:80]} names the column {quoted(code.rpartition(':')[0])}, which the file "
                    "does not have. Write a code alone, or as column:code.",
                    field="missing",
                )

    def _mark_text_columns(self) -> None:
        inferences = {name: self._inferences[place] for place, name in self._name_at.items()}
        for name in self._options.text:
            if name not in inferences:
                detail = f"text={name[:80]} names a column that the file does not have. Check its spelling."
                raise InvalidRequest("unknown_column", detail, field="text")
            inferences[name].is_text = True

    def _mark_choices(self) -> None:
        """Where commas separate the cells, "1,2" is a decimal only if some cell such as "0,5" shows it."""
        with_commas = {
            name: inference
            for place, name in self._name_at.items()
            if is_numeric((inference := self._inferences[place]).arrow_type())
            and inference.own_decimal() == ","
        }
        are_choices = all(inference.may_be_choices for inference in with_commas.values())
        for name, inference in with_commas.items():
            if "choices" not in inference.examples:
                continue
            row, cell = inference.examples["choices"]
            doubt = f"Column {quoted(name)} has {quoted(cell)} in row {row}, a decimal or a list of choices."
            if self._source.delimiter == "\t" and not are_choices:
                return
            if self._source.delimiter == "\t" or not are_choices:  # tabs often go with decimal commas
                detail = f"{doubt} Such cells are read as decimals. For lists, upload with text={name[:60]}."
                self._warnings.append(Notice("decimal_comma", detail))
                return
            inference.is_text = True
            detail = f"{doubt} It is read as text. If it holds numbers, upload with decimal=, (a comma)."
            self._warnings.append(Notice("numbers_as_text", detail))

    def _names(self) -> dict[int, str]:
        """By position, for the columns that have a name or a value."""
        given = self._source.names
        refuse_repeated_names(given)
        kept = [place for place, name in enumerate(given) if name or self._inferences[place].has_values]
        if not kept:
            raise no_rows()
        self._index = kept[0] if not given[kept[0]] and any(given) else None
        names = {}
        taken = set(given)
        for number, place in enumerate(kept):
            name = given[place] or ("index" if place == self._index else f"x{number}")
            while not given[place] and name in taken:
                name += "_"
            names[place] = name
        return names

    def _converter(self, place: int, name: str) -> Converter:
        inference = self._inferences[place]
        converter = Converter(name, inference, inference.arrow_type())
        if is_numeric(converter.type) and not inference.is_typed:
            converter.decimal = self._options.decimal or self._decimal(name, inference)
        elif is_time(converter.type):
            day_first = (
                inference.own_day_first() if self._options.day_first is None else self._options.day_first
            )
            if day_first is not None:
                converter.day_first = day_first
            elif self._is_upload:
                raise inference.ambiguous_date(name)
            else:  # inline data has no option to settle it, and the column may never be used
                converter.type = pa.string()
        return converter

    def _decimal(self, name: str, inference: TypeInference) -> str:
        own = inference.own_decimal()
        if own == "," and len(self._decimals) > 1:
            row, cell = inference.examples[","]
            detail = (
                f"Column {quoted(name)} is read with a decimal comma ({quoted(cell)} in row {row}), though "
                "other columns have a decimal point. If that is wrong, upload with decimal=."
            )
            self._warnings.append(Notice("decimal_comma", detail))
        shared = next(iter(self._decimals)) if len(self._decimals) == 1 else None
        # Semicolons come from places that write 1.234,5.
        usual = None if self._decimals or self._source.delimiter == ";" else "."
        return own or shared or inference.unsettled_decimal(name, usual)

    def _raw_batches(self) -> Iterator[tuple[pa.Table, list[pa.Array | None]]]:
        if self._held is None:
            yield from ((batch, [None] * batch.num_columns) for batch in self._source.batches())
        while self._held:
            yield self._held.popleft()

    def batches(self) -> Iterator[pa.Table]:
        first_row = 0
        for batch, parsed in self._raw_batches():
            arrays = []
            for place, converter in self._converters.items():
                if place < batch.num_columns:
                    arrays.append(converter.convert(one_array(batch.column(place)), first_row, parsed[place]))
                else:
                    arrays.append(pa.nulls(batch.num_rows, converter.type))
                self._profiles[place].add(arrays[-1])
            limit_levels(self._profiles.values())
            first_row += batch.num_rows
            yield pa.Table.from_arrays(arrays, schema=self.schema)

    @property
    def profiles(self) -> list[Profile]:
        return list(self._profiles.values())

    @property
    def converters(self) -> dict[str, Converter]:
        """By the name that the source has for their column."""
        return {self._source.names[place]: converter for place, converter in self._converters.items()}

    @cached_property
    def columns(self) -> list[Column]:
        columns = []
        for place, converter in self._converters.items():
            profile = self._profiles[place]
            column = profile.column(converter.name)
            column.stray, column.missing_codes = converter.stray, converter.inference.codes
            column.read_as_missing = dict(converter.read_as_missing.most_common(FEW_LEVELS))
            column.other_names = self._source.other_names.get(column.name, [])
            column.n_missing -= converter.n_invalid
            if column.type != "datetime" and (place == self._index or INDEX_NAME.fullmatch(column.name)):
                column.is_row_number = True
            column.declared = self._source.declared.get(column.name, column.declared)
            if is_numeric(converter.type):
                column.unit = converter.inference.unit or column.declared.unit
            if is_time(converter.type):
                column.time_zones = converter.inference.time_zones
            keeps_words = converter.inference.is_text or not self._options.default_missing
            count = None if keeps_words else profile.level_counts.__getitem__
            columns.append(with_kind(column, self.n_rows, profile.row_order, count))
        return columns

    @property
    def warnings(self) -> list[Notice]:
        of_columns = [warning for converter in self._converters.values() for warning in converter.warnings()]
        of_levels = [self._no_answers(), self._unused_codes()]
        return [*dict.fromkeys(self._source.warnings), *self._warnings, *of_columns, *filter(None, of_levels)]

    def _no_answers(self) -> Notice | None:
        found = {
            column.name: words
            for column, converter in zip(self.columns, self._converters.values(), strict=True)
            if (words := [word for word in column.missing_codes if word not in converter.inference.codes])
        }
        if not found:
            return None
        words = list(dict.fromkeys(word for words in found.values() for word in words))
        others = f" and {len(found) - 1} more" if len(found) > 1 else ""
        return Notice(
            "missing_values",
            f"Column {quoted(next(iter(found)))}{others}: read as missing: {', '.join(map(quoted, words[:10]))}. "
            "If these are answers, upload with default_missing=false.",
        )

    def _unused_codes(self) -> Notice | None:
        used = {
            spelling
            for converter in self._converters.values()
            for code in converter.used_codes
            for spelling in (code, f"{converter.name}:{code}")
        }
        unused = [code for code in self._options.missing if re.sub(r":\s+", ":", code.strip()) not in used]
        if not unused:
            return None
        return Notice(
            "unused_missing_code",
            f"No cell holds the missing code {' or '.join(map(quoted, unused[:10]))}. Check its spelling.",
        )
