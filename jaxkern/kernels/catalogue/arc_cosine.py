"""The kernel of an infinitely wide network of rectifiers (Cho and Saul, 2009)."""

from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxkern.kernels.base import Points, ScaledInput, Validity, evaluate_by_block
from jaxkern.kernels.catalogue.dot import DotProduct
from jaxkern.kernels.distance import inner, root
from jaxkern.kernels.domains import NON_NEGATIVE, Value
from jaxkern.kernels.parameters import parameter, whole_number


class ArcCosine(ScaledInput):
    """`‖x‖·‖z‖·(sin θ + (π − θ)·cos θ) / π`, for the angle `θ`, applied `depth` times over.

    Norms and the first angle are those of the inner product `scale·x·z + c`, where `c` stands for
    the first layer's biases.
    """

    depth: int = eqx.field(static=True, default=1)
    scale: Value = parameter(1.0, power=-2, per_feature=True)
    c: Value = parameter(0.0, domain=NON_NEGATIVE)
    declared: ClassVar[Validity] = Validity.PSD

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "depth", whole_number("ArcCosine's depth", self.depth, 1, 100))

    def evaluate(self, x: Float[Array, " d"], z: Float[Array, " d"]) -> Float[Array, ""]:
        return evaluate_by_block(self, x, z)

    def prepare(self, X: Float[Array, "n d"], origin: Float[Array, " d"]) -> Points:
        X = self.rescale(X)
        return X, root(jnp.sum(X**2, axis=1) + self.c)

    def block(self, A: Points, B: Points) -> Float[Array, "a b"]:
        norms = A[1][:, None] * B[1][None, :]
        cosine = (inner(A[0], B[0]) + self.c) / jnp.where(norms > 0, norms, 1)
        for _ in range(self.depth):
            cosine = _layer(cosine)
        return norms * cosine

    spread = DotProduct.spread


@jax.custom_jvp
def _layer(cosine: Array) -> Array:
    """The cosine between two points after one layer."""
    cosine = cosine.clip(-1, 1)
    return (jnp.sqrt(1 - cosine**2) + jnp.arccos(-cosine) * cosine) / jnp.pi


@_layer.defjvp
def _layer_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    # At cosine = ±1 the two terms have infinite slopes that cancel, so use the closed form.
    (cosine,), (change,) = primals, tangents
    inside = jnp.abs(cosine) < 1
    slope = jnp.arccos(-jnp.where(inside, cosine, 0)) / jnp.pi
    return _layer(cosine), jnp.where(inside, slope, (cosine > 0).astype(slope.dtype)) * change
