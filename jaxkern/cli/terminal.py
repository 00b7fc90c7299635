"""Results go to standard output, all else to standard error. Control characters are escaped."""

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from rich.console import Console, RenderableType
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn


def printable(text: object) -> str:
    """On one line, and with no character that a terminal would obey."""
    return "".join(
        repr(c)[1:-1] if c < " " or "\x7f" <= c < "\xa0" or c in "\u2028\u2029" else c
        for c in str(text)
    )


def say(*lines: str) -> None:
    """Print notes to standard error, each on one line."""
    for line in lines:
        print(printable(" ".join(line.splitlines())), file=sys.stderr)


def say_of(file: Path, notes: Iterable[str]) -> None:
    say(*(f"{file}: {note}" for note in notes))


def show(parts: Iterable[RenderableType]) -> None:
    """Print Rich's tables and texts to standard output."""
    # A pipe has no width of its own.
    console = Console(markup=False, emoji=False, highlight=False)
    console.width = console.width if console.is_terminal else 100
    with console.capture() as captured:
        for part in parts:
            console.print(part)
    write("".join(line.rstrip() + "\n" for line in captured.get().splitlines()))


def write(text: str) -> None:
    """Write to standard output, and escape what its encoding lacks."""
    encoding = sys.stdout.encoding or "utf-8"
    sys.stdout.write(text.encode(encoding, "backslashreplace").decode(encoding))
    sys.stdout.flush()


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
