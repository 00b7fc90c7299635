"""From a table's cells to a data set."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from jaxkern.io import rows
from jaxkern.io.readers.source import MAX_COLUMNS
from jaxkern.io.readers.table import Table
from jaxkern.io.target import choose_target, later_target, leak_notes, training_target
from jaxkern.tables.categories import case_twins, level, with_gaps_merged
from jaxkern.tables.cells import Cells
from jaxkern.tables.columns import Values, holds_numbers, infer_kind, parse
from jaxkern.tables.dates import ISO, join_format
from jaxkern.tables.identifiers import is_identifier
from jaxkern.tables.names import choose, count, fold, listing, locate, numbered, quote
from jaxkern.tables.numerals import decimal_marks, is_number, later_marks, needs_own_mark
from jaxkern.tables.schema import Column, Dataset, Kind, Schema
from jaxkern.tables.weights import as_counts

_TRAINING_REMEDY = "Correct or empty it, or name the column in --drop or --categorical."
_LATER_REMEDY = "Correct it, or empty it if the value is unknown."


@dataclass(frozen=True)
class Choices:
    """What a user has said of a training file's columns. See `read_training`."""

    target: str | None
    task: str | None
    drop: Sequence[str]
    keep: Sequence[str]
    categorical: Sequence[str]
    numeric: Sequence[str]
    group: str | None
    weight: str | None
    time: str | bool


def training(table: Table, given: Choices, decimal: str | None) -> Dataset:
    """The data set and its schema, with whatever the user has not `given` inferred."""
    table = table if table.header else table.without_empty_end()
    names, notes = table.names, list(table.notes)
    _check_names(names)
    if not table.header:
        notes.append(f"There is no header, so the columns are named x1 to x{len(names)}.")

    # The columns' roles.
    dropped, kept = ({choose(name, names) for name in each} for each in (given.drop, given.keep))
    kinds: dict[str, Kind] = {choose(name, names): "number" for name in given.numeric}
    kinds |= {choose(name, names): "category" for name in given.categorical}
    group = given.group and choose(given.group, names)
    time = choose(given.time, names) if isinstance(given.time, str) else given.time
    weight = choose(given.weight, names) if given.weight else ""
    dropped |= {name for name in (group, weight) if name}
    if len(dropped) > len(names) - 2:
        raise ValueError("--drop leaves too little. Keep a target and at least one feature.")
    candidates = [name for name in names if given.target or name not in dropped | {time}]
    target, chosen = choose_target(candidates, given.target)
    if target in dropped or target == time:
        option = {group: "--group", weight: "--weight", time: "--time"}.get(target, "--drop")
        raise ValueError(f"{quote(target)} is both the target and in {option}. Remove it from one.")
    dropped |= _unusable(table, target, dropped | kept | kinds.keys(), notes)

    # The rows to keep, with their targets and weights.
    used = [c for c in table.columns if c.name not in dropped or c.name == weight]
    numeric = [
        c for c in used if (kinds[c.name] == "number" if c.name in kinds else holds_numbers(c))
    ]
    marks = decimal_marks(numeric, decimal)
    if "," in marks.values():
        notes.append("Numbers have decimal commas.")
    table = rows.without_totals(table, marks, notes)
    task = given.task or {"category": "classification", "number": "regression"}.get(
        kinds.get(target, "")
    )
    if weight:
        table = rows.without_weightless(table, weight, marks.get(weight, "."), notes)
    found = training_target(table.column(target), task, marks.get(target, "."))
    table = table if found.known.all() else table.take(found.known)
    weights = rows.read_weights(table.column(weight), marks.get(weight, ".")) if weight else None

    # Each feature's kind and values.
    copies = None if weights is None else as_counts(weights)
    values: dict[str, Values] = {}
    columns = {name: Column(name, "unused") for name in names} | {target: Column(target, "target")}
    for cells in table.columns:
        if (name := cells.name) != target and name not in dropped:
            counted = cells if copies is None else replace(cells, weights=copies)
            column = Column(name, kinds.get(name) or infer_kind(counted))
            if column.kind == "date" and name in table.zones:
                column = replace(column, date_format=join_format(ISO, table.zones[name]))
            if column.kind == "number" and name not in marks:
                marks |= decimal_marks([*numeric, cells], decimal)
            if column.kind == "number" and needs_own_mark(cells, marks):
                column = replace(column, decimal=marks[name])
            values[name], columns[name] = parse(
                cells, column, marks.get(name, ""), _TRAINING_REMEDY
            )
            if column.kind == "category":
                values[name] = with_gaps_merged(values[name])

    # The order in time, and the features to leave out.
    days = {name: values[name] for name in values if columns[name].kind == "date"}
    order = rows.time_order(table, time, target, days, marks, notes)
    exempt = kept | {name for name, kind in kinds.items() if kind == "category"} | days.keys()
    # A time is a feature, unless it only counts the rows.
    if order and order.name in values and np.nanmin(order.values) > 1:
        exempt |= {order.name} if columns[order.name].kind == "number" else set()
    useless, reasons = _useless(table, values, exempt, found.y)
    for name in useless:
        del values[name]
        columns[name] = Column(name, "unused")
    for name, levels in table.orders.items():
        if columns[name].kind == "category":
            values[name] = _in_order(values[name], levels)

    X = pd.DataFrame(values, copy=False)
    schema = Schema(
        format="table",
        target=target,
        task=found.task,
        classes=found.classes,
        width=X.shape[1],
        columns=tuple(columns.values()),
        header=table.header,
        decimal="," if "," in marks.values() else ".",
        subheader=table.subheader,
        weight=weight,
    )
    notes += chosen + found.notes + reasons + _describe(X, schema)
    notes += leak_notes(X, found.y, target, found.task == "regression")
    groups = rows.given_groups(table.column(group)) if group else None
    return Dataset(
        X, found.y, table.lines, schema, notes, time=order, group=groups, weights=weights
    )


def later(table: Table, schema: Schema, labelled: bool, decimal: str | None) -> Dataset:
    """The rows of a file to predict or to test on, read as `schema` says."""
    features, notes = with_columns(schema).features, list(table.notes)
    picked = _picked(table, schema, labelled, notes)
    numeric = [cells for cells, c in zip(picked, features, strict=False) if c.kind == "number"]
    # In a comma-separated file, 1.234 is a decimal whatever the training file's mark was.
    commas = table.separator == "," and len(table.columns) > 1
    table, y, weights = replace(table, columns=picked), None, None
    weight = schema.weight if schema.weight in table.names else ""
    if labelled and (schema.task == "regression" or holds_numbers(table.column(schema.target))):
        numeric.append(table.column(schema.target))
    if weight:
        numeric.append(table.column(weight))
    trained = {
        c.name: c.decimal for c in features if c.decimal == "." or (c.decimal and not commas)
    }
    if decimal:
        marks = decimal_marks(numeric, decimal)
    else:
        marks = later_marks(numeric, trained, "." if commas else schema.decimal)
    if labelled:
        table = rows.without_totals(table, marks, notes)
        if weight:
            table = rows.without_weightless(table, weight, marks[weight], notes)
        found = later_target(table.column(schema.target), schema, marks.get(schema.target, "."))
        table, y = Table(table.columns).take(found.known), found.y
        weights = rows.read_weights(table.column(weight), marks[weight]) if weight else None
        notes += found.notes
    elif any(map(_ends_in_a_word, numeric)):
        # Totals are sought only if the last row cannot be parsed: a company may be called Total.
        table = rows.without_totals(table, marks, notes)
    X = pd.DataFrame(
        {
            column.name: parse(cells, column, marks.get(column.name, ""), _LATER_REMEDY)[0]
            for cells, column in zip(table.columns, features, strict=False)
        }
    )
    X = X if schema.columns else X.to_numpy()
    return Dataset(X, y, table.lines, schema, notes, table.empty_lines, weights=weights)


def with_columns(schema: Schema) -> Schema:
    """A matrix's schema as that of a table without a header, with the target last."""
    if schema.columns:
        return schema
    if schema.width > MAX_COLUMNS:
        raise ValueError(f"The model has {schema.width:,} features. Give LIBSVM text or .npz.")
    features = [Column(name, "number") for name in numbered(schema.width)]
    return replace(schema, columns=(*features, Column(schema.target, "target")))


def _picked(table: Table, schema: Schema, labelled: bool, notes: list[str]) -> list[Cells]:
    """The model's columns under their names in training, and then any target and weights."""
    described = with_columns(schema)
    wanted = [column.name for column in described.features]
    if labelled:
        wanted.append(schema.target)
    if table.header and (schema.header or set(wanted) <= set(table.names)):
        names = table.names
    else:
        names = _names_by_position(table, schema, labelled)
        if schema.header or table.header:
            notes.append("Columns are taken by position, in the order of the training file.")
    if labelled and schema.weight:
        spare_names = set(names) - {column.name for column in described.columns}
        if schema.weight in names or fold(schema.weight) in map(fold, spare_names):
            wanted.append(schema.weight)
        else:
            notes.append(f"There is no column {quote(schema.weight)}, so each row counts once.")
    # A column that training left out must not stand in for one with a similar name.
    others = {column.name for column in described.columns} - set(wanted)
    spare = [position for position, name in enumerate(names) if name not in others]
    try:
        positions = [spare[p] for p in locate(wanted, [names[p] for p in spare])]
    except ValueError as error:
        raise ValueError(f"{error} The file needs each column that the model uses.") from error
    return [replace(table.columns[p], name=n) for p, n in zip(positions, wanted, strict=True)]


def _ends_in_a_word(cells: Cells) -> bool:
    if cells.numbers is not None or not cells.present[cells.codes[-1]]:
        return False
    return not is_number(cells.texts[cells.codes[-1]])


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


def _useless(
    table: Table, values: dict[str, Values], kept: set[str], y: np.ndarray
) -> tuple[list[str], list[str]]:
    """The features to leave out, and notes that say why."""
    flat = {name: _is_constant(column) for name, column in values.items()}
    constant, varying = ([name for name in flat if flat[name] is kind] for kind in (True, False))
    if not varying:
        raise ValueError("No column but the target varies, so there is nothing to learn from.")

    def names_rows(name: str) -> bool:
        first, unnamed = name == table.columns[0].name, name in table.unnamed
        return is_identifier(name, values[name], y, first, unnamed)

    identifiers = [name for name in varying if name not in kept and names_rows(name)]
    if identifiers == varying:
        # If no other column is left, a row number is kept: it is the x of a curve.
        identifiers = [name for name in varying if isinstance(values[name], pd.Categorical)]
    if identifiers == varying:
        raise ValueError(
            f"The only features, {listing(varying)}, look like identifiers or free text. "
            "Add other columns, or use these with --keep."
        )
    notes = [f"Left out {listing(constant)}: the same in every row."] if constant else []
    if identifiers:
        notes.append(
            f"Left out {listing(identifiers)}: an identifier, a row index or free text. Override "
            "with --keep, or for digits --numeric."
        )
    return constant + identifiers, notes


def _unusable(table: Table, target: str, settled: set[str], notes: list[str]) -> set[str]:
    """The columns of lists or of binary data, apart from those whose use the user has `settled`."""
    if target in table.unusable:
        raise ValueError(
            f"The target {quote(target)} holds {table.unusable[target]}. Choose a column with one "
            "value in each row, with --target."
        )
    found = [name for name in table.names if name in table.unusable and name not in settled]
    notes += [
        f"Left out {quote(name)}, which holds {table.unusable[name]}. A feature needs one number, "
        "date or category in each row."
        for name in found
    ]
    return set(found)


def _in_order(values: pd.Categorical, levels: Sequence[str]) -> pd.Categorical:
    """With the file's order of categories, in which a missing value has no place."""
    return values.set_categories(list(dict.fromkeys(filter(None, map(level, levels)))), True)


def _is_constant(values: Values) -> bool:
    if isinstance(values, pd.Categorical):
        return not np.ptp(values.codes)
    return not any(np.fmax.reduce(part) > np.fmin.reduce(part) for part in (values[:100], values))


def _describe(X: pd.DataFrame, schema: Schema) -> list[str]:
    notes = []
    if names := [column.name for column in schema.features if column.kind == "category"]:
        notes.append(f"Read as categories: {listing(names, most=20)}.")
    for name in names:
        levels = X[name].cat.categories
        words = [text for text in levels if text and not is_number(text)]
        if words and any(map(is_number, levels)):
            notes.append(f"{quote(name)} has numbers, but also {listing(words, most=3)}.")
        notes += case_twins(name, levels)
    for column in schema.features:
        if column.kind == "date":
            notes.append(f"Read {quote(column.name)} as dates ({column.date_format}).")
    return notes


def _names_by_position(table: Table, schema: Schema, labelled: bool) -> list[str]:
    """Names for a file without training's header, chosen by its number of columns.

    It may have all of training's columns, all but the target or the weights, or only the features.
    """
    described = with_columns(schema)
    everything = [column.name for column in described.columns]
    # After training on a matrix, nothing says which of one column too many is the target.
    layouts = [everything] if labelled or schema.columns else []
    if labelled:
        layouts.append([name for name in everything if name != schema.weight])
    else:
        layouts.append([name for name in everything if name != schema.target])
        layouts.append([name for name in layouts[-1] if name != schema.weight])
        layouts.append([column.name for column in described.features])
    for width in range(len(table.columns), len(table.without_empty_end().columns) - 1, -1):
        for names in layouts:
            if len(names) == width:
                return names
    widths = " or ".join(map(str, dict.fromkeys(map(len, layouts))))
    raise ValueError(
        f"The file has {count(len(table.columns), 'column')} and no header with the training "
        f"file's names. Add the header, or give {widths} columns in the training file's order."
    )
