"""Where a parameter may lie, and the markers with which a user narrows that."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float

# For a function that returns NumPy's arrays if it is given those, and JAX's if it is given those.
ArrayT = TypeVar("ArrayT", np.ndarray, Array)
# A parameter's value. A constructor takes a number, an array, a marker or None, and stores float64
# NumPy, a tracer or None. A formula reads a JAX array. No one static type covers all three stages.
Value: TypeAlias = Any


@dataclasses.dataclass(frozen=True)
class Domain:
    """An interval of valid values.

    Attributes:
        wording: Completes "must be ..." in an error message.
        open_below: Whether `lower` itself is excluded.
        keeps_sign: Whether tuning changes only the magnitude. Zero then stays zero.
    """

    wording: str
    lower: float = -math.inf
    upper: float = math.inf
    open_below: bool = False
    keeps_sign: bool = False

    def check(self, name: str, value: Value) -> None:
        """Raise unless `value` is in the domain. A traced value cannot be checked."""
        if value is None or isinstance(value, jax.core.Tracer):
            return
        value = np.asarray(value)
        if not np.all(self.contains(value)):
            raise ValueError(f"{name} must be {self.wording}, but it is {value}.")

    def contains(self, value: ArrayT) -> ArrayT:
        """Whether each entry of a NumPy or JAX array is in the domain."""
        above = value > self.lower if self.open_below else value >= self.lower
        return above & (value <= self.upper) & (abs(value) < math.inf)


def nan_unless(valid: Bool[ArrayLike, "..."], value: Float[Array, "..."]) -> Float[Array, "..."]:
    """`value` if `valid`, else NaN with a NaN derivative. A traced check cannot raise."""
    return value * jnp.where(valid, 1, jnp.nan).astype(value.dtype)


REAL = Domain("finite")
SIGNED = Domain("finite", keeps_sign=True)
POSITIVE = Domain("positive and finite", lower=0.0, open_below=True, keeps_sign=True)
NON_NEGATIVE = Domain("finite and not negative", lower=0.0, keeps_sign=True)


@dataclasses.dataclass(frozen=True)
class Mark:
    """What markers said about one parameter. It is static, so it never holds the value."""

    fixed: bool = False
    domain: Domain | None = None
    shared: str | None = None

    def wrap(self, value: Value) -> Value:
        """Put `value` back inside the markers that this mark came from."""
        if self.domain == POSITIVE:
            value = Positive(value)
        elif self.domain is not None:
            value = Bounded(value, self.domain.lower, self.domain.upper)
        if self.fixed:
            value = Fixed(value)
        return value if self.shared is None else Shared(self.shared, value)


class Marker(eqx.Module):
    """Stands in place of a number and says how it may be tuned. Markers nest."""

    value: eqx.AbstractVar[Value]

    def amend(self, mark: Mark) -> Mark:
        """`mark` with what this marker says added to it."""
        raise NotImplementedError


class Fixed(Marker):
    """A value that is never tuned. Its gradient is zero."""

    value: Value = None

    def amend(self, mark: Mark) -> Mark:
        return dataclasses.replace(mark, fixed=True)

    def __repr__(self) -> str:
        return f"Fixed({show(self.value)})"


class Positive(Marker):
    """A value that stays above zero, and is tuned on a logarithmic scale."""

    value: Value

    def __check_init__(self) -> None:
        POSITIVE.check("A Positive value", unmark(self.value)[0])

    def amend(self, mark: Mark) -> Mark:
        return dataclasses.replace(mark, domain=mark.domain or POSITIVE)

    def __repr__(self) -> str:
        return f"Positive({show(self.value)})"


class Bounded(Marker):
    """A value that is tuned between `lower` and `upper`, both finite."""

    value: Value = eqx.field()
    lower: float = eqx.field(static=True, converter=float)
    upper: float = eqx.field(static=True, converter=float)

    def __check_init__(self) -> None:
        if not -math.inf < self.lower < self.upper < math.inf:
            raise ValueError(
                "Bounded(value, lower, upper) needs finite bounds with lower < upper, "
                f"but they are {self.lower} and {self.upper}."
            )
        self._domain().check("A Bounded value", unmark(self.value)[0])

    def _domain(self) -> Domain:
        return Domain(f"between {self.lower} and {self.upper}", self.lower, self.upper)

    def amend(self, mark: Mark) -> Mark:
        return dataclasses.replace(mark, domain=self._domain())

    def __repr__(self) -> str:
        return f"Bounded({show(self.value)}, {self.lower!r}, {self.upper!r})"


class Shared(Marker):
    """One value, called `name`, that is used wherever that name appears."""

    value: Value
    name: str = eqx.field(static=True)

    def __init__(self, name: str, value: Value = None) -> None:
        self.name, self.value = name, value

    def __check_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name.isidentifier():
            raise ValueError(
                f"Shared takes a name first, as in Shared('width', 1.0), but got {self.name!r}."
            )

    def amend(self, mark: Mark) -> Mark:
        return dataclasses.replace(mark, shared=self.name)

    def __repr__(self) -> str:
        return f"Shared({self.name!r}, {show(self.value)})"


MARKERS = {marker.__name__: marker for marker in (Bounded, Fixed, Positive, Shared)}
# A number or an array, bare or inside markers.
Marked: TypeAlias = ArrayLike | Marker


def unmark(value: Value) -> tuple[Value, Mark]:
    """Split a value that may be wrapped in markers into the bare value and its mark."""
    if not isinstance(value, Marker):
        return value, Mark()
    bare, mark = unmark(value.value)
    return bare, value.amend(mark)


def show(value: object) -> str:
    """Python source for a value, with arrays as lists and floats to the last digit."""
    concrete = eqx.is_array(value) and not isinstance(value, jax.core.Tracer)
    return repr(np.asarray(value).tolist() if concrete else value)


def name_of(function: Callable[..., object]) -> str:
    """The name of a user's function, or of the class of a callable object."""
    return getattr(function, "__name__", type(function).__name__)
