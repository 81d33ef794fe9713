"""What the loop asks of a model family: immutable settings and pure functions.

Parameters and statistics have a leading axis of S starts, and no start's numbers may depend on the others'.
A start that goes wrong yields NaN and never raises. The methods for serving take S = 1.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import numpy as np
from scipy.optimize import linear_sum_assignment

from emserve.em.data import Rows, Variable
from emserve.em.lbfgs import GradientModel
from emserve.em.parameters import ParameterSpecs, export_parameters, parse_parameters, permute, refuse_unknown
from emserve.em.squarem import to_unconstrained
from emserve.errors import InvalidRequest, Notice
from emserve.numerics.arrays import Array, Parameters, Statistics, Sums


@dataclass(frozen=True)
class Start:
    """A start's number within its search, and the random numbers that are its own."""

    number: int
    rng: np.random.Generator


@dataclass(frozen=True)
class Forecast:
    mean: Array  # [sequences, steps, d], NaN for a categorical variable
    lower: Array
    upper: Array
    probabilities: Array | None = None  # [sequences, steps, K]
    level_probabilities: dict[str, Array] | None = None  # variable → [sequences, steps, levels]


class Family(ABC):
    # What is independent of the rest of the data. Predictions are per item for "item", otherwise per row.
    unit: ClassVar[Literal["row", "sequence", "item"]] = "row"

    variables: Sequence[Variable]
    n_components: int
    specs: ParameterSpecs
    fixed: frozenset[str]  # specs that `m_step` leaves as they are
    block_rows: int  # a power of two up to 65,536 that keeps one start's work on a block in the cache
    row_cost: float  # rough nanoseconds of `e_step` per row and start; it sizes the search
    step_cost: float = 5_000  # rough nanoseconds of the rest of an iteration, per start
    row_bytes: float = 0  # rough memory for each row of a sequence, which is held whole
    pattern_bytes: float = 0  # and for each of its patterns of missing cells
    classes: tuple[str | None, ...] | None = None  # the components' names, which then fix their order
    prune_on_small_data = False  # even on small data, so that runs which cannot win are given up there too
    unimodal = False  # one start is enough
    sample_windows = 8  # into how many pieces a long sequence may be cut for screening
    # Q is not a function of the statistics: `expected_log_joint` is then exact only at the E-step's own
    # parameters, and `e_step` also sums "deferred_q", Q of its parameters under the posterior of `source`.
    defers_q = False
    gradient_model: GradientModel | None = (
        None  # with one, probes come from quasi-Newton steps instead of SQUAREM
    )

    @property
    def n_parameters(self) -> int:
        return sum(spec.n_free for name, spec in self.specs.items() if name not in self.fixed)

    # Fitting

    def has_observations(self, rows: Rows) -> Array:
        """[n] (items: [units]) whether each counts towards n. Single rows that do not are given weight 0."""
        observed = np.asarray(~np.isnan(rows.values).all(axis=0))
        return observed if rows.labels is None else observed | (rows.labels >= 0)

    def n_values(self, n_cells: Array) -> float:
        """How many modelled numbers the data holds, from [d] each column's observed cells, by weight."""
        return float(n_cells.sum())

    def pack(self, rows: Rows) -> Any:
        """A block: the rows in the form that `e_step` wants. Blocks are cached, so copy sparingly."""
        return rows

    @abstractmethod
    def initialize(self, rows: Rows, starts: Sequence[Start]) -> Parameters:
        """Diverse starting points. Number 0 is the safest, as it may be the only one."""

    def initialize_given(self, rows: Rows, starts: Sequence[Start], given: Parameters) -> Parameters:
        """Starting points that suit a partial `init`, whose values will be laid over them."""
        return self.initialize(rows, starts)

    def split_and_merge(self, rows: Rows, optimum: Parameters, starts: Sequence[Start]) -> Parameters | None:
        """Starts that keep most of one optimum and change the rest, or None if the family has no moves."""
        return None

    def project(self, parameters: Parameters) -> Parameters:
        """The nearest parameters within the structure and the floors. Those within them stay as they are."""
        return parameters

    def prepare(self, parameters: Parameters, source: Parameters | None = None) -> Any:
        """What `e_step` needs of the parameters, worked out once for all blocks."""
        return parameters

    @abstractmethod
    def e_step(self, prepared: Any, block: Any) -> Sums:
        """The E-step: arrays [S, …] that add up over blocks, "log_likelihood" among them. Thread-safe."""

    def finalize_statistics(self, parameters: Parameters, sums: Sums) -> Statistics:
        """The sums over all blocks, in the form that the M-step and Q want."""
        return sums

    @abstractmethod
    def m_step(self, statistics: Statistics, previous: Parameters) -> Parameters:
        """The M-step: within the structure and the floors, with Q no lower than at `previous`."""

    @abstractmethod
    def expected_log_joint(self, statistics: Statistics, parameters: Parameters) -> Array:
        """Q [S], with all its constants."""

    def newton_proposal(self, statistics: Statistics, parameters: Parameters) -> Parameters:
        """Where specs that EM moves too slowly for SQUAREM are heading. They go into the probe, behind its guard."""
        return {}

    def degenerate(self, statistics: Statistics, parameters: Parameters) -> Array:
        """[S] whether the likelihood owes something to a collapse. Any sound run beats such a one."""
        return np.zeros(len(statistics["log_likelihood"]), dtype=bool)

    def diagnose(self, statistics: Statistics, parameters: Parameters) -> list[Notice]:
        """Warnings about a final result, among them the cause of any degeneracy."""
        return []

    # Naming components

    def component_order_key(self, statistics: Statistics, parameters: Parameters) -> Array | None:
        """[S, K] by which components are numbered, largest first. None for a family without classes."""
        return None

    def distances(self, parameters: Parameters, reference: Parameters) -> Array:
        """[K, K] from each of the reference's components to each of ours. It may be a partial set."""
        ours, theirs = to_unconstrained(self.specs, parameters), to_unconstrained(self.specs, reference)
        names = [name for name in reference if self.specs[name].component_axes == (0,)]
        # A component is known by its place: its weight speaks only where nothing else does.
        names = [name for name in names if name not in ("weights", "initial")] or names
        distances = np.zeros((self.n_components, self.n_components))
        for name in names:
            gaps = theirs[name][0][:, None] - ours[name][0][None]
            distances += np.nansum((gaps**2).reshape(*distances.shape, -1), axis=-1)
        return np.nan_to_num(distances)

    def canonical_rotation(self, parameters: Parameters, given: Parameters) -> Parameters:
        """The same model in the form that users see, where more than the components' order is free."""
        return parameters

    def match(self, parameters: Parameters, reference: Parameters) -> Array:
        """The order that puts the components nearest to the reference's."""
        return linear_sum_assignment(self.distances(parameters, reference))[1]

    def align(self, parameters: Parameters, reference: Parameters) -> Parameters:
        """The same model, written as nearly like the reference as its symmetries allow."""
        if self.classes is not None and None not in self.classes:
            return parameters
        return permute(self.specs, parameters, self.match(parameters, reference))

    # Parameters as users see them

    def export(self, parameters: Parameters) -> dict[str, Any]:
        return export_parameters(self.specs, parameters)

    def parse(self, given: dict[str, Any]) -> Parameters:
        """The inverse of `export`, for any subset of the parameters. Raises InvalidRequest."""
        refuse_unknown(given, self.specs)
        return parse_parameters(self.specs, given)

    def resolve_fixed(self, name: str) -> list[str]:
        """The specs behind a name in `options.fixed`."""
        return [name] if name in self.specs else []

    # Serving

    @abstractmethod
    def infer(self, parameters: Parameters, rows: Rows) -> dict[str, Array]:
        """Prediction fields [n, …], "log_density" among them. Two kinds of name are not shown to users:

        "log_marginal" is the density that `density_quantile` ranks; "carried_…" [units, …] is the state
        at each sequence's end.
        """

    def impute(self, parameters: Parameters, rows: Rows) -> Array:
        """[d, n] with each missing cell's posterior mean, or most likely level. Other cells are ignored."""
        raise unsupported("fill missing cells")

    @abstractmethod
    def sample(self, parameters: Parameters, n: int, rng: np.random.Generator) -> Rows:
        """Exactly n rows."""

    def forecast(
        self, parameters: Parameters, carried: dict[str, Array], steps: int, coverage: float
    ) -> Forecast:
        """The steps that follow each sequence's carried state."""
        raise unsupported("forecast")

    def component_means(self, parameters: Parameters) -> Array | None:
        """[K, d] each component's mean or most likely level, NaN where it has none."""
        return None

    def tables(self, parameters: Parameters) -> list[dict[str, Any]]:
        """What the summary shows beyond the components, each with "title", "columns" and "rows"."""
        return []


def unsupported(action: str) -> InvalidRequest:
    return InvalidRequest("unsupported", f"This model's family cannot {action}.")


def block_rows_for(row_width: float) -> int:
    """A block size for a kernel that holds `row_width` numbers for each row."""
    return int(2 ** np.clip(np.round(np.log2(500_000 / row_width)), 8, 15))
