"""The support vector classifier."""

from typing import Any

import numpy as np
from jaxtyping import Float
from sklearn.base import ClassifierMixin
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets

from jaxkern.estimators import one_vs_one
from jaxkern.estimators.base import KernelEstimator, Training
from jaxkern.kernels.domains import POSITIVE
from jaxkern.machines.arguments import hyperparameter
from jaxkern.machines.batch import Problem
from jaxkern.machines.machine import Machine, Trained
from jaxkern.machines.svc import SoftMargin


class SVC(ClassifierMixin, KernelEstimator):
    """A support vector classifier with scikit-learn's arguments and attributes.

    Args:
        kernel: Any jaxkern kernel, or one of scikit-learn's strings. Only a string reads `gamma`,
            `degree` and `coef0`.
        max_iter: The most rounds, each on one block of rows, or -1 for the solver's own limit.
        n_jobs: Threads for pairs of classes and for prediction. None means one per core.

    Attributes:
        kernel_: The kernel that was used, with every length set.
        status_: The worst `Status` among the pairs of classes.
        gap_: The duality gap of each pair.

    >>> import jaxkern as jk
    >>> model = jk.SVC(kernel=jk.Linear()).fit([[0.0], [1.0], [3.0]], ["low", "low", "high"])
    >>> model.predict([[2.5]]).tolist()
    ['high']
    """

    def __init__(
        self,
        *,
        C: Any = 1.0,
        kernel: Any = "rbf",
        degree: int = 3,
        gamma: Any = "scale",
        coef0: Any = 0.0,
        tol: float = 1e-3,
        class_weight: Any = None,
        verbose: bool = False,
        max_iter: int = -1,
        decision_function_shape: str = "ovr",
        n_jobs: int | None = None,
    ) -> None:
        self.C = C
        self.kernel = kernel
        self.degree = degree
        self.gamma = gamma
        self.coef0 = coef0
        self.tol = tol
        self.class_weight = class_weight
        self.verbose = verbose
        self.max_iter = max_iter
        self.decision_function_shape = decision_function_shape
        self.n_jobs = n_jobs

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
        """The class that wins most pairs."""
        values = self._expansion(X)
        return self.classes_[one_vs_one.votes(values, len(self.classes_)).argmax(axis=1)]

    def _machine(self) -> Machine:
        if self.decision_function_shape not in ("ovr", "ovo"):
            raise ValueError(
                "decision_function_shape must be 'ovr' or 'ovo', "
                f"but it is {self.decision_function_shape!r}."
            )
        return SoftMargin(hyperparameter("C", self.C, POSITIVE, infinite=True))

    def _problems(self, y: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, list[Problem]]:
        check_classification_targets(y)
        # A class without weight is absent, as it would be if its rows were.
        counted = weights > 0
        self.classes_ = np.unique(y[counted])
        if len(self.classes_) < 2:
            raise ValueError(
                "The rows that have weight hold only one class. A classifier needs two."
            )
        self.class_weight_ = compute_class_weight(
            self.class_weight, classes=self.classes_, y=y[counted], sample_weight=weights[counted]
        )
        if not (np.isfinite(self.class_weight_) & (self.class_weight_ > 0)).all():
            raise ValueError(f"class_weight must be positive and finite: {self.class_weight!r}.")
        labels = np.searchsorted(self.classes_, y).clip(max=len(self.classes_) - 1)
        weights = weights * self.class_weight_[labels]
        return labels, one_vs_one.pair_problems(labels, weights, len(self.classes_))

    def _store(self, training: Training, fits: list[Trained]) -> None:
        n_classes, coefs = len(self.classes_), [fit.coef for fit in fits]
        support, table = one_vs_one.pack_coefficients(
            training.y, training.problems, coefs, n_classes
        )
        self.support_ = support.astype(np.int32)
        self.support_vectors_ = training.X[support]
        self.n_support_ = np.bincount(training.y[support], minlength=n_classes).astype(np.int32)
        self.dual_coef_ = self._sign() * table
        self.intercept_ = self._sign() * np.array([fit.intercept for fit in fits])
        self.n_iter_ = np.array([fit.rounds for fit in fits], np.int32)
        self.gap_ = np.array([fit.gap for fit in fits])

    def _coefficients(self) -> tuple[np.ndarray, np.ndarray]:
        coef = one_vs_one.unpack_coefficients(self.dual_coef_, self.n_support_)
        return self._sign() * coef, self._sign() * self.intercept_

    def _sign(self) -> float:
        """scikit-learn turns LIBSVM's signs round when there are two classes."""
        return -1.0 if len(self.classes_) == 2 else 1.0
