"""The estimator that tunes another by gradient."""

import copy
import itertools
import time
from collections.abc import Callable
from typing import Any, Self

import jax
import numpy as np
from sklearn.base import BaseEstimator, MetaEstimatorMixin, clone
from sklearn.utils import Tags, get_tags
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from jaxkern.estimators.base import KernelEstimator, Training
from jaxkern.estimators.named_kernels import ARGUMENTS
from jaxkern.kernels.algebra import weigh_terms
from jaxkern.kernels.base import Kernel
from jaxkern.kernels.domains import NON_NEGATIVE
from jaxkern.kernels.fields import whole_number
from jaxkern.kernels.parameters import describe, plain
from jaxkern.machines.arguments import hyperparameter
from jaxkern.machines.batch import Problem
from jaxkern.tuning import descent
from jaxkern.tuning.folds import folds
from jaxkern.tuning.losses import default_loss
from jaxkern.tuning.objective import Evaluation, Objective
from jaxkern.tuning.setting import Setting
from jaxkern.tuning.space import is_tuned
from jaxkern.tuning.start import natural_start
from jaxkern.tuning.tasks import make_tasks


def _has(method: str) -> Callable[[Any], bool]:
    return lambda search: hasattr(getattr(search, "best_estimator_", search.estimator), method)


class GradientSearchCV(MetaEstimatorMixin, BaseEstimator):
    """Tunes C and every parameter of the kernel by descending a cross-validated loss.

    Args:
        cv: A number of folds, a scikit-learn splitter, or pairs of row numbers.
        optimizer: Any optax optimiser, in place of L-BFGS.
        max_iter: The most evaluations of the loss.
        tol: Descent stops when its steps gain less than this, in nats over the whole data set.
        n_jobs: Threads for the folds. None means one per core.

    Attributes:
        best_estimator_: The estimator with `best_params_`, fitted on all rows.
        best_params_: The tuned values, under the names that `set_params` takes.
        best_loss_: The validation loss there. It was optimised, so it flatters.
        history_: One dict per evaluation: `params`, `loss`, `accepted`, `status` and `seconds`.
    """

    def __init__(
        self,
        estimator: Any,
        *,
        cv: Any = 5,
        optimizer: Any = None,
        max_iter: int = 100,
        tol: float = 0.25,
        n_jobs: int | None = None,
        verbose: bool = False,
    ) -> None:
        self.estimator = estimator
        self.cv = cv
        self.optimizer = optimizer
        self.max_iter = max_iter
        self.tol = tol
        self.n_jobs = n_jobs
        self.verbose = verbose

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Tune on folds of the rows, then fit on all of them."""
        if not isinstance(self.estimator, KernelEstimator):
            raise TypeError(
                f"GradientSearchCV tunes jaxkern's estimators, such as jaxkern.SVC(), "
                f"but got {self.estimator!r}."
            )
        whole_number("max_iter", self.max_iter, least=1, most=10**9)
        hyperparameter("tol", self.tol, NON_NEGATIVE)
        estimator = clone(self.estimator)
        training = estimator._training(X, y, sample_weight)
        with jax.enable_x64(True):
            objective, starts = self._objective(estimator, training, groups)
            best = self._descend(objective, starts)
        self.best_params_, self.best_loss_ = self._arguments(objective, best), best.loss
        estimator.set_params(**self.best_params_)
        self.best_estimator_ = estimator.fit(X, y, sample_weight=sample_weight)
        return self

    def _objective(
        self, estimator: KernelEstimator, training: Training, groups: Any
    ) -> tuple[Objective, list[np.ndarray]]:
        """The objective, and the points to start from: the data's, and the user's if any."""
        given = Setting(weigh_terms(training.kernel), estimator._machine(), estimator._marks())
        splits = folds(training.y, self.cv, groups, training.X)
        classifies = given.machine.classifies
        tasks = make_tasks(training.X, training.problems, splits, classifies)
        whole = Problem(np.arange(len(training.X)), training.y, training.weights)
        centre = natural_start(given, whole.batch(training.X))
        loss, options = default_loss(classifies), estimator._options()
        objective = Objective(centre, tasks, loss, options, self.n_jobs)
        starts = [objective.space.centre]
        if _has_own_start(estimator):
            values = {name: found.value for name, found in given.parameters().items()}
            starts.append(objective.space.encode(values))
        return objective, starts

    def _descend(self, objective: Objective, starts: list[np.ndarray]) -> Evaluation:
        """The best evaluation. Every one is added to `history_`."""
        self.history_: list[dict[str, Any]] = []
        began = time.perf_counter()

        def record(found: Evaluation, accepted: bool) -> None:
            step = {
                "params": self._arguments(objective, found),
                "loss": found.loss,
                "accepted": accepted,
                "status": found.status,
                "seconds": time.perf_counter() - began,
            }
            self.history_.append(step)
            if self.verbose:
                print(
                    f"{len(self.history_):3}  loss {found.loss:.5f}  {step['params']}", flush=True
                )

        best = objective.evaluate(starts[0])
        record(best, True)
        for start in starts[1 : self.max_iter]:
            found = objective.evaluate(start, best)
            record(found, found.value < best.value)
            best = min(best, found, key=lambda each: each.value)
        if not np.isfinite(best.value):
            raise ValueError(f"Tuning cannot start. {best.status.explanation}")
        if not len(best.point):
            return best
        if self.optimizer is None:
            steps = descent.lbfgs(objective, best, self.tol)
        else:
            steps = descent.with_optax(objective, best, self.tol, self.optimizer)
        for found, accepted in itertools.islice(steps, self.max_iter - len(self.history_)):
            record(found, accepted)
            best = min(best, found, key=lambda each: each.value)
        return best

    def _arguments(self, objective: Objective, found: Evaluation) -> dict[str, Any]:
        """The tuned values under the names of the estimator's arguments."""
        values, setting = dict(found.values), objective.centre
        for name in setting.machine.domains:
            if setting.source(name) in values:
                values[name] = values[setting.source(name)]
        names = {} if isinstance(self.estimator.kernel, Kernel) else ARGUMENTS
        return {names.get(name, name): plain(value) for name, value in values.items()}

    def predict(self, X: Any) -> np.ndarray:
        return self._best().predict(X)

    @available_if(_has("decision_function"))
    def decision_function(self, X: Any) -> np.ndarray:
        return self._best().decision_function(X)

    @available_if(_has("predict_proba"))
    def predict_proba(self, X: Any) -> np.ndarray:
        return self._best().predict_proba(X)

    @available_if(_has("predict_log_proba"))
    def predict_log_proba(self, X: Any) -> np.ndarray:
        return self._best().predict_log_proba(X)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The tuned model's accuracy, or its R² for regression."""
        return self._best().score(X, y, sample_weight=sample_weight)

    @property
    def classes_(self) -> np.ndarray:
        return self._best().classes_

    @property
    def n_features_in_(self) -> int:
        return self._best().n_features_in_

    @property
    def feature_names_in_(self) -> np.ndarray:
        return self._best().feature_names_in_

    @property
    def n_iter_(self) -> int:
        return len(self.history_)

    def _best(self) -> Any:
        check_is_fitted(self, "best_estimator_")
        return self.best_estimator_

    def __sklearn_tags__(self) -> Tags:
        return copy.deepcopy(get_tags(self.estimator))


def _has_own_start(estimator: KernelEstimator) -> bool:
    """Whether the user gave a value that `natural_start` replaces."""
    defaults = type(estimator)()
    if any(getattr(estimator, n) != getattr(defaults, n) for n in estimator._machine().domains):
        return True
    if not isinstance(estimator.kernel, Kernel):
        return not isinstance(estimator.gamma, str)
    return any(
        found.value is not None
        and is_tuned(found)
        and (found.declaration.power or "weight" in name)
        for name, found in describe(estimator.kernel).items()
    )
