"""The scale of a regression's targets, measured so that a few wild ones cannot decide it.

Quantiles are taken over the distinct targets that have weight. A value that many rows share, such
as a code for "missing" or the zeros of a zero-inflated target, then counts once.

Everything here takes NumPy or JAX arrays.
"""

from typing import Any

from jaxkern.solver.arrays import namespace

# A target is wild beyond this many times the distance from the median that holds this share of
# them. For normal targets that is five standard deviations.
_FENCE, _BULK = 3, 0.9
_SLIPS = 0.01
# Up to this median absolute deviation of the targets, the tolerance is never looser than LIBSVM's.
_LARGEST_DEVIATION = 1000


def fence(y: Any, weights: Any) -> tuple[Any, Any]:
    """The targets' median, and the distance from it beyond which one is wild."""
    xp, (median, radius) = namespace(y), _deviation(y, weights, _BULK)
    # Of only two values, neither is wild.
    return median, xp.where(radius > 0, _FENCE * radius, xp.inf)


def winsorize(y: Any, weights: Any) -> Any:
    """`y` with its wild values pulled in to the edge of the others."""
    median, distance = fence(y, weights)
    return namespace(y).clip(y, median - distance, median + distance)


def dominant(y: Any, weights: Any) -> Any:
    """Which wild targets each hold more squared deviation than all that are not wild.

    If more than one in a hundred do, they are a part of the data and not a slip, and none counts.
    """
    median, distance = fence(y, weights)
    deviation = abs(y - median) / distance
    tame = (weights * deviation.clip(max=1) ** 2 * (deviation <= 1)).sum()
    found = (deviation > 1) & (weights**0.5 * deviation > tame**0.5)
    return found & (found.sum() <= max(1, _SLIPS * (weights > 0).sum()))


def spread(y: Any, weights: Any) -> Any:
    """The winsorized targets' mean absolute deviation, or their size if they are all the same."""
    xp, y = namespace(y), winsorize(y, weights)
    share, typical = weights / weights.sum(), y[weights.argmax()]
    # Subtracting one target first makes the spread of equal ones exactly zero.
    found = (share * abs(y - typical - (share * (y - typical)).sum())).sum()
    return xp.where(found > 0, found, xp.where(typical == 0, 1, abs(typical)))


def tolerance_unit(y: Any, weights: Any) -> Any:
    """The factor on a user's `tol`, which is one, as in LIBSVM, unless the targets are extreme.

    An absolute tolerance is met at once on tiny targets and never on huge ones. It is tightened
    only if nearly all are tiny and loosened only if half are huge, so a mixture gets LIBSVM's.
    """
    huge = _deviation(y, weights, 0.5)[1] / _LARGEST_DEVIATION
    return namespace(y).maximum(spread(y, weights).clip(max=1), huge)


def _deviation(y: Any, weights: Any, share: float) -> tuple[Any, Any]:
    """The median of the distinct targets, and the distance from it that holds a `share` of them."""
    xp = namespace(y)
    ordered = xp.sort(xp.where(weights > 0, y, y[weights.argmax()]))
    distinct = xp.concatenate([xp.ones(1, bool), ordered[1:] > ordered[:-1]])

    def quantile(values: Any, level: float) -> Any:
        position = level * (distinct.sum() - 1).astype(y.dtype)
        return xp.sort(xp.where(distinct, values, xp.inf))[position.astype(xp.int32)]

    median = quantile(ordered, 0.5)
    return median, quantile(abs(ordered - median), share)
