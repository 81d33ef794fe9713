"""A component of a model: one factor of its joint density, such as the weights, the transitions, or an emission.

It covers all K latent classes at once. The API calls each class a component, as in `n_components`.
"""

from abc import abstractmethod
from copy import copy
from typing import Any

import numpy as np

from emserve.em.data import Rows
from emserve.em.many_densities import Accumulate as Accumulate
from emserve.em.many_densities import InTurn, ManyDensities
from emserve.em.means import constant_mean_sums, mixed_means
from emserve.em.model import Parametric, unsupported
from emserve.numerics.arrays import Array, Parameters, repeat, with_prefix, without_prefix


class Component(Parametric):
    """It implements `prepare`, `log_density` and `pooled_estimate`, and what `Parametric` asks. The rest have defaults.

    Beside its own, its sums and statistics hold "sizes" [S, K]: each class's total responsibility.
    """

    prefix = ""  # keeps its arrays apart from others of the same name in a composite
    varies_by_row = True
    can_pool = True
    means_vary_by_row = False  # so `class_means` do not give `mean_sums`
    unimodal = True  # with one class
    start_smoothing = 1.0  # rows' worth of all the data that each class starts with, so that none is singular
    rows_to_place = 0  # a class through so few random rows is a good start, as a line is; 0 if it is not

    @abstractmethod
    def prepare(self, parameters: Parameters, offsets: Array) -> Any:
        """What `log_density` needs. That adds the `offsets` [S, K], such as log-weights, within its own product."""

    @abstractmethod
    def log_density(self, prepared: Any, block: Any) -> tuple[Array, Accumulate]:
        """[S, K, n], which the caller may overwrite. The function returned with it can reuse its work."""

    def own(self, arrays: dict[str, Any]) -> dict[str, Any]:
        """Its share of a composite's arrays, under its own names."""
        return without_prefix(self.prefix, arrays, shared="sizes") if self.prefix else arrays

    def named(self, arrays: dict[str, Any]) -> dict[str, Any]:
        return with_prefix(self.prefix, arrays) if self.prefix else arrays

    def many_densities(self, rows: Rows, n_sets: int) -> ManyDensities:
        """Its E-step where each run has one of these data sets, which have one length and lie end to end."""
        return InTurn(self, rows, n_sets)

    # Starting values

    def embed(self, rows: Rows) -> Array:
        """[features, n] without missing cells or units, in which rows of one class lie close together."""
        return np.empty((0, len(rows)))

    @abstractmethod
    def pooled_estimate(self) -> Parameters:
        """One run's parameters, in which every class is a rough fit to all the data."""

    def fit_to(self, block: Any, responsibilities: Array) -> Parameters:
        """Starting values for guessed, weighted responsibilities [S, K, n]: one M-step from the pooled estimate."""
        pooled = repeat(self.pooled_estimate(), len(responsibilities))
        sizes = responsibilities.sum(axis=-1)
        _, accumulate = self.log_density(self.prepare(pooled, np.zeros(sizes.shape)), block)
        statistics = self.finalize_statistics(pooled, {"sizes": sizes, **accumulate(responsibilities)})
        # Estimates of the fixed parameters tell which of the guessed classes is which.
        free = copy(self)
        free.fixed = frozenset()
        return free.m_step(statistics, pooled)

    # Predictions, for one run

    def class_means(self, parameters: Parameters) -> Array:
        """[K, d] each class's mean, as em/means.py holds one. Without a transform it is the typical value."""
        return self.component_means(parameters)

    def mean_sums(self, parameters: Parameters, rows: Rows, weights: Array) -> Array:
        """As `Family.mean_sums`, from the rows' weights in each class [K, n]."""
        return constant_mean_sums(self.variables, self.class_means(parameters), weights)

    def impute(self, parameters: Parameters, block: Any, probabilities: Array) -> Array:
        """[d, n] each cell's mean or most likely level, given its row's posterior [K, n]."""
        return mixed_means(self.variables, self.class_means(parameters), probabilities)

    def cell_centres(self, parameters: Parameters, block: Any, classes: Array) -> Array:
        """As `Family.cell_centres`."""
        return self.impute(parameters, block, np.eye(self.n_components)[:, classes])

    def sample(self, parameters: Parameters, components: Array, rng: np.random.Generator) -> Array:
        """[d, n] a row from each of the given classes."""
        raise unsupported("draw samples")

    def simulate(
        self, parameters: Parameters, rows: Rows, components: Array, rng: np.random.Generator
    ) -> Array:
        """[d, n] other cells for these rows from the given classes, keeping whatever of a row is given."""
        return self.sample(parameters, components, rng)

    def draw_missing(
        self, parameters: Parameters, rows: Rows, components: Array, rng: np.random.Generator
    ) -> Array:
        """[d, n] a draw of the missing cells, given the rows' classes and other cells. By default those say nothing."""
        return self.sample(parameters, components, rng)

    def cdf(self, parameters: Parameters, column: int, values: Array) -> Array:
        """[K, n] the probability that a cell of this numeric column is at most each value."""
        raise unsupported("give intervals")

    @property
    def dependent_places(self) -> list[list[int]] | None:
        """The sets of columns whose dependence within a class is modelled. None unless all others are independent."""
        return None

    def level_probabilities(self, parameters: Parameters) -> dict[str, Array]:
        """Each categorical column's [K, levels]."""
        return {}
