"""Robust scales of the targets, a rule for outliers, and stratified samples.

In the quantiles, the count of each distinct value is capped at the mean count. So a code for
"missing", or the zeros of a zero-inflated target, count about once, while ratings count fully.

All but `squared_deviations` and `dominant` take JAX arrays as well as NumPy's.
"""

import numpy as np

from jaxkern.solver.arrays import AnyArray, namespace

# A target is an outlier if it lies farther from the median than _FENCE times the distance that
# holds a share _BULK of them. For normal targets that is five standard deviations.
_FENCE, _BULK = 3, 0.9
# Up to this median absolute deviation of the targets, the tolerance is never looser than LIBSVM's.
_LARGEST_DEVIATION = 1000
# A subsample takes this many rows of every class before it takes more of any.
_RARE = 25
# How many of the farthest targets go into Hill's estimate of the tail index.
_TAIL = 11


def fence(y: AnyArray, weights: AnyArray) -> tuple[AnyArray, AnyArray]:
    """The targets' median, and the distance from it beyond which one is outlying."""
    median, (radius,) = _deviations(y, weights, _BULK)
    return median, _fence_distance(radius)


def is_outlier(y: AnyArray, weights: AnyArray) -> AnyArray:
    """Which targets lie beyond the `fence`."""
    median, distance = fence(y, weights)
    return abs(y - median) > distance


def winsorize(y: AnyArray, weights: AnyArray) -> AnyArray:
    """`y` with its outliers clipped to the `fence`."""
    median, distance = fence(y, weights)
    return namespace(y).clip(y, median - distance, median + distance)


def squared_deviations(y: np.ndarray, weights: np.ndarray) -> tuple[float, float]:
    """The weighted sum of squares about the median: of the inliers, and of the outliers."""
    median, distance = fence(y, weights)
    outlying, squares = abs(y - median) > distance, _squares(y - median, weights)
    return squares[~outlying].sum(), squares[outlying].sum()


def dominant(y: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Marks a lone outlier that holds more squared deviation than all other targets together.

    The end of a heavy tail may do that too, so it must also lie far beyond the next farthest:
    farther than a Pareto tail's end in 99 samples of 100, by Hill's estimate of its index. Among
    a handful of `n` targets, a ratio above `r` has a chance of about `r^(2 − n)`. That must be
    under one in 1,000.
    """
    median, distance = fence(y, weights)
    outlying, squares = abs(y - median) > distance, _squares(y - median, weights)
    distances = np.where(weights > 0, abs(y - median), 0)
    farthest = np.arange(len(y)) == distances.argmax()
    tail = np.log(np.unique(distances[~farthest & (distances > 0)])[-_TAIL:])
    spacing = np.log(100) * np.mean(tail[1:] - tail[0]) if len(tail) == _TAIL else 0
    by_chance = 1000 ** (1 / max(int(np.count_nonzero(weights)) - 2, 1))
    ratio = max(_FENCE, float(np.exp(spacing)), by_chance)
    apart = distances / ratio > distances[~farthest].max(initial=0)
    return farthest & apart & outlying & (squares > squares[~farthest].sum())


def spread(y: AnyArray, weights: AnyArray) -> AnyArray:
    """The winsorized targets' mean absolute deviation, or their size if they are all the same."""
    return _mean_deviation(winsorize(y, weights), weights)


def tolerance_unit(y: AnyArray, weights: AnyArray) -> AnyArray:
    """The factor on a user's `tol`, which is one, as in LIBSVM, unless the targets are extreme.

    An absolute tolerance is met at once on tiny targets and never on huge ones. It is tightened
    only if nearly all are tiny and loosened only if half are huge, so a mixture gets LIBSVM's.
    """
    xp, (median, (radius, half)) = namespace(y), _deviations(y, weights, _BULK, 0.5)
    distance = _fence_distance(radius)
    typical = _mean_deviation(xp.clip(y, median - distance, median + distance), weights)
    return xp.maximum(typical.clip(max=1), half / _LARGEST_DEVIATION)


def subsample(y: AnyArray, size: int, classifies: bool, usable: AnyArray | None = None) -> AnyArray:
    """The sorted positions of a stratified sample, in which rare classes are kept.

    Rows that are not `usable` count as absent, unless there are too few others.
    """
    xp, count = namespace(y), len(y)
    if size >= count:
        return xp.arange(count)
    lots = xp.asarray(np.random.default_rng(0).integers(2**31, size=count))
    if usable is not None:
        y, count = xp.where(usable, y, np.inf), xp.maximum(usable.sum(), size)
        lots = lots[usable.cumsum() - 1]
    shuffled = xp.argsort(lots, stable=True)
    order = shuffled[xp.argsort(y[shuffled], stable=True)]
    if not classifies:
        # Even strides could fall in step with the folds, and fill each from one range of `y`.
        steps, draws = np.arange(size + 1), np.random.default_rng(1).integers(2**31, size=size)
        edges = steps * (count // size) + steps * (count % size) // size
        return xp.sort(order[edges[:-1] + draws % xp.diff(edges)])
    first, end = (
        xp.searchsorted(y[order], y[order], side).astype(float) for side in ("left", "right")
    )
    rank = xp.arange(len(y), dtype=first.dtype) - first
    priority = xp.where(rank < _RARE, rank - _RARE, (rank + 0.5) / (end - first))
    priority = priority if usable is None else xp.where(usable[order], priority, np.inf)
    return xp.sort(order[xp.argsort(priority, stable=True)[:size]])


def _fence_distance(radius: AnyArray) -> AnyArray:
    # A radius of zero means at most two distinct values, of which neither is an outlier.
    return namespace(radius).where(radius > 0, _FENCE * radius, np.inf)


def _squares(deviations: AnyArray, weights: AnyArray) -> AnyArray:
    """Weighted squares, which do not overflow."""
    return weights * abs(deviations).clip(max=1e150) ** 2


def _mean_deviation(y: AnyArray, weights: AnyArray) -> AnyArray:
    xp, share, typical = namespace(y), weights / weights.sum(), y[weights.argmax()]
    # Subtracting one target first makes the spread of equal ones exactly zero.
    found = (share * abs(y - typical - (share * (y - typical)).sum())).sum()
    return xp.where(found > 0, found, xp.where(typical == 0, 1, abs(typical)))


def _deviations(y: AnyArray, weights: AnyArray, *shares: float) -> tuple[AnyArray, list[AnyArray]]:
    """The median of the targets, and the distances from it that hold these `shares` of them."""
    xp, real = namespace(y), weights > 0
    ordered = xp.sort(xp.where(real, y, xp.inf))
    ends = xp.searchsorted(ordered, ordered, side="right")
    # The last row of each value stands for all of them.
    last = (ends == xp.arange(1, len(y) + 1, dtype=ends.dtype)) & (ordered < xp.inf)
    counts = (ends - xp.searchsorted(ordered, ordered)).astype(y.dtype)
    average = real.sum(dtype=y.dtype) / xp.maximum(last.sum(dtype=y.dtype), 1)
    mass = xp.where(last, xp.minimum(counts, average), 0)

    def quantiles(values: AnyArray, *levels: float) -> list[AnyArray]:
        order = xp.argsort(xp.where(last, values, xp.inf))
        # A quantile is never the farthest value, however many rows share that.
        below, most = xp.cumsum(mass[order]), xp.maximum(last.sum() - 2, 0)
        return [values[order[xp.minimum((below < q * mass.sum()).sum(), most)]] for q in levels]

    (median,) = quantiles(ordered, 0.5)
    return median, quantiles(abs(xp.where(last, ordered, median) - median), *shares)
