"""A fitted model as a person reads it."""

from pydantic import Field

from emserve.schemas.reply import Reply


class ComponentSummary(Reply):
    component: int
    name: str | None = Field(alias="class")
    size: float
    """The expected number of rows."""
    share: float
    certainty: float | None
    """The mean posterior probability of this component, over the rows most likely in it."""
    typical: dict[str, float | str | None]
    """Each column's mean, or most likely level."""
    intervals: dict[str, tuple[float, float]] | None = None
    """With a bootstrap: the 95% interval of each typical number."""


class SummaryTable(Reply):
    """What is particular to a family, such as loadings or each rater's accuracy."""

    title: str
    columns: list[str]
    rows: list[list[float | str | None]]


class Summary(Reply):
    family: str
    n_rows: int
    overall: dict[str, float | str | None]
    components: list[ComponentSummary]
    """Empty for families without classes."""
    tables: list[SummaryTable]
