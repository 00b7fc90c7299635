"""Starts for the periods and frequencies that a user left out, from the seasons in the data.

The loss has a narrow minimum for every cycle gained or lost across the data, so descent cannot find
a period from afar.
"""

from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jaxkern.kernels.base import Kernel, Mapped, columns_read
from jaxkern.kernels.catalogue.featurewise import Periodic
from jaxkern.kernels.catalogue.spectral import SpectralMixture
from jaxkern.kernels.coordinates import is_tuned
from jaxkern.kernels.initialize import inputs
from jaxkern.kernels.parameters import describe, full_names, substitute
from jaxkern.kernels.sparse_rows import SparseRows
from jaxkern.machines.machine import Machine
from jaxkern.machines.problems import TrainingSet
from jaxkern.tuning.periodogram import MOST_SEASONS, Season, find_seasons

# A period that was given claims a season within this share of it, since it may be a rough guess.
_ROUGH = 0.1


class SeasonalStart(NamedTuple):
    """A kernel with its seasons, and the cycles across the data of each parameter that got one."""

    kernel: Kernel
    cycles: dict[str, float]


def seasonal_start(
    kernel: Kernel, machine: Machine, data: TrainingSet, unset: Collection[str]
) -> SeasonalStart:
    """A complete `kernel`, with the periods and frequencies in `unset` set from the `data`.

    Each `Periodic` takes the strongest season that no other has. Without one it keeps its value.
    """
    known = describe(kernel)
    wanted = {name for name in unset if name in known and is_tuned(known[name])}
    if not (wanted and has_periods(kernel)):
        return SeasonalStart(kernel, {})
    X, y, weights = (np.asarray(part)[data.weights > 0] for part in data)
    data = TrainingSet(X[:, columns_read(kernel, X.shape[1])], y, weights)
    walked = zip(kernel.walk(), full_names(kernel), _inputs_of_each(kernel, X), strict=True)
    nodes = [each for each in walked if each[2] is not None]
    periodic = [(names["period"], T) for node, names, T in nodes if isinstance(node, Periodic)]
    taken = [(known[name].value, T) for name, T in periodic if name not in wanted]
    values, cycles = dict[str, Any](), dict[str, float]()

    def unclaimed(T: np.ndarray, most: int) -> list[Season]:
        return [
            season
            for season in find_seasons(T, data, machine.classifies, max(most, MOST_SEASONS))
            if not any(
                abs(period * season.frequency - 1) < _ROUGH
                and (other == T[:, [season.column]]).all(axis=0).any()
                for period, other in taken
            )
        ]

    for name, T in periodic:
        for season in unclaimed(T, len(periodic)) if name in wanted - values.keys() else []:
            if known[name].domain.contains(np.array(period := 1 / season.frequency)):
                values[name], cycles[name] = period, np.ptp(T[:, season.column]) / period
                taken.append((period, T))
                break
    for node, names, T in nodes:
        if isinstance(node, SpectralMixture) and (name := names["frequencies"]) in wanted:
            seasons = unclaimed(T, len(node.weights))
            if seasons:
                own = _mixture(node, seasons, T, _trend_share(T, y, machine))
                values |= {names[key]: own[key] for key in own if names[key] in wanted}
                cycles[name] = np.abs(own["frequencies"] * np.ptp(T, axis=0)).max()
    inside = {
        n: np.clip(v, known[n].domain.lower, known[n].domain.upper) for n, v in values.items()
    }
    return SeasonalStart(substitute(kernel, inside), cycles)


def has_periods(kernel: Kernel) -> bool:
    """Whether it has a period or a frequency."""
    return any(isinstance(node, Periodic | SpectralMixture) for node in kernel.walk())


def _inputs_of_each(kernel: Kernel, X: np.ndarray | None) -> Iterator[Any]:
    """The rows that each kernel in `kernel.walk()` is given, or None inside sparse rows."""
    yield X
    if X is not None and isinstance(kernel, Mapped | SparseRows):
        X = inputs(kernel, X) if isinstance(kernel, Mapped) else None
    for part in kernel.parts:
        yield from _inputs_of_each(part, X)


def _mixture(
    kernel: SpectralMixture, seasons: list[Season], T: Float[np.ndarray, "n d"], trend: float
) -> dict[str, Float[np.ndarray, "q d"]]:
    """Frequencies and lengths that put the last components on the strongest harmonics.

    The first is the slowest. It is left for the trend, if that outweighs the weakest harmonic.
    """
    shape = len(kernel.weights), T.shape[1]
    frequencies, sigma = (np.array(each, float) for each in kernel.components(shape[1]))
    waves = [
        (variance, season.column, (k + 1) * season.frequency)
        for season in seasons
        for k, variance in enumerate(season.variances)
    ]
    waves = sorted(waves, reverse=True)[: shape[0]]
    if 1 < len(waves) == shape[0] and trend > waves[-1][0]:
        waves.pop()
    for q, (_, column, frequency) in enumerate(waves, shape[0] - len(waves)):
        frequencies[q] = frequency * (np.arange(shape[1]) == column)
        # A wave that was found over all the times keeps its phase for that long.
        sigma[q, column] = np.ptp(T[:, column])
    return {"frequencies": frequencies, "sigma": sigma}


def _trend_share(T: Float[np.ndarray, "n d"], y: np.ndarray, machine: Machine) -> float:
    """A linear trend's share of the variance. Without an intercept, the mean is part of it."""
    A = T - T.mean(axis=0)
    fitted = A @ np.linalg.lstsq(A, y - y.mean(), rcond=None)[0]
    return float((fitted.var() + (not machine.intercept) * y.mean() ** 2) / y.var())
