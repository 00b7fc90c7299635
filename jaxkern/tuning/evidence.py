"""The criterion of the marginal likelihood, for the machines that have one."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from jaxtyping import Float

from jaxkern.kernels.base import Kernel
from jaxkern.kernels.domains import POSITIVE, Mark
from jaxkern.kernels.parameters import Declaration, Parameter
from jaxkern.machines.gaussian_process import GaussianProcess, add_outer, enough_memory
from jaxkern.machines.machine import Machine
from jaxkern.machines.repeats import Points
from jaxkern.machines.targets import subsample
from jaxkern.operators.tiled import Tiled
from jaxkern.solver.state import Status
from jaxkern.tuning.criteria import Criterion, Measure
from jaxkern.tuning.folds import Problems
from jaxkern.tuning.space import Setting

# The largest ratio of the prior's variance to the noise's. Targets without noise would otherwise
# lead the search to a singular matrix. This one can still be factored with more rows.
_MOST_VARIANCE = 1e9
# A search on more than one and a half times this many points first descends on this many.
_SUBSAMPLE = 2048


@dataclasses.dataclass(frozen=True)
class MixedModel(Setting):
    """A kernel and a machine, with the variances of the `Points`' random effects by name.

    Attributes:
        scale: With the `couplings`, a change of variables that makes `alpha` or `C` the value that
            a fit without random effects needs. The kernel is multiplied by `gain`.
        couplings: By the name of an effect, the factor on its variance in `gain`.
    """

    variances: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    scale: float = 1.0
    couplings: Mapping[str, float] = dataclasses.field(default_factory=dict)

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
            most = _MOST_VARIANCE / 1e4 / points.counts.max()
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
        return super().parameters() | own

    def with_values(self, values: Mapping[str, Any]) -> Self:
        variances = {name: values.get(name, old) for name, old in self.variances.items()}
        found = super().with_values(values)
        return dataclasses.replace(
            found, variances=variances, scale=self.scale, couplings=self.couplings
        )

    def by_name(self, kernel: Kernel, machine: Machine, variances: Any = ()) -> dict[str, Any]:
        return super().by_name(kernel, machine) | dict(variances)

    @property
    def process(self) -> GaussianProcess:
        assert isinstance(self.machine, GaussianProcess)
        return self.machine

    @property
    def gain(self) -> float:
        """The factor on the kernel, beside the machine's amplitude."""
        return self.scale + sum(c * float(self.variances[n]) for n, c in self.couplings.items())

    def correlation(self, name: str) -> float:
        """The share of a row's noise and effects that is one effect's."""
        total = sum(self.variances.values()) + self.process.noise
        return float(self.variances.get(name, 0) / total)


class _Found(NamedTuple):
    """The nats of all problems, their gradient, and each one's coefficients for a warm start."""

    nats: float
    gradient: Any
    coef: Float[np.ndarray, "k m"]


class Evidence(Criterion):
    """The negative log marginal likelihood of a `MixedModel`, per row.

    That is the log loss of predicting each row from those before it. So it is a validation loss,
    which takes one fit in place of one for each fold, and is smoother than theirs.

    Args:
        for_plain_fit: Whether the tuned machine will be fitted without random effects.
    """

    names = ("evidence", "evidence")
    # It charges for every length that it uses, so they need less shrinkage than on folds.
    width: ClassVar[float] = 2.0
    smooth: ClassVar[bool] = True

    def __init__(
        self,
        X: Float[np.ndarray, "n d"],
        points: Points,
        n_jobs: int | None,
        for_plain_fit: bool = False,
    ) -> None:
        self.X, self.points, self.n_jobs, self.count = X, points, n_jobs, len(points)
        self.for_plain_fit, self._heaviest = for_plain_fit, points.counts.max()

    def extended(self, setting: Setting) -> MixedModel:
        model = MixedModel.starting(setting, self.points)
        return model.for_plain_fit(self.points) if self.for_plain_fit else model

    def on_samples(self, problems: Problems, classifies: bool) -> list[Criterion]:
        if self.count <= 1.5 * _SUBSAMPLE:
            return []
        sample = self.points.take(subsample(problems.y, _SUBSAMPLE, classifies))
        smaller = Evidence(self.X, sample, self.n_jobs)
        # A setting that is allowed on the sample must be allowed on all points.
        smaller._heaviest = self._heaviest
        return [smaller]

    def inputs(self) -> Any:
        return self.X, self.points.problems(), self.points.squares, dict(self.points.effects)

    def fit(self, setting: Setting, near: list[Any] | None) -> list[Any]:
        assert isinstance(setting, MixedModel)
        machine, points, matrix = setting.process, self.points, Tiled(setting.kernel, self.X)
        gain, nats, coef = setting.gain, 0.0, np.zeros(points.means.T.shape)
        with enough_memory(len(points)):
            A = machine.covariance(matrix, points.rows, gain)
            points.add_effects(A, setting.variances)
            lower = np.zeros(A.shape, order="F")
            try:
                if not A.diagonal().max() <= _MOST_VARIANCE * self._least_noise(setting):
                    raise np.linalg.LinAlgError
                for k, problem in enumerate(points.problems()):
                    found = machine.posterior(A, problem, near[0].coef[k] if near else None)
                    own, u = machine.evidence(problem, found, points.squares[:, k].sum())
                    nats, coef[k] = nats + own, found.coef
                    lower += add_outer(found.factor.inverse, 2 * u, found.coef)
            except np.linalg.LinAlgError:
                nats = math.nan
        # It becomes the lower triangle of the derivative in A.
        lower /= 2
        slopes = {name: _shared_sum(lower, points.effects[name]) for name in setting.variances}
        if setting.couplings:
            whole = 2 * np.vdot(lower.T, A) - lower.diagonal() @ A.diagonal()
            of_kernel = whole - sum(setting.variances[name] * slopes[name] for name in slopes)
            for name, coupling in setting.couplings.items():
                slopes[name] += of_kernel / gain * coupling
        lower *= gain
        gradient = machine.covariance_back(matrix, points.rows, lower, self.n_jobs)
        return [_Found(nats, (*gradient, slopes), coef)]

    def _least_noise(self, setting: MixedModel) -> float:
        """The least variance that a point shares with no other."""
        shared = "groups" in setting.variances
        return 1 / self._heaviest + (0 if shared else setting.variances.get("repeats", 0))

    def measure(self, setting: Setting, fits: list[Any]) -> Measure:
        if not math.isfinite(nats := float(fits[0].nats)):
            return Measure(math.inf, math.inf, math.nan, Status.NOT_FINITE)
        return Measure(nats / self.points.counts.sum(), nats, -nats, Status.CONVERGED)

    def gradients(self, setting: Setting, fits: list[Any]) -> list[Any]:
        return [fits[0].gradient]


def _shared_sum(lower: Float[np.ndarray, "m m"], codes: np.ndarray) -> float:
    """A symmetric matrix's sum over the pairs with one code, given its lower triangle."""
    below = sum(column[codes == code].sum() for column, code in zip(lower.T, codes, strict=True))
    return 2 * below - lower.trace()
