"""The roles of a table's rows: totals to skip, an order in time, groups and weights."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from jaxkern.io.readers.table import Table
from jaxkern.tables.categories import level
from jaxkern.tables.cells import BLANK, Cells
from jaxkern.tables.columns import holds_numbers
from jaxkern.tables.dates import parse_dates
from jaxkern.tables.names import count, quote
from jaxkern.tables.numerals import as_numbers, parse_numbers
from jaxkern.tables.schema import Key
from jaxkern.tables.time_order import find_time

_TOTALS = ("total", "totals", "grand total", "sum")
# The relative tolerance between a printed total and the sum of the rounded numbers above it.
_ROUNDED = 2e-3
# Rows that may follow the totals, such as averages or a source.
_FOOTER = 2
_WEIGHT_REMEDY = "A weight is the number of copies of its row: give 0 or more."


def without_totals(table: Table, marks: Mapping[str, str], notes: list[str]) -> Table:
    if not (found := _find_totals(table.columns, marks)):
        return table
    lines, unit = table.lines[found].tolist(), table.columns[0].unit.lower()
    more = f", and {count(len(lines) - 1, 'row')} below it" if len(lines) > 1 else ""
    notes.append(f"Skipped {unit} {lines[0]}, a row of totals{more}.")
    kept = np.delete(np.arange(len(table.lines)), found)
    return replace(table.take(kept), empty_lines=[*table.empty_lines, *lines])


def _find_totals(columns: Sequence[Cells], marks: Mapping[str, str]) -> list[int]:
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
    """Whether a candidate row holds totals, judged by its label and its numbers.

    Args:
        agree: Which of the row's numbers equal their column's sum or mean.
        telling: How many are sums too large or too precise to be so by chance.
    """
    texts = [cells for cells in columns if cells.numbers is None]
    ends = [(c.name in marks, c.texts[c.codes[row]], c.counts[c.codes[row]]) for c in texts]
    for numeric, text, times in ends[:1]:
        if text.lower().rstrip(":") in _TOTALS and times == 1:
            # It could be a company called Total, unless it has a sum or stands in a numeric column.
            return bool(agree.any() or numeric or not len(agree))
    # A row of data shares its categories with other rows.
    known = any(text and times > 1 for numeric, text, times in ends if not numeric)
    doubtful = known or len(columns[0].lines) < 10
    return telling > doubtful and agree.mean() > 0.5


def time_order(
    table: Table,
    time: str | bool,
    target: str,
    days: Mapping[str, np.ndarray],
    marks: Mapping[str, str],
    notes: list[str],
) -> Key | None:
    """The column that `time` names, or if that is True any by which the rows are sorted."""
    if isinstance(time, str):
        return _given_time(table.column(time), marks.get(time, "."))
    others = [cells for cells in table.columns if cells.name != target]
    if found := find_time(others, days) if time else None:
        notes.append(
            f"The rows are in time order by {quote(found.name)}, so tuning and scores look "
            "forward only. Override with --no-time."
        )
    return found


def _given_time(cells: Cells, mark: str) -> Key:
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


def without_weightless(table: Table, name: str, mark: str, notes: list[str]) -> Table:
    """The table without its rows of weight 0, so that nothing is inferred from them."""
    cells = table.column(name)
    weightless = as_numbers(cells, mark) == 0
    if weightless.all():
        raise ValueError(f"Every weight in column {quote(name)} is 0, which leaves no row.")
    if not weightless.any():
        return table
    notes.append(
        f"Left out {count(int(weightless.sum()), 'row')} of weight 0, the first at "
        f"{cells.unit.lower()} {cells.lines[weightless.argmax()]}."
    )
    return table.take(~weightless)


def read_weights(cells: Cells, mark: str) -> np.ndarray:
    weights = parse_numbers(cells, mark, _WEIGHT_REMEDY)
    for row in np.flatnonzero(~(weights >= 0))[:1]:
        found = "no weight" if np.isnan(weights[row]) else f"the weight {weights[row]:g}"
        raise ValueError(
            f"{cells.unit} {cells.lines[row]} has {found} in column {quote(cells.name)}. "
            + _WEIGHT_REMEDY
        )
    return weights
