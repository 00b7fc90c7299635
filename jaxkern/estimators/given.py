"""Several Gram matrices as an estimator's `X`, for a kernel that is an expression of `Given`."""

import functools
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from jaxkern.kernels.base import Combination, Constant, Elementwise, Kernel
from jaxkern.kernels.catalogue.custom import Given, Precomputed
from jaxkern.kernels.parameters import resolve
from jaxkern.kernels.sparse_input import dense


def uses_given(kernel: object) -> bool:
    """Whether an estimator's `kernel` is such an expression."""
    return isinstance(kernel, Kernel) and any(isinstance(node, Given) for node in kernel.walk())


def stacked(kernel: Kernel, X: Any) -> Float[np.ndarray, "m n k"]:
    """A list of matrices along a last axis, where scikit-learn's splitters leave them alone."""
    for node in kernel.walk():
        if not isinstance(node, Given | Combination | Elementwise | Constant):
            raise ValueError(
                f"Given matrices combine by +, *, ** and Exp, and not with {node!r}. Pass its Gram "
                "matrix as one more."
            )
    if isinstance(X, list | tuple):
        if len(shapes := {np.shape(each) for each in X}) != 1:
            raise ValueError(f"The matrices must have one shape, but have {sorted(shapes)}.")
        X = np.stack(list(map(dense, X)), axis=-1)
    needed = 1 + max(node.position for node in kernel.walk() if isinstance(node, Given))
    if np.ndim(X) != 3 or np.shape(X)[2] < needed:
        raise ValueError(
            f"{kernel!r} needs a list of {needed} Gram matrices, or an array with them along its "
            f"last axis, but X has shape {np.shape(X)}."
        )
    return X


def with_matrices(kernel: Kernel, lookups: dict[int, Precomputed] | None) -> Kernel:
    """`kernel` with the training matrices inside it, or without any."""
    if not isinstance(kernel, Given):
        return kernel.map_parts(lambda part: with_matrices(part, lookups))
    if lookups is None:
        return Given(kernel.position)
    return kernel.replace(
        matrix=lookups[kernel.position].matrix, marks=lookups[kernel.position].marks
    )


def combined(kernel: Kernel, X: Float[np.ndarray, "m n k"]) -> Float[np.ndarray, "m n"]:
    """The kernel's values, from those of its matrices."""

    def values(node: Any) -> Any:
        if isinstance(node, Combination):
            return functools.reduce(node.join, map(values, node.terms))
        if isinstance(node, Elementwise):
            return node.profile(values(node.kernel))
        return X[..., node.position] if isinstance(node, Given) else node.c

    with jax.enable_x64(True):
        return np.asarray(values(resolve(kernel, float)))
