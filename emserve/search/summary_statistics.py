"""The last pass: sums from which the summary, the ICL and the density's quantiles follow without the data."""

from dataclasses import replace

import numpy as np

from emserve.em.data import Rows
from emserve.numerics.arrays import Array, Parameters, Statistics, Sums
from emserve.search.family import Family

EVEN_KNOTS = 300
TAIL_KNOTS = 60
TIE = 1e-7  # log-densities this close are equal
_EXPECTED = "expected:"


def infer(family: Family, parameters: Parameters, rows: Rows) -> dict[str, Array]:
    """The family's prediction fields, with densities in the data's own units."""
    fields = family.infer(parameters, rows)
    if rows.log_jacobian is not None:
        for name in fields.keys() & {"log_density", "log_marginal"}:
            fields[name] = fields[name] + rows.log_jacobian
    if "log_marginal" in fields:
        # With missing cells, a density is on another scale.
        fields["log_marginal"] = np.where(np.isnan(rows.values).any(axis=0), np.nan, fields["log_marginal"])
    return fields


def density_edges(family: Family, parameters: Parameters, sample: Rows) -> Array | None:
    """Where to count the training rows' log-densities: at the sample's quantiles, densest among outliers."""
    if family.unit != "row":
        return None
    densities = infer(family, parameters, sample).get("log_marginal")
    if densities is None or not len(densities := np.sort(densities[np.isfinite(densities)])):
        return None
    n = len(densities)
    ranks = np.r_[np.linspace(0, n - 1, EVEN_KNOTS), np.geomspace(1, n, TAIL_KNOTS) - 1]
    knots, repeats = np.unique(densities[np.unique(ranks.round().astype(int))], return_counts=True)
    tied = knots[repeats > 1]
    # Rows outside the sample may lie far below it.
    below = densities[0] - np.geomspace(0.05, 1e4, TAIL_KNOTS)
    return np.unique(np.r_[below, knots, tied + TIE / 2, tied + 2 * TIE, densities[-1] + 2 * TIE])


def describe(family: Family, parameters: Parameters, rows: Rows, edges: Array | None) -> Sums:
    fields = infer(family, parameters, rows)
    informative = family.has_observations(rows)
    weights = (rows.weights[rows.first_rows] if family.unit == "item" else rows.weights) * informative
    sums: Sums = {name: [value] for name, value in fields.items() if name.startswith("carried_")}
    # The E-step again, now that the components have their final numbers, by which warnings must name them.
    used = replace(rows, weights=weights) if family.unit == "row" else rows
    expected = family.e_step(family.prepare(parameters), family.pack(used))
    sums |= {_EXPECTED + name: value for name, value in expected.items()}
    sums["n_rows"] = int(informative.sum())
    sums["n"] = weights.sum()
    sums["n_cells"] = ~np.isnan(rows.values) @ used.weights

    for index, (variable, cells) in enumerate(zip(family.variables, rows.values, strict=True)):
        seen = ~np.isnan(cells)
        if variable.levels is None:
            sums[f"column_{index}"] = np.array(
                [(cells[seen] * rows.weights[seen]).sum(), rows.weights[seen].sum()]
            )
        else:
            sums[f"column_{index}"] = np.bincount(
                cells[seen].astype(int), rows.weights[seen], len(variable.levels)
            )

    if "probabilities" in fields:
        probabilities = np.nan_to_num(fields["probabilities"], nan=1.0)
        likeliest, certainty = probabilities.argmax(axis=1), probabilities.max(axis=1)
        sums["sizes"] = (probabilities * weights[:, None]).sum(axis=0)
        sums["members"] = np.bincount(likeliest, weights, family.n_components)
        sums["certainty"] = np.bincount(likeliest, weights * certainty, family.n_components)
        sums["log_certainty"] = (weights * np.log(certainty)).sum()
    if edges is not None:
        ranked = np.isfinite(fields["log_marginal"])
        bins = np.searchsorted(edges, fields["log_marginal"][ranked] + TIE, side="right")
        sums["histogram"] = np.bincount(bins, weights[ranked], len(edges) + 1)
    return sums


def statistics_of(family: Family, parameters: Parameters, sums: Sums) -> Statistics:
    expected = {
        name.removeprefix(_EXPECTED): value for name, value in sums.items() if name.startswith(_EXPECTED)
    }
    return family.finalize_statistics(parameters, expected)


def shares_below(histogram: Array) -> Array:
    """At each edge, the share of the rows that are less likely."""
    return np.cumsum(histogram)[:-1] / max(histogram.sum(), 1e-300)
