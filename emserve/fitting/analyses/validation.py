"""Refuses, while the fit is planned, an analysis that could not be made or would mean nothing."""

import numpy as np

from emserve.blocks.source import Source
from emserve.em.parameters import placeholder
from emserve.errors import InvalidRequest
from emserve.inference.design import Design
from emserve.model.family import Family
from emserve.model.selection import Candidate, Grid
from emserve.schemas.requests import Options
from emserve.specs.base import ModelSpec
from emserve.specs.layout import Layout

MOST_SIMULATED_ROWS = 1_000_000
MOST_PARAMETERS = 2000  # the work grows with their cube


def check_analyses(spec: ModelSpec, layout: Layout, options: Options, grid: Grid, source: Source) -> None:
    design = Design(source, spec.unit, spec.weight_type == "sampling", options.cluster_column)
    if options.bootstrap:
        if layout.single_sequence:
            detail = (
                "No bootstrap is possible: it resamples whole sequences, and the data has only one. "
                "Name a sequence_column, or set options.standard_errors to 'information'"
            )
            raise _refusal("bootstrap", detail)
        if why_not := spec.bootstrap_unsupported_reason(layout, _smallest(spec, layout, options, grid).fixed):
            raise _refusal("bootstrap", f"No bootstrap is possible: {why_not}")
    if options.standard_errors:
        _check_standard_errors(spec, layout, options, grid)
    if options.likelihood_ratio_test:
        _check_likelihood_ratio_test(spec, layout, options, grid, design)
    if options.cluster_column is not None:
        if not (options.bootstrap or options.standard_errors):
            detail = (
                "Clusters change only the standard errors. Set options.standard_errors or options.bootstrap"
            )
            raise _refusal("cluster_column", detail)
        design.check_clusters()


def _smallest(spec: ModelSpec, layout: Layout, options: Options, grid: Grid) -> Family:
    chosen = spec.for_candidate(Candidate(grid.sizes[0], grid.structures[0]))
    return chosen.build_constrained(layout, frozenset(options.fixed))


def _check_standard_errors(spec: ModelSpec, layout: Layout, options: Options, grid: Grid) -> None:
    def refusal(detail: str) -> InvalidRequest:
        return _refusal("standard_errors", detail)

    if options.bootstrap:
        raise refusal("options.standard_errors takes the place of options.bootstrap. Leave out one of them")
    if options.standard_errors == "sandwich" and layout.single_sequence:
        raise refusal("The sandwich compares whole sequences, and the data has only one. Use 'information'")
    if options.standard_errors == "information" and spec.weight_type == "sampling":
        raise refusal("The information takes weights for frequencies. With sampling weights, use 'sandwich'")
    if options.standard_errors == "information" and options.cluster_column is not None:
        raise refusal(
            "The information takes rows for independent. With options.cluster_column, use 'sandwich'"
        )
    fewest = _smallest(spec, layout, options, grid)
    if fewest.n_parameters > MOST_PARAMETERS:
        raise refusal(too_many_parameters(fewest.n_parameters))


def _check_likelihood_ratio_test(
    spec: ModelSpec, layout: Layout, options: Options, grid: Grid, design: Design
) -> None:
    objections = {
        "under a prior. Set model.prior to 'none'": spec.prior not in ("auto", "none"),
        "with sampling weights, since a replicate cannot follow their design": spec.weight_type == "sampling",
        "with clusters, since the model simulates independent rows": options.cluster_column is not None,
        "with censoring, since the model does not say when a row is censored": layout.events,
        "with options.fixed, whose values belong to one size": options.fixed,
        "without a smaller model to test against. Ask for more components": grid.sizes[-1]
        <= max(len(layout.classes or ()), 1),
    }
    if layout.weight_column is not None and spec.weight_type == "frequency":
        weights = [(rows.weights.sum(), (rows.weights % 1).any()) for _, rows in design.blocks()]
        total = sum(total for total, _ in weights)
        objections["with weights that are not whole numbers of rows"] = any(
            fractional for _, fractional in weights
        )
        objections[f"with weights that stand for {total:,.0f} rows, each of which would be simulated"] = (
            total > max(MOST_SIMULATED_ROWS, 10 * design.source.n_rows)
        )
    for reason, applies in objections.items():
        if applies:
            raise _refusal("likelihood_ratio_test", f"No likelihood-ratio test is possible {reason}")
    family = spec.for_candidate(Candidate(grid.sizes[0], grid.structures[0])).build(layout)
    try:  # a plug-in distribution may have no way to draw
        family.simulate(placeholder(family.specs), design.source.sample(64, 1), np.random.default_rng(0))
    except InvalidRequest as error:
        raise InvalidRequest(error.code, error.detail, field="options.likelihood_ratio_test") from None


def too_many_parameters(n_parameters: int) -> str:
    return (
        f"The model has {n_parameters:,} parameters, and the information is computed for at most "
        f"{MOST_PARAMETERS:,}. Use options.bootstrap"
    )


def _refusal(option: str, detail: str) -> InvalidRequest:
    return InvalidRequest("unsupported", f"{detail}.", field=f"options.{option}")
