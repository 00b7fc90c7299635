"""`pytest --jitter=SEED`: disturb the tests' data in their last bits, as another processor would.

The data are disturbed where they are drawn or loaded, so jaxkern and a test's oracle get the same.
"""

import functools
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import sklearn.datasets

_TESTS = str(Path(__file__).parent)
_DRAWS = (
    "beta chisquare dirichlet exponential gamma laplace logistic lognormal multivariate_normal "
    "normal pareto random standard_cauchy standard_normal standard_t uniform"
)


def jittered(data, seed):
    """Each fractional float, moved by up to two units in its last place.

    The move depends only on the value and the seed, so equal values stay equal.
    """
    if isinstance(data, tuple):
        return tuple(jittered(part, seed) for part in data)
    if isinstance(data, dict):
        return type(data)(**{name: jittered(part, seed) for name, part in data.items()})
    if isinstance(data, pd.DataFrame):
        return data.apply(jittered, seed=seed)
    if isinstance(data, pd.Series):
        return pd.Series(jittered(data.to_numpy(), seed), data.index, data.dtype, data.name)
    if not (isinstance(data, np.ndarray) and data.dtype.kind == "f" and data.ndim):
        return data
    # Multiplicative hashing, by a random odd factor.
    factor = np.random.PCG64(seed).random_raw(1)[0] | np.uint64(1)
    steps = (data.astype(float).view(np.uint64) * factor >> 32) % 5
    with np.errstate(invalid="ignore"):
        moved = data + (steps.astype(data.dtype) - 2) * np.spacing(data)
    return np.where((data == data.round()) | (moved == moved.round()), data, moved)


def install(patch, seed):
    """Disturb the draws of generators that tests create, and scikit-learn's data sets."""

    def disturbed(function):
        @functools.wraps(function)
        def call(*arguments, **options):
            return jittered(function(*arguments, **options), seed)

        return call

    draws = {name: disturbed(getattr(np.random.Generator, name)) for name in _DRAWS.split()}
    generator, plain = type("Generator", (np.random.Generator,), draws), np.random.default_rng

    def default_rng(seed=None):
        found, caller = plain(seed), sys._getframe(1).f_code.co_filename
        return generator(found.bit_generator) if caller.startswith(_TESTS) else found

    patch.setattr(np.random, "default_rng", default_rng)
    for name in sklearn.datasets.__all__:
        # Files must read back exactly as they were written.
        if name.startswith(("load_", "make_")) and "file" not in name:
            patch.setattr(sklearn.datasets, name, disturbed(getattr(sklearn.datasets, name)))
