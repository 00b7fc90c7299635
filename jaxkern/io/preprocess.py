"""From a table to a matrix of floats: missing values, categories and scaling.

A standardised column adds 2, on average, to the squared distance between two rows, and so does a
mismatch in a one-hot column. A column with two values gets the same gap, √2. Standardising it
would make a flag that is set in a share p of the rows add 1/p, and a radial kernel would find such
rows far from all others.
"""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.preprocessing import MaxAbsScaler, StandardScaler
from sklearn.utils import Tags, check_array
from sklearn.utils.validation import check_is_fitted

from jaxkern.io.frames import FrameReader
from jaxkern.io.names import count, listing, locate, quote
from jaxkern.io.schema import Schema

_VERSION = 1
_ARRAYS = ("fill", "center", "factor")


class Preprocessor(FrameReader):
    """Impute, one-hot encode and scale a data frame, an array or a sparse matrix.

    Output feature `j` is `(value - center_[j]) * factor_[j]`, where the value is a number
    (`fill_[j]` if missing) or a category's 0 or 1. The factor is 0 for a feature that was constant
    in training. Sparse input stays sparse: it is divided by each column's largest magnitude.
    `scale=False` leaves numbers as they are.

    A frame's columns are read by the rules for a file's: text may hold numbers, dates, codes or
    categories, and a date counts as its days since 1970. A column of pandas' categorical type
    gets one feature for each declared category, so that all folds of a table have the same
    features, and a kernel can have one length for each.

    >>> table = pd.DataFrame({"size": [1.0, 2.0, 3.0], "colour": ["red", "blue", "red"]})
    >>> Preprocessor().fit(table).get_feature_names_out().tolist()
    ['size', 'colour=blue', 'colour=red']
    """

    def __init__(self, scale: bool = True) -> None:
        self.scale = scale

    def fit(self, X: Any, y: Any = None) -> Self:
        self.sparse_ = sparse.issparse(X)
        self._fit_columns(X)
        self.n_features_in_ = np.shape(X)[1] if self.columns_ else _matrix(X).shape[1]
        values = self._encode(X)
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
        varies = np.fmax.reduce(values) > np.fmin.reduce(values)
        self.factor_[~numeric] = values[:, ~numeric].any(axis=0)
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
        self.factor_[numeric] = np.divide(1, spread, out=0 * spread, where=varies[numeric])

    def transform(self, X: Any) -> Any:
        check_is_fitted(self)
        values = self._encode(X)
        if self.sparse_:
            values = sparse.csr_array(values, copy=True)
            values.data *= self.factor_[values.indices]
            values.eliminate_zeros()
            return values
        return (np.where(np.isnan(values), self.fill_, values) - self.center_) * self.factor_

    def notes(self, X: Any) -> list[str]:
        """Sentences on the missing values and the unseen categories in `X`."""
        check_is_fitted(self)
        if self.sparse_:
            return []
        notes = []
        missing, sources = np.isnan(self._encode(X)).sum(axis=0), self.feature_sources()
        if missing.any():
            notes.append(
                f"Filled {count(int(missing.sum()), 'missing number')} with the training median, "
                f"in {listing(sources[missing > 0])}."
            )
        seen = {name: np.flatnonzero(self.factor_[sources == name]) for name in self.categories_}
        return notes + self._unseen(X, seen)

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """A number's column name, and `column=category` for a category."""
        names = []
        for name in self._names():
            levels = self.categories_.get(name)
            names += [f"{name}={level or '(missing)'}" for level in levels] if levels else [name]
        return np.array(names, dtype=object)

    def feature_sources(self) -> np.ndarray:
        """The name of each output feature's column. A matrix's columns are x1, x2 and so on."""
        names = self._names()
        widths = [len(self.categories_.get(name, [name])) for name in names]
        return np.repeat(np.array(names, dtype=object), widths)

    def features_of(self, columns: Sequence[str]) -> list[int]:
        """The output features of some columns, as `Kernel.on` takes them."""
        names, sources = self._names(), self.feature_sources()
        chosen = [names[position] for position in locate(columns, names)]
        return [int(j) for name in chosen for j in np.flatnonzero(sources == name)]

    def to_state(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """The fitted state, as data for JSON and float64 arrays."""
        check_is_fitted(self)
        plain = {
            "version": _VERSION,
            "scale": bool(self.scale),
            "sparse": self.sparse_,
        } | self._column_state()
        return plain, {name: getattr(self, name + "_") for name in _ARRAYS}

    @classmethod
    def from_state(cls, plain: dict[str, Any], arrays: dict[str, np.ndarray]) -> Self:
        try:
            if plain["version"] > _VERSION:
                raise ValueError("The preprocessing was saved by a newer jaxkern. Upgrade it.")
            self = cls(scale=plain["scale"])
            self.sparse_ = plain["sparse"]
            self._restore_columns(plain)
            width = self.n_features_in_ + sum(len(c) - 1 for c in self.categories_.values())
            for name in _ARRAYS:
                if np.shape(arrays[name]) != (width,):
                    raise KeyError(name)
                setattr(self, name + "_", np.array(arrays[name], dtype=float))
        except (AttributeError, KeyError, TypeError) as error:
            raise ValueError(
                f"The saved preprocessing is damaged ({error}). Train the model again."
            ) from error
        return self

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.allow_nan = True
        return tags

    def _one_hot(self) -> np.ndarray:
        return np.array([name in self.categories_ for name in self.feature_sources()])

    def _encode(self, X: Any) -> Any:
        """The features before imputation and scaling."""
        if self.columns_ and (self.categories_ or isinstance(X, pd.DataFrame)):
            blocks = [
                values[:, None] == np.arange(len(levels))
                if (levels := self.categories_.get(name))
                else values[:, None]
                for name, values in self._read(X)
            ]
            return _matrix(np.hstack(blocks))
        values = _matrix(X)
        if values.shape[1] != self.n_features_in_:
            raise ValueError(
                f"X has {values.shape[1]} features, but Preprocessor is expecting "
                f"{self.n_features_in_} features as input."
            )
        if self.sparse_:
            return check_array(values, accept_sparse="csr")
        return values.toarray() if sparse.issparse(values) else values


def _matrix(X: Any) -> Any:
    return check_array(X, accept_sparse="csr", dtype=float, ensure_all_finite="allow-nan")
