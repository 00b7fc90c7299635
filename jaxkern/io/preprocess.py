"""From a table to a matrix of floats: missing values, categories and scaling.

A standardised column adds 2, on average, to the squared distance between two rows, and so does a
mismatch in a one-hot column. A column with two values gets the same gap, √2. Standardising it
would make a flag that is set in a share p of the rows add 1/p, and a radial kernel would find such
rows far from all others.
"""

from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.preprocessing import MaxAbsScaler, StandardScaler
from sklearn.utils import Tags, check_array
from sklearn.utils.validation import check_is_fitted

from jaxkern.io.cells import Cells
from jaxkern.io.columns import infer_kind, parse, with_gaps_merged
from jaxkern.io.levels import match_levels
from jaxkern.io.names import count, listing, locate, numbered, quote
from jaxkern.io.numerals import are_whole, decimal_marks, is_number, marks_shown, parse_numbers
from jaxkern.io.schema import Column, Schema

_VERSION = 1
_ARRAYS = ("fill", "center", "factor")
_REMEDY = "Correct or empty it, or declare the column with astype('category')."


class Preprocessor(TransformerMixin, BaseEstimator):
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
        self.columns_: list[str] | None = None
        self.categories_: dict[str, list[str]] = {}
        self.dates_: dict[str, str] = {}
        self.decimal_, self.from_file_ = ".", False
        if isinstance(X, pd.DataFrame):
            self.columns_ = list(map(str, X.columns))
            self._fit_kinds(self._select(X))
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
        """Read a frame as the file was read that gave the training rows."""
        self.dates_ = {c.name: c.date_format for c in schema.features if c.kind == "date"}
        self.decimal_, self.from_file_ = schema.decimal, True
        self.factor_[list(schema.ignored)] = 0
        return self

    def _fit_kinds(self, columns: dict[str, pd.Series]) -> None:
        numeric = []
        for name, values in columns.items():
            if pd.api.types.is_numeric_dtype(values):
                continue
            if isinstance(values.dtype, pd.CategoricalDtype):
                declared = [*values.cat.categories, *values[values.isna()][:1]]
                cells, column = Cells.of(name, declared), Column(name, "category")
            else:
                cells = Cells.of(name, values)
                column = Column(name, infer_kind(cells))
                # Text such as 4G or 5 kg, of which a file's reader would be suspicious.
                if column.kind == "number" and not cells.mostly(cells.where(is_number)):
                    column = Column(name, "category")
            if column.kind == "number":
                numeric.append(cells)
                continue
            parsed, column = parse(cells, column, "", _REMEDY)
            if column.kind == "date":
                self.dates_[name] = column.date_format
            else:
                self.categories_[name] = sorted(with_gaps_merged(parsed).categories)
        marks = decimal_marks(numeric, None)
        self.decimal_ = "," if "," in marks.values() else "."
        for cells in numeric:
            parse_numbers(cells, marks[cells.name], _REMEDY)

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
        columns = self._select(X) if self.categories_ else {}
        for name, levels in self.categories_.items():
            seen = np.flatnonzero(self.factor_[sources == name])
            codes = match_levels(name, columns[name], levels, self.from_file_)
            if len(unseen := columns[name][~np.isin(codes, seen)]):
                shown = listing(text or "(missing)" for text in Cells.of(name, unseen).texts)
                notes.append(
                    f"{quote(name)} has {shown} in {count(len(unseen), 'row')}, which training did "
                    "not have: counted as none of its categories."
                )
        return notes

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
            "width": self.n_features_in_,
            "columns": self.columns_,
            "categories": self.categories_,
            "dates": self.dates_,
            "decimal": self.decimal_,
            "from_file": self.from_file_,
        }
        return plain, {name: getattr(self, name + "_") for name in _ARRAYS}

    @classmethod
    def from_state(cls, plain: dict[str, Any], arrays: dict[str, np.ndarray]) -> Self:
        try:
            if plain["version"] > _VERSION:
                raise ValueError("The preprocessing was saved by a newer jaxkern. Upgrade it.")
            self = cls(scale=plain["scale"])
            self.sparse_, self.n_features_in_ = plain["sparse"], plain["width"]
            self.columns_, self.categories_ = plain["columns"], plain["categories"]
            self.dates_, self.decimal_ = plain.get("dates", {}), plain.get("decimal", ".")
            self.from_file_ = plain.get("from_file", False)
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

    def _names(self) -> list[str]:
        check_is_fitted(self)
        return self.columns_ or numbered(self.n_features_in_)

    def _one_hot(self) -> np.ndarray:
        return np.array([name in self.categories_ for name in self.feature_sources()])

    def _select(self, X: Any) -> dict[str, pd.Series]:
        assert self.columns_ is not None
        if not isinstance(X, pd.DataFrame):
            raise ValueError(f"Give a data frame with the columns {listing(self.columns_)}.")
        positions = locate(self.columns_, list(map(str, X.columns)))
        return {name: X.iloc[:, at] for name, at in zip(self.columns_, positions, strict=True)}

    def _encode(self, X: Any) -> Any:
        """The features before imputation and scaling."""
        if self.columns_ and (self.categories_ or isinstance(X, pd.DataFrame)):
            return _matrix(np.hstack(list(self._blocks(self._select(X)))))
        values = _matrix(X)
        if values.shape[1] != self.n_features_in_:
            raise ValueError(
                f"X has {values.shape[1]} features, but Preprocessor is expecting "
                f"{self.n_features_in_} features as input."
            )
        if self.sparse_:
            return check_array(values, accept_sparse="csr")
        return values.toarray() if sparse.issparse(values) else values

    def _blocks(self, columns: dict[str, pd.Series]) -> Iterator[np.ndarray]:
        """Each column's features."""
        texts = {
            name: Cells.of(name, values)
            for name, values in columns.items()
            if name not in self.categories_ and not pd.api.types.is_numeric_dtype(values)
        }
        marks = decimal_marks(
            [c for c in texts.values() if c.name not in self.dates_], None, self.decimal_
        )
        commas = any(marks_shown(texts[name])[:1] == [","] for name in marks)
        for name, values in columns.items():
            if levels := self.categories_.get(name):
                codes = match_levels(name, values, levels, self.from_file_)
                yield codes[:, None] == np.arange(len(levels))
            elif name not in texts:
                numbers = values.to_numpy(float, na_value=np.nan)
                # Beside text with decimal commas, pandas has taken 1.200 for a fraction.
                if self.from_file_ and commas and not are_whole(numbers):
                    raise ValueError(
                        f"Column {quote(name)} has fractions, but the others have decimal commas. "
                        "Read the file with decimal=',' and thousands='.', or with dtype=str."
                    )
                yield numbers[:, None]
            else:
                dated = name in self.dates_ and texts[name].numbers is None
                column = Column(name, "date" if dated else "number", self.dates_.get(name, ""))
                remedy = (
                    f"{quote(name)} held {column.kind}s in training. Correct or empty that cell."
                )
                yield parse(texts[name], column, marks.get(name, "."), remedy)[0][:, None]


def _matrix(X: Any) -> Any:
    return check_array(X, accept_sparse="csr", dtype=float, ensure_all_finite="allow-nan")
