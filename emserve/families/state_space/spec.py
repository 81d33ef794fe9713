import json
from dataclasses import replace
from typing import Any, ClassVar, Literal, Self

import numpy as np

from emserve.em.data import Rows
from emserve.families.state_space.initialization import forecast_errors
from emserve.families.state_space.model import StateSpaceModel
from emserve.families.state_space.structural.fields import (
    STRUCTURAL_FIELDS,
    StructuralFields,
    is_structural_init,
)
from emserve.model.family import Family
from emserve.model.selection import Candidate
from emserve.specs.base import Sizes, bad_model
from emserve.specs.column_selection import ColumnSelector
from emserve.specs.examples import example_data
from emserve.specs.fields import unless_null
from emserve.specs.kinds import require_numeric
from emserve.specs.layout import Layout

MOST_AUTOMATIC = 6
VALUES_PER_PARAMETER = 5  # the fewest with which "auto" tries a larger state
# Shares of a column's spread and of its level, below which an error is rounding.
LEAST_ERRORS = (1e-6, 1e-10)


class StateSpace(StructuralFields):
    """Trends, seasons, smoothing, gaps and forecasts: a hidden state moves linearly, with noise."""

    family: Literal["state_space"]
    n_components: Sizes | None = unless_null()  # type: ignore[assignment]
    """The size of an unrestricted state, a list or "auto". Default: a structural model instead."""

    title = "State space"
    component_noun = "state dimension"
    groups_share_layout: ClassVar[bool] = False  # each series has its own clock, seasons and scale

    @property
    def is_structural(self) -> bool:
        """Once it is resolved."""
        return self.trend is not None

    @classmethod
    def example_request(cls) -> dict[str, Any]:
        return {
            "data": example_data("faithful.csv", ["waiting"], every=3),
            "model": {"family": "state_space"},
        }

    def resolve(self, selector: ColumnSelector) -> tuple[Self, Layout]:
        layout = self.claim_roles(selector)
        columns = selector.choose(self.columns, require_numeric)
        named = [name for name in STRUCTURAL_FIELDS if getattr(self, name) is not None]
        has_matrices = bool(selector.init) and not is_structural_init(selector.init)
        is_structural = self.n_components is None and not has_matrices
        # The model has no intercept, so centring would change it.
        variables = tuple(
            selector.numeric(each, centred=False, may_be_constant=is_structural) for each in columns
        )
        layout = replace(layout, variables=variables)
        if is_structural:
            if layout.frequency:
                layout = replace(layout, frequency=replace(layout.frequency, shares_steps=True))
            return self.with_structural_defaults(selector, columns).resolved(
                selector, layout, n_components=None
            )
        if named:
            other = "options.init with its matrices" if self.n_components is None else "n_components"
            detail = f"{named[0]} is for structural models, and {other} asks for the unrestricted one. Leave one out."
            raise bad_model(named[0], detail)
        size = self.n_components or self.implied_size(selector.init) or "auto"
        return self.model_copy(update={"n_components": size}).resolved(selector, layout)

    def resolve_from_sample(self, layout: Layout, sample: Rows, selector: ColumnSelector) -> Layout:
        """A column's scale becomes the error of a one-step forecast: its spread says little of a trend's noise."""
        if self.is_structural:
            return layout
        d = len(layout.variables)
        n_rows = selector.table.n_rows
        if n_rows <= d:
            detail = f"{n_rows} rows cannot estimate the noise covariance of {d} columns. Use fewer columns."
            raise bad_model("columns", detail)
        variables = tuple(
            replace(v, scale=max(error, LEAST_ERRORS[0] * v.scale, LEAST_ERRORS[1] * abs(v.mean)))
            if error >= 0
            else v
            for v, error in zip(layout.variables, forecast_errors(sample).tolist(), strict=True)
        )
        return replace(layout, variables=variables)

    def implied_size(self, init: dict[str, Any]) -> int | None:
        if self.is_structural:
            return None
        matrix = init.get("observation_matrix")
        if isinstance(matrix, list) and matrix and isinstance(matrix[0], list):
            return len(matrix[0])
        return super().implied_size(
            {name: value for name, value in init.items() if not name.startswith("observation")}
        )

    def sizes(self, layout: Layout) -> list[int] | None:
        return [1] if self.is_structural else super().sizes(layout)

    def structures(
        self, layout: Layout, sample: Rows, selector: ColumnSelector
    ) -> tuple[list[Any], list[Any], bool]:
        if not self.is_structural:
            return super().structures(layout, sample, selector)
        candidates = self.structural_candidates(layout, sample, selector)
        return candidates, candidates, False

    def for_candidate(self, candidate: Candidate) -> Self:
        if candidate.structure is None:
            return super().for_candidate(candidate)
        return self.model_copy(update=json.loads(candidate.structure))

    def most_automatic(self, layout: Layout, sample: Rows) -> int:
        if self.is_structural:
            return 1
        n_values = int(np.count_nonzero(~np.isnan(sample.values)))
        counts = [
            StateSpaceModel(layout.variables, k, layout.single_sequence).n_parameters
            for k in range(2, MOST_AUTOMATIC + 1)
        ]
        return 1 + sum(count * VALUES_PER_PARAMETER <= n_values for count in counts)

    def bootstrap_unsupported_reason(self, layout: Layout, fixed: frozenset[str]) -> str | None:
        if self.is_structural:
            return None
        seen_whole = max(self.sizes(layout) or [MOST_AUTOMATIC]) <= len(layout.variables)
        if "observation_matrix" in fixed and (seen_whole or "transition_matrix" in fixed):
            return None
        return (
            "the state's basis is free, so the parameters have no one value. Fix observation_matrix, and "
            "transition_matrix too if the state has more entries than there are columns"
        )

    def build(self, layout: Layout) -> Family:
        if self.is_structural:
            return self.build_structural(layout)
        return StateSpaceModel(layout.variables, self.k, layout.single_sequence)
