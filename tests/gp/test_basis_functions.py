"""A local fit with explicit basis functions, against Bayesian linear regression."""

import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from numpy.testing import assert_allclose

import jaxkern as jk
from jaxkern.gp.cells import split_into_cells
from jaxkern.machines.local.fit import Layout, fit_locally, random_landmarks
from jaxkern.machines.local.model import CELL, LocalModel
from jaxkern.machines.problems import Problem
from jaxkern.machines.ridge import Ridge


def test_they_are_further_features_with_standard_normal_weights():
    random, kernel, machines = np.random.default_rng(0), jk.Linear(), [Ridge(np.float64(1))]
    (X, new), rows = random.normal(size=(2, 900, 3)), np.arange(900)
    y, weights = random.normal(X[:, 0] + np.sin(X[:, 1])), random.uniform(0.5, 2, 900)
    landmarks = random_landmarks(kernel, X, rows, 16)._replace(basis=Partial(jnp.sin))
    layout = Layout(kernel, X, landmarks, *split_into_cells(kernel, X, rows, CELL, 512), 512)
    posterior = fit_locally(layout, machines, [Problem(rows, y, weights)], 1).posterior
    model = LocalModel(kernel, X, posterior)

    design, asked = (np.hstack([each, np.sin(each)]) for each in (X, new))
    covariance = np.linalg.inv(design.T * weights @ design + np.eye(6))
    means = asked @ covariance @ design.T @ (weights * y)
    assert_allclose(model.values(new, kernel, 1)[:, 0], means, atol=1e-5)
    variances = np.sum(asked @ covariance * asked, axis=1)
    assert_allclose(model.variances(machines, weights, new, 1)[:, 0], variances, rtol=1e-4)
