"""Kernels made from one other: a function of its values, or itself on transformed inputs."""

from collections.abc import Callable
from functools import partial
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from jaxkern.kernels.base import (
    Elementwise,
    Mapped,
    Points,
    Validity,
    Wrapper,
    multiplied,
)
from jaxkern.kernels.distance import inner, inverse_root
from jaxkern.kernels.domains import REAL, Value, name_of, show
from jaxkern.kernels.parameters import Declaration, thaw
from jaxkern.kernels.points import on_points


class Exp(Elementwise):
    """`exp(kernel)`, which is PSD even if the kernel is only conditionally so."""

    def profile(self, value: Array) -> Array:
        return jnp.exp(value)

    def validity(self, n_features: int) -> Validity:
        found = self.kernel.validity(n_features)
        return Validity.PSD if found is Validity.CONDITIONALLY_PSD else found

    def strictness(self, outer: str | None) -> str | None:
        return None

    def __repr__(self) -> str:
        return f"Exp({self.kernel!r})"


class Normalized(Wrapper):
    """`k(x, z) / √|k(x, x)·k(z, z)|`: the cosine in feature space, and zero at its origin."""

    def inverse_norm(self, x: Float[Array, " d"]) -> Float[Array, ""]:
        return inverse_root(jnp.abs(self.kernel.evaluate(x, x)))

    def evaluate(self, x: Float[Array, " d"], z: Float[Array, " d"]) -> Float[Array, ""]:
        return self.kernel.evaluate(x, z) * (self.inverse_norm(x) * self.inverse_norm(z))

    def prepare(self, X: Float[Array, "n d"], origin: Float[Array, " d"]) -> Points:
        return self.kernel.prepare(X, origin), jax.vmap(self.inverse_norm)(X)

    def block(self, A: Points, B: Points) -> Float[Array, "a b"]:
        return self.kernel.block(A[0], B[0]) * (A[1][:, None] * B[1][None, :])

    def validity(self, n_features: int) -> Validity:
        return multiplied(self.kernel.validity(n_features))

    def strictness(self, outer: str | None) -> str | None:
        return "inside Normalized"

    def __repr__(self) -> str:
        return f"Normalized({self.kernel!r})"


class Projected(Mapped):
    """`kernel(matrix @ x, matrix @ z)`. The matrix has one column per feature.

    Examples:
        >>> import jaxkern as jk
        >>> float(jk.Projected(jk.Linear(), [[1.0, -1.0]])([3.0, 1.0], [5.0, 1.0]))
        8.0
    """

    matrix: Value = eqx.field(metadata={"declaration": Declaration(REAL, rank=2)})

    def __check_init__(self) -> None:
        if np.ndim(self.matrix) != 2 or not np.size(self.matrix):
            raise ValueError(
                "Projected takes a matrix with one row per output and one column per feature, "
                f"but got shape {np.shape(self.matrix)}."
            )

    def inputs(self, X: Float[Array, "n d"]) -> Float[Array, "n e"]:
        self.input_width(X.shape[1])
        return inner(X, self.matrix)

    def input_width(self, n_features: int) -> int:
        outputs, features = np.shape(self.matrix)
        if features != n_features:
            raise ValueError(
                f"Projected's matrix has {features} columns, but the data has {n_features} "
                "features. Give it one column per feature."
            )
        return outputs

    def __repr__(self) -> str:
        return f"Projected({self.kernel!r}, {show(self.marked('matrix'))})"


class Transformed(Mapped):
    """`kernel(function(params, x), function(params, z))`, for a JAX function of one point.

    `params` is any pytree, as for `Function`. A callable Equinox module, such as a neural
    network, may stand for both arguments. The transform runs once per row, not once per pair.

    Examples:
        >>> import jaxkern as jk
        >>> warped = jk.Transformed(jk.Linear(), lambda p, x: x ** p["power"], {"power": 2.0})
        >>> float(warped([2.0], [3.0]))
        36.0
    """

    function: Callable[..., Array] = eqx.field(static=True)
    params: PyTree = None
    takes_shapes: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise TypeError(f"Transformed takes function(params, x) second, not {self.function!r}.")
        if isinstance(self.function, eqx.Module) and self.params is None:
            object.__setattr__(self, "params", self.function)
            object.__setattr__(self, "function", network)
        super().__post_init__()

    def inputs(self, X: Float[Array, "n d"]) -> Float[Array, "n e"]:
        formula = partial(self.function, thaw(self.params))
        return jax.vmap(lambda x: on_points(formula, self.point_shape, x).ravel())(X)

    def input_width(self, n_features: int) -> int:
        row = jax.ShapeDtypeStruct((1, n_features), jnp.result_type(float))
        bare = jax.tree.map(jnp.asarray, self.replace(kernel=None))
        return jax.eval_shape(Transformed.inputs, bare, row).shape[1]

    def __repr__(self) -> str:
        return f"Transformed({self.kernel!r}, {name_of(self.function)})"


def network(module: Callable[[Array], Array], x: Float[Array, " d"]) -> Array:
    """The transform whose parameters are a callable module."""
    return module(x)
