"""The cross-validated loss as a pure function."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from jaxkern.kernels.base import Kernel, bind_columns
from jaxkern.kernels.points import as_floats, fresh_views, spelled
from jaxkern.machines.arguments import concrete
from jaxkern.machines.model import Model
from jaxkern.machines.targets import spread
from jaxkern.runtime.compiling import bounded_jit
from jaxkern.solver.state import counts
from jaxkern.tuning.folds import folds as checked_folds
from jaxkern.tuning.losses import Loss, as_loss, log_loss


def cv_loss(
    fit: Callable[..., Model],
    X: ArrayLike,
    y: ArrayLike,
    folds: Sequence[tuple[Any, Any]],
    weights: ArrayLike | None = None,
    loss: str | Loss | Callable[[Array, Array, Array], Array] | None = None,
) -> Float[Array, ""]:
    """The loss of the pooled held-out values. It is differentiable in all that `fit` depends on.

    A fold whose training rows lack a class is left out. The loss is NaN if a fit fails, runs out
    of iterations, or is blurred by rounding beyond 5 % of the margin or of the targets' spread.

    Args:
        fit: `fit(X, y, weights=...)`, such as `partial(jaxkern.fit_svc, kernel, C=C)`. Folds are
            padded to one size with weightless rows, so it is compiled once.
        folds: Pairs of training and validation rows, from `jaxkern.folds`.
        weights: They weight both the fits and the loss.
        loss: A name such as "roc_auc", or `loss(values, y, weights)`. By default the log loss for
            a classifier, and otherwise "huber": the mean squared error, but for outlying targets.
            With several targets a named loss is its mean over them, and with `fit_multiclass` it
            judges by how far the true class leads the others. A function gets a row of values for
            each row, and `y` as it was given.
    """
    if "weights" in getattr(fit, "keywords", {}):
        raise ValueError("Pass weights to cv_loss, which splits them among the folds.")
    if "weights" not in (names := inspect.signature(fit).parameters) and not any(
        found.kind is found.VAR_KEYWORD for found in names.values()
    ):
        raise TypeError("fit must take (X, y, weights), and pass the weights on to the machine.")
    # Tracing once on all rows raises the machine's own errors, while values can still be seen.
    model = jax.eval_shape(lambda: fit(X, y, weights=weights))
    if not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(folds)):
        folds = checked_folds(np.zeros(np.shape(y)[0]), folds)
    X = as_floats(spelled(X))
    y = as_floats(y).astype(X.dtype)
    weights = jnp.ones(len(y), y.dtype) if weights is None else as_floats(weights).astype(X.dtype)

    def traceable(leaf: Any) -> Any:
        if isinstance(leaf, Kernel):
            return fresh_views(bind_columns(leaf, model.columns))
        return np.asarray(leaf) if isinstance(leaf, float) else leaf

    if isinstance(fit, functools.partial):
        # As a pytree of arrays, a partial with new values finds its program already compiled.
        fit = jax.tree_util.Partial(fit.func, *fit.args, **fit.keywords)
        fit = jax.tree.map(traceable, fit, is_leaf=lambda leaf: isinstance(leaf, Kernel))
    train, validation = (_stack(side) for side in zip(*folds, strict=True))
    several = model.coef.ndim > 1 and not callable(loss)
    n_classes = model.coef.shape[1] if several and y.ndim == 1 else 2
    found = as_loss(loss, model.classifies, n_classes)
    function: Any = found.function
    if several:
        function = jax.tree_util.Partial(_over_columns, function)
        if y.ndim == 1:
            function = jax.tree_util.Partial(_over_rivals, found.function, found.balanced)
    arrays, rest = eqx.partition((fit, function), eqx.is_array)
    leaves, structure = jax.tree.flatten(rest)
    return _pooled(structure, tuple(leaves), arrays, X, y, weights, train, validation)


def _over_columns(loss: Any, values: Array, y: Array, weights: Array) -> Array:
    return jax.vmap(loss, (1, 1, None))(values, y, weights).mean()


def _over_rivals(loss: Any, balanced: bool, values: Array, y: Array, weights: Array) -> Array:
    """A loss of the true class's lead: over each rival for the log loss, and else over the best."""
    own = y[:, None] == jnp.arange(values.shape[1], dtype=y.dtype)[None, :]
    leads = jnp.where(own, values, 0).sum(axis=1, keepdims=True) - values
    if balanced:
        totals = jnp.where(own, weights[:, None], 0).sum(axis=0, keepdims=True)
        weights = weights / jnp.where(own & (totals > 0), totals, 0).sum(axis=1).clip(1e-30)
    if loss is log_loss:
        shares = jnp.where(own, 0, weights[:, None])
        return loss(leads.ravel(), jnp.ones(leads.size, y.dtype), shares.ravel())
    least = jnp.where(own, jnp.inf, leads).min(axis=1)
    # With two classes, a loss may need to know which is which.
    signs = 2 * y - 1 if values.shape[1] == 2 else jnp.ones_like(y)
    return loss(signs * least, signs, weights)


def _stack(lists: Sequence[Any]) -> tuple[Array, Array]:
    """Lists of row numbers, each padded with its last one, and which entries are real."""
    size = max(map(len, lists))
    xp: Any = jnp if concrete(lists[0]) is None else np
    rows = xp.stack([xp.pad(rows, (0, size - len(rows)), mode="edge") for rows in lists])
    return rows, xp.asarray([np.arange(size) < len(rows) for rows in lists])


@bounded_jit(0, 1)
def _pooled(
    structure: Any,
    leaves: tuple,
    arrays: Any,
    X: Array,
    y: Array,
    weights: Array,
    train: tuple[Array, Array],
    validation: tuple[Array, Array],
) -> Array:
    """The first three arguments are `fit` and the loss, parted into what is static and arrays."""
    fit, loss = eqx.combine(arrays, jax.tree.unflatten(structure, leaves))

    def held_out(fold: tuple) -> tuple[Array, Array, Array]:
        (rows, real), (tested, counted) = fold
        used = jnp.where(real, weights[rows], 0)
        model = fit(X[rows], y[rows], weights=used)
        if model.classifies and model.coef.ndim == 1:
            counted &= ((used > 0) & (y[rows] > 0)).any() & ((used > 0) & (y[rows] < 0)).any()
        targets = lax.stop_gradient((y.reshape(len(y), -1), weights))
        unit = 1.0 if model.classifies else jax.vmap(spread, (1, None))(*targets).max()
        failed = counted.any() & ~counts(model.status, model.violation, unit)
        return model(X[tested]), jnp.where(counted, weights[tested], 0), failed

    values, shares, failed = lax.map(held_out, (train, validation))
    total = loss(values.reshape(-1, *values.shape[2:]), y[validation[0].ravel()], shares.ravel())
    return total * jnp.where(failed.any(), jnp.nan, 1)
