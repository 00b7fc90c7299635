"""Dates as days since 1970-01-01 (in UTC where they have a zone), and their calendar parts.

A column's format is a pattern for `strptime`, or `ISO8601`. Its zone follows in brackets, as in
RFC 9557: `ISO8601[Asia/Tokyo]`. A time without an offset is in that zone, or else in UTC.
"""

import contextlib
import re
from collections.abc import Callable
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from typing import NamedTuple
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd

from jaxkern.tables.cells import Cells

ISO = "ISO8601"
# The "zone" of times that had none in training. A later time with a non-zero offset is refused.
NAIVE = "naive"

_DATE = re.compile(
    r"(?:\d{4}([-/.])\d\d?\1\d\d?|\d\d?([-/])\d\d?\2(?:\d\d){1,2}|\d\d?\.\d\d?\.\d{4}"
    r"|\d\d\.\d\d\.\d\d|\d\d?[ -][A-Za-z]{3,9}[ -](?:\d\d){1,2}|[A-Za-z]{3,9} \d\d?, \d{4})"
    r"(?:[T ]\d\d?:\d\d.{0,20})?"
)
_MONTH = re.compile(
    r"(?:1[89]|20)\d\d[-/](?:0[1-9]|1[0-2])|(?:0[1-9]|1[0-2])[-/](?:1[89]|20)\d\d"
    r"|(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}[ -]\d{4}"
)
_MONTHS = ["%m-%Y", "%m/%Y", "%b %Y", "%b-%Y", "%B %Y"]
_DAYS = [
    *(
        mark.join(order)
        for mark in "-/."
        for year in ("%Y", "%y")
        for order in (("%d", "%m", year), ("%m", "%d", year))
        if (mark, order[0]) != (".", "%m")
    ),
    *(
        f"%d{mark}{rest}".replace(" ", mark)
        for mark in " -"
        for rest in ("%b %Y", "%B %Y", "%b %y")
    ),
    "%b %d, %Y",
    "%B %d, %Y",
]
_TIMES = ["", " %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %I:%M %p", " %I:%M:%S %p"]
_PATTERNS = [*(day + time for day in _DAYS for time in _TIMES), *_MONTHS]
_OFFSET = re.compile(r"(?:UTC|GMT)?([+-])(\d\d?):?(\d\d)?|Z|UTC|GMT")
_WITH_OFFSET = re.compile(rf"(.*:\d\d(?:\.\d+)?(?: [AP]M)?) ?({_OFFSET.pattern})")
# A year before 1700 or after 2199, which pandas may not hold.
_FAR_YEAR = re.compile(r"(?<![\d.])(?!1[7-9]|2[01])\d{4}|^\d\d?\.\d\d?\.(?!1[7-9]|2[01])\d{4}")
_ONES = str.maketrans("0123456789", "1" * 10)
_EPOCH, _DAY = np.datetime64(0, "us"), np.timedelta64(1, "D")
# pandas 2 knows the offsets of zones only within the range of its nanoseconds.
_ZONED_RANGE = np.array(["1700", "2200"], "M8[us]")
# The code of a missing date's weekday. Monday is 0.
_NO_WEEKDAY = 7


def holds_dates(cells: Cells) -> bool:
    if cells.numbers is not None or not cells.present.any():
        return False
    # A season such as 2011-12 looks like a month, until 2012-13 follows.
    months = all(map(_MONTH.fullmatch, cells.texts[cells.present]))
    return months or holds_days(cells)


def holds_days(cells: Cells) -> bool:
    return cells.mostly(cells.where(_DATE.fullmatch))


def parse_dates(cells: Cells, remedy: str, trained: str = "") -> tuple[np.ndarray, str]:
    """Days for each row, and their format: the only one that fits, or that of training.

    After training, each cell is read by itself, so that no row changes how another is read.
    """
    texts, offsets = _without_offsets(cells)
    if trained:
        pattern, zone = split_format(trained)
        clock = _read_as_trained(cells, texts, pattern, remedy)
    else:
        clock, pattern = _read_alike(cells, texts, remedy)
        zone = _zone_of(offsets[~np.isnat(offsets)])
    stated = ~np.isnat(offsets)
    if zone == NAIVE and (shifted := stated & (offsets != np.timedelta64(0, "s"))).any():
        raise no_zone(cells.cite(shifted))
    moments = np.where(stated, clock - offsets, to_utc(clock, zone))
    return as_days(moments)[cells.codes], join_format(pattern, zone)


def split_format(form: str) -> tuple[str, str]:
    """A format's pattern and its zone."""
    pattern, _, zone = form.removesuffix("]").partition("[")
    return pattern, zone


def join_format(pattern: str, zone: str) -> str:
    return f"{pattern}[{zone}]" if zone else pattern


def no_zone(culprit: str) -> ValueError:
    return ValueError(
        f"{culprit}, but training's times had no zone. Give the time that their clock would "
        "show, without a zone, or train on times that have one."
    )


def as_days(moments: np.ndarray) -> np.ndarray:
    return (moments.astype("M8[us]") - _EPOCH) / _DAY


def as_dates(days: np.ndarray, form: str) -> pd.arrays.DatetimeArray:
    """The dates that these days stand for, in the zone of their format."""
    dates, zone = pd.DatetimeIndex(_moments(days, "us")), _tzinfo(split_format(form)[1])
    return (dates.tz_localize(UTC).tz_convert(zone) if zone else dates).array


def local_times(days: np.ndarray, form: str) -> np.ndarray:
    """These days as wall-clock times in the zone of a format."""
    # Days in floats can miss midnight by some microseconds.
    moments = _moments(days, "ms")
    return to_local(moments, split_format(form)[1])


def to_local(moments: np.ndarray, zone: str) -> np.ndarray:
    if not (info := _tzinfo(zone)):
        return moments
    near = _within_range(moments)
    return moments + (near.tz_localize(UTC).tz_convert(info).tz_localize(None) - near).to_numpy()


def to_utc(clock: np.ndarray, zone: str) -> np.ndarray:
    """Wall-clock times in UTC. An ambiguous one is in summer time, and a skipped one moves on."""
    if not (info := _tzinfo(zone)):
        return clock
    near, summer = _within_range(clock), np.ones(len(clock), bool)
    placed = near.tz_localize(info, ambiguous=summer, nonexistent="shift_forward")
    return clock + (placed.tz_convert(None) - near).to_numpy()


def is_zone(zone: str) -> bool:
    """Whether it is an offset or a name in the IANA database."""
    try:
        _tzinfo(zone)
    except (KeyError, OSError, ValueError):
        return False
    return True


def _tzinfo(zone: str) -> tzinfo | None:
    if zone in ("", NAIVE):
        return None
    return timezone(_offset(zone)) if _OFFSET.fullmatch(zone) else ZoneInfo(zone)


def _within_range(moments: np.ndarray) -> pd.DatetimeIndex:
    return pd.DatetimeIndex(moments.astype("M8[us]").clip(*_ZONED_RANGE))


def _moments(days: np.ndarray, unit: str) -> np.ndarray:
    ticks = np.rint(days * (_DAY / np.timedelta64(1, unit)))  # type: ignore[call-overload]
    return np.where(np.abs(ticks) < 2**62, ticks, np.nan).astype(f"M8[{unit}]")


def _offset(text: str) -> timedelta:
    sign, hours, minutes = _OFFSET.findall(text)[0]
    return timedelta(hours=int(hours or 0), minutes=int(minutes or 0)) * (-1 if sign == "-" else 1)


def _without_offsets(cells: Cells) -> tuple[np.ndarray, np.ndarray]:
    """The texts that look like dates, and apart from them their offsets, or NaT.

    pandas would give a time without an offset that of the row above.
    """
    texts = np.full(len(cells.texts), "", dtype=object)
    offsets = np.full(len(texts), "NaT", "m8[us]")
    # ISO 8601 alone would take any four digits for a year.
    for i in np.flatnonzero(cells.where(lambda t: _DATE.fullmatch(t) or _MONTH.fullmatch(t))):
        texts[i] = cells.texts[i]
        if zoned := _WITH_OFFSET.fullmatch(texts[i]):
            texts[i], offsets[i] = zoned[1], _offset(zoned[2])
    return texts, offsets


def _zone_of(offsets: np.ndarray) -> str:
    """The zone of a column with these offsets, or UTC if they span more than an hour.

    Of a winter and a summer offset it is the larger, so that each midnight stays on its own day.
    """
    if not len(offsets):
        return ""
    one_zone = np.ptp(offsets) <= np.timedelta64(1, "h") and abs(offsets.max()) < _DAY
    return str(timezone(offsets.max().item())) if one_zone else "UTC"


def _read_alike(cells: Cells, texts: np.ndarray, remedy: str) -> tuple[np.ndarray, str]:
    """The times by the one pattern that fits all of them, and that pattern."""
    readings = {ISO: _read(texts, ISO)}
    if np.isnat(readings[ISO][cells.present]).any():
        readings |= {pattern: _read(texts, pattern) for pattern in _patterns_for(texts)}
    wrong = {pattern: np.isnat(times) & cells.present for pattern, times in readings.items()}
    best = min(wrong, key=lambda pattern: wrong[pattern].sum())
    _require_read(cells, wrong[best], remedy)
    for pattern, times in readings.items():
        if not wrong[pattern].any():
            differs = cells.present & (times != readings[best])
            _require_one_order(cells, differs, ", or leave them out of training with --drop")
    return readings[best], best


def _read_as_trained(cells: Cells, texts: np.ndarray, trained: str, remedy: str) -> np.ndarray:
    """The times by training's pattern, or by any other that keeps its order of day and month."""
    times = _read(texts, trained)
    if trained != ISO and (odd := np.isnat(times) & cells.present).any():
        times[odd] = _read(texts[odd], ISO)
    if not (odd := np.isnat(times) & cells.present).any():
        return times
    order = _first_field(trained)
    for pattern in _patterns_for(texts[odd]):
        if not order or _first_field(pattern) in ("", order):
            found = _read(np.where(odd, texts, ""), pattern)
            _require_one_order(cells, (found < times) | (found > times), "")
            times = np.where(np.isnat(found), times, found)
    shown = f"Training's had the format {trained}. {remedy}"
    _require_read(cells, np.isnat(times) & cells.present, shown)
    return times


def _first_field(pattern: str) -> str:
    """Which of day and month comes first, if both are numbers."""
    return pattern[:2] if "%d" in pattern and "%m" in pattern else ""


def _patterns_for(texts: np.ndarray) -> list[str]:
    """The patterns that fit the shape of some text, whatever its digits."""
    shapes = {text.translate(_ONES).replace("1111", "2011") for text in texts}
    samples = np.array(list(shapes), dtype=object)
    return [pattern for pattern in _PATTERNS if not np.isnat(_read(samples, pattern)).all()]


def _read(texts: np.ndarray, pattern: str) -> np.ndarray:
    found = pd.to_datetime(texts, format=pattern, errors="coerce", utc=True)
    times = found.tz_localize(None).to_numpy().astype("M8[us]")
    # In nanoseconds, pandas has only the years 1677 to 2262.
    for i in np.flatnonzero(np.isnat(times)):
        if _FAR_YEAR.search(text := texts[i]):
            with contextlib.suppress(ValueError):
                if pattern == ISO:
                    times[i] = datetime.fromisoformat(text.replace("/", "-"))
                else:
                    times[i] = datetime.strptime(text, pattern)
    return times


def _require_read(cells: Cells, wrong: np.ndarray, remedy: str) -> None:
    if wrong.any():
        raise ValueError(f"{cells.cite(wrong)}, which is not a date like the others. {remedy}")


def _require_one_order(cells: Cells, differs: np.ndarray, alternative: str) -> None:
    if differs.any():
        raise ValueError(
            f"{cells.cite(differs)}, where either the day or the month may come first. "
            f"Write the dates as YYYY-MM-DD{alternative}."
        )


class Part(NamedTuple):
    """A calendar feature, such as the weekday, and the training dates that it needs.

    Attributes:
        of: Computes the feature from local times.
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


def _on_circle(
    wave: np.ufunc, share: Callable[[np.ndarray], np.ndarray]
) -> Callable[[np.ndarray], np.ndarray]:
    """One coordinate of a cycle. A missing date lies at the centre."""
    # Rounding makes sin(0) equal sin(π), so that a constant feature is seen to be constant.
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
