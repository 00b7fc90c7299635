"""The class that every kernel extends."""

import abc
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, Self, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxkern.kernels.definiteness import Validity
from jaxkern.kernels.domains import Mark, Marker, show, unmark
from jaxkern.kernels.fields import Declaration, Parameter, Static, is_tunable, store

# Whatever `Kernel.prepare` returns: a pytree of arrays with one leading entry per row.
Points: TypeAlias = Any

# How tightly an expression binds when it is printed.
SUM, PRODUCT, POWER, ATOM = range(4)


class Kernel(eqx.Module):
    """A function of two points. It is an immutable pytree whose leaves are its parameters.

    A subclass lists its fields and writes `evaluate`. Fields declared with `parameter` or
    `length` have a domain and a power of length. Any other field that is not static holds
    kernels, or a pytree whose floats are real parameters.

    `prepare` and `block` together are a faster way to many values of `evaluate`.

    Attributes:
        declared: The validity of the formula. Override `validity` where that depends on the
            parameters or on the number of features.
    """

    marks: tuple[tuple[str, Mark], ...] = eqx.field(static=True, default=(), kw_only=True)

    declared: ClassVar[Validity] = Validity.UNKNOWN
    precedence: ClassVar[int] = ATOM
    # Makes `numpy_scalar * kernel` defer to `__rmul__`.
    __array_ufunc__: ClassVar[None] = None
    # Equinox builds a module for every method that is looked up, which costs a small fit a fifth
    # of its time.
    __getattribute__ = object.__getattribute__

    @abc.abstractmethod
    def evaluate(self, x: Float[Array, " d"], z: Float[Array, " d"]) -> Float[Array, ""]:
        """The formula, on one pair of points. Parameters have the points' dtype."""

    def prepare(self, X: Float[Array, "n d"], origin: Float[Array, " d"]) -> Points:
        """The work that is done once per row. `origin` is a point in the midst of the data."""
        return X

    def block(self, A: Points, B: Points) -> Float[Array, "a b"]:
        """The kernel between all rows of two sets that were prepared with one origin."""
        return jax.vmap(lambda x: jax.vmap(lambda z: self.evaluate(x, z))(B))(A)

    def inputs(self, X: Float[Array, "n d"]) -> Float[Array, "n e"]:
        """The rows that this kernel's parts are given when it is given `X`."""
        return X

    def input_width(self, n_features: int) -> int:
        """The number of columns of `inputs`."""
        return n_features

    def check_points(self, X: Float[np.ndarray, "n d"]) -> None:
        """Raise if a row of `X`, whose values are known, is no input of this kernel."""
        for part in self.parts:
            part.check_points(X)

    def validity(self, n_features: int) -> Validity:
        """What holds for every Gram matrix over points with that many features."""
        return self.declared

    def remedy(self, n_features: int) -> str | None:
        """What to use where this formula is not valid. With None, machines take it anyway."""
        if self.validity(n_features) is Validity.CONDITIONALLY_PSD:
            return "Use a PSD kernel, such as Gaussian()."
        return None

    def strictness(self, outer: str | None) -> str | None:
        """The place that obliges the parts to be PSD, given the one that obliges this kernel."""
        return None

    def spread(self, X: Float[Array, "n d"], share: Float[Array, " n"]) -> Float[Array, " d"]:
        """Each feature's mean square, as this kernel sees it, under weights that sum to one."""
        # Subtracting a row first makes a constant feature's spread exactly zero.
        X = X - X[share.argmax()][None, :]
        centred = X - (share[:, None] * X).sum(axis=0, keepdims=True)
        return (share[:, None] * centred**2).sum(axis=0)

    def __call__(self, x: ArrayLike, z: ArrayLike) -> Float[Array, ""]:
        """The kernel's value on one pair of points."""
        from jaxkern.kernels.gram import pair

        return pair(self, x, z)

    def __add__(self, other: Any) -> "Kernel":
        from jaxkern.kernels.algebra import add

        return add(self, other)

    def __radd__(self, other: Any) -> "Kernel":
        from jaxkern.kernels.algebra import add

        # The built-in `sum` starts from the integer 0.
        return self if isinstance(other, int) and other == 0 else add(other, self)

    def __mul__(self, other: Any) -> "Kernel":
        from jaxkern.kernels.algebra import multiply

        return multiply(self, other)

    __rmul__ = __mul__

    def __pow__(self, exponent: int) -> "Kernel":
        from jaxkern.kernels.algebra import Power

        return Power(self, exponent)

    def on(self, columns: Any) -> "Kernel":
        """This kernel applied to some columns only: numbers, names, a slice or a mask."""
        from jaxkern.kernels.algebra import Columns

        return Columns(self, columns)

    def __post_init__(self) -> None:
        marks = dict(self.marks)

        def accept(name: str, given: Any, declaration: Declaration | None) -> Any:
            value, mark = unmark(given)
            if mark != Mark():
                marks[name] = mark
            title = f"{type(self).__name__}'s {name}"
            value = store(title, value)
            if value is None and not (declaration and declaration.power):
                raise ValueError(f"{title} cannot be set from the data: give it a value.")
            if declaration and not declaration.rank and np.ndim(value) > declaration.per_feature:
                allowed = "one number" + " or one per feature" * declaration.per_feature
                raise ValueError(f"{title} must be {allowed}, but has shape {np.shape(value)}.")
            Parameter(value, declaration or Declaration(), marks.get(name, Mark())).check(title)
            return value

        for name, value in self._visit(accept).items():
            object.__setattr__(self, name, value)
        object.__setattr__(self, "marks", tuple(sorted(marks.items())))

    def _visit(self, visit: Callable[[str, Any, Declaration | None], Any]) -> dict[str, Any]:
        """The fields that hold this kernel's own parameters, with `visit` applied to each."""

        def visit_leaf(field: str, path: Any, leaf: Any) -> Any:
            if not is_tunable(leaf):
                return leaf if eqx.is_array(leaf) else Static(leaf)
            inner = jax.tree_util.keystr(path, simple=True, separator="_")
            name = inner if field == "params" and inner else "_".join(filter(None, [field, inner]))
            return visit(name, leaf, None)

        changed = {}
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if "declaration" in field.metadata:
                changed[field.name] = visit(field.name, value, field.metadata["declaration"])
            elif not (field.metadata.get("static") or "data" in field.metadata or _kernels(value)):
                changed[field.name] = jax.tree.map_with_path(
                    lambda path, leaf, name=field.name: visit_leaf(name, path, leaf),
                    value,
                    is_leaf=lambda leaf: isinstance(leaf, Marker),
                )
        return changed

    def own_parameters(self) -> dict[str, Parameter]:
        """This kernel's parameters, without those of its parts."""
        found, marks = {}, dict(self.marks)

        def collect(name: str, value: Any, declaration: Declaration | None) -> None:
            found[name] = Parameter(value, declaration or Declaration(), marks.get(name, Mark()))

        self._visit(collect)
        return found

    def with_own(self, values: Mapping[str, Any]) -> Self:
        """A copy with some of its own parameters replaced, unchecked."""
        return self.replace(**self._visit(lambda name, value, _: values.get(name, value)))

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields replaced, unchecked."""
        copy = object.__new__(type(self))
        for field in dataclasses.fields(self):
            object.__setattr__(copy, field.name, changes.get(field.name, getattr(self, field.name)))
        return copy

    @property
    def parts(self) -> tuple["Kernel", ...]:
        """The kernels that this one is directly made of."""
        fields = dataclasses.fields(self)
        return tuple(part for field in fields for part in _kernels(getattr(self, field.name)))

    def map_parts(self, change: Callable[["Kernel"], "Kernel"]) -> Self:
        """A copy with `change` applied to each of `parts`, in order."""
        changes: dict[str, Any] = {}
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if parts := tuple(map(change, _kernels(value))):
                changes[field.name] = parts[0] if isinstance(value, Kernel) else type(value)(parts)
        return self.replace(**changes)

    @classmethod
    def is_builtin(cls) -> bool:
        """Whether the formula is this package's. A user's subclass may have changed it."""
        return cls.__module__.startswith(f"{__package__}.")

    def walk(self) -> Iterator["Kernel"]:
        """This kernel and every kernel inside it, parents first."""
        yield self
        for part in self.parts:
            yield from part.walk()

    def marked(self, name: str) -> Any:
        """A field as it would be passed to the constructor, markers included."""
        return dict(self.marks).get(name, Mark()).wrap(getattr(self, name))

    def bracketed(self, precedence: int) -> str:
        """The printed expression, in brackets unless it binds at least as tightly as asked."""
        return repr(self) if self.precedence >= precedence else f"({self!r})"

    def __repr__(self) -> str:
        arguments = []
        for field in sorted(dataclasses.fields(self), key=lambda field: bool(field.kw_only)):
            text = show(self.marked(field.name))
            if field.name != "marks" and text != show(field.default):
                arguments.append(f"{field.name}={text}")
        return f"{type(self).__name__}({', '.join(arguments)})"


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

    def check_width(self, name: str, n_features: int) -> None:
        """Raise unless the parameter `name` is one number or has one per feature."""
        shape = np.shape(getattr(self, name))
        if shape not in ((), (n_features,)):
            raise ValueError(
                f"{type(self).__name__} has {shape[0]} values of {name}, but the data has "
                f"{n_features} features. Give one value, or one per feature."
            )


def _kernels(value: Any) -> tuple[Kernel, ...]:
    items = value if isinstance(value, tuple | list) else (value,)
    return tuple(items) if all(isinstance(item, Kernel) for item in items) else ()
