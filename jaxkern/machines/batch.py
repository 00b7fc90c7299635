"""Training rows padded to one of a few sizes, so that compiled programs are used again."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int


def padded_size(n_rows: int) -> int:
    """The next of 256, 512, 768, 1024, 1280 and so on, in steps of at most a quarter."""
    step = max(256, 2 ** ((n_rows - 1).bit_length() - 3))
    return max(1, -(-n_rows // step)) * step


def pad(values: np.ndarray, size: int, filler: np.ndarray | float = 0) -> np.ndarray:
    """`values` with `filler` appended until it has `size` rows."""
    padded = np.empty((size, *values.shape[1:]), values.dtype)
    padded[: len(values)], padded[len(values) :] = values, filler
    return padded


class Batch(NamedTuple):
    """Rows, their targets and their weights. A row without weight takes no part in a fit.

    They are NumPy arrays for a fit from Python, and JAX arrays for a pure one.
    """

    X: Float[Any, "n d"]
    y: Float[Any, " n"]
    weights: Float[Any, " n"]


class Problem(NamedTuple):
    """What one machine is fitted to: some rows of a table, such as those of two classes."""

    rows: Int[np.ndarray, " k"]
    y: Float[np.ndarray, " k"]
    weights: Float[np.ndarray, " k"]

    def batch(self, X: Float[np.ndarray, "m d"]) -> Batch:
        """Its rows of `X`, padded with weightless copies, which any kernel accepts."""
        rows, y, weights = self
        size = padded_size(len(rows))
        return Batch(X[pad(rows, size, rows[0])], pad(y, size, y[0]), pad(weights, size))
