"""Whether a column holds numbers, dates or categories, by one rule for files and frames.

Each kind has its module: `numerals`, `dates` and `categories`. A new type whose cells each stand
for one number, such as money or an IP address, needs only a case in `numerals.read_number`.
"""

from dataclasses import replace
from typing import TypeAlias

import numpy as np
import pandas as pd

from jaxkern.tables.categories import category, level
from jaxkern.tables.cells import TRUTHS, Cells, is_code
from jaxkern.tables.dates import as_dates, holds_dates, parse_dates
from jaxkern.tables.numerals import is_number, parse_numbers, resembles_number
from jaxkern.tables.schema import Column, Kind, Schema

# A parsed column: floats for numbers and for dates (in days), or else categories.
Values: TypeAlias = np.ndarray | pd.Categorical

_FEW_LEVELS = 12
# The decimal digits that a float64 holds exactly.
_EXACT_DIGITS = 15


def holds_numbers(cells: Cells) -> bool:
    """Whether a column is meant as numbers, even if some of its cells cannot be read as such."""
    if cells.declared:
        return False
    if cells.numbers is not None:
        return not (np.isnan(cells.numbers[:1]).all() and np.isnan(cells.numbers).all())
    if not cells.present.any():
        return False
    if cells.floats is not None:
        return True
    words = cells.present & ~cells.where(is_number)
    if not words.any():
        return True
    if not cells.mostly(cells.where(resembles_number)):
        return False
    # Levels such as 1, 2, 3+ or 1st, 2nd are few and recur. A typing error does not recur.
    n_rows = cells.counts.sum()
    recurring = cells.counts[words].sum() >= max(2, n_rows / 20)
    few = cells.present.sum() <= min(_FEW_LEVELS, n_rows / 2)
    return not (few and recurring)


def holds_codes(cells: Cells) -> bool:
    """Whether digits are codes: they have leading zeros, or are too long for floats to separate."""
    if cells.numbers is not None:
        return False
    texts = cells.texts[cells.present]
    if min(map(len, texts), default=0) > _EXACT_DIGITS and all(map(str.isdecimal, texts)):
        return len(set(map(float, texts))) < len(texts)
    # A code may have a letter or a dash, as in 2A or 02134-1234, but no decimal mark.
    if not any(map(is_code, texts)) or any("." in text or "," in text for text in texts):
        return False
    # Codes are padded to one width. A lone 007 among numbers of all widths is a number.
    widths = np.array(list(map(len, texts)))
    return len(texts) <= _FEW_LEVELS or widths.min() >= min(map(len, filter(is_code, texts)))


def infer_kind(cells: Cells) -> Kind:
    if cells.declared:
        return "category"
    if not holds_numbers(cells):
        return "date" if holds_dates(cells) else "category"
    return "category" if holds_codes(cells) or _is_flag(cells) else "number"


def _is_flag(cells: Cells) -> bool:
    """Whether it has one number and gaps, like a tick box. Imputing would make it constant."""
    if cells.numbers is None:
        return len(set(map(category, cells.texts[cells.present]))) == 1 and not cells.present.all()
    gaps = np.isnan(cells.numbers)
    return bool(gaps.any() and np.ptp(cells.numbers[~gaps]) == 0)


def parse(cells: Cells, column: Column, mark: str, remedy: str) -> tuple[Values, Column]:
    """A column's values as its kind, and its description with any date format filled in."""
    if column.kind == "number":
        if _holds_truths(cells):
            truths = np.array([TRUTHS.get(text.lower(), np.nan) for text in cells.texts])
            return truths[cells.codes], column
        return parse_numbers(cells, mark, remedy), column
    if column.kind == "date":
        days, form = parse_dates(cells, remedy, column.date_format)
        return days, replace(column, date_format=form)
    return pd.Categorical(list(map(level, cells.texts)))[cells.codes], column


def _holds_truths(cells: Cells) -> bool:
    """Whether it is the text of a Boolean column, which a frame has as numbers."""
    return cells.numbers is None and all(t.lower() in TRUTHS for t in cells.texts[cells.present])


def with_dates(X: pd.DataFrame, schema: Schema) -> pd.DataFrame:
    """A file's rows with each date as a datetime again, so that an encoder adds its parts."""
    dates = {
        column.name: as_dates(X[column.name].to_numpy(), column.date_format)
        for column in schema.features
        if column.kind == "date"
    }
    return pd.DataFrame(dict(X.items()) | dates, copy=False) if dates else X
