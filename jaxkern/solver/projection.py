"""Ways onto the feasible set: a box, cut by one hyperplane per group."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxkern.solver.dual import Dual

# Bisection alone exhausts float64 in fewer steps.
_MAX_STEPS = 64


def project(
    dual: Dual,
    point: Float[Array, " v"],
    rate: Float[Array, " v"],
    anchor: Float[Array, " v"],
    guess: Float[Array, " g"],
) -> tuple[Float[Array, " v"], Float[Array, " g"]]:
    """The nearest point in the box with the sums of `anchor`, and its multipliers.

    Distance is weighted by `1 / rate`, so the answer is `clip(point − rate·multiplier)`. Its sum
    is piecewise linear in the multiplier: Newton's method from `guess` usually lands in a step or
    two, and bisection keeps it inside a bracket. `anchor` must lie in the box.
    """

    def at(multipliers: Array) -> Array:
        return jnp.clip(point - rate * dual.spread(multipliers), dual.lower, dual.upper)

    def measure(multipliers: Array) -> Array:
        clipped = at(multipliers)
        free = dual.free(clipped)
        size = jnp.where(clipped == anchor, 0, jnp.abs(clipped) + jnp.abs(anchor))
        terms = jnp.stack([clipped - anchor, jnp.where(free, rate, 0), size])
        return jnp.where(dual.member[None], terms[:, None], 0).sum(axis=2)

    def unmet(measures: Array) -> Array:
        return jnp.abs(measures[0]) > jnp.finfo(point.dtype).eps * measures[2]

    def step(carry: tuple) -> tuple:
        multipliers, measures, low, high, count = carry
        excess, slope, _ = measures
        low = jnp.where(excess > 0, multipliers, low)
        high = jnp.where(excess > 0, high, multipliers)
        newton = multipliers + excess / slope
        moved = jnp.where((newton >= low) & (newton <= high), newton, (low + high) / 2)
        moved = jnp.where(unmet(measures), moved, multipliers)
        count = jnp.where((moved == multipliers).all(), _MAX_STEPS, count + 1)
        return moved, measure(moved), low, high, count

    if not len(dual.totals):
        return at(guess), guess
    # Past these multipliers every variable lies on one side of its anchor.
    reach = 2 * jnp.abs((point - anchor) / rate).max()
    high = jnp.broadcast_to(reach, guess.shape)
    guess = jnp.clip(guess, -high, high)
    multipliers = lax.while_loop(
        lambda carry: unmet(carry[1]).any() & (carry[4] < _MAX_STEPS),
        step,
        (guess, measure(guess), -high, high, 0),
    )[0]
    return at(multipliers), multipliers


def repair(dual: Dual, variables: Float[Array, " v"]) -> tuple[Float[Array, " v"], Bool[Array, ""]]:
    """A feasible point that differs from `variables` in few places, and whether there is one.

    A projection would spread a wrong sum over all variables, and make every row a support vector.
    """
    eps = jnp.finfo(variables.dtype).eps
    dust = eps**0.8 * jnp.minimum(jnp.abs(variables).max(), dual.upper - dual.lower)
    variables = jnp.where(variables <= dual.lower + dust, dual.lower, variables)
    variables = jnp.where(variables >= dual.upper - dust, dual.upper, variables)
    valid = (dual.lower <= dual.upper).all()
    if not len(dual.totals):
        return variables, valid

    def shortfall(variables: Array) -> Array:
        missing = dual.totals - dual.sums(variables)
        return jnp.where(jnp.abs(missing) > 8 * eps * dual.sums(jnp.abs(variables)), missing, 0)

    def fill(stage: Array, variables: Array) -> Array:
        missing = dual.spread(shortfall(variables))
        bound = jnp.where(missing > 0, dual.upper, dual.lower)
        room = jnp.abs(bound - variables)
        share = jnp.where(dual.free(variables) | (stage > 0), room.clip(max=jnp.abs(missing)), 0)
        before = jnp.where(dual.member, share[None, :], 0).cumsum(axis=1)
        left = jnp.abs(missing) - (jnp.where(dual.member, before, 0).sum(axis=0) - share)
        move = jnp.where(left > eps**0.8 * jnp.abs(missing), jnp.minimum(left, share), 0)
        return jnp.where(move >= room, bound, variables + jnp.sign(missing) * move)

    # Free variables go first, then any, and a last stage mends the running sum's rounding.
    variables = lax.fori_loop(0, 3, fill, variables)
    return variables, valid & (
        jnp.abs(shortfall(variables)) <= eps**0.5 * jnp.abs(dual.totals)
    ).all()
