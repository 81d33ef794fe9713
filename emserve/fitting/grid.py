"""The candidates that a request allows, as far as its data can bear them."""

from dataclasses import replace

import numpy as np

from emserve.em.data import Rows
from emserve.fitting.data_checks.roles import is_fully_labelled
from emserve.model.selection import Candidate, Grid
from emserve.specs.base import ModelSpec, bad_model
from emserve.specs.column_selection import ColumnSelector
from emserve.specs.layout import Layout
from emserve.specs.membership import MembershipCovariates

MAX_AUTO_COMPONENTS = 64
COSTLY_PASS = 1e6  # nanoseconds


def grid_of(spec: ModelSpec, layout: Layout, sample: Rows, selector: ColumnSelector) -> Grid:
    limits = selector.limits
    asked = spec.sizes(layout)
    sample = _with_usable_weights(spec, layout, sample)
    fewest = len(layout.classes or ()) or 1
    most, bound = spec.most_components(sample)
    if asked and all(variable.is_constant for variable in layout.variables):
        most = asked[0]  # equal ones, as for a stuck device in a fleet of one size
    limits.enforce("max_components", max(asked or [fewest]), "model.n_components", "Ask for fewer")
    if asked and asked[0] < fewest:
        detail = (
            f"n_components is {asked[0]}, but the label column has {fewest} classes. Ask for at least as "
            "many, without an init that has fewer."
        )
        raise bad_model("n_components", detail)
    furthest = min(MAX_AUTO_COMPONENTS, limits.max_components, spec.most_automatic(layout, sample))
    wanted = asked or range(fewest, max(fewest, furthest) + 1)
    if not selector.init and is_fully_labelled(layout, selector.table):
        wanted = asked = [fewest]  # no row is left for another component
    sizes = tuple(k for k in wanted if k <= most)
    if not sizes:
        detail = (
            f"n_components is {wanted[0]}, but the data allows at most {most} (its {bound}). Ask for fewer."
        )
        raise bad_model("n_components", detail)
    if asked and len(sizes) < len(asked):
        detail = f"Sizes above {most} were not tried: the data has too few {bound}."
        selector.decide("components_left_out", detail, "model.n_components")
    structures, of_one, auto_structures = spec.structures(layout, sample, selector)
    n_candidates = len(asked or [1]) * len(structures)
    limits.enforce(
        "max_candidates", n_candidates, "The number of candidates", 'Shorten the lists, use "auto"'
    )
    typical = spec.for_candidate(Candidate(sizes[min(3, len(sizes) - 1)], structures[-1])).build(layout)
    costly = typical.cost.row * selector.table.n_rows + 10 * typical.cost.step > COSTLY_PASS
    larger_possible = sizes[-1] < min(most, spec.most_automatic(layout, sample))
    return Grid(
        sizes, tuple(structures), tuple(of_one), asked is None, auto_structures, costly, larger_possible
    )


def _with_usable_weights(spec: ModelSpec, layout: Layout, sample: Rows) -> Rows:
    """A row that lacks a membership covariate is left out, so it supports no component and no correlation."""
    if spec.unit.is_grouped or not (isinstance(spec, MembershipCovariates) and spec.membership_columns):
        return sample
    assert sample.covariates is not None
    covariates = sample.covariates[layout.covariate_places(spec.membership_columns)]
    weights = sample.weights * ~np.isnan(covariates).any(axis=0)
    return replace(sample, weights=weights) if weights.any() else sample
