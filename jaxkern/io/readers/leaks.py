"""Columns that give the target away, and so make any estimate of accuracy meaningless.

An index does so because the order of a file often follows its target.
"""

import numpy as np
import pandas as pd

from jaxkern.tables.names import listing, quote

_ROWS, _COLUMNS, _EXACT = 2000, 200, 1e-7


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
