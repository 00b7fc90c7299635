"""The support vector machines. Each states its dual problem, and inherits the rest."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import ClassVar

import numpy as np
from jaxtyping import Array, Float, PyTree

from jaxkern.kernels.base import Kernel
from jaxkern.kernels.domains import NON_NEGATIVE, POSITIVE
from jaxkern.machines.arguments import SHARE
from jaxkern.machines.dual_machine import DualMachine, box_size, zero_totals
from jaxkern.machines.machine import Fit, Hyperparameter
from jaxkern.machines.problems import Problem, TrainingSet
from jaxkern.machines.radius import radius_margin_bound
from jaxkern.machines.targets import spread
from jaxkern.operators.stored import Operator
from jaxkern.operators.tiled import Tiled
from jaxkern.solver.arrays import AnyArray, namespace, where_tasks
from jaxkern.solver.dual import Dual
from jaxkern.solver.host import Options
from jaxkern.solver.state import Solution, Status

# How often `NuMargin` solves again with a tighter tolerance, each time by at most a factor of 100.
_REFINEMENTS = 4
# Shares of the total weight at which `OneClass` samples rows. Multiples of the golden ratio cover
# sorted rows evenly, and do not alias with any period in their order.
_QUANTILES = (np.arange(1, 33) * (5**0.5 - 1) / 2 % 1).tolist()


class SoftMargin(DualMachine):
    """Minimises `½‖f‖² + C·Σ weight·max(0, 1 − y·f(x))` (Cortes and Vapnik, 1995)."""

    C: AnyArray
    hyperparameters: ClassVar = {"C": Hyperparameter(POSITIVE, tightness=1)}
    classifies: ClassVar[bool] = True

    def dual(self, y: Float[AnyArray, "*t n"], weights: Float[AnyArray, "*t n"]) -> Dual:
        xp, size = namespace(y), box_size(self.C, weights)
        lower, upper = xp.where(y > 0, 0, -size), xp.where(y > 0, size, 0)
        return Dual(y, lower, upper, zero_totals(y, int(self.intercept)))

    def starts(self, y: np.ndarray, weights: np.ndarray, variance: float) -> dict[str, float]:
        return {"C": 1 / (variance * weights.mean())}

    def unboundedness(self) -> str | None:
        cause = "this kernel cannot separate the classes, or only by a margin lost in rounding"
        return _without_solution(self.C, cause)

    def radius_margin(
        self,
        kernel: Kernel,
        data: TrainingSet,
        coef: Float[Array, " n"],
        values: Float[Array, " n"],
        centre: Float[Array, " n"],
    ) -> Float[Array, ""]:
        """A smooth bound on the leave-one-out error: a loss that needs no folds.

        It is pure, and its gradient with the solutions held fixed is the whole gradient. It scales
        like a share of the rows but is often above one, so descend its logarithm.

        Args:
            coef, values: Those of this machine's fit to `data`.
            centre: The `coef` of the ball around the rows, from `radius.enclosing_balls`.
        """
        around = centre if self.intercept else None
        return radius_margin_bound(kernel, data, self.C, coef, values, around)


class NuMargin(DualMachine):
    """The widest margin that leaves at most a share `nu` of the weight inside it.

    This is the nu-SVM of Schölkopf, Smola, Williamson and Bartlett (2000). Each class is a group.
    Their offsets are the intercept minus and plus the margin, by which the solution is divided, so
    the model is that of `SoftMargin` with `C = 1 / margin`.
    """

    nu: AnyArray
    hyperparameters: ClassVar = {"nu": Hyperparameter(SHARE, tightness=-1)}
    classifies: ClassVar[bool] = True

    def dual(self, y: Float[AnyArray, "*t n"], weights: Float[AnyArray, "*t n"]) -> Dual:
        xp, total = namespace(y), self.nu * weights.sum(axis=-1) / 2
        lower, upper = xp.where(y > 0, 0, -weights), xp.where(y > 0, weights, 0)
        return Dual(xp.zeros_like(y), lower, upper, xp.stack([total, -total], axis=-1), y < 0)

    def scale_and_intercept(self, offsets: Float[AnyArray, "*t g"]) -> tuple[AnyArray, AnyArray]:
        margin = _margin(offsets)
        factor = 1 / namespace(offsets).where(margin > 0, margin, 1)
        return factor, factor * offsets.mean(axis=-1)

    def solve(
        self, matrix: Operator, dual: Dual, start: np.ndarray, tol: np.ndarray, options: Options
    ) -> Solution:
        """Dividing by a narrow margin magnifies the violation, so the tolerance follows it down.

        If `nu` is too small for the overlap of the classes, there is no margin, and that ends
        with `Status.ROUNDING`. The violation that comes back is divided by the margin.
        """
        aim, going, rounds, stage = tol, np.ones(len(tol), bool), 0, options
        last: PyTree = None
        for _ in range(_REFINEMENTS + 1):
            found = super().solve(matrix, dual, start, np.where(going, aim, np.inf), stage)
            margin, rounds = _margin(found.offsets), rounds + found.rounds
            violation = np.where(
                margin > 0, found.violation / np.where(margin > 0, margin, 1), np.inf
            )
            refines = (violation > tol) & (found.status == Status.CONVERGED)
            status = np.where(refines, Status.ROUNDING, found.status)
            status = np.where(violation <= tol, Status.CONVERGED, status)
            found = found._replace(status=status, violation=violation, rounds=rounds)
            last = where_tasks(going, found, last)
            if not (going := going & refines).any():
                break
            start, aim = last.variables, np.maximum(tol * margin / 2, aim / 100)
            # A margin below the violation may be no margin at all.
            tolerate_stalls = options.tolerate_stalls and (violation[going] < 1).any()
            left = options.max_rounds - int(rounds[going].max())
            stage = dataclasses.replace(options, max_rounds=left, tolerate_stalls=tolerate_stalls)
        return last

    def starts(self, y: np.ndarray, weights: np.ndarray, variance: float) -> dict[str, float]:
        return {"nu": _largest_nu(y, weights) / 2}

    def check(self, problems: Sequence[Problem]) -> None:
        most = min(_largest_nu(problem.y, problem.weights) for problem in problems)
        if self.nu > most * (1 + 1e-12):
            raise ValueError(
                f"The specified nu is infeasible: it is {self.nu}, and the smallest class allows "
                f"at most {most:.6g}. Lower nu, or give that class more sample_weight."
            )

    def explain(self, status: Status, kernel: Kernel) -> str:
        if status is Status.ROUNDING:
            return (
                "As this kernel sees them, the classes overlap too much to leave a margin at this "
                "nu. Scale the features if they are not. Raise nu if they are."
            )
        return status.explanation


def _largest_nu(labels: np.ndarray, weights: Float[np.ndarray, " n"]) -> float:
    """The limit for every pair of classes: each class must hold a share `nu / 2` of the weight."""
    totals = np.bincount(np.unique(labels, return_inverse=True)[1], weights)
    return float(2 * totals.min() / (totals.min() + totals.max()))


def _margin(offsets: Float[AnyArray, "*t g"]) -> AnyArray:
    return (offsets[..., 1] - offsets[..., 0]) / 2


class Tube(DualMachine):
    """What the two regression machines share. A row has one variable for each side of the tube."""

    multiplicity: ClassVar[int] = 2

    def tolerance_scale(self, matrix: Tiled, problem: Problem) -> Float[np.ndarray, " t"]:
        # With a tolerance relative to the targets' spread, a search is the same in any units.
        return np.array(list(map(spread, problem.y, problem.weights)))


class EpsilonTube(Tube):
    """Minimises `½‖f‖² + C·Σ weight·max(0, |y − f(x)| − epsilon)` (Vapnik, 1995)."""

    C: AnyArray
    epsilon: AnyArray
    hyperparameters: ClassVar = {
        "C": Hyperparameter(POSITIVE, tightness=1, has_target_units=True),
        "epsilon": Hyperparameter(NON_NEGATIVE, has_target_units=True),
    }

    def dual(self, y: Float[AnyArray, "*t n"], weights: Float[AnyArray, "*t n"]) -> Dual:
        linear = _both(y - self.epsilon, y + self.epsilon)
        return Dual(linear, *_box(self.C, weights), zero_totals(y, int(self.intercept)))

    def starts(self, y: np.ndarray, weights: np.ndarray, variance: float) -> dict[str, float]:
        scale = float(spread(y, weights))
        return {"C": scale / (variance * weights.mean()), "epsilon": scale / 10}

    def unboundedness(self) -> str | None:
        cause = "no function of this kernel stays within epsilon of every target"
        return _without_solution(self.C, cause)


class NuTube(Tube):
    """As `EpsilonTube`, with the tube that leaves at most a share `nu` of the weight outside."""

    C: AnyArray
    nu: AnyArray
    hyperparameters: ClassVar = {
        "C": Hyperparameter(POSITIVE, tightness=1, has_target_units=True),
        "nu": Hyperparameter(SHARE),
    }

    def dual(self, y: Float[AnyArray, "*t n"], weights: Float[AnyArray, "*t n"]) -> Dual:
        total = self.C * self.nu * weights.sum(axis=-1, keepdims=True) / 2
        first = namespace(y).zeros(y.shape, bool)
        return Dual(_both(y, y), *_box(self.C, weights), _both(total, -total), _both(first, ~first))

    def scale_and_intercept(self, offsets: Float[AnyArray, "*t g"]) -> tuple[AnyArray, AnyArray]:
        # The offsets are the intercept plus and minus the tube's half-width.
        return super().scale_and_intercept(offsets / 2)

    def starts(self, y: np.ndarray, weights: np.ndarray, variance: float) -> dict[str, float]:
        return {"C": float(spread(y, weights)) / (variance * weights.mean()), "nu": 0.5}


def _box(C: AnyArray, weights: Float[AnyArray, "*t n"]) -> tuple[AnyArray, AnyArray]:
    size, zeros = box_size(C, weights), namespace(weights).zeros_like(weights)
    return _both(zeros, -size), _both(size, zeros)


def _both(first: AnyArray, second: AnyArray) -> AnyArray:
    return namespace(first).concatenate([first, second], axis=-1)


class OneClass(DualMachine):
    """Separates all but a share `nu` of the weight from the origin of the feature space.

    It is the machine of Schölkopf, Platt, Shawe-Taylor, Smola and Williamson (2001).
    """

    nu: AnyArray
    hyperparameters: ClassVar = {"nu": Hyperparameter(SHARE, tightness=-1)}

    def dual(self, y: Float[AnyArray, "*t n"], weights: Float[AnyArray, "*t n"]) -> Dual:
        zeros = namespace(weights).zeros_like(weights)
        return Dual(zeros, zeros, weights, self.nu * weights.sum(axis=-1, keepdims=True))

    def tolerance_scale(self, matrix: Tiled, problem: Problem) -> Float[np.ndarray, " t"]:
        each = zip(problem.rows, problem.weights, strict=True)
        return np.array([self.tolerance_unit(matrix.block, *one) for one in each])

    def tolerance_unit(
        self, gram: Callable[[AnyArray], AnyArray], rows: AnyArray, weights: AnyArray
    ) -> AnyArray:
        """The factor on `tol`, which would otherwise be met at once if the values hardly differ.

        They differ by at most the sum of the coefficients times the range of the kernel's values.
        That range is taken from the `gram` of a sample of the `rows`.
        """
        xp, totals = namespace(weights), weights.cumsum()
        sample = xp.searchsorted(totals, xp.asarray(_QUANTILES, totals.dtype) * totals[-1])
        entries = gram(rows[sample])
        extent = entries.max() - entries.min()
        extent = xp.where((extent > 0) & (extent < 1), extent, 1)
        return xp.minimum(self.nu * weights.sum() * extent, 1)

    def train(
        self,
        matrix: Tiled,
        problems: Sequence[Problem],
        options: Options,
        inits: Sequence[Fit] | None = None,
    ) -> list[Fit]:
        def lifted(fit: Fit) -> Fit:
            lift = float(inlier_lift(fit.values, fit.intercept, fit.coef < fit.state.dual.upper))
            return fit._replace(intercept=fit.intercept + lift, values=fit.values + lift)

        return list(map(lifted, super().train(matrix, problems, options, inits)))

    def starts(self, y: np.ndarray, weights: np.ndarray, variance: float) -> dict[str, float]:
        return {"nu": 0.5}


def inlier_lift(values: AnyArray, intercept: AnyArray, inliers: AnyArray) -> AnyArray:
    """What must be added to the intercept, at most about `tol`, to put the `inliers` inside.

    Free support vectors lie on the boundary. Left to rounding, half of them would be outliers,
    however small `nu` is.
    """
    xp = values.__array_namespace__()
    rounding = xp.finfo(values.dtype).eps ** 0.75 * abs(intercept)
    return rounding - xp.where(inliers, values, 0).min(initial=0)


def _without_solution(C: float, cause: str) -> str | None:
    message = (
        f"C=inf has no solution: {cause}, at least within float64's precision. Use a finite C, or "
        "scale the features if they are not."
    )
    return message if np.isinf(C) else None
