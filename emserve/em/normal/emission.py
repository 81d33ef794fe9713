"""Gaussian components:  x | k ~ N(μ_k, Σ_k),  with Σ_k in one of the 14 structures and above a floor."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.special import ndtr

from emserve.em import linalg
from emserve.em.arrays import Array, Parameters, Statistics, Sums
from emserve.em.data import Rows, Variable
from emserve.em.emission import Accumulate, Emission
from emserve.em.normal import kernel
from emserve.em.normal.structures import Structure, expected_log_density
from emserve.em.slots import Slot, bad_init, parse_slot, parse_slots
from emserve.errors import Notice

# A column with a smaller share of its own variance is, to float64, a function of the others.
SINGULAR = 1e-11
_PROJECTION_ROUNDS = 20


class GaussianEmission(Emission):
    """The slot named by `spread` holds variances [K, d] or covariances [K, d, d], as the structure needs."""

    def __init__(
        self, variables: Sequence[Variable], k: int, structure: Structure, fixed: frozenset[str] = frozenset()
    ) -> None:
        d = len(variables)
        self.variables, self.n_components, self.structure, self.fixed = variables, k, structure, fixed
        self.floor = np.array([variable.floor for variable in variables])
        self.scales = np.array([variable.scale for variable in variables])
        centres = np.array([variable.centre for variable in variables])
        n_free = structure.n_parameters(k, d)
        self.spread = "variances" if structure.diagonal else "covariances"
        self._spread_slots = {
            "covariances": Slot((k, d, d), "covariance", n_free, self.scales),
            "variances": Slot((k, d), "positive", n_free),
        }
        self.slots = {
            "means": Slot((k, d), "real", k * d, self.scales, centres),
            self.spread: self._spread_slots[self.spread],
        }
        features = 2 * d if structure.diagonal else d * (d + 3) / 2
        centred = not structure.diagonal and kernel.has_too_many_features(k, d)
        self.row_width = k * d if centred else features
        self.row_cost = k * d * (2 + d / 12) if centred else features * (0.7 + k / 8)
        if not structure.diagonal and (holes := sum(variable.missing_share for variable in variables)):
            self.row_cost += 20 * k * holes * (1 + holes)
            # Missing cells add hundreds of short calls to a block, which hold the GIL: larger blocks dilute them.
            self.row_width /= 2.5
        self.step_cost = 2_000 + k * (20 * d if structure.diagonal else 2_000 + 60 * d**2 + d**3)
        if structure.code in ("EVE", "VVE"):
            self.step_cost += k * d * (1_000 + d**3 / 4)

    def pack(self, rows: Rows) -> kernel.NormalBlock:
        return kernel.pack(rows.values, self.structure.diagonal)

    def embed(self, rows: Rows) -> Array:
        points = super().embed(rows)
        # Spheres are spheres in the data's own units.
        return (
            points * (self.scales / self.scales.max())[:, None] if self.structure.code[1] == "I" else points
        )

    def neutral(self) -> Parameters:
        shape = self.slots["means"].shape
        variances = np.maximum(self.scales**2, 2 * self.floor)
        if self.structure.code[1] == "I":
            variances[:] = variances.max()
        variances = np.broadcast_to(variances, (1, *shape))
        return {
            "means": np.broadcast_to([variable.mean for variable in self.variables], (1, *shape)),
            self.spread: variances if self.structure.diagonal else linalg.from_diagonal(variances),
        }

    def project(self, parameters: Parameters) -> Parameters:
        """The structure's best fit to data that had these very covariances."""
        given = spreads = parameters[self.spread]
        counts = np.ones(given.shape[: 3 if self.structure.diagonal else 2])
        for _ in range(_PROJECTION_ROUNDS):
            before, spreads = spreads, self.structure.estimate(counts, given, spreads, self.floor)[0]
            if np.allclose(spreads, before, rtol=1e-12, atol=0):
                break
        return {"means": parameters["means"], self.spread: spreads}

    def prepare(self, parameters: Parameters, log_weights: Array) -> kernel.Prepared:
        return kernel.prepare(parameters["means"], parameters[self.spread], log_weights)

    def evaluate(self, prepared: kernel.Prepared, block: kernel.NormalBlock) -> tuple[Array, Accumulate]:
        evaluation = kernel.Evaluation(prepared, block)

        def accumulate(responsibilities: Array) -> Sums:
            sums = evaluation.moments(responsibilities)
            return sums if self.structure.diagonal else {**sums, "sizes": sums["counts"]}

        return evaluation.log_densities(), accumulate

    def collect(self, parameters: Parameters, sums: Sums) -> Statistics:
        return {"sizes": sums["sizes"], **kernel.collect(parameters["means"], sums)}

    def divisors(self, statistics: Statistics) -> Array:
        """What the scatters are averaged over."""
        return statistics["counts"]

    def maximize(self, statistics: Statistics, previous: Parameters) -> Parameters:
        means, scatters = statistics["centres"], statistics["scatters"]
        if "means" in self.fixed:
            means, scatters = previous["means"], kernel.scatters_about(statistics, previous["means"])
        spreads = previous[self.spread]
        if self.spread not in self.fixed:
            spreads = self.structure.maximize(self.divisors(statistics), scatters, spreads, self.floor)
        return {"means": means, self.spread: spreads}

    def expected_log_density(self, statistics: Statistics, parameters: Parameters) -> Array:
        scatters = kernel.scatters_about(statistics, parameters["means"])
        return expected_log_density(self.divisors(statistics), scatters, parameters[self.spread])

    def _collapses(self, statistics: Statistics, parameters: Parameters) -> tuple[Array, Array]:
        """[S, K] twice: flat against the floor or singular; too few rows for a spread of its own."""
        sizes, spreads = statistics["sizes"], parameters[self.spread]
        if self.spread in self.fixed:
            return np.zeros(sizes.shape, dtype=bool), np.zeros(sizes.shape, dtype=bool)
        scatters = kernel.scatters_about(statistics, parameters["means"])
        flat = self.structure.estimate(self.divisors(statistics), scatters, spreads, self.floor)[1]
        if not self.structure.diagonal:
            flat |= linalg.unexplained_shares(spreads).min(axis=-1) < SINGULAR
        return flat, np.round(sizes) < self.structure.rows_needed(len(self.variables))

    def degenerate(self, statistics: Statistics, parameters: Parameters) -> Array:
        flat, sparse = self._collapses(statistics, parameters)
        return np.asarray((flat | sparse).any(axis=1))

    def diagnose(self, statistics: Statistics, parameters: Parameters) -> list[Notice]:
        flat, sparse = (flags[0] for flags in self._collapses(statistics, parameters))
        notices = []
        for k in np.flatnonzero(flat):
            columns = self._flat_columns(parameters[self.spread][0, k])
            notices.append(
                Notice(
                    "degenerate_component",
                    f"Component {k} has collapsed in {columns}: its variance rests on the floor that the "
                    "data's precision sets, so the likelihood flatters it. Look for repeated values, or use "
                    "fewer components or a shared covariance.",
                )
            )
        for k in np.flatnonzero(sparse & ~flat):
            notices.append(
                Notice(
                    "degenerate_component",
                    f"Component {k} estimates its own covariance from {statistics['sizes'][0, k]:.1f} rows, "
                    f"and needs {self.structure.rows_needed(len(self.variables))}. Use fewer components, or "
                    "the covariance 'tied'.",
                )
            )
        return notices

    def _flat_columns(self, spread: Array) -> str:
        """Names the columns that make up the direction in which a component is nearest the floor."""
        if self.structure.diagonal:
            parts = self.floor / spread
        else:
            floor = np.maximum(self.floor, SINGULAR * linalg.diagonal(spread))
            parts = (
                linalg.eigh(np.nan_to_num(linalg.inverse(spread) * np.sqrt(np.outer(floor, floor))))[1][:, -1]
                ** 2
            )
        names = [repr(self.variables[j].name) for j in np.flatnonzero(parts >= 0.2 * parts.max()).tolist()]
        return f"column {names[0]}" if len(names) == 1 else f"columns {', '.join(names)}"

    def covariances(self, parameters: Parameters) -> Array:
        """[S, K, d, d] whatever the structure."""
        spreads = parameters[self.spread]
        return linalg.from_diagonal(spreads) if self.structure.diagonal else spreads

    @property
    def public_names(self) -> list[str]:
        return ["means", "variances", "covariances"]

    def export(self, parameters: Parameters) -> dict[str, Any]:
        spreads = parameters[self.spread][0]
        return {
            "means": (parameters["means"][0] + self.slots["means"].offset).tolist(),
            "variances": (spreads if self.structure.diagonal else linalg.diagonal(spreads)).tolist(),
            "covariances": None if self.structure.diagonal else spreads.tolist(),
        }

    def parse(self, given: dict[str, Any]) -> Parameters:
        parameters = parse_slots({"means": self.slots["means"]}, given)
        for name, slot in self._spread_slots.items():
            if given.get(name) is not None:
                spreads = parse_slot(name, slot, given[name])
                if name != self.spread:
                    if name == "covariances" and name in self.fixed and np.triu(spreads, 1).any():
                        problem = "is fixed with correlations, which lie outside the model's structure"
                        raise bad_init(name, f"{problem}. Fix 'variances' instead")
                    spreads = (
                        linalg.diagonal(spreads) if self.structure.diagonal else linalg.from_diagonal(spreads)
                    )
                return {**parameters, self.spread: spreads}
        return parameters

    def slots_named(self, name: str) -> list[str]:
        is_spread = name == "covariances" or (name == "variances" and len(self.variables) == 1)
        return [self.spread] if is_spread else super().slots_named(name)

    def impute(self, parameters: Parameters, block: kernel.NormalBlock, probabilities: Array) -> Array:
        prepared = kernel.prepare(
            parameters["means"], parameters[self.spread], np.zeros((1, self.n_components))
        )
        return kernel.Evaluation(prepared, block).conditional_means(probabilities)

    def sample(self, parameters: Parameters, components: Array, rng: np.random.Generator) -> Array:
        values = rng.standard_normal((len(self.variables), len(components)))
        for k, spread in enumerate(parameters[self.spread][0]):
            noise = values[:, components == k]
            noise = (
                np.sqrt(spread)[:, None] * noise
                if self.structure.diagonal
                else linalg.cholesky(spread) @ noise
            )
            values[:, components == k] = noise + parameters["means"][0, k, :, None]
        return values

    def cumulative(self, parameters: Parameters, column: int, values: Array) -> Array:
        spreads = parameters[self.spread][0, :, column]
        variances = spreads if self.structure.diagonal else spreads[:, column]
        return ndtr((values - parameters["means"][0, :, column, None]) / np.sqrt(variances)[:, None])

    def typical(self, parameters: Parameters) -> Array:
        return parameters["means"][0]
