"""What a fitted model depends on: each column's share, and the part of each term of its kernel."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from sklearn.utils.validation import check_is_fitted

from jaxkern.compiling import bounded_jit
from jaxkern.estimators.base import MachineEstimator
from jaxkern.estimators.expansion import Expansion
from jaxkern.estimators.inputs import checked_rows
from jaxkern.estimators.pipelines import feature_names, last_step, split_pipeline
from jaxkern.estimators.sparse_input import dense, is_wide
from jaxkern.fork import require_unforked
from jaxkern.kernels.base import Kernel, Mapped, Sum, Weighted
from jaxkern.kernels.parameters import spread_shared
from jaxkern.machines.model import Model, expansion, predict
from jaxkern.machines.problems import pad, padded_size

_ROWS = 512
_MOST_ENTRIES = 50_000_000
# Without slopes, each column takes a prediction. These are the most kernel values times features
# in all of them, and the fewest rows that give a usable estimate.
_MOST_WORK, _FEWEST_ROWS = 2e10, 32
# A change that no slope explains counts from this share of the standard deviation of the values.
_JUMP = 1e-3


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
    model = getattr(model, "best_estimator_", model)
    estimator = split_pipeline(model)[1]
    check_is_fitted(estimator)
    # The automatic estimators know which of their features belong to one column.
    if hasattr(estimator, "encoder_"):
        return estimator.relevance_
    if not isinstance(estimator, MachineEstimator) or not isinstance(estimator.kernel_, Kernel):
        raise TypeError(
            "Relevance needs one of jaxkern's machines, with a kernel that is neither precomputed "
            "nor a Python callable."
        )
    fitted = Expansion.of(estimator)
    centres, coef = fitted.centres, dense(fitted.coef)
    if is_wide(centres) and max(_ROWS, centres.shape[0]) * centres.shape[1] > _MOST_ENTRIES:
        raise TypeError(
            f"Relevance makes the support vectors dense, and takes at most {_MOST_ENTRIES:,} "
            "entries. With the linear kernel, read coef_."
        )
    centres = dense(centres)
    variation = np.zeros(estimator.n_features_in_)
    if len(centres):
        random, size = np.random.default_rng(0), padded_size(len(centres))
        rows = centres[np.resize(random.permutation(len(centres)), _ROWS)]
        # Random signs add up the squared slopes of all machines in one pass, without bias.
        signs = random.choice([-1.0, 1.0], (_ROWS, coef.shape[1]))
        with jax.enable_x64(True):
            padded = pad(centres, size, centres[0]), pad(coef, size)
            slopes = np.asarray(_slopes(estimator.kernel_, *padded, rows, signs))
        variation = np.mean(slopes**2, axis=0) * centres.var(axis=0)

        def values(X: np.ndarray) -> np.ndarray:
            return predict(estimator.kernel_, centres, coef, np.zeros(coef.shape[1]), X)

        others = centres[random.integers(len(centres), size=_ROWS)]
        if _has_steps(values, rows, others, variation):
            variation = _total_effects(values, rows, others, len(centres))
    shares = variation / (variation.sum() or 1)
    names = feature_names(model) or [f"x{j}" for j in range(len(shares))]
    return {names[j]: float(shares[j]) for j in np.argsort(-shares, kind="stable")}


def total_effects(fitted: Expansion) -> Float[np.ndarray, " d"]:
    """Jansen's estimate of each column's total effect on an expansion, over its centres."""
    centres, random = fitted.centres, np.random.default_rng(0)
    rows, others = centres[random.integers(len(centres), size=(2, _ROWS))]
    return _total_effects(fitted, rows, others, len(centres))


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


def _total_effects(
    values: Callable[[np.ndarray], np.ndarray],
    rows: Float[np.ndarray, "m d"],
    others: Float[np.ndarray, "m d"],
    n_centres: int,
) -> Float[np.ndarray, " d"]:
    """Half the mean squared change in the values as each column is taken from the `others`."""
    width, varying = rows.shape[1], np.flatnonzero((rows != others).any(axis=0))
    count = int(_MOST_WORK / (max(len(varying), 1) * n_centres * width))
    if count < _FEWEST_ROWS:
        raise TypeError(
            "This model changes in steps, so relevance needs a prediction for each column, and "
            f"{len(varying):,} columns with {n_centres:,} support vectors are too many. Use "
            "sklearn.inspection.permutation_importance on the columns of interest."
        )
    rows, others, effects = rows[:count], others[:count], np.zeros(width)
    found = values(rows)
    for column in varying:
        changed = values(np.where(np.arange(width) == column, others, rows))
        effects[column] = np.sum((changed - found) ** 2) / (2 * len(rows))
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


class Contributions(NamedTuple):
    """`values.sum(axis=1) + intercept` is the decision value, or a regression's prediction.

    Attributes:
        values: By row and term, and then by pair of classes or by target if there are several.
    """

    terms: tuple[Kernel, ...]
    values: Float[np.ndarray | Array, "m t *k"]
    intercept: Any


def contributions(model: Any, X: Any) -> Contributions:
    """What each term of a sum of kernels adds to the model's value on each row of `X`.

    `model` is a fitted estimator, a pipeline or a search that holds one, or a pure fit's result.

    Returns:
        The `terms`, their `values` by row and term, and the `intercept`.
            `values.sum(axis=1) + intercept` is the decision value, or a regression's prediction.

    Examples:
        >>> import jaxkern as jk
        >>> kernel = jk.Linear().on([0]) + jk.Linear().on([1])
        >>> model = jk.KernelRidge(alpha=0, kernel=kernel).fit([[1, 0], [0, 1]], [2, 3])
        >>> jk.contributions(model, [[1, 10]]).values.round(6).tolist()
        [[2.0, 30.0]]
    """
    model, X = last_step(model, X)
    if isinstance(model, Model):
        terms = _terms(spread_shared(model.kernel))
        zero = jnp.zeros_like(model.intercept)
        each = [dataclasses.replace(model, kernel=term, intercept=zero)(X) for term in terms]
        return Contributions(terms, jnp.stack(each, axis=1), model.intercept)
    if not isinstance(model, MachineEstimator):
        raise TypeError(
            "contributions takes a fitted jaxkern estimator or the result of a pure fit, but got "
            f"{type(model).__name__}."
        )
    check_is_fitted(model)
    if not isinstance(model.kernel_, Kernel):
        raise ValueError("A precomputed or callable kernel has no terms. Add up jaxkern's kernels.")
    fitted, rows = Expansion.of(model), checked_rows(model, X)
    terms, intercept = _terms(spread_shared(model.kernel_)), fitted.intercept.copy()
    parts = [dataclasses.replace(fitted, kernel=term, intercept=0 * intercept) for term in terms]
    values = np.stack([part(rows, model.n_jobs) for part in parts], axis=1)
    if len(intercept) == 1:
        return Contributions(terms, values[..., 0], float(intercept[0]))
    return Contributions(terms, values, intercept)


def _terms(kernel: Kernel) -> tuple[Kernel, ...]:
    """Kernels that add up to this one. A weight or a choice of columns goes to each term."""
    if isinstance(kernel, Sum):
        return tuple(term for part in kernel.terms for term in _terms(part))
    if isinstance(kernel, Weighted | Mapped):
        return tuple(kernel.replace(kernel=term) for term in _terms(kernel.kernel))
    return (kernel,)
