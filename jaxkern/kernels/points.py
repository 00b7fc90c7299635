"""Converting a user's points to flat rows of floats, and back for a user's own formula."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float

from jaxkern.kernels.domains import ArrayT, nan_unless
from jaxkern.runtime.fork import require_unforked

Tree = TypeVar("Tree")


def fresh_views(tree: Tree) -> Tree:
    """A pytree whose NumPy arrays are new objects on the same memory.

    JAX 0.10 remembers by identity how it converted an array that a traced function closes over.
    An array that was once converted to float32 would stay so under `enable_x64`. A new view has
    a new identity.
    """
    return jax.tree.map(lambda leaf: leaf.view() if isinstance(leaf, np.ndarray) else leaf, tree)


def as_floats(values: ArrayLike) -> Array:
    """`values` as a JAX array of float32 or wider. Integers would overflow in a formula."""
    require_unforked()
    if not any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(values)):
        # Without float64, JAX would wrap an int64 round to int32. Objects come from pandas for a
        # table that mixes Booleans with numbers, and from NumPy for integers beyond int64.
        given = np.asarray(values)
        values = given.astype(float) if given.dtype.kind in "iuO" else fresh_views(given)
    array = _whole(jnp.asarray(values))
    if jnp.issubdtype(array.dtype, jnp.complexfloating):
        raise ValueError("Complex numbers are not supported. Use two real columns for each.")
    if not jnp.issubdtype(array.dtype, jnp.floating):
        return array.astype(float)
    return array if array.dtype.itemsize >= 4 else array.astype(jnp.float32)


def _whole(array: Array) -> Array:
    """An array that is split along an explicit axis cannot be indexed, so it is gathered."""
    sharding = jax.typeof(array).sharding
    if not any(sharding.spec):
        return array
    placed: Any = sharding if isinstance(array, jax.core.Tracer) else array.sharding
    return jax.sharding.reshard(array, NamedSharding(placed.mesh, PartitionSpec()))


def as_rows(X: ArrayLike, name: str = "X") -> Float[Array, "n d"]:
    """`X` as a float matrix with one point per row."""
    rows = as_floats(X)
    if rows.ndim != 2:
        raise ValueError(
            f"{name} must be a matrix with one row per point, but has shape {rows.shape}. "
            f"For a single feature, use {name}.reshape(-1, 1)."
        )
    return rows


def _is_text(X: Any) -> bool:
    listed = isinstance(X, list | tuple) or (getattr(X, "ndim", 0) == 1 and not is_hidden(X))
    return listed and isinstance(next(iter(X), None), str | bytes)


def spelled(X: Any, width: int = 0) -> Any:
    """Strings as rows of their letters' code points, padded with −1. Other input is unchanged."""
    if not _is_text(X):
        return X
    for row, text in enumerate(X):
        if not isinstance(text, str | bytes):
            raise ValueError(f"Sequence {row} is {text!r}, and no string. Drop it or fill it in.")
    texts = np.array(list(X), str)
    letters = texts.view(np.int32).reshape(len(texts), -1)
    return widened(np.where(letters > 0, letters, -1), width)


def longest_text(X: Any) -> int:
    """The length of the longest string, or zero for points of another kind."""
    return max(len(text) for text in X if isinstance(text, str | bytes)) if _is_text(X) else 0


def widened(X: ArrayT, width: int) -> ArrayT:
    """Sequences, padded to at least this length."""
    xp = np if isinstance(X, np.ndarray) else jnp
    return xp.pad(X, ((0, 0), (0, max(width - X.shape[1], 0))), constant_values=-1)


def require_distinct(X: ArrayLike, dtype: DTypeLike, exact: bool) -> None:
    """Raise if two different integers in `X` round to the same float of this dtype.

    With `exact`, raise if any is too large to be exact, since it could collide with a later point.
    """
    if any(map(is_hidden, jax.tree.leaves(X))) or (given := np.asarray(X)).dtype.kind not in "iu":
        return
    large = np.unique(given[np.abs(given) >= _first_inexact(dtype)])
    if len(large) > (0 if exact else len(np.unique(large.astype(dtype)))):
        raise ValueError(
            f"X has integers too large for {np.dtype(dtype)} to tell apart. Number the tokens from "
            "zero, as numpy.unique(X, return_inverse=True) does, or use jax.enable_x64(True)."
        )


def _first_inexact(dtype: DTypeLike) -> float:
    """The magnitude from which several integers round to one float."""
    return 2.0 ** (np.finfo(dtype).nmant + 1)


def on_points(
    formula: Callable[..., ArrayLike], shape: tuple[int, ...] | None, *rows: Array
) -> Array:
    """Call a user's formula on flat points, or batches of them, reshaped to `shape`.

    Floats are tried first, since integers could overflow in a product. If that raises, as indexing
    does, the formula gets integers, and its value is NaN unless the floats were exact integers.
    """
    points = [row if shape is None else row.reshape(*row.shape[:-1], *shape) for row in rows]
    try:
        return jnp.asarray(formula(*points)).astype(rows[0].dtype)
    except (AssertionError, IndexError, TypeError, ValueError) as error:
        try:
            value = jnp.asarray(formula(*(point.astype(int) for point in points)))
        except (AssertionError, IndexError, TypeError, ValueError):
            raise error from None
    exact = [(p == p.round()) & (abs(p) < _first_inexact(p.dtype)) for p in points]
    return nan_unless(jnp.array([each.all() for each in exact]).all(), value.astype(rows[0].dtype))


def check_widths(left: int, right: int) -> None:
    """Raise unless two sets of points have the same number of features."""
    if left != right:
        raise ValueError(f"Points with {left} features cannot be compared with points of {right}.")


def central_row(X: Float[Array, "n d"]) -> Float[Array, " d"]:
    """The row nearest to the mean. Unlike the mean, it is a valid input of any kernel."""
    X = jax.lax.stop_gradient(X)
    finite = jnp.where(jnp.isfinite(X), X, 0)
    distances = jnp.sum((X - finite.mean(axis=0, keepdims=True)) ** 2, axis=1)
    return finite[jnp.argmin(jnp.where(jnp.isnan(distances), jnp.inf, distances))]


def check_points(kernel: Any, *sets: Float[ArrayLike, "n d"]) -> None:
    """Raise if a row is not a valid input of `kernel`. Traced rows cannot be checked."""
    for X in sets:
        if not is_hidden(X):
            kernel.check_points(np.asarray(X))


def is_hidden(value: object) -> bool:
    """Whether Python cannot read a value, because it is traced or other processes hold part."""
    return isinstance(value, jax.core.Tracer) or (
        isinstance(value, jax.Array) and not value.is_fully_addressable
    )


def column_names(X: Any) -> list[Hashable] | None:
    """The column names of a data frame of any library, or None for anything else."""
    if not hasattr(X, "columns"):
        return None
    # Imported here, so that a caller who passes arrays never pays for it.
    import narwhals.stable.v2 as nw

    # An Arrow table's `columns` are its data. pandas may repeat a name, which Narwhals refuses.
    if nw.dependencies.is_pandas_like_dataframe(X):
        return list(X.columns)
    frame = nw.from_native(X, eager_only=True, pass_through=True)
    return list(frame.columns) if isinstance(frame, nw.DataFrame) else None


def index_names(point: Any) -> list[Hashable] | None:
    """The feature names of a point that is a pandas series."""
    return list(point.index) if hasattr(point, "to_numpy") and hasattr(point, "index") else None


def common_names(
    left: list[Hashable] | None, right: list[Hashable] | None
) -> list[Hashable] | None:
    """The feature names of two sets of points, which must agree if both have names."""
    names = [each for each in (left, right) if each is not None]
    if names and names[0] != names[-1]:
        raise ValueError(
            f"The two sets of points have different columns: {names[0]} and {names[1]}. "
            "Give them the same names in the same order."
        )
    return names[0] if names else None
