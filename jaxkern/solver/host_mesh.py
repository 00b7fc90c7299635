"""A `HostMatrix` whose products run on all the devices of a mesh."""

import functools
import threading
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float

from jaxkern.kernels.base import Kernel
from jaxkern.solver.compiling import host_jit
from jaxkern.solver.host_matrix import HostMatrix, split_parameters
from jaxkern.solver.mesh_matrix import MeshMatrix, by_rows, kernel_matrix

# Two programs that each need every device deadlock if they start in different orders.
_ALL_DEVICES = threading.Lock()


def host_matrix(
    kernel: Kernel, X: Float[np.ndarray, "n d"], mesh: Mesh | None, origin: Any = None
) -> HostMatrix:
    """The matrix over `X`, on one device or on a mesh."""
    return (
        HostMatrix(kernel, X, origin) if mesh is None else HostMeshMatrix(kernel, X, mesh, origin)
    )


class HostMeshMatrix(HostMatrix):
    """Each product is one compiled call. The free variables' system stays on one device."""

    def __init__(self, kernel: Kernel, X: np.ndarray, mesh: Mesh, origin: Any = None) -> None:
        super().__init__(kernel, X, origin)
        self.mesh = mesh

    def call(self, function: Any, *arguments: Any) -> Any:
        with _ALL_DEVICES:
            return jax.block_until_ready(function(*arguments))

    @functools.cached_property
    def on_device(self) -> MeshMatrix:
        return self.call(_spread, self.kernel, self._rows, self.origin, self.mesh, len(self))

    @functools.cached_property
    def _rows(self) -> Array:
        padded = np.pad(self.X, ((0, -len(self) % self.mesh.size), (0, 0)), mode="edge")
        return jax.device_put(padded, by_rows(self.mesh))

    def times(
        self,
        vector: Float[np.ndarray, " m *k"],
        support: Bool[np.ndarray, " m"],
        columns: HostMatrix | None = None,
        wanted: Bool[np.ndarray, " n"] | None = None,
    ) -> Float[np.ndarray, " n *k"]:
        wanted = np.ones(len(self), bool) if wanted is None else wanted
        sides = self.on_device, (columns or self).on_device
        return np.asarray(self.call(_times, *sides, vector, support, wanted))

    def pullback(
        self, cotangent: np.ndarray, vector: np.ndarray, support: np.ndarray
    ) -> tuple[Kernel, Float[np.ndarray, " n"]]:
        data = (self._rows, self.origin, cotangent, vector, support)
        return jax.device_get(
            self.call(_pullback, *split_parameters(self.kernel), *data, self.mesh)
        )


def _matrix(kernel: Kernel, padded: Array, origin: Array, mesh: Mesh, n_rows: int) -> MeshMatrix:
    whole = kernel_matrix(kernel, padded, mesh, origin)
    return MeshMatrix(whole.kernel, whole.points, n_rows, mesh)


_spread = host_jit(3, 4)(_matrix)


@host_jit()
def _times(rows: MeshMatrix, columns: MeshMatrix, vector: Array, *masks: Array) -> Array:
    return rows.times(vector, masks[0], columns, masks[1])


@host_jit(7)
def _pullback(
    tuned: Any,
    rest: Any,
    X: Array,
    origin: Array,
    left: Array,
    right: Array,
    used: Array,
    mesh: Mesh,
) -> tuple[Kernel, Array]:
    def total(tuned: Any, right: Array) -> Array:
        matrix = _matrix(eqx.combine(tuned, rest), X, origin, mesh, len(left))
        return (left * matrix.times(right, used, wanted=left != 0)).sum()

    return jax.grad(total, argnums=(0, 1))(tuned, right)
