"""From columns of text to a data set."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from jaxkern.io.cells import Cells
from jaxkern.io.names import choose, count, listing, locate, numbered, quote
from jaxkern.io.readers.columns import (
    case_twins,
    holds_numbers,
    infer_kind,
    is_constant,
    is_identifier,
    parse_categories,
)
from jaxkern.io.readers.dates import parse_dates
from jaxkern.io.readers.delimited import MAX_COLUMNS, Table
from jaxkern.io.readers.leaks import leak_notes
from jaxkern.io.readers.numerals import column_mark, file_mark, is_number, parse_numbers
from jaxkern.io.readers.target import choose_target, later_target, training_target
from jaxkern.io.schema import Column, Dataset, Kind, Schema

MAX_CATEGORIES = 1000
_TRAINING_REMEDY = "Correct or empty it, or name the column in --drop or --categorical."
_LATER_REMEDY = "Correct it, or empty it if the value is unknown."


def training(
    table: Table,
    target: str | None,
    task: str | None,
    drop: Sequence[str],
    keep: Sequence[str],
    categorical: Sequence[str],
    decimal: str | None,
) -> Dataset:
    table = table if table.header else _without_empty_end(table)
    names, notes = table.names, list(table.notes)
    _check_names(names)
    if not table.header:
        notes.append(f"There is no header, so the columns are named x1 to x{len(names)}.")
    dropped, kept, coded = (
        {choose(n, names) for n in given} for given in (drop, keep, categorical)
    )
    if len(dropped) > len(names) - 2:
        raise ValueError("--drop leaves too little. Keep a target and at least one feature.")
    target, chosen = choose_target(
        names if target else [n for n in names if n not in dropped], target
    )
    if target in dropped:
        raise ValueError(f"{quote(target)} is both the target and in --drop. Remove it from one.")

    labels = table.columns[names.index(target)]
    features = [cells for cells in table.columns if cells.name not in dropped | {target}]
    numeric = [c for c in [*features, labels] if c.name not in coded and holds_numbers(c)]
    shown = decimal or file_mark(numeric)
    marks = {cells.name: decimal or column_mark(cells, shown) for cells in numeric}
    if "," in marks.values():
        notes.append("Numbers have decimal commas.")
    if target in coded:
        task = task or "classification"
    found = training_target(labels, task, marks.get(target, "."))

    values: dict[str, Any] = {}
    columns = {name: Column(name, "unused") for name in names} | {target: Column(target, "target")}
    for cells in features:
        name, cells = cells.name, cells if found.known.all() else cells.take(found.known)
        kind: Kind = "category" if name in coded else infer_kind(cells)
        mark = marks.get(name) or decimal or (column_mark(cells, shown) if kind == "number" else "")
        values[name], columns[name] = _parse(cells, Column(name, kind), mark, _TRAINING_REMEDY)
    useless, reasons = _useless(values, columns, kept | coded)
    for name in useless:
        del values[name]
        columns[name] = Column(name, "unused")

    X = pd.DataFrame(values)
    schema = Schema(
        format="table",
        target=target,
        task=found.task,
        classes=found.classes,
        width=X.shape[1],
        columns=tuple(columns.values()),
        header=table.header,
        decimal="," if "," in marks.values() else ".",
    )
    notes += chosen + found.notes + reasons + _describe(X, schema)
    notes += leak_notes(X, found.y, target, found.task == "regression")
    return Dataset(X, found.y, labels.lines[found.known], schema, notes)


def later(table: Table, schema: Schema, labelled: bool, decimal: str | None) -> Dataset:
    described, notes = with_columns(schema), list(table.notes)
    features = described.features
    wanted = [column.name for column in features] + [schema.target] * labelled
    by_name = table.header and (schema.header or set(wanted) <= set(table.names))
    if by_name:
        names = table.names
    else:
        names = _names_by_position(table, schema, labelled)
        if schema.header or table.header:
            notes.append("Columns are taken by position, in the order of the training file.")
    # A column that training left out must not stand in for one with a similar name.
    others = {column.name for column in described.columns} - set(wanted)
    spare = [position for position, name in enumerate(names) if name not in others]
    try:
        positions = [spare[p] for p in locate(wanted, [names[p] for p in spare])]
    except ValueError as error:
        raise ValueError(f"{error} The file needs each column that the model uses.") from error
    picked = [replace(table.columns[p], name=n) for p, n in zip(positions, wanted, strict=True)]

    numeric = [cells for cells, c in zip(picked, features, strict=False) if c.kind == "number"]
    if labelled and schema.task == "regression":
        numeric.append(picked[-1])
    shown = decimal or file_mark(numeric)
    # Between commas, 1.234 is a decimal whatever the training file's mark was.
    trained = "." if table.separator == "," and len(names) > 1 else schema.decimal
    marks = {cells.name: decimal or column_mark(cells, shown, trained) for cells in numeric}
    y = None
    if labelled:
        found = later_target(picked.pop(), schema, marks.get(schema.target, "."))
        picked, y = [cells.take(found.known) for cells in picked], found.y
        notes += found.notes
    X = pd.DataFrame(
        {
            column.name: _parse(cells, column, marks.get(column.name, ""), _LATER_REMEDY)[0]
            for cells, column in zip(picked, features, strict=True)
        }
    )
    return Dataset(X if schema.columns else X.to_numpy(), y, picked[0].lines, schema, notes)


def with_columns(schema: Schema) -> Schema:
    """A matrix's schema as that of a table without a header, with the target last."""
    if schema.columns:
        return schema
    if schema.width > MAX_COLUMNS:
        raise ValueError(f"The model has {schema.width:,} features. Give LIBSVM text or .npz.")
    features = [Column(name, "number") for name in numbered(schema.width)]
    return replace(schema, columns=(*features, Column(schema.target, "target")))


def _parse(cells: Cells, column: Column, mark: str, remedy: str) -> tuple[Any, Column]:
    if column.kind == "number":
        return parse_numbers(cells, mark, remedy), column
    if column.kind == "date":
        days, form = parse_dates(cells, remedy, column.date_format)
        return days, replace(column, date_format=form)
    return parse_categories(cells), column


def _check_names(names: list[str]) -> None:
    if len(names) < 2:
        raise ValueError(
            "Found one column, and training needs a target and a feature. "
            "Separate columns by commas, semicolons or tabs."
        )
    name, repeats = Counter(names).most_common(1)[0]
    if repeats > 1:
        raise ValueError(
            f"{repeats} columns are named {quote(name)}. Rename all but one, or give --no-header."
        )


def _without_empty_end(table: Table) -> Table:
    columns = list(table.columns)
    while len(columns) > 1 and not any(columns[-1].texts):
        columns.pop()
    return replace(table, columns=columns)


def _useless(
    values: dict[str, Any], columns: dict[str, Column], kept: set[str]
) -> tuple[list[str], list[str]]:
    """The features to leave out, and notes that say why."""
    constant = [name for name in values if is_constant(values[name])]
    varying = [name for name in values if name not in set(constant)]
    if not varying:
        raise ValueError("No column but the target varies, so there is nothing to learn from.")
    suspects = [name for name in varying if name not in kept and columns[name].kind != "date"]
    identifiers = [name for name in suspects if is_identifier(name, values[name])]
    if identifiers == varying:
        # With nothing else to learn from, a count of the rows is the axis of a curve.
        identifiers = [name for name in identifiers if columns[name].kind == "category"]
    if identifiers == varying:
        raise ValueError(
            f"The only features, {listing(varying)}, look like identifiers or free text. "
            "Add other columns, or use these with --keep."
        )
    notes = [f"Left out {listing(constant)}: the same in every row."] if constant else []
    if identifiers:
        notes.append(
            f"Left out {listing(identifiers)}: an identifier or free text. Override with --keep."
        )
    return constant + identifiers, notes


def _describe(X: pd.DataFrame, schema: Schema) -> list[str]:
    notes = []
    if names := [column.name for column in schema.features if column.kind == "category"]:
        notes.append(f"Read as categories: {listing(names, most=20)}.")
    for name in names:
        levels = X[name].cat.categories
        if len(levels) > MAX_CATEGORIES:
            raise ValueError(
                f"Column {quote(name)} has {len(levels):,} categories, over the limit of "
                f"{MAX_CATEGORIES:,}. Group them, or leave it out with --drop."
            )
        words = [level for level in levels if level and not is_number(level)]
        if words and any(map(is_number, levels)):
            notes.append(f"{quote(name)} has numbers, but also {listing(words, most=3)}.")
        notes += case_twins(name, levels)
    for column in schema.features:
        if column.kind == "date":
            notes.append(f"Read {quote(column.name)} as dates ({column.date_format}), in days.")
    return notes


def _names_by_position(table: Table, schema: Schema, labelled: bool) -> list[str]:
    """The training file's columns: all, all but the target, or only those in use."""
    described = with_columns(schema)
    everything = [column.name for column in described.columns]
    # After training on a matrix, nothing says which of one column too many is the target.
    layouts = [everything] if labelled or schema.columns else []
    if not labelled:
        layouts.append([name for name in everything if name != schema.target])
        layouts.append([column.name for column in described.features])
    for width in range(len(table.columns), len(_without_empty_end(table).columns) - 1, -1):
        for names in layouts:
            if len(names) == width:
                return names
    widths = " or ".join(map(str, dict.fromkeys(map(len, layouts))))
    raise ValueError(
        f"The file has {count(len(table.columns), 'column')} and no header with the training "
        f"file's names. Add the header, or give {widths} columns in the training file's order."
    )
