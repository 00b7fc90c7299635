"""From a table to a matrix of floats: missing values, categories and scaling.

A standardised column adds 2, on average, to the squared distance between two rows, and so does a
mismatch in a one-hot column. A column with two values gets the same gap, √2. Standardising it
would make a flag that is set in a share p of the rows add 1/p, and a radial kernel would find such
rows far from all others.
"""

from collections.abc import Sequence
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from sklearn.preprocessing import MaxAbsScaler, StandardScaler
from sklearn.utils import check_array
from sklearn.utils.validation import check_is_fitted

from jaxkern.tables.column_reader import ColumnReader, Numbers, varies
from jaxkern.tables.frames import Frame
from jaxkern.tables.names import listing, locate, quote
from jaxkern.tables.schema import Schema


class Preprocessor(ColumnReader):
    """Impute, one-hot encode and scale a data frame, an array or a sparse matrix.

    Output feature `j` is `(value - center_[j]) * factor_[j]`, where the value is a number
    (`fill_[j]` if missing) or a category's 0 or 1. The factor is 0 for a feature that was constant
    in training. Sparse input stays sparse: it is divided by each column's largest magnitude.
    `scale=False` leaves numbers as they are.

    A frame's columns are read by the rules for a file's: text may hold numbers, dates, codes or
    categories, and a date counts as its days since 1970. A column of pandas' categorical type
    gets one feature for each declared category, so that all folds of a table have the same
    features, and a kernel can have one length for each.

    >>> import pandas as pd
    >>> table = pd.DataFrame({"size": [1.0, 2.0, 3.0], "colour": ["red", "blue", "red"]})
    >>> Preprocessor().fit(table).get_feature_names_out().tolist()
    ['size', 'colour=blue', 'colour=red']
    """

    _first_number: ClassVar[int] = 1
    _takes_ranks: ClassVar[bool] = False

    def __init__(self, scale: bool = True) -> None:
        self.scale = scale

    def fit(self, X: Any, y: ArrayLike | None = None) -> Self:
        table, self.sparse_ = self._open_training(X), sparse.issparse(X)
        if self.sparse_:
            values = check_array(table, accept_sparse="csr")
        else:
            columns = self._fit_columns(table)
            unused = ~varies(columns) if self.scale else np.isnan(columns).all(axis=0)
            values, self.ignored_ = self._one_hot_encoded(columns), np.flatnonzero(unused).tolist()
        width = values.shape[1]
        self.fill_, self.center_, self.factor_ = np.zeros(width), np.zeros(width), np.ones(width)
        if not self.sparse_:
            self._fit_dense(values)
        elif self.scale:
            largest = MaxAbsScaler().fit(values).max_abs_
            self.factor_ = np.divide(1, largest, out=np.zeros(width), where=largest > 0)
        return self

    def follow(self, schema: Schema) -> Self:
        super().follow(schema)
        self.factor_[list(schema.ignored)] = 0
        return self

    def _fit_dense(self, values: np.ndarray) -> None:
        numeric = ~self._one_hot()
        changes = varies(values)
        self.factor_[~numeric] = (
            changes[~numeric] if self.scale else values[:, ~numeric].any(axis=0)
        )
        if not numeric.any():
            return
        given = values[:, numeric]
        self.fill_[numeric] = np.nanmedian(np.where(np.isnan(given).all(axis=0), 0, given), axis=0)
        numbers = np.where(np.isnan(given), self.fill_[numeric], given)
        if not self.scale:
            return
        low, high = numbers.min(axis=0), numbers.max(axis=0)
        two_valued = ((given == low) | (given == high) | np.isnan(given)).all(axis=0)
        with np.errstate(over="ignore", invalid="ignore"):
            scaler = StandardScaler().fit(numbers)
        if not np.isfinite(scaler.var_).all():
            name = self.feature_sources()[np.flatnonzero(numeric)[np.argmax(high - low)]]
            raise ValueError(f"Column {quote(name)} is too large to scale. Correct its extremes.")
        spread = np.where(two_valued, (high - low) / np.sqrt(2), scaler.scale_)
        self.center_[numeric] = np.where(two_valued, low, scaler.mean_)
        self.factor_[numeric] = np.divide(1, spread, out=0 * spread, where=changes[numeric])

    def transform(self, X: Any) -> Numbers:
        table = self._open(X, self)
        if self.sparse_:
            table = self._read(table).values if isinstance(table, Frame) else table
            values = sparse.csr_array(
                check_array(table, accept_sparse="csr", dtype=float), copy=True
            )
            values.data *= self.factor_[values.indices]
            values.eliminate_zeros()
            return values
        if self.named_ and self.categories_ and not isinstance(table, Frame):
            raise ValueError(f"Give a data frame with the columns {listing(self.columns_)}.")
        values = self._one_hot_encoded(self._read(table).values)
        return (np.where(np.isnan(values), self.fill_, values) - self.center_) * self.factor_

    def notes(self, X: Any) -> list[str]:
        """Sentences on the missing values and the unseen categories in `X`."""
        table = self._open(X, self)
        if self.sparse_:
            return []
        reading, sources = self._read(table), self.feature_sources()
        notes = self._filled_notes(reading)
        for j, column in reading.categorical.items():
            seen = np.flatnonzero(self.factor_[sources == column.name])
            notes += self._unknown_notes(column, ~np.isin(reading.values[:, j], seen))
        return notes

    def get_feature_names_out(self, input_features: ArrayLike | None = None) -> np.ndarray:
        """A number's column name, and `column=category` for a category."""
        check_is_fitted(self)
        names = []
        for name in self.columns_:
            levels = self.categories_.get(name)
            names += [f"{name}={level or '(missing)'}" for level in levels] if levels else [name]
        return np.array(names, dtype=object)

    def feature_sources(self) -> np.ndarray:
        """The name of each output feature's column. A matrix's columns are x1, x2 and so on."""
        check_is_fitted(self)
        names = self.columns_
        widths = [len(self.categories_.get(name, [name])) for name in names]
        return np.repeat(np.array(names, dtype=object), widths)

    def features_of(self, columns: Sequence[str]) -> list[int]:
        """The output features of some columns, as `Kernel.on` takes them."""
        sources, names = self.feature_sources(), self.columns_
        chosen = [names[position] for position in locate(columns, names)]
        return [int(j) for name in chosen for j in np.flatnonzero(sources == name)]

    def _one_hot(self) -> np.ndarray:
        return np.array([name in self.categories_ for name in self.feature_sources()])

    def _one_hot_encoded(self, columns: np.ndarray) -> np.ndarray:
        """The features before imputation and scaling."""
        if self.categories_:
            blocks = [
                values[:, None] == np.arange(len(self.categories_[name]))
                if name in self.categories_
                else values[:, None]
                for name, values in zip(self.columns_, columns.T, strict=True)
            ]
            columns = np.hstack(blocks)
        if (infinite := np.isinf(columns).any(axis=0)).any():
            name = quote(self.feature_sources()[infinite.argmax()])
            raise ValueError(f"Column {name} contains infinity. Correct or empty those cells.")
        return columns.astype(float, copy=False)
