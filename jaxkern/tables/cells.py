"""A column as a file or a data frame has it, before anything is inferred."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import time, timedelta
from decimal import Decimal
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.extensions import ExtensionArray

from jaxkern.tables.names import quote

# Texts that mean a missing value in any column.
BLANK = frozenset(
    ["", "?", "#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!", "<NA>"]
)
# Those that mean one among numbers and dates. As a category, NA may be North America.
MISSING = BLANK | frozenset(
    ["NA", "na", "N/A", "n/a", "NaN", "nan", "NAN", "NaT", "null", "NULL", "None", "-", ".", r"\N"]
)
TRUTHS = {"false": 0.0, "true": 1.0}


@dataclass(frozen=True)
class Cells:
    """One column, factorized: row `i` holds `texts[codes[i]]`, so each text is parsed once.

    Attributes:
        lines: Each row's number in messages, where `unit` ("Line" or "Row") precedes it.
        written: Returns the raw values. It is lazy, since a file may have to be read again.
        numbers: Each row's number or NaN, if a library has read them all. None of them is a code
            with a leading zero.
        mark: The decimal mark with which `numbers` were read, or "" if none was involved.
        declared: Whether the source says that the column holds categories.
        weights: How many rows each one stands for, if not one.
    """

    name: str
    lines: np.ndarray
    written: Callable[[], np.ndarray | ExtensionArray]
    numbers: np.ndarray | None = None
    mark: str = ""
    declared: bool = False
    unit: str = "Line"
    weights: np.ndarray | None = None

    @classmethod
    def of(
        cls,
        name: str,
        values: pd.Series | np.ndarray | Sequence[str],
        lines: np.ndarray | None = None,
        unit: str = "Line",
    ) -> "Cells":
        """A column of any type. Without `lines`, messages count its rows from 1."""
        column = values if isinstance(values, pd.Series) else pd.Series(values, dtype=object)
        if lines is None:
            lines, unit = np.arange(1, len(column) + 1), "Row"
        declared = isinstance(column.dtype, pd.CategoricalDtype)
        # pandas 2 warns when it factorizes its own wrapper of a NumPy array.
        wrapped = isinstance(column.dtype, np.dtype) and column.dtype.kind not in "mM"
        written = column.to_numpy() if wrapped else column.array
        return cls(name, lines, lambda: written, _numbers(column), "", declared, unit)

    def take(self, rows: np.ndarray) -> "Cells":
        found = None if self.numbers is None else self.numbers[rows]
        return replace(
            self,
            lines=self.lines[rows],
            written=lambda: self.written()[rows],
            numbers=found,
            weights=None if self.weights is None else self.weights[rows],
        )

    @cached_property
    def _distinct(self) -> tuple[np.ndarray, np.ndarray]:
        values = self.written()
        if values.dtype == object and pd.api.types.infer_dtype(values) != "string":
            # A list cannot be hashed, and True would count as 1.
            values = np.array(list(map(as_text, values)), dtype=object)
        codes, distinct = pd.factorize(values)
        texts = list(map(as_text, np.asarray(distinct, dtype=object)))
        # A missing value has the code −1, and so gets the last text.
        if (codes < 0).any():
            texts.append("")
        merged, texts = pd.factorize(np.array(texts, dtype=object))
        return merged[codes], np.asarray(texts)

    @property
    def codes(self) -> np.ndarray:
        return self._distinct[0]

    @property
    def texts(self) -> np.ndarray:
        return self._distinct[1]

    @property
    def empty(self) -> bool:
        if self.numbers is not None and not np.isnan(self.numbers).all():
            return False
        return not any(self.texts)

    def where(self, test: Callable[[str], object]) -> np.ndarray:
        """Which of the distinct texts pass a test."""
        return np.array([bool(test(text)) for text in self.texts], dtype=bool)

    @cached_property
    def counts(self) -> np.ndarray:
        """The number of rows, or their weight, for each distinct text."""
        return np.bincount(self.codes, self.weights, len(self.texts))

    @cached_property
    def present(self) -> np.ndarray:
        """Which of the distinct texts are not missing values."""
        return ~np.fromiter(map(MISSING.__contains__, self.texts), bool, len(self.texts))

    @cached_property
    def floats(self) -> np.ndarray | None:
        """The distinct texts as numbers, if each is missing or Python's `float` reads it."""
        texts = np.where(self.present, self.texts, "nan")
        try:
            # Python would read the code 2024_01 as a number.
            return None if "_" in "".join(texts) else texts.astype(float)
        except ValueError:
            return None

    def mostly(self, chosen: np.ndarray) -> bool:
        """Whether the chosen texts are most of those present, by rows or by distinct values."""
        chosen = chosen & self.present
        by_rows = 2 * self.counts[chosen].sum() > self.counts[self.present].sum()
        return bool(by_rows or 2 * chosen.sum() > self.present.sum())

    def cite(self, chosen: np.ndarray) -> str:
        """The start of a message about the first cell with a chosen text."""
        row = np.argmax(chosen[self.codes])
        text = self.texts[self.codes[row]]
        return f"{self.unit} {self.lines[row]} has {quote(text)} in column {quote(self.name)}"


def as_text(value: object) -> str:
    """A value as a CSV file would hold it, without the spaces around it."""
    if isinstance(value, str):
        return value.strip()
    return "" if pd.api.types.is_scalar(value) and pd.isna(value) else str(value)


def is_numeric(value: object) -> bool:
    return isinstance(value, int | float | np.integer | np.floating) and not isinstance(value, bool)


def quantity(value: Any) -> float | None:
    """The number that a typed value stands for, or None for text and other objects.

    A duration is in days, and so is a time of day, from midnight.
    """
    if isinstance(value, timedelta | np.timedelta64):
        day = timedelta(days=1) if isinstance(value, timedelta) else np.timedelta64(1, "D")
        return float(value / day)  # type: ignore[operator]
    if isinstance(value, time):
        return (value.hour + value.minute / 60 + value.second / 3600) / 24
    if isinstance(value, int) and abs(value) > 1e308:
        return None
    return float(value) if is_numeric(value) or isinstance(value, Decimal) else None


def _numbers(column: pd.Series) -> np.ndarray | None:
    """The values of a column that holds only numbers and gaps. A duration is in days."""
    if column.dtype.kind == "m":
        column = column / pd.Timedelta(days=1)
    if column.dtype.kind in "iuf":
        return column.to_numpy(float, na_value=np.nan)
    if column.dtype != object:
        return None
    found = np.full(len(column), np.nan)
    for row, value in enumerate(column):
        if (number := quantity(value)) is not None:
            found[row] = number
        elif as_text(value) not in MISSING:
            return None
    return None if np.isnan(found).all() else found


def is_code(text: str) -> bool:
    """Whether it is digits that start with a zero, as in a postcode."""
    return len(text) > 1 and text[0] == "0" and text.isdecimal()
