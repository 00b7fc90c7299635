"""What the estimators of machines share: the steps from data to a fitted model."""

import abc
import copy
import warnings
from collections.abc import Callable
from typing import Any, Self, TypeVar

import jax
import numpy as np
import scipy.sparse
from jax.sharding import Mesh
from sklearn.base import BaseEstimator, is_classifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_array

from jaxkern.estimators.expansion import Expansion, KernelModel
from jaxkern.estimators.finite import locate_not_finite
from jaxkern.estimators.given import uses_given
from jaxkern.estimators.inputs import (
    KernelEstimator,
    Training,
    checked_rows,
    checked_targets,
    count_rows,
    decode,
    encode,
    is_callable,
    is_precomputed,
    start_fit,
)
from jaxkern.kernels.sparse_input import dense
from jaxkern.machines import cost
from jaxkern.machines.arguments import refuse_mesh
from jaxkern.machines.dual_machine import DualMachine
from jaxkern.machines.machine import Fit, Machine
from jaxkern.machines.model import Model, survives_float32
from jaxkern.machines.nystrom.landmarks import choose_landmarks
from jaxkern.machines.problems import Problem, Rows
from jaxkern.operators.mesh import checked_mesh
from jaxkern.operators.tiled import Tiled
from jaxkern.runtime.arrays import joined
from jaxkern.solver.host import Options
from jaxkern.solver.state import Status
from jaxkern.tables.weights import checked_weights

# The most decision values that a prediction holds at once.
_VALUES = 2**23

Estimator = TypeVar("Estimator", bound="MachineEstimator")


class SlowFitWarning(UserWarning):
    """An exact fit is expected to take more than five minutes."""


class MachineEstimator(KernelEstimator, KernelModel):
    """An estimator that fits a `Machine` to each of its problems, and predicts by an `Expansion`.

    A subclass says which `_machine` its arguments describe, and how to `_store` a solution. It may
    also pose other `_problems`, or `_solve` them in its own way.
    """

    # The value for a subclass that lacks the argument.
    mesh: Mesh | None = None
    status_: Status
    fit_status_: int
    shape_fit_: tuple[int, ...]
    X_fit_: Any
    dual_coef_: Any
    intercept_: np.ndarray
    gap_: np.ndarray
    violation_: np.ndarray
    n_iter_: int | np.ndarray
    landmarks_: Any
    landmark_coef_: np.ndarray
    landmark_indices_: np.ndarray

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit to the rows of `X`. A whole weight equals that many copies of its row."""
        return self._fit(checked_training(self, X, y, sample_weight))

    def _fit(self, training: Training, inits: list[Fit] | None = None) -> Self:
        machine = with_landmarks(self, training.machine, training.y, training.weights)
        fits = self._solve(machine, training, inits)
        _check_fits(machine, training, fits)
        self._store(machine, training, fits)
        return finish_fit(self, training, max(fit.status for fit in fits))

    def solves_locally(self, training: Training) -> bool:
        """Whether it would fit these data in cells, in time that is linear in the rows."""
        return False

    @abc.abstractmethod
    def _machine(self) -> Machine:
        """The exact machine, with its hyperparameters checked."""

    def expansion(self) -> Expansion:
        kernel = self.fitted_kernel()
        if not self.has_landmarks:
            return self._exact_expansion(kernel)
        coef = self.landmark_coef_.reshape(len(self.landmark_coef_), -1)
        return Expansion(kernel, self.landmarks_, coef, self.intercept_, self.landmark_indices_)

    @abc.abstractmethod
    def _exact_expansion(self, kernel: Any) -> Expansion:
        """That of a fit without landmarks."""

    @property
    def model_(self) -> Model:
        """The fitted function as a pure `Model`, which is differentiable in its rows and kernel.

        With two classes it is `decision_function`, and with more it has a column for each pair.
        If JAX is in float32 and that is too coarse for this model, an error says so.
        """
        fitted = self.expansion()
        if is_precomputed(fitted.kernel) or is_callable(fitted.kernel):
            raise AttributeError("model_ needs a kernel object or name, on rows of features.")
        coef, names = dense(fitted.coef), self.column_names
        single = 0 if coef.shape[1] == 1 else slice(None)
        # A machine that solves a linear system has none of these.
        worst = {"violation": "violation_", "gap": "gap_", "rounds": "n_iter_"}
        fields: dict[str, Any] = {
            "X": dense(fitted.centres),
            "coef": coef[:, single],
            "intercept": np.asarray(fitted.intercept[single]),
            "status": np.asarray(self.status_, np.int32),
            "support": np.ones(len(coef), bool),
            "columns": None if names is None else tuple(names),
        } | {field: np.asarray(np.max(vars(self).get(name, 0))) for field, name in worst.items()}
        model = Model(fitted.kernel, **fields, warm=None, classifies=is_classifier(self))
        if not (jax.config.read("jax_enable_x64") or survives_float32(model)):
            raise AttributeError(
                "This model was fitted in float64, and rounding to float32 would change its "
                "values. Scale the features, or use model_ under jax.enable_x64(True)."
            )
        return model

    def _options(self) -> Options:
        """How to solve."""
        return Options(n_jobs=self.n_jobs)

    def _solve(self, machine: Machine, training: Training, inits: list[Fit] | None) -> list[Fit]:
        """The fit of each problem."""
        return machine.train(training.matrix, training.problems, training.options, inits)

    @abc.abstractmethod
    def _store(self, machine: Machine, training: Training, fits: list[Fit]) -> None:
        """Set the attributes that describe the solution."""

    def _problems(self, y: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, list[Problem]]:
        """The targets as numbers, and the problems to solve: by default one per column of `y`."""
        y = check_array(y, ensure_2d=False, dtype=np.float64, input_name="y")
        rows = np.flatnonzero(weights)
        return y, [Problem(rows, each[rows], weights[rows]) for each in y.reshape(len(y), -1).T]

    def _values(self, X: Any, then: Callable[[np.ndarray], Any] = np.asarray) -> np.ndarray:
        """The value of each fitted machine on each of a user's rows, or what `then` makes of them.

        It is given some rows at a time, since many classes have thousands of values for each row.
        """
        expansion, X = self.function(), checked_rows(self, X)
        n_rows, step = count_rows(X), max(256, _VALUES // len(expansion.intercept))
        parts = [X] if n_rows <= step else (X[k : k + step] for k in range(0, n_rows, step))
        values = (
            expansion(part, self.n_jobs, checked_mesh(self.mesh), k * step)
            for k, part in enumerate(parts)
        )
        return joined(list(map(then, values)))

    def __getstate__(self) -> dict[str, Any]:
        """A mesh names the devices of one process, so a pickled estimator has none."""
        return {name: None if name == "mesh" else v for name, v in super().__getstate__().items()}

    def __sklearn_clone__(self) -> Self:
        """A mesh cannot be copied, so a clone shares it."""
        twin = BaseEstimator.__sklearn_clone__(copy.copy(self))
        return twin.set_params(**{n: v for n, v in self.get_params(False).items() if n == "mesh"})


def checked_training(estimator: MachineEstimator, X: Any, y: Any, sample_weight: Any) -> Training:
    """Forget an estimator's last fit, check its arguments and data, and pose its problems."""
    machine, options = estimator._machine(), estimator._options()
    data = start_fit(estimator, X)
    if vars(estimator).get("fit_intercept", machine.intercept) != machine.intercept:
        raise TypeError("_machine must pass intercept=self.fit_intercept to its machine.")
    y = checked_targets(estimator, y, count_rows(data))
    weights = checked_weights(sample_weight, len(y))
    y, problems = estimator._problems(y, weights)
    kernel, points = encode(estimator, X, data, weights, machine.intercept)
    matrix = Tiled(kernel, points, checked_mesh(estimator.mesh))
    training = Training(matrix, y, weights, problems, data, machine, options)
    if not estimator.solves_locally(training):
        _warn_if_slow(estimator, training)
    return training


def finish_fit(estimator: Estimator, training: Training, status: Status) -> Estimator:
    """Set the attributes that every fit has, of which `kernel_` marks it as fitted."""
    estimator.status_, estimator.fit_status_ = status, int(status is not Status.CONVERGED)
    # The rows of a callable kernel may be any sequence.
    estimator.shape_fit_ = getattr(training.data, "shape", (len(training.X),))
    estimator.kernel_ = decode(estimator, training.kernel)
    return estimator


def problems_for(estimator: MachineEstimator, y: np.ndarray, weights: np.ndarray) -> list[Problem]:
    """Those that an estimator poses for other targets of its training rows."""
    return estimator._problems(y, weights)[1]


def fit_warm(
    estimator: MachineEstimator,
    X: Any,
    y: Any,
    sample_weight: Any,
    starts: Callable[[list[Problem]], list[Fit] | None],
) -> None:
    """`fit`, from any `starts` for its problems. A subclass's own `fit` is called as it is."""
    if type(estimator).fit is MachineEstimator.fit and estimator.n_landmarks is None:
        training = checked_training(estimator, X, y, sample_weight)
        estimator._fit(training, starts(training.problems))
    elif sample_weight is None:
        estimator.fit(X, y)
    else:
        estimator.fit(X, y, sample_weight=sample_weight)


def with_landmarks(
    estimator: MachineEstimator, machine: Machine, y: np.ndarray, weights: np.ndarray
) -> Machine:
    """The machine, in its low-rank form on some of these rows if there is an `n_landmarks`."""
    if estimator.n_landmarks is None:
        return machine
    # An exact fit does not wait for this import.
    from jaxkern.machines.nystrom.machine import on_landmarks

    refuse_mesh(checked_mesh(estimator.mesh))
    targets, count = y.reshape(len(y), -1)[:, 0], estimator.n_landmarks
    return on_landmarks(machine, choose_landmarks(targets, weights, count, machine.classifies))


def _check_fits(machine: Machine, training: Training, fits: list[Fit]) -> None:
    """Raise if a fit has no result, and warn if one has not converged."""
    status, options = max(fit.status for fit in fits), training.options
    if status is Status.CONVERGED:
        return
    explanation = machine.explain(status, training.kernel)
    if status >= Status.NOT_FINITE:
        rows = np.flatnonzero(training.weights)
        columns = rows if machine.landmarks is None else machine.landmarks
        found = locate_not_finite(training.kernel, training.X, rows, columns)
        raise ValueError(found or explanation)
    stopped_by_user = status is Status.MAX_ITER and options.max_rounds != Options.max_rounds
    if (message := machine.unboundedness()) and not stopped_by_user:
        raise ValueError(message)
    worst = max(fit.violation for fit in fits)
    # On tiny values the solver aims below `tol`, and the two figures would say nothing.
    figures = f" (violation {worst:.3g}, tol {options.tol:.3g})" * bool(worst > options.tol)
    message = f"The fit did not converge{figures}. {explanation}"
    warnings.warn(message, ConvergenceWarning, stacklevel=4)


def store_rows(
    estimator: MachineEstimator, training: Training, fits: list[Fit], shape: tuple[int, ...]
) -> None:
    """Set the attributes of a fit that has a coefficient for every row."""
    rows, coef = training.problems[0].rows, np.column_stack([fit.coef for fit in fits])
    estimator.dual_coef_ = np.zeros(shape)
    estimator.dual_coef_.reshape(len(training.y), -1)[rows] = coef[: len(rows)]
    estimator.X_fit_ = training.data if is_precomputed(estimator.kernel) else training.data.copy()
    if uses_given(estimator.kernel):
        estimator.X_fit_ = np.empty((0, 0))


def store_landmarks(
    estimator: MachineEstimator, machine: Machine, training: Training, fits: list[Fit]
) -> None:
    """Set the attributes of a low-rank fit."""
    data, chosen = training.data, machine.landmarks
    assert chosen is not None
    estimator.landmark_indices_ = chosen
    estimator.landmarks_ = data[chosen] if scipy.sparse.issparse(data) else Rows(data)[chosen]
    if is_precomputed(estimator.kernel):
        estimator.landmarks_ = np.empty((0, 0))
    estimator.landmark_coef_ = np.column_stack([fit.coef for fit in fits])
    estimator.intercept_ = np.array([fit.intercept for fit in fits])
    estimator.gap_, estimator.violation_ = np.transpose([(f.gap, f.violation) for f in fits]).copy()
    estimator.n_iter_ = max(fit.rounds for fit in fits)


def _warn_if_slow(estimator: MachineEstimator, training: Training) -> None:
    """Name `n_landmarks` before an exact fit whose sizes promise a very long one."""
    if estimator.n_landmarks is not None or "n_landmarks" not in vars(estimator):
        return
    sizes, width = [len(problem.rows) for problem in training.problems], training.X.shape[1]
    if isinstance(training.machine, DualMachine):
        minutes = cost.svm_seconds(sizes, width) / 60
    else:
        minutes = (cost.cholesky_seconds(sizes[0]) + cost.gram_seconds(sizes[0] ** 2, width)) / 60
    if minutes > cost.LONG_SECONDS / 60:
        time = f"{minutes:.0f} minutes" if minutes < 120 else f"{minutes / 60:,.0f} hours"
        warnings.warn(
            f"An exact fit on {len(training.X):,} rows may take about {time} on two CPU cores. "
            f"{type(estimator).__name__}(n_landmarks=1000) fits a low-rank model, in time "
            "proportional to the rows.",
            SlowFitWarning,
            stacklevel=4,
        )
