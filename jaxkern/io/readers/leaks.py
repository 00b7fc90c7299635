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
_COUNTER_NAME = re.compile(
    r"(?i:(.*[\W_])?(n|no|nr|num|number|obs|case|serial|seq|ref|key|record))\W?"
    r"|.*[a-z](No|Nr|Num|Number)|.*#"
)
# In fewer rows, distinct whole numbers can be in order or close together by chance.
_FEWEST_ROWS = 20


def names_an_index(name: str) -> bool:
    return bool(_INDEX_NAME.search(name))


def is_identifier(
    name: str, values: Any, y: np.ndarray, first: bool = False, unnamed: bool = False
) -> bool:
    """Whether a column names or numbers rows.

    Args:
        first, unnamed: Whether it is the file's first, and whether its cell in the header is empty.
    """
    text = isinstance(values, pd.Categorical)
    if not text and not are_whole(values):
        return False
    known = values != "" if text else ~np.isnan(values)
    present, named = values.codes[known] if text else values[known], unnamed or names_an_index(name)
    if not (text or named):
        return _could_count(present) and _numbers_rows(name, present, y[known], first)
    counts = np.unique(present, return_counts=True)[1]
    if unnamed and not text and len(counts) >= _FEWEST_ROWS:
        return True
    # A table that is given twice over repeats its identifiers.
    size = len(present) / (np.gcd.reduce(counts) if named and counts.max() <= 3 else 1)
    return len(counts) == len(present) >= 5 or len(counts) > max(_FEWEST_ROWS, size / 2)


def _could_count(values: np.ndarray) -> bool:
    """A quick look at the first rows, which rules out most measurements."""
    head = pd.unique(values[:300])
    if len(head) < _FEWEST_ROWS:
        return False
    steps, gaps = np.diff(head), np.diff(np.sort(head))
    spaced = np.ptp(head) < 2 * len(values) * np.gcd.reduce(gaps.astype(np.int64))
    return bool(abs(np.sign(steps).mean()) > 0.8 or spaced or np.median(gaps) <= 2)


def _numbers_rows(name: str, values: np.ndarray, y: np.ndarray, first: bool) -> bool:
    """Whether whole numbers count the rows. A measurement that sorts them looks similar."""
    distinct, places, which, counts = np.unique_all(values)
    if y.dtype == object and is_sorted(y) and ((np.diff(values) == 1) == (y[1:] == y[:-1])).all():
        return True
    # A few rows may have been copied, or all of them. Rows whose targets differ are no copies.
    copied = counts.max() <= 3 and (y == y[places][which]).all()
    if len(distinct) < 0.85 * len(values) / (np.gcd.reduce(counts) if copied else 1):
        return False
    gaps, steps = np.diff(distinct), np.diff(values[np.sort(places)])
    if np.ptp(distinct) < 2 * len(distinct):
        return True
    ordered, follows = abs(np.sign(steps).mean()) > 0.9, is_sorted(y[places])
    if np.mean(gaps == np.median(gaps)) > 0.8:
        return follows or (ordered and (first or np.median(gaps) <= 2))
    # A sample of the rows has small gaps, or starts within a few gaps of zero.
    sampled = gaps.mean() <= 10 or (gaps.mean() <= 100 and 0 <= distinct[0] <= 10 * gaps.mean())
    return ordered and (first or follows) and (sampled or bool(_COUNTER_NAME.fullmatch(name)))


def is_sorted(y: np.ndarray) -> bool:
    """Whether the rows of each class stand together, or numeric targets are in order."""
    if y.dtype == object:
        return np.count_nonzero(y[1:] != y[:-1]) + 1 == len(pd.unique(y))
    return bool((np.diff(y) >= 0).all() or (np.diff(y) <= 0).all())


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
        if np.array_equal(pd.factorize(column.iloc[:50], use_na_sentinel=False)[0], first)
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
