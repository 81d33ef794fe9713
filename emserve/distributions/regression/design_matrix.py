"""From predictors to the terms of a regression, and between its inner coefficients and the users'.

Inside, a numeric predictor is centred and scaled, so that offsets such as timestamps cost no precision.
A categorical one has an indicator for each level but its first, the baseline.
"""

from collections.abc import Sequence
from math import inf, prod
from typing import Any

import numpy as np

from emserve.em.data import Variable
from emserve.em.parameters import ParameterSpec, bad_init, parse_parameter
from emserve.numerics.arrays import Array

INTERCEPT = "intercept"


def term_name(column: str, level: str) -> str:
    return f"{column}[{level}]"


def n_patterns(predictors: Sequence[Variable]) -> float:
    """How many combinations of values they can take."""
    return prod(len(variable.levels) if variable.levels else inf for variable in predictors)


class Design:
    def __init__(self, predictors: Sequence[Variable]) -> None:
        self.predictors, self.terms = predictors, [INTERCEPT]
        self.spans: list[slice] = []  # each predictor's terms
        for variable in predictors:
            first, levels = len(self.terms), variable.levels
            self.terms += (
                [variable.name] if levels is None else [term_name(variable.name, x) for x in levels[1:]]
            )
            self.spans.append(slice(first, len(self.terms)))
        widths = [1, *(span.stop - span.start for span in self.spans)]
        self._centres = np.repeat([0.0, *(variable.centre for variable in predictors)], widths)
        self._scales = np.repeat([1.0, *(variable.scale for variable in predictors)], widths)

    @property
    def baselines(self) -> list[str]:
        return [f"{variable.name} = {variable.levels[0]}" for variable in self.predictors if variable.levels]

    def matrix(self, values: Array) -> Array:
        """[terms, n] from the predictors' cells, with 0 for a missing one."""
        matrix = np.ones((len(self.terms), values.shape[1]))
        for variable, span, cells in zip(self.predictors, self.spans, values, strict=True):
            if variable.levels is None:
                matrix[span] = np.nan_to_num(cells / variable.scale)
            else:
                matrix[span] = cells == np.arange(1, len(variable.levels))[:, None]
        return matrix

    def to_raw(self, inner: Array) -> Array:
        """Coefficients [K, terms] for the predictors as they are in the data."""
        raw = inner / self._scales
        raw[:, 0] -= raw @ self._centres
        return raw

    def to_inner(self, raw: Array) -> Array:
        inner = raw * self._scales
        inner[:, 0] += raw @ self._centres
        return inner

    def parse(
        self, given: dict[str, Any], terms_name: str, name: str, shape: tuple[int, ...], is_fixed: bool
    ) -> Array:
        """Raw coefficients [all of `shape`, terms], from those under `name`, which may be for other terms."""
        terms = given.get(terms_name) or self.terms
        raw = parse_parameter(name, ParameterSpec((*shape, len(terms)), "real", 0), given[name])
        raw = raw.reshape(-1, len(terms))
        if terms == self.terms:
            return raw
        raw = self._rearranged(terms, raw, terms_name)
        if is_fixed and len(terms) < len(self.terms):
            raise bad_init(name, "is fixed, but the data has levels for which it has no value")
        return raw

    def _rearranged(self, terms: list[str], coefficients: Array, terms_name: str) -> Array:
        """Raw coefficients for these terms, from those for another list. A level without one is as the baseline."""
        given = dict(zip(terms, coefficients.T, strict=True))
        for name in [INTERCEPT, *(variable.name for variable in self.predictors if variable.levels is None)]:
            if name not in given:
                raise bad_init(terms_name, f"lacks {name!r}")
        zero = np.zeros(len(coefficients))
        arranged = np.stack([given.pop(term, zero) for term in self.terms], axis=1)
        for variable, span in zip(self.predictors, self.spans, strict=True):
            if variable.levels:
                baseline = given.pop(term_name(variable.name, variable.levels[0]), zero)
                arranged[:, 0] += baseline
                arranged[:, span] -= baseline[:, None]
        for name in given:
            raise bad_init(terms_name, f"has {name!r}, which is not a term of this model")
        return arranged
