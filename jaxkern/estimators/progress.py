"""A search's progress, as a bar on standard error."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any


@contextlib.contextmanager
def progress_bar() -> Iterator[Callable[[dict[str, Any]], None]]:
    """A callback that shows each step. The bar pulses, since a search stops by itself."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    columns = TextColumn("{task.description}", markup=False), BarColumn(20), TimeElapsedColumn()
    with Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as progress:
        task, best, count = progress.add_task("Tuning", total=None), "", 0

        def show(step: dict[str, Any]) -> None:
            nonlocal best, count
            count += 1
            if step["accepted"]:
                best = f", {step['loss_name']} {step['loss']:.4g}"
            progress.update(task, description=f"Tuning ({step['stage']}): step {count}{best}")

        yield show
        progress.update(task, total=1, completed=1)
