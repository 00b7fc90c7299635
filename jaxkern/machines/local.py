"""A Gaussian process on any number of rows, by landmarks and cells. `gp.local` has the algebra.

Every program works on one cell, so nothing is compiled again for another table's rows, and memory
holds one matrix for each thread. Use these with float64 enabled.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jaxtyping import Array, Float, Int

from jaxkern.gp import local
from jaxkern.gp.cells import Cell, Tree, split_into_cells
from jaxkern.gp.exact import Observed, Precision, Solution, posterior_mode
from jaxkern.gp.likelihoods import Normal
from jaxkern.gp.local import Block, Landmarks
from jaxkern.kernels.base import Kernel
from jaxkern.kernels.points import widened
from jaxkern.machines.gaussian_process import Covariance, GaussianProcess, find_mode, owned_targets
from jaxkern.machines.problems import Problem
from jaxkern.operators.tiles import RowSource, Unprepared, tile_values
from jaxkern.runtime.arrays import pad, padded_rows, padded_tiles
from jaxkern.runtime.compiling import host_jit
from jaxkern.runtime.threads import in_threads, serial_blas, stop_if_cancelled
from jaxkern.solver.arrays import dot

# The landmarks, the most rows of a cell, and its rows with the halo.
LANDMARKS, CELL, WITH_HALO = 512, 384, 1280
# The new rows that are predicted at once.
_TILE = 128
# Sums over the cells are made in this many parts, however many threads there are.
_PARTS = 16
# Newton's method on the weights takes its last step once that would change the values by about this
# mean square. It makes at most so many passes over the cells.
_LAST_STEP, _MOST_PASSES = 1e-4, 50
# On more than _FEW cells, it starts from its result on every _STRIDE-th.
_FEW, _STRIDE = 64, 8

Item = TypeVar("Item")
Result = TypeVar("Result")


class LocalPosterior(NamedTuple):
    """A fit to `k` targets in `c` cells. In each cell its mean is a kernel expansion.

    Attributes:
        rows: Those of each cell and then of its halo, padded with −1.
        sizes: The number of each cell's own rows.
        coef: On the kernel's values against those rows, and then against the landmarks.
        weights: Those of the features. The last is the intercept.
        factors: Cholesky factors of their precision: one for each target, or one that all share.
    """

    tree: Tree
    landmarks: Landmarks
    rows: Int[np.ndarray, "c e"]
    sizes: Int[np.ndarray, " c"]
    coef: Float[np.ndarray, "c e+m k"]
    weights: Float[np.ndarray, "m+1 k"]
    factors: Float[np.ndarray, "k m+1 m+1"]

    def cell(self, number: int) -> Int[np.ndarray, " e"]:
        """Its rows, padded with repeats of the first."""
        rows = self.rows[number]
        return np.where(rows < 0, rows[0], rows)


@dataclasses.dataclass(frozen=True)
class LocalModel:
    """A `LocalPosterior` with its kernel and its training rows."""

    kernel: Kernel
    X: Float[np.ndarray, "n d"]
    posterior: LocalPosterior

    def widened(self, width: int) -> Self:
        """The same for sequences of this length, if that is more than its own."""
        if width <= self.X.shape[1]:
            return self
        tree, landmarks, *_ = self.posterior
        posterior = self.posterior._replace(
            tree=tree._replace(anchors=widened(tree.anchors, width)),
            landmarks=landmarks._replace(X=widened(landmarks.X, width)),
        )
        return type(self)(self.kernel, widened(self.X, width), posterior)

    def values(self, X: np.ndarray, term: Kernel, n_jobs: int | None) -> Float[np.ndarray, "t k"]:
        """The mean on some rows without the intercept, or its part from a `term` of the kernel."""

        def of_cell(number: int, tiles: list[np.ndarray]) -> Iterator[np.ndarray]:
            centres = np.vstack([self.X[self.posterior.cell(number)], self.posterior.landmarks.X])
            for tile in tiles:
                sides = (Unprepared(rows, centres[0]) for rows in (tile, centres))
                yield np.asarray(tile_values(term, *sides)) @ self.posterior.coef[number]

        return self._by_cell(of_cell, X, n_jobs)

    def variances(
        self,
        machines: Sequence[GaussianProcess],
        weights: np.ndarray,
        X: np.ndarray,
        n_jobs: int | None,
    ) -> Float[np.ndarray, "t k"]:
        """The posterior's, in units of the noise. There is a machine for each of the `factors`."""
        landmarks, factors = self.posterior.landmarks, self.posterior.factors

        def of_cell(number: int, tiles: list[np.ndarray]) -> Iterator[np.ndarray]:
            centres, block, fitted = self._factored(machines, weights, number)
            for tile in tiles:
                new = _against(landmarks, self.kernel, tile, centres, block)
                each = zip(machines, fitted, factors, strict=True)
                yield np.column_stack([_variances(m, block, own[0], f, *new) for m, own, f in each])

        return self._by_cell(of_cell, X, n_jobs)

    def left_out(
        self, machines: Sequence[GaussianProcess], weights: np.ndarray, n_jobs: int | None
    ) -> tuple[Float[np.ndarray, "n k"], Float[np.ndarray, "n k"]]:
        """The mean and the variance of each row that has weight, under the fit to the others."""
        posterior = self.posterior
        means, variances = np.full((2, len(self.X), posterior.coef.shape[2]), np.nan)
        owners = owned_targets(len(machines), means.shape[1])

        def of_cell(number: int) -> None:
            _, block, fitted = self._factored(machines, weights, number)
            size = posterior.sizes[number]
            rows, own = posterior.rows[number, :size], np.arange(CELL) < size
            for machine, (precision, coef, values), factor, columns in zip(
                machines, fitted, posterior.factors, owners, strict=True
            ):
                moves, found = jax.device_get(
                    _left_out(machine, block, precision, factor, coef, own)
                )
                means[rows, columns] = np.asarray(values)[:size] + moves[:size]
                variances[rows, columns] = found[:size]

        _in_parallel(of_cell, range(len(posterior.rows)), n_jobs)
        return means, variances

    def _factored(
        self, machines: Sequence[GaussianProcess], weights: np.ndarray, number: int
    ) -> tuple[np.ndarray, Block, list[tuple[Precision, Array, Array]]]:
        """A cell's rows and block, and each machine's precision, coefficients and values there."""
        posterior, rows = self.posterior, self.posterior.cell(number)
        block = _block(posterior.landmarks, self.kernel, self.X[rows])
        counts, coef = weights[rows] * (posterior.rows[number] >= 0), posterior.coef[number]
        return (
            self.X[rows],
            block,
            [
                _refactored(
                    machine, block, counts, coef[: len(rows), own], posterior.weights[:, own]
                )
                for machine, own in zip(
                    machines, owned_targets(len(machines), coef.shape[1]), strict=True
                )
            ],
        )

    @np.errstate(invalid="ignore", over="ignore")
    def _by_cell(
        self,
        of_cell: Callable[[int, list], Iterator[np.ndarray]],
        X: np.ndarray,
        n_jobs: int | None,
    ) -> Float[np.ndarray, "t k"]:
        """The results for some rows, from a function of a cell's number and tiles of its rows."""
        cells = self.posterior.tree.cells_of(self.kernel, X)
        order, found = (
            np.argsort(cells, kind="stable"),
            np.empty((len(X), self.posterior.coef.shape[2])),
        )

        def one(rows: np.ndarray) -> None:
            tiles = [rows[tile] for tile in padded_tiles(len(rows), _TILE)]
            found[np.concatenate(tiles)] = np.vstack(
                list(of_cell(cells[rows[0]], [X[t] for t in tiles]))
            )

        _in_parallel(one, np.split(order, 1 + np.flatnonzero(np.diff(cells[order]))), n_jobs)
        return found


def _in_parallel(
    function: Callable[[Item], Result], items: Sequence[Item], n_jobs: int | None
) -> list[Result]:
    with serial_blas():
        return in_threads(function, items, n_jobs)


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
    ) -> tuple[Observed, Solution | None]:
        """What a cell observes given the features' `weights`, and any mode of its own process."""
        machine, size = self.machine, len(block.features)
        y, counts = (pad(each[rows], size) for each in (self.y, self.weights))
        observed = Observed(machine.likelihood, y, counts, _mean(machine, block, weights))
        covariance = Covariance(block.residual, np.float64(machine.amplitude), {}, {})
        start = None if guess is None else Solution(pad(guess[rows], size), 0.0)
        return observed, find_mode(covariance, observed, start)


class _Newton:
    """Newton's method with backtracking on one target's weights.

    Its cost is the negative log posterior, with each cell's own process at its mode.

    Attributes:
        coef: The coefficient of each row in its cell's process, for a warm start.
        factor: The Cholesky factor of the Hessian.
    """

    factor: np.ndarray

    def __init__(self, target: _Target) -> None:
        self.target, self.coef = target, np.zeros(len(target.y))
        self.weights = np.zeros((LANDMARKS + 1, *target.y.shape[1:]))
        self.prior = np.append(np.ones(LANDMARKS), not target.machine.intercept)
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
        exact = isinstance(self.target.machine.likelihood, Normal)
        self.done = exact or bool(decrement < _LAST_STEP * precision)
        self.cost, self.weights = cost - self.done * decrement / 2, self.weights + self.step


class LocalFit(NamedTuple):
    """The result of `fit_locally`.

    Attributes:
        costs: Each target's least. With normal noise it is half of `yᵀ·(K + W⁻¹)⁻¹·y`.
    """

    posterior: LocalPosterior
    costs: Float[np.ndarray, " k"]
    converged: bool


@serial_blas()
def fit_locally(
    kernel: Kernel,
    X: RowSource,
    machines: Sequence[GaussianProcess],
    problems: Sequence[Problem],
    n_jobs: int | None,
) -> LocalFit:
    """Each machine's fit to its problem. Those have the same rows, and share the kernel's values.

    Raises:
        numpy.linalg.LinAlgError: If the kernel is indefinite, or singular to rounding.
    """
    rows = problems[0].rows
    chosen = np.resize(np.random.default_rng(0).permutation(rows), LANDMARKS)
    landmarks = _landmarks(kernel, X[chosen])
    tree, cells = split_into_cells(kernel, X, rows, CELL, WITH_HALO)
    searches = [_Newton(_Target.of(*each, len(X))) for each in zip(machines, problems, strict=True)]

    def block(rows: np.ndarray, size: int) -> Block:
        stop_if_cancelled()
        return _block(landmarks, kernel, X[padded_rows(rows, size)])

    _fit_weights(searches, cells, block, n_jobs)
    members = [np.append(*cell) for cell in cells]
    weights = np.column_stack([search.weights for search in searches])
    coef = np.empty((len(cells), WITH_HALO + LANDMARKS, weights.shape[1]))

    def expand(number: int) -> None:
        own, columns = block(members[number], WITH_HALO), []
        for each in searches:
            fitted = each.target.fit(own, members[number], each.weights, each.coef)
            columns.append(_expansion(each.target.machine, landmarks, own, each.weights, *fitted))
        coef[number] = np.column_stack(columns)
        if not np.isfinite(coef[number]).all():
            raise np.linalg.LinAlgError

    in_threads(expand, range(len(cells)), n_jobs)
    posterior = LocalPosterior(
        tree,
        jax.device_get(landmarks),
        np.array([pad(each, WITH_HALO, -1) for each in members], np.int32),
        np.array([len(cell.rows) for cell in cells]),
        coef,
        weights,
        np.array([search.factor for search in searches]),
    )
    costs = np.hstack([search.cost for search in searches])
    return LocalFit(posterior, costs, all(search.done for search in searches))


def _fit_weights(
    searches: list[_Newton],
    cells: list[Cell],
    block: Callable[[np.ndarray, int], Block],
    n_jobs: int | None,
) -> None:
    """Run the searches to their end, in passes over the cells that they share."""
    if len(cells) > _FEW and not isinstance(searches[0].target.machine.likelihood, Normal):
        _fit_weights(searches, cells[::_STRIDE], block, n_jobs)
        for search in searches:
            search.restart()

    def sums(part: list[Cell]) -> list[tuple]:
        found: list[tuple] = [(0.0,) * 4] * len(going)
        for cell in part:
            own = block(cell.rows, CELL)
            found = _added(found, jax.device_get([each.terms(own, cell.rows) for each in going]))
        return found

    for _ in range(_MOST_PASSES):
        if not (going := [search for search in searches if not search.done]):
            break
        parts = in_threads(sums, [cells[k::_PARTS] for k in range(_PARTS)], n_jobs)
        for search, total in zip(going, _added(*parts), strict=True):
            search.update(*total)


def _added(*parts: list[tuple]) -> list[tuple]:
    return jax.tree.map(lambda *leaves: sum(leaves), *parts)


_landmarks = host_jit()(Landmarks.of)
_block = host_jit()(Landmarks.block)
_against = host_jit()(Landmarks.against)


def _under(machine: GaussianProcess, block: Block) -> Block:
    return block.scaled(machine.amplitude, machine.intercept)


@host_jit()
def _mean(machine: GaussianProcess, block: Block, weights: Array) -> Array:
    return dot(_under(machine, block).features, weights)


@host_jit()
def _terms(
    machine: GaussianProcess, block: Block, observed: Observed, known: Solution | None
) -> tuple[Array, ...]:
    features, residual = _under(machine, block)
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
    known: Solution | None,
) -> Array:
    """A cell's coefficients on its rows and on the landmarks."""
    amplitude = machine.amplitude
    coef = amplitude * (known or posterior_mode(amplitude * block.residual, observed)).coef
    left = amplitude**0.5 * weights[:-1] - dot(block.features.T, coef)
    return jnp.concatenate([coef, dot(landmarks.whitening, left)])


@host_jit()
def _refactored(
    machine: GaussianProcess, block: Block, counts: Array, coef: Array, weights: Array
) -> tuple[Precision, Array, Array]:
    (features, residual), coef = _under(machine, block), coef / machine.amplitude
    values = dot(features, weights) + dot(residual, coef)
    return machine.precision(residual, counts, values[:, 0], intercept=False), coef, values


@host_jit()
def _variances(
    machine: GaussianProcess,
    cell: Block,
    precision: Precision,
    factor: Array,
    new: Block,
    own: Array,
) -> Array:
    blocks = _under(machine, cell), _under(machine, new)
    return local.variances(blocks[0], precision, factor, blocks[1], machine.amplitude * own)


@host_jit()
def _left_out(
    machine: GaussianProcess,
    cell: Block,
    precision: Precision,
    factor: Array,
    coef: Array,
    own: Array,
) -> tuple[Array, Array]:
    def of_target(coef: Array) -> tuple[Array, Array]:
        return local.left_out(_under(machine, cell), precision, factor, coef, own)

    return jax.vmap(of_target, 1, 1)(coef)
