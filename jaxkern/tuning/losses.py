"""Losses of held-out values. Each is `loss(values, y, weights)`, a weighted mean."""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxkern.machines.targets import fence
from jaxkern.solver.arrays import namespace

Loss: TypeAlias = Callable[[Array, Array, Array], Array]


def log_loss(
    values: Float[Array, " n"], y: Float[Array, " n"], weights: Float[Array, " n"]
) -> Float[Array, ""]:
    """The log loss of `sigmoid(slope·value)` at the best slope, with Platt's smoothed targets.

    It ignores the scale of the values. The slope is not negative, so a model that is always wrong
    scores as guessing does. There is no offset, which would hide a bad threshold.
    """
    logits = calibrated(values, y, weights)
    each = jax.nn.softplus(logits) - smoothed_targets(y, weights) * logits
    return jnp.average(each, weights=weights)


def calibrated(
    values: Float[Array, " n"], y: Float[Array, " n"], weights: Float[Array, " n"]
) -> Float[Array, " n"]:
    """The values times the slope that makes them the best log odds."""
    share, targets = weights / weights.sum(), smoothed_targets(y, weights)
    values = jnp.where(weights > 0, values, 0)
    size = lax.stop_gradient(jnp.abs(values).max())
    values = values / jnp.where(size > 0, size, 1)

    def newton(slope: Array, values: Array, share: Array) -> Array:
        chance = jax.nn.sigmoid(slope * values)
        rise = jnp.sum(share * values * (chance - targets))
        bend = jnp.sum(share * values**2 * chance * (1 - chance))
        return jnp.maximum(slope - rise / jnp.where(bend > 0, bend, 1), 0)

    # The derivative in the slope is concave, so Newton's method climbs to its root from zero.
    known = lax.stop_gradient((values, share))
    slope = lax.fori_loop(0, 50, lambda _, slope: newton(slope, *known), jnp.zeros((), y.dtype))
    # On the live values, one more step gives the slope its first derivative, and two its second.
    return newton(newton(slope, values, share), values, share) * values


def smoothed_targets(y: Any, weights: Any) -> Any:
    """Platt's targets, which keep the slope finite. It takes NumPy or JAX arrays."""
    positives, negatives = (((weights > 0) & side).sum(dtype=y.dtype) for side in (y > 0, y < 0))
    return namespace(y).where(y > 0, (positives + 1) / (positives + 2), 1 / (negatives + 2))


def huber(
    values: Float[Array, " n"], y: Float[Array, " n"], weights: Float[Array, " n"]
) -> Float[Array, ""]:
    """The mean squared error, but an error that only an outlying target explains counts linearly."""
    errors = jnp.where(weights > 0, values - y, 0)
    limit = fence(y, lax.stop_gradient(weights))[1]
    return jnp.average(huber_terms(errors, limit), weights=weights)


def huber_terms(errors: Any, limit: Any) -> Any:
    """The squares of errors, continued along their tangents beyond `limit`. In JAX or NumPy."""
    xp = namespace(errors)
    # A branch that is not taken must still be finite, or its derivative is NaN.
    edge = xp.sign(errors) * xp.where(xp.isfinite(limit), limit, 0)
    inner = xp.where(xp.abs(errors) > limit, edge, errors)
    return inner * (2 * errors - inner)


def squared_error(
    values: Float[Array, " n"], y: Float[Array, " n"], weights: Float[Array, " n"]
) -> Float[Array, ""]:
    """The mean squared error."""
    return jnp.average(jnp.where(weights > 0, values - y, 0) ** 2, weights=weights)


def absolute_error(
    values: Float[Array, " n"], y: Float[Array, " n"], weights: Float[Array, " n"]
) -> Float[Array, ""]:
    """The mean absolute error."""
    return jnp.average(jnp.abs(jnp.where(weights > 0, values - y, 0)), weights=weights)
