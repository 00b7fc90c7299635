"""The pure fit of any machine that states a dual problem."""

from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh
from jaxtyping import Array, ArrayLike

from jaxkern.compiling import bounded_jit
from jaxkern.kernels.base import Kernel
from jaxkern.kernels.domains import POSITIVE
from jaxkern.kernels.fields import whole_number
from jaxkern.kernels.gram import as_floats
from jaxkern.machines.arguments import accelerates, concrete, hyperparameter, in_dtype
from jaxkern.machines.batch import Batch
from jaxkern.machines.dual_machine import DualMachine, Warm
from jaxkern.machines.model import Model
from jaxkern.solver import pure
from jaxkern.solver.dual import per_row, per_variable
from jaxkern.solver.implicit import moving
from jaxkern.solver.mesh import automatically, checked_mesh, everywhere, kernel_matrix

MAX_ITER = 20_000


def fit_dual(
    machine: DualMachine,
    kernel: Kernel,
    batch: Batch,
    tol: Any,
    max_iter: Any,
    init: Model | ArrayLike | None,
    columns: Any = None,
    mesh: Any = None,
    solver: Any = "auto",
) -> Model:
    """Solve the machine's problem on checked data. `columns` are a DataFrame's names."""
    tol = hyperparameter("tol", tol, POSITIVE)
    if concrete(max_iter) is not None:
        max_iter = whole_number("max_iter", max_iter, most=np.iinfo(np.int32).max)
    start = init.warm if isinstance(init, Model) else None if init is None else as_floats(init)
    names = None if columns is None else tuple(columns)
    static = names, checked_mesh(mesh), accelerates(solver)
    return _fit(*static, machine, kernel, batch, tol, max_iter, start)


@bounded_jit(0, 1, 2)
def _fit(columns: tuple | None, mesh: Mesh | None, accelerate: bool, *arguments: Any) -> Model:
    return automatically(mesh, partial(_solve, columns, mesh, accelerate), *arguments)


def _solve(
    columns: tuple | None,
    mesh: Mesh | None,
    accelerate: bool,
    machine: DualMachine,
    kernel: Kernel,
    batch: Batch,
    tol: Array,
    max_iter: Array,
    init: Warm | Array | None,
) -> Model:
    X, y, weights = batch
    machine, tol = in_dtype((machine, tol), X)
    init = jax.tree.map(lambda x: x.astype(X.dtype) if eqx.is_inexact_array(x) else x, init)
    dual = machine.dual(*everywhere((y, weights), mesh))
    if isinstance(init, jax.Array) and init.shape == y.shape:
        # Of a row's variables, the one whose box has the coefficient's sign takes it.
        init = per_variable(init, len(dual)).clip(dual.lower, dual.upper)
    given = init.widths if isinstance(init, Warm) else init
    if given is not None and given.shape != dual.linear.shape:
        raise ValueError(
            f"init must come from the same machine on the same {len(X)} rows, with "
            f"{len(dual)} variables, but has shape {given.shape}."
        )
    start = (
        init.start(dual) if isinstance(init, Warm) else 0 * dual.linear if init is None else init
    )
    matrix = kernel_matrix(kernel, X, mesh)
    solution = pure.solve(matrix, dual, start, tol, jnp.int32(max_iter), accelerate)
    factor, intercept = machine.read(solution.offsets)
    return Model(
        kernel,
        X,
        factor * per_row(solution.variables, len(X)),
        intercept,
        solution.status,
        solution.violation,
        solution.gap,
        solution.rounds,
        per_row(moving(dual, solution.variables), len(X)),
        lax.stop_gradient(Warm(solution, dual)),
        machine.classifies,
        columns,
        mesh,
    ).nan_if_failed()
