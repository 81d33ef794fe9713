"""Which fits run their small groups together, and how long a fit with groups takes."""

from typing import Any

from emserve.distributions.gaussian.linear_forms import n_features
from emserve.em.many_densities import MOST_FEATURES
from emserve.fitting.groups.planning import FEW_GROUPS, LARGEST_GROUP, STARTS
from emserve.fitting.plan import Plan
from emserve.fitting.progress import work_done
from emserve.fitting.state import FitState
from emserve.model.family import Family
from emserve.model.selection import Candidate
from emserve.search.budget import pass_cost

BATCH_PASSES = 150  # of one run, for each size
USUAL_SIZES = 4  # that a group tries
USUAL_VALUES = 30  # distinct ones in a column of counts
# The limits of one batch. A larger one makes fewer calls, but a worker can neither save nor share it until it ends.
MOST_GROUPS, MOST_NUMBERS, MOST_PASS_COST = 512, 3 * 2**20, 5e7
MOST_OWN_FITS = 24  # that follow one batch, since one worker takes them in turn
DESCRIBING_SECONDS, OWN_FIT_SECONDS = 0.002, 0.1


def asked_prior(plan: Plan) -> Any:
    return plan.group_choices.get("prior", plan.spec.prior)


def ends_in_own_fit(plan: Plan) -> bool:
    """Whether a batch only finds each group's optimum, from which a fit of its own then starts."""
    options = plan.options
    return bool(options.standard_errors or options.bootstrap) or not plan.spec.groups_share_layout


def can_run_together(plan: Plan, family: Family) -> bool:
    if plan.n_groups <= FEW_GROUPS or plan.options.tol == 0:
        return False
    if ends_in_own_fit(plan) and plan.options.init:  # there is no search to share
        return False
    has_prior = asked_prior(plan) in ("weak", "conjugate")
    if not plan.spec.groups_share_layout:  # each run has its own units, in which fixed numbers would differ
        return not (has_prior or plan.spec.constraints)
    return not has_prior or family.takes_prior_by_run


def batch_size(plan: Plan, family: Family, n_rows: int) -> int:
    """How many groups of at most so many rows are run together. 0 if each has a fit of its own."""
    if n_rows > LARGEST_GROUP or not can_run_together(plan, family):
        return 0
    by_memory = MOST_NUMBERS / (n_rows * max(_n_features(family), family.cost.width))
    most = MOST_OWN_FITS if ends_in_own_fit(plan) else MOST_GROUPS
    by_time = MOST_PASS_COST / pass_cost(family, n_rows) / max((plan.options.n_starts or 0) / STARTS, 1)
    return max(int(min(most, by_memory, by_time)), 1)


def _n_features(family: Family) -> int:
    """Roughly, of a row in a batch."""
    variables = family.variables
    n_numbers = sum(each.levels is None for each in variables)
    of_numbers = int(n_features(n_numbers))
    if any(each.missing_share or each.point_masses for each in variables):  # each pattern has its own
        of_numbers *= 2**n_numbers // 2
    n_counts = sum(each.domain == "count" or each.interval is not None for each in variables)
    n_levels = sum(len(each.levels or ()) for each in variables)
    return min(of_numbers, MOST_FEATURES) + n_levels + USUAL_VALUES * n_counts


def seconds_in_all(plan: Plan, n_rows: int) -> float:
    """Of computing: the pooled model's, and each group's as if all were of one size."""
    pooled = work_done(plan, FitState(), n_rows, plan.build)[1]
    if not plan.n_groups:
        return pooled
    size, sizes = max(n_rows // plan.n_groups, 1), plan.grid.sizes[:USUAL_SIZES]
    family = plan.build(Candidate(sizes[-1], plan.grid.structures[-1]))
    each = work_done(plan, FitState(), size, plan.build)[1]
    if batch_size(plan, family, size) and not (plan.options.standard_errors or plan.options.bootstrap):
        ending = OWN_FIT_SECONDS if ends_in_own_fit(plan) else DESCRIBING_SECONDS
        each = min(each, 1e-9 * len(sizes) * BATCH_PASSES * pass_cost(family, size) + ending)
    return pooled + plan.n_groups * each
