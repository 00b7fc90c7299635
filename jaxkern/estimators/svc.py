"""The support vector classifiers."""

import warnings
from typing import Any

import numpy as np

from jaxkern.estimators.base import Training, checked_flag
from jaxkern.estimators.classifier import Classifier
from jaxkern.estimators.landmarks import Landmarks
from jaxkern.kernels.domains import POSITIVE
from jaxkern.machines.arguments import SHARE, hyperparameter
from jaxkern.machines.duals import NuMargin, SoftMargin, largest_nu
from jaxkern.machines.machine import Fit, Machine
from jaxkern.solver.host import Options
from jaxkern.solver.state import Status


class SVC(Landmarks, Classifier):
    """A support vector classifier with scikit-learn's arguments and attributes.

    Args:
        C: The price of a row inside the margin. Infinity asks for a hard margin.
        kernel: Any jaxkern kernel, one of scikit-learn's strings, or a function of two sets of
            rows that returns their Gram matrix. Only a string reads `gamma`, `degree` and `coef0`.
        shrinking: Whether a large problem leaves out rows that are settled, until its check.
        cache_size: Megabytes for kernel values that are kept. The rest are computed on demand.
        max_iter: The most rounds, each on one working set, or -1 for the solver's own limit.
        probability: Calibrates on five folds. `predict` is then the most probable class.
        random_state: Shuffles those folds. None gives the same ones every time.
        n_landmarks: Fits a low-rank model on this many of the rows, in time proportional to all
            of them. It has `landmarks_` and `landmark_coef_` in place of support vectors.
        solver: "projected_gradient" runs that method alone, without SMO and ADMM to speed it up.
        n_jobs: Threads for pairs of classes and for prediction. None means one per core.
        mesh: A JAX mesh with one axis, among whose devices the rows are split. It is not saved.

    Attributes:
        kernel_: The kernel that was used, with every length set.
        status_: The worst `Status` among the pairs of classes.
        gap_, violation_: Each pair's duality gap, and its violation of the optimality conditions.

    >>> import jaxkern as jk
    >>> model = jk.SVC(kernel=jk.Linear()).fit([[0.0], [1.0], [3.0]], ["low", "low", "high"])
    >>> model.predict([[2.5]]).tolist()
    ['high']
    """

    _unbounded = "this kernel cannot separate the classes, or only by a margin lost in rounding"
    n_iter_: Any

    def __init__(
        self,
        *,
        C: Any = 1.0,
        kernel: Any = "rbf",
        degree: int = 3,
        gamma: Any = "scale",
        coef0: Any = 0.0,
        shrinking: bool = True,
        tol: float = 1e-3,
        cache_size: float = 200,
        verbose: bool = False,
        max_iter: int = -1,
        probability: bool | str = False,
        class_weight: Any = None,
        decision_function_shape: str = "ovr",
        break_ties: bool = False,
        random_state: Any = None,
        fit_intercept: bool = True,
        n_landmarks: int | None = None,
        solver: str = "auto",
        n_jobs: int | None = None,
        mesh: Any = None,
    ) -> None:
        self.C = C
        self.kernel = kernel
        self.degree = degree
        self.gamma = gamma
        self.coef0 = coef0
        self.shrinking = shrinking
        self.tol = tol
        self.cache_size = cache_size
        self.verbose = verbose
        self.max_iter = max_iter
        self.probability = probability
        self.class_weight = class_weight
        self.decision_function_shape = decision_function_shape
        self.break_ties = break_ties
        self.random_state = random_state
        self.fit_intercept = fit_intercept
        self.n_landmarks = n_landmarks
        self.solver = solver
        self.n_jobs = n_jobs
        self.mesh = mesh

    def _machine(self) -> Machine:
        return SoftMargin(
            hyperparameter("C", self.C, POSITIVE, infinite=True),
            checked_flag("fit_intercept", self.fit_intercept),
        )

    def _store_rest(self, training: Training, fits: list[Fit]) -> None:
        self.n_iter_ = np.array([fit.rounds for fit in fits], np.int32)
        sigmoids = self._calibrate(training, fits) if self._calibrates() else np.empty((2, 0))
        self.probA_, self.probB_ = sigmoids.copy()


class NuSVC(Classifier):
    """As `SVC`, with `nu` in place of `C`.

    Args:
        nu: At most this share of the rows is inside the margin or beyond it, and at least this
            share are support vectors.
        class_weight: It has no effect, as in scikit-learn, and warns of that. Use `sample_weight`.
    """

    def __init__(
        self,
        *,
        nu: Any = 0.5,
        kernel: Any = "rbf",
        degree: int = 3,
        gamma: Any = "scale",
        coef0: Any = 0.0,
        shrinking: bool = True,
        tol: float = 1e-3,
        cache_size: float = 200,
        verbose: bool = False,
        max_iter: int = -1,
        probability: bool | str = False,
        class_weight: Any = None,
        decision_function_shape: str = "ovr",
        break_ties: bool = False,
        random_state: Any = None,
        solver: str = "auto",
        n_jobs: int | None = None,
        mesh: Any = None,
    ) -> None:
        self.nu = nu
        self.kernel = kernel
        self.degree = degree
        self.gamma = gamma
        self.coef0 = coef0
        self.shrinking = shrinking
        self.tol = tol
        self.cache_size = cache_size
        self.verbose = verbose
        self.max_iter = max_iter
        self.probability = probability
        self.class_weight = class_weight
        self.decision_function_shape = decision_function_shape
        self.break_ties = break_ties
        self.random_state = random_state
        self.solver = solver
        self.n_jobs = n_jobs
        self.mesh = mesh

    def _machine(self) -> NuMargin:
        return NuMargin(hyperparameter("nu", self.nu, SHARE))

    def _train(self, machine: Machine, training: Training, options: Options) -> list[Fit]:
        nu, most = self._machine().nu, min(largest_nu(p.y, p.weights) for p in training.problems)
        if nu > most * (1 + 1e-12):
            raise ValueError(
                f"The specified nu is infeasible: it is {nu}, and the smallest class allows "
                f"at most {most:.6g}. Lower nu, or give that class more sample_weight."
            )
        return super()._train(machine, training, options)

    def _class_factors(self) -> np.ndarray:
        # Applying them would make nu infeasible in scripts that run under scikit-learn.
        if np.ptp(self.class_weight_):
            message = "class_weight has no effect on NuSVC, as in scikit-learn. Use sample_weight."
            warnings.warn(message, stacklevel=5)
        return np.ones(len(self.classes_))

    def _explain(self, status: Status) -> str:
        if status is Status.ROUNDING:
            return (
                "As this kernel sees them, the classes overlap too much to leave a margin at this "
                "nu. Scale the features if they are not. Raise nu if they are."
            )
        return status.explanation
