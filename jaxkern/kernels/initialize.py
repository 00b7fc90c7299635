"""Starting values, from the data, for the lengths that a user left out."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxkern.kernels.base import Columns, Kernel, Mapped
from jaxkern.kernels.domains import Value
from jaxkern.kernels.gram import arguments
from jaxkern.kernels.parameters import Parameter, resolve, spread_shared, store
from jaxkern.kernels.points import is_hidden
from jaxkern.runtime.compiling import bounded_jit, full_precision


def initialize(kernel: Kernel, X: ArrayLike, weights: ArrayLike | None = None) -> Kernel:
    """`kernel` with every length that was left out set from the spread of `X`.

    The spread is the root of the features' summed variances, so `RBF()` on standardised data gets
    `gamma = 1/d`. With `per_feature=True` each feature has its own. `weights` count as repeats.
    Columns that were chosen by name come back as numbers.

    Examples:
        >>> import jaxkern as jk
        >>> jk.initialize(jk.Laplace(), [[0.0], [4.0]])
        Laplace(sigma=2.0)
    """
    kernel, X, _ = arguments(kernel, X)
    return complete(kernel, X, weights)


def complete(kernel: Kernel, X: np.ndarray | Array, weights: ArrayLike | None) -> Kernel:
    """`initialize`, for a kernel whose columns are bound and for checked rows."""
    kernel = kernel if is_hidden(X) else settle(kernel, X)
    if is_complete(kernel):
        return kernel
    weights = np.ones(len(X), X.dtype) if weights is None else weights
    # A shared length takes the value that a user gave it, or else the start of its first use.
    kernel = spread_shared(kernel)
    if any(map(is_hidden, jax.tree.leaves((kernel, X, weights)))):
        weights = jnp.asarray(weights, X.dtype)
        starts = iter(_traced_starts(kernel, X, weights / weights.sum()))
    else:
        # On concrete values, NumPy is much faster than compiling a program.
        with np.errstate(all="ignore"):
            weights = np.asarray(weights, X.dtype)
            starts = iter(_starts(kernel, np.asarray(X), weights / weights.sum()))
    shared: dict[str, Value] = {}

    def fill(node: Kernel) -> Kernel:
        values = {name: store(name, value) for name, value in next(starts).items()}
        for name, found in node.own_parameters().items():
            if found.mark.shared:
                values[name] = shared.setdefault(found.mark.shared, values.get(name, found.value))
        return node.with_own(values).map_parts(fill)

    return fill(kernel)


def is_complete(kernel: Kernel) -> bool:
    """Whether every parameter has a value, and one per feature where the kernel asks for that."""
    return not any(
        _is_missing(node, found)
        for node in kernel.walk()
        for found in node.own_parameters().values()
    )


def settle(kernel: Kernel, X: Any) -> Kernel:
    """`kernel` with the settings that its formulas take from these rows, such as an alphabet."""
    if all(type(node).settled is Kernel.settled for node in kernel.walk()):
        return kernel
    X = np.asarray(X)
    if isinstance(kernel, Mapped) and not isinstance(kernel, Columns):
        return kernel.settled(X)
    return kernel.settled(X).map_parts(lambda part: settle(part, kernel.inputs(X)))


def _starts(kernel: Kernel, X: Any, share: Any) -> list[dict[str, Value]]:
    """The missing values of each kernel in `kernel.walk()`, under weights that sum to one."""
    values = {}
    for name, found in kernel.own_parameters().items():
        if _is_missing(kernel, found):
            own = kernel.first_value(name, squares := kernel.spread(X, share))
            values[name] = _start(kernel, found, squares) if own is None else own
    starts = [values]
    if kernel.parts:
        # Only this kernel's own parameters are needed to map the rows for its parts.
        X = inputs(kernel.with_own(values).map_parts(lambda _: _Nothing()), X)
    for part in kernel.parts:
        starts += _starts(part, X, share)
    return starts


_traced_starts = bounded_jit()(_starts)


def inputs(kernel: Kernel, X: Any) -> Any:
    """`kernel.inputs(X)`, in NumPy if `X` is."""
    if type(kernel).inputs is Kernel.inputs:
        return X
    found = _inputs(kernel, X)
    return np.asarray(found) if isinstance(X, np.ndarray) and not is_hidden(found) else found


@bounded_jit()
@full_precision
def _inputs(kernel: Kernel, X: Float[Array, "n d"]) -> Float[Array, "n e"]:
    return resolve(kernel, X.dtype).inputs(X)


def _start(kernel: Kernel, found: Parameter, squares: Float[Array, " d"]) -> Array:
    """`start * spread**power`, or the one value that was given, repeated for each feature."""
    xp = squares.__array_namespace__()
    if found.value is not None:
        return xp.full(squares.shape, found.value, jnp.result_type(found.value))
    total = xp.where(squares.sum() > 0, squares.sum(), 1)
    if _is_per_feature(kernel, found):
        total = xp.where(squares > 0, len(squares) * squares, total)
    value = found.declaration.start * total ** (found.declaration.power / 2)
    return xp.clip(value, found.domain.lower, found.domain.upper)


def _is_missing(kernel: Kernel, found: Parameter) -> bool:
    return found.value is None or (_is_per_feature(kernel, found) and np.ndim(found.value) == 0)


def _is_per_feature(kernel: Kernel, found: Parameter) -> bool:
    return kernel.per_feature and found.declaration.per_feature


class _Nothing(Kernel):
    """Stands in for the parts of a kernel whose own parameters are resolved before theirs."""

    def evaluate(self, x: Array, z: Array) -> Array:
        return jnp.zeros((), x.dtype)
