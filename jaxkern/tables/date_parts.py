"""What a person sees in a date besides its place in time: weekday, hour and time of year."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

# The code of a missing date's weekday. Monday is 0.
_NO_WEEKDAY = 7


class Part(NamedTuple):
    """A feature of local times, and what training's dates must be like for it to have a meaning.

    Attributes:
        span: The fewest days from the first date to the last. In fewer, a cycle is only a trend.
        step: Some two dates must be fewer days apart. Monthly dates fall on weekdays by accident.
    """

    of: Callable[[np.ndarray], np.ndarray]
    span: float
    step: float
    categorical: bool = False


def _weekday(times: np.ndarray) -> np.ndarray:
    # 1970-01-01 was a Thursday.
    return np.where(np.isnat(times), _NO_WEEKDAY, (times.astype("M8[D]").astype(int) + 3) % 7)


def _share_of_day(times: np.ndarray) -> np.ndarray:
    return (times - times.astype("M8[D]")) / np.timedelta64(1, "D")


def _share_of_year(times: np.ndarray) -> np.ndarray:
    year = times.astype("M8[Y]")
    start, end = year.astype("M8[D]"), (year + np.timedelta64(1, "Y")).astype("M8[D]")
    return (times.astype("M8[D]") - start) / (end - start)


def _on_circle(wave: np.ufunc, share: Callable[[np.ndarray], np.ndarray]) -> Callable:
    """One coordinate of a cycle. A missing date lies at the centre."""
    # Unrounded, the sines of midnight and noon would differ, and pass for a feature.
    return lambda times: np.nan_to_num(wave(2 * np.pi * share(times))).round(12)


PARTS = {
    "weekday": Part(_weekday, span=13, step=28, categorical=True),
    "hour, sine": Part(_on_circle(np.sin, _share_of_day), span=1.5, step=np.inf),
    "hour, cosine": Part(_on_circle(np.cos, _share_of_day), span=1.5, step=np.inf),
    "time of year, sine": Part(_on_circle(np.sin, _share_of_year), span=330, step=360),
    "time of year, cosine": Part(_on_circle(np.cos, _share_of_year), span=330, step=360),
}


def meaningful_parts(times: np.ndarray) -> list[str]:
    """The names of the `PARTS` that vary among these local times, and not by accident."""
    times = np.unique(times[~np.isnat(times)])
    if len(times) < 2:
        return []
    steps = np.diff(times) / np.timedelta64(1, "D")
    return [
        name
        for name, part in PARTS.items()
        if steps.sum() >= part.span and steps.min() < part.step and np.ptp(part.of(times)) > 0
    ]
