"""Text for a terminal: tables, numbers, and users' words made harmless."""

import math
import re
import shutil
import sys
import textwrap
from collections.abc import Sequence
from typing import Any

import typer
from rich.cells import cell_len, set_cell_size

# Control codes, line separators, halves of surrogate pairs, and marks that reverse the direction of text.
UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
CELL_WIDTH, GAP = 32, "  "
DIGITS = 4


def printable(text: str) -> str:
    return UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def width() -> int:
    """Output for a file or a program is not wrapped."""
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else sys.maxsize


def heading(text: str) -> str:
    return typer.style(printable(text), bold=True)


def paragraph(text: str, bullet: str = "") -> str:
    indents: dict[str, Any] = {"initial_indent": bullet, "subsequent_indent": " " * len(bullet)}
    return textwrap.fill(printable(text), width(), break_long_words=False, break_on_hyphens=False, **indents)


def spelled(values: Sequence[Any]) -> list[str]:
    """Values that are read side by side, with the same decimals: enough to tell the numbers apart."""
    numbers = [value for value in values if isinstance(value, int | float)]
    size = max(map(abs, numbers), default=0) or 1
    spread = (max(numbers) - min(numbers) if numbers else 0) or size
    digits = min(max(DIGITS, 2 + _order(size) - _order(spread)), 10)
    if not 1e-4 <= size < 1e15:
        style = f".{digits - 1}e"
    elif all(number == round(number) for number in numbers):
        style = "z,.0f"
    else:
        style = f"z,.{max(digits - 1 - (0 if 0.1 <= size < 1 else _order(size)), 0)}f"
    return [
        "-" if value is None else value if isinstance(value, str) else format(value, style)
        for value in values
    ]


def _order(number: float) -> int:
    return math.floor(math.log10(number))


def table(rows: Sequence[Sequence[str]], n_left: int = 1, indent: str = "") -> str:
    """The first row is the header. What is too wide goes on below, beside the first column again."""
    cells = [[_clipped(printable(cell)) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    blocks: list[list[int]] = [[0]]
    for place in range(1, len(widths)):
        needed = len(indent) + widths[place] + sum(widths[other] + len(GAP) for other in blocks[-1])
        if needed > width() and len(blocks[-1]) > 1:
            blocks.append([0])
        blocks[-1].append(place)

    def line(row: list[str], places: list[int]) -> str:
        pads = (
            (row[place], " " * (widths[place] - cell_len(row[place])), place < n_left) for place in places
        )
        return (
            indent + GAP.join(cell + pad if is_left else pad + cell for cell, pad, is_left in pads)
        ).rstrip()

    return "\n\n".join(
        "\n".join([typer.style(line(cells[0], places), dim=True), *(line(row, places) for row in cells[1:])])
        for places in blocks
    )


def _clipped(text: str) -> str:
    is_long = cell_len(text) > CELL_WIDTH and sys.stdout.isatty()
    return set_cell_size(text, CELL_WIDTH - 1) + "…" if is_long else text
