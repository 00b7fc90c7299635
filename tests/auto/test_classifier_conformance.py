"""scikit-learn's own checks of `AutoClassifier`. They are slow, and so have a file."""

import pytest
from sklearn.utils.estimator_checks import parametrize_with_checks

import jaxkern as jk


@pytest.mark.usefixtures("quick_compilation")
@parametrize_with_checks([jk.AutoClassifier()])
def test_check(estimator, check):
    check(estimator)
