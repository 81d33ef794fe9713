"""A request that has been checked against its data, with all that a worker needs to run it."""

from functools import cached_property
from typing import Any

from pydantic import BaseModel

from emserve.errors import Notice
from emserve.families.registry import parse_model
from emserve.schemas.requests import Options
from emserve.search.family import Family
from emserve.search.selection import Candidate, Grid
from emserve.specs.base import ModelSpec
from emserve.specs.layout import Layout


class Plan(BaseModel):
    family: str
    model: dict[str, Any]
    options: Options
    columns: list[str]
    warnings: list[Notice]
    layout: Layout
    grid: Grid
    init: dict[str, Any]  # the parameters given, or copied from another fit

    @cached_property
    def spec(self) -> ModelSpec:
        return parse_model(self.model)

    def build(self, choice: Candidate) -> Family:
        return self.spec.for_candidate(choice).build(self.layout, frozenset(self.options.fixed))
