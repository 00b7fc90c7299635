"""Kernel logistic regression: the mode of a Gaussian process with a Bernoulli likelihood."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import ClassVar, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxkern.gp.exact import Coefficients, Observed, posterior_mode
from jaxkern.gp.likelihoods import Bernoulli
from jaxkern.kernels.base import Kernel, Validity
from jaxkern.kernels.domains import POSITIVE
from jaxkern.kernels.validity import validity
from jaxkern.machines.gaussian_process import (
    Covariance,
    GaussianProcess,
    enough_memory,
    find_mode,
    padded_gram,
)
from jaxkern.machines.machine import Fit, Hyperparameter, summed
from jaxkern.machines.problems import Problem, on_same_rows
from jaxkern.operators.tiled import Tiled
from jaxkern.runtime.arrays import pad
from jaxkern.runtime.compiling import host_jit
from jaxkern.runtime.threads import in_threads
from jaxkern.solver.arrays import AnyArray
from jaxkern.solver.host import Options
from jaxkern.solver.state import Status

Result = TypeVar("Result")


class Logistic(GaussianProcess):
    """Minimises `‖f‖² / 2 + C·Σ weight·log(1 + exp(−y·f(x)))`.

    A target between −1 and +1 is the mean of such labels.
    """

    C: AnyArray
    hyperparameters: ClassVar = {"C": Hyperparameter(POSITIVE, tightness=1)}
    classifies: ClassVar[bool] = True
    likelihood: ClassVar = Bernoulli()
    # The variance of the logistic distribution.
    noise: ClassVar[float] = np.pi**2 / 3

    @property
    def amplitude(self) -> AnyArray:
        return self.C

    def starts(self, y: np.ndarray, weights: np.ndarray, variance: float) -> dict[str, float]:
        return {"C": 5 / (variance * weights.mean())}

    def explain(self, status: Status, kernel: Kernel) -> str:
        if status is Status.NOT_FINITE:
            return "The kernel matrix is indefinite. Use a PSD kernel, scale X, or lower C."
        return status.explanation

    def train(
        self,
        matrix: Tiled,
        problems: Sequence[Problem],
        options: Options,
        inits: Sequence[Fit] | None = None,
    ) -> list[Fit]:
        # Only a factorisation tells a minimum from the saddle of an indefinite kernel.
        doubtful = validity(matrix.kernel, matrix.X.shape[1]) is not Validity.PSD

        def one(covariance: Covariance, k: int) -> Fit:
            observed = self.observed(problems[k])
            mode = find_mode(covariance, observed, inits[k].state if inits else None, not inits)
            assert mode is not None
            values, violation = jax.device_get(_assess(covariance, observed, mode, doubtful))
            status = Status.CONVERGED if violation <= options.tol else Status.ROUNDING
            status = status if np.isfinite(violation) else Status.NOT_FINITE
            solution = float(self.C) * mode.coef, float(mode.intercept + observed.mean), values
            return Fit(*solution, status, float(violation), 0.0, 1, mode)

        return self._for_each(one, matrix, problems, options.n_jobs)

    def pullback(
        self,
        matrix: Tiled,
        problems: Sequence[Problem],
        fits: Sequence[Fit],
        cotangents: Sequence[np.ndarray],
        options: Options,
    ) -> tuple[Kernel, Self]:
        def one(covariance: Covariance, k: int) -> tuple[Kernel, Self]:
            observed, cotangent = (
                self.observed(problems[k]),
                pad(cotangents[k], len(covariance.gram)),
            )
            by_gram, by_amplitude = _values_back(covariance, observed, fits[k].state, cotangent)
            by_kernel = matrix.pullback_dense(problems[k].rows, np.asarray(by_gram), options.n_jobs)
            return by_kernel, self.gradient(by_amplitude)

        return summed(self._for_each(one, matrix, problems, options.n_jobs))

    def _for_each(
        self,
        function: Callable[[Covariance, int], Result],
        matrix: Tiled,
        problems: Sequence[Problem],
        n_jobs: int | None,
    ) -> list[Result]:
        """`function(covariance, position)` of each problem. Those on the same rows share one."""

        def on_rows(positions: list[int]) -> dict[int, Result]:
            covariance = Covariance.of(padded_gram(matrix, problems[positions[0]].rows), self.C)
            found = in_threads(partial(function, covariance), positions, n_jobs)
            return dict(zip(positions, found, strict=True))

        with enough_memory(len(problems[0].rows)):
            parts = in_threads(on_rows, on_same_rows(problems, range(len(problems))), n_jobs)
        found = {k: result for part in parts for k, result in part.items()}
        return [found[k] for k in range(len(problems))]


@host_jit(3)
def _assess(
    covariance: Covariance, observed: Observed, mode: Coefficients, factor: bool
) -> tuple[Array, Array]:
    """The values, and the violation of the optimality conditions. It is NaN if a `factor` fails."""
    values = observed.mean + mode.values(covariance.times)
    violation = jnp.abs(observed.slopes(values) - mode.coef).max() / observed.weights.max()
    if factor:
        violation += 0 * posterior_mode(covariance.matrix(), observed, mode).log_evidence
    return values, violation


@host_jit()
def _values_back(
    covariance: Covariance, observed: Observed, mode: Coefficients, cotangent: Array
) -> tuple[Array, Array]:
    """The gradient of `cotangent · values` in the kernel's values and the amplitude."""

    def total(gram: Array, amplitude: Array) -> Array:
        K = covariance._replace(gram=gram, amplitude=amplitude).matrix()
        return jnp.sum(cotangent * posterior_mode(K, observed, mode).values)

    return jax.grad(total, (0, 1))(covariance.gram, covariance.amplitude)


def against_rest(labels: np.ndarray, n_classes: int) -> Float[np.ndarray, "n k"]:
    """The targets of each class against the rest. Two classes need only the second's."""
    return np.where(labels[:, None] == np.arange(n_classes == 2, n_classes), 1.0, -1.0)
