"""Columns that give the target away, and so make any estimate of accuracy meaningless.

An index does so because the order of a file often follows its target.
"""

import re
from typing import Any

import numpy as np
import pandas as pd

from jaxkern.io.names import listing, quote
from jaxkern.io.numerals import are_whole

_ROWS, _COLUMNS, _EXACT = 2000, 200, 1e-7
_INDEX_NAME = re.compile(
    r"(?i:(^|[\W_])(id|uuid)$|^id[\W_]|^(_*index(_level_\d+__)?|idx|level_\d|unnamed: [\d.]+"
    r"|row[\W_]?(names?|no|num|number|index)?|#)$)|[a-z]I[Dd]$"
)
# In fewer rows, distinct whole numbers can be in order or close together by chance.
_FEWEST_ROWS = 20


def names_an_index(name: str) -> bool:
    return bool(_INDEX_NAME.search(name))


def is_identifier(name: str, values: Any, unnamed: bool = False, suspect: bool = False) -> bool:
    """Whether a column names or numbers rows.

    Args:
        unnamed: Whether its cell in the header is empty.
        suspect: Whether being in order is enough, however large the gaps.
    """
    text = isinstance(values, pd.Categorical)
    if not text and not are_whole(values):
        return False
    present = values.codes[values != ""] if text else values[~np.isnan(values)]
    if not (text or unnamed or names_an_index(name)):
        return numbers_rows(present, suspect)
    distinct = len(pd.unique(present))
    if unnamed and not text and distinct >= _FEWEST_ROWS:
        return True
    return distinct == len(present) >= 5 or distinct > max(_FEWEST_ROWS, len(present) / 2)


def numbers_rows(values: np.ndarray, suspect: bool = False) -> bool:
    """Whether whole numbers are distinct, and either fill most of their range or are in order."""
    if len(values) < _FEWEST_ROWS or len(set(values[:_FEWEST_ROWS])) < _FEWEST_ROWS:
        return False
    steps = np.diff(values)
    if (steps > 0).all() or (steps < 0).all():
        return suspect or np.median(np.abs(steps)) <= 2
    return np.ptp(values) < 2 * len(values) and len(pd.unique(values)) == len(values)


def is_sorted_by_class(y: np.ndarray) -> bool:
    return y.dtype == object and np.count_nonzero(y[1:] != y[:-1]) + 1 == len(pd.unique(y))


def leak_notes(X: pd.DataFrame, y: np.ndarray, target: str, regression: bool) -> list[str]:
    names = _linear_terms(X, y) if regression else _copies(X, y)
    if not names:
        return []
    return [
        f"{quote(target)} follows exactly from {listing(names)}. Unless that is known before the "
        "target is, leave it out with --drop."
    ]


def _copies(X: pd.DataFrame, y: np.ndarray) -> list[str]:
    """The columns that are the labels under other names."""
    if len(y) < 20:
        return []
    # Codes count in order of appearance, so a renaming leaves them equal.
    first = pd.factorize(y[:50])[0]
    return [
        name
        for name, column in X.items()
        if np.array_equal(pd.factorize(column.array[:50], use_na_sentinel=False)[0], first)
        and np.array_equal(pd.factorize(column, use_na_sentinel=False)[0], pd.factorize(y)[0])
    ]


def _linear_terms(X: pd.DataFrame, y: np.ndarray) -> list[str]:
    """The columns of which the target is a linear function, up to rounding."""
    sample = slice(None, None, 1 + len(y) // _ROWS)
    numbers, y = X[sample].select_dtypes("number"), y[sample]
    numbers = numbers.loc[:, numbers.isna().mean() < 0.1]
    rows = np.flatnonzero(numbers.notna().all(axis=1))
    # With about as many columns as rows, any target fits exactly.
    if not 0 < numbers.shape[1] <= min(_COLUMNS, len(rows) // 2 - 5):
        return []
    table = np.column_stack([numbers.iloc[rows], y[rows]])
    table -= table[0]
    table /= np.maximum(np.abs(table).max(axis=0), np.finfo(float).tiny)
    weights = np.linalg.lstsq(table[:, :-1], table[:, -1])[0]
    if np.abs(table[:, :-1] @ weights - table[:, -1]).max() > _EXACT:
        return []
    return list(numbers.columns[np.abs(weights) > 100 * _EXACT])
