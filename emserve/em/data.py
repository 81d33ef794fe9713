"""Encoded data: columns and rows as numbers."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any, Literal, NamedTuple

import numpy as np

from emserve.numerics.arrays import Array

Transform = Literal["log", "log1p"]
Domain = Literal["real", "positive", "nonnegative", "count", "binary"]


class Unit(StrEnum):
    """What is independent of the rest of the data."""

    ROW = "row"
    SEQUENCE = "sequence"
    SUBJECT = "subject"
    ITEM = "item"

    @property
    def is_grouped(self) -> bool:
        """A unit has several rows."""
        return self is not Unit.ROW

    @property
    def is_ordered(self) -> bool:
        """A unit's rows follow each other in time, and later rows can carry on from them."""
        return self is Unit.SEQUENCE

    @property
    def shares_class(self) -> bool:
        """All the rows of a unit are in one class, so the criteria's n counts units."""
        return self in (Unit.SUBJECT, Unit.ITEM)

    @property
    def predicts_units(self) -> bool:
        """A prediction is of a whole unit, and not of each row."""
        return self is Unit.ITEM


class Interval(NamedTuple):
    """A rounded cell x stands for the values from x − below to x − below + width."""

    width: float
    below: float
    origin: float  # cells are this plus a multiple of the width


@dataclass(frozen=True)
class Wave:
    """A regression's term for a season."""

    name: str
    period: float  # in the units of the time that it is a function of
    is_sine: bool

    def at(self, times: Array) -> Array:
        angles = 2 * np.pi * (times % self.period / self.period)
        return np.sin(angles) if self.is_sine else np.cos(angles)


@dataclass(frozen=True)
class Variable:
    """One column, modelled or given. Its cells reach a family transformed and less `centre`, or as level numbers."""

    name: str
    levels: tuple[str, ...] | None = None
    domain: Domain = "real"
    transform: Transform | None = None
    centre: float = 0.0
    mean: float = 0.0  # of the cells as the family sees them
    scale: float = 1.0  # their standard deviation
    step: float = 0.0  # in which they were recorded
    missing_share: float = 0.0
    degree: int = 1  # of its polynomial, as a predictor or a covariate
    interacts_with: tuple[str, ...] = ()  # columns whose products with it are terms, wherever both are given
    is_exposure: bool = False  # its logarithm is an offset, and it has no term
    quantiles: tuple[float, ...] = ()  # cells from the least to the greatest, if its distribution wants them
    package: str | None = None  # that provides its distribution, if that is a plug-in
    labels: tuple[tuple[str, str], ...] = ()  # (code, label): a cell may hold either
    has_words: bool = False  # its cells were ordered words, and its `labels` give their numbers
    may_be_censored: bool = False  # a duration. One that is censored at 0 says nothing, so it may be missing
    date_format: str | None = None  # "date", or how numbers write dates. Its values are days since 1970
    waves: tuple[Wave, ...] = ()  # its seasons' terms, as a predictor
    time_zone: str | None = None  # on whose clock a date with seasons counts its days
    has_slope: bool = True  # false for a time that only serves seasons
    is_constant: bool = False  # in training. Its `step` and `scale` are then the least change that counts
    is_key: bool = False  # its levels name units, so they match only as they are spelled
    # The fit chose the form that limits its values. So a cell outside them is not refused, and reads as missing.
    has_chosen_support: bool = False
    # A column with one of these two reaches a family as it is. Its `inner` has the transform, the centre and the scale
    # of the cells that are no point mass, or of the quantity before rounding.
    point_masses: tuple[float, ...] = ()
    interval: Interval | None = None
    inner: "Variable | None" = None

    @property
    def floor(self) -> float:
        """The variance of rounding to the step: no component can be known to be tighter."""
        return max(self.step, 1e-14 * self.scale) ** 2 / 12

    def encode(self, values: Array) -> Array:
        """From the data's own units. A value that is too low for the transform becomes −inf."""
        if self.transform is None:
            return values - self.centre
        with np.errstate(divide="ignore"):
            if self.transform == "log":
                return np.log(np.maximum(values, 0)) - self.centre
            return np.log1p(np.maximum(values, -1)) - self.centre

    def restore(self, values: Array) -> Array:
        """Back to the data's own units."""
        values = values + self.centre
        if self.transform is None:
            return values
        return np.exp(values) if self.transform == "log" else np.expm1(values)


@dataclass(frozen=True)
class Rows:
    """Whole independent units: single rows, or runs of rows (sequences, subjects, items) where `lengths` is set."""

    values: Array  # [d, n], NaN where missing
    weights: Array  # [n], the same throughout a unit
    labels: Array | None = None  # [n] known components, −1 where unknown
    log_jacobian: Array | None = None  # [n] of the transforms
    lengths: Array | None = None  # [units]
    # The states that sequences carry on from, as `Family.infer` gave them: [units, …], NaN for a new sequence.
    # Training sequences have none.
    carried: dict[str, Array] = field(default_factory=dict)
    covariates: Array | None = None  # [c, n] cells that are given and not modelled, NaN where missing

    def __len__(self) -> int:
        return len(self.weights)

    @property
    def first_rows(self) -> Array:
        return np.arange(len(self)) if self.lengths is None else np.cumsum(self.lengths) - self.lengths

    def prediction_weights(self, unit: Unit) -> Array:
        """The weight of each thing that is predicted: [n], or for items [units]."""
        return self.weights[self.first_rows] if unit.predicts_units else self.weights

    def counted(self, unit: Unit, informative: Array) -> Array:
        """What each prediction adds to n, given which of them are informative. A subject's rows share its weight."""
        weights = self.prediction_weights(unit) * informative
        if unit is not Unit.SUBJECT or self.lengths is None:
            return weights
        n_rows = np.add.reduceat(informative, self.first_rows, dtype=int)
        return weights / np.maximum(n_rows, 1).repeat(self.lengths)

    def select(self, rows: Array | slice, lengths: Array | None = None) -> "Rows":
        return Rows(
            self.values[:, rows],
            self.weights[rows],
            None if self.labels is None else self.labels[rows],
            None if self.log_jacobian is None else self.log_jacobian[rows],
            lengths,
            covariates=None if self.covariates is None else self.covariates[:, rows],
        )

    def excerpt(self, rows: Array) -> "Rows":
        """These rows, in ascending order. In sequences, each unbroken run of them becomes a sequence."""
        if self.lengths is None:
            return self.select(rows)
        begins = np.flatnonzero((np.diff(rows, prepend=-2) > 1) | np.isin(rows, self.first_rows))
        return self.select(rows, np.diff(begins, append=len(rows)))

    @classmethod
    def joined(cls, pieces: Sequence["Rows"]) -> "Rows":
        columns = {
            name: [getattr(rows, name) for rows in pieces] for name in vars(pieces[0]) if name != "carried"
        }
        found: dict[str, Any] = {
            name: np.concatenate(each, axis=-1) for name, each in columns.items() if each[0] is not None
        }
        return cls(**found)

    def resampled(self, rng: np.random.Generator) -> "Rows":
        """A bootstrap replicate. Poisson counts need no knowledge of the other blocks."""
        counts = rng.poisson(self.weights[self.first_rows]).astype(float)
        return replace(self, weights=counts if self.lengths is None else np.repeat(counts, self.lengths))
