"""Machines that are the mode of a Gaussian process's posterior, and `gp.exact` called from Python.

The programs here take a kernel's values and not the kernel, so all kernels share them. The tile
engine computes those values, and takes a gradient in them back to the kernel.
"""

import abc
import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxkern.gp.exact import (
    Coefficients,
    Observed,
    Precision,
    factored_newton,
    posterior_mode,
    truncated_newton,
)
from jaxkern.gp.likelihoods import Likelihood, Normal
from jaxkern.kernels.base import Kernel
from jaxkern.kernels.domains import nan_unless
from jaxkern.kernels.points import central_row, widened
from jaxkern.machines.machine import Machine
from jaxkern.machines.problems import Problem
from jaxkern.operators.matrix import KernelMatrix, diagonal
from jaxkern.operators.tiled import Tiled
from jaxkern.runtime.arrays import aligned_empty, pad, padded_rows, slices
from jaxkern.runtime.compiling import host_jit
from jaxkern.solver.arrays import AnyArray, dot

# The most rows of a stored matrix. One copy then takes 34 GB in float64.
MAX_ROWS = 2**16
# Newton's method stops at about these mean squared errors in the values.
_GOAL, _FULLY = 1e-10, 1e-16
# The new rows whose variances are computed at once.
_NEW_ROWS = 256
_REMEDY = (
    "For many rows, use KernelRidge or KernelLogistic with a PSD kernel and solver='auto', a "
    "machine with n_landmarks, or a linear model on jaxkern.Nystroem."
)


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


def factored_size(n_rows: int) -> int:
    """The size to which a matrix is padded. For a large one that costs more than compiling does."""
    step = 128 if n_rows <= 2048 else 256 if n_rows <= 4096 else 1
    return -(-n_rows // step) * step


def padded_gram(matrix: Tiled, rows: Int[np.ndarray, " k"]) -> Float[np.ndarray, "n n"]:
    """The kernel on some rows, and on copies of the first up to their `factored_size`."""
    check_size("An exact Gaussian process", len(rows))
    size = factored_size(len(rows))
    return matrix.block(padded_rows(rows, size), out=aligned_empty((size, size), float))


class Covariance(NamedTuple):
    """A prior's covariance on some rows: a multiple of a kernel, plus random effects by name.

    Attributes:
        codes: Rows with one code share the value of that effect.
    """

    gram: Float[AnyArray, "n n"]
    amplitude: Float[AnyArray, ""]
    variances: Mapping[str, Float[AnyArray, ""]]
    codes: Mapping[str, Int[AnyArray, " n"]]

    @classmethod
    def of(
        cls,
        gram: Float[np.ndarray, "m m"],
        amplitude: float,
        variances: Mapping[str, float] | None = None,
        codes: Mapping[str, np.ndarray] | None = None,
    ) -> Self:
        """The same, padded if it is not yet. Only the effects with `codes` count."""
        size, variances, codes = factored_size(len(gram)), variances or {}, codes or {}
        return cls(
            gram if len(gram) == size else np.pad(gram, (0, size - len(gram))),
            np.float64(amplitude),
            {name: np.float64(variances[name]) for name in codes},
            {
                name: pad(np.unique(own, return_inverse=True)[1], size)
                for name, own in codes.items()
            },
        )

    def times(self, vector: Float[Array, " n"]) -> Float[Array, " n"]:
        """The `matrix` times a vector, without its memory."""
        found = self.amplitude * dot(self.gram, vector)
        for name, codes in self.codes.items():
            found += self.variances[name] * jax.ops.segment_sum(vector, codes, len(codes))[codes]
        return found

    def matrix(self) -> Float[Array, "n n"]:
        found = self.amplitude * self.gram
        for name, codes in self.codes.items():
            found += jnp.where(codes[:, None] == codes[None, :], self.variances[name], 0)
        return found


class GaussianProcess(Machine):
    """A machine whose kernel, times its `amplitude`, is the covariance of a prior.

    Attributes:
        noise: The variance of one row's noise, in the units of that covariance.
    """

    likelihood: ClassVar[Likelihood]
    noise: ClassVar[float] = 1.0

    @property
    @abc.abstractmethod
    def amplitude(self) -> AnyArray:
        """The prior's factor on the kernel: the inverse of the strength of regularisation."""

    @property
    def is_penalised(self) -> bool:
        """Whether the `amplitude` is finite, without which there is no posterior."""
        return True

    def observed(self, problem: Problem, mean: float | None = None) -> Observed:
        """A problem's targets, padded. A prior's `mean` stands in for any intercept."""
        y, weights = (pad(each, factored_size(len(each))).astype(float) for each in problem[1:])
        if self.intercept and mean is None and abs(share := np.average(y, weights=weights)) == 1:
            # One class alone has no finite intercept. Laplace's rule of succession gives its odds.
            mean = share * np.log(weights.sum() + 1)
        intercept = self.intercept and mean is None
        return Observed(self.likelihood, y, weights, np.float64(mean or 0), intercept)

    def precision(self, K: Array, weights: Array, values: Array, intercept: bool) -> Precision:
        """That of a fit with these values. It does not depend on the targets."""
        observed = Observed(self.likelihood, jnp.zeros_like(values), weights)
        return Precision.of(K, observed.roots(values), intercept)

    def gradient(self, by_amplitude: float) -> Self:
        """That in the hyperparameters, given the derivative in the `amplitude`."""
        return jax.device_get(_amplitude_back(self, np.float64(by_amplitude)))


@host_jit()
def _amplitude_back(machine: GaussianProcess, cotangent: Array) -> GaussianProcess:
    return jax.grad(lambda machine: cotangent * machine.amplitude)(machine)


def find_mode(
    covariance: Covariance,
    observed: Observed,
    guess: Coefficients | None = None,
    fully: bool = False,
) -> Coefficients | None:
    """What `posterior_mode` takes as `known`. That is None for normal noise, which needs no search.

    Args:
        guess: The mode of a similar problem.
        fully: Whether to go on until little more than rounding is left.
    """
    if isinstance(observed.likelihood, Normal):
        return None
    guess = guess or Coefficients(np.zeros(len(observed.y)), 0.0)
    guess, goal = guess._replace(intercept=np.float64(guess.intercept)), _FULLY if fully else _GOAL
    found, error = _truncated(covariance, observed, guess, np.float64(goal))
    return jax.device_get(
        found if float(error) <= _GOAL else _factored(covariance, observed, found)
    )


@host_jit()
def _truncated(
    covariance: Covariance, observed: Observed, guess: Coefficients, goal: float
) -> tuple[Coefficients, Array]:
    return truncated_newton(covariance.times, observed, guess, goal)


@host_jit()
def _factored(covariance: Covariance, observed: Observed, start: Coefficients) -> Coefficients:
    return factored_newton(covariance.matrix(), observed, start)[0]


def solve(covariance: Covariance, observed: Observed) -> Coefficients:
    """The mode under any likelihood, in NumPy."""
    return find_mode(covariance, observed) or jax.device_get(_solve_normal(covariance, observed))


@host_jit()
def _solve_normal(covariance: Covariance, observed: Observed) -> Coefficients:
    return Coefficients(*posterior_mode(covariance.matrix(), observed)[:2])


def owned_targets(n_machines: int, n_targets: int) -> list[slice]:
    """The targets of each machine: its own, or all of them if it is alone."""
    return slices(n_targets, n_targets // n_machines)


@dataclasses.dataclass(frozen=True)
class ExactModel:
    """An exact fit to `k` targets. A call factors its matrix again, since keeping that takes n².

    Its methods are those of `LocalModel`.
    """

    kernel: Kernel
    X: Float[np.ndarray, "n d"]
    coef: Float[np.ndarray, "n k"]
    intercept: Float[np.ndarray, " k"]

    def widened(self, width: int) -> Self:
        return dataclasses.replace(self, X=widened(self.X, width))

    def variances(
        self,
        machines: Sequence[GaussianProcess],
        weights: np.ndarray,
        X: np.ndarray,
        n_jobs: int | None,
    ) -> Float[np.ndarray, "t k"]:
        rows, found = np.flatnonzero(weights), np.empty((len(X), len(self.intercept)))
        centres = self.X[padded_rows(rows, factored_size(len(rows)))]
        with enough_memory(len(rows)):
            for machine, own, (precision, _, _) in self._factored(machines, weights):
                for span in slices(len(X), _NEW_ROWS):
                    new = pad(X[span], _NEW_ROWS, X[0])
                    part = np.asarray(_variances(machine, self.kernel, centres, precision, new))
                    found[span, own] = part[: span.stop - span.start, None]
        return found

    def left_out(
        self, machines: Sequence[GaussianProcess], weights: np.ndarray, n_jobs: int | None
    ) -> tuple[Float[np.ndarray, "n k"], Float[np.ndarray, "n k"]]:
        rows, (means, variances) = np.flatnonzero(weights), np.full((2, *self.coef.shape), np.nan)
        with enough_memory(len(rows)):
            for _, own, (precision, coef, values) in self._factored(machines, weights):
                found = np.asarray(_left_out_variances(precision))[:, None]
                means[rows, own] = (np.asarray(values) - np.asarray(coef) * found)[: len(rows)]
                variances[rows, own] = found[: len(rows)]
        return means, variances

    def _factored(
        self, machines: Sequence[GaussianProcess], weights: np.ndarray
    ) -> Iterator[tuple[GaussianProcess, slice, tuple[Precision, Array, Array]]]:
        """Each machine with its targets, and its precision, coefficients and values."""
        rows = np.flatnonzero(weights)
        gram = padded_gram(Tiled(self.kernel, self.X), rows)
        counts, coef = (pad(each[rows], len(gram)) for each in (weights, self.coef))
        for machine, own in zip(machines, owned_targets(len(machines), coef.shape[1]), strict=True):
            yield (
                machine,
                own,
                _refactored(machine, gram, counts, coef[:, own], self.intercept[own]),
            )


@host_jit()
def _refactored(
    machine: GaussianProcess, gram: Array, counts: Array, coef: Array, intercept: Array
) -> tuple[Precision, Array, Array]:
    values = dot(gram, coef) + intercept[None, :]
    found = machine.precision(machine.amplitude * gram, counts, values[:, 0], machine.intercept)
    return found, coef / machine.amplitude, values


@host_jit()
def _variances(
    machine: GaussianProcess, kernel: Kernel, centres: Array, precision: Precision, X: Array
) -> Array:
    old, new = (KernelMatrix.of(kernel, rows, central_row(centres)) for rows in (centres, X))
    cross, prior = (machine.amplitude * each for each in (old.dense(new), diagonal(kernel, X)))
    return nan_unless(precision.factor.is_accurate(), precision.variances(cross, prior))


@host_jit()
def _left_out_variances(precision: Precision) -> Array:
    return nan_unless(precision.factor.is_accurate(), precision.left_out_variances())
