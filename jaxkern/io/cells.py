"""A column of text, as the file has it."""

import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from jaxkern.io.names import quote

# What stands for no value in any column,
BLANK = frozenset(
    ["", "?", "#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!", "<NA>"]
)
# and what does so among numbers and dates only: as a label, NA may be North America.
MISSING = BLANK | frozenset(
    ["NA", "na", "N/A", "n/a", "NaN", "nan", "NAN", "NaT", "null", "NULL", "None", "-", ".", r"\N"]
)

_WHOLE = re.compile(r"([+-]?(?:0|[1-9]\d*))(?:[.,]0{1,2})?|[+-]?\d\.\d+e[+-]\d\d", re.ASCII)


@dataclass(frozen=True)
class Cells:
    """Row `i` holds `texts[codes[i]]`, so that each distinct text is parsed once."""

    name: str
    texts: np.ndarray
    codes: np.ndarray
    lines: np.ndarray

    @classmethod
    def of(cls, name: str, values: np.ndarray, lines: np.ndarray) -> "Cells":
        codes, texts = pd.factorize(np.asarray(values, dtype=object))
        return cls(name, texts, codes.astype(np.int32), lines)

    def take(self, rows: np.ndarray) -> "Cells":
        codes, used = pd.factorize(self.codes[rows])
        return Cells(self.name, self.texts[used], codes.astype(np.int32), self.lines[rows])

    def where(self, test: Callable[[str], object]) -> np.ndarray:
        """Which of the distinct texts pass a test."""
        return np.array([bool(test(text)) for text in self.texts], dtype=bool)

    @cached_property
    def counts(self) -> np.ndarray:
        return np.bincount(self.codes, minlength=len(self.texts))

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
        return f"Line {self.lines[row]} has {quote(text)} in column {quote(self.name)}"


def category(text: str) -> str:
    """One spelling for texts that programs write for the same value: 1, +1 and 1.0, but not 01."""
    if whole := _WHOLE.fullmatch(text):
        if whole[1]:
            return whole[1].removeprefix("+")
        if float(text).is_integer():
            return str(int(float(text)))
    if text.lower() in ("true", "false"):
        return text.lower()
    return unicodedata.normalize("NFC", text).replace("\xa0", " ")
