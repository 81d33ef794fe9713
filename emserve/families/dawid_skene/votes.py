"""A block of votes is a sparse table of counts, items × (rater, vote).

One product with it gives every item's scores, and one with its transpose every rater's statistics.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

from emserve.em.data import Rows
from emserve.families.dawid_skene.opinions import RaterSet, SetVotes
from emserve.numerics.arrays import Array, Sums

# Independent ones, on some item. With fewer, the classes' shares and the raters' errors trade off freely.
FEWEST_VOTES = 3


@dataclass(frozen=True)
class VoteCounts:
    counts: csr_array  # [items, R K] of the independent raters
    weights: Array  # [items]
    with_enough_votes: float  # the weight of the items that have enough votes, or a gold answer
    allowed: Array | None  # [K, items] the classes that each item's gold answer leaves open
    of_sets: list[SetVotes]

    @classmethod
    def of(cls, rows: Rows, n_raters: int, k: int, sets: Sequence[RaterSet] = ()) -> "VoteCounts":
        assert rows.lengths is not None
        raters, votes = rows.values
        codes = raters * k + votes
        cast = ~np.isnan(codes) & ~np.isin(raters, [member for each in sets for member in each.members])
        n_independent = np.add.reduceat(cast, rows.first_rows, dtype=int)
        counts = csr_array(
            (np.ones(cast.sum()), codes[cast].astype(int), np.append(0, np.cumsum(n_independent))),
            shape=(len(n_independent), n_raters * k),
        )
        items = np.arange(len(rows.lengths)).repeat(rows.lengths)
        of_sets = [SetVotes.of(each.members, k, items, raters, votes) for each in sets]
        for each in of_sets:
            n_independent[each.items] += 1
        weights = rows.weights[rows.first_rows] * (n_independent > 0)
        has_enough = n_independent >= FEWEST_VOTES
        allowed = None
        if rows.labels is not None:
            gold = np.maximum.reduceat(rows.labels, rows.first_rows)
            has_enough |= gold >= 0
            allowed = (gold < 0) | (gold == np.arange(k)[:, None])
        return cls(counts, weights, float(weights[has_enough].sum()), allowed, of_sets)

    def sums(self, posterior: Array, opinions: Sequence[tuple[Array, Array]]) -> Sums:
        """From the classes' weighted posterior, and for each set what `Evidence.opinions` gives."""
        size, k, n_items = posterior.shape
        counts = (self.counts.T @ posterior.reshape(-1, n_items).T).reshape(-1, k, size, k)
        sums = {"sizes": posterior.sum(axis=-1), "counts": np.ascontiguousarray(counts.transpose(2, 0, 3, 1))}
        for own, (of_items, _) in zip(self.of_sets, opinions, strict=True):
            sums["counts"][:, own.members] = own.member_counts(of_items)
        if opinions:
            sums["opinion_counts"] = np.stack([table for _, table in opinions], axis=1)
        return sums
