"""Components put together. Their log-densities add, so Q is a sum, and each takes its own M-step."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from emserve.em.axes import NamedArray
from emserve.em.component import Accumulate, Component
from emserve.em.data import Rows
from emserve.em.many_densities import InTurn, Linear, LinearForm, ManyDensities, Summed, Terms, by_set
from emserve.em.model import Cost, Parametric, Part
from emserve.em.prior import Prior
from emserve.errors import Notice
from emserve.numerics.arrays import Array, Parameters, Statistics, Sums


class Composite(Parametric):
    def __init__(self, factors: Sequence[Component]) -> None:
        self.factors = factors
        self.n_components = factors[0].n_components
        self.specs = self._joined(lambda f: f.specs)
        self.generalized = frozenset(f.prefix + name for f in factors for name in f.generalized)
        self.defers_q = any(f.defers_q for f in factors)
        self.takes_prior_by_run = all(f.takes_prior_by_run for f in factors)
        self.can_pool = all(f.can_pool for f in factors)
        self.cost = Cost(*map(sum, zip(*(f.cost for f in factors), strict=True)))
        self.fewest_rows = max(f.fewest_rows for f in factors)
        self.fewest_rows_to_rank = max(f.fewest_rows_to_rank for f in factors)

    def _joined(self, arrays_of: Callable[[Component], dict[str, Any]]) -> dict[str, Any]:
        joined: dict[str, Any] = {}
        for f in self.factors:
            joined |= f.named(arrays_of(f))
        return joined

    def finalize_statistics(self, parameters: Parameters, sums: Sums) -> Statistics:
        statistics = self._joined(lambda f: f.finalize_statistics(f.own(parameters), f.own(sums)))
        return statistics | {"sizes": sums["sizes"]}

    def m_step(self, statistics: Statistics, previous: Parameters) -> Parameters:
        return self._joined(lambda f: f.m_step(f.own(statistics), f.own(previous)))

    def expected_log_density(self, statistics: Statistics, parameters: Parameters) -> Array:
        return reduce(
            np.add, [f.expected_log_density(f.own(statistics), f.own(parameters)) for f in self.factors]
        )

    def pool_statistics(self, statistics: Statistics, earlier: Statistics) -> Statistics:
        return self._joined(lambda f: f.pool_statistics(f.own(statistics), f.own(earlier)))

    def convert_statistics(self, statistics: Statistics, source: Any) -> Statistics:
        source_of = dict(zip(self.factors, source.factors, strict=True))
        return self._joined(lambda f: f.convert_statistics(f.own(statistics), source_of[f]))

    def parts(self) -> list[Part]:
        return [part.within(f.prefix, f.own) for f in self.factors for part in f.parts()]

    def use_prior(self, prior: Prior) -> None:
        for f in self.factors:
            f.use_prior(prior)

    def prior_constants(self) -> dict[str, Array]:
        return self._joined(lambda f: f.prior_constants())

    def use_prior_constants(self, constants: dict[str, Array]) -> None:
        for f in self.factors:
            f.use_prior_constants(f.own(constants))

    def log_prior(self, parameters: Parameters) -> Array:
        return reduce(np.add, [f.log_prior(f.own(parameters)) for f in self.factors])

    def project(self, parameters: Parameters) -> Parameters:
        return self._joined(lambda f: f.project(f.own(parameters)))

    def degenerate(self, statistics: Statistics, parameters: Parameters) -> Array:
        return reduce(
            np.logical_or, [f.degenerate(f.own(statistics), f.own(parameters)) for f in self.factors]
        )

    def isolated_size(self, statistics: Statistics, parameters: Parameters) -> Array:
        return reduce(
            np.minimum, [f.isolated_size(f.own(statistics), f.own(parameters)) for f in self.factors]
        )

    def diagnose(self, statistics: Statistics, parameters: Parameters) -> list[Notice]:
        found = (notice for f in self.factors for notice in f.diagnose(f.own(statistics), f.own(parameters)))
        return list(dict.fromkeys(found))

    @property
    def public_names(self) -> list[str]:
        return list(dict.fromkeys(name for f in self.factors for name in f.public_names))

    def named_arrays(self) -> list[NamedArray]:
        return [array for f in self.factors for array in f.named_arrays()]

    def export(self, parameters: Parameters) -> dict[str, Any]:
        return {name: value for f in self.factors for name, value in f.export(f.own(parameters)).items()}

    def parse(self, given: dict[str, Any]) -> Parameters:
        return self._joined(lambda f: f.parse(given))

    def tables(self, parameters: Parameters) -> list[dict[str, Any]]:
        return [table for f in self.factors for table in f.tables(f.own(parameters))]


class Product(Composite, Component):
    """The product of its factors' densities, which is a component again."""

    def __init__(self, factors: Sequence[Component]) -> None:
        super().__init__(factors)
        self._varying = [f for f in factors if f.varies_by_row]
        self.unimodal = all(f.unimodal for f in factors)
        self.start_smoothing = min(f.start_smoothing for f in factors)

    def pack(self, rows: Rows) -> dict[Component, Any]:
        return {f: f.pack(rows) for f in self.factors}

    def _with_constants(self, parameters: Parameters, offsets: Array) -> Array:
        for f in self.factors:
            if not f.varies_by_row:
                offsets = f.log_density(f.prepare(f.own(parameters), offsets), None)[0][..., 0]
        return offsets

    def prepare(self, parameters: Parameters, offsets: Array) -> list[Any]:
        """Factors that are the same in every row join the offsets, which the first of the others then adds."""
        offsets = self._with_constants(parameters, offsets)
        return [
            f.prepare(f.own(parameters), np.zeros(offsets.shape) if i else offsets)
            for i, f in enumerate(self._varying)
        ]

    def log_density(self, prepared: list[Any], block: dict[Component, Any]) -> tuple[Array, Accumulate]:
        total = None
        accumulators = []
        for f, own in zip(self._varying, prepared, strict=True):
            term, accumulate = f.log_density(own, block[f])
            total = term if total is None else np.add(total, term, out=total)
            accumulators.append((f, accumulate))
        assert total is not None
        return total, lambda responsibilities: {
            name: value for f, each in accumulators for name, value in f.named(each(responsibilities)).items()
        }

    def many_densities(self, rows: Rows, n_sets: int) -> ManyDensities:
        return self._summed([f.many_densities(rows, n_sets) for f in self._varying], [], rows, n_sets)

    def _summed(
        self, factors: list[ManyDensities], others: list[LinearForm], rows: Rows, n_sets: int
    ) -> ManyDensities:
        """The factors that have linear forms share one, with the constant factors and any other terms."""
        linear = {each.component: each.form for each in factors if isinstance(each, Linear)}
        forms = [*(form.within(f) for f, form in linear.items()), *others]
        if constant := [f for f in self.factors if not f.varies_by_row]:
            forms.append(LinearForm(by_set(np.ones(len(rows)), n_sets), self._constant_terms))
        if not (rest := [each for each in factors if each.component not in linear]):
            return Linear(self, LinearForm.joined(forms))
        if constant or linear:
            return Summed(self, [*rest, Linear(Product([*constant, *linear]), LinearForm.joined(forms))])
        return InTurn(self, rows, n_sets) if others else Summed(self, rest)

    def _constant_terms(self, parameters: Parameters, sets: Array) -> Terms:
        offsets = self._with_constants(parameters, np.zeros((len(sets), self.n_components)))
        return offsets[..., None], lambda totals: {"sizes": totals[..., 0]}

    def embed(self, rows: Rows) -> Array:
        return np.concatenate([f.embed(rows) for f in self.factors])

    def pooled_estimate(self) -> Parameters:
        return self._joined(lambda f: f.pooled_estimate())

    def fit_to(self, block: dict[Component, Any], responsibilities: Array) -> Parameters:
        return self._joined(lambda f: f.fit_to(block[f], responsibilities))
