"""Machines that are the mode of a Gaussian process's posterior, and so have a likelihood.

They store their kernel matrix. The formulas are those of Rasmussen and Williams (2006), in NumPy,
since LAPACK inverts a factored matrix in a third of the work of JAX's two triangular solves.
"""

import abc
import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from scipy.linalg import blas, lapack

from jaxkern.compiling import host_jit
from jaxkern.kernels.base import Kernel
from jaxkern.kernels.matrix import KernelMatrix
from jaxkern.machines.machine import Machine, summed
from jaxkern.machines.problems import Problem, pad
from jaxkern.solver.threads import in_threads
from jaxkern.solver.tiled import Tiled

# One copy of the matrix takes 34 GB in float64.
MAX_ROWS = 2**16
_TILE = 512


def check_size(method: str, n_rows: int) -> None:
    """Raise if a matrix over all pairs of rows is too large to store."""
    if n_rows > MAX_ROWS:
        raise ValueError(
            f"{method} stores a matrix over all pairs of rows, and takes at most {MAX_ROWS:,} "
            "rows. Use SVC or KernelRidge with n_landmarks, or a linear model on jaxkern.Nystroem."
        )


class Curvature:
    """The inverse of `A + W⁻¹`, for a prior covariance `A` and the rows' precisions `W`.

    With `S = √W` it is `S·B⁻¹·S`, and `B = I + S·A·S` is what is factored. An intercept has a flat
    prior, which takes a term of rank one from the inverse.

    Raises:
        numpy.linalg.LinAlgError: If `A` is indefinite, or not finite.
    """

    def __init__(
        self, A: Float[np.ndarray, "n n"], precisions: Float[np.ndarray, " n"], intercept: bool
    ) -> None:
        self.A, self.root = A, np.sqrt(precisions)
        B = A * self.root
        B *= self.root[:, None]
        B.flat[:: len(B) + 1] += 1
        self._factor, failed = lapack.dpotrf(B.T, lower=True, overwrite_a=True)
        if failed or not np.isfinite(self._factor.diagonal()).all():
            raise np.linalg.LinAlgError("The kernel matrix is indefinite, or not finite.")
        self.log_determinant = 2 * np.log(self._factor.diagonal()).sum()
        # What a unit of the intercept's gradient moves the coefficients by.
        self._shift, self._total = np.zeros(len(A)), np.inf
        if intercept:
            self._shift = self.solve(np.ones(len(A)))
            self._total = self._shift.sum()
            self.log_determinant += np.log(self._total)

    def solve(self, vector: np.ndarray) -> np.ndarray:
        """`(A + W⁻¹)⁻¹·vector`."""
        half = blas.dtrsv(self._factor, self.root * vector, lower=True)
        return self.root * blas.dtrsv(self._factor, half, lower=True, trans=1)

    def step(self, pull: Float[np.ndarray, " n"]) -> tuple[Float[np.ndarray, " n"], float]:
        """The `coef` and `intercept` at which `coef + W·(A·coef + intercept) = pull`."""
        coef = pull - self.solve(times(self.A, pull))
        intercept = coef.sum() / self._total
        return coef - intercept * self._shift, intercept

    @functools.cached_property
    def inverse(self) -> Float[np.ndarray, "n n"]:
        """Its lower triangle, with zeros above."""
        found = lapack.dpotri(self._factor, lower=True)[0]
        found *= self.root
        found *= self.root[:, None]
        if np.isinf(self._total):
            return found
        return blas.dsyr(-1 / self._total, self._shift, lower=True, a=found, overwrite_a=True)

    def leverages(self) -> Float[np.ndarray, " n"]:
        """Each row's precision times the posterior variance of its value."""
        return 1 - self.inverse.diagonal() / self.root**2


@dataclasses.dataclass
class Posterior:
    """The mode of one problem, whose rows all have weight. Its values are `A·coef + intercept`.

    Attributes:
        factor: Gives the `curvature` there, which a mere fit may not need.
    """

    factor: Callable[[], Curvature]
    coef: Float[np.ndarray, " n"]
    intercept: float
    values: Float[np.ndarray, " n"]

    @functools.cached_property
    def curvature(self) -> Curvature:
        return self.factor()

    def left_out(self) -> Float[np.ndarray, " n"]:
        """Each row's value after one Newton step without it, which for least squares is exact."""
        curvature = self.curvature
        return self.values - self.coef * curvature.leverages() / curvature.inverse.diagonal()


class GaussianProcess(Machine):
    """A machine whose kernel, times its `amplitude`, is the covariance of a prior."""

    @property
    @abc.abstractmethod
    def amplitude(self) -> Any:
        """The inverse of the factor on the squared norm."""

    @abc.abstractmethod
    def posterior(
        self, A: Float[np.ndarray, "n n"], problem: Problem, init: np.ndarray | None = None
    ) -> Posterior:
        """The fit under the covariance `A`. `init` is the `coef` of a similar one."""

    @abc.abstractmethod
    def evidence(self, problem: Problem, found: Posterior) -> tuple[float, np.ndarray]:
        """The negative log marginal likelihood, less a constant, and a vector `u`.

        Its derivative in `A` is `inverse / 2 + outer(u, coef)`.
        """

    def covariance(self, matrix: Tiled, rows: np.ndarray) -> Float[np.ndarray, "n n"]:
        check_size(f"Kernel {type(self).__name__.lower()} regression", len(rows))
        found = matrix.block(rows, out=np.empty((len(rows),) * 2))
        found *= float(self.amplitude)
        return found

    def covariance_back(
        self, matrix: Tiled, rows: np.ndarray, lower: Float[np.ndarray, "n n"], n_jobs: int | None
    ) -> tuple[Kernel, Self]:
        """The gradient of `Σ cotangent · covariance`, given a symmetric one's lower triangle."""
        count = -(-len(rows) // _TILE)
        side = -(-len(rows) // (64 * count)) * 64
        spans = [slice(start, start + side) for start in range(0, len(rows), side)]
        points = [matrix.X[pad(rows[span], side, rows[0])] for span in spans]
        origin = np.median(points[0], axis=0)

        def one(pair: tuple[int, int]) -> Any:
            (j, i), tile = pair, np.zeros((side, side))
            part = lower[spans[i], spans[j]].T
            tile[: len(part), : part.shape[1]] = part
            if i == j:
                tile.flat[:: side + 1] /= 2
            given = matrix.kernel, self, points[j], points[i], origin, tile
            return jax.device_get(_tile_back(*given))

        pairs = list(itertools.combinations_with_replacement(range(len(spans)), 2))
        return summed(in_threads(one, pairs, n_jobs))


def times(A: Float[np.ndarray, "n n"], vector: np.ndarray) -> Float[np.ndarray, " n"]:
    """A symmetric matrix times a vector, which reads only half of it."""
    return blas.dsymv(1.0, A.T, vector)


def add_outer(lower: np.ndarray, u: np.ndarray, v: np.ndarray) -> Float[np.ndarray, "n n"]:
    """A lower triangle in Fortran's order, plus that of the symmetric part of `outer(u, v)`."""
    return blas.dsyr2(0.5, u, v, lower=True, a=lower, overwrite_a=True)


@host_jit()
def _tile_back(
    kernel: Kernel, machine: GaussianProcess, X: Array, Z: Array, origin: Array, cotangent: Array
) -> Any:
    def total(both: tuple[Kernel, GaussianProcess]) -> Array:
        rows, columns = (KernelMatrix.of(both[0], each, origin) for each in (X, Z))
        # The tile stands for its mirror image too.
        return 2 * both[1].amplitude * jnp.sum(cotangent * rows.dense(columns))

    return eqx.filter_grad(total)((kernel, machine))
