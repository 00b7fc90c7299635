"""A task is one fold of one problem, such as one pair of classes."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxkern.kernels.base import Kernel
from jaxkern.machines.problems import Problem
from jaxkern.tuning.folds import Fold


class FoldData(NamedTuple):
    """The points that one fold's kernel sees. A pipeline transforms the rows anew for each fold.

    Attributes:
        bind: Gives a kernel this fold's data, if the points are row numbers that it looks up.
    """

    X: Float[np.ndarray, "m d"]
    bind: Callable[[Kernel], Kernel] = lambda kernel: kernel


@dataclasses.dataclass(frozen=True)
class Task:
    """A problem whose validation rows have no training weight.

    Keeping those rows in the batch gives their values at no cost.

    Attributes:
        held_out: Each of the problem's rows' weight in the loss.
        fold: The fold's number.
        index: The problem's number.
    """

    table: FoldData
    problem: Problem
    held_out: Float[np.ndarray, " k"]
    fold: int = 0
    index: int = 0


def make_tasks(
    tables: Iterable[FoldData],
    problems: Sequence[Problem],
    folds: Sequence[Fold],
    classifies: bool,
) -> list[Task]:
    """Every problem on every fold, less those that lack a class or have nothing to validate."""
    tasks = []
    for number, (table, fold) in enumerate(zip(tables, folds, strict=True)):
        train, validation = (np.bincount(rows, minlength=len(table.X)) for rows in fold)
        for index, problem in enumerate(problems):
            weights, held_out = (
                problem.weights * count[problem.rows] for count in (train, validation)
            )
            targets = problem.y[weights > 0]
            if held_out.any() and len(targets) and (not classifies or np.ptp(targets) > 0):
                tasks.append(
                    Task(table, problem._replace(weights=weights), held_out, number, index)
                )
    return tasks


def restrict(problems: Sequence[Problem], rows: np.ndarray) -> list[Problem]:
    """The problems on some rows only."""
    kept = [np.isin(problem.rows, rows) for problem in problems]
    return [
        Problem(*(part[keep] for part in problem))
        for problem, keep in zip(problems, kept, strict=True)
    ]


def merged(problem: Problem, same: np.ndarray) -> Problem:
    """One row for all that share a number in `same`, with their total weight and mean target."""
    _, first, group = np.unique(same[problem.rows], return_index=True, return_inverse=True)
    order, weights = np.argsort(first), np.bincount(group, problem.weights)
    y = problem.y[first]
    y = y + np.bincount(group, problem.weights * (problem.y - y[group])) / weights
    return Problem(problem.rows[first[order]], y[order], weights[order])
