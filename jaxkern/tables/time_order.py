"""The column by whose time a table's rows are ordered, if there is one."""

import contextlib
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pandas as pd

from jaxkern.tables.cells import Cells
from jaxkern.tables.columns import holds_numbers
from jaxkern.tables.dates import holds_dates, parse_dates
from jaxkern.tables.names import names_an_index
from jaxkern.tables.numerals import are_whole, as_numbers
from jaxkern.tables.schema import Key

_WORDS = (
    "t|ts|time|timestamp|epoch|date|datetime|day|hour|week|month|quarter|period|year|yr|zeit|datum"
    "|jahr|monat|fecha|año|année|anno|ano"
)
# Under a name that matches `_TIME_NAME`, any numbers are times. Under one that only contains such a
# word, as birth_year does, they must also look like years or timestamps.
_TIME_NAME = re.compile(rf"(?i)({_WORDS})([\W_]?(id|no|number|step|s|ms))?")
_TIME_IN_NAME = re.compile(rf"(?i:(^|[\W_])({_WORDS})($|[\W_]))|[a-z](Time|Date|Year)")
_TIMELIKE = re.compile(r"\d:\d\d|(?<!\d)(1[89]|20)\d\d|\d/\d+/|^[A-Za-z]{3}-\d\d$")
# The fewest distinct times that are split into a past and a future.
_FEWEST_TIMES = 4
_SAMPLE = 200


def find_time(columns: Sequence[Cells], parsed: Mapping[str, np.ndarray]) -> Key | None:
    """The time by which the rows are ordered, whether or not the model uses its column.

    Args:
        parsed: The days of the columns that were read as dates.
    """
    times = ((c.name, parsed[c.name] if c.name in parsed else _as_time(c)) for c in columns)
    found = [Key(name, v) for name, v in times if v is not None and np.isnan(v).mean() < 0.5]
    found.sort(key=lambda key: (not _is_sorted(key.values), -len(pd.unique(key.values))))
    if found and _is_sorted(found[0].values):
        # Combine columns such as year, month and day, while the rows stay sorted. The combined
        # ranks start at 2, since a time that starts at 0 or 1 is taken for a row number.
        best = found[0]
        for part in found[1:] * 2:
            both = np.column_stack([best.values, part.values])
            finer = np.unique(np.nan_to_num(both), axis=0, return_inverse=True)[1].ravel() * 1.0
            if _is_sorted(finer) and len(_steps(finer)) > len(_steps(best.values)):
                best = Key(best.name, finer + 2)
        if len(_steps(best.values)) >= _FEWEST_TIMES - 1:
            return best
    # In panel data, time starts again for each subject. Months, hours and days of the year also
    # start again, and are ruled out by being at most 366.
    return next(
        (key for key in found if np.nanmax(key.values) > 366 and _is_panel(key.values)), None
    )


def _as_time(cells: Cells) -> np.ndarray | None:
    """Each row's time, if the column may hold times."""
    if holds_numbers(cells):
        values = as_numbers(cells, cells.mark or ".")
        named = _TIME_NAME.fullmatch(cells.name)
        return values if named or _are_stamps(cells.name, values) else None
    if holds_dates(cells):
        with contextlib.suppress(ValueError):
            return parse_dates(cells, "")[0]
    # Any other spelling, such as 2000Q1 or 12:30:05, can still show that the rows are in order.
    texts = cells.texts[cells.present]
    sample = texts[:: 1 + len(texts) // _SAMPLE]
    if len(sample) < 2 or not all(map(_TIMELIKE.search, sample)):
        return None
    for times in _readings(sample):
        if not np.isnan(times).any() and np.ptp(times) and _is_sorted(times):
            return np.where(cells.present[cells.codes], cells.codes * _direction(times), np.nan)
    return None


def _readings(texts: np.ndarray) -> Iterator[np.ndarray]:
    """For each way to parse the texts as times, numbers that sort as those times do."""
    for how in ({"format": "%b-%y"}, {"format": "mixed"}, {"format": "mixed", "dayfirst": True}):
        with warnings.catch_warnings(action="ignore"):
            times = pd.to_datetime(texts, errors="coerce", utc=True, **how)
        yield np.where(times.isna(), np.nan, times.asi8)
    # The year first, and then the other numbers as they stand.
    fields = [sorted(re.findall(r"\d+", text), key=lambda part: len(part) < 4) for text in texts]
    yield pd.Series([tuple(map(int, each)) for each in fields]).rank(method="dense").to_numpy()


def _are_stamps(name: str, values: np.ndarray) -> bool:
    """Whether numbers are years, dates such as 20240131 or 202401, or Unix time."""
    ends, named = values[[0, len(values) // 2, -1]], bool(_TIME_IN_NAME.search(name))

    def within(low: float, high: float) -> bool:
        return bool(((ends >= low) & (ends < high)).all())

    if names_an_index(name) and not named:
        return False
    for unit in (1, 1e3, 1e6, 1e9):
        # Without a name to go by, from 1998 to 2039, and not in steps that could count the rows.
        if within(3e8 * unit, 4.1e9 * unit) if named else within(9e8 * unit, 2.2e9 * unit):
            return named or bool(np.nanmedian(np.abs(np.diff(values))) > 2)
    for unit in (1, 100, 10**8):
        if within(190001 * unit, 210013 * unit):
            months = values[~np.isnan(values)] // unit % 100
            return bool(((months >= 1) & (months <= 12)).all() and are_whole(values))
    return named and within(1800, 2100)


def _steps(values: np.ndarray) -> np.ndarray:
    """The sign of each change from one known value to the next."""
    steps = np.sign(np.diff(values[~np.isnan(values)]))
    return steps[steps != 0]


def _direction(values: np.ndarray) -> int:
    """1 if the values only rise, −1 if they only fall, and otherwise 0."""
    steps = _steps(values)
    return int(steps[0]) if len(steps) and (steps == steps[0]).all() else 0


def _is_sorted(values: np.ndarray) -> bool:
    return bool(_direction(values))


def _is_panel(values: np.ndarray) -> bool:
    """Whether two steps in three go one way, in too many steps for that to be chance."""
    steps = _steps(values)
    # The sum of the signs of a random order's steps has a variance of a third of their number.
    return bool(abs(steps.sum()) > max(0.3 * len(steps), 4 * (len(steps) / 3) ** 0.5))
