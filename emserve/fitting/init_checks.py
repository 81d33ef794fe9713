"""Whether `options.init` and `options.fixed` suit every candidate."""

from typing import Any

import numpy as np

from emserve.em.constraints.selection import bad_fixed
from emserve.em.parameters import is_complete, overlay, placeholder, to_unconstrained
from emserve.errors import InvalidRequest
from emserve.model.constrained import Constrained
from emserve.model.family import Family
from emserve.model.selection import Candidate, Grid
from emserve.numerics import linalg
from emserve.numerics.arrays import Parameters
from emserve.schemas.requests import Options
from emserve.specs.base import ModelSpec
from emserve.specs.layout import Layout


def check_init(
    spec: ModelSpec,
    layout: Layout,
    grid: Grid,
    options: Options,
    init: dict[str, Any],
    asks_for_starts: bool,
) -> None:
    fixed = frozenset(options.fixed)
    for k in grid.sizes:
        for structure in grid.structures_of(k):
            chosen = spec.for_candidate(Candidate(k, structure))
            family = chosen.build_constrained(layout, fixed) if fixed else chosen.build(layout)
            given = family.parse(init)
            if is_complete(family.specs, given) and asks_for_starts:
                detail = "options.init gives every parameter, which is one start. Leave out n_starts."
                raise InvalidRequest("invalid_init", detail, field="options.n_starts")
            if isinstance(family, Constrained):
                for name, specs in family.constraints.whole.at_start.items():
                    _check_fixed(family.unconstrained, name, specs, given, init)


def _check_fixed(family: Family, name: str, specs: set[str], given: Parameters, init: dict[str, Any]) -> None:
    """`specs` are those behind the name."""
    if not is_complete(specs, given):
        raise bad_fixed(name, "but options.init gives it no value, or only part of one")
    # The floor of probabilities is for estimates: a fixed 0 stays 0.
    held = {spec: given[spec] for spec in specs if family.specs[spec].constraint != "simplex"}
    projected = family.project(overlay(placeholder(family.specs), given))
    before = to_unconstrained(family.specs, held)
    after = to_unconstrained(family.specs, {spec: projected[spec] for spec in held})
    is_valid = all(np.allclose(after[spec], before[spec], rtol=1e-6, atol=1e-6) for spec in held)
    if not (is_valid and _is_parsed_as_given(name, init, family.export(projected))):
        raise bad_fixed(
            name, "but its value lies outside the model's structure, or below the data's precision"
        )


def _is_parsed_as_given(name: str, init: dict[str, Any], exported: dict[str, Any]) -> bool:
    """Of a start, `parse` drops the correlations that a structure lacks, and averages slopes that must be one."""
    if name not in ("covariances", "scales", "slopes") or init.get(name) is None:
        return True
    parsed = exported[name] or linalg.from_diagonal(np.array(exported["variances"]))
    if name == "slopes":
        return np.allclose(init[name], parsed)
    deviations = np.sqrt(linalg.diagonal(np.array(parsed)))
    return bool((abs(np.subtract(init[name], parsed)) <= 1e-4 * linalg.outer(deviations, deviations)).all())
