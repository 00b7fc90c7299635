"""The order of the tuner's work: start, descend, leave a plateau, untie lengths, drop terms."""

import dataclasses
from collections.abc import Sequence
from typing import Protocol

import numpy as np
from jaxtyping import Bool, Float

from jaxkern.tuning.criterion import Criterion
from jaxkern.tuning.held_out import HeldOut
from jaxkern.tuning.prior import Group, Prior
from jaxkern.tuning.run import Evaluation, Run
from jaxkern.tuning.setting import KERNEL
from jaxkern.tuning.shrinkage import choose_shrinkage, information_probes
from jaxkern.tuning.space import OFF
from jaxkern.tuning.start import is_length

# Jumps off a plateau: how much the lengths narrow and the fit tightens, in coordinates.
_JUMPS = [(0, 4), (2.5, 2), (5, 2), (-3, 4), (0, -4)]
# How much narrower than the start the lengths are in the look for a second minimum.
_NARROWER = 1.5
# A model that beats guessing by less than this, in nats or in nats per row, has found nothing.
_SIGNAL, _SIGNAL_PER_ROW = 3.0, 0.01
# The most rounds of choosing the shrinkage, and the growth of a width that is worth another.
_ROUNDS, _GROWTH = 4, 1.3
# A term that is worth less than this many times its price is judged again after tuning without it.
_RECOVERABLE = 5
# Features are of unlike scales if their mean variance is more than this many times their median.
_UNLIKE = 10
# How far the lengths widen, in coordinates, to make a kernel nearly linear in the large features.
_WIDER = 3


class Descend(Protocol):
    def __call__(
        self, run: Run, prior: Prior, current: Evaluation, curvature: np.ndarray | None = None
    ) -> Evaluation: ...


def tune(
    run: Run,
    criteria: Sequence[Criterion],
    starts: Sequence[Float[np.ndarray, " p"]],
    descend: Descend,
    free: Bool[np.ndarray, " p"],
    imbalance: float = 1.0,
) -> None:
    """Leave the best evaluation of the last criterion in `run`. Earlier ones are cheap drafts.

    Args:
        imbalance: The features' mean variance over their median variance.
    """
    run.stage = "start"
    run.turn_to(criteria[0], starts[0])
    for start in starts[1:]:
        run.evaluate(start, run.best)
    if not free.any():
        return
    prior = _prior(run, free)
    if not run.best.failed:
        run.stage = "descend"
        descend(run, prior, run.best, _steepness(run))
    _leave_plateau(run, prior, starts[0], descend)
    _try_narrower(run, prior, starts[0], descend)
    if imbalance > _UNLIKE and not prior.groups:
        prior = _try_small_features(run, prior, starts[0], descend, np.log(imbalance))
    for criterion in criteria[1:]:
        run.stage = "descend"
        if not run.turn_to(criterion, run.best.point).failed:
            descend(run, prior, run.best)
        else:
            tune(run, [criterion], starts, descend, free, imbalance)
            return
    if not run.best.failed:
        _drop_terms(run, _untie(run, prior, descend), descend)


def _prior(run: Run, free: np.ndarray) -> Prior:
    """Centred on the data's start. Lengths are tied in the proportions of the best start."""
    groups = [Group(where) for where in run.space.per_feature().values() if free[where].all()]
    centre = run.space.centre.copy()
    for where, _ in groups:
        centre[where] = run.best.point[where] + np.mean((centre - run.best.point)[where])
    return Prior(centre, free, groups)


def _steepness(run: Run) -> Float[np.ndarray, " p"] | None:
    """The curvature in the parameters whose effect has no known scale, such as a period.

    Over many cycles a period must move by thousandths, and would hold all the others back.
    """
    weights = [name for names in run.centre.sums() for name in names]
    unknown = run.space.mask(
        [
            name
            for name, axis in run.space.axes.items()
            if name.startswith(KERNEL) and name not in weights and not is_length(axis.parameter)
        ]
    )
    if not unknown.any() or not isinstance(run.criterion, HeldOut):
        return None
    probes = information_probes(run, run.criterion, run.best, 5)
    return np.where(unknown, np.nan_to_num(np.sum(probes**2, axis=0)), 0)


def found_nothing(run: Run) -> bool:
    """Whether the best evaluation so far failed, or is hardly better than guessing."""
    signal = max(_SIGNAL, _SIGNAL_PER_ROW * run.criterion.count)
    return run.best.failed or run.best.measure.nats > run.criterion.guessing() - signal


def _leave_plateau(run: Run, prior: Prior, start: np.ndarray, descend: Descend) -> None:
    """If descent found nothing, jump far in a few directions, and go on from the best of them."""
    stuck = run.best
    if not found_nothing(run):
        return
    run.stage = "explore"
    origin = np.where(prior.free, prior.centre, start)
    moves = [(a * run.space.narrowing() + b * _tighter(run)) * prior.free for a, b in _JUMPS]
    for move in {move.tobytes(): move for move in moves if move.any()}.values():
        run.evaluate(origin + move, stuck)
    if run.best is not stuck:
        run.stage = "descend"
        descend(run, prior, run.best)


def _try_narrower(run: Run, prior: Prior, start: np.ndarray, descend: Descend) -> None:
    """A wide kernel at large C and a narrow one at small C can be separate minima.

    Descent from the start tends to the first, so one evaluation looks for the second.
    """
    settled, origin = run.best, np.where(prior.free, prior.centre, start)
    move = -_NARROWER * run.space.powers() * prior.free
    if settled.failed or not move.any() or (settled.point - origin) @ move > move @ move / 2:
        return
    run.stage = "explore"
    # A narrow kernel makes most rows support vectors, so this would be the costliest evaluation.
    if run.is_hopeless(origin + move, settled):
        return
    if run.evaluate(origin + move, settled) is run.best:
        run.stage = "descend"
        descend(run, prior, run.best)


def _try_small_features(
    run: Run, prior: Prior, start: np.ndarray, descend: Descend, ratio: float
) -> Prior:
    """One length follows the largest features, and the others count only in a far tighter fit.

    That is a minimum of its own, behind a plateau. The result is the prior that suits the best.
    """
    settled, origin = run.best, np.where(prior.free, prior.centre, start)
    wider = -_WIDER * run.space.narrowing() + _WIDER * run.space.narrowing().any() * _tighter(run)
    run.stage = "explore"
    points = [origin + (wider + share * ratio * _tighter(run)) * prior.free for share in (0.5, 1)]
    found = min((run.evaluate(p, settled) for p in points), key=lambda each: each.measure.nats)
    if found.failed:
        return prior
    run.stage, there = "descend", dataclasses.replace(prior, centre=found.point)
    descend(run, there, found)
    return prior if run.best is settled else there


def _tighter(run: Run) -> Float[np.ndarray, " p"]:
    """The direction in which a machine follows its training rows more closely."""
    return run.space.mask(["C"]) * 1.0 - run.space.mask(["alpha", "nu"])


def _untie(run: Run, prior: Prior, descend: Descend) -> Prior:
    """Widen the prior on lengths per feature for as long as the data support it."""
    current, run.stage = run.best, "features"
    names = {where.start: name for name, where in run.space.per_feature().items()}
    for _ in range(_ROUNDS if prior.groups else 0):
        groups, curvature, freedom = choose_shrinkage(run, prior, current)
        pairs = list(zip(prior.groups, groups, strict=True))
        wider = any(new.width > _GROWTH * old.width for old, new in pairs)
        if wider:
            groups = [max(pair, key=lambda group: group.width) for pair in pairs]
            prior, run.freedom = dataclasses.replace(prior, groups=groups), freedom
        run.widths = {names[where.start]: width for where, width in prior.groups}
        if not wider:
            break
        current = descend(run, prior, current, curvature)
    return prior


def _drop_terms(run: Run, prior: Prior, descend: Descend) -> None:
    """Set to zero each weight in a sum whose term does not earn its price, smallest first."""
    run.stage, before, axes = "terms", run.best, run.space.axes
    for names in run.centre.sums():
        tuned = [axes[name] for name in names if name in axes]
        weights = {axis.where.start for axis in tuned if axis.parameter.domain.keeps_sign}
        # A weight only suggests an order: a large one may scale a term that is nearly constant.
        offsets = run.best.point - run.space.centre
        left = len(names)
        for index in sorted(weights, key=offsets.__getitem__):
            if prior.free[index] and left > 1:
                left -= _try_without(run, prior, index, descend)
    if run.best is not before:
        descend(run, _without_dropped(prior, run.best), run.best)


def _try_without(run: Run, prior: Prior, index: int, descend: Descend) -> bool:
    """Whether the term with this weight is dropped."""
    kept = run.best
    found = run.evaluate(np.where(np.arange(len(kept.point)) == index, OFF, kept.point), kept)
    lost = found.measure.nats - kept.measure.nats
    if found is not run.best and lost < _RECOVERABLE * np.log(run.criterion.count):
        # The other parameters were tuned with the term, and may make up for it.
        descend(run, _without_dropped(prior, found), found)
    return run.best is not kept


def _without_dropped(prior: Prior, at: Evaluation) -> Prior:
    return dataclasses.replace(prior, free=prior.free & (at.point != OFF))
