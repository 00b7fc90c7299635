"""Explicit feature maps: exact ones, and Taylor series."""

import functools
import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxkern.kernels.base import Constant, Kernel, Mapped, Power, Product, Sum, Weighted
from jaxkern.kernels.catalogue.derived import Exp, Normalized
from jaxkern.kernels.catalogue.dot import Linear, Polynomial
from jaxkern.kernels.catalogue.radial import RBF, Gaussian
from jaxkern.kernels.distance import root
from jaxkern.kernels.domains import nan_unless
from jaxkern.kernels.gram import arguments
from jaxkern.kernels.parameters import resolve, spread_shared, whole_number
from jaxkern.kernels.points import is_hidden

MAX_COLUMNS = 100_000
_DEGREE = 8


def feature_map(kernel: Kernel, X: ArrayLike, *, degree: int | None = None) -> Float[Array, "n k"]:
    """Rows `Φ(X)` with `Φ(X) @ Φ(Z).T == gram(kernel, X, Z)`, in at most 100,000 columns.

    It is exact for linear, polynomial and constant kernels and whatever the algebra makes of them.
    `Gaussian`, `RBF` and `Exp` are their Taylor series about zero, up to `degree`. The Gaussian's
    is right to about 0.01 for rows within `√(degree/3)·sigma` of zero, so centre the data. The
    degree is 8 by default, and it is an error if that would miss most of the series on most rows.

    Examples:
        >>> import jaxkern as jk
        >>> features = jk.feature_map(jk.Polynomial(2, scale=1.0, c=0.0), [[1.0, 3.0]])
        >>> [round(value, 3) for value in features[0].tolist()]  # x₁², √2·x₁x₂, x₂²
        [1.0, 4.243, 9.0]
    """
    kernel, X, _ = arguments(kernel, X)
    degree = None if degree is None else whole_number("The degree of the series", degree)
    return _map(resolve(kernel, X.dtype), spread_shared(kernel), X, degree)


def _map(kernel: Kernel, given: Kernel, X: Float[Array, "n d"], degree: int | None) -> Array:
    """The features of a resolved `kernel`. `given` is its original, readable even under `jit`."""
    pairs = zip(kernel.parts, given.parts, strict=True)
    parts = [_map(part, original, kernel.inputs(X), degree) for part, original in pairs]
    match kernel:
        case _ if not kernel.is_builtin():
            pass
        case Constant():
            return _with_constant(X[:, :0], kernel, given)
        case Linear():
            return _with_constant(X, kernel, given)
        case Polynomial():
            return _power(_with_constant(kernel.rescale(X), kernel, given), kernel.degree)
        case Gaussian() | RBF():
            # exp(−|x − z|²/2) = exp(−|x|²/2)·exp(x·z)·exp(−|z|²/2)
            U = kernel.rescale(X) * (math.sqrt(2) if isinstance(kernel, RBF) else 1)
            return _series(U, degree, jnp.exp(-jnp.sum(U**2, axis=1, keepdims=True) / 2))
        case Sum():
            _limit(sum(part.shape[1] for part in parts))
            return jnp.hstack(parts)
        case Product():
            _limit(math.prod(part.shape[1] for part in parts))
            return functools.reduce(jax.vmap(jnp.kron), parts)
        case Weighted():
            return root(kernel.weight) * parts[0]
        case Power():
            return _power(parts[0], kernel.exponent)
        case Exp():
            return _series(parts[0], degree, jnp.ones((len(X), 1), X.dtype))
        case Normalized():
            return parts[0] * jax.vmap(kernel.inverse_norm)(X)[:, None]
        case Mapped():
            return parts[0]
    raise ValueError(
        f"{given!r} has no explicit feature map. Nystroem gives an approximate one for any "
        "positive semidefinite kernel."
    )


def _with_constant(U: Float[Array, "n k"], kernel: Kernel, given: Kernel) -> Array:
    """The features of `u·v + c`."""
    c, known = (which.own_parameters()["c"].value for which in (kernel, given))
    if not isinstance(known, jax.core.Tracer):
        if known < 0:
            raise ValueError(f"{given!r} is not PSD, so it has no feature map. Use c ≥ 0.")
        if known == 0:
            return U
    return jnp.hstack([U, jnp.full((len(U), 1), jnp.where(c < 0, jnp.nan, root(c)))])


def _power(U: Float[Array, "n k"], exponent: int) -> Array:
    """The features of `(u·v)^exponent`."""
    _limit(math.comb(max(U.shape[1] + exponent - 1, 0), exponent))
    level = jnp.ones((len(U), 1), U.dtype)
    for size, (parent, variable, count) in enumerate(_monomials(U.shape[1], exponent), 1):
        level = level[:, parent] * U[:, variable] * np.sqrt(size / count).astype(U.dtype)[None]
    return level


def _series(U: Float[Array, "n k"], degree: int | None, factor: Float[Array, "n 1"]) -> Array:
    """`factor` times the features of `Σ (u·v)^p / p!` for `p` up to `degree`."""
    if degree is None:
        degree = _DEGREE
        # The terms of k(u, u) are proportional to Poisson probabilities with mean u·u, so the
        # series misses most of its sum once u·u exceeds the degree.
        beyond = (jnp.sum(U**2, axis=1) > degree + 1).sum() > len(U) // 2
        if is_hidden(beyond):
            factor = nan_unless(~beyond, factor)
        elif beyond:
            raise ValueError(
                f"Most rows are too far from zero for a Taylor series of degree {degree}. Centre "
                "the data, widen the kernel, give a degree, or use RandomFourierFeatures."
            )
    _limit(math.comb(U.shape[1] + degree, degree))
    levels = [factor]
    for parent, variable, count in _monomials(U.shape[1], degree):
        levels.append(levels[-1][:, parent] * U[:, variable] / np.sqrt(count).astype(U.dtype)[None])
    return jnp.hstack(levels)


def _monomials(width: int, degree: int) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """The monomials of each degree from one up, in lexical order.

    Each is `parent`, a monomial of the degree below, times its `last` variable. `count` is the
    exponent of that variable in the result.
    """
    last, count = np.zeros(1, int), np.zeros(1, int)
    for _ in range(degree):
        children = width - last
        parent = np.repeat(np.arange(len(last)), children)
        offset = np.arange(len(parent)) - (np.cumsum(children) - children)[parent]
        last, count = last[parent] + offset, np.where(offset == 0, count[parent] + 1, 1)
        yield parent, last, count


def _limit(columns: int) -> None:
    if columns > MAX_COLUMNS:
        size = f"{columns:,}" if columns < 10**15 else f"about 10^{math.log10(columns):.0f}"
        raise ValueError(
            f"This feature map needs {size} columns, and the limit is {MAX_COLUMNS:,}. Lower the "
            "degree, or use RandomFourierFeatures or Nystroem."
        )
