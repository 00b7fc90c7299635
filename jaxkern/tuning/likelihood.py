"""The two default losses in NumPy, so that a search with the defaults compiles no loss.

Each gives every row's loss, and the derivative of their weighted mean in each value. `losses.py`
has the definitions.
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


def squared_errors(values: Rows, y: Rows, weights: Rows) -> tuple[Rows, Rows]:
    errors = values - y
    return errors**2, 2 * errors * weights / weights.sum()
