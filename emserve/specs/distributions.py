"""The fields that give each column its form: `distributions`, `point_masses`, `steps` and `rounding`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field

from emserve.distributions.gaussian.covariance_structures import Structure
from emserve.distributions.independent import Independent
from emserve.distributions.point_masses import PointMasses, without_point_masses
from emserve.distributions.registry import BUILT_IN, find_kind
from emserve.em.component import Component
from emserve.em.data import Variable
from emserve.em.parameters import bad_init
from emserve.specs import suitable_forms
from emserve.specs.column_selection import ColumnSelector, bad_column, is_constant
from emserve.specs.forms import Form, Rounding, in_form, quantiles_of
from emserve.specs.kinds import NUMERIC, levels_in_order, require_categories, require_numeric
from emserve.specs.layout import Layout
from emserve.specs.suitable_forms import Cells
from emserve.specs.transforms import Transforms
from emserve.tables.columns import Column
from emserve.tables.kinds.categories import are_numbers
from emserve.tables.kinds.rules import MAX_COUNT_MEAN, MAX_RATINGS

# Installed plug-ins add names to ours.
DistributionName = (
    Literal[
        "categorical",
        "ordinal",
        "gaussian",
        "poisson",
        "exponential",
        "gamma",
        "lognormal",
        "weibull",
        "student_t",
        "negative_binomial",
        "zero_inflated_poisson",
        "zero_inflated_lognormal",
    ]
    | Annotated[str, Field(max_length=100)]
)
Masses = Annotated[list[float], Field(min_length=1, max_length=20, fail_fast=True)]
FORM_FIELDS = ("distributions", "point_masses", "steps", "rounding")
DENSITIES = ("gaussian", "student_t", "lognormal", "gamma", "weibull", "exponential")
DURATIONS = ("lognormal", "weibull", "exponential")


class Distributions(Transforms):
    distributions: DistributionName | dict[str, DistributionName] | None = None
    """One for all columns, or column → distribution. Default: chosen by the criterion, among those that suit the
    column's kind."""
    point_masses: dict[str, Masses] | None = None
    """Column → values that have a probability of their own, beside the density of its other cells. Default: those
    that far more rows share than any other, unless the request names both the columns and the distribution."""
    steps: dict[str, Annotated[float, Field(gt=0)]] | None = None
    """Column → the width of the interval that a cell stands for. Default: where cells are coarse, unless the request
    names both the columns and the distribution."""
    rounding: dict[str, Rounding] = {}
    """Column with a step → how its values were rounded. Default: chosen by the criterion for a lognormal, weibull or
    exponential column, and otherwise "nearest"."""

    def implied_size(self, init: dict[str, Any]) -> int | None:
        fields = (
            value
            for entry in _given_columns(init).values()
            for name, value in entry.items()
            if name != "levels"
        )
        sizes = (len(value) for value in fields if isinstance(value, list) and value)
        return super().implied_size(init) or next(sizes, None)

    def _asked(self, column: Column, init: dict[str, Any]) -> str | None:
        """The distribution that the request gives the column."""
        if isinstance(self.distributions, str):
            return self.distributions
        given = _given_columns(init).get(column.name, {}) if init else {}
        kind = (self.distributions or {}).get(column.name) or given.get("type")
        is_gaussian = column.name in self.named_transforms or column.name in (self.steps or {})
        return kind or ("gaussian" if is_gaussian else None)

    def choose_columns(self, selector: ColumnSelector) -> list[Column]:
        """Claim the roles first."""
        named = self.distributions or {}
        for kind in [named] if isinstance(named, str) else named.values():
            find_kind(kind)  # a misspelt name is refused before any column is

        def exclusion_reason(column: Column) -> str | None:
            kind = self._asked(column, selector.init)
            if kind and not isinstance(self.distributions, str):
                return None
            has_levels = find_kind(kind or plain_distribution(column, column.name in self.kinds)).has_levels
            return require_categories(column) if has_levels else require_numeric(column)

        is_open = not isinstance(named, str) or (named == "categorical" and self.columns is None)
        columns = selector.choose(self.columns, exclusion_reason, joins_dummies=is_open)
        names = {column.name for column in columns}
        for field in FORM_FIELDS:
            for name in setting.keys() - names if isinstance(setting := getattr(self, field), dict) else ():
                problem = f"is in model.{field}, but is not a column of the model. List it in model.columns"
                raise bad_column(name, problem, f"model.{field}")
        return columns

    def choose_distributions(
        self, selector: ColumnSelector, joins_gaussians: bool = False
    ) -> tuple[tuple[Variable, ...], dict[str, Any]]:
        """The variables, and the fields to pass to `resolved`. An open column gets its plainest form for now.

        With `joins_gaussians`, the columns are correlated only as long as all are Gaussian.
        """
        columns = self.choose_columns(selector)
        log_as_transform = self.transforms == "auto" or (joins_gaussians and len(columns) > 1)
        forms = {column.name: self._plainest_form(selector, column, log_as_transform) for column in columns}
        for name in self.named_transforms:
            if name not in forms or forms[name].distribution != "gaussian":
                problem = "has a transform, but is not a Gaussian column of the model"
                raise bad_column(name, problem, "model.transforms")
        given = _given_columns(selector.init)
        variables = tuple(
            _variable(selector, column, forms[column.name], given.get(column.name, {}).get("levels") or [])
            for column in columns
        )
        return variables, _as_fields(forms)

    def _form_of(self, name: str, distribution: str) -> Form:
        """As far as the fields name it."""
        masses = tuple(dict.fromkeys((self.point_masses or {}).get(name, ())))
        step = (self.steps or {}).get(name)
        return Form(
            distribution, self.named_transforms.get(name), masses, step, self.rounding.get(name, "nearest")
        )

    def _plainest_form(self, selector: ColumnSelector, column: Column, log_as_transform: bool) -> Form:
        """Any others that suit the column are offered to the fit."""
        asked = self._asked(column, selector.init)
        has_masses = column.name in (self.point_masses or {})
        usual = "gaussian" if has_masses else plain_distribution(column, column.name in self.kinds)
        form = self._form_of(column.name, asked or usual)
        _check_form(selector, column, form, column.name in self.rounding)
        if is_constant(column) and (form.point_masses or form.step):
            return Form("gaussian")  # a group's, which has no other cells to spread a density over
        if selector.init or is_constant(column):
            return form
        if column.type not in NUMERIC or find_kind(form.distribution).has_levels:
            if not asked and column.kind == "ordinal" and len(column.levels or ()) > 2:
                suitable_forms.offer_levels(selector, column)
            if asked or column.kind != "count" or column.type not in NUMERIC:
                return form
        cells = Cells(selector, column)
        if asked:
            forms = self._forms_of_named(cells, form)
        elif column.name in selector.durations or column.kind not in ("count", "measurement"):
            forms = [form]
        elif column.kind == "count" and not has_masses and _holds_counts(column):
            forms = suitable_forms.count_forms(cells, log_as_transform)
        else:
            masses = cells.point_masses if self.point_masses is None else form.point_masses
            forms = suitable_forms.measurement_forms(
                cells, masses, log_as_transform, self.point_masses is None, self.steps is None
            )
        if forms != [form]:
            cells.offer(forms)
        return forms[0]

    def _forms_of_named(self, cells: Cells, form: Form) -> list[Form]:
        """What a column with a named distribution still leaves open."""
        name = cells.column.name
        may_choose = (
            self.columns is None and form.distribution in DENSITIES and not (form.step or form.point_masses)
        )
        if form.distribution in DURATIONS:
            if form.step and name not in self.rounding:
                return suitable_forms.rounded_forms(cells, form, form.step)
            if may_choose and self.steps is None and cells.has_coarse_start and not cells.point_masses:
                return suitable_forms.rounded_forms(cells, form, cells.step)
        may_have_masses = self.point_masses is None and name not in cells.selector.durations
        if may_choose and may_have_masses and (masses := cells.point_masses):
            needs_positive = form.transform or find_kind(form.distribution).domain != "real"
            if not needs_positive or cells.least_beside(masses) > 0:
                form = replace(form, point_masses=masses)
        if form.distribution == "gaussian" and self.transforms == "auto" and not form.step:
            return suitable_forms.scale_forms(cells, form.point_masses)
        return [form]

    def with_forms(self, forms: dict[str, Form]) -> Self:
        if not isinstance(self.distributions, dict):
            return super().with_forms(forms)
        whole = {name: self._form_of(name, kind) for name, kind in self.distributions.items()} | forms
        fields = _as_fields(whole)
        # A class that is nearly always at a point mass has too few other cells for maximum likelihood.
        if self.prior == "auto" and self.n_components != 1 and any(form.masses for form in forms.values()):
            fields["prior"] = "weak"
        return super().with_forms(forms).model_copy(update=fields)

    def expects_far_cells(self, name: str) -> bool:
        return isinstance(self.distributions, dict) and self.distributions.get(name) == "student_t"

    def event_places(self, layout: Layout) -> dict[str, tuple[int, int]]:
        """As `Layout.events`."""
        return {}

    def column_emission(
        self,
        layout: Layout,
        structure: Structure | None = None,
        dependent: Sequence[Sequence[str]] = (),
    ) -> Component:
        """Of a candidate."""
        assert isinstance(self.distributions, dict)
        kinds = [self.distributions[name] for name in layout.names]
        return emission_of(
            layout.variables, kinds, self.k, layout.fixed, self.event_places(layout), structure, dependent
        )


def emission_of(
    variables: tuple[Variable, ...],
    kinds: list[str],
    k: int,
    fixed: frozenset[str] = frozenset(),
    events: dict[str, tuple[int, int]] | None = None,
    structure: Structure | None = None,
    dependent: Sequence[Sequence[str]] = (),
) -> Component:
    rest = Independent(without_point_masses(variables), kinds, k, fixed, events, structure, dependent)
    return PointMasses(variables, rest, fixed) if any(each.point_masses for each in variables) else rest


def plain_distribution(column: Column, is_named: bool) -> str:
    """Where nothing is chosen, as with `init`. `is_named`: the request gives the column its kind."""
    if column.kind == "count":
        if is_named:
            return "poisson"
        if 0 < (column.n_distinct or 0) <= MAX_RATINGS:
            return "categorical"
        if column.minimum == 0 and (column.mean or 0) <= MAX_COUNT_MEAN:
            return "poisson"
    if column.kind in ("nominal", "ordinal"):
        return "categorical"
    # A time or an identifier is modelled only where the request lists it.
    has_few_values = column.type == "integer" and 0 < (column.n_distinct or 0) <= MAX_RATINGS
    is_listed_category = column.kind in ("time", "identifier") and (column.type == "text" or has_few_values)
    return "categorical" if is_listed_category else "gaussian"


def _holds_counts(column: Column) -> bool:
    """`model.kinds` may call any column a count. Its cells are then refused as a Poisson's."""
    return column.kind == "count" and (column.minimum or 0) >= 0


def _as_fields(forms: dict[str, Form]) -> dict[str, Any]:
    return {
        "distributions": {name: form.distribution for name, form in forms.items()},
        "point_masses": {name: list(form.point_masses) for name, form in forms.items() if form.point_masses},
        "steps": {name: form.step for name, form in forms.items() if form.step},
        "rounding": {name: form.rounding for name, form in forms.items() if form.step},
    }


def _check_form(selector: ColumnSelector, column: Column, form: Form, names_rounding: bool) -> None:
    name = column.name
    kind = form.distribution
    if form.point_masses and (kind not in DENSITIES or form.step or name in selector.durations):
        problem = f"can have point masses only with no step, no censoring, and one of {', '.join(DENSITIES)}"
        raise bad_column(name, problem, "model.point_masses")
    if form.step and not find_kind(kind).build_rounded:
        choices = ", ".join(other for other, found in BUILT_IN.items() if found.build_rounded)
        raise bad_column(name, f"is {kind}, which takes no step. Give it one of {choices}", "model.steps")
    if names_rounding and not form.step:
        raise bad_column(name, "has a rounding, but no step. Give it one in model.steps", "model.rounding")


def _variable(selector: ColumnSelector, column: Column, form: Form, known_levels: list[str]) -> Variable:
    if form.distribution == "categorical":
        return selector.categorical(column, known_levels)
    if form.distribution == "ordinal":
        return ordinal_variable(selector, column, known_levels)
    if form.point_masses or form.step:
        return _with_inner(selector, column, form)
    if form.distribution == "gaussian":
        return selector.gaussian([column], {column.name: form.transform} if form.transform else {})[0]
    found = find_kind(form.distribution)
    variable = selector.numeric(
        column, found.transform, found.domain, centred=found.transform is not None, may_be_constant=True
    )
    if not found.wants_quantiles:
        return variable
    cells = np.append(selector.sample_of(variable, column), [column.minimum or 0, column.maximum or 0])
    return replace(variable, quantiles=quantiles_of(cells), package=found.package)


def ordinal_variable(selector: ColumnSelector, column: Column, known_levels: list[str]) -> Variable:
    """A level that `init` lacks takes its place in the order."""
    variable = selector.categorical(column, known_levels)
    levels = list(variable.levels or ())
    if levels == known_levels:
        return variable
    order = levels_in_order(column)
    if set(levels) <= set(order):
        levels = [level for level in order if level in levels]
    elif are_numbers(levels):
        levels.sort(key=float)
    return replace(variable, levels=tuple(levels))


def _with_inner(selector: ColumnSelector, column: Column, form: Form) -> Variable:
    cells = Cells(selector, column)
    if len(np.setdiff1d(cells.values, form.point_masses)) < 2:
        problem = "has fewer than two values beside its point masses. Give it the distribution 'categorical'"
        raise bad_column(column.name, problem, "model.point_masses")
    variable = in_form(cells.raw, form, cells.values)
    selector.check_cells(variable, column)
    return variable


def _given_columns(init: dict[str, Any]) -> dict[str, Any]:
    given = init.get("distributions")
    if given is None:
        return {}
    if not isinstance(given, dict) or not all(isinstance(entry, dict) for entry in given.values()):
        raise bad_init("distributions", 'must map each column to an object such as {"type": "poisson", …}')
    for name, entry in given.items():
        if not isinstance(entry.get("type", ""), str):
            raise bad_init(f"distributions.{name}.type", "must be a distribution's name")
        levels = entry.get("levels")
        if levels is not None and not (isinstance(levels, list) and all(isinstance(x, str) for x in levels)):
            raise bad_init(f"distributions.{name}.levels", "must be a list of distinct strings")
    return given
