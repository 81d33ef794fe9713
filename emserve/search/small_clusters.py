"""A cluster that is plainly there, but has too few rows for maximum likelihood. It calls for a prior."""

import numpy as np

from emserve.em.parameters import unflatten
from emserve.em.prior import NeedsPrior
from emserve.model.passes import Pass
from emserve.numerics.arrays import take
from emserve.search.context import SearchContext
from emserve.search.standing import Standing


def small_cluster(
    context: SearchContext, standing: Standing, to_beat: float, is_winner: bool
) -> NeedsPrior | None:
    """If a collapsed run of the candidate has one, with a criterion on the sample below `to_beat`."""
    if not (runs := standing.collapsed):
        return None
    family = context.family(standing.candidate)
    parameters = unflatten(family.specs, runs.theta)
    sums = context.sample_sums(standing.candidate, Pass(runs.theta))
    sizes = family.isolated_size(family.finalize_statistics(parameters, sums), parameters)
    if not np.isfinite(sizes).any():
        return None
    run = [int(np.isfinite(sizes).argmax())]
    results = family.infer(take(parameters, run), context.sample)
    assert results.label is not None
    weights = context.sample.weights
    densities = np.nan_to_num(results.log_density)
    counts = np.bincount(results.label + 1, weights)[results.label + 1]  # noise has the label −1
    small = (counts < family.fewest_rows / family.n_components) & (results.label >= 0)
    if small.all():
        return None
    # Without collapsing, the cluster's rows would have a typical row's density, in a component of their own size.
    typical = np.median((densities - np.log(counts))[~small]) + np.log(counts[small])
    # The winner's own model covers the cluster with a component that is inflated too, so nothing is deducted there.
    inflation = 0 if is_winner else np.maximum(densities[small] - typical, 0) @ weights[small]
    if context.criterion_on_sample(standing.candidate, runs.theta[run]) + 2 * inflation >= to_beat:
        return None
    detail = (
        f"A cluster of {sizes[run[0]]:.0f} rows lies far from the others, but is too small to have its own "
        "variances by maximum likelihood."
    )
    return NeedsPrior("degenerate_component", detail)
