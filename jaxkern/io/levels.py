"""Finding a frame's values among the categories of training, after pandas may have changed them.

`pandas.read_csv` makes 501 of the code 00501, and a missing value of the region NA.
"""

import collections
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxkern.io.cells import MISSING, as_text, category, is_numeric
from jaxkern.io.columns import are_numerals, level
from jaxkern.io.names import listing, quote

# The words that pandas reads as missing values by default, and that can be categories here.
_LOST = frozenset(["NA", "N/A", "n/a", "#NA", "#N/A N/A", "NULL", "null", "None"]) | {
    sign + word for sign in ("", "-") for word in ("NaN", "nan", "1.#IND", "1.#QNAN")
}


def match_levels(
    name: str, column: pd.Series, levels: Sequence[str], from_file: bool
) -> np.ndarray:
    """Each row's position among the `levels`, or −1.

    Args:
        from_file: Whether the levels are a file's text. A value that pandas could have made of
            several of them is then an error.
    """
    positions = {text: position for position, text in enumerate(levels)}
    by_value, gaps = collections.defaultdict(list), are_numerals(levels)
    for text, value in zip(levels, pd.to_numeric(levels, errors="coerce"), strict=True):
        by_value[float(value)].append(text)

    def find(value: Any) -> int:
        text = as_text(value)
        if isinstance(value, str):
            spellings = [category(value), level(text), *[""] * (gaps and text in MISSING)]
        elif not text:
            if from_file and (lost := sorted(_LOST.intersection(levels))):
                raise _changed(
                    name, f"a missing value, and training had the category {listing(lost)}"
                )
            spellings = [""]
        elif is_numeric(value):
            equal = by_value.get(float(value), [])
            unsure = len(equal) > 1 or (equal and abs(value) >= 2**53)
            if from_file and unsure and not _is_exact(value, positions):
                raise _changed(name, f"the number {text}, and training had {listing(equal)}")
            spellings = [category(text), *equal[: len(equal) == 1 and abs(value) < 2**53]]
        elif from_file and not isinstance(value, bool | np.bool_) and level(text) not in positions:
            raise _changed(name, f"a {type(value).__name__}, and training had text")
        else:
            spellings = [level(text)]
        return next((positions[each] for each in spellings if each in positions), -1)

    if column.dtype == object:
        column = column.map(lambda value: value if pd.api.types.is_scalar(value) else str(value))
    codes, values = pd.factorize(column, use_na_sentinel=False)
    return np.array([find(value) for value in np.asarray(values, dtype=object)], int)[codes]


def _is_exact(value: Any, positions: dict[str, int]) -> bool:
    """Whether it is a long integer that only a float would confuse with others."""
    return not isinstance(value, float) and abs(value) > 2**53 and str(value) in positions


def _changed(name: str, what: str) -> ValueError:
    return ValueError(
        f"Column {quote(name)} has {what}. pandas may have changed what the file says. Read it "
        "with pandas.read_csv(file, dtype=str, keep_default_na=False)."
    )
