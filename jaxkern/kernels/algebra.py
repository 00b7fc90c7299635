"""Kernels made of kernels: sums, products, functions of a kernel and choices of columns."""

import abc
import functools
import numbers
import operator
import sys
from collections.abc import Iterable
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxkern.kernels.base import ATOM, POWER, PRODUCT, SUM, Kernel, Points
from jaxkern.kernels.definiteness import Validity, multiplied, weakest
from jaxkern.kernels.domains import NON_NEGATIVE, Marker, show
from jaxkern.kernels.dot import Constant
from jaxkern.kernels.fields import parameter, whole_number


class Combination(Kernel):
    """Several kernels on the same points, whose values are joined by one operation."""

    terms: tuple[Kernel, ...]
    join: eqx.AbstractClassVar[Any]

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

    join: ClassVar[Any] = operator.add
    precedence: ClassVar[int] = SUM

    def validity(self, n_features: int) -> Validity:
        return weakest(*(term.validity(n_features) for term in self.terms))

    def strictness(self, outer: str | None) -> str | None:
        return outer

    def __repr__(self) -> str:
        return " + ".join(term.bracketed(PRODUCT) for term in self.terms)


class Product(Combination):
    """`k₁ * k₂ * …`."""

    join: ClassVar[Any] = operator.mul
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
    """A kernel that is made from one other. Its defaults are those that change nothing."""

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

    weight: Any = parameter(1.0, domain=NON_NEGATIVE)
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


class Exp(Elementwise):
    """`exp(kernel)`, which is PSD even if the kernel is only conditionally so."""

    def profile(self, value: Array) -> Array:
        return jnp.exp(value)

    def validity(self, n_features: int) -> Validity:
        found = self.kernel.validity(n_features)
        return Validity.PSD if found is Validity.CONDITIONALLY_PSD else found

    def strictness(self, outer: str | None) -> str | None:
        return None

    def __repr__(self) -> str:
        return f"Exp({self.kernel!r})"


class Normalized(Wrapper):
    """`k(x, z) / √|k(x, x)·k(z, z)|`: the cosine in feature space, and zero at its origin."""

    def inverse_norm(self, x: Float[Array, " d"]) -> Float[Array, ""]:
        square = jnp.abs(self.kernel.evaluate(x, x))
        return jnp.where(square == 0, 0, lax.rsqrt(jnp.where(square == 0, 1, square)))

    def evaluate(self, x: Float[Array, " d"], z: Float[Array, " d"]) -> Float[Array, ""]:
        return self.kernel.evaluate(x, z) * (self.inverse_norm(x) * self.inverse_norm(z))

    def prepare(self, X: Float[Array, "n d"], origin: Float[Array, " d"]) -> Points:
        return self.kernel.prepare(X, origin), jax.vmap(self.inverse_norm)(X)

    def block(self, A: Points, B: Points) -> Float[Array, "a b"]:
        return self.kernel.block(A[0], B[0]) * (A[1][:, None] * B[1][None, :])

    def validity(self, n_features: int) -> Validity:
        return multiplied(self.kernel.validity(n_features))

    def strictness(self, outer: str | None) -> str | None:
        return "inside Normalized"

    def __repr__(self) -> str:
        return f"Normalized({self.kernel!r})"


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
        """The mapped rows are not known before the kernel is evaluated."""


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


def columns_read(kernel: Kernel, width: int) -> list[int]:
    """The columns that a kernel's values can depend on, among `width`."""
    if isinstance(kernel, Columns):
        return sorted({column % width for column in kernel.positions(width)})
    if isinstance(kernel, Mapped) or not kernel.parts:
        return list(range(width))
    return sorted({column for part in kernel.parts for column in columns_read(part, width)})


def bind_columns(kernel: Kernel, names: Iterable[Any] | None) -> Kernel:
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


def _find(column: int | str, names: list[Any]) -> int | str:
    if not isinstance(column, str):
        return column
    if names.count(column) > 1:
        raise ValueError(f"The data has several columns named {column!r}. Choose by number.")
    if column not in names:
        listed = ", ".join(map(repr, names[:30])) + ", …" * (len(names) > 30)
        raise ValueError(f"The kernel uses a column {column!r}, but is given only {listed}.")
    return names.index(column)


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real | Marker) or eqx.is_array(value)


def add(left: Any, right: Any) -> Kernel:
    """The sum of two kernels, of which one may be a number."""
    if not all(isinstance(side, Kernel) or _is_number(side) for side in (left, right)):
        return NotImplemented
    return Sum.of(*(Constant(side) if _is_number(side) else side for side in (left, right)))


def multiply(kernel: Kernel, other: Any) -> Kernel:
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
