"""What every request body shares."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a number, not true or false")
    return value


Count = Annotated[int, Field(ge=1, le=2**31 - 1), BeforeValidator(_not_boolean)]
Seed = Annotated[int, Field(ge=0, le=2**53), BeforeValidator(_not_boolean)]
Names = Annotated[list[str], Field(fail_fast=True)]


class Body(BaseModel):
    """Unknown fields are refused, so that a typing error never passes as a default."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)


def unless_null() -> Any:
    """A field that only some models have, so `result.model` leaves it out for the others."""
    return Field(None, exclude_if=lambda value: value is None)
