"""Errors that name the rows on which a kernel gives NaN or infinity."""

from typing import Any

import numpy as np
from jaxtyping import Float, Int

from jaxkern.kernels.base import Kernel
from jaxkern.machines.model import predict

# Rows that are examined at once.
_ROWS = 4096
_REMEDY = (
    "Check the kernel's formula there, as for 0/0 on a row of zeros. Scale the features if it "
    "overflows."
)


def locate_not_finite(
    kernel: Kernel, X: Any, rows: Int[np.ndarray, " n"], columns: Int[np.ndarray, " m"]
) -> str | None:
    """A message that names where the kernel between some rows of `X` is not finite, if anywhere.

    It may compute every value, so it is for a fit that has already failed.
    """

    def failing(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        # Zero times a value is NaN unless the value is finite, and the sum cannot overflow.
        sums = predict(kernel, X[columns], np.zeros((len(columns), 1)), np.zeros(1), X[rows])
        return rows[np.isnan(sums[:, 0])]

    for start in range(0, len(rows), _ROWS):
        for row in failing(rows[start : start + _ROWS], columns)[:1, None]:
            partner = failing(columns, row)[:1]
            alone = [each for each in (row, partner) if len(failing(each, each))]
            return _message(*(alone[0] if alone else [*row, *partner]))
    return None


def require_finite_gram(matrix: Float[np.ndarray, "n n"]) -> None:
    """Raise unless a stored Gram matrix is finite."""
    if not np.isfinite(matrix).all():
        alone = np.flatnonzero(~np.isfinite(matrix.diagonal()))[:1]
        raise ValueError(_message(*(alone if len(alone) else np.argwhere(~np.isfinite(matrix))[0])))


def finite_values(values: Float[np.ndarray, "m k"], first: int = 0) -> Float[np.ndarray, "m k"]:
    """Kernel values or their sums on a user's rows. A NaN would otherwise pass as some class."""
    if not (finite := np.isfinite(values)).all():
        raise ValueError(_message(first + finite.all(axis=1).argmin()))
    return values


def _message(*rows: int) -> str:
    where = f"on row {rows[0]}" if len(rows) == 1 else f"between rows {rows[0]} and {rows[1]}"
    return f"The kernel gives NaN or infinity {where} of X, counting from 0. {_REMEDY}"
