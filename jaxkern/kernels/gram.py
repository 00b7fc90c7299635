"""Kernel values for users: one pair, or a whole matrix."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxkern.kernels.base import Kernel, bind_columns, bound_rows, same_width
from jaxkern.kernels.parameters import describe, resolve
from jaxkern.kernels.points import (
    central_row,
    check_points,
    column_names,
    common_names,
    fresh_views,
    longest_text,
)
from jaxkern.runtime.compiling import bounded_jit, full_precision


def gram(kernel: Kernel, X: ArrayLike, Z: ArrayLike | None = None) -> Float[Array, "n m"]:
    """The matrix of `kernel(x, z)` over the rows of `X` and of `Z`, which defaults to `X`.

    Examples:
        >>> import jaxkern as jk
        >>> jk.gram(jk.Linear() + 1.0, [[1.0], [2.0]]).tolist()
        [[2.0, 3.0], [3.0, 5.0]]
    """
    kernel, X, Z = arguments(kernel, X, Z)
    return _gram(kernel, X, Z) if len(Z) else jnp.zeros((len(X), 0), X.dtype)


@full_precision
def by_definition(
    kernel: Kernel, X: Float[Array, "n d"], Z: Float[Array, "m d"]
) -> Float[Array, "n m"]:
    """The Gram matrix from `evaluate` alone, a row at a time: the reference for every block."""
    evaluate = resolve(kernel, X.dtype).evaluate
    return jax.lax.map(lambda x: jax.vmap(lambda z: evaluate(x, z))(Z), X)


def arguments(
    kernel: Kernel, X: ArrayLike, Z: ArrayLike | None = None
) -> tuple[Kernel, Float[Array, "n d"], Float[Array, "m d"]]:
    """A user's arguments, checked: the kernel with its columns bound, and rows of one dtype."""
    require_kernel(kernel)
    kernel = fresh_views(bind_columns(kernel, common_names(column_names(X), column_names(Z))))
    kernel, X = bound_rows(kernel, X, width=longest_text(Z))
    kernel, Z = (kernel, X) if Z is None else bound_rows(kernel, Z, "Z", X.shape[1])
    X, Z = same_width(kernel, X, Z)
    check_points(kernel, X, Z)
    dtype = np.promote_types(X.dtype, Z.dtype)
    return kernel, X.astype(dtype), Z.astype(dtype)


def require_kernel(kernel: Kernel) -> None:
    """Raise unless `kernel` is a consistent kernel. Call it before `jit` hides the values."""
    if not isinstance(kernel, Kernel):
        raise TypeError(f"Expected a kernel such as jaxkern.Gaussian(), but got {kernel!r}.")
    describe(kernel)


@bounded_jit()
@full_precision
def _gram(kernel: Kernel, X: Float[Array, "n d"], Z: Float[Array, "m d"]) -> Float[Array, "n m"]:
    kernel, origin = resolve(kernel, X.dtype), central_row(Z)
    return kernel.block(kernel.prepare(X, origin), kernel.prepare(Z, origin))
