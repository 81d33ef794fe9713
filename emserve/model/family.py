"""What the search and predictions ask of a model, beyond what EM itself needs."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
from scipy.optimize import linear_sum_assignment

from emserve.em.axes import NamedArray
from emserve.em.constraints.selection import Constraint
from emserve.em.data import Rows, Unit
from emserve.em.means import in_data_units
from emserve.em.model import LatentModel, unsupported
from emserve.em.parameters import permute, refuse_unknown, to_unconstrained
from emserve.model.many_passes import ManyPasses
from emserve.model.results import RowResults
from emserve.numerics.arrays import Array, Parameters, Statistics


@dataclass(frozen=True)
class Start:
    """A start's number within its search, and the random numbers that are its own."""

    number: int
    rng: np.random.Generator


class Initializer(ABC):
    """Starting values for one model, from one sample of the data."""

    @abstractmethod
    def fresh(self, starts: Sequence[Start], given: Parameters) -> Parameters:
        """Diverse ones; number 0 is the safest, as it may be the only one. `given` will be laid over them."""

    def moves(self, moves: Sequence["Move"]) -> Parameters | None:
        """Those that keep most of an optimum and change the rest, or None if the model has no such moves."""
        return None

    def moves_from(self, optimum: Parameters, starts: Sequence[Start]) -> Parameters | None:
        """From an optimum of this very model."""
        return self.moves([Move(self, optimum, starts)])


@dataclass(frozen=True)
class Move:
    """Starts to be made from one optimum, of this model or of another candidate on the same sample."""

    donor: Initializer  # of the optimum's model
    optimum: Parameters
    starts: Sequence[Start]


class Family(LatentModel):
    """A family implements `initializer`, `infer`, `impute` and `sample`, and the E-step and M-step of `LatentModel`.

    The rest have defaults. What few families can do is in `Rotatable`, sequences.py, classes.py and residuals.py.
    Predictions take one run: S = 1.
    """

    unit: ClassVar[Unit] = Unit.ROW

    classes: tuple[str | None, ...] | None = None  # the components' names, which then fix their order
    has_classes = False  # its components are classes of rows, rather than dimensions
    unimodal = False  # one start is enough
    sample_windows = 8  # into how many pieces a long sequence may be cut for screening

    @abstractmethod
    def initializer(self, rows: Rows) -> Initializer: ...

    @abstractmethod
    def infer(self, parameters: Parameters, rows: Rows) -> RowResults:
        """With densities on the model's scale. `results_of` gives what users see."""

    @abstractmethod
    def impute(self, parameters: Parameters, rows: Rows) -> Array:
        """[d, n] with each missing cell's likeliest level, or its posterior mean as em/means.py holds one.

        Other cells are ignored.
        """

    def draw_missing(self, parameters: Parameters, rows: Rows, rng: np.random.Generator) -> Array:
        """[d, n] one draw of all the missing cells together, given the others. NaN where a cell has no model."""
        raise unsupported("draw missing cells")

    def cell_centres(self, parameters: Parameters, rows: Rows, classes: Array | None) -> Array | None:
        """[d, n] each missing cell's centre on the family's scale, if its row were in the class given for it.

        The density is high there, which it need not be at the mean. None if `impute` gives the same.
        """
        return None

    def mean_sums(self, parameters: Parameters, rows: Rows, results: RowResults) -> Array:
        """[2, classes, d] Σ w and Σ w × the model's mean of each numeric cell, in the data's units.

        Noise is the last class, and a family without classes has one. By default a cell stands for itself, and a
        missing one is imputed.
        """
        cells = rows.values
        if (missing := np.isnan(cells)).any():
            cells = np.where(missing, self.impute(parameters, rows), cells)
        totals = rows.weights @ in_data_units(self.variables, cells.T)
        return np.stack([np.full_like(totals, rows.weights.sum()), totals])[:, None]

    @abstractmethod
    def sample(self, parameters: Parameters, n: int, rng: np.random.Generator) -> Rows:
        """Exactly n rows."""

    def simulate(self, parameters: Parameters, rows: Rows, rng: np.random.Generator) -> Array:
        """[d, n] other cells for these rows, given their units and covariates. The caller blanks the missing ones.

        A family with covariates, predictors or lags draws given those of `rows`, and leaves its predictors as they are.
        """
        lengths = [len(rows)] if rows.lengths is None else rows.lengths.tolist()
        return np.concatenate([self.sample(parameters, n, rng).values for n in lengths], axis=1)

    @property
    def block_rows(self) -> int:
        """A power of two from 256 to 32,768 that keeps one run's work on a block in the processor's cache."""
        return int(2 ** np.clip(np.round(np.log2(500_000 / self.cost.width)), 8, 15))

    def parse(self, given: dict[str, Any]) -> Parameters:
        refuse_unknown(given, self.public_names)
        return super().parse(given)

    def standard_scale(self) -> tuple[list[Constraint], list[Constraint]]:
        """Where factors' means and variances are parameters: the constraints that make those 0, and these 1."""
        return [], []

    # The groups of a fleet

    has_many_optima = False  # so that two starts which agree are no sign of the best
    m_step_kind: Hashable = None  # tells apart M-steps of one size, where the candidates' structures do not

    def many_passes(self, families: Sequence[Any], rows: Sequence[Rows]) -> ManyPasses:
        """For runs that each have one of these data sets. Each has a family of this kind, and this is the first."""
        return ManyPasses(families, rows)

    def infer_each(self, parameters: Parameters, rows: Rows) -> RowResults | None:
        """As `infer`, for complete rows without labels, where row i is a whole unit and has the parameters of run i.

        None if that takes a call for each. A row whose `log_density` is NaN is left to `infer` too.
        """
        return None

    def suits(self, rows: Rows) -> bool:
        """Whether its floors, which come from all the groups' rows, are low enough for these."""
        return True

    # Figures that follow from the parameters, and have rows in the estimates table

    def derived_arrays(self) -> list[NamedArray]:
        return []

    def derived_figures(self, parameters: Parameters) -> dict[str, Any]:
        """One run's, shaped as `export` shapes the parameters. NaN where there is none."""
        return {}

    # Label switching

    def component_order_key(self, statistics: Statistics, parameters: Parameters) -> Array | None:
        """[S, K] by which components are numbered, largest first. None for a family without classes."""
        return None

    def canonical_rotation(self, parameters: Parameters, given: Parameters) -> Parameters:
        """The same model in the form that users see, where more than the components' order is free."""
        return parameters

    def distances(self, parameters: Parameters, reference: Parameters) -> Array:
        """[K, K] from each of the reference's components to each of ours. It may be a partial set."""
        ours, theirs = to_unconstrained(self.specs, parameters), to_unconstrained(self.specs, reference)
        names = [name for name in reference if self.specs[name].component_axes == (0,)]
        distances = np.zeros((self.n_components, self.n_components))
        for name in [name for name in names if self.specs[name].identifies] or names:
            gaps = theirs[name][0][:, None] - ours[name][0][None]
            distances += np.nansum((gaps**2).reshape(*distances.shape, -1), axis=-1)
        return np.nan_to_num(distances)

    def align(self, parameters: Parameters, reference: Parameters) -> Parameters:
        """The same model, written as nearly like the reference as its symmetries allow."""
        if self.classes is not None and None not in self.classes:
            return parameters
        return self.match(parameters, reference)

    def match(self, parameters: Parameters, reference: Parameters) -> Parameters:
        """With the components in the order that puts them nearest to the reference's."""
        return permute(
            self.specs, parameters, linear_sum_assignment(self.distances(parameters, reference))[1]
        )


class Rotatable(ABC):
    """A family whose factors users can see rotated. Its parameters and its `infer` stay unrotated."""

    @abstractmethod
    def describe_rotation(self, parameters: Parameters) -> dict[str, Any] | None:
        """What a result shows of the rotation, or None if there is none."""

    @abstractmethod
    def rotated_scores(self, parameters: Parameters, scores: Array) -> Array:
        """[n, K]"""


def results_of(family: Family, parameters: Parameters, rows: Rows) -> RowResults:
    """As users see them: densities in the data's own units, and factors rotated."""
    results = family.infer(parameters, rows)
    if isinstance(family, Rotatable) and results.scores is not None:
        results = replace(results, scores=family.rotated_scores(parameters, results.scores))
    if rows.log_jacobian is not None:
        results = replace(results, log_density=results.log_density + rows.log_jacobian)
    return results
