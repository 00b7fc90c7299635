"""Training a model, and predicting rows that its training and its tuning did not see."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.base import clone, is_classifier
from sklearn.pipeline import Pipeline

from jaxkern.cli.design import untuned
from jaxkern.cli.options import Job
from jaxkern.cli.scores import guess
from jaxkern.cli.splits import OUTER_FOLDS, Examples
from jaxkern.cli.terminal import say, working
from jaxkern.estimators.auto import AutoEstimator
from jaxkern.estimators.search import GradientSearchCV
from jaxkern.io.names import count
from jaxkern.io.schema import Dataset
from jaxkern.tuning.folds import Fold

# Outer folds are run until they hold this many rows, for a standard error of at most 1.6 points.
_ENOUGH = 1000
_FEWEST_ROWS = 15
_FOLDS = 5


@dataclasses.dataclass(frozen=True)
class Trained:
    """A model, and what holds the history of its tuning."""

    model: Pipeline | AutoEstimator
    search: GradientSearchCV | AutoEstimator | None = None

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
    """Carries out a job's training on its data.

    Args:
        automatic: If there is one, it is trained, and `model` is only the untuned baseline.
    """

    def __init__(
        self, job: Job, model: Pipeline, automatic: AutoEstimator | None, data: Dataset
    ) -> None:
        self.job, self.model, self.automatic, self.rows = job, model, automatic, Examples.of(data)
        self.classes = list(data.schema.classes or ())
        self.splits = self._splits() if job.estimate and not job.test else []
        # Many rows tune as well without the fifth that is held out.
        many = len(self.rows.y) >= _ENOUGH * OUTER_FOLDS and automatic is None
        self.tunes_once = job.search is not None and len(self.splits) == 1 and many
        self._held_out: Trained | None = None

    def train(self) -> Trained:
        """The model of all rows."""
        search = self.job.search
        if not (self.tunes_once and search):
            return self._train(self.rows, "Tuning" if search else "Fitting", main=True)
        part = self._held_out = self._train(self.rows.take(self.splits[0][0]), "Tuning", main=True)
        assert isinstance(part.search, GradientSearchCV)
        with working("Fitting on all rows"):
            model = clone(self.model).set_params(**part.search.best_params_)
            return Trained(model.fit(self.rows.X, self.rows.y), part.search)

    def score(self, trained: Trained, test: Dataset | None) -> Predictions | None:
        """Predictions by which to judge the model."""
        try:
            if test is not None:
                return self._predict(trained.model, self.rows, Examples.of(test), "test")
            stopped = trained.interrupted and not self.tunes_once
            return None if stopped or not self.splits else self._estimate()
        except KeyboardInterrupt:
            say("Stopped scoring. The model is complete.")
        except ValueError as error:
            # The model is worth more than its score.
            say(f"Warning: The model could not be scored. {error}")
        return None

    def _splits(self) -> list[Fold]:
        y = self.rows.y
        # Tuning holds out rows again, so two values must occur even without another fifth.
        enough = len(y) >= _FEWEST_ROWS and len(y) - np.unique(y, return_counts=True)[1].max() >= 3
        if splits := self.rows.for_scores() if enough else []:
            if self.rows.times is None and self.rows.groups is None:
                return splits[: math.ceil(_ENOUGH * OUTER_FOLDS / len(y))]
            return splits[: 1 + np.searchsorted(np.cumsum([len(b) for _, b in splits]), _ENOUGH)]
        say("There are too few rows, or too few of a second class, to hold some out for scores.")
        return []

    def _estimate(self) -> Predictions:
        parts = []
        for number, split in enumerate(self.splits, 1):
            train, held = map(self.rows.take, split)
            title = f"Scoring fold {number} of {len(self.splits)}"
            trained = self._held_out or self._train(train, title)
            if trained.interrupted and not self.tunes_once:
                raise KeyboardInterrupt
            parts.append(self._predict(trained.model, train, held, "held out"))
        predicted = {
            name: np.concatenate([part.predicted[name] for part in parts])
            for name in parts[0].predicted
        }
        return Predictions(np.concatenate([part.y for part in parts]), predicted, "held out")

    def _train(self, rows: Examples, title: str, main: bool = False) -> Trained:
        options, X, y = self.job.search, rows.X, rows.y
        with working(f"{title} ({count(len(y), 'row')})") as show:
            if options is None:
                return Trained(self._untuned(rows))
            if (cv := rows.for_tuning(options.cv or _FOLDS)) is None:
                if main:
                    say("The earlier rows have only one target value, so tuning ignores time.")
                cv = dataclasses.replace(rows, times=None).for_tuning(options.cv or _FOLDS)
            searches = 1 if self.tunes_once else 1 + len(self.splits)
            shared: dict[str, Any] = {
                "max_time": options.max_time and options.max_time / searches,
                "max_samples": options.max_samples,
                "callback": _reporter(show),
            }
            if self.automatic is not None:
                # Rows that are independent need no folds, unless the user wants some.
                folds = None if isinstance(cv, int) and not options.cv else cv
                model = clone(self.automatic).set_params(cv=folds, **shared).fit(X, y)
                # Row numbers would not suit a later fit to other rows.
                return Trained(model.set_params(cv=options.cv), model)
            checkpoint = options.checkpoint if main else None
            search = GradientSearchCV(
                self.model, cv=cv, loss=options.loss, checkpoint=checkpoint, **shared
            )
            if options.loss == "f1" and len(self.classes) == 2:
                # As text, "+1" sorts before "-1", which would make -1 the positive class.
                search.set_params(refit=False).fit(X, y == self.classes[1])
                return Trained(
                    clone(self.model).set_params(**search.best_params_).fit(X, y), search
                )
            search.fit(X, y)
        return Trained(search.best_estimator_, search)

    def _untuned(self, rows: Examples) -> Pipeline:
        values = untuned(self.job.design, self.model, rows.y)
        return clone(self.model).set_params(**values).fit(rows.X, rows.y)

    def _predict(self, model: Any, train: Examples, new: Examples, source: str) -> Predictions:
        predicted = {"model": model.predict(new.X)}
        if self.job.search:
            predicted["untuned"] = self._untuned(train).predict(new.X)
        predicted["guess"] = guess(train.y, len(new.y), is_classifier(model))
        return Predictions(new.y, predicted, source)


def _reporter(show: Callable[[str], None]) -> Callable[[dict[str, Any]], None]:
    steps: list[dict[str, Any]] = []

    def report(step: dict[str, Any]) -> None:
        steps.append(step)
        best = next((each for each in reversed(steps) if each["accepted"]), step)
        show(f"step {len(steps)}, {best['loss_name'].replace('_', ' ')} {best['loss']:.4g}")

    return report
