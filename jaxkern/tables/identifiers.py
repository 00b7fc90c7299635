"""Columns that only tell rows apart: row numbers, identifiers and free text.

Files use `is_identifier`. Frames use the stricter `numbers_rows`, and `mostly_once`, on their
distinct rows, so that neither copies nor weights change the result.
"""

import re

import numpy as np
import pandas as pd

from jaxkern.tables.cells import Cells
from jaxkern.tables.columns import Values
from jaxkern.tables.names import names_an_index
from jaxkern.tables.numerals import are_whole
from jaxkern.tables.time_order import find_time

_COUNTER_NAME = re.compile(
    r"(?i:(.*[\W_])?(n|no|nr|num|number|obs|case|serial|seq|ref|key|record))\W?"
    r"|.*[a-z](No|Nr|Num|Number)|.*#"
)
# In fewer rows, distinct whole numbers can be in order or close together by chance.
_FEWEST_ROWS = 20

# If every row has this many copies, they are an experiment's replicates, not duplicated data.
_REPLICATES = 4


def mostly_once(codes: np.ndarray, weights: np.ndarray) -> bool:
    """Whether most of these distinct rows have a category of their own.

    A row that has more copies than the others may be a category that recurs with one outcome, so
    it counts only if nearly all rows are alone.
    """
    alone = np.bincount(codes)[codes] == 1
    return bool(alone.mean() > 0.9 or np.mean(alone & (weights <= weights.min())) > 0.5)


def numbers_rows(
    name: str, values: np.ndarray, y: np.ndarray | None, weights: np.ndarray, first: bool
) -> bool:
    """Whether a column of these distinct rows is a row number, by the rule for a file's columns.

    A grid of doses passes that rule too. So a column also needs the name of an index, or a target
    that is sorted by it, which is when a row number does harm.

    Args:
        y: Class numbers, or a regression's floats.
        first: Whether it is the table's first column.
    """
    known = ~np.isnan(values)
    if not are_whole(values) or np.isinf(values).any():
        return False
    if names_an_index(name):
        return is_identifier(name, values, np.zeros(len(values)))
    if y is None or weights.min() >= _REPLICATES or len(np.unique(values)) < 0.85 * len(values):
        return False
    regression = y.dtype.kind == "f"
    targets = y if regression else y.astype(object)
    along = targets[known][np.argsort(values[known], kind="stable")]
    return (
        is_sorted(along)
        and is_identifier(name, values, targets, first)
        and not (regression and _is_smooth(along))
        and not _is_time(name, values)
    )


def _is_time(name: str, values: np.ndarray) -> bool:
    """A time, such as a year, is a feature unless it counts from 0 or 1."""
    return np.nanmin(values) > 1 and find_time([Cells.of(name, pd.Series(values))], {}) is not None


def _is_smooth(y: np.ndarray) -> bool:
    """Whether sorted targets lie on a smooth curve, with small second differences.

    In a sorted random sample, the second differences are about as large as the first.
    """
    return bool(np.median(np.abs(np.diff(y, 2))) < np.median(np.abs(np.diff(y))) / 2)


def is_identifier(
    name: str, values: Values, y: np.ndarray, first: bool = False, unnamed: bool = False
) -> bool:
    """Whether a column names or numbers rows.

    Args:
        first: Whether it is the file's first column.
        unnamed: Whether its cell in the header is empty.
    """
    named = unnamed or names_an_index(name)
    if isinstance(values, np.ndarray):
        if not are_whole(values):
            return False
        text, known = False, ~np.isnan(values)
        present = values[known]
    else:
        text, known = True, values != ""
        present = values.codes[known]
    if not (text or named):
        return _could_count(present) and _is_counter(name, present, y[known], first)
    counts = np.unique(present, return_counts=True)[1]
    if unnamed and not text and len(counts) >= _FEWEST_ROWS:
        return True
    # If the whole table is duplicated, each identifier repeats equally often.
    size = len(present) / (np.gcd.reduce(counts) if named and counts.max() <= 3 else 1)
    return len(counts) == len(present) >= 5 or len(counts) > max(_FEWEST_ROWS, size / 2)


def _could_count(values: np.ndarray) -> bool:
    """A quick look at the first rows, which rules out most measurements."""
    head = pd.unique(values[:300])
    if len(head) < _FEWEST_ROWS:
        return False
    steps, gaps = np.diff(head), np.diff(np.sort(head))
    spaced = np.ptp(head) < 2.0 * len(values) * np.gcd.reduce(gaps.clip(max=2**53).astype(np.int64))
    return bool(abs(np.sign(steps).mean()) > 0.8 or spaced or np.median(gaps) <= 2)


def _is_counter(name: str, values: np.ndarray, y: np.ndarray, first: bool) -> bool:
    """Whether whole numbers count the rows, and are not a measurement by which they are sorted."""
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
