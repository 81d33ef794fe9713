"""Tables as JSON Lines, in both directions. They need no library, and a column may mix its types."""

import json
from pathlib import Path
from typing import Any

from emserve.client.frames import Frame, categories_of, json_cell, time_zone_of, values_of
from emserve.client.table import ListCells


def write_frame(frame: Frame, path: Path) -> None:
    """A line of Table Schema, with the columns' names, categories and time zones, and then a list for each row."""
    # What JSON cannot hold goes as an object, which the reader refuses with its column and row.
    encode = json.JSONEncoder(default=lambda _: {}).encode
    fields = [_field(name, column) for name, column in zip(frame.names, frame.columns, strict=True)]
    columns = list(map(values_of, frame.columns))
    with path.open("w") as file:
        print(encode({"schema": {"fields": fields}}), file=file)
        file.writelines(encode(list(map(json_cell, row))) + "\n" for row in zip(*columns, strict=True))


def _field(name: str, column: Any) -> dict[str, Any]:
    if zone := time_zone_of(column):
        return {"name": name, "tz": zone}
    if (declared := categories_of(column)) is None:
        return {"name": name}
    categories, is_ordered = declared
    return {"name": name, "constraints": {"enum": categories}, "ordered": is_ordered}


def read_reply(content: bytes) -> tuple[ListCells, dict[str, Any]]:
    """The cells and the footer of a reply in `format=ndjson`."""
    *batches, footer = map(json.loads, content.splitlines())
    columns: dict[str, list[Any]] = {}
    for batch in batches:
        for name, values in batch["columns"].items():
            columns.setdefault(name, []).extend(values)
    return ListCells(columns, batches[0]["types"]), footer
