"""The losses by name, each with the metric that it stands for."""

import dataclasses
import functools
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxkern.tuning import losses, metrics, surrogates


@dataclasses.dataclass(frozen=True)
class Scoring:
    """A loss to descend and a metric to report.

    Attributes:
        classifies: Whether it is for classes or for numeric targets.
        binary: Whether it needs exactly two classes.
        ranks: Whether the metric takes decision values, and not predictions.
        balanced: Whether the rows must be weighted so that all classes count alike.
        power: If the loss is the mean of this power of the errors, its logarithm is descended.
            That is the likelihood under errors of unknown size, in which the target's units cancel.
        robust: Whether errors that only an outlying target explains are kept out of that logarithm.
        relative: Whether the loss has an unknown scale, so that only relative gains can be judged.
    """

    name: str
    loss: losses.Loss
    metric_name: str
    metric: Callable[[np.ndarray, np.ndarray, np.ndarray], float]
    classifies: bool = True
    binary: bool = False
    ranks: bool = False
    balanced: bool = False
    power: int = 0
    robust: bool = False
    relative: bool = False

    def __repr__(self) -> str:
        return self.name


def _stand_in(name: str, loss: losses.Loss, **more: Any) -> Scoring:
    return Scoring(name, loss, name, getattr(metrics, name), **more)


NAMED = {
    each.name: each
    for each in [
        Scoring("log_loss", losses.log_loss, "accuracy", metrics.accuracy),
        _stand_in("accuracy", surrogates.error_rate),
        _stand_in("balanced_accuracy", surrogates.balanced_error_rate),
        _stand_in("f1", surrogates.f1_loss, binary=True),
        _stand_in("roc_auc", surrogates.auc_loss, binary=True, ranks=True),
        Scoring("squared_error", losses.squared_error, "rmse", metrics.rmse, False, power=2),
        Scoring("huber", losses.huber, "rmse", metrics.rmse, False, power=2, robust=True),
        Scoring(
            "absolute_error", losses.absolute_error, "mae", metrics.mae, False, power=1, robust=True
        ),
    ]
}
# These judge a kernel or a fit on all rows, and not held-out values.
WITHOUT_FOLDS = ("alignment", "radius_margin")


@functools.cache
def recall_at_precision(precision: float) -> Scoring:
    """The loss that seeks the highest recall among thresholds with at least this precision.

    >>> import jaxkern as jk
    >>> jk.GradientSearchCV(jk.SVC(), loss=jk.recall_at_precision(0.9)).loss
    recall_at_precision(0.9)
    """
    if not isinstance(precision, numbers.Real) or not 0 < precision < 1:
        raise ValueError(f"precision must lie between 0 and 1, but it is {precision!r}.")
    name = f"recall_at_precision({precision})"
    loss, metric = (
        functools.partial(function, precision)
        for function in (surrogates.recall_loss, metrics.recall_at)
    )
    return Scoring(name, loss, name, metric, binary=True, ranks=True)


def is_robust(loss: Any) -> bool:
    """Whether a regression's `loss` argument asks that outlying targets should not decide."""
    return isinstance(loss, str) and loss in NAMED and NAMED[loss].robust


def scoring(loss: Any, classifies: bool, n_classes: int = 2) -> Scoring:
    """What a `loss` argument means: None, a name, a `Scoring` or a user's function."""
    default = NAMED["log_loss" if classifies else "huber"]
    if loss is None:
        return default
    if callable(loss):
        name = getattr(loss, "__name__", type(loss).__name__)
        return dataclasses.replace(default, name=name, loss=loss, power=0, relative=True)
    found = NAMED.get(loss) if isinstance(loss, str) else loss
    if not isinstance(found, Scoring) or found.classifies != classifies:
        names = [repr(name) for name, each in NAMED.items() if each.classifies == classifies]
        raise ValueError(
            f"The loss of held-out values for a {'classifier' if classifies else 'regressor'} must "
            f"be {', '.join(names)} or a function of (values, y, weights), but it is {loss!r}."
        )
    if found.binary and n_classes > 2:
        raise ValueError(
            f"The loss {found.name} needs two classes, but there are {n_classes}. "
            "Use 'balanced_accuracy', or the default."
        )
    if found.loss is surrogates.balanced_error_rate and n_classes > 2:
        # Pooled over pairs of classes, the two signs are no longer the classes.
        return dataclasses.replace(found, loss=surrogates.error_rate, balanced=True)
    return found
