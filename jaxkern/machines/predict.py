"""A kernel expansion on any number of rows, from Python, in float64."""

from typing import Any

import numpy as np
from jax.sharding import Mesh
from jaxtyping import Float

from jaxkern.kernels.base import Kernel
from jaxkern.solver.arrays import joined
from jaxkern.solver.threads import in_threads, serial_blas
from jaxkern.solver.tiled import Tiled

# Rows that one thread takes at a time.
_ROWS = 8192


@serial_blas()
def predict(
    kernel: Kernel,
    centres: Float[np.ndarray, "s d"],
    coef: Any,
    intercept: Float[np.ndarray, " k"],
    X: Float[np.ndarray, "m d"],
    n_jobs: int | None = None,
    mesh: Mesh | None = None,
) -> Float[np.ndarray, "m k"]:
    """`gram(kernel, X, centres) @ coef + intercept`. `coef` is as for `Tiled.against`."""
    if not len(centres):
        return np.tile(intercept, (len(X), 1))
    columns = Tiled(kernel, centres, mesh)

    def part(start: int) -> np.ndarray:
        return Tiled(kernel, X[start : start + _ROWS], mesh, columns.origin).against(columns, coef)

    values = joined(in_threads(part, range(0, len(X), _ROWS), n_jobs))
    values += intercept
    return values
