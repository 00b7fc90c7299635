"""What a table's rows are to each other: a last row of totals, an order in time, and groups."""

import contextlib
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxkern.io.cells import BLANK, Cells
from jaxkern.io.columns import holds_numbers, level
from jaxkern.io.dates import holds_dates, parse_dates
from jaxkern.io.names import quote
from jaxkern.io.numerals import are_whole, as_numbers, parse_numbers
from jaxkern.io.readers.leaks import names_an_index
from jaxkern.io.schema import Key

_TOTALS = ("total", "totals", "grand total", "sum")
# A sum of rounded numbers is this near the rounded sum.
_ROUNDED = 2e-3
_WORDS = (
    "t|ts|time|timestamp|epoch|date|datetime|day|hour|week|month|quarter|period|year|yr|zeit|datum"
    "|jahr|monat|fecha|año|année|anno|ano"
)
# Any numbers are times under the first. Under the second, years are: not so years_employed.
_TIME_NAME = re.compile(rf"(?i)({_WORDS})([\W_]?(id|no|number|step|s|ms))?")
_TIME_IN_NAME = re.compile(rf"(?i:(^|[\W_])({_WORDS})($|[\W_]))|[a-z](Time|Date|Year)")
_TIMELIKE = re.compile(r"\d:\d\d|(?<!\d)(1[89]|20)\d\d|\d/\d+/|^[A-Za-z]{3}-\d\d$")
# The fewest distinct times that are split into a past and a future.
_FEWEST_TIMES = 4
_SAMPLE = 200
# Rows that may follow the totals, such as averages or a source.
_FOOTER = 2


def find_totals(columns: Sequence[Cells], marks: Mapping[str, str]) -> list[int]:
    """A first or last row that sums the others, and any summaries below the last.

    Args:
        marks: The numeric columns' decimal marks.
    """
    n_rows = len(columns[0].lines)
    numeric = [as_numbers(cells, marks[cells.name]) for cells in columns if cells.name in marks]
    if n_rows < 3 or not numeric:
        return []
    places = [0, *range(max(n_rows - 1 - _FOOTER, 2), n_rows)]
    ends = np.array([values[places] for values in numeric])
    gapless = [v if np.isfinite(v.sum()) else v[np.isfinite(v)] for v in numeric]
    sums, sizes = np.array([[values.sum(), len(values)] for values in gapless]).T
    for at in [*range(len(places) - 1, 0, -1), 0]:
        own = ends[:, at:] if at else ends[:, :1]
        total = sums - np.nansum(own, axis=1)
        mean = total / (sizes - np.isfinite(own).sum(axis=1)).clip(1)
        summed, averaged = (np.isclose(own, v[:, None], _ROUNDED, 0) for v in (total, mean))
        rest = slice(places[at]) if at else slice(1, None)
        footer = (averaged | np.isnan(own))[:, 1:].all()
        # A small whole number can equal a sum by chance.
        telling = sum(
            np.count_nonzero(numeric[j][rest]) > 2
            and (
                abs(own[j, 0]) > 1.5 * np.nanmax(np.abs(numeric[j][rest]))
                or (own[j, 0] % 1 > 0 and np.isclose(own[j, 0], total[j], 1e-9, 0))
            )
            for j in np.flatnonzero(summed[:, 0])
        )
        agree = (summed | averaged)[np.isfinite(own[:, 0]), 0]
        if footer and _are_totals(columns, marks, places[at], agree, int(telling)):
            return places[at:] if at else [0]
    return []


def _are_totals(
    columns: Sequence[Cells], marks: Mapping[str, str], row: int, agree: np.ndarray, telling: int
) -> bool:
    """`agree` says which of the row's numbers are sums or means. Some are `telling` sums."""
    texts = [cells for cells in columns if cells.numbers is None]
    ends = [(c.name in marks, c.texts[c.codes[row]], c.counts[c.codes[row]]) for c in texts]
    for numeric, text, times in ends[:1]:
        if text.lower().rstrip(":") in _TOTALS and times == 1:
            # A company called Total has no sums, and is not among numbers.
            return bool(agree.any() or numeric or not len(agree))
    # A row of data shares its categories with other rows.
    known = any(text and times > 1 for numeric, text, times in ends if not numeric)
    doubtful = known or len(columns[0].lines) < 10
    return telling > doubtful and agree.mean() > 0.5


def find_time(columns: Sequence[Cells], parsed: Mapping[str, Any]) -> Key | None:
    """The time by which the rows are ordered, whether or not the model uses its column.

    Args:
        parsed: The days of the columns that were read as dates.
    """
    times = ((c.name, parsed[c.name] if c.name in parsed else _as_time(c)) for c in columns)
    found = [Key(name, v) for name, v in times if v is not None and np.isnan(v).mean() < 0.5]
    found.sort(key=lambda key: (not _is_sorted(key.values), -len(pd.unique(key.values))))
    if found and _is_sorted(found[0].values):
        # A year is made finer by its month, and that by its day.
        best = found[0]
        for part in found[1:] * 2:
            both = np.column_stack([best.values, part.values])
            finer = np.unique(np.nan_to_num(both), axis=0, return_inverse=True)[1].ravel() * 1.0
            if _is_sorted(finer) and len(_steps(finer)) > len(_steps(best.values)):
                best = Key(best.name, finer + 2)
        if len(_steps(best.values)) >= _FEWEST_TIMES - 1:
            return best
    # A panel starts again with each of its subjects. So do months and hours, which are small.
    return next(
        (key for key in found if np.nanmax(key.values) > 366 and _is_panel(key.values)), None
    )


def given_time(cells: Cells, mark: str) -> Key:
    remedy = "Give --time a column of dates or numbers."
    numeric = holds_numbers(cells)
    values = parse_numbers(cells, mark, remedy) if numeric else parse_dates(cells, remedy)[0]
    if len(np.unique(values[~np.isnan(values)])) < 2:
        raise ValueError(f"{quote(cells.name)} has fewer than two times. {remedy}")
    return Key(cells.name, values)


def given_groups(cells: Cells) -> Key:
    """A number for each row's group. A row without one is a group by itself."""
    groups = pd.factorize(np.array(list(map(level, cells.texts)), dtype=object))[0][cells.codes]
    alone = cells.where(BLANK.__contains__)[cells.codes]
    groups = np.where(alone, -1 - np.arange(len(groups)), groups)
    if len(np.unique(groups)) < 2:
        raise ValueError(f"{quote(cells.name)} has one value. Give --group a column with several.")
    return Key(cells.name, groups)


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
    """Numbers in the order of some texts' times, for each way to read them."""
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
