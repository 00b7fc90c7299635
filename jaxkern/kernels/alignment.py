"""Centring in feature space, and how well a kernel agrees with a target."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxkern.kernels.base import Kernel
from jaxkern.kernels.distance import inner
from jaxkern.kernels.gram import arguments, gram
from jaxkern.kernels.initialize import complete
from jaxkern.kernels.points import as_rows


def center_gram(K: ArrayLike, train: ArrayLike | None = None) -> Float[Array, "m n"]:
    """The Gram matrix after the training rows' mean is subtracted in feature space.

    `K` is the training matrix. Or it is `gram(kernel, Xnew, X)`, and `train` is `gram(kernel, X)`.

    Examples:
        >>> import jaxkern as jk
        >>> jk.center_gram(jk.gram(jk.Linear(), [[1.0], [3.0]])).tolist()
        [[1.0, -1.0], [-1.0, 1.0]]
    """
    K = as_rows(K, "K")
    train = K if train is None else as_rows(train, "train")
    if train.shape != (K.shape[1],) * 2:
        raise ValueError(
            f"K has {K.shape[1]} columns, so the training matrix must be square of that size, but "
            f"it has shape {train.shape}. For new rows, pass train=gram(kernel, X)."
        )
    dtype = np.promote_types(K.dtype, train.dtype)
    K = K.astype(dtype) - train.astype(dtype).mean(axis=0, keepdims=True)
    return K - K.mean(axis=1, keepdims=True)


def alignment(kernel: Kernel, X: ArrayLike, y: ArrayLike) -> Float[Array, ""]:
    """The cosine between the centred Gram matrix and the centred ideal one, `y·yᵀ`.

    Floats in `y` are regression targets, in one column or several. Integers, Booleans and strings
    are class labels, whose ideal matrix is one within a class and zero between classes. It is
    differentiable in the kernel, stores n × n values, and is zero if either matrix is constant.

    Examples:
        >>> import jaxkern as jk
        >>> round(float(jk.alignment(jk.Linear(), [[0.0], [0.0], [5.0]], ["a", "a", "b"])), 6)
        1.0
    """
    kernel, X, _ = arguments(kernel, X)
    K = gram(complete(kernel, X, None), X)
    y = y if isinstance(y, jax.Array) else np.asarray(y)
    is_numeric = y.dtype.kind == "f"
    if y.shape[:1] != (len(K),) or y.ndim > 1 + is_numeric:
        raise ValueError(
            f"y must have one label or target for each of the {len(K)} rows, "
            f"but has shape {y.shape}."
        )
    if is_numeric:
        # Shift the targets before the cast, so that a large offset does not round them.
        targets = jnp.asarray(y - y[:1], K.dtype).reshape(len(K), -1)
        ideal = inner(targets, targets)
    else:
        labels = y if isinstance(y, jax.Array) else np.unique(y, return_inverse=True)[1]
        ideal = jnp.asarray(labels[:, None] == labels[None, :], K.dtype)
    return jnp.sum(_direction(K) * _direction(ideal))


def _direction(K: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """The centred matrix over its Frobenius norm, or zero if that norm is zero."""
    # Subtracting one entry first makes a constant matrix exactly zero, and not rounding noise.
    K = center_gram(K - K[0, 0])
    largest = jax.lax.stop_gradient(jnp.abs(K).max())
    K = K / jnp.where(largest == 0, 1, largest)
    return K * jax.lax.rsqrt(jnp.where(largest == 0, 1, jnp.sum(K**2)))
