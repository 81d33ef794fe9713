"""Each unit's assigned class, and what that counts for in each true class (the BCH method).

With D[k, s] the chance that a unit of class k is assigned to s, a unit assigned to s counts D⁻¹[s, k] times in
class k. That is unbiased if, within a class, the assignment is unrelated to what is being counted. A membership
covariate usually predicts outcomes too, so the assignment ignores the covariates. D still uses them.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.sparse import csc_array, csr_array

from emserve.blocks.scratch import scratch_array
from emserve.em.parameters import flatten, unflatten
from emserve.errors import InvalidRequest
from emserve.inference.coordinates import find_axes, free_coordinates
from emserve.inference.training import Scored, Training, class_table, score_block
from emserve.model.classes import EmitsByClass
from emserve.numerics import cancellation
from emserve.numerics.arrays import Array, Parameters

MOST_CORRECTION = 1e4  # the condition number of D
# The error of D takes one pass for each parameter, and keeps each unit's scores.
MOST_PARAMETERS = 500
MOST_SCORES = 2**25
MOST_NANOSECONDS = 3e9
STEP = 1e-6  # of a difference, in units of its parameter's size
# Added to the information in those units. A parameter that is on a boundary or not identified then adds no error.
RIDGE = 0.01


@dataclass(frozen=True)
class TableError:
    """How the units move the table of assigned and true classes, directly and through the fitted parameters."""

    posteriors: Array  # [units, classes]
    scores: Array  # [units, p] of the log-likelihood
    changes: Array  # [assigned, class, p] in the table, for a score of 1 in each parameter


class Assignment:
    """Its classes include any noise component, which is last."""

    def __init__(self, training: Training) -> None:
        self.weights = scratch_array((training.design.n_groups,), None)  # 0 for a unit that the fit left out
        self.assigned = scratch_array((training.design.n_groups,), None, np.int32)
        without_covariates = _without_covariates(training)
        table = np.zeros(())
        first = 0
        for block in training.scored():
            assigned = block.modal
            if without_covariates is not None:
                assigned = score_block(training.family, without_covariates, block.start, block.rows).modal
            own = slice(first, first + len(assigned))
            first = own.stop
            self.weights[own] = block.weights
            self.assigned[own] = assigned
            table = table + class_table(block, assigned)
        self._k = k = training.family.n_components
        # A noise component that is the likeliest for no row is too small to matter, and cannot be corrected for.
        self.n_classes = len(table) if table[k:].any() else k
        table = table[: self.n_classes, : self.n_classes]
        self.totals = table.sum(axis=0)  # [classes]
        require_separation(table)
        self.counts = np.linalg.inv((table / self.totals).T)  # [assigned, class]
        self.table_error = table_error(training, self._table_of, self.n_classes, self.n_classes)

    def _table_of(self, block: Scored, own: slice) -> Array:
        return class_table(block, self.assigned[own])[: self.n_classes, : self.n_classes]

    def class_means(self, values: csr_array, seen: Array) -> "AssignedMeans":
        return AssignedMeans(self, values, seen, self._k)


class AssignedMeans:
    """An outcome's mean in each class, and each unit's influence on those means."""

    def __init__(self, assignment: Assignment, values: csr_array, seen: Array, k: int) -> None:
        self._assignment = assignment
        self._values = values
        self._seen = seen
        n = len(seen)
        members = csc_array(
            (assignment.weights * seen, assignment.assigned, np.arange(n + 1)), shape=(k + 1, n)
        )[: assignment.n_classes]
        sizes = assignment.counts.T @ members.sum(axis=1)  # [classes]
        totals = assignment.counts.T @ (members @ values).toarray()  # [classes, width]
        divisors = np.where(sizes > 0, sizes, np.nan)[:k]  # any noise has no outcome
        self.means = totals[:k] / divisors[:, None]
        self._counts = np.zeros((k + 1, k))
        self._counts[: assignment.n_classes] = assignment.counts[:, :k] / divisors
        # What a unit that is certainly of each class is expected to add to the sizes and the totals.
        self._expected_seen = sizes / assignment.totals
        self._expected_values = totals / assignment.totals[:, None]
        if (error := assignment.table_error) is not None:
            gaps = self._expected_values[:, None] - self._expected_seen[:, None, None] * self.means
            changes = np.einsum("sk,sjp->jkp", self._counts[: assignment.n_classes], error.changes)
            self._by_score = np.einsum("jkl,jkp->pkl", gaps, changes).reshape(-1, self.means.size)

    def influence(self, units: Array) -> Array:
        """[m, K × width]. A mean solves Σ w D⁻¹[assigned, k] (y − mean) = 0, in which D is an estimate too."""
        values = self._values[units].toarray()
        seen = self._seen[units].astype(float)
        error = self._assignment.table_error
        if error is not None:
            values -= error.posteriors[units] @ self._expected_values
            seen -= error.posteriors[units] @ self._expected_seen
        influence = values[:, None] - seen[:, None, None] * self.means
        influence *= self._counts[self._assignment.assigned[units], :, None]
        influence = influence.reshape(len(units), -1)
        return influence if error is None else influence - error.scores[units] @ self._by_score


def require_separation(table: Array) -> None:
    """`table` is [assigned class, class]."""
    if not np.linalg.cond(np.nan_to_num(table / table.sum(axis=0))) < MOST_CORRECTION:
        raise InvalidRequest(
            "classes_not_separated",
            "The assigned classes do not tell the true ones apart, as when a class is the likeliest for no row. "
            "So misclassification cannot be corrected. Use fewer components.",
        )


def table_error(
    training: Training, table_of: Callable[[Scored, slice], Array], n_classes: int, size: int
) -> TableError | None:
    """None if the fit is too large. `table_of` gives [size, size] from a block and its units' places.

    The information is estimated by the scores' products, which takes no further pass.
    """
    if not _is_affordable(training):
        return None
    family = training.fitted_family
    estimate = family.parse(training.exported)
    theta = flatten(family.specs, estimate)
    axes = find_axes(family, theta)
    coordinates = free_coordinates(family, theta, axes, np.zeros(len(axes), bool))
    p = len(coordinates)
    n_units = training.design.n_groups
    training.reserve("the units' scores", 4 * (p + n_classes) * n_units + 32 * p * size**2)
    neighbours = coordinates.at(STEP * np.eye(p))
    posteriors = scratch_array((n_units, n_classes), None, np.float32)
    scores = scratch_array((n_units, p), None, np.float32)
    slopes = np.zeros((size, size, p))
    information = RIDGE * np.eye(p)
    first = 0
    for start, rows in training.blocks():
        centre = score_block(family, estimate, start, rows)
        own = slice(first, first + len(centre.weights))
        first = own.stop
        table = table_of(centre, own)
        log_densities = _unit_log_densities(centre)
        own_scores = np.empty((p, len(centre.weights)), np.float32)
        for i, point in enumerate(neighbours):
            cancellation.check()
            moved = score_block(family, unflatten(family.specs, point[None]), start, rows)
            own_scores[i] = (_unit_log_densities(moved) - log_densities) / STEP
            slopes[..., i] += (table_of(moved, own) - table) / STEP
        scores[own] = own_scores.T
        posteriors[own] = centre.posterior[:, :n_classes]
        weighted = own_scores * np.sqrt(centre.weights)
        information += weighted @ weighted.T
    changes = np.linalg.solve(information, slopes.reshape(size**2, p).T).T
    return TableError(posteriors, scores, changes.reshape(slopes.shape))


def _without_covariates(training: Training) -> Parameters | None:
    """The parameters with equal weights in place of a membership model, so that each class is assigned some units."""
    family = training.family
    return family.without_covariates(training.exported) if isinstance(family, EmitsByClass) else None


def _is_affordable(training: Training) -> bool:
    p = training.fitted_family.n_parameters
    nanoseconds = p * training.source.n_rows * training.family.cost.row
    return (
        p <= MOST_PARAMETERS
        and p * training.design.n_groups <= MOST_SCORES
        and nanoseconds <= MOST_NANOSECONDS
    )


def _unit_log_densities(block: Scored) -> Array:
    """[units], and 0 for one that the fit left out."""
    values = np.nan_to_num(block.results.log_density, posinf=0, neginf=0)
    if len(values) != len(block.weights):
        values = np.add.reduceat(values, block.rows.first_rows)
    return np.where(block.weights > 0, values, 0)
