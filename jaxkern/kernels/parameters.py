"""How a kernel declares and stores its parameters, and how they are read and set by name."""

import collections
import dataclasses
import inspect
import numbers
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import PyTree

from jaxkern.kernels.domains import (
    POSITIVE,
    REAL,
    SIGNED,
    Domain,
    Mark,
    Marker,
    Value,
    nan_unless,
    show,
    unmark,
)

K = TypeVar("K", bound="Parametrized")
# The fields that a kernel sets itself, and which its printed form leaves out.
BOOKKEEPING = ("marks", "point_shape")


@dataclasses.dataclass(frozen=True)
class Declaration:
    """What a kernel says about one of its parameters.

    Attributes:
        power: Its power of length: multiplying the data by `s` and the parameter by `s**power`
            leaves the kernel's shape unchanged.
        start: A value left out becomes `start * spread**power`, for the data's spread.
        per_feature: Whether it may hold one value per feature.
        rank: Its number of axes, if it is not one number or one per feature.
    """

    domain: Domain = REAL
    power: float = 0.0
    start: float = 1.0
    per_feature: bool = False
    rank: int = 0

    def check_shape(self, name: str, value: Value) -> None:
        """Raise unless `value` is one number, or a vector where one per feature is allowed.

        The shape of a parameter with a `rank` is for its kernel to check.
        """
        if not self.rank and np.ndim(value) > (1 if self.per_feature else 0):
            allowed = "one number or one per feature" if self.per_feature else "one number"
            raise ValueError(f"{name} must be {allowed}, but has shape {np.shape(value)}.")


@dataclasses.dataclass(frozen=True)
class Parameter:
    """A value, or None when it is left to the data, with all that is known about it."""

    value: Value
    declaration: Declaration = dataclasses.field(default_factory=Declaration)
    mark: Mark = dataclasses.field(default_factory=Mark)

    @property
    def domain(self) -> Domain:
        return self.mark.domain or self.declaration.domain

    def check(self, name: str) -> None:
        """Raise if the value, or the range that a marker allows, leaves the declared domain."""
        self.declaration.domain.check(name, self.value)
        self.domain.check(name, self.value)
        declared = self.declaration.domain
        if self.mark.domain and self.domain.lower < declared.lower:
            raise ValueError(f"{name} must be {declared.wording}: raise its lower bound.")


def parameter(
    default: Value = None,
    *,
    domain: Domain = POSITIVE,
    power: float = 0.0,
    start: float = 1.0,
    per_feature: bool = False,
) -> Value:
    """Declare a field of a kernel as a parameter.

    Args:
        default: Its value if none is given. None leaves it to the data, which needs a `power`.
            It may be an array of any shape, and so may the value that is given.
        domain: Where it may lie: `POSITIVE`, `NON_NEGATIVE`, `REAL`, or `SIGNED` for any value
            whose sign tuning keeps. They are in `jaxkern.kernels.domains`.
        power: Its power of length: multiplying the data by `s` and the parameter by `s**power`
            leaves the kernel's shape unchanged.
        start: A value left out becomes `start * spread**power`, for the data's spread.
        per_feature: Whether it may hold one value per feature.
    """
    declaration = Declaration(domain, power, start, per_feature)
    # A dataclass takes no array as a default.
    if eqx.is_array(default) or isinstance(default, list):
        default = _as_tuples(np.asarray(default).tolist())
    return eqx.field(default=default, metadata={"declaration": declaration})


def _as_tuples(value: object) -> object:
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value


def length(power: float = 1.0, start: float = 1.0) -> Value:
    """Declare the parameter that scales a kernel's input: one number, or one per feature.

    `power` and `start` are as for `parameter`. A `sigma` has power 1, and RBF's `gamma` has −2.
    """
    return parameter(power=power, start=start, per_feature=True)


def data(**options: Any) -> Any:
    """Declare a field that holds an array which is traced but is no parameter."""
    return eqx.field(metadata={"data": True}, **options)


class Static(eqx.Module):
    """Wraps a leaf of a user's parameters, such as an integer, that JAX must not trace."""

    value: object = eqx.field(static=True)


def thaw(tree: PyTree) -> PyTree:
    """A user's parameters with each `Static` unwrapped, as their formula expects them."""
    return jax.tree.map(
        lambda leaf: leaf.value if isinstance(leaf, Static) else leaf,
        tree,
        is_leaf=lambda leaf: isinstance(leaf, Static),
    )


def store(name: str, value: Value) -> Value:
    """`value` as float64 NumPy, which unlike `jnp.asarray` never rounds, or as a tracer."""
    if value is None or isinstance(value, jax.core.Tracer):
        return value
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value)):
        return jnp.asarray(value)
    array = np.asarray(value)
    if array.dtype.kind not in "fiu":
        raise TypeError(f"{name} must be a number or an array of numbers, but it is {value!r}.")
    return array.astype(np.float64)[()]


def is_tunable(leaf: object) -> bool:
    """Whether a leaf of a user's parameters is a parameter, and not structure or indices."""
    return isinstance(leaf, float | Marker) or eqx.is_inexact_array(leaf)


def whole_number(title: str, value: object, least: int = 0, most: int = 1000) -> int:
    """`value` as an `int`, for a field that is structure and not a parameter."""
    if not isinstance(value, numbers.Integral) or not least <= int(value) <= most:
        raise ValueError(f"{title} must be an integer from {least} to {most}, but it is {value!r}.")
    return int(value)


class Parametrized(eqx.Module):
    """The base of `Kernel` that stores its parameters, and walks the kernels inside it."""

    marks: tuple[tuple[str, Mark], ...] = eqx.field(static=True, default=(), kw_only=True)

    # Skip Equinox's wrapping of each bound method in a module, which costs a small fit a fifth
    # of its time.
    __getattribute__ = object.__getattribute__

    def __init_subclass__(cls, **options: Any) -> None:
        """A field that is annotated as `int`, `bool` or `str` is a setting, and so static."""
        super().__init_subclass__(**options)
        for name, kind in inspect.get_annotations(cls).items():
            given = vars(cls).get(name, dataclasses.MISSING)
            plain = kind in (int, bool, str, "int", "bool", "str")
            if plain and not isinstance(given, dataclasses.Field):
                setattr(cls, name, eqx.field(static=True, default=given))

    def __post_init__(self) -> None:
        marks = dict(self.marks)

        def accept(name: str, given: Value, declaration: Declaration | None) -> Value:
            value, mark = unmark(given)
            if mark != Mark():
                marks[name] = mark
            title = f"{type(self).__name__}'s {name}"
            value = store(title, value)
            if value is None and not (declaration and declaration.power):
                raise ValueError(f"{title} cannot be set from the data: give it a value.")
            # A user's own parameter may have any shape, unless it is one per feature.
            if declaration and (declaration.per_feature or self.is_builtin()):
                declaration.check_shape(title, value)
            Parameter(value, declaration or Declaration(), marks.get(name, Mark())).check(title)
            return value

        for name, value in self._visit(accept).items():
            object.__setattr__(self, name, value)
        object.__setattr__(self, "marks", tuple(sorted(marks.items())))

    @classmethod
    def is_builtin(cls) -> bool:
        """Whether the formula is this package's. A user's subclass may have changed it."""
        return cls.__module__.startswith(f"{__package__}.")

    def _visit(self, visit: Callable[[str, Value, Declaration | None], Value]) -> dict[str, PyTree]:
        """The fields that hold this kernel's own parameters, with `visit` applied to each."""

        def visit_leaf(field: str, path: jax.tree_util.KeyPath, leaf: object) -> object:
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
            elif not (field.metadata.get("static") or "data" in field.metadata or _parts(value)):
                changed[field.name] = jax.tree.map_with_path(
                    lambda path, leaf, name=field.name: visit_leaf(name, path, leaf),
                    value,
                    is_leaf=lambda leaf: isinstance(leaf, Marker),
                )
        return changed

    def own_parameters(self) -> dict[str, Parameter]:
        """This kernel's parameters, without those of its parts."""
        found, marks = {}, dict(self.marks)

        def collect(name: str, value: Value, declaration: Declaration | None) -> None:
            found[name] = Parameter(value, declaration or Declaration(), marks.get(name, Mark()))

        self._visit(collect)
        return found

    def with_own(self, values: Mapping[str, Value]) -> Self:
        """A copy with some of its own parameters replaced, unchecked."""
        return self.replace(**self._visit(lambda name, value, _: values.get(name, value)))

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields replaced, unchecked."""
        copy = object.__new__(type(self))
        for field in dataclasses.fields(self):
            object.__setattr__(copy, field.name, changes.get(field.name, getattr(self, field.name)))
        return copy

    @property
    def parts(self) -> tuple[Any, ...]:
        """The kernels that this one is directly made of."""
        fields = dataclasses.fields(self)
        return tuple(part for field in fields for part in _parts(getattr(self, field.name)))

    def map_parts(self, change: Callable[[Any], Any]) -> Self:
        """A copy with `change` applied to each of `parts`, in order."""
        changes: dict[str, Any] = {}
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if parts := tuple(map(change, _parts(value))):
                changes[field.name] = (
                    parts[0] if isinstance(value, Parametrized) else type(value)(parts)
                )
        return self.replace(**changes)

    def walk(self) -> Iterator[Any]:
        """This kernel and every kernel inside it, parents first."""
        yield self
        for part in self.parts:
            yield from part.walk()

    def marked(self, name: str) -> Value:
        """A field as it would be passed to the constructor, markers included."""
        return dict(self.marks).get(name, Mark()).wrap(getattr(self, name))

    def __repr__(self) -> str:
        arguments = []
        for field in sorted(dataclasses.fields(self), key=lambda field: bool(field.kw_only)):
            text = show(self.marked(field.name))
            if field.name not in BOOKKEEPING and text != show(field.default):
                arguments.append(f"{field.name}={text}")
        return f"{type(self).__name__}({', '.join(arguments)})"


def _parts(value: object) -> tuple[Parametrized, ...]:
    items = value if isinstance(value, tuple | list) else (value,)
    return tuple(items) if all(isinstance(item, Parametrized) for item in items) else ()


def parameters(kernel: Parametrized) -> dict[str, Value]:
    """A kernel's parameters by name. A length that is left to the data is None.

    A name is prefixed by its kernel's when the expression has several, and kernels of one kind
    are numbered. A `Shared` parameter goes by its own name.

    Examples:
        >>> import jaxkern as jk
        >>> jk.parameters(jk.Gaussian(1.5))
        {'sigma': 1.5}
        >>> jk.parameters(2.0 * jk.Gaussian(1.5) + jk.Gaussian())
        {'gaussian_1__weight': 2.0, 'gaussian_1__sigma': 1.5, 'gaussian_2__sigma': None}
    """
    return {name: plain(found.value) for name, found in describe(kernel).items()}


def plain(value: Value) -> Value:
    """A concrete scalar as a Python float, and anything else as it is."""
    concrete = value is not None and not isinstance(value, jax.core.Tracer)
    return float(value) if concrete and np.ndim(value) == 0 else value


def describe(kernel: Parametrized) -> dict[str, Parameter]:
    """Every parameter by name. A shared one has the value of its first use that has any."""
    return {name: _merge(name, uses) for name, uses in uses_by_name(kernel).items()}


def substitute(kernel: K, values: Mapping[str, Value]) -> K:
    """A copy of `kernel` with new values, unchecked."""
    return rewrite(kernel, values, Parametrized.with_own)


def spread_shared(kernel: K) -> K:
    """A copy in which every use of a shared parameter has the value that one of them was given."""
    if not any(mark.shared for node in kernel.walk() for _, mark in node.marks):
        return kernel
    shared = {name: found.value for name, found in describe(kernel).items() if found.mark.shared}
    return substitute(kernel, shared)


def resolve(kernel: K, dtype: DTypeLike) -> K:
    """The kernel as formulas see it: in `dtype`, with fixed and shared parameters enforced.

    A value outside its domain, which tracing hid from the constructor, becomes NaN.
    """
    values = {}
    for name, uses in uses_by_name(kernel).items():
        merged = _merge(name, uses)
        if merged.value is None:
            raise ValueError(
                f"{kernel!r} leaves {name} to the data. Give it a value, or set it with "
                "jaxkern.initialize(kernel, X)."
            )
        value = jnp.asarray(merged.value, dtype)
        if len(uses) > 1:
            # Every use gets an equal share of the gradient, so descent keeps them equal.
            given = [jnp.asarray(use.value, dtype) for use in uses if use.value is not None]
            tangents = sum(v - lax.stop_gradient(v) for v in given)
            value = lax.stop_gradient(value) + tangents / len(given)
        for domain in dict.fromkeys([merged.declaration.domain, merged.domain]):
            if domain not in (REAL, SIGNED):
                value = nan_unless(domain.contains(value), value)
        values[name] = lax.stop_gradient(value) if merged.mark.fixed else value
    return substitute(kernel, values)


def _merge(name: str, uses: list[Parameter]) -> Parameter:
    """The uses of a parameter as one, with the narrowest domain, and fixed if any use is."""
    if len(uses) == 1:
        return uses[0]
    given = [use.value for use in uses if use.value is not None]
    concrete = [value for value in given if not isinstance(value, jax.core.Tracer)]
    if any(not np.array_equal(value, concrete[0]) for value in concrete):
        raise ValueError(f"Shared({name!r}) is given different values: {concrete}. Use one.")
    narrowest = max(uses, key=lambda use: (use.domain.lower, -use.domain.upper))
    mark = dataclasses.replace(narrowest.mark, fixed=any(use.mark.fixed for use in uses))
    return Parameter(given[0] if given else None, narrowest.declaration, mark)


def uses_by_name(kernel: Parametrized) -> dict[str, list[Parameter]]:
    """Every use of each parameter, by its full name. Only a shared one has several."""
    uses = collections.defaultdict(list)
    for node, names in zip(kernel.walk(), full_names(kernel), strict=True):
        for own, found in node.own_parameters().items():
            uses[names[own]].append(found)
    return dict(uses)


def rewrite(
    kernel: K, values: Mapping[str, Value], rebuild: Callable[[K, dict[str, Value]], K]
) -> K:
    """A copy in which `rebuild(node, own)` replaces each node that has one of these `values`."""
    names = iter(full_names(kernel))

    def visit(node: K) -> K:
        own = {own: values[name] for own, name in next(names).items() if name in values}
        return (rebuild(node, own) if own else node).map_parts(visit)

    return visit(kernel)


def full_names(kernel: Parametrized) -> list[dict[str, str]]:
    """For each kernel in `kernel.walk()`, the full names of its own parameters."""
    nodes = list(kernel.walk())
    kinds = [_snake(type(node).__name__) for node in nodes if not node.parts]
    labels = [
        f"{kind}_{kinds[: i + 1].count(kind)}" if kinds.count(kind) > 1 else kind
        for i, kind in enumerate(kinds)
    ]
    marks = [mark for node in nodes for _, mark in node.marks]
    taken = collections.Counter({mark.shared for mark in marks})
    prefixes, position = [], 0
    for node in nodes:
        # A wrapper is named after the formulas inside it, so a new weight renames nothing.
        inside = labels[position : position + sum(not part.parts for part in node.walk())]
        prefixes.append("_".join(inside) + "__" if len(labels) > 1 else "")
        position += not node.parts
    names = []
    # Repeated names are numbered from the inside out, for the same reason.
    for node, prefix in zip(nodes[::-1], prefixes[::-1], strict=True):
        full = {}
        for own, found in node.own_parameters().items():
            name = prefix + own
            if not found.mark.shared:
                taken[name] += 1
            full[own] = found.mark.shared or (f"{name}_{taken[name]}" if taken[name] > 1 else name)
        names.append(full)
    return names[::-1]


def _snake(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
