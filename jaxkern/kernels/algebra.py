"""Kernels made of kernels: sums, products, weights and choices of columns."""

import functools
import numbers
import operator
from typing import Any, ClassVar

import equinox as eqx
import numpy as np
from jaxtyping import Array, Float

from jaxkern.kernels.base import ATOM, POWER, PRODUCT, SUM, Kernel, Points
from jaxkern.kernels.domains import NON_NEGATIVE, Marker, show
from jaxkern.kernels.dot import Constant
from jaxkern.kernels.fields import parameter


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

    def __repr__(self) -> str:
        return " + ".join(term.bracketed(PRODUCT) for term in self.terms)


class Product(Combination):
    """`k₁ * k₂ * …`."""

    join: ClassVar[Any] = operator.mul
    precedence: ClassVar[int] = PRODUCT

    def __repr__(self) -> str:
        first, *rest = self.terms
        return " * ".join([first.bracketed(PRODUCT), *(term.bracketed(POWER) for term in rest)])


class Weighted(Kernel):
    """`weight * kernel`."""

    kernel: Kernel
    weight: Any = parameter(1.0, domain=NON_NEGATIVE)
    precedence: ClassVar[int] = PRODUCT

    def evaluate(self, x: Float[Array, " d"], z: Float[Array, " d"]) -> Float[Array, ""]:
        return self.weight * self.kernel.evaluate(x, z)

    def prepare(self, X: Float[Array, "n d"], origin: Float[Array, " d"]) -> Points:
        return self.kernel.prepare(X, origin)

    def block(self, A: Points, B: Points) -> Float[Array, "a b"]:
        return self.weight * self.kernel.block(A, B)

    def __repr__(self) -> str:
        return f"{show(self.marked('weight'))} * {self.kernel.bracketed(POWER)}"


def _as_columns(columns: Any) -> tuple[int, ...]:
    if isinstance(columns, slice):
        if columns.stop is None or min(columns.start or 0, columns.stop) < 0:
            raise ValueError("A slice of columns needs an end, and no negative numbers.")
        columns = range(columns.stop)[columns]
    chosen = np.atleast_1d(columns)
    if chosen.dtype == bool:
        chosen = np.flatnonzero(chosen)
    if chosen.ndim != 1 or not chosen.size or chosen.dtype.kind not in "iu":
        raise ValueError(f"on() takes one or more column numbers, but got {columns!r}.")
    return tuple(chosen.tolist())


class Columns(Kernel):
    """`kernel.on(columns)`."""

    kernel: Kernel
    columns: tuple[int, ...] = eqx.field(static=True, converter=_as_columns)

    def inputs(self, X: Float[Array, "*n d"]) -> Float[Array, "*n e"]:
        width = X.shape[-1]
        # JAX would clamp an index that is out of range.
        for column in self.columns:
            if not -width <= column < width:
                raise ValueError(
                    f"{self!r} uses column {column}, but the data has {width} columns, "
                    "numbered from 0."
                )
        return X[..., np.array(self.columns)]

    def evaluate(self, x: Float[Array, " d"], z: Float[Array, " d"]) -> Float[Array, ""]:
        return self.kernel.evaluate(self.inputs(x), self.inputs(z))

    def prepare(self, X: Float[Array, "n d"], origin: Float[Array, " d"]) -> Points:
        return self.kernel.prepare(self.inputs(X), self.inputs(origin))

    def block(self, A: Points, B: Points) -> Float[Array, "a b"]:
        return self.kernel.block(A, B)

    def __repr__(self) -> str:
        return f"{self.kernel.bracketed(ATOM)}.on({list(self.columns)})"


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
    if isinstance(kernel, Columns | Product):
        return any(map(is_weighted, kernel.parts))
    return isinstance(kernel, Weighted | Constant)


def weigh_terms(kernel: Kernel) -> Kernel:
    """The same function, with a weight of one on each term of a sum that had none."""
    kernel = kernel.map_parts(weigh_terms)
    if isinstance(kernel, Sum):
        return kernel.map_parts(lambda term: term if is_weighted(term) else Weighted(term))
    return kernel
