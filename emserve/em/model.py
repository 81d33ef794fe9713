"""What EM asks of a model: immutable settings and pure functions.

Parameters and statistics have a leading axis of S runs, and no run's numbers may depend on the others'.
A run that goes wrong yields NaN and never raises.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from emserve.em.acceleration.safeguard import Accelerator
from emserve.em.acceleration.squarem import Squarem
from emserve.em.axes import NUMBERED_AXES, Label, NamedArray
from emserve.em.data import Rows, Variable
from emserve.em.parameters import ParameterSpecs, export_parameters, parse_parameters
from emserve.em.prior import Prior
from emserve.errors import InvalidRequest, Notice
from emserve.numerics.arrays import Array, Parameters, Statistics, Sums, batch_size


class Cost(NamedTuple):
    """Rough figures for one run. They size the blocks and the search."""

    width: float = 0  # numbers that the E-step holds for each row
    row: float = 0  # nanoseconds of the E-step for each row
    step: float = 0  # nanoseconds of the rest of an iteration

    def plus(self, width: float = 0, row: float = 0, step: float = 0) -> "Cost":
        return Cost(self.width + width, self.row + row, self.step + step)


class Part(NamedTuple):
    """One of the models whose terms add up to a whole model's Q and log-prior."""

    model: "Parametric"
    prefix: str  # of its specs' names in the whole model
    own: Callable[[dict[str, Any]], dict[str, Any]]  # its share of the whole model's parameters or statistics

    def within(self, prefix: str, own: Callable[[dict[str, Any]], dict[str, Any]]) -> "Part":
        """As a part of a larger model, in which its whole model has that prefix and that share."""
        return Part(self.model, prefix + self.prefix, lambda arrays: self.own(own(arrays)))


class Parametric(ABC):
    """Parameters, with the M-step that estimates them: those of a whole model, or of one of its components.

    It sets `specs` and `n_components`, and implements `finalize_statistics`, `m_step` and `expected_log_density`.
    The rest have defaults.
    """

    variables: Sequence[Variable] = ()
    n_components: int
    specs: ParameterSpecs
    # The parameters that the M-step moves by a Newton step, which may overshoot.
    generalized: frozenset[str] = frozenset()
    defers_q = False  # Q is no function of the statistics, so the next pass computes it
    accelerator: Accelerator = Squarem()
    cost = Cost()
    fewest_rows = 0  # with fewer, every run without a prior is degenerate
    fewest_rows_to_rank = 0  # with fewer, a start that overfits beats the true clusters

    @property
    def n_parameters(self) -> int:
        return sum(spec.n_free for spec in self.specs.values())

    # Fitting

    def has_observations(self, rows: Rows) -> Array:
        """[n], or for items [units]: whether each counts towards the size of the data."""
        observed = np.asarray(~np.isnan(rows.values).all(axis=0))
        return observed if rows.labels is None else observed | (rows.labels >= 0)

    def n_values(self, n_cells: Array) -> float:
        """How many modelled numbers the data holds, from [d] each column's observed cells, by weight."""
        return float(n_cells.sum())

    def pack(self, rows: Rows) -> Any:
        """A block: the rows in the form that the E-step wants. Blocks are cached, so copy sparingly."""
        return rows

    @abstractmethod
    def finalize_statistics(self, parameters: Parameters, sums: Sums) -> Statistics:
        """The sufficient statistics, from the sums over all blocks of the E-step at these parameters."""

    @abstractmethod
    def m_step(self, statistics: Statistics, previous: Parameters) -> Parameters:
        """Within the constraints, with Q plus the log-prior no lower than at `previous`."""

    @abstractmethod
    def expected_log_density(self, statistics: Statistics, parameters: Parameters) -> Array:
        """[S] Q, or a component's term of it, with all constants but the Jacobian of the columns' transforms."""

    def use_prior(self, prior: Prior) -> None:
        """Called once, before the first run. Parameters with no natural prior stay flat."""
        return

    takes_prior_by_run = False  # whether `prior_constants` are all that its prior takes from the data

    def prior_constants(self) -> dict[str, Array]:
        """What `use_prior` took from the data, each [1, …]."""
        return {}

    def use_prior_constants(self, constants: dict[str, Array]) -> None:
        """After `use_prior`, for runs with data sets of their own. Each is [S, …], and serves those S runs."""
        return

    def log_prior(self, parameters: Parameters) -> Array:
        return np.zeros(batch_size(parameters))

    def project(self, parameters: Parameters) -> Parameters:
        """The nearest parameters within the constraints. Those within them stay as they are."""
        return {name: parameters[name] for name in self.specs}

    def degenerate(self, statistics: Statistics, parameters: Parameters) -> Array:
        """[S] whether the likelihood is inflated, as by a component collapsed onto a few rows."""
        return np.zeros(batch_size(parameters), dtype=bool)

    def isolated_size(self, statistics: Statistics, parameters: Parameters) -> Array:
        """[S] the size of the smallest cluster that is plainly there, but degenerate for lack of rows; or inf."""
        return np.full(batch_size(parameters), np.inf)

    # Constraints. A model without symmetries needs none of this, but it saves work: see em/constraints.

    constrained: Mapping[str, Array] = {}  # by spec: which of its numbers are fixed, or equal to others
    # The specs that are fixed as wholes. What `m_step` gives for them is ignored, but it must fit the rest around them.
    fixed: frozenset[str] = frozenset()
    counted_specs: Sequence[str] = ()  # probabilities whose term of Q is Σ `expected_counts` × log p
    variance_specs: Sequence[str] = ()  # those that `fit_variances` estimates

    def use_constraints(self, constrained: Mapping[str, Array], fixed: frozenset[str]) -> None:
        """Called once, before the first run, for the parts that a constraint involves."""
        self.constrained = constrained
        self.fixed |= fixed

    def parts(self) -> list[Part]:
        return [Part(self, "", lambda arrays: arrays)]

    def q_terms(self) -> dict[str, Array | int]:
        """By spec, and broadcast to its shape: a term for each number, from 0, which is also the default.

        `m_step` must estimate a term's numbers rightly whatever the others are, unless it is of `variance_specs`.
        """
        return {}

    def objective_by_term(self, statistics: Statistics, parameters: Parameters) -> Array:
        """[S, n] summands of Q plus the log-prior. The numbers of term t bear only on summand t modulo n."""
        return np.asarray(self.expected_log_density(statistics, parameters) + self.log_prior(parameters))[
            :, None
        ]

    quadratic_spec: str | None = (
        None  # one with a term for each row of its last axis, and no other number in those
    )

    def quadratic(self, statistics: Statistics, parameters: Parameters) -> tuple[Array, Array]:
        """The objective's exact gradient [S, terms, m] and curvature [S, terms, m, m] in `quadratic_spec`."""
        raise NotImplementedError

    covariance_spec: str | None = None  # matrices whose term of Q is −(count × log|Σ| + tr(Σ⁻¹ scatter)) / 2

    def covariance_sums(self, statistics: Statistics, parameters: Parameters) -> tuple[Array, Array]:
        """Those counts [S, K] and scatters [S, K, d, d], with the prior's."""
        raise NotImplementedError

    def expected_counts(self, statistics: Statistics, parameters: Parameters) -> Parameters:
        """For `counted_specs`, with the prior's counts."""
        return {}

    def fit_variances(self, statistics: Statistics, parameters: Parameters) -> Parameters:
        """The M-step of `variance_specs`, with all other parameters as they are."""
        return {}

    def symmetries(self, parameters: Parameters) -> list[Parameters]:
        """Changes to one run that leave the density as it is to first order, and that `n_parameters` leaves out."""
        return []

    # Memory: see em/pooling.py. Each method gives only the statistics for which the default is wrong.

    can_pool = False  # its statistics give Q at any parameters, at least to second order

    def pool_statistics(self, statistics: Statistics, earlier: Statistics) -> Statistics:
        """Of two sets of rows together. By default they add up."""
        return {}

    def convert_statistics(self, statistics: Statistics, source: Any) -> Statistics:
        """From those of `source`, which is this model with fewer levels or other quantiles. By default they stay."""
        return {}

    # What users see. These take one run: S = 1.

    warns_only_if_degenerate = False  # so that `diagnose` can be skipped for a sound run

    def diagnose(self, statistics: Statistics, parameters: Parameters) -> list[Notice]:
        """Warnings about a final result, among them the cause of any degeneracy."""
        return []

    @property
    def public_names(self) -> list[str]:
        """The keys of `export`."""
        return list(self.specs)

    def named_arrays(self) -> list[NamedArray]:
        """The axes of each array of numbers in `export`.

        By default a spec's axes run over the components where it says so, and otherwise over the columns.
        """
        arrays = []
        for name, spec in self.specs.items():
            components, columns = iter(("component", "to")), iter(("column", "other_column"))
            axes = [next(components if i in spec.component_axes else columns) for i in range(len(spec.shape))]
            arrays.append(self.named_array(name, *axes))
        return arrays

    def named_array(self, parameter: str, *axes: str, **others: Sequence[Label]) -> NamedArray:
        """The array under this key. `axes` are of components or of columns, and the `others` follow them."""
        columns = [variable.name for variable in self.variables]
        labels: dict[str, Sequence[Label]] = {
            axis: range(self.n_components) if axis in NUMBERED_AXES else columns for axis in axes
        }
        return NamedArray(parameter, labels | others, (parameter,))

    def export(self, parameters: Parameters) -> dict[str, Any]:
        return export_parameters(self.specs, parameters)

    def parse(self, given: dict[str, Any]) -> Parameters:
        """The inverse of `export`, for any subset of its own keys. Raises InvalidRequest."""
        return parse_parameters(self.specs, given)

    def component_means(self, parameters: Parameters) -> Array:
        """[K, d] each component's typical value: its centre on the family's scale, or its likeliest level, or NaN."""
        return np.full((self.n_components, len(self.variables)), np.nan)

    def tables(self, parameters: Parameters) -> list[dict[str, Any]]:
        """For the summary, each with "title", "columns" and "rows"."""
        return []


class LatentModel(Parametric):
    """A joint distribution p(x, z; θ) of the data and of latent variables. It adds `e_step` to what it implements."""

    variant: Hashable = (
        None  # tells apart candidates whose parameters have the same shapes, but not the same E-step
    )

    def prepare(self, parameters: Parameters) -> Any:
        """What `e_step` needs of the parameters, worked out once for all blocks."""
        return parameters

    @abstractmethod
    def e_step(self, prepared: Any, block: Any) -> Sums:
        """Arrays [S, …] that add up over blocks, "log_likelihood" among them. Thread-safe."""


def unsupported(action: str) -> InvalidRequest:
    return InvalidRequest("unsupported", f"This model's family cannot {action}.")
