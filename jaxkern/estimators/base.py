"""What the estimators share: a kernel argument, and the steps from data to a fitted model."""

import abc
import copy
import warnings
from collections.abc import Callable
from typing import Any, Self

import jax
import numpy as np
import scipy.sparse
from jax.sharding import Mesh
from sklearn.base import BaseEstimator, is_classifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import Tags
from sklearn.utils.validation import check_array, check_is_fitted

from jaxkern.estimators.expansion import Expansion, KernelModel
from jaxkern.estimators.finite import locate_not_finite
from jaxkern.estimators.given import uses_given
from jaxkern.estimators.inputs import (
    Training,
    checked_rows,
    checked_targets,
    checked_weights,
    count_rows,
    decode,
    encode,
    gram_function,
    is_callable,
    is_low_rank,
    is_precomputed,
    start_fit,
)
from jaxkern.kernels.base import Kernel, with_parameters
from jaxkern.kernels.parameters import parameters
from jaxkern.kernels.sparse_input import dense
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
from jaxkern.tuning.space import KERNEL

# Values of machines that a prediction holds at once.
_VALUES = 2**23
LONG_SECONDS = 300
# On two CPU cores. An entry costs in proportion to its features, plus 40 for the kernel's profile.
_ENTRIES_PER_SECOND, _AT_FEATURES, _PROFILE = 2e9, 20, 40
_FLOPS = 5e10
# At C = 1, a fit makes 4 to 10 passes over rows × support vectors.
_PASSES, _SUPPORT_SHARE = 7, 0.5


class SlowFitWarning(UserWarning):
    """An exact fit is expected to take more than five minutes."""


class KernelEstimator(BaseEstimator):
    """An estimator with a `kernel` argument. Its fitted state is NumPy and float64.

    Attributes:
        kernel_: The kernel with every length set, or else "precomputed" or the user's callable. A
            fit sets it last.
    """

    kernel: Any
    kernel_: Any

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The constructor's arguments, and with `deep` the kernel's as `kernel__<name>`."""
        found = super().get_params(deep)
        if deep and isinstance(self.kernel, Kernel):
            found |= {KERNEL + name: value for name, value in parameters(self.kernel).items()}
        return found

    def set_params(self, **params: Any) -> Self:
        """Set arguments. Kernels are immutable, so `kernel__<name>` replaces the kernel."""
        inner = [name for name in params if name.startswith(KERNEL)]
        kernel = self._chosen(params.get("kernel", self.kernel)) if inner else None
        if isinstance(kernel, Kernel):
            values = {name.removeprefix(KERNEL): params.pop(name) for name in inner}
            params["kernel"] = with_parameters(kernel, values)
        elif isinstance(kernel, str):
            raise ValueError(
                f"{inner[0]} needs a kernel object such as jaxkern.Gaussian(). "
                f"The kernel {kernel!r} takes gamma, degree and coef0."
            )
        return super().set_params(**params)

    def _chosen(self, kernel: Any) -> Any:
        """The kernel that this value of the argument stands for."""
        return kernel

    def fitted_kernel(self) -> Any:
        """`kernel_`, as an `Expansion` takes it."""
        check_is_fitted(self)
        return gram_function(self, self.kernel_) if is_callable(self.kernel_) else self.kernel_

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "kernel_")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise, tags.input_tags.sparse = is_precomputed(self.kernel), True
        return tags


class MachineEstimator(KernelEstimator, KernelModel):
    """An estimator that fits a `Machine` to each of its problems, and predicts by an `Expansion`.

    A subclass writes `fit` from the steps in this module. A search calls `_machine`, `_options` and
    `_training` as `fit` does.
    """

    n_jobs: int | None
    status_: Status
    X_fit_: Any
    dual_coef_: Any
    intercept_: np.ndarray
    landmarks_: Any
    landmark_coef_: np.ndarray
    landmark_indices_: np.ndarray

    @abc.abstractmethod
    def _machine(self) -> Machine:
        """The exact machine, with its hyperparameters checked."""

    @property
    def has_landmarks(self) -> bool:
        """Whether its last fit was of low rank, whatever `n_landmarks` has become since."""
        return "landmarks_" in vars(self)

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
        coef, names = dense(fitted.coef), getattr(self, "feature_names_in_", None)
        single = 0 if coef.shape[1] == 1 else slice(None)
        worst = {"violation": "violation_", "gap": "gap_", "rounds": "n_iter_"}
        fields: dict[str, Any] = {
            "X": dense(fitted.centres),
            "coef": coef[:, single],
            "intercept": np.asarray(fitted.intercept[single]),
            "status": np.asarray(self.status_, np.int32),
            "support": np.ones(len(coef), bool),
            "columns": None if names is None else tuple(names),
        } | {field: np.asarray(np.max(getattr(self, name, 0))) for field, name in worst.items()}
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

    def _training(self, X: Any, y: Any, sample_weight: Any) -> Training:
        """The checked data, and the problems that it poses."""
        data, machine = start_fit(self, X), self._machine()
        if getattr(self, "fit_intercept", machine.intercept) != machine.intercept:
            raise TypeError("_machine must pass intercept=self.fit_intercept to its machine.")
        y = checked_targets(self, y, count_rows(data))
        weights = checked_weights(sample_weight, len(y))
        y, problems = self._problems(y, weights)
        kernel, points = encode(self, X, data, weights, machine.intercept)
        training = Training(Tiled(kernel, points, mesh_of(self)), y, weights, problems, data)
        _warn_if_slow(self, machine, training)
        return training

    def _problems(self, y: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, list[Problem]]:
        """The targets as numbers, and the problems to solve: by default one per column of `y`."""
        y = check_array(y, ensure_2d=False, dtype=np.float64, input_name="y")
        rows = np.flatnonzero(weights)
        return y, [Problem(rows, each[rows], weights[rows]) for each in y.reshape(len(y), -1).T]

    def _values(self, X: Any, then: Callable[[np.ndarray], Any] = np.asarray) -> np.ndarray:
        """The value of each fitted machine on each of a user's rows, or what `then` makes of them.

        It is given some rows at a time, since many classes have thousands of values for each row.
        """
        expansion, X = self.expansion(), checked_rows(self, X)
        n_rows, step = count_rows(X), max(256, _VALUES // len(expansion.intercept))
        parts = [X] if n_rows <= step else (X[k : k + step] for k in range(0, n_rows, step))
        values = (
            expansion(part, self.n_jobs, mesh_of(self), k * step) for k, part in enumerate(parts)
        )
        return joined(list(map(then, values)))

    def __getstate__(self) -> dict[str, Any]:
        """A mesh names the devices of one process, so a pickled estimator has none."""
        return {name: None if name == "mesh" else v for name, v in super().__getstate__().items()}

    def __sklearn_clone__(self) -> Self:
        """A mesh cannot be copied, so a clone shares it."""
        twin = BaseEstimator.__sklearn_clone__(copy.copy(self))
        return twin.set_params(**{n: v for n, v in self.get_params(False).items() if n == "mesh"})


def mesh_of(estimator: Any) -> Mesh | None:
    return checked_mesh(getattr(estimator, "mesh", None))


def with_landmarks(estimator: Any, machine: Machine, y: np.ndarray, weights: np.ndarray) -> Machine:
    """The machine, in its low-rank form on some of these rows if there is an `n_landmarks`."""
    if not is_low_rank(estimator):
        return machine
    # An exact fit does not wait for this import.
    from jaxkern.machines.nystrom.machine import on_landmarks

    refuse_mesh(mesh_of(estimator))
    targets, count = y.reshape(len(y), -1)[:, 0], estimator.n_landmarks
    return on_landmarks(machine, choose_landmarks(targets, weights, count, machine.classifies))


def check_fits(machine: Machine, training: Training, options: Options, fits: list[Fit]) -> None:
    """Raise if a fit has no result, and warn if one has not converged."""
    status = max(fit.status for fit in fits)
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
    warnings.warn(message, ConvergenceWarning, stacklevel=3)


def store_rows(estimator: Any, training: Training, fits: list[Fit], shape: tuple[int, ...]) -> None:
    """Set the attributes of a fit that has a coefficient for every row."""
    rows, coef = training.problems[0].rows, np.column_stack([fit.coef for fit in fits])
    estimator.dual_coef_ = np.zeros(shape)
    estimator.dual_coef_.reshape(len(training.y), -1)[rows] = coef[: len(rows)]
    estimator.X_fit_ = training.data if is_precomputed(estimator.kernel) else training.data.copy()
    if uses_given(estimator.kernel):
        estimator.X_fit_ = np.empty((0, 0))


def store_landmarks(estimator: Any, machine: Any, training: Training, fits: list[Fit]) -> None:
    """Set the attributes of a low-rank fit."""
    data, chosen = training.data, machine.landmarks
    estimator.landmark_indices_ = chosen
    estimator.landmarks_ = data[chosen] if scipy.sparse.issparse(data) else Rows(data)[chosen]
    if is_precomputed(estimator.kernel):
        estimator.landmarks_ = np.empty((0, 0))
    estimator.landmark_coef_ = np.column_stack([fit.coef for fit in fits])
    estimator.intercept_ = np.array([fit.intercept for fit in fits])
    estimator.gap_, estimator.violation_ = np.transpose([(f.gap, f.violation) for f in fits]).copy()
    estimator.n_iter_ = max(fit.rounds for fit in fits)


def finish_fit(estimator: Any, training: Training, fits: list[Fit]) -> None:
    """Set the attributes that every fit has. With them the estimator counts as fitted."""
    estimator.status_ = max(fit.status for fit in fits)
    estimator.fit_status_ = int(estimator.status_ is not Status.CONVERGED)
    estimator.shape_fit_ = getattr(training.data, "shape", (len(training.X),))
    estimator.kernel_ = decode(estimator, training.kernel)


def svm_seconds(sizes: Any, n_features: int) -> float:
    """About how long exact SVMs take on problems with these numbers of rows."""
    return _PASSES * _SUPPORT_SHARE * np.sum(np.square(sizes, dtype=float)) / _rate(n_features)


def _rate(n_features: int) -> float:
    """Kernel values per second."""
    return _ENTRIES_PER_SECOND * (_AT_FEATURES + _PROFILE) / (n_features + _PROFILE)


def _warn_if_slow(estimator: Any, machine: Machine, training: Training) -> None:
    """Name `n_landmarks` before an exact fit whose sizes promise a very long one."""
    if getattr(estimator, "n_landmarks", 0) is not None:
        return
    sizes = np.array([len(problem.rows) for problem in training.problems], float)
    if isinstance(machine, DualMachine):
        minutes = svm_seconds(sizes, training.X.shape[1]) / 60
    else:
        minutes = (sizes[0] ** 3 / 3 / _FLOPS + sizes[0] ** 2 / _rate(training.X.shape[1])) / 60
    if minutes > LONG_SECONDS / 60:
        time = f"{minutes:.0f} minutes" if minutes < 120 else f"{minutes / 60:,.0f} hours"
        warnings.warn(
            f"An exact fit on {len(training.X):,} rows may take about {time} on two CPU cores. "
            f"{type(estimator).__name__}(n_landmarks=1000) fits a low-rank model, in time "
            "proportional to the rows.",
            SlowFitWarning,
            stacklevel=4,
        )
