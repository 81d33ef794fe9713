from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field

from emserve.em.data import Rows, Variable
from emserve.em.parameters import bad_init
from emserve.families.item_response.free_scale import FreeAbilityModel
from emserve.families.item_response.model import ItemModel
from emserve.families.item_response.quadrature import MOST_POINTS, default_points
from emserve.families.item_response.traits import trait_notices
from emserve.model.family import Family
from emserve.specs.base import ModelSpec, bad_model
from emserve.specs.column_selection import ColumnSelector, bad_column
from emserve.specs.fields import Names
from emserve.specs.kinds import MAX_DEFAULT_LEVELS, levels_in_order
from emserve.specs.layout import Layout, source_names
from emserve.tables.columns import Column, quoted
from emserve.tables.kinds.categories import are_numbers, known_order
from emserve.tables.kinds.rules import MAX_RATINGS


class ItemResponse(ModelSpec):
    """Tests and questionnaires: one latent ability explains right and wrong answers, or ordered ratings."""

    family: Literal["item_response"]
    columns: Names | None = None
    """The items. Default: every column of up to 12 levels whose order is known."""
    item_model: Literal["rasch", "2pl", "graded"] | None = None
    """`rasch` has one slope for all items. Default: `2pl`, or `graded` if an item has more than two levels."""
    quadrature_points: Annotated[int, Field(ge=11, le=MOST_POINTS)] | None = None
    """Of the even grid of abilities from −6 to 6. Default: 61, and more for a long test."""

    title = "Item response"
    columns_are_items: ClassVar[bool] = True

    @property
    def listed_columns(self) -> list[str] | None:
        return self.columns

    @classmethod
    def example_request(cls) -> dict[str, Any]:
        people = {"0000": 12, "1000": 14, "0100": 6, "0010": 3, "1100": 15, "1010": 7, "0110": 3, "1001": 2}
        people |= {"1110": 16, "1101": 6, "1011": 3, "0111": 1, "1111": 12}
        rows = [[*map(int, answers), count] for answers, count in people.items()]
        return {
            "data": {"columns": ["q1", "q2", "q3", "q4", "people"], "rows": rows},
            "model": {"family": "item_response", "weight_column": "people"},
        }

    def resolve(self, selector: ColumnSelector) -> tuple[Self, Layout]:
        layout = self.claim_roles(selector)
        columns = selector.choose(self.columns, _require_item, joins_dummies=True)
        if len(columns) < 2:
            raise bad_model("columns", "One item says nothing about an ability. List at least two.")
        known = _given_levels(selector.init, len(columns))
        variables = tuple(_item(selector, column, own) for column, own in zip(columns, known, strict=True))
        n_levels = [len(variable.levels or ()) for variable in variables]
        item_model = self.item_model or ("2pl" if max(n_levels) == 2 else "graded")
        if item_model != "graded" and max(n_levels) > 2:
            name = variables[n_levels.index(max(n_levels))].name
            raise bad_model(
                "item_model",
                f"The item_model {item_model!r} takes items of two levels, but {quoted(name)} has {max(n_levels)}. "
                "Use 'graded', or upload a code that means no answer with `missing`.",
            )
        layout = replace(layout, variables=variables)
        points = self.quadrature_points or default_points(n_levels)
        names = source_names(layout.names, selector.questions)
        filled = {"columns": names, "item_model": item_model, "quadrature_points": points}
        return self.model_copy(update=filled), layout

    def resolve_from_sample(self, layout: Layout, sample: Rows, selector: ColumnSelector) -> Layout:
        selector.notices += trait_notices(layout.names, sample, self.weight_type == "frequency")
        return layout

    def takes_new_levels(self, name: str) -> bool:
        return False

    def build(self, layout: Layout) -> Family:
        assert self.quadrature_points is not None
        kind = FreeAbilityModel if layout.has_free_scale else ItemModel
        return kind(layout.variables, self.item_model == "rasch", self.quadrature_points)


def _require_item(column: Column) -> str | None:
    if column.kind == "time" or column.levels is None or len(column.levels) > MAX_RATINGS:
        return f"an item has up to {MAX_RATINGS} ordered levels"
    is_unordered = column.kind == "nominal" and column.holds_categories and len(column.levels) > 2
    return "its levels have no known order" if is_unordered or known_order(column) is None else None


def _given_levels(init: dict[str, Any], n_items: int) -> list[list[str]]:
    given = init.get("levels") or [[]] * n_items
    is_nested = isinstance(given, list) and all(isinstance(levels, list) for levels in given)
    if not is_nested or len(given) != n_items or not all(isinstance(x, str) for row in given for x in row):
        raise bad_init("levels", f"must hold a list of strings for each of the {n_items} items")
    return given


def _item(selector: ColumnSelector, column: Column, known: list[str]) -> Variable:
    variable = selector.categorical(column, known)
    levels = variable.levels or ()
    if known and len(levels) != len(known):
        problem = f"must list each level of {quoted(column.name)} once: {', '.join(map(quoted, levels[:20]))}"
        raise bad_init("levels", problem)
    if len(levels) < 2:
        raise bad_column(column.name, "has one answer throughout, so it measures nothing. Leave it out")
    if len(levels) > MAX_DEFAULT_LEVELS:
        problem = (
            f"has more than {MAX_DEFAULT_LEVELS} levels. For measurements, use the family 'factor_analysis'"
        )
        raise bad_column(column.name, problem)
    if not known:
        levels = tuple(level for level in levels_in_order(column) if level in levels)
    elif column.name in selector.kinds and column.declared.order:
        if [level for level in column.declared.order if level in known] != known:
            raise bad_init("levels", f"must be in the order that model.kinds gives {quoted(column.name)}")
    elif are_numbers(known) and not column.declared.order and known != sorted(known, key=float):
        raise bad_init("levels", f"must ascend for {quoted(column.name)}")
    return replace(variable, levels=levels)
