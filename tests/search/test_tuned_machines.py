"""Every supervised estimator inherits the tuner."""

import pytest
from numpy.testing import assert_allclose

import jaxkern as jk


@pytest.mark.parametrize(
    ("model", "names"),
    [
        (jk.SVR(), {"C", "epsilon", "gamma"}),
        (jk.NuSVR(), {"C", "nu", "gamma"}),
        (jk.KernelRidge(kernel="rbf"), {"alpha", "gamma"}),
    ],
)
def test_tuned_regression_does_not_depend_on_the_targets_units(model, names, table):
    searches = [jk.GradientSearchCV(model).fit(table.X, u * table.target) for u in (1e-7, 1e9)]
    assert searches[0].best_params_.keys() == names
    assert searches[0].best_loss_ < 0.9 * searches[0].history_[0]["loss"]
    tiny, huge = (search.predict(table.new) for search in searches)
    assert_allclose(tiny / 1e-7, huge / 1e9, atol=0.05)


def test_nu_is_tuned_within_what_a_rare_class_allows(table):
    y = table.target > 1.5
    search = jk.GradientSearchCV(jk.NuSVC()).fit(table.X, y)
    assert search.best_params_["nu"] < 2 * y.mean() < 0.5
    assert search.best_loss_ < search.history_[0]["loss"]
