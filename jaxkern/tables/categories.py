"""Categories: one spelling for each, and finding later values among those of training.

A frame's values may differ from its file's text: `pandas.read_csv` turns the code 00501 into 501,
and the region NA into a missing value.
"""

import collections
import functools
import hashlib
import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxkern.tables.cells import BLANK, MISSING, TRUTHS, as_text, is_numeric
from jaxkern.tables.names import fold, listing, quote
from jaxkern.tables.numerals import is_number

# A whole number as programs print it: 1, +1, 1.0, 1,00 or 1.0e+03.
_WHOLE = re.compile(r"([+-]?(?:0|[1-9]\d*))(?:[.,]0{1,2})?|[+-]?\d\.\d+e[+-]\d\d", re.ASCII)
# The words that pandas reads as missing values by default, and that can be categories here.
_LOST = frozenset(["NA", "N/A", "n/a", "#NA", "#N/A N/A", "NULL", "null", "None"]) | {
    sign + word for sign in ("", "-") for word in ("NaN", "nan", "1.#IND", "1.#QNAN")
}
# A category of more than `_LONGEST` characters is cut to `_SHOWN` and a digest.
_LONGEST, _SHOWN = 100, 40
# "true" and "1" match each other, as do "false" and "0": the dtype decides which a frame has.
_SAME_TRUTH = {word: str(int(number)) for word, number in TRUTHS.items()}
_SAME_TRUTH |= {digit: word for word, digit in _SAME_TRUTH.items()}


def category(text: str) -> str:
    """One spelling for texts that programs write for the same value: 1, +1 and 1.0, but not 01."""
    if whole := _WHOLE.fullmatch(text):
        if whole[1]:
            return whole[1].removeprefix("+")
        if float(text).is_integer():
            return str(int(float(text)))
    if text.lower() in ("true", "false"):
        return text.lower()
    return unicodedata.normalize("NFC", text).replace("\xa0", " ")


def level(text: str) -> str:
    """A text's category. A missing value is the category ""."""
    return "" if text in BLANK else category(text)


def with_gaps_merged(values: pd.Categorical) -> pd.Categorical:
    """If all other categories are numbers, such as codes, treat NA and its like as missing."""
    levels = list(values.categories)
    if not are_numerals(levels):
        return values
    return pd.Categorical(["" if text in MISSING else text for text in levels])[values.codes]


def are_numerals(levels: Iterable[str]) -> bool:
    present = [text for text in levels if text not in MISSING]
    return bool(present) and all(map(is_number, present))


def case_twins(name: str, values: Iterable[str]) -> list[str]:
    """A note on values that differ in little more than letter case, and may be meant as one."""
    seen: dict[str, str] = {}
    for value in values:
        twin = seen.setdefault(fold(value).rstrip("."), value)
        if twin != value:
            return [f"{quote(name)} has both {listing([twin, value])}, which count as different."]
    return []


def shortened(text: str) -> str:
    """A category as a model stores it. A long one is cut short and ends in a digest."""
    if len(text) <= _LONGEST:
        return text
    digest = hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()
    return f"{text[:_SHOWN]}…{digest[:32]}"


def match_levels(
    name: str, column: np.ndarray, levels: Sequence[str], from_file: bool
) -> np.ndarray:
    """Each row's position among the `levels`, or −1.

    Args:
        from_file: Whether the levels are a file's text. A value that pandas could have made of
            several of them is then an error.
    """
    positions = dict(zip(levels, range(len(levels)), strict=True))

    @functools.cache
    def by_value() -> dict[float, list[str]]:
        found = collections.defaultdict(list)
        for text, value in zip(levels, pd.to_numeric(levels, errors="coerce"), strict=True):
            found[float(value)].append(text)
        return found

    def find(value: Any) -> int:
        text = as_text(value)
        if isinstance(value, str):
            spellings = [category(value), level(text)]
            if text in MISSING and are_numerals(levels):
                spellings.append("")
        elif not text:
            if from_file and (lost := sorted(_LOST.intersection(levels))):
                raise _changed(
                    name, f"a missing value, and training had the category {listing(lost)}"
                )
            spellings = [""]
        elif is_numeric(value) and not isinstance(value, np.timedelta64):
            equal = by_value().get(float(value), [])
            unsure = len(equal) > 1 or (equal and abs(value) >= 2**53)
            if from_file and unsure and not _is_exact(value, positions):
                raise _changed(name, f"the number {text}, and training had {listing(equal)}")
            spellings = [category(text), *([] if unsure else equal)]
        elif from_file and not isinstance(value, bool | np.bool_) and level(text) not in positions:
            raise _changed(name, f"a {type(value).__name__}, and training had text")
        else:
            spellings = [level(text)]
        spellings.append(_SAME_TRUTH.get(spellings[0], spellings[0]))
        return next(
            (positions[each] for each in map(shortened, spellings) if each in positions), -1
        )

    keys = column
    if column.dtype == object and pd.api.types.infer_dtype(column, skipna=False) != "string":
        # A list cannot be hashed, and True would count as 1.
        keys = np.array([f"{type(value)}{value}" for value in column], dtype=object)
    codes = pd.factorize(keys, use_na_sentinel=False)[0]
    rows = np.empty(codes.max() + 1, int)
    rows[codes] = np.arange(len(codes))
    return np.array(list(map(find, column[rows].tolist())), int)[codes]


def _is_exact(value: Any, positions: dict[str, int]) -> bool:
    """Whether it is a long integer that only a float would confuse with others."""
    return not isinstance(value, float) and abs(value) > 2**53 and str(value) in positions


def _changed(name: str, what: str) -> ValueError:
    return ValueError(
        f"Column {quote(name)} has {what}. pandas may have changed what the file says. Read it "
        "with pandas.read_csv(file, dtype=str, keep_default_na=False)."
    )
