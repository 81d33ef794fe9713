"""Text for a terminal: tables, numbers, and users' words made harmless."""

import math
import re
import shutil
import sys
import textwrap
from collections.abc import Container, Iterator, Sequence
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


def spelled(values: Sequence[Any], *, one_scale: bool = True) -> list[str]:
    """Values that are read side by side, with the same decimals: enough to tell the numbers apart.

    Without `one_scale` they may be in different units, so a small one beside a large one keeps its digits.
    """
    numbers = [value for value in values if isinstance(value, int | float)]
    size = max(map(abs, numbers), default=0) or 1
    spread = (max(numbers) - min(numbers) if numbers else 0) or size
    digits = min(max(DIGITS, 2 + _order(size) - _order(spread)), 10)
    decimals = max(digits - 1 - (0 if 0.1 <= size < 1 else _order(size)), 0)
    decimals = 0 if all(number == round(number) for number in numbers) else decimals
    style = f"z,.{decimals}f" if 1e-4 <= size < 1e15 else f".{digits - 1}e"
    faint = 0 if one_scale or size <= 1 else 10.0 ** (1 - decimals)  # shares and loadings may round to 0

    def spell(value: Any) -> str:
        if value is None or isinstance(value, str):
            return value or "-"
        return format(value, ".3g" if 0 < abs(value) < faint else style)

    return [spell(value) for value in values]


def _order(number: float) -> int:
    return math.floor(math.log10(number))


def table(rows: Sequence[Sequence[str]], left: Container[int] = (0,), indent: str = "") -> str:
    """The first row is the header. What is too wide goes on below, beside the first column again."""
    cells = [[clipped(cell, CELL_WIDTH) for cell in row] for row in rows]
    n_headers = 1
    if len(indent) + sum(_widths(cells)) + len(GAP) * (len(cells[0]) - 1) > width():
        halves = [name.rpartition(" ")[::2] for name in cells[0]]
        cells[:1], n_headers = map(list, zip(*halves, strict=True)), 2
    widths = _widths(cells)
    blocks: list[list[int]] = [[0]]
    for place in range(1, len(widths)):
        needed = len(indent) + widths[place] + sum(widths[other] + len(GAP) for other in blocks[-1])
        if needed > width() and len(blocks[-1]) > 1:
            blocks.append([0])
        blocks[-1].append(place)

    def lines(places: list[int]) -> Iterator[str]:
        for number, row in enumerate(cells):
            padded = (_padded(row[place], widths[place], place in left) for place in places)
            line = (indent + GAP.join(padded)).rstrip()
            if number >= n_headers:
                yield line
            elif line:
                yield typer.style(line, dim=True)

    return "\n\n".join("\n".join(lines(places)) for places in blocks)


def clipped(text: str, room: int) -> str:
    text = printable(text)
    return set_cell_size(text, room - 1) + "…" if cell_len(text) > room and sys.stdout.isatty() else text


def _widths(cells: list[list[str]]) -> list[int]:
    return [max(map(cell_len, column)) for column in zip(*cells, strict=True)]


def _padded(text: str, room: int, is_left: bool) -> str:
    padding = " " * (room - cell_len(text))
    return text + padding if is_left else padding + text
