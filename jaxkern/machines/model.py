"""A kernel expansion: as the pytree that a pure fit returns, and on many rows from Python."""

import dataclasses
from typing import TYPE_CHECKING, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PyTree

from jaxkern.kernels.base import Kernel, bound_rows, same_width
from jaxkern.kernels.domains import nan_unless
from jaxkern.kernels.points import central_row, check_points, column_names, fresh_views
from jaxkern.operators.mesh import automatically, kernel_matrix
from jaxkern.operators.tiled import Tiled
from jaxkern.runtime.arrays import joined
from jaxkern.runtime.compiling import bounded_jit
from jaxkern.runtime.threads import in_threads, serial_blas
from jaxkern.solver.state import Status

if TYPE_CHECKING:
    from scipy.sparse import csr_array

# Rows that one thread takes at a time.
_ROWS = 8192
# `survives_float32` tests a model on _TESTED of its centres. It allows an error of _OF_SPREAD times
# the values' spread plus, since they may all lie on one margin, _OF_SIZE times their size.
_TESTED, _OF_SPREAD, _OF_SIZE = 256, 1e-2, 1e-4


class Model(eqx.Module):
    """The function `f(x) = Σ coef[i]·kernel(x, X[i]) + intercept`. It is a pytree.

    With several classes or targets, `coef` has a column for each, `intercept` an entry, and
    `status`, `violation`, `gap` and `rounds` are those of the worst.

    Attributes:
        kernel: The kernel of the fit.
        X: The training points as flat rows, or the landmarks of a low-rank model.
        coef: One coefficient per row of `X`.
        intercept: The constant term.
        status: A `Status` as an integer array. With `NOT_FINITE` or `INFEASIBLE`, which is how a
            traced argument is refused, the model's values are NaN.
        violation: The largest violation of the optimality conditions, which `tol` bounds, or
            the rounding error in computing it if that is larger.
        gap: The duality gap: the objective is within this of its optimum.
        rounds: How many working sets the solver worked on.
        support: The rows whose coefficient, or its derivative, may differ from zero.
        warm: The `WarmStart` that a later fit takes from `init=model`, or None.
    """

    kernel: Kernel
    X: Float[Array, "n d"]
    coef: Float[Array, " n *k"]
    intercept: Float[Array, " *k"]
    status: Int[Array, ""]
    violation: Float[Array, ""]
    gap: Float[Array, ""]
    rounds: Int[Array, ""]
    support: Bool[Array, " n"]
    warm: PyTree
    classifies: bool = eqx.field(static=True, default=False)
    columns: tuple | None = eqx.field(static=True, default=None)
    mesh: Mesh | None = eqx.field(static=True, default=None)

    @property
    def converged(self) -> Bool[Array, ""]:
        """Whether the fit met its tolerance."""
        return self.status == Status.CONVERGED.value

    def nan_if_failed(self) -> Self:
        """This model, with NaN for its values and their derivatives if its fit has no result."""
        fitted = self.status < Status.NOT_FINITE.value
        coef, intercept = (nan_unless(fitted, part) for part in (self.coef, self.intercept))
        return dataclasses.replace(self, coef=coef, intercept=intercept)

    def arguments(self, X: ArrayLike) -> tuple[Kernel, Float[Array, "n d"], Float[Array, "m d"]]:
        """The kernel, the model's rows and a user's new rows, checked and in one width."""
        if self.columns and (names := column_names(X)) and tuple(names) != self.columns:
            raise ValueError(
                f"The model was fitted on the columns {list(self.columns)}, but is given "
                f"{names}. Give the same names in the same order."
            )
        kernel, X = bound_rows(self.kernel, X, width=self.X.shape[1])
        X, centres = same_width(kernel, X, self.X)
        check_points(kernel, X)
        return kernel, centres, X

    def __call__(self, X: ArrayLike) -> Float[Array, " m *k"]:
        """`f` on each row of `X`."""
        kernel, centres, X = self.arguments(X)
        arrays = fresh_views((kernel, centres, self.coef, self.support, self.intercept))
        if not (len(X) and len(centres)):
            return jnp.broadcast_to(
                jnp.asarray(self.intercept)[None], (len(X), *self.coef.shape[1:])
            )
        return expansion(*arrays, X, self.mesh)


def survives_float32(model: Model) -> bool:
    """Whether a float64 model has nearly the same values in float32, at some of its centres."""
    if not len(model.X):
        return True
    rows, values = np.asarray(model.X)[:: -(-len(model.X) // _TESTED)], []
    for wide in (True, False):
        with jax.core.eval_context(), jax.enable_x64(wide):
            arrays = fresh_views(
                (model.kernel, model.X, model.coef, model.support, model.intercept)
            )
            values.append(np.asarray(expansion(*arrays, rows.view(), None)))
    exact, rounded = values
    allowed = _OF_SPREAD * exact.std(axis=0) + _OF_SIZE * (np.abs(exact) + np.abs(model.intercept))
    return bool((np.abs(rounded - exact) <= allowed).all())


@bounded_jit(6)
def expansion(
    kernel: Kernel,
    centres: Float[Array, "n d"],
    coef: Float[Array, " n *k"],
    support: Bool[Array, " n"],
    intercept: Float[Array, " *k"],
    X: Float[Array, "m d"],
    mesh: Mesh | None = None,
) -> Float[Array, " m *k"]:
    """`gram(kernel, X, centres) @ coef + intercept`, in tiles, over the `support` only."""
    dtype = np.promote_types(X.dtype, centres.dtype)

    def product(kernel: Kernel, X: Array, centres: Array, coef: Array, support: Array) -> Array:
        origin = central_row(centres)
        rows, columns = (kernel_matrix(kernel, Z, mesh, origin) for Z in (X, centres))
        return rows.times(coef, support, columns)

    arrays = (array.astype(dtype) for array in (X, centres, coef))
    return automatically(mesh, product, kernel, *arrays, support) + intercept.astype(dtype)[None]


@serial_blas()
def predict(
    kernel: Kernel,
    centres: Float[np.ndarray, "s d"],
    coef: "np.ndarray | csr_array",
    intercept: Float[np.ndarray, " k"],
    X: Float[np.ndarray, "m d"],
    n_jobs: int | None = None,
    mesh: Mesh | None = None,
) -> Float[np.ndarray, "m k"]:
    """`gram(kernel, X, centres) @ coef + intercept`. `coef` is as for `Tiled.against`."""
    if not len(centres):
        return np.tile(intercept, (len(X), 1))
    columns = Tiled(kernel, centres, mesh)

    def part(start: int) -> np.ndarray:
        return Tiled(kernel, X[start : start + _ROWS], mesh, columns.origin).against(columns, coef)

    values = joined(in_threads(part, range(0, len(X), _ROWS), n_jobs))
    values += intercept
    return values
