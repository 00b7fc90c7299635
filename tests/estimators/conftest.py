import types

import numpy as np
import pytest


@pytest.fixture
def table():
    """Rows of four features, with a target of each kind. One width keeps compilations few."""
    random = np.random.default_rng(0)
    X = random.normal(size=(150, 4))
    target = np.sin(X[:, 0]) + X[:, 1] + 0.3 * random.normal(size=150)
    return types.SimpleNamespace(
        X=X,
        target=target,
        two=(target > 0).astype(int),
        three=np.array(["low", "mid", "high"])[np.digitize(target, [-0.5, 0.5])],
        weights=random.uniform(0.5, 2, 150),
        new=random.normal(size=(30, 4)),
    )
