"""Novelty detection: a region that holds most of the rows."""

from typing import Any, ClassVar

import equinox as eqx
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from jaxkern.compiling import bounded_jit
from jaxkern.kernels.base import Kernel
from jaxkern.kernels.domains import POSITIVE, Domain
from jaxkern.kernels.matrix import KernelMatrix
from jaxkern.machines.arguments import SHARE, hyperparameter, in_dtype, training_data
from jaxkern.machines.batch import Batch, Problem
from jaxkern.machines.dual_machine import DualMachine
from jaxkern.machines.fit import MAX_ITER, fit_dual
from jaxkern.machines.machine import Trained
from jaxkern.machines.model import Model
from jaxkern.solver.arrays import namespace
from jaxkern.solver.dual import Dual
from jaxkern.solver.tiled import Tiled

# Shares of the total weight at which rows are sampled. Steps of the golden ratio cover sorted rows
# evenly, and fall in with no period.
_QUANTILES = (np.arange(1, 33) * (5**0.5 - 1) / 2 % 1).tolist()


class OneClass(DualMachine):
    """Parts all but a share `nu` of the weight from the origin of the feature space."""

    nu: Any
    domains: ClassVar[dict[str, Domain]] = {"nu": SHARE}

    def dual(self, y: Float[Array, "*t n"], weights: Float[Array, "*t n"]) -> Dual:
        zeros = namespace(weights).zeros_like(weights)
        return Dual(zeros, zeros, weights, self.nu * weights.sum(axis=-1, keepdims=True))

    def unit(self, matrix: Tiled, problem: Problem) -> Any:
        return [
            _unit(matrix.block(rows[_sample(weights)]), self.nu * weights.sum())
            for rows, weights in zip(problem.rows, problem.weights, strict=True)
        ]

    def train(self, matrix: Tiled, problems: Any, options: Any, inits: Any = None) -> list[Trained]:
        def lifted(fit: Trained) -> Trained:
            lift = float(_lift(fit.values, fit.intercept, fit.coef < fit.state.dual.upper))
            return fit._replace(intercept=fit.intercept + lift, values=fit.values + lift)

        return list(map(lifted, super().train(matrix, problems, options, inits)))

    def starts(self, y: np.ndarray, weights: np.ndarray, variance: float) -> dict[str, float]:
        return {"nu": 0.5}


def _sample(weights: Any) -> Any:
    """The positions of a few of the rows that have weight."""
    xp, totals = namespace(weights), weights.cumsum()
    return xp.searchsorted(totals, xp.asarray(_QUANTILES, totals.dtype) * totals[-1])


def _unit(entries: Float[Array, "k k"], total: Any) -> Float[Array, ""]:
    """The factor on `tol`, which would otherwise be met at once if the values hardly differ.

    They differ by at most the sum of the coefficients times the range of the kernel's values.
    """
    xp, extent = namespace(entries), entries.max() - entries.min()
    return xp.minimum(total * xp.where((extent > 0) & (extent < 1), extent, 1), 1)


@bounded_jit()
def _pure_unit(kernel: Kernel, batch: Batch, nu: Array) -> Float[Array, ""]:
    kernel, (X, _, weights), nu = lax.stop_gradient((kernel, batch, nu))
    return _unit(KernelMatrix.of(kernel, X[_sample(weights)]).dense(), nu * weights.sum())


def _lift(values: Any, intercept: Any, inliers: Any) -> Any:
    """What must be added to the intercept, at most about `tol`, to put the `inliers` inside.

    Free support vectors lie on the boundary. Left to rounding, half of them would be outliers,
    however small `nu` is.
    """
    xp = values.__array_namespace__()
    rounding = xp.finfo(values.dtype).eps ** 0.75 * abs(intercept)
    return rounding - xp.where(inliers, values, 0).min(initial=0)


def fit_one_class(
    kernel: Kernel,
    X: ArrayLike,
    nu: Any = 0.5,
    weights: ArrayLike | None = None,
    tol: Any = 1e-3,
    init: Model | ArrayLike | None = None,
    max_iter: Any = MAX_ITER,
    mesh: Any = None,
    solver: str = "auto",
) -> Model:
    """Fit a function that is negative on at most a share `nu` of the rows, and far from them.

    It is differentiable in the kernel, X, nu and the weights. `tol` shrinks where the values can
    differ by less than one, as for `OneClassSVM`. The rest is as for `fit_svc`.

    >>> import jaxkern as jk
    >>> model = jk.fit_one_class(jk.Gaussian(1.0), [[0.0], [0.5], [1.0]], nu=0.1)
    >>> (model([[0.4], [3.0]]) >= 0).tolist()
    [True, False]
    """
    machine = OneClass(hyperparameter("nu", nu, SHARE))
    kernel, batch = training_data(kernel, X, None, weights)
    machine, tol = in_dtype((machine, hyperparameter("tol", tol, POSITIVE)), batch.X)
    tol *= _pure_unit(kernel, batch, machine.nu)
    columns = getattr(X, "columns", None)
    model = fit_dual(machine, kernel, batch, tol, max_iter, init, columns, mesh, solver)
    values = model.warm.solution.outputs + model.intercept
    lift = lax.stop_gradient(_lift(values, model.intercept, model.coef < batch.weights))
    return eqx.tree_at(lambda model: model.intercept, model, model.intercept + lift)
