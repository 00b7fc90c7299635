"""A kernel matrix whose rows are spread over the devices of a mesh.

Each device holds its own rows' features and computes their kernel values. Vectors, which are
much smaller, are replicated on every device, except during the solver's rounds.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Bool, Float, Int, PyTree

from jaxkern.kernels.base import Kernel, Points
from jaxkern.kernels.points import central_row
from jaxkern.operators.matrix import KernelMatrix

Result = TypeVar("Result")


def checked_mesh(mesh: object) -> Mesh | None:
    """A user's mesh with its one axis in automatic sharding mode, which this package assumes."""
    if mesh is None:
        return None
    if not isinstance(mesh, Mesh) or len(mesh.axis_names) != 1:
        raise ValueError(
            "mesh must be a JAX mesh with one axis, such as "
            f"jax.make_mesh((jax.device_count(),), ('rows',)), but it is {mesh!r}."
        )
    return Mesh(mesh.devices, mesh.axis_names)


def automatically(mesh: Mesh | None, function: Callable[..., Result], *arguments: PyTree) -> Result:
    """`function(*arguments)` in automatic sharding mode, even if the caller's mode is explicit."""
    meshes = [jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(arguments)]
    explicit = [each for each in (jax.sharding.get_abstract_mesh(), *meshes) if each.explicit_axes]
    if mesh is None or not explicit:
        return function(*arguments)
    with jax.sharding.use_abstract_mesh(explicit[0]):
        return jax.sharding.auto_axes(function, out_sharding=PartitionSpec())(*arguments)


def by_rows(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec(*mesh.axis_names))


def everywhere(tree: PyTree, mesh: Mesh | None) -> PyTree:
    """Traced arrays, replicated on every device."""
    if mesh is None:
        return tree
    return lax.with_sharding_constraint(tree, NamedSharding(mesh, PartitionSpec()))


def kernel_matrix(
    kernel: Kernel, X: Float[Array, "n d"], mesh: Mesh | None, origin: Array | None = None
) -> Any:
    """The matrix over `X`: a `KernelMatrix`, or with a mesh a `MeshMatrix`."""
    if mesh is None:
        return KernelMatrix.of(kernel, X, origin)
    padded = jnp.pad(X, ((0, -len(X) % mesh.size), (0, 0)), mode="edge")
    origin = central_row(X) if origin is None else origin
    whole = KernelMatrix.of(kernel, lax.with_sharding_constraint(padded, by_rows(mesh)), origin)
    return MeshMatrix(whole.kernel, whole.points, len(X), mesh)


class MeshMatrix(eqx.Module):
    """The methods of `KernelMatrix` on rows that are padded to a multiple of the devices."""

    kernel: Kernel
    points: Points
    n_rows: int = eqx.field(static=True)
    mesh: Mesh = eqx.field(static=True)

    def __len__(self) -> int:
        return self.n_rows

    @property
    def axis(self) -> str:
        return self.mesh.axis_names[0]

    def take(self, rows: Int[Array, " k"]) -> KernelMatrix:
        return everywhere(KernelMatrix(self.kernel, self.points).take(rows), self.mesh)

    def times(
        self,
        vector: Float[Array, " m *k"],
        support: Bool[Array, " m"],
        columns: "MeshMatrix | None" = None,
        wanted: Bool[Array, " n"] | None = None,
    ) -> Float[Array, " n *k"]:
        """A ring product: devices pass their shards of the columns on, and hold two at most."""
        columns = self if columns is None else columns
        wanted = jnp.ones(len(self), bool) if wanted is None else wanted
        ring = [(i, (i + 1) % self.mesh.size) for i in range(self.mesh.size)]

        def on_device(whole: tuple, shares: tuple) -> Array:
            (kernel, vector, support, wanted), (points, visiting) = whole, shares
            rows, needed = KernelMatrix(kernel, points), self.share(wanted)

            def add(carry: tuple, _: None) -> tuple[tuple, None]:
                total, (visiting, part, used) = carry
                total = total + rows.times(part, used, KernelMatrix(kernel, visiting), needed)
                return (total, lax.ppermute((visiting, part, used), self.axis, ring)), None

            zeros = jnp.zeros((len(rows), *vector.shape[1:]), vector.dtype)
            first = (visiting, columns.share(vector), columns.share(support))
            total = lax.scan(add, (zeros, first), length=len(ring))[0][0]
            return lax.all_gather(total, self.axis, tiled=True)[: len(self)]

        whole = (self.kernel, vector, support, wanted)
        return self.on_devices(on_device, whole, (self.points, columns.points))

    def share(self, values: Array) -> Array:
        """This device's part of an array with one entry per row, padded with zeros."""
        padding = [(0, -len(self) % self.mesh.size)] + [(0, 0)] * (values.ndim - 1)
        shares = jnp.pad(values, padding).reshape(self.mesh.size, -1, *values.shape[1:])
        return shares[lax.axis_index(self.axis)]

    def on_devices(self, function: Callable[..., Result], whole: PyTree, shares: PyTree) -> Result:
        """`function(whole, shares)` on each device, which gets its own rows of the `shares`."""
        specs = (PartitionSpec(), PartitionSpec(self.axis))
        return jax.shard_map(
            function, mesh=self.mesh, in_specs=specs, out_specs=PartitionSpec(), check_vma=False
        )(whole, shares)
