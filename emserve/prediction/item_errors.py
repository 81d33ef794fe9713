"""`on_error=null` where the reply has an entry for each item, and not for each row."""

from collections.abc import Iterator, Sequence

import numpy as np

from emserve.errors import Notice
from emserve.numerics.arrays import Array
from emserve.prediction.columns import Columns, struct_of, with_errors
from emserve.prediction.row_errors import CheckedTable
from emserve.tables.table import Table


class ItemErrors:
    """An item fails with its first bad row. A row that names no item gets an entry after all the items."""

    def __init__(self, checked: CheckedTable, item_of_row: Array) -> None:
        self._checked = checked
        self._errors: dict[int, Notice] = {}
        for _, places, errors in checked.all_errors():
            for row in sorted(errors):
                if places[row] >= 0:
                    self._errors.setdefault(int(item_of_row[places[row]]), errors[row])

    def of_items(self, span: slice, columns: Columns) -> Columns:
        errors = {
            item - span.start: error for item, error in self._errors.items() if span.start <= item < span.stop
        }
        n_items = span.stop - span.start
        return with_errors(columns, n_items, np.arange(n_items), errors) | {"item": columns["item"]}

    def of_rows_left_out(self, like: Columns, table: Table, keep: Sequence[str]) -> Iterator[Columns]:
        if self._checked.n_rows == table.n_rows:
            return
        for given, places, errors in self._checked.all_errors():
            if rows := np.flatnonzero(places < 0).tolist():
                reasons = {place: errors[row] for place, row in enumerate(rows)}
                columns = with_errors(like, len(rows), np.empty(0, dtype=int), reasons)
                if keep:
                    columns["kept"] = struct_of(table.read(keep, given.start, given.stop).take(rows))
                yield columns
