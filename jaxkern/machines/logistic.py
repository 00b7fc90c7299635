"""Kernel logistic regression, by Newton's method. Its evidence is Laplace's approximation."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import ClassVar, Self, TypeVar

import numpy as np
from jaxtyping import Float
from scipy.optimize import brentq
from scipy.sparse.linalg import LinearOperator, cg
from scipy.special import expit

from jaxkern.kernels.base import Kernel
from jaxkern.kernels.domains import POSITIVE
from jaxkern.machines.gaussian_process import (
    CholeskyFactor,
    GaussianProcess,
    HostPosterior,
    add_outer,
    enough_memory,
    times,
)
from jaxkern.machines.machine import Fit, Hyperparameter, summed
from jaxkern.machines.problems import Problem, on_same_rows
from jaxkern.operators.tiled import Tiled
from jaxkern.runtime.threads import in_threads, stop_if_cancelled
from jaxkern.solver.arrays import AnyArray
from jaxkern.solver.host import Options
from jaxkern.solver.state import Status

# The most Newton steps, and the most halvings in one backtracking line search.
_MOST_STEPS, _MOST_HALVINGS = 100, 30
# Newton's method stops once the squared Newton decrement is below this.
_DECREMENT = 1e-7
# Truncated Newton: conjugate gradients stop at this relative residual, or after this many products.
_FORCING, _MOST_PRODUCTS = 0.03, 100
# After this many truncated steps, the matrix counts as ill-conditioned, and each step factors it.
_TRUNCATED_STEPS = 30
# A floor on p·(1 − p), which keeps the leverages of confidently classified rows above rounding.
_LEAST_VARIANCE = 1e-10
# Log odds at which a probability is within 1e-13 of one.
_CERTAIN = 30

Result = TypeVar("Result")


class Logistic(GaussianProcess):
    """Minimises `‖f‖² / 2 + C·Σ weight·log(1 + exp(−y·f(x)))`.

    A target between −1 and +1 is the mean of such labels.
    """

    C: AnyArray
    hyperparameters: ClassVar = {"C": Hyperparameter(POSITIVE, tightness=1)}
    classifies: ClassVar[bool] = True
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

    @staticmethod
    def losses(y: np.ndarray, values: np.ndarray) -> np.ndarray:
        return ((1 + y) * np.logaddexp(0, -values) + (1 - y) * np.logaddexp(0, values)) / 2

    def posterior(
        self, A: Float[np.ndarray, "n n"], problem: Problem, init: np.ndarray | None = None
    ) -> HostPosterior:
        _, y, weights = problem

        def cost(coef: np.ndarray, values: np.ndarray) -> float:
            return coef @ values / 2 + weights @ self.losses(y, values)

        def precisions(values: np.ndarray) -> np.ndarray:
            return weights * np.maximum(expit(values) * expit(-values), _LEAST_VARIANCE)

        intercept = np.log((weights @ (1 + y)) / (weights @ (1 - y))) * self.intercept
        coef, values = np.zeros(len(y)), np.full(len(y), intercept)
        if init is not None:
            # The coefficients sum to zero, so the cost needs no term for the intercept.
            warm = times(A, init)
            offset = _best_intercept(warm, y, weights) if self.intercept else 0.0
            if cost(init, warm + offset) < cost(coef, values):
                coef, intercept, values = init, offset, warm + offset
        for count in range(_MOST_STEPS):
            stop_if_cancelled()
            neg_grad = weights * _residuals(y, values) - coef
            if count < _TRUNCATED_STEPS:
                move, shift = self._truncated(A, precisions(values), neg_grad)
            else:
                move, shift = CholeskyFactor(A, precisions(values), self.intercept).step(neg_grad)
            change, before = times(A, move) + shift, cost(coef, values)
            sizes = 0.5 ** np.arange(_MOST_HALVINGS)
            size = next(
                (t for t in sizes if cost(coef + t * move, values + t * change) < before), 0
            )
            coef, intercept = coef + size * move, intercept + size * shift
            values = values + size * change
            if not (size and neg_grad @ change > _DECREMENT):
                break
        factorize = partial(CholeskyFactor, A, precisions(values), self.intercept)
        return HostPosterior(factorize, coef, intercept, values)

    def _truncated(
        self, A: np.ndarray, precisions: np.ndarray, neg_grad: np.ndarray
    ) -> tuple[np.ndarray, float]:
        """An approximation to `CholeskyFactor.step`, by conjugate gradients."""
        root, total = np.sqrt(precisions), precisions.sum()

        def centred(vector: np.ndarray) -> np.ndarray:
            return vector - self.intercept * (root @ vector) / total * root

        def product(vector: np.ndarray) -> np.ndarray:
            return vector + centred(root * times(A, root * vector))

        target = centred(neg_grad / np.where(root > 0, root, 1))
        system = LinearOperator(A.shape, product, dtype=float)
        move = root * centred(cg(system, target, rtol=_FORCING, maxiter=_MOST_PRODUCTS)[0])
        return move, self.intercept * (neg_grad.sum() - precisions @ times(A, move)) / total

    def evidence(
        self, problem: Problem, found: HostPosterior, squares: float
    ) -> tuple[float, np.ndarray]:
        (_, y, weights), factor = problem, found.factor
        nats = (found.coef @ found.values + factor.log_determinant) / 2
        nats += weights @ self.losses(y, found.values)
        # The determinant also depends on the covariance by way of the mode.
        by_values = -factor.leverages() * np.tanh(found.values / 2) / 2
        return nats, factor.step(by_values)[0] - found.coef / 2

    def train(
        self,
        matrix: Tiled,
        problems: Sequence[Problem],
        options: Options,
        inits: Sequence[Fit] | None = None,
    ) -> list[Fit]:
        def one(A: np.ndarray, k: int) -> Fit:
            rows, y, weights = problems[k]
            real, coef = weights > 0, np.zeros(len(rows))
            try:
                found = self.posterior(A, problems[k], inits[k].state if inits else None)
                # Only a factorisation tells a minimum from the saddle of an indefinite kernel.
                found.factorize()
            except np.linalg.LinAlgError:
                return Fit(coef, 0.0, coef + np.nan, Status.NOT_FINITE, np.inf, np.inf, 1, coef)
            residuals = weights * _residuals(y, found.values) - found.coef
            violation = float(np.abs(residuals).max() / weights[real].max())
            status = Status.CONVERGED if violation <= options.tol else Status.ROUNDING
            solution = float(self.C) * found.coef, found.intercept, found.values
            return Fit(*solution, status, violation, 0.0, 1, found.coef)

        return self._for_each(one, matrix, problems, options.n_jobs)

    def pullback(
        self,
        matrix: Tiled,
        problems: Sequence[Problem],
        fits: Sequence[Fit],
        cotangents: Sequence[np.ndarray],
        options: Options,
    ) -> tuple[Kernel, Self]:
        def one(A: np.ndarray, k: int) -> tuple[Kernel, Self]:
            found = self.posterior(A, problems[k], fits[k].state)
            adjoint = found.factor.step(cotangents[k])[0]
            lower = add_outer(np.zeros(A.shape, order="F"), adjoint, found.coef)
            return self.covariance_back(matrix, problems[k].rows, lower, options.n_jobs)

        return summed(self._for_each(one, matrix, problems, options.n_jobs))

    def _for_each(
        self,
        function: Callable[[np.ndarray, int], Result],
        matrix: Tiled,
        problems: Sequence[Problem],
        n_jobs: int | None,
    ) -> list[Result]:
        """`function(covariance, position)` of each problem. Those on the same rows share one."""

        def on_rows(positions: list[int]) -> dict[int, Result]:
            A = self.covariance(matrix, problems[positions[0]].rows)
            found = in_threads(partial(function, A), positions, n_jobs)
            return dict(zip(positions, found, strict=True))

        with enough_memory(len(problems[0].rows)):
            parts = in_threads(on_rows, on_same_rows(problems, range(len(problems))), n_jobs)
        found = {k: result for part in parts for k, result in part.items()}
        return [found[k] for k in range(len(problems))]


def against_rest(labels: np.ndarray, n_classes: int) -> Float[np.ndarray, "n k"]:
    """The targets of each class against the rest. Two classes need only the second's."""
    return np.where(labels[:, None] == np.arange(n_classes == 2, n_classes), 1.0, -1.0)


def _residuals(y: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The share of labels that are +1 less its probability, which stays accurate in the tails."""
    return ((1 + y) * expit(-values) - (1 - y) * expit(values)) / 2


def _best_intercept(values: np.ndarray, y: np.ndarray, weights: np.ndarray) -> float:
    """The intercept with the least loss, or zero if there is none, as with only one class."""

    def neg_slope(intercept: float) -> float:
        return weights @ _residuals(y, values + intercept)

    low, high = -values.max() - _CERTAIN, -values.min() + _CERTAIN
    if not neg_slope(low) > 0 > neg_slope(high):
        return 0.0
    return brentq(neg_slope, low, high, xtol=1e-8, disp=False)
