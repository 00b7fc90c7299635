"""The driver for estimators and the tuner: a batch of duals over one operator, from Python.

Only the subproblem and the operator's tiles are compiled, so no program depends on the number of
rows, and the solver's does not depend on the kernel. The state is float64. A large problem starts
on float32 kernel values, which cost less than half as much, until they prove too coarse. Every
result is checked in float64.
"""

import dataclasses
import operator
from collections.abc import Callable
from functools import partial

import jax
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxkern.operators.stored import Block, Operator, Stored
from jaxkern.runtime.arrays import padded_rows
from jaxkern.runtime.compiling import host_jit, on_cpu
from jaxkern.runtime.threads import stop_if_cancelled
from jaxkern.solver import working_set
from jaxkern.solver.active_set import MOST_FREE, active_set_steps
from jaxkern.solver.arrays import at, where_tasks
from jaxkern.solver.dual import Dual, per_row, per_variable
from jaxkern.solver.rounds import recorded
from jaxkern.solver.state import (
    ADMM,
    MAX_STALLS,
    SMO,
    Solution,
    State,
    Subsolver,
    blank,
    checked_violation,
    conclude,
    refresh,
    unsolved,
)
from jaxkern.solver.working_set import Descent, Growth, Method, Progress, Subproblem

# If the outputs' accumulated error would fail the final check, they are recomputed once, as soon as
# the violation is down to this multiple of that error.
_EARLY = 100
# A round uses float32 if its rounding error stays below this share of the violation.
_NOISE = 0.01
# Kernel values beyond this size, or its inverse, come too near the limits of float32.
_RANGE = 1e25
# Shrinking starts once it can leave out this share of the rows. They return when the violation of
# the rest has fallen by this factor.
_SHRINKABLE, _SHRUNK_GAIN = 0.4, 30
# Shrinking also waits until the working sets so far add up to this many visits per support vector.
# Before that, updating the omitted rows afterwards would cost as much as leaving them out saves.
_REVISITS = 8
# Rounds that SMO gets alone. Most solves end within them, and so never wait for ADMM to compile.
_SMO_ROUNDS = 4
# A stack of matrices has room for this many duals per matrix, and for at least this many in all.
_TASKS_PER_MATRIX, _LEAST_TASKS = 5, 8


@dataclasses.dataclass(frozen=True)
class Options:
    """How to solve.

    Attributes:
        tol: The largest violation of the optimality conditions that is accepted.
        progress: Called after each round with the rounds so far and the violation.
        tolerate_stalls: Whether to wait longer for progress while `tol` can still be met.
        accelerate: Whether SMO and ADMM may go before projected gradient.
        cache_bytes: The room for kernel values that are kept.
        n_jobs: Threads for batches, counted as by `in_threads`.
    """

    tol: float = 1e-3
    max_rounds: int = 100_000
    progress: Callable[[int, float], None] | None = None
    tolerate_stalls: bool = True
    accelerate: bool = True
    shrinking: bool = True
    cache_bytes: float = 200 * 2**20
    n_jobs: int | None = None


@np.errstate(all="ignore")
def solve(
    matrix: Operator,
    dual: Dual,
    start: Float[np.ndarray, "t v"],
    tol: Float[np.ndarray, " t"],
    options: Options,
) -> Solution:
    """Solve from `start`, which need not be feasible. Call it with float64 enabled.

    A problem that is too large to be its own working set is a batch by itself.
    """
    run, max_rounds = _Run(matrix, dual, tol, options), options.max_rounds
    state = refresh(matrix, dual, blank(start, len(matrix), run.size))
    state = state._replace(stagnation=state.stagnation._replace(tol=tol * options.tolerate_stalls))
    best, stalls = np.full(len(tol), np.inf), np.zeros(len(tol), int)
    while (going := unsolved(dual, state, tol, max_rounds) & (stalls <= MAX_STALLS)).any():
        # Aiming below `tol` leaves room for what the check finds.
        moved = run.rounds(matrix, dual, state, np.where(going, 0.9 * tol, np.inf))
        state = where_tasks(going, _checked(matrix, dual, moved, tol), state)
        stalls += going & (state.violation > best / 2)
        best = np.minimum(best, state.violation)
        run.exact, run.refresh_early = run.exact or stalls.max() >= 2, False
    return conclude(dual, state, tol, max_rounds)


class _Run:
    """The rounds of one solve, and what they have learned about it.

    Attributes:
        exact: Whether kernel values must not be computed in float32.
        refresh_early: Whether the early refresh of the outputs (see `_EARLY`) is still to come.
    """

    def __init__(self, matrix: Operator, dual: Dual, tol: np.ndarray, options: Options) -> None:
        self.options, self.tol = options, tol
        self.size = working_set.first_size(len(dual))
        self.growth = None if self.size == len(dual) else Growth(tol[0], self.size)
        # Without bounds, nothing would stop a step along a direction that rounding made flat.
        self.exact = matrix.which is not None or bool(np.isinf(dual.upper - dual.lower).any())
        self.refresh_early = not self.exact
        self._block: tuple[tuple | None, Block] = None, []

    def rounds(self, matrix: Operator, dual: Dual, state: State, goal: np.ndarray) -> State:
        """Rounds until the violation is at its `goal`, or the state needs a check."""
        while (going := self._going(dual, state, goal)).any():
            if (active := self._active_rows(matrix, dual, state)) is not None:
                near = np.maximum(goal, state.violation / _SHRUNK_GAIN)
                shrunk = self._shrunk_rounds(matrix, dual, state, near, active)
                # The limit on stagnation is lower for a smaller problem, so it may stop at once.
                if shrunk.rounds > state.rounds:
                    state = shrunk
                    continue
            state = where_tasks(going, self._round(matrix, dual, state, goal, going), state)
            stop_if_cancelled()
            if self.options.progress:
                self.options.progress(int(state.rounds.max()), float(state.violation.max()))
        return state

    def _going(self, dual: Dual, state: State, goal: np.ndarray) -> Bool[np.ndarray, " t"]:
        margin = np.where(self.refresh_early & (state.output_error > self.tol / 10), _EARLY, 1)
        going = unsolved(dual, state, goal, self.options.max_rounds)
        return going & (state.violation > margin * state.output_error)

    def _active_rows(self, matrix: Operator, dual: Dual, state: State) -> np.ndarray | None:
        """The rows that shrinking would keep active, or None if it would gain little.

        A variable can go if it is on a bound and in no pair that violates the conditions
        (Joachims, 1999; Chang and Lin, 2011).
        """
        if not self.options.shrinking or len(dual) <= self.size:
            return None
        if state.rounds[0] * self.size < _REVISITS * np.count_nonzero(state.variables != 0) + 1:
            return None
        variables, neg_grad = state.variables, dual.neg_grad(state.outputs)
        least, greatest = map(dual.spread, dual.interval(variables, neg_grad))
        if not dual.n_groups:
            least, greatest = state.violation / 2, -state.violation / 2
        rises = (variables < dual.upper) & (neg_grad >= greatest)
        active = per_row(rises | (variables > dual.lower) & (neg_grad <= least), len(matrix))[0]
        return np.flatnonzero(active) if 0 < active.mean() < 1 - _SHRINKABLE else None

    def _shrunk_rounds(
        self, matrix: Operator, dual: Dual, state: State, goal: np.ndarray, active: np.ndarray
    ) -> State:
        """`rounds` on some rows alone. The outputs of the others then catch up in one pass."""
        inside = np.zeros((1, len(matrix)), bool)
        inside[0, active] = True
        chosen = np.flatnonzero(per_variable(inside, len(dual)))
        part = dual.take(chosen)
        small = state._replace(
            variables=state.variables[:, chosen],
            outputs=state.outputs[:, active],
            working_set=_free_first(part, state.variables[:, chosen], self.size),
        )
        small = self.rounds(matrix.take(active, self.options.cache_bytes), part, small, goal)
        self._block = None, []
        variables = state.variables.copy()
        variables[:, chosen] = small.variables
        change = per_row(variables - state.variables, len(matrix))
        size = small.kernel_rms * np.linalg.norm(change)
        exact = self._needs_exact(matrix, small.kernel_rms, size, small.violation)
        outputs = state.outputs + matrix.times(change, change != 0, ~inside, exact)
        outputs[:, active] = small.outputs
        return small._replace(
            variables=variables,
            outputs=outputs,
            violation=checked_violation(dual, variables, outputs),
            working_set=_free_first(dual, variables, self.size),
            output_error=np.hypot(small.output_error, 0 if exact else matrix.eps * size),
        )

    def _needs_exact(
        self, matrix: Operator, kernel_rms: np.ndarray, size: np.ndarray, violation: np.ndarray
    ) -> bool:
        """Whether float32 is too coarse for a change to the outputs of this `size`."""
        fine = _in_range(kernel_rms) & (matrix.eps * size < _NOISE * violation)
        return self.exact or not fine.all()

    def _round(
        self, matrix: Operator, dual: Dual, state: State, goal: np.ndarray, going: np.ndarray
    ) -> State:
        neg_grad = dual.neg_grad(state.outputs)
        chosen = self._choose(dual, state, neg_grad)
        # The padding repeats a variable, and holds it fixed by equal bounds.
        padded, spare = padded_rows(chosen, self.size), np.s_[:, len(chosen) :]
        part, old, neg_grad = dual.take(padded), state.variables[:, padded], neg_grad[:, padded]
        part.lower[spare] = part.upper[spare] = old[spare]
        subsolver = self._subsolver(dual, state)
        hard = going & (subsolver is not None and subsolver.accelerator == ADMM)
        # Compared with ADMM's factorisation, float64 kernel values cost little.
        exact = self.exact or bool(hard.any())
        rows = padded % len(matrix)
        values = self._values(matrix, rows, exact)

        def run(
            method: Method, needed: np.ndarray, problem: Subproblem, before: Descent
        ) -> Descent:
            if not (needed := needed & going).any():
                return before
            found = run_method(method, values, matrix.which, problem, needed)
            return where_tasks(needed, found, before)

        whole = len(chosen) == len(dual)
        found, subsolver = working_set.solve(run, part, old, neg_grad, goal, subsolver, whole)
        if whole:
            found = _with_active_set_steps(matrix, rows, part, found, hard, goal)
        variables, fall = state.variables.copy(), part.reduced(old, neg_grad) - found.neg_grad
        variables[:, chosen] = found.point[:, : len(chosen)]
        if self.growth is None:
            outputs = state.outputs + fall[:, : len(matrix)]
        else:
            change = per_row(variables - state.variables, len(matrix))
            size = found.kernel_rms * np.linalg.norm(change)
            exact = exact or self._needs_exact(matrix, found.kernel_rms, size, state.violation)
            outputs = state.outputs + matrix.times(change, change != 0, exact=exact)
        after = dual.neg_grad(outputs)[:, padded]
        if not self.exact:
            # Compare the change in the gradient with what the subproblem predicted. After a
            # mismatch all later rounds use float64, and after a gross one this round is dropped.
            mismatch = np.ptp(neg_grad - after - fall, axis=1)
            if (going & ~(_in_range(found.kernel_rms) & (mismatch < state.violation))).any():
                self.exact = True
                return state
            self.exact = (going & (mismatch > np.maximum(goal / 2, state.violation / 5))).any()
        moved = state._replace(
            variables=variables,
            outputs=outputs,
            working_set=np.broadcast_to(padded, old.shape),
            subsolver=subsolver or state.subsolver,
        )
        eps = Operator.eps if exact else matrix.eps
        return recorded(dual, moved, part, old, (neg_grad + after) / 2, found, eps, goal)

    def _subsolver(self, dual: Dual, state: State) -> Subsolver | None:
        """The state's choice of method, except that ADMM waits for `_SMO_ROUNDS`."""
        if not self.options.accelerate:
            return None
        asked = state.subsolver.accelerator
        waits = (asked == ADMM) & (state.rounds < _SMO_ROUNDS) & working_set.has_smo(dual)
        return state.subsolver._replace(accelerator=np.where(waits, SMO, asked))

    def _choose(self, dual: Dual, state: State, neg_grad: np.ndarray) -> Int[np.ndarray, " q"]:
        if self.growth is None:
            return np.arange(len(dual))
        state = jax.tree.map(lambda leaf: leaf[0], state)
        dual, variables = dual.task(0), state.variables
        n_free, n_support = int(dual.free(variables).sum()), int((variables != 0).sum())
        curvature = state.subsolver.curvature
        self.growth.observe(Progress(state.rounds, state.violation, n_free, n_support, curvature))
        self.size = working_set.size_for(len(dual), self.growth.size)
        if len(dual) <= self.size:
            return np.arange(len(dual))
        if len(state.working_set) != self.size:
            state = state._replace(working_set=_free_first(dual, variables[None], self.size)[0])
        return working_set.choose(dual, state, neg_grad[0], self.tol[0])

    def _values(self, matrix: Operator, rows: np.ndarray, exact: bool) -> Block:
        """A working set's matrices. One that holds the whole problem keeps them between rounds."""
        if isinstance(matrix, Stored) and matrix.which is not None and len(rows) == len(matrix):
            return matrix.values
        if self._block[0] != (key := (matrix, rows.tobytes(), exact)):
            self._block = None, []
            self._block = key, matrix.block(rows, exact)
        return self._block[1]


def _with_active_set_steps(
    matrix: Operator,
    rows: np.ndarray,
    dual: Dual,
    found: Descent,
    hard: np.ndarray,
    goal: np.ndarray,
) -> Descent:
    """`found` after active-set steps on the unsolved `hard` duals that have few free variables."""
    if not hard.any():
        return found
    point, neg_grad = found.point.copy(), found.neg_grad.copy()
    few = dual.free(point).sum(axis=1) <= MOST_FREE
    for k in np.flatnonzero(hard & few & (dual.violation(point, neg_grad) > goal)).tolist():
        values = matrix.task(k).block(rows)
        point[k], neg_grad[k] = active_set_steps(values, dual.task(k), point[k], neg_grad[k])
    return found._replace(point=point, neg_grad=neg_grad)


def _in_range(kernel_rms: np.ndarray) -> Bool[np.ndarray, " t"]:
    return (kernel_rms > 1 / _RANGE) & (kernel_rms < _RANGE)


def _free_first(dual: Dual, variables: np.ndarray, size: int) -> Int[np.ndarray, "1 q"]:
    """A working set that holds as many free variables as it can, evenly in both its halves."""
    order = np.resize(np.argsort(~dual.free(variables)[0], kind="stable"), size)
    return order.reshape(-1, 2).T.reshape(1, -1)


def _checked(matrix: Operator, dual: Dual, state: State, tol: np.ndarray) -> State:
    """`state` with float64 outputs on every row whose rounding error could decide the result."""
    if matrix.eps > Operator.eps and (state.output_error < tol / 2).all():
        reduced = dual.reduced(state.variables, dual.neg_grad(state.outputs))
        near = (np.abs(reduced) < 50 * tol[:, None]) & (dual.lower < dual.upper)
        # Outlying rows are recomputed too: their errors are larger than those near the margin.
        fresh = refresh(matrix, dual, state, per_row(near, len(matrix)) | matrix.outlying())
        # If the error here is below tol / 2, the other rows are a hundred errors from violating.
        error = np.abs(fresh.outputs - state.outputs).max(axis=1)
        if (near.any(axis=1) & (error < tol / 2)).all():
            return fresh
    return refresh(matrix, dual, state)


def task_capacity(n_matrices: int) -> int:
    """The most duals in a batch whose stack has room for this many matrices."""
    return max(_LEAST_TASKS, _TASKS_PER_MATRIX * n_matrices)


def run_method(
    method: Method, values: Block, which: np.ndarray | None, problem: Subproblem, needed: np.ndarray
) -> Descent:
    """`method` on the duals that are `needed`. The others get an arbitrary result.

    `values` and `which` are an operator's `block` and `which`. A stack takes one call.
    """
    tasks = np.flatnonzero(needed)
    if isinstance(values, list):
        own = (jax.tree.map(operator.itemgetter(slice(k, k + 1)), problem) for k in tasks)
        each = [_on_one(method, values[k](), one) for k, one in zip(tasks, own, strict=True)]
        found = [np.concatenate(leaves) for leaves in zip(*each, strict=True)]
    elif which is None:
        found = _on_one(method, values, problem)
    else:
        slots = np.resize(tasks, task_capacity(len(values)))
        packed = jax.tree.map(lambda leaf: leaf[slots], (which, problem))
        found = _on_stack(method, values, *packed, len(tasks))
    places = (np.cumsum(needed) - 1).clip(0)
    return Descent(*(np.asarray(leaf)[places] for leaf in found))


@host_jit(0)
def _on_one(method: Method, values: Array, problem: Subproblem) -> Descent:
    found = method(values, jax.tree.map(lambda leaf: leaf[0], problem))
    return jax.tree.map(lambda leaf: leaf[None], found)


@host_jit(0)
def _on_stack(
    method: Method, values: Array, which: Array, problems: Subproblem, count: Array
) -> Descent:
    def one(matrix: Array, problem: Subproblem) -> Descent:
        return method(values[0] if len(values) == 1 else at(values, matrix), problem)

    if not on_cpu():
        return jax.vmap(one)(which, problems)

    def add(task: Array, results: Descent) -> Descent:
        found = one(*jax.tree.map(lambda leaf: at(leaf, task), (which, problems)))
        put = partial(lax.dynamic_update_index_in_dim, axis=0, allow_negative_indices=False)
        return jax.tree.map(partial(put, index=task), results, found)

    vectors = problems.point
    return lax.fori_loop(0, count, add, Descent(vectors, vectors, vectors, problems.tol, which))
