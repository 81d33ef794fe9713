"""Whether one fit's model is another's under more restrictions.

It is if the smaller one's estimate is also a point of the larger: the larger family can hold those parameters, gives
the rows the same density with them, and its constraints are met. So a family needs no code for this.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice, permutations
from typing import Any

import numpy as np

from emserve.blocks.rows import open_source
from emserve.documents.model import ModelDocument
from emserve.em.constraints.selection import CellSet, cell_sets
from emserve.em.parameters import is_complete, permute
from emserve.errors import InvalidRequest
from emserve.inference.groups import TrainedModel
from emserve.model.factor_scale import COVARIANCE, standard_values
from emserve.model.family import Family, results_of
from emserve.model.joint.family import PARAMETERS, JointGroups
from emserve.numerics.arrays import Parameters
from emserve.prediction.groups.model import groups_of, model_of_group
from emserve.prediction.model import FittedModel
from emserve.specs.layout import Layout
from emserve.tables.table import Table

CHECKED_ROWS = 2**10
SAME_DENSITY = 1e-3  # of a row's log-density. Two item models may differ in their quadrature
MOST_ORDERS = 120  # of the smaller model's components


def not_nested(cause: str) -> InvalidRequest:
    detail = f"The likelihood-ratio test needs nested fits to the same rows. {cause}."
    return InvalidRequest("not_nested", detail, field="against")


def documents_of(model: FittedModel) -> dict[str | None, ModelDocument]:
    """By the groups that have models of their own. A fit without groups has one, under None."""
    own: list[str | None] = [group.name for group in groups_of(model) if group.document is not None]
    return {name: model_of_group(model, name).document for name in own or [None]}


def require_nested(smaller: TrainedModel, larger: TrainedModel) -> None:
    ours, theirs = documents_of(smaller.model), documents_of(larger.model)
    _require_same_groups(smaller.model, larger.model)
    if None in ours:
        ours = dict.fromkeys(theirs, ours[None])
    fixed = frozenset(larger.options["fixed"])
    points = {name: _as_point_of(theirs[name], ours[name]) for name in theirs}

    # Groups whose models have one form need one check between them.
    forms = {repr((ours[name].model, theirs[name].model)): name for name in theirs}
    for name in forms.values():
        table = larger.training(name).source.table
        ours_family, ours_parameters = ours[name].build()
        expected = _log_densities(ours_family, ours_parameters, ours[name].layout, table)
        found = _log_densities(*points[name], theirs[name].layout, table)
        # A model of subjects takes the rows in another order than one without.
        places = sorted(expected.keys() & found.keys())
        pairs = np.array([(found[place], expected[place]) for place in places]).reshape(-1, 2)
        if not places or not np.allclose(pairs[:, 0], pairs[:, 1], 0, SAME_DENSITY, equal_nan=True):
            raise not_nested("The larger model lacks something that the smaller has")
    _require_constraints(points, larger.model.document, theirs, fixed)


def _require_same_groups(smaller: FittedModel, larger: FittedModel) -> None:
    if smaller.document.spec.group_column not in (None, larger.document.spec.group_column):
        raise not_nested("The smaller model has groups that the larger lacks")
    left_out = [
        {group.name for group in groups_of(each) if group.document is None} for each in (smaller, larger)
    ]
    if left_out[0] != left_out[1] or (left_out[0] and smaller.parameters != larger.parameters):
        raise not_nested(
            "Some groups have a pooled model, which is not the same in both. Leave out their rows"
        )


def _as_point_of(larger: ModelDocument, smaller: ModelDocument) -> tuple[Family, Parameters]:
    """The larger model's family, and the smaller's estimate as its parameters."""
    sizes = [each.model.get("n_components") for each in (smaller, larger)]
    if sizes[0] != sizes[1]:
        raise not_nested(
            f"They have {sizes[0]} and {sizes[1]} components. Use options.likelihood_ratio_test for that"
        )
    # A change of the factors' scale changes no density, so the larger model may take the smaller one's.
    layout = replace(
        larger.layout, has_free_scale=COVARIANCE in smaller.parameters or larger.layout.has_free_scale
    )
    family = larger.spec.build(layout)
    given = {name: value for name, value in smaller.parameters.items() if name in family.public_names}
    try:
        parameters = standard_values(family.specs) | family.parse(_with_all_terms(given, larger.parameters))
    except InvalidRequest:
        raise not_nested(
            "The smaller model has columns, terms or distributions that the larger lacks"
        ) from None
    if not is_complete(family.specs, parameters):
        raise not_nested("The larger model has a part that the smaller lacks altogether")
    return family, family.project(parameters)


def _with_all_terms(given: dict[str, Any], larger: dict[str, Any]) -> dict[str, Any]:
    """A term that only the larger model has gets the coefficient 0, and its random effect the variance 0."""
    given = dict(given)
    for terms_name in [name for name in given if name.endswith("terms")]:
        name = terms_name.removesuffix("terms") + "coefficients"
        if name in given:
            added = [term for term in larger[terms_name] if term not in given[terms_name]]
            zeros = np.zeros((*np.shape(given[name])[:-1], len(added)))
            given[terms_name] = [*given[terms_name], *added]
            given[name] = np.concatenate([given[name], zeros], axis=-1).tolist()
    if "random_terms" in larger:
        own = given.get("random_terms", [])
        added = [term for term in larger["random_terms"] if term not in own]
        covariance = np.reshape(given.get("random_covariance", []), (len(own), len(own)))
        given |= {
            "random_terms": own + added,
            "random_covariance": np.pad(covariance, (0, len(added))).tolist(),
        }
    return given


def _log_densities(family: Family, parameters: Parameters, layout: Layout, table: Table) -> dict[int, float]:
    """Of the first rows, by their places in the table."""
    try:
        source = open_source(table, layout, family.unit, training=True)
        edges = source.edges(CHECKED_ROWS)[:2].tolist()
        rows = source.rows(*edges)
    except InvalidRequest:
        raise not_nested("The smaller model has columns that the larger one's data lacks") from None
    # A family that scores whole units has fewer densities than rows, but both models then have the same order.
    return dict(
        zip(
            source.table_rows(*edges).tolist(), results_of(family, parameters, rows).log_density, strict=False
        )
    )


def _require_constraints(
    points: dict[str | None, tuple[Family, Parameters]],
    larger: ModelDocument,
    own: dict[str | None, ModelDocument],
    fixed: frozenset[str],
) -> None:
    """Raises unless the points keep the larger fit's constraints.

    Its `own` documents have the values of `options.fixed`. A constraint that only sets the factors' scale is exempt.
    """
    implied = larger.spec.short_forms(larger.layout, fixed)
    constraints = [
        *(each for each in implied if each.paths or each.parameter != COVARIANCE),
        *larger.spec.stated_constraints,
    ]
    if not constraints:
        return
    model = JointGroups({str(name): family for name, (family, _) in points.items()})
    arrays = model.named_arrays()
    sets = [
        each for constraint in constraints if not constraint.paths for each in cell_sets(arrays, constraint)
    ]
    estimates = {PARAMETERS: {str(name): document.parameters for name, document in own.items()}}
    sets += [
        CellSet([cell], replace(constraint, value=cell.value_in(estimates)))
        for constraint in constraints
        for array in filter(constraint.keeps_start_of, arrays)
        for cell in array.cells()
    ]
    parameters: Parameters = {}
    for member, (_, values) in zip(model.members, points.values(), strict=True):
        parameters |= member.named(values)

    def broken(parameters: Parameters) -> Iterator[str]:
        exported = model.export(parameters)
        for each in sets:
            values = [cell.value_in(exported) for cell in each.cells]
            value = values[0] if each.constraint.value is None else each.constraint.value
            if not np.allclose(values, value, rtol=1e-7, atol=1e-9):
                yield each.constraint.source

    orders = permutations(range(model.n_components)) if model.has_classes else [range(model.n_components)]
    renumbered = (permute(model.specs, parameters, np.array(order)) for order in islice(orders, MOST_ORDERS))
    if all(any(broken(each)) for each in renumbered):
        raise not_nested(f"The larger fit's {next(broken(parameters))} does not hold in the smaller")
