"""The radius-margin bound on the leave-one-out error, which needs one fit and no folds."""

import math
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float

from jaxkern.compiling import host_jit
from jaxkern.kernels.base import Kernel
from jaxkern.machines.duals import SoftMargin
from jaxkern.machines.machine import Fit
from jaxkern.machines.problems import Problem, TrainingSet, pad
from jaxkern.machines.radius import enclosing_balls
from jaxkern.solver.host import Options
from jaxkern.solver.state import counts
from jaxkern.solver.threads import in_threads
from jaxkern.solver.tiled import Tiled
from jaxkern.tuning.criterion import Criterion, Gradient, Measure
from jaxkern.tuning.held_out import patient
from jaxkern.tuning.setting import Setting


class RadiusMargin(Criterion):
    """The mean of the problems' bounds. Its logarithm is what is descended.

    A problem's fit is its machine, its enclosing ball, the bound, and the bound's gradient.
    """

    names = ("radius_margin", "radius_margin")

    def __init__(
        self,
        X: Float[np.ndarray, "n d"],
        problems: Sequence[Problem],
        options: Options,
        mesh: Mesh | None = None,
    ) -> None:
        self.X, self.problems, self.options, self.mesh = X, problems, options, mesh
        self.count = len(np.unique(np.concatenate([problem.rows for problem in problems])))

    def fit(self, setting: Setting, near: list[Any] | None) -> list[Any]:
        kernel, machine = setting.kernel, setting.machine
        options = patient(self.options, near and [fit for each in near for fit in each[:2]])

        matrix = Tiled(kernel, self.X, self.mesh)
        models = machine.train(matrix, self.problems, options, near and [each[0] for each in near])
        balls = enclosing_balls(matrix, self.problems, options, near and [each[1] for each in near])

        def one(k: int) -> tuple[Fit, Fit, Any, Gradient]:
            data, count = self.problems[k].data(self.X), len(self.problems[k].rows)
            solutions = models[k].coef, models[k].values, balls[k].coef
            padded = (pad(each[:count], len(data.y)) for each in solutions)
            bound, gradient = jax.device_get(_with_gradient(kernel, machine, data, *padded))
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
def _with_gradient(
    kernel: Kernel, machine: SoftMargin, data: TrainingSet, *solutions: Array
) -> Any:
    def bound(both: tuple[Kernel, SoftMargin]) -> Array:
        return both[1].radius_margin(both[0], data, *solutions)

    return eqx.filter_value_and_grad(bound)((kernel, machine))
