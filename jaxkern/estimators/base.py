"""What every kernel estimator shares: its kernel arguments, its data, and its fits."""

import abc
import dataclasses
import numbers
import warnings
from typing import Any, Self

import jax
import numpy as np
from jaxtyping import Float
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from jaxkern.estimators.named_kernels import named_kernel
from jaxkern.kernels.algebra import bind_columns
from jaxkern.kernels.base import Kernel
from jaxkern.kernels.domains import POSITIVE, Mark, unmark
from jaxkern.kernels.initialize import initialize
from jaxkern.kernels.parameters import parameters, with_parameters
from jaxkern.kernels.validity import require_valid
from jaxkern.machines.arguments import hyperparameter
from jaxkern.machines.batch import Problem
from jaxkern.machines.machine import Machine, Trained
from jaxkern.machines.predict import predict
from jaxkern.solver.host import Options
from jaxkern.solver.status import Status
from jaxkern.solver.threads import in_threads
from jaxkern.tuning.setting import KERNEL


@dataclasses.dataclass(frozen=True)
class Training:
    """Checked training data, and the problems that the estimator makes of it.

    Attributes:
        kernel: With its columns bound and every length set.
        y: Numeric targets, or each row's class number.
        weights: The sample weights, without class weights.
    """

    kernel: Kernel
    X: Float[np.ndarray, "n d"]
    y: np.ndarray
    weights: Float[np.ndarray, " n"]
    problems: list[Problem]


class KernelEstimator(BaseEstimator, abc.ABC):
    """An estimator whose model is a kernel expansion. Its fitted state is NumPy and float64."""

    kernel: Any
    degree: Any
    gamma: Any
    coef0: Any
    tol: Any
    max_iter: Any
    verbose: Any
    n_jobs: int | None

    @abc.abstractmethod
    def _machine(self) -> Machine:
        """The machine, with its hyperparameters checked."""

    @abc.abstractmethod
    def _problems(self, y: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, list[Problem]]:
        """The targets as numbers, and the problems to solve."""

    @abc.abstractmethod
    def _store(self, training: Training, fits: list[Trained]) -> None:
        """Set the fitted attributes."""

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit to the rows of `X`. A whole weight equals that many copies of its row."""
        machine, options = self._machine(), self._options()
        training = self._training(X, y, sample_weight)

        def train(problem: Problem) -> Trained:
            return machine.train(training.kernel, problem.batch(training.X), options)

        fits = in_threads(train, training.problems, self.n_jobs)
        status = max(fit.status for fit in fits)
        if status >= Status.NOT_FINITE:
            raise ValueError(status.explanation)
        if status is not Status.CONVERGED:
            worst = max(fit.violation for fit in fits)
            message = f"The fit did not converge (violation {worst:.2g}, tol {options.tol:.2g}). "
            warnings.warn(message + status.explanation, ConvergenceWarning, stacklevel=2)
        self.kernel_, self.status_ = training.kernel, status
        self.fit_status_ = int(status is not Status.CONVERGED)
        self.shape_fit_ = training.X.shape
        self._store(training, fits)
        return self

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The constructor's arguments, and with `deep` the kernel's as `kernel__<name>`."""
        found = super().get_params(deep)
        if deep and isinstance(self.kernel, Kernel):
            found |= {KERNEL + name: value for name, value in parameters(self.kernel).items()}
        return found

    def set_params(self, **params: Any) -> Self:
        """Set arguments. Kernels are immutable, so `kernel__<name>` replaces the kernel."""
        kernel = params.get("kernel", self.kernel)
        inner = [name for name in params if name.startswith(KERNEL)]
        if inner and isinstance(kernel, Kernel):
            values = {name.removeprefix(KERNEL): params.pop(name) for name in inner}
            params["kernel"] = with_parameters(kernel, values)
        elif inner and isinstance(kernel, str):
            raise ValueError(
                f"{inner[0]} needs a kernel object such as jaxkern.Gaussian(). "
                f"The kernel {kernel!r} takes gamma, degree and coef0."
            )
        return super().set_params(**params)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "kernel_")

    def _marks(self) -> dict[str, Mark]:
        return {name: unmark(getattr(self, name))[1] for name in self._machine().domains}

    def _options(self) -> Options:
        options = Options(float(hyperparameter("tol", self.tol, POSITIVE)))
        if not isinstance(self.max_iter, numbers.Integral) or self.max_iter < -1:
            raise ValueError(f"max_iter must be -1 or a count, but it is {self.max_iter!r}.")
        if self.max_iter >= 0:
            options = dataclasses.replace(options, max_rounds=min(int(self.max_iter), 2**31 - 1))
        if self.verbose:
            options = dataclasses.replace(options, progress=_print_progress)
        return options

    def _training(self, X: Any, y: Any, sample_weight: Any) -> Training:
        # A failed fit must not leave an earlier model beside the new data's attributes.
        vars(self).pop("kernel_", None)
        X, y = validate_data(self, X, y, dtype=np.float64, order="C")
        weights = _checked_weights(sample_weight, len(X))
        y, problems = self._problems(y, weights)
        kernel = self.kernel
        if not isinstance(kernel, Kernel):
            kernel = named_kernel(kernel, self.gamma, self.degree, self.coef0, X, weights)
        kernel = bind_columns(kernel, getattr(self, "feature_names_in_", None))
        require_valid(kernel, X.shape[1])
        kernel.check_points(X)
        if any(value is None for value in parameters(kernel).values()) or _per_feature(kernel):
            whole = Problem(np.arange(len(X)), weights, weights).batch(X)
            with jax.enable_x64(True):
                kernel = initialize(kernel, whole.X, whole.weights)
        return Training(kernel, X, y, weights, problems)

    def _expansion(self, X: Any) -> Float[np.ndarray, "m k"]:
        """The value of each of the fitted machines on each row."""
        check_is_fitted(self)
        X = validate_data(self, X, dtype=np.float64, order="C", reset=False)
        self.kernel_.check_points(X)
        return predict(self.kernel_, self.support_vectors_, *self._coefficients(), X, self.n_jobs)

    @abc.abstractmethod
    def _coefficients(self) -> tuple[Float[np.ndarray, "s k"], Float[np.ndarray, " k"]]:
        """Each machine's coefficients on the support vectors, and its intercept."""


def _per_feature(kernel: Kernel) -> bool:
    return any(getattr(node, "per_feature", False) for node in kernel.walk())


def _checked_weights(sample_weight: Any, n_rows: int) -> Float[np.ndarray, " n"]:
    if sample_weight is None or isinstance(sample_weight, numbers.Real):
        sample_weight = np.full(n_rows, 1.0 if sample_weight is None else sample_weight)
    weights = check_array(sample_weight, ensure_2d=False, dtype=float, input_name="sample_weight")
    if weights.shape != (n_rows,):
        raise ValueError(f"sample_weight.shape == {weights.shape}, but X has {n_rows} rows.")
    if weights.min() < 0:
        raise ValueError("sample_weight holds a negative weight. Use zero to leave a row out.")
    if weights.max() == 0:
        raise ValueError("Every sample weight is zero. At least one must be positive.")
    return weights


def _print_progress(rounds: int, violation: float) -> None:
    print(f"round {rounds}: violation {violation:.3g}", flush=True)
