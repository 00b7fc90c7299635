"""From a model, its data and a search's arguments to what the tuner works on."""

import dataclasses
import numbers
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from sklearn.model_selection import LeaveOneOut

from jaxkern.estimators.landmarks import copyable
from jaxkern.estimators.search_model import SearchModel
from jaxkern.kernels.base import Kernel, weigh_terms
from jaxkern.kernels.parameters import describe
from jaxkern.machines.duals import SoftMargin, Tube
from jaxkern.machines.nystrom.machine import LowRank
from jaxkern.machines.problems import Problem
from jaxkern.machines.ridge import Ridge
from jaxkern.machines.targets import is_outlier
from jaxkern.tuning import alignment
from jaxkern.tuning.checkpoint import fingerprint
from jaxkern.tuning.copies import first_equal, with_equal_targets
from jaxkern.tuning.criterion import Criterion
from jaxkern.tuning.folds import Fold, folds, folds_of_copies, subsample
from jaxkern.tuning.held_out import HeldOut
from jaxkern.tuning.leave_one_out import LeftOut
from jaxkern.tuning.radius_margin import RadiusMargin
from jaxkern.tuning.run import Run
from jaxkern.tuning.scoring import WITHOUT_FOLDS, scoring
from jaxkern.tuning.setting import KERNEL, Setting
from jaxkern.tuning.space import Space, is_tuned
from jaxkern.tuning.start import imbalance, is_length, natural_start, with_equal_lengths
from jaxkern.tuning.strategy import Descend, tune
from jaxkern.tuning.tasks import FoldData, make_tasks, merged, restrict
from jaxkern.tuning.unit_free import UnitFree

# A problem of more than three times this many rows is first tuned on this many. For a smaller one,
# compiling for a second shape costs more than it saves.
_DRAFT = 2048
# Starts that differ by less than this in every coordinate are not both tried.
_SAME = 0.2


class Phase(NamedTuple):
    """Criteria in the order of their use, and a test for the names of the parameters they tune."""

    criteria: Sequence[Criterion]
    moves: Callable[[str], bool] = lambda name: True


class Plan:
    """The centre of the space, the starts, and the phases of a search on the rows it uses."""

    def __init__(self, model: SearchModel, search: Any, loss: Any) -> None:
        self.model, self.search = model, search
        estimator, training = model.estimator, model.training
        self.options = dataclasses.replace(estimator._options(), n_jobs=search.n_jobs)
        self.classifies, self.mesh = estimator._machine().classifies, estimator._mesh()
        self.targets = training.y.reshape(len(training.y), -1)[:, 0]
        self.copies = model.copies() if self._chooses_folds() else None
        problems, weights = training.problems, training.weights
        if self.copies is not None:
            # As one row with their total weight, copies give the same fits and count once.
            # Least squares sees only their mean target, so there the targets may even differ.
            closed = self._has_closed_form()
            same = self.copies if closed else with_equal_targets(self.copies, training.y)
            problems = [merged(problem, same) for problem in problems]
            rows = np.flatnonzero(weights)
            weights = np.bincount(rows[first_equal(same[rows])], weights[rows], len(weights))
        self.rows, distinct = np.flatnonzero(training.weights), np.flatnonzero(weights)
        if search.max_samples and search.max_samples < len(distinct):
            chosen = subsample(self.targets[distinct], search.max_samples, self.classifies)
            self.rows = distinct[chosen]
        self.X = training.X if len(self.rows) == len(self.targets) else training.X[self.rows]
        self.weights = weights[self.rows]
        self.problems = [
            problem._replace(rows=np.searchsorted(self.rows, problem.rows))
            for problem in restrict(problems, self.rows)
        ]
        whole = Problem(self.rows, self.targets[self.rows], self.weights)
        machine = estimator._machine_on(whole.y, whole.weights)
        self.given = Setting(weigh_terms(training.kernel), machine, estimator._marks())
        if isinstance(machine, LowRank):
            tol = max(self.options.tol, machine.tuning_tol)
            self.options = dataclasses.replace(self.options, tol=tol)
        self.data = copyable(whole, training.X).data(training.X)
        self.centre = natural_start(self.given, self.data)
        self.phases = self._phases(loss)

    def carry_out(self, run: Run, descend: Descend) -> None:
        """Leave the best evaluation in `run`."""
        starts, space, unlike = self._starts(run.space), run.space, imbalance(self.data)
        for criteria, moves in self.phases:
            free = space.mask([name for name in space.axes if moves(name)])
            tune(run, criteria, starts, descend, free, unlike)
            starts = [run.best.point]

    def fingerprint(self) -> str:
        """A digest of all that decides where the search goes."""
        training, search, kernel = self.model.training, self.search, self.model.estimator.kernel
        criteria = [each for criteria, _ in self.phases for each in criteria]
        tasks = [task for each in criteria if isinstance(each, HeldOut) for task in each.tasks]
        tables = {id(X): X for X in [self.X, *(task.table.X for task in tasks)]}
        return fingerprint(
            list(tables.values()),
            [self.problems, [(task.problem, task.held_out) for task in tasks]],
            [_data(node) for node in training.kernel.walk()],
            repr(kernel) if isinstance(kernel, Kernel | str) else "callable",
            [repr(self.given.machine), jax.tree.leaves(self.given.machine), repr(self.given.marks)],
            [[each.names for each in criteria], search.tol, search.optimizer is None],
            [self.options.tol, self.options.max_rounds],
        )

    def _phases(self, loss: Any) -> list[Phase]:
        if not isinstance(loss, str) or loss not in WITHOUT_FOLDS:
            return [Phase(self._held_out(loss))]
        if loss == "radius_margin":
            if not isinstance(self.given.machine, SoftMargin):
                raise ValueError(
                    "The radius-margin bound is for an exact SVC. Use the default loss."
                )
            return [Phase([RadiusMargin(self.X, self.problems, self.options, self.mesh)])]
        rows = subsample(self.targets[self.rows], alignment.MAX_ROWS, self.classifies)
        problems = restrict(self.problems, rows)
        if not self.classifies:
            # Alignment is a sum of squares, so even clipped outlying targets could decide it.
            problems = [
                restrict([each], each.rows[~is_outlier(each.y, each.weights)])[0]
                for each in problems
            ]
        aligned = alignment.Alignment(self.X, problems)
        # Alignment knows no machine, so that is tuned afterwards, on folds.
        return [
            Phase([aligned], lambda name: name.startswith(KERNEL)),
            Phase(self._held_out(None), lambda name: not name.startswith(KERNEL)),
        ]

    def _starts(self, space: Space) -> list[np.ndarray]:
        """The data's start, the same with equal lengths, and the user's values if any."""
        candidates = [with_equal_lengths(self.centre)]
        if _has_own_start(self.model.estimator):
            # A good length must not be lost because the C beside it does not suit the data.
            suited = natural_start(self.given, self.data, keep_lengths=True)
            candidates += [suited.values(), self.given.values()]
        starts = [space.centre]
        for point in map(space.encode, candidates):
            if all(np.abs(point - known).max(initial=0) > _SAME for known in starts):
                starts.append(point)
        return starts

    def _chooses_folds(self) -> bool:
        """Whether it is left to the search which rows share a fold."""
        cv = self.model.cv
        return isinstance(cv, numbers.Integral | LeaveOneOut | None) and self.model.groups is None

    def _folds(self) -> list[Fold]:
        """The folds of all rows, as positions among those that are used."""
        cv = 5 if self.model.cv is None else self.model.cv
        position = np.full(len(self.targets), -1)
        position[self.rows] = np.arange(len(self.rows))
        if not self._chooses_folds():
            # A splitter is given the user's own labels.
            y = self.targets if isinstance(cv, numbers.Integral) else self.model.y
            splits = folds(y, cv, self.model.groups, self.model.X)
        else:
            count = len(self.targets) if isinstance(cv, LeaveOneOut) else int(cv)
            splits = folds_of_copies(self.targets, count, self.copies)
        moved = [[position[side][position[side] >= 0] for side in fold] for fold in splits]
        return [(train, tested) for train, tested in moved if len(train) and len(tested)]

    def _held_out(self, loss: Any) -> list[HeldOut]:
        """The criterion on all rows that are used, after any on a subsample."""
        targets, weights = self.targets[self.rows], self.weights
        n_classes = len(getattr(self.model.estimator, "classes_", ()))
        chosen, labels = scoring(loss, self.classifies, n_classes), targets if n_classes else None
        if closed := self._has_closed_form():
            splits, tables = [(np.arange(len(targets)),) * 2], [FoldData(self.X)]
        else:
            splits = self._folds()
            landmarks = getattr(self.given.machine, "landmarks", ())
            tables = list(self.model.tables(self.X, self.rows, splits, landmarks))
        kind = LeftOut if closed else UnitFree if isinstance(self.given.machine, Tube) else HeldOut
        criteria = []
        largest = max(len(problem.rows) for problem in self.problems)
        for size in [_DRAFT * len(targets) // largest] * (largest > 3 * _DRAFT) + [len(targets)]:
            problems = restrict(self.problems, subsample(targets, size, self.classifies))
            if tasks := make_tasks(tables, problems, splits, self.classifies):
                criteria.append(kind(tasks, chosen, self.options, labels, weights, self.mesh))
        if not criteria:
            raise ValueError(
                "No fold can be both trained and validated. A classifier needs two classes among "
                "a fold's training rows: use more rows, or shuffled folds."
            )
        return criteria

    def _has_closed_form(self) -> bool:
        """Whether leaving out single rows is allowed, and needs no refit."""
        cv, model = self.model.cv, self.model
        return (
            isinstance(model.estimator._machine(), Ridge)
            and getattr(model.estimator, "n_landmarks", None) is None
            and (cv is None or isinstance(cv, LeaveOneOut))
            and model.groups is None
            and model.head is None
            and len(np.flatnonzero(model.training.weights)) > 1
        )


def _data(kernel: Kernel) -> list[Any]:
    """The arrays in which a kernel looks its rows up."""
    return [getattr(kernel, f.name) for f in dataclasses.fields(kernel) if "data" in f.metadata]


def _has_own_start(estimator: Any) -> bool:
    """Whether the user gave a value that `natural_start` replaces."""
    defaults = type(estimator)()
    for name in estimator._machine().domains:
        if np.any(getattr(estimator, name) != getattr(defaults, name)):
            return True
    if not isinstance(estimator.kernel, Kernel):
        return not isinstance(estimator.gamma, str | None)
    return any(
        found.value is not None and is_tuned(found) and (is_length(found) or "weight" in name)
        for name, found in describe(estimator.kernel).items()
    )
