"""The model of a request that names no family."""

from typing import Any

import numpy as np

from emserve.errors import Decision
from emserve.families.gaussian_mixture.spec import GaussianMixture
from emserve.families.latent_class.spec import LatentClass
from emserve.families.registry import parse_model
from emserve.specs.base import ModelSpec
from emserve.specs.column_selection import ColumnSelector, is_constant
from emserve.specs.distributions import plain_distribution
from emserve.specs.kinds import NUMERIC
from emserve.specs.layout import Layout
from emserve.specs.suitable_forms import Cells
from emserve.specs.tails import MOST_FAR_CELLS, far_end, sorted_cells, written
from emserve.tables.cells import as_numbers
from emserve.tables.columns import Column, quoted
from emserve.tables.table import SAMPLE_ROWS

DEFAULT_FAMILIES = ("gaussian_mixture", "latent_class")
# Until the data decides, a request's fields are held by the family that has them all.
OPEN_FAMILY = "latent_class"
GAUSSIAN_FIELDS = ("covariance", "transforms", "noise_component", "prior")
CHOSEN = {"covariance": "auto", "transforms": "auto"}
GAUSSIAN_PARAMETERS = ("means", "variances")
COLUMN_PARAMETERS = ("mean", "variance")  # the same, in latent_class
# With fewer columns, heavy tails gain too little to take a class. With more, the pilot fits no correlations.
COLUMNS_FOR_NOISE = range(5, 65)
WEAK_PRIOR = Decision(
    "prior_used",
    "Each class has one pseudo-row, so that a rare level or value neither rules it out nor collapses it. The "
    "parameters are the posterior mode. For maximum likelihood, name the family and set model.prior to 'none'.",
    "model.prior",
)


def implied_family(model: dict[str, Any]) -> str | None:
    """None leaves it to the data."""
    return "gaussian_mixture" if any(model.get(name) is not None for name in GAUSSIAN_FIELDS) else None


def default_model(asked: ModelSpec, selector: ColumnSelector) -> tuple[ModelSpec, list[Decision]]:
    """`asked` is of the OPEN_FAMILY, and the selector serves nothing else."""
    assert isinstance(asked, LatentClass)
    init = selector.init
    fields = asked.model_dump(exclude_unset=True, exclude={"family"})
    columns: list[Column] = []
    if own := [name for name in fields if name not in GaussianMixture.model_fields]:
        is_mixed, reason = True, f"the request names {own[0]}"
    elif init.keys() & {"distributions", *GAUSSIAN_PARAMETERS}:
        is_mixed, reason = "distributions" in init, "options.init has its parameters"
    elif own := [each.parameter for each in asked.constraints if each.parameter in COLUMN_PARAMETERS]:
        is_mixed, reason = True, f"a constraint names its parameter {own[0]}"
    else:
        asked = asked.model_copy(update=CHOSEN).with_declared_weight(selector)
        asked.claim_roles(selector)
        columns = asked.choose_columns(selector)
        reasons = (_why_no_measurement(selector, column, len(columns)) for column in columns)
        found = next(filter(None, reasons), None)
        is_mixed, reason = found is not None, found or "every column is a measurement"
    if not init:
        fields |= CHOSEN
    elif is_mixed and init.get("covariances") is not None:
        fields["covariance"] = "full"
    family = "latent_class" if is_mixed else "gaussian_mixture"
    detail = f"The family is {family}, since {reason}. Name another in model.family."
    decisions = [Decision("family_chosen", detail, "model.family")]
    if is_mixed and not init and asked.n_components != 1:
        fields["prior"] = "weak"
        decisions.append(WEAK_PRIOR)
    if not (is_mixed or asked.as_is) and (noise := _noise_decision(selector, columns)):
        fields["noise_component"] = True
        decisions.append(noise)
    return parse_model(fields | {"family": family}), decisions


def leaves_noise_open(spec: ModelSpec, layout: Layout) -> bool:
    """Whether the pilot may give this default model a noise component for its heavy tails."""
    return (
        isinstance(spec, GaussianMixture)
        and not (spec.noise_component or spec.as_is or spec.group_column or spec.constraints)
        and spec.n_components != 1
        and len(layout.variables) in COLUMNS_FOR_NOISE
    )


def _noise_decision(selector: ColumnSelector, columns: list[Column]) -> Decision | None:
    """A Gaussian has no tail for a far cell, which would take a component or widen one."""
    for column in columns:
        if column.type in NUMERIC and (value := _stray_value(selector, column)) is not None:
            detail = (
                f"Column {quoted(column.name)} has {written(value)}, far from its other values. So that it takes no "
                "component, the model has a noise component, whose rows get the label -1. For none, set "
                "model.noise_component to false."
            )
            return Decision("noise_added", detail, "model.noise_component")
    return None


def _stray_value(selector: ColumnSelector, column: Column) -> float | None:
    table = selector.table
    cells = sorted_cells(selector.sample, column, table.n_rows)
    if (end := far_end(cells, table.n_rows - column.n_missing)) is None:
        return None
    if table.n_rows <= SAMPLE_ROWS:
        return float(cells[end])
    # A few cells of a sample may stand for a whole cluster.
    reach = abs(cells[end] - np.median(cells)) / 2
    batches = (
        as_numbers(b[0], column.name, missing_codes=column.missing_codes)
        for b in table.batches([column.name])
    )
    n_near = sum(np.count_nonzero(abs(batch - cells[end]) < reach) for batch in batches)
    return float(cells[end]) if n_near <= MOST_FAR_CELLS else None


def _why_no_measurement(selector: ColumnSelector, column: Column, n_columns: int) -> str | None:
    name = quoted(column.name)
    if column.kind == "count":
        return f"{name} holds counts"
    if plain_distribution(column, is_named=False) != "gaussian":
        return f"{name} holds {'ratings' if column.kind == 'ordinal' else 'categories'}"
    if (
        column.type not in NUMERIC
        or column.kind != "measurement"
        or column.name in selector.kinds
        or selector.init
        or is_constant(column)
    ):
        return None
    cells = Cells(selector, column)
    if cells.has_few_values:
        return f"{name} has only {column.n_distinct} values"
    # No more rows than columns are too few for a covariance, so no component can collapse on them.
    n_shared = cells.share_of(cells.point_masses) * (selector.table.n_rows - column.n_missing)
    return f"many rows share a value in {name}" if n_shared > n_columns else None
