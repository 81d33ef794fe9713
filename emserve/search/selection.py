"""Which candidates to try next, and which is best. Each batch depends only on the batches before it."""

from dataclasses import dataclass
from math import inf, log

PATIENCE = 3  # sizes tried beyond the best one
ALL_STRUCTURES_UP_TO = 6  # components, where the data is cheap
FOLLOWED = 3  # leading structures that go on to the next size otherwise, beside the two that always do
FINALISTS = 3
WITHIN_REACH = 15.0  # of the best criterion: a fuller search might close such a gap


@dataclass(frozen=True)
class Candidate:
    k: int
    structure: str | None = None


@dataclass(frozen=True)
class Grid:
    """All the candidates that the request allows."""

    sizes: tuple[int, ...]
    structures: tuple[str | None, ...]  # from the simplest to the most general
    structures_of_one: tuple[str | None, ...]  # those that differ when there is one component
    auto_sizes: bool
    auto_structures: bool
    costly: bool  # a pass over the data takes long enough that pruning matters

    def structures_of(self, k: int) -> tuple[str | None, ...]:
        return self.structures_of_one if k == 1 else self.structures

    @property
    def is_sweep(self) -> bool:
        return len(self.sizes) * len(self.structures) > 1

    @property
    def screens_lightly(self) -> bool:
        return len(self.sizes) * len(self.structures) > (1 if self.auto_sizes else FINALISTS + 1)


@dataclass(frozen=True)
class Score:
    candidate: int
    choice: Candidate
    criterion: float  # inf where there is no result
    sound: bool
    fully_searched: bool  # whether it had the full search

    @property
    def rank(self) -> tuple[bool, float, int]:
        # Rounded, so that of two spellings of one model the first wins, not the luckier.
        return not self.sound, round(self.criterion, 3), self.candidate


def penalty(criterion: str, n_parameters: int, n: float) -> float:
    return n_parameters * (2.0 if criterion == "aic" else log(n))


def small_sample_penalty(n_parameters: int, n_values: float) -> float:
    """The criteria hold for large samples. With under five values a parameter, noise beats their penalty."""
    if n_parameters > n_values:  # such a model can pass through every row, and gain almost without limit
        return 2.0 * n_parameters * (n_parameters + 1)
    return 2.0 * n_parameters if 5 * n_parameters > n_values else 0.0


def next_batch(grid: Grid, scores: list[Score]) -> list[Candidate]:
    """Candidates not yet tried. Sizes are walked upwards; then the best one's neighbours are filled in."""
    ranked = sorted(scores, key=lambda score: score.rank)
    tried = {score.choice for score in scores}
    for wanted in (_frontier(grid, ranked), _neighbours(grid, ranked)):
        if batch := [choice for choice in dict.fromkeys(wanted) if choice not in tried]:
            return batch
    return []


def _frontier(grid: Grid, ranked: list[Score]) -> list[Candidate]:
    reached = max((score.choice.k for score in ranked), default=0)
    if not grid.auto_sizes:
        if not (grid.auto_structures and grid.costly):
            return [Candidate(k, structure) for k in grid.sizes for structure in grid.structures_of(k)]
        k = min((k for k in grid.sizes if k > reached), default=0)
    elif not ranked:
        k = grid.sizes[0]
    elif len({score.choice.k for score in ranked if score.choice.k > ranked[0].choice.k}) >= PATIENCE:
        return []
    else:
        k = min(reached + 1 + reached // 8, grid.sizes[-1])
    if k <= reached:
        return []
    structures = grid.structures_of(k)
    is_past_best = grid.auto_sizes and reached > 2 and ranked[0].choice.k < reached
    if (
        grid.auto_structures
        and k > 1
        and (grid.costly or is_past_best or (grid.auto_sizes and k > ALL_STRUCTURES_UP_TO))
    ):
        leaders = [score.choice.structure for score in ranked if score.choice.k == reached]
        followed = {*leaders[: 1 if grid.costly else FOLLOWED], *grid.structures_of_one[-1:], structures[-1]}
        structures = tuple(structure for structure in structures if structure in followed)
    return [Candidate(k, structure) for structure in structures]


def _neighbours(grid: Grid, ranked: list[Score]) -> list[Candidate]:
    if not ranked:
        return []
    best = ranked[0].choice
    place = grid.sizes.index(best.k)
    beside = grid.sizes[max(place - 1, 0) : place + 2]
    return [
        *(Candidate(best.k, structure) for structure in grid.structures_of(best.k)),
        *(Candidate(k, best.structure) for k in beside if best.structure in grid.structures_of(k)),
    ]


def finalists(scores: list[Score]) -> list[Score]:
    """Those near the top that have had only the light search."""
    ranked = sorted(scores, key=lambda score: score.rank)[:FINALISTS]
    reach = ranked[0].criterion + WITHIN_REACH if ranked else inf
    return [score for score in ranked if not score.fully_searched and score.criterion <= reach]
