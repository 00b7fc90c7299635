"""Batches of near neighbours, on which a kernel is learned at a fixed cost for each step."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from jaxkern.kernels.base import Kernel
from jaxkern.kernels.distance import centred_parts
from jaxkern.kernels.gram import arguments
from jaxkern.kernels.initialize import initialize
from jaxkern.kernels.parameters import whole_number
from jaxkern.kernels.points import central_row
from jaxkern.operators.matrix import KernelMatrix, diagonal
from jaxkern.runtime.compiling import bounded_jit


def local_batches(
    kernel: Kernel, X: ArrayLike, key: PRNGKeyArray, count: int = 16, size: int = 128
) -> Int[Array, "count size"]:
    """The row numbers of `count` batches, each a random row and its nearest neighbours.

    Distance is that in the kernel's feature space, so it follows the lengths as they are learned.
    A random sample is sparser than its table, and teaches lengths that are too long. These batches
    have the table's own density. A call computes `count` kernel values for each row of `X`.

    Args:
        key: A JAX random key.
        size: The rows in a batch. If `X` has fewer, each batch has them all.

    Examples:
        >>> import jax
        >>> import jaxkern as jk
        >>> X = [[0.0], [10.0], [0.1], [10.1]]
        >>> rows = jk.local_batches(jk.Gaussian(1.0), X, jax.random.key(0), count=1, size=2)
        >>> sorted(rows[0].tolist()) in ([0, 2], [1, 3])
        True
    """
    count = whole_number("count", count, least=1, most=2**20)
    size = whole_number("size", size, least=1, most=2**16)
    kernel, rows, _ = arguments(kernel, X)
    if not len(rows):
        raise ValueError("X has no rows to make batches of.")
    kernel, rows = lax.stop_gradient((initialize(kernel, rows), rows))
    return _nearest(kernel, rows, key, count, min(size, len(rows)))


@bounded_jit(3, 4)
def _nearest(
    kernel: Kernel, X: Float[Array, "n d"], key: PRNGKeyArray, count: int, size: int
) -> Int[Array, "count size"]:
    matrix, own = KernelMatrix.of(kernel, X, central_row(X)), diagonal(kernel, X)
    # These break ties, as among values that underflow: the rows in the kernel's lengths.
    scaled = [part.rows for part in centred_parts(matrix.points)] or [X]

    def around(centre: Array) -> Array:
        # This is k(z, z) − ½‖φ(x) − φ(z)‖². For a stationary kernel the correction is exactly zero,
        # so values far below the diagonal's rounding error keep their order.
        nearness = matrix.take(centre[None]).dense(matrix)[0] - (own - own[centre]) / 2
        squares = sum(jnp.sum((rows - rows[centre, None]) ** 2, axis=1) for rows in scaled)
        # Rounding to float32 makes `top_k` many times faster. Its ties go to the first rows, so
        # those are made the centre and the rows that follow it.
        nearness, squares = (jnp.roll(a, -centre).astype(jnp.float32) for a in (nearness, squares))
        last = lax.top_k(nearness, size)[0][-1]
        ranks = jnp.where(nearness == last, -squares, jnp.where(nearness > last, jnp.inf, -jnp.inf))
        return (lax.top_k(ranks, size)[1] + centre) % len(X)

    return lax.map(around, jax.random.randint(key, (count,), 0, len(X), jnp.int32))
