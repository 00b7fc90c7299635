"""The driver for estimators and the tuner: short compiled calls, steered from Python.

It keeps float64 state and starts on float32 kernel values, which cost less than half as much.
Every result is checked in float64, and the kernel values are raised to float64 if that check
stops improving. Rows too many lengths apart for float32 get float64 from the start.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool, Float

from jaxkern.kernels.distance import centred_parts, unguarded
from jaxkern.solver.compiling import host_jit
from jaxkern.solver.dual import Dual, per_row
from jaxkern.solver.host_matrix import HostMatrix
from jaxkern.solver.mesh_matrix import advance
from jaxkern.solver.pace import Pace, Progress
from jaxkern.solver.state import MAX_STALLS, NONE, Solution, blank, conclude, refresh, unsolved
from jaxkern.solver.threads import stop_if_cancelled

# Squared sizes of a row, as the kernel sees it. Beyond the first its float32 values are always
# checked. Beyond the second its squared distances are wrong by a hundredth, and are not used.
_DOUBTFUL, _HOPELESS = 2.0**10, 2.0**16
# The violation, as a multiple of the drift, at which outputs are refreshed ahead of the check.
_EARLY = 100


@dataclasses.dataclass(frozen=True)
class Options:
    """How to solve.

    Attributes:
        progress: Called between compiled calls with the rounds so far and the violation.
        patient: Whether to bear long with rounds that make no progress, if `tol` can still be met.
    """

    tol: float = 1e-3
    max_rounds: int = 100_000
    progress: Callable[[int, float], None] | None = None
    patient: bool = True


@np.errstate(all="ignore")
def solve(
    matrix: HostMatrix, dual: Dual, start: Float[np.ndarray, " v"], options: Options
) -> Solution:
    """Solve from `start`, which need not be feasible. Call it with float64 enabled."""
    tol, max_rounds = options.tol, options.max_rounds
    pace = Pace(len(dual), len(matrix), matrix.X.shape[1], tol)
    state: Any = refresh(matrix, dual, blank(start, len(matrix), 0))
    # Without bounds, nothing would stop a step along a direction that rounding made flat.
    unbounded = np.isinf(dual.upper - dual.lower).any()
    state = state._replace(
        terrain=state.terrain._replace(delicate=unbounded),
        stagnation=state.stagnation._replace(tol=np.float64(tol if options.patient else 0)),
    )
    best, stalls = math.inf, 0
    parts = centred_parts(matrix.on_device.points)
    resolved = all(np.asarray(part.norms).max() <= _HOPELESS for part in parts)
    while unsolved(dual, state, tol, max_rounds) and stalls <= MAX_STALLS:
        coarse = resolved and bool(stalls < 2)
        moved = _run(matrix, dual, state, options, pace, coarse)
        if coarse and not np.isfinite(moved.violation):
            # float32 may have overflowed, so go back and use float64.
            stalls = 2
            continue
        state = _checked(matrix, dual, moved, tol)
        stalls += state.violation > best / 2
        best = min(best, state.violation)
    return conclude(dual, state, tol, max_rounds)


def _run(
    matrix: HostMatrix, dual: Dual, state: Any, options: Options, pace: Pace, coarse: bool
) -> Any:
    """Rounds until the state needs a check. Aiming below `tol` leaves room for what that finds."""
    goal, early = 0.9 * options.tol, coarse
    while unsolved(dual, state, goal, options.max_rounds):
        free, rounds = dual.free(state.variables), int(state.rounds)
        counts = int(free.sum()), int((state.variables != 0).sum())
        pace.observe(Progress(rounds, state.violation, *counts, state.terrain.aid != NONE))
        if len(state.block) != pace.size:
            block = np.argsort(~free, kind="stable")[: pace.size].astype(np.int32)
            state = state._replace(block=block)
        until = min(rounds + pace.rounds_per_call, options.max_rounds)
        # Rounding errors that would fail the check are cleared before rounds are spent on them.
        pause = _EARLY * state.drift if early and state.drift > options.tol / 10 else 0.0
        limits = (np.float64(max(goal, pause)), until)
        state = matrix.call(_advance, matrix.on_device, dual, state, *limits, coarse)
        state = jax.tree.map(np.asarray, state)
        stop_if_cancelled()
        if options.progress:
            options.progress(int(state.rounds), float(state.violation))
        if state.violation < pause:
            state, early = refresh(matrix, dual, state), False
        elif state.rounds < until:
            break
    return state


_advance = host_jit(5)(advance)


def _checked(matrix: HostMatrix, dual: Dual, state: Any, tol: float) -> Any:
    """`state` with float64 outputs on every row whose rounding error could decide the result."""
    if state.drift < tol / 2:
        excess = dual.pull(state.outputs)
        excess = excess - dual.spread(dual.midpoints(state.variables, excess))
        near = (np.abs(excess) < 50 * tol) & (dual.lower < dual.upper)
        wanted = per_row(near, len(matrix)) | _outlying(matrix)
        fresh = refresh(matrix, dual, state, wanted)
        # These rows measure the error. The others are a hundred times as far from violating.
        if near.any() and np.abs(fresh.outputs - state.outputs).max() < tol / 2:
            return fresh
    return refresh(matrix, dual, state)


def _outlying(matrix: HostMatrix) -> Bool[np.ndarray, " n"]:
    """Rows so far out, as the kernel sees them, that their rounding errors are not typical.

    The rows near the margin cannot speak for them: a large error drives its own row to a bound.
    """
    outlying = np.zeros(len(matrix), bool)
    for leaf in jax.tree.leaves(unguarded(matrix.on_device.points)):
        rows = np.asarray(leaf, float)[: len(matrix)].reshape(len(matrix), -1)
        sizes = np.einsum("ij,ij->i", rows, rows) if leaf.ndim > 1 else np.abs(rows[:, 0])
        outlying |= sizes > min(10 * np.median(sizes), _DOUBTFUL)
    return outlying
