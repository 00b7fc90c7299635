"""A kernel expansion on any number of rows, from Python, in float64."""

import jax
import numpy as np
from jaxtyping import Float

from jaxkern.kernels.base import Kernel
from jaxkern.solver.host_matrix import HostMatrix
from jaxkern.solver.threads import in_threads

# Rows that one thread takes at a time.
_ROWS = 8192


def predict(
    kernel: Kernel,
    centres: Float[np.ndarray, "s d"],
    coef: Float[np.ndarray, "s k"],
    intercept: Float[np.ndarray, " k"],
    X: Float[np.ndarray, "m d"],
    n_jobs: int | None = None,
) -> Float[np.ndarray, "m k"]:
    """`gram(kernel, X, centres) @ coef + intercept`. Few shapes occur, so little is compiled."""
    if not len(centres):
        return np.tile(intercept, (len(X), 1))
    vector, support = coef[:, 0] if coef.shape[1] == 1 else coef, np.ones(len(centres), bool)
    with jax.enable_x64(True):
        columns = HostMatrix(kernel, centres)

    def part(start: int) -> np.ndarray:
        rows = HostMatrix(columns.kernel, X[start : start + _ROWS], columns.origin)
        return rows.times(vector, support, columns)

    values = np.concatenate(in_threads(part, range(0, len(X), _ROWS), n_jobs))
    return values.reshape(len(X), -1) + intercept
