"""CSV and its relatives, read by pandas and checked for the faults that pandas hides.

pandas pads a short row, takes a long first row's extra cells for an index, drops the zeros of a
code, and lets a stray quote swallow lines. So Python's `csv` checks any file that may have these.
"""

import contextlib
import csv
import io
import re
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxkern.io.readers.header import USUAL_NAMES, Row, usual_width
from jaxkern.io.readers.source import MAX_COLUMNS, check_shape
from jaxkern.io.readers.table import SAMPLE_ROWS, Layout, Table, among_rows
from jaxkern.tables.cells import MISSING, Cells, as_text, is_code
from jaxkern.tables.names import count, fold, names_an_index
from jaxkern.tables.numerals import are_whole, is_number, marks_shown

# In order of preference: commas also occur inside numbers, and the others do not.
_SEPARATORS = "\t;|,"
# A target with so few values in the sample may hold labels, whose spelling is needed.
_FEW_VALUES = 100
# Texts at each end of a column's sample that decide whether pandas is asked for numbers.
_TESTED = 10
# Earlier versions of pandas misread the last digits unless they are asked not to.
_EXACT = {} if pd.__version__.split(".")[:2] >= ["3", "1"] else {"float_precision": "round_trip"}


class Record(NamedTuple):
    """A row, with the number of its first line and its text. A quoted cell can span lines."""

    line: int
    cells: Row
    source: list[str]


def read_delimited(
    data: bytes,
    layout: Layout,
    path: Path | None,
    target: str | None = None,
    decimal_commas: bool = False,
) -> Table:
    """Split UTF-8 text into columns, without its empty rows and the spaces around its cells.

    Args:
        path: A file with just these bytes, if there is one. pandas reads that on all cores.
        target: The column whose text is likely to be needed, which spares a second reading.
        decimal_commas: Whether the file may be a single column of numbers that have them.
    """
    if hint := re.match(rb'"?sep=([^\w"\r\n\x80-\xff])"?(?=[\r\n])', data):
        separator, data, path = hint[1].decode(), data[hint.end() :], None
    else:
        separator = _find_separator(list(islice(_lines(data), SAMPLE_ROWS)), decimal_commas)
    if separator == " " and b"\t" in data:
        data, path = data.replace(b"\t", b" "), None
    filled = (record for record in _records(_lines(data), separator) if _is_filled(record))
    head = list(islice(filled, SAMPLE_ROWS))
    if not head:
        raise ValueError("The file is empty. Give a file with one row per example.")
    check_shape(1, max(len(record.cells) for record in head))
    sample = _with_row_names([[cell.strip() for cell in r.cells] for r in head], head, separator)
    start = layout(sample)
    above = start.rows
    # Empty rows below a header are part of the data.
    last = head[above - 1]
    first_line = last.line + len(last.source) if start.header else head[above].line
    body = _Body(
        data, separator, first_line, sample[start.titles], start.header, sample[above:], target
    )
    return replace(Table.below(sample, start, *body.read(path)), separator=separator)


class _Body:
    """The rows from `first_line` on. `first` is the header or the first row."""

    def __init__(
        self,
        data: bytes,
        separator: str,
        first_line: int,
        first: Row,
        header: bool,
        sample: list[Row],
        target: str | None,
    ) -> None:
        self.data, self.separator, self.first_line = data, separator, first_line
        self.first, self.header, self.width = first, header, len(first)
        self.offset = sum(len(line.encode()) for line in islice(_lines(data), first_line - 1))
        likely = [fold(target)] if target else USUAL_NAMES
        named = (j for j, name in enumerate(first) if fold(name) in likely or str(j + 1) in likely)
        self.targets = {*named} or {self.width - 1}
        self.even = bool(sample) and all(len(row) == self.width for row in sample)
        self.columns = [{row[j] for row in sample if j < len(row)} for j in range(self.width)]

    def read(self, path: Path | None) -> tuple[list[Cells], list[int]]:
        """The columns, and the empty lines among their rows."""
        if len(self.data) > 2**26:
            check_shape(self.data.count(b"\n"), self.width)
        # `skiprows` counts rows, not lines, so the path serves only if each skipped row is a line.
        above = self.data[: self.offset].split(b"\n")
        if len(above) != self.first_line or any(line.count(b'"') % 2 for line in above):
            path = None
        mark, types = self._types()
        frame, empty = self._if_regular(mark, types, path), list[int]()
        if frame is not None:
            lines = np.arange(self.first_line, self.first_line + len(frame))
        else:
            lines, empty = self._tidy()
            if not len(lines):
                return [Cells.of("", [])] * self.width, []
            frame = self._frame(mark, types, usecols=range(self.width))
        written = cache(partial(self._frame, ".", object, usecols=range(self.width)))
        has_codes = cache(self._has_codes)

        def cells(j: int) -> Cells:
            values = frame[j]
            if j in types:
                return Cells("", lines, values.to_numpy)
            found = Cells("", lines, lambda: written()[j].to_numpy())
            if values.dtype.kind not in "iuf":
                return found
            numbers = values.to_numpy(float)
            if are_whole(numbers[:SAMPLE_ROWS]) and has_codes():
                return found
            return replace(found, numbers=numbers, mark=mark if values.dtype.kind == "f" else "")

        return list(map(cells, range(self.width))), empty

    def _types(self) -> tuple[str, dict[int, type]]:
        """The decimal mark in the sample, and the columns that pandas must leave as text."""
        types: dict[int, type] = {}
        marks = set()
        for j, texts in enumerate(self.columns):
            present = sorted(texts - MISSING)
            numeric = all(map(is_number, present[:_TESTED] + present[-_TESTED:]))
            labels = j in self.targets and len(texts) <= _FEW_VALUES
            if labels or not numeric or any(map(is_code, present[:_TESTED])):
                types[j] = object
            if numeric and "," in "".join(present):
                marks.update(marks_shown(Cells.of("", present)))
        return "," if marks == {","} and self.separator != "," else ".", types

    def _frame(
        self, mark: str, types: dict[int, type] | type, path: Path | None = None, **more: Any
    ) -> pd.DataFrame:
        file = io.BytesIO(self.data)
        file.seek(self.offset)
        numeric = [j for j in range(self.width) if isinstance(types, dict) and j not in types]
        missing = dict.fromkeys(numeric, MISSING) | {self.width: frozenset([""])}
        with warnings.catch_warnings(action="ignore", category=pd.errors.DtypeWarning):
            return pd.read_csv(
                path or file,
                skiprows=self.first_line - 1 if path else 0,
                compression=None,
                sep=r"\s+" if self.separator == " " else self.separator,
                index_col=False,
                dtype=types,
                decimal=mark,
                na_values=missing,
                keep_default_na=False,
                # Skipping spaces makes pandas a third slower, so ask only if there are any.
                skipinitialspace=self.data.find(b" ", self.offset) >= 0,
                skip_blank_lines=False,
                **_EXACT | ({"names": range(self.width)} | more),
            )

    def _if_regular(
        self, mark: str, types: dict[int, type], path: Path | None
    ) -> pd.DataFrame | None:
        """The fast path: the rows as pandas reads them, if each is one line with every cell."""
        if not self.even:
            return None
        try:
            frame = self._frame(mark, types, path, names=range(self.width + 1))
        except (pd.errors.ParserError, pd.errors.EmptyDataError):
            return None
        # pandas does not look for extra cells in the first row of each part that it reads.
        if (extra := frame.pop(self.width)).dtype.kind != "f" or extra.notna().any():
            return None
        quoted, ended = self.data.find(b'"', self.offset) >= 0, self.data.endswith(b"\n")
        if quoted and self.data.count(b"\n", self.offset) + (not ended) != len(frame):
            return None
        # A short row or an empty one lacks its last cell.
        doubtful = np.flatnonzero(_gaps(frame[self.width - 1]))
        if not len(doubtful):
            return frame
        if self.separator == " " or 4 * len(doubtful) > len(frame):
            return None
        breaks = np.frombuffer(self.data, np.uint8)[self.offset :] == ord("\n")
        starts = [self.offset, *(self.offset + 1 + np.flatnonzero(breaks)).tolist(), len(self.data)]
        if len(starts) - 1 - ended != len(frame):
            return None
        lines = (self.data[starts[row] : starts[row + 1]].decode() for row in doubtful)
        whole = (
            len(row) == self.width and any(map(str.strip, row))
            for row in _split(lines, self.separator)
        )
        return frame if all(whole) else None

    def _tidy(self) -> tuple[np.ndarray, list[int]]:
        """The slow path: check each row, and keep only those with data in `self.data`.

        Returns:
            The line numbers of the rows, and those of the empty lines among them.
        """
        kept, lines, empty = io.BytesIO(), [], []
        bare = True
        # A separator at the end of some lines only is harmless. Any other odd width shifts cells.
        needed = max(self.width - 1, max(j for j, cell in enumerate(self.first) if cell) + 1)
        source = islice(_lines(self.data), self.first_line - 1, None)
        for record in _records(source, self.separator, self.first_line):
            line, row, text = record
            if not _is_filled(record):
                empty.append(line)
                bare &= len(row) < 2
            elif len(row) == self.width or not re.match(r"#(#|\s|$)", row[0]):
                if len(row) < needed or any(map(str.strip, row[self.width :])):
                    raise self._ragged(record)
                ending = self.separator + "\n" if len(row) < self.width else "\n"
                ending = ' ""\n' if ending == " \n" else ending
                kept.write(("\n".join(part.rstrip("\r\n") for part in text) + ending).encode())
                lines.append(line)
        self.data, self.offset = kept.getvalue(), 0
        return np.array(lines, int), among_rows(empty, np.array(lines), self.first_line, bare)

    def _ragged(self, record: Record) -> ValueError:
        if len(record.source) > 1:
            return _stray_quote(record.line)
        return ValueError(
            f"Line {record.line} has {count(len(record.cells), 'cell')}, but the "
            f"{'header' if self.header else 'first row'} has {self.width}. Complete or remove the "
            "line, name every column, and quote cells that contain the separator."
        )

    def _has_codes(self) -> bool:
        """Whether any cell may start with a zero that another digit follows."""
        signs = np.frombuffer(self.data, np.uint8)[max(self.offset - 1, 0) :]
        for start in range(0, len(signs), 2**18):
            digits = signs[start : start + 2**18 + 2] - np.uint8(ord("0"))
            inside = (digits[:-2] < 10) | (digits[:-2] == np.uint8(ord(".") - ord("0") + 256))
            if ((digits[1:-1] == 0) & (digits[2:] < 10) & ~inside).any():
                return True
        return False


def _gaps(column: pd.Series) -> np.ndarray:
    if column.dtype.kind in "iuf":
        return column.isna().to_numpy()
    blank = [value for value in pd.unique(column.to_numpy()) if not as_text(value)]
    return column.isin(blank).to_numpy() if blank else np.zeros(len(column), bool)


def _lines(data: bytes) -> Iterator[str]:
    """The lines with their ends. An overlong one is refused before it is split into cells."""
    file = io.TextIOWrapper(io.BytesIO(data), "utf-8", newline="")
    for line in iter(partial(file.readline, longest := 2**24), ""):
        if len(line) == longest:
            raise ValueError(
                f"A line is over the limit of {longest:,} characters, or of {MAX_COLUMNS:,} "
                "columns. Use LIBSVM text or .npz."
            )
        yield line


def _is_filled(record: Record) -> bool:
    return any(map(str.strip, record.cells))


def _split(lines: Iterable[str], separator: str, **more: Any) -> Iterator[Row]:
    lines = (line.strip() + "\n" for line in lines) if separator == " " else lines
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, **more)


def _records(lines: Iterable[str], separator: str, line: int = 1) -> Iterator[Record]:
    source: list[str] = []

    def noted() -> Iterator[str]:
        for text in lines:
            source.append(text)
            yield text

    try:
        for cells in _split(noted(), separator):
            # A space after a closing quote is harmless, but an open quote swallows later rows.
            if len(source) > 1 or (cells and cells[-1].endswith(("\n", "\r"))):
                next(_split(source, separator, strict=True))
                if len(source) > 1 and _holds_rows(cells, source, separator):
                    raise _stray_quote(line)
            yield Record(line, cells, source[:])
            line += len(source)
            source.clear()
    except csv.Error as error:
        raise _stray_quote(line, f" or an overlong cell ({error})") from error


def _holds_rows(cells: Row, source: list[str], separator: str) -> bool:
    """Whether each line of a multi-line record looks like a whole row, as after a stray quote."""

    def numbers(row: Row) -> int:
        return sum(is_number(cell.strip()) or cell.strip() in MISSING for cell in row)

    rows = list(filter(None, _split(source, separator, quoting=csv.QUOTE_NONE)))
    alike = (len(row) >= len(cells) > 1 and numbers(row) >= numbers(cells) for row in rows)
    return len(rows) > 1 and all(alike)


def _stray_quote(line: int, more: str = "") -> ValueError:
    return ValueError(
        f"The row at line {line} has a stray quote{more}, which takes in later lines. Close the "
        'quote, and double any " inside it.'
    )


def _find_separator(source: list[str], decimal_commas: bool) -> str:
    """The separator that splits the most rows into the same number of cells."""
    lines = [line.strip() for line in source if line.strip()]
    if decimal_commas and all(map(is_number, lines[bool(lines and "," not in lines[0]) :])):
        return ";"

    def filled_rows(lines: list[str], separator: str) -> list[Row]:
        rows: list[Row] = []
        with contextlib.suppress(csv.Error):
            rows.extend(row for row in _split(lines, separator) if any(map(str.strip, row)))
        return rows

    shares = {}
    for separator in _SEPARATORS:
        rows = filled_rows(source, separator) if any(separator in line for line in source) else []
        widths = Counter(len(row) for row in rows if len(row) > 1)
        # A separator that only a title or a few cells contain is none.
        if 2 * widths.total() >= len(rows) > 0 or (widths and len(rows[-1]) > 1):
            shares[separator] = max(widths.values()) / len(rows)
    best, last = max(shares, key=shares.__getitem__, default=None), lines[-3:][1:] or lines
    if best == "\t":
        # Rows of space-separated numbers may end in a tab and a name.
        last = [line.partition("\t")[0] for line in last]
        spaced = all(not is_number(text) and all(map(is_number, text.split())) for text in last)
        return " " if spaced else best
    spaced = bool(last) and all(sum(map(is_number, row)) > 1 for row in filled_rows(last, " "))
    return best or (" " if spaced else ",")


def _with_row_names(sample: list[Row], head: list[Record], separator: str) -> list[Row]:
    """The rows, with an empty name for a first column of row names, which R leaves out."""
    width = usual_width(sample)
    first = next(position for position, row in enumerate(sample) if len(row) == width)
    names, rows = sample[first - 1], sample[first:]
    if not (first and len(names) == width - 1 and all(names) and any(row[-1] for row in rows)):
        return sample
    labels = [row[0] for row in rows]
    quoted = head[first].source[0].startswith('"') and head[first - 1].source[0].startswith('"')
    if any(map(is_number, names)) or names_an_index(names[0]) or len(set(labels)) < len(labels):
        return sample
    # The shorter row may be a title above the header, or the first cells may be measurements.
    if not (quoted or (len(names) > 1 and any(map(is_number, rows[0][1:])))):
        return sample
    if any(is_number(label) and not label.isdecimal() for label in labels):
        return sample
    # An unquoted decimal comma also makes a row one cell longer.
    if separator == "," and not quoted and not any("." in cell for row in rows for cell in row):
        return sample
    return [*sample[: first - 1], ["", *names], *rows]
