"""The criterion of the marginal likelihood, for the machines that have one."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
from jaxtyping import Float

from jaxkern.machines.gaussian_process import GaussianProcess, add_outer
from jaxkern.machines.problems import Problem
from jaxkern.solver.state import Status
from jaxkern.solver.tiled import Tiled
from jaxkern.tuning.criteria import Criterion, Gradient, Measure
from jaxkern.tuning.space import Setting

# Targets without noise would lead the search to where rounding decides. This is the most that the
# prior's variance may be, in units of the noise's. Its matrix can still be factored on more rows.
_MOST_VARIANCE = 1e9


class _Found(NamedTuple):
    """The nats of all problems, their gradient, and each one's coefficients for a warm start."""

    nats: float
    gradient: Gradient
    coef: Float[np.ndarray, "k n"]


class Evidence(Criterion):
    """The negative log marginal likelihood of problems on the same rows, per row.

    That is the log loss of predicting each row from those before it. So it is a validation loss,
    which takes one fit in place of one for each fold, and is smoother than theirs.
    """

    names = ("evidence", "evidence")
    # It charges for every length that it uses, so they need less shrinkage than on folds.
    width: ClassVar[float] = 2.0

    def __init__(self, X: Any, problems: Sequence[Problem], n_jobs: int | None) -> None:
        self.X, self.problems, self.n_jobs = X, problems, n_jobs
        self.count = len(problems[0].rows)

    def inputs(self) -> Any:
        return self.X, self.problems

    def fit(self, setting: Setting, near: list[Any] | None) -> list[Any]:
        machine, rows = setting.machine, self.problems[0].rows
        assert isinstance(machine, GaussianProcess)
        matrix = Tiled(setting.kernel, self.X)
        A, lower = machine.covariance(matrix, rows), np.zeros((len(rows),) * 2, order="F")

        nats, coef = 0.0, np.zeros((len(self.problems), len(rows)))
        try:
            if not A.diagonal().max() * self.problems[0].weights.max() <= _MOST_VARIANCE:
                raise np.linalg.LinAlgError
            for k, problem in enumerate(self.problems):
                found = machine.posterior(A, problem, near[0].coef[k] if near else None)
                own, u = machine.evidence(problem, found)
                nats, coef[k] = nats + own, found.coef
                lower += add_outer(found.curvature.inverse, 2 * u, found.coef)
        except np.linalg.LinAlgError:
            nats = math.nan
        lower /= 2
        return [_Found(nats, machine.covariance_back(matrix, rows, lower, self.n_jobs), coef)]

    def measure(self, setting: Setting, fits: list[Any]) -> Measure:
        if not math.isfinite(nats := float(fits[0].nats)):
            return Measure(math.inf, math.inf, math.nan, Status.NOT_FINITE)
        return Measure(nats / self.count, nats, -nats, Status.CONVERGED)

    def gradients(self, setting: Setting, fits: list[Any]) -> list[Gradient]:
        return [fits[0].gradient]
