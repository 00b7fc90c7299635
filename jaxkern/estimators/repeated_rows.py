"""The observations in an estimator's training data."""

from typing import Any

import numpy as np

from jaxkern.estimators.given import uses_given
from jaxkern.estimators.inputs import Training, decode, is_precomputed
from jaxkern.kernels.base import Kernel, columns_read
from jaxkern.tuning.copies import Observations


def observations_in(estimator: Any, training: Training) -> Observations:
    """Rows are identical if they agree in the columns that the kernel reads."""
    kernel, data = decode(estimator, training.kernel), training.data
    if uses_given(kernel):
        data = data.reshape(len(data), -1)
    elif isinstance(kernel, Kernel):
        columns = columns_read(kernel, data.shape[1])
        data = data if len(columns) == data.shape[1] else data[:, columns]
    if is_precomputed(kernel):
        # The rows of a Gram matrix differ by rounding where those of the table are identical.
        data = data.astype(np.float32)
    return Observations.of(data, training.y, training.weights)
