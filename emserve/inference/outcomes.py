"""Columns that the model did not use, by class, corrected for misclassification."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import pyarrow as pa
from scipy.sparse import csr_array, vstack
from scipy.special import chdtrc

from emserve.blocks.scratch import scratch_array
from emserve.errors import Decision, InvalidRequest, Notice, split_notices
from emserve.inference.class_regression import ClassRegression, needs_regression
from emserve.inference.misclassification import Assignment
from emserve.inference.training import Training, json_values
from emserve.limits import Limits, reserve
from emserve.model.family import Family
from emserve.numerics.arrays import Array
from emserve.specs.column_selection import level_places
from emserve.specs.kinds import NUMERIC, with_kinds
from emserve.specs.missing_codes import MissingCodes, missing_code_decisions, take_codes_for_missing
from emserve.specs.tails import written
from emserve.tables.cells import as_levels, as_numbers
from emserve.tables.columns import Column, quoted

MOST_LEVELS = 50
MOST_COLUMNS = 200
NEGLIGIBLE_SHARE = 0.005
MOST_TESTED = 1000  # classes × levels. The test needs the whole covariance of that many shares.
UNIT_BYTES = 80  # its class, cluster and outcome
NO_TEST = dict.fromkeys(("statistic", "degrees_of_freedom", "p_value"))
TABLE_TAKEN_AS_KNOWN = Notice(
    "errors_too_small",
    "The fit is too large to follow the error of its own parameters into the outcomes, so their standard errors "
    "take the chances of misclassification as known. They are too small where the classes overlap much.",
)


def has_outcomes(family: Family) -> bool:
    return not family.unit.is_ordered and bool(family.has_classes or family.classes)


@np.errstate(all="ignore")
def outcomes(training: Training, names: Sequence[str] = ()) -> dict[str, Any]:
    """Of the named columns, or without names of every column that can be an outcome."""
    if not has_outcomes(training.family):
        raise InvalidRequest(
            "unsupported", "Outcomes by class need a mixture, in which each row has one class."
        )
    columns, notices = _columns(training, list(dict.fromkeys(names)))
    reserve("outcomes", UNIT_BYTES * training.design.n_groups)
    assignment = ClassRegression(training) if needs_regression(training) else Assignment(training)
    items = [_outcome(training, assignment, column) for column in columns]
    notices += training.design.notices()
    if assignment.table_error is None:
        notices.append(TABLE_TAKEN_AS_KNOWN)
    if untested := [quoted(each["column"]) for each in items if np.size(each.get("shares", 0)) > MOST_TESTED]:
        detail = (
            f"There is no test of {', '.join(untested)}, as classes times levels exceed {MOST_TESTED:,}. "
            "Group the levels."
        )
        notices.append(Notice("not_computed", detail))
    if outside := [
        quoted(each["column"])
        for each in items
        if (np.array(each.get("shares", 0), float) < -NEGLIGIBLE_SHARE).any()
    ]:
        detail = (
            f"The correction took a share of {', '.join(outside)} below 0. Read it as 0: the level is rare in that "
            "class, or the classes overlap too much for so few rows."
        )
        notices.append(Notice("share_out_of_range", detail))
    return {"items": items, **split_notices(map(asdict, notices))}


def _columns(training: Training, names: list[str]) -> tuple[list[Column], list[Notice]]:
    """The outcomes' columns, with their missing codes applied, and the notices about those codes."""
    spec = training.spec
    table = training.source.table
    layout = training.layout
    used = {*layout.inputs(training=True), *layout.keys, training.cluster_column}
    used.update(layout.source_names(layout.dummies))

    def objection(column: Column) -> str | None:
        if column.name in used:
            return "is one that the fit used, so it is no outcome of the classes. The summary describes it"
        if column.type == "datetime" or column.n_missing == table.n_rows:
            return "holds neither numbers nor categories. Choose another"
        if not _is_number(column) and (column.levels is None or len(column.levels) > MOST_LEVELS):
            return f"has more than {MOST_LEVELS} levels. Group them, or choose another"
        return None

    try:
        places = table.places(names)
        wanted = {table.names[place] for place in places} or set(table.names)
        searched = {name for name in wanted - used if spec.leaves_codes_open(name)}
        named = {name: codes for name, codes in (spec.missing or {}).items() if name in wanted}
        codes = take_codes_for_missing(table, named, searched, Limits().max_levels)
        codes.table.refuse_strays(names)
    except InvalidRequest as error:
        raise InvalidRequest(error.code, error.detail, field="column") from None
    described = with_kinds(codes.table.columns, spec.kinds)
    columns = [described[place] for place in places]
    for column in columns:
        if problem := objection(column):
            raise InvalidRequest(
                "unusable_column", f"Column {quoted(column.name)} {problem}.", field="column"
            )
    columns = columns or [
        c for c in described if not (objection(c) or c.stray or c.kind in ("identifier", "time"))
    ]
    if len(columns) > MOST_COLUMNS:
        detail = f"That is {len(columns):,} outcomes. Name at most {MOST_COLUMNS} columns at a time."
        raise InvalidRequest("too_many_columns", detail, field="column")
    notices = _code_notices(codes, {column.name for column in columns}, are_named=bool(names))
    return [column for column in columns if column.name not in codes.doubtful], notices


def _code_notices(codes: MissingCodes, chosen: set[str], are_named: bool) -> list[Notice]:
    """A column with a doubtful code is refused if the request names it, and otherwise left out."""
    notices: list[Notice] = [
        *missing_code_decisions({n: found for n, found in codes.plain.items() if n in chosen})
    ]
    for name, found in codes.doubtful.items():
        if name in chosen:
            detail = (
                f"Column {quoted(name)} has {written(found[0])}, apart from its other values. That may be a code for a "
                "missing value, or a real one. Refit with the column in model.missing: with that code, or with none."
            )
            if are_named:
                raise InvalidRequest("suspected_missing_code", detail, field="model.missing")
            notices.append(
                Decision("columns_left_out", f"{detail} Until then it is left out.", "model.missing")
            )
    return notices


def _is_number(column: Column) -> bool:
    return column.type in NUMERIC and not column.holds_categories


def _cells(training: Training, column: Column) -> Array:
    """[n] in the table's order: numbers, or the places of levels. NaN where missing."""
    table = training.source.table
    first = 0
    cells = scratch_array((table.n_rows,), None)
    for batch in table.batches([column.name]):
        if _is_number(column):
            values = as_numbers(batch[0], column.name, missing_codes=column.missing_codes, first_row=first)
        else:
            levels = as_levels(batch[0], missing_codes=column.missing_codes)
            places = level_places(levels.chunk(0), column.levels or (), column.name)
            values = places.cast(pa.float64()).to_numpy(zero_copy_only=False)
        cells[first : first + len(values)] = values
        first += len(values)
    return cells


def _unit_values(training: Training, column: Column) -> tuple[csr_array, Array]:
    """Each unit's outcome [units, levels or 1], averaged over its rows that have one, and whether any has."""
    cells = _cells(training, column)
    width = 1 if _is_number(column) else len(column.levels or ())
    blocks = []
    seen = []
    for start, rows in training.design.blocks():
        own = cells[training.source.table_rows(start, start + len(rows))]
        firsts = rows.first_rows
        present = ~np.isnan(own)
        units = np.arange(len(firsts), dtype=np.int32).repeat(np.diff(firsts, append=len(rows)))[present]
        n_seen = np.bincount(units, minlength=len(firsts))
        if _is_number(column):
            entries = own[present] / n_seen[units], (units, np.zeros_like(units))
        else:
            entries = 1 / n_seen[units], (units, own[present].astype(np.int32))
        blocks.append(csr_array(entries, shape=(len(firsts), width)))
        seen.append(n_seen > 0)
    return vstack(blocks, format="csr"), np.concatenate(seen)


def _outcome(training: Training, assignment: Assignment | ClassRegression, column: Column) -> dict[str, Any]:
    found = assignment.class_means(*_unit_values(training, column))
    means = found.means
    is_tested = means.size <= MOST_TESTED
    variance = training.design.variance_of_sum(found.influence, assignment.weights, means.size, not is_tested)
    errors = np.sqrt(np.diag(variance) if is_tested else variance).reshape(means.shape)
    if _is_number(column):
        figures = {"means": json_values(means[:, 0]), "standard_errors": json_values(errors[:, 0])}
    else:
        figures = {
            "levels": column.levels,
            "shares": json_values(means),
            "standard_errors": json_values(errors),
        }
    return {"column": column.name, **figures, **(_wald_test(means, variance) if is_tested else NO_TEST)}


def _wald_test(means: Array, covariance: Array) -> dict[str, Any]:
    """That every class is like the first. Shares sum to 1, which the rank of their covariance takes care of."""
    k, width = means.shape
    if k == 1 or not np.isfinite(covariance).all():
        return NO_TEST
    contrasts = np.kron(np.eye(k)[1:] - np.eye(k)[0], np.eye(width))
    variances, axes = np.linalg.eigh(contrasts @ covariance @ contrasts.T)
    # What is below rounding, as of an outcome that is the same in every row, is no variance.
    kept = variances > max(1e-10 * variances.max(), 1e-26 * (means**2).max())
    if not kept.any():
        return NO_TEST
    statistic = float(((contrasts @ means.ravel() @ axes)[kept] ** 2 / variances[kept]).sum())
    df = int(kept.sum())
    return {"statistic": statistic, "degrees_of_freedom": df, "p_value": float(chdtrc(df, statistic))}
