"""Which candidates join the search next. The first of the RULES that names an untried candidate decides."""

from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import replace
from math import inf

from emserve.model.selection import Candidate, Grid
from emserve.search.context import SearchContext
from emserve.search.standing import Standing
from emserve.search.state import SearchState

PATIENCE = 3  # sizes tried beyond the best one
FAR_SIZES = (8, 11, 16, 23, 32, 45, 64)
ROWS_PER_COMPONENT = 10  # the fewest with which a far size is probed
NEAR = 20.0  # a gap to the leader's criterion that more search may close


def with_new_candidates(context: SearchContext, state: SearchState) -> SearchState | None:
    tried = {each.candidate for each in state.ranked}
    for rule in RULES:
        wanted = dict.fromkeys(rule(context, state))
        if new := [Standing(each) for each in wanted if each not in tried and each in context.options.grid]:
            return state.having(*new) if rule is far_sizes else state.admitting(*new)
    return None


def next_size(context: SearchContext, state: SearchState) -> list[Candidate]:
    """Sizes go up one at a time, so that each starts from the last one's optima. "auto" stops once they do not pay."""
    grid = context.options.grid
    sizes = grid.sizes
    if grid.auto_sizes:
        best = state.leader.candidate.k if state.ranked else sizes[0]
        sizes = sizes[:1] + tuple(k for k in sizes if k <= best + PATIENCE and k < FAR_SIZES[0])
    # The other structures lie between a shared covariance and the most general one.
    structures = [*grid.structures_of_one[-1:], grid.structures[-1]]
    return _first_untried(
        grid, state, sizes, structures + [each.candidate.structure for each in state.ranked[:1]]
    )


def far_sizes(context: SearchContext, state: SearchState) -> list[Candidate]:
    """The criterion can be flat over many sizes and then fall, as on a grid of clusters. These are only probed."""
    grid = context.options.grid
    leader = state.leader.candidate
    if not grid.auto_sizes or not context.family(leader).has_classes:
        return []
    if grid.auto_structures:
        leader = replace(leader, structure=grid.structures_of_one[-1])  # a shared covariance
    largest = max(each.candidate.k for each in state.standings)
    most = min(len(context.sample) / ROWS_PER_COMPONENT, grid.sizes[-1])
    far = [replace(leader, k=k) for k in FAR_SIZES if largest < k <= most]
    return [each for each in far if context.family(each).n_parameters < context.sample.values.size / 5]


def halfway_sizes(context: SearchContext, state: SearchState) -> list[Candidate]:
    """Between the leader's size and the nearest that has been tried on either side."""
    leader = state.leader.candidate
    tried = [each.candidate.k for each in state.standings]
    below = max((k for k in tried if k < leader.k), default=leader.k)
    above = min((k for k in tried if k > leader.k), default=leader.k)
    sizes = [(below + leader.k + 1) // 2, (leader.k + above) // 2]
    return _first_untried(context.options.grid, state, sizes, [leader.structure])


def all_structures(context: SearchContext, state: SearchState) -> list[Candidate]:
    """At the leader's size, or on small data at every listed size."""
    grid = context.options.grid
    sizes = [state.leader.candidate.k] if grid.auto_sizes or grid.costly else grid.sizes
    return [Candidate(k, structure) for k in sizes for structure in grid.structures_of(k)]


def adjacent_sizes(context: SearchContext, state: SearchState) -> list[Candidate]:
    """Next to the best size of the two leading structures, and of any other that is near the lead."""
    best_of_structure: dict[str | None, Standing] = {}
    for each in state.ranked:
        if not each.score.degenerate:
            best_of_structure.setdefault(each.candidate.structure, each)
    best = list(best_of_structure.values())
    near = best[:2] + [each for each in best if each.score.criterion <= state.leader.score.criterion + NEAR]
    return [replace(each.candidate, k=each.candidate.k + change) for each in near for change in (-1, 1)]


def equally_complex(context: SearchContext, state: SearchState) -> list[Candidate]:
    """Other structures at the least size that gives them as many parameters as the leader has, or twice its size.

    A richer structure may win with fewer components, and a simpler one with more. So this is for the runner-up at
    the leader's size, and for richer structures that collapsed there, or gained more than chance would give them.
    """
    leader = state.leader
    n_parameters = leader.score.n_parameters
    peers = [each for each in state.ranked[1:] if each.candidate.k == leader.candidate.k > 1]
    found = []
    for peer in peers:
        extra = peer.score.n_parameters - n_parameters
        has_gained = peer.score.degenerate or -inf < leader.objective < peer.objective - extra
        if peer is peers[0] or (extra > 0 and has_gained):
            ladder = [
                replace(peer.candidate, k=k) for k in context.options.grid.sizes if k <= 2 * peer.candidate.k
            ]
            place = bisect_left(ladder, n_parameters, key=lambda each: context.family(each).n_parameters)
            found.append(ladder[min(place, len(ladder) - 1)])
    return found


def halved_collapses(context: SearchContext, state: SearchState) -> list[Candidate]:
    """A structure that has only collapsed so far may lead with half as many components."""
    sound = {each.candidate.structure for each in state.ranked if not each.score.degenerate}
    by_size = sorted((each.candidate for each in state.ranked), key=lambda each: -each.k)
    smallest = {each.structure: each for each in by_size if each.structure not in sound}
    return [replace(each, k=(each.k + 1) // 2) for each in smallest.values() if each.k > 2]


RULES = [
    next_size,
    far_sizes,
    halfway_sizes,
    all_structures,
    adjacent_sizes,
    equally_complex,
    halved_collapses,
]


def _first_untried(
    grid: Grid, state: SearchState, sizes: Iterable[int], structures: list[str | None]
) -> list[Candidate]:
    """The first new size under these structures. Listed structures, and those of one component, are all tried."""
    tried = {each.candidate.k for each in state.ranked}
    for k in sizes:
        if k in grid.sizes and k not in tried:
            takes_all = k == 1 or not grid.auto_structures
            return [Candidate(k, each) for each in grid.structures_of(k) if takes_all or each in structures]
    return []
