"""The setting of a Gaussian process whose repeated rows and groups have random effects."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from jaxtyping import Float

from jaxkern.kernels.base import Kernel
from jaxkern.kernels.domains import POSITIVE, Mark
from jaxkern.kernels.parameters import Declaration, Parameter
from jaxkern.machines.gaussian_process import (
    Covariance,
    GaussianProcess,
)
from jaxkern.machines.machine import Machine
from jaxkern.machines.repeats import Points
from jaxkern.tuning.space import Setting

# The largest ratio of the prior's variance to the noise's. Targets without noise would otherwise
# lead the search to a singular matrix. This one can still be factored with more rows.
MOST_VARIANCE = 1e9


@dataclasses.dataclass(frozen=True)
class MixedModel(Setting):
    """A kernel and a machine, with the variances of the `Points`' random effects by name.

    Attributes:
        scale: With the `couplings`, a change of variables that makes `alpha` or `C` the value that
            a fit without random effects needs. The kernel is multiplied by `gain`.
        couplings: By the name of an effect, the factor on its variance in `gain`.
        odds: For each problem, those whose logarithm is the intercept that batches share.
    """

    variances: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    scale: float = 1.0
    couplings: Mapping[str, float] = dataclasses.field(default_factory=dict)
    odds: Float[np.ndarray, " k"] | None = None

    @classmethod
    def starting(cls, setting: Setting, points: Points) -> Self:
        """`setting` with large variances, so that the kernel does not first fit the effects."""
        variances, couplings = dict.fromkeys(points.effects, 1.0), {}
        if "repeats" in variances and not setting.machine.classifies:
            couplings["repeats"] = float(points.counts.mean())
            within = points.squares.sum() / max(points.counts.sum() - len(points), 1)
            if within > 0:
                variances["repeats"] += points.means.var(axis=0).sum() / within / 10
        if "groups" in variances:
            most = MOST_VARIANCE / 1e4 / points.counts.max()
            variances = {name: min(value, most) for name, value in variances.items()}
        return cls(setting.kernel, setting.machine, setting.marks, variances, 1.0, couplings)

    def for_plain_fit(self, points: Points) -> Self:
        """The model whose `alpha` or `C` suits a fit with the points' full weights and no effects.

        That fit takes a point's noise to be `1 / weight`. Here it is `1 / count` plus the effects'
        variances, and `gain` is the ratio of the two for the average point.
        """
        couplings = dict.fromkeys(self.variances, points.weights.mean() / self.process.noise)
        scale = float(points.weights.sum() / points.counts.sum())
        return dataclasses.replace(self, scale=scale, couplings=couplings)

    def parameters(self) -> dict[str, Parameter]:
        own = {n: Parameter(v, Declaration(POSITIVE), Mark()) for n, v in self.variances.items()}
        if self.odds is not None:
            own["odds"] = Parameter(self.odds, Declaration(POSITIVE), Mark())
        return super().parameters() | own

    def with_values(self, values: Mapping[str, Any]) -> Self:
        variances = {name: values.get(name, old) for name, old in self.variances.items()}
        found = super().with_values(values)
        own = {"variances": variances, "odds": values.get("odds", self.odds)}
        return dataclasses.replace(self, kernel=found.kernel, machine=found.machine, **own)

    def by_name(self, kernel: Kernel, machine: Machine, own: Any = ()) -> dict[str, Any]:
        return super().by_name(kernel, machine) | dict(own)

    @property
    def process(self) -> GaussianProcess:
        assert isinstance(self.machine, GaussianProcess)
        return self.machine

    @property
    def gain(self) -> float:
        """The factor on the kernel, beside the machine's amplitude."""
        return self.scale + sum(c * float(self.variances[n]) for n, c in self.couplings.items())

    def covariance(self, gram: Float[np.ndarray, "m m"], points: Points) -> Covariance:
        """That of some points, given their kernel matrix."""
        amplitude = self.gain * float(self.process.amplitude)
        return Covariance.of(gram, amplitude, self.variances, points.effects)

    def gradient(
        self, by_amplitude: float, by_variances: Mapping[str, float], by_means: np.ndarray
    ) -> tuple[Machine, dict[str, Any]]:
        """That in the machine and its own parameters, from that in a `covariance` and means."""
        by_gain = by_amplitude * float(self.process.amplitude)
        own = {n: slope + by_gain * self.couplings.get(n, 0) for n, slope in by_variances.items()}
        odds = {} if self.odds is None else {"odds": by_means / self.odds}
        return self.process.gradient(by_amplitude * self.gain), own | odds

    def correlation(self, name: str) -> float:
        """The share of a row's noise and effects that is one effect's."""
        total = sum(self.variances.values()) + self.process.noise
        return float(self.variances.get(name, 0) / total)
