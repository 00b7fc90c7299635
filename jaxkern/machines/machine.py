"""What the estimators and the tuner ask of a machine, and how a dual problem answers."""

import abc
import dataclasses
from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float

from jaxkern.kernels.base import Kernel
from jaxkern.kernels.domains import Domain
from jaxkern.machines.batch import Batch, Problem
from jaxkern.solver import host
from jaxkern.solver.compiling import host_jit
from jaxkern.solver.dual import Dual, per_row
from jaxkern.solver.host_mesh import host_matrix
from jaxkern.solver.implicit import pull_back
from jaxkern.solver.state import Solution
from jaxkern.solver.status import Status


class Trained(NamedTuple):
    """A fit on a batch, in NumPy.

    Attributes:
        values: The model's value on every row of the batch, weightless ones too.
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


class Machine(eqx.Module):
    """A way to fit. Its leaves are its hyperparameters, so changing one compiles nothing.

    Attributes:
        domains: Where each hyperparameter that can be tuned may lie.
        classifies: Whether targets are −1 and +1, and only the sign of a value is a prediction.
    """

    domains: eqx.AbstractClassVar[dict[str, Domain]]
    classifies: ClassVar[bool] = False

    @abc.abstractmethod
    def train(
        self, kernel: Kernel, batch: Batch, options: host.Options, init: Trained | None = None
    ) -> Trained:
        """Fit from Python, with float64 enabled. `init` is an earlier fit on the same rows."""

    @abc.abstractmethod
    def starts(self, y: np.ndarray, weights: np.ndarray, variance: float) -> dict[str, float]:
        """Hyperparameters that suit these targets and a kernel of this centred mean diagonal."""

    def batch(self, problem: Problem, X: Any) -> Batch:
        """A problem's rows of `X`, in the form in which `train` and `pullback` take them."""
        return problem.batch(X)

    @abc.abstractmethod
    def pullback(
        self, kernel: Kernel, batch: Batch, trained: Trained, cotangent: Float[np.ndarray, " n"]
    ) -> tuple[Kernel, Self]:
        """The gradient of `cotangent · trained.values` in the kernel and the machine."""


class Warm(NamedTuple):
    """A solution with the problem that it solves."""

    solution: Solution
    dual: Dual

    @property
    def widths(self) -> Float[Array, " v"]:
        return self.dual.upper - self.dual.lower

    def start(self, dual: Dual) -> Float[Array, " v"]:
        """The variables, stretched with the box so that those on a bound stay on it."""
        xp, widths = dual.xp, dual.upper - dual.lower
        known = xp.isfinite(widths) & xp.isfinite(self.widths) & (self.widths > 0)
        ratio = xp.where(known, widths, 1) / xp.where(known, self.widths, 1)
        return xp.nan_to_num(self.solution.variables * ratio, posinf=0, neginf=0)


class DualMachine(Machine):
    """A machine that states a dual problem. It inherits the solver and the derivative.

    Attributes:
        mesh: The devices among which the rows are split, from `checked_mesh`.
    """

    mesh: Mesh | None = eqx.field(static=True, default=None, kw_only=True)

    @abc.abstractmethod
    def dual(self, y: Float[Array, " n"], weights: Float[Array, " n"]) -> Dual:
        """The problem for these targets. A row without weight gets a box without width."""

    def read(self, offsets: Float[Array, " g"]) -> tuple[Any, Any]:
        """The factor on the coefficients, and the intercept. It gets NumPy or JAX arrays."""
        return 1.0, offsets.sum()

    def train(
        self, kernel: Kernel, batch: Batch, options: host.Options, init: Trained | None = None
    ) -> Trained:
        dual = jax.device_get(_dual(self, batch.y, batch.weights))
        start = np.zeros(len(dual)) if init is None else init.state.start(dual)
        solution = host.solve(host_matrix(kernel, batch.X, self.mesh), dual, start, options)
        factor, intercept = self.read(solution.offsets)
        return Trained(
            factor * per_row(solution.variables, len(batch.y)),
            float(intercept),
            factor * solution.outputs + intercept,
            Status(int(solution.status)),
            float(solution.violation),
            float(solution.gap),
            int(solution.rounds),
            Warm(solution, dual),
        )

    def pullback(
        self, kernel: Kernel, batch: Batch, trained: Trained, cotangent: Float[np.ndarray, " n"]
    ) -> tuple[Kernel, Self]:
        dual, solution = trained.state.dual, trained.state.solution
        by_read = (np.sum(cotangent * solution.outputs), cotangent.sum())
        by_offsets = np.asarray(_read_back(self, solution.offsets, by_read))
        by_outputs = cotangent * self.read(solution.offsets)[0]
        matrix = host_matrix(kernel, batch.X, self.mesh)
        by_kernel, by_dual = pull_back(matrix, dual, solution, by_outputs, by_offsets)
        return by_kernel, _dual_back(self, batch.y, batch.weights, by_dual)


@host_jit()
def _dual(machine: DualMachine, y: Array, weights: Array) -> Dual:
    return machine.dual(y, weights)


@host_jit()
def _dual_back(machine: DualMachine, y: Array, weights: Array, by_dual: Dual) -> DualMachine:
    def arrays(machine: DualMachine) -> list[Array]:
        return jax.tree.leaves(dataclasses.replace(machine.dual(y, weights), second=None))

    return jax.vjp(arrays, machine)[1](jax.tree.leaves(by_dual))[0]


@host_jit()
def _read_back(machine: DualMachine, offsets: Array, by_read: tuple[Array, Array]) -> Array:
    return jax.grad(lambda at: jnp.array(machine.read(at)) @ jnp.array(by_read))(offsets)


def box_size(C: Array, weights: Float[Array, " n"]) -> Float[Array, " n"]:
    """`C` times the weights. An infinite `C` leaves a weightless row out and has no derivative."""
    hard = jnp.isposinf(C)
    return jnp.where(hard & (weights > 0), jnp.inf, jnp.where(hard, 1, C) * weights)
