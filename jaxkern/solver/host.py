"""The driver for estimators and the tuner: short compiled calls, steered from Python.

It keeps float64 state and starts on float32 kernel values, which cost less than half as much.
Every result is checked in float64, and the kernel values are raised to float64 if that check
stops improving.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from jaxkern.solver.compiling import host_jit
from jaxkern.solver.dual import Dual
from jaxkern.solver.host_matrix import HostMatrix
from jaxkern.solver.rounds import advance, block_size
from jaxkern.solver.state import MAX_STALLS, Solution, blank, conclude, refresh
from jaxkern.solver.threads import stop_if_cancelled

# Multiplications per compiled call, about a quarter of a second. Counting work and not seconds
# keeps results the same from run to run.
_WORK_PER_CALL = 1e10


@dataclasses.dataclass(frozen=True)
class Options:
    """How to solve.

    Attributes:
        progress: Called between compiled calls with the rounds so far and the violation.
    """

    tol: float = 1e-3
    max_rounds: int = 1_000_000
    progress: Callable[[int, float], None] | None = None


@np.errstate(all="ignore")
def solve(
    matrix: HostMatrix, dual: Dual, start: Float[np.ndarray, " v"], options: Options
) -> Solution:
    """Solve from `start`, which need not be feasible. Call it with float64 enabled."""
    tol, max_rounds = options.tol, options.max_rounds
    state: Any = blank(start, len(matrix), block_size(len(dual)))
    on_device = matrix.take(slice(None))
    per_call = math.ceil(_WORK_PER_CALL / (256 * (len(matrix) + 2000) * (matrix.X.shape[1] + 40)))
    coarse, best, stalls = True, math.inf, 0
    while True:
        state = refresh(matrix, dual, jax.device_get(state))
        violation, rounds = float(state.violation), int(state.rounds)
        stalls += not violation < best / 2
        best = min(best, violation)
        if not violation > tol or not state.feasible or rounds >= max_rounds or stalls > MAX_STALLS:
            return conclude(dual, state, tol, max_rounds)
        coarse = coarse and stalls == 0
        checked = state
        while True:
            until = min(rounds + per_call, max_rounds)
            state = _advance(on_device, dual, state, 0.9 * tol, until, coarse)
            rounds = int(state.rounds)
            stop_if_cancelled()
            if options.progress:
                options.progress(rounds, float(state.violation))
            if rounds < until or rounds == max_rounds:
                break
        if coarse and math.isnan(state.violation):
            # float32 overflowed. The next check counts as a stall, which raises the precision.
            state = checked


_advance = host_jit(5)(advance)
