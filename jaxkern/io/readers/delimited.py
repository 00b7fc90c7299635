"""CSV and its relatives: from text to columns of cells."""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice

import numpy as np
import pandas as pd

from jaxkern.io.cells import Cells
from jaxkern.io.names import count, numbered, quote
from jaxkern.io.readers.numerals import is_number

MAX_COLUMNS = 20_000
SAMPLE_ROWS = 200
_CHUNK_CELLS = 2**18
# In order of preference: commas also occur inside numbers, and the others do not.
_SEPARATORS = "\t;|,"
_TOTALS = ("total", "totals", "grand total", "sum")

Row = list[str]
# From a table's first rows, the number of title rows and whether a header follows them.
Layout = Callable[[list[Row]], tuple[int, bool]]


@dataclass(frozen=True)
class Table:
    columns: list[Cells]
    header: bool
    separator: str
    notes: list[str]

    @property
    def names(self) -> list[str]:
        return [cells.name for cells in self.columns]


def read_delimited(text: str, layout: Layout, decimal_commas: bool = False) -> Table:
    """Split text into columns, without its empty rows and the spaces around its cells."""
    source = io.StringIO(text, newline=None).readlines()
    if hint := re.match(r'"?sep=([^\w"\r\n])"?[\r\n]', text):
        separator, source[0] = hint[1], ""
    else:
        separator = _find_separator(source[:SAMPLE_ROWS], decimal_commas)
    sample = [
        [cell.strip() for cell in row] for _, row in islice(_rows(source, separator), SAMPLE_ROWS)
    ]
    if not sample:
        raise ValueError("The file is empty. Give a file with one row per example.")
    if max(map(len, sample)) > MAX_COLUMNS:
        raise ValueError(
            f"The table is over the limit of {MAX_COLUMNS:,} columns. Use LIBSVM text or .npz."
        )
    titles, header = layout(sample)
    notes = [f"Skipped {count(titles, 'line')} above the table."] if titles else []
    first = sample[titles]
    grid, lines = _grid(islice(_rows(source, separator), titles + header, None), first, header)
    if header and len(grid) > 1 and all(re.fullmatch("-*", cell) for cell in grid[0]):
        notes.append(f"Skipped line {lines[0]}, a row of dashes.")
        grid, lines = grid[1:], lines[1:]
    if not len(grid):
        raise ValueError("The file has a header but no rows. Add rows, or give --no-header.")
    opening = grid[-1, 0]
    if len(grid) > 2 and opening.lower().rstrip(":") in _TOTALS and opening not in grid[:-1, 0]:
        notes.append(f"Skipped line {lines[-1]}, a row of totals ({quote(opening)}).")
        grid, lines = grid[:-1], lines[:-1]
    columns = []
    for position, fallback in enumerate(numbered(len(first))):
        name = first[position] if header else fallback
        if name or any(grid[:, position]):
            while not name and fallback in first:
                fallback += "'"
            columns.append(Cells.of(name or fallback, grid[:, position], lines))
    return Table(columns, header, separator, notes)


def usual_width(rows: list[Row]) -> int:
    """The commonest number of cells, a later row's in a tie: titles come first."""
    return Counter(map(len, reversed(rows))).most_common(1)[0][0]


def _rows(lines: list[str], separator: str, check: bool = True) -> Iterator[tuple[int, Row]]:
    """The rows that are not empty, each with the number of its first line."""
    read = partial(csv.reader, delimiter=separator, skipinitialspace=True)
    reader, done = read(map(str.strip, lines) if separator == " " else lines), 0
    try:
        for row in reader:
            # A space after a closing quote is harmless, but an open quote swallows later rows.
            if check and reader.line_num > done + 1:
                next(read(lines[done : reader.line_num], strict=True))
            if any(map(str.strip, row)):
                yield done + 1, row
            done = reader.line_num
    except csv.Error as error:
        if check:
            raise ValueError(
                f"The row at line {done + 1} has a stray quote or an overlong cell ({error}). "
                'Close the quote, and double any " inside it.'
            ) from error


def _find_separator(source: list[str], decimal_commas: bool) -> str:
    """The separator that splits the most rows into the same number of cells."""
    lines = [line.strip() for line in source if line.strip()]
    if decimal_commas and all(map(is_number, lines[bool(lines and "," not in lines[0]) :])):
        return ";"
    shares = {}
    for separator in _SEPARATORS:
        rows = [row for _, row in _rows(source, separator, check=False)]
        widths = Counter(len(row) for row in rows if len(row) > 1)
        # A separator that only a title or a few cells contain is none.
        if 2 * widths.total() >= len(rows) > 0 or (widths and len(rows[-1]) > 1):
            shares[separator] = max(widths.values()) / len(rows)
    if shares:
        return max(shares, key=shares.__getitem__)
    spaced = lines and all(
        sum(map(is_number, line.split())) > 1 for line in lines[-3:][1:] or lines
    )
    return " " if spaced else ","


def _grid(rows: Iterator[tuple[int, Row]], first: Row, header: bool) -> tuple[np.ndarray, ...]:
    width = len(first)
    # A separator at the end of some lines only is harmless. Any other odd width shifts cells.
    needed = max(position for position, cell in enumerate(first) if cell) + 1
    blocks, lines = [np.empty((0, width), dtype=object)], []
    while chunk := list(islice(rows, 1 + _CHUNK_CELLS // width)):
        flat: Row = []
        for line, row in chunk:
            if len(row) != width:
                if re.match(r"#(#|\s|$)", row[0]):
                    continue
                if len(row) < max(needed, width - 1) or any(map(str.strip, row[width:])):
                    raise ValueError(
                        f"Line {line} has {count(len(row), 'cell')}, but the "
                        f"{'header' if header else 'first row'} has {width}. Complete or remove "
                        "the line, and quote cells that contain the separator."
                    )
                row = [*row, ""][:width]
            flat += row
            lines.append(line)
        blocks.append(_stripped(flat).reshape(-1, width))
    return np.concatenate(blocks), np.array(lines)


def _stripped(cells: Row) -> np.ndarray:
    """Equal cells share one string where many are equal, which bounds a large table's memory."""
    sample = cells[: _CHUNK_CELLS // 16]
    if len(set(sample)) > 0.9 * len(sample):
        return np.fromiter(map(str.strip, cells), object, len(cells))
    codes, texts = pd.factorize(np.array(cells, dtype=object))
    return np.fromiter(map(str.strip, texts), object, len(texts))[codes]
