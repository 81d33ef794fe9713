"""Whether two raters agree more, or less, than their confusions explain.

For a pair of votes on one item, with indicators x_a and x_b, the excess agreement is

    u = Σ_k P(k | the item's votes) (x_a − θ[a, k]) · (x_b − θ[b, k]),

whose mean is 0 if the votes are independent in each class. Over the items, (Σ u)² / Σ u² is χ² with one degree of
freedom, however rare a vote is. The fit has adapted to the pair, so its p-value errs on the large side.

A rater who votes on an item several times is also paired with itself.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import chdtrc

from emserve.em.data import Rows
from emserve.errors import Notice
from emserve.numerics import cancellation
from emserve.numerics.arrays import Array
from emserve.tables.columns import quoted

MOST_APART = 30  # rows: in an item with more votes, only those this near each other are paired
MOST_PAIRS = 2**20  # of raters. Later blocks add to the pairs that are known by then
PAIR_BYTES = 100
LISTED_PAIRS = 1000
NAMED_PAIRS = 3
FALSE_ALARMS = 0.01  # at most this share of fits to independent raters is warned
NOTABLE_EXCESS = 0.01  # of the share of their items on which two raters agree


@dataclass(frozen=True)
class RaterPairs:
    """Of the pairs that have an item in common, the largest statistic first."""

    raters: Array  # [pairs, 2]
    sizes: Array  # the weight of each one's pairs of votes
    agreeing: Array  # and of those among them that are alike
    totals: Array  # Σ u
    squares: Array  # Σ u²

    @property
    def statistics(self) -> Array:
        return self.totals**2 / self.squares

    @property
    def excess(self) -> Array:
        """The mean of u."""
        return self.totals / self.sizes

    def select(self, chosen: Array) -> "RaterPairs":
        return RaterPairs(**{name: values[chosen] for name, values in vars(self).items()})

    def across(self, set_of: Array) -> "RaterPairs":
        """Without the pairs within a set. `set_of` has each rater's, or −1."""
        first, second = set_of[self.raters.T]
        return self.select((first < 0) | (first != second))


def rater_pairs(confusions: Array, blocks: Iterable[tuple[Rows, Array]], is_sampled: bool) -> RaterPairs:
    """Each block has its items' posterior [items, K]. `is_sampled` says that weights are not frequencies."""
    keys = np.empty(0, int)
    sums = np.empty((4, 0))
    for rows, posterior in blocks:
        own, weights, (n_pairs, n_agreeing, excess) = _by_item_and_pair(confusions, rows, posterior)
        terms = weights * np.stack([n_pairs, n_agreeing, excess, excess**2 * (weights if is_sampled else 1)])
        if len(keys) >= MOST_PAIRS:
            is_known = np.isin(own, keys)
            own = own[is_known]
            terms = terms[:, is_known]
        keys, sums = _summed(np.append(keys, own), np.hstack([sums, terms]))
    pairs = RaterPairs(np.column_stack(np.divmod(keys, len(confusions))), *sums)
    pairs = pairs.select(pairs.squares > 0)
    return pairs.select(np.argsort(-pairs.statistics, kind="stable"))


def n_bytes(n_raters: int, block_rows: int, n_rows: int) -> float:
    """About the most memory that `rater_pairs` takes."""
    return PAIR_BYTES * (MOST_APART * block_rows + min(MOST_PAIRS, n_raters**2, MOST_APART * n_rows))


def _summed(keys: Array, terms: Array) -> tuple[Array, Array]:
    """The distinct keys, and the sums of their terms [m, keys]."""
    keys, places = np.unique(keys, return_inverse=True)
    return keys, np.stack([np.bincount(places, each, len(keys)) for each in terms])


def _by_item_and_pair(confusions: Array, rows: Rows, posterior: Array) -> tuple[Array, Array, Array]:
    """For each pair of raters on each item: the pair's key, the item's weight, and three sums.

    Those are the number of their pairs of votes, the number that are alike, and Σ u.
    """
    assert rows.lengths is not None
    is_cast = ~np.isnan(rows.values).any(axis=0)
    items = np.arange(len(rows.lengths)).repeat(rows.lengths)[is_cast]
    raters, votes = rows.values[:, is_cast].astype(int)
    posterior = posterior[items]  # [votes, K]
    n_raters, n_classes, _ = confusions.shape
    n_keys = n_raters**2
    keys = [np.empty(0, int)]
    terms = [np.empty((3, 0))]
    for apart in range(1, min(MOST_APART + 1, rows.lengths.max())):
        first = np.flatnonzero(items[:-apart] == items[apart:])
        a, b = raters[first], raters[first + apart]
        vote_a, vote_b = votes[first], votes[first + apart]
        agrees = (vote_a == vote_b).astype(float)
        excess = agrees.copy()
        for k in range(n_classes):
            cancellation.check()
            chances = np.vecdot(confusions[a, k], confusions[b, k])
            excess += posterior[first, k] * (chances - confusions[a, k, vote_b] - confusions[b, k, vote_a])
        keys.append(items[first] * n_keys + np.minimum(a, b) * n_raters + np.maximum(a, b))
        terms.append(np.stack([np.ones(len(first)), agrees, excess]))
    distinct, sums = _summed(np.concatenate(keys), np.hstack(terms))
    return distinct % n_keys, rows.weights[rows.first_rows][distinct // n_keys], sums


def listed_raters(names: Sequence[str], pairs: RaterPairs) -> list[dict[str, Any]]:
    """As bivariate residuals."""
    pairs = pairs.select(np.arange(min(len(pairs.raters), LISTED_PAIRS)))
    return [
        {
            "columns": [names[rater] for rater in raters],
            "residual": float(statistic),
            "degrees_of_freedom": 1,
            "p_value": float(chdtrc(1, statistic)),
            "excess_agreement": float(excess),
        }
        for raters, statistic, excess in zip(pairs.raters, pairs.statistics, pairs.excess, strict=True)
    ]


def dependence_warnings(names: Sequence[str], pairs: RaterPairs) -> list[Notice]:
    """Of pairs that the model takes for independent."""
    is_sure = chdtrc(1, pairs.statistics) * len(pairs.raters) < FALSE_ALARMS
    flagged = pairs.raters[is_sure & (pairs.excess > NOTABLE_EXCESS)]
    if not len(flagged):
        return []
    named = [
        f"{quoted(names[a])} and {'itself' if a == b else quoted(names[b])}" for a, b in flagged[:NAMED_PAIRS]
    ]
    if len(flagged) > NAMED_PAIRS:
        named.append("…")
    detail = (
        f"Some raters agree more than the model allows: {'; '.join(named)}. So the items' probabilities are too sure, "
        "and the accuracies may be too high. Either some items are hard for everyone, or raters share a bias. Name "
        "those who may share one in model.dependent_raters, or give gold answers in model.label_column."
    )
    return [Notice("dependent_raters", detail)]
