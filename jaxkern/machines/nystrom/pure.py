"""The low-rank fit as a pure function: one `while_loop`, and an implicit derivative."""

from functools import partial
from typing import NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import cho_solve
from jaxtyping import Array, ArrayLike, Bool, Float

from jaxkern.kernels.base import Kernel
from jaxkern.kernels.domains import POSITIVE
from jaxkern.kernels.points import central_row
from jaxkern.machines.arguments import checked_max_iter, frame_columns, hyperparameter, in_dtype
from jaxkern.machines.model import Model
from jaxkern.machines.nystrom import newton
from jaxkern.machines.nystrom.landmarks import check_definite, checked_count, choose_landmarks
from jaxkern.machines.nystrom.loss import Pieces, RowLoss
from jaxkern.machines.nystrom.newton import Goal, Iterate, Outcome
from jaxkern.machines.problems import TrainingSet
from jaxkern.operators.matrix import KernelMatrix, pack
from jaxkern.operators.streamed import streamed_height
from jaxkern.runtime.compiling import bounded_jit


class LandmarkTiles(eqx.Module):
    """The kernel between rows and landmarks. No more than a tile is stored, in reverse mode too."""

    rows: KernelMatrix
    columns: KernelMatrix

    @classmethod
    def of(cls, kernel: Kernel, X: Float[Array, "n d"], landmarks: Float[Array, "m d"]) -> Self:
        origin = central_row(landmarks)
        return cls(KernelMatrix.of(kernel, X, origin), KernelMatrix.of(kernel, landmarks, origin))

    def times(self, coef: Float[Array, " m"]) -> Float[Array, " n"]:
        one = jax.checkpoint(lambda tile: _dot(self._block(tile), coef))
        return lax.map(one, self._numbers()).ravel()[: len(self.rows)]

    def total(self, weights: Float[Array, " n"]) -> Float[Array, " m"]:
        @jax.checkpoint
        def one(tile: Array) -> Array:
            return _dot(weights.at[tile].get(mode="fill", fill_value=0), self._block(tile))

        return lax.map(one, self._numbers()).sum(axis=0)

    def curvature(self, whiten: Array, zone: Bool[Array, " n"], weights: Array) -> Array:
        """`newton.curvature` over the rows in the `zone`. It has no reverse mode."""
        tiles, used = pack(zone, streamed_height())

        def add(i: Array, total: Array) -> Array:
            part = jnp.where(used[i], weights[tiles[i]], 0)
            return total + newton.curvature(self._block(tiles[i]), whiten, part)

        zeros = jnp.zeros((len(whiten) + 1,) * 2, whiten.dtype)
        return lax.fori_loop(0, used[:, 0].sum(), add, zeros)

    def _numbers(self) -> Array:
        height = min(streamed_height(), len(self.rows))
        return jnp.arange(-(-len(self.rows) // height) * height).reshape(-1, height)

    def _block(self, tile: Array) -> Array:
        return self.rows.take(tile).dense(self.columns)


def _dot(left: Array, right: Array) -> Array:
    return jnp.matmul(left, right, precision="highest")


def _factor(
    tiles: LandmarkTiles, whiten: Array, loss: RowLoss, zone: Array, width: ArrayLike, free: Array
) -> tuple[Array, Array]:
    summed = tiles.curvature(whiten, zone, loss.size / width)
    return newton.hessian_factor(summed, loss.penalty, free, loss.size.mean() / width)


class _AllRows(NamedTuple):
    """The `Features` of all rows."""

    tiles: LandmarkTiles
    whiten: Array
    loss: RowLoss
    intercept: bool

    def times(self, point: Array) -> Array:
        return self.tiles.times(_dot(self.whiten, point[:-1])) + point[-1]

    def total(self, weights: Array) -> Array:
        return jnp.append(_dot(self.tiles.total(weights), self.whiten), weights.sum())

    def solve(self, pieces: Pieces, width: Array, gradient: Array) -> tuple[Array, Array]:
        free = pieces.zone.any() & self.intercept
        factor, damped = _factor(self.tiles, self.whiten, self.loss, pieces.zone, width, free)
        return cho_solve((factor, True), gradient), damped


def solve(
    tiles: LandmarkTiles, loss: RowLoss, intercept: bool, goal: Goal, max_iter: Array
) -> Outcome:
    """Newton's steps on all rows."""
    whiten = newton.whitening(tiles.columns.dense())[0]
    features, origin = (
        _AllRows(tiles, whiten, loss, intercept),
        jnp.zeros(len(whiten) + 1, whiten.dtype),
    )
    end = lax.while_loop(
        lambda now: (now.status == newton.RUNNING) & (now.steps < max_iter),
        partial(newton.step, features, loss, goal, intercept),
        Iterate.at(origin, jnp.zeros_like(loss.target), goal.first),
    )
    values = features.times(end.point)
    return newton.conclude(loss, goal, intercept, end, values, abs(values - end.values).max())


def differentiable(
    tiles: LandmarkTiles, loss: RowLoss, intercept: bool, point: Array, width: ArrayLike
) -> tuple[Float[Array, " m"], Float[Array, ""]]:
    """A solution's coefficients and intercept, with derivatives of every order.

    With each row held to its piece, one Newton step is exact wherever the inputs move to.
    """
    gram = tiles.columns.dense()
    known, fixed, point = lax.stop_gradient((tiles, loss, point))
    whiten, jitter = newton.whitening(lax.stop_gradient(gram))
    gram += jitter * jnp.trace(gram) * jnp.eye(len(gram), dtype=gram.dtype)
    coef = _dot(whiten, point[:-1])
    values = tiles.times(coef) + point[-1]
    pieces = fixed.pieces(lax.stop_gradient(values), lax.stop_gradient(width))
    free = pieces.zone.any() & intercept
    factor = _factor(known, whiten, fixed, pieces.zone, lax.stop_gradient(width), free)[0]

    def gradient(coef: Array, duals: Array) -> Array:
        by_coef = loss.penalty * _dot(gram, coef) - tiles.total(duals)
        return jnp.append(_dot(by_coef, whiten), jnp.where(free, -duals.sum(), 0))

    def hessian_times(step: Array) -> Array:
        coef = _dot(whiten, step[:-1])
        change = tiles.times(coef) + jnp.where(free, step[-1], 0)
        return gradient(coef, jnp.where(pieces.zone, -loss.size / width, 0) * change)

    # The residual's value is rounding, or a failure that the status reports.
    residual = gradient(coef, loss.duals(values, width, pieces))
    step = lax.custom_linear_solve(
        hessian_times,
        lax.stop_gradient(residual) - residual,
        lambda _, target: cho_solve((factor, True), target),
        symmetric=True,
    )
    coef, offset = coef + _dot(whiten, step[:-1]), point[-1] + step[-1]
    if intercept:
        shift = loss.centring(tiles.times(coef) + offset, width)
        offset += jnp.where(free, 0, shift - lax.stop_gradient(shift))
    return coef, offset


def fit_low_rank(
    kernel: Kernel,
    given: ArrayLike,
    data: TrainingSet,
    loss: RowLoss,
    n_landmarks: int,
    tol: ArrayLike | None = None,
    max_iter: ArrayLike = 100,
    init: Model | ArrayLike | None = None,
    intercept: bool = False,
    classifies: bool = False,
) -> Model:
    """Fit checked data on the landmarks that an estimator would choose.

    `given` is the user's form of `data.X`. `tol` is None for a loss without kinks.
    """
    count = min(checked_count(n_landmarks), len(data.y))
    check_definite(kernel, data.X.shape[1])
    if init is not None:
        raise ValueError("A fit with n_landmarks takes no init. Leave it out.")
    max_iter = checked_max_iter(max_iter)
    tol = None if tol is None else hyperparameter("tol", tol, POSITIVE)
    names = frame_columns(given)
    return _fit(kernel, data.X, loss, tol, max_iter, count, bool(intercept), classifies, names)


@bounded_jit(5, 6, 7, 8)
def _fit(
    kernel: Kernel,
    X: Array,
    loss: RowLoss,
    tol: Array | None,
    max_iter: Array,
    count: int,
    intercept: bool,
    classifies: bool,
    columns: tuple | None,
) -> Model:
    loss, tol = in_dtype((loss, tol), X)
    landmarks = X[choose_landmarks(*lax.stop_gradient((loss.target, loss.size)), count, classifies)]
    tiles = LandmarkTiles.of(kernel, X, landmarks)
    known, fixed, last = lax.stop_gradient((tiles, loss, tol))
    y = fixed.target
    goal = Goal.quadratic(y) if last is None else Goal.kinked(y, fixed.size, last)
    end = solve(known, fixed, intercept, goal, max_iter)
    coef, offset = differentiable(tiles, loss, intercept, end.point, 1.0 if tol is None else tol)
    return Model(
        kernel,
        landmarks,
        coef,
        offset,
        end.status,
        end.violation,
        end.gap,
        end.steps,
        support=jnp.ones(count, bool),
        warm=None,
        classifies=classifies,
        columns=columns,
    ).nan_if_failed()
