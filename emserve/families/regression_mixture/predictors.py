"""What the rows say about a regression's predictors: which rows and levels are usable, and any collinearity."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from emserve.distributions.regression.design_matrix import Design
from emserve.em.data import Variable
from emserve.em.parameters import bad_init
from emserve.errors import InvalidRequest
from emserve.numerics.arrays import Array
from emserve.specs.base import bad_model
from emserve.specs.column_selection import ColumnSelector
from emserve.specs.encoding import Encoder
from emserve.specs.layout import Layout
from emserve.tables.columns import quoted

MAX_TERMS = 1_000  # every start and component holds a matrix of terms × terms
COLLINEAR = 1e-11  # the smallest eigenvalue of the terms' correlations that float64 can work with
LEAST_USABLE_SHARE = 0.004  # 20 rows of the smallest sample that the search starts from
NUMBERS_PER_SLICE = 2**22


@dataclass(frozen=True)
class _Survey:
    gram: Array  # [terms, terms] Σ x xᵀ over the rows that are complete and have weight
    n_incomplete: int


def validate_design(selector: ColumnSelector, layout: Layout) -> Layout:
    """The layout with each category's levels as the regression will have them. The response is the last variable."""
    *predictors, response = layout.variables
    design = Design(predictors)
    if len(design.terms) > MAX_TERMS:
        detail = f"The predictors make {len(design.terms):,} terms, and {MAX_TERMS:,} is the most. "
        raise bad_model("columns", detail + "Use fewer, or group their levels.")
    survey = _survey(selector, layout, design)
    if survey.n_incomplete:
        lacking = [c.name for c in selector.table.columns if c.n_missing and c.name in layout.names]
        selector.warn(
            "rows_left_out",
            f"{survey.n_incomplete:,} of the {selector.table.n_rows:,} rows lack a predictor or the response, and are "
            f"left out. Cells are missing in {', '.join(map(quoted, lacking[:20]))}.",
        )
    sums, given = survey.gram[0], _given_terms(selector.init)
    used = sums != 0  # the terms that can be estimated
    for place, (variable, span) in enumerate(zip(design.predictors, design.spans, strict=True)):
        if variable.levels is None:
            used[span] = True
            continue
        counts = np.append(sums[0] - sums[span].sum(), sums[span])
        if not counts[0] and counts.any():
            used[span.start + np.flatnonzero(counts)[0] - 1] = False  # it stands in for the baseline
        predictors[place] = replace(variable, levels=_levels(variable, counts, given))
    _refuse_collinear(survey.gram, design, used)
    if sums[0] < LEAST_USABLE_SHARE * selector.table.n_rows:
        detail = (
            f"Only {sums[0]:,.0f} of the {selector.table.n_rows:,} rows have a weight, the response and every "
            "predictor, so a sample of the table says too little to start from. Upload those rows alone."
        )
        raise bad_model("columns", detail)
    return replace(layout, variables=(*predictors, response))


def _survey(selector: ColumnSelector, layout: Layout, design: Design) -> _Survey:
    """Over all rows, since a sample may miss a rare level."""
    codes = {column.name: column.missing_codes for column in selector.table.columns}
    encoder, p = Encoder(replace(layout, missing_codes=codes), training=True), len(design.terms)
    gram, n_incomplete, first, size = np.zeros((p, p)), 0, 0, NUMBERS_PER_SLICE // p
    for batch in selector.table.batches(layout.inputs(training=True)):
        for start in range(0, batch.num_rows, size):
            rows = encoder.encode(batch.slice(start, size), first + start)
            incomplete = np.isnan(rows.values).any(axis=0)
            x = design.matrix(rows.values[:-1, ~incomplete & (rows.weights > 0)])
            gram += x @ x.T
            n_incomplete += int((incomplete & (rows.weights > 0)).sum())
        first += batch.num_rows
    return _Survey(gram, n_incomplete)


def _given_terms(init: dict[str, Any]) -> list[str]:
    terms = init.get("terms") or []
    if not isinstance(terms, list) or not all(isinstance(term, str) for term in terms):
        raise bad_init("terms", "must be a list of strings")
    return terms


def _levels(variable: Variable, counts: Array, given_terms: list[str]) -> tuple[str, ...]:
    """The baseline, the levels that `init` has terms for, then the others that occur in a usable row."""
    prefix = f"{variable.name}["
    known = [term[len(prefix) : -1] for term in given_terms if term.startswith(prefix) and term.endswith("]")]
    counted = zip(variable.levels or (), counts, strict=True)
    others = {level: count for level, count in counted if count and level not in known}
    # Terms do not name their baseline. Beside any new levels, it is most likely the commonest.
    baseline = [max(others, key=others.__getitem__)] if known and others else []
    return tuple(dict.fromkeys([*baseline, *known, *others]))


def _refuse_collinear(gram: Array, design: Design, used: Array) -> None:
    n_rows, n_terms = int(gram[0, 0]), max(int(used.sum()), 1)
    if n_rows < n_terms:
        detail = (
            f"Only {n_rows:,} rows have the response and every predictor, too few for {n_terms:,} coefficients. "
            "Use fewer predictors, above all those with missing cells."
        )
        raise bad_model("columns", detail)
    gram = gram[np.ix_(used, used)]
    norms = np.sqrt(np.maximum(gram.diagonal(), 1e-300))
    spreads, directions = np.linalg.eigh(gram / norms / norms[:, None])
    if spreads[0] > COLLINEAR:
        return
    involved = np.zeros(len(used), dtype=bool)
    involved[used] = abs(directions[:, spreads <= COLLINEAR]).max(axis=1) > 1e-4
    names = [
        quoted(v.name)
        for v, span in zip(design.predictors, design.spans, strict=True)
        if involved[span].any()
    ]
    detail = (
        f"Predictors {', '.join(names[:20])} are collinear: some follow from the others, so their coefficients "
        "cannot be told apart. Leave one out of model.columns."
    )
    if len(names) == 1:
        detail = (
            f"Predictor {names[0]} is constant over the rows that can be used. Leave it out of model.columns."
        )
    raise InvalidRequest("collinear_predictors", detail, field="model.columns")
