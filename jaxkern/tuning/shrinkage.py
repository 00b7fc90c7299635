"""How far one length per feature may stray from a shared length, by empirical Bayes.

Near the current point the loss is a parabola in each feature's offset from the shared length, with
curvature `h`, the Fisher information. Let `b` be its downhill slope at an offset of zero. If the
true offsets have variance `t²`, then `b` is normal with variance `k·h + h²·t²`, where `k·h` is the
noise. The observed slopes give `t` a posterior, whose geometric mean sets the width.
"""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxkern.tuning.held_out import HeldOut
from jaxkern.tuning.objective import Evaluation, Objective
from jaxkern.tuning.prior import WIDTH, Group, Prior

# The `k` above. It is 1 for a true likelihood. Here a row's noise also enters as a training row for
# the other folds, which can double it. On features that are all alike it measured 1.2 to 1.7.
NOISE = 1.5
# Gradients with random signs from which the information is estimated. Each fold gives one a pass.
_PROBES = 15
# The widths that are equally likely beforehand. The least leaves lengths within a few per cent.
_WIDTHS = np.geomspace(0.1, WIDTH, 60)


class Shrinkage(NamedTuple):
    """The groups with their widths, each coordinate's curvature, and their degrees of freedom."""

    groups: list[Group]
    curvature: Float[np.ndarray, " p"] | None
    degrees_of_freedom: float


def choose_shrinkage(objective: Objective, prior: Prior, at: Evaluation) -> Shrinkage:
    """The widths that the data support, judged at `at`."""
    criterion = objective.criterion
    if not isinstance(criterion, HeldOut):
        return Shrinkage([Group(where, criterion.width) for where, _ in prior.groups], None, 0.0)

    probes = information_probes(objective, criterion, at, _PROBES)
    gradient = (
        objective.gradient(at) if criterion.is_default else _scores(objective, criterion, at).sum(0)
    )
    if not (np.isfinite(probes).all() and np.isfinite(gradient).all()):
        return Shrinkage(list(prior.groups), None, objective.degrees_of_freedom)
    curvature, groups, degrees_of_freedom = np.sum(probes**2, axis=0), [], 0.0
    for where, _ in prior.groups:
        offsets = (at.point - prior.centre)[where]
        information, slopes = _apart_from_shared(probes[:, where], gradient[where])
        width = best_width(information * (offsets - offsets.mean()) - slopes, information)
        groups.append(Group(where, width))
        curvature[where] = information
        degrees_of_freedom += np.sum(information * width**2 / (1 + information * width**2))
    return Shrinkage(groups, curvature, degrees_of_freedom)


def information_probes(
    objective: Objective, criterion: HeldOut, at: Evaluation, count: int
) -> Float[np.ndarray, "m p"]:
    """About `count` random gradients, whose squares sum to each coordinate's information."""
    passes = math.ceil(count / max(len(criterion.by_fold), 2))
    probes = [_scores(objective, criterion, at, seed) for seed in range(passes)]
    return np.concatenate(probes) / math.sqrt(passes)


def _scores(
    objective: Objective, criterion: HeldOut, at: Evaluation, seed: int | None = None
) -> np.ndarray:
    return objective.in_coordinates(at, lambda: criterion.scores(at.setting, at.fits, seed))


def _apart_from_shared(
    probes: Float[np.ndarray, "m d"], gradient: Float[np.ndarray, " d"]
) -> tuple[Float[np.ndarray, " d"], Float[np.ndarray, " d"]]:
    """Each offset's information and slope, once the shared length has adapted to it."""
    shared = probes.sum(axis=1)
    overlap = shared @ probes / (shared @ shared or 1)
    information = np.sum((probes - np.outer(shared, overlap)) ** 2, axis=0)
    return information * len(probes) / (len(probes) - 1), gradient - overlap * gradient.sum()


def best_width(slopes: Float[np.ndarray, " d"], information: Float[np.ndarray, " d"]) -> float:
    """The width of the prior on the offsets. It is small unless the slopes exceed their noise."""
    felt = information > 1e-12 * information.max()
    slopes, information = slopes[felt], information[felt]
    # The loss overstates its evidence by `k`, so a prior beside it has the width t/√k.
    variance = NOISE * (information + np.outer(_WIDTHS, information) ** 2)
    surprise = np.sum(np.log(variance) + slopes**2 / variance, axis=1) / 2
    return float(np.exp(np.average(np.log(_WIDTHS), weights=np.exp(surprise.min() - surprise))))
