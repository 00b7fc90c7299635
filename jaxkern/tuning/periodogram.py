"""The seasons of a target along one column, by a periodogram and harmonic regression.

Peaks of the periodogram propose periods. Each is judged by the BIC of a regression on its
harmonics, a spline trend and other columns, with AR(1) errors, so that neither a curved trend nor
a random walk passes for a season. The best joins the regression, and the residuals are searched
again (prewhitening).
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.linalg
from jaxtyping import Float
from numpy.lib.stride_tricks import sliding_window_view

from jaxkern.machines.problems import TrainingSet

# The most seasons in a column that are usually worth a term, such as a day, a week and a year.
MOST_SEASONS = 3
# The fewest distinct times that are searched, and the most that enter the regressions.
_FEWEST_TIMES, _MOST_TIMES = 16, 4096
# The most other columns in the regression, and the most classes that are its targets.
_COVARIATES, _CLASSES = 8, 4
# The numbers of cubic pieces in a trend, and of harmonics in a season, among which BIC chooses.
# No pieces stand for a straight line.
_PIECES, _HARMONICS = (0, 1, 2, 4, 8, 16, 32), (1, 2, 3, 4, 6, 9, 14)
# A peak may be any harmonic of its season up to this one.
_HIGHEST_PEAK = 4
# The fewest cycles in the times, and the most that a periodogram covers.
_FEWEST_CYCLES, _MOST_CYCLES = 1.75, 2**17
# The periodogram's frequencies per peak width, and its cells per shortest period.
_OVERSAMPLING = 4
# The chance that white noise gives a peak that is worth judging.
_FALSE_ALARM = 0.01
# Residuals below this share of the target's variance are the spline's own error, or rounding.
_FLOOR = 1e-7


class Season(NamedTuple):
    """A pattern that repeats along a column.

    Attributes:
        frequency: In cycles per unit of the column.
        variances: The share of the target's variance in each harmonic, from the fundamental on.
    """

    column: int
    frequency: float
    variances: Float[np.ndarray, " h"]


class _Wave(NamedTuple):
    """A season in the regression, with its frequency in cycles across all the times."""

    cycles: float
    harmonics: int = 1


def find_seasons(
    times: Float[np.ndarray, "n e"], data: TrainingSet, classifies: bool, most: int = MOST_SEASONS
) -> list[Season]:
    """The significant seasons, up to `most` in each column of `times`, the strongest first.

    Linear effects of the columns of `data.X` are allowed for.
    """
    real = data.weights > 0
    X, y, weights = (np.asarray(part)[real] for part in data)
    if classifies:
        labels, counts = np.unique(y, return_counts=True)
        y = y[:, None] == labels[np.argsort(-counts, kind="stable")[:-1][:_CLASSES]]
    Y, X, found = _standardised(y.reshape(len(y), -1)), _standardised(X), []
    X = X[:, np.argsort(-np.abs(Y.T @ X).sum(axis=0), kind="stable")[:_COVARIATES]]
    for column, t in enumerate(times[real].T):
        if Y.any() and np.isfinite(t).all() and len(np.unique(t)) >= _FEWEST_TIMES:
            series, waves = _Series(t, Y, X, weights), list[_Wave]()
            while len(waves) < most and (wave := series.next_wave(waves, times.shape[1])):
                waves.append(wave)
            pairs = zip(waves, series.variances(waves), strict=True)
            found += [Season(column, wave.cycles / series.span, each) for wave, each in pairs]
    return sorted(found, key=lambda season: -season.variances.sum())


def _standardised(A: np.ndarray) -> Float[np.ndarray, "n k"]:
    A = np.nan_to_num(A.astype(float))
    A = A - A[0]
    A /= np.where(A.any(axis=0), np.abs(A).max(axis=0), 1)
    return (A - A.mean(axis=0)) / np.where(A.any(axis=0), A.std(axis=0), 1)


def _despiked(Y: Float[np.ndarray, "n k"]) -> Float[np.ndarray, "n k"]:
    """A Hampel filter: clip the targets to within a few large steps of their running median."""
    windows = sliding_window_view(np.pad(Y, [(2, 2), (0, 0)], "edge"), 5, axis=0)
    median, step = np.median(windows, axis=-1), np.quantile(abs(np.diff(Y, axis=0)), 0.95, axis=0)
    limit = np.where(step > 0, 3 * step, np.inf)
    return Y.clip(median - limit, median + limit)


class _Series:
    """The mean targets at each distinct time, in order, with the times scaled to [0, 1].

    The targets `Y` and all regressors are multiplied by `root`, the root of each time's weight.
    """

    def __init__(self, t: np.ndarray, Y: np.ndarray, X: np.ndarray, weights: np.ndarray) -> None:
        t, same = np.unique(t, return_inverse=True)
        self.span, total = float(t[-1] - t[0]), np.bincount(same, weights)
        # The Nyquist frequency of the usual step. Far outliers must not make the grid huge.
        nyquist = self.span / np.median(np.diff(t)) / 2
        self.highest = min(nyquist, 16 * len(t), _MOST_CYCLES)
        # Cycles count only where there are times: not in long tails, nor in wide gaps.
        bulk = 2 * np.ptp(np.quantile(t, [0.25, 0.75]))
        covered = np.diff(t).clip(max=self.span / _FEWEST_TIMES).sum()
        self.lowest = _FEWEST_CYCLES * self.span / min(bulk, covered)
        # A random sample, unlike every k-th time, has no aliases.
        kept = np.sort(np.random.default_rng(0).permutation(len(t))[:_MOST_TIMES])
        self.t, share = (t[kept] - t[0]) / self.span, total[kept] / total[kept].sum()
        # Kish's effective sample size.
        self.root, self.count = np.sqrt(share)[:, None], 1 / (share @ share)
        Y, X = (
            np.array([np.bincount(same, weights * a) / total for a in A.T]).T[kept] for A in (Y, X)
        )
        Y, X = _despiked(Y), self.root * X[:, : len(kept) // _FEWEST_TIMES - 1]
        Y = self.root * (Y - share @ Y)
        self.Y = Y / (np.linalg.norm(Y, axis=0) + np.finfo(float).eps)
        self.pieces = [count for count in _PIECES if 6 * count <= len(kept)]
        self.trends = [_orthonormal(np.hstack([self._spline(count), X])) for count in self.pieces]

    def next_wave(self, known: list[_Wave], n_columns: int) -> _Wave | None:
        """The season that lowers the BIC most, if that pays for the search over frequencies."""
        # Bonferroni's correction, for all the independent frequencies of all columns.
        threshold = np.log(max(self.highest, 1) * n_columns / _FALSE_ALARM)
        if not (peaks := self._peaks(known, threshold)):
            return None
        without = self._bic(known)[0]
        waves = [self._with_harmonics(known, self._refined(known, peak)) for peak in peaks]
        # Waves less than a cycle apart cannot be resolved.
        waves = [w for w in waves if all(abs(w.cycles - other.cycles) > 1 for other in known)]
        waves = [wave for wave in waves if wave.cycles >= self.lowest]
        judged = sorted(((*self._bic([*known, w]), w) for w in waves), key=lambda each: each[0])
        for bic, trend, wave in judged:
            # The threshold takes the place of BIC's charge for the fundamental's two coefficients.
            bar = min(self._bic(known, [trend])[0] - threshold, without) + np.log(self.count)
            if bic < bar and self._recurs(trend, known, wave):
                return wave
        return None

    def variances(self, waves: list[_Wave]) -> list[np.ndarray]:
        """Those of each wave's harmonics."""
        if not waves:
            return []
        residuals, coef = self._fit(self._bic(waves)[1], waves)
        parts = np.sum(coef**2, axis=1) * np.sum(self._sinusoids(waves) ** 2, axis=0)
        ends = np.cumsum([wave.harmonics for wave in waves])
        return np.split(parts.reshape(2, -1).sum(axis=0) / residuals.shape[1], ends[:-1])

    def _recurs(self, trend: np.ndarray, known: list[_Wave], wave: _Wave) -> bool:
        """Whether each third of the times has a quarter of the wave's amplitude, unlike a bump."""
        before, after = (self._fit(trend, waves)[0] for waves in (known, [*known, wave]))
        thirds = zip(np.array_split(before, 3), np.array_split(before - after, 3), strict=True)
        return all(np.vdot(seen, fitted) > np.vdot(fitted, fitted) / 4 for seen, fitted in thirds)

    def _peaks(self, known: list[_Wave], threshold: float) -> list[_Wave]:
        """The highest peak in each octave, if white noise would not reach it.

        Red noise is strongest at low frequencies, so the highest of all need not be a season.
        """
        # Searches without a period do not wait for this import.
        from scipy.fft import next_fast_len
        from scipy.signal import periodogram

        # Binning uneven times on a fine grid lets an FFT do what takes Lomb-Scargle n² time.
        cells = next_fast_len(int(_OVERSAMPLING * self.highest) + 1, real=True)
        where, peaks = np.rint(self.t * cells).astype(int), []
        # A flexible trend would absorb a slow season, and a stiff one's misfit hide a fast one. So
        # a line serves up to a few cycles, a cubic up to a few dozen, and a fine spline for all.
        for trend, high in zip(self.trends[:2] + self.trends[-1:], (4, 32, np.inf), strict=True):
            weighted = self.root * self._fit(trend, known)[0]
            grid = np.array([np.bincount(where, each, cells + 1) for each in weighted.T])
            cycles, power = periodogram(grid, cells, nfft=_OVERSAMPLING * cells, detrend=False)
            # In units of its mean under white noise, whatever the variance of each row.
            noise = np.sum(weighted**2, axis=0) + _FLOOR / self.count
            power = (power * cells * (cells + 1) / 2 / noise[:, None]).max(axis=0)
            inside = (cycles >= self.lowest) & (cycles <= min(high, self.highest + 0.25))
            # Few times cannot reach the threshold, since no power exceeds half their number.
            least = self.count / 2 * -np.expm1(-2 * threshold / self.count)
            tall = np.flatnonzero(inside & (power > least))
            tall = tall[np.argsort(-power[tall], kind="stable")]
            first = np.unique(np.log2(cycles[tall]).astype(int), return_index=True)[1]
            peaks += cycles[tall[first]].tolist()
        return [_Wave(cycles) for cycles in sorted(set(peaks))]

    def _with_harmonics(self, known: list[_Wave], peak: _Wave) -> _Wave:
        """The best of the seasons that have this peak among their harmonics."""
        rivals = [
            _Wave(peak.cycles / k, harmonics)
            for k in range(1, _HIGHEST_PEAK + 1)
            for harmonics in _HARMONICS
            if k <= harmonics <= k * (self.highest + 0.5) / peak.cycles
            and peak.cycles / k >= self.lowest
        ]
        trend = self._bic([*known, peak])[1]

        def cost(wave: _Wave) -> float:
            # A multiple of the period fits whatever the period does, so it needs strong evidence.
            multiple = wave.cycles < peak.cycles
            return self._bic([*known, wave], [trend])[0] - multiple * np.log(_FALSE_ALARM)

        wave = min([peak, *rivals], key=cost)
        return wave if wave == peak else self._refined(known, wave)

    def _refined(self, known: list[_Wave], wave: _Wave) -> _Wave:
        """`wave` at the least-squares frequency within its peak."""
        from scipy.optimize import minimize_scalar

        trend, reach = self._bic([*known, wave])[1], 0.5 / wave.harmonics

        def misfit(shift: float) -> float:
            moved = wave._replace(cycles=wave.cycles + shift)
            return np.log(np.sum(self._fit(trend, [*known, moved])[0] ** 2, 0) + _FLOOR).sum()

        shift = minimize_scalar(misfit, bounds=(-reach, reach), options={"xatol": 1e-4}).x
        return wave._replace(cycles=wave.cycles + float(shift))

    def _bic(
        self, waves: list[_Wave], trends: Sequence[np.ndarray] = ()
    ) -> tuple[float, np.ndarray]:
        """The least BIC in nats over the trends, and the trend that has it."""

        def bic(trend: np.ndarray) -> float:
            residuals, coef = self._fit(trend, waves)
            now, last = residuals[1:], residuals[:-1]
            rho = (np.sum(now * last, axis=0) / (np.sum(last**2, axis=0) + _FLOOR)).clip(0, 1)
            innovations = np.sum((now - rho * last) ** 2, axis=0)
            size = trend.shape[1] + len(coef)
            # As in AICc, the penalty grows as the regression nears one coefficient for each time.
            penalty = size * np.log(self.count) / max(1 - size / len(self.t), 1e-9)
            return np.sum(self.count * np.log(innovations + _FLOOR) + penalty) / 2

        if not trends:
            # A trend that can follow a wave would use it only to mend its own misfit.
            # One with less than a piece for each cycle cannot.
            slowest = min((wave.cycles for wave in waves), default=np.inf)
            trends = self.trends[: np.searchsorted(self.pieces, max(slowest - 0.75, 1))]
        return min(((bic(each), each) for each in trends), key=lambda pair: pair[0])

    def _fit(self, trend: np.ndarray, waves: list[_Wave]) -> tuple[np.ndarray, np.ndarray]:
        """The least-squares residuals, and the coefficients of the waves' sinusoids."""
        A, Y = (part - trend @ (trend.T @ part) for part in (self._sinusoids(waves), self.Y))
        coef = np.linalg.solve(A.T @ A + _FLOOR * np.eye(A.shape[1]), A.T @ Y)
        return Y - A @ coef, coef

    def _sinusoids(self, waves: list[_Wave]) -> Float[np.ndarray, "n k"]:
        cycles = [wave.cycles * (k + 1) for wave in waves for k in range(wave.harmonics)]
        angles = 2 * np.pi * np.outer(self.t, cycles)
        return self.root * np.hstack([np.cos(angles), np.sin(angles)])

    def _spline(self, pieces: int) -> Float[np.ndarray, "n k"]:
        """The truncated power basis of a cubic spline, with knots at quantiles of the times."""
        knots = np.quantile(self.t, np.linspace(0, 1, pieces, endpoint=False))
        beyond = (self.t[:, None] - knots).clip(min=0)
        return self.root * np.hstack([np.vander(self.t, 3 if pieces else 2), beyond**3])


def _orthonormal(A: np.ndarray) -> np.ndarray:
    """A basis of the span of the columns."""
    U, values, _ = scipy.linalg.svd(A, full_matrices=False, lapack_driver="gesvd")
    return U[:, values > 1e-11 * values[0]]
