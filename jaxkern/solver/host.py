"""The driver for estimators and the tuner: short compiled calls, steered from Python.

It keeps float64 state and starts on float32 kernel values, which cost less than half as much.
Every result is checked in float64, and the kernel values are raised to float64 if that check
stops improving.
"""

import dataclasses
import math
from collections.abc import Callable

import jax
import numpy as np
from jaxtyping import Array, Float

from jaxkern.kernels.base import Kernel
from jaxkern.kernels.matrix import KernelMatrix
from jaxkern.solver.dual import Dual
from jaxkern.solver.pure import MAX_STALLS, blank, conclude
from jaxkern.solver.rounds import advance
from jaxkern.solver.state import Solution, State, refresh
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


def solve(
    kernel: Kernel,
    X: Float[Array, "n d"],
    dual: Dual,
    start: Float[np.ndarray, " v"],
    options: Options,
) -> Solution:
    """Solve from `start`, which need not be feasible. Call it with float64 enabled."""
    tol, max_rounds = options.tol, options.max_rounds
    matrix, state = _begin(kernel, X, start)
    per_call = math.ceil(_WORK_PER_CALL / (256 * (len(X) + 2000) * (X.shape[1] + 40)))
    coarse, best, stalls = True, math.inf, 0
    while True:
        state, solution = _check(matrix, dual, state, tol, max_rounds)
        violation, rounds = float(state.violation), int(state.rounds)
        stalls += not violation < best / 2
        best = min(best, violation)
        if not violation > tol or not state.feasible or rounds >= max_rounds or stalls > MAX_STALLS:
            return jax.device_get(solution)
        coarse = coarse and stalls == 0
        checked = state
        while True:
            until = min(rounds + per_call, max_rounds)
            state = _advance(matrix, dual, state, 0.9 * tol, until, coarse)
            rounds = int(state.rounds)
            stop_if_cancelled()
            if options.progress:
                options.progress(rounds, float(state.violation))
            if rounds < until or rounds == max_rounds:
                break
        if coarse and math.isnan(state.violation):
            # float32 overflowed. The next check counts as a stall, which raises the precision.
            state = checked


_advance = jax.jit(advance, static_argnums=5)


@jax.jit
def _begin(kernel: Kernel, X: Array, start: Array) -> tuple[KernelMatrix, State]:
    return KernelMatrix.of(kernel, X), blank(start, len(X))


@jax.jit
def _check(
    matrix: KernelMatrix, dual: Dual, state: State, tol: Array, max_rounds: Array
) -> tuple[State, Solution]:
    state = refresh(matrix, dual, state)
    return state, conclude(dual, state, tol, max_rounds)
