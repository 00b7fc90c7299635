"""Tables whose cells have types: Parquet, workbooks, ARFF and JSON Lines. A library reads each."""

import importlib
import io
import json
import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice, zip_longest
from typing import Any

import numpy as np
import pandas as pd

from jaxkern.io.cells import Cells, as_text
from jaxkern.io.names import fold, listing, quote
from jaxkern.io.readers.source import check_shape, check_size
from jaxkern.io.readers.table import SAMPLE_ROWS, Layout, Table, among_rows

# Objects inside objects that a row of JSON may have.
MAX_DEPTH = 32
# As in Excel.
_SHEET_ROWS = 2**20
_MERGED = re.compile(rb'mergeCell ref="([A-Z]{1,3}\d+:[A-Z]{1,3}\d+)"')
_UNCOMPUTED = re.compile(rb'<c r="(\w+)"(?![^>]*t="str")[^>]*><f>[^<]*</f>(?:<v ?/>|<v></v>)?</c>')
_ARFF_START = re.compile(rb"\s*+(?:%[^\n\r]*+\s*+)*+@relation\s", re.IGNORECASE)
_ATTRIBUTE = re.compile(r"""(?im)^[ \t]*@attribute\s+('[^']*'|"[^"]*"|[^\s{]+)(.*)""")
_JAVA_FIELDS = dict(
    zip(
        ["yyyy", "yy", "MMM", "MM", "dd", "HH", "mm", "ss", "'"],
        [*(f"%{c}" for c in "YybmdHMS"), ""],
        strict=True,
    )
)


def is_arff(data: bytes) -> bool:
    return bool(_ARFF_START.match(data))


def is_json(data: bytes) -> bool:
    """Whether it starts with an object, after a few lines of comments at most."""
    return bool(
        re.match(
            rb'\s*+(?:(?:#|//|```).*+\s*+){0,20}(?:\[\s*+)?\{\s*+["}]|\[[^]\n]*,[^]\n]*\]\r?$',
            data,
            re.M,
        )
    )


def read_parquet(data: bytes) -> Table:
    parquet = _library("pyarrow.parquet", "Parquet", "parquet")
    with _reading("Parquet"):
        file = parquet.ParquetFile(io.BytesIO(data))
        size = file.metadata
        groups = [size.row_group(k).total_byte_size for k in range(size.num_row_groups)]
    check_shape(size.num_rows, size.num_columns)
    check_size(sum(groups))
    with _reading("Parquet"):
        frame = file.read().to_pandas(integer_object_nulls=True)
    # An index of numbers without a name only counts the rows.
    useless = frame.index.names == [None] and frame.index.dtype.kind in "iuf"
    frame = frame.reset_index(drop=useless, allow_duplicates=True)
    described = (file.schema_arrow.pandas_metadata or {}).get("columns", [])
    declared = {each["name"] for each in described if each["pandas_type"] == "categorical"}
    return _table(frame, declared)


def read_arff(data: bytes) -> Table:
    arff = _library("arff", "ARFF", "arff")
    text, formats = io.TextIOWrapper(io.BytesIO(data), "utf-8").read(), {}

    def declaration(found: re.Match[str]) -> str:
        # The library has no dates and would cut fractions off an integer, so it gives text.
        name, kind = found[1], re.sub(r"\s+%[^'\"}]*$", "", found[2]).strip()
        formats[name.strip("'\"")] = kind[4:].strip(" \t'\"") * (kind[:4].lower() == "date")
        scalar = re.match(r"(?i)(numeric|real|integer|date)\b", kind)
        return f"@attribute {name} {'string' if scalar else kind}"

    text = re.sub(r"(?i)@relation\s+", "@relation ", _ATTRIBUTE.sub(declaration, text), count=1)
    # Sparse rows leave out their zeros.
    check_shape(text.count("\n"), len(formats))
    with _reading("ARFF"):
        found = arff.loads(text)
    frame = pd.DataFrame(found["data"], columns=[n for n, _ in found["attributes"]], dtype=object)
    for name, form in formats.items():
        # Only these leave it open whether the day or the month comes first.
        if form.startswith(("dd", "MM")) and name in frame:
            with _reading("ARFF"):
                pattern = re.sub("|".join(_JAVA_FIELDS), lambda part: _JAVA_FIELDS[part[0]], form)
                frame[name] = pd.to_datetime(frame[name], format=pattern)
    return _table(frame, {name for name, kind in found["attributes"] if isinstance(kind, list)})


def read_json_lines(data: bytes) -> Table:
    """One object per line. A nested object gives columns such as `address.town`."""
    if data.lstrip().startswith(b"[") or (b"\n" not in data.strip() and b':{"0":' in data[:1000]):
        raise ValueError(
            "The file is one JSON array or table, or has arrays for rows. Write one object per "
            "line, as pandas does with to_json(orient='records', lines=True)."
        )
    rows, lines, names = [], [], set[str]()
    for number, line in enumerate(data.splitlines(), 1):
        if line.strip() and not line.lstrip().startswith((b"#", b"//")):
            try:
                rows.append(dict(_flattened(json.loads(line))))
            except (ValueError, AttributeError, RecursionError) as error:
                raise ValueError(
                    f"Line {number} is not a JSON object nested at most {MAX_DEPTH} deep "
                    f"({getattr(error, 'msg', type(error).__name__)}). Write one on each line."
                ) from error
            lines.append(number)
            names.update(rows[-1])
            check_shape(len(rows), len(names))
    frame = pd.DataFrame(rows, dtype=object)
    # The last column may be taken for the target, so it is not a key that only turns up later.
    order = sorted(frame, key=lambda name: [name] == list(rows[0])[-1:])
    return _table(frame[order], set(), np.array(lines))


def _flattened(row: dict[str, Any], path: tuple[str, ...] = ()) -> Iterator[tuple[str, Any]]:
    if len(path) >= MAX_DEPTH:
        raise RecursionError
    for name, value in row.items():
        if isinstance(value, dict):
            yield from _flattened(value, (*path, name))
        else:
            yield ".".join((*path, name)), value


def read_workbook(data: bytes, layout: Layout, sheet: str | None) -> Table:
    """A sheet of an .xlsx file. A formula counts as the value that was saved with it."""
    openpyxl = _library("openpyxl", "a workbook", "excel")
    # It warns of styles and extensions, which hold no data.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        with _reading("a workbook"):
            sheets = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True)
        chosen = _choose_sheet(sheets.worksheets, sheet)
        rows = dict(_filled_rows(chosen))
    if not rows:
        raise ValueError(f"The sheet {quote(chosen.title)} is empty. Give one row per example.")
    # The library's quick mode gives neither merged ranges nor a sign of a formula without a value.
    xml = zipfile.ZipFile(io.BytesIO(data)).read(chosen._worksheet_path)
    if found := _UNCOMPUTED.search(xml):
        raise ValueError(
            f"The formula in {found[1].decode()} was saved without its value. Open the workbook in "
            "a spreadsheet program, and save it again."
        )
    padded = list(zip(*zip_longest(*rows.values()), strict=True))
    grid = pd.DataFrame(padded, list(rows), dtype=object).dropna(axis=1, how="all")
    sample = [list(map(as_text, row)) for row in grid[:SAMPLE_ROWS].to_numpy()]
    start = layout(sample)
    above = start.titles + start.header + start.underlined
    lines = grid.index.to_numpy()[above:]
    # A cell that is merged down several rows holds for each of them.
    for merged in _MERGED.findall(xml):
        column, top, _, bottom = openpyxl.utils.range_boundaries(merged.decode())
        if top in grid.index[above:] and column - 1 in grid:
            grid.loc[top:bottom, column - 1] = grid.loc[top, column - 1]
    columns = [Cells.of("", values[above:], lines, "Row") for _, values in _columns(grid)]
    first = grid.index[above - start.header] + start.header
    empty = among_rows(sorted(set(range(first, max(rows))) - rows.keys()), lines, first)
    table = Table.below(sample, start, columns, empty)
    notes = [f"Read the sheet {quote(chosen.title)}."] * (len(sheets.worksheets) > 1)
    return replace(table, notes=notes + table.notes)


def _choose_sheet(sheets: list[Any], name: str | None) -> Any:
    if name is None:
        shown = [sheet for sheet in sheets if sheet.sheet_state == "visible"] or sheets
        heads = [[row for _, row in islice(_filled_rows(sheet), 20)] for sheet in shown]
        # A sheet of remarks has one cell in a row.
        wide = [sum(pd.notna(row).sum() > 1 for row in head) > 1 for head in heads]
        marks = wide if any(wide) else list(map(bool, heads))
        found = [sheet for sheet, mark in zip(shown, marks, strict=True) if mark] or shown[:1]
    else:
        found = [sheet for sheet in sheets if fold(sheet.title) == fold(name)]
    if len(found) != 1:
        cause = "Several sheets hold a table" if found else f"There is no sheet {quote(name or '')}"
        names = listing(sheet.title for sheet in found or sheets)
        raise ValueError(f"{cause}. Choose among {names} with --sheet.")
    return found[0]


def _filled_rows(sheet: Any) -> Iterator[tuple[int, list[Any]]]:
    """The rows that have a value, with their numbers."""
    # Some programs state a sheet's size wrongly, and the library would cut it to that.
    sheet.reset_dimensions()
    rows, filled, width = enumerate(sheet.iter_rows(values_only=True), 1), 0, 0
    while True:
        with _reading("a workbook"):
            number, row = next(rows, (0, ()))
        if not number:
            return
        if any(map(as_text, row)):
            filled, width = filled + 1, max(width, len(row))
            check_shape(filled, width)
            yield number, list(row)
        # The library makes up the rows that a file skips, however many.
        if number > _SHEET_ROWS:
            raise ValueError(
                f"The sheet is over the limit of {_SHEET_ROWS:,} rows. Save it as CSV."
            )


def _columns(frame: pd.DataFrame) -> Iterator[tuple[str, pd.Series]]:
    return ((as_text(name), values.reset_index(drop=True)) for name, values in frame.items())


def _table(frame: pd.DataFrame, declared: set[str], lines: Any = None) -> Table:
    if not frame.size:
        raise ValueError("The file has no rows. Give a file with one row per example.")
    columns = [Cells.of(name, values, lines) for name, values in _columns(frame)]
    return Table([replace(c, declared=c.declared or c.name in declared) for c in columns])


def _library(module: str, form: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = {"arff": "liac-arff"}.get(module, module.partition(".")[0])
        raise ValueError(
            f"Reading {form} needs jaxkern's extra [{extra}]. Run: pip install {package}"
        ) from error


@contextmanager
def _reading(form: str) -> Iterator[None]:
    """The libraries raise errors of many kinds on a damaged file."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        try:
            cause = str(error)[:200].rstrip(". \n")
        except (TypeError, ValueError):
            # liac-arff puts the file's line into a format string.
            cause = f"a fault in line {getattr(error, 'line', '?')}"
        raise ValueError(
            f"The file cannot be read as {form} ({cause}). Correct it, or save it again."
        ) from error
