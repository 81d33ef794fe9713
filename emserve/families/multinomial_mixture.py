"""Counts whose total N is given:  f(x | k) = N! Π_j p_kj^x_j / x_j!,  with p rescaled to a row's observed cells."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal, Self

import numpy as np
from scipy.special import gammaln

from emserve.distributions.probabilities import Probabilities
from emserve.em.component import Accumulate
from emserve.em.data import Rows, Variable
from emserve.em.many_densities import Broadcast, ManyDensities
from emserve.em.model import Cost
from emserve.families.mixture import Mixture
from emserve.numerics.arrays import Array, Parameters, Statistics, Sums, weigh_rows
from emserve.numerics.simplex import finite_log
from emserve.specs.base import bad_model
from emserve.specs.column_selection import ColumnSelector
from emserve.specs.kinds import require_counts
from emserve.specs.layout import Layout
from emserve.specs.membership import Membership

MOST_COUNT = 1e18  # NumPy draws from no larger Poisson


class Multinomial(Probabilities):
    varies_by_row = True

    means_vary_by_row = True

    def __init__(self, variables: Sequence[Variable], k: int) -> None:
        super().__init__("probabilities", "counts", (k, d := len(variables)))
        self.specs["probabilities"] = replace(self.specs["probabilities"], identifies=True)
        self.variables = variables
        self.n_components = k
        self.cost = Cost(d + k, d * (1 + k / 4), 60 * d * k)
        self.mean_total = sum(variable.mean for variable in variables)

    def pack(self, rows: Rows) -> tuple[Array, Array, Array, Array | None]:
        x = np.nan_to_num(rows.values)
        seen = ~np.isnan(rows.values)
        constants = gammaln(x.sum(axis=0) + 1) - gammaln(x + 1).sum(axis=0)
        return x, x.sum(axis=0), constants, None if seen.all() else seen.astype(float)

    def prepare(self, parameters: Parameters, offsets: Array) -> Any:
        return parameters["probabilities"], finite_log(parameters["probabilities"]), offsets[..., None]

    def log_density(self, prepared: Any, block: Any) -> tuple[Array, Accumulate]:
        (p, log_p, offsets), (x, totals, constants, seen) = prepared, block
        shares = np.ones(1) if seen is None else np.maximum(p @ seen, 1e-100)
        constants = constants - totals * np.log(shares)

        def accumulate(r: Array) -> Sums:
            # A missing cell is latent, with the expected count N p / share.
            latent = 0.0 if seen is None else p * weigh_rows(r * totals / shares, 1 - seen)
            constant = np.vecdot(r, constants) - (latent * log_p).sum(axis=-1)
            return {"counts": weigh_rows(r, x) + latent, "constant": constant.sum(axis=1)}

        return log_p @ x + constants + offsets, accumulate

    def many_densities(self, rows: Rows, n_sets: int) -> ManyDensities:
        return Broadcast.of_arrays(self, lambda *block: block, self.pack(rows), n_sets)

    def finalize_statistics(self, parameters: Parameters, sums: Sums) -> Statistics:
        return {"counts": sums["counts"], "constant": sums["constant"]}

    def expected_log_density(self, statistics: Statistics, parameters: Parameters) -> Array:
        return super().expected_log_density(statistics, parameters) + statistics.get("constant", 0)

    def embed(self, rows: Rows) -> Array:
        x = np.nan_to_num(rows.values)
        return np.sqrt(x / np.maximum(x.sum(axis=0), 1))  # Hellinger's distance, in which totals play no part

    def component_means(self, parameters: Parameters) -> Array:
        return self.mean_total * parameters["probabilities"][0]

    def mean_sums(self, parameters: Parameters, rows: Rows, weights: Array) -> Array:
        """Given each row's total. Where cells are missing, that is the one which the others imply."""
        p = parameters["probabilities"][0]
        seen = ~np.isnan(rows.values)
        weights = weights * seen.any(axis=0)
        totals = np.vecdot(weights, np.nansum(rows.values, axis=0) / np.maximum(p @ seen, 1e-100))
        return np.stack(np.broadcast_arrays(weights.sum(axis=1)[:, None], p * totals[:, None]))

    def impute(self, parameters: Parameters, block: Any, probabilities: Array) -> Array:
        p = parameters["probabilities"][0]
        (_, totals, _, seen) = block
        return p.T @ (probabilities * totals / (1 if seen is None else np.maximum(p @ seen, 1e-100)))

    def sample(self, parameters: Parameters, components: Array, rng: np.random.Generator) -> Array:
        return rng.poisson(self.component_means(parameters)[components].T).astype(float)

    def draw_missing(self, parameters: Parameters, rows: Rows, components: Array, rng: Any) -> Array:
        """Given the total of the observed cells, the others are negative multinomial."""
        p = parameters["probabilities"][0, components].T
        seen = ~np.isnan(rows.values)
        rates = rng.gamma(np.nansum(rows.values, axis=0)) / np.maximum((p * seen).sum(axis=0), 1e-100)
        return rng.poisson(np.minimum(rates * p, MOST_COUNT)).astype(float)

    def simulate(self, parameters: Parameters, rows: Rows, components: Array, rng: Any) -> Array:
        p = parameters["probabilities"][0, components] * ~np.isnan(rows.values.T) + 1e-300
        return rng.multinomial(np.nansum(rows.values, 0).astype(int), p / p.sum(1)[:, None]).T.astype(float)


class MultinomialMixture(Membership):
    """Documents by their words, or baskets by their goods: classes of rows of counts, whatever each row's total."""

    family: Literal["multinomial_mixture"]

    title = "Multinomial mixture"
    models_only_numbers = True
    row_totals_are_given = True

    @classmethod
    def example_request(cls) -> dict[str, Any]:
        rows = [[9, 4, 0], [21, 13, 2], [3, 2, 0], [1, 2, 8], [2, 5, 30], [0, 1, 4]]
        data = {"columns": ["goal", "win", "vote"], "rows": rows}
        return {"data": data, "model": {"family": "multinomial_mixture", "n_components": 2}}

    def resolve(self, selector: ColumnSelector) -> tuple[Self, Layout]:
        layout = self.claim_roles(selector)
        columns = selector.choose(self.columns, require_counts, total_is_given=True)
        if len(columns) < 2:
            raise bad_model("columns", "A row's total is given, so list at least two columns of counts.")
        variables = tuple(selector.numeric(column, domain="count", centred=False) for column in columns)
        return self.resolved(selector, replace(layout, variables=variables))

    def expects_far_cells(self, name: str) -> bool:
        return True

    def build(self, layout: Layout) -> Mixture:
        emission = Multinomial(layout.variables, self.k)
        return Mixture(emission, layout.classes, weights=self.mixing_weights(layout))
