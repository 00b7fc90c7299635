"""Any table in memory as columns of NumPy values. Narwhals reads the frames of every library."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
from sklearn.utils import check_array

from jaxkern.io.cells import Cells
from jaxkern.io.dates import is_zone


@dataclass(frozen=True)
class FrameColumn:
    """A column in a form that does not depend on its library.

    Attributes:
        values: Numbers, Booleans, `datetime64`, `timedelta64` or objects.
        rows: Each value's position in the frame.
        zone: That of dates which have one. Their values are then in UTC.
    """

    name: str
    values: np.ndarray
    rows: np.ndarray
    zone: str = ""

    def take(self, chosen: np.ndarray) -> "FrameColumn":
        return replace(self, values=self.values[chosen], rows=self.rows[chosen])

    def objects(self) -> np.ndarray:
        """The values, with dates and durations as the objects that print them."""
        return pd.Series(self.values).to_numpy(object) if self.is_temporal else self.values

    def cells(self, weights: np.ndarray | None = None) -> Cells:
        return replace(Cells.of(self.name, self.objects(), self.rows + 1, "Row"), weights=weights)

    @property
    def is_temporal(self) -> bool:
        return self.values.dtype.kind in "mM"


class Frame:
    """A data frame, a list of dicts, or without names an array or a list of rows.

    Args:
        infer: Whether a column of Python objects takes the type that they share. Only training may
            ask for it, since the type depends on all the rows.
    """

    def __init__(self, X: Any, infer: bool = False) -> None:
        self.named = has_names(X)
        if is_records(X) or not self.named:
            X = _as_pandas(X).infer_objects() if infer else _as_pandas(X)
        # pandas allows any label, and repeats. Narwhals needs distinct ones.
        repeats = isinstance(X, pd.DataFrame) and X.columns.has_duplicates
        frame = nw.from_native(X.set_axis(range(X.shape[1]), axis=1) if repeats else X)
        self._frame = frame.collect() if isinstance(frame, nw.LazyFrame) else frame
        self._keys = self._frame.columns
        self.labels = list(X.columns) if repeats else self._keys
        self.n_rows = len(self._frame)
        if not (self.n_rows and self.labels):
            shape = self.n_rows, len(self.labels)
            raise ValueError(f"The table has shape {shape}. It needs a row and a column.")

    def column(self, position: int, name: str) -> FrameColumn:
        series, rows = self._series(position), np.arange(self.n_rows)
        dtype = series.dtype
        zone = (dtype.time_zone if isinstance(dtype, nw.Datetime) else None) or ""
        if not isinstance(dtype, nw.String | nw.Categorical | nw.Enum) and is_zone(zone):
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
        series = self._series(position)
        if isinstance(series.dtype, nw.Enum):
            return list(series.dtype.categories), True
        if not isinstance(series.dtype, nw.Categorical):
            return None
        # Polars shares one list among all its categorical columns.
        if series.implementation.is_polars():
            return [], False
        # Narwhals gives only the categories that are used, and as text.
        if isinstance(dtype := getattr(series.to_native(), "dtype", None), pd.CategoricalDtype):
            return list(dtype.categories), bool(dtype.ordered)
        codes = series.to_arrow()
        return codes.dictionary.to_pylist(), codes.type.ordered

    def _series(self, position: int) -> nw.Series[Any]:
        return self._frame.get_column(self._keys[position])


def has_names(X: Any) -> bool:
    """Whether the columns of `X` go by name."""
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
