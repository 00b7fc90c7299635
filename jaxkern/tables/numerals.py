"""Numbers as people write them: either decimal mark, and digits in groups."""

import re
from collections.abc import Mapping, Sequence

import numpy as np

from jaxkern.tables.cells import Cells, quantity

_SPACES = " '’\xa0\u202f"
_OTHER = {".": ",", ",": "."}
_NUMBER = {
    mark: re.compile(
        rf"[+−-]?(?:(?:\d+|[1-9]\d{{0,2}}(?:[{other}{_SPACES}]\d{{3}})+)(?:[{mark}]\d*)?"
        rf"|[{mark}]\d+)(?:[eE][+−-]?\d+)?|[+−-]?(?i:inf|infinity)"
    )
    for mark, other in _OTHER.items()
}
_PLAIN = {
    mark: str.maketrans({mark: ".", "−": "-"} | dict.fromkeys(other + _SPACES))
    for mark, other in _OTHER.items()
}
_EITHER = re.compile(r"[+−-]?[1-9]\d{0,2}[.,]\d{3}")
# A number with a unit, a currency, a bound or an accountant's sign.
_DECORATED = re.compile(
    rf"[(<>≤≥~=+−-]{{0,2}}(?:[A-Z]{{0,2}}[$€£¥₹]|[A-Z]{{3}} )? ?[+−-]?([.,]?\d[\d.,{_SPACES}]*)"
    r"(?:[^\d\s]{1,10}[23]?)?"
)


def is_number(text: str) -> bool:
    return any(pattern.fullmatch(text) for pattern in _NUMBER.values())


def resembles_number(text: str) -> bool:
    match = _DECORATED.fullmatch(text) if len(text) < 60 else None
    return is_number(text) or bool(match and is_number(match[1].strip()))


def are_whole(values: np.ndarray) -> bool:
    """Whether no number has a fraction. The first few usually tell."""
    return not any((part > np.floor(part)).any() for part in (values[:20], values))


def _has_commas(cells: Cells) -> bool:
    return cells.mark == "," if cells.numbers is not None else "," in "".join(cells.texts)


def decimal_marks(columns: Sequence[Cells], given: str | None) -> dict[str, str]:
    """Each numeric column's decimal mark in training: by its own cells, or the other columns'.

    Without such evidence 1.234 has a decimal point, and 1,234 is refused.
    """
    if given or not any(map(_has_commas, columns)):
        return {cells.name: given or "." for cells in columns}
    shown = _first_marks(columns)
    return {c.name: shown[c.name] or unless_doubtful(c, ".") for c in columns}


def needs_own_mark(cells: Cells, marks: Mapping[str, str]) -> bool:
    """Whether a column's digits are grouped, or it has a point where others have a comma."""
    mark = marks[cells.name]
    grouped = cells.numbers is None and _OTHER[mark] in "".join(cells.texts)
    return grouped or (mark == "." and "," in marks.values())


def later_marks(
    columns: Sequence[Cells], trained: Mapping[str, str], presumed: str
) -> dict[str, str]:
    """Each numeric column's decimal mark in a later file, so that no cell depends on the others.

    A file may show another mark than training's, if no cell's number depends on that.

    Args:
        trained: The marks that training decided on. Other columns have the `presumed` one.
    """
    marks = {cells.name: trained.get(cells.name, presumed) for cells in columns}
    if "," not in marks.values() and not any(map(_has_commas, columns)):
        return marks
    shown = _first_marks(columns)
    for cells in columns:
        if (own := shown[cells.name]) == _OTHER[marks[cells.name]]:
            unless_doubtful(cells, marks[cells.name])
            marks[cells.name] = unless_doubtful(cells, own)
        elif not own and cells.name not in trained:
            unless_doubtful(cells, presumed)
    return marks


def _first_marks(columns: Sequence[Cells]) -> dict[str, str]:
    """The mark that each column shows, or that all others do, or else none."""
    own = {cells.name: "".join(marks_shown(cells)[:1]) for cells in columns}
    shown = set(own.values()) - {""}
    return dict.fromkeys(own, *shown) if len(shown) == 1 else own


def marks_shown(cells: Cells) -> list[str]:
    """The decimal marks that some cell needs in order to be a number, the commonest first."""
    if cells.numbers is not None and cells.mark != ".":
        return list(cells.mark)
    needed = {}
    if cells.floats is not None or "," not in "".join(cells.texts):
        only_dot = (t for t in cells.texts if "." in t and not _NUMBER[","].fullmatch(t))
        return ["."] if any(map(_NUMBER["."].fullmatch, only_dot)) else []
    for mark, other in _OTHER.items():
        fits = cells.where(_NUMBER[mark].fullmatch) & ~cells.where(_NUMBER[other].fullmatch)
        if fits.any():
            needed[mark] = cells.counts[fits].sum()
    return sorted(needed, key=lambda mark: -needed[mark])


def unless_doubtful(
    cells: Cells, mark: str, remedy: str = "Give the decimal mark with --decimal."
) -> str:
    """A decimal mark that is only presumed, unless the other one would change a cell's number."""
    other = _OTHER[mark]
    if cells.numbers is None or cells.mark == other:
        doubtful = cells.where(lambda text: other in text and _EITHER.fullmatch(text))
        if doubtful.any():
            raise ValueError(
                f"{cells.cite(doubtful)}, where {other!r} may mark decimals or thousands. {remedy}"
            )
    return mark


def as_numbers(cells: Cells, mark: str) -> np.ndarray:
    """Each row's number, or NaN if it has none."""
    if cells.numbers is not None and cells.mark in ("", mark):
        return cells.numbers
    values = cells.floats if mark == "." else None
    if values is None:
        values, valid = np.full(len(cells.texts), np.nan), cells.where(_NUMBER[mark].fullmatch)
        values[valid] = [float(text.translate(_PLAIN[mark])) for text in cells.texts[valid]]
    # A workbook can hold the number 1.234 among text with decimal commas.
    if mark == "," and (written := cells.written()).dtype == object:
        exact = np.array(list(map(quantity, written)), float)
        return np.where(np.isnan(exact), values[cells.codes], exact)
    return values[cells.codes]


def parse_numbers(cells: Cells, mark: str, remedy: str) -> np.ndarray:
    """A finite number for each row, or NaN where it is missing."""
    values = as_numbers(cells, mark)
    if values is cells.numbers and not np.isinf(values).any():
        return values
    wrong = cells.present & (np.bincount(cells.codes, ~np.isfinite(values), len(cells.texts)) > 0)
    if mark == "." and cells.floats is not None:
        wrong &= np.isinf(cells.floats)
    if not wrong.any():
        return values
    row = np.argmax(wrong[cells.codes])
    if np.isinf(values[row]):
        raise ValueError(f"{cells.cite(wrong)}, which is infinite. Correct or empty it.")
    other = is_number(cells.texts[cells.codes[row]])
    reason = f"but the decimal mark is {mark!r}" if other else "which is not a number"
    raise ValueError(f"{cells.cite(wrong)}, {reason}. {remedy}")
