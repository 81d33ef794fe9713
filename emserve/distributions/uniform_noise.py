"""A share ε of the rows that belongs to no component, and is spread evenly over a box (Banfield and Raftery, 1993).

The density keeps its value outside the box, so that a new row far from everything is noise too.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from emserve.distributions.probabilities import Probabilities
from emserve.em.axes import NamedArray
from emserve.em.data import Variable
from emserve.em.means import is_transformed
from emserve.em.parameters import ParameterSpec, parse_parameters
from emserve.errors import Notice
from emserve.numerics import simplex
from emserve.numerics.arrays import Array, Parameters, Statistics, Sums

SHARES = "noise_shares"  # 1 − ε and ε
ROWS_PER_COLUMN, NOTABLE_SHARE = 10, 0.1
DENSITY = ParameterSpec((), "positive", 0)
_PUBLIC = {"noise_weight": ParameterSpec((), "probability", 0), "noise_density": DENSITY}


@dataclass(frozen=True)
class Box:
    """On the scale on which a family sees the columns."""

    centre: tuple[float, ...]
    widths: tuple[float, ...]  # along the columns
    sides: tuple[float, ...]  # along its own axes
    axes: tuple[tuple[float, ...], ...] | None = None  # one in each row; None if they are the columns

    @property
    def log_volume(self) -> float:
        return float(np.log(self.sides).sum())

    def means(self, variables: Sequence[Variable]) -> Array:
        """[d] as em/means.py holds them. For y uniform on ±w/2, log E exp(y) = w/2 + log((1 − exp −w) / w)."""
        widths = np.array(self.widths)
        gaps = widths / 2 + np.log(-np.expm1(-widths) / widths)
        return np.array(self.centre) + np.where(is_transformed(variables), gaps, 0)

    def squared_distances(self, values: Array) -> Array:
        """[n] from the box to rows [d, n], in standard deviations of the noise along its sides. 0 inside it."""
        offsets = values - np.array(self.centre)[:, None]
        sides = np.array(self.sides)[:, None]
        if self.axes is None:
            return _squared_excess(offsets, sides)
        # A row with missing cells has no place on tilted axes, so it is measured from the box's shadow on the columns.
        axes = np.array(self.axes)
        from_shadow = _squared_excess(offsets, abs(axes).T @ sides)
        return np.where(np.isnan(values).any(axis=0), from_shadow, _squared_excess(axes @ offsets, sides))

    def with_log_volume(self, log_volume: float) -> "Box":
        """Of the same shape, about the same centre."""
        stretch = np.exp((log_volume - self.log_volume) / len(self.sides))
        widths, sides = (tuple((stretch * np.array(each)).tolist()) for each in (self.widths, self.sides))
        return replace(self, widths=widths, sides=sides)


def _squared_excess(offsets: Array, sides: Array) -> Array:
    """A uniform variable's variance is its range squared, over 12."""
    return 12 * (np.fmax(abs(offsets) / sides - 0.5, 0) ** 2).sum(axis=0)


class UniformNoise(Probabilities):
    """As a factor of each component's density it is 1 − ε. The mixture adds the noise's own term."""

    def __init__(self, box: Box, is_estimated: bool) -> None:
        """An estimated volume counts as a parameter."""
        super().__init__(SHARES, "noise_counts", (2,), axes=())
        self.box = box
        self.n_estimated = int(is_estimated)

    def log_uniform(self, values: Array) -> Array:
        """[n] of each row's observed cells.

        The margins of a tilted box have no simple form. One cell is taken as uniform over its width, and each further
        cell takes an equal part of what the tilt saves.
        """
        observed = ~np.isnan(values)
        log_widths = np.log(self.box.widths)
        further = np.maximum(observed.sum(axis=0) - 1, 0) / max(len(observed) - 1, 1)
        return further * (log_widths.sum() - self.box.log_volume) - log_widths @ observed

    def prepare(self, parameters: Parameters, offsets: Array) -> Array:
        return np.log(parameters[SHARES][:, :1]) + offsets

    def log_weight(self, parameters: Parameters) -> Array:
        """[S, 1] log ε."""
        return simplex.finite_log(parameters[SHARES][:, 1:])

    def finalize_statistics(self, parameters: Parameters, sums: Sums) -> Statistics:
        return super().finalize_statistics(parameters, sums) | {
            "noise_log_uniform": sums["noise_log_uniform"]
        }

    def expected_log_density(self, statistics: Statistics, parameters: Parameters) -> Array:
        return super().expected_log_density(statistics, parameters) + statistics.get("noise_log_uniform", 0.0)

    def diagnose(self, statistics: Statistics, parameters: Parameters) -> list[Notice]:
        """Each of the box's 2d faces rests on a row. Around few rows it is so tight that it beats real clusters."""
        n = statistics["noise_counts"].sum()
        share = parameters[SHARES][0, 1]
        d = len(self.box.sides)
        if not (self.n_estimated and n < ROWS_PER_COLUMN * d and share > NOTABLE_SHARE):
            return []
        detail = (
            f"The noise took {share:.0%} of the rows. With {n:,.0f} rows for {d} columns, their bounding box is too "
            "tight, so the noise can take rows that belong to clusters. Give a larger volume as "
            "model.noise_component, or use the family 'student_t_mixture' without noise."
        )
        return [Notice("tight_noise_box", detail)]

    def with_weight(self, weights: Array) -> Parameters:
        """From ε [S]."""
        return {SHARES: np.stack([1 - weights, weights], axis=1)}

    def fit_to(self, block: Any, responsibilities: Array) -> Parameters:
        """The components' responsibilities do not say what is left for the noise, so the initializer sets that."""
        return self.with_weight(np.full(len(responsibilities), 0.5))

    @property
    def public_names(self) -> list[str]:
        return list(_PUBLIC)

    def named_arrays(self) -> list[NamedArray]:
        return [self.named_array(name) for name in _PUBLIC]

    def export(self, parameters: Parameters) -> dict[str, Any]:
        """On very wide data the density can lie beyond float64."""
        log_density = -self.box.log_volume
        return {
            "noise_weight": float(parameters[SHARES][0, 1]),
            "noise_density": float(np.exp(log_density)) if abs(log_density) < 700 else None,
        }

    def parse(self, given: dict[str, Any]) -> Parameters:
        """The box sets the density, whose estimate needs no start. A fixed one has already sized the box."""
        parsed = parse_parameters(_PUBLIC, given)
        return self.with_weight(parsed["noise_weight"]) if "noise_weight" in parsed else {}

    def draw(self, n: int, rng: np.random.Generator) -> Array:
        """[d, n]."""
        offsets = rng.uniform(-0.5, 0.5, (n, len(self.box.sides))) * self.box.sides
        return (self.box.centre + (offsets if self.box.axes is None else offsets @ self.box.axes)).T

    def tables(self, parameters: Parameters) -> list[dict[str, Any]]:
        row = list(self.export(parameters).values())
        return [
            {"title": "Noise, in no component", "columns": ["share of the rows", "density"], "rows": [row]}
        ]
