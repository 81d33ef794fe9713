"""What a fit's likelihood is a likelihood of. Only fits that agree in all of it can be ranked."""

import hashlib
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np
from sqlalchemy import Row

from emserve.em.data import Variable
from emserve.fitting.plan import Plan
from emserve.tables.table import Table
from emserve_service.backend import Caller
from emserve_service.dashboard.figures.loading import table_if_kept
from emserve_service.dashboard.formatting import has_mass_at_zero


def _aspect(difference: str) -> Any:
    return field(metadata={"difference": difference})


@dataclass(frozen=True)
class Observations:
    data: str = _aspect("other data")
    columns: frozenset[str] = _aspect("other modelled columns")
    unit: tuple[Any, ...] = _aspect("another unit of observation")
    weights: tuple[Any, ...] = _aspect("other weights")
    labels: str | None = _aspect("other known labels")
    discrete: frozenset[Any] = _aspect("a probability where the other has a density")
    given_totals: bool = _aspect("row totals in another role")
    rows: tuple[Any, ...] = _aspect("other rows")

    def difference_from(self, other: "Observations") -> str:
        """The first, in words."""
        return next(
            str(each.metadata["difference"])
            for each in fields(self)
            if getattr(self, each.name) != getattr(other, each.name)
        )


def observations_of(caller: Caller, fit: Row[Any]) -> Observations:
    plan, table = Plan.model_validate(caller.project.plan(fit.id)), table_if_kept(caller, fit)
    layout, model, unit = plan.layout, plan.model, plan.spec.unit
    response = model.get("response_column")
    modelled = [v for v in layout.variables if response in (None, v.name)]
    given = [v for v in (*layout.variables, *layout.covariates) if v not in modelled]
    discrete: set[Any] = {
        v.name for v in modelled if v.levels or v.interval or v.domain in ("count", "binary")
    }
    discrete |= {(v.name, value) for v in modelled for value in v.point_masses}
    discrete |= {(v.name, 0) for v in modelled if has_mass_at_zero(model, v.name)}
    content_hash = plan.content_hash
    if content_hash is None and table is not None:  # the fit is older than its data set's hash
        content_hash = caller.project.dataset(fit.dataset_id).content_hash
    return Observations(
        content_hash or fit.dataset_id,
        frozenset(v.name for v in modelled),
        # However a table is cut into sequences, its likelihood is of the same cells.
        (unit, None if unit.is_ordered else layout.unit_column),
        (layout.weight_column, layout.weight_column and model.get("weight_type", "frequency")),
        layout.label_column,
        frozenset({*discrete, *map(str, (model.get("event_columns") or {}).items())}),
        plan.spec.row_totals_are_given,
        (_rows_left_out(table, given), (plan.spec.n_lags, *layout.keys) if plan.spec.n_lags else None),
    )


def _rows_left_out(table: Table | None, given: list[Variable]) -> str | frozenset[str] | None:
    """A digest of the rows that lack a predictor or covariate. Without the data, the columns that have gaps."""
    if table is None:
        return frozenset(v.name for v in given if v.missing_share) or None
    columns = table.converted([v.name for v in given])
    if not (incomplete := [name for name, column in columns.items() if column.n_missing]):
        return None
    digest = hashlib.sha256()
    for batch in table.batches(incomplete):
        digest.update(np.any([cells.is_null().to_numpy() for cells in batch.columns], axis=0).tobytes())
    return digest.hexdigest()
