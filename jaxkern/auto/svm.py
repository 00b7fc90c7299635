"""The SVM of an automatic model. Its kernel is the learned one, and only its machine is tuned."""

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float, Int

from jaxkern.estimators.inputs import lookup
from jaxkern.kernels.sparse_input import row_numbers
from jaxkern.machines.duals import EpsilonTube, SoftMargin
from jaxkern.machines.logistic import against_rest
from jaxkern.machines.machine import Fit
from jaxkern.machines.nystrom.landmarks import choose_landmarks
from jaxkern.machines.nystrom.machine import on_landmarks
from jaxkern.machines.problems import Problem
from jaxkern.operators.tiled import Tiled
from jaxkern.solver.host import Options
from jaxkern.tuning.folds import Fold, Problems
from jaxkern.tuning.held_out import cross_validation
from jaxkern.tuning.losses import as_loss
from jaxkern.tuning.outliers import loss_for_outliers, outliers_error
from jaxkern.tuning.tune import Budget, Tuned, tune

EVALUATIONS = 4


class SvmRows(NamedTuple):
    """An SVM takes no shares of classes, so a point has a row for each class that it holds.

    Attributes:
        places: Each row's point.
        y: Its class number, or the point's mean target.
        n_classes: Zero for numbers.
    """

    places: Int[np.ndarray, " n"]
    y: np.ndarray
    weights: Float[np.ndarray, " n"]
    n_classes: int

    @classmethod
    def of(cls, means: Float[np.ndarray, "m c"], weights: np.ndarray, n_classes: int) -> Self:
        """Given each point's shares of the classes, or its mean target as one column."""
        if not n_classes:
            return cls(np.arange(len(means)), means[:, 0], weights, 0)
        places, labels = np.nonzero(means > 1e-12)
        return cls(places, labels, weights[places] * means[places, labels], n_classes)

    def among(self, chosen: Int[np.ndarray, " s"]) -> Self:
        """The rows of some sorted points, which they number from zero."""
        kept = np.isin(self.places, chosen)
        places = np.searchsorted(chosen, self.places[kept])
        return self._replace(places=places, y=self.y[kept], weights=self.weights[kept])

    def problems(self) -> list[Problem]:
        """Each class against the rest, or one regression."""
        targets = against_rest(self.y, self.n_classes).T if self.n_classes else [self.y]
        return [Problem(np.arange(len(self.y)), each, self.weights) for each in targets]


def tune_svm(
    rows: SvmRows,
    gram: Float[np.ndarray, "s s"],
    splits: Sequence[Fold],
    budget: Budget,
    n_jobs: int | None,
) -> Tuned | None:
    """The search on folds of some points, given their kernel matrix. None if it has no result."""
    places, size = rows.places, len(rows.places)
    splits = [
        (np.flatnonzero(np.isin(places, train)), np.flatnonzero(np.isin(places, tested)))
        for train, tested in splits
    ]
    if rows.n_classes and not any(np.ptp(rows.y[train]) for train, _ in splits):
        return None
    kernel = lookup(gram if size == len(gram) else gram[np.ix_(places, places)], size)
    machine = SoftMargin(1.0) if rows.n_classes else EpsilonTube(1.0, 0.1)
    problems = Problems(row_numbers(0, size), rows.y, rows.weights, rows.problems())
    options = Options(max(Options.tol, machine.tuning_tol), n_jobs=n_jobs)
    criterion = cross_validation(
        machine, problems, splits, as_loss(None, machine.classifies), options
    )
    if not rows.n_classes and outliers_error(problems.each):
        squared = dataclasses.replace(criterion, loss=as_loss("squared_error", False))
        trial = partial(tune, kernel, machine, problems, squared)
        name = loss_for_outliers(trial, problems.each, squared, budget)
        criterion = dataclasses.replace(criterion, loss=as_loss(name, False))
    tuned = tune(kernel, machine, problems, criterion, budget)
    return None if tuned.failed else tuned


def held_out_values(tuned: Tuned, rows: SvmRows, shape: tuple[int, ...]) -> np.ndarray:
    """Each point's value on its fold, or NaN. Each problem's folds are shifted to one mean."""
    values, found = np.full(shape, np.nan), tuned.held_out
    for each in found:
        mean = np.mean([other.mean for other in found if other.problem == each.problem])
        values[rows.places[each.rows], each.problem] = each.values + mean - each.mean
    # A fold that lacks a class has no machine for it, and counts every row among the rest.
    values[np.isnan(values) & np.isfinite(values).any(axis=1, keepdims=True)] = -1
    return values


def fit_svm(
    tuned: Tuned, rows: SvmRows, matrix: Tiled, n_landmarks: int | None, n_jobs: int | None
) -> tuple[Int[np.ndarray, " c"], list[Fit]]:
    """The points that the tuned machine's coefficients belong to, and its fit for each problem.

    Args:
        matrix: The kernel on the `rows`.
    """
    machine, problems, options = tuned.setting.machine, rows.problems(), Options(n_jobs=n_jobs)
    if n_landmarks:
        chosen = choose_landmarks(rows.y, rows.weights, n_landmarks, machine.classifies)
        return rows.places[chosen], on_landmarks(machine, chosen).train(matrix, problems, options)
    fits = machine.train(matrix, problems, options, tuned.warm_starts(problems))
    return rows.places, machine.polish(matrix, problems, fits, n_jobs)
