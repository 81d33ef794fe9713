"""Which raters share their errors, judged on a sample before the search.

The residuals of a fit suggest sets, each set is fitted, and the best by the criterion joins, until none gains.

One set against the other raters has two readings. Either its opinion is a flawed copy of the class, or its opinion
is the class and the others share a flawed copy of that. Both give every pattern of votes the same probability, so
only gold answers tell them apart. As far as those leave it open, `_implausibility` decides.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri

from emserve.em.data import Rows
from emserve.em.parameters import flatten, unflatten
from emserve.em.prior import Prior
from emserve.em.single_run import run_on_block
from emserve.families.dawid_skene.model import RaterModel
from emserve.families.dawid_skene.pairs import RaterPairs
from emserve.model.family import Start
from emserve.model.selection import penalty
from emserve.numerics.arrays import Array, Parameters

Sets = frozenset[frozenset[int]]  # of raters' places

FALSE_TRIALS = 0.2  # about this share of panels of independent raters has any set fitted
MOST_LINKS = 200  # pairs that join raters into groups, in one order
GROUPS_TRIED = 3  # in a round
MOST_ROUNDS = 8
MOST_ITERATIONS = 100
TOLERANCE = 0.1  # of the objective
CLEAR_LEAD = 10.0  # in points of the criterion, which are twice the logarithm of odds
USUAL_MEMBERS = 3  # how many of a large crowd's raters are expected to be in sets
USUAL_SPREAD = 0.1  # of raters' skills, relative to their mean. A smaller one is hardly more plausible
# Real raters are never quite independent, and enough items will show that. So the classical model stays, unless it
# is wrong by this much in some rater's accuracy, or in the criterion for each item.
NOTABLE_SHIFT = 0.04
NOTABLE_LEAD = 0.02


@dataclass(frozen=True)
class Trial:
    sets: Sets
    model: RaterModel
    parameters: Parameters
    criterion: float  # with the members' cost

    @property
    def accuracies(self) -> Array:
        return self.model.accuracies(self.parameters)

    @property
    def names(self) -> list[list[str]]:
        return [list(each.listed) for each in self.model.sets]


@dataclass(frozen=True)
class Finding:
    chosen: Trial
    rival: Trial | None  # the other reading, unless the chosen one has a clear lead


class SetSearch:
    def __init__(
        self, build: Callable[[list[list[str]]], RaterModel], rows: Rows, criterion: str, is_sampled: bool
    ) -> None:
        """`build` makes the model with these sets of raters."""
        self._build = build
        self._rows = rows
        self._criterion = criterion
        self._is_sampled = is_sampled
        plain = build([])
        self._raters = plain.raters
        self._n = float(plain.pack(rows).weights.sum())
        # Most raters are independent, and in a large crowd some will seem dependent by chance.
        self._member_cost = 2 * max(1, np.log(len(self._raters) / USUAL_MEMBERS))
        self._everyone = frozenset(range(len(self._raters)))
        self._has_gold = rows.labels is not None and bool((rows.labels >= 0).any())
        self._trials: dict[Sets, Trial] = {}

    def run(self) -> Finding | None:
        """None if the raters are as good as independent."""
        best = independent = self._fitted(frozenset())
        for _ in range(MOST_ROUNDS):
            suggested = [sets for reading in self._readings(best) for sets in self._suggested(reading)]
            leader = min([best, *map(self._fitted, suggested)], key=lambda trial: trial.criterion)
            leader = min(self._readings(leader), key=lambda trial: trial.criterion)
            if leader is best:
                break
            best = leader
        scored = [(each.criterion + self._implausibility(each), each) for each in self._readings(best)]
        (score, chosen), *others = sorted(scored, key=lambda pair: pair[0])
        rival = next((each for other, each in others if other - score < CLEAR_LEAD), None)
        shift = abs(chosen.accuracies - independent.accuracies).max()
        lead = (independent.criterion - chosen.criterion) / self._n
        return Finding(chosen, rival) if shift >= NOTABLE_SHIFT or lead >= NOTABLE_LEAD else None

    def _readings(self, trial: Trial) -> list[Trial]:
        """The trial, and with one set the trial in which all the other raters are the set."""
        if len(trial.sets) != 1 or not (others := self._everyone.difference(*trial.sets)):
            return [trial]
        return [trial, self._fitted(frozenset([others]))]

    def _implausibility(self, trial: Trial) -> float:
        """−2 log of the odds of these skills, if raters are drawn from one population of unknown spread.

        A reading that mistakes a set's opinion for the class makes its members excellent, and all the others poor.
        """
        recalls = np.diagonal(trial.model.confusions(trial.parameters), axis1=1, axis2=2)
        skills = recalls.mean(axis=1) - 1 / trial.model.n_components
        spread = skills.var() / skills.mean() ** 2
        return float((len(skills) - 1) * np.log(spread + USUAL_SPREAD**2))

    def _suggested(self, trial: Trial) -> Iterator[Sets]:
        """Other sets, for which the trial's residuals give evidence."""
        model = trial.model
        pairs = model.rater_pairs(trial.parameters, [self._rows], self._is_sampled)
        if len(trial.sets) > 1:
            # Raters who seemed to share a bias may only have been outvoted by a set that has joined since.
            yield trial.sets - {min(trial.sets, key=lambda each: self._scores(each, pairs)[0])}
        pairs = pairs.across(model.set_of)
        if not len(pairs.raters):
            return
        least = -ndtri(FALSE_TRIALS / (len(pairs.raters) + 1))
        in_excess = pairs.raters[pairs.totals > least * np.sqrt(pairs.squares)]
        by_residual = _groups(trial.sets, in_excess)
        # Raters whose opinion has become the class leave no residual, but they agree most, and the others leave one.
        surest_agreement = pairs.agreeing / pairs.sizes - 1 / np.sqrt(pairs.sizes)
        by_agreement = _groups(frozenset(), pairs.raters[np.argsort(-surest_agreement, kind="stable")])
        evidence = {group: max(self._scores(group, pairs)) for group in [*by_residual, *by_agreement]}
        ranked = sorted(evidence, key=evidence.__getitem__, reverse=True)
        for group in ranked[:GROUPS_TRIED]:
            if evidence[group] > least:
                yield _with_set(trial.sets, group)
        together = trial.sets
        for group in by_residual:
            together = _with_set(together, group)
        yield together
        if self._has_gold:
            yield _with_set(trial.sets, self._everyone.difference(*trial.sets))

    def _scores(self, group: frozenset[int], pairs: RaterPairs) -> list[float]:
        """The standard scores of the excess agreement within the group, and of that among the other raters."""
        is_member = np.zeros(len(self._raters), bool)
        is_member[list(group)] = True
        first, second = is_member[pairs.raters.T]
        sides = (first & second, ~(first | second))
        return [pairs.totals @ side / np.sqrt(pairs.squares @ side) if side.any() else 0.0 for side in sides]

    def _fitted(self, sets: Sets) -> Trial:
        if sets not in self._trials:
            self._trials[sets] = self._fit(sets)
        return self._trials[sets]

    def _fit(self, sets: Sets) -> Trial:
        """Under the weak prior, so that no set gains by overfitting a rater of few votes."""
        model = self._build([[self._raters[place] for place in each] for each in sorted(map(sorted, sets))])
        model.use_prior(Prior("weak", self._rows, self._rows.weights[None]))
        start = model.initializer(self._rows).fresh([Start(0, np.random.default_rng(0))], {})
        runs = run_on_block(
            model, model.pack(self._rows), flatten(model.specs, start), MOST_ITERATIONS, TOLERANCE
        )
        parameters = unflatten(model.specs, runs.current.theta)
        criterion = penalty(self._criterion, model.n_parameters, self._n) - 2 * float(
            runs.current.objective[0]
        )
        criterion += self._member_cost * sum(map(len, sets))
        if sets and (runs.failed[0] or model.degenerate(runs.current.statistics, parameters)[0]):
            criterion = np.inf
        return Trial(sets, model, parameters, criterion)


def _with_set(sets: Sets, group: frozenset[int]) -> Sets:
    """The group takes the place of the sets that it overlaps."""
    return frozenset([*(each for each in sets if not each & group), group]) if group else sets


def _groups(sets: Sets, links: Array) -> list[frozenset[int]]:
    """Single linkage from these sets: each group that arises as the links [n, 2] join their raters, in order."""
    group_of = {member: each for each in sets for member in each}
    groups = []
    for a, b in links[:MOST_LINKS].tolist():
        if b not in group_of.get(a, ()):
            groups.append(group_of.get(a, frozenset([a])) | group_of.get(b, frozenset([b])))
            group_of |= dict.fromkeys(groups[-1], groups[-1])
    return groups
