"""Which column is the target, which task it sets, its values, and the columns that leak it."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from jaxkern.io.readers.header import USUAL_NAMES
from jaxkern.tables.categories import case_twins, category
from jaxkern.tables.cells import BLANK, MISSING, Cells, is_code
from jaxkern.tables.columns import holds_numbers
from jaxkern.tables.dates import holds_days
from jaxkern.tables.names import choose, count, fold, listing, quote
from jaxkern.tables.numerals import is_number, parse_numbers
from jaxkern.tables.schema import Schema, Task

_FEW_CLASSES, _MANY_CLASSES = 20, 100
# A code for missing values is sought only among more distinct targets than this.
_FEWEST_VALUES = 5
# The search for a linear leak: its most rows and columns, and the relative error of an exact fit.
_LEAK_ROWS, _LEAK_COLUMNS, _EXACT = 2000, 200, 1e-7
_PLAIN = r"[+-]?\d+\.?\d*"


@dataclass(frozen=True)
class Target:
    """`y` has the values of the rows that `known` marks."""

    y: np.ndarray
    known: np.ndarray
    task: Task
    classes: tuple[str, ...]
    notes: list[str]


def choose_target(names: Sequence[str], given: str | None) -> tuple[str, list[str]]:
    if given is not None:
        return choose(given, names), []
    folded = {fold(name): name for name in names}
    # Beside an x, a y is a coordinate.
    usual = [folded[name] for name in USUAL_NAMES[: 3 if "x" in folded else 4] if name in folded]
    name, reason = (usual[0], "by its name") if usual else (names[-1], "the last column")
    return name, [f"The target is {quote(name)}, {reason}. Choose another with --target."]


def training_target(cells: Cells, task: str | None, mark: str) -> Target:
    if task not in (None, "classification", "regression"):
        raise ValueError(f"Unknown task {task!r}. Give classification or regression.")
    name, notes = quote(cells.name), []
    if not holds_numbers(cells) and cells.where(BLANK.__contains__).all():
        raise ValueError(f"The target {name} has no values. Choose another with --target.")
    if task is None:
        task, reason = _infer_task(cells, mark)
        other = "regression" if task == "classification" else "classification"
        override = f" Override with --task {other}." if holds_numbers(cells) else ""
        notes.append(f"The task is {task}: {name} {reason}.{override}")
    if task == "regression":
        y, known = _values(cells, mark)
        target = Target(
            y, known, "regression", (), notes + _lost(cells, known) + _gap_codes(cells.name, y)
        )
    else:
        target = _classes(cells, mark, notes)
    if len(target.classes) < 2 and not (task == "regression" and len(y) and np.ptp(y)):
        raise ValueError(
            f"The target {name} has fewer than two distinct values, so there is nothing to learn. "
            "Add rows, or choose another with --target."
        )
    return target


def later_target(cells: Cells, schema: Schema, mark: str) -> Target:
    """The target of a test file, with its labels spelled as in training."""
    if schema.task == "regression":
        y, known = _values(cells, mark)
        notes = _lost(cells, known) + _gap_codes(cells.name, y)
    else:
        spelling = dict(zip(_meanings(schema.classes, schema.decimal), schema.classes, strict=True))
        pairs = zip(cells.texts, _meanings(cells.texts, mark), strict=True)
        labels = np.array(
            [text if text in schema.classes else spelling.get(key, text) for text, key in pairs],
            dtype=object,
        )
        absent = (MISSING if _numeric_labels(schema.classes) else BLANK) - set(schema.classes)
        known = ~cells.where(absent.__contains__)[cells.codes]
        y = labels[cells.codes[known]]
        notes = _lost(cells, known)
        found = set(y)
        if found and not found & set(schema.classes):
            raise ValueError(
                f"The target {quote(cells.name)} has {listing(sorted(found))}, but training had "
                f"{listing(schema.classes)}. Spell the labels as the training file does."
            )
        if new := sorted(found - set(schema.classes)):
            notes.append(f"Training had no class {listing(new)}, so such rows count as errors.")
    if not known.any():
        raise ValueError(f"The target {quote(cells.name)} has no values. A test file needs them.")
    return Target(y, known, schema.task, schema.classes, notes)


def _infer_task(cells: Cells, mark: str) -> tuple[Task, str]:
    if not holds_numbers(cells):
        if not cells.declared and holds_days(cells):
            raise ValueError(
                f"The target {quote(cells.name)} holds dates. Choose another with --target."
            )
        return "classification", "holds categories" if cells.declared else "holds text"
    if cells.numbers is None and any(map(is_code, cells.texts)):
        return "classification", "holds codes with leading zeros"
    y, _ = _values(cells, mark)
    # The first rows usually settle it, which spares sorting them all.
    for part in (y[:100], y):
        values, counts = np.unique(part, return_counts=True)
        if len(values) > 2 and (values != np.round(values)).any():
            return "regression", "holds fractional numbers"
    if len(values) <= 2:
        return "classification", "has two values"
    reason = f"holds {len(values):,} distinct whole numbers in {len(y):,} rows"
    few = len(values) <= min(_FEW_CLASSES, len(y) // 2)
    # Many classes are numbered in sequence and have similar sizes. A count has a thin tail.
    coded = values[0] in (0, 1) and np.ptp(values) + 1 == len(values) <= _MANY_CLASSES
    even = counts.min() >= max(5, counts.max() / 3)
    return "classification" if few or (coded and even) else "regression", reason


def _meanings(labels: Iterable[str], mark: str) -> list[str]:
    """A canonical spelling of each label: 1, +1 and 1.000 share one, but 01 does not."""
    zeros = re.compile(rf"([+-]?(?:0|[1-9]\d*))[{mark}]0*")
    return [category(whole[1] if (whole := zeros.fullmatch(text)) else text) for text in labels]


def _numeric_labels(labels: Sequence[str]) -> bool:
    """Whether NA among these labels is a missing number, and not a class."""
    present = [label for label in labels if label not in MISSING]
    return len(present) > 1 and all(is_number(text) and not is_code(text) for text in present)


def _values(cells: Cells, mark: str) -> tuple[np.ndarray, np.ndarray]:
    y = parse_numbers(cells, mark, "Correct or empty it, or train with --task classification.")
    return y[~np.isnan(y)], ~np.isnan(y)


def _classes(cells: Cells, mark: str, notes: list[str]) -> Target:
    numeric = _numeric_labels(list(cells.texts))
    absent = cells.where((MISSING if numeric else BLANK).__contains__)
    meanings, spelling = _meanings(cells.texts, mark), dict[str, str]()
    for position in np.argsort(-cells.counts, kind="stable"):
        spelling.setdefault(meanings[position], cells.texts[position])
    labels = np.array([spelling[meaning] for meaning in meanings], dtype=object)
    known = ~absent[cells.codes]
    classes = sorted(set(labels[~absent]))
    if numeric:
        classes.sort(key=lambda label: float(label) if re.fullmatch(_PLAIN, label) else np.inf)
    if len(classes) > max(_FEW_CLASSES, known.sum() / 2) or len(classes) == known.sum() > 5:
        raise ValueError(
            f"The target {quote(cells.name)} has {len(classes):,} classes in {known.sum():,} rows, "
            "too many to learn. Choose another with --target, or for numbers --task regression."
        )
    notes = notes + _lost(cells, known) + case_twins(cells.name, classes)
    if doubtful := [label for label in classes if label in MISSING - {"-"}]:
        notes.append(f"{listing(doubtful)} counts as a class. Empty such cells if it means none.")
    return Target(labels[cells.codes[known]], known, "classification", tuple(classes), notes)


def _gap_codes(name: str, y: np.ndarray) -> list[str]:
    """Notes on an extreme target, such as −999, that probably stands for a missing value.

    Such a code starts with two nines, or is a negative whole number that recurs, and it lies far
    from the other targets. That rules out a capped value, which has neighbours.
    """
    values, counts = np.unique(y, return_counts=True)
    ends = [0, len(values) - 1] if len(values) > _FEWEST_VALUES else []
    codes = [
        k
        for k in ends
        if re.match(r"-?9\.?9", str(values[k]))
        or (values[k] < 0 and values[k] % 1 == 0 and counts[k] > 2)
    ]
    others, notes = np.delete(values, codes), []
    for k in codes:
        distances = np.sort(np.abs(others - values[k]))
        # The gap must exceed the others' range, or only that of their lowest few if the code is
        # the one negative value.
        reach = distances[:_FEWEST_VALUES] if values[k] < 0 <= others[0] else distances
        if distances[0] > np.ptp(reach):
            notes.append(
                f"{quote(name)} is {values[k]:.12g} in {count(int(counts[k]), 'row')}, apart from "
                "its other values, which is likely a code for a gap. It counts as a real target: "
                "empty those cells if it means unknown."
            )
    return notes


def _lost(cells: Cells, known: np.ndarray) -> list[str]:
    """A sentence on the rows that have no target."""
    if known.all():
        return []
    rows, line = count(int((~known).sum()), "row"), cells.lines[np.argmin(known)]
    return [f"Left out {rows} without a target, the first at {cells.unit.lower()} {line}."]


def leak_notes(X: pd.DataFrame, y: np.ndarray, target: str, regression: bool) -> list[str]:
    """A sentence on the columns that determine the target exactly, and so make scores useless."""
    names = _linear_terms(X, y) if regression else _copies(X, y)
    if not names:
        return []
    return [
        f"{quote(target)} follows exactly from {listing(names)}. Unless that is known before the "
        "target is, leave it out with --drop."
    ]


def _copies(X: pd.DataFrame, y: np.ndarray) -> list[str]:
    """The columns that are the labels under other names."""
    if len(y) < 20:
        return []
    # Codes count in order of appearance, so a renaming leaves them equal.
    first = pd.factorize(y[:50])[0]
    return [
        name
        for name, column in X.items()
        if np.array_equal(pd.factorize(column.iloc[:50], use_na_sentinel=False)[0], first)
        and np.array_equal(pd.factorize(column, use_na_sentinel=False)[0], pd.factorize(y)[0])
    ]


def _linear_terms(X: pd.DataFrame, y: np.ndarray) -> list[str]:
    """The columns of which the target is a linear function, up to rounding."""
    sample = slice(None, None, 1 + len(y) // _LEAK_ROWS)
    numbers, y = X[sample].select_dtypes("number"), y[sample]
    numbers = numbers.loc[:, numbers.isna().mean() < 0.1]
    rows = np.flatnonzero(numbers.notna().all(axis=1))
    # With about as many columns as rows, any target fits exactly.
    if not 0 < numbers.shape[1] <= min(_LEAK_COLUMNS, len(rows) // 2 - 5):
        return []
    table = np.column_stack([numbers.iloc[rows], y[rows]])
    table -= table[0]
    table /= np.maximum(np.abs(table).max(axis=0), np.finfo(float).tiny)
    weights = np.linalg.lstsq(table[:, :-1], table[:, -1])[0]
    if np.abs(table[:, :-1] @ weights - table[:, -1]).max() > _EXACT:
        return []
    return list(numbers.columns[np.abs(weights) > 100 * _EXACT])
