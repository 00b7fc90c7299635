"""The quadratic program that every exact SVM states, and its optimality conditions.

    minimise  ½ βᵀKβ − pᵀβ   subject to   lower ≤ β ≤ upper  and a fixed sum over each group.

Variable `i` belongs to row `i % n` of the kernel matrix `K`, so a row may have several. A row's
coefficient is the sum of its variables, and `outputs` is `K` times the coefficients. `neg_grad` is
the negative gradient, `p − Kβ`. At a solution it is the same number on every free variable of a
group: that group's `offset`, the Lagrange multiplier of its sum.
"""

import dataclasses
import math
from types import ModuleType
from typing import Self

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxkern.solver import shards
from jaxkern.solver.arrays import AnyArray, namespace


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Dual:
    """A problem without its kernel matrix, or a batch of them along a leading axis.

    Attributes:
        linear: `p`.
        lower, upper: The box. It may be infinite, and has no width for a row that is left out.
        totals: The sum over each group. There are none, one or two groups.
        second: With two groups, which variables are in the second.
        axis: During rounds on a mesh, the devices among which the variables are split.
    """

    linear: Float[AnyArray, "*t v"]
    lower: Float[AnyArray, "*t v"]
    upper: Float[AnyArray, "*t v"]
    totals: Float[AnyArray, "*t g"]
    second: Bool[AnyArray, "*t v"] | None = None
    axis: shards.Axis = dataclasses.field(default=None, metadata={"static": True})

    def __len__(self) -> int:
        """The number of variables."""
        return self.linear.shape[-1]

    @property
    def n_groups(self) -> int:
        return self.totals.shape[-1]

    @property
    def xp(self) -> ModuleType:
        """The library of its arrays: `jax.numpy` or `numpy`."""
        return namespace(self.linear)

    @property
    def member(self) -> Bool[AnyArray, "*t g v"]:
        """Which variables are in which group."""
        return self.by_group(self.xp.ones(self.linear.shape, bool), False)

    def by_group(self, values: AnyArray, other: AnyArray) -> AnyArray:
        """For each group, `values` on its variables and `other` on the rest."""
        if self.second is None:
            return values[..., None, :][..., : self.n_groups, :]
        member = self.xp.stack([~self.second, self.second], axis=-2)
        return self.xp.where(member, values[..., None, :], other)

    def task(self, position: int) -> Self:
        """One problem of a batch."""
        second = None if self.second is None else self.second[position]
        box = self.lower[position], self.upper[position]
        return type(self)(self.linear[position], *box, self.totals[position], second)

    def take(self, indices: Int[AnyArray, " k"]) -> Self:
        """The same constraints on some of the variables."""
        arrays = (self.linear, self.lower, self.upper, self.second)
        linear, lower, upper, second = shards.take(arrays, indices, self.axis, -1)
        return type(self)(linear, lower, upper, self.totals, second)

    def sums(self, values: AnyArray) -> Float[AnyArray, "*t g"]:
        """The sum of `values` over each group."""
        return self.by_group(values, 0).sum(axis=-1)

    def largest(self, values: Float[AnyArray, "*t v"], mask: AnyArray) -> Float[AnyArray, "*t g"]:
        """The largest of `values` in each group where `mask` holds, or minus infinity."""
        among = self.by_group(self.xp.where(mask, values, -math.inf), -math.inf)
        return shards.largest(among.max(axis=-1), self.axis)

    def spread(self, values: Float[AnyArray, "*t g"]) -> Float[AnyArray, "*t #v"]:
        """Each variable's group's value, or zero when there are no groups."""
        if self.second is None:
            return values.sum(axis=-1, keepdims=True)
        return self.xp.where(self.second, values[..., 1:], values[..., :1])

    def neg_grad(self, outputs: Float[AnyArray, "*t n"]) -> Float[AnyArray, "*t v"]:
        return self.linear - per_variable(outputs, len(self))

    def free(self, variables: Float[AnyArray, "*t v"]) -> Bool[AnyArray, "*t v"]:
        return (variables > self.lower) & (variables < self.upper)

    def interval(self, variables: AnyArray, neg_grad: AnyArray) -> tuple[AnyArray, AnyArray]:
        """The least and greatest offset that each group allows. Until solved, least > greatest."""
        return (
            self.largest(neg_grad, variables < self.upper),
            -self.largest(-neg_grad, variables > self.lower),
        )

    def violation(self, variables: AnyArray, neg_grad: AnyArray) -> Float[AnyArray, "*t"]:
        """LIBSVM's stopping measure: the largest violation of the optimality conditions."""
        if not self.n_groups:
            rising = self.xp.where(variables < self.upper, neg_grad, 0).max(axis=-1, initial=0)
            falling = self.xp.where(variables > self.lower, -neg_grad, 0).max(axis=-1, initial=0)
            rising, falling = shards.largest((rising, falling), self.axis)
            return rising + falling
        least, greatest = self.interval(variables, neg_grad)
        return (least - greatest).max(axis=-1, initial=0)

    def midpoints(self, variables: AnyArray, neg_grad: AnyArray) -> Float[AnyArray, "*t g"]:
        """The middle of each group's interval, or its finite end."""
        xp, (least, greatest) = self.xp, self.interval(variables, neg_grad)
        least = xp.where(xp.isinf(least), xp.where(xp.isinf(greatest), 0, greatest), least)
        return (least + xp.where(xp.isinf(greatest), least, greatest)) / 2

    def reduced(self, variables: AnyArray, neg_grad: AnyArray) -> Float[AnyArray, "*t v"]:
        """The reduced negative gradient: `neg_grad` less the `midpoints`."""
        return neg_grad - self.spread(self.midpoints(variables, neg_grad))

    def offset_shares(self, variables: AnyArray, neg_grad: AnyArray) -> Float[AnyArray, "*t g v"]:
        """The weights with which each group's offset averages `neg_grad`.

        As in LIBSVM, it is the mean over the free variables, or else the middle of the `interval`.
        """

        def normalised(shares: AnyArray) -> AnyArray:
            shares = shares.astype(neg_grad.dtype)
            return shares / shares.sum(axis=-1, keepdims=True).clip(1)

        free = self.by_group(self.free(variables), False)
        found = free.any(axis=-1, keepdims=True)
        if self.xp is np and found.all():
            return normalised(free)
        movable = variables < self.upper, variables > self.lower
        least, greatest = (
            normalised(self.by_group(mask, False) & (neg_grad[..., None, :] == end[..., None]))
            for end, mask in zip(self.interval(variables, neg_grad), movable, strict=True)
        )
        return self.xp.where(found, normalised(free), normalised(least + greatest))

    def offsets(self, variables: AnyArray, neg_grad: AnyArray) -> Float[AnyArray, "*t g"]:
        shares = self.offset_shares(variables, neg_grad)
        return self.xp.where(shares > 0, shares * neg_grad[..., None, :], 0).sum(axis=-1)

    def gap(self, variables: AnyArray, reduced: AnyArray) -> Float[AnyArray, "*t"]:
        """The duality gap, given `neg_grad` less the offsets.

        An infinite bound is replaced by the largest variable, which leaves the solution the same.
        """
        xp = self.xp
        bound = xp.where(reduced > 0, self.upper, self.lower)
        largest = xp.abs(variables).max(axis=-1, keepdims=True)
        bound = xp.where(xp.isinf(bound), xp.sign(bound) * largest, bound)
        return (reduced * (bound - variables)).sum(axis=-1)


def per_row(values: AnyArray, n_rows: int) -> AnyArray:
    """The sum of each row's variables. For a mask, whether it holds for any of them."""
    if values.shape[-1] == n_rows:
        return values
    grouped = values.reshape(*values.shape[:-1], -1, n_rows)
    return grouped.any(axis=-2) if values.dtype == bool else grouped.sum(axis=-2)


def per_variable(values: AnyArray, n_variables: int) -> AnyArray:
    """Each variable's row's value."""
    count = n_variables // values.shape[-1]
    return values if count == 1 else namespace(values).concatenate([values] * count, axis=-1)
