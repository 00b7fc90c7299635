"""What a fitted model depends on: each column's share, and the part of each term of its kernel."""

import abc
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jaxtyping import Array, Float, Int
from sklearn.utils.validation import check_is_fitted

from jaxkern.estimators.base import MachineEstimator
from jaxkern.estimators.expansion import Expansion, LocalExpansion
from jaxkern.estimators.wrappers import feature_names, final_model, split_pipeline
from jaxkern.kernels.base import Kernel
from jaxkern.kernels.sparse_input import dense, is_wide, mean_squares
from jaxkern.machines.model import expansion, predict
from jaxkern.runtime.arrays import pad, padded_size, slices
from jaxkern.runtime.compiling import bounded_jit
from jaxkern.runtime.fork import require_unforked

# The rows on which effects are measured.
_ROWS = 512
# The predictions of each of the two passes over an automatic model's columns.
_PREDICTIONS = 2**13
# The entries of the rows that are predicted in one call.
_STACKED = 2**21
# The most entries of sparse support vectors that are made dense.
_MOST_ENTRIES = 50_000_000
# Without slopes, each column takes a prediction. These are the most kernel values times features
# in all of them, and the fewest rows that give a usable estimate.
_MOST_WORK, _FEWEST_ROWS = 2e10, 32
# A change that no slope explains counts from this share of the standard deviation of the values.
_JUMP = 1e-3


class TableModel(abc.ABC):
    """A model that makes several features of a column, and so must add up their relevance."""

    @property
    @abc.abstractmethod
    def relevance_(self) -> dict[str, float]:
        """Each column's share of the model's variation, by name, largest first."""


def relevance(model: Any) -> dict[str, float]:
    """Each column's share of the model's variation, by name, largest first. They sum to one.

    A column's variation is the mean square of the decision value's slope in it, times its
    variance, over the support vectors. So it has no units. If the model changes in steps, as with
    a Hamming kernel, it is half the mean squared change when the column is taken from another
    support vector (Jansen's estimator of the total effect). For a linear model the two agree, and
    for a constant one every share is zero.

    For a pipeline the columns are those that reach the kernel. Unnamed ones are x0, x1 and so on.

    Examples:
        >>> import jaxkern as jk
        >>> X = [[0.0, 0.0], [0.0, 1.0], [2.0, 0.0], [2.0, 1.0]]
        >>> next(iter(jk.relevance(jk.SVC(kernel="linear").fit(X, [0, 0, 1, 1]))))
        'x0'
    """
    require_unforked()
    model = final_model(model)
    estimator = split_pipeline(model)[1]
    check_is_fitted(estimator)
    if isinstance(estimator, TableModel):
        return estimator.relevance_
    if not isinstance(estimator, MachineEstimator) or not isinstance(estimator.kernel_, Kernel):
        raise TypeError(
            "Relevance needs one of jaxkern's machines, with a kernel that is neither precomputed "
            "nor a Python callable."
        )
    fitted = estimator.function()
    if isinstance(fitted, LocalExpansion):
        rows, others = fitted.centres[
            np.random.default_rng(0).choice(len(fitted.centres), (2, _ROWS))
        ]
        variation = _total_effects(fitted, rows, others)
    else:
        variation = _variation(fitted, estimator.n_features_in_)
    shares = variation / (variation.sum() or 1)
    names = feature_names(model) or [f"x{j}" for j in range(len(shares))]
    return {names[j]: float(shares[j]) for j in np.argsort(-shares, kind="stable")}


def _variation(fitted: Expansion, n_features: int) -> Float[np.ndarray, " d"]:
    """Each column's, from the slopes unless the function changes in steps."""
    centres, coef = fitted.centres, dense(fitted.coef)
    if is_wide(centres) and max(_ROWS, centres.shape[0]) * centres.shape[1] > _MOST_ENTRIES:
        raise TypeError(
            f"Relevance makes the support vectors dense, and takes at most {_MOST_ENTRIES:,} "
            "entries. With the linear kernel, read coef_."
        )
    if not len(centres := dense(centres)):
        return np.zeros(n_features)
    random = np.random.default_rng(0)
    rows = centres[np.resize(random.permutation(len(centres)), _ROWS)]
    signs = random.choice([-1.0, 1.0], (_ROWS, coef.shape[1]))
    slopes = _slopes_at(fitted.kernel, centres, coef, rows, signs)
    variation = np.mean(slopes**2, axis=0) * centres.var(axis=0)

    def values(X: np.ndarray) -> np.ndarray:
        return predict(fitted.kernel, centres, coef, np.zeros(coef.shape[1]), X)

    others = centres[random.integers(len(centres), size=_ROWS)]
    if not _has_steps(values, rows, others, variation):
        return variation
    count = _affordable_rows(rows, others, len(centres))
    return _total_effects(values, rows[:count], others[:count])


def column_effects(centres: Any, values: Callable[[Any], np.ndarray]) -> Float[np.ndarray, " d"]:
    """Jansen's estimate of each column's total effect on `values`, over a model's centres.

    A first pass gives each column an equal number of rows. A second gives more to those of large
    effect, whose estimates vary most (Neyman allocation). In a wide sparse matrix, a column's
    effect is the variance that it explains by itself.
    """
    if scipy.sparse.issparse(centres):
        return _explained(centres, values(centres))
    rows, others = centres[np.random.default_rng(0).integers(len(centres), size=(2, _ROWS))]
    found = values(rows)
    # In this unit, squares neither overflow nor vanish.
    unit = np.abs(found).max() or 1

    def measure(counts: int | np.ndarray) -> np.ndarray:
        return _total_effects(lambda X: values(X) / unit, rows, others, counts, found / unit)

    equal = max(_PREDICTIONS // centres.shape[1], 2)
    first = measure(equal)
    counts = (_PREDICTIONS * first / (first.sum() or 1)).astype(int).clip(max=_ROWS)
    again = counts > equal
    return np.where(again, measure(counts * again), first)


def _explained(X: Any, values: Float[np.ndarray, "n k"]) -> Float[np.ndarray, " d"]:
    """The variance of the values that a line in each column of a sparse matrix explains."""
    share = np.full(len(values), 1 / len(values))
    values = values / (np.abs(values).max() or 1)
    covariances, variances = X.T @ (values - share @ values), mean_squares(X, share @ X, share)
    return np.sum(covariances**2, axis=1) / np.where(variances > 0, variances, np.inf)


def _slopes_at(
    kernel: Kernel, centres: np.ndarray, coef: np.ndarray, rows: np.ndarray, signs: np.ndarray
) -> Float[np.ndarray, "m d"]:
    """Random `signs` add up the squared slopes of all machines in one pass, without bias."""
    size = padded_size(len(centres))
    with jax.enable_x64(True):
        padded = pad(centres, size, centres[0]), pad(coef, size)
        return np.asarray(_slopes(kernel, *padded, rows, signs))


def _has_steps(
    values: Callable[[np.ndarray], np.ndarray],
    rows: Float[np.ndarray, "m d"],
    others: Float[np.ndarray, "m d"],
    variation: Float[np.ndarray, " d"],
) -> bool:
    """Whether slopes miss a change: they are not finite, or the model jumps at the rows, or it
    depends on columns in which it has none."""
    if not np.isfinite(variation).all():
        return True
    found, nudged = values(rows), np.nextafter(rows + 1e-12 * rows.std(axis=0), np.inf)
    moves = nudged, np.where(variation == 0, others, rows)
    return any(np.abs(values(X) - found).mean() > _JUMP * found.std() for X in moves)


def _affordable_rows(rows: np.ndarray, others: np.ndarray, n_centres: int) -> int:
    """On how many rows `_total_effects` may work."""
    width, varying = rows.shape[1], np.flatnonzero((rows != others).any(axis=0))
    count = int(_MOST_WORK / (max(len(varying), 1) * n_centres * width))
    if count < _FEWEST_ROWS:
        raise TypeError(
            "This model changes in steps, so relevance needs a prediction for each column, and "
            f"{len(varying):,} columns with {n_centres:,} support vectors are too many. Use "
            "sklearn.inspection.permutation_importance on the columns of interest."
        )
    return count


def _total_effects(
    values: Callable[[np.ndarray], np.ndarray],
    rows: Float[np.ndarray, "m d"],
    others: Float[np.ndarray, "m d"],
    most: int | Int[np.ndarray, " d"] = _ROWS,
    found: Float[np.ndarray, "m k"] | None = None,
) -> Float[np.ndarray, " d"]:
    """Half the mean squared change in the values as each column is taken from the `others`.

    Args:
        most: The rows that are predicted for each column. They are among those that it changes.
        found: The values on the `rows`, if they are known.
    """
    differ, width = rows != others, rows.shape[1]
    found = values(rows) if found is None else found
    chosen, columns = np.nonzero(differ & (differ.cumsum(axis=0) <= most))
    squares = np.zeros(len(chosen))
    # A model in cells visits each cell once for all the rows of a call.
    for span in slices(len(chosen), max(_STACKED // width, 1)):
        own = chosen[span]
        mixed = np.where(columns[span, None] == np.arange(width), others[own], rows[own])
        squares[span] = np.sum((values(mixed) - found[own]) ** 2, axis=1)
    counts = np.bincount(columns, minlength=width).clip(1)
    effects = differ.mean(axis=0) * np.bincount(columns, squares, width) / counts / 2
    if not np.isfinite(effects).all():
        raise TypeError(
            "This model has no relevance: its kernel has no slope, and gives NaN or infinity on "
            "rows that mix the columns of two support vectors."
        )
    return effects


@bounded_jit()
def _slopes(
    kernel: Kernel, centres: Array, coef: Array, X: Array, signs: Array
) -> Float[Array, "m d"]:
    def total(X: Array) -> Array:
        zero = jnp.zeros(coef.shape[1])
        return jnp.sum(signs * expansion(kernel, centres, coef, coef.any(axis=1), zero, X))

    return jax.grad(total)(X)
