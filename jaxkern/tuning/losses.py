"""Losses of held-out values, which the search and `cv_loss` share, and the metrics behind them.

A loss is a JAX function `function(values, y, weights)`. Those that are likelihoods also take NumPy
arrays and give their own derivative, so that a search with the defaults compiles no loss.
"""

import dataclasses
import functools
import math
import numbers
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxkern.kernels.domains import name_of
from jaxkern.machines.targets import fence
from jaxkern.solver.arrays import constant, namespace
from jaxkern.tuning.calibration import Vector, logistic, scaled_logits, smoothed_targets

# A row counts as positive by the sigmoid of this many times its log odds.
_SHARPNESS = 2.0
# Ranks are blurred over this share of the values' standard deviation, on a grid of so many cells.
_BLUR = 0.05
_CELLS = 512
# The recall that one unit of missing precision costs, and the precision over which that sets in.
_SHORTFALL_PRICE = 5.0
_SHORTFALL_BLUR = 0.002


@dataclasses.dataclass(frozen=True)
class Loss:
    """A loss to descend and a metric to report.

    Attributes:
        function: `function(values, y, weights)`. For classes, `y` is −1 or +1.
        metric: `metric(predicted, y, weights)` in NumPy, with classes as numbers from zero. A row
            that loses a pair of classes is predicted as the class to which it loses most clearly.
        likelihood: If there is one, the search descends it in place of `function`. It gives each
            row's negative log likelihood, and the derivative of their weighted mean in each value.
        classifies: Whether it is for classes or for numeric targets.
        binary: Whether it needs exactly two classes.
        ranks: Whether the metric takes decision values, and not predictions.
        balanced: Whether the rows must be weighted so that all classes count alike.
        robust: Whether outlying targets must not decide it.
        relative: Whether it has an unknown scale, so that only relative gains can be judged.
    """

    name: str
    function: Callable[[Any, Any, Any], Any]
    metric_name: str
    metric: Callable[[np.ndarray, np.ndarray, np.ndarray], float]
    likelihood: Callable[[np.ndarray, np.ndarray, np.ndarray], tuple[Vector, Vector]] | None = None
    classifies: bool = True
    binary: bool = False
    ranks: bool = False
    balanced: bool = False
    robust: bool = False
    relative: bool = False

    def __repr__(self) -> str:
        return self.name


# What a `loss` argument may be.
LossLike: TypeAlias = str | Loss | Callable[[Vector, Vector, Vector], Any] | None


def log_loss(values: Vector, y: Vector, weights: Vector) -> Any:
    """The log loss of `sigmoid(slope·value)` at the best slope, with Platt's (1999) targets.

    It ignores the scale of the values. The slope is not negative, so a model that is always wrong
    scores as guessing does. There is no offset, which would hide a bad threshold.
    """
    return _mean(log_likelihood(values, y, weights)[0], weights)


def log_likelihood(values: Vector, y: Vector, weights: Vector) -> tuple[Vector, Vector]:
    """The `likelihood` of `log_loss`."""
    (logits, slope), targets = scaled_logits(values, y, weights), smoothed_targets(y, weights)
    terms = namespace(logits).logaddexp(0, logits) - targets * logits
    # The slope is at its optimum, so its own change does not move the loss.
    return terms, weights / weights.sum() * (logistic(logits) - targets) * slope


def _mean(terms: Vector, weights: Vector) -> Any:
    return (weights * terms).sum() / weights.sum()


def squared_error(values: Vector, y: Vector, weights: Vector) -> Any:
    """The mean squared error."""
    return _mean(_errors(values, y, weights) ** 2, weights)


def absolute_error(values: Vector, y: Vector, weights: Vector) -> Any:
    """The mean absolute error."""
    return _mean(abs(_errors(values, y, weights)), weights)


def huber(values: Vector, y: Vector, weights: Vector) -> Any:
    """The mean squared error, in which errors beyond the outliers' `fence` count linearly."""
    errors = _errors(values, y, weights)
    xp = namespace(errors)
    limit = fence(y, constant(xp, weights))[1]
    # A branch that is not taken must still be finite, or its derivative is NaN.
    edge = xp.sign(errors) * xp.where(xp.isfinite(limit), limit, 0)
    inner = xp.where(abs(errors) > limit, edge, errors)
    return _mean(inner * (2 * errors - inner), weights)


def error_likelihood(
    power: int, robust: bool, values: np.ndarray, y: np.ndarray, weights: np.ndarray
) -> tuple[Vector, Vector]:
    """The `likelihood` of a regression: `log(mean(|error|^power)) / power`.

    That is the negative log likelihood of normal or Laplace errors at their best scale, so the
    target's units cancel in it. If it is `robust`, the parts of the errors beyond the outliers'
    `fence` have a separate logarithm. In a shared one, an outlier would hide every other gain.
    """
    errors, limit = values - y, float(fence(y, weights)[1]) if robust else math.inf
    share, inner = weights / weights.sum(), np.minimum(np.abs(errors), limit)
    size, beyond = max(share @ inner**power, 1e-300), (np.abs(errors) - inner) / limit
    excess = share @ beyond
    # Each row gets its part of a logarithm to first order, so that their mean is the logarithm.
    each = (np.log(size) + inner**power / size - 1) / power
    each += np.log1p(excess) + (beyond - excess) / (1 + excess)
    slope = np.where(beyond > 0, 1 / (limit * (1 + excess)), inner ** (power - 1) / size)
    return each, share * np.sign(errors) * slope


def _errors(values: Vector, y: Vector, weights: Vector) -> Vector:
    return namespace(values).where(weights > 0, values - y, 0)


def error_rate(values: Array, y: Array, weights: Array) -> Float[Array, ""]:
    """One minus the accuracy, smoothed by a sigmoid to give it a gradient. So are those below."""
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


def average_precision_loss(values: Array, y: Array, weights: Array) -> Float[Array, ""]:
    """One minus the mean, over the positive rows, of the precision at each one's value."""
    positive, negative, above = _histograms(values, y, weights)
    hits, alarms = above @ positive, above @ negative
    return 1 - positive @ (hits / (hits + alarms).clip(1e-30)) / positive.sum()


def recall_loss(precision: float, values: Array, y: Array, weights: Array) -> Float[Array, ""]:
    """One minus the recall at the best threshold. Missing precision is paid for in recall."""
    positive, negative, above = _histograms(values, y, weights)
    hits, alarms = above @ positive, above @ negative
    shortfall = jax.nn.softplus((precision - hits / (hits + alarms)) / _SHORTFALL_BLUR)
    return 1 - jnp.max(hits / positive.sum() - _SHORTFALL_PRICE * _SHORTFALL_BLUR * shortfall)


def _wrong(values: Array, y: Array, weights: Array) -> Float[Array, " n"]:
    return jax.nn.sigmoid(-_SHARPNESS * y * scaled_logits(values, y, weights)[0])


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


def _accuracy(predicted: np.ndarray, y: np.ndarray, weights: np.ndarray) -> float:
    return _mean(predicted == y, weights)


def _balanced_accuracy(predicted: np.ndarray, y: np.ndarray, weights: np.ndarray) -> float:
    return _accuracy(predicted, y, weights / np.bincount(y, weights)[y])


def _rmse(predicted: np.ndarray, y: np.ndarray, weights: np.ndarray) -> float:
    return squared_error(predicted, y, weights) ** 0.5


def _from_sklearn(name: str, predicted: np.ndarray, y: np.ndarray, weights: np.ndarray) -> Any:
    # `cv_loss` does not wait for this import.
    from sklearn import metrics

    return getattr(metrics, name)(y, predicted, sample_weight=weights)


def _recall_at(precision: float, values: np.ndarray, y: np.ndarray, weights: np.ndarray) -> float:
    precisions, recalls, _ = _from_sklearn("precision_recall_curve", values, y, weights)
    return recalls[precisions >= precision].max()


def _regression(name: str, function: Any, power: int, robust: bool) -> Loss:
    title, metric = ("rmse", _rmse) if power == 2 else ("mae", absolute_error)
    likelihood = partial(error_likelihood, power, robust)
    return Loss(name, function, title, metric, likelihood, classifies=False, robust=robust)


LOSSES = {
    loss.name: loss
    for loss in [
        Loss("log_loss", log_loss, "accuracy", _accuracy, log_likelihood),
        Loss("accuracy", error_rate, "accuracy", _accuracy),
        Loss("balanced_accuracy", balanced_error_rate, "balanced_accuracy", _balanced_accuracy),
        Loss("f1", f1_loss, "f1", partial(_from_sklearn, "f1_score"), binary=True),
        Loss(
            "roc_auc",
            auc_loss,
            "roc_auc",
            partial(_from_sklearn, "roc_auc_score"),
            binary=True,
            ranks=True,
        ),
        Loss(
            "average_precision",
            average_precision_loss,
            "average_precision",
            partial(_from_sklearn, "average_precision_score"),
            binary=True,
            ranks=True,
        ),
        _regression("squared_error", squared_error, power=2, robust=False),
        _regression("huber", huber, power=2, robust=True),
        _regression("absolute_error", absolute_error, power=1, robust=True),
    ]
}


@functools.cache
def recall_at_precision(precision: float) -> Loss:
    """The loss that seeks the highest recall among thresholds with at least this precision.

    Examples:
        >>> import jaxkern as jk
        >>> jk.GradientSearchCV(jk.SVC(), loss=jk.recall_at_precision(0.9)).loss
        recall_at_precision(0.9)
    """
    if not isinstance(precision, numbers.Real) or not 0 < precision < 1:
        raise ValueError(f"precision must lie between 0 and 1, but it is {precision!r}.")
    name = f"recall_at_precision({precision})"
    loss, metric = partial(recall_loss, precision), partial(_recall_at, precision)
    return Loss(name, loss, name, metric, binary=True, ranks=True)


def is_robust(loss: LossLike) -> bool:
    """Whether a regression's `loss` argument asks that outlying targets should not decide."""
    return isinstance(loss, str) and loss in LOSSES and LOSSES[loss].robust


def as_loss(loss: LossLike, classifies: bool, n_classes: int = 2) -> Loss:
    """What a `loss` argument means: None, a name, a `Loss` or a user's function."""
    default = LOSSES["log_loss" if classifies else "huber"]
    if loss is None:
        return default
    if callable(loss):
        name = name_of(loss)
        return dataclasses.replace(
            default, name=name, function=loss, likelihood=None, relative=True
        )
    found = LOSSES.get(loss) if isinstance(loss, str) else loss
    if isinstance(loss, Loss) and loss.classifies != classifies:
        raise ValueError(f"The loss {loss!r} needs classifies={classifies} to suit this model.")
    if not isinstance(found, Loss) or found.classifies != classifies:
        names = [repr(name) for name, each in LOSSES.items() if each.classifies == classifies]
        raise ValueError(
            f"The loss of held-out values for a {'classifier' if classifies else 'regressor'} must "
            f"be {', '.join(names)} or a function of (values, y, weights), but it is {loss!r}."
        )
    if found.binary and n_classes > 2:
        raise ValueError(
            f"The loss {found.name} needs two classes, but there are {n_classes}. "
            "Use 'balanced_accuracy', or the default."
        )
    if found.function is balanced_error_rate and n_classes > 2:
        # Pooled over pairs of classes, the two signs are no longer the classes.
        return dataclasses.replace(found, function=error_rate, balanced=True)
    return found
