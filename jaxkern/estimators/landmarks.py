"""What `n_landmarks` changes in an estimator. Without it, every method here stands aside."""

from typing import Any

import numpy as np
import scipy.sparse
from jaxtyping import Float
from sklearn.base import is_classifier
from sklearn.utils.validation import check_is_fitted, validate_data

from jaxkern.estimators.base import KernelEstimator, Training
from jaxkern.estimators.finite import finite_values
from jaxkern.estimators.kernel_model import expand, is_callable, is_precomputed
from jaxkern.estimators.slow_fit import warn_if_slow
from jaxkern.kernels.base import Kernel
from jaxkern.machines.arguments import refuse_mesh
from jaxkern.machines.machine import Fit, Machine
from jaxkern.machines.nystrom.pure import check_kernel, checked_count
from jaxkern.machines.problems import Problem, Rows
from jaxkern.solver.host import Options
from jaxkern.solver.state import Status
from jaxkern.tuning.folds import subsample

# Entries of the data that are copied at once, and from which lengths are set.
_PART = 2**22


class Landmarks(KernelEstimator):
    """Goes before an exact estimator among a class's bases, and gives it a low-rank form.

    Such a fit has these attributes in place of those on support vectors or training rows. Its
    values are `gram(kernel_, X, landmarks_) @ landmark_coef_ + intercept_`.

    Attributes:
        landmarks_, landmark_indices_: The landmarks, and their positions among the training rows.
        landmark_coef_: One row per landmark, and one column per pair of classes or per target.
    """

    n_landmarks: int | None
    n_iter_: Any

    def _machine_on(self, y: np.ndarray, weights: np.ndarray) -> Machine:
        if self.n_landmarks is None:
            return super()._machine_on(y, weights)
        # An exact fit does not wait for this import.
        from jaxkern.machines.nystrom.machine import on_landmarks

        refuse_mesh(self._mesh())
        rows, count = np.flatnonzero(weights), checked_count(self.n_landmarks)
        targets = y.reshape(len(y), -1)[rows, 0]
        return on_landmarks(self._machine(), rows[subsample(targets, count, is_classifier(self))])

    def _training(self, X: Any, y: Any, sample_weight: Any) -> Training:
        # Neither kind of fit may leave its attributes beside those of the other.
        for name in [name for name in vars(self) if name.endswith("_")]:
            delattr(self, name)
        if self.n_landmarks is not None:
            checked_count(self.n_landmarks)
            if is_callable(self.kernel):
                raise ValueError(
                    "n_landmarks needs a kernel that JAX can compile, and not a Python callable. "
                    "Write the formula with jaxkern.Function."
                )
        training = super()._training(X, y, sample_weight)
        if self.n_landmarks is None:
            warn_if_slow(self, training)
        return training

    def _rows(self, X: Any, kernel: Any, reset: bool) -> Any:
        if reset and self.n_landmarks is not None and _streams(X, kernel):
            return validate_data(self, X, dtype="numeric")
        return super()._rows(X, kernel, reset)

    def _encode(self, X: Any, weights: np.ndarray, intercept: bool = True) -> tuple[Kernel, Any]:
        if self.n_landmarks is None:
            return super()._encode(X, weights, intercept)
        if _streams(X, self.kernel):
            points: Any = Rows(X)
            rows = _representative(weights, X.shape[1])
            kernel = super()._encode(points[rows], weights[rows], intercept)[0]
            for part in _parts(X):
                kernel.check_points(part)
        else:
            kernel, points = super()._encode(X, weights, intercept)
        if not is_precomputed(self.kernel):
            check_kernel(self._decode(kernel), X.shape[1])
        return kernel, points

    def _train(self, machine: Machine, training: Training, options: Options) -> list[Fit]:
        if self.n_landmarks is not None:
            machine = self._machine_on(training.y, training.weights)
            self.landmark_indices_ = machine.landmarks  # type: ignore[attr-defined]
        return super()._train(machine, training, options)

    def _explain(self, status: Status) -> str:
        if self.n_landmarks is not None and status is Status.NOT_FINITE:
            return (
                f"The kernel {self.kernel!r} is not PSD on the landmarks, or the fit overflowed. "
                "n_landmarks needs a PSD kernel, such as Gaussian(), and scaled features."
            )
        return super()._explain(status)

    def _store(self, training: Training, fits: list[Fit]) -> None:
        if self.n_landmarks is None:
            return super()._store(training, fits)  # type: ignore[safe-super]
        data, chosen = training.data, self.landmark_indices_
        self.landmarks_ = data[chosen] if scipy.sparse.issparse(data) else Rows(data)[chosen]
        if is_precomputed(self.kernel):
            self.landmarks_ = np.empty((0, 0))
        self.landmark_coef_ = self._sign() * np.column_stack([fit.coef for fit in fits])
        self.intercept_ = self._sign() * np.array([fit.intercept for fit in fits])
        self.gap_, self.violation_ = np.transpose([(f.gap, f.violation) for f in fits]).copy()
        self.n_iter_ = max(fit.rounds for fit in fits)
        self._store_rest(training, fits)

    def _store_rest(self, training: Training, fits: list[Fit]) -> None:
        """Set what else this kind of estimator keeps of a low-rank fit."""

    def _centres(self) -> tuple[Any, Any]:
        if hasattr(self, "landmarks_"):
            return self.landmarks_, self.landmark_indices_
        return super()._centres()  # type: ignore[safe-super]

    def _coefficients(self) -> tuple[Float[np.ndarray, "s k"], Float[np.ndarray, " k"]]:
        if hasattr(self, "landmarks_"):
            coef = self.landmark_coef_.reshape(len(self.landmark_coef_), -1)
            return self._sign() * coef, self._sign() * self.intercept_
        return super()._coefficients()  # type: ignore[safe-super]

    def _expansion(self, X: Any) -> Float[np.ndarray, "m k"]:
        check_is_fitted(self)
        if not (hasattr(self, "landmarks_") and _streams(X, self.kernel_)):
            return super()._expansion(X)
        X = validate_data(self, X, dtype="numeric", reset=False)
        model = self.kernel_, self.landmarks_, *self._coefficients()
        return finite_values(np.vstack([expand(*model, part, self.n_jobs) for part in _parts(X)]))


def copyable(problem: Problem, X: Any) -> Problem:
    """The problem, on a sample of its rows if `X` is too large to copy and was left in place."""
    if not isinstance(X, Rows):
        return problem
    rows = _representative(problem.weights, X.shape[1])
    return Problem(*(part[rows] for part in problem))


def _representative(weights: Float[np.ndarray, " n"], n_features: int) -> np.ndarray:
    """The rows with weight, or as many drawn from them as can be copied at once."""
    rows, most = np.flatnonzero(weights), max(_PART // n_features, 4096)
    if len(rows) <= most:
        return rows
    return np.sort(np.random.default_rng(0).choice(rows, most, replace=False))


def _streams(X: Any, kernel: Any) -> bool:
    """Whether the rows can be left in their own dtype and place."""
    return not (scipy.sparse.issparse(X) or is_precomputed(kernel))


def _parts(X: np.ndarray) -> Any:
    step = max(_PART // X.shape[1], 1024)
    return (Rows(X)[start : start + step] for start in range(0, len(X), step))
