"""What a local fit keeps, and its means, variances and left-out values."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, Self

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from jaxkern.gp import local
from jaxkern.gp.cells import Tree
from jaxkern.gp.exact import Precision
from jaxkern.gp.local import BasisFunctions, Block, Landmarks
from jaxkern.kernels.base import Kernel
from jaxkern.kernels.points import widened
from jaxkern.machines.gaussian_process import GaussianProcess, owned_targets
from jaxkern.operators.tiles import Unprepared, tile_values
from jaxkern.runtime.arrays import padded_tiles
from jaxkern.runtime.compiling import host_jit
from jaxkern.runtime.threads import in_threads, serial_blas
from jaxkern.solver.arrays import dot

# The most rows of a cell, without its halo.
CELL = 384
# The new rows that are predicted at once: in a cell, and by the basis functions.
_TILE, _BASIS_TILE = 128, 512


class LocalPosterior(NamedTuple):
    """A fit to `k` targets in `c` cells. In each cell its mean is a kernel expansion.

    Attributes:
        rows: Those of each cell and then of its halo, padded with −1.
        sizes: The number of each cell's own rows.
        coef: On the kernel's values against those rows, and then against the landmarks.
        weights: Those of the features. Those of any basis functions follow the landmarks', and the
            last is the intercept.
        factors: Cholesky factors of their precision: one for each target, or one that all share.
    """

    tree: Tree
    landmarks: Landmarks
    rows: Int[np.ndarray, "c e"]
    sizes: Int[np.ndarray, " c"]
    coef: Float[np.ndarray, "c e+m k"]
    weights: Float[np.ndarray, "m+1 k"]
    factors: Float[np.ndarray, "k m+1 m+1"]

    def arrays(self) -> dict[str, np.ndarray]:
        """All its arrays, under the names that model files have."""
        own = self._asdict()
        tree, (X, whitening, _) = own.pop("tree"), own.pop("landmarks")
        return tree._asdict() | {"landmarks": X, "whitening": whitening} | own

    @classmethod
    def from_arrays(
        cls, arrays: Mapping[str, np.ndarray], basis: BasisFunctions | None = None
    ) -> Self:
        tree = Tree(*(arrays[name] for name in ("anchors", "projection", "normals", "thresholds")))
        landmarks = Landmarks(arrays["landmarks"], arrays["whitening"], basis)
        names = "rows", "sizes", "coef", "weights", "factors"
        return cls(tree, landmarks, *(arrays[name] for name in names))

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
        """The mean on some rows from the kernel, or a `term` of it, and any basis functions."""
        landmarks, weights = self.posterior.landmarks, self.posterior.weights

        def of_cell(number: int, tiles: list[np.ndarray]) -> Iterator[np.ndarray]:
            centres = np.vstack([self.X[self.posterior.cell(number)], landmarks.X])
            for tile in tiles:
                sides = (Unprepared(rows, centres[0]) for rows in (tile, centres))
                yield np.asarray(tile_values(term, *sides)) @ self.posterior.coef[number]

        found = self._by_cell(of_cell, X, n_jobs)
        if landmarks.basis:
            own, tiles = weights[len(landmarks.X) : -1], padded_tiles(len(X), _BASIS_TILE)
            found += np.vstack([_weighted(landmarks.basis, own, X[t]) for t in tiles])[: len(X)]
        return found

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

    @serial_blas()
    def left_out(
        self, machines: Sequence[GaussianProcess], weights: np.ndarray, n_jobs: int | None
    ) -> tuple[Float[np.ndarray, "n k"], Float[np.ndarray, "n k"]]:
        """The mean and the variance of each row that has weight, under the fit to the others."""
        posterior = self.posterior
        means, variances = np.full((2, len(self.X), posterior.coef.shape[2]), np.nan)

        def of_cell(number: int) -> None:
            _, block, fitted = self._factored(machines, weights, number)
            size = posterior.sizes[number]
            rows, own = posterior.rows[number, :size], np.arange(CELL) < size
            each = zip(machines, fitted, posterior.factors, self._owned(machines), strict=True)
            for machine, (precision, coef, values), factor, columns in each:
                moves, found = _left_out(machine, block, precision, factor, coef, own)
                means[rows, columns] = np.asarray(values)[:size] + np.asarray(moves)[:size]
                variances[rows, columns] = np.asarray(found)[:size]

        in_threads(of_cell, range(len(posterior.rows)), n_jobs)
        return means, variances

    def _factored(
        self, machines: Sequence[GaussianProcess], weights: np.ndarray, number: int
    ) -> tuple[np.ndarray, Block, list[tuple[Precision, Array, Array]]]:
        """A cell's rows and block, and each machine's precision, coefficients and values there."""
        posterior, rows = self.posterior, self.posterior.cell(number)
        block = cell_block(posterior.landmarks, self.kernel, self.X[rows])
        counts, coef = weights[rows] * (posterior.rows[number] >= 0), posterior.coef[number]
        fitted = [
            _refactored(machine, block, counts, coef[: len(rows), own], posterior.weights[:, own])
            for machine, own in zip(machines, self._owned(machines), strict=True)
        ]
        return self.X[rows], block, fitted

    def _owned(self, machines: Sequence[GaussianProcess]) -> list[slice]:
        return owned_targets(len(machines), self.posterior.coef.shape[2])

    @serial_blas()
    @np.errstate(invalid="ignore", over="ignore")
    def _by_cell(
        self,
        of_cell: Callable[[int, list], Iterator[np.ndarray]],
        X: np.ndarray,
        n_jobs: int | None,
    ) -> Float[np.ndarray, "t k"]:
        """The results for some rows, from a function of a cell's number and tiles of its rows."""
        cells = self.posterior.tree.cells_of(self.kernel, X)
        found = np.empty((len(X), self.posterior.coef.shape[2]))

        def one(rows: np.ndarray) -> None:
            tiles = [rows[tile] for tile in padded_tiles(len(rows), _TILE)]
            parts = of_cell(cells[rows[0]], [X[tile] for tile in tiles])
            found[np.concatenate(tiles)] = np.vstack(list(parts))

        order = np.argsort(cells, kind="stable")
        in_threads(one, np.split(order, 1 + np.flatnonzero(np.diff(cells[order]))), n_jobs)
        return found


cell_block = host_jit()(Landmarks.block)
_against = host_jit()(Landmarks.against)


def under(machine: GaussianProcess, block: Block) -> Block:
    """The block under a machine's prior."""
    return block.scaled(machine.amplitude, machine.intercept)


@host_jit()
def _weighted(basis: BasisFunctions, weights: Array, X: Array) -> Array:
    return dot(basis(X), weights)


@host_jit()
def _refactored(
    machine: GaussianProcess, block: Block, counts: Array, coef: Array, weights: Array
) -> tuple[Precision, Array, Array]:
    (features, residual), coef = under(machine, block), coef / machine.amplitude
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
    blocks = under(machine, cell), under(machine, new)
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
        return local.left_out(under(machine, cell), precision, factor, coef, own)

    return jax.vmap(of_target, 1, 1)(coef)
