"""What a search minimises, and the two criteria that need no folds."""

import abc
import dataclasses
import math
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple, Self, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from jaxkern.kernels.base import Kernel
from jaxkern.machines.duals import SoftMargin
from jaxkern.machines.machine import Fit, Machine
from jaxkern.machines.problems import Problem, TrainingSet
from jaxkern.machines.radius import enclosing_balls
from jaxkern.machines.targets import is_outlier, subsample
from jaxkern.operators.matrix import KernelMatrix
from jaxkern.operators.tiled import Tiled
from jaxkern.runtime.arrays import pad
from jaxkern.runtime.compiling import host_jit
from jaxkern.runtime.threads import in_threads
from jaxkern.solver.host import Options
from jaxkern.solver.state import Status, counts
from jaxkern.tuning.folds import Problems, restrict
from jaxkern.tuning.space import Setting

Gradient: TypeAlias = tuple[Kernel, Machine]
# A fit that needs this many times the rounds of the one that it started from counts as failed.
_PATIENCE = 30
# The Gram matrix is stored, so alignment is estimated on at most this many rows.
_ALIGNED_ROWS = 2048


class Measure(NamedTuple):
    """How good one setting is.

    Attributes:
        loss: As it is reported. It is infinite if a fit failed.
        nats: The loss on the scale of a negative log likelihood of all rows. This is minimised.
        metric: The real metric that the loss stands for, or NaN.
        status: That of the worst fit.
    """

    loss: float
    nats: float
    metric: float
    status: Status


class HeldOutValues(NamedTuple):
    """The values of one problem's fit on one fold, on the rows that it did not see.

    Attributes:
        problem: The problem's number.
        mean: Its mean value on all the problem's rows, seen or not.
    """

    problem: int
    rows: Int[np.ndarray, " v"]
    y: Float[np.ndarray, " v"]
    values: Float[np.ndarray, " v"]
    mean: float


class Criterion(abc.ABC):
    """A loss of a setting, evaluated from Python.

    Attributes:
        count: The number of rows that it judges by.
        names: What its loss and its metric are called.
        width: That of the prior on lengths per feature, if the criterion cannot estimate it.
        smooth: Whether its gradient is so regular that all lengths can descend at once.
        preliminary: Whether it is on some rows only, and another with more will follow.
    """

    count: int
    names: tuple[str, str]
    width: ClassVar[float] = 0.5
    smooth: ClassVar[bool] = False
    preliminary: bool = False

    @abc.abstractmethod
    def fit(self, setting: Setting, near: list[Any] | None) -> list[Any]:
        """The costly part, as pytrees of one structure. `near` is that of a similar setting."""

    @abc.abstractmethod
    def measure(self, setting: Setting, fits: list[Any]) -> Measure:
        """The loss of these fits."""

    @abc.abstractmethod
    def gradients(self, setting: Setting, fits: list[Any]) -> list[Gradient]:
        """Parts that sum to the gradient of `nats`."""

    def extended(self, setting: Setting) -> Setting:
        """A starting `setting`, with any parameters of the criterion's own."""
        return setting

    def on_samples(self, problems: Problems, classifies: bool) -> list["Criterion"]:
        """The same criterion on fewer rows, if descending that first saves time."""
        return []

    def held_out(self, fits: list[Any]) -> list[HeldOutValues]:
        """Those of each problem on each fold, if it has folds."""
        return []

    def warm_starts(self, fits: list[Any], problems: Sequence[Problem]) -> list[Fit] | None:
        """Some of the `fits`, if fits to all rows of these problems can start from them."""
        return None

    def inputs(self) -> Any:
        """A pytree of the data that it judges by, for a checkpoint's fingerprint."""
        return ()

    def loses(self, setting: Setting, fits: list[Any]) -> bool:
        """Whether a quick trial shows that `setting` is worse than the one that gave these fits."""
        return False

    def guessing(self) -> float:
        """The `nats` of a model that ignores the features, or infinity if that is unknown."""
        return float("inf")


class Batched(Criterion):
    """A criterion that can be the sum of its losses on batches of the rows.

    Attributes:
        batches: If it is such a sum, the rows of each in the criterion that it was made from.
        n_fits: Those that it makes on each batch.
    """

    batches: list[Int[np.ndarray, " b"]] | None = None
    n_fits: int

    @abc.abstractmethod
    def on_batches(self, batches: list[Int[np.ndarray, " b"]]) -> Self:
        """That sum. The batches share no row."""

    def suits(self, batches: list[Int[np.ndarray, " b"]]) -> bool:
        """Whether most of their rows can be judged by others of the same batch."""
        return True

    @abc.abstractmethod
    def by_row(self, setting: Setting, fits: list[Any]) -> tuple[np.ndarray, np.ndarray]:
        """Each row's held-out nats up to a constant, to compare settings, and its observations."""


def with_round_limit(options: Options, near: Sequence[Fit] | None) -> Options:
    """`options`, with a limit that keeps one bad step from taking all the time."""
    if near is None:
        return options
    limit = _PATIENCE * max(100, *(fit.rounds for fit in near))
    return dataclasses.replace(options, max_rounds=min(limit, options.max_rounds))


def _count_rows(problems: Sequence[Problem]) -> int:
    return len(np.unique(np.concatenate([problem.rows for problem in problems])))


class Alignment(Criterion):
    """One minus the problems' mean centred alignment (Cortes, Mohri and Rostamizadeh, 2012).

    It needs no fit. Its logarithm is what is climbed.
    """

    names = ("alignment", "alignment")

    def __init__(self, problems: Problems, classifies: bool) -> None:
        each = restrict(problems.each, subsample(problems.y, _ALIGNED_ROWS, classifies))
        if not classifies:
            # Alignment is a sum of squares, so even winsorized outliers could decide it.
            each = [restrict([p], p.rows[~is_outlier(p.y, p.weights)])[0] for p in each]
        self.X, self.problems, self.count = problems.X, each, _count_rows(each)

    def inputs(self) -> Any:
        return self.X, self.problems

    def fit(self, setting: Setting, near: list[Any] | None) -> list[Any]:
        """Each problem's alignment with its gradient, which costs little more."""
        sets = (problem.data(self.X) for problem in self.problems)
        return [jax.device_get(_alignment_and_gradient(setting.kernel, data)) for data in sets]

    def measure(self, setting: Setting, fits: list[Any]) -> Measure:
        mean = float(np.mean([value for value, _ in fits]))
        if not mean > 0:
            status = Status.NOT_FINITE if math.isnan(mean) else Status.CONVERGED
            return Measure(math.inf, math.inf, mean, status)
        return Measure(1 - mean, -self.count / 2 * math.log(mean), mean, Status.CONVERGED)

    def gradients(self, setting: Setting, fits: list[Any]) -> list[Gradient]:
        rate = -self.count / 2 / sum(value for value, _ in fits)
        unmoved = jax.tree.map(np.zeros_like, setting.machine)
        return [(jax.tree.map(lambda leaf: rate * leaf, each), unmoved) for _, each in fits]


@host_jit()
def _alignment_and_gradient(kernel: Kernel, data: TrainingSet) -> Any:
    return eqx.filter_value_and_grad(_alignment)(kernel, data)


def _alignment(kernel: Kernel, data: TrainingSet) -> Float[Array, ""]:
    """As `jaxkern.alignment`, with weights that count as repeats."""
    X, y, weights = map(jnp.asarray, data)
    share, K = weights / weights.sum(), KernelMatrix.of(kernel, X).dense()
    K = K - (share @ K)[None, :]
    K, y = K - (K @ share)[:, None], y - share @ y
    return (share * y) @ K @ (share * y) / (jnp.sqrt(share @ K**2 @ share) * (share @ y**2))


class RadiusMargin(Criterion):
    """The problems' mean radius-margin bound (Chapelle, Vapnik, Bousquet and Mukherjee, 2002).

    Its logarithm is what is descended.
    A problem's fit is its machine, its enclosing ball, the bound, and the bound's gradient.
    """

    names = ("radius_margin", "radius_margin")

    def __init__(self, problems: Problems, options: Options, mesh: Mesh | None = None) -> None:
        self.X, self.problems, self.options, self.mesh = problems.X, problems.each, options, mesh
        self.count = _count_rows(self.problems)

    def inputs(self) -> Any:
        return self.X, self.problems

    def fit(self, setting: Setting, near: list[Any] | None) -> list[Any]:
        kernel, machine = setting.kernel, setting.machine
        earlier = near and [fit for each in near for fit in each[:2]]
        options = with_round_limit(self.options, earlier)
        matrix = Tiled(kernel, self.X, self.mesh)
        models = machine.train(matrix, self.problems, options, near and [each[0] for each in near])
        balls = enclosing_balls(matrix, self.problems, options, near and [each[1] for each in near])

        def one(k: int) -> tuple[Fit, Fit, Any, Gradient]:
            data, count = self.problems[k].data(self.X), len(self.problems[k].rows)
            solutions = models[k].coef, models[k].values, balls[k].coef
            padded = (pad(each[:count], len(data.y)) for each in solutions)
            bound, gradient = jax.device_get(_bound_and_gradient(kernel, machine, data, *padded))
            return models[k], balls[k], bound, gradient

        return in_threads(one, range(len(self.problems)), options.n_jobs)

    def measure(self, setting: Setting, fits: list[Any]) -> Measure:
        status = max(fit.status for each in fits for fit in each[:2])
        mean = float(np.mean([each[2] for each in fits]))
        exact = all(counts(fit.status, fit.violation) for each in fits for fit in each[:2])
        if not exact or not 0 < mean < math.inf:
            return Measure(math.inf, math.inf, math.nan, status)
        return Measure(mean, self.count / 2 * math.log(mean), mean, status)

    def gradients(self, setting: Setting, fits: list[Any]) -> list[Gradient]:
        rate = self.count / 2 / sum(each[2] for each in fits)
        return [jax.tree.map(lambda leaf: rate * leaf, each[3]) for each in fits]


@host_jit()
def _bound_and_gradient(
    kernel: Kernel, machine: SoftMargin, data: TrainingSet, *solutions: Array
) -> Any:
    def bound(both: tuple[Kernel, SoftMargin]) -> Array:
        return both[1].radius_margin(both[0], data, *solutions)

    return eqx.filter_value_and_grad(bound)((kernel, machine))
