"""Rows that break a rule of their sequence or subject. The first is refused, or each fails only itself."""

from collections.abc import Callable

import numpy as np

from emserve.errors import InvalidRequest, Notice
from emserve.numerics.arrays import Array

Refusal = Callable[[int], InvalidRequest]  # from a row's number, counted from 1


class RowFaults:
    def __init__(self, collect: bool = False) -> None:
        self.collects = collect
        self._found: list[tuple[Array, Refusal]] = []

    def add(self, rows: Array, refusal: Refusal) -> None:
        """`rows` are places in the table as it was given."""
        if not len(rows):
            return
        if not self.collects:
            raise refusal(int(rows.min()) + 1)
        self._found.append((np.sort(rows), refusal))

    def within(self, span: slice) -> dict[int, Notice]:
        """The first fault of each row, by its place in the span."""
        errors = {}
        for rows, refusal in reversed(self._found):
            for row in rows[slice(*np.searchsorted(rows, [span.start, span.stop]))].tolist():
                error = refusal(row + 1)
                errors[row - span.start] = Notice(error.code, error.detail)
        return errors
