"""Classification with a soft margin."""

from typing import Any, ClassVar

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxkern.compiling import bounded_jit
from jaxkern.kernels.base import Kernel
from jaxkern.kernels.domains import POSITIVE, Domain, nan_unless
from jaxkern.machines.arguments import hyperparameter, in_dtype, labelled_data, refuse_mesh
from jaxkern.machines.batch import Batch
from jaxkern.machines.dual_machine import DualMachine, box_size, zero_totals
from jaxkern.machines.fit import MAX_ITER, fit_dual
from jaxkern.machines.lowrank.loss import hinge
from jaxkern.machines.lowrank.pure import check_price, fit_low_rank
from jaxkern.machines.model import Model
from jaxkern.machines.radius import Ball, ball_data, radius_margin_bound
from jaxkern.solver.arrays import namespace
from jaxkern.solver.dual import Dual
from jaxkern.solver.status import counts


class SoftMargin(DualMachine):
    """Minimises `½‖f‖² + C·Σ weight·max(0, 1 − y·f(x))`."""

    C: Any
    intercept: bool = eqx.field(static=True, default=True)
    domains: ClassVar[dict[str, Domain]] = {"C": POSITIVE}
    classifies: ClassVar[bool] = True

    def dual(self, y: Float[Array, "*t n"], weights: Float[Array, "*t n"]) -> Dual:
        xp, size = namespace(y), box_size(self.C, weights)
        lower, upper = xp.where(y > 0, 0, -size), xp.where(y > 0, size, 0)
        return Dual(y, lower, upper, zero_totals(y, int(self.intercept)))

    def starts(self, y: np.ndarray, weights: np.ndarray, variance: float) -> dict[str, float]:
        return {"C": 1 / (variance * weights.mean())}

    def radius_margin(
        self,
        kernel: Kernel,
        batch: Batch,
        coef: Float[Array, " n"],
        values: Float[Array, " n"],
        centre: Float[Array, " n"],
    ) -> Float[Array, ""]:
        """A smooth bound on the leave-one-out error: a loss that needs no folds.

        It is pure, and its gradient with the solutions held fixed is the whole gradient. It scales
        like a share of the rows but is often above one, so descend its logarithm.

        Args:
            coef, values: Those of this machine's fit to the batch.
            centre: The `coef` of the batch's ball, from `radius.enclosing_balls`.
        """
        around = centre if self.intercept else None
        return radius_margin_bound(kernel, batch, self.C, coef, values, around)


def fit_svc(
    kernel: Kernel,
    X: ArrayLike,
    y: ArrayLike,
    C: Any = 1.0,
    weights: ArrayLike | None = None,
    tol: Any = 1e-3,
    init: Model | ArrayLike | None = None,
    max_iter: Any = MAX_ITER,
    intercept: bool = True,
    n_landmarks: int | None = None,
    mesh: Any = None,
    solver: str = "auto",
) -> Model:
    """Fit a classifier to labels −1 and +1. It is differentiable in the kernel, X, C and weights.

    Args:
        C: Infinity asks for a hard margin. If there is none, the model is not `converged`.
        weights: Each row's factor on `C`. A whole number equals that many copies of the row.
        tol: The largest violation of the optimality conditions that is accepted, as in LIBSVM.
        init: A model fitted on the same rows, or its `coef`, to start from.
        max_iter: The most rounds, each on one working set. Check the model's `status`.
        mesh: A JAX mesh with one axis, among whose devices the rows are split.
        intercept: Whether the model has one.
        n_landmarks: Fits a low-rank model, whose `X` and `coef` are those of this many rows.
        solver: "projected_gradient" runs that method alone, without SMO and ADMM to speed it up.

    >>> import jaxkern as jk
    >>> model = jk.fit_svc(jk.Linear(), [[-1.0], [1.0]], [-1, 1], C=0.25)
    >>> model([[0.5]]).tolist(), bool(model.converged)
    ([0.25], True)
    """
    machine = SoftMargin(hyperparameter("C", C, POSITIVE, infinite=True), bool(intercept))
    kernel, batch = labelled_data(kernel, X, y, weights, intercept)
    if n_landmarks is not None:
        refuse_mesh(mesh)
        loss = hinge(in_dtype(check_price(machine.C), batch.X), batch.y, batch.weights)
        return fit_low_rank(
            kernel, X, batch, loss, n_landmarks, tol, max_iter, init, intercept, True
        )
    columns = getattr(X, "columns", None)
    return fit_dual(machine, kernel, batch, tol, max_iter, init, columns, mesh, solver)


def radius_margin(
    kernel: Kernel,
    X: ArrayLike,
    y: ArrayLike,
    C: Any = 1.0,
    weights: ArrayLike | None = None,
    tol: Any = 1e-3,
) -> Float[Array, ""]:
    """A bound on the leave-one-out error of `fit_svc`, or NaN if a fit fails.

    It is `4·(R² + 1/C)·(‖f‖² + 2·C·Σ slack) / n`, where `R` is the radius of the smallest ball
    that holds the rows in feature space. It is differentiable in the kernel, X and C.

    >>> import jaxkern as jk
    >>> round(float(jk.radius_margin(jk.Linear(), [[-1.0], [1.0]], [-1, 1], C=np.inf)), 2)
    2.0
    """
    machine = SoftMargin(hyperparameter("C", C, POSITIVE, infinite=True))
    kernel, batch = labelled_data(kernel, X, y, weights)
    machine, tol = in_dtype((machine, hyperparameter("tol", tol, POSITIVE)), batch.X)
    return _radius_margin(machine, kernel, batch, tol)


@bounded_jit()
def _radius_margin(machine: SoftMargin, kernel: Kernel, batch: Batch, tol: Array) -> Array:
    model = fit_dual(machine, kernel, batch, tol, MAX_ITER, None)
    squares, unit = ball_data(kernel, batch)
    ball = fit_dual(Ball(), kernel, batch._replace(y=squares), tol * unit, MAX_ITER, None)
    exact = counts(model.status, model.violation) & counts(ball.status, ball.violation, unit)
    solutions = model.coef, model(batch.X), ball.coef
    return nan_unless(exact, _bound(solutions, machine, kernel, batch))


@jax.custom_jvp
def _bound(solutions: tuple, machine: SoftMargin, kernel: Kernel, batch: Batch) -> Array:
    return machine.radius_margin(kernel, batch, *solutions)


@_bound.defjvp
def _bound_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    # By the envelope theorem the solutions' own change adds nothing to the first derivative, which
    # so needs no linear solve. Higher derivatives differentiate this rule in the solutions too.
    def held(machine: SoftMargin, kernel: Kernel, batch: Batch) -> Array:
        return machine.radius_margin(kernel, batch, *primals[0])

    return jax.jvp(held, primals[1:], tangents[1:])
