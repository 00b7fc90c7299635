"""An estimator that fits machines: it makes problems of its data, and stores their solutions."""

import abc
import dataclasses
import numbers
import warnings
from typing import Any, Self

import numpy as np
from jaxtyping import Float
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import get_tags
from sklearn.utils.validation import check_array, check_is_fitted, column_or_1d

from jaxkern.estimators.finite import locate_not_finite
from jaxkern.estimators.kernel_model import KernelModel, count_rows, is_precomputed
from jaxkern.kernels.base import Kernel, columns_read
from jaxkern.kernels.domains import Mark, unmark
from jaxkern.machines.machine import Fit, Machine
from jaxkern.machines.problems import Problem
from jaxkern.solver.host import Options
from jaxkern.solver.state import Status
from jaxkern.solver.tiled import Tiled
from jaxkern.tuning.copies import copies


@dataclasses.dataclass(frozen=True)
class Training:
    """Checked training data, and the problems that the estimator makes of it.

    Attributes:
        matrix: The kernel, with its columns bound and every length set, on its points. Those are
            row numbers if it looks its values up.
        y: Numeric targets, or each row's class number.
        weights: The sample weights, without class weights.
        data: The rows in the form in which they were given.
    """

    matrix: Tiled
    y: np.ndarray
    weights: Float[np.ndarray, " n"]
    problems: list[Problem]
    data: Any = None

    @property
    def kernel(self) -> Kernel:
        return self.matrix.kernel

    @property
    def X(self) -> Float[np.ndarray, "n d"]:
        return self.matrix.X


class KernelEstimator(KernelModel, abc.ABC):
    """An estimator that fits one machine to each of its problems."""

    @abc.abstractmethod
    def _machine(self) -> Machine:
        """The machine, with its hyperparameters checked."""

    @abc.abstractmethod
    def _store(self, training: Training, fits: list[Fit]) -> None:
        """Set the fitted attributes."""

    @abc.abstractmethod
    def _centres(self) -> tuple[Any, Any]:
        """The rows of the expansion, and their positions among the training rows."""

    @abc.abstractmethod
    def _coefficients(self) -> tuple[Float[np.ndarray, "s k"], Float[np.ndarray, " k"]]:
        """Each machine's coefficients on the centres, and its intercept."""

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit to the rows of `X`. A whole weight equals that many copies of its row."""
        machine, options = self._machine(), self._options()
        training = self._training(X, y, sample_weight)
        fits = self._train(machine, training, options)
        status = max(fit.status for fit in fits)
        if status >= Status.NOT_FINITE:
            rows = np.flatnonzero(training.weights)
            columns = getattr(self, "landmark_indices_", rows)
            found = locate_not_finite(training.kernel, training.X, rows, columns)
            raise ValueError(found or self._explain(status))
        if status is not Status.CONVERGED:
            worst = max(fit.violation for fit in fits)
            # On tiny values the solver aims below `tol`, and the two figures would say nothing.
            figures = f" (violation {worst:.3g}, tol {options.tol:.3g})" * bool(worst > options.tol)
            message = f"The fit did not converge{figures}. {self._explain(status)}"
            warnings.warn(message, ConvergenceWarning, stacklevel=2)
        self.status_, self.fit_status_ = status, int(status is not Status.CONVERGED)
        self.shape_fit_ = getattr(training.data, "shape", (len(training.X),))
        self._store(training, fits)
        self.kernel_ = self._decode(training.kernel)
        return self

    def _train(self, machine: Machine, training: Training, options: Options) -> list[Fit]:
        return machine.train(training.matrix, training.problems, options)

    def _machine_on(self, y: np.ndarray, weights: np.ndarray) -> Machine:
        """The machine for a table with these targets and weights."""
        return self._machine()

    def _explain(self, status: Status) -> str:
        return status.explanation

    def _marks(self) -> dict[str, Mark]:
        return {name: unmark(getattr(self, name))[1] for name in self._machine().domains}

    def _options(self) -> Options:
        return Options(n_jobs=self.n_jobs)

    def _sign(self) -> float:
        """The factor from the machines' values to those that users see."""
        return 1.0

    def _has_intercept(self) -> bool:
        return bool(getattr(self, "fit_intercept", True))

    def _training(self, X: Any, y: Any, sample_weight: Any) -> Training:
        data = self._training_rows(X)
        n_rows = count_rows(data)
        y, weights = self._targets(y, n_rows), checked_weights(sample_weight, n_rows)
        y, problems = self._problems(y, weights)
        kernel, points = self._encode(data, weights, self._has_intercept())
        return Training(Tiled(kernel, points, self._mesh()), y, weights, problems, data)

    def _copies(self, training: Training) -> np.ndarray | None:
        """The `copies` among the training rows, in the columns that the kernel reads."""
        kernel, data = self._decode(training.kernel), training.data
        if isinstance(kernel, Kernel):
            columns = columns_read(kernel, data.shape[1])
            data = data if len(columns) == data.shape[1] else data[:, columns]
        return copies(data, training.y, is_precomputed(kernel))

    def _targets(self, y: Any, n_rows: int) -> np.ndarray:
        tags = get_tags(self).target_tags
        if not tags.required:
            return np.zeros(n_rows)
        if y is None:
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is None."
            )
        y = check_array(y, ensure_2d=False, dtype=None, input_name="y", estimator=self)
        if len(y) != n_rows:
            raise ValueError(
                f"X and y have inconsistent numbers of samples: {n_rows} and {len(y)}."
            )
        return y if tags.multi_output else column_or_1d(y, warn=True)

    def _problems(self, y: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, list[Problem]]:
        """The targets as numbers, and the problems to solve: by default one per column of `y`."""
        y = check_array(y, ensure_2d=False, dtype=np.float64, input_name="y")
        rows = np.flatnonzero(weights)
        return y, [Problem(rows, each[rows], weights[rows]) for each in y.reshape(len(y), -1).T]

    def _expansion(self, X: Any) -> Float[np.ndarray, "m k"]:
        """The value of each of the fitted machines on each row."""
        check_is_fitted(self)
        centres, columns = self._centres()
        return self._expand(X, centres, *self._compact_coefficients(), columns)

    def _compact_coefficients(self) -> tuple[Any, Float[np.ndarray, " k"]]:
        """`_coefficients`, or the same as a sparse matrix."""
        return self._coefficients()


def checked_weights(sample_weight: Any, n_rows: int) -> Float[np.ndarray, " n"]:
    """One weight per row, of which none is negative and some are positive."""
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


def checked_flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise ValueError(f"{name} must be True or False, but it is {value!r}.")
    return bool(value)
