"""A kernel that gives NaN or infinity is reported with its row."""

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose
from sklearn import svm
from sklearn.base import clone
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MaxAbsScaler

import jaxkern as jk

pytestmark = pytest.mark.usefixtures("quick_compilation")

TANIMOTO = jk.Function(lambda _, x, z: x @ z / (x @ x + z @ z - x @ z))
COSINE = jk.Function(lambda _, x, z: x @ z / jnp.sqrt((x @ x) * (z @ z)))
MODELS = [
    jk.SVC(),
    jk.NuSVC(),
    jk.SVR(),
    jk.NuSVR(),
    jk.OneClassSVM(),
    jk.KernelRidge(),
    jk.KernelPCA(2),
    jk.SVC(n_landmarks=150),
    jk.KernelRidge(n_landmarks=150),
    jk.Nystroem(n_components=150),
]


def tanimoto(X, Z):
    products = X @ Z.T
    with np.errstate(invalid="ignore"):
        return products / ((X * X).sum(axis=1)[:, None] + (Z * Z).sum(axis=1) - products)


def with_zeros(X, row=17):
    return np.abs(X) * (np.arange(len(X)) != row)[:, None]


@pytest.mark.parametrize("kernel", [TANIMOTO, COSINE], ids=["one value", "a whole row"])
@pytest.mark.parametrize("model", MODELS, ids=repr)
def test_a_fit_names_the_row(model, kernel, table):
    with pytest.raises(ValueError, match="NaN or infinity on row 17 "):
        clone(model).set_params(kernel=kernel).fit(with_zeros(table.X), table.two)


@pytest.mark.parametrize("model", MODELS, ids=repr)
def test_a_prediction_names_the_row(model, table):
    model = clone(model).set_params(kernel=COSINE).fit(table.X, table.two)
    with pytest.raises(ValueError, match="NaN or infinity on row 4 "):
        (getattr(model, "predict", None) or model.transform)(with_zeros(table.new, 4))


@pytest.mark.parametrize(
    "model",
    [
        jk.SVC(kernel=TANIMOTO),
        jk.SVR(kernel=TANIMOTO, n_landmarks=150),
        jk.KernelRidge(kernel=TANIMOTO),
        make_pipeline(MaxAbsScaler(), jk.SVC(kernel=COSINE)),
    ],
    ids=["exact", "low rank", "leave-one-out", "pipeline"],
)
def test_a_search_names_the_row(model, table):
    weights = {} if hasattr(model, "steps") else {"sample_weight": np.arange(150) > 2}
    with pytest.raises(ValueError, match="NaN or infinity on row 17 "):
        jk.GradientSearchCV(model).fit(with_zeros(table.X), table.two, **weights)


def test_the_row_is_counted_among_all_classes_and_weights_and_in_any_form(table):
    X, weights = with_zeros(table.X), np.arange(150) > 2
    wide = scipy.sparse.hstack([X, scipy.sparse.csr_array((150, 600))])
    for kernel, rows in [(TANIMOTO, X), (tanimoto, X), (TANIMOTO, wide)]:
        with pytest.raises(ValueError, match="NaN or infinity on row 17 "):
            jk.SVC(kernel=kernel).fit(rows, table.three, weights)


def test_a_pair_of_rows_is_named_if_neither_fails_alone(table):
    X = table.X.copy()
    X[[5, 9], 0] = 100, -100
    kernel = jk.Function(lambda _, x, z: x @ z + 0 * jnp.sqrt(x[0] * z[0] + 5000))
    for model in jk.SVC(kernel=kernel), jk.KernelPCA(kernel=kernel):
        with pytest.raises(ValueError, match="between rows 5 and 9 "):
            model.fit(X, table.two)


def test_a_weight_of_zero_leaves_the_row_out(table):
    X, kept = with_zeros(table.X), np.arange(150) != 17
    model = jk.SVC(kernel=TANIMOTO, tol=1e-6).fit(X, table.two, kept)
    peer = svm.SVC(kernel=tanimoto, tol=1e-6).fit(X[kept], table.two[kept])
    assert_allclose(model.decision_function(X), peer.decision_function(X), atol=1e-4)


def test_a_pure_fit_fails(table):
    model = jk.fit_svc(TANIMOTO, with_zeros(table.X), 2 * table.two - 1)
    assert model.status == jk.Status.NOT_FINITE
    assert np.isnan(model.intercept)
