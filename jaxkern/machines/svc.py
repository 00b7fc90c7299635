"""Classification with a soft margin."""

from typing import Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxkern.kernels.base import Kernel
from jaxkern.kernels.domains import POSITIVE, Domain
from jaxkern.machines.arguments import check_signs, hyperparameter, training_data
from jaxkern.machines.fit import MAX_ITER, fit_dual
from jaxkern.machines.machine import DualMachine, box_size
from jaxkern.machines.model import Model
from jaxkern.solver.dual import Dual


class SoftMargin(DualMachine):
    """Minimises `½‖f‖² + C·Σ weight·max(0, 1 − y·f(x))`."""

    C: Any
    intercept: bool = eqx.field(static=True, default=True)
    domains: ClassVar[dict[str, Domain]] = {"C": POSITIVE}
    classifies: ClassVar[bool] = True

    def dual(self, y: Float[Array, " n"], weights: Float[Array, " n"]) -> Dual:
        size = box_size(self.C, weights)
        lower, upper = jnp.where(y > 0, 0, -size), jnp.where(y > 0, size, 0)
        return Dual(y, lower, upper, totals=jnp.zeros(int(self.intercept), y.dtype))

    def starts(self, y: np.ndarray, weights: np.ndarray, variance: float) -> dict[str, float]:
        return {"C": 1 / (variance * weights.mean())}


def fit_svc(
    kernel: Kernel,
    X: ArrayLike,
    y: ArrayLike,
    C: Any = 1.0,
    weights: ArrayLike | None = None,
    tol: Any = 1e-3,
    init: Model | ArrayLike | None = None,
    max_iter: Any = MAX_ITER,
    intercept: bool = True,
) -> Model:
    """Fit a classifier to labels −1 and +1. It is differentiable in the kernel, X, C and weights.

    Args:
        C: Infinity asks for a hard margin. If there is none, the model is not `converged`.
        weights: Each row's factor on `C`. A whole number equals that many copies of the row.
        tol: The largest violation of the optimality conditions that is accepted, as in LIBSVM.
        init: A model fitted on the same rows, or its `coef`, to start from.
        max_iter: The most rounds, each on one block of rows. Check the model's `status`.
        intercept: Whether the model has one.

    >>> import jaxkern as jk
    >>> model = jk.fit_svc(jk.Linear(), [[-1.0], [1.0]], [-1, 1], C=0.25)
    >>> model([[0.5]]).tolist(), bool(model.converged)
    ([0.25], True)
    """
    machine = SoftMargin(hyperparameter("C", C, POSITIVE, infinite=True), bool(intercept))
    kernel, batch = training_data(kernel, X, y, weights, intercept)
    check_signs(y, weights)
    return fit_dual(machine, kernel, batch, tol, max_iter, init, getattr(X, "columns", None))
