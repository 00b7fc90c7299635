"""The base of `TableEncoder` and `Preprocessor`: a table in memory as one number per cell.

Training decides what each column holds. Later cells are read by those decisions alone, so a row's
values do not depend on the rows that come with it.
"""

import abc
import contextlib
import functools
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self, TypeAlias

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils import Tags, check_array
from sklearn.utils.validation import check_is_fitted

from jaxkern.tables import dates
from jaxkern.tables.categories import are_numerals, level, match_levels, shortened
from jaxkern.tables.cells import MISSING, TRUTHS, Cells, as_text, quantity
from jaxkern.tables.columns import infer_kind
from jaxkern.tables.frames import Frame, FrameColumn, is_records
from jaxkern.tables.names import count, fold, listing, locate, quote
from jaxkern.tables.numerals import (
    are_whole,
    decimal_marks,
    is_number,
    marks_shown,
    parse_numbers,
    unambiguous_mark,
)
from jaxkern.tables.schema import Column, Schema
from jaxkern.tables.weights import as_counts

Numbers: TypeAlias = np.ndarray | sparse.csr_array

_REMEDY = "Correct or empty it, or declare the column with astype('category')."
_PLAIN_NUMBERS = ("floating", "integer", "mixed-integer-float", "boolean")


class UnknownCategoryWarning(UserWarning):
    """A row to predict has a category that training did not have."""


class Reading(NamedTuple):
    """Some rows, as training decided to read them.

    Attributes:
        values: For each column a number, which may be NaN, or a position among its categories,
            which is −1 for a new one. A column that is ignored is all NaN.
        categorical: The columns of categories as they were given, by their position.
    """

    values: np.ndarray
    categorical: dict[int, FrameColumn]


class ColumnReader(TransformerMixin, BaseEstimator, abc.ABC):
    """Reads a table as one number per column. A subclass makes features of those.

    Attributes:
        names_: The columns' names, or None if they go by position.
        categories_: The categories of each categorical column, by name. A missing value is "".
        ordered_: The categorical columns whose categories are listed by rank.
        dates_: The format and zone of each column of dates.
        marks_: The decimal mark of each column for which training's text showed one.
        decimal_: The decimal mark of all other columns.
        from_file_: Whether the training rows were a file's text.
        ignored_: The positions of the columns that are not read.
    """

    n_features_in_: int
    ignored_: list[int]
    # Whether an array's first column is called x0 or x1.
    _first_number: ClassVar[int]
    # Whether ordered categories keep their order, or are sorted like any others.
    _takes_ranks: ClassVar[bool]

    @property
    def named_(self) -> bool:
        return self.names_ is not None

    @property
    def columns_(self) -> list[str]:
        """The columns' names. Those of an array are `x` and a number."""
        start = self._first_number
        return self.names_ or [f"x{j}" for j in range(start, start + self.n_features_in_)]

    def follow(self, schema: Schema) -> Self:
        """Take the date formats and decimal marks of the training file, for reading frames."""
        self.dates_ = {c.name: c.date_format for c in schema.features if c.kind == "date"}
        self.marks_ = {c.name: c.decimal for c in schema.features if c.decimal}
        self.decimal_, self.from_file_ = schema.decimal, True
        return self

    def schema_columns(self) -> list[Column]:
        """How to read the named columns from a file. It is the converse of `follow`."""
        ignored = set(self.ignored_)

        def column(position: int, name: str) -> Column:
            if position in ignored:
                return Column(name, "unused")
            if name in self.marks_:
                return Column(name, "number", decimal=self.marks_[name])
            if name in self.dates_:
                return Column(name, "date", self.dates_[name])
            return Column(name, "category" if name in self.categories_ else "number")

        return [column(position, name) for position, name in enumerate(self.names_ or [])]

    @abc.abstractmethod
    def notes(self, X: Any) -> list[str]:
        """Sentences on the missing values and the new categories in `X`."""

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags

    def _open_training(self, X: Any) -> Frame | Numbers:
        """Forget an earlier fit, and learn the columns' names."""
        table = as_table(X, infer=True)
        self.names_: list[str] | None = None
        self.categories_: dict[str, list[str]] = {}
        self.ordered_: list[str] = []
        self.dates_ = {}
        self.marks_ = {}
        self.decimal_, self.from_file_, self.ignored_ = ".", False, []
        self.n_features_in_ = table.shape[1]
        self.__dict__.pop("feature_names_in_", None)
        if isinstance(table, Frame) and table.named:
            self.names_ = list(map(str, table.labels))
            locate(self.names_, self.names_)
            if all(isinstance(label, str) for label in table.labels):
                self.feature_names_in_ = np.array(self.names_, dtype=object)
        return table

    def _fit_columns(self, table: Frame | Numbers, weights: np.ndarray | None = None) -> np.ndarray:
        """Decide what each column holds by the rows that have weight, and give their values."""
        rows: slice | np.ndarray = slice(None) if weights is None else weights > 0
        if not isinstance(table, Frame):
            return _dense(table)[rows]
        counts = None if weights is None else as_counts(weights[rows])
        columns = [table.column(j, name).take(rows) for j, name in enumerate(self.columns_)]
        numerals = []
        for j, column in enumerate(columns):
            declared = table.declared(j) if column.values.dtype == object else None
            if (cells := self._fit_kind(column, declared, counts)) is not None:
                numerals.append(cells)
        marks = decimal_marks(numerals, None)
        self.decimal_ = "," if "," in marks.values() else "."
        if any(map(marks_shown, numerals)):
            self.marks_ = marks
        return np.column_stack([self._read_column(column, _REMEDY) for column in columns])

    def _fit_kind(
        self,
        column: FrameColumn,
        declared: tuple[list[Any], bool] | None,
        counts: np.ndarray | None,
    ) -> Cells | None:
        """Record a column of categories or dates. If it is numbers as text, give its cells."""
        name, kind = column.name, column.values.dtype.kind
        if kind == "M":
            self.dates_[name] = dates.join_format(dates.ISO, column.zone or dates.NAIVE)
        if kind != "O":
            return None
        cells = column.cells(counts)
        if declared is not None:
            listed, ordered = declared
            self._fit_levels(name, [*map(as_text, listed), *cells.texts], ordered, declared=True)
            return None
        found = infer_kind(cells)
        if cells.empty or (cells.numbers is not None and found == "number"):
            return None
        if found == "date":
            pattern, zone = dates.split_format(dates.parse_dates(cells, _REMEDY)[1])
            self.dates_[name] = dates.join_format(pattern, zone or dates.NAIVE)
        # In a file, a column of text such as 4G or 5 kg is refused. In a frame it holds categories.
        elif found == "number" and cells.mostly(cells.where(is_number)):
            return cells
        else:
            self._fit_levels(name, cells.texts, ordered=False)
        return None

    def _fit_levels(
        self, name: str, texts: Iterable[str], ordered: bool, declared: bool = False
    ) -> None:
        levels = list(dict.fromkeys(shortened(level(text)) for text in texts))
        if not declared and are_numerals(levels):
            levels = list(dict.fromkeys("" if text in MISSING else text for text in levels))
        if ordered and self._takes_ranks:
            self.ordered_.append(name)
        else:
            levels.sort()
        self.categories_[name] = levels

    def _open(self, X: Any, estimator: BaseEstimator) -> Frame | Numbers:
        """Later rows as a `Frame` or a matrix. An error names the `estimator`."""
        check_is_fitted(self)
        X = self._with_training_keys(X) if self.named_ and is_records(X) else X
        table = as_table(X, infer=False, has_categories=bool(self.categories_))
        if not self._goes_by_name(table) and table.shape[1] != self.n_features_in_:
            raise ValueError(
                f"X has {table.shape[1]} features, but {type(estimator).__name__} is expecting "
                f"{self.n_features_in_} features as input."
            )
        return table

    def _with_training_keys(self, records: Sequence[Mapping[Any, Any]]) -> list[dict[str, Any]]:
        """The dicts under training's names. One may lack a key that had gaps in training."""
        names = self.columns_
        ignored = {names[j] for j in self.ignored_}
        used, optional = [name for name in names if name not in ignored], self._had_gaps()

        @functools.cache
        def found(keys: tuple[Any, ...]) -> dict[str, Any]:
            labels = ["" if str(key) in ignored else str(key) for key in keys]
            folded = set(map(fold, labels))
            wanted = [name for name in used if name not in optional or fold(name) in folded]
            try:
                places = locate(wanted, labels)
            except ValueError as error:
                raise ValueError(
                    f"{error} Each dict needs that key. Give None for a gap."
                ) from None
            return {name: keys[at] for name, at in zip(wanted, places, strict=True)}

        gaps = dict.fromkeys(names)
        return [gaps | {n: row[key] for n, key in found(tuple(row)).items()} for row in records]

    def _had_gaps(self) -> set[str]:
        return {name for name, levels in self.categories_.items() if "" in levels}

    def _goes_by_name(self, table: Frame | Numbers) -> bool:
        return self.named_ and isinstance(table, Frame) and table.named

    def _read(self, table: Frame | Numbers) -> Reading:
        if not isinstance(table, Frame) and not self.categories_:
            values = _dense(table)
            if self.ignored_:
                values = values.copy()
                values[:, self.ignored_] = np.nan
            return Reading(values, {})
        if not isinstance(table, Frame):
            table = Frame(table if isinstance(table, np.ndarray) else table.toarray())
        names, ignored = self.columns_, set(self.ignored_)
        places = used = [j for j in range(len(names)) if j not in ignored]
        if self._goes_by_name(table):
            # A column that is ignored must not stand in for one with a similar name.
            others = {names[j] for j in ignored}
            labels = ["" if str(label) in others else str(label) for label in table.labels]
            places = locate([names[j] for j in used], labels)
        columns = {j: table.column(at, names[j]) for j, at in zip(used, places, strict=True)}
        if self.from_file_ and self.decimal_ == ",":
            self._require_commas_read(list(columns.values()))
        values = np.full((table.n_rows, len(names)), np.nan)
        for j, column in columns.items():
            values[:, j] = self._read_column(column)
        return Reading(values, {j: c for j, c in columns.items() if c.name in self.categories_})

    def _read_column(self, column: FrameColumn, remedy: str = "") -> np.ndarray:
        name, values = column.name, column.values
        if (levels := self.categories_.get(name)) is not None:
            return match_levels(name, column.objects(), levels, self.from_file_).astype(float)
        form = self.dates_.get(name, "")
        if values.dtype.kind == "M" and form:
            return _as_days(column, dates.split_format(form)[1])
        if values.dtype.kind == "m":
            return values / np.timedelta64(1, "D")
        if values.dtype.kind in "biuf":
            return values.astype(float)
        numbers = _typed_numbers(column.objects())
        if not (written := np.isnan(numbers) & pd.notna(values)).any():
            return numbers
        cells, kind = column.take(written).cells(), "dates" if form else "numbers"
        remedy = remedy or f"{quote(name)} held {kind} in training. Correct or empty that cell."
        if form:
            numbers[written] = dates.parse_dates(cells, remedy, form)[0]
            return numbers
        mark = self.marks_.get(name, self.decimal_)
        if name not in self.marks_ and mark == "." and not self.from_file_:
            unambiguous_mark(cells, mark, "Give it as a number, or without the comma.")
        numbers[written] = parse_numbers(cells, mark, remedy)
        return numbers

    def _require_commas_read(self, columns: list[FrameColumn]) -> None:
        """Refuse floats beside text with decimal commas: pandas may have read 1.200 as 1.2."""
        numeric = [c for c in columns if c.name not in self.categories_ | self.dates_]
        if not any("," in marks_shown(c.cells()) for c in numeric if c.values.dtype == object):
            return
        for column in numeric:
            if column.values.dtype.kind == "f" and not are_whole(column.values):
                raise ValueError(
                    f"Column {quote(column.name)} has fractions, but the others have decimal "
                    "commas. Read the file with decimal=',' and thousands='.', or with dtype=str."
                )

    def _filled_notes(self, reading: Reading, expected: Collection[int] = ()) -> list[str]:
        """A sentence on the missing numbers, except in the columns at the `expected` positions."""
        missing = np.isnan(reading.values).sum(axis=0)
        missing[[*self.ignored_, *expected]] = 0
        if not missing.any():
            return []
        names = self.columns_
        return [
            f"Filled {count(int(missing.sum()), 'missing number')} with the training median, "
            f"in {listing(names[j] for j in np.flatnonzero(missing))}."
        ]

    def _unknown_notes(self, column: FrameColumn, unknown: np.ndarray) -> list[str]:
        """A sentence on the rows of a column whose categories are `unknown`."""
        if not unknown.any():
            return []
        shown = listing(text or "(missing)" for text in column.take(unknown).cells().texts)
        meaning = "missing" if column.name in self.ordered_ else "none of its categories"
        return [
            f"{quote(column.name)} has {shown} in {count(int(unknown.sum()), 'row')}, which "
            f"training did not have: counted as {meaning}."
        ]


def varies(values: np.ndarray) -> np.ndarray:
    """Which columns hold at least two different numbers, NaN aside."""
    return np.fmax.reduce(values) > np.fmin.reduce(values)


def as_table(X: Any, infer: bool, has_categories: bool = False) -> Frame | Numbers:
    """A matrix of numbers as it is, and any other table as a `Frame`."""
    if isinstance(X, Frame):
        return X
    if sparse.issparse(X):
        return check_array(X, accept_sparse="csr", dtype=float, ensure_all_finite=False)
    if (
        isinstance(X, list | tuple)
        and not has_categories
        and _are_plain_numbers(np.array(X, object))
    ):
        X = np.array(X, float)
    if isinstance(X, np.ndarray) and X.dtype.kind in "biuf":
        return check_array(X, dtype=None, ensure_all_finite=False)
    return Frame(X, infer)


def _dense(matrix: Numbers) -> np.ndarray:
    return np.asarray(matrix, float) if isinstance(matrix, np.ndarray) else matrix.toarray()


def _as_days(column: FrameColumn, zone: str) -> np.ndarray:
    """Typed dates as days, for a column that had this zone in training."""
    moments = column.values.astype("M8[us]")
    if not column.zone:
        return dates.as_days(dates.to_utc(moments, zone))
    if zone == dates.NAIVE:
        shifted = (dates.to_local(moments, column.zone) != moments) & ~np.isnat(moments)
        if shifted.any():
            raise dates.no_zone(f"Column {quote(column.name)} is in the zone {column.zone}")
    return dates.as_days(moments)


def _are_plain_numbers(objects: np.ndarray) -> bool:
    return pd.api.types.infer_dtype(objects.ravel(), skipna=False) in _PLAIN_NUMBERS


def _typed_numbers(values: np.ndarray) -> np.ndarray:
    """The objects that are numbers, durations or Booleans, as floats. Any other is NaN."""
    if _are_plain_numbers(values):
        with contextlib.suppress(OverflowError):
            return values.astype(float)
    numbers = [
        TRUTHS.get(as_text(value).lower()) if (number := quantity(value)) is None else number
        for value in values
    ]
    return np.array(numbers, float)
