"""Which columns of a table play which part in a model."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated

from pydantic import Field

from emserve.distributions.uniform_noise import Box
from emserve.em.data import Variable
from emserve.numerics.parallel_analysis import Eigenvalues
from emserve.specs.clock import Frequency
from emserve.tables.zones import is_utc


@dataclass(frozen=True)
class Question:
    """A variable whose levels come as yes-or-no columns."""

    columns: tuple[str, ...]
    ticked: str
    unticked: str


@dataclass(frozen=True)
class Layout:
    variables: tuple[Variable, ...]
    weight_column: str | None = None
    label_column: str | None = None
    classes: tuple[str, ...] | None = None  # the label column's levels
    unit_column: str | None = None  # tells sequences, subjects or items apart
    nested_in: str | None = None  # in a pooled model: the column of the groups within which units are named
    time_column: str | None = None
    optional: tuple[str, ...] = ()  # variables that new data may lack altogether: a regression's response
    single_sequence: bool = False
    missing_codes: dict[str, list[str]] = field(default_factory=dict)
    time_of_day_column: str | None = None  # orders the rows within the time column's days
    covariates: tuple[Variable, ...] = ()  # given and not modelled; a regression's predictor may be one too
    weight_scale: float = 1.0  # brings sampling weights to a mean of 1
    noise_box: Box | None = None  # that a noise component is spread over
    constant_in_units: tuple[str, ...] = ()  # given columns that have one value for each subject or sequence
    # Censored column → its event column's place among the covariates, and the value there that marks the event.
    events: dict[str, tuple[int, int]] = field(default_factory=dict)
    units: dict[str, str] = field(default_factory=dict)  # by column, such as % or mm; "" for dates
    dummies: dict[str, Question] = field(default_factory=dict)
    eigenvalues: Eigenvalues | None = None  # of the variables' correlations, where they chose the size
    frequency: Frequency | None = None  # of a regular clock. Without one, each row is one step
    has_dates: bool = False  # the times are dates, whether or not their cells are numbers
    time_format: str | None = None  # in which the time column's numbers write dates
    # The zones whose clock the data may follow, of which the first is in use. With none, that is UTC.
    time_zones: tuple[str, ...] = ()
    writes_offsets: bool = False  # the times were local, and so are those of replies
    # "quarter", "month" or "day" → its column, where the time column holds years.
    date_parts: dict[str, str] = field(default_factory=dict)
    # True for a group that shares loadings, whose factors' means and covariance are parameters.
    has_free_scale: bool = False
    allows_ties: bool = False  # rows of one time keep the table's order, or reverse it if its times fall
    open_codes: tuple[str, ...] = ()  # the columns whose missing codes the data settled, and not the request
    # options.fixed, while a family is built. A column that it names has arrays of its own, to be fixed as wholes.
    fixed: Annotated[frozenset[str], Field(exclude=True)] = frozenset()

    @property
    def names(self) -> list[str]:
        return [variable.name for variable in self.variables]

    @property
    def chosen_supports(self) -> frozenset[str]:
        """The columns whose values are limited by a form that the fit chose."""
        return frozenset(variable.name for variable in self.variables if variable.has_chosen_support)

    @property
    def is_regression(self) -> bool:
        """Whether only the last variable is modelled, given the others."""
        return bool(self.optional)

    @property
    def time_columns(self) -> list[str]:
        names = (self.time_column, *self.date_parts.values(), self.time_of_day_column)
        return [name for name in names if name is not None]

    @property
    def keys(self) -> list[str]:
        """The columns that group and order rows."""
        return [*self.unit_columns, *self.time_columns]

    @property
    def unit_columns(self) -> list[str]:
        """Those that together name a unit."""
        return (
            [name for name in (self.nested_in, self.unit_column) if name is not None]
            if self.unit_column
            else []
        )

    @property
    def time_zone(self) -> str | None:
        """None for UTC."""
        return self.time_zones[0] if self.time_zones and not is_utc(self.time_zones[0]) else None

    @property
    def zoned_column(self) -> str | None:
        """The one that seasons are terms of, or else that orders the rows."""
        return next((variable.name for variable in self.variables if variable.waves), self.time_column)

    def in_zones(self, zones: tuple[str, ...]) -> "Layout":
        layout = replace(self, time_zones=zones)
        zone = layout.time_zone
        return replace(
            layout,
            frequency=self.frequency and replace(self.frequency, zone=zone),
            variables=tuple(replace(v, time_zone=zone) if v.waves else v for v in self.variables),
        )

    def without_time(self) -> "Layout":
        """For rows that are taken as they come."""
        return replace(self, time_column=None, time_of_day_column=None, date_parts={}, frequency=None)

    def source_names(self, names: Iterable[str]) -> list[str]:
        return source_names(names, self.dummies)

    def covariate_places(self, names: Sequence[str]) -> list[int]:
        """Where these columns are in `covariates`, and so in the rows' covariates."""
        known = [variable.name for variable in self.covariates]
        return [known.index(name) for name in names]

    def inputs(self, training: bool) -> list[str]:
        roles = (self.weight_column, self.label_column) if training else ()
        names = [*self.names, *(variable.name for variable in self.covariates), *roles]
        return [name for name in dict.fromkeys(names) if name is not None]


def source_names(names: Iterable[str], questions: Mapping[str, Question]) -> list[str]:
    """The user's columns that these stand for: each question gives way to its dummies."""
    return [each for name in names for each in (questions[name].columns if name in questions else [name])]
