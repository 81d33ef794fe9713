"""A mixture of subjects, all of whose rows share a class:  p(y_1, …, y_T) = Σ_k π_k f(y_1, …, y_T; θ_k)."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.special import logsumexp, softmax

from emserve.distributions.regression.base import Regression
from emserve.distributions.regression.subjects import IndependentRows, SubjectRegression
from emserve.em.component import Component
from emserve.em.composite import Product
from emserve.em.data import Rows, Unit
from emserve.families.mixture import Mixture, MixtureBlock
from emserve.families.regression_mixture.initialization import SubjectInitializer
from emserve.model.many_passes import ManyPasses
from emserve.model.results import RowResults
from emserve.numerics.arrays import Array, Parameters
from emserve.numerics.segments import Segments


class SubjectMixture(Mixture):
    """Its E-step is a mixture's, on subjects in place of rows. Its predictions are for rows."""

    unit = Unit.SUBJECT
    sample_windows = 1
    emission: Regression

    def __init__(self, regression: Regression, classes: Sequence[str] | None, weights: Component) -> None:
        super().__init__(regression, classes=classes, initializer=SubjectInitializer, weights=weights)
        self.of_subjects = (
            regression if isinstance(regression, SubjectRegression) else IndependentRows(regression)
        )
        self.row_factor = _OfSubjects([weights, self.of_subjects], self)

    def usable(self, rows: Rows) -> Rows:
        """The rows of a subject that lacks a covariate are left out, as those without a response are."""
        if not self.weights.varies_by_row or (has_covariates := self.weights.has_observations(rows)).all():
            return rows
        values = rows.values.copy()
        values[-1, ~has_covariates] = np.nan
        return replace(rows, values=values)

    def subjects(self, rows: Rows) -> Rows:
        """One row for each, with its label and covariates from the rows that have them, and no weight without data."""
        firsts = rows.first_rows
        weights = rows.weights[firsts] * np.logical_or.reduceat(self.has_observations(rows), firsts)
        labels, covariates = (
            None if cells is None else np.fmax.reduceat(cells, firsts, axis=-1)
            for cells in (rows.labels, rows.covariates)
        )
        return Rows(np.empty((0, len(firsts))), weights, labels, covariates=covariates)

    def pack(self, rows: Rows) -> MixtureBlock:
        subjects = self.subjects(rows)
        return MixtureBlock(subjects.weights, self.allowed(subjects), self.row_factor.pack(rows))

    def many_passes(self, families: Sequence[Any], rows: Sequence[Rows]) -> ManyPasses:
        return ManyPasses(families, rows)

    def infer(self, parameters: Parameters, rows: Rows) -> RowResults:
        """A row's log-density and mean are given the subject's earlier rows, and the rest given all of them."""
        assert rows.lengths is not None
        segments = Segments(rows.lengths)
        subjects = self.subjects(rows)
        rows = self.usable(rows)
        terms, means = self.of_subjects.given_earlier_rows(parameters, rows)
        log_priors = np.log(self.class_priors(parameters, subjects)) + np.zeros(len(subjects))
        allowed = self.allowed(subjects)
        labelled = log_priors if allowed is None else np.where(allowed, log_priors, -np.inf)

        # A label's own probability goes with the subject's first complete row.
        complete = self.has_observations(rows)
        is_first = segments.sum_before(complete.astype(float)) == 0
        before = segments.spread(labelled) + segments.sum_before(terms)
        log_density = logsumexp(before + terms, axis=0) - np.where(is_first, 0, logsumexp(before, axis=0))
        probabilities = segments.spread(softmax(labelled + segments.sum(terms), axis=0))
        effects = self.of_subjects.given_all_rows(parameters, rows)[1]
        return RowResults(
            label=probabilities.argmax(axis=0),
            probabilities=probabilities.T,
            log_density=np.where(complete, log_density, np.nan),
            mean=_mixed(rows, means, softmax(before, axis=0)) + self.emission.response.centre,
            random_effects=None if effects is None else (probabilities[..., None] * effects).sum(axis=0),
        )

    def impute(self, parameters: Parameters, rows: Rows) -> Array:
        return self._imputed(parameters, rows, self.infer(parameters, rows).class_probabilities.T)

    def cell_centres(self, parameters: Parameters, rows: Rows, classes: Array | None) -> Array:
        assert classes is not None
        return self._imputed(parameters, rows, np.eye(self.n_components)[:, classes])

    def _imputed(self, parameters: Parameters, rows: Rows, probabilities: Array) -> Array:
        means = self.of_subjects.given_all_rows(parameters, self.usable(rows))[0]
        values = np.full(rows.values.shape, np.nan)
        values[-1] = self.emission.as_cells(_mixed(rows, means, probabilities))
        return values

    def draw_classes(self, parameters: Parameters, rows: Rows, rng: np.random.Generator) -> Array:
        assert rows.lengths is not None
        return super().draw_classes(parameters, self.subjects(rows), rng).repeat(rows.lengths)


class _OfSubjects(Product):
    """The weights see one row for each subject, and the regression all of them."""

    def __init__(self, factors: Sequence[Component], mixture: SubjectMixture) -> None:
        super().__init__(factors)
        self._mixture = mixture

    def pack(self, rows: Rows) -> dict[Component, Any]:
        weights, regression = self.factors
        return {
            weights: weights.pack(self._mixture.subjects(rows)),
            regression: regression.pack(self._mixture.usable(rows)),
        }


def _mixed(rows: Rows, means: Array, probabilities: Array) -> Array:
    """[n] over the classes. A row that lacks a predictor has no mean."""
    return np.where(np.isnan(rows.values[:-1]).any(axis=0), np.nan, (means * probabilities).sum(axis=0))
