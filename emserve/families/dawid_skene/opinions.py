"""Raters who share their errors. On each item, such a set has one hidden opinion, and its members vote on that:

    p(the set's votes | class k) = Σ_o φ[set, k, o] Π_votes θ[rater, o, vote].

So a set counts as one source, however many votes it casts, and a member who casts none drops out of the product.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from emserve.em.parameters import bad_init
from emserve.numerics.arrays import Array

OPINIONS = "shared_opinions"
OF_OPINIONS = "opinion_probabilities"  # a set's φ
OF_VOTES = "vote_probabilities"  # its members' θ
SEPARATOR = " & "
LEAST_PROBABILITY = 1e-300


@dataclass(frozen=True)
class RaterSet:
    name: str
    listed: tuple[str, ...]  # as the request has them. The data may lack some
    members: Array  # the places of those that it has, among all the raters


def rater_sets(lists: Sequence[Sequence[str]], raters: Sequence[str]) -> list[RaterSet]:
    """Those that have a member among these raters."""
    place_of = {rater: place for place, rater in enumerate(raters)}
    sets = []
    for names in lists:
        if members := [place_of[name] for name in names if name in place_of]:
            sets.append(RaterSet(SEPARATOR.join(names), tuple(names), np.array(members)))
    return sets


def given_sets(init: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """The sets' entries among given parameters, by name."""
    entries = init.get(OPINIONS) or {}
    if not isinstance(entries, dict) or not all(map(_is_entry, entries.values())):
        raise bad_init(
            OPINIONS, f'must map each set\'s name to its "raters", "{OF_OPINIONS}" and "{OF_VOTES}"'
        )
    return entries


def _is_entry(entry: Any) -> bool:
    if not isinstance(entry, dict) or not isinstance(entry.get(OF_VOTES), dict):
        return False
    raters = entry.get("raters", [])
    return isinstance(raters, list) and all(isinstance(name, str) for name in raters)


@dataclass(frozen=True)
class SetVotes:
    """One set's votes in a block, on the m items on which a member voted."""

    members: Array
    items: Array  # [m] ascending
    counts: csr_array  # [m, members K]

    @classmethod
    def of(cls, members: Array, k: int, items: Array, raters: Array, votes: Array) -> "SetVotes":
        """From the block's rows: each one's item, rater and vote."""
        is_own = np.isin(raters, members) & ~np.isnan(votes)
        own_items, rows = np.unique(items[is_own], return_inverse=True)
        order = np.argsort(members)
        codes = order[np.searchsorted(members[order], raters[is_own])] * k + votes[is_own].astype(int)
        counts = csr_array((np.ones(len(codes)), (rows, codes)), shape=(len(own_items), len(members) * k))
        return cls(members, own_items, counts)

    def member_counts(self, opinions: Array) -> Array:
        """[S, members, opinion, vote] from the weighted posterior of each item's opinion [S, K, m]."""
        size, k, n_items = opinions.shape
        counts = self.counts.T @ opinions.reshape(size * k, n_items).T
        return counts.reshape(-1, k, size, k).transpose(2, 0, 3, 1)


class Evidence:
    """What one set's votes say of each item's class and of its own opinion, for S runs."""

    def __init__(self, votes: SetVotes, table: Array, log_confusions: Array) -> None:
        """`table` is φ [S, class, opinion]. `log_confusions` are [R K, S K], by rater and vote."""
        size, k, _ = table.shape
        own = log_confusions.reshape(-1, k, size * k)[votes.members].reshape(-1, size * k)
        logs = np.ascontiguousarray((votes.counts @ own).T).reshape(size, k, len(votes.items))
        largest = logs.max(axis=1, keepdims=True)
        self.votes = votes
        self._table = table
        # Both [S, K, m], and divided by exp(largest).
        self._given_opinion = np.exp(logs - largest)
        self._given_class = np.maximum(table @ self._given_opinion, LEAST_PROBABILITY)
        self.log_likelihoods = np.log(self._given_class) + largest

    def opinions(self, classes: Array) -> tuple[Array, Array]:
        """From the classes' posterior [S, K, items]: the opinions' [S, K, m], and the counts [S, class, opinion]."""
        ratios = classes[..., self.votes.items] / self._given_class
        return self._given_opinion * (self._table.mT @ ratios), self._table * (
            ratios @ self._given_opinion.mT
        )
