"""Blending machines by their held-out values (Wolpert, 1992), which also calibrates classes."""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.optimize import nnls

from jaxkern.tuning.calibration import fit_logits

# The precision of the prior that the machines deserve equal weights.
_EQUAL = 10.0


class Member(NamedTuple):
    """A fitted machine for each column of the targets.

    Attributes:
        coef: With a row for every point.
        held_out: The values of the stored points under fits that did not see them, or NaN.
    """

    name: str
    coef: Float[np.ndarray, "m k"]
    intercept: Float[np.ndarray, " k"]
    held_out: Float[np.ndarray, "s k"]


def blend_numbers(
    held_out: Float[np.ndarray, "t m"], y: Float[np.ndarray, " m"], weights: Float[np.ndarray, " m"]
) -> Float[np.ndarray, " t"]:
    """The factors of the best average, shrunk to zero as far as the held-out values ask."""
    held_out, y = held_out * np.sqrt(weights), y * np.sqrt(weights)
    errors = held_out - y
    noise = np.sum(errors**2) / len(errors) / (min(len(y), weights.sum()) or 1) or 1
    prior = math.sqrt(_EQUAL) * np.eye(len(errors))
    design = np.vstack([errors.T / np.sqrt(noise), prior, np.ones(len(errors))])
    # Least squares on the simplex, by NNLS and then normalising.
    shares = nnls(design, np.eye(1, len(design), len(design) - 1)[0])[0]
    shares /= shares.sum()
    values = shares @ held_out
    return shares * np.clip((values @ y + noise) / (values @ values + noise), 0, 1)


def blend_classes(
    held_out: Float[np.ndarray, "t m k"],
    counts: Float[np.ndarray, "m c"],
    shares: Float[np.ndarray, " c"],
) -> tuple[Float[np.ndarray, " t"], Float[np.ndarray, " k"]]:
    """A factor for each member and an offset for each class, whose sum is calibrated logits.

    Args:
        counts: The weight of each class at each point.
        shares: Those of the classes in the whole table. A sample favours rare classes, and folds
            may test some hardly or never. The prior correction of case-control studies undoes that.
    """
    size, even = counts.sum(), 1 / len(shares)
    # Label smoothing, as in Platt scaling, keeps the factors finite where classes are separated.
    targets = (counts * size + even * counts.sum(axis=1, keepdims=True)) / (size + 1)
    shift = np.log((counts.sum(axis=0) + even) / (size * shares + even))

    def fit(
        values: np.ndarray, centre: np.ndarray, precision: float
    ) -> tuple[np.ndarray, np.ndarray]:
        unit = np.where(centre > 0, centre * len(centre), 1)
        return fit_logits(values, targets, centre, precisions=(precision / unit**2, 1), shift=shift)

    # The prior is the mean of the members, each calibrated by itself.
    alone = [fit(each[None], np.ones(1), 1)[0] for each in held_out]
    return fit(held_out, np.concatenate(alone) / len(alone), _EQUAL)
