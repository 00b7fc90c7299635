"""From a table to one number for each column, in its own units, as `Tabular` takes it."""

from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.utils import Tags, check_array
from sklearn.utils.validation import check_is_fitted

from jaxkern.io.frames import FrameReader
from jaxkern.io.names import count, listing, quote

# Beyond it, squares overflow.
_LARGEST = 1e150


class TableEncoder(FrameReader):
    """Gives a number as it is, a date or a duration in days, and a category as a code.

    A missing number becomes the median. A column that had such gaps in training also gets a flag
    for them, after all the columns. An infinite number becomes the most extreme one of training,
    and a new category gets the code −1. A frame's columns are found by name, and an array's by
    position. Text is read by the rules for a file's.

    Attributes:
        categorical_: The positions of the columns that hold codes.
        flagged_: The positions of the columns that have a flag.
        summary_: Each column's least, median and greatest value.

    Examples:
        >>> table = pd.DataFrame({"size": [1.0, None, 3.0], "colour": ["red", "blue", "red"]})
        >>> TableEncoder().fit_transform(table).tolist()
        [[1.0, 1.0, 0.0], [2.0, 0.0, 1.0], [3.0, 1.0, 0.0]]
    """

    def fit(self, X: Any, y: Any = None) -> Self:
        frame = _as_frame(X)
        self._fit_columns(frame)
        self.n_features_in_, self.named_ = frame.shape[1], isinstance(X, pd.DataFrame)
        values = self._numbers(frame)
        finite = np.where(np.isfinite(values), values, np.nan)
        finite[:, np.isnan(finite).all(axis=0)] = 0
        self.summary_ = np.nanquantile(finite, [0, 0.5, 1], axis=0)
        for j in np.flatnonzero(np.abs(self.summary_).max(axis=0) > _LARGEST):
            raise ValueError(
                f"Column {quote(self._names()[j])} is too large. Correct its extremes."
            )
        gaps = np.isnan(values)
        self.flagged_ = np.flatnonzero(gaps.any(axis=0) & ~gaps.all(axis=0))
        return self

    def transform(self, X: Any) -> np.ndarray:
        return self.features_for(self, X)

    def features_for(self, estimator: Any, X: Any) -> np.ndarray:
        """`transform`, on behalf of the estimator that an error names."""
        values, (least, median, greatest) = self._numbers(self._like(X, estimator)), self.summary_
        gaps = np.isnan(values)
        values = np.where(np.isinf(values), values.clip(least, greatest), values)
        return np.hstack([np.where(gaps, median, values), gaps[:, self.flagged_]])

    @property
    def categorical_(self) -> tuple[int, ...]:
        return tuple(j for j, name in enumerate(self._names()) if name in self.categories_)

    def notes(self, X: Any) -> list[str]:
        """Sentences on the gaps and the categories in `X` of which training had none."""
        frame = self._like(X, self)
        missing = np.isnan(self._numbers(frame)).sum(axis=0)
        missing[self.flagged_] = 0
        filled = (
            f"Filled {count(int(missing.sum()), 'missing number')} with the training median, "
            f"in {listing(np.array(self._names())[missing > 0].tolist())}."
        )
        seen = {name: np.arange(len(levels)) for name, levels in self.categories_.items()}
        return [filled] * bool(missing.any()) + self._unseen(frame, seen)

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """The columns' names, and then `name (missing)` for each flag."""
        names = self._names()
        return np.array(names + [f"{names[j]} (missing)" for j in self.flagged_], dtype=object)

    def feature_sources(self) -> np.ndarray:
        """The name of each output feature's column. An array's columns are x0, x1 and so on."""
        names = np.array(self._names(), dtype=object)
        return np.append(names, names[self.flagged_])

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags

    def _numbers(self, frame: pd.DataFrame) -> np.ndarray:
        return np.column_stack([values for _, values in self._read(frame)]).astype(float)

    def _like(self, X: Any, estimator: Any) -> pd.DataFrame:
        """`X` as a frame with the names of training."""
        check_is_fitted(self)
        frame = _as_frame(X)
        if self.named_ and isinstance(X, pd.DataFrame):
            return frame
        if frame.shape[1] != self.n_features_in_:
            raise ValueError(
                f"X has {frame.shape[1]} features, but {type(estimator).__name__} is expecting "
                f"{self.n_features_in_} features as input."
            )
        return frame.set_axis(self._names(), axis=1)


def _as_frame(X: Any) -> pd.DataFrame:
    if not isinstance(X, pd.DataFrame):
        X = X.toarray() if sparse.issparse(X) else X
        # NumPy would make text of every value in a list that holds some.
        kind = object if isinstance(X, list | tuple) else None
        X = check_array(X, dtype=kind, ensure_all_finite=False)
        return pd.DataFrame(X, columns=[f"x{j}" for j in range(X.shape[1])]).infer_objects()
    if not X.size:
        raise ValueError(f"The table has shape {X.shape}. It needs a row and a column.")
    if not len(durations := np.flatnonzero([dtype.kind == "m" for dtype in X.dtypes])):
        return X
    X = X.copy()
    for j in durations:
        X.isetitem(j, X.iloc[:, j] / pd.Timedelta(days=1))
    return X
