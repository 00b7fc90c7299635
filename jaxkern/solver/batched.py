"""A method on the working sets of a batch of duals, in compiled calls from Python."""

import operator
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxkern.compiling import host_jit, on_cpu
from jaxkern.solver.arrays import at
from jaxkern.solver.working_set import Descent, Method, Subproblem

# Duals that a stack has room for, per matrix and at least.
_TASKS_PER_MATRIX, _LEAST_TASKS = 5, 8


def task_capacity(n_matrices: int) -> int:
    """The most duals in a batch whose stack has room for this many matrices."""
    return max(_LEAST_TASKS, _TASKS_PER_MATRIX * n_matrices)


def run_method(
    method: Method, values: Any, which: Any, problem: Subproblem, needed: Any
) -> Descent:
    """`method` on the duals that are `needed`. The others get an arbitrary result.

    `values` and `which` are an operator's `block` and `which`. A stack takes one call.
    """
    tasks = np.flatnonzero(needed)
    if isinstance(values, list):
        own = (jax.tree.map(operator.itemgetter(slice(k, k + 1)), problem) for k in tasks)
        each = [_on_one(method, values[k](), one) for k, one in zip(tasks, own, strict=True)]
        found = [np.concatenate(leaves) for leaves in zip(*each, strict=True)]
    elif which is None:
        found = _on_one(method, values, problem)
    else:
        slots = np.resize(tasks, task_capacity(len(values)))
        packed = jax.tree.map(lambda leaf: leaf[slots], (which, problem))
        found = _on_stack(method, values, *packed, len(tasks))
    places = (np.cumsum(needed) - 1).clip(0)
    return Descent(*(np.asarray(leaf)[places] for leaf in found))


@host_jit(0)
def _on_one(method: Method, values: Array, problem: Subproblem) -> Descent:
    found = method(values, jax.tree.map(lambda leaf: leaf[0], problem))
    return jax.tree.map(lambda leaf: leaf[None], found)


@host_jit(0)
def _on_stack(
    method: Method, values: Array, which: Array, problems: Subproblem, count: Array
) -> Descent:
    def one(matrix: Array, problem: Subproblem) -> Descent:
        return method(values[0] if len(values) == 1 else at(values, matrix), problem)

    if not on_cpu():
        return jax.vmap(one)(which, problems)

    def add(task: Array, results: Descent) -> Descent:
        found = one(*jax.tree.map(lambda leaf: at(leaf, task), (which, problems)))
        put = partial(lax.dynamic_update_index_in_dim, axis=0, allow_negative_indices=False)
        return jax.tree.map(partial(put, index=task), results, found)

    vectors = problems.point
    return lax.fori_loop(0, count, add, Descent(vectors, vectors, vectors, problems.tol, which))
