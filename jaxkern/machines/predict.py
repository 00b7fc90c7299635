"""A kernel expansion on any number of rows, from Python, in float64."""

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Float

from jaxkern.kernels.base import Kernel
from jaxkern.machines.batch import pad, padded_size
from jaxkern.solver.host_mesh import host_matrix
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
    mesh: Mesh | None = None,
) -> Float[np.ndarray, "m k"]:
    """`gram(kernel, X, centres) @ coef + intercept`. Few shapes occur, so little is compiled."""
    if not len(centres):
        return np.tile(intercept, (len(X), 1))
    vector, support = coef[:, 0] if coef.shape[1] == 1 else coef, np.ones(len(centres), bool)
    with jax.enable_x64(True):
        columns = host_matrix(kernel, centres, mesh)

    def part(start: int) -> np.ndarray:
        rows = X[start : start + _ROWS]
        # Only a mesh compiles for each number of rows.
        padded = rows if mesh is None else pad(rows, padded_size(len(rows)), rows[0])
        matrix = host_matrix(columns.kernel, padded, mesh, columns.origin)
        return matrix.times(vector, support, columns)[: len(rows)]

    values = np.concatenate(in_threads(part, range(0, len(X), _ROWS), n_jobs))
    return values.reshape(len(X), -1) + intercept
