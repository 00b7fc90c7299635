"""How much a fitted model depends on each column."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from sklearn.utils.validation import check_is_fitted

from jaxkern.estimators.base import KernelEstimator
from jaxkern.estimators.search_model import feature_names, split_pipeline
from jaxkern.estimators.sparse_input import dense, is_wide
from jaxkern.fork import require_unforked
from jaxkern.kernels.base import Kernel
from jaxkern.machines.batch import pad, padded_size
from jaxkern.machines.model import expansion

_ROWS = 512
_MOST_ENTRIES = 50_000_000


def relevance(model: Any) -> dict[str, float]:
    """Each column's share of the model's variation, by name, largest first. They sum to one.

    A column's variation is the mean square of the decision value's slope in it, times its
    variance, over the support vectors. So it has no units, and holds for any kernel. For a
    pipeline the columns are those that reach the kernel. Unnamed ones are x0, x1 and so on.

    >>> import jaxkern as jk
    >>> X = [[0.0, 0.0], [0.0, 1.0], [2.0, 0.0], [2.0, 1.0]]
    >>> next(iter(jk.relevance(jk.SVC(kernel="linear").fit(X, [0, 0, 1, 1]))))
    'x0'
    """
    require_unforked()
    model = getattr(model, "best_estimator_", model)
    estimator = split_pipeline(model)[1]
    check_is_fitted(estimator)
    if not isinstance(estimator, KernelEstimator) or not isinstance(estimator.kernel_, Kernel):
        raise TypeError(
            "Relevance needs one of jaxkern's machines, with a kernel that is neither precomputed "
            "nor a Python callable."
        )
    centres, (coef, _) = estimator._centres()[0], estimator._coefficients()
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
    shares = variation / (variation.sum() or 1)
    names = feature_names(model) or [f"x{j}" for j in range(len(shares))]
    return {names[j]: float(shares[j]) for j in np.argsort(-shares, kind="stable")}


@jax.jit
def _slopes(
    kernel: Kernel, centres: Array, coef: Array, X: Array, signs: Array
) -> Float[Array, "m d"]:
    def total(X: Array) -> Array:
        zero = jnp.zeros(coef.shape[1])
        return jnp.sum(signs * expansion(kernel, centres, coef, coef.any(axis=1), zero, X))

    return jax.grad(total)(X)
