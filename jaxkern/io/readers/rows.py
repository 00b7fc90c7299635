"""What a table's rows are to each other: a last row of totals, an order in time, and groups."""

import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxkern.io.cells import BLANK, Cells
from jaxkern.io.columns import holds_numbers, level
from jaxkern.io.dates import holds_dates, parse_dates
from jaxkern.io.names import quote
from jaxkern.io.numerals import are_whole, as_numbers, parse_numbers
from jaxkern.io.schema import Key

_TOTALS = ("total", "totals", "grand total", "sum")
# A sum of rounded numbers is this near the rounded sum.
_ROUNDED = 2e-3
_TIME_NAME = re.compile(
    r"(?i:(^|[\W_])(t|ts|time|timestamp|epoch|date|datetime|day|week|month|quarter|period|year|yr"
    r"|zeit|datum|jahr|fecha|año|année|anno|ano)s?($|[\W_]))|[a-z](Time|Date|Year)"
)
# Rows are in time order if this share of the steps between them goes one way. A panel starts
# again with each of its subjects.
_ORDERED = 0.85
# The fewest distinct times that can be split into a past and a future.
FEWEST_TIMES = 5
_SAMPLE = 200


def ends_in_totals(columns: Sequence[Cells], marks: Mapping[str, str]) -> bool:
    """Whether the last row sums the others. `marks` has the numeric columns' decimal marks."""
    if len(columns[0].lines) < 3:
        return False
    filled = matching = telling = 0
    for cells in (cells for cells in columns if cells.name in marks):
        values = as_numbers(cells, marks[cells.name])
        last, above = values[-1], values[:-1]
        if np.isfinite(last):
            total = above.sum()
            error = abs(last - (np.nansum(above) if np.isnan(total) else total))
            filled += 1
            if error <= _ROUNDED * abs(last):
                matching += 1
                # A small whole number can equal a sum by chance.
                exact = last % 1 and error < 1e-9 * abs(last)
                far = abs(last) > 1.5 * np.nanmax(np.abs(above), initial=0)
                telling += bool((exact or far) and np.count_nonzero(above) > 2)
    texts = [cells for cells in columns if cells.numbers is None]
    ends = [(cells.texts[cells.codes[-1]], cells.counts[cells.codes[-1]]) for cells in texts]
    if any(text.lower().rstrip(":") in _TOTALS and times == 1 for text, times in ends[:1]):
        # A company called Total has no sums and no gaps.
        return bool(matching or filled < len(marks) or any(not text for text, _ in ends))
    # A row of data shares its categories with other rows.
    known = [
        text and times > 1
        for cells, (text, times) in zip(texts, ends, strict=True)
        if cells.name not in marks
    ]
    if len(columns[0].lines) < 10 and telling < 2:
        return False
    return telling > 0 and 2 * matching > filled and (telling > 1 or not any(known))


def find_time(columns: Sequence[Cells], parsed: Mapping[str, Any]) -> Key | None:
    """The column by whose time the rows are ordered, whether or not the model uses it.

    Args:
        parsed: The days of the columns that were read as dates.
    """
    found = []
    for cells in columns:
        values = parsed[cells.name] if cells.name in parsed else _as_time(cells)
        if values is not None and _is_ordered(values):
            found.append(Key(cells.name, values))
    # Of a year, a month and a date, the finest is the time. A month alone starts again.
    return max(
        found, key=lambda key: (_is_sorted(key.values), len(pd.unique(key.values))), default=None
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
        return values if _TIME_NAME.search(cells.name) or _are_stamps(values) else None
    if holds_dates(cells):
        try:
            return parse_dates(cells, "")[0]
        except ValueError:
            pass
    # Any other spelling, such as 2000Q1 or 12:30:05, can still show that the rows are in order.
    texts = cells.texts[cells.present]
    sample = texts[:: 1 + len(texts) // _SAMPLE]
    if not all(re.search(r"\d:\d\d|(1[89]|20)\d\d\D|\D(1[89]|20)\d\d|\d/\d+/", t) for t in sample):
        return None
    for day_first in (False, True):
        with warnings.catch_warnings(action="ignore"):
            times = pd.to_datetime(
                sample, errors="coerce", format="mixed", dayfirst=day_first, utc=True
            )
        if len(times) and times.notna().all() and _is_sorted(times.asi8):
            codes = np.where(cells.present[cells.codes], cells.codes, np.nan)
            return codes if times[0] < times[-1] else -codes
    return None


def _are_stamps(values: np.ndarray) -> bool:
    """Whether numbers are dates as 20240131 or 202401, or Unix time from 1979 to 2100."""
    ends = values[[0, len(values) // 2, -1]]
    if any(((ends >= 3e8 * unit) & (ends < 4.1e9 * unit)).all() for unit in (1, 1e3, 1e6, 1e9)):
        return True
    for unit in (1, 100):
        if ((ends >= 190001 * unit) & (ends < 210013 * unit)).all():
            months = values[~np.isnan(values)] // unit % 100
            return bool(((months >= 1) & (months <= 12)).all() and are_whole(values))
    return False


def _steps(values: np.ndarray) -> np.ndarray:
    steps = np.sign(np.diff(values[~np.isnan(values)]))
    return steps[steps != 0]


def _is_sorted(values: np.ndarray) -> bool:
    steps = _steps(values)
    return bool(abs(steps.sum()) == len(steps))


def _is_ordered(values: np.ndarray) -> bool:
    steps = _steps(values)
    if len(steps) < FEWEST_TIMES - 1 or np.isnan(values).mean() > 0.5:
        return False
    return bool(abs(steps.mean()) >= 2 * _ORDERED - 1)
