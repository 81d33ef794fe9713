"""Which of a model's numbers were not free: by a constraint, by `options.fixed`, or by the model's own form."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from emserve.em.axes import AXES, Label, select
from emserve.em.constraints.numbers import Numbers
from emserve.em.constraints.selection import Constraint
from emserve.em.parameters import unflatten
from emserve.model.family import Family
from emserve.prediction.model import FittedModel
from emserve_service.dashboard.formatting import component_noun, humanize, plural
from emserve_service.dashboard.viewed import Viewed

FIXED, REFERENCE = "Fixed", "Reference"
AT_A_VALUE = "value"  # in place of an axis, for a number that is fixed

Key = tuple[Label | None, ...]  # a parameter, and a number's labels within one group's model
Restrictions = list[tuple[Key, str]]  # a number, and an axis across which it is shared or AT_A_VALUE


def key_of(parameter: str, labels: Mapping[str, Any]) -> Key:
    return (parameter, *(labels.get(axis) for axis in AXES if axis != "group"))


def axis_titles(family: str) -> dict[str, str]:
    noun = component_noun(family)
    return {axis: humanize(axis) for axis in AXES} | {"component": noun.capitalize(), "to": f"To {noun}"}


def restrictions_in_words(
    viewed: Viewed, group: str | None, model: FittedModel, reference: int
) -> dict[Key, str]:
    """`model` is that group's. Logits are against the class `reference`."""
    family = model.predictor.family
    across: dict[Key, dict[str, None]] = {}
    for key, axis in [*_of_form(family), *_of_constraints(viewed, group, model)]:
        across.setdefault(key, {})[axis] = None
    titles = axis_titles(viewed.fit.family)
    words = {
        key: FIXED
        if AT_A_VALUE in axes
        else f"Shared across {' and '.join(plural(titles[axis].lower()) for axis in axes)}"
        for key, axes in across.items()
    }
    at_start = list(map(Constraint.at_start, viewed.fit.options["fixed"]))
    for array in family.named_arrays():
        for cell in array.cells():
            key = key_of(array.parameter, cell.labels)
            if array.reference_axis and cell.labels[array.reference_axis] == reference:
                words[key] = REFERENCE
            elif any(each.keeps_start_of(array) for each in at_start):
                words[key] = FIXED
            elif array.reference_axis and reference:
                words.pop(key, None)  # constraints are of the logits against the first class
    return words


@np.errstate(all="ignore")
def _of_form(family: Family) -> Restrictions:
    """What holds at two random points of the model holds everywhere, as a tied covariance or a loading of 0."""
    numbers = Numbers(family)
    drawn = (numbers.projected(numbers.draw(seed)) for seed in (0, 1))
    points = [family.export(unflatten(family.specs, theta)) for theta in drawn]
    found: Restrictions = []
    by_other_labels: dict[Key, list[tuple[Key, list[float]]]] = {}
    for array in family.named_arrays():
        for cell in array.cells():
            key = key_of(array.parameter, cell.labels)
            values = [cell.value_in(point) for point in points]
            if None in values:
                continue
            if values[0] == values[1]:
                found.append((key, AT_A_VALUE))
            elif "component" in cell.labels:
                others = key_of(array.parameter, {**cell.labels, "component": None})
                by_other_labels.setdefault(others, []).append((key, values))
    for members in by_other_labels.values():
        if len(members) > 1 and np.allclose([own for _, own in members], members[0][1], rtol=1e-12, atol=0):
            found += [(key, "component") for key, _ in members]
    return found


def _of_constraints(viewed: Viewed, group: str | None, model: FittedModel) -> Restrictions:
    whole, document = viewed.fitted.model.document, model.document
    stated = whole.spec.constraints
    if document is whole:  # the pooled model leaves out what is said of groups
        stated = [own for each in stated if (own := each.within(None))]
    constraints = [each.constraint(number) for number, each in enumerate(stated)]
    constraints += document.spec.implied_constraints(document.layout)
    found: Restrictions = []
    for constraint in constraints:
        labels = dict(constraint.labels)
        if group in labels.pop("group", [group]):
            cells = select(model.predictor.family.named_arrays(), constraint.parameter, labels)
            axes = constraint.equal_across or [AT_A_VALUE]
            found += [(key_of(constraint.parameter, cell.labels), axis) for cell in cells for axis in axes]
    return found
