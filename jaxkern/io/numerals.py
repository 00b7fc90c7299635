"""Numbers as people write them: either decimal mark, and digits in groups."""

import re
from collections.abc import Sequence

import numpy as np

from jaxkern.io.cells import Cells, quantity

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


def decimal_marks(
    columns: Sequence[Cells], given: str | None, trained: str = "."
) -> dict[str, str]:
    """Each numeric column's decimal mark: by its own cells, the other columns', or training's.

    Without such evidence 1.234 has a decimal point, and 1,234 is refused.
    """
    commas = (c.mark == "," if c.numbers is not None else "," in "".join(c.texts) for c in columns)
    if given or (trained == "." and not any(commas)):
        return {cells.name: given or "." for cells in columns}
    own = {cells.name: marks_shown(cells)[:1] for cells in columns}
    shown = {mark for marks in own.values() for mark in marks}
    if len(shown) == 1:
        return dict.fromkeys(own, *shown)
    return {c.name: own[c.name][0] if own[c.name] else unless_doubtful(c, trained) for c in columns}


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
