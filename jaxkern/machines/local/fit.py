"""The local fit: Newton's method on the landmarks' weights, and then each cell's expansion."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jaxtyping import Array, Float

from jaxkern.gp import local
from jaxkern.gp.cells import Cell, Tree, split_into_cells
from jaxkern.gp.exact import Coefficients, Observed, posterior_mode
from jaxkern.gp.likelihoods import Normal
from jaxkern.gp.local import Block, Landmarks
from jaxkern.kernels.base import Kernel
from jaxkern.machines.gaussian_process import Covariance, GaussianProcess, find_mode
from jaxkern.machines.local.model import (
    CELL,
    LocalPosterior,
    cell_block,
    under,
)
from jaxkern.machines.problems import Problem
from jaxkern.operators.tiled import Tiled
from jaxkern.operators.tiles import RowSource
from jaxkern.runtime.arrays import pad, padded_rows
from jaxkern.runtime.compiling import host_jit
from jaxkern.runtime.threads import in_threads, serial_blas, stop_if_cancelled
from jaxkern.solver.arrays import dot

_LANDMARKS = 512
# The rows of a cell with its whole halo, and with half of it.
_WHOLE_HALO, _HALF_HALO = 1280, 832
# A pass sums the cells in as many parts as give about this many Hessians, within these bounds.
_HESSIANS, _PARTS = 64, (2, 16)
# Newton's method on the weights takes its last step once that would change the values by about this
# mean square. It makes at most so many passes over the cells.
_LAST_STEP, _MOST_PASSES = 1e-4, 50
# The root mean square by which one step may change the values.
_LONGEST_STEP = 4.0
# On more than _FEW cells, it starts from its result on every _STRIDE-th.
_FEW, _STRIDE = 64, 8
# The cells on which the gain from the halo is measured, and the rows of each.
_TESTED_CELLS, _TESTED_ROWS = 6, 64


class _Target(NamedTuple):
    """A machine with its targets and weights on all rows. Normal noise may have several targets."""

    machine: GaussianProcess
    y: Float[np.ndarray, " n *k"]
    weights: Float[np.ndarray, " n"]

    @classmethod
    def of(cls, machine: GaussianProcess, problem: Problem, n_rows: int) -> Self:
        y, weights = np.zeros((n_rows, *problem.y.shape[1:])), np.zeros(n_rows)
        y[problem.rows], weights[problem.rows] = problem.y, problem.weights
        return cls(machine, y, weights)

    def fit(
        self, block: Block, rows: np.ndarray, weights: np.ndarray, guess: np.ndarray | None = None
    ) -> tuple[Observed, Coefficients | None]:
        """What a cell observes given the features' `weights`, and any mode of its own process."""
        machine, size = self.machine, len(block.features)
        y, counts = (pad(each[rows], size) for each in (self.y, self.weights))
        observed = Observed(machine.likelihood, y, counts, _mean(machine, block, weights))
        covariance = Covariance(block.residual, np.float64(machine.amplitude), {}, {})
        start = None if guess is None else Coefficients(pad(guess[rows], size), 0.0)
        return observed, find_mode(covariance, observed, start)


class _Newton:
    """Newton's method with backtracking on one target's weights.

    Its cost is the negative log posterior, with each cell's own process at its mode.

    Attributes:
        coef: The coefficient of each row in its cell's process, for a warm start.
        factor: The Cholesky factor of the Hessian.
    """

    factor: np.ndarray

    def __init__(self, target: _Target, n_features: int) -> None:
        self.target, self.coef = target, np.zeros(len(target.y))
        self.is_quadratic = isinstance(target.machine.likelihood, Normal)
        self.weights = np.zeros((n_features + 1, *target.y.shape[1:]))
        if target.machine.classifies and target.machine.intercept:
            self.weights[-1] = 2 * np.arctanh(np.average(target.y, weights=target.weights))
        self.prior = np.append(np.ones(n_features), not target.machine.intercept)
        self.restart()

    def restart(self) -> None:
        """Go on from these weights, with other cells."""
        self.cost, self.step, self.done = np.inf, 0 * self.weights, False

    def terms(self, block: Block, rows: np.ndarray) -> tuple[Array, ...]:
        """A cell's part of what `update` takes."""
        observed, mode = self.target.fit(block, rows, self.weights, self.coef)
        if mode is not None:
            self.coef[rows] = mode.coef[: len(rows)]
        return _terms(self.target.machine, block, observed, mode)

    def update(
        self, cost: np.ndarray, pull: np.ndarray, hessian: np.ndarray, precision: float
    ) -> None:
        """Take a step, given the cells' cost, negative gradient, Hessian and total precision.

        Raises:
            numpy.linalg.LinAlgError: If the kernel is indefinite, or singular to rounding.
        """
        if not (np.isfinite(pull).all() and np.isfinite(hessian).all()):
            raise np.linalg.LinAlgError
        shrinking = (self.prior * self.weights.T).T
        cost = cost + np.sum(shrinking * self.weights, axis=0) / 2
        if np.any(cost > self.cost):
            self.step = self.step / 2
            self.weights = self.weights - self.step
            return
        self.factor = scipy.linalg.cholesky(hessian + np.diag(self.prior), lower=True)
        self.step = scipy.linalg.cho_solve((self.factor, True), pull - shrinking)
        decrement = np.sum(self.step * (pull - shrinking), axis=0)
        self.done = self.is_quadratic or bool(decrement < _LAST_STEP * precision)
        if not self.done:
            self.step *= min(1, _LONGEST_STEP * np.sqrt(precision / decrement))
        self.cost, self.weights = cost - self.done * decrement / 2, self.weights + self.step


class LocalFit(NamedTuple):
    """The result of `fit_locally`.

    Attributes:
        costs: Each target's least. With normal noise it is half of `yᵀ·(K + W⁻¹)⁻¹·y`.
    """

    posterior: LocalPosterior
    costs: Float[np.ndarray, " k"]
    converged: bool


@dataclasses.dataclass(frozen=True)
class Layout:
    """The landmarks and the cells of some rows of `X`, under a kernel.

    Attributes:
        size: The most rows of a cell with its halo.
        halo_gain: The share by which the outer half of a halo lowers the expected error of a
            prediction. If that is not small, the rows beyond the halo would lower it further.
    """

    kernel: Kernel
    X: RowSource
    landmarks: Landmarks
    tree: Tree
    cells: list[Cell]
    size: int
    halo_gain: float = 0.0

    @classmethod
    @serial_blas()
    def of(cls, matrix: Tiled, precisions: Float[np.ndarray, " n"], n_jobs: int | None) -> Self:
        """For the rows that have precision, in the units of the kernel."""
        kernel, X, rows = matrix.kernel, matrix.X, np.flatnonzero(precisions)
        landmarks = random_landmarks(kernel, X, rows, _LANDMARKS)
        tree, cells = split_into_cells(kernel, X, rows, CELL, _WHOLE_HALO)
        whole = cls(kernel, X, landmarks, tree, cells, _WHOLE_HALO)

        def gain_in(number: int) -> np.ndarray:
            cell = whole.cells[number]
            rows, tested = (
                np.append(*cell),
                np.arange(_TESTED_ROWS) * len(cell.rows) // _TESTED_ROWS,
            )
            block = whole.block(rows, _WHOLE_HALO)
            return np.asarray(
                _gain(block.residual, pad(precisions[rows], _WHOLE_HALO), tested, _HALF_HALO)
            )

        numbers = (2 * np.arange(_TESTED_CELLS) + 1) * len(whole.cells) // (2 * _TESTED_CELLS)
        gains = in_threads(gain_in, numbers.tolist(), n_jobs)
        return dataclasses.replace(whole, halo_gain=float(np.mean(gains)))

    def block(self, rows: np.ndarray, size: int) -> Block:
        stop_if_cancelled()
        return cell_block(self.landmarks, self.kernel, self.X[padded_rows(rows, size)])


def random_landmarks(kernel: Kernel, X: RowSource, rows: np.ndarray, count: int) -> Landmarks:
    """So many from among the `rows`."""
    return _landmarks(kernel, X[np.resize(np.random.default_rng(0).permutation(rows), count)])


@serial_blas()
def fit_locally(
    layout: Layout,
    machines: Sequence[GaussianProcess],
    problems: Sequence[Problem],
    n_jobs: int | None,
) -> LocalFit:
    """Each machine's fit to its problem. Those are on the layout's rows, and share its blocks.

    Raises:
        numpy.linalg.LinAlgError: If the kernel is indefinite, or singular to rounding.
    """
    landmarks, cells, pairs = layout.landmarks, layout.cells, zip(machines, problems, strict=True)
    size, n_features = layout.size, landmarks.n_features
    searches = [_Newton(_Target.of(*each, len(layout.X)), n_features) for each in pairs]
    _fit_weights(searches, layout, cells, n_jobs)
    members = [np.append(*cell) for cell in cells]
    weights = np.column_stack([search.weights for search in searches])
    coef = np.empty((len(cells), size + len(landmarks.X), weights.shape[1]))

    def expand(number: int) -> None:
        own, columns = layout.block(members[number], size), []
        for each in searches:
            fitted = each.target.fit(own, members[number], each.weights, each.coef)
            columns.append(_expansion(each.target.machine, landmarks, own, each.weights, *fitted))
        coef[number] = np.column_stack(columns)
        if not np.isfinite(coef[number]).all():
            raise np.linalg.LinAlgError

    in_threads(expand, range(len(cells)), n_jobs)
    posterior = LocalPosterior(
        layout.tree,
        jax.device_get(landmarks),
        np.array([pad(each, size, -1) for each in members], np.int32),
        np.array([len(cell.rows) for cell in cells]),
        coef,
        weights,
        np.array([search.factor for search in searches]),
    )
    costs = np.hstack([search.cost for search in searches])
    return LocalFit(posterior, costs, all(search.done for search in searches))


def _fit_weights(
    searches: list[_Newton], layout: Layout, cells: list[Cell], n_jobs: int | None
) -> None:
    """Run the searches to their end, in passes over the cells that they share."""
    if len(cells) > _FEW and not any(search.is_quadratic for search in searches):
        rows = np.concatenate([cell.rows for cell in cells[::_STRIDE]])
        # Without a row of a rare class, its intercept would have no mode.
        varied = [search for search in searches if np.ptp(search.target.y[rows])]
        _fit_weights(varied, layout, cells[::_STRIDE], n_jobs)
        for search in searches:
            search.restart()

    def sums(part: list[Cell]) -> list[tuple]:
        found: list[tuple] = [(0.0,) * 4] * len(going)
        for cell in part:
            own = layout.block(cell.rows, CELL)
            found = _added(found, jax.device_get([each.terms(own, cell.rows) for each in going]))
        return found

    for _ in range(_MOST_PASSES):
        if not (going := [search for search in searches if not search.done]):
            break
        count = np.clip(_HESSIANS // len(going), *_PARTS)
        parts = in_threads(sums, [cells[k::count] for k in range(count)], n_jobs)
        for search, total in zip(going, _added(*parts), strict=True):
            search.update(*total)


def _added(*parts: list[tuple]) -> list[tuple]:
    return jax.tree.map(lambda *leaves: sum(leaves), *parts)


_landmarks = host_jit()(Landmarks.of)
_gain = host_jit()(local.gain_from_last)


@host_jit()
def _mean(machine: GaussianProcess, block: Block, weights: Array) -> Array:
    return dot(under(machine, block).features, weights)


@host_jit()
def _terms(
    machine: GaussianProcess, block: Block, observed: Observed, known: Coefficients | None
) -> tuple[Array, ...]:
    features, residual = under(machine, block)
    mode = posterior_mode(residual, observed, known)
    if known is None:
        cost = jnp.sum(mode.coef * (observed.y - observed.mean), axis=0) / 2
    else:
        cost = jnp.sum(mode.coef * (mode.values - observed.mean)) / 2
        cost -= observed.log_likelihood(mode.values)
    hessian = local.information(features, mode.precision)
    return cost, dot(features.T, mode.coef), hessian, jnp.sum(mode.precision.roots**2)


@host_jit()
def _expansion(
    machine: GaussianProcess,
    landmarks: Landmarks,
    block: Block,
    weights: Array,
    observed: Observed,
    known: Coefficients | None,
) -> Array:
    """A cell's coefficients on its rows and on the landmarks."""
    amplitude = machine.amplitude
    coef = amplitude * (known or posterior_mode(amplitude * block.residual, observed)).coef
    left = amplitude**0.5 * weights[:-1] - dot(block.features.T, coef)
    return jnp.concatenate([coef, dot(landmarks.whitening, left[: len(landmarks.X)])])
