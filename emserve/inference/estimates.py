"""The estimates table: a row for each number of a model, named by the axes that its family declares."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.special import stdtr, stdtrit

from emserve.documents.model import ModelDocument
from emserve.documents.uncertainty import StoredUncertainty
from emserve.em.axes import AXES, Cell, NamedArray, Path
from emserve.errors import InvalidRequest
from emserve.inference.shown import MOST_COVERED, numbers_in, ranges, tabulated, tabulated_arrays
from emserve.inference.training import json_values
from emserve.limits import Limits
from emserve.model.family import Family
from emserve.numerics.arrays import Array, Parameters
from emserve.schemas.estimates import EstimatesQuery

ROW_BYTES = 2000
COVARIANCE_CELL_BYTES = 100


@dataclass(frozen=True)
class _Figures:
    """Of n cells, NaN where there is none."""

    values: Array  # [n]
    errors: Array  # [n]
    intervals: Array  # [n, 2]
    covariance: Array | None  # [n, n] if it was asked for


def estimates(document: ModelDocument, query: EstimatesQuery, limits: Limits | None = None) -> dict[str, Any]:
    return estimates_at(*document.build(), document, query, limits)


@np.errstate(all="ignore")
def estimates_at(
    family: Family,
    parameters: Parameters,
    document: ModelDocument,
    query: EstimatesQuery,
    limits: Limits | None,
) -> dict[str, Any]:
    """The document's `parameters` and `uncertainty` are shaped as this family exports them."""
    arrays = _chosen(tabulated_arrays(family), query)
    n_rows = sum(map(len, arrays))
    if limits:
        n_bytes = ROW_BYTES * n_rows + (COVARIANCE_CELL_BYTES * n_rows**2 if query.covariance else 0)
        limits.reserve_whole(f"{n_rows:,} estimates", n_bytes, "Ask for one `parameter` at a time")
    cells = [cell for array in arrays for cell in array.cells()]
    errors = _Errors(document.uncertainty)
    figures = errors.figures(
        cells, document.parameters | family.derived_figures(parameters), query.covariance
    )
    if reference := _reference(document, query):
        figures = _against(reference, cells, figures, errors)

    columns: dict[str, Any] = {}
    if document.uncertainty is not None:
        paths = (path for path, _ in numbers_in(tabulated(family, parameters)))
        lowest = dict(zip(paths, ranges(family)[0], strict=False))
        is_tested = np.array([lowest.get(cell.path, 0) < 0 or cell.array.is_logarithm for cell in cells])
        is_tested &= figures.errors > 0
        p_values = np.where(
            is_tested, 2 * stdtr(errors.degrees_of_freedom, -abs(figures.values / figures.errors)), np.nan
        )
        columns["p_value"] = json_values(p_values)
    if query.exponentiate:
        chosen = np.array([cell.array.is_logarithm for cell in cells])
        figures = _exponentiated(figures, chosen)
        columns["exponentiated"] = chosen.tolist()
    if document.uncertainty is not None:
        lower, upper = json_values(figures.intervals.T)
        columns = {"standard_error": json_values(figures.errors), "lower": lower, "upper": upper} | columns
    reply = {"items": _rows(document, cells, {"estimate": json_values(figures.values)} | columns)}
    return reply if figures.covariance is None else reply | {"covariance": json_values(figures.covariance)}


def _rows(document: ModelDocument, cells: list[Cell], columns: dict[str, list[Any]]) -> list[dict[str, Any]]:
    class_names: dict[Any, str | None] = dict(enumerate(document.classes or ()))
    return [
        {
            "parameter": cell.array.parameter,
            **{axis: cell.labels.get(axis) for axis in AXES},
            "class": class_names.get(cell.labels.get("component")),
            **dict(zip(columns, figures, strict=True)),
        }
        for cell, *figures in zip(cells, *columns.values(), strict=True)
    ]


def refuse_unknown_parameters(query: EstimatesQuery, known: list[str]) -> None:
    for name in query.parameter:
        if name not in known:
            detail = f"This model has no parameter {name!r:.100}. It has {', '.join(known)}."
            raise InvalidRequest("invalid_request", detail, field="parameter")


def _chosen(arrays: list[NamedArray], query: EstimatesQuery) -> list[NamedArray]:
    refuse_unknown_parameters(query, list(dict.fromkeys(array.parameter for array in arrays)))
    if query.reference is not None and not any(array.reference_axis for array in arrays):
        detail = "This model has no logits of membership or of transitions, so `reference` means nothing. Leave it out."
        raise InvalidRequest("unsupported", detail, field="reference")
    chosen = [array for array in arrays if not query.parameter or array.parameter in query.parameter]
    if query.exponentiate and not any(array.is_logarithm for array in chosen):
        detail = "None of these parameters is the logarithm of an odds or a rate. Leave out `exponentiate`."
        raise InvalidRequest("unsupported", detail, field="exponentiate")
    return chosen


def _reference(document: ModelDocument, query: EstimatesQuery) -> int:
    """The class's number. Digits are taken for a number before they are taken for a name."""
    asked = str(query.reference or 0)
    numbers = [str(k) for k in range(document.model.get("n_components", 1))]
    for known in (numbers, document.classes or []):
        if asked in known:
            return known.index(asked)
    detail = f"There is no class {asked!r:.100}. Give a number from 0 to {numbers[-1]}, or a class's name."
    raise InvalidRequest("invalid_request", detail, field="reference")


class _Errors:
    """Looks up the errors and covariances that a model's document keeps."""

    def __init__(self, stored: StoredUncertainty | None) -> None:
        self._stored = stored or StoredUncertainty({}, {})
        self._has_errors = stored is not None
        covariance = self._stored.covariance
        self._places: dict[Path, int] = {}
        if covariance is not None:
            self._places = {tuple(path): place for place, path in enumerate(covariance.paths)}
        # The last row and column, of zeros, serve the numbers that are not covered.
        self._matrix = np.pad(covariance.matrix() if covariance else np.zeros((0, 0)), (0, 1))
        df = self._stored.degrees_of_freedom
        self.degrees_of_freedom = np.inf if df is None else df  # of Student's t, which is then the normal

    def figures(self, cells: list[Cell], values: dict[str, Any], with_covariance: bool) -> _Figures:
        errors = np.array([cell.value_in(self._stored.standard_errors) for cell in cells], float)
        intervals = np.array([cell.value_in(self._stored.intervals) or (None, None) for cell in cells], float)
        covariance = None
        if with_covariance:
            self._require_covariance(cells, errors)
            every = np.arange(len(cells))
            covariance = self.covariances(cells, errors, every[:, None], every)
        return _Figures(
            np.array([cell.value_in(values) for cell in cells], float), errors, intervals, covariance
        )

    def covariances(self, cells: list[Cell], errors: Array, first: Array, second: Array) -> Array:
        """Between the cells at these places, which broadcast. That with a constant is 0, even if none is kept."""
        places = np.array([self._places.get(cell.path, -1) for cell in cells])
        is_known = (places[first] >= 0) & (places[second] >= 0) | (errors[first] * errors[second] == 0)
        found = np.where(is_known, self._matrix[places[first], places[second]], np.nan)
        return np.where(first == second, errors[first] ** 2, found)

    def _require_covariance(self, cells: list[Cell], errors: Array) -> None:
        lacking = (cell for cell, error in zip(cells, errors, strict=True) if error > 0)
        names = list(dict.fromkeys(cell.array.parameter for cell in lacking if cell.path not in self._places))
        if not self._has_errors:
            detail = "This model has no standard errors. Refit it with options.standard_errors or options.bootstrap."
        elif self._stored.covariance is None:
            detail = (
                "An earlier version fitted this model, and kept no covariance. Refit it with init.fit_id."
            )
        elif names:
            detail = (
                f"The covariance is kept for at most {MOST_COVERED:,} numbers, which leaves out {', '.join(names)}. "
                "Ask for other parameters."
            )
        else:
            return
        raise InvalidRequest("no_covariance", detail, field="covariance")


def _against(reference: int, cells: list[Cell], figures: _Figures, errors: _Errors) -> _Figures:
    """Each logit less the reference class's. Its interval is symmetric, unless one of the two is a constant."""
    places = {cell.path: place for place, cell in enumerate(cells)}
    own = np.array([place for place, cell in enumerate(cells) if cell.array.reference_axis], int)
    base = np.array([places[_path_at(cells[place], reference)] for place in own], int)
    values = figures.values.copy()
    spreads = figures.errors.copy()
    intervals = figures.intervals.copy()
    values[own] -= figures.values[base]
    variances = spreads[own] ** 2 + spreads[base] ** 2 - 2 * errors.covariances(cells, spreads, own, base)
    spreads[own] = np.where(own == base, 0, np.sqrt(np.maximum(variances, 0)))
    intervals[own] = values[own, None] + np.outer(
        spreads[own], stdtrit(errors.degrees_of_freedom, [0.025, 0.975])
    )
    mirrored = figures.errors[own] == 0
    intervals[own[mirrored]] = figures.values[own[mirrored], None] - figures.intervals[base[mirrored], ::-1]
    covariance = figures.covariance
    if covariance is not None:
        covariance = covariance.copy()
        covariance[own] -= covariance[base]
        covariance[:, own] -= covariance[:, base]
        covariance[own[own == base]] = covariance[:, own[own == base]] = 0
    return _Figures(values, spreads, intervals, covariance)


def _path_at(cell: Cell, reference: int) -> Path:
    """Of the reference class's cell that is otherwise like this one."""
    array = cell.array
    place = len(array.path) + list(array.axes).index(array.reference_axis or "")
    return (*cell.path[:place], reference, *cell.path[place + 1 :])


def _exponentiated(figures: _Figures, chosen: Array) -> _Figures:
    """Errors and covariances follow by the delta method."""
    slopes = np.where(chosen, np.exp(figures.values), 1)
    return replace(
        figures,
        values=np.where(chosen, slopes, figures.values),
        errors=figures.errors * slopes,
        intervals=np.where(chosen[:, None], np.exp(figures.intervals), figures.intervals),
        covariance=None if figures.covariance is None else figures.covariance * np.outer(slopes, slopes),
    )
