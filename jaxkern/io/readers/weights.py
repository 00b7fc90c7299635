"""The column that says how many copies of itself each row stands for."""

import numpy as np

from jaxkern.io.readers.table import Table
from jaxkern.tables.cells import Cells
from jaxkern.tables.names import count, quote
from jaxkern.tables.numerals import as_numbers, parse_numbers

_REMEDY = "A weight is the number of copies of its row: give 0 or more."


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
    weights = parse_numbers(cells, mark, _REMEDY)
    for row in np.flatnonzero(~(weights >= 0))[:1]:
        found = "no weight" if np.isnan(weights[row]) else f"the weight {weights[row]:g}"
        raise ValueError(
            f"{cells.unit} {cells.lines[row]} has {found} in column {quote(cells.name)}. {_REMEDY}"
        )
    return weights
