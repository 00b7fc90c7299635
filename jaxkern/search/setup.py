"""From a model, its data and a search's arguments to the criteria and the stages of the search."""

import dataclasses
import inspect
import itertools
import numbers
import re
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from sklearn.model_selection import LeaveOneOut

from jaxkern.estimators.base import mesh_of, with_landmarks
from jaxkern.estimators.inputs import copyable_rows
from jaxkern.kernels.base import Kernel, weigh_terms
from jaxkern.kernels.coordinates import is_tuned
from jaxkern.kernels.domains import unmark
from jaxkern.kernels.parameters import describe
from jaxkern.machines.dual_machine import DualMachine
from jaxkern.machines.duals import SoftMargin
from jaxkern.machines.gaussian_process import GaussianProcess
from jaxkern.machines.problems import Problem, Rows, TrainingSet
from jaxkern.machines.repeats import Points
from jaxkern.machines.ridge import Ridge
from jaxkern.machines.targets import is_outlier, squared_deviations, subsample
from jaxkern.search.pipelines import SplitModel
from jaxkern.solver.host import Options
from jaxkern.tuning.checkpoint import fingerprint
from jaxkern.tuning.copies import first_equal
from jaxkern.tuning.criteria import ALIGNED_ROWS, Alignment, Criterion, RadiusMargin
from jaxkern.tuning.evidence import Evidence, MixedModel
from jaxkern.tuning.folds import (
    Fold,
    FoldData,
    deal,
    folds,
    folds_among,
    group_numbers,
    make_tasks,
    merged,
    restrict,
)
from jaxkern.tuning.held_out import HeldOut, LeftOut, UnitFree
from jaxkern.tuning.losses import as_loss
from jaxkern.tuning.objective import Evaluation, Objective
from jaxkern.tuning.optimizers import LBFGS
from jaxkern.tuning.space import KERNEL, Setting, Space
from jaxkern.tuning.stages import Stage, run_stages, stages_for, untied_stages
from jaxkern.tuning.start import is_length, natural_start, variance_ratio, with_equal_lengths

_FOLDS = 5
# A problem of more than three times this many rows is first tuned on this many. For a smaller one,
# compiling for a second shape costs more than it saves.
_SUBSAMPLE = 2048
# Starts that differ by less than this in every coordinate are not both tried.
_SAME = 0.2
# The features explain the outlying targets once the held-out squared error of all rows falls below
# this share of the outlying ones' squared deviation.
_UNEXPLAINED = 0.75
_MOST_EVALUATIONS = 30
# More outlying targets than this share are a heavy tail, on which even clipped squares are noisy.
_HEAVY_TAIL = 0.01


class TuningRows(NamedTuple):
    """The rows that a search tunes on. `problems` number them from zero.

    Attributes:
        model: The user's, or if a weight is shared among folds, that with a row for each share.
        rows: Their positions among its training rows.
        counts: The observations that each stands for.
        folds: Gives the folds of all its training rows.
        closed_form: Whether each row is left out by itself, without a refit.
    """

    model: SplitModel
    rows: np.ndarray
    X: Any
    y: np.ndarray
    weights: np.ndarray
    problems: list[Problem]
    counts: np.ndarray
    folds: Callable[[], list[Fold]]
    closed_form: bool


class Setup(NamedTuple):
    """What a search runs.

    Attributes:
        given: The user's values.
        centre: The data's start.
        criteria: Those that the stages use. The last one gives the result.
    """

    data: TuningRows
    given: Setting
    centre: Setting
    criteria: list[Criterion]
    stages: list[Stage]


def set_up(model: SplitModel, search: Any, cv: Any, loss: Any) -> Setup:
    """The search by this loss and on these folds, with the other arguments of `search`."""
    points = None
    if isinstance(loss, str) and loss == "evidence":
        data, points = _tuning_points(model, cv, search.max_samples)
    else:
        data = _tuning_rows(model, cv, search.max_samples)
    model, estimator = data.model, model.estimator
    machine = with_landmarks(estimator, estimator._machine(), data.y, data.weights)
    marks = {name: unmark(getattr(estimator, name))[1] for name in machine.hyperparameters}
    given = Setting(weigh_terms(model.training.kernel), machine, marks)
    options = estimator._options()
    tol = max(options.tol, machine.tuning_tol)
    options = dataclasses.replace(options, tol=tol, n_jobs=search.n_jobs)

    whole, X = Problem(data.rows, data.y, data.weights), model.training.X
    kept = copyable_rows(data.weights, X.shape[1]) if isinstance(X, Rows) else slice(None)
    sample = Problem(*(part[kept] for part in whole)).data(X)
    centre = natural_start(given, sample)
    if points is not None:
        centre = MixedModel.starting(centre, points).for_plain_fit(points)
    space, unlike = Space(centre.parameters()), variance_ratio(sample)
    everything = space.mask(space.axes)
    # The evidence moves each length by itself, and so needs no start with equal ones.
    candidates = [with_equal_lengths(centre)] if points is None else []
    candidates += [centre.values() | own for own in _own_starts(estimator, given, sample)]
    starts = _starts(space, candidates)

    criteria: list[Criterion]
    if isinstance(loss, str) and loss == "alignment":
        # Alignment knows no machine, so that is tuned afterwards, on folds.
        of_kernel = space.mask([name for name in space.axes if name.startswith(KERNEL)])
        criteria = [
            _alignment(data, machine.classifies),
            *_held_out(model, data, machine, options, None),
        ]
        stages = stages_for(criteria[:1], starts, of_kernel, unlike)
        stages += stages_for(criteria[1:], [], ~of_kernel, unlike)
        return Setup(data, given, centre, criteria, stages)
    if points is not None:
        smaller = partial(subsample, data.y, classifies=machine.classifies)
        criteria = Evidence.growing(data.X, points, smaller, search.n_jobs)
        return Setup(data, given, centre, criteria, untied_stages(criteria, starts, everything))
    if isinstance(loss, str) and loss == "radius_margin":
        if type(machine) is not SoftMargin:
            raise ValueError("The radius-margin bound is for an exact SVC. Use the default loss.")
        criteria = [RadiusMargin(data.X, data.problems, options, mesh_of(estimator))]
    else:
        criteria = _held_out(model, data, machine, options, loss)
    return Setup(data, given, centre, criteria, stages_for(criteria, starts, everything, unlike))


def digest(setup: Setup, model: SplitModel, search: Any) -> str:
    """A fingerprint of all that decides where the search goes."""
    kernel, machine = model.estimator.kernel, setup.given.machine
    options = model.estimator._options()
    return fingerprint(
        [criterion.inputs() for criterion in setup.criteria],
        [_looked_up(node) for node in model.training.kernel.walk()],
        repr(kernel) if isinstance(kernel, Kernel | str) else "callable",
        [repr(machine), jax.tree.leaves(machine), repr(setup.given.marks)],
        [[criterion.names for criterion in setup.criteria], search.tol, search.optimizer is None],
        [options.tol, options.max_rounds, search.return_train_score],
        re.sub(r" at 0x\w+", "", repr(search.scoring)),
    )


def default_loss(model: SplitModel, search: Any, cv: Any) -> str:
    """The name of the loss that `loss=None` stands for. It may take half of `search.max_time`.

    Outlying targets may be slips, which must not decide a search, or the very thing to predict,
    such as the top of a peak. The targets alone cannot tell which. A short search on the squared
    error can, since it predicts held-out targets only of the second kind.
    """
    if model.estimator._machine().classifies:
        return "log_loss"
    if _outliers_error(model.training.problems) == 0:
        return "huber"
    setup, began = set_up(model, search, cv, "squared_error"), time.perf_counter()
    counter, goal = itertools.count(1), _UNEXPLAINED * _outliers_error(setup.data.problems)

    def observe(trial: Objective, found: Evaluation) -> str | None:
        if trial.criterion is setup.criteria[-1] and trial.best.measure.loss < goal:
            return "explained"
        late = search.max_time is not None and time.perf_counter() - began > search.max_time / 2
        return "unexplained" if late or not goal or next(counter) >= _MOST_EVALUATIONS else None

    trial = Objective(setup.centre, observe)
    run_stages(setup.stages, trial, LBFGS(search.tol))
    if trial.stop_reason == "explained":
        return "squared_error"
    if isinstance(model.estimator._machine(), Ridge):
        # Least squares predicts a mean. A robust loss would tune it towards the median.
        return "huber" if model.lone_outliers().any() else "squared_error"
    outliers = np.concatenate([is_outlier(each.y, each.weights) for each in setup.data.problems])
    return "absolute_error" if outliers.sum() > max(1, _HEAVY_TAIL * len(outliers)) else "huber"


def _outliers_error(problems: list[Problem]) -> float:
    """The outliers' part of the median's mean squared error, or zero if it is the smaller."""
    rest, outliers = np.sum([squared_deviations(p.y, p.weights) for p in problems], axis=0)
    return float(outliers / sum(p.weights.sum() for p in problems)) if outliers > rest else 0.0


def _tuning_rows(model: SplitModel, cv: Any, max_samples: int | None) -> TuningRows:
    """The rows for a loss on folds. Equal rows of a fold become one, which gives the same fits."""
    same: np.ndarray = np.arange(len(model.training.y))
    counts: np.ndarray = np.ones(len(same))
    splits: Callable[[], list[Fold]] = partial(splits_of, model, cv)
    closed_form = _has_closed_form(model, cv)
    if _chooses_folds(model, cv):
        singly = closed_form or isinstance(cv, LeaveOneOut)
        count = None if singly else _FOLDS if cv is None else int(cv)
        pieces = deal(model.observations, _targets(model), count)
        keys = pieces.folds
        # The closed form sees only the mean target of a fold, so there the targets may differ.
        if not closed_form:
            keys = keys + len(keys) * model.observations.equal[pieces.rows]
        if pieces.cuts_rows:
            model, pieces = model.in_pieces(pieces), pieces.as_rows()
        same, splits = np.arange(len(model.training.y)), pieces.splits
        same[pieces.rows] = pieces.rows[first_equal(keys)]
        counts = np.bincount(same[pieces.rows], pieces.counts, len(same)).round()
        counts = counts.clip(max=1) if closed_form else counts
    training, classifies = model.training, model.estimator._machine().classifies
    targets, problems = _targets(model), [merged(problem, same) for problem in training.problems]
    weights = np.bincount(same, training.weights, len(same))
    rows, distinct = np.flatnonzero(training.weights), np.flatnonzero(weights)
    if max_samples and max_samples < len(distinct):
        rows = distinct[subsample(targets[distinct], max_samples, classifies)]
    problems = [p._replace(rows=np.searchsorted(rows, p.rows)) for p in restrict(problems, rows)]
    X = training.X if len(rows) == len(targets) else training.X[rows]
    per_row = X, targets[rows], weights[rows], problems, counts[rows]
    return TuningRows(model, rows, *per_row, splits, closed_form)


def _tuning_points(
    model: SplitModel, cv: Any, max_samples: int | None
) -> tuple[TuningRows, Points]:
    """The distinct rows for the evidence, and the same as `Points` that are numbered from zero."""
    training, machine = model.training, model.estimator._machine()
    exact = getattr(model.estimator, "n_landmarks", None) is None
    penalised = not isinstance(machine, Ridge) or machine.alpha > 0
    if not (isinstance(machine, GaussianProcess) and exact and penalised):
        raise ValueError(
            "Only KernelLogistic has an evidence, and KernelRidge with a positive alpha and no "
            "landmarks. Use the default loss."
        )
    if cv is not None:
        raise ValueError("The evidence has no folds. Remove cv, or use another loss.")
    points, strata = _points(model), _targets(model)
    if max_samples:
        points = points.take(subsample(strata[points.rows], max_samples, machine.classifies))
    rows, points = points.rows, dataclasses.replace(points, rows=np.arange(len(points)))
    y = strata[rows] if machine.classifies else points.means[:, 0]
    per_row = training.X[rows], y, points.weights, points.problems(), points.counts
    return TuningRows(model, rows, *per_row, partial(splits_of, model, cv), False), points


def _points(model: SplitModel) -> Points:
    """Those of the rows that have weight. Their `rows` are positions among the training rows."""
    observations, problems, groups = (
        model.observations,
        model.training.problems,
        model.metadata.groups,
    )
    rows, _, weights = problems[0]
    identical, targets = observations.identical[rows], np.column_stack([p.y for p in problems])
    if groups is not None:
        groups = group_numbers(groups, len(model.training.y))[rows]
    # Weights that are all below one, such as shares, give only proportions.
    unit = min(np.bincount(identical, weights).max(), 1)
    points, _ = Points.of(identical, targets, weights / unit, groups)
    rows, counts = rows[points.rows], points.counts
    if "repeats" not in points.effects and np.median(observations.counts[rows]) > 1:
        # The repeats agree because there is no noise, and not because they are copies.
        counts = observations.counts[rows].astype(float)
    return dataclasses.replace(points, rows=rows, weights=unit * points.weights, counts=counts)


def _own_starts(estimator: Any, given: Setting, sample: TrainingSet) -> list[dict[str, Any]]:
    """The user's values, if any. A good length must not be lost with a C that does not suit it."""
    if not _has_own_start(estimator):
        return []
    return [natural_start(given, sample, keep_lengths=True).values(), given.values()]


def _starts(space: Space, candidates: list[dict[str, Any]]) -> list[np.ndarray]:
    """The data's start, and the candidates that differ from it and from each other."""
    starts = [space.centre]
    for point in map(space.encode, candidates):
        if all(np.abs(point - known).max(initial=0) > _SAME for known in starts):
            starts.append(point)
    return starts


def _alignment(data: TuningRows, classifies: bool) -> Alignment:
    problems = restrict(data.problems, subsample(data.y, ALIGNED_ROWS, classifies))
    if not classifies:
        # Alignment is a sum of squares, so even clipped outliers could decide it.
        problems = [restrict([p], p.rows[~is_outlier(p.y, p.weights)])[0] for p in problems]
    return Alignment(data.X, problems)


def _held_out(
    model: SplitModel, data: TuningRows, machine: Any, options: Options, loss: Any
) -> list[Criterion]:
    """The criterion on all rows that are used, after any on a subsample."""
    n_rows, classifies, mesh = len(data.rows), machine.classifies, mesh_of(model.estimator)
    loss = as_loss(loss, classifies, len(getattr(model.estimator, "classes_", ())))
    kind: type[HeldOut]
    if data.closed_form:
        kind, splits, tables = LeftOut, [(np.arange(n_rows),) * 2], [FoldData(data.X)]
    else:
        kind = UnitFree if isinstance(machine, DualMachine) and not classifies else HeldOut
        splits = folds_among(data.folds(), data.rows)
        landmarks = () if machine.landmarks is None else machine.landmarks
        tables = list(model.fold_data(data.X, data.rows, splits, landmarks))
    criteria: list[Criterion] = []
    largest, labels = (
        max(len(p.rows) for p in data.problems),
        data.y if classifies and not model.independent else None,
    )
    for size in [_SUBSAMPLE * n_rows // largest] * (largest > 3 * _SUBSAMPLE) + [n_rows]:
        problems = restrict(data.problems, subsample(data.y, size, classifies))
        if tasks := make_tasks(tables, problems, splits, classifies):
            criteria.append(kind(tasks, loss, options, labels, data.weights, mesh, data.counts))
    if not criteria:
        raise ValueError(
            "No fold can be both trained and validated. A classifier needs two classes among "
            "a fold's training rows: use more rows, or shuffled folds."
        )
    return criteria


def splits_of(model: SplitModel, cv: Any) -> list[Fold]:
    """The folds of all rows, by the user's splitter or groups."""
    cv, targets = _FOLDS if cv is None else cv, _targets(model)
    # A splitter is given the user's own labels.
    y = targets if isinstance(cv, numbers.Integral) else model.y
    return folds(y, cv, model.metadata.groups, model.X)


def _targets(model: SplitModel) -> np.ndarray:
    return model.training.y.reshape(len(model.training.y), -1)[:, 0]


def _chooses_folds(model: SplitModel, cv: Any) -> bool:
    """Whether it is left to the search which rows share a fold."""
    return isinstance(cv, numbers.Integral | LeaveOneOut | None) and model.metadata.groups is None


def _has_closed_form(model: SplitModel, cv: Any) -> bool:
    """Whether leaving out single rows is allowed, and needs no refit."""
    return (
        isinstance(model.estimator._machine(), Ridge)
        and model.estimator.n_landmarks is None
        and isinstance(cv, LeaveOneOut | None)
        and model.metadata.groups is None
        and model.head is None
        and len(model.observations.leaders) > 1
        # It needs a row for each observation, which large weights would make far too many.
        and (cv is not None or len(model.observations) == len(model.observations.leaders))
    )


def _looked_up(kernel: Kernel) -> list[Any]:
    """The arrays in which a kernel looks its rows up."""
    return [getattr(kernel, f.name) for f in dataclasses.fields(kernel) if "data" in f.metadata]


def _has_own_start(estimator: Any) -> bool:
    """Whether the user gave a value that `natural_start` replaces."""
    arguments = inspect.signature(type(estimator)).parameters
    for name in estimator._machine().hyperparameters:
        if name not in arguments or np.any(getattr(estimator, name) != arguments[name].default):
            return True
    if not isinstance(estimator.kernel, Kernel):
        return not isinstance(estimator.gamma, str | None)
    return any(
        found.value is not None and is_tuned(found) and (is_length(found) or "weight" in name)
        for name, found in describe(estimator.kernel).items()
    )
