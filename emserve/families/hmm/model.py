"""A hidden Markov model of any emission:  p(x, z) = π(z_1) Π_t A(z_(t-1), z_t) Π_t f(x_t; θ_(z_t)).

π may depend on the covariates of the first row, and A on those of row t − 1. f may be a regression on predictors
and on the response's lags.
Its EM is the Baum–Welch algorithm, whose E-step is forward–backward (Rabiner, 1989).
A probability of exactly 0 in π or A is part of the structure and stays. Every other is kept above a tiny floor,
so no estimate ever turns into such a zero, and a refit on new data can still raise it.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from emserve.distributions.mixture_emission import MixtureEmission
from emserve.em.axes import NamedArray
from emserve.em.data import Rows
from emserve.em.prior import Prior
from emserve.errors import Notice
from emserve.families.hmm import forecast, missing_cells, predict, simulation
from emserve.families.hmm.base import MarkovBlock, MarkovModel
from emserve.families.hmm.carried import LOG_FILTERED, is_possible
from emserve.families.hmm.emission_cache import cache_for
from emserve.families.hmm.first_state import LogitFirstState
from emserve.families.hmm.forward_backward import forward_backward
from emserve.families.hmm.many_chains import ManyChains
from emserve.families.hmm.semirings import LogSumProduct, ScaledSumProduct, Semiring
from emserve.model.family import Initializer
from emserve.model.many_passes import ManyPasses
from emserve.model.results import RowResults
from emserve.model.sequences import Forecast
from emserve.numerics import arrays, simplex
from emserve.numerics.arrays import Array, Fields, Parameters, Statistics, Sums

UNBUFFERED = 128  # numpy copies rows shorter than its buffer, which doubles the cost of a step
NEGLIGIBLE_COUNT = 0.05


class HiddenMarkov(MarkovModel):
    sample_windows = 40

    def unit_bytes(self, n_rows: int, sample: Rows) -> float:
        numbers = 5 * self.n_components + 2 * len(self.emission.variables) + 20
        return 8 * n_rows * (numbers + self.transitions.cost.width)

    def has_observations(self, rows: Rows) -> Array:
        steps = self.lags.steps(rows)
        observed = super().has_observations(steps.rows)[steps.step_of]
        observed[steps.conditioned] = False
        if isinstance(self.first_state, LogitFirstState):
            assert rows.lengths is not None
            observed &= self._can_start(steps.rows).repeat(rows.lengths)
        return observed

    def _can_start(self, steps: Rows) -> Array:
        """[sequences] whether each has the first state's covariates, or carries on and so needs none."""
        has_covariates = self.first_state.has_observations(steps.select(steps.first_rows))
        if LOG_FILTERED not in steps.carried:
            return has_covariates
        return has_covariates | ~np.isnan(steps.carried[LOG_FILTERED][:, 0])

    def initializer(self, rows: Rows) -> Initializer:
        """A run of empty steps counts as one. Long runs would otherwise be guessed to be a state."""
        steps = self.lags.steps(rows).rows
        is_empty = np.isnan(steps.values).all(axis=0)
        kept = ~(is_empty & np.roll(is_empty, 1))
        kept[steps.first_rows] = True
        if not kept.all():
            steps = steps.select(kept, np.add.reduceat(kept, steps.first_rows, dtype=int))
        return super().initializer(steps)

    def use_prior(self, prior: Prior) -> None:
        steps = self.lags.steps(prior.rows)
        super().use_prior(replace(prior, rows=steps.rows, groups=prior.groups[:, steps.row_of]))

    # The E-step

    def pack(self, rows: Rows) -> MarkovBlock:
        """A sequence that lacks a covariate of its first state is left out."""
        steps = self.lags.steps(rows).rows
        if isinstance(self.first_state, LogitFirstState):
            assert steps.lengths is not None
            steps = replace(steps, weights=steps.weights * self._can_start(steps).repeat(steps.lengths))
        return self.pack_steps(steps)

    def prepare(self, parameters: Parameters) -> tuple[Parameters, Any]:
        return parameters, self.prepare_rows(parameters)

    def e_step(self, prepared: tuple[Parameters, Any], block: MarkovBlock) -> Sums:
        sums, inexact = self._e_step(ScaledSumProduct, prepared, block)
        if inexact.any():
            exact, _ = self._e_step(LogSumProduct, self.prepare(arrays.take(prepared[0], inexact)), block)
            sums = {name: value.copy() for name, value in sums.items()}
            for name, value in exact.items():
                sums[name][inexact] = value
        return sums

    def _e_step(
        self, semiring: type[Semiring], prepared: tuple[Parameters, Any], block: MarkovBlock
    ) -> tuple[Sums, Array]:
        (parameters, emitting) = prepared
        chain = block.chain
        transitions = self.transitions
        cache = cache_for(self.emission, emitting, chain, block.emitted)
        first_state = self.first_state
        with np.errstate(all="ignore"):  # which also restores the size of the buffer
            np.setbufsize(UNBUFFERED)
            log_initial, accumulate_firsts = first_state.at_firsts(first_state.own(parameters), block.firsts)
            densities, log_maxima = cache.densities(semiring, log_initial)
            logs, accumulators = transitions.along_chain(transitions.own(parameters), block.leaving)

            def accumulate_chunk(number: int, posterior: Array, pairs: Array) -> Sums:
                return cache.accumulate_chunk(number, posterior) | transitions.named(
                    accumulators[number](pairs)
                )

            sums, inexact = forward_backward(
                semiring.of(logs),
                chain,
                densities,
                log_maxima,
                accumulate_chunk,
                lambda firsts: first_state.named(accumulate_firsts(firsts)),
            )
        return cache.finish(sums), inexact

    def many_passes(self, families: Sequence[Any], rows: Sequence[Rows]) -> ManyPasses:
        return (ManyPasses if isinstance(self.first_state, LogitFirstState) else ManyChains)(families, rows)

    # Label switching

    def component_order_key(self, statistics: Statistics, parameters: Parameters) -> Array:
        return statistics["sizes"]

    def distances(self, parameters: Parameters, reference: Parameters) -> Array:
        """States are told apart by their emissions alone."""
        if not (
            emitting := {name: value for name, value in reference.items() if name in self.emission.specs}
        ):
            return 1 - np.eye(self.n_components)
        if isinstance(self.emission, MixtureEmission):
            return self.emission.distances(parameters, emitting)
        return super().distances(parameters, emitting)

    def canonical_rotation(self, parameters: Parameters, given: Parameters) -> Parameters:
        if isinstance(self.emission, MixtureEmission) and not self.emission.specs.keys() & given.keys():
            return parameters | self.emission.by_weight(parameters)
        return parameters

    def match(self, parameters: Parameters, reference: Parameters) -> Parameters:
        parameters = super().match(parameters, reference)
        if isinstance(self.emission, MixtureEmission) and self.emission.specs.keys() & reference.keys():
            return parameters | self.emission.matched(parameters, reference)
        return parameters

    # What users see

    def diagnose(self, statistics: Statistics, parameters: Parameters) -> list[Notice]:
        notices = super().diagnose(statistics, parameters)
        transitions = self.transitions
        unused = statistics["sizes"][0] < NEGLIGIBLE_COUNT
        if unused.any():
            detail = f"No row is in {_named(unused)}, so the data says nothing of it. Use fewer components."
            notices.append(Notice("not_identified", detail))
        # Where structural zeros leave a state only one successor, there is nothing to estimate.
        has_choice = (transitions.average(transitions.own(parameters))[0] > 0).sum(axis=1) > 1
        final = (
            (transitions.departures(transitions.own(statistics))[0] < NEGLIGIBLE_COUNT) & has_choice & ~unused
        )
        if final.any() and transitions.n_parameters:
            detail = (
                f"Only the last rows of sequences are in {_named(final)}, so the data does not determine the "
                "transitions from there, and forecasts that rest on them are guesses. Use longer sequences, "
                "or fewer components."
            )
            notices.append(Notice("not_identified", detail))
        return notices

    def component_means(self, parameters: Parameters) -> Array:
        return self.lags.without_lags(super().component_means(parameters).T).T

    def derived_arrays(self) -> list[NamedArray]:
        return [self.named_array("expected_duration", "component")]

    def derived_figures(self, parameters: Parameters) -> dict[str, Any]:
        """The mean stay in each state, in steps. A state that is never left has none."""
        transitions = self.transitions.average(self.transitions.own(parameters))[0]
        leaving = np.where(np.eye(self.n_components, dtype=bool), 0, transitions).sum(axis=1)
        is_left = leaving > self.n_components * simplex.PROBABILITY_FLOOR
        return {"expected_duration": (1 / np.where(is_left, leaving, np.nan)).tolist()}

    def tables(self, parameters: Parameters) -> list[dict[str, Any]]:
        transitions = self.transitions.average(self.transitions.own(parameters))[0]
        initial = self.first_state.average(self.first_state.own(parameters))[0]
        states = range(self.n_components)
        durations = self.derived_figures(parameters)["expected_duration"]
        stays = [duration if np.isfinite(duration) else None for duration in durations]
        return [
            {
                "title": "Transitions, averaged over the steps"
                if self.transitions.covariates
                else "Transitions",
                "columns": ["state", "initial", *(f"to {k}" for k in states), "mean stay in steps"],
                "rows": [[str(k), float(initial[k]), *transitions[k].tolist(), stays[k]] for k in states],
            },
            *super().tables(parameters),
        ]

    # Predictions

    def smoothed(self, parameters: Parameters, steps: Rows) -> Array:
        return predict.smoothed(self, parameters, steps)

    def infer(self, parameters: Parameters, rows: Rows) -> RowResults:
        return predict.infer(self, parameters, rows)

    def infer_each(self, parameters: Parameters, rows: Rows) -> RowResults | None:
        if self.transitions.covariates or isinstance(self.first_state, LogitFirstState):
            return None
        return predict.infer_each(self, parameters, rows)

    def one_step_means(self, parameters: Parameters, rows: Rows, results: RowResults) -> Array:
        return predict.one_step_means(self, parameters, rows, results)

    def impute(self, parameters: Parameters, rows: Rows) -> Array:
        return predict.impute(self, parameters, rows)

    def draw_missing(self, parameters: Parameters, rows: Rows, rng: np.random.Generator) -> Array:
        return missing_cells.draw_missing(self, parameters, rows, rng)

    def mean_sums(self, parameters: Parameters, rows: Rows, results: RowResults) -> Array:
        steps = self.lags.steps(rows)
        sums = super().mean_sums(parameters, steps.rows, results.select(steps.row_of))
        return self.lags.without_lags(sums.T).T

    def cell_centres(self, parameters: Parameters, rows: Rows, classes: Array | None) -> Array:
        assert classes is not None
        steps = self.lags.steps(rows)
        values = super().cell_centres(parameters, steps.rows, classes[steps.row_of])
        return self.lags.without_lags(values)[:, steps.step_of]

    def simulate(self, parameters: Parameters, rows: Rows, rng: np.random.Generator) -> Array:
        return simulation.simulate(self, parameters, rows, rng)

    def sample(self, parameters: Parameters, n: int, rng: np.random.Generator) -> Rows:
        return simulation.sample(self, parameters, n, rng)

    def forecast(
        self,
        parameters: Parameters,
        carried: dict[str, Array],
        steps: int,
        coverage: float,
        future: Rows | None = None,
    ) -> Forecast:
        return forecast.forecast(self, parameters, carried, steps, coverage, future)

    def after_gap(self, parameters: Parameters, carried: Fields, n_steps: Array) -> Fields:
        return predict.after_gap(self, parameters, carried, n_steps)

    def is_possible(self, carried: Fields) -> bool:
        return is_possible(carried, self.lags.response, self.transitions.covariates)


def _named(states: Array) -> str:
    noun = "states" if states.sum() > 1 else "state"
    return f"{noun} {', '.join(map(str, np.flatnonzero(states)))}"
