"""Refuses, while the fit is planned, an analysis that could not be made or would mean nothing."""

from emserve.blocks.source import Source
from emserve.errors import InvalidRequest
from emserve.inference.design import Design
from emserve.schemas.requests import Options
from emserve.search.selection import Candidate, Grid
from emserve.specs.base import ModelSpec
from emserve.specs.layout import Layout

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
        if why_not := spec.bootstrap_unsupported_reason(layout, options.fixed):
            raise _refusal("bootstrap", f"No bootstrap is possible: {why_not}")
    if options.standard_errors:
        _check_standard_errors(spec, layout, options, grid)
    if options.cluster_column is not None:
        if not (options.bootstrap or options.standard_errors):
            detail = (
                "Clusters change only the standard errors. Set options.standard_errors or options.bootstrap"
            )
            raise _refusal("cluster_column", detail)
        design.check_clusters()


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
    fewest = spec.for_candidate(Candidate(grid.sizes[0], grid.structures[0])).build(
        layout, frozenset(options.fixed)
    )
    if fewest.n_parameters > MOST_PARAMETERS:
        raise refusal(too_many_parameters(fewest.n_parameters))


def too_many_parameters(n_parameters: int) -> str:
    return (
        f"The model has {n_parameters:,} parameters, and the information is computed for at most "
        f"{MOST_PARAMETERS:,}. Use options.bootstrap"
    )


def _refusal(option: str, detail: str) -> InvalidRequest:
    return InvalidRequest("unsupported", f"{detail}.", field=f"options.{option}")
