"""The state of a solve, how it is checked, and how it ends.

As for `Dual`, arrays are JAX's or NumPy's, and a leading axis makes a batch.
"""

import enum
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxkern.operators.matrix import KernelMatrix
from jaxkern.operators.mesh import MeshMatrix
from jaxkern.operators.stored import Operator
from jaxkern.solver import shards
from jaxkern.solver.arrays import AnyArray, namespace
from jaxkern.solver.dual import Dual, per_row
from jaxkern.solver.projection import repair

# The largest violation of a fit that `counts`, as a share of the margin or of the targets' spread.
# Up to here, losses and gradients in float32 are within about 0.003 of those in float64.
_ROUNDING = 0.05
# A solve ends with `Status.ROUNDING` after this many refreshes that fail to halve the violation.
MAX_STALLS = 3
# It also does once the rounds without progress outnumber those with it by _PATIENCE, plus the
# rounds of _SWEEPS passes over all variables.
_PATIENCE, _SWEEPS = 64, 4
# That limit is this many times as high while the rounding error is below the tolerance. A solve on
# unscaled features may wander for hundreds of rounds and then converge.
_LENIENCE = 16
# Once the error exceeds the tolerance, progress means a gain above _NEGLIGIBLE times the duality
# gap (about the widest box times the violation), at a violation above _NOISE times the error.
_NEGLIGIBLE, _NOISE = 1e-9, 10
# What goes before projected gradient on a working set. `ADMM` is followed by SMO.
NONE, SMO, ADMM = range(3)


class Status(enum.IntEnum):
    """How a solve ended. Only `CONVERGED` promises that the tolerance is met.

    Attributes:
        CONVERGED: The optimality conditions hold within `tol`.
        ROUNDING: Rounding errors exceed `tol`, usually because the features are not scaled.
        MAX_ITER: The solver ran out of rounds.
        NOT_FINITE: The kernel or an argument gave NaN or infinity.
        INFEASIBLE: No coefficients meet the constraints.
    """

    CONVERGED = 0
    ROUNDING = 1
    MAX_ITER = 2
    NOT_FINITE = 3
    INFEASIBLE = 4

    @property
    def explanation(self) -> str:
        """The cause and its remedy."""
        return _EXPLANATIONS[self]


_EXPLANATIONS = {
    Status.CONVERGED: "The optimality conditions hold to the tolerance.",
    Status.ROUNDING: (
        "Rounding errors exceed the tolerance. Scale the features, lower C, raise tol, "
        "or give a pure function float64."
    ),
    Status.MAX_ITER: (
        "The solver reached its limit of iterations. Scale the features, lower C, "
        "or raise max_iter."
    ),
    Status.NOT_FINITE: (
        "The kernel or the data gave NaN or infinity. Scale the features, and check the "
        "kernel's formula and parameters."
    ),
    Status.INFEASIBLE: (
        "No coefficients meet the constraints. Check that C is positive, that no weight is "
        "negative, that fit_svc's labels are -1 and +1, and that nu is not too large for the "
        "smaller class."
    ),
}


def counts(status: AnyArray, violation: AnyArray, unit: AnyArray = 1.0) -> AnyArray:
    """Whether a fit is accurate enough to give a loss and its gradient."""
    nearly = (status == Status.ROUNDING.value) & (violation <= _ROUNDING * unit)
    return (status == Status.CONVERGED.value) | nearly


class Subsolver(NamedTuple):
    """How the next working set is solved, which follows from the conditioning of the last.

    Attributes:
        curvature: The Rayleigh quotient of the last change, relative to the matrix's diagonal.
        accelerator: `NONE`, `SMO` or `ADMM`.
    """

    curvature: Float[AnyArray, "*t"]
    accelerator: Int[AnyArray, "*t"]


class Stagnation(NamedTuple):
    """The evidence that a solve is getting nowhere.

    In exact arithmetic every round lowers the objective, however hard the problem is. So rounds
    that fail to reach a new low show that rounding errors steer the solve.

    Attributes:
        excess: How far the objective is above its lowest value so far.
        violation: The violation when it last halved.
        setbacks: The rounds since then that reached no new low, less those that did. Each counts
            `_LENIENCE` times if the outputs' rounding error exceeded the tolerance.
        tol: The final tolerance, since a driver may run some rounds to a looser one.
    """

    excess: Float[AnyArray, "*t"]
    violation: Float[AnyArray, "*t"]
    setbacks: Int[AnyArray, "*t"]
    tol: Float[AnyArray, "*t"]


class State(NamedTuple):
    """A feasible point on the way to a solution.

    Attributes:
        outputs: `Kβ`, kept up to date by adding each change.
        working_set: The variables that the last round worked on.
        output_error: An estimate of the rounding error that `outputs` has gathered since `refresh`.
        kernel_rms: The root mean square of a support vector's kernel values, at its largest. It is
            NaN if the last working set held a value that is not finite.
    """

    variables: Float[AnyArray, "*t v"]
    outputs: Float[AnyArray, "*t n"]
    violation: Float[AnyArray, "*t"]
    working_set: Int[AnyArray, "*t q"]
    rounds: Int[AnyArray, "*t"]
    output_error: Float[AnyArray, "*t"]
    subsolver: Subsolver
    kernel_rms: Float[AnyArray, "*t"]
    feasible: Bool[AnyArray, "*t"]
    stagnation: Stagnation


class Solution(NamedTuple):
    """Where a solve ended. The module `dual` defines the terms.

    Attributes:
        violation: The larger of the computed violation and its rounding error.
    """

    variables: Float[AnyArray, "*t v"]
    outputs: Float[AnyArray, "*t n"]
    offsets: Float[AnyArray, "*t g"]
    status: Int[AnyArray, "*t"]
    violation: Float[AnyArray, "*t"]
    gap: Float[AnyArray, "*t"]
    rounds: Int[AnyArray, "*t"]


def blank(start: AnyArray, n_rows: int, size: int) -> State:
    """A state that is ready for its first `refresh`, for working sets of this size."""
    xp, batch = namespace(start), start.shape[:-1]
    zero, count = xp.zeros(batch, start.dtype), xp.zeros(batch, np.int32)
    chosen = xp.broadcast_to(xp.arange(size, dtype=np.int32), (*batch, size))
    outputs, subsolver = xp.zeros((*batch, n_rows), start.dtype), Subsolver(zero + 1, count + SMO)
    stagnation = Stagnation(zero, zero + np.inf, count, zero + np.inf)
    return State(start, outputs, zero, chosen, count, zero, subsolver, zero, count == 0, stagnation)


def refresh(
    matrix: KernelMatrix | MeshMatrix | Operator, dual: Dual, state: State, wanted: AnyArray = None
) -> State:
    """`state` made feasible, with its outputs computed afresh on all rows or the `wanted` ones."""
    variables, feasible = repair(dual, state.variables)
    coef = per_row(variables, len(matrix))
    outputs = matrix.times(coef, coef != 0, wanted=wanted)
    if wanted is not None:
        outputs = dual.xp.where(wanted, outputs, state.outputs)
    return state._replace(
        variables=variables,
        outputs=outputs,
        violation=checked_violation(dual, variables, outputs),
        output_error=dual.xp.zeros_like(state.output_error),
        feasible=feasible,
    )


def checked_violation(dual: Dual, variables: AnyArray, outputs: AnyArray) -> Float[AnyArray, "*t"]:
    """The violation, or NaN if a row in play is not finite. A maximum alone may skip a NaN."""
    neg_grad = dual.neg_grad(outputs)
    finite = dual.xp.isfinite(neg_grad + variables) | (dual.lower == dual.upper)
    faults = shards.total((~finite).sum(axis=-1), dual.axis)
    return dual.xp.where(faults, np.nan, dual.violation(variables, neg_grad))


def rounding(dual: Dual, state: State) -> Float[AnyArray, "*t"]:
    """The error of freshly computed outputs: each term is rounded, in a random direction."""
    eps, squares = float(np.finfo(state.outputs.dtype).eps), (state.variables**2).sum(axis=-1)
    return 2 * eps * state.kernel_rms * shards.total(squares, dual.axis) ** 0.5


def _relative_error(dual: Dual, state: State) -> Float[AnyArray, "*t"]:
    """The outputs' rounding error as a share of the largest target, or zero without targets."""
    targets = shards.largest(dual.xp.abs(dual.linear).max(axis=-1), dual.axis)
    return rounding(dual, state) / dual.xp.where(targets > 0, targets, np.inf)


def judged(dual: Dual, state: State, gain: Float[AnyArray, "*t"], tol: AnyArray) -> State:
    """`state` with its stagnation updated for a round that lowered the objective by `gain`."""
    xp, before = dual.xp, state.stagnation
    widths = dual.upper - dual.lower
    widest = shards.largest(xp.where(xp.isinf(widths), 0, widths).max(axis=-1), dual.axis)
    gap = state.violation * widest
    error = rounding(dual, state)
    lost = error > xp.minimum(tol, before.tol)
    # A gain means nothing once the outputs have no correct digit.
    new_low = (gain > before.excess) & (_relative_error(dual, state) < 1)
    new_low &= ~lost | (gain > _NEGLIGIBLE * gap) & (state.violation > _NOISE * error)
    step = xp.where(new_low, -1, 1) * xp.where(lost, _LENIENCE, 1)
    halved = state.violation < before.violation / 2
    stagnation = before._replace(
        excess=xp.maximum(before.excess - gain, 0),
        violation=xp.where(halved, state.violation, before.violation),
        setbacks=xp.where(halved, 0, xp.maximum(before.setbacks + step, 0)),
    )
    return state._replace(stagnation=stagnation)


def unsolved(dual: Dual, state: State, tol: AnyArray, max_rounds: AnyArray) -> Bool[AnyArray, "*t"]:
    """Whether more rounds are needed, are allowed and can help.

    Without bounds the problem may have no solution, and its variables then grow for ever. It is
    given up once more than half the digits of the outputs cancel.
    """
    xp, eps = dual.xp, float(np.finfo(state.outputs.dtype).eps)
    unbounded = shards.total(xp.isinf(dual.upper - dual.lower).sum(axis=-1), dual.axis) > 0
    diverged = unbounded & (_relative_error(dual, state) > eps**0.45)
    sweep = shards.count(dual, dual.axis) // state.working_set.shape[-1]
    stagnant = state.stagnation.setbacks >= _LENIENCE * (_PATIENCE + _SWEEPS * sweep)
    hopeless = diverged | stagnant | xp.isnan(state.kernel_rms) | ~state.feasible
    return (state.violation > tol) & (state.rounds < max_rounds) & ~hopeless


def conclude(dual: Dual, state: State, tol: AnyArray, max_rounds: AnyArray) -> Solution:
    """The solution at a state that has just been refreshed."""
    xp, met = dual.xp, state.violation <= tol
    status: AnyArray = Status.ROUNDING.value
    violation = xp.maximum(state.violation, rounding(dual, state))
    for condition, cause in [
        (~met & (state.rounds >= max_rounds), Status.MAX_ITER),
        (violation <= tol, Status.CONVERGED),
        (~xp.isfinite(state.violation) | xp.isnan(state.kernel_rms), Status.NOT_FINITE),
        (~state.feasible, Status.INFEASIBLE),
    ]:
        status = xp.where(condition, cause.value, status)
    neg_grad = dual.neg_grad(state.outputs)
    offsets = dual.offsets(state.variables, neg_grad)
    return Solution(
        state.variables,
        state.outputs,
        xp.where(status[..., None] >= Status.NOT_FINITE.value, np.nan, offsets),
        xp.asarray(status, np.int32),
        violation,
        dual.gap(state.variables, neg_grad - dual.spread(offsets)),
        state.rounds,
    )
