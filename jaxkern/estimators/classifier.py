"""What the two classifiers share: labels, pairs of classes, votes and probabilities."""

from typing import Any

import numpy as np
from jaxtyping import Float
from sklearn.base import ClassifierMixin
from sklearn.exceptions import NotFittedError
from sklearn.utils import check_random_state
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import check_classification_targets

from jaxkern.estimators import one_vs_one
from jaxkern.estimators.base import Training, checked_flag
from jaxkern.estimators.probabilities import calibrate, probabilities
from jaxkern.estimators.sparse_input import dense
from jaxkern.estimators.svm import SupportVectorMachine
from jaxkern.machines.machine import Fit
from jaxkern.machines.problems import Problem
from jaxkern.solver.host import Options


def _has_probabilities(classifier: "Classifier") -> bool:
    if not classifier._calibrates():
        raise AttributeError("predict_proba is not available when probability=False")
    return True


class Classifier(ClassifierMixin, SupportVectorMachine):
    """One machine for each pair of classes."""

    probability: bool | str
    class_weight: Any
    decision_function_shape: str
    break_ties: bool
    random_state: Any
    probA_: np.ndarray
    probB_: np.ndarray

    def decision_function(self, X: Any) -> Float[np.ndarray, " m *k"]:
        """With two classes, a value that is positive for the second. With more, one per class,
        or one per pair if `decision_function_shape` is "ovo"."""
        values = self._expansion(X)
        if len(self.classes_) == 2:
            return -values[:, 0]
        if self.decision_function_shape == "ovo":
            return values
        return one_vs_one.scores(values, len(self.classes_))

    def predict(self, X: Any) -> np.ndarray:
        """The class that wins most pairs, or with `probability=True` the most probable one."""
        if self.break_ties and self.decision_function_shape == "ovo":
            raise ValueError("break_ties must be False when decision_function_shape is 'ovo'")
        values = self._expansion(X)
        if self._calibrates() and len(self.probA_):
            merit = self._probabilities(values)
        else:
            count = one_vs_one.scores if self.break_ties else one_vs_one.votes
            merit = count(values, len(self.classes_))
        return self.classes_[merit.argmax(axis=1)]

    @available_if(_has_probabilities)
    def predict_proba(self, X: Any) -> Float[np.ndarray, "m c"]:
        """The probability of each of `classes_`. The largest is that of `predict`."""
        return self._probabilities(self._expansion(X))

    @available_if(_has_probabilities)
    def predict_log_proba(self, X: Any) -> Float[np.ndarray, "m c"]:
        """The logarithm of `predict_proba`."""
        return np.log(self.predict_proba(X))

    def _probabilities(self, values: Float[np.ndarray, "m k"]) -> Float[np.ndarray, "m c"]:
        if not len(self.probA_):
            raise NotFittedError(
                "predict_proba is not available when fitted with probability=False"
            )
        return probabilities(values, self.probA_, self.probB_, len(self.classes_))

    def _calibrates(self) -> bool:
        """scikit-learn's default for `probability` is "deprecated", which means False."""
        return self.probability != "deprecated" and bool(self.probability)

    def _options(self) -> Options:
        if self.probability != "deprecated":
            checked_flag("probability", self.probability)
        checked_flag("break_ties", self.break_ties)
        if self.decision_function_shape not in ("ovr", "ovo"):
            raise ValueError(
                "decision_function_shape must be 'ovr' or 'ovo', "
                f"but it is {self.decision_function_shape!r}."
            )
        return super()._options()

    def _problems(self, y: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, list[Problem]]:
        check_classification_targets(y)
        # A class without weight is absent, as it would be if its rows were.
        counted = weights > 0
        self.classes_ = np.unique(y[counted])
        if len(self.classes_) < 2:
            raise ValueError(
                "The rows that have weight hold only one class. A classifier needs two."
            )
        given = self.class_weight
        if isinstance(given, dict):
            absent = set(np.setdiff1d(y[~counted], self.classes_).tolist())
            given = {label: weight for label, weight in given.items() if label not in absent}
        self.class_weight_ = np.ones(len(self.classes_))
        # Even without class weights, this call would spend a tenth of a first fit on imports.
        if given is not None:
            self.class_weight_ = compute_class_weight(
                given, classes=self.classes_, y=y[counted], sample_weight=weights[counted]
            )
        if not (np.isfinite(self.class_weight_) & (self.class_weight_ > 0)).all():
            raise ValueError(f"class_weight must be positive and finite: {self.class_weight!r}.")
        labels = np.searchsorted(self.classes_, y).clip(max=len(self.classes_) - 1)
        weights = weights * self._class_factors()[labels]
        return labels, one_vs_one.pair_problems(labels, weights, len(self.classes_))

    def _class_factors(self) -> Float[np.ndarray, " c"]:
        return self.class_weight_

    def _store(self, training: Training, fits: list[Fit]) -> None:
        super()._store(training, fits)
        counts = np.bincount(training.y[self.support_], minlength=len(self.classes_))
        self.n_support_ = counts.astype(np.int32)
        self.n_iter_ = np.array([fit.rounds for fit in fits], np.int32)
        sigmoids = self._calibrate(training, fits) if self._calibrates() else np.empty((2, 0))
        self.probA_, self.probB_ = sigmoids.copy()

    def _calibrate(self, training: Training, fits: list[Fit]) -> Float[np.ndarray, "2 k"]:
        machine, options = self._machine_on(training.y, training.weights), self._options()

        def train(problems: list[Problem], inits: list[Fit]) -> list[Fit]:
            return machine.train(training.matrix, problems, options, inits)

        seed = check_random_state(self.random_state or 0).randint(2**31 - 1)
        return calibrate(train, training.problems, fits, self._copies(training), seed)

    def _pack(self, training: Training, values: list[np.ndarray]) -> Float[np.ndarray, "c-1 n"]:
        return one_vs_one.pack(len(training.y), training.problems, values, len(self.classes_))

    def _unpack(self, table: Float[np.ndarray, "c-1 s"]) -> Float[np.ndarray, "s k"]:
        return one_vs_one.unpack_coefficients(table, self.n_support_).toarray()

    def _compact_coefficients(self) -> tuple[Any, Float[np.ndarray, " k"]]:
        if len(self.classes_) == 2 or not hasattr(self, "dual_coef_"):
            return self._coefficients()
        table = dense(self.dual_coef_)
        return one_vs_one.unpack_coefficients(table, self.n_support_), self.intercept_

    def _support(self, training: Training, table: np.ndarray) -> np.ndarray:
        support = super()._support(training, table)
        return support[np.argsort(training.y[support], kind="stable")]

    def _sign(self) -> float:
        """scikit-learn turns LIBSVM's signs round when there are two classes."""
        return -1.0 if len(self.classes_) == 2 else 1.0
