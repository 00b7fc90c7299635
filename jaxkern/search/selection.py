"""The choice of a kernel's structure: tune candidates, and take the simplest of the best."""

import dataclasses
import numbers
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, clone
from sklearn.model_selection import LeaveOneOut
from sklearn.utils.multiclass import type_of_target

from jaxkern.estimators.logistic import KernelLogistic
from jaxkern.estimators.ridge import KernelRidge
from jaxkern.estimators.svc import SVC
from jaxkern.estimators.svr import SVR
from jaxkern.estimators.wrappers import split_pipeline
from jaxkern.kernels.base import Kernel, Sum
from jaxkern.kernels.catalogue.dot import Linear, Polynomial
from jaxkern.kernels.catalogue.featurewise import Periodic
from jaxkern.kernels.catalogue.radial import Gaussian, Laplace, Matern
from jaxkern.kernels.domains import NON_NEGATIVE
from jaxkern.kernels.sparse_rows import SparseRows
from jaxkern.machines.arguments import hyperparameter
from jaxkern.search.pipelines import SplitModel
from jaxkern.search.routing import requested
from jaxkern.search.setup import Setup, default_loss, set_up
from jaxkern.tuning.criteria import Batched
from jaxkern.tuning.evidence import PROCESS_CRITERIA
from jaxkern.tuning.folds import folds
from jaxkern.tuning.held_out import standard_error
from jaxkern.tuning.objective import TuningFailed
from jaxkern.tuning.periodogram import MOST_SEASONS, find_seasons
from jaxkern.tuning.progress import with_progress
from jaxkern.tuning.shrinkage import NOISE
from jaxkern.tuning.tune import Budget, Tuned

# The most formulas in one expression.
_LARGEST = 3
# The standard errors that count as noise. The best of a dozen equals often leads by one.
_NOISES = 2
# Whole numbers with more values than this may be classes or quantities.
_MOST_CLASSES = 30
# Wider tables are not searched for seasons.
_MOST_COLUMNS = 100


class Candidate(NamedTuple):
    """One tuned kernel.

    Attributes:
        kernel: As it was proposed. `params` holds its tuned values.
        loss: Its validation loss, which was minimised and so is optimistic.
        size: The number of tuned values.
        behind: How far it trails the leader in nats per row, after each paid for its parameters.
        noise: The standard error of that, from the two kernels' losses on the same rows.
    """

    kernel: Kernel
    params: dict[str, Any]
    loss: float
    size: int
    behind: float
    noise: float


@dataclasses.dataclass(frozen=True)
class KernelSelection:
    """What `select_kernel` found. Printing it gives a table.

    Attributes:
        kernel: The chosen kernel, with its tuned values.
        estimator: The model with that kernel, fitted on all rows.
        ranking: The chosen candidate, and then the others from the best to the worst.
        complete: Whether every candidate was tried, before time ran out or Ctrl-C.
    """

    kernel: Kernel
    estimator: BaseEstimator
    ranking: list[Candidate]
    complete: bool

    def __str__(self) -> str:
        lines = [
            f"{each.loss:9.4g} {each.behind:7.4f} {each.noise:7.4f} {each.size:5}  {each.kernel!r}"
            for each in self.ranking
        ]
        return "\n".join(["     loss  behind   noise  size  kernel", *lines])


class _Trial(NamedTuple):
    """A candidate before it is compared.

    Attributes:
        cost: Its loss in nats per row, with Akaike's correction.
        by_row: Each held-out row's part in the loss.
        counts: The observations in each of those rows.
        batches: Any on which it was judged.
        refit: Fits its model on all rows.
    """

    kernel: Kernel
    params: dict[str, Any]
    loss: float
    size: int
    cost: float
    by_row: Float[np.ndarray, " n"]
    counts: Float[np.ndarray, " n"]
    batches: list[np.ndarray] | None
    refit: Callable[[], BaseEstimator]

    @classmethod
    @jax.enable_x64(True)
    def of(cls, kernel: Kernel, setup: Setup, tuned: Tuned, trials: list[Self]) -> Self:
        """It is judged on the same batches as any earlier `trials`, and not on its own."""
        model, criterion, fits = setup.data.model, tuned.criterion, tuned.fits
        assert isinstance(criterion, Batched)
        assert isinstance(setup.criterion, Batched)
        if trials and trials[0].batches:
            criterion = setup.criterion.on_batches(trials[0].batches)
            fits = criterion.fit(tuned.setting, None)
        params = model.arguments(tuned.setting, list(tuned.history[0]["params"]))
        measure = criterion.measure(tuned.setting, fits)
        by_row, counts = criterion.by_row(tuned.setting, fits)
        # Each free parameter lowers the loss by one nat in expectation.
        shrunk = tuned.n_parameters + NOISE * tuned.degrees_of_freedom
        cost = (measure.nats + (tuned.size if criterion.smooth else shrunk)) / counts.sum()
        refit = partial(model.refit, params, tuned)
        return cls(
            kernel, params, measure.loss, tuned.size, cost, by_row, counts, criterion.batches, refit
        )


def select_kernel(
    X: Any,
    y: Any,
    estimator: BaseEstimator | None = None,
    *,
    candidates: Sequence[Kernel] | None = None,
    max_time: float = 60.0,
    cv: Any = None,
    loss: str | None = None,
    max_samples: int | None = None,
    sample_weight: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    n_jobs: int | None = None,
    verbose: bool = False,
    **params: Any,
) -> KernelSelection:
    """Tune candidate kernels, then sums and products of the best, and rank them.

    The one with the fewest parameters wins among those within two standard errors of the leader.

    Args:
        estimator: The model whose kernel is replaced, or a pipeline that ends in it. None means
            `SVC` for labels and `SVR` for fractional numbers, or with a `loss`, `KernelLogistic`
            and `KernelRidge`.
        candidates: The kernels to begin with, in order. By default the Gaussian, linear, Laplace,
            Matérn and polynomial ones, and the Gaussian with one length per feature. If the
            target has seasons along a column, sums of a trend and `Periodic` kernels are tried too.
        max_time: The seconds for tuning. One evaluation and the final fit may run beyond them.
        loss: "evidence" or "leave_one_out", which need no folds. None means the default of
            `GradientSearchCV`.
        params: For a pipeline's steps, as in `GradientSearchCV.fit`.

    Returns:
        The tuned `kernel`, the fitted `estimator`, the candidates' `ranking`, and whether the
            search was `complete`. Printing it gives a table.
    """
    deadline = time.perf_counter() + hyperparameter(
        "max_time", max_time, NON_NEGATIVE, infinite=True
    )
    if not (loss is None or (isinstance(loss, str) and loss in PROCESS_CRITERIA)):
        raise ValueError(f"loss must be 'evidence', 'leave_one_out' or None, not {loss!r}.")
    estimator = _default_estimator(y, loss) if estimator is None else estimator
    seeks_seasons = candidates is None
    candidates = _families() if candidates is None else list(candidates)
    if not candidates or not all(isinstance(kernel, Kernel) for kernel in candidates):
        raise ValueError(f"candidates must be kernels such as [jaxkern.Gaussian()]: {candidates!r}")
    metadata = {"sample_weight": sample_weight, "groups": groups, **params}
    if not isinstance(cv, numbers.Integral | LeaveOneOut | None):
        # Every candidate must meet the same folds, even from a splitter without a seed.
        cv = folds(y, cv, metadata.pop(requested(cv, "split", "groups"), None), X)
    _, _, prefix = split_pipeline(estimator)
    trials: list[_Trial] = []
    complete, failures = True, []
    seasonal: list[Kernel] = []
    for kernel in _proposals(candidates, seasonal, trials):
        budget = Budget(seconds=max(deadline - time.perf_counter(), 0))
        try:
            candidate = clone(estimator).set_params(**{prefix + "kernel": kernel})
            model = SplitModel.of(candidate, X, y, metadata, cv)
            # The first search chooses the loss, and all candidates must be judged by one.
            chosen = loss or default_loss(model, cv, max_samples, n_jobs, budget)
            model = model.for_loss(chosen)
            setup = set_up(model, cv, chosen, max_samples, n_jobs)
            with with_progress(budget, verbose) as shown:
                tuned = setup.check(setup.tune(shown))
        except TuningFailed as error:
            failures.append((kernel, error))
            continue
        except KeyboardInterrupt:
            if not trials:
                raise
            complete = False
            break
        complete, loss = tuned.stop_reason in ("converged", "max_iter"), chosen
        # A search that was cut short is no fair rival, but it is better than nothing.
        if complete or not trials:
            trials.append(_Trial.of(kernel, setup, tuned, trials))
        if not complete:
            break
        if seeks_seasons and kernel is candidates[0]:
            seasonal += _seasonal_families(setup)
    if failures and not trials:
        raise failures[0][1]
    for kernel, failure in failures:
        warnings.warn(f"{kernel!r} is not in the ranking. {failure}", stacklevel=2)
    ranking, (winner, *_) = zip(*_rank(trials), strict=True)
    fitted = winner.refit()
    return KernelSelection(split_pipeline(fitted)[1].kernel, fitted, list(ranking), complete)


def _families() -> list[Kernel]:
    """The likeliest come first, in case time runs out."""
    return [
        Gaussian(),
        Linear(),
        Gaussian(per_feature=True),
        Laplace(),
        Polynomial(2),
        Polynomial(3),
        Matern(nu=1.5),
    ]


def _seasonal_families(setup: Setup) -> list[Kernel]:
    """A trend plus the seasons that the periodogram finds, if any. Tuning sets their periods."""
    problems, kernel = setup.data.problems, setup.data.model.training.kernel
    if (width := problems.X.shape[1]) > _MOST_COLUMNS or isinstance(kernel, SparseRows):
        return []
    rows = problems.training_set()
    seasons = find_seasons(np.asarray(rows.X), rows, setup.machine.classifies)[:MOST_SEASONS]
    terms = [Periodic().on([season.column]) if width > 1 else Periodic() for season in seasons]
    if not terms:
        return []
    trend, (first, *others) = Gaussian(per_feature=width > 1), terms
    # In the last, the strongest season changes its size and shape as time goes on.
    drifting = Gaussian(per_feature=width > 1) * first
    return [Sum.of(Linear(), *terms), Sum.of(trend, *terms), Sum.of(trend, drifting, *others)]


def _default_estimator(y: Any, loss: str | None) -> BaseEstimator:
    classifier, regressor = (KernelLogistic, KernelRidge) if loss else (SVC, SVR)
    if type_of_target(y, input_name="y").startswith("continuous"):
        return regressor()
    if np.asarray(y).dtype.kind in "iuf" and len(np.unique(y)) > _MOST_CLASSES:
        raise ValueError(
            f"y holds {len(np.unique(y))} different whole numbers, which may be classes or "
            f"quantities. Pass estimator=jaxkern.{classifier.__name__}() or "
            f"estimator=jaxkern.{regressor.__name__}()."
        )
    return classifier()


def _proposals(
    candidates: list[Kernel], seasonal: list[Kernel], trials: list[_Trial]
) -> Iterator[Kernel]:
    """The candidates, then the winner among `trials` joined with others, while that gains.

    The `seasonal` ones are known once the first has been tried. They are joined with no others.
    """
    yield candidates[0]
    yield from seasonal
    yield from candidates[1:]
    if not trials:
        return
    winner = _rank(trials)[0][1].kernel
    if any(winner is kernel for kernel in seasonal):
        return
    plain = [trial for trial in trials if all(trial.kernel is not kernel for kernel in seasonal)]
    # The two best runners-up, and the candidate with the fewest parameters, as a trend.
    others = [trial.kernel for _, trial in _rank(plain) if trial.kernel is not winner][:2]
    simplest = min(plain, key=lambda trial: trial.size).kernel
    others += [simplest] * all(simplest is not kernel for kernel in [winner, *others])
    for _ in range(_LARGEST - 1):
        yield from (winner + other for other in others)
        yield from (winner * other for other in others)
        winner, before = _rank(trials)[0][1].kernel, winner
        if any(winner is kernel for kernel in [before, *seasonal]):
            return


def _rank(trials: list[_Trial]) -> list[tuple[Candidate, _Trial]]:
    leader, ranked = min(trials, key=lambda trial: trial.cost), []
    for trial in trials:
        noise = standard_error(trial.by_row - leader.by_row, trial.counts)
        behind = trial.cost - leader.cost
        found = Candidate(trial.kernel, trial.params, trial.loss, trial.size, behind, noise)
        ranked.append((found, trial))
    # Of equally simple ones, `min` takes that which was proposed first.
    chosen = min(
        (p for p in ranked if p[0].behind <= _NOISES * p[0].noise), key=lambda p: p[0].size
    )
    return sorted(ranked, key=lambda pair: (pair is not chosen, pair[0].behind))
