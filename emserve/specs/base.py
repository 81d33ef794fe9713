"""The `model` of a request. A family subclasses ModelSpec, with the mixins whose fields it can honour."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
from pydantic import Field, StrictBool, StrictFloat, StrictInt

from emserve.em.constraints.constraint_set import MOST_NUMBERS
from emserve.em.constraints.selection import Constraint
from emserve.em.data import Rows, Unit
from emserve.em.parameters import bad_init
from emserve.errors import InvalidRequest, Notice
from emserve.model.constrained import constrained
from emserve.model.family import Family
from emserve.model.selection import Candidate
from emserve.specs.column_selection import ColumnSelector, bad_column
from emserve.specs.constraints import ConstraintSpec
from emserve.specs.encoding import NO_LABEL, weights_of
from emserve.specs.fields import Body, Count, Names
from emserve.specs.forms import Form
from emserve.specs.frequency_tables import frequency_column
from emserve.specs.kinds import Kinds
from emserve.specs.layout import Layout, source_names
from emserve.tables.columns import quoted

Sizes = Count | Annotated[list[Count], Field(min_length=1, fail_fast=True)] | Literal["auto"]

_NAME_NO_ROLE = {"family", "columns", "kinds", "missing", "dummies"}

Codes = Annotated[list[StrictInt | StrictFloat | str], Field(max_length=100, fail_fast=True)]


class ModelSpec(Body):
    # A family sets `family` and `title`, and implements `example_request`, `resolve` and `build`.
    family: str
    weight_column: str | None = None
    """As frequencies, 2 is the row twice. In a sequence or an item, all rows have the same."""
    weight_type: Literal["frequency", "sampling"] = "frequency"
    """Sampling weights, as in a survey, are rescaled to a mean of 1."""
    prior: Literal["auto", "none", "weak", "conjugate"] = "auto"
    """With "none" the fit is maximum likelihood; otherwise the posterior mode. "auto" is "weak" only where maximum
    likelihood fails. "conjugate" is mclust's, for Gaussian mixtures with full covariances."""

    kinds: Kinds = {}
    """Column → its kind in this fit, or its levels from the lowest to the highest. Default: the data set's."""
    missing: dict[str, Codes] | None = None
    """Column → codes that count as missing, in training and in prediction. Default, for the columns not listed: those
    that the data makes plain, such as −99 among ratings. {} takes none in any column."""
    dummies: dict[str, Annotated[Names, Field(min_length=2)]] | None = None
    """Question → the yes-or-no columns that are its levels. Default: those that the data makes plain."""
    as_is: StrictBool = False
    """Take the table as it stands, with no repair and no refusal on suspicion."""

    group_column: str | None = None
    """Each of its values is a group, with parameters of its own."""

    constraints: Annotated[list[ConstraintSpec], Field(max_length=MOST_NUMBERS, fail_fast=True)] = []
    """Each selects rows of the estimates table, and fixes them at a `value` or makes them `equal_across` some axes."""

    title: ClassVar[str]  # the family's name in a sentence's first words
    component_noun: ClassVar[str] = "component"
    unit: ClassVar[Unit] = Unit.ROW
    row_totals_are_given: ClassVar[bool] = False  # the likelihood is of a row's cells, given their sum
    meaningful_when_empty: ClassVar[tuple[str, ...]] = ()  # fields that a shown request must keep even as {}
    models_only_numbers: ClassVar[bool] = False  # it has no distribution for categories
    columns_are_items: ClassVar[bool] = False  # each answers one question, and each row is a person
    groups_share_layout: ClassVar[bool] = True  # the pooled model's can serve each group of a fleet

    @classmethod
    @abstractmethod
    def example_request(cls) -> dict[str, Any]:
        """A small request with inline data, which works as it is."""

    @abstractmethod
    def resolve(self, selector: ColumnSelector) -> tuple[Self, Layout]:
        """This model with its columns and defaults filled in, and their layout. Raises InvalidRequest."""

    @abstractmethod
    def build(self, layout: Layout) -> Family:
        """The mathematics of one candidate, without constraints."""

    @property
    def stated_constraints(self) -> list[Constraint]:
        return [each.constraint(number) for number, each in enumerate(self.constraints)]

    def implied_constraints(self, layout: Layout) -> list[Constraint]:
        """Those for which other fields of the model are short forms."""
        return []

    def short_forms(self, layout: Layout, fixed: frozenset[str]) -> list[Constraint]:
        """The constraints that `options.fixed` stands for, and the implied ones that it does not overrule."""
        implied = [each for each in self.implied_constraints(layout) if each.parameter not in fixed]
        return [*map(Constraint.at_start, sorted(fixed)), *implied]

    def build_constrained(self, layout: Layout, fixed: frozenset[str]) -> Family:
        """For fitting and for errors, and with groups of the pooled model. Predictions need only `build`."""
        own = (each if self.group_column is None else each.within(None) for each in self.constraints)
        stated = [each.constraint(number) for number, each in enumerate(own) if each]
        family = self.build(replace(layout, fixed=fixed))
        return constrained(family, [*self.short_forms(layout, fixed), *stated])

    def sizes(self, layout: Layout) -> list[int] | None:
        """The numbers of components asked for; None leaves it open."""
        return [1]

    def most_components(self, sample: Rows) -> tuple[int, str]:
        """How many components the data can bear, and what sets that bound."""
        return 2**31, "nothing"

    def most_automatic(self, layout: Layout, sample: Rows) -> int:
        """How far "auto" may go, where that is short of what may be asked for."""
        return 2**31

    def resolve_from_sample(self, layout: Layout, sample: Rows, selector: ColumnSelector) -> Layout:
        """The rest of `resolve`: the checks, notices and parts of the layout that need encoded rows, in order."""
        return layout

    def layout_of_group(self, layout: Layout, rows: Rows) -> dict[str, Any]:
        """The fields of the pooled model's layout that a group of a fleet takes from its own rows."""
        return {}

    def bootstrap_unsupported_reason(self, layout: Layout, fixed: frozenset[str]) -> str | None:
        """Why standard errors would mean nothing for this request."""
        return None

    def structures(
        self, layout: Layout, sample: Rows, selector: ColumnSelector
    ) -> tuple[list[Any], list[Any], bool]:
        """The structures to try; those of them that differ with one component; whether they may be pruned."""
        return [None], [None], False

    def has_conjugate_prior(self, structures: Iterable[str | None]) -> bool:
        return False

    def for_candidate(self, candidate: Candidate) -> Self:
        """This model with nothing left to choose."""
        return self

    def with_forms(self, forms: dict[str, Form]) -> Self:
        """This resolved model, with these forms for the columns that it left open."""
        return self

    def decisions(self, candidate: Candidate) -> list[Notice]:
        """What this candidate settles of the fields that the request left open."""
        return []

    def check_identifiability(self, family: Family) -> list[Notice]:
        """Warnings about a candidate whose parameters no amount of such data could determine."""
        return []

    def shown_columns(self, layout: Layout) -> list[str]:
        return layout.names

    def input_columns(self, layout: Layout) -> list[str]:
        """What the cells of a row sent without names stand for."""
        return self.shown_columns(layout)

    @property
    def listed_columns(self) -> list[str] | None:
        """`columns`, in a family that has them. None leaves the choice open."""
        return None

    @property
    def named_label_column(self) -> str | None:
        """`label_column`, in a family that has one. The layout has it only if the data does."""
        return None

    @property
    def n_lags(self) -> int:
        """The first rows of each sequence that the likelihood takes as given."""
        return 0

    def named_columns(self) -> set[str]:
        """With other words too: all that the request gives a role, a form or a term."""
        return set(_words_in(self.model_dump(exclude_unset=True, exclude=_NAME_NO_ROLE).values()))

    def leaves_codes_open(self, name: str) -> bool:
        """Whether the request leaves it to the data which of this column's values stand for missing."""
        is_named = self.missing is not None and (not self.missing or name in self.missing)
        return not (self.as_is or is_named or isinstance(self.kinds.get(name), list))

    def takes_new_levels(self, name: str) -> bool:
        """Whether the statistics of earlier rows still hold once this column has another level."""
        return True

    def expects_far_cells(self, name: str) -> bool:
        """Whether a lone far cell in this modelled column does the fit no harm."""
        return False

    # For pages that list many fits, and so read each one's `model` as it is stored

    @classmethod
    def columns_modelled_by(cls, model: dict[str, Any]) -> list[str]:
        """Those that have a distribution."""
        response = model.get("response_column")
        return [response] if response else list(model["columns"])

    @classmethod
    def component_labels(cls, model: dict[str, Any]) -> list[str]:
        """The components' names, where the request gives them."""
        return []

    @classmethod
    def structure_words(cls, model: dict[str, Any]) -> list[str]:
        """What tells candidates apart, beside their size and covariance."""
        return []

    # Resolving

    def with_declared_weight(self, selector: ColumnSelector) -> Self:
        """This model with the weights that its table holds, unless the request says how rows or that column count."""
        if "weight_column" in self.model_fields_set or self.unit.is_grouped:
            return self
        declared = next((column for column in selector.columns if column.declared.is_weight), None)
        column = declared
        if not (declared or self.as_is or selector.init):
            needs_numbers = self.models_only_numbers and not self.listed_columns
            column = frequency_column(selector, self.group_column, needs_numbers)
        if column is None or column.name in self.named_columns().union(self.listed_columns or ()):
            return self
        changes = {"weight_column": column.name}
        if "weight_type" not in self.model_fields_set and (column.type != "integer" or not declared):
            changes["weight_type"] = "frequency" if column.type == "integer" else "sampling"
        source = (
            "the file's weight variable" if declared else "which counts each combination of the other columns"
        )
        detail = (
            f"Rows are weighted by {quoted(column.name)}, {source}. "
            "For equal weights, set model.weight_column to null."
        )
        selector.decide("declared_weight", detail, "model.weight_column")
        return self.model_copy(update=changes)

    def claim_roles(self, selector: ColumnSelector) -> Layout:
        """A layout with the columns that have a role, and no variables yet. Mixins extend this."""
        selector.apply_repairs(self.as_is, self.dummies, self.named_columns())
        selector.apply_kinds(self.kinds)
        if self.group_column is not None:
            selector.set_aside(self.group_column, "model.group_column")
        if self.weight_type == "sampling" and self.weight_column is None:
            raise bad_model("weight_type", "Sampling weights need a column. Name it in model.weight_column.")
        if self.weight_column is not None:
            column = selector.role(self.weight_column, "weight_column")
            total, first_row = 0.0, 0
            for batch in selector.table.batches([self.weight_column]):
                total += weights_of(batch[0], self.weight_column, first_row).sum()
                first_row += batch.num_rows
            if not (self.weight_type == "frequency") < total < 1e100:
                problem = f"sums to {total:g}, but its weights count rows. Else set weight_type to 'sampling'"
                raise bad_column(self.weight_column, problem, "model.weight_column")
            if not column.minimum:
                selector.leave_out_weightless(self.weight_column)
        return Layout((), weight_column=self.weight_column)


class ChoosesDependence(ModelSpec):
    """For families that can find out from a sample, before the search, which of their sources are dependent."""

    @property
    @abstractmethod
    def is_dependence_open(self) -> bool:
        """Of a resolved model."""

    @abstractmethod
    def with_chosen_dependence(
        self, layout: Layout, sample: Rows, criterion: str
    ) -> tuple[Self, list[Notice]]:
        """This model with that settled, and what to tell the user. The layout must still serve it."""


class Components(ModelSpec):
    """For families with chosen columns and a number of components."""

    columns: Names | None = None
    """Default: every column that the family can use and that has no other role."""
    n_components: Sizes = "auto"
    """A list or "auto" makes candidates, compared by `options.criterion`."""

    def implied_size(self, init: dict[str, Any]) -> int | None:
        """The number of components that the given parameters have."""
        per_component = (
            value for name, value in init.items() if not name.endswith(("classes", "terms", "columns"))
        )
        return next((len(value) for value in per_component if isinstance(value, list) and value), None)

    def resolved(self, selector: ColumnSelector, layout: Layout, **fields: Any) -> tuple[Self, Layout]:
        """The end of `resolve`: fills in the columns, the size that `init` or labels imply, and `fields`."""
        size = self.n_components
        implied = self.implied_size(selector.init)
        if "n_components" not in self.model_fields_set:
            size = implied or len(layout.classes or ()) or size
        elif implied and (size == "auto" or (isinstance(size, list) and {implied} < set(size))):
            size = implied
            detail = f"options.init sets n_components to {size}. To compare other sizes, leave out init."
            selector.decide("components_left_out", detail, "options.init")
        columns = source_names(fields.pop("columns", layout.names), selector.questions)
        return self.model_copy(update={"columns": columns, "n_components": size, **fields}), layout

    @property
    def listed_columns(self) -> list[str] | None:
        return self.columns

    @property
    def k(self) -> int:
        """Of a candidate."""
        assert isinstance(self.n_components, int)
        return self.n_components

    def sizes(self, layout: Layout) -> list[int] | None:
        if self.n_components == "auto":
            return None
        return sorted(set(self.n_components)) if isinstance(self.n_components, list) else [self.n_components]

    def most_components(self, sample: Rows) -> tuple[int, str]:
        used = (sample.weights > 0) & ~np.isnan(sample.values).all(axis=0)
        # Distinct rows have distinct sums under generic multipliers, and sums are far quicker to sort.
        ranks = np.stack([np.unique(cells[used], return_inverse=True)[1] for cells in sample.values])
        multipliers = np.random.default_rng(0).integers(1, 2**62, len(ranks))
        return len(np.unique(multipliers @ ranks)), "distinct rows"

    def for_candidate(self, candidate: Candidate) -> Self:
        return self.model_copy(update={"n_components": candidate.k})

    def shown_columns(self, layout: Layout) -> list[str]:
        return self.columns or []


class Labelled(ModelSpec):
    """For mixtures, in which some rows' classes may be known."""

    label_column: str | None = None
    """Known classes, empty where unknown. They name the first components."""

    @property
    def named_label_column(self) -> str | None:
        return self.label_column

    def claim_roles(self, selector: ColumnSelector) -> Layout:
        layout = super().claim_roles(selector)
        known = selector.init.get("classes") or []
        if not isinstance(known, list) or not all(isinstance(name, str | None) for name in known):
            raise bad_init("classes", "must be a list of strings")
        # A refit keeps its classes even if none of the new rows has a label.
        if self.label_column is None:
            return replace(layout, classes=tuple(dict.fromkeys(filter(None, known))) or None)
        column = selector.role(self.label_column, "label_column", may_be_empty=any(known))
        levels = selector.levels(column, [name for name in known if name is not None])
        if not (classes := tuple(name for name in levels if name != NO_LABEL)):
            raise bad_column(self.label_column, "is empty", "model.label_column")
        return replace(layout, label_column=self.label_column, classes=classes)


def _words_in(values: Iterable[Any]) -> Iterator[str]:
    for value in values:
        if isinstance(value, str):
            yield value
        elif isinstance(value, dict):
            yield from _words_in([*value, *value.values()])
        elif isinstance(value, list | tuple):
            yield from _words_in(value)


def bad_model(field: str, detail: str) -> InvalidRequest:
    return InvalidRequest("invalid_model", detail, field=f"model.{field}")
