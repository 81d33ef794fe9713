"""Which starts a candidate gets in a screening: fresh ones, and moves from its own and its neighbours' optima."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod

import numpy as np

from emserve.em.parameters import flatten, is_complete, overlay, unflatten
from emserve.model.family import Family, Move, Start
from emserve.model.selection import Candidate
from emserve.numerics import arrays
from emserve.numerics.arrays import Array, Parameters
from emserve.search.budget import MOST_MOVES
from emserve.search.context import ScreeningContext
from emserve.search.standing import Standing, Starts

LIGHT_FRESH = 3  # starts of a light screening, if no other structure of its size has an optimum to give
LEADER_STARTS = 3  # times as many fresh starts as others get, where candidates share their optima
PEERS, SPLITS, MERGES = 2, 3, 2  # starts from optima of the same size, of a smaller one, and of a larger one


@dataclass(frozen=True)
class Donor:
    """An optimum from which `count` moves are made."""

    candidate: Candidate
    theta: Array
    count: int
    objective: float = np.nan  # if it is the candidate's own


@dataclass(frozen=True)
class Recipe:
    standing: Standing
    n_fresh: int
    donors: tuple[Donor, ...] = ()
    target: float = -np.inf  # runs that cannot reach this objective are dropped


def light_recipe(
    context: ScreeningContext, standing: Standing, ranked: Sequence[Standing], target: float
) -> Recipe:
    candidate = standing.candidate
    if not context.budget(candidate).screenings:
        return Recipe(standing, 1)
    donors = neighbours_optima(candidate, ranked, with_peers=True)
    if all(donor.candidate.k != candidate.k for donor in donors):
        return Recipe(standing, LIGHT_FRESH, tuple(donors), target)
    # The peers were themselves made from the other sizes, so only this structure's optima there add anything.
    alike = [
        each
        for each in donors
        if candidate.k == each.candidate.k or candidate.structure == each.candidate.structure
    ]
    return Recipe(standing, 0, tuple(alike), target)


def full_recipe(
    context: ScreeningContext, standing: Standing, ranked: Sequence[Standing], target: float
) -> Recipe:
    budget = context.budget(standing.candidate)
    is_first = not standing.screenings
    n_wanted = budget.n_starts
    n_moves = budget.n_moves
    if budget.is_cheap:
        # Such a screening costs about as much with more runs, so each idle one makes the next larger.
        n_moves = min(n_moves * (1 + standing.idle_screenings), MOST_MOVES)
        if context.options.shares_starts and ranked and standing is ranked[0]:
            n_wanted *= LEADER_STARTS
    donors = own_optima(standing, n_moves)
    if not context.options.init:
        donors = neighbours_optima(standing.candidate, ranked, with_peers=is_first) + donors
    return Recipe(standing, max(n_wanted - standing.n_fresh, 0), tuple(donors), target)


def neighbours_optima(candidate: Candidate, ranked: Sequence[Standing], with_peers: bool) -> list[Donor]:
    """The best other structures of its size, and the best candidates of the nearest sizes below and above."""
    known = [Donor(each.candidate, each.theta, 1) for each in ranked if each.theta is not None]
    peers = [each for each in known if each.candidate.k == candidate.k and each.candidate != candidate]
    donors = peers[:PEERS] if with_peers else []
    if smaller := [each for each in known if each.candidate.k < candidate.k]:
        donors.append(replace(max(smaller, key=lambda each: each.candidate.k), count=SPLITS))
    if larger := [each for each in known if each.candidate.k > candidate.k]:
        donors.append(replace(min(larger, key=lambda each: each.candidate.k), count=MERGES))
    return donors


def own_optima(standing: Standing, n_moves: int) -> list[Donor]:
    """Half of the moves come from the best optimum, and the rest from the next two."""
    if (optima := standing.optima) is None:
        return [] if standing.fitted is None else [Donor(standing.candidate, standing.fitted, n_moves)]
    counts = np.bincount(np.resize([0, 1, 0, 2], n_moves) % len(optima)).tolist()
    return [
        Donor(standing.candidate, optima.theta[[i]], n, optima.objective[i]) for i, n in enumerate(counts)
    ]


def make_starts(
    context: ScreeningContext, recipe: Recipe, owner: int, full: bool
) -> tuple[Standing, Starts, Array]:
    """The standing with the new starts counted, the starts, and the θ [S, P] from which their runs go on."""
    standing = recipe.standing
    moved = _moves(context, recipe)
    n_fresh = recipe.n_fresh
    if moved is None and not (full or n_fresh):  # the model has no moves, so fresh starts take their place
        n_fresh = sum(donor.count for donor in recipe.donors)
    n_numbers = sum(prod(spec.shape) for spec in context.family(standing.candidate).specs.values())
    theta = origins = fresh_theta(context, standing, n_fresh) if n_fresh else np.empty((0, n_numbers))
    parents = [np.nan] * n_fresh
    if moved is not None:
        theta = origins = np.concatenate([theta, moved])
        parents += [donor.objective for donor in recipe.donors for _ in range(donor.count)]
    if full and not standing.screenings and (best := standing.theta) is not None:
        # The best run so far has not converged, so it goes on. A trace of it would begin at its own start.
        origins = np.concatenate([theta, standing.optima.start.theta[:1] if standing.optima else best])
        theta = np.concatenate([theta, best])
        parents.append(standing.objective)
    count = len(parents)
    starts = Starts(np.full(count, owner), standing.n_starts + np.arange(count), origins, np.array(parents))
    standing = replace(standing, n_starts=standing.n_starts + count, n_fresh=standing.n_fresh + n_fresh)
    if full:
        standing = replace(
            standing, screenings=standing.screenings + 1, idle_screenings=standing.idle_screenings + 1
        )
    return standing, starts, theta


def fresh_theta(context: ScreeningContext, standing: Standing, count: int) -> Array:
    """[count, P] the candidate's next fresh starts, with whatever `init` gave in place."""
    family = context.family(standing.candidate)
    given = context.given(standing.candidate)
    if is_complete(family.specs, given):
        return flatten(family.specs, family.project(given))
    initializer = context.initializer(standing.candidate, standing.data_set)
    started = initializer.fresh(_seeded(context, standing.n_fresh, count), given)
    return flatten(family.specs, with_given(family, started, given))


def with_given(family: Family, started: Parameters, given: Parameters) -> Parameters:
    """The starts, with their components numbered like the given parameters', and those in place."""
    if not given:
        return started
    singles = [arrays.take(started, [index]) for index in range(arrays.batch_size(started))]
    if family.classes is None:
        singles = [family.match(one, given) for one in singles]
    return family.project(arrays.join([overlay(one, given) for one in singles]))


def _moves(context: ScreeningContext, recipe: Recipe) -> Array | None:
    standing = recipe.standing
    first = standing.n_starts + recipe.n_fresh
    moves = []
    for donor in recipe.donors:
        optimum = unflatten(context.family(donor.candidate).specs, donor.theta)
        initializer = context.initializer(donor.candidate, standing.data_set)
        moves.append(Move(initializer, optimum, _seeded(context, first, donor.count)))
        first += donor.count
    moved = context.initializer(standing.candidate, standing.data_set).moves(moves) if moves else None
    return None if moved is None else flatten(context.family(standing.candidate).specs, moved)


def _seeded(context: ScreeningContext, first: int, count: int) -> list[Start]:
    return [Start(n, np.random.default_rng([context.options.seed, n])) for n in range(first, first + count)]
