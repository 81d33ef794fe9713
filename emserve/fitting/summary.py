"""A fitted model as a person reads it."""

from typing import Any

import numpy as np

from emserve.em.data import Variable
from emserve.numerics.arrays import Array, Parameters, Sums
from emserve.search.family import Family


def typical_cells(family: Family, values: Array) -> dict[str, Any]:
    """One number for each variable, in the data's own terms."""
    return {v.name: _cell(v, value) for v, value in zip(family.variables, values, strict=True)}


def _cell(variable: Variable, value: Array) -> str | float | None:
    if not np.isfinite(restored := variable.restore(value)):
        return None
    return float(restored) if variable.levels is None else variable.levels[int(value)]


def summarize(name: str, family: Family, parameters: Parameters, sums: Sums) -> dict[str, Any]:
    overall = np.empty(len(family.variables))
    for index, variable in enumerate(family.variables):
        column = sums[f"column_{index}"]
        overall[index] = column[0] / column[1] if variable.levels is None else column.argmax()
    typical = family.component_means(parameters)
    components = [
        {
            "component": k,
            "class": family.classes and family.classes[k],
            "size": float(size),
            "share": float(size / sums["sizes"].sum()),
            "certainty": float(sums["certainty"][k] / sums["members"][k]) if sums["members"][k] else None,
            "typical": {} if typical is None else typical_cells(family, typical[k]),
        }
        for k, size in enumerate(sums.get("sizes", ()))
    ]
    return {
        "family": name,
        "n_rows": int(sums["n_rows"]),
        "overall": {} if family.unit == "item" else typical_cells(family, overall),
        "components": components,
        "tables": family.tables(parameters),
    }
