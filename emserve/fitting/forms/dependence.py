"""Before the search, a family whose request leaves its dependence open chooses it on a sample."""

import numpy as np

from emserve.blocks.rows import open_source
from emserve.blocks.source import Source
from emserve.em.data import Rows
from emserve.fitting.plan import Plan
from emserve.numerics.arrays import Array, spread_over
from emserve.numerics.threads import single_threaded_blas
from emserve.specs.base import ChoosesDependence
from emserve.tables.table import Table

SAMPLE_ROWS = 30_000
LABELLED_ROWS = 10_000


def with_chosen_dependence(plan: Plan, table: Table) -> Plan:
    assert isinstance(plan.spec, ChoosesDependence)
    sample = _sample(open_source(table, plan.layout, plan.spec.unit, training=True))
    with np.errstate(all="ignore"), single_threaded_blas:
        spec, notices = plan.spec.with_chosen_dependence(plan.layout, sample, plan.options.criterion)
    return plan.changed(model=spec.model_dump(mode="json"), warnings=[*plan.warnings, *notices])


def _sample(source: Source) -> Rows:
    """Labelled units say the most, and a uniform sample of a large table may have none. So they are drawn apart."""
    sample = source.sample(SAMPLE_ROWS, windows=1)
    if sample.labels is None or len(sample) == source.n_rows:
        return sample
    whole = source.rows(0, source.n_rows)
    labelled = _units(whole, _is_labelled(whole))
    if not len(labelled):
        return sample
    n_units = len(labelled.first_rows)
    kept = spread_over(n_units, max(n_units * LABELLED_ROWS // len(labelled), 1))
    return Rows.joined(
        [_units(sample, ~_is_labelled(sample)), _units(labelled, np.isin(np.arange(n_units), kept))]
    )


def _is_labelled(rows: Rows) -> Array:
    """[units]"""
    assert rows.labels is not None
    return np.maximum.reduceat(rows.labels, rows.first_rows) >= 0


def _units(rows: Rows, chosen: Array) -> Rows:
    assert rows.lengths is not None
    return rows.select(chosen.repeat(rows.lengths), rows.lengths[chosen])
