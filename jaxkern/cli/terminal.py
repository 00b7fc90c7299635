"""Results go to standard output and all else to standard error. Users' text stays text."""

import contextlib
import json
import math
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn


def printable(text: Any) -> str:
    """On one line, and with no character that a terminal would obey."""
    return "".join(
        repr(c)[1:-1] if c < " " or "\x7f" <= c < "\xa0" or c in "\u2028\u2029" else c
        for c in str(text)
    )


def say(*lines: str) -> None:
    for line in lines:
        print(printable(" ".join(line.splitlines())), file=sys.stderr)


def show(parts: Iterable[Any]) -> None:
    # A pipe has no width to keep to.
    console = Console(markup=False, emoji=False, highlight=False)
    console.width = console.width if console.is_terminal else 100
    with console.capture() as captured:
        for part in parts:
            console.print(part)
    write("".join(line.rstrip() + "\n" for line in captured.get().splitlines()))


def write(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    sys.stdout.write(text.encode(encoding, "backslashreplace").decode(encoding))
    sys.stdout.flush()


def as_json(value: Any) -> str:
    return json.dumps(plain(value), indent=2) + "\n"


def plain(value: Any) -> Any:
    """Data that strict JSON can hold: lists for arrays, and None for what is not finite."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, dict):
        return {str(name): plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value if value is None or isinstance(value, int | float | str) else str(value)


@contextlib.contextmanager
def working(title: str) -> Iterator[Callable[[str], None]]:
    """Show that a step runs, with details as they come. A log gets the title alone."""
    console = Console(stderr=True)
    if not console.is_interactive:
        say(title)
        yield lambda detail: None
        return
    text = TextColumn("{task.description}", markup=False)
    columns = SpinnerColumn("line"), TimeElapsedColumn(), text
    with Progress(*columns, console=console, transient=True, redirect_stdout=False) as progress:
        task = progress.add_task(title, total=None)
        yield lambda detail: progress.update(task, description=f"{title}: {detail}")
