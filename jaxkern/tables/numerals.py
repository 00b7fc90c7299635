"""Numbers as people write them: either decimal mark, and digits in groups.

`read_number` is the one definition of which texts are numbers, for files and frames alike.
"""

import re
from collections.abc import Mapping, Sequence

import numpy as np

from jaxkern.tables.cells import Cells, quantity

_SPACES = " '’\xa0\u202f"
_OTHER = {".": ",", ",": "."}
_NUMBER = {
    mark: re.compile(
        rf"[+−-]?(?:(?:\d+|[1-9]\d{{0,2}}(?:[{other}{_SPACES}]\d{{3}})+)(?:[{mark}]\d*)?"
        rf"|[{mark}]\d+)(?:[eE][+−-]?\d+)?|[+−-]?(?ai:inf|infinity)"
    )
    for mark, other in _OTHER.items()
}
_PLAIN = {
    mark: str.maketrans({mark: ".", "−": "-"} | dict.fromkeys(other + _SPACES))
    for mark, other in _OTHER.items()
}
# A number such as 1.234 or 1,234, whose mark may separate decimals or thousands.
_EITHER = re.compile(r"[+−-]?[1-9]\d{0,2}[.,]\d{3}")
# A number with a unit, a currency, a bound or an accountant's sign.
_DECORATED = re.compile(
    rf"[(<>≤≥~=+−-]{{0,2}}(?:[A-Z]{{0,2}}[$€£¥₹]|[A-Z]{{3}} )? ?[+−-]?([.,]?\d[\d.,{_SPACES}]*)"
    r"(?:[^\d\s]{1,10}[23]?)?"
)


def read_number(text: str, mark: str) -> float | None:
    """The number that a text stands for under this decimal mark, or None.

    A notation that is added here, such as money or an IP address, makes columns of numbers.
    """
    if _NUMBER[mark].fullmatch(text):
        return float(text.translate(_PLAIN[mark]))
    return None


def is_number(text: str) -> bool:
    return read_number(text, ".") is not None or read_number(text, ",") is not None


def resembles_number(text: str) -> bool:
    """Whether it is a number, perhaps with a unit or a currency, as in 5 kg or $12."""
    match = _DECORATED.fullmatch(text) if len(text) < 60 else None
    return is_number(text) or bool(match and is_number(match[1].strip()))


def are_whole(values: np.ndarray) -> bool:
    """Whether no number has a fraction. Testing the first few first is a shortcut."""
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
    return {c.name: shown[c.name] or unambiguous_mark(c, ".") for c in columns}


def needs_own_mark(cells: Cells, marks: Mapping[str, str]) -> bool:
    """Whether a column's digits are grouped, or it has a point where others have a comma."""
    mark = marks[cells.name]
    grouped = cells.numbers is None and _OTHER[mark] in "".join(cells.texts)
    return grouped or (mark == "." and "," in marks.values())


def later_marks(
    columns: Sequence[Cells], trained: Mapping[str, str], presumed: str
) -> dict[str, str]:
    """Each numeric column's decimal mark in a file that is read after training.

    A column may use another mark than in training, unless it has an ambiguous cell such as 1,234.

    Args:
        trained: The marks that training decided on. Other columns have the `presumed` one.
    """
    marks = {cells.name: trained.get(cells.name, presumed) for cells in columns}
    if "," not in marks.values() and not any(map(_has_commas, columns)):
        return marks
    shown = _first_marks(columns)
    for cells in columns:
        if (own := shown[cells.name]) == _OTHER[marks[cells.name]]:
            unambiguous_mark(cells, marks[cells.name])
            marks[cells.name] = unambiguous_mark(cells, own)
        elif not own and cells.name not in trained:
            unambiguous_mark(cells, presumed)
    return marks


def _first_marks(columns: Sequence[Cells]) -> dict[str, str]:
    """Each column's commonest mark, or "". If only one mark is seen, all columns get it."""
    own = {cells.name: "".join(marks_shown(cells)[:1]) for cells in columns}
    shown = set(own.values()) - {""}
    return dict.fromkeys(own, *shown) if len(shown) == 1 else own


def marks_shown(cells: Cells) -> list[str]:
    """The decimal marks that some cell needs in order to be a number, the commonest first."""
    if cells.numbers is not None and cells.mark != ".":
        return list(cells.mark)
    if cells.floats is not None or "," not in "".join(cells.texts):
        only_dot = (t for t in cells.texts if "." in t and read_number(t, ",") is None)
        return ["."] if any(map(is_number, only_dot)) else []
    fits = {mark: ~np.isnan(_read_texts(cells, mark)) for mark in _OTHER}
    needing = {mark: fits[mark] & ~fits[other] for mark, other in _OTHER.items()}
    shown = [mark for mark in needing if needing[mark].any()]
    return sorted(shown, key=lambda mark: -cells.counts[needing[mark]].sum())


def _read_texts(cells: Cells, mark: str) -> np.ndarray:
    """The number of each distinct text, or NaN."""
    return np.array([read_number(text, mark) for text in cells.texts], float)


def unambiguous_mark(
    cells: Cells, mark: str, remedy: str = "Give the decimal mark with --decimal."
) -> str:
    """Return a presumed decimal mark, or raise if a cell such as 1,234 has the other one."""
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
        values = _read_texts(cells, mark)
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
