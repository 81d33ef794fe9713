"""How each field of a request is entered, by its type. What no other shape suits is typed as text or JSON."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel, TypeAdapter, ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import from_json

from emserve.families.default import GAUSSIAN_FIELDS, OPEN_FAMILY
from emserve.families.registry import FAMILIES
from emserve.schemas.requests import Options

AUTOMATIC = ""  # in place of a family's name: the data decides
JSON_OPTIONS = ("init", "fixed", "threads", "shards")  # these share one box
PER_COLUMN = ("kinds", "distributions", "transforms", "event_columns")  # chosen in the table of columns
_KEYED_BY_NEW_NAMES = ("factors", "dummies")  # other mappings are keyed by columns
_NAME_CELLS = ("dependent_raters",)  # other lists of names are of columns
_RANGE = re.compile(r"(?<![\w.-])(\d{1,4}) *[-–] *(\d{1,4})(?![\w.-])")


@dataclass(frozen=True)
class Input:
    """One control: text or a choice of words, a choice of one column, or ticks for several."""

    kind: Literal["plain", "column", "columns"]
    annotation: Any = str

    @cached_property
    def _adapter(self) -> TypeAdapter[Any]:
        return TypeAdapter(self.annotation)

    @property
    def words(self) -> list[str]:
        """The choices, where the field takes no number or list besides."""
        alternatives = [*_alternatives(self.annotation)]
        if bool in alternatives:
            return ["true", "false"]
        words = [word for each in alternatives if get_origin(each) is Literal for word in get_args(each)]
        is_typed = any(each in (int, float) for each in alternatives) or self.accepts([])
        return [] if is_typed else [word for word in words if isinstance(word, str)]

    def accepts(self, value: Any) -> bool:
        try:
            self._adapter.validate_python(value)
        except ValidationError:
            return False
        return True

    def read(self, text: str) -> Any:
        """The first reading that the field accepts. If there is none, the schema will say what is wrong."""
        return next(filter(self.accepts, _readings(text)), text)

    def write(self, value: Any) -> str:
        """As one would type it, or as JSON where that would be read as something else."""
        if value is None:
            return ""
        items = value if isinstance(value, list) else [value]
        text = (
            ", ".join(each if isinstance(each, str) else json.dumps(each) for each in items) if value else ""
        )
        for attempt in (text.strip(), "none"):
            if attempt and attempt.isprintable() and self.read(attempt) == value:
                return attempt
        return json.dumps(value, ensure_ascii=False)


@dataclass(frozen=True)
class Entries:
    """Any number of entries, each with the same controls.

    An entry of a mapping has a `key` and a `value`, one of a list has a `value`, and a record has its fields.
    """

    container: Literal["mapping", "list", "records"]
    parts: dict[str, Input]
    can_be_none: bool = False  # having no entry at all differs from leaving the field open


def fields_of(family: str, part: str) -> dict[str, FieldInfo]:
    """Of "model" or "options"."""
    if part == "options":
        return Options.model_fields
    fields = FAMILIES[family or OPEN_FAMILY].model_fields
    # To name one of the Gaussian mixture's own fields is to choose that family.
    left_out = ("family", *(GAUSSIAN_FIELDS if family == AUTOMATIC else ()))
    return {name: field for name, field in fields.items() if name not in left_out}


@cache
def shapes_of(family: str, part: str) -> dict[str, Input | Entries]:
    """All the fields but those of the table of columns and the box of JSON."""
    shapes: dict[str, Input | Entries] = {}
    for name, field in fields_of(family, part).items():
        if name not in ("columns", *PER_COLUMN, *JSON_OPTIONS):
            shapes[name] = _shape(name, field)
        elif name == "transforms" and Input("plain", field.annotation).accepts("auto"):
            shapes[name] = Input("plain", field.annotation)  # for all columns at once
    return shapes


def words_in(annotation: Any) -> Iterator[str]:
    """The literal words at any depth of a type."""
    if get_origin(annotation) is Literal:
        yield from (each for each in get_args(annotation) if isinstance(each, str))
    else:
        for inner in get_args(annotation):
            yield from words_in(inner)


def _shape(name: str, field: FieldInfo) -> Input | Entries:
    whole = Input("plain", field.rebuild_annotation())
    if name.endswith("_column"):
        return Input("column")
    only, *others = _alternatives(field.annotation)
    if others or name in _NAME_CELLS:
        return whole
    if _is_names(only):
        return Input("columns")
    if get_origin(only) is dict:
        value = get_args(only)[1]
        parts = {
            "key": Input("plain" if name in _KEYED_BY_NEW_NAMES else "column"),
            "value": Input("columns") if _is_names(value) else Input("plain", value),
        }
        return Entries("mapping", parts, field.default is None and whole.accepts({}))
    if get_origin(only) is list:
        (item, *_) = _alternatives(get_args(only)[0])
        if _is_names(item):
            return Entries("list", {"value": Input("columns")})
        if get_origin(item) is None and issubclass(item, BaseModel):
            parts = {
                key: Input("plain", each.rebuild_annotation()) for key, each in item.model_fields.items()
            }
            return Entries("records", parts)
    return whole


def _alternatives(annotation: Any) -> Iterator[Any]:
    """The bare types of a union, without None."""
    if get_origin(annotation) is Annotated:
        yield from _alternatives(get_args(annotation)[0])
    elif get_origin(annotation) in (Union, UnionType):
        for inner in get_args(annotation):
            yield from _alternatives(inner)
    elif annotation is not NoneType:
        yield annotation


def _is_names(annotation: Any) -> bool:
    return all(each in (list[str], tuple[str, str]) for each in _alternatives(annotation))


def _readings(text: str) -> Iterator[Any]:
    """What typed text may stand for, the plainest first."""
    if (value := _json_or_text(text)) is not text:
        yield value
    items = [each.strip() for each in text.split(",") if each.strip()]
    if len(items) > 1:
        yield [*map(_json_or_text, items)]
        yield items
    yield text
    if text == "none":
        yield from ([], {})
    yield [value]
    yield [items]
    yield [*map(_json_or_text, _RANGE.sub(_write_out, text).replace(",", " ").split())]


def _json_or_text(text: str) -> Any:
    with suppress(ValueError):
        if (value := from_json(text, allow_inf_nan=False)) is not None:
            return value
    return text


def _write_out(span: re.Match[str]) -> str:
    return " ".join(map(str, range(int(span[1]), int(span[2]) + 1))) or span[0]
