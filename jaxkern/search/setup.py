"""From a model, its data and a search's arguments to what the tuner is given."""

import dataclasses
import inspect
import numbers
import re
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Int
from sklearn.model_selection import LeaveOneOut

from jaxkern.estimators.base import MachineEstimator, with_landmarks
from jaxkern.estimators.finite import locate_not_finite
from jaxkern.estimators.process import ProcessEstimator
from jaxkern.kernels.base import Kernel, Validity
from jaxkern.kernels.coordinates import is_tuned
from jaxkern.kernels.domains import Mark, unmark
from jaxkern.kernels.parameters import describe, whole_number
from jaxkern.kernels.validity import validity
from jaxkern.machines.duals import SoftMargin
from jaxkern.machines.gaussian_process import GaussianProcess
from jaxkern.machines.machine import Machine
from jaxkern.machines.repeats import Points
from jaxkern.machines.ridge import Ridge
from jaxkern.machines.targets import subsample
from jaxkern.operators.tiled import Tiled
from jaxkern.search.pipelines import SplitModel
from jaxkern.solver.host import Options
from jaxkern.solver.state import Status
from jaxkern.tuning.checkpoint import fingerprint
from jaxkern.tuning.copies import first_equal
from jaxkern.tuning.criteria import Alignment, Criterion, RadiusMargin
from jaxkern.tuning.evidence import PROCESS_CRITERIA
from jaxkern.tuning.folds import (
    Fold,
    Problems,
    assign_folds,
    folds,
    folds_among,
    group_numbers,
    merged,
    restrict,
)
from jaxkern.tuning.held_out import HeldOut, cross_validation
from jaxkern.tuning.losses import LossLike, as_loss
from jaxkern.tuning.objective import TuningFailed
from jaxkern.tuning.outliers import loss_for_outliers, outliers_error
from jaxkern.tuning.start import is_length
from jaxkern.tuning.tune import Budget, Tuned, tune

_FOLDS = 5
# The rows on which a kernel of unknown validity is tested, and the negative eigenvalue, relative to
# the largest, that rounding to float32 explains.
_TESTED_ROWS, _NEGATIVE = 512, 1e-6


class TuningRows(NamedTuple):
    """The rows that a search tunes on. The `problems` number them from zero.

    Attributes:
        model: The user's, or if a weight is shared among folds, that with a row for each share.
        rows: Their positions among its training rows.
        folds: Gives the folds of all its training rows.
        closed_form: Whether each row is left out by itself, without a refit.
    """

    model: SplitModel
    rows: Int[np.ndarray, " n"]
    problems: Problems
    folds: Callable[[], list[Fold]]
    closed_form: bool


@dataclasses.dataclass(frozen=True)
class Setup:
    """The search for a user's model, ready to be passed to `tune`."""

    data: TuningRows
    machine: Machine
    criterion: Criterion
    kernel_criterion: Criterion | None = None

    @property
    def marks(self) -> dict[str, Mark]:
        arguments = vars(self.data.model.estimator)
        return {name: unmark(arguments[name])[1] for name in self.machine.hyperparameters}

    @property
    def exact(self) -> bool:
        """Whether the user asks for exact fits at any size."""
        estimator = self.data.model.estimator
        return isinstance(estimator, ProcessEstimator) and estimator.solver == "exact"

    def tune(self, budget: Budget, **options: Any) -> Tuned:
        """Run the search, with any further `options` of `tune`."""
        model, problems = self.data.model, self.data.problems
        return tune(
            model.training.kernel,
            self.machine,
            problems,
            self.criterion,
            budget,
            marks=self.marks,
            try_given=_has_own_start(model.estimator, self.machine),
            exact=self.exact,
            unset=model.unset,
            kernel_criterion=self.kernel_criterion,
            **options,
        )

    def check(self, tuned: Tuned) -> Tuned:
        """The result, or an error that says why no evaluation had a loss."""
        if not tuned.failed:
            return tuned
        status, rows = tuned.measure.status, self.data.rows
        cause = "The loss is not finite." if status is Status.CONVERGED else status.explanation
        if status in (Status.CONVERGED, Status.NOT_FINITE):
            columns = rows if self.machine.landmarks is None else rows[self.machine.landmarks]
            X = self.data.model.training.X
            cause = locate_not_finite(tuned.setting.kernel, X, rows, columns) or cause
        raise TuningFailed(f"Tuning failed at every point that it tried. {cause}")

    def fingerprint(self, *settings: object) -> str:
        """A digest of all that decides where the search goes, with a search's own `settings`."""
        model = self.data.model
        kernel, options = model.estimator.kernel, model.training.options
        criteria = [each for each in (self.kernel_criterion, self.criterion) if each is not None]
        return fingerprint(
            [[criterion.inputs(), criterion.names] for criterion in criteria],
            [_looked_up(node) for node in model.training.kernel.walk()],
            repr(kernel) if isinstance(kernel, Kernel | str) else "callable",
            [repr(self.machine), jax.tree.leaves(self.machine), repr(self.marks)],
            [options.tol, options.max_rounds, self.exact, re.sub(r" at 0x\w+", "", repr(settings))],
        )


@jax.enable_x64(True)
def set_up(
    model: SplitModel, cv: Any, loss: LossLike, max_samples: int | None, n_jobs: int | None
) -> Setup:
    """The search by this loss and on these folds. The arguments are `GradientSearchCV`'s."""
    if max_samples is not None:
        whole_number("max_samples", max_samples, least=10, most=10**12)
    name = loss if isinstance(loss, str) else None
    if name in PROCESS_CRITERIA:
        _check_process(model, cv, name)
        data, points = _tuning_points(model, max_samples)
        criterion = PROCESS_CRITERIA[name](data.problems.X, points, n_jobs, for_plain_fit=True)
        return Setup(data, model.training.machine, criterion)
    data = _tuning_rows(model, cv, max_samples)
    problems, training = data.problems, data.model.training
    machine = with_landmarks(model.estimator, training.machine, problems.y, problems.weights)
    tol = max(training.options.tol, machine.tuning_tol)
    options = dataclasses.replace(training.options, tol=tol, n_jobs=n_jobs)
    if name == "radius_margin":
        if type(machine) is not SoftMargin:
            raise ValueError("The radius-margin bound is for an exact SVC. Use the default loss.")
        return Setup(data, machine, RadiusMargin(problems, options, training.matrix.mesh))
    if name == "alignment":
        # Alignment knows no machine, so that is tuned afterwards, on folds.
        alignment = Alignment(problems, machine.classifies)
        return Setup(data, machine, _held_out(data, machine, options, None), alignment)
    return Setup(data, machine, _held_out(data, machine, options, loss))


def default_loss(
    model: SplitModel, cv: Any, max_samples: int | None, n_jobs: int | None, budget: Budget
) -> str:
    """The name of the loss that `loss=None` stands for. It may take half of the budget's time."""
    if model.training.machine.classifies:
        return "log_loss"
    if not outliers_error(model.training.problems):
        return "huber"
    trial = set_up(model, cv, "squared_error", max_samples, n_jobs)
    loss = loss_for_outliers(trial.tune, trial.data.problems.each, trial.criterion, budget)
    if loss != "squared_error" and isinstance(model.training.machine, Ridge):
        # Least squares predicts a mean. A robust loss would tune it towards the median.
        return "huber" if model.lone_outliers().any() else "squared_error"
    return loss


def _tuning_rows(model: SplitModel, cv: Any, max_samples: int | None) -> TuningRows:
    """The rows for a loss on folds. Equal rows of a fold become one, which gives the same fits."""
    same: np.ndarray = np.arange(len(model.training.y))
    counts: np.ndarray = np.ones(len(same))
    splits: Callable[[], list[Fold]] = partial(splits_of, model, cv)
    closed_form = _has_closed_form(model, cv)
    if _chooses_folds(model, cv):
        singly = closed_form or isinstance(cv, LeaveOneOut)
        count = None if singly else _FOLDS if cv is None else int(cv)
        pieces = assign_folds(model.observations, _targets(model), count)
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
    training, classifies = model.training, model.training.machine.classifies
    targets, problems = _targets(model), [merged(problem, same) for problem in training.problems]
    weights = np.bincount(same, training.weights, len(same))
    rows, distinct = np.flatnonzero(training.weights), np.flatnonzero(weights)
    if max_samples and max_samples < len(distinct):
        rows = distinct[subsample(targets[distinct], max_samples, classifies)]
    problems = [p._replace(rows=np.searchsorted(rows, p.rows)) for p in restrict(problems, rows)]
    X = training.X if len(rows) == len(targets) else training.X[rows]
    found = Problems(X, targets[rows], weights[rows], problems, counts[rows])
    return TuningRows(model, rows, found, splits, closed_form)


def _check_process(model: SplitModel, cv: Any, loss: str) -> None:
    """Raise unless the model can be judged by this loss, which needs only one fit."""
    machine, exact = model.training.machine, model.estimator.n_landmarks is None
    if not (isinstance(machine, GaussianProcess) and exact and machine.is_penalised):
        raise ValueError(
            f"Only KernelLogistic takes loss={loss!r}, and KernelRidge with a positive alpha and "
            "no landmarks. Use the default loss."
        )
    if cv is not None:
        raise ValueError(f"loss={loss!r} has no folds. Remove cv, or use another loss.")
    if loss == "leave_one_out" and model.metadata.groups is not None:
        raise ValueError(
            "With loss='leave_one_out', rows of one group would judge each other. Use "
            "loss='evidence' or the default, which take groups."
        )


def _tuning_points(model: SplitModel, max_samples: int | None) -> tuple[TuningRows, Points]:
    """The distinct rows, and the same as `Points` that are numbered from zero."""
    training, machine = model.training, model.training.machine
    points, strata = _points(model), _targets(model)
    if max_samples:
        points = points.take(subsample(strata[points.rows], max_samples, machine.classifies))
    rows, points = points.rows, dataclasses.replace(points, rows=np.arange(len(points)))
    y = strata[rows] if machine.classifies else points.means[:, 0]
    problems = Problems(training.X[rows], y, points.weights, points.problems(), points.counts)
    return TuningRows(model, rows, problems, partial(splits_of, model, None), False), points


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
        groups = group_numbers(groups, model.training.weights > 0)[rows]
    # Weights that are all below one, such as shares, give only proportions.
    unit = min(np.bincount(identical, weights).max(), 1)
    points, _ = Points.of(identical, targets, weights / unit, groups)
    rows, counts = rows[points.rows], points.counts
    if "repeats" not in points.effects and np.median(observations.counts[rows]) > 1:
        # The repeats agree because there is no noise, and not because they are copies.
        counts = observations.counts[rows].astype(float)
    return dataclasses.replace(points, rows=rows, weights=unit * points.weights, counts=counts)


def _held_out(data: TuningRows, machine: Machine, options: Options, loss: LossLike) -> HeldOut:
    model, problems = data.model, data.problems
    loss, splits, tables = as_loss(loss, machine.classifies, len(model.classes)), None, None
    if not data.closed_form:
        splits = folds_among(data.folds(), data.rows)
        tables = list(model.fold_data(problems.X, data.rows, splits, machine.landmarks))
    labels = problems.y if machine.classifies and not model.independent else None
    mesh = model.training.matrix.mesh
    return cross_validation(machine, problems, splits, loss, options, tables, labels, mesh)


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
    machine = model.training.machine
    return (
        isinstance(machine, Ridge)
        and machine.alpha > 0
        and model.estimator.n_landmarks is None
        and isinstance(cv, LeaveOneOut | None)
        and model.metadata.groups is None
        and model.head is None
        and len(model.observations.leaders) > 1
        # It needs a row for each observation, which large weights would make far too many.
        and (cv is not None or len(model.observations) == len(model.observations.leaders))
        and _seems_psd(model.training.matrix)
    )


def _seems_psd(matrix: Tiled) -> bool:
    """Whether its kernel is known to be PSD, or else is so on a sample of the rows."""
    if validity(matrix.kernel, matrix.X.shape[1]) is Validity.PSD:
        return True
    sample = np.random.default_rng(0).permutation(len(matrix))[:_TESTED_ROWS]
    values = np.linalg.eigvalsh(np.nan_to_num(matrix.block(sample)))
    return bool(values[0] >= -_NEGATIVE * values[-1])


def _looked_up(kernel: Kernel) -> list[Any]:
    """The arrays in which a kernel looks its rows up."""
    return [getattr(kernel, f.name) for f in dataclasses.fields(kernel) if "data" in f.metadata]


def _has_own_start(estimator: MachineEstimator, machine: Machine) -> bool:
    """Whether the user gave a value that `natural_start` replaces."""
    arguments = inspect.signature(type(estimator)).parameters
    for name in machine.hyperparameters:
        if name not in arguments or np.any(getattr(estimator, name) != arguments[name].default):
            return True
    if not isinstance(estimator.kernel, Kernel):
        return not isinstance(estimator.gamma, str | None)
    return any(
        found.value is not None and is_tuned(found) and (is_length(found) or "weight" in name)
        for name, found in describe(estimator.kernel).items()
    )
