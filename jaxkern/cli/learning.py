"""Training a model, and predicting rows that its training and its tuning did not see."""

import contextlib
import dataclasses
import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from sklearn.base import clone, is_classifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.pipeline import Pipeline

from jaxkern.auto.estimators import AutoEstimator, AutoRegressor
from jaxkern.cli.design import too_many_categories, untuned
from jaxkern.cli.options import Job
from jaxkern.cli.scores import Predictions, guess
from jaxkern.cli.splits import OUTER_FOLDS, Examples, Split
from jaxkern.cli.terminal import say, working
from jaxkern.search.gradient_search import GradientSearchCV
from jaxkern.tables.column_reader import UnknownCategoryWarning
from jaxkern.tables.columns import with_dates
from jaxkern.tables.names import count
from jaxkern.tables.schema import Dataset

# Outer folds are run until they hold this many rows, for a standard error of at most 1.6 points.
_ENOUGH = 1000
_FEWEST_ROWS = 15
_FOLDS = 5


@dataclasses.dataclass(frozen=True)
class Trained:
    """A fitted model, and the search or automatic estimator that has its tuning's history.

    Attributes:
        warned: The sentences of the warnings that an automatic estimator gave about its data.
        left_out: The position of a row that it left out for its extreme target.
    """

    model: Pipeline | AutoEstimator
    search: GradientSearchCV | AutoEstimator | None = None
    warned: tuple[str, ...] = ()
    left_out: int | None = None

    @property
    def interrupted(self) -> bool:
        return self.search is not None and self.search.stop_reason_ == "interrupted"


class Learner:
    """Carries out a job's training on its data.

    Args:
        automatic: If there is one, it is trained, and `model` is only the untuned baseline.
    """

    def __init__(
        self, job: Job, model: Pipeline, automatic: AutoEstimator | None, data: Dataset
    ) -> None:
        self.job, self.model, self.automatic, self.rows = job, model, automatic, Examples.of(data)
        self.schema = data.schema
        self.has_baseline = job.search is not None and not too_many_categories(data)
        self.splits = self._splits() if job.estimate and not job.test else []
        # With many rows, one search on four fifths serves both the score and the final fit.
        many = len(self.rows.y) >= _ENOUGH * OUTER_FOLDS and automatic is None
        self.tunes_once = job.search is not None and len(self.splits) == 1 and many
        self._held_out: Trained | None = None

    def train(self) -> Trained:
        """The model of all rows."""
        search = self.job.search
        if not (self.tunes_once and search):
            return self._train(self.rows, "Tuning" if search else "Fitting", main=True)
        part = self._held_out = self._train(
            self.rows.weighted(self.splits[0][0]), "Tuning", main=True
        )
        assert isinstance(part.search, GradientSearchCV)
        with working("Fitting on all rows"):
            return Trained(self._fitted(part.search.best_params_, self.rows), part.search)

    def notes(self, trained: Trained) -> list[str]:
        """The warnings of the fit to all rows, with a file's line for a position."""
        if (at := trained.left_out) is None:
            return list(trained.warned)
        line = f"at line {self.rows.lines[at]}"
        return [sentence.replace(f"at position {at}", line) for sentence in trained.warned]

    def score(self, trained: Trained, test: Dataset | None) -> Predictions | None:
        """Predictions by which to judge the model."""
        lone = None if trained.left_out is None else self.rows.y[trained.left_out]
        try:
            # The main fit and the test file's notes have already given these warnings.
            unknown = warnings.catch_warnings(action="ignore", category=UnknownCategoryWarning)
            with _data_warnings(), unknown:
                if test is not None:
                    train = _without(self.rows, lone)
                    return self._predict(trained.model, train, Examples.of(test), "test")
                stopped = trained.interrupted and not self.tunes_once
                return None if stopped or not self.splits else self._estimate(lone)
        except KeyboardInterrupt:
            say("Stopped scoring. The model is complete.")
        except ValueError as error:
            # A failure to score must not lose the model.
            say(f"Warning: The model could not be scored. {error}")
        return None

    def _splits(self) -> list[Split]:
        """The outer folds on which to score: only as many as hold `_ENOUGH` rows."""
        y, sizes = self.rows.y, self.rows.observations()
        rest = sizes.sum() - np.bincount(np.unique(y, return_inverse=True)[1], sizes).max()
        # `rest` counts the rows outside the commonest target. Both scoring and tuning hold some
        # out, and one must remain to train on.
        if splits := self.rows.for_scores() if sizes.sum() >= _FEWEST_ROWS and rest >= 3 else []:
            if self.rows.times is None and self.rows.groups is None:
                return splits[: math.ceil(_ENOUGH * OUTER_FOLDS / sizes.sum())]
            scored = np.cumsum([np.count_nonzero(held) for _, held in splits])
            return splits[: 1 + np.searchsorted(scored, _ENOUGH)]
        say("There are too few rows, or too few of a second class, to hold some out for scores.")
        return []

    def _estimate(self, left_out: float | None) -> Predictions:
        """Nested cross-validation: train anew for each outer fold, and predict its rows."""
        parts = []
        for number, split in enumerate(self.splits, 1):
            train, held = (_without(self.rows.weighted(side), left_out) for side in split)
            if not len(held.y):
                continue
            title = f"Scoring fold {number} of {len(self.splits)}"
            trained = self._held_out or self._train(train, title)
            if trained.interrupted and not self.tunes_once:
                raise KeyboardInterrupt
            parts.append(self._predict(trained.model, train, held, "held out"))
        return Predictions.joined(parts)

    def _train(self, rows: Examples, title: str, main: bool = False) -> Trained:
        """Tune and fit on these rows. Only the `main` run gives notes and uses the checkpoint."""
        options = self.job.search
        with working(f"{title} ({count(len(rows.y), 'row')})") as show:
            if options is None:
                return Trained(self._untuned(rows))
            if (cv := rows.for_tuning(options.cv or _FOLDS)) is None:
                if main:
                    say("The earlier rows have only one target value, so tuning ignores time.")
                rows = dataclasses.replace(rows, times=None)
                cv = rows.for_tuning(options.cv or _FOLDS)
            searches = 1 if self.tunes_once else 1 + len(self.splits)
            shared: dict[str, Any] = {
                "max_time": options.max_time and options.max_time / searches,
                "max_samples": options.max_samples,
                "callback": _reporter(show),
            }
            if self.automatic is not None:
                # It makes its own folds of rows and groups. Only folds in time must be given.
                if rows.times is None:
                    cv = options.cv and (cv if isinstance(cv, int) else len(cv or ()))
                trained = self._automatic(clone(self.automatic).set_params(cv=cv, **shared), rows)
                # Folds are row numbers, which would be wrong if the saved model were refitted.
                trained.model.set_params(cv=options.cv)
                return trained
            if rows.observations().max() > 1:
                rows, cv = rows.counts_in_folds(options.cv or _FOLDS)
            checkpoint = options.checkpoint if main else None
            search = GradientSearchCV(
                self.model, cv=cv, loss=options.loss, checkpoint=checkpoint, **shared
            )
            if options.loss == "f1" and len(self.schema.classes) == 2:
                # As text, "+1" sorts before "-1", which would make -1 the positive class.
                positive = rows.y == self.schema.classes[1]
                search.set_params(refit=False).fit(rows.X, positive, **_weights(rows))
                return Trained(self._fitted(search.best_params_, rows), search)
            search.fit(rows.X, rows.y, **_weights(rows))
        return Trained(search.best_estimator_, search)

    def _automatic(self, model: AutoEstimator, rows: Examples) -> Trained:
        X = with_dates(rows.X, self.schema)
        with _data_warnings() as warned:
            model.fit(X, rows.y, groups=rows.groups, sample_weight=rows.weights)
        lone = model.left_out_ if isinstance(model, AutoRegressor) else None
        return Trained(model, model, tuple(warned), lone)

    def _fitted(self, values: dict[str, Any], rows: Examples) -> Pipeline:
        return clone(self.model).set_params(**values).fit(rows.X, rows.y, **_weights(rows))

    def _untuned(self, rows: Examples) -> Pipeline:
        return self._fitted(untuned(self.job.design, self.model, rows.y, rows.weights), rows)

    def _predict(
        self, model: Pipeline | AutoEstimator, train: Examples, new: Examples, source: str
    ) -> Predictions:
        predicted = {"model": model.predict(new.X)}
        if self.has_baseline:
            predicted["untuned"] = self._untuned(train).predict(new.X)
        predicted["guess"] = guess(train.y, train.weights, len(new.y), is_classifier(model))
        return Predictions(new.y, predicted, new.weights, new.lines, source)


def _weights(rows: Examples) -> dict[str, np.ndarray]:
    """The rows' weights, as a pipeline's `fit` takes them."""
    return {} if rows.weights is None else {"svm__sample_weight": rows.weights}


def _without(rows: Examples, target: float | None) -> Examples:
    return rows if target is None else rows.take(np.flatnonzero(rows.y != target))


@contextlib.contextmanager
def _data_warnings() -> Iterator[list[str]]:
    """Collect the sentences of any `UserWarning`, and pass on those of a numerical fault."""
    sentences: list[str] = []
    show = warnings.showwarning

    def sort(message: Warning | str, category: type[Warning], *place: Any, **more: Any) -> None:
        if not issubclass(category, UserWarning) or issubclass(category, ConvergenceWarning):
            show(message, category, *place, **more)
        elif str(message) not in sentences:
            sentences.append(str(message))

    with warnings.catch_warnings():
        warnings.showwarning = sort
        yield sentences


def _reporter(show: Callable[[str], None]) -> Callable[[dict[str, Any]], None]:
    """A search's callback, which shows the number of steps and the best loss so far."""
    steps: list[dict[str, Any]] = []

    def report(step: dict[str, Any]) -> None:
        steps.append(step)
        best = next((each for each in reversed(steps) if each["accepted"]), step)
        show(f"step {len(steps)}, {best['loss_name'].replace('_', ' ')} {best['loss']:.4g}")

    return report
