"""The search of many small groups at once: successive halving of each group's starts, for one candidate at a time."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from emserve.em.parameters import flatten, is_complete, permute, unflatten
from emserve.em.prior import PriorKind
from emserve.em.short_runs import ShortRuns, advance_short
from emserve.em.state import RunBatch
from emserve.fitting.groups.members import Member, Optimum
from emserve.fitting.groups.passes import GroupPasses
from emserve.fitting.groups.planning import STARTS
from emserve.model.description.last_pass import criteria_n, summary_sums
from emserve.model.family import Family, Start
from emserve.model.results import RowResults
from emserve.model.selection import Candidate, penalty, small_sample_penalty
from emserve.numerics import arrays
from emserve.numerics.arrays import Array, Parameters
from emserve.search.context import SearchOptions
from emserve.search.recipes import with_given
from emserve.search.refinement import is_degenerate
from emserve.search.screening import HOPELESS_STEPS, NEXT_STEPS, SCREENING_TOL, gain_to_come

FEWER_STARTS = 4  # where another structure of its size has been searched
MANY_STARTS = 128  # of a further round, where a class may be a chance pattern
FINALISTS, FINALISTS_SHARE = 2, 1 / 16  # of each group's starts, which go on with acceleration
PASSES_BETWEEN_CUTS = 4
MOST_ITERATIONS = 40
# In the objective: a run must lead by the first to count, and confirms an optimum within the second.
LEAST_LEAD, CONFIRMING = 0.01, 0.2
MOST_ROUNDS = 6  # after the first
CHANCE_GAIN = 8.0  # about the most that a class gains by chance, beyond 1 for each of its parameters
WITHIN_REACH = 4.0  # of a group's best criterion. A run that cannot come so near it is dropped
PATIENCE = 2  # sizes in a row that may do no better, under "auto"
DIAGONAL = ("VVI", "diag")


def by_m_step(wanted: Iterable[tuple[Member, Candidate]]) -> list[tuple[list[Member], list[Candidate]]]:
    """Sorts them into batches that share an M-step. The simplest come first, as their optima prune the others' runs."""
    found: dict[Hashable, tuple[list[Member], list[Candidate]]] = defaultdict(lambda: ([], []))
    for member, candidate in wanted:
        members, candidates = found[candidate.k, member.family(candidate).m_step_kind or candidate.structure]
        members.append(member)
        candidates.append(candidate)
    return sorted(found.values(), key=lambda pair: pair[0][0].family(pair[1][0]).n_parameters)


class BatchSearch:
    """It stores each member's best optimum in `Member.best`."""

    def __init__(self, options: SearchOptions, prior: PriorKind | None) -> None:
        """The grid in `options` is not read, since each member has its own."""
        self._options = options
        self._prior = prior

    def search(self, members: Sequence[Member]) -> None:
        """Under "auto", two structures go from size to size, and the others are tried at each group's best size."""
        for k in sorted({k for sizes in {each.plan.grid.sizes for each in members} for k in sizes}):
            going = [each for each in members if _goes_on(each, k)]
            swept = [(each, Candidate(k, structure)) for each in going for structure in _swept(each, k)]
            self._screen_all(swept, partial(self._first_starts, is_swept=True))
        sizes = [(each, each.best.candidate.k) for each in members if each.best]
        others = [
            (each, Candidate(k, structure))
            for each, k in sizes
            for structure in each.plan.grid.structures_of(k)
            if structure not in _swept(each, k)
        ]
        self._screen_all(others, partial(self._first_starts, is_swept=False))
        self._improve(
            [
                each
                for each in members
                if each.best and not self._has_one_start(each.family(each.best.candidate))
            ]
        )

    def _has_one_start(self, family: Family) -> bool:
        init = self._options.init
        return family.unimodal or self._options.n_starts == 1 or is_complete(family.specs, family.parse(init))

    def _improve(self, members: Sequence[Member]) -> None:
        """Further rounds of each group's best candidate, for as long as its optimum is in doubt."""
        rounds_left = {each: _rounds_wanted(each) for each in members}
        first = self._options.n_starts or STARTS
        for _ in range(MOST_ROUNDS):
            before = {each: each.best for each, left in rounds_left.items() if left > 0 and each.best}
            for count, is_chance in ((STARTS, False), (MANY_STARTS, True)):
                wanted = [
                    (each, best.candidate) for each, best in before.items() if best.may_be_chance == is_chance
                ]
                self._screen_all(
                    wanted,
                    partial(self._moves, numbers=range(first, first + count), seeks_small=is_chance),
                    reach=0,
                )
            first += MANY_STARTS
            for member, best in before.items():
                assert member.best is not None
                is_better = member.best.criterion < best.criterion - 2 * CONFIRMING
                rounds_left[member] = _rounds_wanted(member) if is_better else rounds_left[member] - 1

    def _screen_all(
        self,
        wanted: list[tuple[Member, Candidate]],
        starts_of: Callable[[GroupPasses], Parameters],
        reach: float = WITHIN_REACH,
    ) -> None:
        """`starts_of` gives as many starts for each group."""
        penalties = {pair: self._penalty(*pair) for pair in wanted}
        for members, candidates in by_m_step(pair for pair in wanted if penalties[pair] < np.inf):
            passes = GroupPasses(members, candidates, self._prior)
            own = np.array([penalties[pair] for pair in zip(members, candidates, strict=True)])
            self._screen(passes, flatten(passes.specs, starts_of(passes)), own, reach)

    def _penalty(self, member: Member, candidate: Candidate) -> float:
        """What the group's criterion adds to −2ℓ. It is infinite if the group is too small."""
        family = member.family(candidate)
        n_values = family.n_values(member.sizes["n_cells"])
        n_parameters = family.n_parameters
        if (member.rows.weights.sum() < family.fewest_rows and not self._prior) or n_values < n_parameters:
            return np.inf
        extra = small_sample_penalty(n_parameters, n_values)
        return penalty(self._options.criterion, n_parameters, criteria_n(member.sizes)) + extra

    def _screen(self, passes: GroupPasses, theta: Array, penalties: Array, reach: float) -> None:
        leading = np.array([each.best.criterion if each.best else np.inf for each in passes.members])
        targets = (penalties - leading - reach) / 2
        groups = np.arange(len(leading)).repeat(len(theta) // len(leading))
        # Plain EM is too slow to rank the starts of a model that needs its accelerator.
        is_slow = passes.many.family.accelerator.needed_from_start
        if not is_slow:
            theta, groups = _halved(passes, theta, groups, targets)
        if not len(groups):
            return
        em = self._options.em
        most = MOST_ITERATIONS * (1.5 if is_slow else 1)
        options = replace(em, max_iter=int(min(em.max_iter, most)), tol=max(em.tol, SCREENING_TOL))
        runs, _ = passes.run_to_end(options, theta, groups, _rivalry(groups, targets, is_slow))
        objectives = np.where(is_degenerate(passes.model(groups), runs), -np.inf, runs.current.objective)
        if not len(leaders := _leaders(objectives, groups, 1)):
            return
        best = np.full(len(leading), np.inf)
        best[groups[leaders]] = objectives[leaders]
        n_agreeing = np.bincount(groups, objectives > best[groups] - CONFIRMING)
        groups = groups[leaders]
        parameters = unflatten(passes.specs, runs.current.theta[leaders])
        criteria = penalties[groups] - 2 * runs.current.log_likelihood[leaders]
        if self._options.criterion == "icl":
            criteria -= 2 * _log_certainties(passes, parameters, groups)
        if not len(better := np.flatnonzero(criteria < leading[groups] - 1e-3)):
            return
        groups = groups[better]
        parameters = arrays.take(parameters, better)
        may_be_chance = _may_be_chance(passes, parameters, groups, objectives[leaders[better]])
        for run, group in enumerate(groups.tolist()):
            member = passes.members[group]
            criterion = criteria[better[run]]
            # A member has several places in a batch if its structures share an M-step.
            if member.best is None or criterion < member.best.criterion - 1e-3:
                own = passes.many.own_parameters(arrays.take(parameters, slice(run, run + 1)), group)
                member.best = Optimum(
                    passes.candidates[group], own, criterion, n_agreeing[group] > 1, may_be_chance[run]
                )

    def _numbered(self, numbers: range) -> Callable[[], list[Start]]:
        return lambda: [Start(each, np.random.default_rng([self._options.seed, each])) for each in numbers]

    def _moves(self, passes: GroupPasses, numbers: range, seeks_small: bool) -> Parameters:
        """From each group's best optimum. Fresh starts take their place in a model that has no moves."""
        optima = [each.best.parameters for each in passes.members if each.best]
        starts = self._numbered(numbers)
        many = passes.many
        given = many.family.parse(self._options.init)
        started = many.moves(optima, starts, seeks_small) or many.starts(starts, given)
        return with_given(many.family, started, given)

    def _first_starts(self, passes: GroupPasses, is_swept: bool) -> Parameters:
        """A structure that is not swept starts from the classes of the best one so far."""
        options = self._options
        family = passes.many.family
        given = family.parse(options.init)
        if is_complete(family.specs, given):
            return arrays.repeat(family.project(given), len(passes.members))
        if not (is_swept or options.n_starts or given) and (
            like := passes.many.starts_like(_results(passes))
        ):
            return like
        count = options.n_starts or (1 if family.unimodal else STARTS if is_swept else FEWER_STARTS)
        return with_given(family, passes.many.starts(self._numbered(range(count)), given), given)


def _rounds_wanted(member: Member) -> int:
    """How many further rounds must fail to improve its optimum."""
    assert member.best is not None
    family = member.family(member.best.candidate)
    has_many_optima = family.has_many_optima or (family.has_classes and member.has_heap)
    return max(has_many_optima + (not member.best.is_confirmed), member.best.may_be_chance)


def _may_be_chance(
    passes: GroupPasses, parameters: Parameters, groups: Array, objectives: Array
) -> list[bool]:
    """Whether each optimum gains little over the best with a class fewer.

    Such a class is one of many chance patterns, and few starts find the best of those. EM never parts two classes
    that begin alike, so a run in which one is a copy of another has a class fewer.
    """
    family = passes.many.family
    k = family.n_components
    if not family.has_classes or k == 1 or family.classes is not None:
        return [False] * len(groups)
    model = passes.model(groups)
    fewer = np.full(len(groups), -np.inf)
    for dropped in range(k if k > 2 else 1):
        order = np.where(np.arange(k) == dropped, dropped - 1, np.arange(k))
        theta = flatten(passes.specs, permute(passes.specs, parameters, order))
        # The copies' weights do not add up to 1 until the first M-step.
        theta = advance_short(model, ShortRuns.starting_at(theta), *passes.rough_sums(theta, groups))[
            0
        ].proposal
        runs = ShortRuns.starting_at(theta)
        for _ in range(PASSES_BETWEEN_CUTS - 1):
            runs, _ = advance_short(model, runs, *passes.rough_sums(runs.proposal, groups))
        fewer = np.fmax(fewer, runs.objective + NEXT_STEPS * runs.gain)
    return list((objectives - fewer < CHANCE_GAIN + family.n_parameters / k).tolist())


def _goes_on(member: Member, k: int) -> bool:
    grid = member.plan.grid
    if k not in grid.sizes:
        return False
    place = grid.sizes.index(k)
    if not grid.auto_sizes or place < PATIENCE:
        return True
    return member.best is not None and member.best.candidate.k >= grid.sizes[place - PATIENCE]


def _swept(member: Member, k: int) -> list[str | None]:
    grid = member.plan.grid
    structures = grid.structures_of(k)
    return [each for each in structures if not grid.auto_structures or each in (*DIAGONAL, structures[-1])]


def _results(passes: GroupPasses) -> list[RowResults]:
    """What each member's best optimum says of its rows. That is kept until the member has a better one."""
    unknown = [(each, each.best.candidate) for each in passes.members if each.best and not each.best.results]
    for members, candidates in by_m_step(unknown):
        optima = [each.best for each in members if each.best]
        many = GroupPasses(members, candidates, None).many
        found = many.infer(arrays.join([each.parameters for each in optima]), np.arange(len(optima)))
        for optimum, results in zip(optima, found, strict=True):
            optimum.results = results
    return [each.best.results for each in passes.members if each.best and each.best.results]


def _log_certainties(passes: GroupPasses, parameters: Parameters, groups: Array) -> Array:
    many = passes.many
    found = np.zeros(len(groups))
    for run, (group, results) in enumerate(zip(groups.tolist(), many.infer(parameters, groups), strict=True)):
        sums = summary_sums(many.families[group], arrays.take(parameters, [run]), many.rows[group], results)
        found[run] = sums.get("log_certainty", 0.0)
    return found


def _halved(passes: GroupPasses, theta: Array, groups: Array, targets: Array) -> tuple[Array, Array]:
    """The runs that are left after short runs of plain EM, and their groups."""
    count = len(theta) // len(targets)
    runs = ShortRuns.starting_at(theta)
    n_finalists = max(int(count * FINALISTS_SHARE), FINALISTS)
    while count > n_finalists and len(groups):
        model = passes.model(groups)
        for _ in range(PASSES_BETWEEN_CUTS):
            runs, statistics = advance_short(model, runs, *passes.rough_sums(runs.proposal, groups))
        gains = np.nan_to_num(runs.gain, posinf=0)
        parameters = unflatten(model.specs, runs.theta)
        is_out = runs.failed | model.degenerate(statistics, parameters)
        is_out |= runs.objective - model.log_prior(parameters) + HOPELESS_STEPS * gains < targets[groups]
        count = max(count // 2, n_finalists)
        kept = _leaders(np.where(is_out, -np.inf, runs.objective + NEXT_STEPS * gains), groups, count)
        runs = runs.take(kept)
        groups = groups[kept]
    return runs.proposal, groups


def _rivalry(groups: Array, targets: Array, spares_leaders: bool) -> Callable[[RunBatch], Array]:
    """Says which runs can stop: even at a hopeful guess they reach neither their group's target, nor its best run.

    With `spares_leaders`, the best run goes on to its optimum, as an accelerator that has learnt the curvature should.
    """
    best = np.full(len(targets), -np.inf)

    def is_settled(runs: RunBatch) -> Array:
        owners = groups[runs.number]
        objective = runs.current.objective
        np.fmax.at(best, owners, objective)
        to_lead = np.where(spares_leaders & (objective == best[owners]), -np.inf, best[owners] + LEAST_LEAD)
        needed = np.maximum(to_lead, targets[owners] + runs.current.log_prior)
        return np.asarray((objective + gain_to_come(runs) < needed) & (runs.iteration > 1))

    return is_settled


def _leaders(scores: Array, groups: Array, count: int) -> Array:
    """The places of each group's best `count` runs, of those with a score."""
    order = np.lexsort((-scores, groups))
    rank = np.arange(len(groups)) - np.searchsorted(groups, groups)
    return np.sort(order[(rank < count) & (scores[order] > -np.inf)])
