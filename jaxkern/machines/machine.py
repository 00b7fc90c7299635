"""What the estimators and the tuner ask of a machine."""

import abc
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Float, Int, PyTree

from jaxkern.kernels.base import Kernel
from jaxkern.kernels.domains import Domain
from jaxkern.machines.problems import Problem, TrainingSet
from jaxkern.operators.tiled import Tiled
from jaxkern.operators.tiles import RowSource
from jaxkern.runtime.arrays import pad
from jaxkern.runtime.threads import in_threads
from jaxkern.solver import host
from jaxkern.solver.state import Status


class Fit(NamedTuple):
    """A fit to one problem, in NumPy. Its arrays may end in padding.

    Attributes:
        values: The model's value on every row of the problem, weightless ones too.
        violation, gap, rounds: As for `Model`.
        state: The machine's own record, for a warm start and for the derivative.
    """

    coef: Float[np.ndarray, " n"]
    intercept: float
    values: Float[np.ndarray, " n"]
    status: Status
    violation: float
    gap: float
    rounds: int
    state: Any


class Hyperparameter(NamedTuple):
    """What a machine tells the tuner about one of its hyperparameters.

    Attributes:
        tightness: 1 if a larger value makes the fit follow its training rows more closely, −1 if a
            smaller one does, and 0 if that is not its job.
        has_target_units: Whether it must be scaled with the targets for the fit to scale with them.
    """

    domain: Domain
    tightness: int = 0
    has_target_units: bool = False


class Machine(eqx.Module):
    """A training objective. Its hyperparameters are leaves, so changing one compiles nothing.

    Attributes:
        hyperparameters: The fields that can be tuned.
        classifies: Whether targets are −1 and +1, and only the sign of a value is a prediction.
        tuning_tol: The least `tol` to which a search solves its folds.
        intercept: Whether its models have one.
        landmarks: The row numbers of a low-rank machine's landmarks, which all its problems share.
            They are a leaf, but no hyperparameter. An exact machine has None.
    """

    hyperparameters: eqx.AbstractClassVar[dict[str, Hyperparameter]]
    classifies: ClassVar[bool] = False
    tuning_tol: ClassVar[float] = 0.0
    intercept: bool = eqx.field(static=True, default=True, kw_only=True)
    landmarks: Int[np.ndarray, " m"] | None = eqx.field(default=None, kw_only=True)

    @abc.abstractmethod
    def train(
        self,
        matrix: Tiled,
        problems: Sequence[Problem],
        options: host.Options,
        inits: Sequence[Fit] | None = None,
    ) -> list[Fit]:
        """Fit problems on rows of one matrix. `inits` are earlier fits on the same rows."""

    @abc.abstractmethod
    def pullback(
        self,
        matrix: Tiled,
        problems: Sequence[Problem],
        fits: Sequence[Fit],
        cotangents: Sequence[np.ndarray],
        options: host.Options,
    ) -> tuple[Kernel, Self]:
        """The gradient of `Σ cotangent · fit.values` in the kernel and the machine."""

    @abc.abstractmethod
    def starts(self, y: np.ndarray, weights: np.ndarray, variance: float) -> dict[str, float]:
        """Where a search starts, for these targets and a kernel's `variance` in feature space."""

    def polish(
        self, matrix: Tiled, problems: Sequence[Problem], fits: Sequence[Fit], n_jobs: int | None
    ) -> list[Fit]:
        """The fits, solved exactly where stopping at `tol` would make their gradient noisy."""
        return list(fits)

    def check(self, problems: Sequence[Problem]) -> None:
        """Raise if the hyperparameters rule out a solution to one of the problems."""

    def explain(self, status: Status, kernel: Kernel) -> str:
        """The cause of the status of a fit with this kernel, and its remedy."""
        return status.explanation

    def unboundedness(self) -> str | None:
        """If a problem may be unbounded, the message for a fit that finds no solution."""
        return None


class PrimalMachine(Machine):
    """A machine with a solver of its own, which takes one problem at a time."""

    def data(self, problem: Problem, X: RowSource) -> TrainingSet:
        """A problem's rows of `X`, in the form that `train_one` and `pullback_one` take."""
        return problem.data(X)

    @abc.abstractmethod
    def train_one(
        self, kernel: Kernel, data: TrainingSet, options: host.Options, init: Fit | None = None
    ) -> Fit:
        """`train`, for one problem and with float64 enabled."""

    @abc.abstractmethod
    def pullback_one(
        self, kernel: Kernel, data: TrainingSet, fit: Fit, cotangent: Float[np.ndarray, " n"]
    ) -> tuple[Kernel, Self]:
        """`pullback`, for one problem and with float64 enabled."""

    def train(
        self,
        matrix: Tiled,
        problems: Sequence[Problem],
        options: host.Options,
        inits: Sequence[Fit] | None = None,
    ) -> list[Fit]:
        def one(k: int) -> Fit:
            data = self.data(problems[k], matrix.X)
            return self.train_one(matrix.kernel, data, options, inits[k] if inits else None)

        return in_threads(one, range(len(problems)), options.n_jobs)

    def pullback(
        self,
        matrix: Tiled,
        problems: Sequence[Problem],
        fits: Sequence[Fit],
        cotangents: Sequence[np.ndarray],
        options: host.Options,
    ) -> tuple[Kernel, Self]:
        def one(k: int) -> tuple[Kernel, Self]:
            data = self.data(problems[k], matrix.X)
            cotangent = pad(cotangents[k], len(data.y))
            return jax.device_get(self.pullback_one(matrix.kernel, data, fits[k], cotangent))

        return summed(in_threads(one, range(len(problems)), options.n_jobs))


def summed(trees: Sequence[PyTree]) -> PyTree:
    """The sum of some gradients."""
    return jax.tree.map(lambda *leaves: np.sum(leaves, axis=0), *trees)
