"""A model's parameters as small labelled tables."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

MOST_TABLES, MOST_ROWS, MOST_COLUMNS = 18, 16, 12

# What each axis runs over: k components, d columns, t terms, l levels. Others are numbered.
_AXES = {
    "means": "kd", "variances": "kd", "covariances": "kdd", "scales": "kdd", "coefficients": "kt",
    "transitions": "kk", "probabilities": "kl", "confusions": "kk", "loadings": "dk", "noise_variances": "d",
    "transition_matrix": "kk", "transition_covariance": "kk", "initial_covariance": "kk",
    "observation_matrix": "dk", "observation_covariance": "dd",
}  # fmt: skip


@dataclass(frozen=True)
class ParameterTable:
    title: str
    column_names: Sequence[str]
    rows: list[tuple[str | None, list[float]]]
    is_cut: bool


def parameter_grids(
    parameters: dict[str, Any], columns: list[str], components: list[str]
) -> tuple[list[ParameterTable], bool]:
    """The first few tables, and whether they show everything."""
    names = {"k": components, "d": columns, "t": parameters.get("terms", [])}
    axes = _AXES | {"mean": "d"} if "loadings" in parameters else _AXES
    every = (
        grid for name, value in parameters.items() for grid in _grids(name, value, axes.get(name), names)
    )
    grids = list(islice(every, MOST_TABLES + 1))
    return grids[:MOST_TABLES], len(grids) <= MOST_TABLES and not any(grid.is_cut for grid in grids)


def _grids(title: str, value: Any, axes: str | None, names: dict[str, list[str]]) -> Iterator[ParameterTable]:
    if isinstance(value, dict):
        levels = value.get("levels", [])
        for name, inner in value.items():
            yield from _grids(f"{title} · {name}", inner, axes or _AXES.get(name), names | {"l": levels})
    elif isinstance(value, list) and value and not isinstance(value[0], str | None):
        axes = (axes or "k").ljust(3)
        labels = _labels(names.get(axes[0]), len(value))
        if not isinstance(value[0], list):
            yield _grid(title, [None], labels, [value])
        elif value[0] and isinstance(value[0][0], list):
            for label, matrix in zip(labels, value, strict=True):
                yield from _grids(f"{title} · {label}", matrix, axes[1:], names)
        else:
            yield _grid(title, labels, _labels(names.get(axes[1]), len(value[0])), value)


def _labels(names: list[str] | None, count: int) -> list[str]:
    return names if names and len(names) == count else [str(place) for place in range(count)]


def _grid(
    title: str, rows: Sequence[str | None], columns: list[str], cells: list[list[float]]
) -> ParameterTable:
    shown = [(name, row[:MOST_COLUMNS]) for name, row in zip(rows[:MOST_ROWS], cells, strict=False)]
    return ParameterTable(
        title, columns[:MOST_COLUMNS], shown, len(rows) > MOST_ROWS or len(columns) > MOST_COLUMNS
    )
