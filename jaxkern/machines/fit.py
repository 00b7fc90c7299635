"""The pure functions that fit a machine, which work under `jit`, `vmap` and every derivative."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh
from jaxtyping import Array, ArrayLike, Float, PyTree

from jaxkern.kernels.base import Kernel
from jaxkern.kernels.domains import NON_NEGATIVE, POSITIVE, nan_unless
from jaxkern.kernels.parameters import whole_number
from jaxkern.kernels.points import as_floats
from jaxkern.machines.arguments import (
    SHARE,
    accelerates,
    checked_max_iter,
    class_data,
    concrete,
    frame_columns,
    hyperparameter,
    in_dtype,
    labelled_data,
    refuse_mesh,
    training_data,
)
from jaxkern.machines.dual_machine import DualMachine, WarmStart
from jaxkern.machines.duals import EpsilonTube, OneClass, SoftMargin, inlier_lift
from jaxkern.machines.model import Model
from jaxkern.machines.nystrom.landmarks import check_finite_C
from jaxkern.machines.nystrom.loss import hinge, squares, tube
from jaxkern.machines.nystrom.pure import fit_low_rank
from jaxkern.machines.problems import TrainingSet
from jaxkern.machines.radius import Ball, ball_data
from jaxkern.machines.ridge import Ridge, assess
from jaxkern.machines.targets import tolerance_unit
from jaxkern.operators.matrix import KernelMatrix
from jaxkern.operators.mesh import automatically, checked_mesh, everywhere, kernel_matrix
from jaxkern.runtime.compiling import bounded_jit
from jaxkern.solver import pure
from jaxkern.solver.derivative import moving
from jaxkern.solver.dual import per_row, per_variable
from jaxkern.solver.state import counts

MAX_ITER = 20_000

# What a solve starts from: an earlier solution, or coefficients.
Start: TypeAlias = WarmStart | Array | None


@bounded_jit()
def _tolerance_unit(y: Array, weights: Array) -> Array:
    return jax.vmap(tolerance_unit, (1, None))(y.reshape(len(y), -1), weights).min()


@bounded_jit()
def _one_class_unit(machine: OneClass, kernel: Kernel, data: TrainingSet) -> Array:
    machine, kernel, (X, _, weights) = lax.stop_gradient((machine, kernel, data))
    return machine.tolerance_unit(lambda rows: KernelMatrix.of(kernel, rows).dense(), X, weights)


def _check_low_rank(data: TrainingSet, mesh: Mesh | None) -> None:
    refuse_mesh(mesh)
    if data.y.ndim > 1:
        raise ValueError("n_landmarks takes one target. Fit each column of y by itself.")


def fit_svc(
    kernel: Kernel,
    X: ArrayLike,
    y: ArrayLike,
    C: Any = 1.0,
    weights: ArrayLike | None = None,
    tol: ArrayLike = 1e-3,
    init: Model | ArrayLike | None = None,
    max_iter: ArrayLike = MAX_ITER,
    intercept: bool = True,
    n_landmarks: int | None = None,
    mesh: Mesh | None = None,
    solver: str = "auto",
) -> Model:
    """Fit a classifier to labels −1 and +1. It is differentiable in the kernel, X, C and weights.

    Args:
        y: With a column for each of several labels, the model has as many.
        C: Infinity asks for a hard margin. If there is none, the model is not `converged`.
        weights: Each row's factor on `C`. A whole number equals that many copies of the row.
        tol: The largest violation of the optimality conditions that is accepted, as in LIBSVM.
        init: A model fitted on the same rows, or its `coef`, to start from.
        max_iter: The most rounds, each on one working set. Check the model's `status`.
        mesh: A JAX mesh with one axis, among whose devices the rows are split.
        intercept: Whether the model has one.
        n_landmarks: Fits a low-rank model, whose `X` and `coef` are those of this many rows.
        solver: "projected_gradient" runs that method alone, without SMO and ADMM to speed it up.

    Examples:
        >>> import jaxkern as jk
        >>> model = jk.fit_svc(jk.Linear(), [[-1.0], [1.0]], [-1, 1], C=0.25)
        >>> model([[0.5]]).tolist(), bool(model.converged)
        ([0.25], True)
    """
    machine = SoftMargin(hyperparameter("C", C, POSITIVE, infinite=True), intercept=bool(intercept))
    kernel, data = labelled_data(kernel, X, y, weights, intercept)
    if n_landmarks is not None:
        _check_low_rank(data, mesh)
        loss = hinge(in_dtype(check_finite_C(machine.C), data.X), data.y, data.weights)
        return fit_low_rank(
            kernel, X, data, loss, n_landmarks, tol, max_iter, init, intercept, True
        )
    return fit_dual(machine, kernel, data, tol, max_iter, init, frame_columns(X), mesh, solver)


def fit_multiclass(
    kernel: Kernel,
    X: ArrayLike,
    y: ArrayLike,
    n_classes: int,
    C: Any = 1.0,
    weights: ArrayLike | None = None,
    tol: ArrayLike = 1e-3,
    init: Model | ArrayLike | None = None,
    max_iter: ArrayLike = MAX_ITER,
    intercept: bool = True,
    solver: str = "auto",
) -> Model:
    """Fit each class against the rest. The model gives a column for each, and the largest wins.

    It is differentiable in the kernel, X, C and weights. The other arguments are as for `fit_svc`.

    Args:
        y: Each row's class, from 0 to `n_classes` − 1.
        n_classes: It sets the model's shape, so under `jit` it is static. A class may have no rows.

    Examples:
        >>> import jaxkern as jk
        >>> model = jk.fit_multiclass(jk.Gaussian(1.0), [[0.0], [3.0], [6.0]], [0, 1, 2], 3)
        >>> model([[2.5], [7.0]]).argmax(axis=1).tolist()
        [1, 2]
    """
    if concrete(n_classes) is None:
        raise TypeError("n_classes must be static. Bind it with functools.partial, outside jit.")
    n_classes = whole_number("n_classes", np.asarray(n_classes)[()], least=2, most=100_000)
    machine = SoftMargin(hyperparameter("C", C, POSITIVE, infinite=True), intercept=bool(intercept))
    kernel, data = class_data(kernel, X, y, n_classes, weights, intercept)
    return fit_dual(machine, kernel, data, tol, max_iter, init, frame_columns(X), None, solver)


def fit_svr(
    kernel: Kernel,
    X: ArrayLike,
    y: ArrayLike,
    C: Any = 1.0,
    epsilon: Any = 0.1,
    weights: ArrayLike | None = None,
    tol: ArrayLike = 1e-3,
    init: Model | ArrayLike | None = None,
    max_iter: ArrayLike = MAX_ITER,
    intercept: bool = True,
    n_landmarks: int | None = None,
    mesh: Mesh | None = None,
    solver: str = "auto",
) -> Model:
    """Fit a regression that ignores errors up to `epsilon`. The rest is as for `fit_svc`.

    It is differentiable in the kernel, X, y, C, epsilon and the weights. `tol` is in the units of
    `y`, and follows a robust spread of `y` where that is below 1 or above 1000. `y` may have a
    column for each of several targets.

    Examples:
        >>> import jaxkern as jk
        >>> model = jk.fit_svr(jk.Linear(), [[0.0], [4.0]], [0.0, 4.0], epsilon=1.0)
        >>> round(float(model([[4.0]])[0]), 2)
        3.0
    """
    machine = EpsilonTube(
        hyperparameter("C", C, POSITIVE, infinite=True),
        hyperparameter("epsilon", epsilon, NON_NEGATIVE),
        intercept=bool(intercept),
    )
    kernel, data = training_data(kernel, X, y, weights, intercept)
    tol = in_dtype(hyperparameter("tol", tol, POSITIVE), data.X)
    tol = tol * _tolerance_unit(data.y, data.weights)
    if n_landmarks is not None:
        _check_low_rank(data, mesh)
        C, epsilon = in_dtype((check_finite_C(machine.C), machine.epsilon), data.X)
        loss = tube(C, epsilon, data.y, data.weights)
        return fit_low_rank(kernel, X, data, loss, n_landmarks, tol, max_iter, init, intercept)
    return fit_dual(machine, kernel, data, tol, max_iter, init, frame_columns(X), mesh, solver)


def fit_one_class(
    kernel: Kernel,
    X: ArrayLike,
    nu: Any = 0.5,
    weights: ArrayLike | None = None,
    tol: ArrayLike = 1e-3,
    init: Model | ArrayLike | None = None,
    max_iter: ArrayLike = MAX_ITER,
    mesh: Mesh | None = None,
    solver: str = "auto",
) -> Model:
    """Fit a function that is negative on at most a share `nu` of the rows, and far from them.

    It is differentiable in the kernel, X, nu and the weights. `tol` shrinks where the values can
    differ by less than one, as for `OneClassSVM`. The rest is as for `fit_svc`.

    Examples:
        >>> import jaxkern as jk
        >>> model = jk.fit_one_class(jk.Gaussian(1.0), [[0.0], [0.5], [1.0]], nu=0.1)
        >>> (model([[0.4], [3.0]]) >= 0).tolist()
        [True, False]
    """
    machine = OneClass(hyperparameter("nu", nu, SHARE))
    kernel, data = training_data(kernel, X, None, weights)
    machine, tol = in_dtype((machine, hyperparameter("tol", tol, POSITIVE)), data.X)
    tol *= _one_class_unit(machine, kernel, data)
    model = fit_dual(machine, kernel, data, tol, max_iter, init, frame_columns(X), mesh, solver)
    values = model.warm.solution.outputs + model.intercept
    lift = lax.stop_gradient(inlier_lift(values, model.intercept, model.coef < data.weights))
    return eqx.tree_at(lambda model: model.intercept, model, model.intercept + lift)


def fit_ridge(
    kernel: Kernel,
    X: ArrayLike,
    y: ArrayLike,
    alpha: Any = 1.0,
    weights: ArrayLike | None = None,
    n_landmarks: int | None = None,
) -> Model:
    """Fit by penalised least squares. It is differentiable in the kernel, X, y, alpha and weights.

    As in scikit-learn there is no intercept: centre `y`, or add a constant to the kernel.
    `n_landmarks`, and a `y` of several columns, are as for `fit_svc`.

    Examples:
        >>> import jaxkern as jk
        >>> round(float(jk.fit_ridge(jk.Linear(), [[1.0]], [4.0], alpha=1.0)([[1.0]])[0]), 4)
        2.0
    """
    machine = Ridge(hyperparameter("alpha", alpha, NON_NEGATIVE))
    kernel, data = training_data(kernel, X, y, weights, intercept=False)
    if n_landmarks is not None:
        _check_low_rank(data, None)
        loss = squares(machine.alpha, data.y, data.weights)
        return fit_low_rank(kernel, X, data, loss, n_landmarks)
    return _fit_ridge(machine, kernel, data, frame_columns(X))


@bounded_jit(3)
def _fit_ridge(machine: Ridge, kernel: Kernel, data: TrainingSet, columns: tuple | None) -> Model:
    if data.y.ndim > 1:
        return _by_column(lambda own, _: _fit_ridge(machine, kernel, own, columns), kernel, data)
    machine = in_dtype(machine, data.X)
    matrix, support = KernelMatrix.of(kernel, data.X), jnp.ones(len(data.y), bool)
    coef = machine.coefficients(matrix, data)
    checked = lax.stop_gradient((machine.alpha, data, coef, matrix.times(coef, support)))
    violation, status = assess(*checked)
    zero = jnp.zeros((), coef.dtype)
    return Model(
        kernel,
        data.X,
        coef,
        intercept=zero,
        status=status,
        violation=violation,
        gap=zero,
        rounds=jnp.int32(1),
        support=support,
        warm=None,
        columns=columns,
    ).nan_if_failed()


def radius_margin(
    kernel: Kernel,
    X: ArrayLike,
    y: ArrayLike,
    C: Any = 1.0,
    weights: ArrayLike | None = None,
    tol: ArrayLike = 1e-3,
) -> Float[Array, ""]:
    """A bound on the leave-one-out error of `fit_svc`, or NaN if a fit fails.

    It is `4·(R² + 1/C)·(‖f‖² + 2·C·Σ slack) / n`, where `R` is the radius of the smallest ball
    that holds the rows in feature space. It is differentiable in the kernel, X and C.

    Examples:
        >>> import jaxkern as jk
        >>> round(float(jk.radius_margin(jk.Linear(), [[-1.0], [1.0]], [-1, 1], C=np.inf)), 2)
        2.0
    """
    machine = SoftMargin(hyperparameter("C", C, POSITIVE, infinite=True))
    kernel, data = labelled_data(kernel, X, y, weights)
    if data.y.ndim > 1:
        raise ValueError(f"y must have one label for each row, but has shape {data.y.shape}.")
    machine, tol = in_dtype((machine, hyperparameter("tol", tol, POSITIVE)), data.X)
    return _radius_margin(machine, kernel, data, tol)


@bounded_jit()
def _radius_margin(machine: SoftMargin, kernel: Kernel, data: TrainingSet, tol: Array) -> Array:
    model = fit_dual(machine, kernel, data, tol, MAX_ITER, None)
    squares, unit = ball_data(kernel, data)
    ball = fit_dual(Ball(), kernel, data._replace(y=squares), tol * unit, MAX_ITER, None)
    exact = counts(model.status, model.violation) & counts(ball.status, ball.violation, unit)
    solutions = model.coef, model(data.X), ball.coef
    return nan_unless(exact, _bound(solutions, machine, kernel, data))


@jax.custom_jvp
def _bound(solutions: tuple, machine: SoftMargin, kernel: Kernel, data: TrainingSet) -> Array:
    return machine.radius_margin(kernel, data, *solutions)


@_bound.defjvp
def _bound_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    # By the envelope theorem the solutions' own change adds nothing to the first derivative, which
    # so needs no linear solve. Higher derivatives differentiate this rule in the solutions too.
    def held(machine: SoftMargin, kernel: Kernel, data: TrainingSet) -> Array:
        return machine.radius_margin(kernel, data, *primals[0])

    return jax.jvp(held, primals[1:], tangents[1:])


def fit_dual(
    machine: DualMachine,
    kernel: Kernel,
    data: TrainingSet,
    tol: ArrayLike,
    max_iter: ArrayLike,
    init: Model | ArrayLike | None,
    columns: tuple | None = None,
    mesh: Mesh | None = None,
    solver: str = "auto",
) -> Model:
    """Solve the machine's problem on checked data. `columns` are from `frame_columns`."""
    tol = hyperparameter("tol", tol, POSITIVE)
    max_iter = checked_max_iter(max_iter)
    start = init.warm if isinstance(init, Model) else None if init is None else as_floats(init)
    static = columns, checked_mesh(mesh), accelerates(solver)
    return _fit_dual(*static, machine, kernel, data, tol, max_iter, start)


@bounded_jit(0, 1, 2)
def _fit_dual(
    columns: tuple | None, mesh: Mesh | None, accelerate: bool, *arguments: PyTree
) -> Model:
    return automatically(mesh, partial(_solve, columns, mesh, accelerate), *arguments)


def _by_column(
    fit: Callable[[TrainingSet, Start], Model],
    kernel: Kernel,
    data: TrainingSet,
    init: Start = None,
) -> Model:
    """One model of the fits to each column of the targets, which share their kernel values."""

    def one(y: Array, start: Start) -> Model:
        shared: dict[str, Any] = {"kernel": None, "X": None}
        return dataclasses.replace(fit(data._replace(y=y), start), **shared)

    start = init.T if isinstance(init, jax.Array) else init
    if any(leaf.shape[:1] != data.y.shape[1:] for leaf in jax.tree.leaves(start)):
        raise ValueError(
            f"init must come from a fit to the same {data.y.shape[1]} classes or targets."
        )
    each = jax.vmap(one)(data.y.T, start)
    worst = {name: getattr(each, name).max() for name in ("status", "violation", "gap", "rounds")}
    shared = {"kernel": kernel, "X": data.X, "support": each.support.any(axis=0)}
    return dataclasses.replace(each, coef=each.coef.T, **shared, **worst)


def _solve(
    columns: tuple | None,
    mesh: Mesh | None,
    accelerate: bool,
    machine: DualMachine,
    kernel: Kernel,
    data: TrainingSet,
    tol: Array,
    max_iter: Array,
    init: Start,
) -> Model:
    X, y, weights = data
    if y.ndim > 1:

        def one(own: TrainingSet, start: Start) -> Model:
            return _solve(columns, mesh, accelerate, machine, kernel, own, tol, max_iter, start)

        if mesh is not None:
            raise ValueError("mesh takes one target. Fit each column of y by itself.")
        return _by_column(one, kernel, data, init)
    machine, tol = in_dtype((machine, tol), X)
    init = jax.tree.map(lambda x: x.astype(X.dtype) if eqx.is_inexact_array(x) else x, init)
    dual = machine.dual(*everywhere((y, weights), mesh))
    if isinstance(init, jax.Array) and init.shape == y.shape:
        # Of a row's variables, the one whose box has the coefficient's sign takes it.
        init = per_variable(init, len(dual)).clip(dual.lower, dual.upper)
    given = init.widths if isinstance(init, WarmStart) else init
    if given is not None and given.shape != dual.linear.shape:
        raise ValueError(
            f"init must come from the same machine on the same {len(X)} rows, with "
            f"{len(dual)} variables, but has shape {given.shape}."
        )
    start = init.start(dual) if isinstance(init, WarmStart) else init
    start = 0 * dual.linear if start is None else start
    matrix = kernel_matrix(kernel, X, mesh)
    solution = pure.solve(matrix, dual, start, tol, jnp.int32(max_iter), accelerate)
    factor, intercept = machine.scale_and_intercept(solution.offsets)
    return Model(
        kernel,
        X,
        factor * per_row(solution.variables, len(X)),
        intercept,
        solution.status,
        solution.violation,
        solution.gap,
        solution.rounds,
        per_row(moving(dual, solution.variables), len(X)),
        lax.stop_gradient(WarmStart(solution, dual)),
        machine.classifies,
        columns,
        mesh,
    ).nan_if_failed()
