"""About how long fits take on two CPU cores. Warnings and the plans for `max_time` rest on it."""

import math
from collections.abc import Sequence

# A fit that takes longer counts as slow.
LONG_SECONDS = 300
# Kernel values per second at 20 features. A value's profile costs as much as 40 more features.
_VALUES_PER_SECOND, _AT_FEATURES, _PROFILE = 2e9, 20, 40
# Multiplications per second in a Cholesky factorisation.
_FLOPS = 3e10
# At C = 1, an SVM makes 4 to 10 passes over rows × support vectors.
_PASSES, _SUPPORT_SHARE = 7, 0.5
# A fit on landmarks takes about this many Newton steps.
_NEWTON_STEPS = 20
# An SVM on a stored matrix of this many rows is tuned in a second.
_TUNED_IN_A_SECOND = 1500


def gram_seconds(n_values: float, n_features: int) -> float:
    """For this many kernel values."""
    return n_values * (n_features + _PROFILE) / (_AT_FEATURES + _PROFILE) / _VALUES_PER_SECOND


def cholesky_seconds(n_rows: int) -> float:
    """For one factorisation."""
    return n_rows**3 / 3 / _FLOPS


def svm_seconds(sizes: Sequence[int], n_features: int) -> float:
    """For exact SVMs on problems with these numbers of rows."""
    return gram_seconds(_PASSES * _SUPPORT_SHARE * sum(size**2 for size in sizes), n_features)


def tuning_seconds(n_rows: int) -> float:
    """For a short search for an SVM's `C` on a stored matrix."""
    return (n_rows / _TUNED_IN_A_SECOND) ** 2


def rows_tuned_in(seconds: float) -> float:
    """The inverse of `tuning_seconds`."""
    return _TUNED_IN_A_SECOND * math.sqrt(seconds)


def landmarks_fitted_in(seconds: float, n_rows: int) -> float:
    """The landmarks for which low-rank fits, to this many rows in all, take so long."""
    return math.sqrt(seconds * _FLOPS / _NEWTON_STEPS / n_rows)
