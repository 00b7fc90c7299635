"""The state of a solve, how it is checked, and the solution that is read from it."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxkern.kernels.matrix import KernelMatrix
from jaxkern.solver.dual import Dual, per_row
from jaxkern.solver.projection import repair


class State(NamedTuple):
    """A feasible point on the way to a solution.

    Attributes:
        outputs: `Kβ`, kept up to date by adding each change.
        block: The variables that the last round worked on.
        drift: The root of the summed squares of those changes since `refresh`. Times the
            precision of the kernel values, it estimates the error in `outputs`.
        entry_size: The root mean square of a row of kernel values, at its largest.
    """

    variables: Float[Array, " v"]
    outputs: Float[Array, " n"]
    violation: Float[Array, ""]
    block: Int[Array, " q"]
    rounds: Int[Array, ""]
    drift: Float[Array, ""]
    entry_size: Float[Array, ""]
    feasible: Bool[Array, ""]


class Solution(NamedTuple):
    """Where a solve ended. The module `dual` defines the terms."""

    variables: Float[Array, " v"]
    outputs: Float[Array, " n"]
    offsets: Float[Array, " g"]
    status: Int[Array, ""]
    violation: Float[Array, ""]
    gap: Float[Array, ""]
    rounds: Int[Array, ""]


def refresh(matrix: KernelMatrix, dual: Dual, state: State) -> State:
    """`state` made feasible, with its outputs computed afresh."""
    variables, feasible = repair(dual, state.variables)
    coef = per_row(variables, len(matrix))
    outputs = matrix.times(coef, coef != 0)
    return state._replace(
        variables=variables,
        outputs=outputs,
        violation=checked_violation(dual, variables, outputs),
        drift=jnp.zeros_like(state.drift),
        feasible=feasible,
    )


def checked_violation(dual: Dual, variables: Array, outputs: Array) -> Float[Array, ""]:
    """The violation, or NaN if a row in play is not finite. A maximum alone may skip a NaN."""
    pull = dual.pull(outputs)
    finite = jnp.isfinite(pull + variables) | (dual.lower == dual.upper)
    return jnp.where(finite.all(), dual.violation(variables, pull), jnp.nan)


def rounding(state: State) -> Float[Array, ""]:
    """The error of freshly computed outputs: each term is rounded, in a random direction."""
    eps = jnp.finfo(state.outputs.dtype).eps
    return 2 * eps * state.entry_size * jnp.linalg.norm(state.variables)
