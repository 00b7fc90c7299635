"""Ways onto the feasible set: a box, cut by one hyperplane per group."""

from jaxtyping import Array, Bool, Float

from jaxkern.solver.arrays import while_loop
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
    xp = dual.xp

    def at(multipliers: Array) -> Array:
        return xp.clip(point - rate * dual.spread(multipliers), dual.lower, dual.upper)

    def measure(multipliers: Array) -> Array:
        clipped = at(multipliers)
        free = dual.free(clipped)
        size = xp.where(clipped == anchor, 0, xp.abs(clipped) + xp.abs(anchor))
        terms = xp.stack([clipped - anchor, xp.where(free, rate, 0), size])
        return xp.where(dual.member[None], terms[:, None], 0).sum(axis=2)

    def unmet(measures: Array) -> Array:
        return xp.abs(measures[0]) > xp.finfo(point.dtype).eps * measures[2]

    def step(carry: tuple) -> tuple:
        multipliers, measures, low, high, count = carry
        excess, slope, _ = measures
        low = xp.where(excess > 0, multipliers, low)
        high = xp.where(excess > 0, high, multipliers)
        newton = multipliers + excess / slope
        moved = xp.where((newton >= low) & (newton <= high), newton, (low + high) / 2)
        moved = xp.where(unmet(measures), moved, multipliers)
        count = xp.where((moved == multipliers).all(), _MAX_STEPS, count + 1)
        return moved, measure(moved), low, high, count

    if not len(dual.totals):
        return at(guess), guess
    # Past these multipliers every variable lies on one side of its anchor.
    reach = 2 * xp.abs((point - anchor) / rate).max()
    high = xp.broadcast_to(reach, guess.shape)
    guess = xp.clip(guess, -high, high)
    multipliers = while_loop(
        xp,
        lambda carry: unmet(carry[1]).any() & (carry[4] < _MAX_STEPS),
        step,
        (guess, measure(guess), -high, high, 0),
    )[0]
    return at(multipliers), multipliers


def repair(dual: Dual, variables: Float[Array, " v"]) -> tuple[Float[Array, " v"], Bool[Array, ""]]:
    """A feasible point that differs from `variables` in few places, and whether there is one.

    A projection would spread a wrong sum over all variables, and make every row a support vector.
    """
    xp = dual.xp
    eps = xp.finfo(variables.dtype).eps
    dust = eps**0.8 * xp.minimum(xp.abs(variables).max(), dual.upper - dual.lower)
    variables = xp.where(variables <= dual.lower + dust, dual.lower, variables)
    variables = xp.where(variables >= dual.upper - dust, dual.upper, variables)
    valid = (dual.lower <= dual.upper).all()
    if not len(dual.totals):
        return variables, valid

    def shortfall(variables: Array) -> Array:
        missing = dual.totals - dual.sums(variables)
        return xp.where(xp.abs(missing) > 8 * eps * dual.sums(xp.abs(variables)), missing, 0)

    def fill(carry: tuple) -> tuple:
        stage, variables = carry
        missing = dual.spread(shortfall(variables))
        bound = xp.where(missing > 0, dual.upper, dual.lower)
        room = xp.abs(bound - variables)
        share = xp.where(dual.free(variables) | (stage > 0), room.clip(max=xp.abs(missing)), 0)
        before = xp.where(dual.member, share[None, :], 0).cumsum(axis=1)
        left = xp.abs(missing) - (xp.where(dual.member, before, 0).sum(axis=0) - share)
        move = xp.where(left > eps**0.8 * xp.abs(missing), xp.minimum(left, share), 0)
        return stage + 1, xp.where(move >= room, bound, variables + xp.sign(missing) * move)

    # Free variables go first, then any, and a last stage mends the running sum's rounding.
    _, variables = while_loop(
        xp, lambda carry: (carry[0] < 3) & shortfall(carry[1]).any(), fill, (0, variables)
    )
    return variables, valid & (xp.abs(shortfall(variables)) <= eps**0.5 * xp.abs(dual.totals)).all()
