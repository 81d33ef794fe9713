"""The fields of a request for a structural model, and the candidates that they leave open."""

import json
from itertools import product
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field, TypeAdapter

from emserve.em.data import Rows, Transform, Variable
from emserve.em.parameters import bad_init
from emserve.errors import Decision, Notice
from emserve.families.state_space.structural.choices import (
    HARMONICS,
    harmonic_choices,
    log_choices,
    season_choices,
)
from emserve.families.state_space.structural.model import StructuralModel
from emserve.families.state_space.structural.structure import Structure
from emserve.model.selection import Candidate
from emserve.specs.base import bad_model
from emserve.specs.clock import Period, steps_in
from emserve.specs.column_selection import ColumnSelector, bad_column
from emserve.specs.fields import Count, unless_null
from emserve.specs.layout import Layout
from emserve.specs.sequences import Sequences
from emserve.tables.columns import Column, quoted

STRUCTURAL_FIELDS = ("trend", "seasons", "transforms", "harmonics")
DAMPINGS = {"level": None, "damped": 0.95, "linear": 1.0}

Seasons = Annotated[list[Period], Field(max_length=4)]
Harmonics = Annotated[Count, Field(le=100)]
_HARMONICS = TypeAdapter[Harmonics](Harmonics)
_SEASONS = TypeAdapter[Seasons](Seasons)


class StructuralFields(Sequences):
    trend: Literal["level", "damped", "linear", "auto"] | None = unless_null()
    """How the level moves: at random, or also along a trend that fades or lasts. Default: "auto"."""
    seasons: Seasons | Literal["auto"] | None = unless_null()
    """Periods such as "1d", "7d" and "1y", or numbers of steps. Default: "auto", which finds them from the clock."""
    transforms: dict[str, Transform] | Literal["auto"] | None = unless_null()
    """Column → log or log1p, for parts that multiply. Default: "auto"."""
    harmonics: Harmonics | Literal["auto"] | None = unless_null()
    """The most sine waves in a season. More follow sharper peaks, and take longer. Default: "auto", 3 or 16."""

    meaningful_when_empty = ("transforms",)

    @classmethod
    def structure_words(cls, model: dict[str, Any]) -> list[str]:
        """Such as "damped trend", "season 1y" and "log of sales"."""
        if "trend" not in model:
            return []
        words = {"auto": [], "level": ["no trend"]}.get(model["trend"], [f"{model['trend']} trend"])
        if isinstance(model.get("seasons"), list):
            words += [f"season {period}" for period in model["seasons"]]
            if model["seasons"] and isinstance(count := model.get("harmonics"), int):
                words.append("1 harmonic" if count == 1 else f"{count} harmonics")
        if isinstance(model.get("transforms"), dict):
            words += [f"{transform} of {name}" for name, transform in model["transforms"].items()]
        return words

    def named_seasons(self) -> list[Period]:
        return self.seasons if isinstance(self.seasons, list) else []

    def with_structural_defaults(self, selector: ColumnSelector, columns: list[Column]) -> Self:
        defaults = dict.fromkeys(STRUCTURAL_FIELDS, "auto")
        defaults |= _implied(selector.init, [column.name for column in columns])
        spec = self.model_copy(
            update={name: value for name, value in defaults.items() if getattr(self, name) is None}
        )
        by_name = {column.name: column for column in columns}
        for name, transform in spec.transforms.items() if isinstance(spec.transforms, dict) else ():
            if name not in by_name:
                raise bad_column(
                    name, "has a transform, but is not a column of the model", "model.transforms"
                )
            selector.check_cells(Variable(name, transform=transform), by_name[name])
        return spec

    def structural_candidates(self, layout: Layout, sample: Rows, selector: ColumnSelector) -> list[str]:
        """Each is the JSON of the fields that it settles. The simplest comes first."""
        trends = list(DAMPINGS) if self.trend == "auto" else [self.trend]
        seasons: list[Any] = [self.seasons]
        if self.seasons == "auto":
            seasons = season_choices(layout.frequency, sample, selector.table.n_rows)
        transforms: list[Any] = [self.transforms]
        if self.transforms == "auto":
            columns = [selector.column(name, "model.columns") for name in layout.names]
            is_positive = [
                0 < (c.minimum or 0) < (c.maximum or 0) and c.kind in ("measurement", "count")
                for c in columns
            ]
            transforms = [
                {layout.names[j]: "log" for j in np.flatnonzero(logs).tolist()}
                for logs in log_choices(sample, np.array(is_positive))
            ]

        def harmonics(periods: list[Period]) -> list[Any]:
            if self.harmonics != "auto":
                return [self.harmonics]
            return harmonic_choices(periods, layout.frequency, sample, selector.table.n_rows)

        return [
            json.dumps({"trend": trend, "seasons": periods, "transforms": scales, "harmonics": count})
            for scales, periods, trend in product(transforms, seasons, trends)
            for count in harmonics(periods)
            # Exponential growth that wins on the past too often runs away in the future.
            if not (scales and trend == "linear" and self.trend == "auto")
        ]

    def build_structural(self, layout: Layout) -> StructuralModel:
        assert (
            self.trend
            and isinstance(self.harmonics, int)
            and isinstance(self.seasons, list)
            and isinstance(self.transforms, dict)
        )
        periods = tuple(_steps(period, layout) for period in self.seasons)
        if len(set(periods)) < len(periods):
            raise bad_model("seasons", "Two of the seasons have the same period. Name each once.")
        structure = Structure(DAMPINGS[self.trend], periods, self.harmonics)
        return StructuralModel(layout.variables, structure, [*map(str, self.seasons)], self.transforms)

    def decisions(self, candidate: Candidate) -> list[Notice]:
        if self.trend is None or candidate.structure is None:
            return []
        chosen = json.loads(candidate.structure)
        trend = "no" if chosen["trend"] == "level" else f"a {chosen['trend']}"
        seasons = " and ".join(
            each if isinstance(each, str) else f"{each} steps" for each in chosen["seasons"]
        )
        logs = ", ".join(map(quoted, chosen["transforms"]))
        choices = {
            "trend": f"The level follows {trend} trend",
            "seasons": f"The series repeats every {seasons}" if seasons else "The model has no season",
            "transforms": f"The parts of {logs} multiply, so it is modelled as a logarithm"
            if logs
            else "Each column is modelled on its own scale",
        }
        if chosen["harmonics"] < HARMONICS:
            choices["harmonics"] = f"A season is smooth, with at most {chosen['harmonics']} sine waves"
        return [
            Decision(f"{name}_chosen", f"{choice}. Set model.{name} to choose for yourself.", f"model.{name}")
            for name, choice in choices.items()
            if getattr(self, name) == "auto"
        ]


def is_structural_init(init: dict[str, Any]) -> bool:
    return any(name.endswith("_variance") for name in init)


def _implied(init: dict[str, Any], columns: list[str]) -> dict[str, Any]:
    """What the given parameters settle. A variance means something on one scale only, so that is never left open."""
    if not init:
        return {}
    transforms = init.get("transforms", ["none"] * len(columns))
    is_list = isinstance(transforms, list) and len(transforms) == len(columns)
    if not is_list or any(each not in ("none", "log", "log1p") for each in transforms):
        raise bad_init("transforms", "must hold 'none', 'log' or 'log1p' for each column")
    implied: dict[str, Any] = {
        "transforms": {name: each for name, each in zip(columns, transforms, strict=True) if each != "none"}
    }
    if "seasons" in init:  # as in a result, which has all its parameters
        try:
            implied["seasons"] = _SEASONS.validate_python(init["seasons"])
        except ValueError:
            raise bad_init("seasons", "must be a list of periods, as model.seasons is") from None
        implied["trend"] = "level"
    try:
        implied["harmonics"] = _HARMONICS.validate_python(init.get("harmonics", HARMONICS))
    except ValueError:
        raise bad_init("harmonics", "must be a whole number from 1 to 100") from None
    if "trend_variance" in init:
        implied["trend"] = "damped"
    if "initial_trend_variance" in init:
        implied["trend"] = "linear"
    return implied


def _steps(period: str | float, layout: Layout) -> float:
    steps = steps_in(period, layout.frequency)
    if steps is None:
        detail = (
            f"The season {period} needs regular dates. Name them in time_column, or give a number of steps."
        )
        raise bad_model("seasons", detail)
    if steps < 2:
        raise bad_model(
            "seasons", f"The season {period} is {steps:.2g} of this clock's steps, and needs at least 2."
        )
    return steps
