"""Tables whose rows or columns are not what the family takes them for."""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import reduce
from operator import or_

import numpy as np

from emserve.errors import Notice
from emserve.fitting.data_checks.data import MOST_NAMED, CheckedData, listed
from emserve.numerics.arrays import Array
from emserve.specs.column_selection import NUMERIC

MOST_EXTRA_ROWS = 3  # beside a matrix: the means, the standard deviations and n
ROUNDING = 0.011  # of a correlation printed to two places
FEWEST_ANSWERS = 20  # below this, columns may complement each other by chance
LEAST_OVERLAP = 5.0  # rows in which two of a question's columns would be 1, if they were unrelated
WIDEST_QUESTION = 200  # columns


def matrix_as_rows(data: CheckedData) -> Iterator[Notice]:
    columns = [c for c in data.table.columns if c.type in NUMERIC and not c.is_row_number]
    d = len(columns)
    if d < 3 or not d <= data.sample.num_rows <= d + MOST_EXTRA_ROWS:
        return
    cells = np.stack([data.numbers(column) for column in columns], axis=1)
    for first in range(len(cells) - d + 1):
        if kind := _matrix_kind(cells[first : first + d]):
            detail = (
                f"Rows {first + 1} to {first + d} of the columns {listed(c.name for c in columns)} form a {kind} "
                f"matrix, but they are fitted as {d} observations, so the result means nothing. Send the data "
                "that the matrix came from, with one row for each observation."
            )
            yield Notice("matrix_as_rows", detail)
            return


def _matrix_kind(square: Array) -> str | None:
    """Either triangle may be left empty."""
    matrix = np.where(np.isnan(square), square.T, square)
    diagonal = matrix.diagonal()
    if not np.allclose(matrix, matrix.T, rtol=1e-3, atol=0):
        return None
    if not diagonal.any():
        return "distance" if (matrix >= 0).all() else None
    if (diagonal <= 0).any() or (abs(matrix) > (1 + ROUNDING) * np.sqrt(np.outer(diagonal, diagonal))).any():
        return None
    return "correlation" if np.allclose(diagonal, 1, atol=ROUNDING) else "covariance"


def dummy_coding(data: CheckedData) -> Iterator[Notice]:
    """For the families that take columns to be independent given the class, or given an ability."""
    if not (data.setting("distributions") or data.setting("item_model")):
        return
    ones, answered = {}, {}  # each a set of rows, as the bits of an integer
    for column in data.modelled:
        if column.n_distinct == 2 and (column.minimum, column.maximum) == (0, 1):
            cells = data.numbers(column)
            ones[column.name], answered[column.name] = _bits(cells == 1), _bits(~np.isnan(cells))
    questions = list(_complete_questions(ones, answered))
    taken = {name for question in questions for name in question}
    rest = {name: rows for name, rows in ones.items() if name not in taken}
    questions += _questions_without_baseline(rest, data.sample.num_rows)
    if questions:
        more = f"; and {len(questions) - MOST_NAMED} more sets" if len(questions) > MOST_NAMED else ""
        detail = (
            f"These columns look like one question in dummy coding, as no row has a 1 in two of them: "
            f"{'; likewise '.join(map(listed, questions[:MOST_NAMED]))}{more}. The model takes columns to be "
            "independent but for what is hidden, so it invents classes or an ability to explain that. Send each "
            "question as one column of categories."
        )
        yield Notice("dummy_coded", detail)


def _bits(mask: Array) -> int:
    return int.from_bytes(np.packbits(mask).tobytes())


def _complete_questions(ones: dict[str, int], answered: dict[str, int]) -> Iterator[list[str]]:
    """Sets of columns of which exactly one is 1 in each row, whatever their names."""
    names = list(ones)
    while names:
        first = names.pop(0)
        question, covered = [first], ones[first]
        for name in names[:WIDEST_QUESTION]:
            if covered != answered[first] and not covered & ones[name]:
                question.append(name)
                covered |= ones[name]
        if covered == answered[first] and len(question) > 1 and covered.bit_count() >= FEWEST_ANSWERS:
            names = [name for name in names if name not in question]
            yield question


def _questions_without_baseline(ones: dict[str, int], n_rows: int) -> Iterator[list[str]]:
    """Sets of which at most one is 1. Distinct classes can give that too, so their names must share a stem."""
    stems = defaultdict(list)
    for name in ones:
        for separator in re.finditer(r"(?<=.)[\W_]", name):
            stems[name[: separator.end()]].append(name)
    taken: set[str] = set()
    for stem in sorted(stems, key=len):
        question = stems[stem]
        counts = np.array([ones[name].bit_count() for name in question], dtype=float)
        is_exclusive = reduce(or_, map(ones.__getitem__, question)).bit_count() == counts.sum()
        overlap = (counts.sum() ** 2 - counts @ counts) / (2 * n_rows)
        if is_exclusive and overlap >= LEAST_OVERLAP and taken.isdisjoint(question):
            taken.update(question)
            yield question


def binary_items(data: CheckedData) -> Iterator[Notice]:
    binary = [column.name for column in data.modelled if column.n_distinct == 2]
    # In a few rows, a measurement may have two values by chance.
    if data.spec.family != "factor_analysis" or data.table.n_rows < FEWEST_ANSWERS:
        return
    if len(binary) >= max(2, len(data.modelled) / 2):
        detail = (
            f"Columns {listed(binary)} have only two values each. Factor analysis takes them for measurements, "
            "so it understates their loadings, and may find factors that only reflect how common each answer "
            "is. Use the family 'item_response'."
        )
        yield Notice("binary_items", detail)
