"""A progress bar for the steps of a search."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager

from jaxkern.tuning.tune import Budget, Step


@contextmanager
def with_progress(budget: Budget, verbose: bool) -> Iterator[Budget]:
    """If `verbose`, the budget shows each step. The bar pulses, since a search stops by itself."""
    if not verbose:
        yield budget
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    columns = TextColumn("{task.description}", markup=False), BarColumn(20), TimeElapsedColumn()
    with Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as progress:
        task, best, count = progress.add_task("Tuning", total=None), "", 0

        def show(step: Step) -> object:
            nonlocal best, count
            count += 1
            if step["accepted"]:
                best = f", {step['loss_name']} {step['loss']:.4g}"
            progress.update(task, description=f"Tuning ({step['stage']}): step {count}{best}")
            return budget.callback and budget.callback(step)

        yield dataclasses.replace(budget, callback=show)
        progress.update(task, total=1, completed=1)
