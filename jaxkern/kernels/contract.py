"""The test that a kernel must pass for the solver and the tuner to be right with it."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PyTree

from jaxkern.kernels.base import Kernel, Validity
from jaxkern.kernels.gram import arguments, by_definition, gram
from jaxkern.kernels.initialize import initialize
from jaxkern.kernels.parameters import describe, resolve, substitute
from jaxkern.kernels.validity import examine, validity
from jaxkern.runtime.compiling import bounded_jit

_ROWS = 24
_STEP = 1e-6


def check_contract(kernel: Kernel, X: ArrayLike | None = None, *, n_features: int = 3) -> None:
    """Raise an `AssertionError` that says how `kernel` breaks the contract of a kernel, if it does.

    On the first rows of `X` (by default normal ones) with one of them repeated, it checks that

    - the values are finite and symmetric, and as valid as the kernel declares;
    - `prepare` and `block` agree with `evaluate`, and prepare each row on its own;
    - float32 rows give float32 values that are close to those of float64;
    - the gradients to the parameters and to the rows, and the second derivatives in the
      parameters, are finite;
    - reverse and forward mode agree with each other and with finite differences.

    Examples:
        >>> import jaxkern as jk
        >>> jk.check_contract(jk.Function(lambda _, x, z: x[0] * z[1]))
        Traceback (most recent call last):
        AssertionError: Function(<lambda>) is not symmetric.
    """
    rng = np.random.default_rng(0)
    with jax.enable_x64(True):
        kernel, rows, _ = arguments(
            kernel, rng.normal(size=(_ROWS, n_features)) if X is None else X
        )
        if len(rows) < 2:
            raise ValueError(f"check_contract needs two rows or more, but has {len(rows)}.")
        points = np.asarray(rows, float)[:_ROWS]
        points = np.vstack([points, points[:1]])
        kernel = initialize(kernel, points)
        _check_values(kernel, points)
        _check_derivatives(kernel, points, rng)


def _check_values(kernel: Kernel, X: Float[np.ndarray, "n d"]) -> None:
    K, fast, single, whole, some = jax.device_get(_values(kernel, X))
    _expect(kernel, np.isfinite(K).all(), "has values that are not finite")
    report, declared = examine(K, tol=1e-10), validity(kernel, X.shape[1])
    _expect(kernel, report.symmetric, "is not symmetric")
    holds = {Validity.PSD: report.psd, Validity.CONDITIONALLY_PSD: report.conditionally_psd}
    _expect(kernel, holds.get(declared, True), f"declares that it is {declared}. {report}"[:-1])
    _expect(kernel, _close(fast, K, 1e-9), "has a block that differs from evaluate")
    for every, picked in zip(whole, some, strict=True):
        alone = every.shape[:1] == (len(X),) and _close(picked, every[1::2], 1e-9)
        _expect(kernel, alone, "prepares a row in a way that depends on others")
    _expect(kernel, single.dtype == np.float32, f"turns float32 rows into {single.dtype} values")
    _expect(kernel, _close(single, K, 1e-3), "loses its accuracy in float32")


@bounded_jit()
def _values(kernel: Kernel, X: Array) -> tuple[Array, Array, Array, list[Array], list[Array]]:
    prepare = resolve(kernel, X.dtype).prepare
    whole, some = (jax.tree.leaves(prepare(rows, X[0])) for rows in (X, X[1::2]))
    single = gram(kernel, X.astype(jnp.float32))
    return by_definition(kernel, X, X), gram(kernel, X), single, whole, some


def _check_derivatives(kernel: Kernel, X: np.ndarray, rng: np.random.Generator) -> None:
    values = {name: p.value for name, p in describe(kernel).items() if not p.mark.fixed}
    # A relative step keeps a parameter's sign, and so keeps it in its domain.
    direction = {name: v * rng.uniform(0.5, 1, np.shape(v)) for name, v in values.items()}
    weights = rng.uniform(0.5, 1, (len(X), len(X)))

    def at(step: float) -> tuple[PyTree, PyTree]:
        moved = {name: value + step * direction[name] for name, value in values.items()}
        return jax.device_get(_derivatives(kernel, moved, direction, X, weights))

    (total, (by_values, by_rows)), (forward, curvature) = at(0.0)
    advice = " that is not finite on duplicate rows. Guard each root, as distance.root does"
    _expect(kernel, np.isfinite(by_rows).all(), "has a gradient to the rows" + advice)
    for name in values:
        _expect(kernel, np.isfinite(by_values[name]).all(), f"has a gradient to {name}" + advice)
        finite = np.isfinite(curvature[name]).all()
        _expect(kernel, finite, f"has a second derivative in {name}" + advice)
    reverse = sum(np.sum(by_values[name] * direction[name]) for name in values)
    difference = (at(_STEP)[0][0] - at(-_STEP)[0][0]) / (2 * _STEP)
    for mode, slope in ("forward", forward), ("reverse", reverse):
        agrees = abs(slope - difference) <= 1e-5 * abs(difference) + 1e-7 * abs(total)
        _expect(kernel, agrees, f"has a {mode} derivative of {slope}, but a slope of {difference}")


@bounded_jit()
def _derivatives(
    kernel: Kernel, values: dict, direction: dict, X: Array, weights: Array
) -> tuple[PyTree, PyTree]:
    def total(values: dict, X: Array) -> Array:
        return jnp.sum(weights * gram(substitute(kernel, values), X))

    first = jax.value_and_grad(total, argnums=(0, 1))
    found, (forward, (curvature, _)) = jax.jvp(lambda v: first(v, X), (values,), (direction,))
    return found, (forward, curvature)


def _close(found: np.ndarray, expected: np.ndarray, tol: float) -> bool:
    allowed = tol * np.abs(expected).max(initial=0)
    return found.shape == expected.shape and np.allclose(found, expected, rtol=0, atol=allowed)


def _expect(kernel: Kernel, holds: bool | np.bool_, otherwise: str) -> None:
    if not holds:
        raise AssertionError(f"{kernel!r} {otherwise}.")
