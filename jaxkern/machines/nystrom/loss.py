"""The primal objective `½·penalty·‖f‖² + Σ size·loss(target − f(x))`, row by row.

The hinge and the tube are rounded to a parabola over a `width` on the losing side of each kink, as
by Chapelle (2007). That parabola is the *Huber zone*, and only rows in it have curvature. Minus the
slope of a row's loss is its dual variable in the exact machine. So the smoothed optimum meets the
exact machine's optimality conditions to within `width`, which is what `tol` means in LIBSVM.

Everything here takes NumPy or JAX arrays.
"""

from types import ModuleType
from typing import NamedTuple

from jaxtyping import Bool, Float

from jaxkern.solver.arrays import AnyArray, namespace, while_loop

# The most evaluations in a line search.
_MAX_TRIALS = 60
# Bounds a step along which the objective falls for ever, as it may with some rows left out.
_LONGEST = 1e6


class Pieces(NamedTuple):
    """Which piece of its loss each row is on. With these fixed, the problem is linear.

    Attributes:
        side: In the zone, the sign of the residual. Elsewhere, the dual variable over `size`.
    """

    zone: Bool[AnyArray, " n"]
    side: Float[AnyArray, " n"]


class RowLoss(NamedTuple):
    """The hinge, the epsilon-insensitive loss or the squared loss, in one form.

    Attributes:
        size: Each row's factor on its loss, such as `C` times its weight.
        lower, upper: The limits of each row's `share`, which is its dual variable over `size`.
        epsilon: The half-width of the tube, or zero.
        penalty: The factor on `½‖f‖²`.
    """

    target: AnyArray
    size: AnyArray
    lower: AnyArray
    upper: AnyArray
    epsilon: AnyArray
    penalty: AnyArray

    @property
    def xp(self) -> ModuleType:
        return namespace(self.target)

    @property
    def kinked(self) -> AnyArray:
        """Whether it is a hinge or a tube, and not a square."""
        return self.xp.isfinite(self.upper[0])

    def take(self, rows: AnyArray) -> "RowLoss":
        target, size, lower, upper = (part[rows] for part in self[:4])
        return RowLoss(target, size, lower, upper, self.epsilon, self.penalty)

    def excess(self, values: AnyArray) -> AnyArray:
        """The part of each residual that lies outside the tube."""
        residual = self.target - values
        return residual - self.xp.clip(residual, -self.epsilon, self.epsilon)

    def share(self, values: AnyArray, width: AnyArray) -> AnyArray:
        return self.xp.clip(self.excess(values) / width, self.lower, self.upper)

    def pieces(self, values: AnyArray, width: AnyArray) -> Pieces:
        xp, residual, share = self.xp, self.target - values, self.share(values, width)
        zone = (self.lower < share) & (share < self.upper) & (abs(residual) >= self.epsilon)
        return Pieces(zone & (self.size > 0), xp.where(zone, xp.sign(residual), share))

    def duals(self, values: AnyArray, width: AnyArray, pieces: Pieces) -> AnyArray:
        """The dual variables, with each row held to its piece."""
        excess = self.target - values - self.epsilon * pieces.side
        return self.size * self.xp.where(pieces.zone, excess / width, pieces.side)

    def moved(self, old: Pieces, new: Pieces) -> AnyArray:
        """Which rows are on another piece. Without a tube, the zone's two sides are one piece."""
        turned = (old.side != new.side) & (~old.zone | (self.epsilon > 0))
        return ((old.zone != new.zone) | turned) & (self.size > 0)

    def room(self, values: AnyArray, width: AnyArray, side: AnyArray) -> tuple[AnyArray, AnyArray]:
        """How far the value of a row outside the zone can fall, and rise, before it enters."""
        xp, residual, inf = self.xp, self.target - values, float("inf")

        def toward(sign: int, limit: AnyArray) -> AnyArray:
            edge = xp.where(side == 0, self.epsilon, -self.epsilon - width)
            ahead = (side != sign) & ((side != 0) | (limit != 0)) & (self.size > 0)
            return xp.where(ahead, edge - sign * residual, inf)

        return toward(1, self.upper), toward(-1, self.lower)

    def centring(self, values: AnyArray, width: AnyArray) -> AnyArray:
        """With an empty zone, an interval of intercepts is optimal. This shifts to its middle."""
        xp, share = self.xp, self.share(values, width)
        side = xp.round(share)
        fall, rise = (each.min() for each in self.room(values, width, side))
        slack = xp.finfo(share.dtype).eps ** 0.4
        loose = (xp.where(self.size > 0, abs(share - side), 0).max() < slack) & (fall + rise > 0)
        loose &= xp.isfinite(fall + rise)
        return (xp.where(loose, rise, 0) - xp.where(loose, fall, 0)) / 2

    def gap(self, values: AnyArray, width: AnyArray) -> AnyArray:
        """What smoothing leaves of the duality gap of the problem with kinks."""
        xp, excess = self.xp, self.excess(values)
        steepest = xp.clip(xp.sign(excess), self.lower, self.upper)
        return xp.sum(self.size * (steepest - self.share(values, width)) * excess)

    def magnitude(self, values: AnyArray, duals: AnyArray, limit: AnyArray) -> AnyArray:
        """The size of the summed loss, against which a step's gain is judged.

        A row further out than `limit` adds a constant, and must not make every gain look small.
        """
        return abs(self.xp.sum(duals * self.xp.clip(self.excess(values), -limit, limit)))

    def step_length(
        self, values: AnyArray, change: AnyArray, width: AnyArray, slope: AnyArray, ridge: AnyArray
    ) -> AnyArray:
        """The multiple of a step that minimises the objective, by a safeguarded Newton search.

        Args:
            change: What the whole step adds to the values.
            slope: The objective's derivative along the step. If not negative, the answer is 1.
            ridge: The penalty's second derivative along the step.
        """
        xp, start, weighted = self.xp, self.share(values, width), self.size * change
        curvatures = weighted * change / width

        def trial(length: AnyArray, low: AnyArray, high: AnyArray, count: AnyArray) -> tuple:
            share = self.share(values + length * change, width)
            first = slope + length * ridge - xp.sum(weighted * (share - start))
            curved = (self.lower < share) & (share < self.upper) & (share != 0)
            second = ridge + xp.sum(xp.where(curved, curvatures, 0))
            low, high = xp.where(first < 0, length, low), xp.where(first < 0, high, length)
            guess = length - first / xp.where(second > 0, second, xp.inf)
            otherwise = xp.where(high < _LONGEST, (low + high) / 2, xp.minimum(4 * low, high))
            guess = xp.where((low < guess) & (guess < high), guess, otherwise)
            return length, first, guess, low, high, count + 1

        def unfinished(carry: tuple) -> AnyArray:
            return (abs(carry[1]) > 1e-3 * abs(slope)) & (carry[-1] < _MAX_TRIALS) & (slope < 0)

        one = xp.ones((), values.dtype)
        carry = trial(one, 0 * one, _LONGEST * one, 0)
        return while_loop(xp, unfinished, lambda carry: trial(*carry[2:]), carry)[0]


def hinge(C: AnyArray, y: AnyArray, weights: AnyArray) -> RowLoss:
    xp = namespace(y)
    return RowLoss(y, C * weights, xp.minimum(y, 0), xp.maximum(y, 0), 0.0, 1.0)


def tube(C: AnyArray, epsilon: AnyArray, y: AnyArray, weights: AnyArray) -> RowLoss:
    ones = namespace(y).ones_like(y)
    return RowLoss(y, C * weights, -ones, ones, epsilon, 1.0)


def squares(alpha: AnyArray, y: AnyArray, weights: AnyArray) -> RowLoss:
    """At a width of one, this is half the objective of ridge regression."""
    endless = namespace(y).full_like(y, float("inf"))
    return RowLoss(y, weights, -endless, endless, 0.0, alpha)
