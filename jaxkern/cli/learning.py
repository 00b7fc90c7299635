"""Training a model, and predicting rows that its training and its tuning did not see."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.base import clone, is_classifier
from sklearn.pipeline import Pipeline
from sklearn.utils import _safe_indexing

from jaxkern.cli.design import untuned
from jaxkern.cli.options import Job
from jaxkern.cli.scores import guess
from jaxkern.cli.terminal import say, working
from jaxkern.estimators.search import GradientSearchCV
from jaxkern.io.names import count
from jaxkern.io.schema import Dataset
from jaxkern.tuning.folds import Fold, folds

_OUTER_FOLDS = 5
# Outer folds are run until they hold this many rows, for a standard error of at most 1.6 points.
_ENOUGH = 1000
_FEWEST_ROWS = 15


@dataclasses.dataclass(frozen=True)
class Trained:
    model: Pipeline
    search: GradientSearchCV | None = None

    @property
    def interrupted(self) -> bool:
        return self.search is not None and self.search.stop_reason_ == "interrupted"


@dataclasses.dataclass(frozen=True)
class Predictions:
    """True targets, and the predictions of "model", "guess" and after tuning "untuned"."""

    y: np.ndarray
    predicted: dict[str, np.ndarray]
    source: str


class Learner:
    """Carries out a job's training on its data."""

    def __init__(self, job: Job, model: Pipeline, data: Dataset) -> None:
        assert data.y is not None
        self.job, self.model, self.X, self.y = job, model, data.X, data.y
        self.classes = list(data.schema.classes or ())
        self.splits = self._splits() if job.estimate and not job.test else []
        # One fold is held out only of many rows, which tune as well without that fifth.
        self.tunes_once = job.search is not None and len(self.splits) == 1

    def run(self, test: Dataset | None) -> tuple[Trained, Predictions | None]:
        """The model of all rows, and predictions to judge it by."""
        if self.tunes_once:
            train, held = self.splits[0]
            part = self._train(*self._rows(train), "Tuning")
            assert part.search is not None
            with working("Fitting on all rows"):
                model = clone(self.model).set_params(**part.search.best_params_)
                trained = Trained(model.fit(self.X, self.y), part.search)
        else:
            trained = self._train(self.X, self.y, "Tuning" if self.job.search else "Fitting")
        try:
            if self.tunes_once:
                return trained, self._predict(part.model, *self._rows(train), *self._rows(held))
            if test is not None:
                return trained, self._predict(trained.model, self.X, self.y, test.X, test.y, "test")
            return trained, None if trained.interrupted or not self.splits else self._estimate()
        except KeyboardInterrupt:
            say("Stopped scoring. The model is complete.")
        except ValueError as error:
            # The model is worth more than its score, and is still saved.
            say(f"Warning: The model could not be scored. {error}")
        return trained, None

    def _splits(self) -> list[Fold]:
        if len(self.y) >= _FEWEST_ROWS:
            needed = math.ceil(_ENOUGH * _OUTER_FOLDS / len(self.y))
            splits = folds(self.y, _OUTER_FOLDS, X=self.X)[:needed]
            # Tuning holds out rows again, so two values must occur even without another fifth.
            _, counts = np.unique(self.y, return_counts=True)
            if len(self.y) - counts.max() >= 3:
                return splits
        say("There are too few rows, or too few of a second class, to hold some out for scores.")
        return []

    def _estimate(self) -> Predictions:
        parts = []
        for number, (train, held) in enumerate(self.splits, 1):
            title = f"Scoring fold {number} of {len(self.splits)}"
            trained = self._train(*self._rows(train), title)
            if trained.interrupted:
                raise KeyboardInterrupt
            parts.append(self._predict(trained.model, *self._rows(train), *self._rows(held)))
        predicted = {
            name: np.concatenate([part.predicted[name] for part in parts])
            for name in parts[0].predicted
        }
        return Predictions(np.concatenate([part.y for part in parts]), predicted, "held out")

    def _train(self, X: Any, y: np.ndarray, title: str) -> Trained:
        options = self.job.search
        with working(f"{title} ({count(len(y), 'row')})") as show:
            if options is None:
                return Trained(self._untuned(X, y))
            searches = 1 if self.tunes_once else 1 + len(self.splits)
            search = GradientSearchCV(
                self.model,
                cv=min(options.cv, len(y)),
                loss=options.loss,
                max_time=options.max_time and options.max_time / searches,
                max_samples=options.max_samples,
                callback=_reporter(show),
            )
            if options.loss == "f1" and len(self.classes) == 2:
                # As text, "+1" sorts before "-1", which would make -1 the positive class.
                search.set_params(refit=False).fit(X, y == self.classes[1])
                return Trained(
                    clone(self.model).set_params(**search.best_params_).fit(X, y), search
                )
            search.fit(X, y)
        return Trained(search.best_estimator_, search)

    def _untuned(self, X: Any, y: np.ndarray) -> Pipeline:
        return clone(self.model).set_params(**untuned(self.job.design, self.model, y)).fit(X, y)

    def _predict(
        self, model: Pipeline, X: Any, y: Any, X_new: Any, y_new: Any, source: str = "held out"
    ) -> Predictions:
        predicted = {"model": model.predict(X_new)}
        if self.job.search:
            predicted["untuned"] = self._untuned(X, y).predict(X_new)
        predicted["guess"] = guess(y, len(y_new), is_classifier(model))
        return Predictions(y_new, predicted, source)

    def _rows(self, rows: np.ndarray) -> tuple[Any, np.ndarray]:
        return _safe_indexing(self.X, rows), self.y[rows]


def _reporter(show: Callable[[str], None]) -> Callable[[dict[str, Any]], None]:
    steps: list[dict[str, Any]] = []

    def report(step: dict[str, Any]) -> None:
        steps.append(step)
        best = next((each for each in reversed(steps) if each["accepted"]), step)
        show(f"step {len(steps)}, {best['loss_name'].replace('_', ' ')} {best['loss']:.4g}")

    return report
