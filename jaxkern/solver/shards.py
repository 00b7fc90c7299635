"""Reading and writing entries of an array that is split evenly among devices.

These run inside `shard_map`, where `axis` names the devices, and entries are numbered device by
device. With `axis=None` there is one device, and each is the plain operation, on JAX or NumPy
arrays. None of them exchanges more than the entries that are asked for.
"""

from collections.abc import Sized
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float, Int, PyTree

from jaxkern.solver.arrays import AnyArray

Axis: TypeAlias = str | None


def largest(value: PyTree, axis: Axis) -> PyTree:
    """The largest of the devices' values."""
    return value if axis is None else lax.pmax(value, axis)


def total(value: PyTree, axis: Axis) -> PyTree:
    """The sum of the devices' values."""
    return value if axis is None else lax.psum(value, axis)


def count(array: Sized, axis: Axis) -> int:
    """The number of entries on all devices."""
    return len(array) * (1 if axis is None else lax.axis_size(axis))


def local(positions: Int[AnyArray, " k"], length: int, axis: Axis) -> Int[AnyArray, " k"]:
    """Positions on this device. Those of other devices are out of range, so writes drop them."""
    if axis is None:
        return positions
    return jnp.where(positions // length == lax.axis_index(axis), positions % length, length)


def take(tree: PyTree, positions: Int[AnyArray, " k"], axis: Axis, dimension: int = 0) -> PyTree:
    """Some entries of each array, on every device. Split arrays have no batch `dimension`."""

    def take_from(array: AnyArray) -> AnyArray:
        if axis is None:
            return array.take(positions, dimension, mode="clip")
        mine = array.at[local(positions, len(array), axis)].get(mode="fill", fill_value=0)
        return lax.psum(mine, axis).astype(array.dtype)

    return jax.tree.map(take_from, tree)


def put(array: AnyArray, positions: Int[AnyArray, " k"], values: AnyArray) -> AnyArray:
    """A vector with `values` at some `local` positions."""
    if not isinstance(array, np.ndarray):
        return array.at[positions].set(values, mode="drop")
    longer = np.append(array, array[:1])
    longer[positions] = values
    return longer[:-1]


def top(scores: Float[AnyArray, " n"], k: int, axis: Axis) -> Int[AnyArray, " k"]:
    """The positions of the `k` highest scores in order, from each device's own `k` highest."""
    if isinstance(scores, np.ndarray):
        found = np.argpartition(scores, -k)[-k:]
        return found[np.argsort(-scores[found])]
    values, positions = lax.top_k(scores, min(k, len(scores)))
    if axis is None:
        return positions
    positions = positions + lax.axis_index(axis) * len(scores)
    values, positions = lax.all_gather((values, positions), axis, tiled=True)
    return positions[lax.top_k(values, k)[1]]
