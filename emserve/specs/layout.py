"""Which columns of a table play which part in a model."""

from dataclasses import dataclass, field

from emserve.em.data import Variable


@dataclass(frozen=True)
class Layout:
    variables: tuple[Variable, ...]
    weight_column: str | None = None
    label_column: str | None = None
    classes: tuple[str, ...] | None = None  # the label column's levels
    group_column: str | None = None  # tells sequences or items apart
    time_column: str | None = None
    optional: tuple[str, ...] = ()  # variables that new data may lack altogether
    single_sequence: bool = False
    missing_codes: dict[str, list[str]] = field(default_factory=dict)
    time_of_day_column: str | None = None  # orders the rows within the time column's days

    @property
    def names(self) -> list[str]:
        return [variable.name for variable in self.variables]

    @property
    def keys(self) -> list[str]:
        """The columns that group and order rows."""
        return [
            name
            for name in (self.group_column, self.time_column, self.time_of_day_column)
            if name is not None
        ]

    def inputs(self, training: bool) -> list[str]:
        roles = (self.weight_column, self.label_column) if training else ()
        return [*self.names, *(name for name in roles if name is not None)]
