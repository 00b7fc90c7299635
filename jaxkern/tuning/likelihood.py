"""The likelihoods of held-out values in NumPy, so that a search with the defaults compiles none.

Each gives every row's negative log likelihood, and the derivative of their weighted mean in each
value. `losses.py` has the definitions.
"""

import numpy as np
from jaxtyping import Float
from scipy.special import expit

from jaxkern.tuning.losses import smoothed_targets

Rows = Float[np.ndarray, " n"]


def log_losses(values: Rows, y: Rows, weights: Rows) -> tuple[Rows, Rows]:
    share, targets = weights / weights.sum(), smoothed_targets(y, weights)
    size = np.abs(values).max() or 1.0
    values, slope = values / size, 0.0
    for _ in range(100):
        chance = expit(slope * values)
        bend = share @ (values**2 * chance * (1 - chance))
        step = share @ (values * (targets - chance)) / (bend or 1)
        if not step > 1e-12 * slope:
            break
        slope += step
    # The slope is at its optimum, so its own change does not move the loss.
    each = np.logaddexp(0, slope * values) - targets * slope * values
    return each, share * (chance - targets) * slope / size


def error_losses(errors: Rows, weights: Rows, power: int, limit: float) -> tuple[Rows, Rows]:
    """For errors of unknown size: the logarithm of their mean `power`, over that power.

    The parts beyond `limit` have a logarithm of their own. In the same one, an outlying target would add
    a constant beside which no gain on the other rows could be seen.
    """
    share, inner = weights / weights.sum(), np.minimum(np.abs(errors), limit)
    size, beyond = max(share @ inner**power, 1e-300), (np.abs(errors) - inner) / limit
    excess = share @ beyond
    # Each row gets its part of a logarithm to first order, so that their mean is the logarithm.
    each = (np.log(size) + inner**power / size - 1) / power
    each += np.log1p(excess) + (beyond - excess) / (1 + excess)
    slope = np.where(beyond > 0, 1 / (limit * (1 + excess)), inner ** (power - 1) / size)
    return each, share * np.sign(errors) * slope
