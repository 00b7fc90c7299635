"""Smooth stand-ins for the metrics of a classifier. Each is one minus its metric, blurred.

All take `(values, y, weights)` with `y` in {−1, +1}, and ignore the scale of the values.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxkern.tuning.losses import calibrated

# A row counts as positive by the sigmoid of this many times its log odds.
_SHARPNESS = 2.0
# Ranks are blurred over this share of the values' standard deviation, on a grid of so many cells.
_BLUR = 0.05
_CELLS = 512
# The recall that one unit of missing precision costs, and the precision over which that sets in.
_SHORTFALL_PRICE = 5.0
_SHORTFALL_BLUR = 0.002


def error_rate(values: Array, y: Array, weights: Array) -> Float[Array, ""]:
    """One minus the accuracy."""
    return jnp.average(_wrong(values, y, weights), weights=weights)


def balanced_error_rate(values: Array, y: Array, weights: Array) -> Float[Array, ""]:
    """One minus the mean of the two classes' recalls."""
    positive, negative = _sides(y, weights)
    return error_rate(values, y, positive / positive.sum() + negative / negative.sum())


def f1_loss(values: Array, y: Array, weights: Array) -> Float[Array, ""]:
    """One minus the F1 score."""
    positive, _ = _sides(y, weights)
    wrong = _wrong(values, y, weights)
    return weights @ wrong / (2 * positive @ (1 - wrong) + weights @ wrong)


def auc_loss(values: Array, y: Array, weights: Array) -> Float[Array, ""]:
    """One minus the area under the ROC curve."""
    positive, negative, above = _histograms(values, y, weights)
    return 1 - negative @ above @ positive / (positive.sum() * negative.sum())


def recall_loss(precision: float, values: Array, y: Array, weights: Array) -> Float[Array, ""]:
    """One minus the recall at the best threshold. Missing precision is paid for in recall."""
    positive, negative, above = _histograms(values, y, weights)
    hits, alarms = above @ positive, above @ negative
    shortfall = jax.nn.softplus((precision - hits / (hits + alarms)) / _SHORTFALL_BLUR)
    return 1 - jnp.max(hits / positive.sum() - _SHORTFALL_PRICE * _SHORTFALL_BLUR * shortfall)


def _wrong(values: Array, y: Array, weights: Array) -> Float[Array, " n"]:
    return jax.nn.sigmoid(-_SHARPNESS * y * calibrated(values, y, weights))


def _sides(y: Array, weights: Array) -> tuple[Array, Array]:
    return jnp.where(y > 0, weights, 0), jnp.where(y > 0, 0, weights)


def _histograms(
    values: Array, y: Array, weights: Array
) -> tuple[Float[Array, " c"], Float[Array, " c"], Float[Array, "c c"]]:
    """Each class's weight on a grid of values, and how surely cell j lies above cell i.

    Comparing cells and not rows keeps the cost linear in the rows.
    """
    values = jnp.where(weights > 0, values, 0)
    values = jnp.where(weights > 0, values - jnp.average(values, weights=weights), 0)
    variance = jnp.average(values**2, weights=weights)
    # The inverse hyperbolic sine keeps an outlier from crowding the other rows into a few cells.
    values = jnp.arcsinh(values * jax.lax.rsqrt(jnp.where(variance > 0, variance, 1)))
    low, cell = values.min() - _BLUR, (jnp.ptp(values) + 2 * _BLUR) / (_CELLS - 1)
    left, part = jnp.divmod((values - low) / cell, 1)
    left, empty = left.astype(int), jnp.zeros(_CELLS, values.dtype)
    positive, negative = (
        empty.at[left].add(side * (1 - part)).at[left + 1].add(side * part)
        for side in _sides(y, weights)
    )
    grid = jnp.arange(_CELLS, dtype=values.dtype) * cell
    return positive, negative, jax.nn.sigmoid((grid[None, :] - grid[:, None]) / _BLUR)
