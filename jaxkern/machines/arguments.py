"""The arguments of the pure fitting functions: their checks, and rows that span processes.

A bad value raises an error. One that is traced becomes NaN instead, so that the fit fails.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import multihost_utils
from jax.sharding import Mesh
from jaxtyping import Array, ArrayLike, PyTree

from jaxkern.kernels.base import Kernel
from jaxkern.kernels.domains import NON_NEGATIVE, Domain, nan_unless, unmark
from jaxkern.kernels.gram import arguments
from jaxkern.kernels.initialize import initialize
from jaxkern.kernels.parameters import store, whole_number
from jaxkern.kernels.points import as_floats, column_names, is_hidden, spelled
from jaxkern.kernels.validity import require_valid
from jaxkern.machines.problems import TrainingSet
from jaxkern.operators.mesh import by_rows, checked_mesh
from jaxkern.runtime.arrays import pad
from jaxkern.solver.arrays import AnyArray

SHARE = Domain("above 0 and at most 1", lower=0.0, upper=1.0, open_below=True)


def concrete(value: object) -> np.ndarray | None:
    """`value` as a NumPy array, or None if it is traced or spans processes."""
    return None if any(map(is_hidden, jax.tree.leaves(value))) else np.asarray(value)


def hyperparameter(name: str, given: object, domain: Domain, *, infinite: bool = False) -> AnyArray:
    """One number without its markers. A fixed one has no gradient."""
    value, mark = unmark(given)
    value = store(name, value)
    if value is None or np.ndim(value):
        raise ValueError(f"{name} must be one number, but it is {given!r}.")
    if concrete(value) is None:
        value = as_floats(value)
        value = nan_unless(domain.contains(value) | (infinite & (value == np.inf)), value)
        return lax.stop_gradient(value) if mark.fixed else value
    if not (infinite and value == np.inf):
        domain.check(name, value)
    return value


def checked_max_iter(max_iter: ArrayLike) -> ArrayLike:
    """`max_iter`, if it is traced or a count that fits in 32 bits."""
    if concrete(max_iter) is None:
        return max_iter
    return whole_number("max_iter", max_iter, most=np.iinfo(np.int32).max)


def frame_columns(X: object) -> tuple | None:
    """The column names of a data frame, as a `Model` keeps them, or None for other rows."""
    return tuple(column_names(X) or ()) or None


def in_dtype(numbers: PyTree, X: Array) -> PyTree:
    """A pytree of hyperparameters in the dtype of the rows, which is that of the whole fit."""
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, X.dtype), numbers)


def training_data(
    kernel: Kernel,
    X: ArrayLike,
    y: ArrayLike | None,
    weights: ArrayLike | None,
    intercept: bool = True,
) -> tuple[Kernel, TrainingSet]:
    """A valid kernel with every length set, and finite data in the dtype of `X`."""
    kernel, rows, _ = arguments(kernel, X)
    if not rows.size:
        raise ValueError(
            f"X must have at least one row and one feature, but has shape {rows.shape}."
        )
    valid = require_valid(kernel, rows.shape[1], intercept=intercept)
    y = np.zeros(len(rows)) if y is None else y
    weights = np.ones(len(rows)) if weights is None else weights
    X = spelled(X)
    for name, given in [("X", X), ("y", y), ("weights", weights)]:
        values = concrete(given)
        if values is not None and values.dtype.kind in "US":
            raise ValueError(f"{name} must hold numbers. The estimators accept labels as text.")
        if values is not None and not np.isfinite(values.astype(float)).all():
            raise ValueError(f"{name} contains NaN or infinity. Drop those rows or fill them in.")
    _require_resolved(concrete(X), rows.dtype)
    if (known := concrete(weights)) is not None and (known.min() < 0 or known.max() == 0):
        raise ValueError("weights must not be negative, and at least one must be positive.")
    y, weights = _per_row("y", y, rows, several=True), _per_row("weights", weights, rows)
    if known is None or valid is not True:
        weights = nan_unless(valid & NON_NEGATIVE.contains(weights) & (weights > 0).any(), weights)
    return initialize(kernel, rows, weights), TrainingSet(rows, y, weights)


def _require_resolved(X: np.ndarray | None, dtype: np.dtype) -> None:
    """Raise if rounding to `dtype` blurs the rows by more than a tenth of their spread."""
    if X is None or dtype != np.float32 or X.dtype == np.float32:
        return
    X = X.astype(float).reshape(len(X), -1)
    if np.linalg.norm(X - X.astype(dtype)) > np.linalg.norm(X - X[0]) / 10 and np.ptp(X, 0).any():
        raise ValueError(
            "The rows of X lie so close together, for their size, that float32 cannot tell them "
            "apart. Subtract their mean, or use float64 with jax.enable_x64(True)."
        )


def _per_row(name: str, values: ArrayLike, X: Array, several: bool = False) -> Array:
    values = as_floats(values)
    if values.shape[:1] != (len(X),) or values.ndim > 1 + several or not values.size:
        raise ValueError(
            f"{name} must have one entry for each of the {len(X)} rows of X, "
            f"but has shape {values.shape}."
        )
    return jnp.asarray(values, X.dtype)


def labelled_data(
    kernel: Kernel, X: ArrayLike, y: ArrayLike, weights: ArrayLike | None, intercept: bool = True
) -> tuple[Kernel, TrainingSet]:
    """As `training_data`, for labels −1 and +1 that both have weight.

    Traced labels may be of one class, as in a fold. Those of rows without weight may be anything.
    """
    kernel, data = training_data(kernel, X, y, weights, intercept)
    labels = concrete(y)
    if labels is None:
        signed = (abs(data.y) == 1).reshape(len(data.y), -1).all(axis=1) | (data.weights == 0)
        return kernel, data._replace(weights=nan_unless(signed, data.weights))
    for wrong in labels[np.abs(labels) != 1][:1]:
        raise ValueError(
            f"y must be -1 or +1, but holds {wrong}. Use 2 * y - 1 for labels 0 and 1, "
            "or jaxkern.SVC for any labels."
        )
    known = None if weights is None else concrete(weights)
    if len(np.unique(labels if known is None else labels[known > 0])) < 2:
        raise ValueError("y has only one class with a positive weight. A classifier needs two.")
    return kernel, data


def class_data(
    kernel: Kernel,
    X: ArrayLike,
    y: ArrayLike,
    n_classes: int,
    weights: ArrayLike | None,
    intercept: bool,
) -> tuple[Kernel, TrainingSet]:
    """As `training_data`, with class numbers as a column of −1 and +1 for each class."""
    kernel, data = training_data(kernel, X, y, weights, intercept)
    if data.y.ndim != 1:
        raise ValueError(f"y must be one class number for each row, but has shape {data.y.shape}.")
    if (labels := concrete(y)) is not None:
        for wrong in labels[~np.isin(labels, np.arange(n_classes))][:1]:
            raise ValueError(
                f"y must be whole numbers from 0 to {n_classes - 1}, but holds {wrong}. Raise "
                "n_classes, or number the classes with numpy.unique(y, return_inverse=True)."
            )
    members = data.y[:, None] == jnp.arange(n_classes, dtype=data.y.dtype)[None, :]
    weights = nan_unless(members.any(axis=1) | (data.weights == 0), data.weights)
    return kernel, TrainingSet(data.X, 2 * members.astype(data.y.dtype) - 1, weights)


def accelerates(solver: object) -> bool:
    """Whether this value of `solver` lets SMO and ADMM go before projected gradient."""
    if not isinstance(solver, str) or solver not in ("auto", "projected_gradient"):
        raise ValueError(f"solver must be 'auto' or 'projected_gradient', but it is {solver!r}.")
    return solver == "auto"


def refuse_mesh(mesh: Mesh | None) -> None:
    """Raise if a low-rank fit is given a mesh."""
    if mesh is not None:
        raise ValueError("mesh serves exact fits only. Leave out either mesh or n_landmarks.")


def shard_rows(
    mesh: Any, X: ArrayLike, y: ArrayLike, weights: ArrayLike | None = None
) -> tuple[Array, Array, Array]:
    """`X`, `y` and weights as arrays that span the mesh. Every process calls it with its own rows.

    Processes may have different numbers of rows. Each share is filled up with weightless copies, so
    pass the weights on to the fit. No row leaves its process here.
    """
    mesh, X, y = checked_mesh(mesh), np.asarray(X), np.asarray(y)
    weights = np.ones(len(X)) if weights is None else np.asarray(weights)
    shaped = X.ndim == 2 and len(X) > 0 and y.shape == weights.shape == X.shape[:1]
    numeric = all(array.dtype.kind in "biuf" for array in (X, y, weights))
    valid = shaped and numeric and all(np.isfinite(array).all() for array in (X, y, weights))
    devices = len(mesh.local_devices)
    # Every process hears of a fault, so that none waits for one that has raised.
    mine = [-(-len(X) // devices), X.shape[-1], X.dtype == np.float32, valid and weights.min() >= 0]
    shares, widths, single, sound = (
        multihost_utils.process_allgather(np.array(mine, np.int32)).reshape(-1, 4).T
    )
    if not sound.all():
        raise ValueError(
            f"Process {sound.argmin()} needs a matrix X with at least one row, one target and one "
            "weight per row, only finite numbers, and no negative weight."
        )
    if np.ptp(widths):
        raise ValueError(f"Every process needs the same features, but they have {widths.tolist()}.")
    dtype = jax.dtypes.canonicalize_dtype(np.float32 if single.all() else np.float64)
    rows, targets, factors = (
        jax.make_array_from_process_local_data(
            by_rows(mesh), pad(array.astype(dtype), int(shares.max()) * devices, filler)
        )
        for array, filler in [(X, X[0]), (y, y[0]), (weights, 0.0)]
    )
    return rows, targets, factors
