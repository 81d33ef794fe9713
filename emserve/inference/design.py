"""How the data was sampled: its independent units, and what their weights mean.

A unit is a row, a sequence, a subject or an item, or else a cluster of them.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import pairwise

import numpy as np

from emserve.blocks.source import Source
from emserve.blocks.units import Units, number_units
from emserve.em.data import Rows, Unit
from emserve.errors import InvalidRequest, Notice
from emserve.numerics import cancellation
from emserve.numerics.arrays import Array, Sums
from emserve.specs.layout import Layout
from emserve.tables.columns import quoted

ENOUGH_UNITS = 30
BLOCK_ROWS = 2**15
NUMBERS_AT_ONCE = 2**20


class Design:
    def __init__(self, source: Source, unit: Unit, is_sampled: bool, cluster_column: str | None) -> None:
        """`is_sampled` says that the weights are sampling weights, and not frequencies."""
        self.source = source
        self._unit = unit
        self._is_sampled = is_sampled
        self._column = cluster_column
        self.noun = unit if cluster_column is None else "cluster"

    @cached_property
    def _clusters(self) -> Units:
        table = self.source.table
        column = self._column or ""
        codes = {column: table.columns[table.places([column])[0]].missing_codes}
        try:
            return number_units(table, Layout((), unit_column=column, missing_codes=codes), "cluster", None)
        except InvalidRequest as error:
            raise InvalidRequest(error.code, error.detail, field="options.cluster_column") from None

    def _cluster_of(self, rows: Rows, start: int) -> Array:
        return self._clusters.of_rows[self.source.table_rows(start, start + len(rows))]

    def blocks(self, block_rows: int = BLOCK_ROWS) -> Iterator[tuple[int, Rows]]:
        """Each with the place of its first row."""
        for start, stop in pairwise(self.source.edges(block_rows).tolist()):
            cancellation.check()
            yield start, self.source.rows(start, stop)

    @cached_property
    def n_units(self) -> float:
        if self._column is not None:
            return len(self._clusters.lengths)
        weights = (rows.weights[rows.first_rows] for _, rows in self.blocks())
        return float(sum(np.count_nonzero(each) if self._is_sampled else each.sum() for each in weights))

    @cached_property
    def n_groups(self) -> int:
        """The rows, sequences, subjects or items, whatever their weights and clusters."""
        if not self._unit.is_grouped:
            return self.source.n_rows
        return sum(len(rows.first_rows) for _, rows in self.blocks())

    @cached_property
    def total_weight(self) -> float:
        """Of the rows, sequences, subjects or items."""
        return float(sum(rows.weights[rows.first_rows].sum() for _, rows in self.blocks()))

    def check_clusters(self) -> None:
        name = quoted(self._column or "")
        field = "options.cluster_column"
        if self.n_units < 2:
            raise InvalidRequest(
                "unsupported", f"Column {name} names only one cluster. Name another.", field=field
            )
        for start, rows in self.blocks() if self._unit.is_grouped else ():
            clusters = self._cluster_of(rows, start)
            firsts = rows.first_rows
            if (split := np.minimum.reduceat(clusters, firsts) < np.maximum.reduceat(clusters, firsts)).any():
                row = self.source.table_rows(start, start + len(rows))[firsts[split.argmax()]] + 1
                detail = (
                    f"Column {name} varies within the {self._unit} of row {row}. Give all its rows the same."
                )
                raise InvalidRequest("split_unit", detail, field=field)

    def notices(self) -> list[Notice]:
        if self.n_units >= ENOUGH_UNITS:
            return []
        detail = (
            f"The standard errors rest on only {self.n_units:g} independent {self.noun}s. With fewer than "
            f"{ENOUGH_UNITS} they tend to be too small, and the intervals too narrow."
        )
        if self.noun != "cluster" and not self._is_sampled:
            detail += " options.standard_errors 'information' does not depend on their number."
        return [Notice("errors_too_small", detail)]

    def resampled(self, rows: Rows, start: int, seed: int, replicate: int) -> Rows:
        """A block of a bootstrap replicate. Poisson counts need no knowledge of the other blocks."""
        if self._column is not None:
            counts = _cluster_counts(int(self.n_units), seed, replicate)
            return replace(rows, weights=rows.weights * counts[self._cluster_of(rows, start)])
        rng = np.random.default_rng([seed, replicate, start])
        if not self._is_sampled:
            return rows.resampled(rng)
        counts = replace(rows, weights=np.ones(len(rows))).resampled(rng).weights
        return replace(rows, weights=rows.weights * counts)

    # The variance of a sum of scores, which is the middle of the sandwich

    def add_scores(self, sums: Sums | None, rows: Rows, start: int, scores: Array) -> Sums:
        """With one more block's scores [sequences or rows, p], which are not yet weighted."""
        weights = rows.weights[rows.first_rows, None]
        firsts = rows.first_rows
        weighted = weights * scores
        own: Sums = {"total": weighted.sum(axis=0), "products": 0.0}
        if self._column is None:
            own["products"] = weighted.T @ (weighted if self._is_sampled else scores)
        else:
            n_rows = np.diff(firsts, append=len(rows))
            own["open"] = [(self._cluster_of(rows, start)[firsts], n_rows, weighted)]
        return self.merged([own] if sums is None else [sums, own])

    def merged(self, parts: list[Sums]) -> Sums:
        """A cluster's scores are kept only until its last row has been seen."""
        sums = {name: sum(part[name] for part in parts) for name in ("total", "products")}
        if self._column is None:
            return sums
        pending = (each for part in parts for each in part["open"])
        clusters, n_rows, scores = map(np.concatenate, zip(*pending, strict=True))
        order = np.argsort(clusters, kind="stable")
        clusters, firsts = np.unique(clusters[order], return_index=True)
        n_rows, scores = (np.add.reduceat(each[order], firsts) for each in (n_rows, scores))
        whole = n_rows == self._clusters.lengths[clusters]
        sums["products"] += scores[whole].T @ scores[whole]
        return sums | {"open": [(clusters[~whole], n_rows[~whole], scores[~whole])]}

    def score_variance(self, sums: Sums) -> Array:
        """[p, p] once every block has been added. Only under a prior do the scores not sum to 0."""
        n = self.n_units
        return (sums["products"] - np.outer(sums["total"], sums["total"]) / n) * n / (n - 1)

    # That variance where any unit's score can be computed on demand, so that units are taken cluster by cluster

    @cached_property
    def _by_cluster(self) -> tuple[Array, Array]:
        """The groups' numbers in the order of their clusters, and those clusters."""
        clusters = np.concatenate(
            [self._cluster_of(rows, start)[rows.first_rows] for start, rows in self.blocks()]
        )
        order = np.argsort(clusters, kind="stable")
        return order, clusters[order]

    def variance_of_sum(
        self, scores_of: Callable[[Array], Array], weights: Array, width: int, diagonal: bool
    ) -> Array:
        """[width, width], or its diagonal, for scores whose weighted sum is 0.

        `scores_of` gives [m, width] for the numbers of m groups, and `weights` are those of all groups.
        """
        variance = np.zeros(width if diagonal else (width, width))
        for terms in self._independent_terms(scores_of, weights, max(NUMBERS_AT_ONCE // width, 1)):
            cancellation.check()
            variance += np.einsum("ij,ij->j", terms, terms) if diagonal else terms.T @ terms
        return variance * self.n_units / np.float64(self.n_units - 1)

    def _independent_terms(
        self, scores_of: Callable[[Array], Array], weights: Array, size: int
    ) -> Iterator[Array]:
        """Arrays [m, width] whose rows' products add up to the variance."""
        unfinished: Array | float = 0.0  # the sum so far of the cluster that the last piece ended in
        for first in range(0, len(weights), size):
            stop = min(first + size, len(weights))
            if self._column is None:
                own = weights[first:stop, None]
                yield scores_of(np.arange(first, stop)) * (own if self._is_sampled else np.sqrt(own))
                continue
            order, clusters = self._by_cluster
            members = order[first:stop]
            begins = np.flatnonzero(np.diff(clusters[first:stop], prepend=-1))
            sums = np.add.reduceat(scores_of(members) * weights[members, None], begins)
            sums[0] += unfinished
            goes_on = stop < len(weights) and clusters[stop] == clusters[stop - 1]
            unfinished = sums[-1] if goes_on else 0.0
            yield sums[:-1] if goes_on else sums


@lru_cache(maxsize=1)
def _cluster_counts(n: int, seed: int, replicate: int) -> Array:
    """Drawing n − 1 of n clusters keeps the variance right where they are few."""
    drawn = np.random.default_rng([seed, replicate]).integers(n, size=n - 1)
    return np.bincount(drawn, minlength=n) * (n / (n - 1))
