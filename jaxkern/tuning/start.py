"""A starting point that follows the units of the data."""

import dataclasses
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from jaxkern.kernels.base import Kernel, Weighted
from jaxkern.kernels.coordinates import is_tuned
from jaxkern.kernels.initialize import complete, inputs
from jaxkern.kernels.parameters import Parameter, describe, spread_shared, substitute
from jaxkern.machines.problems import TrainingSet
from jaxkern.operators.tiled import Tiled
from jaxkern.runtime.threads import host_settings
from jaxkern.tuning.space import KERNEL, Setting, Space

# Rows on which the size of a kernel's values is estimated.
_SAMPLE = 256
# Starts that differ by less than this in every coordinate are not both tried.
_SAME = 0.2


def is_length(parameter: Parameter) -> bool:
    """Whether it scales a kernel's input. A period has units too, but no spread can suggest it."""
    return bool(parameter.declaration.power and parameter.declaration.per_feature)


def natural_start(setting: Setting, data: TrainingSet, keep_lengths: bool = False) -> Setting:
    """`setting` with its lengths, weights and machine set from the data alone.

    Each weighted term gets a centred mean diagonal of one, so the terms of a sum start level
    whatever their units, and the machine is scaled to the whole kernel.
    """
    lengths = {
        name: None
        for name, found in describe(setting.kernel).items()
        if is_length(found) and is_tuned(found) and not keep_lengths
    }
    kernel = complete(substitute(setting.kernel, lengths), data.X, data.weights)
    X, y, weights = map(np.asarray, data)
    real = weights > 0
    sample = np.random.default_rng(0).choice(len(X), _SAMPLE, p=weights / weights.sum())
    levelled = _with_level_weights(spread_shared(kernel), X[sample])
    values = {KERNEL + name: found.value for name, found in describe(levelled).items()}
    values |= setting.machine.starts(y[real], weights[real], _variance(levelled, X, sample))
    known = setting.parameters()
    movable: Collection[str] = [name for name, found in known.items() if is_tuned(found)]
    inside = {n: np.clip(values[n], known[n].domain.lower, known[n].domain.upper) for n in movable}
    return dataclasses.replace(setting, kernel=kernel).with_values(inside)


def with_equal_lengths(setting: Setting) -> dict[str, Any]:
    """The values of `setting`, with each length per feature made the same for all features.

    `natural_start` standardises the features. This start trusts the scales that they came in.
    """
    values = {}
    for name, found in setting.parameters().items():
        values[name], power = found.value, found.declaration.power
        if is_length(found) and np.all(np.asarray(found.value) > 0):
            values[name] = np.mean(found.value ** (2 / power)) ** (power / 2)
    return values


def distinct_starts(space: Space, others: Iterable[Mapping[str, Any]]) -> list[np.ndarray]:
    """The space's centre, and the other values that differ from it and from each other."""
    starts = [space.centre]
    for point in map(space.encode, others):
        if all(np.abs(point - known).max(initial=0) > _SAME for known in starts):
            starts.append(point)
    return starts


def variance_ratio(data: TrainingSet) -> float:
    """The mean variance of the features that vary, over their median variance."""
    variances = np.var(data.X[data.weights > 0], axis=0)
    variances = variances[np.ptp(data.X, axis=0) > 0]
    return float(variances.mean() / np.median(variances)) if len(variances) else 1.0


def _with_level_weights(kernel: Kernel, X: Float[np.ndarray, "n d"]) -> Kernel:
    if any(isinstance(node, Weighted) for node in kernel.walk()):
        inner = inputs(kernel, X)
        kernel = kernel.map_parts(lambda part: _with_level_weights(part, inner))
    if isinstance(kernel, Weighted):
        mark = kernel.own_parameters()["weight"].mark
        if not (mark.fixed or mark.shared) and kernel.weight > 0:
            return kernel.with_own({"weight": 1 / _variance(kernel.kernel, X, np.arange(len(X)))})
    return kernel


@np.errstate(all="ignore")
def _variance(kernel: Kernel, X: Float[np.ndarray, "n d"], rows: Int[np.ndarray, " k"]) -> float:
    """Some rows' variance in the kernel's feature space, or one where that says nothing."""
    with host_settings():
        entries = Tiled(kernel, X).block(rows)
    variance = np.diagonal(entries).mean() - entries.mean()
    return float(variance) if variance > 1e-14 * np.abs(entries).mean() else 1.0
