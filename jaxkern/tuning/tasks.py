"""A task is one fold of one problem, such as one pair of classes."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from jaxkern.machines.batch import Batch, Problem
from jaxkern.tuning.folds import Fold


@dataclasses.dataclass(frozen=True)
class Task:
    """A problem whose validation rows have no training weight.

    Keeping those rows in the batch gives their values at no cost, and gives every fold the shape
    of the final fit, so all of them share one compiled program.

    Attributes:
        held_out: Each of the problem's rows' weight in the loss.
    """

    X: Float[np.ndarray, "m d"]
    problem: Problem
    held_out: Float[np.ndarray, " k"]

    def batch(self) -> Batch:
        return self.problem.batch(self.X)


def make_tasks(
    X: Float[np.ndarray, "m d"],
    problems: Sequence[Problem],
    folds: Sequence[Fold],
    classifies: bool,
) -> list[Task]:
    """Every problem on every fold, less those that lack a class or have nothing to validate."""
    tasks = []
    for fold in folds:
        train, validation = (np.bincount(rows, minlength=len(X)) for rows in fold)
        for problem in problems:
            weights, held_out = (
                problem.weights * count[problem.rows] for count in (train, validation)
            )
            targets = problem.y[weights > 0]
            if held_out.any() and len(targets) and (not classifies or np.ptp(targets) > 0):
                tasks.append(Task(X, problem._replace(weights=weights), held_out))
    if not tasks:
        raise ValueError(
            "No fold can be both trained and validated. A classifier needs two classes among a "
            "fold's training rows: use more rows, or shuffled folds."
        )
    return tasks
