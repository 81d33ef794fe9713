from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field

from emserve.em.data import Rows, Unit
from emserve.em.parameters import bad_init
from emserve.errors import Decision, Notice
from emserve.families.dawid_skene.model import RaterModel
from emserve.families.dawid_skene.opinions import OF_VOTES, given_sets
from emserve.families.dawid_skene.set_search import Finding, SetSearch
from emserve.specs.base import ChoosesDependence, bad_model
from emserve.specs.column_selection import ColumnSelector, bad_column
from emserve.specs.encoding import NO_LABEL
from emserve.specs.fields import Names
from emserve.specs.layout import Layout
from emserve.tables.columns import first_few, quoted

FIELD = "model.dependent_raters"


class DawidSkene(ChoosesDependence):
    """True labels from the votes of noisy raters, each with a confusion matrix of their own. A row is one vote."""

    family: Literal["dawid_skene"]
    item_column: str
    """What was voted on."""
    rater_column: str
    """Who voted. A rater may vote on an item several times, or never."""
    vote_column: str
    """The vote. Its levels, sorted, are the classes."""
    label_column: str | None = None
    """Gold answers: an item's true class, on any of its rows. Empty where unknown."""
    dependent_raters: Annotated[list[Annotated[Names, Field(min_length=1)]], Field(fail_fast=True)] | None = (
        None
    )
    """Sets of raters who share their errors, each of which then counts as one source. [] takes all for independent.
    Default: the sets that the votes show, unless they change little."""

    title = "Dawid–Skene"
    component_noun = "class"
    unit: ClassVar[Unit] = Unit.ITEM

    @classmethod
    def example_request(cls) -> dict[str, Any]:
        votes = {"ann": "ccccccdddddc", "bob": "cccccddddddd", "eve": "cdcccccdddcd", "joe": "ccdcccddcddd"}
        rows = [
            [f"photo {number}", rater, "cat" if vote == "c" else "dog"]
            for rater, cast in votes.items()
            for number, vote in enumerate(cast, 1)
        ]
        roles = {"item_column": "photo", "rater_column": "rater", "vote_column": "animal"}
        return {
            "data": {"columns": list(roles.values()), "rows": rows},
            "model": {"family": "dawid_skene", **roles},
        }

    def resolve(self, selector: ColumnSelector) -> tuple[Self, Layout]:
        layout = self.claim_roles(selector)
        selector.role(self.item_column, "item_column")
        rater = selector.key(self.rater_column, "rater_column")
        vote = selector.role(self.vote_column, "vote_column")
        classes = selector.init.get("classes") or []
        confusions = selector.init.get("confusions") or {}
        names = isinstance(classes, list) and all(isinstance(name, str) for name in classes)
        if not names or len(set(classes)) < len(classes):
            raise bad_init("classes", "must be a list of distinct strings")
        if not isinstance(confusions, dict):
            raise bad_init("confusions", "must map each rater to a matrix [true class][vote]")

        variables = replace(selector.categorical(rater), is_key=True), selector.categorical(vote, classes)
        n_classes = len(variables[1].levels or ())
        if n_classes < 2:
            raise bad_column(
                vote.name, "has the same vote throughout, so there is nothing to decide", "model.vote_column"
            )
        subject = f"The number of different votes in {quoted(vote.name)}"
        selector.limits.enforce("max_components", n_classes, subject, "Group them into classes")
        if rater.n_missing:
            detail = (
                f"{rater.n_missing:,} rows name no rater, so their votes count as missing. Give them a name."
            )
            selector.warn("rows_left_out", detail)
        if absent := sorted(confusions.keys() - set(variables[0].levels or ())):
            detail = (
                f"{len(absent):,} of the raters in options.init, such as {quoted(absent[0])}, are not in this data, "
                "so the fit leaves them out."
            )
            selector.decide("raters_left_out", detail, "options.init")
        layout = replace(layout, variables=variables, unit_column=self.item_column)
        sets = self._resolved_sets(selector, variables[0].levels or ())
        return self._with_sets(sets), self._with_gold(selector, layout)

    def _resolved_sets(self, selector: ColumnSelector, raters: tuple[str, ...]) -> list[list[str]] | None:
        """None leaves them to the data. Given parameters, constraints and plain maximum likelihood do not."""
        sets = self.dependent_raters
        if sets is None:
            if not (selector.init or self.constraints or self.prior == "none"):
                return None
            sets = [
                entry.get("raters") or list(entry[OF_VOTES]) for entry in given_sets(selector.init).values()
            ]
            sets = list(filter(None, sets))
        named = Counter(name for names in sets for name in names)
        if repeated := [name for name, count in named.items() if count > 1]:
            detail = f"The rater {quoted(repeated[0])} is in {FIELD} twice. Join its sets into one."
            raise bad_model("dependent_raters", detail)
        # A group, or the rows of a refit, may well lack some.
        if absent := sorted(named.keys() - set(raters)):
            detail = f"These raters in {FIELD} are not in this data, so their sets go without them: {_names(absent)}."
            selector.decide("raters_left_out", detail, FIELD)
        return sets

    @property
    def is_dependence_open(self) -> bool:
        return self.dependent_raters is None

    def with_chosen_dependence(
        self, layout: Layout, sample: Rows, criterion: str
    ) -> tuple[Self, list[Notice]]:
        def build(sets: list[list[str]]) -> RaterModel:
            return self._with_sets(sets).build(layout)

        found = SetSearch(build, sample, criterion, self.weight_type == "sampling").run()
        if found is None:
            return self._with_sets([]), []
        return self._with_sets(found.chosen.names), list(_described(found, criterion))

    def _with_sets(self, sets: list[list[str]] | None) -> Self:
        return self.model_copy(update={"dependent_raters": sets})

    def _with_gold(self, selector: ColumnSelector, layout: Layout) -> Layout:
        if self.label_column is None:
            return layout
        column = selector.role(self.label_column, "label_column", may_be_empty=bool(selector.init))
        classes = layout.variables[1].levels or ()
        for answer in selector.levels(column, list(classes)):
            if answer not in (*classes, NO_LABEL):
                problem = (
                    f"has the answer {quoted(answer)}, which no rater gave. Write it as the votes are written"
                )
                raise bad_column(column.name, problem, "model.label_column")
        return replace(layout, label_column=self.label_column, classes=classes)

    def sizes(self, layout: Layout) -> list[int] | None:
        return [len(layout.classes)] if layout.classes else super().sizes(layout)

    def build(self, layout: Layout) -> RaterModel:
        rater, vote = layout.variables
        return RaterModel(
            rater,
            vote,
            may_use_prior=self.prior == "auto",
            has_gold=layout.label_column is not None,
            dependent=self.dependent_raters or (),
        )

    @property
    def named_label_column(self) -> str | None:
        return self.label_column

    @classmethod
    def columns_modelled_by(cls, model: dict[str, Any]) -> list[str]:
        return [model["vote_column"]]

    def takes_new_levels(self, name: str) -> bool:
        return name == self.rater_column

    def shown_columns(self, layout: Layout) -> list[str]:
        return [self.item_column, *layout.names]


def _names(raters: list[str]) -> str:
    return first_few([quoted(name) for name in raters])


def _described(found: Finding, criterion: str) -> Iterator[Notice]:
    sets = first_few([f"({_names(names)})" for names in found.chosen.names], most=4)
    detail = (
        f"Each of these sets of raters shares its errors, and counts as one source: {sets}. That fits better by "
        f"{criterion.upper()}. For independent raters, set {FIELD} to []."
    )
    yield Decision("dependent_raters_chosen", detail, FIELD)
    if found.rival:
        detail = (
            f"The data does not identify which raters are biased. It fits about as well if {sets} are right, and "
            f"the bias is shared by ({_names(found.rival.names[0])}). The fit took the more plausible "
            "reading, by the size of the set and the spread of the raters' skills, and the accuracies and labels "
            f"rest on that. To settle it, give more gold answers in model.label_column, or name the set in {FIELD}."
        )
        yield Notice("dependent_raters", detail)
