"""The kernel's alignment with the target, which needs no fit."""

import math
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxkern.compiling import host_jit
from jaxkern.kernels.base import Kernel
from jaxkern.kernels.matrix import KernelMatrix
from jaxkern.machines.problems import Problem, TrainingSet
from jaxkern.solver.state import Status
from jaxkern.tuning.criterion import Criterion, Gradient, Measure
from jaxkern.tuning.setting import Setting

# The Gram matrix is stored, so alignment is estimated on at most this many rows.
MAX_ROWS = 2048


class Alignment(Criterion):
    """One minus the mean centred alignment of the problems. Its logarithm is what is climbed."""

    names = ("alignment", "alignment")

    def __init__(self, X: Float[np.ndarray, "n d"], problems: Sequence[Problem]) -> None:
        self.X, self.problems = X, problems
        self.count = len(np.unique(np.concatenate([problem.rows for problem in problems])))

    def fit(self, setting: Setting, near: list[Any] | None) -> list[Any]:
        """Each problem's alignment with its gradient, which costs little more."""
        sets = (problem.data(self.X) for problem in self.problems)
        return [jax.device_get(_with_gradient(setting.kernel, data)) for data in sets]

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
def _with_gradient(kernel: Kernel, data: TrainingSet) -> Any:
    return eqx.filter_value_and_grad(_alignment)(kernel, data)


def _alignment(kernel: Kernel, data: TrainingSet) -> Float[Array, ""]:
    """As `jaxkern.alignment`, with weights that count as repeats."""
    X, y, weights = map(jnp.asarray, data)
    share, K = weights / weights.sum(), KernelMatrix.of(kernel, X).dense()
    K = K - (share @ K)[None, :]
    K, y = K - (K @ share)[:, None], y - share @ y
    return (share * y) @ K @ (share * y) / (jnp.sqrt(share @ K**2 @ share) * (share @ y**2))
