"""The choice of a kernel's structure: tune candidates, and take the simplest of the best."""

import dataclasses
import numbers
import time
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float
from sklearn.base import clone
from sklearn.model_selection import LeaveOneOut
from sklearn.utils.multiclass import type_of_target

from jaxkern.estimators.svc import SVC
from jaxkern.estimators.svr import SVR
from jaxkern.estimators.wrappers import split_pipeline
from jaxkern.kernels.base import Kernel
from jaxkern.kernels.catalogue.dot import Linear, Polynomial
from jaxkern.kernels.catalogue.radial import Gaussian, Laplace, Matern
from jaxkern.kernels.domains import NON_NEGATIVE
from jaxkern.machines.arguments import hyperparameter
from jaxkern.search.gradient_search import GradientSearchCV
from jaxkern.search.pipelines import SplitModel
from jaxkern.search.routing import requested
from jaxkern.tuning.folds import folds
from jaxkern.tuning.held_out import HeldOut, standard_error
from jaxkern.tuning.objective import TuningFailed
from jaxkern.tuning.shrinkage import NOISE

# The most formulas in one expression.
_LARGEST = 3
# The standard errors that count as noise. The best of a dozen equals often leads by one.
_NOISES = 2
# Whole numbers with more values than this may be classes or quantities.
_MOST_CLASSES = 30


class Candidate(NamedTuple):
    """One tuned kernel.

    Attributes:
        kernel: As it was proposed. `params` holds its tuned values.
        loss: Its validation loss, which was optimised and so flatters.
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
    estimator: Any
    ranking: list[Candidate]
    complete: bool

    def __str__(self) -> str:
        lines = [
            f"{each.loss:9.4g} {each.behind:7.4f} {each.noise:7.4f} {each.size:5}  {each.kernel!r}"
            for each in self.ranking
        ]
        return "\n".join(["     loss  behind   noise  size  kernel", *lines])


class _Trial(NamedTuple):
    kernel: Kernel
    search: GradientSearchCV
    size: int
    cost: float
    by_row: Float[np.ndarray, " n"]
    counts: Float[np.ndarray, " n"]


def select_kernel(
    X: Any,
    y: Any,
    estimator: Any = None,
    *,
    candidates: Sequence[Kernel] | None = None,
    max_time: float = 60.0,
    cv: Any = None,
    max_samples: int | None = None,
    sample_weight: Any = None,
    groups: Any = None,
    n_jobs: int | None = None,
    verbose: bool = False,
    **params: Any,
) -> KernelSelection:
    """Tune candidate kernels, then sums and products of the best, and rank them.

    The one with the fewest parameters wins among those within two standard errors of the leader.

    Args:
        estimator: The model whose kernel is replaced, or a pipeline that ends in it. None means
            `SVC` for labels and `SVR` for fractional numbers.
        candidates: The kernels to begin with, in order. By default the Gaussian, linear, Laplace,
            Matérn and polynomial ones, and the Gaussian with one length per feature.
        max_time: The seconds for tuning. One evaluation and the final fit may run beyond them.
        params: For a pipeline's steps, as in `GradientSearchCV.fit`.

    Returns:
        The tuned `kernel`, the fitted `estimator`, the candidates' `ranking`, and whether the
            search was `complete`. Printing it gives a table.
    """
    deadline = time.perf_counter() + hyperparameter(
        "max_time", max_time, NON_NEGATIVE, infinite=True
    )
    estimator = _default_estimator(y) if estimator is None else estimator
    candidates = _families() if candidates is None else list(candidates)
    if not candidates or not all(isinstance(kernel, Kernel) for kernel in candidates):
        raise ValueError(f"candidates must be kernels such as [jaxkern.Gaussian()]: {candidates!r}")
    metadata = {"sample_weight": sample_weight, "groups": groups, **params}
    if not isinstance(cv, numbers.Integral | LeaveOneOut | None):
        # Every candidate must meet the same folds, even from a splitter without a seed.
        cv = folds(y, cv, metadata.pop(requested(cv, "split", "groups"), None), X)
    _, _, prefix = split_pipeline(estimator)
    settings = {"cv": cv, "max_samples": max_samples, "n_jobs": n_jobs, "verbose": verbose}
    trials: list[_Trial] = []
    complete, failures = True, []
    for kernel in _proposals(candidates, trials):
        model = clone(estimator).set_params(**{prefix + "kernel": kernel})
        left = max(deadline - time.perf_counter(), 0)
        search = GradientSearchCV(model, max_time=left, refit=False, **settings)
        try:
            trial = _try(kernel, search, X, y, metadata)
        except TuningFailed as error:
            failures.append((kernel, error))
            continue
        except KeyboardInterrupt:
            if not trials:
                raise
            complete = False
            break
        complete = search.stop_reason_ in ("converged", "max_iter")
        # The first search chooses the loss, and all candidates must be judged by one.
        settings["loss"] = search.history_[-1]["loss_name"]
        # A search that was cut short is no fair rival, but it is better than nothing.
        if complete or not trials:
            trials.append(trial)
        if not complete:
            break
    if failures and not trials:
        raise failures[0][1]
    for kernel, failure in failures:
        warnings.warn(f"{kernel!r} is not in the ranking. {failure}", stacklevel=2)
    ranking = [candidate for candidate, _ in _rank(trials)]
    search = _rank(trials)[0][1].search
    final = SplitModel.of(search.estimator, X, y, metadata, cv).for_loss(settings["loss"])
    model = final.refit(ranking[0].params)
    return KernelSelection(split_pipeline(model)[1].kernel, model, ranking, complete)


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


def _default_estimator(y: Any) -> Any:
    if type_of_target(y, input_name="y").startswith("continuous"):
        return SVR()
    if np.asarray(y).dtype.kind in "iuf" and len(np.unique(y)) > _MOST_CLASSES:
        raise ValueError(
            f"y holds {len(np.unique(y))} different whole numbers, which may be classes or "
            "quantities. Pass estimator=jaxkern.SVC() or estimator=jaxkern.SVR()."
        )
    return SVC()


def _proposals(candidates: list[Kernel], trials: list[_Trial]) -> Iterator[Kernel]:
    """The candidates, then the winner among `trials` joined with others, while that gains."""
    yield from candidates
    if not trials:
        return
    winner = _rank(trials)[0][1].kernel
    # The two best runners-up, and the candidate with the fewest parameters, as a trend.
    others = [trial.kernel for _, trial in _rank(trials)[1:3]]
    simplest = min(trials, key=lambda trial: trial.size).kernel
    others += [simplest] * all(simplest is not kernel for kernel in [winner, *others])
    for _ in range(_LARGEST - 1):
        yield from (winner + other for other in others)
        yield from (winner * other for other in others)
        winner, before = _rank(trials)[0][1].kernel, winner
        if winner is before:
            return


def _try(kernel: Kernel, search: GradientSearchCV, *data: Any) -> _Trial:
    objective = search._fit(*data)
    assert isinstance(objective.criterion, HeldOut)
    # Akaike's correction: each free parameter flatters the loss by one nat.
    degrees_of_freedom = len(objective.space.axes) + NOISE * objective.degrees_of_freedom
    cost = (objective.best.measure.nats + degrees_of_freedom) / objective.criterion.count
    by_row = objective.criterion.nats_by_row(objective.best.fits)
    return _Trial(
        kernel, search, len(objective.space.centre), cost, by_row, objective.criterion.validated
    )


def _rank(trials: list[_Trial]) -> list[tuple[Candidate, _Trial]]:
    leader, ranked = min(trials, key=lambda trial: trial.cost), []
    for trial in trials:
        noise = standard_error(trial.by_row - leader.by_row, trial.counts)
        found = trial.search.best_params_, trial.search.best_loss_
        behind = trial.cost - leader.cost
        ranked.append((Candidate(trial.kernel, *found, trial.size, behind, noise), trial))
    # Of equally simple ones, `min` takes that which was proposed first.
    chosen = min(
        (p for p in ranked if p[0].behind <= _NOISES * p[0].noise), key=lambda p: p[0].size
    )
    return sorted(ranked, key=lambda pair: (pair is not chosen, pair[0].behind))
