"""The smallest ball that holds the rows in feature space, and the bound that it gives.

The ball's centre is `Σ centre[i]·φ(X[i])`, and its squared radius `R²` is the largest value of
`centreᵀ·diag(K) − centreᵀ·K·centre` over shares that sum to one: a dual problem like any other.
"""

from collections.abc import Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxkern.kernels.base import Kernel
from jaxkern.machines.dual_machine import DualMachine, zero_totals
from jaxkern.machines.machine import Fit
from jaxkern.machines.problems import Problem, TrainingSet
from jaxkern.operators.matrix import KernelMatrix
from jaxkern.operators.tiled import Tiled
from jaxkern.runtime.compiling import host_jit
from jaxkern.runtime.threads import in_threads
from jaxkern.solver.arrays import AnyArray, namespace
from jaxkern.solver.dual import Dual
from jaxkern.solver.host import Options


class Ball(DualMachine):
    """The minimum enclosing ball. Its targets are `diag(K)`, and its coefficients the centre."""

    hyperparameters: ClassVar = {}

    def dual(self, y: Float[AnyArray, "*t n"], weights: Float[AnyArray, "*t n"]) -> Dual:
        zeros, upper = namespace(y).zeros_like(y), (weights > 0).astype(y.dtype)
        return Dual(y / 2, zeros, upper, zero_totals(y, 1) + 1)

    def tolerance_scale(self, matrix: Tiled, problem: Problem) -> Float[np.ndarray, " t"]:
        sets = (Problem(*each).data(matrix.X) for each in zip(*problem, strict=True))
        return np.array([float(_ball_data(matrix.kernel, data)[1]) for data in sets])

    def starts(self, y: np.ndarray, weights: np.ndarray, variance: float) -> dict[str, float]:
        return {}


def enclosing_balls(
    matrix: Tiled,
    problems: Sequence[Problem],
    options: Options,
    inits: Sequence[Fit] | None = None,
) -> list[Fit]:
    """The ball around each problem's rows that have weight. Its `coef` is the centre."""

    def on_diagonal(problem: Problem) -> Problem:
        squares = _ball_data(matrix.kernel, problem.data(matrix.X))[0]
        return problem._replace(y=np.asarray(squares)[: len(problem.rows)])

    return Ball().train(matrix, in_threads(on_diagonal, problems, options.n_jobs), options, inits)


def farthest(ball: Fit) -> float:
    """The squared distance from a ball's centre to the farthest row. It is never below `R²`."""
    outputs = ball.state.solution.outputs
    squares = 2 * (ball.state.dual.linear - outputs) + ball.coef @ outputs
    return float(squares[ball.state.dual.upper > 0].max(initial=0))


def ball_data(kernel: Kernel, data: TrainingSet) -> tuple[Float[Array, " n"], Float[Array, ""]]:
    """The targets of `Ball`, and the factor on its tolerance: between `R²/16` and `R²/4`."""
    matrix, real = KernelMatrix.of(kernel, data.X), data.weights > 0
    squares, first = diagonal(matrix), jnp.argmax(real)
    distances = squares + squares[first] - 2 * matrix.dense(matrix.take(first[None]))[:, 0]
    unit = jnp.where(real, jnp.abs(distances), 0).max() / 16
    rounding = jnp.finfo(squares.dtype).eps ** 0.5 * jnp.where(real, jnp.abs(squares), 0).max()
    return squares, jnp.maximum(unit, jnp.where(rounding > 0, rounding, 1))


_ball_data = host_jit()(ball_data)


def diagonal(matrix: KernelMatrix) -> Float[Array, " n"]:
    """The matrix's diagonal, from small square blocks."""
    tiles = jnp.arange(-(-len(matrix) // 64) * 64).reshape(-1, 64).clip(max=len(matrix) - 1)
    part = jax.checkpoint(lambda rows: jnp.diagonal(matrix.take(rows).dense()))
    return lax.map(part, tiles).ravel()[: len(matrix)]


def radius_margin_bound(
    kernel: Kernel,
    data: TrainingSet,
    C: AnyArray,
    coef: Float[Array, " n"],
    values: Float[Array, " n"],
    centre: Float[Array, " n"] | None,
) -> Float[Array, ""]:
    """`4·(R² + 1/C)·(‖f‖² + 2·C·Σ weight·slack) / Σ weight`, given both solutions.

    It is at least `(4·R²·Σ|coef| + Σ weight·slack) / Σ weight`, which bounds the leave-one-out
    error, and for a hard margin it is `4·R²·‖f‖² / n`. Both factors are optimal values, so their
    first derivatives hold the solutions fixed and need no linear solve. Without a `centre`, the
    ball is around the origin, as it must be for a machine without an intercept.
    """
    X, y, weights = data
    matrix, soft = KernelMatrix.of(kernel, X), jnp.isfinite(C)
    both = jnp.stack([coef, 0 * coef if centre is None else centre], axis=1)
    used = (both != 0).any(axis=1)
    norm, offset = jnp.sum(both * matrix.times(both, used, wanted=used), axis=0)
    squares = jnp.where(weights > 0, diagonal(matrix), 0)
    radius = squares.max() if centre is None else jnp.sum(centre * squares) - offset
    # The Lagrangian of the dual: each slack is the multiplier of its row's bound.
    room = jnp.where(soft, C, 0) * weights - jnp.abs(coef)
    slack = jnp.where(soft & (room <= 1e-6 * jnp.abs(coef)), jax.nn.relu(1 - y * values), 0)
    objective = 2 * jnp.sum(y * coef + slack * room) - norm
    return 4 * (radius + 1 / C) * objective / weights.sum()
