"""scikit-learn's own checks, with no failure expected."""

import pytest
from sklearn.utils.estimator_checks import check_estimator

import jaxkern as jk


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.parametrize(
    "name", ["SVC", "NuSVC", "SVR", "NuSVR", "OneClassSVM", "KernelRidge", "KernelPCA"]
)
def test_check_estimator(name):
    results = check_estimator(getattr(jk, name)(), on_fail=None)
    assert len(results) > 40
    failed = [(r["check_name"], r["exception"]) for r in results if r["status"] == "failed"]
    assert not failed
