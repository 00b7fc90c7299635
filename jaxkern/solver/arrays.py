"""What lets the solver's bookkeeping run in JAX under `jit`, and in NumPy from Python.

Compiling costs about 15 ms for each reduction, so the host driver compiles only the heavy work.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

Carry = TypeVar("Carry")


def namespace(array: Any) -> Any:
    """`numpy` for a NumPy array, and otherwise `jax.numpy`."""
    return np if isinstance(array, np.ndarray) else jnp


def dot(left: jax.Array, right: jax.Array) -> jax.Array:
    """A product at full precision, which a CPU gives unasked.

    Asking there makes JAX 0.12 multiply by a vector ten times more slowly.
    """
    return jnp.matmul(left, right, precision=None if jax.default_backend() == "cpu" else "highest")


def while_loop(
    xp: Any, condition: Callable[[Carry], Any], body: Callable[[Carry], Carry], carry: Carry
) -> Carry:
    """`lax.while_loop`, or Python's loop if `xp` is NumPy."""
    if xp is not np:
        return lax.while_loop(condition, body, carry)
    while condition(carry):
        carry = body(carry)
    return carry
