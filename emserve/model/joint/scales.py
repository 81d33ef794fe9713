"""The scale of factors that groups share.

A shared loading carries a factor's unit from one group to the next, so only the first needs the variance 1. If that
column's mean is shared too, it carries the origin as well, and only the first needs the mean 0.
"""

from collections.abc import Sequence

import numpy as np

from emserve.em.axes import Cell
from emserve.em.constraints.selection import Constraint, cell_sets
from emserve.em.constraints.subspace import connected
from emserve.em.parameters import placeholder
from emserve.model.factor_scale import COVARIANCE, MEANS
from emserve.model.joint.family import JointGroups

LOADINGS = ("loadings", "slopes")
LOCATIONS = ("mean", "intercepts")


def shares_loadings(constraints: Sequence[Constraint]) -> bool:
    return any(each.parameter in LOADINGS and "group" in each.equal_across for each in constraints)


def scale_constraints(model: JointGroups, constraints: Sequence[Constraint]) -> list[Constraint]:
    """Those that identify the factors of a model whose members have means and covariances of their own."""
    arrays = model.named_arrays()
    names = [member.name for member in model.members]
    shared = [
        each.cells
        for constraint in constraints
        if "group" in constraint.equal_across
        for each in cell_sets(arrays, constraint)
    ]
    ones = model.export(model.project(placeholder(model.specs)))  # a loading is 0 there only if it always is
    loadings = [
        [cell for cell in cells if cell.value_in(ones)]
        for cells in shared
        if cells[0].array.parameter in LOADINGS
    ]
    locations = [cells for cells in shared if cells[0].array.parameter in LOCATIONS]

    def firsts(links: list[set[str]]) -> list[str]:
        """The first of each set of groups that are linked, directly or through others."""
        blocks = connected([[names.index(name) for name in link] for link in links if link], len(names))
        return [names[place] for place in np.sort(np.unique(blocks, return_index=True)[1])]

    on_means, on_covariance = model.members[0].family.standard_scale()
    # By factor: the groups that set them.
    units = {}
    origins = {}
    for factor in (each.labels["factor"][0] for each in on_means):
        own = [[cell for cell in cells if cell.labels.get("factor", factor) == factor] for cells in loadings]
        by_loading = _links(own)
        by_location = _links(locations)
        units[factor] = firsts([groups for links in by_loading.values() for groups in links])
        origins[factor] = firsts(
            [
                groups & others
                for column, links in by_loading.items()
                for groups in links
                for others in by_location.get(column, ())
            ]
        )
    anchors = {COVARIANCE: units, MEANS: origins}
    found = []
    for each in (*on_means, *on_covariance):
        factors = [each.labels[axis][0] for axis in each.labels]
        groups = [name for name in names if all(name in anchors[each.parameter][f] for f in factors)]
        found.append(each.for_groups(groups))
    return found


def _links(sets: list[list[Cell]]) -> dict[object, list[set[str]]]:
    """By column: the groups that each set of equal cells ties together."""
    links: dict[object, list[set[str]]] = {}
    for cells in sets:
        for column in {cell.labels["column"] for cell in cells}:
            groups = {str(cell.labels["group"]) for cell in cells if cell.labels["column"] == column}
            links.setdefault(column, []).append(groups)
    return links
