"""The machines on landmarks, for the estimators and the tuner."""

import abc
import dataclasses
import itertools
from collections.abc import Callable
from typing import ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import cho_solve
from jaxtyping import Array, Float

from jaxkern.kernels.base import Kernel
from jaxkern.machines.duals import EpsilonTube, SoftMargin
from jaxkern.machines.machine import Fit, Machine, PrimalMachine
from jaxkern.machines.nystrom.host import LandmarkMatrix, Newton
from jaxkern.machines.nystrom.landmarks import check_finite_C
from jaxkern.machines.nystrom.loss import Pieces, RowLoss, hinge, squares, tube
from jaxkern.machines.nystrom.newton import Goal, hessian_factor
from jaxkern.machines.problems import Problem, Rows, TrainingSet
from jaxkern.machines.ridge import Ridge
from jaxkern.machines.targets import spread
from jaxkern.operators.tiles import RowSource
from jaxkern.runtime.compiling import host_jit
from jaxkern.solver.arrays import AnyArray
from jaxkern.solver.host import Options
from jaxkern.solver.state import Status


class Primal(NamedTuple):
    """A solution, and the width of the Huber zone at which it was found."""

    point: Float[np.ndarray, " m+1"]
    width: np.float64


class LowRank(PrimalMachine):
    """A machine whose model is an expansion over landmarks. A fit's `coef` are theirs.

    Attributes:
        tuning_tol: The least `tol` while tuning. A looser fit takes fewer steps, and tunes as well.
    """

    tuning_tol: ClassVar[float] = 0.2

    @abc.abstractmethod
    def loss(self, y: AnyArray, weights: AnyArray) -> RowLoss:
        """The objective for these targets. It gets NumPy or JAX arrays."""

    @abc.abstractmethod
    def goal(self, y: np.ndarray, weights: np.ndarray, tol: float) -> Goal:
        """What `tol` means for these targets."""

    def data(self, problem: Problem, X: RowSource) -> TrainingSet:
        rows = Rows(X, problem.rows)
        return TrainingSet(rows, problem.y, problem.weights)

    def train_one(
        self, kernel: Kernel, data: TrainingSet, options: Options, init: Fit | None = None
    ) -> Fit:
        newton = Newton(self.matrix(kernel, data), self.intercept, options)
        return self.train_with(newton, data, init)

    def train_with(self, newton: Newton, data: TrainingSet, init: Fit | None = None) -> Fit:
        """As `train_one`, with a solver that may have served other targets on the same rows."""
        y, weights = np.asarray(data.y), np.asarray(data.weights)
        goal = self.goal(y, weights, newton.options.tol)
        guess = None if init is None else init.state.point
        end = newton.minimize(self.loss(y, weights), goal, guess)
        coef, state = (
            newton.matrix.coefficients(end.point),
            Primal(end.point, np.float64(goal.last)),
        )
        figures = float(end.violation), float(end.gap), int(end.steps)
        return Fit(coef, float(end.point[-1]), end.values, Status(int(end.status)), *figures, state)

    def explain(self, status: Status, kernel: Kernel) -> str:
        if status is Status.NOT_FINITE:
            return (
                f"The kernel {kernel!r} is not PSD on the landmarks, or the fit overflowed. "
                "n_landmarks needs a PSD kernel, such as Gaussian(), and scaled features."
            )
        return status.explanation

    def matrix(self, kernel: Kernel, data: TrainingSet) -> LandmarkMatrix:
        assert self.landmarks is not None
        X = data.X if isinstance(data.X, Rows) else Rows(np.asarray(data.X))
        return LandmarkMatrix(kernel, X, Rows(X.table)[self.landmarks])

    def pullback_one(
        self, kernel: Kernel, data: TrainingSet, fit: Fit, cotangent: Float[np.ndarray, " n"]
    ) -> tuple[Kernel, Self]:
        """Implicit differentiation: with each row held to its piece, the fit is a linear solve.

        Its adjoint takes one Hessian, and the rest is one pass over the rows.
        """
        (point, width), values = fit.state, fit.values
        y, weights = np.asarray(data.y), np.asarray(data.weights)
        matrix, loss = self.matrix(kernel, data), self.loss(y, weights)
        pieces = loss.pieces(values, width)
        zone, total = np.flatnonzero(pieces.zone), cotangent.sum()
        free = np.bool_(self.intercept and len(zone))
        direct = jax.tree.map(np.zeros_like, self._numbers())
        if self.intercept and not free:
            by_values, direct = _centring_back(self._numbers(), y, weights, values, width, total)
            cotangent = cotangent + np.asarray(by_values)
        wanted = np.flatnonzero(cotangent)
        target = matrix.total(wanted, cotangent[wanted])
        target[-1] *= free
        summed = matrix.curvature(zone, loss.size[zone] / width)
        adjoint = np.asarray(_solve(summed, float(loss.penalty), free, target))
        duals = loss.duals(values, width, pieces)
        active, response = np.flatnonzero(pieces.zone | (duals != 0)), np.zeros(len(y))
        if len(active):
            response[active] = matrix.values(active)(adjoint)
        coef, dual = fit.coef, matrix.coefficients(adjoint)
        by_kernel = matrix.pullback(
            np.column_stack([cotangent - pieces.zone * loss.size / width * response, duals]),
            np.column_stack([-loss.penalty * dual, 0 * dual]),
            np.column_stack([coef, dual]),
            float(-loss.penalty * matrix.jitter * (dual @ coef)),
        )
        overlap = adjoint[:-1] @ point[:-1]
        found = _loss_back(self._numbers(), y, weights, values, width, pieces, response, overlap)
        return by_kernel, jax.tree.map(np.add, found, direct)

    def _numbers(self) -> Self:
        """This machine with only the leaves that have a gradient."""
        return dataclasses.replace(self, landmarks=None)


class LowRankMargin(LowRank):
    """`SoftMargin` on landmarks."""

    C: AnyArray
    hyperparameters: ClassVar = SoftMargin.hyperparameters
    classifies: ClassVar[bool] = True

    def loss(self, y: AnyArray, weights: AnyArray) -> RowLoss:
        return hinge(self.C, y, weights)

    def goal(self, y: np.ndarray, weights: np.ndarray, tol: float) -> Goal:
        return Goal.kinked(y, weights, tol)

    def starts(self, y: np.ndarray, weights: np.ndarray, variance: float) -> dict[str, float]:
        return SoftMargin(self.C).starts(y, weights, variance)


class LowRankTube(LowRank):
    """`EpsilonTube` on landmarks."""

    C: AnyArray
    epsilon: AnyArray
    hyperparameters: ClassVar = EpsilonTube.hyperparameters
    # A zone far wider than the residuals would tune C for another loss than the final fit's.
    tuning_tol: ClassVar[float] = 0.05

    def loss(self, y: AnyArray, weights: AnyArray) -> RowLoss:
        return tube(self.C, self.epsilon, y, weights)

    def goal(self, y: np.ndarray, weights: np.ndarray, tol: float) -> Goal:
        return Goal.kinked(y, weights, tol * float(spread(y, weights)))

    def starts(self, y: np.ndarray, weights: np.ndarray, variance: float) -> dict[str, float]:
        return EpsilonTube(self.C, self.epsilon).starts(y, weights, variance)


class LowRankRidge(LowRank):
    """`Ridge` on landmarks."""

    alpha: AnyArray
    intercept: bool = eqx.field(static=True, default=False, kw_only=True)
    hyperparameters: ClassVar = Ridge.hyperparameters

    def loss(self, y: AnyArray, weights: AnyArray) -> RowLoss:
        return squares(self.alpha, y, weights)

    def goal(self, y: np.ndarray, weights: np.ndarray, tol: float) -> Goal:
        return Goal.quadratic(y)

    def starts(self, y: np.ndarray, weights: np.ndarray, variance: float) -> dict[str, float]:
        return Ridge(self.alpha).starts(y, weights, variance)

    def train_each(
        self,
        kernel: Kernel,
        X: RowSource,
        problems: list[Problem],
        alphas: list[AnyArray],
        options: Options,
    ) -> list[Fit]:
        """Fit targets on the same rows, with one Hessian. There is one alpha, or one for each."""
        sets = [self.data(problem, X) for problem in problems]
        with jax.enable_x64(True):
            newton = Newton(self.matrix(kernel, sets[0]), self.intercept, options)
            return [
                dataclasses.replace(self, alpha=alpha).train_with(newton, data)
                for alpha, data in zip(itertools.cycle(alphas), sets)
            ]


def on_landmarks(machine: Machine, landmarks: np.ndarray) -> LowRank:
    """The low-rank form of an exact machine."""
    kinds: dict[type, Callable[..., LowRank]] = {
        SoftMargin: LowRankMargin,
        EpsilonTube: LowRankTube,
        Ridge: LowRankRidge,
    }
    if type(machine) not in kinds:
        raise ValueError(f"{type(machine).__name__} has no low-rank form. Leave n_landmarks out.")
    fields = {name: getattr(machine, name) for name in (*machine.hyperparameters, "intercept")}
    if "C" in fields:
        check_finite_C(fields["C"])
    return kinds[type(machine)](**fields, landmarks=landmarks)


@host_jit()
def _solve(summed: Array, penalty: Array, free: Array, target: Array) -> Array:
    spare = jnp.trace(summed) / len(summed) + penalty
    return cho_solve((hessian_factor(summed, penalty, free, spare)[0], True), target)


@host_jit()
def _loss_back(
    machine: LowRank,
    y: Array,
    weights: Array,
    values: Array,
    width: Array,
    pieces: Pieces,
    response: Array,
    overlap: Array,
) -> LowRank:
    def total(machine: LowRank) -> Array:
        loss = machine.loss(y, weights)
        return jnp.sum(response * loss.duals(values, width, pieces)) - loss.penalty * overlap

    return jax.grad(total)(machine)


@host_jit()
def _centring_back(
    machine: LowRank, y: Array, weights: Array, values: Array, width: Array, cotangent: Array
) -> tuple[Array, LowRank]:
    def total(values: Array, machine: LowRank) -> Array:
        return cotangent * machine.loss(y, weights).centring(values, width)

    return jax.grad(total, argnums=(0, 1))(values, machine)
