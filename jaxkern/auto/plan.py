"""How much work an automatic fit does, as pure functions of the table's size and the time left."""

import dataclasses
import time

import numpy as np

from jaxkern.machines import cost

# The kernel is learned on half of the points, within these bounds. Many classes lower them.
_SAMPLE = 2048, 5120
# The bytes of the matrices that the Gaussian process may hold.
_MEMORY = 2**31
# If it needs more, it is the mean of its fits to at most this many disjoint samples.
_PARTS = 4
_LANDMARKS = 128, 2048
# The share of the time that is left which a search may take.
_TIME_SHARE = 0.6
# However little time is left, the final fit may take this many seconds.
_LEAST_SECONDS = 3


@dataclasses.dataclass
class Limits:
    """What one call of `fit` may spend. Stopping a search moves the `deadline` into the past."""

    deadline: float
    max_samples: int | None
    n_jobs: int | None

    @property
    def seconds_left(self) -> float:
        return self.deadline - time.perf_counter()

    @property
    def search_seconds(self) -> float:
        """Those that a search may take if it starts now."""
        return _TIME_SHARE * max(self.seconds_left, 0)


def sample_sizes(
    n_points: int, n_classes: int, max_samples: int | None, brief: bool
) -> tuple[int, int]:
    """The most points on which the kernel is learned, and the most whose matrix is stored."""
    # Each class costs a factorisation. Shrink the sample so that the cost is that of five classes.
    share = min(1, 5 / max(n_classes, 1)) ** (1 / 3)
    size = max_samples or max(int(share * np.clip(n_points // 2, *_SAMPLE)), 2 * n_classes)
    return min(size, _SAMPLE[0]) if brief else size, max(size, int(share * _SAMPLE[1]))


def stored_size(most: int, seconds: float) -> int:
    """The points to store, so that an SVM can be tuned on them in time."""
    return int(min(most, cost.rows_tuned_in(max(seconds, 1))))


def fits_exactly(n_points: int, n_outputs: int, classifies: bool, seconds: float) -> bool:
    """Whether there is memory and time for a Gaussian process on all points."""
    # Ridge regression holds a factor beside its matrix.
    has_room = 8 * n_points**2 * (1 if classifies else 2) <= _MEMORY
    return has_room and n_outputs * cost.cholesky_seconds(n_points) < max(seconds, _LEAST_SECONDS)


def count_parts(seconds: float) -> int:
    """The disjoint samples over which a Gaussian process is averaged, if it cannot be exact."""
    return _PARTS if seconds > cost.LONG_SECONDS else 1


def count_landmarks(n_points: int, n_outputs: int, width: int, seconds: float) -> int | None:
    """As many as there is time for, if exact SVMs on this many features would take too long."""
    seconds = np.clip(seconds, _LEAST_SECONDS, cost.LONG_SECONDS)
    if cost.svm_seconds([n_points] * n_outputs, width) < seconds:
        return None
    return int(np.clip(cost.landmarks_fitted_in(seconds, n_points * n_outputs), *_LANDMARKS))
