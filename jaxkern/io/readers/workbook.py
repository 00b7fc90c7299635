"""A sheet of an .xlsx workbook."""

import io
import re
import warnings
import zipfile
from collections.abc import Iterator
from dataclasses import replace
from datetime import timedelta
from itertools import islice, zip_longest
from typing import Any
from xml.etree.ElementTree import iterparse

import pandas as pd

from jaxkern.io.readers.source import check_shape, library, reading
from jaxkern.io.readers.table import SAMPLE_ROWS, Layout, Table, among_rows
from jaxkern.tables.cells import Cells, as_text
from jaxkern.tables.names import fold, listing, quote

WORKBOOK_PART = "xl/workbook.xml"
# Excel's limit on the rows of a sheet.
_SHEET_ROWS = 2**20
_MERGED = re.compile(rb'mergeCell ref="([A-Z]{1,3}\d+:[A-Z]{1,3}\d+)"')
_STRICT = b"purl.oclc.org/ooxml/spreadsheetml"
# Settings by which a workbook says that its formulas have not been computed.
_NOT_COMPUTED = re.compile(rb'fullCalcOnLoad="(1|true)"|calcOnSave="(0|false)"')
# A number format that pads a code with zeros, such as 00000 or 000-00-0000.
_PADDED = re.compile(r"0[0 -]*0")


def read_workbook(data: bytes, layout: Layout, sheet: str | None) -> Table:
    """A formula counts as the value that was saved with it."""
    openpyxl = library("openpyxl", "a workbook", "excel")
    with reading("a workbook"):
        archive = zipfile.ZipFile(io.BytesIO(data))
        settings = archive.read(WORKBOOK_PART)
    if _STRICT in settings:
        raise ValueError(
            "This is a Strict Open XML workbook, which cannot be read. Save it as an ordinary "
            "Excel workbook (.xlsx), or as CSV."
        )
    # openpyxl warns of styles and extensions, which hold no data.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        with reading("a workbook"):
            sheets = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True)
        chosen = _choose_sheet(sheets.worksheets, sheet)
        rows = dict(_filled_rows(chosen))
    if not rows:
        raise ValueError(f"The sheet {quote(chosen.title)} is empty. Give one row per example.")
    padded = list(zip(*zip_longest(*rows.values()), strict=True))
    grid = pd.DataFrame(padded, list(rows), dtype=object).dropna(axis=1, how="all")
    sample = [list(map(as_text, row)) for row in grid[:SAMPLE_ROWS].to_numpy()]
    start = layout(sample)
    above = start.rows
    # openpyxl's read-only mode shows neither merged ranges nor formulas without a value.
    xml = archive.read(chosen._worksheet_path)
    first_row = grid.index[start.titles - 1] + 1 if start.titles else 1
    if place := _uncomputed(xml, first_row, bool(_NOT_COMPUTED.search(settings))):
        raise ValueError(
            f"The formula in {place} was saved without its value. Open the workbook in "
            "a spreadsheet program, recalculate it, and save it again."
        )
    lines = grid.index.to_numpy()[above:]
    # A cell that is merged down several rows holds for each of them.
    for merged in _MERGED.findall(xml):
        column, top, _, bottom = openpyxl.utils.range_boundaries(merged.decode())
        if top in grid.index[above:] and column - 1 in grid:
            grid.loc[top:bottom, column - 1] = grid.loc[top, column - 1]
    columns = [Cells.of("", grid[j].to_numpy()[above:], lines, "Row") for j in grid]
    first = grid.index[above - start.header] + start.header
    empty = among_rows(sorted(set(range(first, max(rows))) - rows.keys()), lines, first)
    table = Table.below(sample, start, columns, empty)
    notes = [f"Read the sheet {quote(chosen.title)}."] if len(sheets.worksheets) > 1 else []
    return replace(table, notes=notes + table.notes)


def _uncomputed(xml: bytes, first_row: int, placeholders: bool) -> str | None:
    """The first cell, from `first_row` on, whose formula has no result.

    Args:
        placeholders: Whether a 0 may stand in for a result, as XlsxWriter stores it. It is taken
            to do so where no formula of its column has another value.
    """
    if not re.search(rb"<(\w+:)?f[ />]", xml):
        return None
    zeros, computed = dict[str, str](), set()
    for _, element in iterparse(io.BytesIO(xml)):
        if element.tag.endswith("}row"):
            element.clear()
        if not element.tag.endswith("}c") or element.find("{*}f") is None:
            continue
        place, value = element.get("r", "a cell"), element.findtext("{*}v")
        column = place.rstrip("0123456789")
        if int(place.removeprefix(column) or first_row) < first_row:
            continue
        if not value and element.get("t") not in ("str", "inlineStr"):
            return place
        if placeholders and value == "0" and element.get("t", "n") == "n":
            zeros.setdefault(column, place)
        else:
            computed.add(column)
    return next((place for column, place in zeros.items() if column not in computed), None)


def _choose_sheet(sheets: list[Any], name: str | None) -> Any:
    if not sheets:
        raise ValueError("The workbook has no sheet of cells. Give one with a row per example.")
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
    rows, filled, width = enumerate(sheet.iter_rows(), 1), 0, 0
    while True:
        with reading("a workbook"):
            number, cells = next(rows, (0, ()))
            row = list(map(_value, cells))
        if not number:
            return
        if any(map(as_text, row)):
            filled, width = filled + 1, max(width, len(row))
            check_shape(filled, width)
            yield number, row
        # openpyxl yields an empty row for each one that the file skips, however many.
        if number > _SHEET_ROWS:
            raise ValueError(
                f"The sheet is over the limit of {_SHEET_ROWS:,} rows. Save it as CSV."
            )


def _value(cell: Any) -> Any:
    """A duration in days, a padded number as the code that the sheet shows, or else the value."""
    value = cell.value
    if isinstance(value, timedelta):
        return value / timedelta(days=1)
    if type(value) is not int or value < 0 or not cell.number_format.startswith("0"):
        return value
    form = re.sub(r'[\\"]|;.*', "", cell.number_format)
    if not _PADDED.fullmatch(form):
        return value
    places = form.count("0")
    digits = str(value).zfill(places)
    # Digits that have no place in the format stand before it.
    return digits[:-places] + form.replace("0", "{}").format(*digits[-places:])
