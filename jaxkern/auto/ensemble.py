"""A sum of members, with factors by stacking (Wolpert, 1992), which also calibrates classes."""

import dataclasses
import math
from typing import Any, Self

import numpy as np
from jaxtyping import Float
from scipy.optimize import nnls

from jaxkern.auto.members import Member
from jaxkern.tuning.calibration import fit_logits

# The precision of the prior that the losses deserve equal weights.
_EQUAL = 10.0
# That of the prior that their average needs no shrinking, since each is a posterior mean.
_UNSHRUNK = 4.0


@dataclasses.dataclass(frozen=True)
class Ensemble:
    """A sum of kernel expansions on the same centres."""

    centres: Any
    members: list[Member]
    intercept: Float[np.ndarray, " k"]

    @classmethod
    def from_dicts(cls, centres: Any, members: list[dict[str, Any]], intercept: np.ndarray) -> Self:
        return cls(centres, list(map(Member.from_dict, members)), intercept)

    def as_dict(self) -> dict[str, Any]:
        """The arguments of `from_dicts`."""
        return vars(self) | {"members": [member.as_dict() for member in self.members]}

    def __call__(self, X: Any, n_jobs: int | None = None) -> Float[np.ndarray, "m k"]:
        return sum((member(self.centres, X, n_jobs) for member in self.members), self.intercept)

    def mapped(self, factor: float, offset: float | np.ndarray) -> Self:
        """This function times a factor, plus an offset."""
        members = [member.scaled(factor) for member in self.members]
        return type(self)(self.centres, members, factor * self.intercept + offset)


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
    values, pull = shares @ held_out, _UNSHRUNK * noise
    return shares * np.clip((values @ y + pull) / (values @ values + pull), 0, 1)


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
