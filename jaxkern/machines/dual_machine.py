"""A machine that states a dual problem, and how its problems reach the solver in batches."""

import abc
import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jaxtyping import Array, Bool, Float, PyTree

from jaxkern.kernels.base import Kernel
from jaxkern.machines.machine import Fit, Machine, summed
from jaxkern.machines.problems import Problem, Stack, dual_sizes, first_uses, stacks
from jaxkern.operators.stored import Operator, Separate
from jaxkern.operators.tiled import Tiled
from jaxkern.runtime.arrays import pad
from jaxkern.runtime.compiling import host_jit
from jaxkern.runtime.threads import count_threads, host_settings, in_threads, serial_blas
from jaxkern.solver import host
from jaxkern.solver.active_set import polished
from jaxkern.solver.arrays import AnyArray, namespace
from jaxkern.solver.derivative import pull_back
from jaxkern.solver.dual import Dual, per_row
from jaxkern.solver.host import task_capacity
from jaxkern.solver.state import Solution, Status
from jaxkern.solver.working_set import fits_whole

if TYPE_CHECKING:
    from scipy.sparse import csr_array

# Threads pay only if the duals have more kernel values than this in all.
_THREADED = 2**21
# The most rows of a problem that is polished. Beyond them polishing would add half to a search's
# time, and the held-out loss is smooth enough without it.
_POLISHED_ROWS = 2048


class WarmStart(NamedTuple):
    """A solution with the problem that it solves."""

    solution: Solution
    dual: Dual

    @classmethod
    def stacked(cls, fits: Sequence[Fit]) -> Self:
        """The states of some fits of one size, as a batch."""
        solutions, duals = zip(*(fit.state for fit in fits), strict=True)
        fields = zip(
            *((d.linear, d.lower, d.upper, d.totals, d.second) for d in duals), strict=True
        )
        dual: list[AnyArray] = [None if field[0] is None else np.array(field) for field in fields]
        return cls(Solution._make(map(np.array, zip(*solutions, strict=True))), Dual(*dual))

    def each(self) -> list[Self]:
        """The members of a batch."""
        solutions = map(Solution._make, zip(*self.solution, strict=True))
        return [type(self)(found, self.dual.task(k)) for k, found in enumerate(solutions)]

    @property
    def widths(self) -> Float[AnyArray, "*t v"]:
        return self.dual.upper - self.dual.lower

    def start(self, dual: Dual) -> Float[AnyArray, "*t v"]:
        """The variables, stretched with the box so that those on a bound stay on it."""
        xp, widths = dual.xp, dual.upper - dual.lower
        known = xp.isfinite(widths) & xp.isfinite(self.widths) & (self.widths > 0)
        start = self.solution.variables * (
            xp.where(known, widths, 1) / xp.where(known, self.widths, 1)
        )
        return xp.where(xp.isfinite(start), start, 0)


class DualMachine(Machine):
    """A machine that states a dual problem. It inherits the solver and the derivative.

    `dual` and `scale_and_intercept` get JAX arrays or NumPy's, and a leading axis makes a batch.

    Attributes:
        multiplicity: How many dual variables each row has.
    """

    multiplicity: ClassVar[int] = 1

    @abc.abstractmethod
    def dual(self, y: Float[AnyArray, "*t n"], weights: Float[AnyArray, "*t n"]) -> Dual:
        """The problem for these targets. A row without weight gets bounds of zero."""

    def scale_and_intercept(self, offsets: Float[AnyArray, "*t g"]) -> tuple[AnyArray, AnyArray]:
        """From the dual's offsets, the factor on the model's coefficients, and its intercept."""
        intercept = offsets.sum(axis=-1)
        return namespace(offsets).ones_like(intercept), intercept

    def tolerance_scale(self, matrix: Tiled, problem: Problem) -> Float[np.ndarray, " t"]:
        """The factor on the tolerance of each problem of a stack."""
        return np.ones(len(problem.rows))

    def solve(
        self,
        matrix: Operator,
        dual: Dual,
        start: np.ndarray,
        tol: np.ndarray,
        options: host.Options,
    ) -> Solution:
        """Solve a batch of duals. A machine extends this if its tolerance follows the solution."""
        return host.solve(matrix, dual, start, tol, options)

    @serial_blas()
    def train(
        self,
        matrix: Tiled,
        problems: Sequence[Problem],
        options: host.Options,
        inits: Sequence[Fit] | None = None,
    ) -> list[Fit]:
        if not problems:
            return []
        sizes = (
            [len(fit.values) for fit in inits] if inits else dual_sizes(problems, self.multiplicity)
        )
        batches = stacks(problems, sizes, self.multiplicity)
        _store_shared(matrix, problems, first_uses(problems, len(matrix)), options)
        threads = _threads(batches, options)
        options = dataclasses.replace(options, cache_bytes=options.cache_bytes / threads)

        def one(stack: Stack) -> list[Fit]:
            own = [inits[k] for k in stack.positions] if inits else None
            return self._train_stack(matrix, stack, options, own)

        fits: dict[int, Fit] = {}
        for stack, found in zip(batches, in_threads(one, batches, threads), strict=True):
            fits.update(zip(stack.positions, found, strict=True))
        return [fits[k] for k in range(len(problems))]

    @serial_blas()
    def polish(
        self, matrix: Tiled, problems: Sequence[Problem], fits: Sequence[Fit], n_jobs: int | None
    ) -> list[Fit]:
        """Fits that are too large, have failed or need too many steps come back unchanged.

        Which variables a solve leaves free within its tolerance depends on rounding, and the
        gradient of a held-out loss jumps with that set. The exact solution has no such noise.
        """

        def one(stack: Stack) -> dict[int, Fit]:
            solution, dual = WarmStart.stacked([fits[k] for k in stack.positions])
            operator = Separate([matrix.take(rows) for rows in stack.problems.rows])
            solution, exact = polished(operator, dual, solution)
            found = zip(stack.positions, self._fits(solution, dual), exact, strict=True)
            # A fit still reports the violation at which its solve stopped.
            return {k: new._replace(violation=fits[k].violation) for k, new, ok in found if ok}

        batches = stacks(problems, [len(fit.values) for fit in fits], self.multiplicity)
        batches = [stack for stack in batches if stack.problems.rows.shape[1] <= _POLISHED_ROWS]
        found = {k: fit for part in in_threads(one, batches, n_jobs) for k, fit in part.items()}
        return [found.get(k, fit) for k, fit in enumerate(fits)]

    @serial_blas()
    def pullback(
        self,
        matrix: Tiled,
        problems: Sequence[Problem],
        fits: Sequence[Fit],
        cotangents: Sequence[np.ndarray],
        options: host.Options,
    ) -> tuple[Kernel, Self]:
        def one(stack: Stack) -> tuple["csr_array", "csr_array", Self]:
            size, state = stack.problems.rows.shape[1], [fits[k] for k in stack.positions]
            cotangent = np.array([pad(cotangents[k], size) for k in stack.positions])
            return self._pull_back_stack(matrix, stack, WarmStart.stacked(state), cotangent)

        uses = first_uses(problems, len(matrix))
        _store_shared(matrix, problems, uses, options)
        batches = stacks(problems, [len(fit.values) for fit in fits], self.multiplicity)
        *sides, by_machine = zip(*in_threads(one, batches, _threads(batches, options)), strict=True)
        left, right = (scipy.sparse.vstack(side, format="csr") for side in sides)
        with host_settings():
            # Rows that first occur in the same problem, such as a class's, share their problems.
            by_kernel = matrix.pullback(left, right, np.floor(uses), options.n_jobs)
        return by_kernel, summed(jax.device_get(by_machine))

    def _train_stack(
        self, matrix: Tiled, stack: Stack, options: host.Options, inits: Sequence[Fit] | None
    ) -> list[Fit]:
        problems = stack.problems
        dual = self.dual(problems.y, problems.weights)
        start = WarmStart.stacked(inits).start(dual) if inits else np.zeros(dual.linear.shape)
        tol = options.tol * self.tolerance_scale(matrix, problems)
        operator = _operator(matrix, stack, options.cache_bytes)
        return self._fits(self.solve(operator, dual, start, tol, options), dual)

    @np.errstate(all="ignore")
    def _fits(self, solution: Solution, dual: Dual) -> list[Fit]:
        """The models that a batch's solutions stand for."""
        factor, intercept = self.scale_and_intercept(solution.offsets)
        coef = factor[:, None] * per_row(solution.variables, solution.outputs.shape[1])
        values = factor[:, None] * solution.outputs + intercept[:, None]
        figures = (part.tolist() for part in (solution.violation, solution.gap, solution.rounds))
        statuses, states = map(Status, solution.status.tolist()), WarmStart(solution, dual).each()
        return list(map(Fit, coef, intercept.tolist(), values, statuses, *figures, states))

    def _pull_back_stack(
        self, matrix: Tiled, stack: Stack, state: WarmStart, cotangent: Float[np.ndarray, "t n"]
    ) -> tuple["csr_array", "csr_array", Self]:
        """The two factors of the cotangent of the whole matrix, and the gradient in the machine."""
        (solution, dual), (rows, y, weights) = state, stack.problems
        room = task_capacity(stack.capacity) if stack.capacity else len(rows)
        by_both = np.sum(cotangent * solution.outputs, axis=1), cotangent.sum(axis=1)
        by_offsets = np.asarray(
            _scale_and_intercept_back(self, *_with_room(solution.offsets, by_both, room))
        )
        by_outputs = cotangent * self.scale_and_intercept(solution.offsets)[0][:, None]
        operator = _operator(matrix, stack)
        left, by_dual = pull_back(operator, dual, solution, by_outputs, by_offsets[: len(rows)])
        right = per_row(solution.variables, len(operator))
        by_machine = _dual_back(self, *_with_room((y, weights), by_dual, room))
        return _on_all(rows, left, len(matrix)), _on_all(rows, right, len(matrix)), by_machine


def _threads(batches: list[Stack], options: host.Options) -> int:
    entries = sum(stack.problems.rows.size * stack.problems.rows.shape[1] for stack in batches)
    return count_threads(len(batches), options.n_jobs) if entries > _THREADED else 1


def _store_shared(
    matrix: Tiled, problems: Sequence[Problem], uses: np.ndarray, options: host.Options
) -> None:
    """Store the kernel values that several problems will read, in the order of `first_uses`.

    A large problem reads scattered values, which takes longer than computing cheap ones again.
    """
    small = fits_whole(max(len(problem.rows) for problem in problems))
    with host_settings():
        if len(problems) > 1 and (small or matrix.costly):
            matrix.store(options.cache_bytes, np.argsort(uses))


def _operator(matrix: Tiled, stack: Stack, budget: float = 0) -> Operator:
    """The operator of a stack's duals."""
    if not stack.capacity:
        parts = [matrix.take(rows, budget) for rows in stack.problems.rows]
        return parts[0] if len(parts) == 1 else Separate(parts)
    rows = stack.problems.rows[np.unique(stack.which, return_index=True)[1]]
    return matrix.stack(rows, stack.which, stack.capacity)


def _with_room(primals: PyTree, cotangents: PyTree, room: int) -> tuple[PyTree, PyTree]:
    """A batch and its cotangents, padded to `room` tasks by copies whose cotangents are zero."""
    primals = jax.tree.map(lambda leaf: pad(leaf, room, leaf[0]), primals)
    return primals, jax.tree.map(lambda leaf: pad(leaf, room), cotangents)


def _on_all(rows: np.ndarray, values: np.ndarray, n_rows: int) -> "csr_array":
    """Each problem's values on its rows, as a sparse matrix over all rows."""
    used = values != 0
    ends = np.append(0, np.cumsum(used.sum(axis=1)))
    return scipy.sparse.csr_array((values[used], rows[used], ends), (len(rows), n_rows))


@host_jit()
def _dual_back(machine: DualMachine, data: tuple[Array, Array], by_dual: Dual) -> DualMachine:
    def arrays(machine: DualMachine) -> list[Array]:
        return jax.tree.leaves(dataclasses.replace(machine.dual(*data), second=None))

    return jax.vjp(arrays, machine)[1](jax.tree.leaves(by_dual))[0]


@host_jit()
def _scale_and_intercept_back(
    machine: DualMachine, offsets: Array, by_both: tuple[Array, Array]
) -> Array:
    return jax.grad(
        lambda at: jnp.sum(jnp.array(machine.scale_and_intercept(at)) * jnp.array(by_both))
    )(offsets)


def box_size(C: AnyArray, weights: Float[AnyArray, "*t n"]) -> Float[AnyArray, "*t n"]:
    """`C` times the weights. An infinite `C` leaves a weightless row out and has no derivative."""
    xp = namespace(weights)
    hard = xp.isposinf(C)
    return xp.where(hard & (weights > 0), xp.inf, xp.where(hard, 1, C) * weights)


def zero_totals(y: Float[AnyArray, "*t n"], count: int) -> Float[AnyArray, "*t g"]:
    """Sums of zero for this many groups."""
    return namespace(y).zeros((*y.shape[:-1], count), y.dtype)


class Summary(NamedTuple):
    """The terms of one solution's primal objective, and its duality gap.

    Attributes:
        slacks: How far each row is inside the margin, or outside the tube.
        bound: Whether each row's coefficient is as large as it may be.
        norm: `‖f‖²`, without the intercept.
        penalty: The sum of the slacks, each times its row's largest coefficient.
    """

    slacks: Float[np.ndarray, " n"]
    bound: Bool[np.ndarray, " n"]
    norm: float
    penalty: float
    gap: float
    violation: float

    @classmethod
    def of(cls, state: WarmStart, coef: Float[np.ndarray, "*t n"]) -> Self:
        """From NumPy arrays, or a batch of them. `coef` are the model's coefficients."""
        solution, dual = state
        variables, n_rows = solution.variables, coef.shape[-1]
        raw = per_row(variables, n_rows)
        sizes = np.abs(coef).sum(axis=-1), np.abs(raw).sum(axis=-1)
        factor = np.divide(*sizes, out=np.ones_like(sizes[0]), where=sizes[1] > 0)
        reduced = dual.neg_grad(solution.outputs) - dual.spread(solution.offsets)
        limit = np.where(reduced > 0, dual.upper, dual.lower)
        # A free variable's slack is within the tolerance of zero, and is reported as zero.
        bound = (variables != 0) & ~dual.free(variables)
        slacks = np.where(bound & (variables == limit), np.abs(reduced), 0)
        largest = np.abs(variables).max(axis=-1, keepdims=True)
        limits = np.where(np.isfinite(limit), np.abs(limit), largest)
        return cls(
            factor[..., None] * per_row(slacks, n_rows),
            per_row(bound, n_rows),
            factor**2 * np.vecdot(raw, solution.outputs),
            factor**2 * np.vecdot(limits, np.abs(reduced)),
            factor**2 * solution.gap,
            factor * solution.violation,
        )

    @classmethod
    def of_fits(cls, fits: Sequence[Fit]) -> list[Self]:
        """The summary of each fit."""
        found: dict[int, Self] = {}
        sizes = np.array([len(fit.coef) for fit in fits])
        for size in np.unique(sizes):
            positions = np.flatnonzero(sizes == size).tolist()
            some = [fits[k] for k in positions]
            batch = cls.of(WarmStart.stacked(some), np.array([fit.coef for fit in some]))
            found.update(zip(positions, map(cls._make, zip(*batch, strict=True)), strict=True))
        return [found[k] for k in range(len(fits))]
