"""The leading eigenvectors of a centred Gram matrix."""

from typing import Any

import numpy as np
import scipy.linalg
import scipy.sparse.linalg
from jaxtyping import Float

from jaxkern.kernels.base import Kernel
from jaxkern.machines.gaussian_process import check_size
from jaxkern.operators.tiled import Tiled


def stored_gram(kernel: Kernel, X: Float[np.ndarray, "n d"]) -> Float[np.ndarray, "n n"]:
    """The Gram matrix, in memory of its own."""
    check_size("Kernel PCA", len(X))
    return Tiled(kernel, X).dense()


def components(
    matrix: Float[np.ndarray, "n n"], count: int, iteration: dict[str, Any] | None
) -> tuple[Float[np.ndarray, " k"], Float[np.ndarray, "n k"], Float[np.ndarray, " n"]]:
    """The largest eigenvalues, their vectors, and the row means of a matrix, which is overwritten.

    An eigenvalue that is negative or lost in rounding comes back as zero. Each vector's largest
    entry is positive. `iteration` holds options for ARPACK, or is None for a direct method.
    """
    n_rows = len(matrix)
    noise = 4 * n_rows * np.finfo(float).eps * max(matrix.max(), -matrix.min())
    means = matrix.mean(axis=1)
    matrix -= means[:, None]
    matrix -= means - means.mean()
    # ARPACK fails on a matrix of zeros.
    if iteration is not None and matrix.any():
        values, vectors = scipy.sparse.linalg.eigsh(matrix, count, which="LA", **iteration)
    else:
        wanted = None if count == n_rows else (n_rows - count, n_rows - 1)
        values, vectors = scipy.linalg.eigh(matrix.T, subset_by_index=wanted, overwrite_a=True)
    order = np.argsort(values)[::-1]
    values, vectors = values[order], vectors[:, order]
    signs = np.sign(vectors[np.abs(vectors).argmax(axis=0), np.arange(count)])
    return np.where(values > noise, values, 0), vectors * signs, means
