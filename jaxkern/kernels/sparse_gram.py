"""Sparse Gram matrices of compactly supported kernels, by a neighbour search.

A region is a list of pairs of arrays: the rows of X and of Z, in coordinates in which the kernel
vanishes unless they are within distance one. It holds the pairs of rows that are close in all of
these coordinates. A kernel's support is inside the union of its regions.
"""

import itertools
import math
from typing import TypeAlias

import jax
import numpy as np
import scipy.sparse
from jaxtyping import Array, ArrayLike, Float, Int
from scipy.spatial import KDTree

from jaxkern.kernels.base import Kernel, Mapped, Power, Product, Sum, Weighted
from jaxkern.kernels.catalogue.compact import Compact
from jaxkern.kernels.catalogue.derived import Normalized
from jaxkern.kernels.gram import arguments
from jaxkern.kernels.parameters import resolve
from jaxkern.runtime.compiling import bounded_jit, full_precision

Region: TypeAlias = list[tuple[Array, Array]]

# Pairs times features that are evaluated at once.
_BATCH = 2**20


def sparse_gram(kernel: Kernel, X: ArrayLike, Z: ArrayLike | None = None) -> scipy.sparse.csr_array:
    """`gram(kernel, X, Z)` as a SciPy matrix, in time and memory linear in its non-zeros.

    The kernel is compactly supported: a `Compact` one, a product with one, or a sum of such. The
    search runs on the host, so this does not work under `jit` or `grad`.

    Examples:
        >>> import jaxkern as jk
        >>> jk.sparse_gram(jk.Triangular(2.0), [[0.0], [1.0], [5.0]]).data.tolist()
        [1.0, 0.5, 0.5, 1.0, 1.0]
    """
    kernel, X, Z = arguments(kernel, X, Z)
    if not (np.isfinite(X).all() and np.isfinite(Z).all()):
        raise ValueError("sparse_gram needs finite points. Drop or fill the missing values.")
    resolved = resolve(kernel, X.dtype)
    regions = _regions(resolved, X, Z)
    if not regions:
        raise ValueError(
            f"{kernel!r} has no compact support, so its matrix is dense. Use gram, or multiply "
            "it by GCS(sigma) to cut it off at the distance sigma."
        )
    if not (len(X) and len(Z)):
        return scipy.sparse.csr_array((len(X), len(Z)), dtype=X.dtype)
    pairs = np.concatenate([_close_pairs(region) for region in regions])
    pairs.sort()
    pairs = pairs[np.diff(pairs, prepend=-1) > 0]
    rows, columns = np.divmod(pairs, len(Z))

    values = np.empty(len(pairs), X.dtype)
    size = min(max(_BATCH // X.shape[1], 1), 2 ** len(pairs).bit_length())
    for start in range(0, len(pairs), size):
        part = slice(start, start + size)
        # The last batch repeats itself up to the same size, so that one shape is compiled.
        batch = _values(resolved, X, Z, np.resize(rows[part], size), np.resize(columns[part], size))
        values[part] = np.asarray(batch)[: len(values[part])]
    starts = np.searchsorted(rows, np.arange(len(X) + 1))
    matrix = scipy.sparse.csr_array((values, columns, starts), shape=(len(X), len(Z)))
    matrix.eliminate_zeros()
    return matrix


def _regions(kernel: Kernel, X: Float[Array, "n d"], Z: Float[Array, "m d"]) -> list[Region]:
    """The regions that cover the kernel's support, or none if it is not compact."""
    match kernel:
        case Compact():
            origin = Z[:1].sum(axis=0, keepdims=True)
            return [[(kernel.rescale(X - origin), kernel.rescale(Z - origin))]]
        case Mapped() | Normalized() | Power() | Weighted():
            return _regions(kernel.kernel, kernel.inputs(X), kernel.inputs(Z))
        case Sum():
            terms = [_regions(term, X, Z) for term in kernel.terms]
            return list(itertools.chain(*terms)) if all(terms) else []
        case Product():
            factors = [found for term in kernel.terms if (found := _regions(term, X, Z))]
            choices = itertools.product(*factors) if factors else ()
            return [list(itertools.chain(*choice)) for choice in choices]
    return []


def _close_pairs(region: Region) -> Int[np.ndarray, " k"]:
    """A superset of the region's pairs `(i, j)`, each as `i·len(Z) + j`."""
    left, right = (np.hstack(side) for side in zip(*region, strict=True))
    # Within one in each of k sets of coordinates is within √k in all of them together. The margin
    # covers the rounding of the coordinates, so the kernel alone decides a pair at the edge.
    margin = 4 * float(np.finfo(left.dtype).eps) * (1 + np.linalg.norm(right, axis=1).max())
    radius = math.sqrt(len(region)) + margin
    found = KDTree(left).sparse_distance_matrix(KDTree(right), radius, output_type="ndarray")
    return found["i"] * len(right) + found["j"]


@bounded_jit()
@full_precision
def _values(
    kernel: Kernel, X: Array, Z: Array, rows: Int[Array, " k"], columns: Int[Array, " k"]
) -> Float[Array, " k"]:
    return jax.vmap(kernel.evaluate)(X[rows], Z[columns])
