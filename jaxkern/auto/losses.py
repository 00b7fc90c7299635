"""How a member of the ensemble observes the targets, and how its left-out values are judged.

Every member is a Gaussian process with normal noise. For classes, each point has a normal site in
place of its likelihood, as in expectation propagation (Minka, 2001): a target for each class, and
one precision. Since the classes share that precision, they share one factorisation.
"""

import abc
from typing import ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from scipy.special import softmax

from jaxkern.auto.kernels import BlockPrior, Blocks
from jaxkern.solver.arrays import AnyArray, dot, namespace

# A site's least curvature, which bounds its target, and the share of the way that it moves at once.
_LEAST_CURVATURE, _DAMPING = 2e-3, 0.5


class Sites(NamedTuple):
    """What the Gaussian process observes of one row of each point."""

    targets: Float[AnyArray, "*n k"]
    precisions: Float[AnyArray, " *n"]

    def take(self, chosen: np.ndarray) -> "Sites":
        return Sites(self.targets[chosen], self.precisions[chosen])


class MemberLoss(eqx.Module):
    """A loss of the left-out values. `y` is a point's mean target, or its shares of the classes.

    Attributes:
        gain: The kernel's variance at the start.
    """

    gain: eqx.AbstractClassVar[float]
    title: eqx.AbstractClassVar[str]
    counts_rows: eqx.AbstractClassVar[bool]

    @property
    def machine(self) -> str:
        """The estimator that its members are most like."""
        return "KernelRidge"

    @property
    def moves_sites(self) -> bool:
        return False

    def priors(self) -> dict[str, BlockPrior]:
        """Those of its own parameters."""
        return {}

    @abc.abstractmethod
    def sites(self, y: Float[np.ndarray, "n c"]) -> Sites:
        """Those to start from."""

    def moved(
        self,
        sites: Sites,
        y: np.ndarray,
        means: np.ndarray,
        variances: np.ndarray,
        copies: np.ndarray,
    ) -> Sites:
        """Better sites, given the points' left-out means and variances, and their `copies`."""
        return sites

    def outputs(self, blocks: Blocks) -> tuple[AnyArray, AnyArray]:
        """The factor and the offsets that turn the process's values into the model's outputs."""
        return np.ones(()), np.zeros(1)

    @abc.abstractmethod
    def judge(
        self, blocks: Blocks, y: Array, means: Array, variances: Array, scale: Array
    ) -> tuple[Float[Array, " n"], Float[Array, "n c"]]:
        """Each point's nats, and its residuals.

        Args:
            variances: Those of the left-out values, with the noise.
            scale: The recent mean square of the residuals.
        """


class NumberLoss(MemberLoss):
    """The squared error if `by_variance` is 0, and the negative log density if it is 1."""

    by_variance: Float[AnyArray, ""]
    gain: ClassVar[float] = 12.0
    title: ClassVar[str] = "squared_error"
    counts_rows: ClassVar[bool] = False

    def sites(self, y: np.ndarray) -> Sites:
        return Sites(y, np.ones(len(y)))

    def judge(
        self, blocks: Blocks, y: Array, means: Array, variances: Array, scale: Array
    ) -> tuple[Array, Array]:
        logs = self.by_variance * jnp.log(variances)
        residuals = (y - means) * jnp.exp(-logs / 2)[:, None]
        return (logs + residuals[:, 0] ** 2 / scale) / 2, residuals


class ClassLoss(MemberLoss):
    """The log loss of the left-out values, times a learned temperature.

    Attributes:
        shares: Those of the classes in the table.
        propagates: Whether the sites follow the logistic likelihood. If not, they stay at their
            start, which is least squares on the classes' indicators.
    """

    shares: Float[AnyArray, " c"]
    propagates: AnyArray
    gain: ClassVar[float] = 2.0
    title: ClassVar[str] = "log_loss"
    counts_rows: ClassVar[bool] = True

    @property
    def machine(self) -> str:
        return "KernelLogistic" if self.propagates else "KernelRidge"

    @property
    def moves_sites(self) -> bool:
        return bool(self.propagates)

    @property
    def _axes(self) -> Float[np.ndarray, "k c"]:
        """From the process's values to logits. Two classes need only one value."""
        count = len(self.shares)
        axes = np.array([[-1, 1]]) / 2**0.5 if count == 2 else np.eye(count)
        return axes.astype(np.float32)

    def priors(self) -> dict[str, BlockPrior]:
        return {"temperature": BlockPrior((), 1.0), "offsets": BlockPrior(self.shares.shape, 1.0)}

    def sites(self, y: np.ndarray) -> Sites:
        curvature = _curvature(self.shares[None]).clip(_LEAST_CURVATURE)
        targets = (y - self.shares) @ self._axes.T / curvature
        return Sites(targets, np.full(len(y), curvature[0] if self.propagates else 0.5))

    def moved(
        self,
        sites: Sites,
        y: np.ndarray,
        means: np.ndarray,
        variances: np.ndarray,
        copies: np.ndarray,
    ) -> Sites:
        # The cavity keeps all but one of a point's copies.
        kept = (sites.precisions * (copies - 1).clip(0) * variances)[:, None]
        means, variances = (means + kept * sites.targets) / (1 + kept), variances / (1 + kept[:, 0])
        # MacKay's (1992) approximation to the mean of the likelihood over the cavity.
        moderation = (1 + np.pi * variances[:, None] / 4) ** -0.5
        logits = np.log(self.shares) + means @ self._axes
        chances = softmax(moderation * logits, axis=1)
        curvature = moderation[:, 0] ** 2 * _curvature(chances).clip(_LEAST_CURVATURE)
        targets = means + moderation * (y - chances) @ self._axes.T / curvature[:, None]
        old, new = (1 - _DAMPING) * sites.precisions, _DAMPING / (1 / curvature - variances)
        targets = (old[:, None] * sites.targets + new[:, None] * targets) / (old + new)[:, None]
        return Sites(targets, old + new)

    def _logits(self, blocks: Blocks) -> tuple[AnyArray, AnyArray]:
        xp = namespace(blocks["offsets"])
        return xp.exp(blocks["temperature"]), xp.log(self.shares) + blocks["offsets"]

    def outputs(self, blocks: Blocks) -> tuple[AnyArray, AnyArray]:
        factor, offsets = self._logits(blocks)
        return (2**0.5 * factor, np.diff(offsets)) if len(offsets) == 2 else (factor, offsets)

    def judge(
        self, blocks: Blocks, y: Array, means: Array, variances: Array, scale: Array
    ) -> tuple[Array, Array]:
        factor, offsets = self._logits(blocks)
        logs = jax.nn.log_softmax(factor * dot(means, jnp.asarray(self._axes)) + offsets[None, :])
        return -jnp.sum(y * logs, axis=1), y - jnp.exp(logs)


def _curvature(chances: Float[np.ndarray, "n c"]) -> Float[np.ndarray, " n"]:
    """The softmax's Hessian as one number: its eigenvalues' mean, weighted by themselves."""
    squares, cubes = np.sum(chances**2, axis=1), np.sum(chances**3, axis=1)
    return (squares - 2 * cubes + squares**2) / (1 - squares).clip(1e-6)


def design_effect(
    residuals: Float[np.ndarray, "n c"],
    weights: Float[np.ndarray, " n"],
    squares: Float[np.ndarray, " n"],
    groups: np.ndarray | None,
) -> Float[np.ndarray, " 2"]:
    """The two sides of the ratio by which a weighted loss overstates its evidence.

    It is the variance of the weighted residuals' sum over what independent rows would give: one for
    plain rows and true replicates, and the number of copies for copies.

    Args:
        squares: Those of each point's rows about their mean.
    """
    sums = weights[:, None] * residuals
    independent = np.sum(sums * residuals) + squares.sum()
    if groups is not None:
        places = np.unique(groups, return_inverse=True)[1]
        sums = np.array([np.bincount(places, column) for column in sums.T])
    return np.array([np.sum(sums**2), independent])
