"""A warning, before any work is done, that an exact fit will take very long."""

import warnings
from typing import Any

import numpy as np

from jaxkern.estimators.base import Training

_LONG_SECONDS = 300
# On two CPU cores. An entry costs in proportion to its features, plus 40 for the kernel's profile.
_ENTRIES_PER_SECOND, _AT_FEATURES, _PROFILE = 2e9, 20, 40
_FLOPS = 5e10
# At C = 1, a fit makes 4 to 10 passes over rows × support vectors.
_PASSES, _SUPPORT_SHARE = 7, 0.5


class SlowFitWarning(UserWarning):
    """An exact fit is expected to take more than five minutes."""


def exact_seconds(estimator: Any, training: Training) -> float:
    """The order of an exact fit's time, from the sizes alone."""
    sizes = np.array([len(problem.rows) for problem in training.problems], float)
    rate = _ENTRIES_PER_SECOND * (_AT_FEATURES + _PROFILE) / (training.X.shape[1] + _PROFILE)
    if "alpha" in estimator._machine().domains:
        return float(sizes[0] ** 3 / 3 / _FLOPS + sizes[0] ** 2 / rate)
    return float(_PASSES * _SUPPORT_SHARE * np.sum(sizes**2) / rate)


def warn_if_slow(estimator: Any, training: Training) -> None:
    minutes = exact_seconds(estimator, training) / 60
    if minutes > _LONG_SECONDS / 60:
        time = f"{minutes:.0f} minutes" if minutes < 120 else f"{minutes / 60:,.0f} hours"
        warnings.warn(
            f"An exact fit on {len(training.X):,} rows may take about {time} on two CPU cores. "
            f"{type(estimator).__name__}(n_landmarks=1000) fits a low-rank model, in time "
            "proportional to the rows.",
            SlowFitWarning,
            stacklevel=4,
        )
