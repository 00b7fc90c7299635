"""The quadratic program that every exact SVM states, and its optimality conditions.

    minimise  ½ βᵀKβ − pᵀβ   subject to   lower ≤ β ≤ upper  and a fixed sum over each group.

Variable `i` belongs to row `i % n` of the kernel matrix `K`, so a row may have several. A row's
coefficient is the sum of its variables, and `outputs` is `K` times the coefficients. The `pull`
on a variable is the negative gradient, `p − Kβ`. At a solution, the pull on every free variable
of a group is the same number: that group's `offset`.
"""

import dataclasses
import math
from typing import Any, Self

import jax
from jaxtyping import Array, Bool, Float, Int

from jaxkern.solver import shards
from jaxkern.solver.arrays import namespace


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Dual:
    """A problem without its kernel matrix.

    Attributes:
        linear: `p`.
        lower, upper: The box. It may be infinite, and has no width for a row that is left out.
        totals: The sum over each group. There are none, one or two groups.
        second: With two groups, which variables are in the second.
        axis: During rounds on a mesh, the devices among which the variables are split.
    """

    linear: Float[Array, " v"]
    lower: Float[Array, " v"]
    upper: Float[Array, " v"]
    totals: Float[Array, " g"]
    second: Bool[Array, " v"] | None = None
    axis: shards.Axis = dataclasses.field(default=None, metadata={"static": True})

    def __len__(self) -> int:
        return len(self.linear)

    @property
    def xp(self) -> Any:
        """The library of its arrays: `jax.numpy` or `numpy`."""
        return namespace(self.linear)

    @property
    def member(self) -> Bool[Array, "g v"]:
        """Which variables are in which group."""
        if self.second is None:
            return self.xp.ones((len(self.totals), len(self)), bool)
        return self.xp.stack([~self.second, self.second])

    def take(self, indices: Int[Array, " k"]) -> Self:
        """The same constraints on some of the variables."""
        arrays = (self.linear, self.lower, self.upper, self.second)
        linear, lower, upper, second = shards.take(arrays, indices, self.axis)
        return type(self)(linear, lower, upper, self.totals, second)

    def sums(self, values: Array) -> Float[Array, " g"]:
        """The sum of `values` over each group."""
        return self.xp.where(self.member, values[None, :], 0).sum(axis=1)

    def largest(self, values: Float[Array, " v"], mask: Array | None = None) -> Float[Array, " g"]:
        """The largest of `values` in each group where `mask` holds, or minus infinity."""
        among = self.member if mask is None else self.member & mask[None, :]
        return shards.largest(self.xp.where(among, values[None], -math.inf).max(axis=1), self.axis)

    def spread(self, values: Float[Array, " g"]) -> Float[Array, " v"]:
        """Each variable's group's value, or zero when there are no groups."""
        if self.second is None:
            return self.xp.broadcast_to(values.sum(), (len(self),))
        return self.xp.where(self.second, values[1], values[0])

    def pull(self, outputs: Float[Array, " n"]) -> Float[Array, " v"]:
        return self.linear - per_variable(outputs, len(self))

    def free(self, variables: Float[Array, " v"]) -> Bool[Array, " v"]:
        return (variables > self.lower) & (variables < self.upper)

    def interval(self, variables: Array, pull: Array) -> tuple[Array, Array]:
        """The least and the greatest offset that each group allows. They cross until solved."""
        return (
            self.largest(pull, variables < self.upper),
            -self.largest(-pull, variables > self.lower),
        )

    def violation(self, variables: Array, pull: Array) -> Float[Array, ""]:
        """LIBSVM's stopping measure: the largest violation of the optimality conditions."""
        if not len(self.totals):
            rising = self.xp.where(variables < self.upper, pull, 0).max(initial=0)
            falling = self.xp.where(variables > self.lower, -pull, 0).max(initial=0)
            rising, falling = shards.largest((rising, falling), self.axis)
            return rising + falling
        least, greatest = self.interval(variables, pull)
        return (least - greatest).max(initial=0)

    def midpoints(self, variables: Array, pull: Array) -> Float[Array, " g"]:
        """The middle of each group's interval, or its finite end."""
        ends = self.xp.stack(self.interval(variables, pull))
        finite = ~self.xp.isinf(ends)
        return self.xp.where(finite, ends, 0).sum(axis=0) / finite.sum(
            axis=0, dtype=ends.dtype
        ).clip(1)

    def offset_shares(self, variables: Array, pull: Array) -> Float[Array, "g v"]:
        """Each offset as an average of pulls: on the group's free variables, or without any on
        those that end its interval."""
        xp, member = self.xp, self.member
        free = member & self.free(variables)[None, :]
        least, greatest = self.interval(variables, pull)
        ends = [
            member & movable[None, :] & (pull[None, :] == end[:, None])
            for end, movable in [
                (least, variables < self.upper),
                (greatest, variables > self.lower),
            ]
        ]

        def normalised(shares: Array) -> Array:
            shares = shares.astype(pull.dtype)
            return shares / shares.sum(axis=1, keepdims=True).clip(1)

        midpoint = normalised(normalised(ends[0]) + normalised(ends[1]))
        return xp.where(free.any(axis=1, keepdims=True), normalised(free), midpoint)

    def offsets(self, variables: Array, pull: Array) -> Float[Array, " g"]:
        shares = self.offset_shares(variables, pull)
        return self.xp.where(shares > 0, shares * pull[None, :], 0).sum(axis=1)

    def gap(self, variables: Array, pull: Array) -> Float[Array, ""]:
        """The duality gap. An infinite bound counts as the largest variable, which it equals."""
        excess = pull - self.spread(self.offsets(variables, pull))
        bound = self.xp.where(excess > 0, self.upper, self.lower)
        bound = self.xp.where(
            self.xp.isinf(bound), self.xp.sign(bound) * self.xp.abs(variables).max(), bound
        )
        return self.xp.sum(excess * (bound - variables))


def per_row(values: Any, n_rows: int) -> Any:
    """The sum of each row's variables. For a mask, whether it holds for any of them."""
    copies = values.reshape(-1, n_rows)
    return copies.any(axis=0) if values.dtype == bool else copies.sum(axis=0)


def per_variable(values: Any, n_variables: int) -> Any:
    """Each variable's row's value."""
    return namespace(values).tile(values, n_variables // len(values))
