"""Machines that are the mode of a Gaussian process's posterior, and so have a likelihood.

They store their kernel matrix. The formulas are those of Rasmussen and Williams (2006), in NumPy,
since LAPACK inverts a factored matrix in a third of the work of JAX's two triangular solves.
"""

import abc
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import ClassVar, Self

import jax
import numpy as np
from jaxtyping import Array, Float
from scipy.linalg import blas, lapack, solve_triangular

from jaxkern.gp.cholesky import LAPACK_ROWS
from jaxkern.kernels.base import Kernel
from jaxkern.machines.machine import Machine
from jaxkern.machines.problems import Problem
from jaxkern.operators.tiled import Tiled
from jaxkern.runtime.compiling import host_jit
from jaxkern.runtime.threads import host_settings, serial_blas
from jaxkern.solver.arrays import AnyArray

# The most rows of a stored matrix. One copy then takes 34 GB in float64.
MAX_ROWS = 2**16
_PANEL = 2048
_REMEDY = "Use SVC or KernelRidge with n_landmarks, or a linear model on jaxkern.Nystroem."


def check_size(method: str, n_rows: int) -> None:
    """Raise if a matrix over all pairs of rows is too large to store."""
    if n_rows > MAX_ROWS:
        raise ValueError(
            f"{method} stores a matrix over all pairs of rows, and takes at most {MAX_ROWS:,} "
            f"rows. {_REMEDY}"
        )


@contextlib.contextmanager
def enough_memory(n_rows: int) -> Iterator[None]:
    """Give the cause and the remedy if matrices over all pairs of rows cannot be allocated."""
    try:
        yield
    except (MemoryError, jax.errors.JaxRuntimeError) as error:
        if not (isinstance(error, MemoryError) or "out of memory" in str(error).lower()):
            raise
        raise MemoryError(
            f"This fit stores matrices over all pairs of its {n_rows:,} rows, of "
            f"{8e-9 * n_rows**2:.1f} GB each, and there is too little memory. {_REMEDY}"
        ) from error


def _cholesky(B: Float[np.ndarray, "n n"]) -> tuple[Float[np.ndarray, "n n"], int]:
    """LAPACK's lower factor and status, in place of a symmetric matrix in Fortran's order."""
    if len(B) <= LAPACK_ROWS:
        return lapack.dpotrf(B, lower=True, overwrite_a=True)
    for start in range(0, len(B), _PANEL):
        end = start + _PANEL
        B[:start, start:end] = 0
        panel = B[start:, start:end]
        panel -= B[start:, :start] @ B[start:end, :start].T
        panel[:_PANEL], failed = lapack.dpotrf(panel[:_PANEL], lower=True)
        if failed:
            break
        below = solve_triangular(panel[:_PANEL], panel[_PANEL:].T, lower=True, check_finite=False)
        panel[_PANEL:] = below.T
    return B, failed


class CholeskyFactor:
    """Solves with `A + W⁻¹`, for a prior covariance `A` and the likelihood's precisions `W`.

    With `S = √W`, the inverse is `S·B⁻¹·S`, where `B = I + S·A·S` is well conditioned and is what
    is factored. An intercept has a flat prior, which subtracts a term of rank one from the inverse.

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
        self._lower, failed = _cholesky(B.T)
        if failed or not np.isfinite(self._lower.diagonal()).all():
            raise np.linalg.LinAlgError("The kernel matrix is indefinite, or not finite.")
        self.log_determinant = 2 * np.log(self._lower.diagonal()).sum()
        # With an intercept, these are `(A + W⁻¹)⁻¹·1` and its sum.
        self._shift, self._total = np.zeros(len(A)), np.inf
        if intercept:
            self._shift = self.solve(np.ones(len(A)))
            self._total = self._shift.sum()
            self.log_determinant += np.log(self._total)

    def solve(self, vector: np.ndarray) -> np.ndarray:
        """`(A + W⁻¹)⁻¹·vector`."""
        half = blas.dtrsv(self._lower, self.root * vector, lower=True)
        return self.root * blas.dtrsv(self._lower, half, lower=True, trans=1)

    def step(self, neg_grad: Float[np.ndarray, " n"]) -> tuple[Float[np.ndarray, " n"], float]:
        """Newton's step, which solves `coef + W·(A·coef + intercept) = neg_grad` for both."""
        coef = neg_grad - self.solve(times(self.A, neg_grad))
        intercept = coef.sum() / self._total
        return coef - intercept * self._shift, intercept

    @functools.cached_property
    def inverse(self) -> Float[np.ndarray, "n n"]:
        """The lower triangle of the inverse, with zeros above."""
        with serial_blas() if len(self.A) > LAPACK_ROWS else contextlib.nullcontext():
            found = lapack.dpotri(self._lower, lower=True)[0]
        found *= self.root
        found *= self.root[:, None]
        if np.isinf(self._total):
            return found
        return blas.dsyr(-1 / self._total, self._shift, lower=True, a=found, overwrite_a=True)

    def leverages(self) -> Float[np.ndarray, " n"]:
        """Each row's precision times the posterior variance of its value."""
        return 1 - self.inverse.diagonal() / self.root**2


@dataclasses.dataclass
class HostPosterior:
    """The mode of one problem, whose rows all have weight. Its values are `A·coef + intercept`.

    Attributes:
        factorize: Computes the `factor` at the mode, which a mere fit may not need.
    """

    factorize: Callable[[], CholeskyFactor]
    coef: Float[np.ndarray, " n"]
    intercept: float
    values: Float[np.ndarray, " n"]

    @functools.cached_property
    def factor(self) -> CholeskyFactor:
        return self.factorize()

    def left_out(self) -> Float[np.ndarray, " n"]:
        """Leave-one-out values by one Newton step, which for least squares is exact."""
        return self.values - self.coef * self.factor.leverages() / self.factor.inverse.diagonal()


class GaussianProcess(Machine):
    """A machine whose kernel, times its `amplitude`, is the covariance of a prior.

    Attributes:
        noise: The variance of one row's noise, in the units of that covariance.
    """

    noise: ClassVar[float] = 1.0

    @property
    @abc.abstractmethod
    def amplitude(self) -> AnyArray:
        """The prior's factor on the kernel: the inverse of the strength of regularisation."""

    @staticmethod
    @abc.abstractmethod
    def losses(y: np.ndarray, values: np.ndarray) -> np.ndarray:
        """The negative log likelihood of each target, less a constant."""

    @abc.abstractmethod
    def posterior(
        self, A: Float[np.ndarray, "n n"], problem: Problem, init: np.ndarray | None = None
    ) -> HostPosterior:
        """The fit under the covariance `A`. `init` is the `coef` of a similar one."""

    @abc.abstractmethod
    def evidence(
        self, problem: Problem, found: HostPosterior, squares: float
    ) -> tuple[float, np.ndarray]:
        """The negative log marginal likelihood, less a constant, and a vector `u`.

        Its derivative in `A` is `inverse / 2 + outer(u, coef)`. A row stands for as many as its
        weight, and its target is their mean. `squares` is the sum of their squared deviations.
        """

    def covariance(
        self, matrix: Tiled, rows: np.ndarray, gain: float = 1.0
    ) -> Float[np.ndarray, "n n"]:
        """The prior's covariance on some rows, times `gain`, in a new array."""
        check_size(f"Kernel {type(self).__name__.lower()} regression", len(rows))
        found = matrix.block(rows, out=np.empty((len(rows),) * 2))
        found *= gain * float(self.amplitude)
        return found

    def covariance_back(
        self, matrix: Tiled, rows: np.ndarray, lower: Float[np.ndarray, "n n"], n_jobs: int | None
    ) -> tuple[Kernel, Self]:
        """The gradient of `Σ cotangent · covariance`, given a symmetric one's lower triangle."""
        total, by_kernel = matrix.pullback_dense(rows, lower, n_jobs)
        with host_settings():
            by_machine = jax.device_get(_amplitude_back(self, total))
        return jax.tree.map(lambda leaf: float(self.amplitude) * leaf, by_kernel), by_machine


def times(A: Float[np.ndarray, "n n"], vector: np.ndarray) -> Float[np.ndarray, " n"]:
    """A symmetric matrix times a vector, which reads only half of it."""
    return blas.dsymv(1.0, A.T, vector)


def add_outer(lower: np.ndarray, u: np.ndarray, v: np.ndarray) -> Float[np.ndarray, "n n"]:
    """A lower triangle in Fortran's order, plus that of the symmetric part of `outer(u, v)`."""
    return blas.dsyr2(0.5, u, v, lower=True, a=lower, overwrite_a=True)


@host_jit()
def _amplitude_back(machine: GaussianProcess, cotangent: Array) -> GaussianProcess:
    return jax.grad(lambda machine: cotangent * machine.amplitude)(machine)
