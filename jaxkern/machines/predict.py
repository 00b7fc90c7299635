"""A kernel expansion on any number of rows, from Python, in float64."""

import jax
import numpy as np
from jaxtyping import Float

from jaxkern.kernels.base import Kernel
from jaxkern.machines.batch import pad
from jaxkern.machines.model import expansion
from jaxkern.solver.threads import in_threads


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
    size = max(256, 1 << (len(centres) - 1).bit_length())
    if coef.shape[1] == 1:
        coef, intercept = coef[:, 0], intercept[0]
    support = np.arange(size) < len(centres)
    with jax.enable_x64(True):
        model = jax.device_put(
            (pad(centres, size, centres[0]), pad(coef, size), support, intercept)
        )
    height = 256 if len(X) <= 1024 else 2048

    def part(start: int) -> np.ndarray:
        rows = X[start : start + height]
        return np.asarray(expansion(kernel, *model, pad(rows, height, rows[0])))[: len(rows)]

    return np.concatenate(in_threads(part, range(0, len(X), height), n_jobs)).reshape(len(X), -1)
