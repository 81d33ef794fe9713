"""Student-t components:  u | k ~ Gamma(ν_k / 2, rate ν_k / 2)  and  x | k, u ~ N(μ_k, Σ_k / u).

Given a row's p observed cells, at the squared distance δ, u is Gamma((ν + p) / 2, rate (ν + δ) / 2).
So the normal kernel serves, with each row weighted by E u = (ν + p) / (ν + δ).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import digamma

from emserve.em import gamma, linalg
from emserve.em.arrays import Array, Parameters, Statistics, Sums
from emserve.em.data import Rows, Variable
from emserve.em.emission import Accumulate
from emserve.em.mixture import Mixture
from emserve.em.normal import kernel
from emserve.em.normal.emission import GaussianEmission
from emserve.em.normal.structures import Structure
from emserve.em.slots import Slot, bad_init, parse_slot, parse_slots
from emserve.errors import Notice

FREEDOM = "degrees_of_freedom"
MIN_FREEDOM, MAX_FREEDOM = 1.0, 200.0
START_FREEDOM = 10.0


@dataclass(frozen=True)
class StudentBlock:
    normal: kernel.NormalBlock
    n_observed: Array  # [n], or [1] if no cell is missing


class StudentEmission(GaussianEmission):
    unimodal = False

    def __init__(
        self, variables: Sequence[Variable], k: int, structure: Structure, fixed: frozenset[str] = frozenset()
    ) -> None:
        super().__init__(variables, k, structure, fixed)
        self.slots[FREEDOM] = Slot((k,), "positive", k)
        self.row_width += 3 * k
        self.row_cost += 15 * k
        self.step_cost += 1_500 * k

    def pack(self, rows: Rows) -> Any:
        normal = super().pack(rows)
        counted = rows.values[:, :1] if normal.observed is None else rows.values
        return StudentBlock(normal, (~np.isnan(counted)).sum(axis=0))

    def embed(self, rows: Rows) -> Array:
        """Outliers set neither the centre nor the scale, and are drawn in, so that seeds are not spent on them."""
        points = np.zeros(rows.values.shape)
        for place, cells, scale in zip(points, rows.values, self.scales, strict=True):
            if (seen := ~np.isnan(cells)).any():
                gaps = cells[seen] - np.median(cells[seen])
                place[seen] = np.arcsinh(gaps / (4 * np.median(abs(gaps)) or scale))
        return points

    def neutral(self) -> Parameters:
        return {**super().neutral(), FREEDOM: np.full((1, self.n_components), START_FREEDOM)}

    def project(self, parameters: Parameters) -> Parameters:
        return {
            **super().project(parameters),
            FREEDOM: np.clip(parameters[FREEDOM], MIN_FREEDOM, MAX_FREEDOM),
        }

    def prepare(self, parameters: Parameters, log_weights: Array) -> Any:
        """Whatever depends on a row only through p is tabulated, [S, K, d + 1]."""
        a, half_p = parameters[FREEDOM][..., None] / 2, np.arange(len(self.variables) + 1) / 2
        # log Γ(a + p/2) − log Γ(a) − (p/2) log a, without its cancellation
        constants = (
            gamma.log_constant(a) - gamma.log_constant(a + half_p) + (a + half_p) * np.log1p(half_p / a)
        )
        return (
            super().prepare(parameters, log_weights),
            a,
            constants - half_p,
            digamma(a + half_p) - np.log(a),
        )

    def evaluate(self, prepared: Any, block: Any) -> tuple[Array, Accumulate]:
        normals, a, constants, peak_logs = prepared
        evaluation, p = kernel.Evaluation(normals, block.normal), block.n_observed
        normalizers, posterior_shapes = evaluation.log_normalizers(), a + p / 2
        stretches = np.maximum(normalizers - evaluation.log_densities(), 0) / a  # δ / ν
        log_stretches = np.log1p(stretches)

        def accumulate(responsibilities: Array) -> Sums:
            weights = responsibilities * (posterior_shapes / a) / (1 + stretches)
            logs = responsibilities * (peak_logs.take(p, axis=-1) - log_stretches)  # r × E log u
            sums = evaluation.moments(weights, responsibilities)
            sums["sizes"], sums["log_scales"] = responsibilities.sum(axis=-1), logs.sum(axis=-1)
            sums["scales"] = weights.sum(axis=-1)
            # Each cell in z or x brings ½ log u. With correlations that is every cell; without, the observed.
            sums["cell_log_scales"] = sums["log_scales"] * len(self.variables)
            sums["divisors"] = sums["sizes"]
            if self.structure.diagonal:
                sums["divisors"] = sums["sizes"][..., None].repeat(len(self.variables), axis=-1)
                if block.normal.observed is not None:
                    sums["cell_log_scales"] = (logs * p).sum(axis=-1)
                    sums["divisors"] = responsibilities @ block.normal.observed.T.astype(float)
            return sums

        return normalizers + constants.take(p, axis=-1) - posterior_shapes * log_stretches, accumulate

    def collect(self, parameters: Parameters, sums: Sums) -> Statistics:
        return {
            **super().collect(parameters, sums),
            "divisors": sums["divisors"],
            "dispersions": sums["scales"] - sums["sizes"] - sums["log_scales"],  # Σ r E(u − 1 − log u)
            "constants": sums["cell_log_scales"] / 2 - sums["log_scales"],
        }

    def divisors(self, statistics: Statistics) -> Array:
        return statistics["divisors"]

    def maximize(self, statistics: Statistics, previous: Parameters) -> Parameters:
        freedom = previous[FREEDOM]
        if FREEDOM not in self.fixed:
            shapes = gamma.best_shape(statistics["dispersions"] / statistics["sizes"], MAX_FREEDOM / 2)
            freedom = np.maximum(2 * shapes, MIN_FREEDOM)
        return {**super().maximize(statistics, previous), FREEDOM: freedom}

    def expected_log_density(self, statistics: Statistics, parameters: Parameters) -> Array:
        a = parameters[FREEDOM] / 2
        of_scales = statistics["sizes"] * gamma.log_constant(a) - a * statistics["dispersions"]
        return super().expected_log_density(statistics, parameters) + (
            of_scales + statistics["constants"]
        ).sum(axis=1)

    def diagnose(self, statistics: Statistics, parameters: Parameters) -> list[Notice]:
        notices = super().diagnose(statistics, parameters)
        if FREEDOM not in self.fixed:
            notices += [
                Notice(
                    "heaviest_tails",
                    f"Component {k} has the fewest degrees of freedom allowed, {MIN_FREEDOM:g}, and its rows ask for "
                    "heavier tails still. Look for codes that mean missing, or use a transform or more components.",
                )
                for k in np.flatnonzero(parameters[FREEDOM][0] <= MIN_FREEDOM)
            ]
        return notices

    @property
    def public_names(self) -> list[str]:
        return ["means", "scales", FREEDOM]

    def export(self, parameters: Parameters) -> dict[str, Any]:
        return {
            "means": (parameters["means"][0] + self.slots["means"].offset).tolist(),
            "scales": self.covariances(parameters)[0].tolist(),
            FREEDOM: parameters[FREEDOM][0].tolist(),
        }

    def parse(self, given: dict[str, Any]) -> Parameters:
        parameters = parse_slots({name: self.slots[name] for name in ("means", FREEDOM)}, given)
        if given.get("scales") is not None:
            scales = parse_slot("scales", self._spread_slots["covariances"], given["scales"])
            parameters[self.spread] = linalg.diagonal(scales) if self.structure.diagonal else scales
            if self.spread in self.fixed and (self.covariances(parameters) != scales).any():
                raise bad_init("scales", "is fixed with correlations, which a diagonal structure cannot have")
        return parameters

    def slots_named(self, name: str) -> list[str]:
        return [self.spread if name == "scales" else name] if name in self.public_names else []

    def impute(self, parameters: Parameters, block: Any, probabilities: Array) -> Array:
        return super().impute(parameters, block.normal, probabilities)

    def sample(self, parameters: Parameters, components: Array, rng: np.random.Generator) -> Array:
        means, a = parameters["means"], parameters[FREEDOM][0, components] / 2
        noise = super().sample({**parameters, "means": np.zeros(means.shape)}, components, rng)
        return means[0, components].T + noise / np.sqrt(rng.gamma(a, 1 / a))


class StudentMixture(Mixture):
    def distances(self, parameters: Parameters, reference: Parameters) -> Array:
        """Degrees of freedom are estimated too loosely to tell components apart."""
        return super().distances(
            parameters, {name: value for name, value in reference.items() if name != FREEDOM}
        )

    def tables(self, parameters: Parameters) -> list[dict[str, Any]]:
        rows = [[k, freedom] for k, freedom in enumerate(parameters[FREEDOM][0].tolist())]
        title = f"Tails ({MIN_FREEDOM:g} is the heaviest; {MAX_FREEDOM:g} is as good as Gaussian)"
        return [{"title": title, "columns": ["component", "degrees of freedom"], "rows": rows}]
