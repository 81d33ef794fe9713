"""The `transforms` field: the scale on which a column is bell-shaped."""

from collections.abc import Sequence
from typing import Literal, Self

from emserve.em.data import Transform, Variable
from emserve.specs.base import Components
from emserve.specs.column_selection import ColumnSelector, is_constant
from emserve.specs.forms import Form
from emserve.specs.kinds import NUMERIC
from emserve.specs.layout import Layout
from emserve.specs.suitable_forms import Cells, scale_forms
from emserve.tables.columns import Column


class Transforms(Components):
    transforms: dict[str, Transform] | Literal["auto"] = {}
    """Gaussian column → log or log1p, applied again in prediction. Parameters are on that scale. With "auto", the
    criterion chooses each column's."""

    @property
    def named_transforms(self) -> dict[str, Transform]:
        return {} if self.transforms == "auto" else self.transforms

    def claim_roles(self, selector: ColumnSelector) -> Layout:
        selector.scales_are_open = self.transforms == "auto"
        return super().claim_roles(selector)

    def gaussian_variables(self, selector: ColumnSelector, columns: Sequence[Column]) -> tuple[Variable, ...]:
        """On their own scale for now, where "auto" leaves it to the fit."""
        variables = selector.gaussian(columns, self.named_transforms)
        if self.transforms == "auto" and not selector.init:
            for column in columns:
                if column.type in NUMERIC and (column.minimum or 0) >= 0 and not is_constant(column):
                    cells = Cells(selector, column)
                    if len(forms := scale_forms(cells)) > 1:
                        cells.offer(forms)
        return variables

    def resolved(self, selector: ColumnSelector, layout: Layout, **fields: object) -> tuple[Self, Layout]:
        return super().resolved(selector, layout, transforms=self.named_transforms, **fields)

    def with_forms(self, forms: dict[str, Form]) -> Self:
        transforms = {name: each for name, each in self.named_transforms.items() if name not in forms}
        transforms |= {name: form.transform for name, form in forms.items() if form.transform}
        return super().with_forms(forms).model_copy(update={"transforms": transforms})
