"""A short search over sizes and forms together, on a sample. Only its forms are kept, and whether it needs noise.

Two clusters can look like skew, and skew like many clusters. So at each size the model is fitted, its forms are
judged within its classes, and any other forms that this suggests are fitted too. The lowest criterion decides.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from emserve.distributions.gaussian.covariance_structures import Structure
from emserve.distributions.independent import is_jointly_normal
from emserve.em.data import Rows
from emserve.em.parameters import flatten, unflatten
from emserve.em.short_runs import ShortRuns, advance_short
from emserve.fitting.e_step import Passes, used_rows
from emserve.fitting.forms.sample import Choice, FormSample
from emserve.fitting.forms.within_classes import MOST_CORRELATED, WithinClasses
from emserve.fitting.plan import Plan
from emserve.model.family import Family, Initializer, Move, Start
from emserve.model.passes import Pass
from emserve.model.priors import prior_for
from emserve.model.selection import Candidate, penalty
from emserve.numerics import arrays
from emserve.numerics.arrays import Array, Parameters, spread_over
from emserve.numerics.threads import Threads
from emserve.specs.covariance import Covariances
from emserve.specs.forms import Form
from emserve.specs.noise import smallest_box
from emserve.tables.table import Table

AUTO_SIZES = (1, 2, 3, 5, 8, 13)
MOST_SIZES = 5  # of a list
FRESH_STARTS, SPLITS = 3, 2
FIRST_CUT, MOST_PASSES = 5, 30
LEAST_GAIN = 1e-4  # in a step, for each row
FEWEST_ROWS = 3  # of a class. A smaller one only spares the forms from explaining a stray cell
ROWS_TO_SPARE = 4  # times the fewest with which each class can have a covariance of its own
# Most real tables gain a little by noise, and its rows have no class. So it must gain a bit for each row.
NOISE_LEAD = 2 * np.log(2)


@dataclass(frozen=True)
class Trial:
    """One set of forms at one size, after a short run."""

    choice: Choice
    rank: tuple[bool, float]  # whether it is degenerate, and its criterion
    family: Family
    rows: Rows
    initializer: Initializer
    parameters: Parameters


def _probabilities(trial: Trial) -> Array:
    """[K, n]"""
    return np.nan_to_num(trial.family.infer(trial.parameters, trial.rows).class_probabilities.T)


class Pilot:
    def __init__(self, plan: Plan, table: Table) -> None:
        self._plan = plan
        self._sample = FormSample(plan, table)
        self._threads = Threads(1)
        self._covariance: Any = plan.model.get("covariance")

    def best_forms(self) -> dict[str, Form]:
        best = self._best_trial
        return self._sample.forms(best.choice if np.isfinite(best.rank[1]) else (0,) * len(best.choice))

    def needs_noise(self) -> bool:
        """Whether so many rows lie far from every class that a class would be spent on them, or widened for them."""
        best = self._best_trial
        k = best.family.n_components
        # Under a simpler structure, correlations and unequal spreads look like heavy tails.
        if self._structure(k) != "VVV" or not np.isfinite(best.rank[1]):
            return False
        is_degenerate, criterion = self._trial(best.choice, k, None, FRESH_STARTS, has_noise=True).rank
        criterion += NOISE_LEAD * float(best.rows.weights.sum())
        if is_degenerate or criterion >= best.rank[1]:
            return False
        # Rows that one more class explains as well are a cluster, and no noise.
        return criterion < self._trial(best.choice, k + 1, best, n_fresh=1).rank[1]

    @cached_property
    def _best_trial(self) -> Trial:
        choice: Choice = (0,) * len(self._sample.columns)
        if len(choice) > 1:
            choice = self._within(np.ones((1, len(self._sample.rows)))).best()
        best = latest = None
        for k in self._sizes():
            first = self._trial(choice, k, latest, FRESH_STARTS)
            rivals = [rival for rival in dict.fromkeys(self._rivals(first)) if rival != choice]
            trials = [first, *(self._trial(rival, k, first, n_fresh=1) for rival in rivals)]
            latest = min(trials, key=lambda trial: trial.rank)
            choice = latest.choice
            if best is None or latest.rank < best.rank:
                best = latest
            elif self._plan.grid.auto_sizes and k > 2:
                break
        assert best is not None
        return best

    def _sizes(self) -> list[int]:
        sizes = self._plan.grid.sizes
        if self._plan.grid.auto_sizes:
            return sorted({sizes[0], *(k for k in AUTO_SIZES if k in sizes)})
        return [sizes[place] for place in sorted({0, *spread_over(len(sizes), MOST_SIZES).tolist()})]

    def _rivals(self, trial: Trial) -> list[Choice]:
        """A lone column's forms are all fitted. Of several columns' forms, only the likeliest sets are."""
        columns = self._sample.columns
        if not columns:
            return []
        if len(columns) == 1:
            return [(form,) for form in range(len(columns[0].forms))]
        within = self._within(_probabilities(trial))
        return [within.best(), within.best(only_gaussian=True)]

    def _within(self, probabilities: Array) -> WithinClasses:
        plan, joint_places = self._plan, None
        if self._covariance and not Structure.named(self._structure(1)).diagonal:
            kinds = plan.model.get("distributions") or {}
            joint_places = [
                place
                for place, variable in enumerate(plan.layout.variables)
                if is_jointly_normal(variable, kinds.get(variable.name, "gaussian"))
                and variable.name not in plan.open_columns
            ]
        return WithinClasses(self._sample, probabilities, plan.options.criterion, joint_places)

    def _structure(self, k: int) -> str:
        """The most general one that the request allows and the sample can bear."""
        if self._covariance != "auto":
            return str(self._covariance if isinstance(self._covariance, str) else self._covariance[-1])
        opened = self._plan.open_columns
        d = sum(variable.levels is None for variable in self._plan.layout.variables)
        n_heaped = sum(bool(column.forms[0].point_masses) for column in opened.values())
        n_rows = len(self._sample.rows)
        if d > min(MOST_CORRELATED, n_rows / ROWS_TO_SPARE) or 2 * n_heaped > d > 8:
            return "VVI"
        return "VVV" if n_rows >= ROWS_TO_SPARE * k * Structure("VVV").rows_needed(d) else "EEE"

    def _trial(
        self, choice: Choice, k: int, donor: Trial | None, n_fresh: int, has_noise: bool = False
    ) -> Trial:
        """The weak prior keeps a small class from ending a run, so that a few starts are enough."""
        sample = self._sample
        layout, rows = sample.encoded(choice)
        spec = self._plan.spec.with_forms(sample.forms(choice))
        if has_noise:
            spec = spec.model_copy(update={"noise_component": True})
            counted = rows.select(rows.weights > 0)
            box = smallest_box(lambda: [(counted.values, counted.weights)], layout)
            layout = replace(layout, noise_box=box)
        structure = self._structure(k) if isinstance(spec, Covariances) and spec.covariance else None
        family = spec.for_candidate(Candidate(k, structure)).build(layout)
        rows = used_rows(family, rows)
        family.use_prior(prior_for(family, "weak", rows))
        initializer = family.initializer(rows)
        # The seed is its own, so that every seed of the search has the same forms.
        starts = [Start(number, np.random.default_rng(number)) for number in range(n_fresh + SPLITS)]
        guesses = [initializer.fresh(starts[: n_fresh if k > 1 else 1], {})]
        if donor is not None:
            n_moves = 1 if donor.family.n_components == k else SPLITS
            move = Move(donor.initializer, donor.parameters, starts[n_fresh:][:n_moves])
            guesses += filter(None, [initializer.moves([move])])
        parameters, is_degenerate, log_likelihood, n = self._climb(family, rows, arrays.join(guesses))
        weights = rows.weights * family.has_observations(rows)
        criterion = penalty(self._plan.options.criterion, family.n_parameters, n) - 2 * log_likelihood
        for column, form in enumerate(choice):
            criterion += sample.handicap(column, form) - 2 * float(weights @ sample.log_steps(column, form))
        rank = (is_degenerate, criterion) if np.isfinite(criterion) else (True, np.inf)
        return Trial(choice, rank, family, rows, initializer, parameters)

    def _climb(
        self, family: Family, rows: Rows, guesses: Parameters
    ) -> tuple[Parameters, bool, float, float]:
        """The best run's parameters, whether it is degenerate, its log-likelihood, and the size of the data."""
        passes = Passes.over_rows(family, rows, self._threads)
        runs = ShortRuns.starting_at(flatten(family.specs, guesses))
        for age in range(1, MOST_PASSES + 1):
            sums = passes.total(Pass(runs.proposal))
            runs, statistics = advance_short(family, runs, sums)
            is_over = age == MOST_PASSES or (runs.failed | (runs.gain < LEAST_GAIN * sums["size"])).all()
            if is_over or age == FIRST_CUT:
                degenerate = runs.failed | family.degenerate(statistics, unflatten(family.specs, runs.theta))
                degenerate |= (np.round(statistics["sizes"]) < FEWEST_ROWS).any(axis=1)
                best = int(np.lexsort((-runs.objective, degenerate))[0])
                runs = runs.take([best])
                if is_over:
                    break
        parameters = unflatten(family.specs, runs.theta)
        log_likelihood = float(runs.objective[0] - family.log_prior(parameters)[0])
        return parameters, bool(degenerate[best]), log_likelihood, sums["size"]
