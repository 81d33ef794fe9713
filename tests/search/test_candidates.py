"""The rules that choose candidates, and those that choose which of them get more work."""

from dataclasses import replace

import numpy as np
import pytest

from emserve.model.selection import Candidate
from emserve.search import attempts, frontier, sweep
from emserve.search.recipes import Recipe
from emserve.search.standing import Standing
from tests.search import simulated
from tests.search.direct import context_of, scored, screened


@pytest.fixture(scope="module")
def auto():
    return context_of(simulated.grid(3, 30))


def named(rule, context, state):
    return {(each.k, each.structure) for each in rule(context, state)} - {
        (each.candidate.k, each.candidate.structure) for each in state.standings
    }


def test_sizes_go_up_until_three_in_a_row_bring_nothing(auto):
    criteria = {(1, "VVV"): 90, (2, "VVI"): 50, (3, "VVV"): 60, (4, "VVV"): 70}
    assert named(frontier.next_size, auto, scored(criteria)) == {(5, "EEE"), (5, "VVV"), (5, "VVI")}
    assert not frontier.next_size(auto, scored(criteria | {(5, "VVV"): 80}))


def test_far_sizes_are_probed_as_far_as_there_are_ten_rows_a_component(auto):
    assert named(frontier.far_sizes, auto, scored({(1, "VVV"): 0})) == {(k, "EEE") for k in (8, 11, 16, 23)}


def test_a_probe_becomes_a_candidate_only_if_it_beats_the_leader(auto):
    leader = screened(auto, Recipe(Standing(Candidate(9, "EEE")), 3))
    state = scored({(9, "EEE"): 0})
    state = state.having(replace(state.standings[0], optima=leader.optima))
    probe = screened(auto, Recipe(Standing(Candidate(23, "EEE")), 1), full=False)
    assert sweep.judging_probes(auto, state.having(probe)).standing(probe.candidate).number is None
    small = screened(auto, Recipe(Standing(Candidate(2, "EEE")), 3))
    state = scored({(2, "EEE"): 0})
    state = state.having(replace(state.standings[0], optima=small.optima), leader)
    assert sweep.judging_probes(auto, state).standing(leader.candidate).number == 1


def test_sizes_close_in_on_the_best_by_halves(auto):
    criteria = {(8, "EEE"): 90, (16, "EEE"): 50, (23, "EEE"): 60}
    assert named(frontier.halfway_sizes, auto, scored(criteria)) == {(12, "EEE")}
    assert named(frontier.halfway_sizes, auto, scored(criteria | {(12, "EEE"): 40})) == {(10, "EEE")}


def test_every_structure_is_tried_at_the_best_size(auto):
    found = frontier.all_structures(auto, scored({(2, "VVV"): 9, (3, "VVV"): 0}))
    assert {each.k for each in found} == {3} and len(found) == 14


def test_other_structures_are_tried_with_as_many_parameters_as_the_leader(auto):
    # In two dimensions, EII has 3K parameters, VVI 5K − 1, EVV 5K and VVV 6K − 1.
    criteria = {(6, "VVI"): 0, (6, "EII"): 1, (6, "EVV"): 2, (6, "VVV"): 3}
    for collapsed, wanted in [([], {(10, "EII")}), ([(6, "VVV")], {(10, "EII"), (5, "VVV")})]:
        state = scored(criteria, degenerate=collapsed)
        counted = [
            replace(each, score=replace(each.score, n_parameters=auto.family(each.candidate).n_parameters))
            for each in state.standings
        ]
        assert named(frontier.equally_complex, auto, state.having(*counted)) == wanted


def test_a_structure_that_has_only_collapsed_is_tried_at_half_the_size(auto):
    criteria = {(6, "EEE"): 0, (6, "VEV"): -9, (6, "VVV"): -9, (2, "VVV"): 9}
    state = scored(criteria, degenerate=[(6, "VEV"), (6, "VVV")])
    assert named(frontier.halved_collapses, auto, state) == {(3, "VEV")}


def test_the_two_leading_structures_and_all_near_the_lead_are_tried_at_the_next_sizes(auto):
    for criteria, wanted in [((0, 5, 9), ("VEI", "EII", "VVV")), ((0, 50, 90), ("VEI", "EII"))]:
        state = scored(dict(zip([(4, "VEI"), (4, "EII"), (4, "VVV")], criteria, strict=True)))
        assert named(frontier.adjacent_sizes, auto, state) == {(k, s) for k in (3, 5) for s in wanted}


@pytest.fixture(scope="module")
def optima(auto):
    return screened(auto, Recipe(Standing(Candidate(9, "EEE")), 1)).optima


def test_the_leaders_neighbours_get_one_full_screening_and_more_if_its_optimum_was_hard_to_find(auto, optima):
    criteria = {
        (6, "EEE"): 0,
        (5, "EEE"): 900,
        (7, "EEE"): 900,
        (6, "VVV"): 800,
        (6, "EII"): 850,
        (3, "VVV"): 50,
    }
    state = scored(criteria)
    state = state.having(*(replace(each, optima=optima) for each in state.standings))

    def chosen(*changed):
        found = sweep.outsiders(auto, state.having(*changed))
        return {(each.candidate.k, each.candidate.structure) for each in found}

    assert chosen() == {(5, "EEE"), (7, "EEE"), (6, "VVV")}
    assert chosen(replace(state.standings[1], screenings=1)) == {(7, "EEE"), (6, "VVV")}
    assert chosen(replace(state.leader, screenings=3)) == chosen() | {(3, "VVV")}


@pytest.mark.parametrize(("n_at_best", "of_leader", "of_rival"), [(1, 4, 2), (2, 3, 1), (9, 1, 1)])
def test_patience_falls_as_more_starts_reach_the_optimum(auto, optima, n_at_best, of_leader, of_rival):
    state = scored({(9, "EEE"): 0, (9, "EII"): 5})
    ends = optima.objective.repeat(n_at_best)
    state = state.having(*(replace(each, optima=optima, ends=ends) for each in state.standings))
    assert [sweep.patience(auto, state, each) for each in state.ranked] == [of_leader, of_rival]


def test_a_candidate_that_is_still_gaining_on_the_whole_data_stays_near(auto):
    state = scored({(9, "EEE"): 0, (9, "VVV"): 400})
    assert len(sweep.near_the_lead(auto, state)) == 1
    assert len(sweep.near_the_lead(auto, state.having(replace(state.standings[1], gain=15)))) == 2


def test_rare_rows_join_the_sample_and_reopen_the_winner_and_the_next_size(auto):
    state = scored({(2, "VVV"): 0, (3, "VVV"): 9, (4, "VVV"): 19})
    leader = replace(state.standings[0], rare_rows=auto.sample.select(np.arange(50)))
    early = attempts.with_leaders_rare_rows(auto, state.having(leader))
    assert (early.attempt.number, len(early.attempt.rare_rows)) == (1, attempts.EARLY_ROWS)
    assert attempts.with_leaders_rare_rows(auto, early) is None
    late = attempts.with_winners_rare_rows(auto, early, leader)
    assert len(late.attempt.rare_rows) == attempts.EARLY_ROWS + 50
    assert [each.reopened for each in late.standings] == [True, True, False]
