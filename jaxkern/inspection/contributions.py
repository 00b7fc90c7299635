"""What each term of a sum of kernels adds to a model's values."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from sklearn.utils.validation import check_is_fitted

from jaxkern.estimators.base import MachineEstimator
from jaxkern.estimators.inputs import checked_rows
from jaxkern.estimators.wrappers import last_step
from jaxkern.kernels.base import Kernel, Mapped, Sum, Weighted
from jaxkern.kernels.parameters import spread_shared
from jaxkern.machines.model import Model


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
    fitted, rows = model.function(), checked_rows(model, X)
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
