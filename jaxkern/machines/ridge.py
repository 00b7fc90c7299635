"""Kernel ridge regression, which is one linear system: `(W·K + alpha·I)·coef = W·y`.

`K` is the Gram matrix and `W` the diagonal matrix of weights. With `S = √W`, the symmetric
`S·K·S + alpha·I` is what is factored. It is stored, so memory grows with the square of the rows.
"""

from collections.abc import Callable
from typing import ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import cho_solve
from jaxtyping import Array, Float

from jaxkern.gp.cholesky import lower_factor
from jaxkern.gp.exact import Observed, posterior_mode
from jaxkern.gp.likelihoods import Normal
from jaxkern.kernels.base import Kernel
from jaxkern.kernels.domains import NON_NEGATIVE
from jaxkern.machines.gaussian_process import GaussianProcess, check_size, enough_memory
from jaxkern.machines.machine import Fit, Hyperparameter, PrimalMachine
from jaxkern.machines.problems import TrainingSet
from jaxkern.operators.matrix import KernelMatrix
from jaxkern.runtime.compiling import host_jit
from jaxkern.solver.arrays import AnyArray
from jaxkern.solver.host import Options
from jaxkern.solver.state import Status


class Ridge(PrimalMachine, GaussianProcess):
    """Minimises `alpha·‖f‖² + Σ weight·(y − f(x))²`. `y` may have several columns."""

    alpha: AnyArray
    intercept: bool = eqx.field(static=True, default=False, kw_only=True)
    hyperparameters: ClassVar = {"alpha": Hyperparameter(NON_NEGATIVE, tightness=-1)}
    likelihood: ClassVar = Normal(np.float64(1))

    def train_one(
        self, kernel: Kernel, data: TrainingSet, options: Options, init: Fit | None = None
    ) -> Fit:
        with enough_memory(int(np.count_nonzero(data.weights))):
            coef, values, violation, status = jax.device_get(_train(self, kernel, data))
        return Fit(coef, 0.0, values, Status(int(status)), float(violation), 0.0, 1, None)

    def pullback_one(
        self, kernel: Kernel, data: TrainingSet, fit: Fit, cotangent: Float[np.ndarray, " n"]
    ) -> tuple[Kernel, Self]:
        with enough_memory(int(np.count_nonzero(data.weights))):
            return jax.device_get(values_back(Ridge.values, kernel, self, data, cotangent))

    def starts(self, y: np.ndarray, weights: np.ndarray, variance: float) -> dict[str, float]:
        return {"alpha": variance * weights.mean() / 10}

    @property
    def amplitude(self) -> AnyArray:
        return 1 / self.alpha

    @property
    def is_penalised(self) -> bool:
        return bool(self.alpha > 0)

    def explain(self, status: Status, kernel: Kernel) -> str:
        if status is Status.ROUNDING:
            return "The linear system is singular to rounding. Scale the features, or raise alpha."
        return status.explanation

    def coefficients(self, matrix: KernelMatrix, data: TrainingSet) -> Float[Array, " n"]:
        """The solution. Its derivatives reuse the factor, and hold at a weight of zero too."""
        _, y, weights = data
        real, everywhere = weights > 0, jnp.ones(len(y), bool)
        shift = jnp.where(real | (self.alpha > 0), self.alpha, 1)
        machine, fixed, known, damping = lax.stop_gradient((self, matrix, weights, shift))
        root = jnp.sqrt(jnp.where(real, known, 1))
        inverse = _solver(machine.system(fixed, known))

        def solve(_: Callable, target: Array) -> Array:
            idle = jnp.where(real, 0, target / damping)
            target = target / root - root * fixed.times(idle, idle != 0)
            return jnp.where(real, root * inverse(jnp.where(real, target, 0)), idle)

        def solve_transposed(_: Callable, target: Array) -> Array:
            found = inverse(jnp.where(real, root * target, 0))
            idle = (target - fixed.times(root * found, real, wanted=~real)) / damping
            return jnp.where(real, found / root, idle)

        def times(coef: Array) -> Array:
            return weights * matrix.times(coef, everywhere) + shift * coef

        return lax.custom_linear_solve(times, weights * y, solve, solve_transposed)

    def values(self, kernel: Kernel, data: TrainingSet) -> Float[Array, " n"]:
        """The fit's value on each row. It is pure and differentiable."""
        matrix = KernelMatrix.of(kernel, data.X)
        return matrix.times(self.coefficients(matrix, data), data.weights > 0)

    def system(self, matrix: KernelMatrix, weights: Float[Array, " n"]) -> Float[Array, "n n"]:
        """`S·K·S + alpha·I`, in which a row without weight is one of the identity."""
        check_size("Kernel ridge", len(weights))
        root = _root(weights)
        shift = jnp.diag(jnp.where(weights > 0, self.alpha, 1).astype(weights.dtype))
        return root[:, None] * matrix.dense() * root[None, :] + shift

    def leave_one_out(self, kernel: Kernel, data: TrainingSet) -> Float[Array, " n"]:
        """Each row's value under the fit to all other rows, from one inverse and without a refit.

        It is pure and differentiable. It needs a positive `alpha`, and a PSD kernel.
        """
        X, y, weights = data
        check_size("Kernel ridge", len(y))
        observed = Observed(Normal(self.alpha), y, weights)
        return posterior_mode(KernelMatrix.of(kernel, X).dense(), observed).left_out()[0]


def _root(weights: Float[Array, " n"]) -> Float[Array, " n"]:
    return jnp.where(weights > 0, jnp.sqrt(jnp.where(weights > 0, weights, 1)), 0)


def _solver(system: Float[Array, "n n"]) -> Callable[[Array], Array]:
    """Solves by Cholesky, or by least squares if the matrix is indefinite or singular."""
    factor = lower_factor(system)
    # A pivot at the level of rounding is a zero that happened to come out positive.
    noise = len(system) * jnp.finfo(system.dtype).eps * jnp.diagonal(system)
    failed = ~(jnp.diagonal(factor) ** 2 > noise).all() & jnp.isfinite(system).all()

    def solve(target: Array) -> Array:
        def least_squares(carry: tuple[Array, Array]) -> tuple[Array, Array]:
            # Depending on the loop's state keeps the compiler from moving this out of the loop.
            inverse = jnp.linalg.pinv(jnp.where(carry[1], system, 0), hermitian=True)
            return jnp.matmul(inverse, target, precision="highest"), jnp.bool_(False)

        # Unlike a `cond`, a loop that is not entered costs nothing under `vmap`.
        first = cho_solve((factor, True), target)
        return lax.while_loop(lambda carry: carry[1], least_squares, (first, failed))[0]

    return solve


def assess(alpha: Array, data: TrainingSet, coef: Array, values: Array) -> tuple[Array, Array]:
    """The largest residual of the system, in the units of the targets, and the status."""
    weights = data.weights.reshape(-1, *[1] * (data.y.ndim - 1))
    size = jnp.abs(weights * data.y).max()
    residual = jnp.abs(weights * (data.y - values) - alpha * coef).max()
    violation = residual / weights.max()
    # Without a penalty the system may have no solution, and least squares is the answer.
    met = (residual <= 1e-3 * size) | (alpha == 0)
    status = jnp.where(met, Status.CONVERGED.value, Status.ROUNDING.value)
    finite = jnp.isfinite(values).all()
    return violation, jnp.where(finite, status, Status.NOT_FINITE.value).astype(jnp.int32)


@host_jit(0)
def values_back(
    values: Callable[..., Array],
    kernel: Kernel,
    machine: Ridge,
    data: TrainingSet,
    cotangent: Array,
) -> tuple[Kernel, Ridge]:
    """The gradient of `cotangent · values(machine, kernel, data)` in the kernel and the machine."""

    def total(both: tuple[Kernel, Ridge]) -> Array:
        return jnp.sum(cotangent * values(both[1], both[0], data))

    # Integer leaves, such as a user's index arrays, have no gradient.
    return eqx.filter_grad(total)((kernel, machine))


@host_jit()
def _train(machine: Ridge, kernel: Kernel, data: TrainingSet) -> tuple[Array, ...]:
    X, y, weights = data
    matrix, root = KernelMatrix.of(kernel, X), _root(weights).reshape(-1, *[1] * (y.ndim - 1))
    coef = root * _solver(machine.system(matrix, weights))(root * y)
    values = matrix.times(coef, weights > 0)
    return coef, values, *assess(machine.alpha, data, coef, values)
