"""Any table in memory as columns of NumPy values. Narwhals reads the frames of every library."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
from sklearn.utils import check_array

from jaxkern.tables.cells import Cells
from jaxkern.tables.dates import is_zone

# Types that are read as Python objects. NumPy lacks them, and converting an Arrow dictionary to
# NumPy replaces its nulls by a category.
_OBJECTS = (nw.String, nw.Categorical, nw.Enum, nw.Int128, nw.UInt128)


@dataclass(frozen=True)
class FrameColumn:
    """A column in a form that does not depend on its library.

    Attributes:
        values: Numbers, Booleans, `datetime64`, `timedelta64` or objects.
        rows: Each value's position in the frame.
        zone: The time zone of a column of dates, if it has one. The values are then in UTC.
    """

    name: str
    values: np.ndarray
    rows: np.ndarray
    zone: str = ""

    def take(self, chosen: np.ndarray | slice) -> "FrameColumn":
        return replace(self, values=self.values[chosen], rows=self.rows[chosen])

    def objects(self) -> np.ndarray:
        """The values, with dates and durations as the objects that print them."""
        temporal = self.values.dtype.kind in "mM"
        return pd.Series(self.values).to_numpy(object) if temporal else self.values

    def cells(self, weights: np.ndarray | None = None) -> Cells:
        return replace(Cells.of(self.name, self.objects(), self.rows + 1, "Row"), weights=weights)


class Frame:
    """One view of a data frame or a list of dicts (`named`), or of an array or a list of rows.

    Args:
        infer: Whether a column of Python objects takes the type that they share. Only training may
            ask for it, since the type depends on all the rows.
    """

    def __init__(self, X: Any, infer: bool = False) -> None:
        X = _as_known_frame(X)
        self.named = _has_names(X)
        if is_records(X) or not self.named:
            X = _as_pandas(X).infer_objects() if infer else _as_pandas(X)
        if not isinstance(X, pd.DataFrame):
            X = nw.from_native(X)
        self._frame = X.collect() if isinstance(X, nw.LazyFrame) else X
        self.labels, self.n_rows = list(self._frame.columns), len(self._frame)
        self.shape = self.n_rows, len(self.labels)
        if not all(self.shape):
            raise ValueError(f"The table has shape {self.shape}. It needs a row and a column.")

    def column(self, position: int, name: str) -> FrameColumn:
        native, rows = self._native(position), np.arange(self.n_rows)
        if isinstance(native, pd.Series):
            # Most columns are NumPy's already, and Narwhals would double the time for one row.
            if isinstance(kind := native.dtype, np.dtype) and kind.kind in "biufmMO":
                return FrameColumn(name, native.to_numpy(), rows)
            # Older releases of Narwhals miss a zone such as America/New_York in this type.
            if isinstance(kind, pd.DatetimeTZDtype) and is_zone(zone := str(kind.tz)):
                return FrameColumn(name, native.array.tz_convert(None).to_numpy(), rows, zone)
        series = nw.from_native(native, series_only=True)
        dtype = series.dtype
        zone = (dtype.time_zone if isinstance(dtype, nw.Datetime) else None) or ""
        if not isinstance(dtype, _OBJECTS) and is_zone(zone):
            values = series.to_numpy()
            # With gaps, integers come as floats, in which long codes would run together.
            rounded = dtype.is_integer() and values.dtype.kind == "f"
            if values.dtype.kind == "c":
                raise ValueError(f"Column {name!r} is complex. Use two real columns for it.")
            if values.ndim == 1 and values.dtype.kind in "biufmM" and not rounded:
                return FrameColumn(name, values, rows, zone)
        return FrameColumn(name, np.fromiter(series.to_list(), object, self.n_rows), rows)

    def declared(self, position: int) -> tuple[list[Any], bool] | None:
        """The categories that a column's type lists, used or not, and whether they are ordered."""
        native = self._native(position)
        # Narwhals gives only the categories that are used, and as text.
        if isinstance(native, pd.Series) and isinstance(native.dtype, pd.CategoricalDtype):
            return list(native.dtype.categories), bool(native.dtype.ordered)
        series = nw.from_native(native, series_only=True)
        if isinstance(series.dtype, nw.Enum):
            return list(series.dtype.categories), True
        if not isinstance(series.dtype, nw.Categorical):
            return None
        # Polars shares one list among all its categorical columns.
        if series.implementation.is_polars():
            return [], False
        codes = series.to_arrow()
        return codes.dictionary.to_pylist(), codes.type.ordered

    def _native(self, position: int) -> Any:
        """A column in the library that holds its values."""
        frame, label = self._frame, self.labels[position]
        if not isinstance(frame, pd.DataFrame):
            return frame.get_column(label).to_native()
        # pandas may repeat a label, which Narwhals refuses in a whole frame.
        series = frame[label] if frame.columns.is_unique else frame.iloc[:, position]
        return series.array.__arrow_array__() if isinstance(series.dtype, pd.ArrowDtype) else series


def _as_known_frame(X: Any) -> Any:
    """Arrow's batches and NumPy's record arrays have names too, but Narwhals does not take them."""
    if isinstance(X, np.ndarray) and X.dtype.names:
        return pd.DataFrame(X)
    arrow = nw.dependencies.get_pyarrow()
    if arrow and isinstance(X, arrow.RecordBatch | arrow.RecordBatchReader):
        return arrow.table(X)
    return X


def _has_names(X: Any) -> bool:
    if isinstance(X, np.ndarray | list | tuple):
        return is_records(X)
    return isinstance(X, pd.DataFrame) or isinstance(
        nw.from_native(X, pass_through=True), nw.DataFrame | nw.LazyFrame
    )


def is_records(X: Any) -> bool:
    return isinstance(X, Sequence) and len(X) > 0 and all(isinstance(row, Mapping) for row in X)


def _as_pandas(X: Any) -> pd.DataFrame:
    """Records or rows, with each value as it is."""
    if isinstance(X, Mapping):
        raise ValueError("X is one dict. Give a list with a dict for each row, or a data frame.")
    if is_records(X):
        return pd.DataFrame(list(X), dtype=object)
    # NumPy would make text of every value in a list that holds some.
    kind = object if isinstance(X, list | tuple) else None
    X = check_array(X, dtype=kind, ensure_all_finite=False)
    return pd.DataFrame(X, dtype=object if X.dtype.kind in "OSTU" else None)
