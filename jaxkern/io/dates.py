"""Dates as numbers: days since 1970-01-01, in UTC where they have an offset."""

import re

import numpy as np
import pandas as pd

from jaxkern.io.cells import Cells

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
_FORMATS = ["ISO8601", *(day + time for day in _DAYS for time in _TIMES), *_MONTHS]


def holds_dates(cells: Cells) -> bool:
    if cells.numbers is not None or not cells.present.any():
        return False
    # A season such as 2011-12 looks like a month, until 2012-13 follows.
    months = all(map(_MONTH.fullmatch, cells.texts[cells.present]))
    return months or holds_days(cells)


def holds_days(cells: Cells) -> bool:
    return cells.mostly(cells.where(_DATE.fullmatch))


def parse_dates(cells: Cells, remedy: str, trained: str = "") -> tuple[np.ndarray, str]:
    """Days for each row, and their format: the training file's, or the only one that fits."""
    # ISO 8601 alone would take any four digits for a year.
    texts = np.where(
        cells.where(lambda t: _DATE.fullmatch(t) or _MONTH.fullmatch(t)), cells.texts, ""
    )
    texts = np.array([text.removesuffix(" UTC").removesuffix(" GMT") for text in texts], object)
    if trained and not np.isnan((days := _days(texts, trained))[cells.present]).any():
        return days[cells.codes], trained
    sample = texts[texts != ""][:20]
    formats = [form for form in _FORMATS if not np.isnan(_days(sample, form)).all()]
    readings = {form: _days(texts, form) for form in formats or _FORMATS[:1]}
    wrong = {form: np.isnan(days) & cells.present for form, days in readings.items()}
    best = min(wrong, key=lambda form: wrong[form].sum())
    if wrong[best].any():
        raise ValueError(
            f"{cells.cite(wrong[best])}, which is not a date like the others. {remedy}"
        )
    for form, days in readings.items():
        differs = cells.present & (days != readings[best])
        if differs.any() and not wrong[form].any():
            raise ValueError(
                f"{cells.cite(differs)}, where either the day or the month may come first. "
                "Write the dates as YYYY-MM-DD, or leave them out of training with --drop."
            )
    return readings[best][cells.codes], best


def _days(texts: np.ndarray, form: str) -> np.ndarray:
    moments = pd.to_datetime(texts, format=form, errors="coerce", utc=True)
    return np.asarray((moments - pd.Timestamp("1970-01-01", tz="UTC")) / pd.Timedelta(days=1))
