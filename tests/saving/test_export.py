"""Exported models, run by LIBSVM's own programs (Debian's libsvm-tools)."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
from sklearn.base import is_regressor
from sklearn.datasets import dump_svmlight_file

import jaxkern as jk
from jaxkern.saving.libsvm import Export
from tests.saving.fixtures import generate

pytestmark = pytest.mark.usefixtures("quick_compilation")
FIRST = Path(generate.__file__).parent / "0.1.0"
needs_libsvm = pytest.mark.skipif(not shutil.which("svm-predict"), reason="needs libsvm-tools")
NAMES = """svc svc_probability svc_per_feature svc_poly svc_sigmoid svc_wide svc_landmarks
    svr_landmarks ridge_landmarks nu_svc svr nu_svr one_class ridge search""".split()  # noqa: SIM905


def svm_predict(folder, export, rows, *flags):
    (folder / "model").write_text(export.model())
    (folder / "rows").write_text(rows)
    command = ["svm-predict", *flags, "rows", "model", "out"]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    return np.loadtxt(folder / "out", skiprows=1 if flags else 0)


@needs_libsvm
@pytest.mark.parametrize("name", NAMES)
def test_libsvm_predicts_the_same(name, tmp_path):
    model, X = jk.load(FIRST / f"{name}.jk"), generate.cases()[name][1]
    # Off the training rows, some of which lie on a one-class boundary.
    X = X if name == "search" else 0.9 * X
    export, expected = Export(model), model.predict(X)
    if export.labels:
        expected = [export.labels[str(label)] for label in expected]
        assert len(set(expected)) > 1
    if hasattr(model, "predict_proba"):
        found = svm_predict(tmp_path, export, export.rows(X), "-b", "1")
        assert found[:, 0].tolist() == expected
        # LIBSVM stops its iteration for the coupling at 0.005 over the number of classes.
        np.testing.assert_allclose(found[:, 1:], model.predict_proba(X), atol=0.005)
        return
    np.testing.assert_allclose(svm_predict(tmp_path, export, export.rows(X)), expected, atol=1e-9)
    if export.needs_encoding:
        return
    raw = scipy.sparse.csr_matrix(X)
    raw.indices, raw.indptr = raw.indices.astype("i4"), raw.indptr.astype("i4")
    dump_svmlight_file(raw, np.zeros(30), str(tmp_path / "raw"), zero_based=False)
    (tmp_path / "range").write_text(export.ranges())
    scaled = subprocess.check_output(["svm-scale", "-r", "range", "raw"], cwd=tmp_path, text=True)
    # svm-scale writes six digits.
    tolerance = 1e-4 * is_regressor(model)
    np.testing.assert_allclose(svm_predict(tmp_path, export, scaled), expected, atol=tolerance)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("svc_own_code", "no Sum kernel"),
        ("svc_precomputed", "no precomputed kernel"),
        ("pca", "no KernelPCA"),
        ("ridge_targets", "one target"),
    ],
)
def test_what_libsvm_lacks_is_refused(name, message):
    with pytest.raises(ValueError, match=message):
        Export(jk.load(FIRST / f"{name}.jk", generate.code())).model()


@pytest.mark.parametrize(
    ("classes", "numbers"),
    [(["+1", "-1"], [1, -1]), ([2.0, 7.0], [2, 7]), (["007", "7"], [0, 1]), (["3", "x"], [0, 1])],
)
def test_labels_keep_their_numbers_where_libsvm_can(classes, numbers):
    model = jk.load(FIRST / "svc.jk")
    model.classes_ = np.array(classes)
    assert list(Export(model).labels.values()) == numbers
