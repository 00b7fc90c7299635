"""ARFF, the format of Weka and OpenML."""

import io
import re
from datetime import datetime

import pandas as pd

from jaxkern.io.readers.source import check_shape, library, reading
from jaxkern.io.readers.table import Table
from jaxkern.tables.names import quote

_START = re.compile(rb"\s*+(?:%[^\n\r]*+\s*+)*+@relation\s", re.IGNORECASE)
_ATTRIBUTE = re.compile(r"""(?im)^[ \t]*@attribute\s+('[^']*'|"[^"]*"|[^\s{]+)(.*)""")
# Patterns whose dates are read as a CSV file's are. Files often have the letters in a wrong case.
_ISO = re.compile(r"(?i)(yyyy-MM-dd(('?T'?| )HH:mm(:ss)?)?)?")
# The fields of Java's SimpleDateFormat. A run of one letter is the longest key that starts it.
_DIRECTIVES = {
    "yyy": "%Y",
    "yy": "%y",
    "y": "%Y",
    "MMMM": "%B",
    "MMM": "%b",
    "M": "%m",
    "d": "%d",
    "D": "%j",
    "EEEE": "%A",
    "E": "%a",
    "a": "%p",
    "H": "%H",
    "h": "%I",
    "m": "%M",
    "s": "%S",
    "S": "%f",
    "z": "%Z",
    "Z": "%z",
    "X": "%z",
}
# Java puts a year of two digits at most this far ahead.
_YEARS_AHEAD = 20


def is_arff(data: bytes) -> bool:
    return bool(_START.match(data))


def read_arff(data: bytes) -> Table:
    arff = library("arff", "ARFF", "arff")
    text, patterns = io.TextIOWrapper(io.BytesIO(data), "utf-8").read(), {}

    def declaration(found: re.Match[str]) -> str:
        # liac-arff has no dates and truncates integers, so these types are declared as strings.
        name, kind = found[1], re.sub(r"\s+%[^'\"}]*$", "", found[2]).strip()
        is_date = kind[:4].lower() == "date"
        patterns[name.strip("'\"")] = _unquoted(kind[4:].strip()) if is_date else ""
        scalar = re.match(r"(?i)(numeric|real|integer|date)\b", kind)
        return f"@attribute {name} {'string' if scalar else kind}"

    text = re.sub(r"(?i)@relation\s+", "@relation ", _ATTRIBUTE.sub(declaration, text), count=1)
    # Sparse rows leave out their zeros, so a small file can hold a huge table.
    check_shape(text.count("\n"), len(patterns))
    with reading("ARFF"):
        found = arff.loads(text)
    frame = pd.DataFrame(found["data"], columns=[n for n, _ in found["attributes"]], dtype=object)
    for name, pattern in patterns.items():
        if name in frame and not _ISO.fullmatch(pattern):
            frame[name] = _in_iso(frame[name], pattern)
    return Table.of_frame(
        frame, {name for name, kind in found["attributes"] if isinstance(kind, list)}
    )


def _unquoted(text: str) -> str:
    quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\""
    return re.sub(r"\\(.)", r"\1", text[1:-1]) if quoted else text


def _in_iso(texts: pd.Series, pattern: str) -> pd.Series:
    """Dates in a Java pattern, as ISO 8601 text."""
    form, written = _strptime_format(pattern, texts.name), {}
    last_year = datetime.now().year + _YEARS_AHEAD
    for row, text in texts.dropna().drop_duplicates().items():
        try:
            moment = datetime.strptime(text, form)
        except (ValueError, re.error) as error:
            raise ValueError(
                f"Row {row + 1} has {quote(text)} in column {quote(texts.name)}, which is not a "
                f"date of the pattern {quote(pattern)}. Correct it, or the pattern."
            ) from error
        if "%y" in form:
            moment = moment.replace(year=last_year - (last_year - moment.year) % 100)
        written[text] = moment.isoformat(" ")
    return texts.map(written)


def _strptime_format(pattern: str, name: str) -> str:
    def translate(part: re.Match[str]) -> str:
        if part[0] == "%":
            return "%%"
        if part[0].startswith("'"):
            return part[0][1:-1].replace("''", "'").replace("%", "%%") or "'"
        for letters, directive in _DIRECTIVES.items():
            if part[0].startswith(letters):
                return directive
        raise ValueError(
            f"The date pattern of {quote(name)} has the field {quote(part[0])}, which cannot be "
            "read. Write the dates as yyyy-MM-dd HH:mm:ss."
        )

    return re.sub(r"'(?:[^']|'')*'|([A-Za-z])\1*|%", translate, pattern)
