"""From a table to one number for each feature, in its own units, as `Tabular` takes it."""

import warnings
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from jaxkern.kernels.sparse_input import canonical, is_wide
from jaxkern.tables import identifiers
from jaxkern.tables.column_reader import (
    ColumnReader,
    Numbers,
    Reading,
    UnknownCategoryWarning,
    varies,
)
from jaxkern.tables.dates import PARTS, local_times, meaningful_parts
from jaxkern.tables.names import listing, locate, quote
from jaxkern.tables.weights import checked_weights, merge_copies

# The square of a larger value may overflow.
_LARGEST = 1e150
# A small table keeps this many categories of a column, even if each occurs once.
_FEW = 20
# Text of more characters is taken for free text, not for the name of a category.
_LONGEST_NAME = 40


class TableEncoder(ColumnReader):
    """Gives a number as it is, a date or a duration in days, and a category as a code.

    It takes a pandas, Polars or Arrow frame or a list of dicts by name, and an array by position.
    Text is read by the rules for a file's.

    The first features are the columns, in order. An ordered category is its rank, and a new
    category gets the code −1, with a warning. A missing number becomes the median, and an infinite
    one the most extreme of training. A column that was constant, or that numbers the rows, is
    always 0. Then come a flag for each column of numbers that had gaps in training, and each
    date's weekday, hour and time of year, as far as training's dates give them a meaning.

    A wide sparse matrix stays sparse, and gets no more features. A missing number in it is 0.

    Args:
        keep: The names of columns to use even if they look like row numbers, or True for all.

    Attributes:
        categorical_: The positions of the features that hold codes.
        flagged_: The positions of the columns that have a flag.
        date_parts_: The column's position and the name of each feature of a date.
        free_text_: The columns with many texts that occur once. A new one gives no warning.
        summary_: Each column's least, median and greatest value.
        sparse_: Whether the features are sparse.
        fit_notes_: Sentences on row numbers and free text, which a user may have meant otherwise.

    Examples:
        >>> table = pd.DataFrame({"size": [1.0, None, 3.0], "colour": ["red", "blue", "red"]})
        >>> TableEncoder().fit_transform(table).tolist()
        [[1.0, 1.0, 0.0], [2.0, 0.0, 1.0], [3.0, 1.0, 0.0]]
    """

    _first_number: ClassVar[int] = 0
    _takes_ranks: ClassVar[bool] = True

    def __init__(self, keep: Sequence[str] | bool = False) -> None:
        self.keep = keep

    def fit(
        self, X: Any, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Decide how each column is read.

        Args:
            y: Classes, or a regression's floats. They tell a row number from a feature.
            sample_weight: A row counts as that many copies of itself.
        """
        self.fit_features(X, y, sample_weight)
        return self

    def fit_transform(
        self, X: Any, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None
    ) -> Numbers:
        """`fit` and `transform`. The table is read once, unless some rows have no weight."""
        features = self.fit_features(X, y, sample_weight)
        all_read = checked_weights(sample_weight, features.shape[0]).all()
        return features if all_read else self.features_for(self, X)

    def fit_features(
        self, X: Any, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None
    ) -> Numbers:
        """Fit, and return the features as a matrix, whatever `set_output` says.

        A dense row of weight zero is not read. It gets the features of another row.
        """
        table = self._open_training(X)
        weights = checked_weights(sample_weight, table.shape[0])
        self.flagged_ = np.zeros(0, int)
        self.date_parts_: list[tuple[int, str]] = []
        self.free_text_: list[str] = []
        self.fit_notes_: list[str] = []
        self.sparse_ = is_wide(table, weights)
        if self.sparse_:
            self._fit_sparse(canonical(sparse.csr_array(table)[weights > 0]))
            features = self.features_for(self, table)
        else:
            values, present = self._fit_columns(table, weights), weights > 0
            values = self._fit_dense(values, _as_targets(y, present), weights[present])
            features = self._features(values)[np.cumsum(present) - 1]
        for j in np.flatnonzero(np.abs(self.summary_).max(axis=0) > _LARGEST):
            name = quote(self.columns_[j])
            raise ValueError(f"Column {name} is too large. Correct its extremes.")
        return features

    def transform(self, X: Any) -> Numbers:
        return self.features_for(self, X)

    def features_for(self, estimator: BaseEstimator, X: Any) -> Numbers:
        """`transform`, always to a matrix. An error in the number of columns names `estimator`."""
        table = self._open(X, estimator)
        if self.sparse_:
            least, _, greatest = self.summary_
            rows = canonical(table if sparse.issparse(table) else self._read(table).values)
            at, ends = rows.indices, np.isinf(rows.data)
            rows.data[ends] = rows.data[ends].clip(least[at[ends]], greatest[at[ends]])
            rows.data[least[at] == greatest[at]] = 0
            rows.eliminate_zeros()
            return rows
        reading = self._read(table)
        if notes := self._new_categories(reading):
            warnings.warn(" ".join(notes), UnknownCategoryWarning, stacklevel=3)
        return self._features(self._with_ranks(reading.values))

    def _features(self, values: np.ndarray) -> np.ndarray:
        least, median, greatest = self.summary_
        values = np.where(np.isinf(values), values.clip(least, greatest), values)
        gaps, names = np.isnan(values), self.columns_ if self.date_parts_ else []
        dated = {j for j, _ in self.date_parts_}
        times = {j: local_times(values[:, j], self.dates_[names[j]]) for j in dated}
        parts = [PARTS[part].of(times[j]) for j, part in self.date_parts_]
        features = [np.where(gaps, median, values), gaps[:, self.flagged_], *parts]
        return np.ascontiguousarray(np.column_stack(features))

    @property
    def categorical_(self) -> tuple[int, ...]:
        coded = self.categories_.keys() - self.ordered_
        columns = [j for j, name in enumerate(self.columns_) if name in coded] if coded else []
        parts = enumerate(self.date_parts_, self.n_features_in_ + len(self.flagged_))
        return (*columns, *(j for j, (_, part) in parts if PARTS[part].categorical))

    def notes(self, X: Any) -> list[str]:
        """Sentences on new categories in `X`, and on gaps in columns that had none in training."""
        table = self._open(X, self)
        if self.sparse_:
            return []
        reading = self._read(table)
        return self._filled_notes(reading, self.flagged_) + self._new_categories(reading)

    def get_feature_names_out(self, input_features: ArrayLike | None = None) -> np.ndarray:
        """The columns' names, and then such as `age (missing)` and `day (weekday)`."""
        derived, names = self._derived(), self.columns_
        return np.array(names + [f"{names[j]} ({what})" for j, what in derived], dtype=object)

    def feature_sources(self) -> np.ndarray:
        """The name of each output feature's column. An array's columns are x0, x1 and so on."""
        derived, names = self._derived(), self.columns_
        return np.array(names + [names[j] for j, _ in derived], dtype=object)

    def _had_gaps(self) -> set[str]:
        names = self.columns_
        return super()._had_gaps() | {names[j] for j in self.flagged_}

    def _derived(self) -> list[tuple[int, str]]:
        check_is_fitted(self)
        return [(j, "missing") for j in self.flagged_] + self.date_parts_

    def _fit_sparse(self, rows: sparse.csr_array) -> None:
        rows.data[np.isinf(rows.data)] = 0
        least, greatest = (end.toarray().ravel() for end in (rows.min(axis=0), rows.max(axis=0)))
        self.summary_ = np.stack([least, np.zeros_like(least), greatest])

    def _fit_dense(
        self, values: np.ndarray, y: np.ndarray | None, weights: np.ndarray
    ) -> np.ndarray:
        """Choose the columns, categories and date parts. Return `values` in the new codes."""
        values, names = self._with_ranks(values), self.columns_
        gaps = np.isnan(values)
        partly = gaps.any(axis=0) & ~gaps.all(axis=0)
        used = varies(values) | partly
        rows, copies = merge_copies(values, y, weights)
        used[self._row_numbers(values[rows], None if y is None else y[rows], copies, used)] = False
        is_only, mostly_once = used.sum() == 1, []
        for j in np.flatnonzero(used).tolist():
            if (name := names[j]) in self.dates_:
                times = local_times(values[:, j], self.dates_[name])
                self.date_parts_ += [(j, part) for part in meaningful_parts(times)]
            elif name in self.categories_ and name not in self.ordered_:
                codes = values[:, j].astype(int)
                renumbered, is_text = self._fit_codes(name, codes[rows], copies, is_only)
                values[:, j], used[j] = renumbered[codes], bool(self.categories_[name])
                if is_text:
                    mostly_once.append(name)
        for j in np.flatnonzero(~used).tolist():
            self.categories_.pop(names[j], None)
        self.ordered_ = [name for name in self.ordered_ if name in self.categories_]
        self.ignored_, self.flagged_ = np.flatnonzero(~used).tolist(), np.flatnonzero(partly & used)
        self.summary_ = np.zeros((3, len(names)))
        for j in np.flatnonzero(used).tolist():
            self.summary_[:, j] = _summary(values[:, j], weights)
        if mostly_once:
            self.fit_notes_.append(
                f"Most values of {listing(mostly_once)} are text that occurs once, which says "
                "nothing of other rows. If they are quantities, such as $12 or 5 kg, convert them "
                "to numbers."
            )
        return np.where(used, values, np.nan)

    def _row_numbers(
        self, values: np.ndarray, y: np.ndarray | None, copies: np.ndarray, used: np.ndarray
    ) -> list[int]:
        """The positions of the columns that number these distinct rows."""
        if self.keep is True:
            return []
        names = self.columns_
        kept = locate([self.keep] if isinstance(self.keep, str) else self.keep or [], names)
        found = [
            j
            for j in np.flatnonzero(used).tolist()
            if not (j in kept or names[j] in self.categories_ or names[j] in self.dates_)
            and identifiers.numbers_rows(names[j], values[:, j], y, copies, first=j == 0)
        ]
        # If no other column is left, the row number is kept: it is the x of a curve.
        if len(found) in (0, used.sum()):
            return []
        self.fit_notes_.append(
            f"Left out {listing(names[j] for j in found)}: an identifier or a row index. If it is "
            "a measurement, name it in keep."
        )
        return found

    def _fit_codes(
        self, name: str, codes: np.ndarray, copies: np.ndarray, is_only: bool
    ) -> tuple[np.ndarray, bool]:
        """Drop a column's unused categories, and in free text also those that occur once.

        Returns:
            Each old code's new one, and whether the column is mostly text that occurs once.
        """
        levels = self.categories_[name]
        counts = np.bincount(codes, minlength=len(levels))
        kept, is_text = counts > 0, False
        present = codes != (levels.index("") if "" in levels else -1)
        if present.any() and identifiers.mostly_once(codes[present], copies[present]):
            many = kept.sum() > _FEW
            # In a table of one column, a category's rows with equal targets were merged as copies,
            # so it seems to occur once. Short names are therefore kept.
            if many and not (is_only and max(map(len, levels)) <= _LONGEST_NAME):
                kept, is_text = counts > 1, True
            else:
                is_text = 2 * np.count_nonzero(np.bincount(codes, copies) == 1) > copies.sum()
            if many and is_text:
                self.free_text_.append(name)
        self.categories_[name] = [text for text, keep in zip(levels, kept, strict=True) if keep]
        return np.where(kept, np.cumsum(kept) - 1, -1), is_text

    def _with_ranks(self, values: np.ndarray) -> np.ndarray:
        """`values`, changed in place: an ordered category is its rank, or NaN if missing or new."""
        for name in self.ordered_:
            j, levels = self.columns_.index(name), self.categories_[name]
            listed = np.array([*map(bool, levels), False])
            values[:, j] = np.where(listed, np.cumsum(listed) - 1, np.nan)[values[:, j].astype(int)]
        return values

    def _new_categories(self, reading: Reading) -> list[str]:
        return [
            note
            for j, column in reading.categorical.items()
            if column.name not in self.free_text_
            for note in self._unknown_notes(column, reading.values[:, j] < 0)
        ]


def _as_targets(y: ArrayLike | None, rows: np.ndarray) -> np.ndarray | None:
    """A regression's floats or class numbers, for the masked `rows`. None for several targets."""
    if y is None or (given := np.asarray(y)).shape != rows.shape:
        return None
    return (given if given.dtype.kind == "f" else pd.factorize(given)[0])[rows]


def _summary(values: np.ndarray, weights: np.ndarray) -> tuple[float, float, float]:
    """The least, the weighted median and the greatest of the finite values."""
    finite = np.isfinite(values)
    distinct, which = np.unique(values[finite], return_inverse=True)
    if not len(distinct):
        return 0, 0, 0
    below = np.cumsum(np.bincount(which, weights[finite]))
    # If exactly half the weight lies below a value, up to rounding, average it with the next.
    middle = distinct[np.searchsorted(below, below[-1] * np.array([0.5 - 1e-12, 0.5 + 1e-12]))]
    return distinct[0], (middle / 2).sum(), distinct[-1]
