"""Training data that several processes have loaded, each its own rows."""

from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jaxtyping import Array, ArrayLike

from jaxkern.machines.batch import pad
from jaxkern.solver.mesh import by_rows, checked_mesh


def shard_rows(
    mesh: Any, X: ArrayLike, y: ArrayLike, weights: ArrayLike | None = None
) -> tuple[Array, Array, Array]:
    """`X`, `y` and weights as arrays that span the mesh. Every process calls it with its own rows.

    Processes may have different numbers of rows. Each share is filled up with weightless copies, so
    pass the weights on to the fit. No row leaves its process here.
    """
    mesh, X, y = checked_mesh(mesh), np.asarray(X), np.asarray(y)
    weights = np.ones(len(X)) if weights is None else np.asarray(weights)
    shaped = X.ndim == 2 and len(X) > 0 and y.shape == weights.shape == X.shape[:1]
    numeric = all(array.dtype.kind in "biuf" for array in (X, y, weights))
    valid = shaped and numeric and all(np.isfinite(array).all() for array in (X, y, weights))
    devices = len(mesh.local_devices)
    # Every process hears of a fault, so that none waits for one that has raised.
    mine = [-(-len(X) // devices), X.shape[-1], X.dtype == np.float32, valid and weights.min() >= 0]
    shares, widths, single, sound = (
        multihost_utils.process_allgather(np.array(mine, np.int32)).reshape(-1, 4).T
    )
    if not sound.all():
        raise ValueError(
            f"Process {sound.argmin()} needs a matrix X with at least one row, one target and one "
            "weight per row, only finite numbers, and no negative weight."
        )
    if np.ptp(widths):
        raise ValueError(f"Every process needs the same features, but they have {widths.tolist()}.")
    dtype = jax.dtypes.canonicalize_dtype(np.float32 if single.all() else np.float64)
    rows, targets, factors = (
        jax.make_array_from_process_local_data(
            by_rows(mesh), pad(array.astype(dtype), int(shares.max()) * devices, filler)
        )
        for array, filler in [(X, X[0]), (y, y[0]), (weights, 0.0)]
    )
    return rows, targets, factors
