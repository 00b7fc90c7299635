"""An estimator's data and kernel argument: their checks, and the form in which machines see them.

The machines see a kernel and dense rows. A Gram matrix, whether it was given or came from a
callable, reaches them as row numbers and a kernel that looks the rows up. So does a wide sparse
matrix. With `n_landmarks`, dense rows stay in their own dtype and place, such as a mapped file.
"""

import dataclasses
import math
import numbers
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, ClassVar, Self

import jax
import numpy as np
import pandas as pd
import scipy.sparse
from jaxtyping import Float
from sklearn.base import BaseEstimator
from sklearn.utils import Tags, get_tags
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, check_is_fitted, column_or_1d, validate_data

from jaxkern.estimators.finite import require_finite_gram
from jaxkern.estimators.given import stacked, uses_given, with_matrices
from jaxkern.estimators.named_kernels import named_kernel
from jaxkern.kernels.base import (
    Kernel,
    bind_columns,
    bind_shape,
    check_integers,
    columns_read,
    has_any_length,
    with_parameters,
)
from jaxkern.kernels.catalogue.custom import Given, Precomputed
from jaxkern.kernels.initialize import complete, settle
from jaxkern.kernels.parameters import parameters
from jaxkern.kernels.points import spelled, widened
from jaxkern.kernels.sparse_input import (
    copyable_rows,
    dense,
    dense_parts,
    initialize_wide,
    is_wide,
    row_numbers,
)
from jaxkern.kernels.sparse_rows import SparseRows, needs_only_products
from jaxkern.kernels.validity import require_valid
from jaxkern.machines.machine import Machine
from jaxkern.machines.nystrom.landmarks import check_definite, checked_count
from jaxkern.machines.problems import Problem, Rows
from jaxkern.operators.tiled import Tiled
from jaxkern.runtime.arrays import padded_size
from jaxkern.runtime.fork import require_unforked
from jaxkern.solver.host import Options
from jaxkern.tuning.copies import Observations
from jaxkern.tuning.space import KERNEL

ROWS: dict[str, Any] = {"dtype": np.float64, "order": "C", "accept_sparse": "csr"}


class KernelEstimator(BaseEstimator):
    """An estimator with a `kernel` argument. Its fitted state is NumPy and float64.

    Attributes:
        kernel_: The kernel with every length set, or else "precomputed" or the user's callable. A
            fit sets it last.
        calls_on_pairs: Whether a callable kernel is given two single rows and `kernel_params`, as
            in scikit-learn's `KernelRidge` and `KernelPCA`. Otherwise it gets two sets of rows.
    """

    kernel: Any
    gamma: Any
    degree: int
    coef0: Any
    kernel_params: dict[str, Any] | None
    n_jobs: int | None
    # The value for a subclass that lacks the argument.
    n_landmarks: int | None = None
    kernel_: Any
    n_features_in_: int
    calls_on_pairs: ClassVar[bool] = False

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

    @property
    def column_names(self) -> np.ndarray | None:
        """Those of its training rows, if they were a data frame."""
        return vars(self).get("feature_names_in_")

    @property
    def has_landmarks(self) -> bool:
        """Whether its last fit was of low rank, whatever `n_landmarks` has become since."""
        return "landmarks_" in vars(self)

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


@dataclasses.dataclass(frozen=True)
class Training:
    """Checked training data, and the problems that the estimator makes of it.

    Attributes:
        matrix: The kernel, with its columns bound and every length set, on its points. Those are
            row numbers if it looks its values up.
        y: Numeric targets, or each row's class number.
        weights: The sample weights, without class weights.
        data: The rows in the form in which they were given.
        machine: The exact machine that the estimator's arguments describe.
        options: How they ask it to be solved.
    """

    matrix: Tiled
    y: np.ndarray
    weights: Float[np.ndarray, " n"]
    problems: list[Problem]
    data: Any
    machine: Machine
    options: Options

    @property
    def kernel(self) -> Kernel:
        return self.matrix.kernel

    @property
    def X(self) -> Float[np.ndarray, "n d"]:
        return self.matrix.X


def forget_fit(estimator: BaseEstimator) -> None:
    """Delete the attributes of an earlier fit, which must not outlive one that fails."""
    for name in [name for name in vars(estimator) if name.endswith("_")]:
        delattr(estimator, name)


def start_fit(estimator: KernelEstimator, X: Any) -> Any:
    """Forget an earlier fit, and check the rows `X`."""
    require_unforked()
    forget_fit(estimator)
    n_jobs = estimator.n_jobs
    if n_jobs is not None and not (isinstance(n_jobs, numbers.Integral) and n_jobs):
        raise ValueError(f"n_jobs must be None or a non-zero integer, not {n_jobs!r}.")
    if estimator.n_landmarks is not None:
        checked_count(estimator.n_landmarks)
        if is_callable(estimator.kernel):
            raise ValueError(
                "n_landmarks needs a kernel that JAX can compile, and not a Python callable. "
                "Write the formula with jaxkern.Function."
            )
    return checked_rows(estimator, X, fitted=False)


def checked_rows(estimator: KernelEstimator, X: Any, fitted: bool = True, **options: Any) -> Any:
    """`X`, checked against a `fitted` estimator's columns, or else recorded as those columns."""
    kernel = estimator.kernel_ if fitted else estimator.kernel
    low_rank = estimator.has_landmarks if fitted else estimator.n_landmarks is not None
    if is_callable(kernel) and not estimator.calls_on_pairs:
        # Its points may be anything, such as strings or graphs.
        return validate_data(estimator, X, reset=not fitted, skip_check_array=True)
    if isinstance(X, list | tuple) and X and isinstance(X[0], Mapping):
        X = _from_records(X, estimator.column_names if fitted else None)
    if uses_given(kernel):
        X = stacked(kernel, X)
        return validate_data(estimator, X, reset=not fitted, dtype=np.float64, allow_nd=True)
    if isinstance(kernel, Kernel):
        X, shape = flattened(kernel, X)
        if fitted and len(shape) > 1:
            bind_shape(kernel, shape)
        elif fitted and shape and (has_any_length(kernel) or shape[0] < estimator.n_features_in_):
            return check_array(widened(X, estimator.n_features_in_), **ROWS)
    if low_rank and _can_stay(X, kernel):
        return validate_data(estimator, X, reset=not fitted, dtype="numeric")
    return validate_data(estimator, X, reset=not fitted, **ROWS | options)


def _from_records(records: Any, names: np.ndarray | None) -> pd.DataFrame:
    """A list of dicts as a frame. Keys have no order, so they take that of training's `names`."""
    # A fit to an array does not wait for this import.
    from jaxkern.tables.names import locate

    frame = pd.DataFrame(list(records))
    if names is None:
        return frame
    positions = locate(list(names), list(map(str, frame.columns)))
    return frame.iloc[:, positions].set_axis(names, axis=1)


def point_shape(X: Any) -> tuple[int, ...]:
    """The shape of one of a user's points."""
    listed = isinstance(X, list | tuple) and len(X) > 0
    return np.shape(X[0]) if listed else getattr(X, "shape", ())[1:]


def flattened(kernel: Kernel, X: Any) -> tuple[Any, tuple[int, ...]]:
    """Images or strings as flat rows, and the shape of one. Other rows stay, with the shape ()."""
    if not scipy.sparse.issparse(X):
        check_integers(kernel, X, np.float64)
    if any(node.takes_text for node in kernel.walk()):
        given, X = X, spelled(X)
        if X is not given or (has_any_length(kernel) and isinstance(X, np.ndarray) and X.ndim == 2):
            return X, X.shape[1:]
    if len(point_shape(X)) > 1:
        X = np.asarray(X)
        return X.reshape(len(X), math.prod(X.shape[1:])), X.shape[1:]
    return X, ()


def checked_targets(estimator: BaseEstimator, y: Any, n_rows: int) -> np.ndarray:
    """One target per row, or zeros for an estimator that takes none."""
    tags = get_tags(estimator).target_tags
    if not tags.required:
        return np.zeros(n_rows)
    if y is None:
        raise ValueError(
            f"{type(estimator).__name__} requires y to be passed, but the target y is None."
        )
    y = check_array(y, ensure_2d=False, dtype=None, input_name="y", estimator=estimator)
    if len(y) != n_rows:
        raise ValueError(f"X and y have inconsistent numbers of samples: {n_rows} and {len(y)}.")
    return y if tags.multi_output else column_or_1d(y, warn=True)


def checked_classes(y: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The classes, and each row's number among them."""
    # scikit-learn does not know the intervals from pandas.cut as labels.
    if y.dtype != object or not all(isinstance(label, pd.Interval) for label in y):
        check_classification_targets(y)
    # A class without weight is absent, as it would be if its rows were.
    classes = np.unique(y[weights > 0])
    if len(classes) < 2:
        raise ValueError("The rows that have weight hold only one class. A classifier needs two.")
    return classes, np.searchsorted(classes, y).clip(max=len(classes) - 1)


def check_class_weights(weights: Float[np.ndarray, " c"], given: object) -> None:
    """Raise unless those that the argument `class_weight` has `given` are positive and finite."""
    if not (np.isfinite(weights) & (weights > 0)).all():
        raise ValueError(f"class_weight must be positive and finite: {given!r}.")


def checked_flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise ValueError(f"{name} must be True or False, but it is {value!r}.")
    return bool(value)


def encode(
    estimator: KernelEstimator,
    given: Any,
    X: Any,
    weights: Float[np.ndarray, " n"],
    intercept: bool = True,
) -> tuple[Kernel, Any]:
    """The kernel, with every length set, and the points that stand for the checked rows `X`.

    `given` is what those were made from.
    """
    kernel, low_rank = estimator.kernel, estimator.n_landmarks is not None
    if is_precomputed(kernel) or is_callable(kernel):
        return as_points(estimator, kernel, X)
    if not (low_rank and _can_stay(X, kernel)):
        X = X if is_wide(X) else dense(X)
        kernel = _initialized(estimator, given, X, weights, intercept)
        found = as_points(estimator, kernel, X)
    else:
        rows = copyable_rows(weights, X.shape[1])
        kernel = _initialized(estimator, given, Rows(X)[rows], weights[rows], intercept)
        _check_points(kernel, X)
        found = kernel, Rows(X)  # type: ignore[assignment]
    if low_rank:
        check_definite(kernel, X.shape[1])
    return found


def as_points(
    estimator: KernelEstimator, kernel: Any, X: Any
) -> tuple[Kernel, Float[np.ndarray, "n d"]]:
    """As `encode`, for a kernel whose lengths are already set."""
    n_rows = count_rows(X)
    if uses_given(kernel):
        positions = {node.position for node in kernel.walk() if isinstance(node, Given)}
        lookups = {position: lookup(X[..., position], n_rows) for position in positions}
        return with_matrices(kernel, lookups), row_numbers(0, n_rows)
    if not isinstance(kernel, Kernel):
        matrix = dense(X) if is_precomputed(kernel) else gram_function(estimator, kernel)(X, X)
        require_finite_gram(matrix)
        return lookup(matrix, n_rows), row_numbers(0, n_rows)
    if is_wide(X):
        return on_wide(kernel, X, store=True), row_numbers(0, n_rows)
    X = dense(X)
    kernel.check_points(X)
    return kernel, X


def decode(estimator: KernelEstimator, kernel: Kernel) -> Any:
    """The inverse of `encode`: the kernel without its training data, as `kernel_` holds it."""
    if uses_given(kernel):
        return with_matrices(kernel, None)
    if is_precomputed(estimator.kernel) or is_callable(estimator.kernel):
        return estimator.kernel
    return kernel.kernel if isinstance(kernel, SparseRows) else kernel


def gram_function(
    estimator: KernelEstimator, function: Any
) -> Callable[[Any, Any], Float[np.ndarray, "m n"]]:
    """A user's callable as a function of two sets of rows, whose result is checked."""
    if estimator.calls_on_pairs:
        # Other fits do not wait for this import.
        from sklearn.metrics.pairwise import pairwise_kernels

        function = partial(pairwise_kernels, metric=function, **estimator.kernel_params or {})
    check = partial(check_array, input_name="kernel(X, Z)", ensure_all_finite=False, **ROWS)
    return lambda X, Z: dense(check(function(X, Z)))


def on_wide(kernel: Kernel, X: Any, store: bool) -> SparseRows:
    """The kernel on the row numbers of a wide sparse matrix."""
    if not needs_only_products(kernel):
        _check_points(kernel, X)
    return SparseRows.of(kernel, X, store)


def is_precomputed(kernel: Any) -> bool:
    """Whether `X` holds kernel values, and not features."""
    return kernel == "precomputed" if isinstance(kernel, str) else uses_given(kernel)


def is_callable(kernel: Any) -> bool:
    """Whether it is a function in scikit-learn's manner, which Python calls."""
    return callable(kernel) and not isinstance(kernel, Kernel | type)


def count_rows(X: Any) -> int:
    return X.shape[0] if hasattr(X, "shape") else len(X)


def _can_stay(X: Any, kernel: Any) -> bool:
    """Whether a low-rank fit can read `X` in place, without a copy in float64."""
    return not (scipy.sparse.issparse(X) or is_precomputed(kernel))


def _check_points(kernel: Kernel, X: Any) -> None:
    for part in dense_parts(X):
        kernel.check_points(part)


def _initialized(
    estimator: KernelEstimator, given: Any, X: Any, weights: np.ndarray, intercept: bool
) -> Kernel:
    """The kernel that the estimator's arguments stand for on these rows, checked."""
    kernel = estimator.kernel
    if isinstance(kernel, Kernel):
        kernel = bind_columns(kernel, estimator.column_names)
        kernel = bind_shape(kernel, point_shape(given))
        kernel = kernel if is_wide(X) else settle(kernel, X)
    else:
        kernel = named_kernel(
            kernel, estimator.gamma, estimator.degree, estimator.coef0, X, weights
        )
    require_valid(kernel, X.shape[1], intercept=intercept)
    per_feature = any(node.per_feature for node in kernel.walk())
    if not per_feature and all(value is not None for value in parameters(kernel).values()):
        return kernel
    if is_wide(X):
        return initialize_wide(kernel, X, weights)
    with jax.enable_x64(True):
        return complete(kernel, dense(X), weights)


def lookup(matrix: Float[np.ndarray, "n n"], n_rows: int) -> Precomputed:
    """The kernel that looks row numbers up in a Gram matrix."""
    if matrix.shape != (n_rows, n_rows):
        raise ValueError(
            f"A precomputed matrix must be a square matrix over the {n_rows} training rows, but "
            f"has shape {matrix.shape}. Several go in a list, or along a last axis."
        )
    kernel = Precomputed(matrix)
    padded = np.pad(kernel.matrix, (0, padded_size(n_rows) - n_rows))
    # On the device, it is not copied again for every compiled call.
    with jax.enable_x64(True):
        return kernel.replace(matrix=jax.device_put(padded))


def observations_in(estimator: KernelEstimator, training: Training) -> Observations:
    """Rows are identical if they agree in the columns that the kernel reads."""
    kernel, data = decode(estimator, training.kernel), training.data
    if uses_given(kernel):
        data = data.reshape(len(data), -1)
    elif isinstance(kernel, Kernel):
        columns = columns_read(kernel, data.shape[1])
        data = data if len(columns) == data.shape[1] else data[:, columns]
    if is_precomputed(kernel):
        # The rows of a Gram matrix differ by rounding where those of the table are identical.
        data = data.astype(np.float32)
    return Observations.of(data, training.y, training.weights)
