"""A request that has been checked against its data, with all that a worker needs to run it."""

from dataclasses import replace
from functools import cached_property
from typing import Any

from pydantic import BaseModel

from emserve.blocks.dependence import Dependence
from emserve.documents.profile import Profile
from emserve.em.convergence import EMOptions
from emserve.errors import Decision, Notice
from emserve.families.registry import parse_model
from emserve.fitting.groups.planning import FEW_GROUPS, POOLED_SIZES, POOLED_TOL
from emserve.fitting.updates.retained import Retained
from emserve.model.family import Family
from emserve.model.selection import Candidate, Grid
from emserve.schemas.requests import Options
from emserve.search.context import SearchOptions
from emserve.specs.base import ChoosesDependence, ModelSpec
from emserve.specs.forms import OpenColumn
from emserve.specs.joint import is_joint
from emserve.specs.layout import Layout
from emserve.tables.table import SAMPLE_ROWS


class Plan(BaseModel):
    family: str
    model: dict[str, Any]
    options: Options
    columns: list[str]
    warnings: list[Decision | Notice]
    layout: Layout
    profile: Profile  # of the training columns
    grid: Grid
    dependence: Dependence | None = None  # among rows that the family takes for independent
    init: dict[str, Any]  # the parameters given, or copied from another fit
    open_columns: dict[str, OpenColumn] = {}  # until fitting/forms has chosen, they have their plainest forms
    is_noise_open: bool = False  # fitting/forms has yet to choose whether the model has a noise component
    has_default_family: bool = False  # the request named none
    has_default_tol: bool = False  # likewise
    # The fields that the request named, and those that came with a default family. None in a refit or an older fit.
    requested_model: dict[str, Any] | None = None
    class_names: list[str | None] | None = None  # of that other fit
    n_groups: int = 0  # with any, the other fields are the pooled model's
    # In a refit: each earlier group's "model" and "parameters", and the fields that a group settles for itself.
    group_starts: dict[str, dict[str, Any]] | None = None
    group_choices: dict[str, Any] = {}
    retained: Retained | None = None  # in an update
    part_hashes: list[str] = []  # the content hashes of the table's parts
    reference: dict[str, Any] = {}  # parameters whose components a group's are numbered to match
    seconds: float | None = None  # an estimate of the computing time
    content_hash: str | None = None  # of the stored data set, which may be deleted before the fit
    causes_for_prior: tuple[Notice, ...] = ()  # known before any search

    @cached_property
    def spec(self) -> ModelSpec:
        return parse_model(self.model)

    @property
    def is_dependence_open(self) -> bool:
        return isinstance(self.spec, ChoosesDependence) and self.spec.is_dependence_open and not self.init

    @property
    def needs_pilot(self) -> bool:
        return bool(self.open_columns) or self.is_noise_open or self.is_dependence_open

    @cached_property
    def search_options(self) -> SearchOptions:
        options = self.options
        em = EMOptions(options.max_iter, options.tol, options.accelerate)
        asked = SearchOptions(
            self.grid, em, options.criterion, options.seed, options.n_starts, self.init, self.reference
        )
        if self.n_groups <= FEW_GROUPS or is_joint(self.spec):
            return asked
        # A large fleet's pooled model only stands in for groups without their own. Many groups taken as one
        # population have no clear clusters, so "auto" would go on adding components for far longer than all the
        # groups take. And EM can take a thousand passes to gain what no prediction would show.
        if self.grid.auto_sizes and len(self.grid.sizes) > POOLED_SIZES:
            asked = replace(
                asked, grid=replace(self.grid, sizes=self.grid.sizes[:POOLED_SIZES], larger_possible=False)
            )
        if self.profile.n <= SAMPLE_ROWS:
            return asked
        return replace(asked, compares_listed=False, slow_tol=POOLED_TOL if self.has_default_tol else 0.0)

    @property
    def field_values(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in Plan.model_fields}

    def changed(self, **changes: Any) -> "Plan":
        """A copy with other values in these fields. `model_copy` would keep what was cached from the old ones."""
        return Plan(**self.field_values | changes)

    def build(self, candidate: Candidate) -> Family:
        return self.spec.for_candidate(candidate).build_constrained(
            self.layout, frozenset(self.options.fixed)
        )
