"""Projection on the feasible set, and repair of a start. The set is a box cut by hyperplanes."""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxkern.solver.arrays import AnyArray, while_loop
from jaxkern.solver.dual import Dual

# Bisection alone exhausts float64 in fewer steps.
_MAX_STEPS = 64


class Bracket(NamedTuple):
    """The search for a projection's multipliers, which lie between `low` and `high`."""

    multipliers: Float[Array, " g"]
    low: Float[Array, " g"]
    high: Float[Array, " g"]
    steps: Array

    @classmethod
    def near(cls, guess: Float[Array, " g"]) -> Self:
        far = jnp.full_like(guess, jnp.inf)
        return cls(guess, -far, far, jnp.int32(0))

    @property
    def done(self) -> Bool[Array, ""]:
        return self.steps >= _MAX_STEPS


def project(
    dual: Dual,
    point: Float[Array, " v"],
    rate: Float[Array, " v"],
    anchor: Float[Array, " v"],
    bracket: Bracket,
    steps: int | None = None,
) -> tuple[Float[Array, " v"], Bracket]:
    """The nearest point in the box with the sums of `anchor`, which must lie in the box.

    Distance is weighted by `1 / rate`, so the answer is `clip(point − rate·multiplier)`. Its sum
    is piecewise linear in the multiplier: Newton's method from a good guess usually lands in a step
    or two, and bisection keeps it inside a bracket.

    Args:
        steps: Takes exactly this many. If the search is then not `done`, another call goes on.
    """

    def at(multipliers: Array) -> Array:
        return jnp.clip(point - rate * dual.spread(multipliers), dual.lower, dual.upper)

    def step(bracket: Bracket) -> Bracket:
        multipliers, low, high, count = bracket
        clipped = at(multipliers)
        size = jnp.where(clipped == anchor, 0, jnp.abs(clipped) + jnp.abs(anchor))
        terms = clipped - anchor, jnp.where(dual.free(clipped), rate, 0), size
        excess, slope, size = jnp.stack([dual.by_group(term, 0) for term in terms]).sum(axis=2)
        low = jnp.where(excess > 0, multipliers, low)
        high = jnp.where(excess > 0, high, multipliers)
        newton = multipliers + excess / slope
        moved = jnp.where((newton >= low) & (newton <= high), newton, (low + high) / 2)
        moved = jnp.where(jnp.abs(excess) > jnp.finfo(point.dtype).eps * size, moved, multipliers)
        count = jnp.where((moved == multipliers).all(), _MAX_STEPS, count + 1)
        return Bracket(moved, low, high, count)

    if not dual.n_groups:
        return at(bracket.multipliers), bracket._replace(steps=jnp.int32(_MAX_STEPS))
    # Past these multipliers every variable lies on one side of its anchor.
    reach = 2 * jnp.abs((point - anchor) / rate).max()
    guess, low, high = (jnp.clip(part, -reach, reach) for part in bracket[:3])
    bracket = Bracket(guess, low, high, bracket.steps)
    if steps is None:
        bracket = lax.while_loop(lambda now: ~now.done, step, bracket)
    else:
        bracket = lax.fori_loop(0, steps, lambda _, now: step(now), bracket, unroll=True)
    return at(bracket.multipliers), bracket


def repair(dual: Dual, variables: Float[AnyArray, "*t v"]) -> tuple[AnyArray, Bool[AnyArray, "*t"]]:
    """A feasible point that differs from `variables` in few places, and whether there is one.

    A projection would spread a wrong sum over all variables, and make every row a support vector.
    """
    xp = dual.xp
    eps, largest = xp.finfo(variables.dtype).eps, xp.abs(variables).max(axis=-1, keepdims=True)
    snap = eps**0.8 * xp.minimum(largest, dual.upper - dual.lower)
    variables = xp.where(variables <= dual.lower + snap, dual.lower, variables)
    variables = xp.where(variables >= dual.upper - snap, dual.upper, variables)
    valid = (dual.lower <= dual.upper).all(axis=-1)
    if not dual.n_groups:
        return variables, valid

    def shortfall(variables: AnyArray) -> AnyArray:
        missing = dual.totals - dual.sums(variables)
        return xp.where(xp.abs(missing) > 8 * eps * dual.sums(xp.abs(variables)), missing, 0)

    def fill(carry: tuple) -> tuple:
        stage, variables, missing = carry[0], carry[1], dual.spread(carry[2])
        bound = xp.where(missing > 0, dual.upper, dual.lower)
        room = xp.abs(bound - variables)
        share = xp.where(dual.free(variables) | (stage > 0), xp.minimum(room, xp.abs(missing)), 0)
        before = xp.where(dual.member, dual.by_group(share, 0).cumsum(axis=-1), 0).sum(axis=-2)
        left = xp.abs(missing) - (before - share)
        move = xp.where(left > eps**0.8 * xp.abs(missing), xp.minimum(left, share), 0)
        variables = xp.where(move >= room, bound, variables + xp.sign(missing) * move)
        return stage + 1, variables, shortfall(variables)

    # Free variables go first, then any, and a last stage corrects the cumulative sum's rounding.
    _, variables, missing = while_loop(
        xp,
        lambda carry: (carry[0] < 3) & carry[2].any(),
        fill,
        (0, variables, shortfall(variables)),
    )
    return variables, valid & (xp.abs(missing) <= eps**0.5 * xp.abs(dual.totals)).all(axis=-1)
