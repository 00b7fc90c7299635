"""A column as a file or a data frame has it, before anything is inferred."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import time, timedelta
from decimal import Decimal
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from jaxkern.tables.names import quote

# What stands for no value in any column,
BLANK = frozenset(
    ["", "?", "#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!", "<NA>"]
)
# and what does so among numbers and dates only: as a label, NA may be North America.
MISSING = BLANK | frozenset(
    ["NA", "na", "N/A", "n/a", "NaN", "nan", "NAN", "NaT", "null", "NULL", "None", "-", ".", r"\N"]
)
TRUTHS = {"false": 0.0, "true": 1.0}


@dataclass(frozen=True)
class Cells:
    """Row `i` holds `texts[codes[i]]`, so that each distinct text is parsed once.

    Attributes:
        lines: Each row's place, in the `unit` that messages name.
        written: Gives each row's value. It is called only if the text is needed.
        numbers: Each row's number or NaN, if a library has read them all. None of them is a code
            with a leading zero.
        mark: The decimal mark with which it did so, if that could matter.
        declared: Whether the source says that the column holds categories.
        weights: How many rows each one stands for, if not one.
    """

    name: str
    lines: np.ndarray
    written: Callable[[], Any]
    numbers: np.ndarray | None = None
    mark: str = ""
    declared: bool = False
    unit: str = "Line"
    weights: np.ndarray | None = None

    @classmethod
    def of(cls, name: str, values: Any, lines: Any = None, unit: str = "Line") -> "Cells":
        """A column of any type. Without `lines`, messages count its rows from 1."""
        column = values if isinstance(values, pd.Series) else pd.Series(values, dtype=object)
        if lines is None:
            lines, unit = np.arange(1, len(column) + 1), "Row"
        declared = isinstance(column.dtype, pd.CategoricalDtype)
        # pandas 2 warns when it factorizes its own wrapper of a NumPy array.
        wrapped = isinstance(column.dtype, np.dtype) and column.dtype.kind not in "mM"
        written = column.to_numpy() if wrapped else column.array
        return cls(name, lines, lambda: written, _numbers(column), "", declared, unit)

    def take(self, rows: Any) -> "Cells":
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
        texts = [
            *map(as_text, np.asarray(distinct, dtype=object)),
            *[""] * (codes < 0).any().item(),
        ]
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
        return np.bincount(self.codes, self.weights, len(self.texts))

    @cached_property
    def present(self) -> np.ndarray:
        return ~np.fromiter(map(MISSING.__contains__, self.texts), bool, len(self.texts))

    @cached_property
    def floats(self) -> np.ndarray | None:
        """The distinct texts as numbers, if each is missing or written as in a program."""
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


def as_text(value: Any) -> str:
    """A value as a CSV file would hold it, without the spaces around it."""
    if isinstance(value, str):
        return value.strip()
    return "" if pd.api.types.is_scalar(value) and pd.isna(value) else str(value)


def is_numeric(value: Any) -> bool:
    return isinstance(value, int | float | np.integer | np.floating) and not isinstance(value, bool)


def quantity(value: Any) -> float | None:
    """The number in a value that is no text, whatever the decimal mark.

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
