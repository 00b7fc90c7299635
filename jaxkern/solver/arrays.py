"""What lets the solver's bookkeeping run in JAX under `jit`, and in NumPy from Python.

Compiling costs about 15 ms for each reduction, so the host driver compiles only the heavy work.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern.runtime.compiling import on_cpu

# An array or a scalar of NumPy or of JAX, in code that runs on either. One call's arrays are all of
# one library, which a union cannot say: mypy would ask for a cast wherever the library is known.
AnyArray: TypeAlias = Any
Carry = TypeVar("Carry")


def namespace(array: AnyArray) -> ModuleType:
    """`numpy` for a NumPy array, and otherwise `jax.numpy`."""
    return np if isinstance(array, np.ndarray | np.generic) else jnp


def at(array: jax.Array, position: jax.Array) -> jax.Array:
    """`array[position]`, without the code that a negative position would need."""
    return lax.dynamic_index_in_dim(array, position, keepdims=False, allow_negative_indices=False)


def dot(left: jax.Array, right: jax.Array) -> jax.Array:
    """A product at full precision, which a CPU gives unasked.

    Asking there makes JAX 0.12 multiply by a vector ten times more slowly.
    """
    return jnp.matmul(left, right, precision=None if on_cpu() else "highest")


def where_tasks(chosen: np.ndarray, new: Carry, old: Carry) -> Carry:
    """A pytree of NumPy arrays that has `new` for some tasks of a batch, and `old` for the rest."""
    if chosen.all():
        return new
    return jax.tree.map(lambda a, b: np.where(chosen, a.T, b.T).T, new, old)


def constant(xp: ModuleType, tree: Carry) -> Carry:
    """`lax.stop_gradient`, which NumPy's arrays do not need."""
    return tree if xp is np else lax.stop_gradient(tree)


def cond(
    xp: ModuleType, condition: AnyArray, compute: Callable[[], Carry], otherwise: Carry
) -> Carry:
    """`compute()` if `condition` holds, by `lax.cond` unless `xp` is NumPy."""
    if xp is not np:
        return lax.cond(condition, compute, lambda: otherwise)
    return compute() if condition else otherwise


def while_loop(
    xp: ModuleType,
    condition: Callable[[Carry], AnyArray],
    body: Callable[[Carry], Carry],
    carry: Carry,
) -> Carry:
    """`lax.while_loop`, or Python's loop if `xp` is NumPy."""
    if xp is not np:
        return lax.while_loop(condition, body, carry)
    while condition(carry):
        carry = body(carry)
    return carry
