"""From a model, its data and a search's arguments to what the tuner works on."""

from typing import Any

import numpy as np

from jaxkern.estimators.search_model import SearchModel
from jaxkern.kernels.algebra import weigh_terms
from jaxkern.kernels.base import Kernel
from jaxkern.kernels.parameters import describe
from jaxkern.machines.batch import Problem
from jaxkern.tuning.checkpoint import fingerprint
from jaxkern.tuning.folds import Fold, folds, subsample
from jaxkern.tuning.held_out import HeldOut
from jaxkern.tuning.run import Run
from jaxkern.tuning.scoring import scoring
from jaxkern.tuning.setting import Setting
from jaxkern.tuning.space import Space, is_tuned
from jaxkern.tuning.start import natural_start, with_equal_lengths
from jaxkern.tuning.strategy import Descend, tune
from jaxkern.tuning.tasks import make_tasks, restrict

# A problem of more than three times this many rows is first tuned on this many. For a smaller one,
# compiling for a second shape costs more than it saves.
_DRAFT = 2048
# Starts that differ by less than this in every coordinate are not both tried.
_SAME = 0.2


class Plan:
    """The centre of the space, the starts, and the criteria in the order of their use."""

    def __init__(self, model: SearchModel, search: Any, groups: Any) -> None:
        self.model, self.search = model, search
        estimator, training = model.estimator, model.training
        self.given = Setting(weigh_terms(training.kernel), estimator._machine(), estimator._marks())
        self.options, self.classifies = estimator._options(), self.given.machine.classifies
        self.targets = training.y.reshape(len(training.y), -1)[:, 0]
        weighted = np.flatnonzero(training.weights)
        size = search.max_samples or len(weighted)
        self.rows = weighted[subsample(self.targets[weighted], size, self.classifies)]
        self.problems = [
            problem._replace(rows=np.searchsorted(self.rows, problem.rows))
            for problem in restrict(training.problems, self.rows)
        ]
        whole = Problem(self.rows, self.targets[self.rows], training.weights[self.rows])
        self.centre = natural_start(self.given, whole.batch(training.X))
        self.criteria = self._held_out(search.loss, self._folds(groups))

    def carry_out(self, run: Run, descend: Descend) -> None:
        tune(
            run,
            self.criteria,
            self._starts(run.space),
            descend,
            np.ones(len(run.space.centre), bool),
        )

    def fingerprint(self) -> str:
        """A digest of all that decides where the search goes."""
        training, search = self.model.training, self.search
        tasks = [task for each in self.criteria for task in each.tasks]
        tables = {id(task.X): task.X for task in tasks}
        kernel = self.model.estimator.kernel
        return fingerprint(
            list(tables.values()),
            [(task.problem, task.held_out) for task in tasks],
            [node.matrix for node in training.kernel.walk() if hasattr(node, "matrix")],
            repr(kernel) if isinstance(kernel, Kernel | str) else "callable",
            [repr(self.given.machine), repr(self.given.marks), [c.names for c in self.criteria]],
            [search.tol, search.optimizer is None, self.options.tol, self.options.max_rounds],
        )

    def _starts(self, space: Space) -> list[np.ndarray]:
        """The data's start, the same with equal lengths, and the user's values if any."""
        candidates = [with_equal_lengths(self.centre)]
        if _has_own_start(self.model.estimator):
            candidates.append(
                {name: found.value for name, found in self.given.parameters().items()}
            )
        starts = [space.centre]
        for point in map(space.encode, candidates):
            if all(np.abs(point - known).max(initial=0) > _SAME for known in starts):
                starts.append(point)
        return starts

    def _folds(self, groups: Any) -> list[Fold]:
        """The folds of all rows, as positions among those that are used."""
        cv = 5 if self.search.cv is None else self.search.cv
        position = np.full(len(self.targets), -1)
        position[self.rows] = np.arange(len(self.rows))
        moved = [
            [position[side][position[side] >= 0] for side in fold]
            for fold in folds(self.targets, cv, groups, self.model.X)
        ]
        return [(train, tested) for train, tested in moved if len(train) and len(tested)]

    def _held_out(self, loss: Any, splits: list[Fold]) -> list[HeldOut]:
        """The criterion on all rows that are used, after those on subsamples."""
        targets, weights = self.targets[self.rows], self.model.training.weights[self.rows]
        labels = targets if self.classifies else None
        chosen = scoring(loss, self.classifies, len(getattr(self.model.estimator, "classes_", ())))
        tables, criteria = list(self.model.tables(self.rows, splits)), []
        largest = max(len(problem.rows) for problem in self.problems)
        for size in [_DRAFT * len(targets) // largest] * (largest > 3 * _DRAFT) + [len(targets)]:
            problems = restrict(self.problems, subsample(targets, size, self.classifies))
            if tasks := make_tasks(tables, problems, splits, self.classifies):
                criteria.append(
                    HeldOut(tasks, chosen, self.options, labels, weights, self.search.n_jobs)
                )
        if not criteria:
            raise ValueError(
                "No fold can be both trained and validated. A classifier needs two classes among "
                "a fold's training rows: use more rows, or shuffled folds."
            )
        return criteria


def _has_own_start(estimator: Any) -> bool:
    """Whether the user gave a value that `natural_start` replaces."""
    defaults = type(estimator)()
    for name in estimator._machine().domains:
        if np.any(getattr(estimator, name) != getattr(defaults, name)):
            return True
    if not isinstance(estimator.kernel, Kernel):
        return not isinstance(estimator.gamma, str | None)
    return any(
        found.value is not None
        and is_tuned(found)
        and (found.declaration.power or "weight" in name)
        for name, found in describe(estimator.kernel).items()
    )
