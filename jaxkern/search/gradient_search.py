"""The estimator that tunes another by gradient."""

import copy
import math
import os
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
from joblib import wrap_non_picklable_objects
from numpy.typing import ArrayLike
from sklearn.base import (
    BaseEstimator,
    MetaEstimatorMixin,
)
from sklearn.model_selection import LeaveOneOut
from sklearn.utils import Tags, get_tags
from sklearn.utils.metadata_routing import MetadataRequest, MetadataRouter, MethodMapping
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from jaxkern.estimators.inputs import forget_fit
from jaxkern.inspection.relevance import relevance
from jaxkern.kernels.domains import NON_NEGATIVE
from jaxkern.kernels.parameters import whole_number
from jaxkern.machines.arguments import hyperparameter
from jaxkern.machines.model import Model
from jaxkern.search.pipelines import SplitModel
from jaxkern.search.routing import score_keys
from jaxkern.search.scoring import (
    default_score,
    fold_scorer,
    nearest_loss,
    results,
    score_arguments,
    scorers,
)
from jaxkern.search.setup import Setup, default_loss, set_up, splits_of
from jaxkern.tuning.checkpoint import Checkpoint
from jaxkern.tuning.criteria import Batched, Criterion
from jaxkern.tuning.folds import is_splitter
from jaxkern.tuning.losses import LossLike
from jaxkern.tuning.objective import Evaluation
from jaxkern.tuning.optimizers import Optax
from jaxkern.tuning.progress import with_progress
from jaxkern.tuning.tune import Budget, Step, Tuned, best_index


def _has(method: str) -> Callable[[Any], bool]:
    return lambda search: hasattr(getattr(search, "best_estimator_", search.estimator), method)


class GradientSearchCV(MetaEstimatorMixin, BaseEstimator):
    """Tunes a machine and every parameter of its kernel by descending a cross-validated loss.

    It ends with the best model that it saw, after Ctrl-C too.

    Args:
        estimator: One of jaxkern's classifiers or regressors, or scikit-learn's of the same name,
            which ours replaces. It may end a `Pipeline`, whose earlier steps are fitted inside each
            fold, or be inside `OneVsRestClassifier`, `MultiOutputClassifier`,
            `MultiOutputRegressor` or `TransformedTargetRegressor`.
        scoring: As for `GridSearchCV`. The search descends the nearest smooth loss, scores
            each point that it visits, and keeps the best by that score.
        cv: A number of folds, a scikit-learn splitter, or pairs of row numbers. None means five
            folds, or for `KernelRidge` its leave-one-out error in closed form. With None or a
            number, copies of a row stay in one fold.
        loss: "log_loss", "accuracy", "balanced_accuracy", "f1", "roc_auc", "average_precision",
            `recall_at_precision`, "huber", "squared_error", "absolute_error", "alignment",
            "radius_margin", "evidence", "leave_one_out", or a JAX function
            `loss(values, y, weights)`. None means the one for `scoring`, or else "log_loss". For
            numbers it means "huber", unless a short trial finds that far-out targets call for
            another error.
        optimizer: An optax optimiser, in place of L-BFGS.
        max_iter: The most evaluations of the loss.
        max_time: No evaluation starts after this many seconds, but for the first.
        max_samples: Tune on at most this many rows. The final fit takes all of them.
        tol: Descent stops when its steps gain less than this, in nats per row.
        refit: Whether to fit `best_estimator_`. With several scores it is the name of the one that
            decides. A function of `cv_results_` chooses `best_index_`.
        return_train_score: Whether `cv_results_` also has scores on the folds' training rows.
        callback: Is given each entry of `history_` as it is made. Returning True ends the search.
        checkpoint: A file that is written after each evaluation, and resumed from if it exists.
        n_jobs: Threads for the folds. None means one per core.
        verbose: Whether to show a progress bar on standard error.

    Attributes:
        best_estimator_: The estimator with `best_params_`, fitted on all rows.
        best_params_: The tuned values, under the names that `set_params` takes.
        best_loss_: The loss there. It was minimised, so it is optimistic: see `nested_score`.
        best_index_: Its position in `history_` and `cv_results_`.
        best_score_: Its mean score on the folds, which is optimistic too.
        cv_results_: As in `GridSearchCV`, with a candidate for each evaluation.
        history_: One dict per evaluation: `params`, `loss`, `loss_name`, `metric`, `metric_name`,
            `accepted` (the best so far), `status`, `stage`, `rows`, `seconds` and `scores`.
        shrinkage_: For each parameter with one value per feature, the spread that the data allowed
            the logarithms of its squared lengths. Below about 0.3 they are nearly shared.
        stop_reason_: "converged", "max_iter", "max_time", "callback" or "interrupted".
    """

    __metadata_request__fit: ClassVar = {"sample_weight": True, "groups": True}
    __metadata_request__score: ClassVar = {"sample_weight": True}

    def __init__(
        self,
        estimator: BaseEstimator,
        *,
        scoring: Any = None,
        cv: Any = None,
        loss: LossLike = None,
        optimizer: Any = None,
        max_iter: int = 100,
        max_time: float | None = None,
        max_samples: int | None = None,
        tol: float = 1e-3,
        refit: bool | str | Callable[[dict[str, Any]], int] = True,
        return_train_score: bool = False,
        callback: Callable[[Step], object] | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
        n_jobs: int | None = None,
        verbose: bool = False,
    ) -> None:
        self.estimator = estimator
        self.scoring = scoring
        self.cv = cv
        self.loss = loss
        self.optimizer = optimizer
        self.max_iter = max_iter
        self.max_time = max_time
        self.max_samples = max_samples
        self.tol = tol
        self.refit = refit
        self.return_train_score = return_train_score
        self.callback = callback
        self.checkpoint = checkpoint
        self.n_jobs = n_jobs
        self.verbose = verbose

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: ArrayLike | None = None,
        groups: ArrayLike | None = None,
        **params: Any,
    ) -> Self:
        """Tune on folds of the rows, then fit on all of them.

        Args:
            sample_weight: It weights the machine's fits and the loss.
            groups: Rows of one group stay in one fold. In the evidence they share a random effect.
            params: For a pipeline's steps, as `GridSearchCV` takes them.
        """
        budget = self._checked_budget()
        forget_fit(self)
        # The folds may be needed twice.
        cv = list(self.cv) if isinstance(self.cv, Iterator) else self.cv
        metadata = {"sample_weight": sample_weight, "groups": groups, **params}
        model = SplitModel.of(self.estimator, X, y, metadata, cv, self.scoring)
        scoring = {} if self.scoring is None else scorers(model.model, self.scoring)
        if is_splitter(cv) and not isinstance(cv, LeaveOneOut):
            # A splitter without a seed must give the scores the same folds as the loss.
            cv = splits_of(model, cv)

        with with_progress(budget, self.verbose) as shown:
            loss = self.loss
            if loss is None and scoring:
                deciding = scoring.get(self._deciding, next(iter(scoring.values())))
                loss = nearest_loss(deciding, model)
            if loss is None:
                loss = default_loss(model, cv, self.max_samples, self.n_jobs, budget)
            model = model.for_loss(loss)
            setup = set_up(model, cv, loss, self.max_samples, self.n_jobs)
            tuned = self._tune(setup, scoring, shown)

        self.history_, self.stop_reason_ = tuned.history, tuned.stop_reason
        self.best_index_ = best_index(tuned.history)
        self._choose()
        best = self.history_[self.best_index_]
        self.best_params_, self.best_loss_ = dict(best["params"]), best["loss"]
        self.shrinkage_ = {model.prefix + name: width for name, width in tuned.widths.items()}
        if self.refit:
            began = time.perf_counter()
            self.best_estimator_ = model.refit(self.best_params_, tuned)
            self.refit_time_ = time.perf_counter() - began
        by_default = self.loss is None and self.scoring is None
        if by_default and tuned.found_nothing and tuned.stop_reason == "converged":
            warnings.warn(
                "The tuned model is hardly better than guessing. If the features have unlike "
                "scales, put a StandardScaler before it, or use Gaussian(per_feature=True).",
                stacklevel=2,
            )
        return self

    def _tune(self, setup: Setup, scoring: dict[str, Any], budget: Budget) -> Tuned:
        """Run the search, with the user's names and scores in its history."""
        optimizer = None if self.optimizer is None else Optax(self.optimizer, self.tol)
        checkpoint = None
        if self.checkpoint is not None:
            settings = self.tol, optimizer is None, self.return_train_score, self.scoring
            checkpoint = Checkpoint(self.checkpoint, setup.fingerprint(*settings))
        names, score = fold_scorer(setup, scoring, bool(self.return_train_score))

        def annotate(step: Step, found: Evaluation, criterion: Criterion) -> None:
            step["params"] = setup.data.model.arguments(found.setting, list(step["params"]))
            final = not (criterion.preliminary or criterion is setup.kernel_criterion)
            if names and final and not found.failed:
                compute = partial(score, criterion, found.setting, found.fits, step["params"])
                scores = checkpoint.array(compute) if checkpoint else compute()
                step["scores"] = dict(zip(names, scores.tolist(), strict=True))

        tuned = setup.tune(budget, optimizer=optimizer, checkpoint=checkpoint, annotate=annotate)
        last = setup.check(tuned).criterion
        if names and last.preliminary and isinstance(last, Batched) and last.batches:
            # It was cut short before its last round, and the best step must still have a score.
            best = tuned.history[best_index(tuned.history)]
            scores = score(last, tuned.setting, tuned.fits, best["params"])
            best["scores"] = dict(zip(names, scores.tolist(), strict=True))
        return tuned

    def _choose(self) -> None:
        """With `scoring` or a function as `refit`, move `best_index_` from the lowest loss."""
        if callable(self.refit):
            self.best_index_ = range(len(self.history_))[self.refit(self.cv_results_)]
        elif (
            self.scoring is not None
            and (key := f"test_{self._deciding}") in self.history_[self.best_index_]["scores"]
        ):
            ranks = self.cv_results_[f"rank_{key}"]
            scored = [k for k, step in enumerate(self.history_) if step["scores"]]
            self.best_index_ = min(scored, key=lambda k: (ranks[k], self.history_[k]["loss"]))

    @property
    def _deciding(self) -> str:
        return self.refit if self.multimetric_ and isinstance(self.refit, str) else "score"

    def _checked_budget(self) -> Budget:
        """Check the search's own arguments, and start its clock."""
        whole_number("max_iter", self.max_iter, least=1, most=10**9)
        hyperparameter("tol", self.tol, NON_NEGATIVE)
        if self.max_time is not None:
            hyperparameter("max_time", self.max_time, NON_NEGATIVE, infinite=True)
        named = self.multimetric_ and self._deciding in self.scoring
        if self.multimetric_ and self.refit and not (named or callable(self.refit)):
            raise ValueError(
                f"With several scores, refit must name one of {list(self.scoring)}, or be a "
                "function or False."
            )
        if not (self.callback is None or callable(self.callback)):
            raise TypeError(f"callback must be a function of one step, not {self.callback!r}.")
        seconds = math.inf if self.max_time is None else self.max_time
        return Budget(self.max_iter, seconds, self.tol, self.callback)

    @property
    def cv_results_(self) -> dict[str, Any]:
        return results(self.history_)

    @property
    def best_score_(self) -> float:
        if (key := f"mean_test_{self._deciding}") not in (found := self.cv_results_):
            raise AttributeError("With several scores, best_score_ needs refit to name one.")
        return float(found[key][self.best_index_])

    @property
    def n_splits_(self) -> int:
        """The number of folds in `cv_results_`."""
        return len(next(iter(self.history_[self.best_index_].get("scores", {}).values()), [0]))

    @property
    def multimetric_(self) -> bool:
        """Whether `scoring` holds several scores."""
        return isinstance(self.scoring, list | tuple | set | dict)

    @property
    def scorer_(self) -> Any:
        """The scorer, or several by name."""
        found = scorers(self._best(), self.scoring)
        return found if self.multimetric_ else found["score"]

    @property
    def model_(self) -> Model:
        """The tuned estimator's pure model."""
        return self._best().model_

    @property
    def relevance_(self) -> dict[str, float]:
        """Each column's share of the tuned model's variation, by name. See `relevance`."""
        try:
            return relevance(self._best())
        except TypeError as error:
            raise AttributeError(error) from None

    def predict(self, X: Any, **params: Any) -> np.ndarray:
        """The tuned model's predictions. It is given any `params`, such as `return_std`."""
        return self._best().predict(X, **params)

    @available_if(_has("decision_function"))
    def decision_function(self, X: Any) -> np.ndarray:
        """The tuned model's decision values, if it is a classifier."""
        return self._best().decision_function(X)

    @available_if(_has("predict_proba"))
    def predict_proba(self, X: Any) -> np.ndarray:
        """The tuned model's probabilities, if it has `probability=True`."""
        return self._best().predict_proba(X)

    @available_if(_has("predict_log_proba"))
    def predict_log_proba(self, X: Any) -> np.ndarray:
        """The logarithm of `predict_proba`."""
        return self._best().predict_log_proba(X)

    def score(self, X: Any, y: Any, sample_weight: ArrayLike | None = None, **params: Any) -> float:
        """The tuned model's `scoring`, or else its accuracy, or its R² for regression.

        Args:
            params: What the score requests under metadata routing, such as weights by an alias.
        """
        best, scorer = self._best(), default_score
        if self.scoring is not None:
            if self._deciding not in (found := scorers(best, self.scoring)):
                raise ValueError("With several scores, score needs refit to name one.")
            scorer = found[self._deciding]
        if unknown := params.keys() - score_keys(self.scoring, best):
            raise TypeError(f"score got {', '.join(sorted(unknown))}, which no score requests.")
        given = {"sample_weight": sample_weight, **params}
        return scorer(best, X, y, **score_arguments(scorer, best, sample_weight, given))

    def get_metadata_routing(self) -> MetadataRouter:
        """What the search, the estimator, the splitter and the scores request."""
        scores = MetadataRequest(owner=type(self).__name__)
        for key in score_keys(self.scoring, self.estimator):
            scores.score.add_request(param=key, alias=True)
        to_scores = MethodMapping().add(caller="fit", callee="score")
        return (
            MetadataRouter(owner=self)
            .add_self_request(self)
            .add(
                estimator=self.estimator,
                method_mapping=MethodMapping().add(caller="fit", callee="fit"),
            )
            .add(splitter=self.cv, method_mapping=MethodMapping().add(caller="fit", callee="split"))
            .add(scorer=scores, method_mapping=to_scores.add(caller="score", callee="score"))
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
        """The number of evaluations in `history_`."""
        return len(self.history_)

    def _best(self) -> BaseEstimator:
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
