"""Each kind of start, on data that needs it, and the halving of many starts."""

from dataclasses import replace

import numpy as np
import pytest
from sklearn.metrics import adjusted_rand_score

from emserve.em.parameters import flatten
from emserve.model.family import Start
from emserve.model.selection import Candidate
from emserve.model.starts import split_merge
from emserve.model.starts.partitions import WeightedPoints
from emserve.model.starts.split_merge import SplitAndMerge
from emserve.search import recipes, screening
from emserve.search.recipes import Recipe
from emserve.search.standing import Optima, Standing, Starts
from tests.search import simulated
from tests.search.direct import context_of, screened

RNGS = range(8)


def points_of(x, k):
    return WeightedPoints(x.T, np.ones(len(x)), k)


def best_agreement(strategy, labels):
    guesses = [strategy(np.random.default_rng(seed)) for seed in RNGS]
    return max(
        adjusted_rand_score(labels[each.any(axis=0)], each.argmax(axis=0)[each.any(axis=0)])
        for each in guesses
    )


def test_k_means_and_wards_tree_find_round_clusters():
    points, labels = points_of(simulated.grid(3, 20), 9), np.arange(9).repeat(20)
    assert best_agreement(points.k_means, labels) == 1
    assert best_agreement(lambda rng: points.ward(points.plain, rng, 100), labels) == 1


def test_wards_tree_gives_wide_data_the_clusters_that_k_means_misses():
    rng = np.random.default_rng(0)
    labels = rng.choice(12, 400, p=rng.dirichlet(np.full(12, 3.0)))
    points = points_of(0.9 * rng.normal(size=(12, 48))[labels] + rng.normal(size=(400, 48)), 12)
    assert best_agreement(points.k_means, labels) < 0.98
    assert adjusted_rand_score(labels, points.tightest_partition(Start(0, rng)).argmax(axis=0)) > 0.98


def test_bare_seeds_vary_where_k_means_repeats_itself():
    points = points_of(np.linspace(0, 1, 30)[:, None], 2)
    cuts = [
        {min(strategy(np.random.default_rng(seed)).sum(axis=1)) for seed in range(30)}
        for strategy in (points.k_means, points.bare_seeds)
    ]
    assert len(cuts[1]) > 2 * len(cuts[0])


def test_neighbourhoods_separate_long_parallel_clusters():
    rng, labels = np.random.default_rng(0), np.arange(300) % 2
    along, across = 10 * rng.normal(size=300), 0.05 * rng.normal(size=300) + labels
    points = points_of(np.column_stack([along + across, along - across]), 2)
    assert best_agreement(points.k_means, labels) < 0.1
    assert best_agreement(points.neighbourhoods, labels) > 0.9


def test_a_new_component_goes_to_a_dense_spot():
    rng = np.random.default_rng(0)
    x = np.r_[rng.normal(size=(360, 2)), 0.5 + 0.01 * rng.normal(size=(40, 2))]
    moves = SplitAndMerge(points_of(x, 2), -(x**2).sum(axis=1)[None] / 2)
    chosen = sum(moves.dense_spot(np.random.default_rng(seed)) for seed in RNGS)
    assert chosen[360:].mean() > 10 * chosen[:360].mean()


def test_thinning_frees_rows_that_hold_themselves_in_the_wrong_component(monkeypatch):
    labels = np.arange(200) % 2
    x = np.random.default_rng(0).normal(size=(200, 24)) + 2 * labels[:, None]
    context = context_of(x, {"covariance": "VVV"})
    two = Candidate(2, "VVV")

    def optimum_from(guess):
        start = context.initializer(two, 0).fit_to(np.eye(2)[guess].T[None])
        return screened(context, Recipe(Standing(two, fitted=flatten(context.family(two).specs, start)), 0))

    stuck = optimum_from(np.where(np.arange(200) < 40, 1, labels))
    best = optimum_from(labels)
    assert stuck.objective < best.objective - 5
    monkeypatch.setattr(split_merge, "THINNED_EVERY", 1)
    freed = screened(context, Recipe(stuck, 0, tuple(recipes.own_optima(stuck, 12))))
    assert freed.objective >= best.objective - 0.02


@pytest.fixture(scope="module")
def nine():
    context = context_of(simulated.grid(3, 20), {"covariance": "EII"})
    return context, screened(context, Recipe(Standing(Candidate(9, "EII")), 3))


def test_moves_from_its_own_optimum_mend_a_misplaced_component(nine):
    context, best = nine
    theta = best.theta.copy()
    theta[0, 9:11] = theta[0, 11:13] + 0.5  # two means in one cluster, and none in another
    stuck = screened(context, Recipe(Standing(best.candidate, fitted=theta), 0))
    assert stuck.objective < best.objective - 50
    mended = screened(context, Recipe(stuck, 0, tuple(recipes.own_optima(stuck, 12))))
    assert mended.objective == pytest.approx(best.objective, abs=0.02)


@pytest.mark.parametrize("k", [8, 10])
def test_the_optimum_of_a_neighbouring_size_is_enough_to_start_from(nine, k):
    context, best = nine
    neighbour = screened(context, Recipe(Standing(Candidate(k, "EII")), 3))
    donors = recipes.neighbours_optima(best.candidate, [neighbour], with_peers=True)
    found = screened(
        context, Recipe(Standing(best.candidate), 0, tuple(replace(each, count=8) for each in donors))
    )
    assert found.objective == pytest.approx(best.objective, abs=0.02)


def test_a_move_that_only_comes_back_does_not_confirm_its_optimum(nine):
    context, best = nine
    once = replace(best, ends=np.array([best.objective]))
    assert screened(context, Recipe(once, 0, tuple(recipes.own_optima(once, 6)[:1]))).n_at_best == 1
    assert screened(context, Recipe(once, 6)).n_at_best > 1


def test_a_cut_leaves_the_better_half_of_each_owners_runs_that_have_hope():
    owner = np.repeat([0, 1, 2], [6, 3, 2])
    objective = np.array([-5, -1, -3, -2, 9, -4, -90, -50, -51, 3, 7.0])
    degenerate = objective > 0
    nothing = np.empty((11, 0))
    runs = Optima(nothing, objective, degenerate, nothing, Starts(owner, np.arange(11), nothing, objective))
    gain = np.where(objective == -51, 0.01, 1)
    left = screening.survivors(runs, gain, np.array([-1, -50, -np.inf]))
    assert objective[left].tolist() == [-1, -3, -2, -50, 3]


def test_the_leader_gets_more_fresh_starts_and_an_idle_screening_more_moves(nine):
    context = context_of(simulated.grid(3, 20))
    standing = replace(nine[1], n_fresh=0, screenings=1, idle_screenings=0)
    rival = recipes.full_recipe(context, standing, [], -np.inf)
    leader = recipes.full_recipe(context, standing, [standing], -np.inf)
    idle = recipes.full_recipe(context, replace(standing, idle_screenings=1), [], -np.inf)
    assert leader.n_fresh == recipes.LEADER_STARTS * rival.n_fresh > 0
    assert sum(each.count for each in idle.donors) == 2 * sum(each.count for each in rival.donors)
