"""The `event_columns` field: durations that may still be running."""

from dataclasses import replace

import numpy as np

from emserve.distributions.registry import BUILT_IN, find_kind
from emserve.em.data import Variable
from emserve.specs.column_selection import ColumnSelector, bad_column
from emserve.specs.distributions import Distributions
from emserve.specs.encoding import numbers_of
from emserve.specs.layout import Layout
from emserve.tables.columns import quoted

FIELD = "model.event_columns"


class Censored(Distributions):
    event_columns: dict[str, str] = {}
    """Duration column → a column that is 1 or true where the event was seen, and 0 or false where the duration is
    right-censored. For exponential, weibull and lognormal columns."""

    def claim_roles(self, selector: ColumnSelector) -> Layout:
        layout = super().claim_roles(selector)
        columns = [
            selector.role(name, "event_columns") for name in dict.fromkeys(self.event_columns.values())
        ]
        events = (Variable(column.name, domain="binary") for column in columns)
        return replace(layout, covariates=(*layout.covariates, *events))

    def choose_distributions(self, selector: ColumnSelector) -> tuple[tuple[Variable, ...], dict[str, str]]:
        variables, kinds = super().choose_distributions(selector)
        for duration, event in self.event_columns.items():
            if duration not in kinds:
                problem = "has an event column, but is not a column of the model. List it in model.columns"
                raise bad_column(duration, problem, FIELD)
            if not find_kind(kinds[duration]).takes_censoring:
                choices = ", ".join(name for name, kind in BUILT_IN.items() if kind.takes_censoring)
                problem = (
                    f"is {kinds[duration]}, which cannot be censored. In model.distributions give it one of"
                )
                raise bad_column(duration, f"{problem} {choices}", FIELD)
            _check_events(selector, duration, event)
        return variables, kinds

    def input_columns(self, layout: Layout) -> list[str]:
        return list(dict.fromkeys([*super().input_columns(layout), *self.event_columns.values()]))

    def event_places(self, layout: Layout) -> dict[str, int]:
        places = layout.covariate_places(list(self.event_columns.values()))
        return dict(zip(self.event_columns, places, strict=True))


def _check_events(selector: ColumnSelector, duration: str, event: str) -> None:
    variables = Variable(duration), Variable(event, domain="binary")
    codes = [selector.column(variable.name, FIELD).missing_codes for variable in variables]
    first_row, n_events = 0, 0
    for batch in selector.table.batches([duration, event]):
        durations, events = (numbers_of(batch[j], variables[j], codes[j], first_row) for j in range(2))
        seen = ~np.isnan(durations)
        if (unknown := seen & np.isnan(events)).any():
            problem = (
                f"is empty in row {first_row + unknown.argmax() + 1}, which has a duration in {quoted(duration)}. "
                "Give it 1 if the event was seen or 0 if not, or make the duration missing too"
            )
            raise bad_column(event, problem, FIELD)
        first_row, n_events = first_row + batch.num_rows, n_events + events[seen].sum()
    if not n_events:
        problem = (
            f"shows no event for {quoted(duration)}, so nothing can be estimated. A 1 means that it was seen"
        )
        raise bad_column(event, problem, FIELD)
