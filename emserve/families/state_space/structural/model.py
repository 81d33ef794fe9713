"""EM for a structural model. The latent variables are the noises, and each variance is the mean square of its own."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import ndtri

from emserve.em.axes import NamedArray
from emserve.em.conditioning import conditional_noise
from emserve.em.data import Rows, Transform, Variable
from emserve.em.model import Cost
from emserve.errors import Notice
from emserve.families.state_space.gaps import after_gap
from emserve.families.state_space.predict import refuse_overflow
from emserve.families.state_space.structural import summary
from emserve.families.state_space.structural.chunks import LONGEST_CHUNK, Chunks, chunks_of
from emserve.families.state_space.structural.departures import stiff_variances, stiffened
from emserve.families.state_space.structural.filter import Filter, first_states
from emserve.families.state_space.structural.many_series import ManySeries
from emserve.families.state_space.structural.scales import Scales
from emserve.families.state_space.structural.smoothing import Smoothing
from emserve.families.state_space.structural.structure import NOISE, Structure
from emserve.families.state_space.structural.variances import VarianceGradient, VarianceInitializer, Variances
from emserve.model.family import Initializer
from emserve.model.many_passes import ManyPasses
from emserve.model.results import RowResults
from emserve.model.sequences import Forecast, SequenceFamily
from emserve.numerics import arrays, linalg
from emserve.numerics.arrays import LOG_2PI, Array, Fields, Parameters, Statistics, Sums

AT_FLOOR = 2.0  # times the floor: a converged run ends near it, not always on it
IMPOSSIBLE = 1e3  # the surprise of a cell that has no logarithm, in nats
STIFF = "stiff_"


@dataclass(frozen=True)
class Block:
    chunks: Chunks
    weights: Array  # [d, series] each series' weight, in its column's row
    counts: Array  # [d, J] how many noises each variance has
    log_jacobian: float


class StructuralModel(SequenceFamily):
    n_components = 1
    unimodal = True
    sample_windows = 1  # a season needs whole cycles

    def __init__(
        self,
        variables: Sequence[Variable],
        structure: Structure,
        seasons: Sequence[str],
        transforms: Mapping[str, Transform],
    ) -> None:
        """`seasons` name the structure's periods."""
        self.variables = variables
        self.structure = structure
        self.seasons = list(seasons)
        self.scales = Scales(variables, transforms)
        self.variances = Variances(structure, self.scales)
        self.specs = self.variances.specs
        self.variant = structure, tuple(self.scales.names)
        self.m_step_kind = structure, len(variables)
        self.accelerator = VarianceGradient(self.variances)
        d = len(variables)
        k = structure.size
        width = 4 * (LONGEST_CHUNK + k) + 2 * k**2 / LONGEST_CHUNK
        self.cost = Cost(d * width, d * (2_500 + 100 * k), 300_000)
        self._stiff = stiffened(structure)

    def unit_bytes(self, n_rows: int, sample: Rows) -> float:
        one_chunk = 6 * len(self.variables) * (min(n_rows, LONGEST_CHUNK) + self.structure.size) ** 2
        return 8 * (self.cost.width * n_rows + one_chunk)

    # Fitting

    def pack(self, rows: Rows) -> Block:
        assert rows.lengths is not None
        structure = self.structure
        cells = self.scales.cells(rows.values)
        chunks = chunks_of(cells, rows.lengths)
        weights = rows.weights[rows.first_rows][chunks.sequence]
        counts = np.outer(chunks.n_steps, np.count_nonzero(structure.step_weights, axis=1))
        counts += np.outer(chunks.starts_here, np.count_nonzero(structure.initial_weights, axis=1))
        counts[:, NOISE] = chunks.starts_here
        np.add.at(counts[:, NOISE], chunks.series, chunks.is_seen.sum(axis=1))
        by_column = weights * (chunks.column == np.arange(len(cells))[:, None])
        jacobians = (self.scales.log_jacobians(cells) * rows.weights).ravel()[chunks.places[chunks.is_seen]]
        return Block(chunks, by_column, by_column @ counts, float(jacobians.sum()))

    def initializer(self, rows: Rows) -> Initializer:
        return VarianceInitializer(self, self.variances, self.scales.cells(rows.values), rows)

    def project(self, parameters: Parameters) -> Parameters:
        floors = self.variances.split(self.variances.floor[None])
        return {
            name: parameters[name] if name in self.fixed else np.maximum(parameters[name], floor)
            for name, floor in floors.items()
        }

    def prepare(self, parameters: Parameters) -> Array:
        return self.variances.joined(parameters)

    def e_step(self, prepared: Array, block: Block) -> Sums:
        return arrays.join([self._sums(variances, block) for variances in prepared])

    def _sums(self, variances: Array, block: Block) -> Sums:
        chunks = block.chunks
        own = variances[block.chunks.column]
        filtered = Filter(self.structure, chunks, own, first_states(self.structure, chunks, own))
        squares, traces = filtered.scores()
        log_likelihood = block.weights.sum(axis=0)[chunks.series] @ filtered.log_densities.sum(axis=1)
        return {
            "log_likelihood": np.array([log_likelihood + block.log_jacobian]),
            "scale_jacobian": np.array([block.log_jacobian]),
            "counts": block.counts[None],
            "squares": (block.weights @ squares)[None],
            "traces": (block.weights @ traces)[None],
        }

    def many_passes(self, families: Sequence[Any], rows: Sequence[Rows]) -> ManyPasses:
        return ManySeries(families, rows)

    def finalize_statistics(self, parameters: Parameters, sums: Sums) -> Statistics:
        """Each is [S, d, J] but the Jacobian."""
        variances = self.variances.joined(parameters)
        excess = (sums["squares"] - sums["traces"]) / np.maximum(sums["counts"], 1e-300)
        kept = {name: sums[name] for name in ("counts", "squares", "traces", "scale_jacobian")}
        return kept | {"mean_squares": variances * (1 + variances * excess)}

    def q_terms(self) -> dict[str, Array | int]:
        """One for each variance."""
        terms = np.arange(self.variances.floor.size).reshape(1, *self.variances.floor.shape)
        return {name: own[0] for name, own in self.variances.split(terms).items()}

    def m_step(self, statistics: Statistics, previous: Parameters) -> Parameters:
        likeliest = np.where(
            statistics["counts"] > 0, statistics["mean_squares"], self.variances.joined(previous)
        )
        return self.project(self.variances.split(likeliest))

    def expected_log_density(self, statistics: Statistics, parameters: Parameters) -> Array:
        variances = self.variances.joined(parameters)
        deviances = LOG_2PI + np.log(variances) + statistics["mean_squares"] / variances
        return statistics["scale_jacobian"] - (statistics["counts"] * deviances).sum(axis=(1, 2)) / 2

    def diagnose(self, statistics: Statistics, parameters: Parameters) -> list[Notice]:
        one_step = self.structure.one_step_variances(self.variances.joined(parameters)[0])
        is_exact = one_step < AT_FLOOR * self.variances.floor[:, NOISE]
        if self.fixed or not is_exact.any():
            return []
        names = ", ".join(repr(self.variables[j].name) for j in np.flatnonzero(is_exact).tolist())
        detail = (
            f"The model follows {names} to within rounding, so the noise rests on its floor, which sets the "
            "likelihood and the intervals. Look for a stuck sensor, or a column that counts time."
        )
        return [Notice("parameter_on_boundary", detail)]

    # Predictions

    def _filters(self, parameters: Parameters) -> dict[str, tuple[Structure, Array]]:
        """The structure and variances [d, J] of each filter, by the prefix of its carried state."""
        variances = self.variances.joined(parameters)[0]
        filters = {"": (self.structure, variances)}
        if self._stiff:
            filters[STIFF] = self._stiff, stiff_variances(self.structure, self._stiff, variances)
        return filters

    def _smoothing(self, parameters: Parameters, rows: Rows, prefix: str = "") -> Smoothing:
        assert rows.lengths is not None
        cells = self.scales.cells(rows.values)
        carried = arrays.without_prefix(prefix, rows.carried)
        return Smoothing(
            *self._filters(parameters)[prefix], self.scales.spreads, cells, rows.lengths, carried
        )

    def infer(self, parameters: Parameters, rows: Rows) -> RowResults:
        scales = self.scales
        smoothing = self._smoothing(parameters, rows)
        signal, variance, season, trend = smoothing.parts()
        jacobians = np.where(smoothing.is_scored, scales.log_jacobians(scales.cells(rows.values)), 0)
        impossible = IMPOSSIBLE * scales.is_outside(rows.values).sum(axis=0)
        surprise = (smoothing.innovations**2).sum(axis=0) / 2 + impossible
        is_first = ~np.isnan(rows.values).all(axis=0) & ~smoothing.is_scored.any(axis=0) & (impossible == 0)
        carried = smoothing.final_states()
        departure = None
        if self._stiff:
            stiff = self._smoothing(parameters, rows, STIFF)
            departure = np.where(stiff.is_scored.any(axis=0), (stiff.innovations**2).sum(axis=0) / 2, np.nan)
            carried |= arrays.with_prefix(STIFF, stiff.final_states())
        smoothed, level = scales.restore(signal), scales.restore(signal - season)
        return RowResults(
            smoothed=smoothed.T,
            smoothed_sd=(np.sqrt(variance) * scales.slopes(signal)).T,
            level=level.T,
            trend=(trend * scales.slopes(signal - season)).T,
            season=(smoothed - level).T,
            log_density=(smoothing.log_densities + jacobians).sum(axis=0) - impossible,
            surprise=np.where(is_first, -np.inf, surprise),
            departure=departure,
            carried=carried,
        )

    def one_step_means(self, parameters: Parameters, rows: Rows, results: RowResults) -> Array:
        smoothing = self._smoothing(parameters, rows)
        spreads = np.where(smoothing.is_scored, smoothing.one_step_spreads, np.nan)
        return self.scales.means(self.scales.cells(rows.values) - spreads * smoothing.innovations, spreads**2)

    def impute(self, parameters: Parameters, rows: Rows) -> Array:
        parts = self._smoothing(parameters, rows).parts()
        return self.scales.means(parts.signal, parts.variance + parameters["observation_variance"].T)

    def draw_missing(self, parameters: Parameters, rows: Rows, rng: np.random.Generator) -> Array:
        def smoothing_of(cells: Array) -> Smoothing:
            assert rows.lengths is not None
            return Smoothing(
                *self._filters(parameters)[""], self.scales.spreads, cells, rows.lengths, rows.carried
            )

        cells = self.scales.cells(rows.values)
        given = smoothing_of(cells)
        noise = conditional_noise(given.draw(rng), cells, lambda other: smoothing_of(other).parts().signal)
        return self.scales.restore(given.parts().signal + noise)

    def cell_centres(self, parameters: Parameters, rows: Rows, classes: Array | None) -> Array | None:
        if not self.scales.is_log.any():
            return None
        return self.scales.restore(self._smoothing(parameters, rows).parts().signal)

    def sample(self, parameters: Parameters, n: int, rng: np.random.Generator) -> Rows:
        """A series that begins at the training data's mean."""
        variances = self.variances.joined(parameters)[0]
        values = self.scales.restore(np.stack([self.structure.draw(each, n, rng) for each in variances]))
        refuse_overflow(values.T, "n")
        return Rows(values, np.ones(n), lengths=np.array([n]))

    def forecast(
        self, parameters: Parameters, carried: Fields, steps: int, coverage: float, future: Rows | None = None
    ) -> Forecast:
        """Intervals are of the next observations, noise included."""
        centres, variances = np.empty((2, len(carried["mean"]), len(self.variables), steps))
        for j, own in enumerate(self.variances.joined(parameters)[0]):
            centres[:, j], signal_variances = self.structure.ahead(
                carried["mean"][:, j], carried["covariance"][:, j], own, steps
            )
            variances[:, j] = signal_variances + own[NOISE]
        margins = -ndtri((1 - coverage) / 2) * np.sqrt(variances)
        median, lower, upper = (
            self.scales.restore(each).mT for each in (centres, centres - margins, centres + margins)
        )
        return Forecast(self.scales.means(centres, variances).mT, median, lower, upper)

    def after_gap(self, parameters: Parameters, carried: Fields, n_steps: Array) -> Fields:
        later = {name: states.copy() for name, states in carried.items()}
        for prefix, (structure, variances) in self._filters(parameters).items():
            for j, own in enumerate(variances):
                begun = carried["has_begun"][:, j] > 0
                states = {name: carried[prefix + name][begun, j] for name in ("mean", "covariance")}
                for n_back in np.unique(n_steps[n_steps < -1]).tolist():
                    turn = structure.turn(n_back + 1)
                    turned = n_steps[begun] == n_back
                    states["mean"][turned] = states["mean"][turned] @ turn.T
                    states["covariance"][turned] = turn @ states["covariance"][turned] @ turn.T
                steps = np.diag(own @ structure.step_weights)
                for name, moved in after_gap(structure.transition, steps, states, n_steps[begun]).items():
                    later[prefix + name][begun, j] = moved
        return later

    def is_possible(self, carried: Fields) -> bool:
        return all(
            np.isin(carried[prefix + "has_begun"], (0, 1)).all()
            and linalg.are_covariances(carried[prefix + "covariance"])
            for prefix in (("", STIFF) if self._stiff else ("",))
        )

    # What users see

    @property
    def public_names(self) -> list[str]:
        return [*self.specs, "seasons", "harmonics", "transforms"]

    def export(self, parameters: Parameters) -> dict[str, Any]:
        return super().export(parameters) | {
            "seasons": self.seasons,
            "harmonics": self.structure.most_harmonics,
            "transforms": self.scales.names,
        }

    def named_arrays(self) -> list[NamedArray]:
        return [
            self.named_array(name, "column", **({"term": self.seasons} if len(spec.shape) > 1 else {}))
            for name, spec in self.specs.items()
        ]

    def tables(self, parameters: Parameters) -> list[dict[str, Any]]:
        variances = self.variances.joined(parameters)[0]
        return [summary.spreads_table(self.variables, self.structure, self.scales, self.seasons, variances)]

    def state_tables(self, carried: Fields) -> list[dict[str, Any]]:
        return summary.parts_tables(self.variables, self.structure, self.scales, self.seasons, carried)
