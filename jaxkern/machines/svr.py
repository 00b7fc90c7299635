"""Regression within a tube. Each row has one variable for each side of the tube."""

import dataclasses
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxkern.kernels.base import Kernel
from jaxkern.kernels.domains import NON_NEGATIVE, POSITIVE, Domain
from jaxkern.machines.arguments import SHARE, hyperparameter, in_dtype, refuse_mesh, training_data
from jaxkern.machines.batch import Batch
from jaxkern.machines.fit import MAX_ITER, fit_dual
from jaxkern.machines.lowrank.loss import tube
from jaxkern.machines.lowrank.pure import check_price, fit_low_rank
from jaxkern.machines.machine import DualMachine, Trained, box_size
from jaxkern.machines.model import Model
from jaxkern.machines.targets import spread, tolerance_unit
from jaxkern.solver.dual import Dual
from jaxkern.solver.host import Options


class Tube(DualMachine):
    """What the two regression machines share. They are solved to `tol` times their `unit`."""

    def unit(self, y: Any, weights: Any) -> Any:
        # The tuner then takes the same steps in any units.
        return spread(y, weights)

    def train(
        self, kernel: Kernel, batch: Batch, options: Options, init: Trained | None = None
    ) -> Trained:
        tol = options.tol * float(self.unit(batch.y, batch.weights))
        return super().train(kernel, batch, dataclasses.replace(options, tol=tol), init)


class EpsilonTube(Tube):
    """Minimises `½‖f‖² + C·Σ weight·max(0, |y − f(x)| − epsilon)`."""

    C: Any
    epsilon: Any
    intercept: bool = eqx.field(static=True, default=True)
    domains: ClassVar[dict[str, Domain]] = {"C": POSITIVE, "epsilon": NON_NEGATIVE}

    def dual(self, y: Float[Array, " n"], weights: Float[Array, " n"]) -> Dual:
        linear = jnp.concatenate([y - self.epsilon, y + self.epsilon])
        return Dual(linear, *_box(self.C, weights), jnp.zeros(int(self.intercept), y.dtype))

    def starts(self, y: np.ndarray, weights: np.ndarray, variance: float) -> dict[str, float]:
        scale = float(spread(y, weights))
        return {"C": scale / (variance * weights.mean()), "epsilon": scale / 10}


class NuTube(Tube):
    """As `EpsilonTube`, with the tube that leaves at most a share `nu` of the weight outside."""

    C: Any
    nu: Any
    domains: ClassVar[dict[str, Domain]] = {"C": POSITIVE, "nu": SHARE}

    def dual(self, y: Float[Array, " n"], weights: Float[Array, " n"]) -> Dual:
        total = self.C * self.nu * weights.sum() / 2
        second = jnp.arange(2 * len(y)) >= len(y)
        return Dual(jnp.tile(y, 2), *_box(self.C, weights), jnp.stack([total, -total]), second)

    def read(self, offsets: Float[Array, " g"]) -> tuple[Any, Any]:
        # The offsets are the intercept plus and minus the tube's half-width.
        return 1.0, offsets.mean()

    def starts(self, y: np.ndarray, weights: np.ndarray, variance: float) -> dict[str, float]:
        return {"C": float(spread(y, weights)) / (variance * weights.mean()), "nu": 0.5}


def _box(C: Array, weights: Float[Array, " n"]) -> tuple[Float[Array, " v"], Float[Array, " v"]]:
    size, zeros = box_size(C, weights), jnp.zeros_like(weights)
    return jnp.concatenate([zeros, -size]), jnp.concatenate([size, zeros])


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
    tol *= jax.jit(tolerance_unit)(batch.y, batch.weights)
    if n_landmarks is not None:
        refuse_mesh(mesh)
        C, epsilon = in_dtype((check_price(machine.C), machine.epsilon), batch.X)
        loss = tube(C, epsilon, batch.y, batch.weights)
        return fit_low_rank(kernel, X, batch, loss, n_landmarks, tol, max_iter, init, intercept)
    return fit_dual(machine, kernel, batch, tol, max_iter, init, getattr(X, "columns", None), mesh)
