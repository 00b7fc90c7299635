"""What every kernel estimator shares: its kernel arguments, and the forms that its data takes.

The machines see a kernel and dense rows. A Gram matrix, whether it was given or came from a
callable, reaches them as row numbers and a kernel that looks the rows up. So does a wide sparse
matrix.
"""

import copy
import numbers
from functools import partial
from typing import Any, Self

import jax
import numpy as np
import scipy.sparse
from jax.sharding import Mesh
from jaxtyping import Float
from sklearn.base import BaseEstimator
from sklearn.utils import Tags
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from jaxkern.estimators.finite import finite_values, require_finite_gram
from jaxkern.estimators.kernel_parameters import KernelParameters
from jaxkern.estimators.named_kernels import named_kernel
from jaxkern.estimators.sparse_input import (
    dense,
    dense_parts,
    initialize_wide,
    is_wide,
    row_numbers,
)
from jaxkern.fork import require_unforked
from jaxkern.kernels.base import Kernel, bind_columns
from jaxkern.kernels.catalogue.custom import Precomputed
from jaxkern.kernels.initialize import complete
from jaxkern.kernels.parameters import parameters
from jaxkern.kernels.sparse_rows import SparseRows, needs_only_products
from jaxkern.kernels.validity import require_valid
from jaxkern.machines.model import predict
from jaxkern.machines.problems import padded_size
from jaxkern.solver.arrays import joined
from jaxkern.solver.mesh import checked_mesh

ROWS: dict[str, Any] = {"dtype": np.float64, "order": "C", "accept_sparse": "csr"}


class KernelModel(KernelParameters):
    """An estimator whose model is a kernel expansion. Its fitted state is NumPy and float64.

    Attributes:
        kernel_: The kernel with every length set, or else "precomputed" or the user's callable.
    """

    degree: Any
    gamma: Any
    coef0: Any
    n_jobs: int | None
    kernel_: Any

    def _mesh(self) -> Mesh | None:
        return checked_mesh(getattr(self, "mesh", None))

    def __getstate__(self) -> dict[str, Any]:
        """A mesh names the devices of one process, so a pickled estimator has none."""
        return {name: None if name == "mesh" else v for name, v in super().__getstate__().items()}

    def __sklearn_clone__(self) -> Self:
        """A mesh cannot be copied, so a clone shares it."""
        twin = BaseEstimator.__sklearn_clone__(copy.copy(self))
        return twin.set_params(mesh=self.mesh) if hasattr(self, "mesh") else twin

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "kernel_")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = is_precomputed(self.kernel)
        tags.input_tags.sparse = True
        return tags

    def _training_rows(self, X: Any) -> Any:
        """`X`, checked. It starts a fit."""
        require_unforked()
        # A failed fit must not leave an earlier model beside the new data's attributes.
        self.__dict__.pop("kernel_", None)
        if self.n_jobs is not None and not (
            isinstance(self.n_jobs, numbers.Integral) and self.n_jobs
        ):
            raise ValueError(f"n_jobs must be None or a non-zero integer, not {self.n_jobs!r}.")
        return self._rows(X, self.kernel, reset=True)

    def _rows(self, X: Any, kernel: Any, reset: bool) -> Any:
        if is_callable(kernel):
            # Its points may be anything, such as strings or graphs.
            return validate_data(self, X, reset=reset, skip_check_array=True)
        return validate_data(self, X, reset=reset, **ROWS)

    def _encode(
        self, X: Any, weights: Float[np.ndarray, " n"], intercept: bool = True
    ) -> tuple[Kernel, Float[np.ndarray, "n d"]]:
        """The kernel and the rows that a machine is given for checked training data."""
        kernel = self.kernel
        if is_precomputed(kernel) or is_callable(kernel):
            return self._points(kernel, X)
        if isinstance(kernel, Kernel):
            kernel = bind_columns(kernel, getattr(self, "feature_names_in_", None))
        else:
            kernel = named_kernel(kernel, self.gamma, self.degree, self.coef0, X, weights)
        require_valid(kernel, X.shape[1], intercept=intercept)
        if any(value is None for value in parameters(kernel).values()) or _per_feature(kernel):
            if is_wide(X):
                kernel = initialize_wide(kernel, X, weights)
            else:
                X = dense(X)
                with jax.enable_x64(True):
                    kernel = complete(kernel, X, weights)
        return self._points(kernel, X)

    def _points(self, kernel: Any, X: Any) -> tuple[Kernel, Float[np.ndarray, "n d"]]:
        """As `_encode`, for a kernel that is ready."""
        n_rows = count_rows(X)
        if not isinstance(kernel, Kernel):
            matrix = dense(X) if is_precomputed(kernel) else self._call(kernel, X, X)
            require_finite_gram(matrix)
            return _lookup(matrix, n_rows), row_numbers(0, n_rows)
        if is_wide(X):
            return _on_wide(kernel, X, store=True), row_numbers(0, n_rows)
        X = dense(X)
        kernel.check_points(X)
        return kernel, X

    def _decode(self, kernel: Kernel) -> Any:
        """`kernel_`, for a kernel from `_encode`."""
        if is_precomputed(self.kernel) or is_callable(self.kernel):
            return self.kernel
        return kernel.kernel if isinstance(kernel, SparseRows) else kernel

    def _call(self, function: Any, X: Any, Z: Any) -> Float[np.ndarray, "m n"]:
        """The Gram matrix from a user's callable."""
        matrix = function(X, Z)
        return dense(
            check_array(matrix, input_name="kernel(X, Z)", ensure_all_finite=False, **ROWS)
        )

    def _expand(
        self,
        X: Any,
        centres: Any,
        coef: Float[np.ndarray, "s k"],
        intercept: Float[np.ndarray, " k"],
        columns: Any = slice(None),
    ) -> Float[np.ndarray, "m k"]:
        """The expansion over the `centres` on a user's rows.

        With a Gram matrix, given or from a callable, `columns` chooses among the training rows.
        """
        check_is_fitted(self)
        X = self._rows(X, self.kernel_, reset=False)
        if is_callable(self.kernel_):
            X = self._call(self.kernel_, X, centres)
            if X.shape[1] != count_rows(centres):
                raise ValueError(
                    f"kernel(X, Z) must have a column for each of the {count_rows(centres)} rows "
                    f"of Z, but has shape {X.shape}."
                )
        if not isinstance(self.kernel_, Kernel):
            return finite_values(dense(X[:, columns] @ coef) + intercept)
        model = self.kernel_, centres, coef, intercept
        return finite_values(expand(*model, X, self.n_jobs, self._mesh()))


class PairwiseCallable(KernelModel):
    """For the estimators whose callable takes two rows, and not two sets of rows."""

    kernel_params: dict[str, Any] | None

    def _rows(self, X: Any, kernel: Any, reset: bool) -> Any:
        return validate_data(self, X, reset=reset, **ROWS)

    def _call(self, function: Any, X: Any, Z: Any) -> Float[np.ndarray, "m n"]:
        # Other fits do not wait for this import.
        from sklearn.metrics.pairwise import pairwise_kernels

        return super()._call(
            partial(pairwise_kernels, metric=function, **self.kernel_params or {}), X, Z
        )


def expand(
    kernel: Kernel,
    centres: Any,
    coef: Float[np.ndarray, "s k"],
    intercept: Float[np.ndarray, " k"],
    X: Any,
    n_jobs: int | None,
    mesh: Mesh | None = None,
) -> Float[np.ndarray, "m k"]:
    """`gram(kernel, X, centres) @ coef + intercept`, for dense or sparse rows."""
    require_unforked()
    n_centres = centres.shape[0]
    if is_wide(centres):
        both = scipy.sparse.vstack([centres, scipy.sparse.csr_array(X)], format="csr")
        rows = row_numbers(0, both.shape[0])
        kernel = _on_wide(kernel, both, store=False)
        return predict(kernel, rows[:n_centres], coef, intercept, rows[n_centres:], n_jobs, mesh)
    centres, parts = dense(centres), []
    for part in dense_parts(X):
        kernel.check_points(part)
        parts.append(predict(kernel, centres, coef, intercept, part, n_jobs, mesh))
    return joined(parts)


def _on_wide(kernel: Kernel, X: Any, store: bool) -> SparseRows:
    if not needs_only_products(kernel):
        for part in dense_parts(X):
            kernel.check_points(part)
    return SparseRows.of(kernel, X, store)


def is_precomputed(kernel: Any) -> bool:
    return isinstance(kernel, str) and kernel == "precomputed"


def is_callable(kernel: Any) -> bool:
    """Whether it is a function in scikit-learn's manner, which Python calls."""
    return callable(kernel) and not isinstance(kernel, Kernel | type)


def count_rows(X: Any) -> int:
    return X.shape[0] if hasattr(X, "shape") else len(X)


def _lookup(matrix: Float[np.ndarray, "n n"], n_rows: int) -> Precomputed:
    if matrix.shape != (n_rows, n_rows):
        raise ValueError(
            f"A precomputed matrix must be a square matrix over the {n_rows} training rows, but "
            f"has shape {matrix.shape}."
        )
    kernel = Precomputed(matrix)
    padded = np.pad(kernel.matrix, (0, padded_size(n_rows) - n_rows))
    # On the device, it is not copied again for every compiled call.
    with jax.enable_x64(True):
        return kernel.replace(matrix=jax.device_put(padded))


def _per_feature(kernel: Kernel) -> bool:
    return any(getattr(node, "per_feature", False) for node in kernel.walk())
