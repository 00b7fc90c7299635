"""Reading a data frame's columns as numbers, dates or categories, and later frames alike."""

from collections.abc import Iterator
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from jaxkern.io.cells import Cells
from jaxkern.io.columns import infer_kind, parse, with_gaps_merged
from jaxkern.io.levels import match_levels
from jaxkern.io.names import count, listing, locate, numbered, quote
from jaxkern.io.numerals import are_whole, decimal_marks, is_number, marks_shown, parse_numbers
from jaxkern.io.schema import Column, Schema

_REMEDY = "Correct or empty it, or declare the column with astype('category')."


class FrameReader(TransformerMixin, BaseEstimator):
    """The base of the transformers that take a frame by the rules for a file's columns."""

    n_features_in_: int

    def follow(self, schema: Schema) -> Self:
        """Read a frame as the file was read that gave the training rows."""
        self.dates_ = {c.name: c.date_format for c in schema.features if c.kind == "date"}
        self.decimal_, self.from_file_ = schema.decimal, True
        return self

    def _fit_columns(self, X: Any) -> None:
        """Learn the names and kinds of the columns, if `X` is a frame."""
        self.columns_: list[str] | None = None
        self.categories_: dict[str, list[str]] = {}
        self.dates_ = {}
        self.decimal_, self.from_file_ = ".", False
        if isinstance(X, pd.DataFrame):
            self.columns_ = list(map(str, X.columns))
            self._fit_kinds(self._select(X))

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

    def _read(self, X: Any) -> Iterator[tuple[str, np.ndarray]]:
        """Each column's numbers, which may be NaN, or its positions among its categories, or −1."""
        columns = self._select(X)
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
                yield name, match_levels(name, values, levels, self.from_file_)
            elif name not in texts:
                numbers = values.to_numpy(float, na_value=np.nan)
                # Beside text with decimal commas, pandas has taken 1.200 for a fraction.
                if self.from_file_ and commas and not are_whole(numbers):
                    raise ValueError(
                        f"Column {quote(name)} has fractions, but the others have decimal commas. "
                        "Read the file with decimal=',' and thousands='.', or with dtype=str."
                    )
                yield name, numbers
            else:
                dated = name in self.dates_ and texts[name].numbers is None
                column = Column(name, "date" if dated else "number", self.dates_.get(name, ""))
                remedy = (
                    f"{quote(name)} held {column.kind}s in training. Correct or empty that cell."
                )
                yield name, parse(texts[name], column, marks.get(name, "."), remedy)[0]

    def _unseen(self, X: Any, seen: dict[str, np.ndarray]) -> list[str]:
        """Sentences on the values in `X` that are none of the `seen` categories of their column."""
        notes = []
        columns = self._select(X) if self.categories_ else {}
        for name, levels in self.categories_.items():
            codes = match_levels(name, columns[name], levels, self.from_file_)
            if len(unseen := columns[name][~np.isin(codes, seen[name])]):
                shown = listing(text or "(missing)" for text in Cells.of(name, unseen).texts)
                notes.append(
                    f"{quote(name)} has {shown} in {count(len(unseen), 'row')}, which training did "
                    "not have: counted as none of its categories."
                )
        return notes

    def _column_state(self) -> dict[str, Any]:
        """What it has learned of the columns, as data for JSON."""
        return {
            "width": self.n_features_in_,
            "columns": self.columns_,
            "categories": self.categories_,
            "dates": self.dates_,
            "decimal": self.decimal_,
            "from_file": self.from_file_,
        }

    def _restore_columns(self, plain: dict[str, Any]) -> None:
        self.n_features_in_ = plain["width"]
        self.columns_, self.categories_ = plain["columns"], plain["categories"]
        self.dates_, self.decimal_ = plain.get("dates", {}), plain.get("decimal", ".")
        self.from_file_ = plain.get("from_file", False)

    def _names(self) -> list[str]:
        check_is_fitted(self)
        return self.columns_ or numbered(self.n_features_in_)

    def _select(self, X: Any) -> dict[str, pd.Series]:
        assert self.columns_ is not None
        if not isinstance(X, pd.DataFrame):
            raise ValueError(f"Give a data frame with the columns {listing(self.columns_)}.")
        positions = locate(self.columns_, list(map(str, X.columns)))
        return {name: X.iloc[:, at] for name, at in zip(self.columns_, positions, strict=True)}
