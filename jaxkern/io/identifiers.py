"""The columns of a frame that only tell its rows apart: row numbers and free text.

These rules look at the distinct rows, so that copies of rows and weights do not change them.
"""

import numpy as np
import pandas as pd

from jaxkern.io.cells import Cells
from jaxkern.io.numerals import are_whole
from jaxkern.io.readers import leaks
from jaxkern.io.readers.rows import find_time

# So many copies of every row are the replicates of an experiment, and not a table given again.
_REPLICATES = 4


def distinct_rows(
    values: np.ndarray, y: np.ndarray | None, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Where each distinct row first occurs, in order, and the weight of all its copies."""
    table = pd.DataFrame(values if y is None else np.column_stack([values, y]))
    copy_of = pd.factorize(pd.util.hash_pandas_object(table + 0.0, index=False).to_numpy())[0]
    return np.unique(copy_of, return_index=True)[1], np.bincount(copy_of, weights)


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
    if leaks.names_an_index(name):
        return leaks.is_identifier(name, values, np.zeros(len(values)))
    if y is None or weights.min() >= _REPLICATES or len(np.unique(values)) < 0.85 * len(values):
        return False
    regression = y.dtype.kind == "f"
    targets = y if regression else y.astype(object)
    along = targets[known][np.argsort(values[known], kind="stable")]
    return (
        leaks.is_sorted(along)
        and leaks.is_identifier(name, values, targets, first)
        and not (regression and _is_smooth(along))
        and not _is_time(name, values)
    )


def _is_time(name: str, values: np.ndarray) -> bool:
    """A time, such as a year, is a feature unless it counts from 0 or 1."""
    return np.nanmin(values) > 1 and find_time([Cells.of(name, pd.Series(values))], {}) is not None


def _is_smooth(y: np.ndarray) -> bool:
    """Whether rising targets are a curve. The steps of a sorted sample vary by their own size."""
    return bool(np.median(np.abs(np.diff(y, 2))) < np.median(np.abs(np.diff(y))) / 2)
