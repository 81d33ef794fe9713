"""`model.constraints`: rows of the estimates table that are fixed, or equal to each other."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, StrictInt, model_serializer, model_validator
from pydantic_core.core_schema import SerializerFunctionWrapHandler

from emserve.em.axes import AXES
from emserve.em.constraints.selection import Constraint
from emserve.model.factor_scale import MEANS
from emserve.specs.fields import Body


def _as_name(value: Any) -> Any:
    """Levels and groups are strings, even where they look like numbers."""
    if isinstance(value, bool):
        return str(value).lower()
    return str(value) if isinstance(value, int) else value


_Name = Annotated[str, BeforeValidator(_as_name)]
_Number = Annotated[StrictInt, Field(ge=0)]
_Axis = Literal[AXES]  # type: ignore[valid-type]
_Names = _Name | Annotated[list[_Name], Field(min_length=1, fail_fast=True)] | None
_Numbers = _Number | Annotated[list[_Number], Field(min_length=1, fail_fast=True)] | None


class ConstraintSpec(Body):
    """Selects rows of the estimates table by `parameter` and any axes, each with one label or a list."""

    parameter: str
    group: _Names = None
    component: _Numbers = None
    to: _Numbers = None
    subcomponent: _Numbers = None
    column: _Names = None
    other_column: _Names = None
    rater: _Names = None
    level: _Names = None
    term: _Names = None
    other_term: _Names = None
    factor: _Names = None
    other_factor: _Names = None
    value: Annotated[float, Field(strict=True, ge=-1e100, le=1e100)] | None = None
    """Fixes the selected rows."""
    equal_across: _Axis | Annotated[list[_Axis], Field(min_length=1, fail_fast=True)] | None = None
    """Selected rows that differ only on these axes become equal."""

    @model_validator(mode="after")
    def _fixes_or_equates(self) -> Self:
        if (self.value is None) == (self.equal_across is None):
            raise ValueError("a constraint has either a value or equal_across")
        return self

    @model_serializer(mode="wrap")
    def _without_nulls(self, serialize: SerializerFunctionWrapHandler):  # type: ignore[no-untyped-def]
        """With a return type, the API's schema would lose the fields."""
        return {name: value for name, value in serialize(self).items() if value is not None}

    @property
    def involves_groups(self) -> bool:
        return self.group is not None or "group" in _listed(self.equal_across) or self.parameter == MEANS

    def within(self, group: str | None) -> Self | None:
        """What it says of that group's model alone, or with None of the pooled model. None if it says nothing."""
        across = [axis for axis in _listed(self.equal_across) if axis not in ("group", None)]
        if group is None and self.parameter == MEANS:  # the pooled model's factors have no means
            return None
        if not self.involves_groups:
            return self
        if (self.group is not None and group not in _listed(self.group)) or (
            self.value is None and not across
        ):
            return None
        return self.model_copy(update={"group": None, "equal_across": across or None})

    def constraint(self, number: int) -> Constraint:
        labels = {axis: _listed(getattr(self, axis)) for axis in AXES if getattr(self, axis) is not None}
        across = [] if self.equal_across is None else _listed(self.equal_across)
        return Constraint(self.parameter, labels, self.value, across, f"model.constraints[{number}]")


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
