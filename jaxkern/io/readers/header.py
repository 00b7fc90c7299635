"""Where a table starts, and whether its first row names the columns."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

from jaxkern.tables.cells import MISSING
from jaxkern.tables.names import fold, quote
from jaxkern.tables.numerals import is_number, resembles_number

Row = list[str]

# The names that mark a column as the target.
USUAL_NAMES = ("label", "target", "class", "y")
# What SurveyMonkey writes under a question, and Qualtrics under each column's name.
_SURVEY_HEADING = re.compile(r'(Open-Ended )?Response|\{"ImportId":.*')
_MOST_SUBHEADERS = 2


class Start(NamedTuple):
    """The rows above a table's data. Empty rows are not counted.

    Attributes:
        titles: The number of rows above the header, such as a title or comments.
        underlined: Whether a row of dashes follows the header.
        subheaders: The number of further rows of headings, such as units.
    """

    titles: int
    header: bool
    underlined: bool
    subheaders: int

    @property
    def rows(self) -> int:
        return self.titles + self.header + self.underlined + self.subheaders


def usual_width(rows: list[Row]) -> int:
    """The commonest number of cells. A tie goes to the later row, since titles come first."""
    return Counter(map(len, reversed(rows))).most_common(1)[0][0]


def training_layout(rows: list[Row], header: bool | None, target: str | None) -> Start:
    """Where the data starts, judged by the rows below."""
    width, start = usual_width(rows), 0
    full = next(position for position, row in enumerate(rows) if len(row) == width)
    # Whatever is too short to be a row, above a full row of names, is a title.
    if all(rows[full]) and not any(map(is_number, rows[full])):
        start = full if all(len(row) < width for row in rows[:full]) else 0
    while start + 1 < len(rows) and _is_title(rows[start], rows[start + 1], width):
        start += 1
    if header is None:
        header = _is_header(rows[start], rows[start + 1 :], target)
    return _start(rows, start, header, "-*", _is_subheader)


def prediction_layout(
    rows: list[Row],
    header: bool | None,
    features: Sequence[str],
    numeric: bool,
    labelled: bool,
    subheader: Sequence[str],
) -> Start:
    """Where the data starts in a later file, which may have one row, judged by training's names.

    Args:
        subheader: The words in the further rows of the training file's header.
    """

    def is_subheader(row: Row, below: list[Row]) -> bool:
        words = [cell for cell in row if cell]
        if all(word in subheader for word in words):
            return True
        # In a few rows to predict, any category may occur only once.
        surveyed = len(words) > 1 and all(map(_SURVEY_HEADING.fullmatch, words))
        return (labelled or surveyed) and _is_subheader(row, below)

    # In a file to predict, single dashes are a row of missing values.
    known, dashes = set(map(fold, features)), "-*" if labelled else "(--+)?"
    if header is not False:
        for start, row in enumerate(rows):
            matches = [cell for cell in row if fold(cell) in known]
            # Names that are numbers could be data, unless all are there and in order.
            certain = matches == list(features) or not all(map(is_number, matches))
            if certain and 2 * len(set(matches)) > len(known):
                return _start(rows, start, True, dashes, is_subheader)
            if any(map(is_number, row)) and len(row) == usual_width(rows):
                break
    # Every row of data needs a prediction, so only short remarks are skipped as titles.
    width, start = usual_width(rows), 0
    while start + 1 < len(rows) and len(rows[start]) < width and _is_remark(rows[start]):
        start += 1
    if header is None:
        first = rows[start]
        if numeric:
            header = not any(resembles_number(cell) or cell in MISSING for cell in first)
        else:
            header = bool(known.intersection(map(fold, first)))
    return _start(rows, start, header, dashes, is_subheader)


def _start(
    rows: list[Row],
    titles: int,
    header: bool,
    dashes: str,
    is_subheader: Callable[[Row, list[Row]], bool],
) -> Start:
    below = rows[titles + 1 :]
    underlined = header and len(below) > 1 and all(re.fullmatch(dashes, cell) for cell in below[0])
    below, found = below[underlined:], 0
    most = min(_MOST_SUBHEADERS, len(below) - 1) if header else 0
    while found < most and is_subheader(below[found], below[found + 1 :]):
        found += 1
    return Start(titles, header, underlined, found)


def _is_subheader(row: Row, below: list[Row]) -> bool:
    """Whether a row under the header has more headings, such as units or a survey's questions.

    A row of data may have gaps and rare categories too, so none of its cells may be a number or
    recur in its column, and something more must show that they are headings.
    """
    words, above_numbers, above_categories = [], [], []
    for position, cell in enumerate(row):
        if cell in MISSING:
            continue
        column = Counter(other[position] for other in below if position < len(other))
        if cell in column or cell[0].isdecimal() or resembles_number(cell):
            return False
        words.append(cell)
        present = [text for text in column if text not in MISSING]
        if 2 * sum(map(is_number, present)) > len(present):
            above_numbers.append(cell)
        elif len(below) >= 10 and 0 < len(present) <= len(below) / 5:
            above_categories.append(cell)
    usual = [word for word in words if _SURVEY_HEADING.fullmatch(word)]
    surveyed = bool(usual) and (usual == words or "" in row)
    repeated = "" in row and len(set(above_categories)) < len(above_categories)
    return surveyed or repeated or len(above_numbers) > 1


def _is_remark(row: Row) -> bool:
    return row[0].startswith("#") or (len(row) == 1 and not is_number(row[0]))


def _is_title(row: Row, below: Row, width: int) -> bool:
    filled = [cell for cell in row if cell]
    if len(row) != width and _is_remark(row):
        return True
    if len(filled) == 1 and len(row) > 1 and row[0] and not is_number(row[0]):
        return sum(map(bool, below)) > 1 or not any(map(is_number, below))
    # Export details and the names of groups of columns stand above a fuller row of words.
    words = [cell for cell in below if cell and not resembles_number(cell) and cell not in MISSING]
    sparse = len(filled) < len(words) - 1 or (len(filled) < len(words) and not row[-1])
    return sparse and len(set(words)) == sum(map(bool, below))


def _is_header(first: Row, below: list[Row], target: str | None) -> bool:
    if not below:
        return not any(map(is_number, first))
    # pandas names columns 0, 1, 2 and so on.
    named = [cell for cell in first if cell]
    if len(named) > 2 and named == [str(number) for number in range(len(named))]:
        return True
    words: Row = []
    numbers: Row = []
    recurring, novel = [], []
    for position, cell in enumerate(first):
        column = Counter(row[position] for row in below if position < len(row))
        present = [text for text in column if text not in MISSING][:15]
        if cell in MISSING or not present:
            continue
        if 2 * sum(map(is_number, present)) > len(present):
            (numbers if is_number(cell) else words).append(cell)
        elif cell in column:
            recurring.append(cell)
        elif fold(cell) in (fold(target or ""), *USUAL_NAMES[:3]) and not is_number(cell):
            return True
        elif len(below) >= 10 and min(column.values()) > 1:
            novel.append(cell)
    if not numbers:
        return bool(words) or 2 * len(recurring) <= len(named)
    odd = words + novel
    if recurring or not odd:
        return False
    # Numbers can be names, as years and wavelengths are, and then they come in order.
    ordered = all((len(a), a) < (len(b), b) for a, b in pairwise(numbers))
    if (target and fold(target) in map(fold, odd)) or len(odd) > len(numbers):
        return True
    if ordered and len(numbers) > 2:
        return True
    raise ValueError(
        f"The first row has both {quote(numbers[0])} and {quote(odd[0])}, so it may be "
        "names or data. Give --header or --no-header."
    )
