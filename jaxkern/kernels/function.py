"""A kernel from a user's own formula."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxkern.kernels.base import Kernel
from jaxkern.kernels.fields import thaw


class Function(Kernel):
    """`function(params, x, z)`, a JAX function of one pair of points that returns one number.

    `params` is any pytree. Its floats and float arrays are real parameters unless a marker says
    otherwise. Its other leaves, integers among them, are structure and are not tuned.

    >>> import jaxkern as jk
    >>> cauchy = jk.Function(
    ...     lambda p, x, z: 1 / (1 + jnp.sum((x - z) ** 2) / p["width"] ** 2),
    ...     {"width": jk.Positive(2.0)},
    ... )
    >>> float(cauchy([0.0], [2.0]))
    0.5
    """

    function: Callable[[Any, Array, Array], Array] = eqx.field(static=True)
    params: Any = None

    def __check_init__(self) -> None:
        if not callable(self.function):
            raise TypeError(f"Function takes function(params, x, z) first, not {self.function!r}.")

    def evaluate(self, x: Float[Array, " d"], z: Float[Array, " d"]) -> Float[Array, ""]:
        value = jnp.asarray(self.function(thaw(self.params), x, z))
        if value.size != 1:
            raise ValueError(
                f"A kernel function must return one number for one pair of points, but {self!r} "
                f"returned shape {value.shape}. Sum over the features."
            )
        return value.reshape(()).astype(x.dtype)

    def __repr__(self) -> str:
        name = getattr(self.function, "__name__", type(self.function).__name__)
        return f"Function({name})" if self.params is None else f"Function({name}, {self.params!r})"
