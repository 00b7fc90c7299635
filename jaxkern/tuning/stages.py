"""The stages of a search: start, descend, look for other minima, untie lengths, drop terms.

In `history_`, the stages that look for other minima are all called "explore".
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TypeAlias

import numpy as np
from jaxtyping import Bool, Float

from jaxkern.tuning.held_out import HeldOut
from jaxkern.tuning.objective import Evaluation, Objective
from jaxkern.tuning.optimizers import Optimizer
from jaxkern.tuning.prior import Group, Prior
from jaxkern.tuning.rounds import Round
from jaxkern.tuning.shrinkage import choose_shrinkage, information_probes
from jaxkern.tuning.space import KERNEL, OFF
from jaxkern.tuning.start import is_length

Stage: TypeAlias = Callable[[Objective, Optimizer], None]

# Jumps off a plateau, as changes in two logarithms: of the inverse squared lengths, and of `C` or
# whatever makes the fit follow its training rows more closely.
_JUMPS = [(0, 4), (2.5, 2), (5, 2), (-3, 4), (0, -4)]
# The look for a second minimum divides the squared lengths by e³, and so the lengths by 4.5.
_NARROWER = 3
# Up to this many lengths are also shortened one at a time.
_FEW_LENGTHS = 6
# A model that beats guessing by less than this, in nats or in nats per row, has found nothing.
_SIGNAL, _SIGNAL_PER_ROW = 3.0, 0.01
# The most rounds of choosing the shrinkage, and the growth of a width that is worth another.
_ROUNDS, _GROWTH = 4, 1.3
# If dropping a term costs less than this many times its BIC penalty, the rest is tuned again.
_RECOVERABLE = 5
# Features are of unlike scales if their mean variance is more than this many times their median.
_UNLIKE = 10
# How far the lengths widen, in coordinates, to make a kernel nearly linear in the large features.
_WIDER = 3


def stages_for(
    rounds: Sequence[Round],
    starts: Sequence[Float[np.ndarray, " p"]],
    free: Bool[np.ndarray, " p"],
    variance_ratio: float = 1.0,
) -> list[Stage]:
    """The stages that tune the `free` coordinates by the last round's criterion.

    Args:
        starts: With none, it starts from the best point so far.
        variance_ratio: The features' mean variance over their median variance.
    """

    def from_scratch(judge: Round) -> list[Stage]:
        return [
            partial(start, judge, starts, free),
            descend,
            leave_plateau,
            try_narrower,
            partial(try_small_features, variance_ratio),
        ]

    if not free.any():
        return from_scratch(rounds[0])[:1]
    refinements = [partial(refine, each, from_scratch(each)) for each in rounds[1:]]
    return [*from_scratch(rounds[0]), *refinements, untie_lengths, drop_terms]


def untied_stages(
    rounds: Sequence[Round],
    starts: Sequence[Float[np.ndarray, " p"]],
    free: Bool[np.ndarray, " p"],
) -> list[Stage]:
    """As `stages_for`, for criteria that are so smooth that all lengths can descend at once."""
    first, *later = (partial(descend_untied, each) for each in [None, *rounds[1:]])
    stages: list[Stage] = [partial(start, rounds[0], starts, free), first, try_finer_scales, *later]
    return stages if free.any() else stages[:1]


def run_stages(stages: Sequence[Stage], objective: Objective, optimizer: Optimizer) -> None:
    """Run each in turn, until the objective has a reason to stop."""
    for stage in stages:
        if not objective.stop_reason:
            stage(objective, optimizer)


def start(
    judge: Round,
    starts: Sequence[np.ndarray],
    free: np.ndarray,
    objective: Objective,
    optimizer: Optimizer,
) -> None:
    """Evaluate the starts, and centre the prior on the data's.

    Lengths per feature are tied in the proportions of the best start.
    """
    objective.stage, space = "start", objective.space
    criterion = judge(objective.centre if starts else objective.best.setting)
    objective.restart(criterion, starts[0] if starts else objective.best.point)
    for point in starts[1:]:
        objective.evaluate(point, objective.best)
    groups = [Group(where) for where in space.per_feature().values() if free[where].all()]
    centre, best = space.centre.copy(), objective.best.point
    for where, _ in groups:
        centre[where] = best[where] + np.mean((centre - best)[where])
    objective.prior = Prior(centre, free, groups)


def descend(objective: Objective, optimizer: Optimizer) -> None:
    """The first descent, from the best start."""
    if not objective.best.failed:
        _descend_from_best(objective, optimizer, _steepness(objective))


def descend_untied(judge: Round | None, objective: Objective, optimizer: Optimizer) -> None:
    """Descend in all lengths at once, from the best point so far. A `judge` starts a round."""
    width = objective.criterion.width
    groups = [Group(where, width) for where, _ in objective.prior.groups]
    objective.stage = "descend"
    objective.prior = dataclasses.replace(objective.prior, groups=groups)
    objective.widths = dict.fromkeys(objective.space.per_feature(), width)
    if judge:
        objective.restart(judge(objective.best.setting), objective.best.point)
    if not objective.best.failed:
        _descend_from_best(objective, optimizer)


def leave_plateau(objective: Objective, optimizer: Optimizer) -> None:
    """If descent found nothing, jump far in a few directions, and go on from the best of them."""
    if not found_nothing(objective):
        return
    objective.stage, stuck, origin = "explore", objective.best, _origin(objective)
    narrower, tighter = objective.space.narrowing(), _tighter(objective)
    moves = [(a * narrower + b * tighter) * objective.prior.free for a, b in _JUMPS]
    for move in {move.tobytes(): move for move in moves if move.any()}.values():
        objective.evaluate(origin + move, stuck)
    if objective.best is not stuck:
        _descend_from_best(objective, optimizer)


def try_narrower(objective: Objective, optimizer: Optimizer) -> None:
    """A wide kernel at large C and a narrow one at small C can be separate minima.

    Descent from the start tends to the first, so one evaluation looks for the second.
    """
    settled, origin = objective.best, _origin(objective)
    move = _NARROWER * objective.space.narrowing() * objective.prior.free
    if settled.failed or not move.any() or (settled.point - origin) @ move > move @ move / 2:
        return
    objective.stage = "explore"
    # A narrow kernel makes most rows support vectors, so this would be the costliest evaluation.
    if objective.is_hopeless(origin + move, settled):
        return
    if objective.evaluate(origin + move, settled) is objective.best:
        _descend_from_best(objective, optimizer)


def try_finer_scales(objective: Objective, optimizer: Optimizer) -> None:
    """Look for variation over far less than the starting lengths, in all features or in one.

    A kernel that is too wide takes such variation for noise, and has no slope towards it.
    """
    settled, origin, free = objective.best, _origin(objective), objective.prior.free
    narrower, tighter = _NARROWER * objective.space.narrowing() * free, _tighter(objective) * free
    if settled.failed or not narrower.any():
        return
    # The noise is the start's, or what the descent left unexplained if that is less.
    origin = origin + tighter * np.maximum(tighter * (settled.point - origin), 0)
    points = [origin + narrower, origin + 2 * narrower]
    if 1 < len(lengths := np.flatnonzero(narrower)) <= _FEW_LENGTHS:
        points += [origin + 1.5 * narrower * (np.arange(len(free)) == j) for j in lengths]
    objective.stage = "explore"
    for point in points:
        objective.evaluate(point, settled)
    if objective.best is not settled:
        _descend_from_best(objective, optimizer)


def try_small_features(variance_ratio: float, objective: Objective, optimizer: Optimizer) -> None:
    """Look for a minimum with a wide kernel and a far larger `C`, if features have unlike scales.

    A shared length follows the largest features, so the small ones matter only at such a `C`. That
    minimum lies behind a plateau. If it is the better one, the prior moves there. Such a model has
    huge values on a new row that lies far out, which only a classifier can afford.
    """
    settled, origin, prior = objective.best, _origin(objective), objective.prior
    if variance_ratio <= _UNLIKE or prior.groups or not objective.centre.machine.classifies:
        return
    objective.stage, narrower, tighter = "explore", objective.space.narrowing(), _tighter(objective)
    wider = _WIDER * (narrower.any() * tighter - narrower)
    moves = [(wider + share * np.log(variance_ratio) * tighter) * prior.free for share in (0.5, 1)]
    tried = [objective.evaluate(origin + move, settled) for move in moves]
    if not (found := min(tried, key=lambda each: each.measure.nats)).failed:
        objective.stage, there = "descend", dataclasses.replace(prior, centre=found.point)
        optimizer.minimize(objective, there, found)
        objective.prior = prior if objective.best is settled else there


def refine(
    judge: Round, otherwise: Sequence[Stage], objective: Objective, optimizer: Optimizer
) -> None:
    """Go on from the last round's result, or start again if that point fails in this one."""
    objective.stage, origin = "descend", _origin(objective)
    if (found := objective.restart(judge(objective.best.setting), objective.best.point)).failed:
        run_stages(otherwise, objective, optimizer)
        return
    # Fewer rows favour a looser fit, which may be so loose that the loss has no slope there.
    looser = (found.point - origin) @ (_tighter(objective) + objective.space.narrowing()) < 0
    if looser and not objective.is_hopeless(origin, found):
        objective.evaluate(origin, found)
    _descend_from_best(objective, optimizer)


def untie_lengths(objective: Objective, optimizer: Optimizer) -> None:
    """Widen the prior on lengths per feature (ARD) for as long as the data support it."""
    current, prior, objective.stage = objective.best, objective.prior, "features"
    names = {where.start: name for name, where in objective.space.per_feature().items()}
    for _ in range(_ROUNDS if prior.groups and not current.failed else 0):
        groups, curvature, degrees_of_freedom = choose_shrinkage(objective, prior, current)
        pairs = list(zip(prior.groups, groups, strict=True))
        if wider := any(new.width > _GROWTH * old.width for old, new in pairs):
            groups = [max(pair, key=lambda group: group.width) for pair in pairs]
            prior = objective.prior = dataclasses.replace(prior, groups=groups)
            objective.degrees_of_freedom = degrees_of_freedom
        objective.widths = {names[where.start]: width for where, width in prior.groups}
        if wider:
            current = optimizer.minimize(objective, prior, current, curvature)
        if objective.stop_reason or not wider:
            break


def drop_terms(objective: Objective, optimizer: Optimizer) -> None:
    """Zero each weight in a sum whose term gains less than its BIC penalty, smallest first."""
    objective.stage, before, axes = "terms", objective.best, objective.space.axes
    for names in [] if before.failed else objective.centre.sums():
        tuned = [axes[name] for name in names if name in axes]
        weights = {axis.where.start for axis in tuned if axis.parameter.domain.keeps_sign}
        # A weight only suggests an order: a large one may scale a term that is nearly constant.
        offsets, left = objective.best.point - objective.space.centre, len(names)
        for index in sorted(weights, key=offsets.__getitem__):
            if objective.prior.free[index] and left > 1:
                left -= _try_without(index, objective, optimizer)
    if objective.best is not before:
        _descend_without_dropped(objective, optimizer, objective.best)


def free_periods(cycles: Mapping[str, float], objective: Objective, optimizer: Optimizer) -> None:
    """Descend in the periods that were held too, given the cycles that each has in the data."""
    space, best, count = objective.space, objective.best, objective.criterion.count
    free = (objective.prior.free | space.mask(cycles)) & (best.point != OFF)
    objective.prior = dataclasses.replace(objective.prior, free=free)
    # A unit step in a period's coordinate shifts the phase at the ends by about π·cycles.
    curvature = sum(count * (np.pi * k) ** 2 * space.mask([name]) for name, k in cycles.items())
    if not best.failed:
        _descend_from_best(objective, optimizer, np.asarray(curvature))


def found_nothing(objective: Objective) -> bool:
    """Whether the best evaluation so far failed, or is hardly better than guessing."""
    best, criterion = objective.best, objective.criterion
    signal = max(_SIGNAL, _SIGNAL_PER_ROW * criterion.count)
    return best.failed or best.measure.nats > criterion.guessing() - signal


def _try_without(index: int, objective: Objective, optimizer: Optimizer) -> bool:
    """Whether the term with this weight is dropped."""
    kept = objective.best
    found = objective.evaluate(np.where(np.arange(len(kept.point)) == index, OFF, kept.point), kept)
    lost = found.measure.nats - kept.measure.nats
    if found is not objective.best and lost < _RECOVERABLE * np.log(objective.criterion.count):
        # The other parameters were tuned with the term, and may make up for it.
        _descend_without_dropped(objective, optimizer, found)
    return objective.best is not kept


def _descend_from_best(
    objective: Objective, optimizer: Optimizer, curvature: np.ndarray | None = None
) -> None:
    objective.stage = "descend"
    optimizer.minimize(objective, objective.prior, objective.best, curvature)


def _descend_without_dropped(objective: Objective, optimizer: Optimizer, at: Evaluation) -> None:
    free = objective.prior.free & (at.point != OFF)
    optimizer.minimize(objective, dataclasses.replace(objective.prior, free=free), at)


def _origin(objective: Objective) -> Float[np.ndarray, " p"]:
    """The data's start, in the coordinates that may move."""
    return np.where(objective.prior.free, objective.prior.centre, objective.best.point)


def _tighter(objective: Objective) -> Float[np.ndarray, " p"]:
    """The direction in which the machine follows its training rows more closely."""
    declared, space = objective.centre.machine.hyperparameters, objective.space
    moves = (own.tightness * space.mask([name]) for name, own in declared.items())
    return sum(moves, np.zeros(len(space.centre)))


def _steepness(objective: Objective) -> Float[np.ndarray, " p"] | None:
    """The curvature in the parameters whose effect has no known scale, such as a period.

    Over many cycles a period must move by thousandths, and would hold all the others back.
    """
    weights = [name for names in objective.centre.sums() for name in names]
    unknown = objective.space.mask(
        [
            name
            for name, axis in objective.space.axes.items()
            if name.startswith(KERNEL) and name not in weights and not is_length(axis.parameter)
        ]
    )
    if not unknown.any() or not isinstance(objective.criterion, HeldOut):
        return None
    probes = information_probes(objective, objective.criterion, objective.best, 5)
    return np.where(unknown, np.nan_to_num(np.sum(probes**2, axis=0)), 0)
