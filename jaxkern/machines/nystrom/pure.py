"""The low-rank fit as a pure function: one `while_loop`, and an implicit derivative."""

from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import cho_solve
from jaxtyping import Array, Bool, Float

from jaxkern.compiling import bounded_jit
from jaxkern.kernels.base import Kernel, Validity
from jaxkern.kernels.domains import POSITIVE
from jaxkern.kernels.matrix import KernelMatrix, pack
from jaxkern.kernels.parameters import whole_number
from jaxkern.kernels.points import central_row
from jaxkern.kernels.validity import require_psd, validity
from jaxkern.machines.arguments import concrete, hyperparameter, in_dtype
from jaxkern.machines.model import Model
from jaxkern.machines.nystrom import steps
from jaxkern.machines.nystrom.loss import RowLoss
from jaxkern.machines.nystrom.matrix import tile_height
from jaxkern.machines.nystrom.steps import Goal
from jaxkern.machines.problems import TrainingSet
from jaxkern.solver.state import Status

# A fit holds a few square matrices of this side, of 2 GB each.
MAX_LANDMARKS = 16384
_RUNNING = -1


def checked_count(n_landmarks: Any) -> int:
    if isinstance(n_landmarks, bool):
        raise ValueError(f"n_landmarks must be a count, such as 500, or None, not {n_landmarks}.")
    return whole_number("n_landmarks", n_landmarks, least=1, most=MAX_LANDMARKS)


def check_price(C: Any) -> Any:
    """`C`, if it is finite."""
    if concrete(C) is not None and np.isinf(C):
        raise ValueError("C=inf asks for a hard margin, which n_landmarks lacks. Use a finite C.")
    return C


def check_kernel(kernel: Kernel, n_features: int) -> None:
    """Raise if `kernel` is known not to be PSD. Its norm would then be no penalty."""
    require_psd(kernel, n_features, "with n_landmarks")
    if (found := validity(kernel, n_features)) in (Validity.INDEFINITE, Validity.CONDITIONALLY_PSD):
        raise ValueError(
            f"n_landmarks needs a PSD kernel, but {kernel!r} is {found}. Use one such as "
            "Gaussian(), or leave n_landmarks out."
        )


class Tiles(eqx.Module):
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

    def curvature(self, whiten: Array, band: Bool[Array, " n"], weights: Array) -> Array:
        """`steps.curvature` over the rows in the `band`. It has no reverse mode."""
        tiles, used = pack(band, tile_height())

        def add(i: Array, total: Array) -> Array:
            part = jnp.where(used[i], weights[tiles[i]], 0)
            return total + steps.curvature(self._block(tiles[i]), whiten, part)

        zeros = jnp.zeros((len(whiten) + 1,) * 2, whiten.dtype)
        return lax.fori_loop(0, used[:, 0].sum(), add, zeros)

    def _numbers(self) -> Array:
        height = min(tile_height(), len(self.rows))
        return jnp.arange(-(-len(self.rows) // height) * height).reshape(-1, height)

    def _block(self, tile: Array) -> Array:
        return self.rows.take(tile).dense(self.columns)


class _Search(NamedTuple):
    """The loop's state. `held` is the width whose band the next step takes."""

    point: Array
    values: Array
    held: Array
    width: Array
    change: Array
    taken: Array
    stalls: Array
    status: Array


def _dot(left: Array, right: Array) -> Array:
    return jnp.matmul(left, right, precision="highest")


def _factor(tiles: Tiles, whiten: Array, loss: RowLoss, band: Array, width: Any, free: Any) -> Any:
    summed = tiles.curvature(whiten, band, loss.size / width)
    return steps.hessian_factor(summed, loss.penalty, free, loss.size.mean() / width)


def solve(tiles: Tiles, loss: RowLoss, intercept: bool, goal: Goal, max_iter: Array) -> _Search:
    """The steps of `newton.Newton`, on all rows."""
    whiten = steps.whitening(tiles.columns.dense())[0]
    eps = jnp.finfo(whiten.dtype).eps

    def step(now: _Search) -> _Search:
        point, values, held, width = now[:4]
        pieces = loss.pieces(values, held)
        pulls = loss.pull(values, width, pieces)
        by_weights = loss.penalty * point[:-1] - _dot(tiles.total(pulls), whiten)
        gradient = jnp.append(by_weights, -pulls.sum() if intercept else 0.0)
        free = pieces.band.any() & intercept
        factor, damped = _factor(tiles, whiten, loss, pieces.band, width, free)
        direction = -cho_solve((factor, True), gradient)
        change = tiles.times(_dot(whiten, direction[:-1])) + direction[-1]
        largest, slope = abs(change).max(), _dot(gradient, direction)
        moved = loss.moved(pieces, loss.pieces(values + change, width)).sum()
        stationary = steps.is_stationary(gradient, point, loss.penalty, abs(pulls).sum())
        solved = (moved == 0) & (largest <= goal.small) & ~(damped & loss.kinked)
        bend = loss.penalty * jnp.sum(direction[:-1] ** 2)
        length = loss.step_length(values, change, width, slope, bend)
        length = jnp.where(solved | ~loss.kinked, 1, length)
        length = jnp.where(held > width, 1, jnp.where(stationary, 0, length))
        objective = loss.penalty * jnp.sum(point[:-1] ** 2)
        objective += loss.magnitude(values, pulls, goal.first)
        idle = (-length * slope <= 4 * eps * objective) | ~loss.kinked
        stalls = jnp.where((held == width) & idle, now.stalls + 1, 0)
        few = moved.astype(width.dtype) <= steps.SETTLED * pieces.band.sum(dtype=width.dtype)
        settled = stationary | few | (stalls > 0)
        narrower = jnp.maximum(width / steps.NARROWING, goal.last)
        final = held == goal.last
        drift = lax.cond(
            now.taken % steps.AUDIT == steps.AUDIT - 1,
            lambda: abs(tiles.times(_dot(whiten, point[:-1])) + point[-1] - values).max(),
            lambda: jnp.zeros_like(width),
        )
        ends = {
            Status.NOT_FINITE: ~jnp.isfinite(largest),
            Status.CONVERGED: final & (stationary | solved),
            Status.ROUNDING: (final & (stalls > steps.MAX_STALLS)) | (drift > width),
        }
        return _Search(
            point + length * direction,
            values + length * change,
            width,
            jnp.where(settled & (held == width), narrower, width),
            largest,
            now.taken + 1,
            stalls.astype(jnp.int32),
            jnp.select(list(ends.values()), list(map(jnp.int32, ends)), jnp.int32(_RUNNING)),
        )

    first, zero = jnp.asarray(goal.first, whiten.dtype), jnp.int32(0)
    origin, values = jnp.zeros(len(whiten) + 1, whiten.dtype), jnp.zeros_like(loss.target)
    start = _Search(origin, values, first, first, jnp.inf * first, zero, zero, zero + _RUNNING)
    end = lax.while_loop(lambda now: (now.status == _RUNNING) & (now.taken < max_iter), step, start)
    values = tiles.times(_dot(whiten, end.point[:-1])) + end.point[-1]
    error = abs(values - end.values).max()
    lost = (end.status == Status.CONVERGED.value) & (error > 100 * goal.small)
    status = jnp.where(end.status == _RUNNING, Status.MAX_ITER.value, end.status)
    shift = loss.centring(values, goal.last) if intercept else 0.0
    return end._replace(
        point=end.point.at[-1].add(shift),
        values=values + shift,
        change=jnp.where(lost, error, end.change),
        status=jnp.where(lost, Status.ROUNDING.value, status),
    )


def differentiable(
    tiles: Tiles, loss: RowLoss, intercept: bool, point: Array, width: Any
) -> tuple[Float[Array, " m"], Float[Array, ""]]:
    """A solution's coefficients and intercept, with derivatives of every order.

    With each row held to its piece, one Newton step is exact wherever the inputs move to.
    """
    gram = tiles.columns.dense()
    known, fixed, point = lax.stop_gradient((tiles, loss, point))
    whiten, jitter = steps.whitening(lax.stop_gradient(gram))
    gram += jitter * jnp.trace(gram) * jnp.eye(len(gram), dtype=gram.dtype)
    coef = _dot(whiten, point[:-1])
    values = tiles.times(coef) + point[-1]
    pieces = fixed.pieces(lax.stop_gradient(values), lax.stop_gradient(width))
    free = pieces.band.any() & intercept
    factor = _factor(known, whiten, fixed, pieces.band, lax.stop_gradient(width), free)[0]

    def gradient(coef: Array, pulls: Array) -> Array:
        by_coef = loss.penalty * _dot(gram, coef) - tiles.total(pulls)
        return jnp.append(_dot(by_coef, whiten), jnp.where(free, -pulls.sum(), 0))

    def hessian_times(step: Array) -> Array:
        coef = _dot(whiten, step[:-1])
        change = tiles.times(coef) + jnp.where(free, step[-1], 0)
        return gradient(coef, jnp.where(pieces.band, -loss.size / width, 0) * change)

    # The residual's value is rounding, or a failure that the status reports.
    residual = gradient(coef, loss.pull(values, width, pieces))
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
    given: Any,
    data: TrainingSet,
    loss: RowLoss,
    n_landmarks: Any,
    tol: Any = None,
    max_iter: Any = 100,
    init: Any = None,
    intercept: bool = False,
    classifies: bool = False,
) -> Model:
    """Fit checked data on landmarks, which are rows with weight, drawn with a fixed seed.

    `given` is the user's form of `data.X`. `tol` is None for a loss without kinks.
    """
    count = min(checked_count(n_landmarks), len(data.y))
    check_kernel(kernel, data.X.shape[1])
    if init is not None:
        raise ValueError("A fit with n_landmarks takes no init. Leave it out.")
    if concrete(max_iter) is not None:
        max_iter = whole_number("max_iter", max_iter, most=np.iinfo(np.int32).max)
    tol = None if tol is None else hyperparameter("tol", tol, POSITIVE)
    names = tuple(given.columns) if hasattr(given, "columns") else None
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
    lots = jax.random.uniform(jax.random.key(0), (len(X),), jnp.float32)
    lots = jnp.where(loss.size > 0, lots + 1, lots)
    landmarks = X[jnp.sort(lax.top_k(lots, count)[1])]
    tiles = Tiles.of(kernel, X, landmarks)
    known, fixed, last = lax.stop_gradient((tiles, loss, tol))
    y = fixed.target
    goal = Goal.quadratic(y) if last is None else Goal.kinked(y, fixed.size, last)
    end = solve(known, fixed, intercept, goal, max_iter)
    coef, offset = differentiable(tiles, loss, intercept, end.point, 1.0 if tol is None else tol)
    violation, gap = end.change, jnp.zeros((), X.dtype)
    if tol is not None:
        inside = jnp.where(fixed.pieces(end.values, last).band, abs(fixed.excess(end.values)), 0)
        solved = end.status == Status.CONVERGED.value
        violation = jnp.where(solved, inside.max(), end.change + end.width)
        gap = jnp.where(solved, fixed.gap(end.values, last), jnp.inf)
    return Model(
        kernel,
        landmarks,
        coef,
        offset,
        end.status,
        violation,
        gap,
        end.taken,
        support=jnp.ones(count, bool),
        warm=None,
        classifies=classifies,
        columns=columns,
    ).nan_if_failed()
