"""What a table's columns hold, their values, and which of them are of no use."""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from jaxkern.io.cells import BLANK, Cells, category
from jaxkern.io.names import fold, listing, quote
from jaxkern.io.readers.dates import holds_dates
from jaxkern.io.readers.numerals import is_number, resembles_number
from jaxkern.io.schema import Kind

_FEW_LEVELS = 12
_IDENTIFIER = re.compile(r"(?i:(^|[\W_])(id|uuid)$|^id[\W_]|^(index|row|unnamed: 0)$)|[a-z]I[Dd]$")


def holds_numbers(cells: Cells) -> bool:
    """Whether a column is meant as numbers, even if some of its cells cannot be read as such."""
    if not cells.present.any():
        return False
    if cells.floats is not None:
        return True
    words = cells.present & ~cells.where(is_number)
    if not words.any():
        return True
    if not cells.mostly(cells.where(resembles_number)):
        return False
    # Levels such as 1, 2, 3+ or 1st, 2nd are few and recur. A slip of the keyboard is rare.
    recurring = cells.counts[words].sum() >= max(2, len(cells.codes) / 20)
    few = cells.present.sum() <= min(_FEW_LEVELS, len(cells.codes) / 2)
    return not (few and recurring)


def infer_kind(cells: Cells) -> Kind:
    if holds_numbers(cells):
        # One number among empty cells is a tick. The median would fill them and erase it.
        return "category" if len(cells.texts) == 2 and "" in cells.texts else "number"
    return "date" if holds_dates(cells) else "category"


def parse_categories(cells: Cells) -> pd.Categorical:
    """A missing value is the category "", so that it is declared in every subset of the rows."""
    texts = ["" if text in BLANK else category(text) for text in cells.texts]
    return pd.Categorical(texts)[cells.codes]


def is_constant(values: Any) -> bool:
    return pd.Series(values).nunique() < 2


def is_identifier(name: str, values: Any) -> bool:
    """Whether a column names or counts rows. Order in a file often follows the target."""
    present = values[values != "" if isinstance(values, pd.Categorical) else ~np.isnan(values)]
    distinct = len(pd.unique(present))
    scattered = distinct == len(present) >= 5 or distinct > max(20, len(present) / 2)
    if not scattered or isinstance(values, pd.Categorical):
        return scattered
    if (present != np.round(present)).any():
        return False
    counter = present.min() in (0, 1) and np.ptp(present) + 1 == distinct == len(values) >= 20
    return bool(counter or _IDENTIFIER.search(name))


def case_twins(name: str, values: Iterable[str]) -> list[str]:
    """A note on values that differ in little more than letter case, and may be meant as one."""
    seen: dict[str, str] = {}
    for value in values:
        twin = seen.setdefault(fold(value).rstrip("."), value)
        if twin != value:
            return [f"{quote(name)} has both {listing([twin, value])}, which count as different."]
    return []
