"""The votes of many data sets in one batch. An item's log-probability in a class is linear in its counts of votes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from emserve.em.data import Rows
from emserve.em.many_densities import LinearForm, Terms
from emserve.model.many_passes import ManyPasses, posterior_sums, spans, weigh
from emserve.numerics.arrays import Array, Parameters, Sums
from emserve.numerics.simplex import finite_log


class ManyPanels(ManyPasses):
    """For a few raters, who are all independent."""

    def __init__(self, families: Sequence[Any], rows: Sequence[Rows]) -> None:
        super().__init__(families, rows)
        blocks = [self.block(number) for number in range(len(rows))]
        n_items = max(len(block.weights) for block in blocks)
        features = np.ones((len(rows), blocks[0].counts.shape[1] + 1, n_items))
        self._weights = np.zeros((len(rows), n_items))
        self._allowed = np.ones((len(rows), self.family.n_components, n_items), dtype=bool)
        for number, block in enumerate(blocks):
            items = slice(len(block.weights))
            features[number, :-1, items] = block.counts.toarray().T
            self._weights[number, items] = block.weights
            if block.allowed is not None:
                self._allowed[number, :, items] = block.allowed
        self._with_enough_votes = np.array([block.with_enough_votes for block in blocks])
        self._form = LinearForm(features, self._terms)

    def _terms(self, parameters: Parameters, sets: Array) -> Terms:
        logs = finite_log(parameters["confusions"]).swapaxes(1, 2)  # [S, class, R, vote]
        log_weights = finite_log(parameters["weights"])[..., None]
        return np.concatenate([logs.reshape(*logs.shape[:2], -1), log_weights], axis=-1), lambda totals: {
            "counts": np.ascontiguousarray(totals[..., :-1].reshape(logs.shape).swapaxes(1, 2)),
            "sizes": totals[..., -1],
            "with_enough_votes": self._with_enough_votes[sets],
        }

    def e_step(self, parameters: Parameters, sets: Array) -> Sums:
        return posterior_sums(
            self._form.at(parameters, sets),
            spans(sets, self._allowed[0].size),
            lambda scores, span: weigh(scores, self._weights[sets[span]], self._allowed[sets[span]]),
        )
