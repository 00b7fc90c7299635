"""The class that every kernel extends, the algebra, and the binding of a kernel to a user's data.

The algebra is what `+`, `*`, `**` and `on` build. Binding replaces column names by positions and
records the shape of the points, since formulas take flat rows of floats. The three share a module
because `Kernel`'s operators build the algebra, and calling a kernel binds it.
"""

import abc
import enum
import functools
import math
import numbers
import operator
import sys
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, ClassVar, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float

from jaxkern.kernels.domains import NON_NEGATIVE, SIGNED, ArrayT, Marked, Marker, Value, show
from jaxkern.kernels.parameters import (
    Parametrized,
    parameter,
    resolve,
    rewrite,
    uses_by_name,
    whole_number,
)
from jaxkern.kernels.points import (
    as_floats,
    as_rows,
    check_points,
    check_widths,
    common_names,
    fresh_views,
    index_names,
    on_points,
    require_distinct,
    spelled,
    widened,
)
from jaxkern.runtime.compiling import full_precision

# Whatever `Kernel.prepare` returns: a pytree of arrays with one leading entry per row.
Points: TypeAlias = Any
# How tightly an expression binds when it is printed.
SUM, PRODUCT, POWER, ATOM = range(4)


class Validity(enum.Enum):
    """What holds for a kernel's Gram matrix on every set of points, from strongest to weakest.

    `CONDITIONALLY_PSD` is PSD on vectors that sum to zero, which is enough for a machine with an
    intercept. `INDEFINITE` promises neither, although the matrix of some data may be PSD.
    """

    PSD = "PSD"
    CONDITIONALLY_PSD = "conditionally PSD"
    UNKNOWN = "unknown"
    INDEFINITE = "indefinite"

    def __str__(self) -> str:
        return self.value


def weakest(*found: Validity) -> Validity:
    """The validity of a sum of kernels."""
    return max(found, key=list(Validity).index)


def multiplied(*found: Validity) -> Validity:
    """The validity of a product of kernels: Schur's theorem needs every factor to be PSD."""
    return Validity.INDEFINITE if Validity.CONDITIONALLY_PSD in found else weakest(*found)


class Kernel(Parametrized):
    """A function of two points. It is an immutable pytree whose leaves are its parameters.

    A subclass lists its fields and writes `evaluate`. Fields declared with `parameter` or
    `length` have a domain and a power of length. Any other field that is not static holds
    kernels, or a pytree whose floats are real parameters.

    Gram matrices come from `prepare` and `block`, which by default map `evaluate` over all pairs.
    Override them where there is a faster way, such as one matrix product.

    Attributes:
        declared: The validity of the formula. Override `validity` where that depends on the
            parameters or on the number of features.
        point_shape: The shape of one training point, such as an image, or None for a vector. A
            user's formula gets points in this shape. Elsewhere a point is a flat row of floats.
        per_feature: Whether each feature has its own length. It is a field of `ScaledInput`.
        takes_text: Whether a string can stand for a point, as the code points of its letters.
        any_length: Whether points of different lengths can be compared, once padded with −1.
        needs_exact_integers: Whether integers that round to one float would give a wrong value.
    """

    point_shape: tuple[int, ...] | None = eqx.field(static=True, default=None, kw_only=True)
    takes_text: ClassVar[bool] = False
    any_length: ClassVar[bool] = False
    needs_exact_integers: ClassVar[bool] = False
    # Not annotated, since that would fix its place among the fields of a subclass that has it.
    per_feature = False
    declared: ClassVar[Validity] = Validity.UNKNOWN
    precedence: ClassVar[int] = ATOM
    # Makes `numpy_scalar * kernel` defer to `__rmul__`.
    __array_ufunc__: ClassVar[None] = None

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "evaluate" in vars(cls) and not cls.is_builtin():
            cls.evaluate = _on_own_points(cls.evaluate)  # type: ignore[method-assign]

    @abc.abstractmethod
    def evaluate(self, x: Float[Array, " d"], z: Float[Array, " d"]) -> Float[Array, ""]:
        """The formula, on one pair of points. Parameters have the points' dtype."""

    def prepare(self, X: Float[Array, "n d"], origin: Float[Array, " d"]) -> Points:
        """The work that is done once per row. `origin` is a central row, to centre them on."""
        return X

    def block(self, A: Points, B: Points) -> Float[Array, "a b"]:
        """The kernel between all rows of two sets that were prepared with one origin."""
        return jax.vmap(lambda x: jax.vmap(lambda z: self.evaluate(x, z))(B))(A)

    @property
    def pairwise(self) -> bool:
        """Whether `block` works pair by pair, and so needs an array of a × b × features."""
        return type(self).block is Kernel.block

    @property
    def takes_shapes(self) -> bool:
        """Whether its formula is a user's, which is given points with their own axes."""
        ours = self.is_builtin() or isinstance(self, ScaledInput) or bool(self.parts)
        return not ours and self.pairwise and type(self).prepare is Kernel.prepare

    def settled(self, X: Float[np.ndarray, "n d"]) -> "Kernel":
        """This kernel with its untuned settings, such as knots, taken from the training rows."""
        return self

    def first_value(self, name: str, squares: Float[Array, " d"]) -> ArrayLike | None:
        """A custom start for a parameter, from the `spread`. None means the declared start."""

    def inputs(self, X: Float[Array, "n d"]) -> Float[Array, "n e"]:
        """The rows that this kernel's parts are given when it is given `X`."""
        return X

    def input_width(self, n_features: int) -> int:
        """The number of columns of `inputs`."""
        return n_features

    def check_points(self, X: Float[np.ndarray, "n d"]) -> None:
        """Raise if a row of `X`, whose values are known, is not a valid input of this kernel."""
        for part in self.parts:
            part.check_points(X)

    def validity(self, n_features: int) -> Validity:
        """What holds for every Gram matrix over points with that many features."""
        return self.declared

    def remedy(self, n_features: int) -> str | None:
        """What to use where this formula is not valid. With None, machines do not refuse it."""
        if self.validity(n_features) is Validity.CONDITIONALLY_PSD:
            return "Use a PSD kernel, such as Gaussian()."
        return None

    def strictness(self, outer: str | None) -> str | None:
        """Why the parts must be PSD, such as "in a product", or None if conditionally PSD will do.

        `outer` is the same for this kernel. The words complete an error message.
        """
        return None

    def spread(self, X: Float[Array, "n d"], share: Float[Array, " n"]) -> Float[Array, " d"]:
        """Each feature's squared scale, from which lengths start. By default it is the variance.

        `share` holds the rows' weights, which sum to one.
        """
        # Subtracting a row first makes a constant feature's spread exactly zero.
        X = X - X[share.argmax()][None, :]
        centred = X - (share[:, None] * X).sum(axis=0, keepdims=True)
        return (share[:, None] * centred**2).sum(axis=0)

    def __call__(self, x: ArrayLike, z: ArrayLike) -> Float[Array, ""]:
        """The kernel's value on one pair of points."""
        return _pair(self, x, z)

    def __add__(self, other: "Kernel | Marked") -> "Kernel":
        return _add(self, other)

    def __radd__(self, other: "Kernel | Marked") -> "Kernel":
        # The built-in `sum` starts from the integer 0.
        return self if isinstance(other, int) and other == 0 else _add(other, self)

    def __mul__(self, other: "Kernel | Marked") -> "Kernel":
        return _multiply(self, other)

    __rmul__ = __mul__

    def __pow__(self, exponent: int) -> "Kernel":
        return Power(self, exponent)

    def on(self, columns: Any) -> "Kernel":
        """This kernel applied to some columns only: numbers, names, a slice or a mask."""
        return Columns(self, columns)

    def bracketed(self, precedence: int) -> str:
        """The printed expression, in brackets unless it binds at least as tightly as asked."""
        return repr(self) if self.precedence >= precedence else f"({self!r})"


def _on_own_points(evaluate: Callable[..., Array]) -> Callable[..., Array]:
    """Wrap a user's `evaluate`, so that it gets its points in `point_shape`."""

    @functools.wraps(evaluate)
    def adapted(self: Kernel, x: Array, z: Array) -> Array:
        # Clear the shape, so that a call of `super().evaluate` does not reshape the points again.
        formula = functools.partial(evaluate, self.replace(point_shape=None))
        return on_points(formula, self.point_shape, x, z)

    return adapted


def evaluate_by_block(
    kernel: Kernel, x: Float[Array, " d"], z: Float[Array, " d"]
) -> Float[Array, ""]:
    """`evaluate` for a kernel whose formula is written only as `prepare` and `block`."""
    return kernel.block(kernel.prepare(x[None], x), kernel.prepare(z[None], z))[0, 0]


class ScaledInput(Kernel):
    """A kernel with a parameter, declared by `length`, that sets the scale of its input."""

    per_feature: bool = eqx.field(static=True, default=False, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.per_feature, bool | np.bool_):
            raise TypeError(f"per_feature must be True or False, but it is {self.per_feature!r}.")
        lengths = [p for p in self.own_parameters().values() if p.declaration.per_feature]
        if self.per_feature and not lengths:
            raise ValueError(f"{type(self).__name__} has no length to set per feature.")
        if any(np.ndim(p.value) for p in lengths):
            object.__setattr__(self, "per_feature", True)

    def rescale(self, X: Float[Array, "*n d"]) -> Float[Array, "*n d"]:
        """`X` in units of the kernel's length: each feature times a factor."""
        for name, own in self.own_parameters().items():
            if own.declaration.per_feature and own.declaration.power:
                self.check_width(name, X.shape[-1])
                X = X * jnp.broadcast_to(own.value ** (-1 / own.declaration.power), X.shape)
        return X

    def factors(self, like: Float[Array, "n d"]) -> Float[Array, " d"]:
        """What `rescale` multiplies the features of such rows by."""
        return self.rescale(jnp.ones(like.shape[1], like.dtype))

    def each(self, name: str, n_features: int) -> Float[Array, " d"]:
        """The parameter `name`, with a value for each feature."""
        self.check_width(name, n_features)
        return jnp.broadcast_to(getattr(self, name), (n_features,))

    def check_width(self, name: str, n_features: int) -> None:
        """Raise unless the parameter `name` is one number or has one per feature."""
        shape = np.shape(getattr(self, name))
        if shape not in ((), (n_features,)):
            raise ValueError(
                f"{type(self).__name__} has {shape[0]} values of {name}, but the data has "
                f"{n_features} features. Give one value, or one per feature."
            )


class Constant(Kernel):
    """`c`, whatever the points."""

    c: Value = parameter(1.0, domain=SIGNED)

    def evaluate(self, x: Float[Array, " d"], z: Float[Array, " d"]) -> Float[Array, ""]:
        return self.c

    def prepare(self, X: Float[Array, "n d"], origin: Float[Array, " d"]) -> Points:
        return X[:, :0]

    def validity(self, n_features: int) -> Validity:
        return by_sign(self, Validity.CONDITIONALLY_PSD)

    def remedy(self, n_features: int) -> str | None:
        return "Use Constant(c) with c ≥ 0."


def by_sign(kernel: Kernel, negative: Validity) -> Validity:
    """PSD if the kernel's `c` is not negative, and else `negative`."""
    c = kernel.own_parameters()["c"]
    if c.value is None or c.domain.lower >= 0:
        return Validity.PSD
    if isinstance(c.value, jax.core.Tracer):
        return Validity.UNKNOWN
    return Validity.PSD if c.value >= 0 else negative


class Combination(Kernel):
    """Several kernels on the same points, whose values are joined by one operation."""

    terms: tuple[Kernel, ...]
    join: eqx.AbstractClassVar[Callable[..., Array]]

    @classmethod
    def of(cls, *kernels: Kernel) -> Kernel:
        """The combination of `kernels`, with those of the same kind flattened into it."""
        return cls(tuple(t for k in kernels for t in (k.terms if isinstance(k, cls) else (k,))))

    def evaluate(self, x: Float[Array, " d"], z: Float[Array, " d"]) -> Float[Array, ""]:
        return functools.reduce(self.join, (term.evaluate(x, z) for term in self.terms))

    def prepare(self, X: Float[Array, "n d"], origin: Float[Array, " d"]) -> Points:
        return tuple(term.prepare(X, origin) for term in self.terms)

    def block(self, A: Points, B: Points) -> Float[Array, "a b"]:
        blocks = (term.block(a, b) for term, a, b in zip(self.terms, A, B, strict=True))
        return functools.reduce(self.join, blocks)


class Sum(Combination):
    """`k₁ + k₂ + …`."""

    join: ClassVar[Callable[..., Array]] = operator.add
    precedence: ClassVar[int] = SUM

    def validity(self, n_features: int) -> Validity:
        return weakest(*(term.validity(n_features) for term in self.terms))

    def strictness(self, outer: str | None) -> str | None:
        return outer

    def __repr__(self) -> str:
        return " + ".join(term.bracketed(PRODUCT) for term in self.terms)


class Product(Combination):
    """`k₁ * k₂ * …`."""

    join: ClassVar[Callable[..., Array]] = operator.mul
    precedence: ClassVar[int] = PRODUCT

    def validity(self, n_features: int) -> Validity:
        found = [term.validity(n_features) for term in self.terms]
        return weakest(*found) if self._only_scales() else multiplied(*found)

    def strictness(self, outer: str | None) -> str | None:
        return outer if self._only_scales() else "in a product"

    def _only_scales(self) -> bool:
        """Whether all factors but one are constants that act as weights."""
        weights = [isinstance(t, Constant) and t.validity(0) is Validity.PSD for t in self.terms]
        return weights.count(False) <= 1

    def __repr__(self) -> str:
        first, *rest = self.terms
        return " * ".join([first.bracketed(PRODUCT), *(term.bracketed(POWER) for term in rest)])


class Wrapper(Kernel):
    """A kernel that is made from one other. Its defaults defer to the inner kernel."""

    kernel: Kernel

    def __check_init__(self) -> None:
        if not isinstance(self.kernel, Kernel):
            raise TypeError(f"{type(self).__name__} takes a kernel first, not {self.kernel!r}.")

    def prepare(self, X: Float[Array, "n d"], origin: Float[Array, " d"]) -> Points:
        return self.kernel.prepare(X, origin)

    def validity(self, n_features: int) -> Validity:
        return self.kernel.validity(self.input_width(n_features))

    def strictness(self, outer: str | None) -> str | None:
        return outer


class Elementwise(Wrapper):
    """A scalar `profile` of another kernel's value."""

    @abc.abstractmethod
    def profile(self, value: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        """This kernel as an elementwise function of the inner one."""

    def evaluate(self, x: Float[Array, " d"], z: Float[Array, " d"]) -> Float[Array, ""]:
        return self.profile(self.kernel.evaluate(x, z))

    def block(self, A: Points, B: Points) -> Float[Array, "a b"]:
        return self.profile(self.kernel.block(A, B))


class Weighted(Elementwise):
    """`weight * kernel`."""

    weight: Value = parameter(1.0, domain=NON_NEGATIVE)
    precedence: ClassVar[int] = PRODUCT

    def profile(self, value: Array) -> Array:
        return self.weight * value

    def __repr__(self) -> str:
        return f"{show(self.marked('weight'))} * {self.kernel.bracketed(POWER)}"


class Power(Elementwise):
    """`kernel ** exponent`, for a positive integer."""

    exponent: int = eqx.field(static=True)
    precedence: ClassVar[int] = POWER

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "exponent", whole_number("A kernel's power", self.exponent, 1))

    def profile(self, value: Array) -> Array:
        return value**self.exponent

    def validity(self, n_features: int) -> Validity:
        found = self.kernel.validity(n_features)
        return found if self.exponent == 1 else multiplied(found)

    def strictness(self, outer: str | None) -> str | None:
        return outer if self.exponent == 1 else "under a power"

    def __repr__(self) -> str:
        return f"{self.kernel.bracketed(ATOM)} ** {self.exponent}"


class Mapped(Wrapper):
    """Another kernel on `inputs(X)`."""

    @abc.abstractmethod
    def inputs(self, X: Float[Array, "n d"]) -> Float[Array, "n e"]:
        """The rows that the inner kernel is given."""

    def evaluate(self, x: Float[Array, " d"], z: Float[Array, " d"]) -> Float[Array, ""]:
        return self.kernel.evaluate(self.inputs(x[None])[0], self.inputs(z[None])[0])

    def prepare(self, X: Float[Array, "n d"], origin: Float[Array, " d"]) -> Points:
        # No value depends on the origin, so no derivative need pass through it.
        return self.kernel.prepare(self.inputs(X), lax.stop_gradient(self.inputs(origin[None])[0]))

    def block(self, A: Points, B: Points) -> Float[Array, "a b"]:
        return self.kernel.block(A, B)

    def check_points(self, X: Float[np.ndarray, "n d"]) -> None:
        """Nothing is checked, since the inner kernel's rows are not known until evaluation."""


def _as_columns(columns: Any) -> tuple[int | str, ...]:
    if isinstance(columns, slice):
        if columns.stop is None or min(columns.start or 0, columns.stop) < 0:
            raise ValueError("A slice of columns needs an end, and no negative numbers.")
        columns = range(columns.stop)[columns]
    chosen = np.atleast_1d(np.asarray(columns, object)).tolist()
    flags = [isinstance(column, bool | np.bool_) for column in chosen]
    if all(flags):
        chosen = np.flatnonzero(chosen).tolist()
    mixed = any(flags) and not all(flags)
    if mixed or not chosen or not all(isinstance(c, str | numbers.Integral) for c in chosen):
        raise ValueError(f"on() takes one or more column numbers or names, but got {columns!r}.")
    return tuple(str(c) if isinstance(c, str) else int(c) for c in chosen)


class Columns(Mapped):
    """`kernel.on(columns)`."""

    columns: tuple[int | str, ...] = eqx.field(static=True, converter=_as_columns)

    def positions(self, width: int) -> list[int]:
        """The columns as numbers, checked: JAX would clamp an index that is out of range."""
        for column in self.columns:
            if isinstance(column, str):
                raise ValueError(
                    f"{self!r} uses the column name {column!r}, but the data has no names here. "
                    "Pass a DataFrame, or choose columns by number."
                )
            if not -width <= column < width:
                raise ValueError(
                    f"{self!r} uses column {column}, but the data has {width} columns, "
                    "numbered from 0."
                )
        return [int(column) for column in self.columns]

    def inputs(self, X: Float[Array, "n d"]) -> Float[Array, "n e"]:
        return X[:, np.array(self.positions(X.shape[1]))]

    def input_width(self, n_features: int) -> int:
        return len(self.columns)

    def check_points(self, X: Float[np.ndarray, "n d"]) -> None:
        self.kernel.check_points(X[:, self.positions(X.shape[1])])

    def __repr__(self) -> str:
        return f"{self.kernel.bracketed(ATOM)}.on({list(self.columns)})"


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Real | Marker) or eqx.is_array(value)


def _add(left: Kernel | Marked, right: Kernel | Marked) -> Kernel:
    """The sum of two kernels, of which one may be a number."""
    if not all(isinstance(side, Kernel) or _is_number(side) for side in (left, right)):
        return NotImplemented
    return Sum.of(*(side if isinstance(side, Kernel) else Constant(side) for side in (left, right)))


def _multiply(kernel: Kernel, other: Kernel | Marked) -> Kernel:
    """The product of a kernel and a kernel or a weight."""
    if isinstance(other, Kernel):
        return Product.of(kernel, other)
    return Weighted(kernel, other) if _is_number(other) else NotImplemented


def is_weighted(kernel: Kernel) -> bool:
    """Whether one of a kernel's parameters already scales it as a whole."""
    if isinstance(kernel, Mapped | Power | Product):
        return any(map(is_weighted, kernel.parts))
    return isinstance(kernel, Weighted | Constant)


def weigh_terms(kernel: Kernel) -> Kernel:
    """The same function, with a weight of one on each term of a sum that had none."""
    kernel = kernel.map_parts(weigh_terms)
    if isinstance(kernel, Sum):
        return kernel.map_parts(lambda term: term if is_weighted(term) else Weighted(term))
    return kernel


def with_parameters(kernel: Kernel, values: Mapping[str, Value]) -> Kernel:
    """A copy of `kernel` with new values, which are checked as its constructors would.

    A parameter keeps its markers unless the new value brings its own. The weight of an unweighted
    term of a sum may be set too.
    """
    known = uses_by_name(kernel)
    if not values.keys() <= known.keys():
        kernel = weigh_terms(kernel)
        known = uses_by_name(kernel)
    for name in values.keys() - known.keys():
        raise ValueError(f"The kernel has no parameter {name!r}. It has: {', '.join(known)}.")

    def rebuild(node: Kernel, own: dict[str, Value]) -> Kernel:
        marks = tuple(item for item in node.marks if not isinstance(own.get(item[0]), Marker))
        node = node.replace(marks=marks).with_own(own)
        node.__post_init__()
        return node

    return rewrite(kernel, values, rebuild)


def columns_read(kernel: Kernel, width: int) -> list[int]:
    """The columns that a kernel's values can depend on, among `width`."""
    if isinstance(kernel, Columns):
        return sorted({column % width for column in kernel.positions(width)})
    if isinstance(kernel, Mapped) or not kernel.parts:
        return list(range(width))
    return sorted({column for part in kernel.parts for column in columns_read(part, width)})


def bind_columns(kernel: Kernel, names: Iterable[Hashable] | None) -> Kernel:
    """`kernel` with the column names in `on` replaced by their positions among `names`.

    An integer in `on` is always a position. With `names=None`, any name is an error.
    """
    known = None if names is None else list(names)
    if isinstance(kernel, Columns):
        if known is None:
            # With no names, only the check for names applies: the width is not known.
            kernel.positions(sys.maxsize)
        else:
            kernel = kernel.replace(columns=tuple(_find(c, known) for c in kernel.columns))
            known = [known[position] for position in kernel.positions(len(known))]
    elif isinstance(kernel, Mapped):
        known = None
    return kernel.map_parts(lambda part: bind_columns(part, known))


def _find(column: int | str, names: list[Hashable]) -> int | str:
    """The position of a column that is given by name or by position."""
    if not isinstance(column, str):
        return column
    if names.count(column) > 1:
        raise ValueError(f"The data has several columns named {column!r}. Choose by number.")
    if column not in names:
        listed = ", ".join(map(repr, names[:30])) + ", …" * (len(names) > 30)
        raise ValueError(f"The kernel uses a column {column!r}, but is given only {listed}.")
    return names.index(column)


def bind_shape(kernel: Kernel, shape: tuple[int, ...]) -> Kernel:
    """`kernel` for points of this shape. A shape of one axis leaves it unchanged."""
    if len(shape) < 2:
        return kernel
    if kernel.point_shape not in (None, shape):
        raise ValueError(
            f"{kernel!r} was fitted to points of shape {kernel.point_shape}, not {shape}."
        )
    if isinstance(kernel, Mapped) or not kernel.parts:
        return kernel.replace(point_shape=shape)
    kernel = kernel.replace(point_shape=shape) if kernel.takes_shapes else kernel
    return kernel.map_parts(lambda part: bind_shape(part, shape))


def has_any_length(kernel: Kernel) -> bool:
    """Whether all its formulas compare sequences of any length."""
    if isinstance(kernel, Mapped) or not kernel.parts:
        return kernel.any_length or isinstance(kernel, Constant)
    return all(map(has_any_length, kernel.parts))


def bound_rows(
    kernel: Kernel, X: Any, name: str = "X", width: int = 0
) -> tuple[Kernel, Float[Array, "n d"]]:
    """A user's points as flat rows of floats, and the kernel that knows their shape.

    Strings are padded to at least `width`.
    """
    X = spelled(X, width) if any(node.takes_text for node in kernel.walk()) else X
    points = as_floats(X)
    check_integers(kernel, X, points.dtype)
    rows = points.reshape(len(points), math.prod(points.shape[1:])) if points.ndim > 2 else points
    return bind_shape(kernel, points.shape[1:]), as_rows(rows, name)


def check_integers(kernel: Kernel, X: ArrayLike, dtype: DTypeLike) -> None:
    """Raise if converting integer tokens to `dtype` would make different ones equal.

    A user's formula may treat integers as measurements, so it is refused only if two values in `X`
    do collide. A kernel on tokens is refused if any value is too large to be exact.
    """
    exact = any(node.needs_exact_integers for node in kernel.walk())
    if exact or any(node.takes_shapes for node in kernel.walk()):
        require_distinct(X, dtype, exact)


def same_width(kernel: Kernel, X: ArrayT, Z: ArrayT) -> tuple[ArrayT, ArrayT]:
    """Two sets of rows, checked to have one width, or padded to it if they are sequences."""
    if X.shape[1] != Z.shape[1] and has_any_length(kernel):
        return widened(X, Z.shape[1]), widened(Z, X.shape[1])
    check_widths(X.shape[1], Z.shape[1])
    return X, Z


@full_precision
def _pair(kernel: Kernel, x: ArrayLike, z: ArrayLike) -> Float[Array, ""]:
    """`kernel(x, z)`, by the kernel's definition."""
    names = common_names(index_names(x), index_names(z))
    x, z = (spelled([p])[0] if isinstance(p, str) else p for p in (x, z))
    x, z = jnp.atleast_1d(as_floats(x)), jnp.atleast_1d(as_floats(z))
    shaped = x.shape == z.shape and any(node.takes_shapes for node in kernel.walk())
    if (x.ndim != 1 or z.ndim != 1) and not shaped:
        raise ValueError(
            f"A kernel takes two points, but got shapes {x.shape} and {z.shape}. "
            "For matrices, use jaxkern.gram(kernel, X, Z)."
        )
    kernel = fresh_views(bind_shape(bind_columns(kernel, names), x.shape))
    (x,), (z,) = same_width(kernel, x.reshape(1, -1), z.reshape(1, -1))
    check_points(kernel, x[None], z[None])
    dtype = np.promote_types(x.dtype, z.dtype)
    return resolve(kernel, dtype).evaluate(x.astype(dtype), z.astype(dtype))
