"""A family at fixed parameters, on rows that may hold levels that it has never seen."""

from dataclasses import replace
from math import log

import numpy as np

from emserve.em.data import Rows, Variable
from emserve.model.classes import EmitsByClass
from emserve.model.family import Family, results_of
from emserve.model.results import RowResults
from emserve.numerics import cancellation
from emserve.numerics.arrays import Array, Parameters
from emserve.specs.encoding import UNSEEN
from emserve.specs.layout import Layout


class Predictor:
    def __init__(self, family: Family, parameters: Parameters, n_training_rows: float) -> None:
        self.family = family
        self.parameters = parameters
        self.log_unseen = -log(2 * n_training_rows)

    def infer(self, rows: Rows) -> RowResults:
        """An unseen level says nothing of the class, and has half the probability of a level seen once."""
        cancellation.check()
        if not (unseen := rows.values == UNSEEN).any():
            return results_of(self.family, self.parameters, rows)
        results = results_of(self.family, self.parameters, without_unseen(rows))
        counts = unseen.sum(axis=0)
        if self.family.unit.predicts_units:
            counts = np.add.reduceat(counts, rows.first_rows)
        return replace(results, log_density=results.log_density + counts * self.log_unseen)

    def has_evidence(self, layout: Layout, rows: Rows) -> Array:
        """For each prediction: whether anything but the classes' sizes bears on its class."""
        family = self.family
        if family.unit.predicts_units:
            return family.has_observations(without_unseen(rows))
        observed = np.isfinite(rows.values)  # an unseen level says nothing of the class
        found = np.asarray(observed.all(axis=0) if layout.is_regression else observed.any(axis=0))
        if found.all():
            return found
        if rows.labels is not None:
            found |= rows.labels >= 0
        if isinstance(family, EmitsByClass):
            found |= family.has_covariates(rows)
        if family.unit.is_ordered and rows.covariates is not None:
            found |= np.isfinite(rows.covariates).any(axis=0)
        if rows.lengths is None:
            return found
        of_units = np.logical_or.reduceat(found, rows.first_rows)
        for states in rows.carried.values():
            of_units |= np.isfinite(states).reshape(len(states), -1).any(axis=1)
        return of_units.repeat(rows.lengths)

    def impute(self, rows: Rows) -> Array:
        cancellation.check()
        return self.family.impute(self.parameters, without_unseen(rows))


def without_unseen(rows: Rows) -> Rows:
    return replace(rows, values=np.where(rows.values == UNSEEN, np.nan, rows.values))


def modelled(layout: Layout) -> list[Variable]:
    """The variables that have a distribution: all of them, or a regression's response."""
    return list(layout.variables[-1:] if layout.is_regression else layout.variables)


def steps_within(lengths: Array) -> Array:
    """[n] each row's place in its unit, from 0."""
    return np.arange(lengths.sum()) - (np.cumsum(lengths) - lengths).repeat(lengths)
