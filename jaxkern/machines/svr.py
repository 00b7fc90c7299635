"""Regression within a tube. Each row has one variable for each side of the tube."""

from typing import Any, ClassVar

import equinox as eqx
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxkern.compiling import bounded_jit
from jaxkern.kernels.base import Kernel
from jaxkern.kernels.domains import NON_NEGATIVE, POSITIVE, Domain
from jaxkern.machines.arguments import SHARE, hyperparameter, in_dtype, refuse_mesh, training_data
from jaxkern.machines.batch import Problem
from jaxkern.machines.dual_machine import DualMachine, box_size, zero_totals
from jaxkern.machines.fit import MAX_ITER, fit_dual
from jaxkern.machines.lowrank.loss import tube
from jaxkern.machines.lowrank.pure import check_price, fit_low_rank
from jaxkern.machines.model import Model
from jaxkern.machines.targets import spread, tolerance_unit
from jaxkern.solver.arrays import namespace
from jaxkern.solver.dual import Dual


class Tube(DualMachine):
    """What the two regression machines share. They are solved to `tol` times their `unit`."""

    copies: ClassVar[int] = 2

    def unit(self, matrix: Any, problem: Problem) -> Any:
        # The tuner then takes the same steps in any units.
        return np.array(list(map(spread, problem.y, problem.weights)))


class EpsilonTube(Tube):
    """Minimises `½‖f‖² + C·Σ weight·max(0, |y − f(x)| − epsilon)`."""

    C: Any
    epsilon: Any
    intercept: bool = eqx.field(static=True, default=True)
    domains: ClassVar[dict[str, Domain]] = {"C": POSITIVE, "epsilon": NON_NEGATIVE}

    def dual(self, y: Float[Array, "*t n"], weights: Float[Array, "*t n"]) -> Dual:
        linear = _both(y - self.epsilon, y + self.epsilon)
        return Dual(linear, *_box(self.C, weights), zero_totals(y, int(self.intercept)))

    def starts(self, y: np.ndarray, weights: np.ndarray, variance: float) -> dict[str, float]:
        scale = float(spread(y, weights))
        return {"C": scale / (variance * weights.mean()), "epsilon": scale / 10}


class NuTube(Tube):
    """As `EpsilonTube`, with the tube that leaves at most a share `nu` of the weight outside."""

    C: Any
    nu: Any
    domains: ClassVar[dict[str, Domain]] = {"C": POSITIVE, "nu": SHARE}

    def dual(self, y: Float[Array, "*t n"], weights: Float[Array, "*t n"]) -> Dual:
        total = self.C * self.nu * weights.sum(axis=-1, keepdims=True) / 2
        first = namespace(y).zeros(y.shape, bool)
        return Dual(_both(y, y), *_box(self.C, weights), _both(total, -total), _both(first, ~first))

    def read(self, offsets: Float[Array, "*t g"]) -> tuple[Any, Any]:
        # The offsets are the intercept plus and minus the tube's half-width.
        return super().read(offsets / 2)

    def starts(self, y: np.ndarray, weights: np.ndarray, variance: float) -> dict[str, float]:
        return {"C": float(spread(y, weights)) / (variance * weights.mean()), "nu": 0.5}


def _box(C: Any, weights: Float[Array, "*t n"]) -> tuple[Array, Array]:
    size, zeros = box_size(C, weights), namespace(weights).zeros_like(weights)
    return _both(zeros, -size), _both(size, zeros)


def _both(first: Array, second: Array) -> Array:
    return namespace(first).concatenate([first, second], axis=-1)


def fit_svr(
    kernel: Kernel,
    X: ArrayLike,
    y: ArrayLike,
    C: Any = 1.0,
    epsilon: Any = 0.1,
    weights: ArrayLike | None = None,
    tol: Any = 1e-3,
    init: Model | ArrayLike | None = None,
    max_iter: Any = MAX_ITER,
    intercept: bool = True,
    n_landmarks: int | None = None,
    mesh: Any = None,
    solver: str = "auto",
) -> Model:
    """Fit a regression that ignores errors up to `epsilon`. The rest is as for `fit_svc`.

    It is differentiable in the kernel, X, y, C, epsilon and the weights. `tol` is in the units of
    `y`, and follows a robust spread of `y` where that is below 1 or above 1000.

    >>> import jaxkern as jk
    >>> model = jk.fit_svr(jk.Linear(), [[0.0], [4.0]], [0.0, 4.0], epsilon=1.0)
    >>> round(float(model([[4.0]])[0]), 2)
    3.0
    """
    machine = EpsilonTube(
        hyperparameter("C", C, POSITIVE, infinite=True),
        hyperparameter("epsilon", epsilon, NON_NEGATIVE),
        bool(intercept),
    )
    kernel, batch = training_data(kernel, X, y, weights, intercept)
    tol = in_dtype(hyperparameter("tol", tol, POSITIVE), batch.X)
    tol *= _tolerance_unit(batch.y, batch.weights)
    if n_landmarks is not None:
        refuse_mesh(mesh)
        C, epsilon = in_dtype((check_price(machine.C), machine.epsilon), batch.X)
        loss = tube(C, epsilon, batch.y, batch.weights)
        return fit_low_rank(kernel, X, batch, loss, n_landmarks, tol, max_iter, init, intercept)
    columns = getattr(X, "columns", None)
    return fit_dual(machine, kernel, batch, tol, max_iter, init, columns, mesh, solver)


_tolerance_unit = bounded_jit()(tolerance_unit)
