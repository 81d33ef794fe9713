"""The answers of many data sets in one batch. At each node, a pattern's log-probability is linear in its indicators."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from emserve.em.data import Rows
from emserve.em.many_densities import LinearForm, Terms, by_set, padded
from emserve.model.many_passes import ManyPasses, posterior_sums, spans, weigh
from emserve.numerics.arrays import Array, Parameters, Sums


class ManyTests(ManyPasses):
    family: Any  # an `ItemModel`

    def __init__(self, families: Sequence[Any], rows: Sequence[Rows]) -> None:
        super().__init__(families, rows)
        patterns = padded([self.family.distinct_rows(each) for each in rows])
        self._weights = patterns.weights.reshape(len(rows), -1)
        is_level = patterns.values[:, None] == np.arange(max(self.family.n_levels))[:, None]
        features = np.vstack([is_level.reshape(-1, len(patterns)), np.ones(len(patterns))])
        self._form = LinearForm(np.ascontiguousarray(by_set(features, len(rows))), self._terms)

    def _terms(self, parameters: Parameters, sets: Array) -> Terms:
        logs = self.family.log_probabilities(parameters)  # [S, d, levels, nodes]
        log_weights = np.broadcast_to(self.family.log_weights(parameters), (len(logs), logs.shape[-1]))
        coefficients = np.concatenate(
            [logs.reshape(len(logs), -1, logs.shape[-1]), log_weights[:, None]], axis=1
        )
        return np.ascontiguousarray(coefficients.mT), lambda totals: {
            "counts": totals[..., :-1].mT.reshape(logs.shape),
            "sizes": totals[..., -1],
        }

    def e_step(self, parameters: Parameters, sets: Array) -> Sums:
        return posterior_sums(
            self._form.at(parameters, sets),
            spans(sets, len(self.family.nodes) * self._weights.shape[1]),
            lambda scores, span: weigh(scores, self._weights[sets[span]]),
        )
