"""The algebra of one cell, in a posterior whose cost is linear in the rows.

The function is the sum of two independent parts. The first is `features·weights`, with features
from a few landmarks and standard normal weights. The second is a Gaussian process whose
covariance is the `residual`: what the landmarks leave of the kernel.

The weights are fitted as if that process were independent between cells (PIC: Snelson and
Ghahramani, 2007). Given them, each cell's process is then fitted to the cell with its halo.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float, Int

from jaxkern.gp.cholesky import inverse_transposed, lower_factor
from jaxkern.gp.exact import Precision
from jaxkern.kernels.base import Kernel
from jaxkern.kernels.points import central_row
from jaxkern.operators.matrix import KernelMatrix, diagonal
from jaxkern.solver.arrays import AnyArray, dot

# Each landmark's variance is raised by this share. What that takes from the features stays in
# the residual, whose rounding errors it keeps small.
_JITTER = 1e-8
# A row's leverage on the weights is below one by at least this.
_LEAST_REST = 1e-12

# A pytree that gives some rows' values of explicit basis functions.
BasisFunctions: TypeAlias = Callable[[Array], Float[Array, "n e"]]


class Block(NamedTuple):
    """The prior between some rows and a cell's.

    Attributes:
        features: Those of the rows. The last is the intercept's.
    """

    features: Float[Array, "n m"]
    residual: Float[Array, "n c"]

    def scaled(self, amplitude: Array, intercept: bool) -> "Block":
        """The same under a multiple of the kernel, and with a last feature of one or zero."""
        last = jnp.full((len(self.features), 1), intercept, self.features.dtype)
        return Block(jnp.hstack([amplitude**0.5 * self.features, last]), amplitude * self.residual)


class Landmarks(NamedTuple):
    """Their rows, and `L⁻ᵀ` for the Cholesky factor of their matrix.

    Attributes:
        basis: Further features. The prior is then the kernel plus their inner product.
    """

    X: Float[AnyArray, "m d"]
    whitening: Float[AnyArray, "m m"]
    basis: BasisFunctions | None = None

    @property
    def n_features(self) -> int:
        return len(self.X) + (jax.eval_shape(self.basis, self.X).shape[1] if self.basis else 0)

    @classmethod
    def of(cls, kernel: Kernel, X: Float[Array, "m d"]) -> "Landmarks":
        K = KernelMatrix.of(kernel, X).dense()
        jitter = _JITTER * jnp.diag(jnp.where(K.diagonal() == 0, 1, K.diagonal()))
        return cls(X, solve_triangular(lower_factor(K + jitter), jnp.eye(len(K)), lower=True).T)

    def block(self, kernel: Kernel, X: Float[Array, "n d"]) -> Block:
        """That of a cell's rows."""
        rows, features = self._prepared(kernel, X, X)
        # Reversed for the reason that `KernelMatrix.dense` gives.
        residual = rows.dense() - dot(features[::-1], features.T)[::-1]
        return Block(self._with_basis(features, X), residual)

    def against(
        self, kernel: Kernel, new: Float[Array, "t d"], X: Float[Array, "n d"], cell: Block
    ) -> tuple[Block, Float[Array, " t"]]:
        """The block of new rows against a `cell`'s rows `X`, and their own residual variances."""
        rows, features = self._prepared(kernel, new, X)
        cross = rows.dense(KernelMatrix.of(kernel, X, central_row(X)))
        own = diagonal(kernel, new) - jnp.sum(features**2, axis=1)
        residual = cross - dot(features, cell.features[:, : len(self.X)].T)
        return Block(self._with_basis(features, new), residual), own

    def _with_basis(self, features: Array, X: Array) -> Array:
        return jnp.hstack([features, self.basis(X)]) if self.basis else features

    def _prepared(self, kernel: Kernel, X: Array, around: Array) -> tuple[KernelMatrix, Array]:
        rows, own = (KernelMatrix.of(kernel, each, central_row(around)) for each in (X, self.X))
        return rows, dot(rows.dense(own), self.whitening)


def information(features: Float[Array, "n m"], precision: Precision) -> Float[Array, "m m"]:
    """What a cell's rows add to the precision of the weights."""
    half = dot((precision.roots[:, None] * features).T, inverse_transposed(precision.factor.lower))
    return dot(half, half.T)


def gain_from_last(
    residual: Float[Array, "n n"], precisions: Array, tested: Int[Array, " t"], first: Array
) -> Float[Array, " t"]:
    """The share by which the rows after the `first` lower the left-out error of each `tested` row.

    That error's variance is one over a diagonal entry of `B⁻¹`, which is a sum of squares with one
    term for each row.
    """
    lower, rows = (
        Precision.of(residual, precisions**0.5, False).factor.lower,
        jnp.arange(len(residual)),
    )
    units = (rows[:, None] == tested[None, :]).astype(lower.dtype)
    terms = solve_triangular(lower, units, lower=True) ** 2
    return 1 - jnp.sqrt(terms.sum(0, where=rows[:, None] < first) / terms.sum(0))


def variances(
    cell: Block, precision: Precision, factor: Float[Array, "m m"], new: Block, own: Array
) -> Float[Array, " t"]:
    """The posterior's on new rows. `factor` is the Cholesky factor of the weights' precision."""
    cross = precision.roots[:, None] * new.residual.T
    solved = precision.factor.solve(cross)
    unexplained = new.features.T - dot(cell.features.T, precision.roots[:, None] * solved)
    of_weights = jnp.sum(solve_triangular(factor, unexplained, lower=True) ** 2, axis=0)
    return jnp.maximum(own - jnp.sum(cross * solved, axis=0), 0) + of_weights


def left_out(
    cell: Block, precision: Precision, factor: Float[Array, "m m"], coef: Array, own: Array
) -> tuple[Float[Array, " k"], Float[Array, " k"]]:
    """How far the value of each of a cell's first rows moves without that row, and its variance.

    A row leaves both the cell's process and the fit of the weights, which saw it without the halo.

    Args:
        own: Which of the first rows are the cell's own.
    """

    def slopes(features: Array, given: Precision) -> tuple[Array, Array]:
        """Those of the left-out values in the whitened weights, and those values' precisions."""
        roots, inverse = given.roots, given.factor.inverse()[:size]
        found = (
            dot(inverse, roots[:, None] * features) / (roots[:size] * inverse.diagonal())[:, None]
        )
        return solve_triangular(factor, found.T, lower=True), roots[:size] ** 2 * inverse.diagonal()

    size = len(own)
    roots = jnp.where(own, precision.roots[:size], precision.roots.min() * _LEAST_REST)
    alone = Precision.of(cell.residual[:size, :size], roots, intercept=False)
    targets = (dot(cell.residual, coef) + coef / precision.roots**2)[:size]
    pulls = roots * alone.factor.solve(roots * targets)
    (inner, strengths), (outer, _) = (
        slopes(cell.features[:size], alone),
        slopes(cell.features, precision),
    )
    # Sherman and Morrison's formula takes the row out of the weights' precision.
    rest = jnp.maximum(1 - strengths * jnp.sum(inner**2, axis=0), _LEAST_REST)
    overlap, local = jnp.sum(inner * outer, axis=0), precision.left_out_variances()[:size]
    moves = -coef[:size] * local - overlap * pulls / rest
    return moves, local + jnp.sum(outer**2, axis=0) + strengths * overlap**2 / rest
