"""A mixture as an emission:  f(x | k) = Σ_m w_km g(x; θ_km),  for a g with a closed-form M-step.

The component m is latent too, so the M-step is g's own on K × M classes. Parameters are [K, M, …].
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.optimize import linear_sum_assignment

from emserve.distributions.probabilities import Probabilities
from emserve.em.axes import NamedArray
from emserve.em.component import Accumulate, Component
from emserve.em.data import Rows
from emserve.em.means import in_data_units, mixed_means
from emserve.em.parameters import ParameterSpec, bad_init, parse_parameter, to_unconstrained
from emserve.em.prior import Prior
from emserve.errors import Notice
from emserve.numerics.arrays import (
    Array,
    Parameters,
    Statistics,
    Sums,
    draw,
    normalize,
    with_prefix,
    without_prefix,
)

WEIGHTS = "mixture_weights"
_INNER = "component:"


class MixtureEmission(Component):
    unimodal = False

    def __init__(self, inner: Component, m: int) -> None:
        """`inner` has K × `m` classes, state by state."""
        self.inner = inner
        self.m = m
        self.variables = inner.variables
        self.n_components = k = inner.n_components // m
        self._weights = Probabilities(WEIGHTS, "mixture_counts", (k, m))
        self.specs = self._weights.specs | {
            name: replace(spec, shape=(k, m, *spec.shape[1:])) for name, spec in inner.specs.items()
        }
        self.start_smoothing = inner.start_smoothing
        self.takes_prior_by_run = inner.takes_prior_by_run
        self.can_pool = inner.can_pool
        self.fewest_rows = inner.fewest_rows
        self.counted_specs = self._weights.counted_specs
        self.variance_specs = inner.variance_specs
        self.cost = inner.cost.plus(2 * k * m, 14 * k * m)

    def _flat(self, parameters: Parameters) -> Parameters:
        return {
            name: parameters[name].reshape(-1, *spec.shape)
            for name, spec in self.inner.specs.items()
            if name in parameters
        }

    def _nested(self, parameters: Parameters) -> Parameters:
        return {name: value.reshape(-1, *self.specs[name].shape) for name, value in parameters.items()}

    def _by_state(self, values: Array) -> Array:
        """[K × M, …] as [K, M, …]."""
        return values.reshape(self.n_components, self.m, *values.shape[1:])

    # Fitting

    def pack(self, rows: Rows) -> Any:
        return self.inner.pack(rows)

    def prepare(self, parameters: Parameters, offsets: Array) -> Any:
        offsets = self._weights.prepare(parameters, offsets[..., None])
        return self.inner.prepare(self._flat(parameters), offsets.reshape(len(offsets), -1))

    def _posterior(self, prepared: Any, block: Any) -> tuple[Array, Array, Accumulate]:
        """p(m | k, x) [S, K, M, n], log f(x | k) [S, K, n], and the rest of the inner E-step."""
        scores, accumulate = self.inner.log_density(prepared, block)
        shape = (len(scores), self.n_components, self.m, -1)
        shares = scores.reshape(-1, self.m, scores.shape[-1])
        totals, log_densities = normalize(shares)
        shares /= totals[:, None]
        return shares.reshape(shape), log_densities.reshape(*shape[:2], -1), accumulate

    def log_density(self, prepared: Any, block: Any) -> tuple[Array, Accumulate]:
        shares, log_densities, accumulate_inner = self._posterior(prepared, block)

        def accumulate(responsibilities: Array) -> Sums:
            joint = (shares * responsibilities[:, :, None]).reshape(len(shares), -1, shares.shape[-1])
            return with_prefix(_INNER, {**accumulate_inner(joint), "sizes": joint.sum(axis=-1)})

        return log_densities, accumulate

    def finalize_statistics(self, parameters: Parameters, sums: Sums) -> Statistics:
        sums = without_prefix(_INNER, sums)
        inner = self.inner.finalize_statistics(self._flat(parameters), sums) | {"sizes": sums["sizes"]}
        counts = sums["sizes"].reshape(-1, self.n_components, self.m)
        return with_prefix(_INNER, inner) | {self._weights.counts: counts}

    def pool_statistics(self, statistics: Statistics, earlier: Statistics) -> Statistics:
        inner = self.inner.pool_statistics(
            without_prefix(_INNER, statistics), without_prefix(_INNER, earlier)
        )
        return with_prefix(_INNER, inner)

    def convert_statistics(self, statistics: Statistics, source: Any) -> Statistics:
        inner = self.inner.convert_statistics(without_prefix(_INNER, statistics), source.inner)
        return with_prefix(_INNER, inner)

    def _inner_arguments(
        self, statistics: Statistics, parameters: Parameters
    ) -> tuple[Statistics, Parameters]:
        return without_prefix(_INNER, statistics), self._flat(parameters)

    def m_step(self, statistics: Statistics, previous: Parameters) -> Parameters:
        inner = self.inner.m_step(*self._inner_arguments(statistics, previous))
        return self._weights.m_step(statistics, previous) | self._nested(inner)

    def expected_log_density(self, statistics: Statistics, parameters: Parameters) -> Array:
        inner = self.inner.expected_log_density(*self._inner_arguments(statistics, parameters))
        return inner + self._weights.expected_log_density(statistics, parameters)

    def use_constraints(self, constrained: Mapping[str, Array], fixed: frozenset[str]) -> None:
        self._weights.use_constraints({}, fixed & {WEIGHTS})
        masks = {name: mask[0] for name, mask in self._flat(dict(constrained)).items()}
        self.inner.use_constraints(masks, fixed - {WEIGHTS})
        self.fewest_rows = self.inner.fewest_rows

    def q_terms(self) -> dict[str, Array | int]:
        return {
            name: self._by_state(np.broadcast_to(terms, self.inner.specs[name].shape))
            for name, terms in self.inner.q_terms().items()
        }

    def expected_counts(self, statistics: Statistics, parameters: Parameters) -> Parameters:
        return self._weights.expected_counts(statistics, parameters)

    def fit_variances(self, statistics: Statistics, parameters: Parameters) -> Parameters:
        return self._nested(self.inner.fit_variances(*self._inner_arguments(statistics, parameters)))

    def use_prior(self, prior: Prior) -> None:
        self._weights.use_prior(prior)
        self.inner.use_prior(prior)

    def prior_constants(self) -> dict[str, Array]:
        return self.inner.prior_constants()

    def use_prior_constants(self, constants: dict[str, Array]) -> None:
        self.inner.use_prior_constants(constants)

    def log_prior(self, parameters: Parameters) -> Array:
        return self.inner.log_prior(self._flat(parameters)) + self._weights.log_prior(parameters)

    def project(self, parameters: Parameters) -> Parameters:
        return self._weights.project(parameters) | self._nested(self.inner.project(self._flat(parameters)))

    def degenerate(self, statistics: Statistics, parameters: Parameters) -> Array:
        return self.inner.degenerate(*self._inner_arguments(statistics, parameters))

    def isolated_size(self, statistics: Statistics, parameters: Parameters) -> Array:
        return self.inner.isolated_size(*self._inner_arguments(statistics, parameters))

    def diagnose(self, statistics: Statistics, parameters: Parameters) -> list[Notice]:
        numbering = f" Components are numbered state by state: state k has those from {self.m} × k on."
        return [
            replace(notice, detail=notice.detail + numbering)
            for notice in self.inner.diagnose(*self._inner_arguments(statistics, parameters))
        ]

    # Starting values

    def embed(self, rows: Rows) -> Array:
        return self.inner.embed(rows)

    def pooled_estimate(self) -> Parameters:
        return self._weights.pooled_estimate() | self._nested(self.inner.pooled_estimate())

    def fit_to(self, block: Any, responsibilities: Array) -> Parameters:
        """From guesses [S, K × M, n] at the components, or [S, K, n] at the states, whose rows are dealt in turn."""
        size, n_guessed, n = responsibilities.shape
        if n_guessed == self.n_components:
            dealt = np.arange(n) % self.m == np.arange(self.m)[:, None]
            responsibilities = (responsibilities[:, :, None] * dealt).reshape(size, -1, n)
        counts = responsibilities.sum(axis=-1).reshape(size, self.n_components, self.m)
        weights = self._weights.project({WEIGHTS: counts / counts.sum(axis=-1, keepdims=True)})
        return weights | self._nested(self.inner.fit_to(block, responsibilities))

    # Label switching within a state

    def _costs(self, parameters: Parameters, reference: Parameters) -> Array:
        """[K, K, M, M] from each of the reference's components to each of ours."""
        names = [name for name in self.inner.specs if name in reference] or [WEIGHTS]
        ours, theirs = (
            to_unconstrained(self.specs, {n: each[n] for n in names}) for each in (parameters, reference)
        )
        costs = np.zeros((self.n_components, self.n_components, self.m, self.m))
        for name in names:
            gaps = theirs[name][0][:, None, :, None] - ours[name][0][None, :, None]
            costs += np.nansum((gaps**2).reshape(*costs.shape, -1), axis=-1)
        return np.nan_to_num(costs)

    def distances(self, parameters: Parameters, reference: Parameters) -> Array:
        """[K, K] between states, whatever the order of their components."""
        costs = self._costs(parameters, reference)
        return np.array([[each[linear_sum_assignment(each)].sum() for each in row] for row in costs])

    def _reordered(self, parameters: Parameters, order: Array) -> Parameters:
        return {name: parameters[name][:, np.arange(len(order))[:, None], order] for name in self.specs}

    def matched(self, parameters: Parameters, reference: Parameters) -> Parameters:
        """With each state's components in the order that puts them nearest to the reference's."""
        costs = self._costs(parameters, reference)
        order = [linear_sum_assignment(costs[k, k])[1] for k in range(self.n_components)]
        return self._reordered(parameters, np.array(order))

    def by_weight(self, parameters: Parameters) -> Parameters:
        """With each state's heaviest component first."""
        return self._reordered(parameters, np.argsort(-parameters[WEIGHTS][0], axis=-1, kind="stable"))

    # What users see

    @property
    def public_names(self) -> list[str]:
        return [WEIGHTS, *self.inner.public_names]

    def named_arrays(self) -> list[NamedArray]:
        """The inner component's axis of K × M classes becomes two."""
        weights = self.named_array(WEIGHTS, "component", subcomponent=range(self.m))
        return [weights] + [
            replace(array, axes={**weights.axes, **dict(list(array.axes.items())[1:])})
            for array in self.inner.named_arrays()
        ]

    def export(self, parameters: Parameters) -> dict[str, Any]:
        return self._weights.export(parameters) | {
            name: value and self._by_state(np.array(value)).tolist()
            for name, value in self.inner.export(self._flat(parameters)).items()
        }

    def parse(self, given: dict[str, Any]) -> Parameters:
        weights = self._weights.parse(given)
        if any((each <= 0).any() for each in weights.values()):
            raise bad_init(WEIGHTS, "must be positive: a component of weight 0 could never gain a row")
        shapes = {name: np.shape(value) for name, value in self.export(self.pooled_estimate()).items()}
        d = len(self.variables)
        flat = {}
        for name in self.inner.public_names:
            if given.get(name) is not None:
                # A matrix that the structure does not export may still be given.
                spec = ParameterSpec(shapes[name] or (self.n_components, self.m, d, d), "real", 0)
                flat[name] = parse_parameter(name, spec, given[name]).reshape(-1, *spec.shape[2:]).tolist()
        return weights | self._nested(self.inner.parse(flat))

    def _mixed(self, parameters: Parameters, values: Array) -> Array:
        """[K, n] each state's average of values [K × M, n]."""
        return np.vecmat(parameters[WEIGHTS][0], self._by_state(values))

    def component_means(self, parameters: Parameters) -> Array:
        return self._mixed(parameters, self.inner.component_means(self._flat(parameters)))

    def class_means(self, parameters: Parameters) -> Array:
        means = self._by_state(self.inner.class_means(self._flat(parameters)))
        states = zip(means, parameters[WEIGHTS][0], strict=True)
        return np.stack([mixed_means(self.variables, own, weights[:, None])[:, 0] for own, weights in states])

    def tables(self, parameters: Parameters) -> list[dict[str, Any]]:
        means = self._by_state(in_data_units(self.variables, self.inner.class_means(self._flat(parameters))))
        rows = [
            [str(k), str(m), float(weight), *means[k, m].tolist()]
            for (k, m), weight in np.ndenumerate(parameters[WEIGHTS][0])
        ]
        columns = ["state", "component", "weight", *(variable.name for variable in self.variables)]
        return [{"title": "Each state's components, with their means", "columns": columns, "rows": rows}]

    # Predictions

    def shares(self, parameters: Parameters, block: Any) -> Array:
        """[K, M, n] each component's probability, given the state and the row."""
        return self._posterior(self.prepare(parameters, np.zeros((1, self.n_components))), block)[0][0]

    def impute(self, parameters: Parameters, block: Any, probabilities: Array) -> Array:
        joint = self.shares(parameters, block) * probabilities[:, None]
        return self.inner.impute(self._flat(parameters), block, joint.reshape(-1, joint.shape[-1]))

    def cell_centres(self, parameters: Parameters, block: Any, classes: Array) -> Array:
        """Those of the state's likeliest component."""
        likeliest = self.shares(parameters, block).argmax(axis=1)[classes, np.arange(len(classes))]
        return self.inner.cell_centres(self._flat(parameters), block, classes * self.m + likeliest)

    def sample(self, parameters: Parameters, components: Array, rng: np.random.Generator) -> Array:
        drawn = components * self.m + draw(parameters[WEIGHTS][0, components], rng)
        return self.inner.sample(self._flat(parameters), drawn, rng)

    def draw_missing(
        self, parameters: Parameters, rows: Rows, components: Array, rng: np.random.Generator
    ) -> Array:
        shares = self.shares(parameters, self.pack(rows))[components, :, np.arange(len(rows))]
        drawn = components * self.m + draw(shares, rng)
        return self.inner.draw_missing(self._flat(parameters), rows, drawn, rng)

    def cdf(self, parameters: Parameters, column: int, values: Array) -> Array:
        return self._mixed(parameters, self.inner.cdf(self._flat(parameters), column, values))
