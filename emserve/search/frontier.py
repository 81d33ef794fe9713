"""Which candidates a sweep tries next: sizes from the smallest up, and then those around the leader."""

from collections.abc import Iterator, Sequence, Set

from emserve.search.context import SearchContext
from emserve.search.selection import Candidate, Grid
from emserve.search.standing import Standing

PATIENCE = 3  # sizes tried beyond the best one
FAR_SIZES = (8, 11, 16, 23, 32, 45, 64)
ROWS_PER_COMPONENT = 10  # the fewest with which a far size is probed
CLOSE_SIZE = 15.0  # a size whose best criterion is within this of the leader's gets every structure,
HOPELESS_STRUCTURE = 100.0  # but for those that are so far behind at the leader's size


def next_candidates(grid: Grid, ranked: Sequence[Standing], sizes: Set[int], probed: bool) -> list[Candidate]:
    """`ranked` are the candidates so far, from the best. `sizes` have been tried, or `probed` if they are far."""
    tried = {each.candidate for each in ranked}
    for wanted in _stages(grid, ranked, sizes, probed):
        if new := [each for each in dict.fromkeys(wanted) if each not in tried and each in grid]:
            return new
    return []


def _stages(
    grid: Grid, ranked: Sequence[Standing], sizes: Set[int], probed: bool
) -> Iterator[list[Candidate]]:
    def at(k: int, structures: Sequence[str | None]) -> list[Candidate]:
        every = grid.structures_of(k)
        return [
            Candidate(k, each) for each in every if each in structures or k == 1 or not grid.auto_structures
        ]

    leading = list(dict.fromkeys(each.candidate.structure for each in ranked))[: 1 if grid.costly else 2]
    # A shared covariance and the most general one bracket the other structures.
    scouts = [*grid.structures_of_one[-1:], grid.structures[-1]]
    best = ranked[0].candidate.k if ranked else grid.sizes[0]
    scored = {each.candidate.k for each in ranked}
    if not grid.auto_sizes:
        walk = list(grid.sizes)
    else:
        walk = [k for k in grid.sizes if k <= best + PATIENCE and (k < FAR_SIZES[0] or k == grid.sizes[0])]
    for k in walk:
        if k not in scored:
            yield at(k, scouts + leading[:1])
    if not probed:
        return
    if grid.auto_sizes:
        # Among many components, the leading structure alone shows which way the criterion falls.
        around = leading[:1] if best >= FAR_SIZES[0] else scouts + leading
        yield from (at(k, around) for k in _around(best, sizes) if k not in scored)
    if ranked and (leader := ranked[0].score):
        gaps = {
            e.candidate: e.score.criterion - leader.criterion
            for e in ranked
            if e.score and not e.score.degenerate
        }
        yield [
            each
            for k in ([best] if grid.auto_sizes or grid.costly else grid.sizes)
            for each in at(k, grid.structures)
        ]
        close = sorted({each.k for each, gap in gaps.items() if gap <= CLOSE_SIZE})
        hopeful = [
            each for each in grid.structures if gaps.get(Candidate(best, each), 0) <= HOPELESS_STRUCTURE
        ]
        yield [] if grid.costly else [each for k in close for each in at(k, hopeful)]
        place = grid.sizes.index(best)
        yield [each for k in grid.sizes[max(place - 1, 0) : place + 2] for each in at(k, leading)]


def _around(best: int, sizes: Set[int]) -> list[int]:
    """Halfway to the nearest sizes tried on either side, and at last the next size up."""
    below = max((k for k in sizes if k < best), default=best)
    above = min((k for k in sizes if k > best), default=best + 2)
    return [(below + best + 1) // 2, (best + above) // 2, best - 1, best + 1]


def far_sizes(context: SearchContext, ranked: Sequence[Standing], sizes: Set[int]) -> list[Candidate]:
    """Those not yet tried that the sample can bear, with a shared covariance where there is a choice."""
    grid = context.options.grid
    if not grid.auto_sizes or not context.family(ranked[0].candidate).has_classes:
        return []
    structure = grid.structures_of_one[-1] if grid.auto_structures else ranked[0].candidate.structure
    far = [Candidate(k, structure) for k in FAR_SIZES if k in grid.sizes and k > max(sizes)]
    n_rows, n_cells = len(context.sample), context.sample.values.size
    far = [each for each in far if ROWS_PER_COMPONENT * each.k <= n_rows]
    return [each for each in far if context.family(each).n_parameters < n_cells / 5]
