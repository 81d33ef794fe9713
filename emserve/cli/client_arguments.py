"""The arguments that several of the client's commands take, and how their text is read."""

import csv
import json
from typing import Annotated, Any, Literal

import typer

from emserve.file_options import FILE_OPTIONS, REPEATABLE

Url = Annotated[
    str | None, typer.Option(help="The service.", show_default="EMSERVE_URL, or http://127.0.0.1:8000")
]
FitName = Annotated[str, typer.Argument(metavar="FIT", help="A fit's id, or an alias.")]
Read = Annotated[
    list[str] | None,
    typer.Option(
        metavar="KEY=VALUE",
        help=f"How to read FILE: {', '.join(FILE_OPTIONS)}.",
    ),
]
Metadata = Annotated[
    list[str] | None, typer.Option(metavar="KEY=VALUE", help="A pair in the fit's metadata.")
]
Continue = Annotated[
    bool | None,
    typer.Option("--continue/--afresh", help="Sequences: whether the rows follow the training rows."),
]
Keep = Annotated[list[str] | None, typer.Option(help="Input columns to carry through.")]
Explain = Annotated[int, typer.Option(min=0, help="Give this many of each row's most surprising cells.")]
OnError = Annotated[
    Literal["fail", "null"], typer.Option(help="With null, a row that cannot be scored fails only itself.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the reply as JSON, and nothing else.")]


def pairs_of(given: list[str] | None, flag: str) -> list[tuple[str, str]]:
    parts = [pair.partition("=") for pair in given or []]
    if not all(key and sign for key, sign, _ in parts):
        raise typer.BadParameter(f"write KEY=VALUE, with one {flag} for each.", param_hint=flag)
    return [(key, value) for key, _, value in parts]


def names_of(given: list[str]) -> list[str]:
    return [name for names in csv.reader(given, skipinitialspace=True) for name in names]


def fields_of(given: list[str] | None, flag: str) -> dict[str, Any]:
    return {key: _value(key, text) for key, text in pairs_of(given, flag)}


def _value(key: str, text: str) -> Any:
    """JSON if it parses as JSON, and otherwise text. A column's name is always text, and a list may be a,b."""
    if key.endswith("_column"):
        return text
    if (key.endswith("columns") or key in ("random_effects", "fixed")) and not text.startswith(("[", "{")):
        return names_of([text])
    try:
        return json.loads(text)
    except ValueError:
        return text


def file_options_of(given: list[str] | None) -> dict[str, Any]:
    pairs = pairs_of(given, "--read")
    lists = {name: [value for key, value in pairs if key == name] or None for name in REPEATABLE}
    return dict(pairs) | lists
