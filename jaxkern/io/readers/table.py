"""What every reader of a table gives: named columns of cells."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from jaxkern.io.readers.header import Row, Start
from jaxkern.tables.cells import Cells, as_text
from jaxkern.tables.names import count, listing, numbered

# The rows from which a layout is judged.
SAMPLE_ROWS = 200

Layout = Callable[[list[Row]], Start]


@dataclass(frozen=True)
class Table:
    """Columns of equal length.

    Attributes:
        empty_lines: The empty rows among the data.
        unnamed: The columns whose cell in the header is empty, as that of an index is.
        subheader: The words in any further rows of the header.
        orders: The categories of the columns to which the file gives an order, from the lowest.
        zones: The time zone of each column to which the file gives one by name.
        unusable: What some columns hold in place of a single value, such as "lists".
    """

    columns: list[Cells]
    header: bool = True
    notes: list[str] = field(default_factory=list)
    empty_lines: list[int] = field(default_factory=list)
    unnamed: frozenset[str] = frozenset()
    separator: str = ""
    subheader: tuple[str, ...] = ()
    orders: dict[str, list[str]] = field(default_factory=dict)
    zones: dict[str, str] = field(default_factory=dict)
    unusable: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of_frame(
        cls, frame: pd.DataFrame, declared: Collection[str] = (), lines: np.ndarray | None = None
    ) -> "Table":
        """The frame's columns, of which the file has `declared` some to be categories."""
        if not frame.size:
            raise ValueError("The file has no rows. Give a file with one row per example.")
        columns = [
            Cells.of(as_text(name), values.reset_index(drop=True), lines)
            for name, values in frame.items()
        ]
        return cls([replace(c, declared=c.declared or c.name in declared) for c in columns])

    @classmethod
    def below(
        cls, sample: list[Row], start: Start, columns: list[Cells], empty_lines: list[int]
    ) -> "Table":
        """The table whose first rows are `sample`, from the columns below its `start`."""
        if not len(columns[0].lines):
            raise ValueError("The file has a header but no rows. Add rows, or give --no-header.")
        notes = [f"Skipped {count(start.titles, 'line')} above the table."] if start.titles else []
        if start.underlined:
            notes.append("Skipped the row of dashes below the header.")
        further = sample[start.rows - start.subheaders : start.rows]
        words = tuple(dict.fromkeys(cell for row in further for cell in row if cell))
        if further:
            notes.append(
                f"Skipped {count(len(further), 'row')} below the header, with {listing(words, 3)}: "
                "more headings, not data."
            )
        first, named, unnamed = sample[start.titles], [], set()
        for cells, cell, name in zip(columns, first, numbered(len(first)), strict=True):
            if start.header and not cell:
                if cells.empty:
                    continue
                while name in first:
                    name += "'"
                unnamed.add(name)
            named.append(replace(cells, name=cell if start.header and cell else name))
        return cls(named, start.header, notes, empty_lines, frozenset(unnamed), subheader=words)

    @property
    def names(self) -> list[str]:
        return [cells.name for cells in self.columns]

    @property
    def lines(self) -> np.ndarray:
        return self.columns[0].lines

    def column(self, name: str) -> Cells:
        return self.columns[self.names.index(name)]

    def take(self, rows: np.ndarray) -> "Table":
        return replace(self, columns=[cells.take(rows) for cells in self.columns])

    def without_empty_end(self) -> "Table":
        columns = list(self.columns)
        while len(columns) > 1 and columns[-1].empty:
            columns.pop()
        return replace(self, columns=columns)


def among_rows(empty: Sequence[int], lines: np.ndarray, first: int, bare: bool = True) -> list[int]:
    """The `empty` lines from the `first` line of data to the last row.

    There are none if they are `bare` (without separators) and one follows every row. Those are only
    the doubled line ends that Python's `csv` writes on Windows.
    """
    inside = [line for line in empty if len(lines) and first <= line < lines[-1]]
    return [] if bare and len(lines) > 2 and (np.diff(lines) == 2).all() else inside
