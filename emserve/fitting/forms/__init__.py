"""The first step of the search: a form for each column whose form the request leaves open.

Planning lists the forms that suit each such column. A `pilot` search on a sample chooses among them. The fit is then
planned again with those forms named, so that every candidate has the same ones, and `result.model` repeats the fit.
"""

from dataclasses import replace
from math import inf
from typing import Any

import numpy as np

from emserve.fitting.forms.decisions import HEAVY_TAILS, form_decisions
from emserve.fitting.forms.dependence import with_chosen_dependence
from emserve.fitting.forms.pilot import Pilot
from emserve.fitting.plan import Plan
from emserve.fitting.planning import plan_model
from emserve.limits import Limits
from emserve.numerics.threads import single_threaded_blas
from emserve.specs.forms import Form
from emserve.specs.layout import Layout
from emserve.specs.support import has_limited_support
from emserve.tables.table import Table

OF_THE_FORMS = ("diagonal_only", "far_value", "slow_fit")  # notices that other forms may put out of date


def with_chosen_forms(plan: Plan, table: Table) -> Plan:
    """A plan with no open column. It depends on nothing else, so any worker may compute it, or compute it again."""
    if plan.is_dependence_open:
        plan = with_chosen_dependence(plan, table)
    if not plan.needs_pilot:
        return plan
    with np.errstate(all="ignore"), single_threaded_blas:
        forms, needs_noise = _chosen(plan, table)
    spec = plan.spec.with_forms(forms)
    notices = [*plan.warnings, *form_decisions(plan, spec, forms)]
    if needs_noise:
        spec = spec.model_copy(update={"noise_component": True})
        notices.append(HEAVY_TAILS)
    if spec == plan.spec:
        layout = _with_chosen_supports(plan.layout, plan)
        return plan.changed(open_columns={}, is_noise_open=False, warnings=notices, layout=layout)
    settled = plan_model(spec, plan.options, table, _accepted_limits(plan))
    notices = [notice for notice in notices if notice.code not in OF_THE_FORMS]
    codes = {notice.code for notice in notices}
    # What followed from the columns that the request left open is known only to the first plan.
    kept = {
        "warnings": notices + [notice for notice in settled.warnings if notice.code not in codes],
        "layout": replace(_with_chosen_supports(settled.layout, plan), open_codes=plan.layout.open_codes),
        "profile": replace(settled.profile, constants=plan.profile.constants),
        "content_hash": plan.content_hash,
        "part_hashes": plan.part_hashes,
        "has_default_family": plan.has_default_family,
        "has_default_tol": plan.has_default_tol,
        "requested_model": plan.requested_model,
        "open_columns": {},
    }
    return settled.changed(**kept)


def _with_chosen_supports(layout: Layout, first: Plan) -> Layout:
    """Marks the columns whose distribution or transform the `first` plan left open, and now limits their values."""
    chosen = {
        name
        for name, column in first.open_columns.items()
        if len({(form.distribution, form.transform) for form in column.forms}) > 1
    }
    variables = tuple(
        replace(each, has_chosen_support=True) if each.name in chosen and has_limited_support(each) else each
        for each in layout.variables
    )
    return replace(layout, variables=variables)


def _accepted_limits(plan: Plan) -> Limits:
    """The fit was accepted under the limits of the API, which need not be this process's."""
    accepted: dict[str, Any] = dict.fromkeys(Limits.model_fields, inf)
    # This limit also bounds the values that are listed when a column is described again.
    n_levels = [len(variable.levels or ()) for variable in plan.layout.variables]
    accepted["max_levels"] = max(Limits.model_fields["max_levels"].default, *n_levels)
    if plan.grid.auto_sizes:
        accepted["max_components"] = plan.grid.sizes[-1]
    return Limits.model_construct(**accepted)


def _chosen(plan: Plan, table: Table) -> tuple[dict[str, Form], bool]:
    """The forms, and whether to add a noise component."""
    if not plan.is_noise_open and all(len(column.forms) == 1 for column in plan.open_columns.values()):
        return {name: column.forms[0] for name, column in plan.open_columns.items()}, False
    pilot = Pilot(plan, table)
    return pilot.best_forms(), plan.is_noise_open and pilot.needs_noise()
