"""The quantities of statistical learning theory, for a fitted SVM.

`R` is the radius of the smallest ball that holds the rows in feature space, `‖f‖` the norm of the
model there, and `n` the number of training rows.
"""

import dataclasses
import itertools
import math
from typing import Any

import jax
import numpy as np
from jaxtyping import Float, Int
from sklearn.base import is_classifier
from sklearn.utils.validation import check_is_fitted

from jaxkern.estimators.expansion import Expansion
from jaxkern.estimators.inputs import as_points, checked_rows, count_rows, is_precomputed
from jaxkern.estimators.one_vs_one import unpack
from jaxkern.estimators.svm import SupportVectorMachine
from jaxkern.estimators.wrappers import last_step
from jaxkern.kernels.base import Kernel, Validity
from jaxkern.kernels.sparse_input import dense
from jaxkern.machines.dual_machine import Summary, WarmStart
from jaxkern.machines.model import Model
from jaxkern.machines.problems import Problem
from jaxkern.machines.radius import enclosing_balls, farthest
from jaxkern.operators.tiled import Tiled
from jaxkern.runtime.fork import require_unforked
from jaxkern.solver.host import Options
from jaxkern.solver.state import Status


@dataclasses.dataclass(frozen=True)
class Bound:
    """An upper bound on a rate of error."""

    value: float

    @property
    def vacuous(self) -> bool:
        """Whether it promises no more than a coin does."""
        return not self.value < 0.5

    def __str__(self) -> str:
        return f"{self.value:.3g}" + " (vacuous)" * self.vacuous


@dataclasses.dataclass(frozen=True, repr=False)
class Diagnosis:
    """One machine's solution. The bounds and `vc_dimension` are None unless it is a classifier.

    Attributes:
        margin: The margin's full width in feature space, `2 / ‖f‖`.
        free: The row numbers of the support vectors on the margin.
        bound: The row numbers of the support vectors whose coefficient is at its limit.
        slacks: The slacks of the rows in `bound`. Every other is within `violation` of zero.
        primal: The objective, `½‖f‖² + C·Σ weight·slack`. A nu machine gives that of the machine
            with `C` that has the same solution.
        dual: The dual objective, which is a lower bound on `primal`.
        violation: The worst violation of the KKT conditions, in the units of the model's values.
        radius: `R`, the radius of the smallest ball around the rows in feature space. It is NaN
            for an indefinite kernel, which has no feature space.
        all_rows: Whether the ball holds all training rows. If it holds only the support vectors,
            what depends on `R` is an estimate that may be too low.
        vc_dimension: `R²·‖f‖² + 1`.
        risk: Vapnik's bound on the test error, from the share of margin errors and that dimension.
        loo_support: The share of support vectors, which bounds the leave-one-out error.
        loo_slack: The share of rows with `4·R²·|coef| + slack ≥ 1`, which is tighter.
        loo_radius_margin: The mean of `4·R²·|coef| + slack`, which is smoother. The last two
            assume that a free support vector remains as a row is taken out.
    """

    n_rows: int
    margin: float
    free: Int[np.ndarray, " f"]
    bound: Int[np.ndarray, " b"]
    slacks: Float[np.ndarray, " b"]
    primal: float
    dual: float
    violation: float
    radius: float
    all_rows: bool
    vc_dimension: float | None = None
    risk: Bound | None = None
    loo_support: Bound | None = None
    loo_slack: Bound | None = None
    loo_radius_margin: Bound | None = None

    def __repr__(self) -> str:
        around = "" if self.all_rows else " (support vectors only: pass X for all rows)"
        lines = {
            "rows": self.n_rows,
            "support vectors": f"{len(self.free)} free, {len(self.bound)} bound",
            "margin width": f"{self.margin:.4g}",
            "slacks": f"sum {self.slacks.sum():.4g}, largest {self.slacks.max(initial=0):.4g}",
            "objective": f"primal {self.primal:.6g}, dual {self.dual:.6g}",
            "KKT violation": f"{self.violation:.2g}",
            "radius": f"{self.radius:.4g}{around}",
            "VC dimension": None if self.vc_dimension is None else f"{self.vc_dimension:.4g}",
            "risk bound": self.risk,
            "leave-one-out, support vectors": self.loo_support,
            "leave-one-out, slacks": self.loo_slack,
            "leave-one-out, radius-margin": self.loo_radius_margin,
        }
        return "\n".join(f"{name:32}{text}" for name, text in lines.items() if text is not None)


def diagnose(
    model: Any, X: Any = None, confidence: float = 0.95
) -> Diagnosis | dict[tuple, Diagnosis]:
    """The margin, support vectors, objectives and bounds of a fitted SVM.

    It gives a `Diagnosis`, or with more than two classes a dict of them by pair of classes.

    Args:
        model: An SVM, a pipeline or a search that holds one, or what a pure fit returned.
        X: The training rows. An estimator keeps only its support vectors, so without them the
            radius in the bounds is that of a ball around only those.
        confidence: The probability with which the risk bound holds.

    Examples:
        >>> import jaxkern as jk
        >>> model = jk.SVC(kernel="linear", C=10).fit([[-1.0], [1.0], [5.0]], [0, 1, 1])
        >>> found = jk.diagnose(model, [[-1.0], [1.0], [5.0]])
        >>> round(found.margin, 2), found.free.tolist(), round(found.radius, 2), found.risk.vacuous
        (2.0, [0, 1], 3.0, True)
    """
    require_unforked()
    if not 0 < confidence < 1:
        raise ValueError(f"confidence must be between 0 and 1, but it is {confidence!r}.")
    model, X = last_step(model, X)
    if isinstance(model, Model) and isinstance(model.warm, WarmStart):
        return _of_pure(jax.device_get(model), confidence)
    if not isinstance(model, SupportVectorMachine):
        raise TypeError(
            "diagnose takes a fitted SVM, such as jaxkern.SVC or the result of jaxkern.fit_svc, "
            f"but got {type(model).__name__}."
        )
    check_is_fitted(model)
    if model.has_landmarks:
        raise TypeError("diagnose needs support vectors, which a fit with n_landmarks lacks.")
    fitted = model.expansion()
    ball = _ball(*_training_points(model, fitted, X), model.fit_intercept)
    found = [
        _diagnosis(model.support_, coef, summary, n_rows, ball, is_classifier(model), confidence)
        for coef, summary, n_rows in zip(
            dense(fitted.coef).T, _summaries(model), model.n_rows_, strict=True
        )
    ]
    if len(found) == 1:
        return found[0]
    return dict(zip(itertools.combinations(model.classes_.tolist(), 2), found, strict=True))


def _summaries(model: SupportVectorMachine) -> list[Summary]:
    """Each machine's solution on the support vectors."""
    slacks, bound = (dense(unpack(t, model.n_support_)).T for t in (model.slacks_, model.at_bound_))
    totals = (model.squared_norm_, model.penalty_, model.gap_, model.violation_)
    return list(map(Summary, slacks, bound, *map(np.ndarray.tolist, totals)))


def _training_points(
    model: SupportVectorMachine, fitted: Expansion, X: Any
) -> tuple[Kernel, np.ndarray, bool]:
    """The kernel and points of `X`, or else of the model's own rows, and whether those are all."""
    if X is None and is_precomputed(model.kernel_):
        raise ValueError("A model with a precomputed kernel keeps no rows. Pass its matrix as X.")
    rows = fitted.centres if X is None else checked_rows(model, X)
    whole = count_rows(rows) == model.shape_fit_[0]
    if X is not None and not whole:
        raise ValueError(
            f"X must be the {model.shape_fit_[0]} training rows, but has {count_rows(rows)}."
        )
    return *as_points(model, model.kernel_, rows), whole


@dataclasses.dataclass(frozen=True)
class _Ball:
    """`R²`, and the squared distance that bounds how far one row can move the model."""

    squared_radius: float
    reach: float
    all_rows: bool


def _ball(kernel: Kernel, X: Float[np.ndarray, "n d"], all_rows: bool, intercept: bool) -> _Ball:
    if not len(X) or kernel.validity(X.shape[1]) is Validity.INDEFINITE:
        return _Ball(math.nan, math.nan, all_rows)
    problem = Problem(np.arange(len(X)), np.zeros(len(X)), np.ones(len(X)))
    (fit,) = enclosing_balls(Tiled(kernel, X), [problem], Options())
    squared = farthest(fit)
    return _Ball(squared, 4 * squared if intercept else 2 * fit.state.dual.linear.max(), all_rows)


def _of_pure(model: Model, confidence: float) -> Diagnosis:
    if model.coef.ndim != 1:
        raise ValueError("diagnose takes one model, not a batch of them from vmap.")
    if model.status >= Status.NOT_FINITE:
        raise ValueError(f"The fit failed. {Status(int(model.status)).explanation}")
    coef, dual = np.asarray(model.coef, float), model.warm.dual
    real = (dual.lower < dual.upper)[: len(coef)]
    ball = _ball(model.kernel, np.asarray(model.X, float)[real], True, len(dual.totals) > 0)
    summary, rows = Summary.of(jax.device_get(model.warm), coef), np.arange(len(coef))
    return _diagnosis(rows, coef, summary, real.sum(), ball, model.classifies, confidence)


def _diagnosis(
    rows: Int[np.ndarray, " s"],
    coef: Float[np.ndarray, " s"],
    summary: Summary,
    n_rows: int,
    ball: _Ball,
    classifies: bool,
    confidence: float,
) -> Diagnosis:
    used, n = coef != 0, int(n_rows)
    bound = used & summary.bound
    order = np.argsort(rows[bound])
    primal = summary.norm / 2 + summary.penalty
    found = Diagnosis(
        n,
        2 / math.sqrt(summary.norm) if summary.norm > 0 else math.inf,
        np.sort(rows[used & ~bound]),
        rows[bound][order],
        summary.slacks[bound][order],
        primal,
        primal - summary.gap,
        summary.violation,
        math.sqrt(ball.squared_radius),
        ball.all_rows,
    )
    if not classifies:
        return found
    dimension = ball.squared_radius * summary.norm + 1
    # The formula falls again beyond n, where it has long been vacuous.
    capped = float(np.minimum(dimension, n))
    spread = (capped * (math.log(2 * n / capped) + 1) - math.log((1 - confidence) / 4)) / n
    harm = (ball.reach * np.abs(coef) + summary.slacks)[used]
    # Without a free support vector, taking out one row can make the intercept jump.
    stable = len(found.free) > 0 and not math.isnan(ball.reach)
    return dataclasses.replace(
        found,
        vc_dimension=dimension,
        risk=Bound(np.count_nonzero(found.slacks) / n + math.sqrt(spread)),
        loo_support=Bound(len(harm) / n),
        loo_slack=Bound(np.count_nonzero(harm >= 1) / n if stable else math.inf),
        loo_radius_margin=Bound(float(harm.sum()) / n if stable else math.inf),
    )
