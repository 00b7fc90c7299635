"""The estimator that tunes another by gradient."""

import contextlib
import copy
import math
import time
import warnings
from collections.abc import Callable
from typing import Any, ClassVar, Self

import jax
import numpy as np
from joblib import wrap_non_picklable_objects
from sklearn.base import (
    BaseEstimator,
    ClassifierMixin,
    MetaEstimatorMixin,
    RegressorMixin,
    is_classifier,
)
from sklearn.utils import Tags, get_tags
from sklearn.utils.metadata_routing import MetadataRouter, MethodMapping
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from jaxkern.estimators.default_loss import default_loss
from jaxkern.estimators.finite import locate_not_finite
from jaxkern.estimators.progress import progress_bar
from jaxkern.estimators.relevance import relevance
from jaxkern.estimators.routing import requested
from jaxkern.estimators.search_model import SearchModel, split_pipeline
from jaxkern.estimators.search_plan import Plan
from jaxkern.kernels.domains import NON_NEGATIVE
from jaxkern.kernels.parameters import whole_number
from jaxkern.machines.arguments import hyperparameter
from jaxkern.solver.state import Status
from jaxkern.tuning.checkpoint import Checkpoint, Journal
from jaxkern.tuning.descent import LBFGS
from jaxkern.tuning.run import Evaluation, Run, Stop, TuningFailed
from jaxkern.tuning.strategy import Descend, found_nothing


def _has(method: str) -> Callable[[Any], bool]:
    return lambda search: hasattr(getattr(search, "best_estimator_", search.estimator), method)


class GradientSearchCV(MetaEstimatorMixin, BaseEstimator):
    """Tunes a machine and every parameter of its kernel by descending a cross-validated loss.

    It ends with the best model that it saw, after Ctrl-C too.

    Args:
        estimator: One of jaxkern's classifiers or regressors, or a `Pipeline` that ends in one.
            The earlier steps are fitted inside each fold.
        cv: A number of folds, a scikit-learn splitter, or pairs of row numbers. None means five
            folds, or for `KernelRidge` its leave-one-out error in closed form. With None or a
            number, copies of a row stay in one fold.
        loss: "log_loss", "accuracy", "balanced_accuracy", "f1", "roc_auc", `recall_at_precision`,
            "huber", "squared_error", "absolute_error", "alignment", "radius_margin", or a JAX
            function `loss(values, y, weights)`. None means "log_loss". For numbers it means
            "huber", unless a short trial finds that far-out targets call for another error.
        optimizer: An optax optimiser, in place of L-BFGS.
        max_iter: The most evaluations of the loss.
        max_time: No evaluation starts after this many seconds, but for the first.
        max_samples: Tune on at most this many rows. The final fit takes all of them.
        tol: Descent stops when its steps gain less than this, in nats per row.
        refit: Whether to fit `best_estimator_`.
        callback: Is given each entry of `history_` as it is made. Returning True ends the search.
        checkpoint: A file that is written after each evaluation, and resumed from if it exists.
        n_jobs: Threads for the folds. None means one per core.
        verbose: Whether to show a progress bar on standard error.

    Attributes:
        best_estimator_: The estimator with `best_params_`, fitted on all rows.
        best_params_: The tuned values, under the names that `set_params` takes.
        best_loss_: The loss there. It was optimised, so it flatters: see `nested_score`.
        best_index_: Its position in `history_`.
        history_: One dict per evaluation: `params`, `loss`, `loss_name`, `metric`, `metric_name`,
            `accepted` (the best so far), `status`, `stage`, `rows` and `seconds`.
        shrinkage_: For each parameter with one value per feature, the spread that the data allowed
            the logarithms of its squared lengths. Below about 0.3 they are nearly shared.
        stop_reason_: "converged", "max_iter", "max_time", "callback" or "interrupted".
    """

    __metadata_request__fit: ClassVar = {"sample_weight": True, "groups": True}
    __metadata_request__score: ClassVar = {"sample_weight": True}

    def __init__(
        self,
        estimator: Any,
        *,
        cv: Any = None,
        loss: Any = None,
        optimizer: Any = None,
        max_iter: int = 100,
        max_time: float | None = None,
        max_samples: int | None = None,
        tol: float = 1e-3,
        refit: bool = True,
        callback: Callable[[dict[str, Any]], Any] | None = None,
        checkpoint: Any = None,
        n_jobs: int | None = None,
        verbose: bool = False,
    ) -> None:
        self.estimator = estimator
        self.cv = cv
        self.loss = loss
        self.optimizer = optimizer
        self.max_iter = max_iter
        self.max_time = max_time
        self.max_samples = max_samples
        self.tol = tol
        self.refit = refit
        self.callback = callback
        self.checkpoint = checkpoint
        self.n_jobs = n_jobs
        self.verbose = verbose

    def fit(
        self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None, **params: Any
    ) -> Self:
        """Tune on folds of the rows, then fit on all of them.

        Args:
            sample_weight: It weights the machine's fits and the loss.
            groups: Rows of one group stay in one fold.
            params: For a pipeline's steps, as `GridSearchCV` takes them.
        """
        run = self._fit(X, y, {"sample_weight": sample_weight, "groups": groups, **params})
        if self.stop_reason_ == "converged" and self.loss is None and found_nothing(run):
            warnings.warn(
                "The tuned model is hardly better than guessing. If the features have unlike "
                "scales, put a StandardScaler before it, or use Gaussian(per_feature=True).",
                stacklevel=2,
            )
        return self

    def _fit(self, X: Any, y: Any, metadata: dict[str, Any]) -> Run:
        began = time.perf_counter()
        # A failed search must not leave an earlier one's results beside its own history.
        for name in [name for name in vars(self) if name.endswith("_")]:
            delattr(self, name)
        self._check_arguments()
        model = SearchModel(self.estimator, X, y, metadata, self.cv)
        bar = progress_bar() if self.verbose else contextlib.nullcontext()
        with jax.enable_x64(True), bar as show:
            loss = default_loss(model, self) if self.loss is None else self.loss
            model.suit(loss)
            run = self._tune(Plan(model, self, loss), began, show)
        self.best_params_ = model.arguments(run.best.setting, list(run.space.axes))
        self.best_loss_ = run.best.measure.loss
        self.shrinkage_ = {model.prefix + name: width for name, width in run.widths.items()}
        if self.refit:
            self.best_estimator_ = model.refit(self.best_params_)
        return run

    def _check_arguments(self) -> None:
        whole_number("max_iter", self.max_iter, least=1, most=10**9)
        hyperparameter("tol", self.tol, NON_NEGATIVE)
        if self.max_time is not None:
            hyperparameter("max_time", self.max_time, NON_NEGATIVE, infinite=True)
        if self.max_samples is not None:
            whole_number("max_samples", self.max_samples, least=10, most=10**12)
        if not (self.callback is None or callable(self.callback)):
            raise TypeError(f"callback must be a function of one step, not {self.callback!r}.")

    def _descent(self) -> Descend:
        if self.optimizer is None:
            return LBFGS(self.tol)
        # Importing optax takes as long as tuning a small table does.
        from jaxkern.tuning.optax_descent import OptaxDescent

        return OptaxDescent(self.optimizer, self.tol)

    def _tune(self, plan: Plan, began: float, show: Callable[[dict], None] | None) -> Run:
        self.history_: list[dict[str, Any]] = []

        def observe(run: Run, found: Evaluation) -> None:
            step = {
                "params": plan.model.arguments(found.setting, list(run.space.axes)),
                "loss": found.measure.loss,
                "loss_name": run.criterion.names[0],
                "metric": found.measure.metric,
                "metric_name": run.criterion.names[1],
                "accepted": found is run.best and not found.failed,
                "status": found.measure.status,
                "stage": run.stage,
                "rows": run.criterion.count,
                "seconds": time.perf_counter() - began,
            }
            if step["accepted"]:
                self.best_index_ = len(self.history_)
            self.history_.append(step)
            if show:
                show(step)
            if self.callback and self.callback(step) in (True,):
                raise Stop("callback")
            if len(self.history_) >= self.max_iter:
                raise Stop("max_iter")
            if time.perf_counter() - began > (math.inf if self.max_time is None else self.max_time):
                raise Stop("max_time")

        descend = self._descent()
        journal = Journal()
        if self.checkpoint is not None:
            journal = Checkpoint(self.checkpoint, plan.fingerprint())
        run = Run(plan.centre, journal, observe)
        try:
            plan.carry_out(run, descend)
            self.stop_reason_ = "converged"
        except Stop as stop:
            self.stop_reason_ = str(stop)
        except KeyboardInterrupt:
            if not self.history_ or run.best.failed:
                raise
            self.stop_reason_ = "interrupted"
        if run.best.failed:
            status = run.best.measure.status
            cause = "The loss is not finite." if status is Status.CONVERGED else status.explanation
            if status is Status.NOT_FINITE or status is Status.CONVERGED:
                setting, X = run.best.setting, plan.model.training.X
                columns = plan.rows[getattr(setting.machine, "landmarks", slice(None))]
                cause = locate_not_finite(setting.kernel, X, plan.rows, columns) or cause
            raise TuningFailed(f"Tuning failed at every point that it tried. {cause}")
        return run

    @property
    def relevance_(self) -> dict[str, float]:
        """Each column's share of the tuned model's variation, by name. See `relevance`."""
        try:
            return relevance(self._best())
        except TypeError as error:
            raise AttributeError(error) from None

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
        if not requested(split_pipeline(self._best())[1], "score", "sample_weight"):
            sample_weight = None
        mixin = ClassifierMixin if is_classifier(self) else RegressorMixin
        return mixin.score(self, X, y, sample_weight)

    def get_metadata_routing(self) -> MetadataRouter:
        """What the search, the estimator and the splitter request."""
        return (
            MetadataRouter(owner=self)
            .add_self_request(self)
            .add(
                estimator=self.estimator,
                method_mapping=MethodMapping().add(caller="fit", callee="fit"),
            )
            .add(splitter=self.cv, method_mapping=MethodMapping().add(caller="fit", callee="split"))
        )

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
        message = None if self.refit else "With refit=False, %(name)s fits no final model."
        check_is_fitted(self, "best_estimator_", msg=message)
        return self.best_estimator_

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        # An optax optimiser is made of closures, which `pickle` alone cannot write.
        if self.optimizer is not None:
            state = state | {"optimizer": wrap_non_picklable_objects(self.optimizer, False)}
        return state

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "best_estimator_")

    def __sklearn_tags__(self) -> Tags:
        return copy.deepcopy(get_tags(self.estimator))
