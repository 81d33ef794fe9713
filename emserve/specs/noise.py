"""The `noise_component` field, and the box that the noise is spread over."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, Self

import numpy as np
from pydantic import Field, StrictBool

from emserve.distributions.uniform_noise import DENSITY, Box, UniformNoise
from emserve.em.constraints.selection import Constraint, bad_fixed
from emserve.em.data import Rows
from emserve.em.parameters import parse_parameter
from emserve.numerics.arrays import Array
from emserve.specs.base import Components
from emserve.specs.column_selection import ColumnSelector
from emserve.specs.layout import Layout
from emserve.specs.scan import rows_with_weight
from emserve.tables.table import Table

ROUNDING = 1e-3  # of a density written by hand, relative to it
FLAT = 1e-12  # the least eigenvalue of correlations, below which the columns are functions of each other

Slices = Callable[[], Iterable[tuple[Array, Array]]]  # a pass over the data: cells [d, n] and weights [n]


class Noise(Components):
    noise_component: StrictBool | Annotated[float, Field(gt=0, strict=True)] = False
    """Adds a uniform component for rows that belong to no cluster. A number is its volume, after any transforms;
    true takes the smaller of the data's bounding boxes, on the columns and on the principal components."""

    def expects_far_cells(self, name: str) -> bool:
        return self.noise_component is not False

    def resolved(self, selector: ColumnSelector, layout: Layout, **fields: Any) -> tuple[Self, Layout]:
        if self.noise_component is not False:
            slices = partial(_slices, selector.table, layout)
            if self.noise_component is True:
                box = smallest_box(slices, layout)
            else:
                box = _bounding_box(slices, layout).with_log_volume(np.log(self.noise_component))
            if "noise_density" in selector.fixed:
                if (density := selector.init.get("noise_density")) is None:
                    raise bad_fixed("noise_density", "but options.init gives it no value")
                log_volume = -np.log(parse_parameter("noise_density", DENSITY, density)[0])
                if self.noise_component is not True and abs(log_volume - box.log_volume) > ROUNDING:
                    problem = "but it is not 1 over the volume in model.noise_component. Set that to true"
                    raise bad_fixed("noise_density", problem)
                box = box.with_log_volume(log_volume)
            layout = replace(layout, noise_box=box)
        return super().resolved(selector, layout, **fields)

    def layout_of_group(self, layout: Layout, rows: Rows) -> dict[str, Any]:
        if layout.noise_box is None:
            return {}
        rows = rows.select(rows.weights > 0)

        def slices() -> list[tuple[Array, Array]]:
            return [(rows.values, rows.weights)]

        if self.noise_component is True and "noise_density" not in layout.fixed:
            return {"noise_box": smallest_box(slices, layout)}
        return {"noise_box": _bounding_box(slices, layout).with_log_volume(layout.noise_box.log_volume)}

    def uniform_noise(self, layout: Layout) -> UniformNoise | None:
        if layout.noise_box is None:
            return None
        is_estimated = self.noise_component is True and "noise_density" not in layout.fixed
        return UniformNoise(layout.noise_box, is_estimated)

    def short_forms(self, layout: Layout, fixed: frozenset[str]) -> list[Constraint]:
        """A fixed density is no parameter of EM's: it has sized the box."""
        return super().short_forms(layout, fixed - {"noise_density"} if layout.noise_box else fixed)


def _slices(table: Table, layout: Layout) -> Iterator[tuple[Array, Array]]:
    for rows in rows_with_weight(
        table, Layout(layout.variables, layout.weight_column), len(layout.variables)
    ):
        yield rows.values, rows.weights


def _extent(pieces: Iterator[Array]) -> tuple[Array, Array]:
    """The middle and the width of each coordinate, over pieces [d, n]."""
    ends = [
        (np.fmin.reduce(piece, axis=1, initial=np.inf), np.fmax.reduce(piece, axis=1, initial=-np.inf))
        for piece in pieces
    ]
    low, high = np.min([low for low, _ in ends], axis=0), np.max([high for _, high in ends], axis=0)
    return (low + high) / 2, high - low


def smallest_box(slices: Slices, layout: Layout) -> Box:
    upright = _bounding_box(slices, layout)
    tilted = _principal_box(slices, layout, upright)
    return tilted if tilted and tilted.log_volume < upright.log_volume else upright


def _bounding_box(slices: Slices, layout: Layout) -> Box:
    centre, widths = _extent(values for values, _ in slices())
    # A column can be constant or empty in the rows that have weight.
    sides = tuple(np.where(widths > 0, widths, [variable.scale for variable in layout.variables]).tolist())
    return Box(tuple(np.nan_to_num(centre).tolist()), sides, sides)


def _principal_box(slices: Slices, layout: Layout, upright: Box) -> Box | None:
    """Around the complete rows. None if they are the fewer, or lie in a plane."""
    d, n_rows, n_complete = len(layout.variables), 0, 0
    moments = np.zeros((d + 1, d + 1))
    for values, weights in slices():
        complete = ~np.isnan(values).any(axis=0)
        points = np.concatenate([values[:, complete], np.ones((1, complete.sum()))])
        moments += (points * weights[complete]) @ points.T
        n_rows, n_complete = n_rows + len(weights), n_complete + points.shape[1]
    if d == 1 or n_complete <= d or 2 * n_complete < n_rows:
        return None
    scatter = moments[:d, :d] - np.outer(moments[:d, d], moments[:d, d]) / moments[d, d]
    norms = np.sqrt(scatter.diagonal())
    if not (norms > 0).all() or np.linalg.eigvalsh(scatter / np.outer(norms, norms))[0] < FLAT:
        return None
    axes = np.linalg.eigh(scatter)[1].T
    centre, sides = _extent(axes @ values[:, ~np.isnan(values).any(axis=0)] for values, _ in slices())
    return Box(
        tuple((centre @ axes).tolist()),
        upright.widths,
        tuple(sides.tolist()),
        tuple(map(tuple, axes.tolist())),
    )
