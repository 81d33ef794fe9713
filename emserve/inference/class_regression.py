"""Outcomes by class where some units are surer of their class than others, for reasons that the model takes as given.

Such reasons are a regression's predictors, a row's total count and an item's raters. They often drive outcomes too,
and one table of classification errors would then mistake their effect for the classes'. With posteriors p and the
terms t = (1, predictors, covariates),

    E[outcome | a unit's cells] = Σ_k p_k β_k · t,

so least squares on the products p_k t gives each class's β_k, and its mean is that of β_k · t over its members.
Posteriors average to the classes' weights whatever is given. So an effect that all classes share may have any shape.
"""

from collections.abc import Iterator
from itertools import islice

import numpy as np
from scipy.sparse import csr_array

from emserve.blocks.scratch import scratch_array
from emserve.em.data import Rows
from emserve.inference.misclassification import require_separation, table_error
from emserve.inference.training import Scored, Training
from emserve.numerics.arrays import Array
from emserve.specs.layout import Layout

MOST_COEFFICIENTS = 120  # of all classes together. Further terms are left out
UNITS_PER_COEFFICIENT = 10
RIDGE = 1.0  # units' worth, on the slopes. It settles those that the data does not, as of a level that a class lacks
UNITS_AT_ONCE = 2**14


def needs_regression(training: Training) -> bool:
    spec = training.spec
    return training.layout.is_regression or spec.row_totals_are_given or spec.unit.is_grouped


class ClassRegression:
    """Its m coefficients go by class, and within a class by term."""

    def __init__(self, training: Training) -> None:
        n = training.design.n_groups
        self.k = k = training.family.n_components
        most_terms = max(min(MOST_COEFFICIENTS, n // UNITS_PER_COEFFICIENT) // k, 1)
        training.reserve("the units' classes and terms", 4 * n * (k + most_terms))
        self.weights = scratch_array((n,), None)  # 0 for a unit that the fit left out
        self._posteriors = scratch_array((n, k), None, np.float32)
        first = 0
        for block in training.scored():
            terms = _unit_terms(training.layout, block.rows, most_terms)
            if not first:
                self._terms = scratch_array((n, terms.shape[1]), None, np.float32)
            own = slice(first, first + len(terms))
            first = own.stop
            self.weights[own] = block.weights
            self._posteriors[own] = block.posterior
            self._terms[own] = terms
        self.n_terms = q = self._terms.shape[1]
        table = np.sum(
            [weighted.T @ self.regressors(own) for own, weighted in self.weighted_regressors()], axis=0
        )
        require_separation(table[::q, ::q])
        # [m, K]. Posteriors sum to 1, so the intercepts' rows add up to each class's total of each term.
        self.term_totals = self.by_class(table[::q].sum(axis=0))
        self.inverse = np.linalg.inv(table + RIDGE * np.diag(np.arange(k * q) % q > 0))
        self.table_error = table_error(training, self._table_of, k, k * q)

    def regressors(self, units: Array | slice, posteriors: Array | None = None) -> Array:
        """[units, m]"""
        posteriors = self._posteriors[units] if posteriors is None else posteriors
        products = posteriors[:, :, None] * self._terms[units][:, None].astype(float)
        return products.reshape(len(products), -1)

    def weighted_regressors(self) -> Iterator[tuple[slice, Array]]:
        for first in range(0, len(self.weights), UNITS_AT_ONCE):
            own = slice(first, first + UNITS_AT_ONCE)
            yield own, self.weights[own, None] * self.regressors(own)

    def by_class(self, values: Array) -> Array:
        """[m, K] from [m]: each class has its own coefficients' values, and 0 for the others'."""
        return values[:, None] * np.eye(self.k).repeat(self.n_terms, axis=0)

    def _table_of(self, block: Scored, own: slice) -> Array:
        """[m, m]. Only the second factor follows the parameters, as residuals are unrelated to changes in the first."""
        return (block.weights[:, None] * self.regressors(own)).T @ self.regressors(own, block.posterior)

    def class_means(self, values: csr_array, seen: Array) -> "RegressedMeans":
        return RegressedMeans(self, values, seen)


class RegressedMeans:
    """An outcome's mean in each class: its total there, over the number of members who have it."""

    def __init__(self, regression: ClassRegression, values: csr_array, seen: Array) -> None:
        self._regression = regression
        self._values = values
        self._seen = seen
        k = regression.k
        products = [
            np.column_stack([weighted.T @ seen[own], weighted.T @ values[own]])
            for own, weighted in regression.weighted_regressors()
        ]
        coefficients = regression.inverse @ np.sum(products, axis=0)  # [m, 1 + width]
        totals = regression.term_totals.T @ coefficients
        self._sizes = np.where(totals[:, :1] > 0, totals[:, :1], np.nan)
        self.means = totals[:, 1:] / self._sizes
        # [m, K, width] the coefficients of an outcome's gap from each class's mean, and of those each class's own.
        self._gaps = coefficients[:, None, 1:] - coefficients[:, :1, None] * self.means
        self._own_gaps = self._gaps * regression.by_class(np.ones(len(coefficients)))[..., None]
        self._counts = regression.inverse @ regression.term_totals  # [m, K]
        if (error := regression.table_error) is not None:
            of_totals = error.changes[:: regression.n_terms].sum(axis=0)  # [m, p]
            of_table = np.einsum("ak,abp->kbp", self._counts, error.changes)
            by_score = np.einsum("bp,bkl->pkl", of_totals, self._own_gaps)
            by_score -= np.einsum("kbp,bkl->pkl", of_table, self._gaps)
            self._by_score = by_score.reshape(-1, k * values.shape[1])

    def influence(self, units: Array) -> Array:
        """[units, K × width] through the coefficients, the classes' totals of the terms, and the fitted parameters."""
        regressors = self._regression.regressors(units)
        gaps = self._values[units].toarray()[:, None] - self._seen[units, None, None] * self.means
        residuals = gaps - np.tensordot(regressors, self._gaps, 1)
        influence = (regressors @ self._counts)[..., None] * residuals + np.tensordot(
            regressors, self._own_gaps, 1
        )
        if (error := self._regression.table_error) is not None:
            influence += (error.scores[units] @ self._by_score).reshape(influence.shape)
        return (influence / self._sizes).reshape(len(units), -1)


def _unit_terms(layout: Layout, rows: Rows, most_terms: int) -> Array:
    """[units, terms] each averaged over the unit's rows that have it."""
    terms = np.stack(list(islice(_row_terms(layout, rows), most_terms)), axis=1)
    totals = np.add.reduceat(np.nan_to_num(terms), rows.first_rows)
    return totals / np.maximum(np.add.reduceat(~np.isnan(terms), rows.first_rows, dtype=int), 1)


def _row_terms(layout: Layout, rows: Rows) -> Iterator[Array]:
    """Each [n]: the intercept, then numbers in standard scores and their powers, then levels' indicators."""
    predictors = layout.variables[:-1] if layout.is_regression else ()
    given = {variable.name: (variable, rows.values[place]) for place, variable in enumerate(predictors)}
    events = {place for place, _ in layout.events.values()}
    for place, variable in enumerate(layout.covariates):
        if place not in events and rows.covariates is not None:
            given.setdefault(variable.name, (variable, rows.covariates[place]))
    yield np.ones(len(rows))
    for variable, cells in given.values():
        for power in range(1, 1 + variable.degree) if variable.levels is None else ():
            yield ((cells - variable.mean) / variable.scale) ** power
    for variable, cells in given.values():
        for level in range(1, len(variable.levels or ())):
            yield np.where(np.isnan(cells), np.nan, cells == level)
