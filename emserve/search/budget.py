"""How hard to search. It follows from the size of the subfit and never from the clock, so results repeat."""

import numpy as np

from emserve.search.family import Family
from emserve.search.multistart import SearchBudget

MIN_SAMPLE_ROWS, MAX_SAMPLE_ROWS = 5_000, 20_000
PASSES_PER_START = 30  # on average, with halving
BUDGET = 1.2e9  # nanoseconds for the first generation
PASSES_OF_WHOLE_DATA = 15  # the least that screening may cost, as large data will cost more anyway
LIGHT_SHARE = 8


def sample_rows(family: Family, n_rows: int) -> int:
    """Screening wants enough rows to tell optima apart, and no more."""
    wanted = int(np.clip(max(n_rows / 40, 10 * family.n_parameters), MIN_SAMPLE_ROWS, MAX_SAMPLE_ROWS))
    return n_rows if n_rows <= min(2 * wanted, MAX_SAMPLE_ROWS) else wanted


def plain_budget(n_starts: int) -> SearchBudget:
    """Every start runs to its end on the whole data."""
    return SearchBudget(n_starts, n_moves=0, generations=0, passes=0, carried=n_starts)


def search_budget(family: Family, n_rows: int, n_starts: int | None, light: bool) -> SearchBudget:
    """A light search ranks the candidates of a sweep; those that come near the top get a full one."""
    screened = sample_rows(family, n_rows)
    if n_starts is None:
        budget = (
            BUDGET if screened == n_rows else max(BUDGET / 3, PASSES_OF_WHOLE_DATA * family.cost.row * n_rows)
        )
        per_start = PASSES_PER_START * (family.cost.row * screened + family.cost.step)
        n_starts = int(np.clip(budget / per_start, 12, 200))
        if light:
            n_starts = max(n_starts // LIGHT_SHARE, 6)
    n_moves = int(np.clip(n_starts // 2, 6, 100))
    if light:
        return SearchBudget(n_starts, n_moves, generations=2 + family.n_components // 4, passes=20, carried=1)
    carried = 3 if screened == n_rows else 2
    passes = 300 if screened == n_rows else 80
    return SearchBudget(
        n_starts, n_moves, generations=6 + family.n_components // 2, passes=passes, carried=carried
    )
