"""The categories and time zones that pandas, polars, Arrow and a Table Schema declare."""

import base64
import json
from collections.abc import Callable, Mapping
from typing import Any

import pyarrow as pa

from emserve.tables.cells import as_levels, is_time
from emserve.tables.columns import Declared
from emserve.wire import ORDERS_KEY

MAX_ORDERED_LEVELS = 1_000


def declared_categories(
    schema: pa.Schema, categories_of: Callable[[int], pa.Array | None]
) -> dict[str, Declared]:
    """By column name. `categories_of` gives the dictionary of the column at a place, if it is known."""
    orders = json.loads((schema.metadata or {}).get(ORDERS_KEY, "{}"))
    declared = {}
    for place, field in enumerate(schema):
        if zone := getattr(field.type, "tz", None):
            declared[field.name] = Declared(time_zone=zone)
        if not pa.types.is_dictionary(field.type) or is_time(field.type.value_type):
            continue
        order = None
        if field.type.ordered:
            order = _as_order(
                _as_array(orders[field.name]) if orders.get(field.name) else categories_of(place)
            )
        declared[field.name] = Declared(is_categorical=True, is_ordered=field.type.ordered, order=order)
    return declared


def declared_in_table(table: pa.Table) -> dict[str, Declared]:
    def categories_of(place: int) -> pa.Array | None:
        chunks = table.column(place).unify_dictionaries().chunks
        return chunks[0].dictionary if chunks else None

    return declared_categories(table.schema, categories_of)


def declared_in_schema(fields: list[dict[str, Any]]) -> dict[str, Declared]:
    """From the fields of a Table Schema, as pandas writes them: a `tz`, or an `enum` that may be `ordered`."""
    declared = {}
    for field in fields:
        if zone := field.get("tz"):
            declared[field["name"]] = Declared(time_zone=zone)
        if categories := field.get("constraints", {}).get("enum"):
            is_ordered = bool(field.get("ordered"))
            order = _as_order(_as_array(categories)) if is_ordered else None
            declared[field["name"]] = Declared(is_categorical=True, is_ordered=is_ordered, order=order)
    return declared


def written_schema(metadata: Mapping[bytes, bytes] | None) -> pa.Schema | None:
    """The schema that a Parquet file was written from. Reading the file loses its categories of numbers."""
    encoded = (metadata or {}).get(b"ARROW:schema")
    return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(encoded))) if encoded else None


def _as_array(categories: list[Any]) -> pa.Array:
    """JSON's values, which may be of several types."""
    return pa.array([each if isinstance(each, str) else json.dumps(each) for each in categories], pa.string())


def _as_order(categories: pa.Array | None) -> list[str] | None:
    if categories is None or len(categories) > MAX_ORDERED_LEVELS or pa.types.is_nested(categories.type):
        return None
    return list(dict.fromkeys(as_levels(categories).drop_null().to_pylist()))
