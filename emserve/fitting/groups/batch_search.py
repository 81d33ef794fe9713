"""The search of many small groups at once: successive halving of each group's starts, for one candidate at a time."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace

import numpy as np

from emserve.em.parameters import flatten, is_complete, overlay, unflatten
from emserve.em.prior import PriorKind
from emserve.em.short_runs import ShortRuns, advance_short
from emserve.em.state import RunBatch
from emserve.fitting.groups.members import Member, Optimum
from emserve.fitting.groups.passes import GroupPasses
from emserve.fitting.groups.planning import STARTS
from emserve.model.description.last_pass import criteria_n, summary_sums
from emserve.model.family import Start
from emserve.model.results import RowResults
from emserve.model.selection import Candidate, penalty, small_sample_penalty
from emserve.numerics import arrays
from emserve.numerics.arrays import Array, Parameters
from emserve.search.context import SearchOptions
from emserve.search.refinement import is_degenerate
from emserve.search.screening import HOPELESS_STEPS, NEXT_STEPS

FEWER_STARTS = 4  # where another structure of its size has been searched
FINALISTS = 2  # of each group's starts, which go on with acceleration
PASSES_BETWEEN_CUTS = 4
MOST_ITERATIONS, TOL = 40, 1e-6
SAME_OPTIMUM, AGREEING = 0.01, 0.2  # in the objective
MOST_ROUNDS = 6  # after the first
WITHIN_REACH = 4.0  # of a group's best criterion. A run that cannot come so near is dropped
PATIENCE = 2  # sizes in a row that may do no better, under "auto"
DIAGONAL = ("VVI", "diag")


def by_m_step(wanted: Iterable[tuple[Member, Candidate]]) -> list[tuple[list[Member], list[Candidate]]]:
    """Those that can be runs of one batch. The simplest are quickest, and set a mark for the others, so come first."""
    found: dict[Hashable, tuple[list[Member], list[Candidate]]] = defaultdict(lambda: ([], []))
    for member, candidate in wanted:
        members, candidates = found[candidate.k, member.family(candidate).m_step_kind or candidate.structure]
        members.append(member)
        candidates.append(candidate)
    return sorted(found.values(), key=lambda pair: pair[0][0].family(pair[1][0]).n_parameters)


class BatchSearch:
    """It leaves each member's best optimum with that member."""

    def __init__(self, options: SearchOptions, prior: PriorKind | None) -> None:
        """The members have their own grids."""
        self._options = options
        self._prior = prior

    def search(self, members: Sequence[Member]) -> None:
        """Under "auto", two structures go from size to size, and the others are tried at each group's best size."""
        for k in sorted({k for sizes in {each.plan.grid.sizes for each in members} for k in sizes}):
            going = [each for each in members if _goes_on(each, k)]
            self._screen_all([(each, Candidate(k, s)) for each in going for s in _swept(each, k)], True)
        sizes = [(each, each.best.candidate.k) for each in members if each.best]
        others = [
            (each, Candidate(k, structure))
            for each, k in sizes
            for structure in each.plan.grid.structures_of(k)
            if structure not in _swept(each, k)
        ]
        self._screen_all(others, is_swept=False)
        self._improve([each for each in members if each.best])

    def _improve(self, members: Sequence[Member]) -> None:
        """Further rounds of each group's best candidate, for as long as its optimum is in doubt."""
        if self._options.n_starts == 1 or self._options.init:
            return
        rounds_left = {each: _rounds_wanted(each) for each in members}
        for number in range(1, 1 + MOST_ROUNDS):
            before = {each: each.best for each, left in rounds_left.items() if left > 0 and each.best}
            self._screen_all([(each, best.candidate) for each, best in before.items()], True, number)
            for member, best in before.items():
                assert member.best is not None
                is_better = member.best.criterion < best.criterion - 2 * AGREEING
                rounds_left[member] = _rounds_wanted(member) if is_better else rounds_left[member] - 1

    def _screen_all(
        self, wanted: list[tuple[Member, Candidate]], is_swept: bool, round_number: int = 0
    ) -> None:
        penalties = {pair: self._penalty(*pair) for pair in wanted}
        for members, candidates in by_m_step(pair for pair in wanted if penalties[pair] < np.inf):
            own = np.array([penalties[pair] for pair in zip(members, candidates, strict=True)])
            self._screen(GroupPasses(members, candidates, self._prior), own, is_swept, round_number)

    def _penalty(self, member: Member, candidate: Candidate) -> float:
        """What the group's criterion adds to −2ℓ. It is infinite if the group is too small."""
        family = member.family(candidate)
        n_values = family.n_values(member.sizes["n_cells"])
        n_parameters = family.n_parameters
        if (member.rows.weights.sum() < family.fewest_rows and not self._prior) or n_values < n_parameters:
            return np.inf
        extra = small_sample_penalty(n_parameters, n_values)
        return penalty(self._options.criterion, n_parameters, criteria_n(member.sizes)) + extra

    def _screen(self, passes: GroupPasses, penalties: Array, is_swept: bool, round_number: int) -> None:
        leading = np.array([each.best.criterion if each.best else np.inf for each in passes.members])
        targets = (penalties - leading - (0 if round_number else WITHIN_REACH)) / 2
        theta = flatten(passes.specs, self._starts(passes, is_swept, round_number))
        groups = np.arange(len(leading)).repeat(len(theta) // len(leading))
        # Plain EM is too slow to rank the starts of a model that needs its accelerator.
        is_slow = passes.many.family.accelerator.needed_from_start
        if not is_slow:
            theta, groups = _halved(passes, theta, groups, targets)
        if not len(groups):
            return
        em = self._options.em
        most = MOST_ITERATIONS * (1.5 if is_slow else 1)
        options = replace(em, max_iter=int(min(em.max_iter, most)), tol=max(em.tol, TOL))
        runs, _ = passes.run_to_end(options, theta, groups, _rivalry(groups, targets, is_slow))
        objectives = np.where(is_degenerate(passes.model(groups), runs), -np.inf, runs.current.objective)
        if not len(leaders := _leaders(objectives, groups, 1)):
            return
        best = np.full(len(leading), np.inf)
        best[groups[leaders]] = objectives[leaders]
        n_agreeing = np.bincount(groups, objectives > best[groups] - AGREEING)
        groups = groups[leaders]
        parameters = unflatten(passes.specs, runs.current.theta[leaders])
        criteria = penalties[groups] - 2 * runs.current.log_likelihood[leaders]
        if self._options.criterion == "icl":
            criteria -= 2 * _log_certainties(passes, parameters, groups)
        for run, group in enumerate(groups.tolist()):
            member = passes.members[group]
            if member.best is None or criteria[run] < member.best.criterion - 1e-3:
                own = passes.many.own_parameters(arrays.take(parameters, slice(run, run + 1)), group)
                member.best = Optimum(passes.candidates[group], own, criteria[run], n_agreeing[group] > 1)

    def _starts(self, passes: GroupPasses, is_swept: bool, round_number: int) -> Parameters:
        """As many for each group. A structure that is not swept starts from the classes of the best one so far."""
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
        numbers = range(count)
        if round_number:
            numbers = range(count + (round_number - 1) * STARTS, count + round_number * STARTS)

        def starts() -> list[Start]:
            return [Start(number, np.random.default_rng([options.seed, number])) for number in numbers]

        # Of two plain classes, a move is no better than a fresh start.
        if round_number and (family.has_many_optima or (family.has_classes and family.n_components > 2)):
            optima = [each.best.parameters for each in passes.members if each.best]
            if moved := passes.many.moves(optima, starts):
                return moved
        started = passes.many.starts(starts, given)
        if not given:
            return started
        singles = [arrays.take(started, [run]) for run in range(arrays.batch_size(started))]
        if family.classes is None:
            singles = [family.match(one, given) for one in singles]
        return family.project(overlay(arrays.join(singles), given))


def _rounds_wanted(member: Member) -> int:
    """One for each reason to doubt its optimum."""
    assert member.best is not None
    family = member.family(member.best.candidate)
    return 0 if family.unimodal else family.has_many_optima + (not member.best.is_confirmed)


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
    while count > FINALISTS and len(groups):
        model = passes.model(groups)
        for _ in range(PASSES_BETWEEN_CUTS):
            runs, statistics = advance_short(model, runs, *passes.rough_sums(runs.proposal, groups))
        gains = np.nan_to_num(runs.gain, posinf=0)
        parameters = unflatten(model.specs, runs.theta)
        is_out = runs.failed | model.degenerate(statistics, parameters)
        is_out |= runs.objective - model.log_prior(parameters) + HOPELESS_STEPS * gains < targets[groups]
        count = max(count // 2, FINALISTS)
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
        to_lead = np.where(spares_leaders & (objective == best[owners]), -np.inf, best[owners] + SAME_OPTIMUM)
        needed = np.maximum(to_lead, targets[owners] + runs.current.log_prior)
        gain = runs.em_update.lower_bound - objective
        steps = np.maximum(HOPELESS_STEPS, 4 * runs.acceleration.slowness)
        to_come = gain * steps + runs.acceleration.predicted_gain
        return np.asarray((objective + to_come < needed) & (runs.iteration > 1))

    return is_settled


def _leaders(scores: Array, groups: Array, count: int) -> Array:
    """The places of each group's best `count` runs, of those with a score."""
    order = np.lexsort((-scores, groups))
    rank = np.arange(len(groups)) - np.searchsorted(groups, groups)
    return np.sort(order[(rank < count) & (scores[order] > -np.inf)])
