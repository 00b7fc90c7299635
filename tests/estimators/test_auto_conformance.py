"""scikit-learn's own checks of the automatic estimators. They are slow, and so have a file."""

import pytest
from sklearn.utils.estimator_checks import check_estimator

import jaxkern as jk


@pytest.mark.usefixtures("quick_compilation")
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.parametrize("kind", [jk.AutoClassifier, jk.AutoRegressor])
def test_check_estimator(kind):
    check_estimator(kind())
