"""The fields of families in which rows are the steps of sequences."""

from dataclasses import replace
from typing import Any, ClassVar, Literal, Self

from emserve.em.data import Rows
from emserve.specs.base import Components
from emserve.specs.column_selection import ColumnSelector
from emserve.specs.layout import Layout


class Sequences(Components):
    """For families in which rows are the steps of sequences."""

    unit: ClassVar[Literal["row", "sequence", "item"]] = "sequence"

    sequence_column: str | None = None
    """Tells sequences apart. Default: the table is one sequence."""
    time_column: str | None = None
    """Orders the rows. Default: the only datetime column, else the file's order."""

    def claim_roles(self, selector: ColumnSelector) -> Layout:
        layout, single = super().claim_roles(selector), True
        if self.sequence_column is not None:
            single = selector.role(self.sequence_column, "sequence_column").n_distinct == 1
        time_column = self.time_column
        if time_column is None:
            dated = [
                c.name
                for c in selector.table.columns
                if c.type == "datetime" and c.name != self.sequence_column
            ]
            if len(dated) == 1:
                time_column = dated[0]
            elif dated:
                selector.warn(
                    "file_order",
                    "Several columns hold dates, so rows keep the file's order. Set time_column.",
                )
        if time_column is not None:
            selector.role(time_column, "time_column")
        return replace(
            layout, group_column=self.sequence_column, time_column=time_column, single_sequence=single
        )

    def resolved(self, selector: ColumnSelector, layout: Layout, **fields: Any) -> tuple[Self, Layout]:
        return super().resolved(selector, layout, time_column=layout.time_column, **fields)

    def most_components(self, sample: Rows) -> tuple[int, str]:
        return len(sample), "rows"
