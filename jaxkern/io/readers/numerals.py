"""Numbers as people write them: either decimal mark, and digits in groups."""

import re
from collections.abc import Iterable

import numpy as np

from jaxkern.io.cells import Cells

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


def marks_shown(cells: Cells) -> list[str]:
    """The decimal marks that some cell needs in order to be a number, the commonest first."""
    needed = {}
    if cells.floats is not None or "," not in "".join(cells.texts):
        only_dot = (t for t in cells.texts if "." in t and not _NUMBER[","].fullmatch(t))
        return ["."] if any(map(_NUMBER["."].fullmatch, only_dot)) else []
    for mark, other in _OTHER.items():
        fits = cells.where(_NUMBER[mark].fullmatch) & ~cells.where(_NUMBER[other].fullmatch)
        if fits.any():
            needed[mark] = cells.counts[fits].sum()
    return sorted(needed, key=lambda mark: -needed[mark])


def file_mark(columns: Iterable[Cells]) -> str | None:
    """The decimal mark of a file's numeric columns: "" if none shows, None if both do."""
    shown = {mark for cells in columns for mark in marks_shown(cells)[:1]}
    return None if len(shown) > 1 else "".join(shown)


def column_mark(cells: Cells, of_file: str | None, trained: str = ".") -> str:
    """A column's decimal mark: by its own cells, or else the file's, or else the training file's.

    Without such evidence 1.234 has a decimal point, and 1,234 is refused.
    """
    if shown := marks_shown(cells):
        return shown[0]
    if of_file:
        return of_file
    other = _OTHER[trained]
    if other == "." or cells.floats is None:
        doubtful = cells.where(lambda text: other in text and _EITHER.fullmatch(text))
        if doubtful.any():
            raise ValueError(
                f"{cells.cite(doubtful)}, where {other!r} may mark decimals or thousands. "
                "Give the decimal mark with --decimal."
            )
    return trained


def parse_numbers(cells: Cells, mark: str, remedy: str) -> np.ndarray:
    """A finite number or NaN for each row."""
    values = cells.floats if mark == "." else None
    if values is None:
        valid = cells.where(_NUMBER[mark].fullmatch)
        if (wrong := cells.present & ~valid).any():
            other = is_number(cells.texts[np.argmax(wrong)])
            reason = f"but the decimal mark is {mark!r}" if other else "which is not a number"
            raise ValueError(f"{cells.cite(wrong)}, {reason}. {remedy}")
        values = np.full(len(valid), np.nan)
        values[valid] = [float(text.translate(_PLAIN[mark])) for text in cells.texts[valid]]
    if np.isinf(values).any():
        raise ValueError(f"{cells.cite(np.isinf(values))}, which is infinite. Correct or empty it.")
    return values[cells.codes]
