"""How hard to search. It follows from the size of the job and never from the clock, so results repeat."""

from dataclasses import dataclass

from emserve.model.family import Family

MIN_SAMPLE_ROWS, MAX_SAMPLE_ROWS = 5_000, 20_000
FEWEST_STARTS, MOST_STARTS = 12, 200
FEWEST_MOVES, MOST_MOVES = 6, 100
FEWEST_PASSES, MOST_PASSES = 40, 300  # of the longest run of a screening
PASSES_PER_START = 30  # on average, as most starts are dropped early
EARLY_CUT, LATE_CUT = 4, 10  # passes before the first starts are dropped
SCREENING_COST = 1.2e9  # nanoseconds for a candidate's first full screening


@dataclass(frozen=True)
class Budget:
    """Of a candidate's full search. With no screenings, every start runs to its end on the whole data."""

    n_starts: int
    n_moves: int = 0  # in each screening after the first
    screenings: int = 0  # at most
    first_cut: int = EARLY_CUT
    passes: int = 0  # of each screening, at most
    is_cheap: bool = False  # even the most starts cost little, so a doubtful optimum is worth more search


def sample_rows(family: Family, n_rows: int) -> int:
    """Screening wants enough rows to tell optima apart, and no more."""
    wanted = int(min(max(n_rows / 40, 10 * family.n_parameters, MIN_SAMPLE_ROWS), MAX_SAMPLE_ROWS))
    return n_rows if n_rows <= min(2 * wanted, MAX_SAMPLE_ROWS) else wanted


def pass_cost(family: Family, n_rows: int) -> float:
    """Nanoseconds for one run. Every estimate of time is a count of passes times this."""
    return family.cost.row * n_rows + family.cost.step


def search_budget(family: Family, n_rows: int, n_starts: int | None, shared: bool = False) -> Budget:
    """`shared` is for a candidate that also gets starts from other candidates."""
    screened = sample_rows(family, n_rows)
    if n_starts == 1 or (n_starts is None and (family.unimodal or screened < family.fewest_rows_to_rank)):
        return Budget(1)
    allowed = SCREENING_COST
    if n_rows > MIN_SAMPLE_ROWS:
        # Many rows leave few optima that only a rare start finds. On very many, the trace costs more in any case.
        allowed = max(SCREENING_COST / 4, 8 * pass_cost(family, n_rows))
    n_passes = allowed / pass_cost(family, screened)
    if n_starts is None:
        n_starts = int(min(max(n_passes / PASSES_PER_START, FEWEST_STARTS), MOST_STARTS))
        if shared:
            n_starts = max(n_starts // 10, FEWEST_STARTS // 2)
    is_whole = screened == n_rows
    return Budget(
        n_starts,
        n_moves=min(max(n_starts // 2, FEWEST_MOVES), MOST_MOVES),
        screenings=6 + family.n_components // 2,
        first_cut=EARLY_CUT if shared or n_passes < FEWEST_STARTS * PASSES_PER_START else LATE_CUT,
        passes=int(min(max(n_passes / 3, FEWEST_PASSES), MOST_PASSES if is_whole else 2 * FEWEST_PASSES)),
        is_cheap=is_whole and n_passes >= MOST_STARTS * PASSES_PER_START,
    )
