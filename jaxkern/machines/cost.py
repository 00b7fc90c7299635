"""About how long fits take on two CPU cores. Warnings of slow fits rest on it."""

from collections.abc import Sequence

# A fit that takes longer counts as slow.
LONG_SECONDS = 300
# Kernel values per second at 20 features. A value's profile costs as much as 40 more features.
_VALUES_PER_SECOND, _AT_FEATURES, _PROFILE = 2e9, 20, 40
# Multiplications per second in a Cholesky factorisation.
_FLOPS = 3e10
# At C = 1, an SVM makes 4 to 10 passes over rows × support vectors.
_PASSES, _SUPPORT_SHARE = 7, 0.5


def gram_seconds(n_values: float, n_features: int) -> float:
    """For this many kernel values."""
    return n_values * (n_features + _PROFILE) / (_AT_FEATURES + _PROFILE) / _VALUES_PER_SECOND


def cholesky_seconds(n_rows: int) -> float:
    """For one factorisation."""
    return n_rows**3 / 3 / _FLOPS


def svm_seconds(sizes: Sequence[int], n_features: int) -> float:
    """For exact SVMs on problems with these numbers of rows."""
    return gram_seconds(_PASSES * _SUPPORT_SHARE * sum(size**2 for size in sizes), n_features)
