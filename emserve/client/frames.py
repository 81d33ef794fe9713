"""Arrays, frames and records as columns. pandas, polars and Arrow are used only if the caller has imported them."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import date, time, timedelta
from decimal import Decimal
from itertools import chain
from math import isfinite, isinf
from typing import Any
from uuid import UUID

import numpy as np

from emserve.client.table import Table
from emserve.errors import InvalidRequest
from emserve.wire import no_rows, position_names

FEW_ROWS, FEW_CELLS, SHORT_TEXT = 64, 4096, 200
KINDS = (
    "a path, bytes, a file object, an array, a pandas or polars frame, an Arrow table or reader, "
    "a list of records, a dict of columns or a Dataset"
)


@dataclass(frozen=True)
class Frame:
    """Data in memory. A column is a list of any values, or an array of numpy, pandas, polars or Arrow."""

    names: list[str]
    columns: list[Any]
    is_named: bool = True  # otherwise the names are x0, x1, …
    arrow_schema: Any = None  # of an Arrow table, whose metadata may say what its columns mean

    @property
    def n_rows(self) -> int:
        return len(self.columns[0]) if self.columns else 0


def _is_of(data: Any, library: str, *kinds: str) -> bool:
    module = sys.modules.get(library)
    return module is not None and isinstance(data, tuple(getattr(module, kind) for kind in kinds))


def is_arrow_stream(data: Any) -> bool:
    """Tables and frames offer Arrow's stream protocol too, but `frame_of` knows more of them."""
    is_frame = any(_is_of(data, library, "DataFrame", "Series") for library in ("pandas", "polars"))
    return hasattr(data, "__arrow_c_stream__") and not is_frame and not _is_of(data, "pyarrow", "Table")


def plain_rows(data: Any) -> tuple[list[str] | None, list[list[Any]]] | None:
    """A few rows that JSON holds as they are, with their columns' names if they have any. Otherwise None."""
    names = None
    if _is_of(data, "pandas", "DataFrame") and len(data) <= FEW_ROWS and data.size <= FEW_CELLS:
        if data.index.names != [None] or data.index.dtype.kind != "i" or not data.columns.is_unique:
            return None
        names, data = data.columns.tolist(), data.to_numpy(dtype=object).tolist()
    elif type(data) is np.ndarray and data.ndim == 2 and data.dtype.char in "fdil" and data.size <= FEW_CELLS:
        if 0 < len(data) <= FEW_ROWS and data.size and np.isfinite(data).all():
            return None, data.tolist()
        data = data.tolist()
    if type(data) is not list or not 0 < len(data) <= FEW_ROWS:
        return None
    if all(type(row) is dict for row in data):
        names = _keys(data)
        data = [[row.get(name) for name in names] for row in data]
    if not all(type(row) is list and len(row) == len(data[0]) for row in data):
        return None
    if not 0 < len(data) * len(data[0]) <= FEW_CELLS:
        return None
    if names and not (set(map(type, names)) == {str} and all(names) and "".join(names).isprintable()):
        return None
    cells = [cell for row in data for cell in row]
    if set(map(type, cells)) == {float} and all(map(isfinite, cells)):
        return names, data
    return (names, [list(map(json_cell, row)) for row in data]) if all(map(_is_plain, cells)) else None


def _is_plain(cell: Any) -> bool:
    if isinstance(cell, float):
        return not isinf(cell)
    if type(cell) is str:
        return len(cell) <= SHORT_TEXT and cell.isprintable()
    return cell is None or type(cell) is bool or (type(cell) is int and abs(cell) < 2**63)


def frame_of(data: Any) -> Frame:
    frame = _convert(data)
    if not frame.n_rows:
        raise no_rows()
    return frame


def _convert(data: Any) -> Frame:
    if isinstance(data, Table):
        data = data._cells if _is_of(data._cells, "pyarrow", "Table") else data._cells.to_pydict()
    if _is_of(data, "pandas", "Series"):
        data = data.to_frame("x0" if data.name is None else data.name)
    if _is_of(data, "pandas", "DataFrame"):
        return _from_pandas(data)
    if _is_of(data, "polars", "Series"):
        data = data.to_frame()
    if _is_of(data, "polars", "DataFrame"):
        return Frame(data.columns, data.get_columns())
    if _is_of(data, "pyarrow", "Table"):
        return Frame(data.column_names, data.columns, arrow_schema=data.schema)
    if isinstance(data, np.ndarray):
        return _from_array(data)
    if isinstance(data, Mapping):
        return _from_columns(list(data.items()))
    if isinstance(data, list | tuple):
        return _from_rows(data)
    raise wrong_data_type(data)


def wrong_data_type(data: Any) -> TypeError:
    return TypeError(f"`data` is a {type(data).__name__}. Pass {KINDS}.")


def _from_pandas(frame: Any) -> Frame:
    """An index is data if it has a name or holds times. Otherwise it only numbers the rows."""
    index = []
    for level, name in enumerate(frame.index.names):
        values = frame.index.get_level_values(level)
        if name is None and str(values.dtype).startswith(("datetime", "period")):
            name = "index"
        if name is not None and name not in frame.columns:
            index.append((name, values))
    return _from_columns([*index, *frame.items()])


def _from_array(array: np.ndarray) -> Frame:
    if array.ndim not in ((1,) if array.dtype.names else (1, 2)):
        detail = f"The array has {array.ndim} dimensions, and a table has rows and columns. Reshape it."
        raise InvalidRequest("bad_shape", detail)
    if array.dtype.names:
        return _from_columns([(name, array[name]) for name in array.dtype.names])
    array = np.asarray(array) if isinstance(array, np.matrix) else array
    columns = [array] if array.ndim == 1 else list(array.T)
    return Frame(position_names(len(columns)), columns, is_named=False)


def _from_columns(columns: list[tuple[Any, Any]]) -> Frame:
    for name, values in columns:
        if isinstance(values, str) or not hasattr(values, "__len__"):
            detail = f"Column {name!r} is one value, not a list of them. Send one record as [record]."
            raise InvalidRequest("bad_shape", detail)
        if len(values) != len(columns[0][1]):
            detail = f"Columns {columns[0][0]!r} and {name!r} differ in length. Fill the shorter with None."
            raise InvalidRequest("bad_shape", detail)
    return Frame([str(name) for name, _ in columns], [_column(values) for _, values in columns])


def _column(values: Any) -> Any:
    dtype = str(getattr(values, "dtype", ""))
    if dtype.startswith("period"):
        return values.array.to_timestamp()
    if dtype == "category" and str(values.dtype.categories.dtype).startswith(("interval", "period")):
        return values.array.rename_categories(str)  # such as the bins of pandas.cut
    is_array = dtype or _is_of(values, "pyarrow", "Array", "ChunkedArray")
    return values if is_array else list(values)


def _from_rows(rows: Sequence[Any]) -> Frame:
    if not rows:
        raise no_rows()
    are_records = isinstance(rows[0], Mapping)
    for number, row in enumerate(rows, 1):
        if isinstance(row, Mapping) != are_records:
            detail = f"Row {number} is not like the first. Give every row as a list, or every row as a dict."
            raise InvalidRequest("bad_row", detail)
    if are_records:
        keys = _keys(rows)
        return Frame(list(map(str, keys)), [[row.get(key) for row in rows] for key in keys])
    rows = [row if isinstance(row, list | tuple | np.ndarray) else [row] for row in rows]
    for number, row in enumerate(rows, 1):
        if len(row) != len(rows[0]):
            detail = f"Row {number} has {len(row)} values for {len(rows[0])} columns. Write None for a missing one."
            raise InvalidRequest("ragged_row", detail)
    return Frame(position_names(len(rows[0])), list(map(list, zip(*rows, strict=True))), is_named=False)


def _keys(records: Sequence[Mapping[Any, Any]]) -> list[Any]:
    return list(dict.fromkeys(chain.from_iterable(records)))


def values_of(column: Any) -> list[Any]:
    """As Python's objects."""
    if isinstance(column, np.ndarray) and column.dtype.kind in "mM":
        return list(column)  # `tolist` would give nanoseconds as integers
    for method in ("to_pylist", "to_list", "tolist"):
        if hasattr(column, method):
            return getattr(column, method)()
    return list(column)


def categories_of(column: Any) -> tuple[list[Any], bool] | None:
    """Those that a column of pandas or polars declares, and whether they are ordered."""
    dtype: Any = getattr(column, "dtype", None)
    if _is_of(dtype, "pandas", "CategoricalDtype"):
        return list(map(json_cell, dtype.categories)), bool(dtype.ordered)
    if _is_of(dtype, "polars", "Enum"):
        return dtype.categories.to_list(), True
    return None


def time_zone_of(column: Any) -> str | None:
    """The named zone of a column of pandas or polars. The cells' own offsets leave it in doubt."""
    dtype: Any = getattr(column, "dtype", None)
    if _is_of(dtype, "pandas", "DatetimeTZDtype"):
        return getattr(dtype.tz, "key", None) or getattr(dtype.tz, "zone", None)  # zoneinfo's, or pytz's
    return dtype.time_zone if _is_of(dtype, "polars", "Datetime") else None


def json_cell(value: Any) -> Any:
    """As a JSON value. A duration is in seconds."""
    if type(value) in (str, int, bool):
        return value
    if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim):
        return [json_cell(each) for each in value]
    if isinstance(value, np.datetime64 | np.timedelta64):
        value = value.astype(f"{value.dtype.kind}8[us]")
    if isinstance(value, np.generic):
        value = value.item()
    pandas = sys.modules.get("pandas")
    if value is np.ma.masked or (pandas and (value is pandas.NA or value is pandas.NaT)):
        return None
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, timedelta):
        return value.total_seconds()
    if isinstance(value, Decimal):
        value = int(value) if value.as_tuple().exponent == 0 else float(value)
    if isinstance(value, float) and value != value:
        return None
    return str(value) if isinstance(value, UUID) else value
