"""The conditional mean of a numeric target, however skewed it is or far its largest values lie.

The model is fitted to a transformed target: its square root if it is skewed, and winsorized if
outliers would dominate the other rows. A second model, the correction, is fitted to its
leave-one-out residuals, and so gives back the variance of the root and the outliers' excess.
"""

import dataclasses
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float
from numpy.polynomial.polynomial import polyval

from jaxkern.auto.ensemble import Ensemble, blend_numbers
from jaxkern.auto.plan import Limits
from jaxkern.auto.recipe import Recipe
from jaxkern.auto.table import TrainingTable
from jaxkern.machines.targets import dominant, is_outlier, winsorize

_STEPS = 300
# Up to this many outliers may well be typing errors.
_FEW = 5
# A row has little noise if its squared size is within this factor of the lower quartile's.
_QUIET = 2


@dataclasses.dataclass(frozen=True)
class Link:
    """From a model's values to the target's mean. `AutoRegressor` describes the attributes."""

    root: bool
    center: float
    scale: float
    polynomial: Float[np.ndarray, " 3"]

    @classmethod
    def of(cls, y: np.ndarray, weights: np.ndarray, may_take_root: bool) -> Self:
        root = may_take_root and _is_skewed(y, weights)
        center, scale, _ = _moments(np.sqrt(y) if root else y, weights)
        return cls(root, center, scale, np.zeros(3))

    def standardised(self, y: np.ndarray) -> np.ndarray:
        return ((np.sqrt(y) if self.root else y) - self.center) / (self.scale or 1)

    def roots(self, values: np.ndarray) -> np.ndarray:
        """The square roots that standardised values stand for, in units of `scale`."""
        return np.maximum(values + self.center / self.scale, 0)

    def __call__(self, values: np.ndarray) -> np.ndarray:
        if not self.root:
            return values * self.scale + self.center
        return polyval(self.roots(values), self.polynomial) * self.scale**2


def _is_skewed(y: np.ndarray, weights: np.ndarray) -> bool:
    """Whether even the target's square root is skewed to the right."""
    return bool(y.min() >= 0 and np.ptp(y) > 0 and _moments(np.sqrt(y), weights)[2] > 0)


def _moments(y: np.ndarray, weights: np.ndarray) -> tuple[float, float, float]:
    """The mean, the standard deviation and the third central moment's sign."""
    # In this unit, powers neither overflow nor vanish.
    unit = np.abs(y).max() or 1
    mean = y[0] / unit + np.average((y - y[0]) / unit, weights=weights)
    second, third = (np.average((y / unit - mean) ** k, weights=weights) for k in (2, 3))
    return float(mean * unit), float(np.sqrt(second) * unit), np.sign(third.round(12))


class Regression(NamedTuple):
    """A recipe's blend for one target.

    Attributes:
        factors: Each loss's in the blend.
        judged: The table's entries that have a left-out value.
        expected: Their targets' means according to those values.
        is_winsorized: Whether that was done to the target.
    """

    recipe: Recipe
    factors: Float[np.ndarray, " t"]
    ensemble: Ensemble
    link: Link
    judged: np.ndarray
    expected: np.ndarray
    is_winsorized: bool = False


def lone_outlier(table: TrainingTable) -> np.ndarray:
    """Marks a `dominant` target, unless it recurs in a row that also has other targets."""
    unit = np.abs(table.y).max() or 1
    alone = np.bincount(table.numbers)[table.numbers] == 1
    once = table.weights <= max(1, table.weights.min())
    return dominant(table.y / unit, np.minimum(table.weights, 1)) & (alone | once)


def few_outliers_note(table: TrainingTable) -> str | None:
    """A sentence on the outliers, if they are few enough to be typing errors."""
    outlying = is_outlier(table.y, table.weights)
    if np.count_nonzero(outlying) > _FEW:
        return None
    shift = np.average(table.y - winsorize(table.y, table.weights), weights=table.weights)
    shown = ", ".join(f"{value:g}" for value in np.unique(table.y[outlying]))
    return (
        f"A few targets lie far out ({shown}), and move the mean prediction by about {shift:.3g}. "
        "Correct them if they are errors."
    )


def regress(table: TrainingTable, limits: Limits) -> tuple[Regression, Ensemble | None]:
    """The model, and any correction to it in the target's units."""
    found, excess = _blend(table, limits), np.zeros(len(table.y))
    if _is_drowned(table, found) and limits.seconds_left > 0:
        tamed = winsorize(table.y, table.weights)
        found, excess = _blend(table.with_targets(tamed), limits), table.y - tamed
        found = found._replace(is_winsorized=True)
        found.recipe.notes.append("Modelled the excess of the outlying targets apart.")
    if not (found.link.root or excess.any()):
        return found, None
    residuals = excess.copy()
    residuals[found.judged] = table.y[found.judged] - found.expected
    table = table.with_targets(residuals)
    if excess.any():
        recipe, fitted = _robust_correction(table, limits)
    else:
        correction = _blend(table.take(found.judged), limits, brief=True)
        recipe, fitted = correction.recipe, _in_units(correction.ensemble, correction.link)
    if recipe.stop_reason == "interrupted":
        found.recipe.stop_reason = "interrupted"
    return found, fitted


def _robust_correction(table: TrainingTable, limits: Limits) -> tuple[Recipe, Ensemble]:
    """Ridge regression on heavy-tailed targets, with all settings from the roots of their sizes.

    A kernel that was learned on the targets themselves would follow the largest few of them.
    """
    tamed = _blend(table.with_targets(np.abs(table.y) ** 0.5), limits, brief=True)
    link, recipe = Link.of(table.y, table.weights, may_take_root=False), tamed.recipe
    targets = link.standardised(table.y)
    residuals = targets - recipe.values(recipe.refitted(targets, tamed.factors))[recipe.places, 0]
    offset = np.average(residuals, weights=table.weights, keepdims=True)
    # The penalty pulls rows with little noise towards the mean by much more than that noise. A
    # second fit to the residuals (Tukey's twicing) undoes that. In it, each noisy row's residual is
    # replaced by the mean of them all.
    sizes = tamed.link(recipe.values(tamed.ensemble)[recipe.places, 0]).clip(1e-150)
    precisions = (_QUIET * (np.quantile(sizes, 0.25) / sizes).clip(max=1) ** 2).clip(max=1) ** 2
    noisy = np.average(residuals, weights=table.weights * (1 - precisions).clip(1e-9))
    # A fit is linear in its targets, so the sum of the two is one fit.
    both = targets + precisions * residuals + (1 - precisions) * noisy - offset
    return recipe, _in_units(recipe.refitted(both, tamed.factors).mapped(1, offset), link)


def _in_units(fitted: Ensemble, link: Link) -> Ensemble:
    return fitted.mapped(link.scale, link.center)


def _is_drowned(table: TrainingTable, found: Regression) -> bool:
    """Whether the outliers' squared errors exceed all the variation of the other rows."""
    unit = np.abs(table.y).max() or 1
    y, weights = table.y[found.judged] / unit, table.weights[found.judged]
    outlying = is_outlier(table.y / unit, table.weights)[found.judged]
    if outlying.all() or not outlying.any():
        return False
    errors = (y - found.expected / unit) ** 2
    deviations = (y - np.average(y, weights=weights * ~outlying)) ** 2
    return bool((weights * errors)[outlying].sum() > (weights * deviations)[~outlying].sum())


def _blend(table: TrainingTable, limits: Limits, brief: bool = False) -> Regression:
    points, places = table.points(table.y[:, None] / (np.abs(table.y).max() or 1))
    link = Link.of(table.y, table.weights * (points.counts / points.weights)[places], not brief)
    targets = link.standardised(table.y)
    recipe = Recipe(table.with_targets(targets), 0, limits, brief)
    recipe.run()
    held_out, y = recipe.held_out()[..., 0], recipe.points.means[:, 0]
    known = np.flatnonzero(np.isfinite(held_out).all(axis=0))
    residuals = y[known] - held_out[:, known].mean(axis=0)
    weights = recipe.evidential_weights(known, residuals[:, None])
    factors = blend_numbers(held_out[:, known], y[known], weights)

    # The user's folds may train on few rows and leave some out, so their errors are too large.
    values = factors @ recipe.left_out()[..., 0]
    ensemble = recipe.blended(factors, np.zeros(1))
    judged = np.flatnonzero(np.isfinite(values[recipe.places]))
    values = values[recipe.places[judged]]
    if link.root:
        roots, truth = link.roots(values), link.roots(targets[judged])
        polynomial = _mean_of_square(roots, truth, table.weights[judged])
        link = dataclasses.replace(link, polynomial=polynomial)
        recipe.notes.append("Modelled the square root of the target.")
    return Regression(recipe, factors, ensemble, link, judged, link(values))


def _mean_of_square(
    roots: Float[np.ndarray, " m"], truth: Float[np.ndarray, " m"], weights: Float[np.ndarray, " m"]
) -> Float[np.ndarray, " 3"]:
    """The polynomial, lowest power first, that gives a target's mean from its predicted root.

    It is the square plus a variance that may grow with the root. That variance is found by
    multiplicative steps on Poisson's loss, in which large errors do not dominate the small.
    """
    basis, squares = np.vander(roots, 3, increasing=True), weights * (truth - roots) ** 2
    totals = (weights @ basis).clip(1e-300)
    coef = basis.any(axis=0) * squares.sum() / 3 / totals
    for _ in range(_STEPS):
        coef *= (squares / (basis @ coef).clip(1e-300)) @ basis / totals
    coef[2] += 1
    return coef * (weights @ truth**2) / (totals @ coef)
