"""scikit-learn's own checks."""

import pytest
from sklearn.utils.estimator_checks import check_estimator

import jaxkern as jk

pytestmark = pytest.mark.usefixtures("quick_compilation")

# scikit-learn's NuSVC fails these too.
EXPECTED = {
    "check_class_weight_classifiers": "class_weight has no effect",
    "check_sample_weight_equivalence_on_dense_data": "nu=0.5 is infeasible on this data",
    "check_sample_weight_equivalence_on_sparse_data": "nu=0.5 is infeasible on this data",
}

NAMES = "SVC NuSVC SVR NuSVR OneClassSVM KernelRidge KernelLogistic KernelPCA TableEncoder"


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning", "ignore:class_weight")
@pytest.mark.parametrize("name", NAMES.split())
def test_check_estimator(name):
    check_estimator(getattr(jk, name)(), expected_failed_checks=EXPECTED if name == "NuSVC" else {})
