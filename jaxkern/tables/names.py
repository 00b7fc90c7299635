"""Finding columns by name, and naming things in messages."""

import difflib
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence

_INDEX_NAME = re.compile(
    r"(?i:(^|[\W_])(id|uuid)$|^id[\W_]|^(_*index(_level_\d+__)?|idx|level_\d|unnamed: [\d.]+"
    r"|row[\W_]?(names?|no|num|number|index)?|#)$)|[a-z]I[Dd]$"
)


def numbered(count: int) -> list[str]:
    """The names of columns that have none."""
    return [f"x{number}" for number in range(1, count + 1)]


def fold(name: str) -> str:
    """A name without its letter case and its way of separating words."""
    return re.sub(r"[\s_]+", " ", unicodedata.normalize("NFKC", name)).strip().casefold()


def locate(wanted: Sequence[str], names: Sequence[str]) -> list[int]:
    """The position in `names` of each wanted name. An exact match goes before a folded one."""
    exact, folded, taken = defaultdict(list), defaultdict(list), set(wanted)
    for position, name in enumerate(names):
        exact[name].append(position)
        # A table with both "t" and "T" must not have one stand in for the other.
        if name not in taken:
            folded[fold(name)].append(position)
    found = [exact.get(name) or folded.get(fold(name), []) for name in wanted]
    absent = [name for name, matches in zip(wanted, found, strict=True) if not matches]
    if absent:
        spare = [name for name in names if name not in taken]
        close = difflib.get_close_matches(absent[0], spare, n=1)
        hint = f"Is it {quote(close[0])}?" if close else f"The columns are {listing(names)}."
        raise ValueError(f"There is no column {listing(absent)}. {hint}")
    for name, matches in zip(wanted, found, strict=True):
        if len(matches) > 1:
            raise ValueError(f"{len(matches)} columns are named {quote(name)}. Rename all but one.")
    return [matches[0] for matches in found]


def choose(given: str, names: Sequence[str]) -> str:
    """The column that a user means by a name, or by a number counted from 1."""
    if given not in names and given.isdecimal() and 1 <= int(given) <= len(names):
        return names[int(given) - 1]
    return names[locate([given], names)[0]]


def quote(text: str) -> str:
    """A user's text for a message: short, on one line, and without control characters."""
    return repr(str(text) if len(text) <= 40 else text[:37] + "...")


def listing(texts: Iterable[str], most: int = 8) -> str:
    """The first few texts, quoted and separated by commas."""
    texts = list(texts)
    rest = f" and {len(texts) - most} more" if len(texts) > most else ""
    return ", ".join(map(quote, texts[:most])) + rest


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def names_an_index(name: str) -> bool:
    """Whether it is a name such as id, customer_id, index or Unnamed: 0."""
    return bool(_INDEX_NAME.search(name))
