"""The features of a `TableKernel` for a table: its knots, steps and compared columns."""

from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float, Int

from jaxkern.auto.jumps import find_jumps
from jaxkern.kernels.catalogue.table import features
from jaxkern.kernels.catalogue.tabular import BINS, quantile_knots
from jaxkern.runtime.arrays import pad

# Wide tables get fewer ramps for each column, so that they have about this many in all.
_MOST_RAMPS = 384
# A column of more categories than this gets no indicator for each. Its codes are compared.
_MOST_INDICATORS = 32
# Numeric columns, steps and a table's width are padded to multiples of these, so that folds and
# similar tables share their programs.
_NUMBERS, _STEPS, _WIDTH = 8, 32, 16
# Standardised values are compressed by arcsinh beyond about this.
_LINEAR_UP_TO = 3
# The rows from which means and deviations are taken.
_SAMPLE = 4096
# The least width of a step, as a share of the distance between two knots, that float32 resolves.
_NARROWEST = 1e-5


class Basis(NamedTuple):
    """The first five fields are those of `TableKernel`.

    Attributes:
        rises: The warp that standardises each column.
        heights: Those at which a column's features together vary as much as that warp does.
    """

    numbers: Int[np.ndarray, " p"]
    knots: Float[np.ndarray, "b+1 p"]
    steps: Float[np.ndarray, "3 q"]
    codes: Int[np.ndarray, " h"]
    means: Float[np.ndarray, " e"]
    rises: Float[np.ndarray, "b p"]
    heights: Float[np.ndarray, " e"]

    @classmethod
    def of(
        cls,
        X: Float[np.ndarray, "n d"],
        y: np.ndarray,
        classifies: bool,
        categorical: tuple[int, ...],
        counts: Float[np.ndarray, " n"],
    ) -> Self:
        """That of some rows of so many observations.

        Each class has an equal say in the knots, so a rare one gets ramps where its rows lie.
        """
        numeric = np.delete(X[:_SAMPLE], categorical, axis=1)
        many = max(sum(len(np.unique(column)) > 2 for column in numeric.T), 1)
        # Each column has three ramps at least, unless the columns are very many.
        bins = int(np.clip(_MOST_RAMPS // many, min(3, 1 + 1024 // many), BINS))
        balanced = 1 / np.bincount(y)[y] if classifies else None
        numbers, knots, codes = [], [], []
        # Each step's column, start, end and height.
        steps: list[tuple[float, ...]] = []
        for j, own in enumerate(quantile_knots(X, bins, categorical, balanced)):
            if j in categorical:
                values, which = np.unique(X[:, j], return_inverse=True)
                recurring = values[np.bincount(which, np.maximum(counts, 1)) > 1]
                if len(recurring) > _MOST_INDICATORS:
                    codes.append(j)
                elif len(values) > 1:
                    steps += [(j, value, value, 1) for value in recurring]
            elif np.isin(X[:, j], own[[0, -1]]).all():
                steps += [(j, own[0], own[-1], 2**0.5)] * (len(own) > 1)
            else:
                numbers.append(j)
                knots.append(own)
        jumps = find_jumps(X, y, classifies, dict(zip(numbers, knots, strict=True)))
        steps += [(*jump, 1) for jump in jumps]
        # The guard against outlying ends may have added two knots.
        size, count = max([bins + 1, *map(len, knots)]), _padded(len(numbers), _NUMBERS)
        filled = np.array([pad(own, size, own[-1]) for own in knots]).reshape(-1, size)
        columns, filled = pad(np.array(numbers, np.int32), count), pad(filled, count).T
        table = pad(np.array(steps, float).reshape(-1, 4), _padded(len(steps), _STEPS)).T

        sample = X[:: 1 + len(X) // _SAMPLE]
        # In units of each column's range, squares neither overflow nor vanish.
        ranges = np.where(filled[-1] > filled[0], filled[-1] - filled[0], 1)
        values = (sample[:, columns].clip(filled[0], filled[-1]) - filled[0]) / ranges
        deviations = np.maximum(values.std(axis=0), len(X) ** -0.5)
        scores = ((filled - filled[0]) / ranges - np.median(values, axis=0)) / deviations
        rises = np.diff(_LINEAR_UP_TO * np.arcsinh(scores / _LINEAR_UP_TO), axis=0)
        heights = (rises > 0) * np.sqrt(3 / np.count_nonzero(rises, axis=0).clip(1))
        means = features(sample, columns, filled, table[:3]).mean(axis=0)
        heights = np.append(heights, table[3])
        return cls(columns, filled, table[:3], np.array(codes, np.int32), means, rises, heights)

    def for_float32(self, X: Float[np.ndarray, "n d"]) -> tuple[Self, Float[np.ndarray, "n w"]]:
        """A basis and padded rows with the same features, whatever the columns' units and skew.

        A number becomes its position among its column's knots.
        """
        rows = np.zeros((len(X), _padded(X.shape[1], _WIDTH)), np.float32)
        steps, knots = self.steps.copy(), np.zeros(self.knots.shape)
        scales = {int(j): np.array([low, high]) for j, low, high in self.steps.T if low < high}
        for place in np.flatnonzero(self.rises.any(axis=0)):
            own, knots[:, place] = np.unique(self.knots[:, place], return_inverse=True)
            scales[self.numbers[place]] = own
        for j in {*self.steps[0, self.heights[self.rises.size :] > 0].astype(int), *self.codes}:
            if j not in scales:
                rows[:, j] = X[:, j]
        for j, own in scales.items():
            rows[:, j], on_it = np.interp(X[:, j], own, range(len(own))), steps[0] == j
            steps[1:, on_it] = np.interp(steps[1:, on_it], own, range(len(own)))
        # A ramp whose ends were rounded to one number would be read as an indicator.
        rising = self.steps[1] < self.steps[2]
        steps[2, rising] = np.maximum(steps[2], steps[1] + _NARROWEST)[rising]
        return self._replace(knots=knots, steps=steps), rows


def _padded(count: int, step: int) -> int:
    return max(1, -(-count // step)) * step
