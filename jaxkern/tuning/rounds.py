"""The rows by which a search judges, round by round: a few at first, and more at the end.

A Gaussian process takes time cubic in its rows, so on a large table it is judged on batches, each
fitted by itself. A random batch would be sparser than the table, and teach lengths that are too
long. These are cells of near neighbours, drawn again in the kernel's metric before each round.
One random batch joins them. Without it, a search can choose a kernel that is a good polynomial
within each cell, and too stiff for the whole table.
"""

from collections.abc import Callable
from functools import partial
from typing import TypeAlias

import numpy as np

from jaxkern.gp.cells import split_into_cells
from jaxkern.machines.gaussian_process import GaussianProcess
from jaxkern.machines.machine import Machine
from jaxkern.tuning.criteria import Batched, Criterion
from jaxkern.tuning.folds import Problems
from jaxkern.tuning.space import Setting

# Gives a round's criterion, from the best setting so far.
Round: TypeAlias = Callable[[Setting], Criterion]

_BATCH = 512
# Up to the first of these, all rows judge from the start. Up to the second, they judge at the end.
_FEW_ROWS, _EXACT_ROWS = 3072, 4096
# The fits that one evaluation may make, in each round on batches, and its fewest batches.
_FITS, _FEWEST = (4, 8, 24), (2, 4, 12)
# Between these sizes the fits grow with the rows, as the time of the final fit does.
_GROWING = 200_000, 1_000_000


def has_batches(n_rows: int) -> bool:
    """Whether a Gaussian process on so many rows is judged on batches in some round."""
    return n_rows > _FEW_ROWS


def count_batches(n_rows: int, n_fits: int, exact: bool) -> list[int | None]:
    """The batches of each round, if each takes `n_fits`. None stands for all rows at once."""
    if not has_batches(n_rows):
        return [None]
    factor = np.clip(n_rows, *_GROWING) / _GROWING[0] / n_fits
    counts = [max(int(factor * fits), fewest) for fits, fewest in zip(_FITS, _FEWEST, strict=True)]
    return [counts[0], None] if exact or n_rows <= _EXACT_ROWS else [*counts]


def plan_rounds(
    criterion: Criterion, problems: Problems, machine: Machine, exact: bool
) -> list[Round]:
    """The rounds for a criterion on all the rows. With `exact`, it is itself the last."""
    cubic = isinstance(machine, GaussianProcess) and machine.landmarks is None
    if not (cubic and isinstance(criterion, Batched)):
        each = [*criterion.on_samples(problems, machine.classifies), criterion]
        return list(map(constant, each))
    counts = count_batches(int(np.count_nonzero(problems.weights)), criterion.n_fits, exact)
    return [
        constant(criterion)
        if count is None
        else partial(_on_neighbours, criterion, problems, count, number < len(counts) - 1)
        for number, count in enumerate(counts)
    ]


def constant(criterion: Criterion) -> Round:
    """The round with this criterion, whatever the setting."""
    return lambda _: criterion


def _on_neighbours(
    criterion: Batched, problems: Problems, count: int, preliminary: bool, setting: Setting
) -> Criterion:
    random = np.random.default_rng(count)
    rows = random.permutation(np.flatnonzero(problems.weights))
    _, cells = split_into_cells(setting.kernel, problems.X, np.sort(rows[_BATCH:]), _BATCH)
    # Evenly spaced leaves of the tree cover the table better than random ones.
    count = min(count, len(cells))
    chosen = (np.arange(count) + random.random()) * len(cells) / count
    batches = [rows[:_BATCH], *(cells[number].rows for number in chosen.astype(int))]
    if not criterion.suits(batches):
        batches = np.array_split(rows[: len(batches) * _BATCH], len(batches))
    found = criterion.on_batches(list(map(np.sort, batches)))
    found.preliminary = preliminary
    return found
