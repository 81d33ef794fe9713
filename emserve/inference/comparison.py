"""The likelihood-ratio test of two nested fits."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import chdtrc

from emserve.documents.model import ModelDocument
from emserve.em.parameters import flatten, unflatten
from emserve.inference.groups import TrainedModel
from emserve.inference.nesting import documents_of, not_nested, require_nested
from emserve.model.constrained import Constrained
from emserve.numerics import linalg

SHORTFALL = 1e-3  # of the statistic below 0, that convergence can explain
PRIOR_SHORTFALL = 1.0  # that a weak prior can, as it holds each fit a little short of its maximum


@dataclass(frozen=True)
class Compared:
    trained: TrainedModel
    result: dict[str, Any]


@np.errstate(all="ignore")
def comparison(one: Compared, other: Compared) -> dict[str, Any]:
    """In either order. Raises InvalidRequest unless one fit is the other under more restrictions."""
    smaller, larger = sorted((one, other), key=lambda each: each.result["n_parameters"])
    _require_same_rows(smaller, larger)
    require_nested(smaller.trained, larger.trained)
    if not (df := larger.result["n_parameters"] - smaller.result["n_parameters"]):
        raise not_nested("They have the same number of parameters, so neither restricts the other")
    statistic = 2 * (larger.result["log_likelihood"] - smaller.result["log_likelihood"])
    reason = _why_no_p_value(smaller, larger, statistic)
    statistic = statistic if statistic < -_shortfall(larger) else max(statistic, 0.0)
    return {
        "statistic": statistic,
        "degrees_of_freedom": df,
        "p_value": None if reason else float(chdtrc(df, statistic)),
        "reason": reason,
    }


def _prior_of(fit: Compared) -> str:
    if not fit.result["log_prior"]:
        return "none"
    if fit.trained.options.get("init") and fit.trained.options["init"].get("retain"):
        return "earlier rows"
    return "conjugate" if fit.trained.model.document.spec.prior == "conjugate" else "weak"


def _shortfall(larger: Compared) -> float:
    return PRIOR_SHORTFALL if larger.result["log_prior"] else SHORTFALL


def _require_same_rows(smaller: Compared, larger: Compared) -> None:
    """The columns' histograms tell, so the two may come from different uploads."""
    first, second = (each.trained.model.document for each in (smaller, larger))
    if first.spec.family != second.spec.family:
        raise not_nested(f"Their families are {first.spec.family!r} and {second.spec.family!r}")
    if (rows := (smaller.result["n_rows"], larger.result["n_rows"]))[0] != rows[1]:
        raise not_nested(f"They were fitted to different rows: {rows[0]:,} and {rows[1]:,}")
    for role in ("weight_column", "label_column"):
        if getattr(first.layout, role) != getattr(second.layout, role):
            raise not_nested(f"They differ in model.{role}, so their likelihoods are of different data")
    for name in first.profile.columns.keys() & second.profile.columns.keys():
        ours, theirs = first.profile.columns[name], second.profile.columns[name]
        pairs = ((ours.edges, theirs.edges), (ours.shares, theirs.shares))
        if not all(len(a) == len(b) and np.allclose(a, b, rtol=1e-9, atol=1e-12) for a, b in pairs):
            raise not_nested(
                f"The column {name!r} has other cells in one than in the other, or another transform"
            )


def _why_no_p_value(smaller: Compared, larger: Compared, statistic: float) -> str | None:
    both = smaller, larger
    if any(each.trained.model.document.spec.weight_type == "sampling" for each in both) or any(
        each.trained.options.get("cluster_column") for each in both
    ):
        return "With sampling weights or clusters, the statistic is not χ²-distributed."
    if any(each.result["degenerate"] for each in both):
        return "One of the fits has a collapsed component, so it is not a maximum of the likelihood."
    # A weak prior is one pseudo-row for each class, which leaves the statistic's limiting distribution as it is.
    if {_prior_of(each) for each in both} not in ({"none"}, {"weak"}):
        return (
            "The test needs no prior in either fit, or the weak one in both. "
            "Name the family, and the same model.prior in both."
        )
    if not all(each.result["converged"] for each in both):
        return "One of the fits has not converged. Raise options.max_iter or options.max_seconds."
    if statistic < -_shortfall(larger):
        return (
            "The larger model has the lower likelihood, so it is at a local optimum. "
            "Refit it with init.fit_id naming the smaller."
        )
    n_effects = [len(each.trained.model.document.parameters.get("random_terms", ())) for each in both]
    if n_effects[0] < n_effects[1]:
        return (
            "The smaller model lacks a random effect, whose variance of 0 is at the end of its range, where the "
            "statistic is not χ²-distributed. The χ² test would reject too seldom."
        )
    if max(_n_fixed_at_ends(smaller.trained)) > min(_n_fixed_at_ends(larger.trained)):
        return (
            "The smaller model fixes a number at the end of its range, where the statistic is not χ²-distributed. "
            "The χ² test would reject too seldom."
        )
    return None


def _n_fixed_at_ends(trained: TrainedModel) -> list[int]:
    """How many numbers are held at an end of their range, in each group's model or in the only one."""
    fixed = frozenset(trained.options["fixed"])
    if not (fixed or trained.model.document.spec.constraints):
        return [0]
    return [_n_zeros(document, fixed) for document in documents_of(trained.model).values()]


def _n_zeros(document: ModelDocument, fixed: frozenset[str]) -> int:
    """Probabilities and variances that are held at 0."""
    family = document.spec.build_constrained(document.layout, fixed)
    parameters = family.parse(document.parameters)
    held = {name: value if name in family.fixed else np.nan * value for name, value in parameters.items()}
    if isinstance(family, Constrained):
        held = unflatten(family.specs, np.fmax(flatten(family.specs, held), family.constraints.constants()))
    count = 0
    for name, spec in family.specs.items():
        if spec.constraint in ("simplex", "semidefinite"):
            values = held[name] if spec.constraint == "simplex" else linalg.diagonal(held[name])
            count += int(np.count_nonzero(values == 0))
    return count
