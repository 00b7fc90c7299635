"""Kernels that a user supplies: as a formula, or as a matrix of values."""

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, PyTree

from jaxkern.kernels.base import Kernel, Points, evaluate_by_block
from jaxkern.kernels.domains import ArrayT, Mark, name_of, nan_unless
from jaxkern.kernels.parameters import data, store, thaw, whole_number
from jaxkern.kernels.points import on_points

# The asymmetry allowed, relative to the largest entry. It admits rounding in float32.
_ASYMMETRY = 1e-5


class Function(Kernel):
    """`function(params, x, z)`, a JAX function of one pair of points that returns one number.

    `params` is any pytree. Its floats and float arrays are real parameters unless a marker says
    otherwise. Its other leaves, integers among them, are structure and are not tuned.

    A point keeps its axes, such as those of an image. It is passed as floats, unless the function
    takes only integers, as one that looks tokens up in a table does.

    Attributes:
        batched: Whether it is `function(params, X, Z)` of two batches of points, which returns
            their Gram matrix.

    Examples:
        >>> import jaxkern as jk
        >>> cauchy = jk.Function(
        ...     lambda p, x, z: 1 / (1 + jnp.sum((x - z) ** 2) / p["width"] ** 2),
        ...     {"width": jk.Positive(2.0)},
        ... )
        >>> float(cauchy([0.0], [2.0]))
        0.5
    """

    function: Callable[[PyTree, Array, Array], Array] = eqx.field(static=True)
    params: PyTree = None
    batched: bool = eqx.field(static=True, default=False, kw_only=True)
    pairwise: ClassVar[bool] = True
    takes_shapes: ClassVar[bool] = True

    def __check_init__(self) -> None:
        if not callable(self.function):
            raise TypeError(f"Function takes function(params, x, z) first, not {self.function!r}.")

    def evaluate(self, x: Float[Array, " d"], z: Float[Array, " d"]) -> Float[Array, ""]:
        if self.batched:
            return self.block(x[None], z[None])[0, 0]
        value = on_points(partial(self.function, thaw(self.params)), self.point_shape, x, z)
        if value.size != 1:
            raise ValueError(
                f"A kernel function must return one number for one pair of points, but {self!r} "
                f"returned shape {value.shape}. Sum over the features."
            )
        return value.reshape(())

    def block(self, A: Points, B: Points) -> Float[Array, "a b"]:
        if not self.batched:
            return super().block(A, B)
        values = on_points(partial(self.function, thaw(self.params)), self.point_shape, A, B)
        if values.shape != (len(A), len(B)):
            raise ValueError(
                f"{self!r} must return a row for each of the {len(A)} points of X and a column for "
                f"each of the {len(B)} of Z, but returned shape {values.shape}."
            )
        return values

    def __repr__(self) -> str:
        name = name_of(self.function)
        return f"Function({name})" if self.params is None else f"Function({name}, {self.params!r})"


class Precomputed(Kernel):
    """`matrix[x, z]`. A point is one row number, and the matrix is never tuned.

    The matrix covers every point that will be used, for training or for prediction. One that is
    computed from traced values, such as `w * A + B` under `jax.grad`, passes its gradient on.

    Examples:
        >>> import jaxkern as jk
        >>> jk.gram(jk.Precomputed([[2.0, 1.0], [1.0, 3.0]]), [[1]], [[0], [1]]).tolist()
        [[1.0, 3.0]]
    """

    matrix: Any = data()

    def __post_init__(self) -> None:
        super().__post_init__()
        matrix = store("A precomputed matrix", self.matrix)
        shape = np.shape(matrix)
        if len(shape) != 2 or shape[0] != shape[1] or not shape[0]:
            raise ValueError(
                f"A precomputed matrix must be square, but has shape {shape}. Give the kernel "
                "between all points, for training and prediction alike."
            )
        if isinstance(matrix, jax.core.Tracer):
            matrix = matrix.astype(float) if matrix.dtype.kind in "biu" else matrix
            symmetric = (matrix - matrix.T).max() <= _ASYMMETRY * jnp.abs(matrix).max()
            matrix = nan_unless(symmetric, matrix)
        else:
            _check_entries(matrix)
            # Mark it fixed, so that gradient descent on a kernel's leaves does not change it.
            object.__setattr__(self, "marks", (("matrix", Mark(fixed=True)),))
        object.__setattr__(self, "matrix", (matrix + matrix.T) / 2)

    def check_points(self, X: Float[np.ndarray, "n d"]) -> None:
        self._check_width(X.shape[1])
        for wrong in X[self._is_wrong(X)][:1]:
            raise ValueError(f"{self._rule()}, but one is {wrong:.17g}.")

    def evaluate(self, x: Float[Array, " d"], z: Float[Array, " d"]) -> Float[Array, ""]:
        return evaluate_by_block(self, x, z)

    def prepare(self, X: Float[Array, "n d"], origin: Float[Array, " d"]) -> Points:
        self._check_width(X.shape[1])
        X = lax.stop_gradient(X)
        # JAX would clamp a traced row number that `check_points` never saw.
        rows = eqx.error_if(X[:, 0].astype(jnp.int32), self._is_wrong(X), f"{self._rule()}.")
        # The second array has no columns. It only tells `block` which dtype to return.
        return rows, X[:, :0]

    def block(self, A: tuple[Int[Array, " a"], Array], B: Points) -> Float[Array, "a b"]:
        matrix = jnp.asarray(self.matrix)
        if dict(self.marks).get("matrix", Mark()).fixed:
            matrix = lax.stop_gradient(matrix)
        return matrix[A[0][:, None], B[0][None, :]].astype(A[1].dtype)

    def _is_wrong(self, X: ArrayT) -> ArrayT:
        return (X < 0) | (len(self.matrix) <= X) | (X.round() != X)

    def _rule(self) -> str:
        return f"The points of {self!r} are whole row numbers from 0 to {len(self.matrix) - 1}"

    def _check_width(self, width: int) -> None:
        if width != 1:
            raise ValueError(
                f"{self._rule()}, in one column, but the data has {width} columns. Pass "
                "numpy.arange(n)[:, None] as X, or choose the column with .on([column])."
            )

    def __repr__(self) -> str:
        return f"Precomputed(<{' × '.join(map(str, np.shape(self.matrix)))} matrix>)"


class Given(Precomputed):
    """One of several Gram matrices that an estimator is given as `X`, by its position.

    Sums, products and powers of them are tuned like any other: multiple kernel learning. `fit`
    takes a list of square matrices, and `predict` those of the new against the training samples.

    Examples:
        >>> import jaxkern as jk
        >>> model = jk.SVC(kernel=jk.Given(0) + jk.Given(1)).fit([np.eye(2), np.eye(2)], ["a", "b"])
        >>> model.predict([np.array([[0.0, 1.0]]), np.array([[0.2, 0.7]])]).tolist()
        ['b']
    """

    position: int = eqx.field(static=True, default=0)
    matrix: Any = data(default=None, kw_only=True)

    def __post_init__(self) -> None:
        object.__setattr__(
            self, "position", whole_number("Given's position", self.position, most=10**6)
        )
        if self.matrix is not None:
            super().__post_init__()

    def _check_width(self, width: int) -> None:
        if self.matrix is None:
            raise ValueError(
                f"{self!r} stands for a matrix that an estimator's fit is given. Elsewhere, use "
                "Precomputed(matrix)."
            )

    def __repr__(self) -> str:
        return f"Given({self.position})"


def _check_entries(matrix: Float[np.ndarray, "n n"]) -> None:
    for i, j in np.argwhere(~np.isfinite(matrix))[:1]:
        raise ValueError(
            f"A precomputed matrix must be finite, but entry [{i}, {j}] is {matrix[i, j]}."
        )
    gap = matrix - matrix.T
    i, j = np.unravel_index(gap.argmax(), gap.shape)
    if gap[i, j] > _ASYMMETRY * max(matrix.max(), -matrix.min()):
        raise ValueError(
            f"A precomputed matrix must be symmetric, but entry [{i}, {j}] is {matrix[i, j]} and "
            f"entry [{j}, {i}] is {matrix[j, i]}. If that is noise, pass (K + K.T) / 2."
        )
