"""Starts from the majority vote, which keeps the classes' meaning."""

from collections.abc import Sequence

import numpy as np
from scipy.sparse import csr_array

from emserve.families.dawid_skene.opinions import OPINIONS
from emserve.families.dawid_skene.votes import VoteCounts
from emserve.model.family import Family, Initializer, Start
from emserve.numerics import arrays
from emserve.numerics.arrays import Array, Parameters, Sums


class MajorityVote(Initializer):
    """The first start is the majority vote. The others trust each rater to a random degree."""

    def __init__(self, model: Family, votes: VoteCounts) -> None:
        self._model = model
        self._votes = votes

    def fresh(self, starts: Sequence[Start], given: Parameters) -> Parameters:
        return self._model.project(arrays.join([self._one(start) for start in starts]))

    def counts(self, trust: Array) -> Sums:
        """Those of an E-step whose posterior is each class's share of an item's trusted votes, or its gold answer.

        A set casts one vote, which is shared out as its members' are.
        """
        votes = self._votes
        tallies = self._tallies(votes.counts, trust)
        of_sets = [_shares(self._tallies(each.counts, trust[each.members])) for each in votes.of_sets]
        for each, shares in zip(votes.of_sets, of_sets, strict=True):
            tallies[..., each.items] += shares
        if votes.allowed is not None:
            is_known = ~votes.allowed.all(axis=0)
            tallies = np.where(is_known, votes.allowed, tallies)
        classes = _shares(tallies) * votes.weights
        opinions = [
            (shares * votes.weights[each.items], classes[..., each.items] @ shares.mT)
            for each, shares in zip(votes.of_sets, of_sets, strict=True)
        ]
        return votes.sums(classes, opinions)

    def _tallies(self, counts: csr_array, trust: Array) -> Array:
        """[1, K, items]"""
        return (counts @ np.kron(trust[:, None], np.eye(self._model.n_components))).T[None]

    def _one(self, start: Start) -> Parameters:
        k = self._model.n_components
        n_raters = self._votes.counts.shape[1] // k
        sums = self.counts(start.rng.exponential(size=n_raters) if start.number else np.ones(n_raters))
        counts = {"weights": sums["sizes"] + 1 / k}
        # A rater of few votes, or none among these rows, begins like the average rater.
        pooled = pooled_confusion(sums["counts"])
        counts["confusions"] = sums["counts"] + pooled
        if self._votes.of_sets:
            counts[OPINIONS] = sums["opinion_counts"] + pooled
        return {name: each / each.sum(axis=-1, keepdims=True) for name, each in counts.items()}


def _shares(tallies: Array) -> Array:
    return tallies / np.maximum(tallies.sum(axis=1, keepdims=True), 1e-300)


def pooled_confusion(counts: Array, smoothing: float = 0.0) -> Array:
    """[S, 1, K, K] from every rater's counts."""
    pooled = counts.sum(axis=1, keepdims=True) + np.eye(counts.shape[-1]) + smoothing
    return pooled / pooled.sum(axis=-1, keepdims=True)
