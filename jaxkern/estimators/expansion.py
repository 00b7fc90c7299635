"""A fitted estimator as a function, whether it rests on support vectors, landmarks or all rows."""

import abc
import dataclasses
from typing import Any

import numpy as np
import scipy.sparse
from jax.sharding import Mesh
from jaxtyping import Float, Int

from jaxkern.estimators.finite import finite_values
from jaxkern.estimators.given import combined, uses_given
from jaxkern.estimators.inputs import (
    count_rows,
    is_precomputed,
    on_wide,
)
from jaxkern.kernels.base import Kernel
from jaxkern.kernels.points import widened
from jaxkern.kernels.sparse_input import dense, dense_parts, is_wide, row_numbers
from jaxkern.machines.local.model import LocalModel
from jaxkern.machines.model import predict
from jaxkern.runtime.arrays import joined
from jaxkern.runtime.fork import require_unforked
from jaxkern.runtime.threads import host_settings


@dataclasses.dataclass(frozen=True)
class Expansion:
    """`gram(kernel, X, centres) @ coef + intercept`, with a column for each machine.

    Attributes:
        kernel: A `Kernel`, "precomputed", or a function from two sets of rows to their Gram matrix.
        coef: With many classes it is sparse, since a centre is only in the pairs of its own class.
        positions: Where the centres are among the columns of a Gram matrix that is no `Kernel`'s.
    """

    kernel: Any
    centres: Any
    coef: Any
    intercept: Float[np.ndarray, " k"]
    positions: Int[np.ndarray, " s"] | slice = dataclasses.field(
        default_factory=lambda: slice(None)
    )

    def __call__(
        self, X: Any, n_jobs: int | None = None, mesh: Mesh | None = None, first: int = 0
    ) -> Float[np.ndarray, "m k"]:
        """The values on checked rows, dense or sparse. An error numbers them from `first`."""
        if uses_given(self.kernel):
            values = combined(self.kernel, X[:, self.positions]) @ self.coef
            return finite_values(values + self.intercept, first)
        if not isinstance(self.kernel, Kernel):
            matrix = X if is_precomputed(self.kernel) else self._called(X)
            return finite_values(
                dense(matrix[:, self.positions] @ self.coef) + self.intercept, first
            )
        require_unforked()
        if is_wide(self.centres):
            lookup, centres, rows = by_row_number(self.kernel, self.centres, X)
            return finite_values(
                predict(lookup, centres, self.coef, self.intercept, rows, n_jobs, mesh), first
            )
        kernel, centres, values = self.kernel, dense(self.centres), []
        centres = widened(centres, X.shape[1]) if X.shape[1] > centres.shape[1] else centres
        for part in dense_parts(X):
            kernel.check_points(part)
            values.append(predict(kernel, centres, self.coef, self.intercept, part, n_jobs, mesh))
        return finite_values(joined(values), first)

    def _called(self, X: Any) -> Float[np.ndarray, "m n"]:
        matrix, count = self.kernel(X, self.centres), count_rows(self.centres)
        if matrix.shape[1] != count:
            raise ValueError(
                f"kernel(X, Z) must have a column for each of the {count} rows of Z, but has shape "
                f"{matrix.shape}."
            )
        return matrix


def by_row_number(kernel: Kernel, centres: Any, X: Any) -> tuple[Kernel, np.ndarray, np.ndarray]:
    """A kernel on the row numbers of wide sparse centres and new rows, and the numbers of each."""
    both = scipy.sparse.vstack([centres, scipy.sparse.csr_array(X)], format="csr")
    old, new = np.split(row_numbers(0, both.shape[0]), [centres.shape[0]])
    return on_wide(kernel, both, store=False), old, new


@dataclasses.dataclass(frozen=True)
class LocalExpansion:
    """A function that is another expansion in each cell of its training rows.

    Attributes:
        kernel: That of the expansions. The cells keep the `model`'s.
    """

    kernel: Kernel
    model: LocalModel
    intercept: Float[np.ndarray, " k"]

    @property
    def centres(self) -> Float[np.ndarray, "n d"]:
        return self.model.X

    def __call__(
        self, X: Any, n_jobs: int | None = None, mesh: Mesh | None = None, first: int = 0
    ) -> Float[np.ndarray, "m k"]:
        """As for an `Expansion`."""
        require_unforked()
        model, values = self.model.widened(X.shape[1]), []
        for part in dense_parts(X):
            self.kernel.check_points(part)
            with host_settings():
                values.append(model.values(part, self.kernel, n_jobs))
        return finite_values(joined(values) + self.intercept, first)


class KernelModel(abc.ABC):
    """A model whose values are a weighted sum of kernel values."""

    @abc.abstractmethod
    def expansion(self) -> Expansion:
        """The function that the fitted attributes describe.

        It is read from them each time, since they alone are saved, and a user may change them.
        """

    def function(self) -> Expansion | LocalExpansion:
        """What it predicts by. That is its `expansion`, unless it has one for each cell."""
        return self.expansion()
