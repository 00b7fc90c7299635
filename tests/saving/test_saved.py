import hashlib
import json
import pickle
import re
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import pytest
import safetensors.numpy
import scipy.sparse
from sklearn.base import BaseEstimator, clone
from sklearn.decomposition import PCA
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import make_pipeline

import jaxkern as jk
from jaxkern.saving import container
from jaxkern.saving.fields import FIELDS
from jaxkern.saving.files import read_saved
from tests.saving.fixtures import automatic, generate
from tests.saving.fixtures.generate import TWO, X, cases, code, outputs

pytestmark = pytest.mark.usefixtures("quick_compilation")
FIXTURES = Path(generate.__file__).parent
FIRST = FIXTURES / "0.1.0"
OLD = [
    pytest.param(path.parent / f"{name}.jk", found, id=f"{path.parent.name}/{name}")
    for path in sorted(FIXTURES.glob("*/expected.json"))
    for name, found in json.loads(path.read_text()).items()
]


def assert_same(one, other):
    assert type(one) is type(other)
    if isinstance(one, BaseEstimator):
        assert_same(*({k: v for k, v in vars(m).items() if k != "cv"} for m in (one, other)))
    elif isinstance(one, dict):
        assert one.keys() == other.keys()
        assert_same(list(one.values()), [other[key] for key in one])
    elif isinstance(one, list | tuple):
        for pair in zip(one, other, strict=True):
            assert_same(*pair)
    elif isinstance(one, eqx.Module):
        assert jax.tree.structure(one) == jax.tree.structure(other)
        np.testing.assert_equal(jax.tree.leaves(one), jax.tree.leaves(other))
    elif scipy.sparse.issparse(one):
        assert_same(one.toarray(), other.toarray())
    else:
        np.testing.assert_array_equal(one, other, strict=True)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.jk"


@pytest.fixture
def again(path):
    def save_and_load(model, functions=()):
        jk.save(model, path)
        return jk.load(path, functions)

    return save_and_load


@pytest.mark.parametrize(("file", "expected"), OLD)
def test_files_of_every_release_open_whole(file, expected, again):
    model = jk.load(file, code())
    tables = {name: case[1] for name, case in (cases() | automatic.cases()).items()}
    tables |= {"command": generate.TABLE, "auto_command": automatic.FROM_FILE}
    found = outputs(model, tables[file.stem])
    for method, values in expected.items():
        if np.asarray(values).dtype.kind == "f":
            # The network's weights are float32, but all sums are in float64.
            np.testing.assert_allclose(found[method], values, rtol=1e-9, atol=1e-11)
        else:
            assert found[method] == values
    assert_same(again(model, code()), model)


def test_old_files_keep_what_is_not_needed_to_predict():
    search = jk.load(FIRST / "search.jk")
    assert search.history_[search.best_index_]["params"] == search.best_params_
    assert search.history_[0]["status"] is jk.Status.CONVERGED
    assert next(iter(search.relevance_)) == "size"
    saved = read_saved(FIRST / "command.jk")
    assert [column.kind for column in saved.schema.columns] == ["number", "category", "target"]
    assert saved.report["rows"] == 30
    assert jk.load(FIRST / "fourier.jk").get_feature_names_out().shape == (4,)


def test_every_kernel_of_the_first_release_opens():
    kernel = jk.load(FIRST / "kernels.jk", code())
    assert repr(kernel) == repr(generate.every_kernel())
    assert jax.tree.structure(kernel) == jax.tree.structure(generate.every_kernel())


FRESH = "svc svc_probability svc_landmarks svr one_class ridge_targets pca nystroem fourier search"


@pytest.mark.parametrize("name", FRESH.split())
def test_a_new_fit_comes_back_with_every_attribute(name, again):
    model, rows, y = cases()[name]
    loaded = again(model.fit(rows, y))
    assert_same(loaded, model)
    assert outputs(loaded, rows) == outputs(model, rows)


def test_every_public_estimator_has_a_documented_place():
    public = [getattr(jk, name) for name in jk.__all__]
    estimators = {k for k in public if isinstance(k, type) and issubclass(k, BaseEstimator)}
    assert estimators <= FIELDS.keys()
    page = (FIXTURES.parents[2] / "docs/file-format.md").read_text()
    listed = {n for kind, fields in FIELDS.items() for n in [kind.__name__, *fields.names]}
    assert listed <= set(re.findall(r"`(\w+)`", page))


@pytest.mark.parametrize(
    "labels",
    [
        np.array([False, True]),
        np.array([1, 2**63 + 1], np.uint64),
        np.array([-1, 7], ">i2"),
        np.array([1.0, 2.0], np.float32),
        np.array(["007", "=é\n\ud800"]),
        np.array(["1", "NA"], object),
        np.array(["2020-01-01", "2021-01-01"], "datetime64[D]"),
    ],
    ids=lambda labels: str(labels.dtype),
)
def test_labels_keep_their_values_and_type(labels, again):
    model = jk.SVC(kernel=jk.Gaussian()).fit(X, labels[TWO])
    predicted = again(model).predict(X)
    assert predicted.dtype == model.classes_.dtype.newbyteorder("=")
    assert predicted.tolist() == model.predict(X).tolist()


def test_an_infinite_argument_is_kept(again):
    assert np.inf == again(jk.load(FIRST / "svc.jk").set_params(C=np.inf)).C


def test_a_users_function_is_asked_for_by_name_and_checked():
    file, given = FIRST / "svc_own_code.jk", {"Bump": generate.Bump, "MLP": generate.network(1)}
    with pytest.raises(ValueError, match=r"uses 'cauchy'.*functions="):
        jk.load(file, given)
    with pytest.raises(ValueError, match="other values than when it was saved"):
        jk.load(file, given | {"cauchy": lambda p, x, z: x @ z})
    with pytest.raises(ValueError, match="fails on the model's rows"):
        jk.load(file, given | {"cauchy": lambda x: x})
    deeper = eqx.nn.MLP(3, 2, 4, 2, key=jax.random.key(0))
    with pytest.raises(ValueError, match="not built like the saved one"):
        jk.load(file, given | {"cauchy": generate.cauchy, "MLP": deeper})


def test_lambdas_are_told_apart(again):
    first, second = (lambda p, x, z: x @ z), (lambda p, x, z: 1.0)
    assert again(jk.Function(first), second).function is second
    both = again(
        jk.Function(first) + jk.Function(second), {"<lambda>": first, "<lambda> 2": second}
    )
    assert [term.function for term in both.terms] == [first, second]


def test_a_splitter_that_was_not_saved_is_not_silently_replaced():
    with pytest.raises(ValueError, match="KFold, which the model file did not keep"):
        clone(jk.load(FIRST / "search.jk")).fit(generate.TABLE, generate.THREE)


def test_what_cannot_be_saved_leaves_the_old_file(path):
    path.write_text("old")
    model = jk.load(FIRST / "svc.jk")
    with pytest.raises(NotFittedError):
        jk.save(jk.SVC(), path)
    with pytest.raises(TypeError, match=r"cannot hold a sklearn.*PCA"):
        jk.save(make_pipeline(PCA(), model), path)
    with pytest.raises(TypeError, match=r"save\(model, path\)"):
        jk.save(path, model)
    model.extra_ = 1
    with pytest.raises(TypeError, match="no place for SVC's extra_"):
        jk.save(model, path)
    assert path.read_text() == "old"
    assert list(path.parent.iterdir()) == [path]


def test_every_truncation_and_flipped_bit_is_refused(path):
    whole = (FIRST / "svc.jk").read_bytes()
    for end in range(0, len(whole), 97):
        path.write_bytes(whole[:end])
        with pytest.raises(ValueError, match=r"truncated or damaged|not a jaxkern model"):
            jk.load(path)
        path.write_bytes(whole[:end] + bytes([whole[end] ^ 1]) + whole[end + 1 :])
        with pytest.raises(ValueError, match=r"truncated or damaged|not a jaxkern model"):
            jk.load(path)


@pytest.mark.parametrize(
    "content", [b"a,b\n1,2\n", pickle.dumps([1] * 9), safetensors.numpy.save({"w": np.ones(2)})]
)
def test_a_foreign_file_is_named_as_such(content, path):
    path.write_bytes(content)
    with pytest.raises(ValueError, match="is not a jaxkern model"):
        jk.load(path)


def test_a_newer_file_asks_for_an_upgrade(path, monkeypatch):
    document, tensors = container.read(FIRST / "svc.jk")
    document["model"]["class"] = "system"
    container.write(path, document, tensors)
    with pytest.raises(ValueError, match="holds a system, which this jaxkern does not have"):
        jk.load(path)
    with monkeypatch.context() as patch:
        patch.setattr(container, "VERSION", container.VERSION + 1)
        container.write(path, document, tensors)
    with pytest.raises(ValueError, match="Upgrade jaxkern"):
        jk.load(path)


def test_the_file_can_be_read_without_jaxkern_as_documented():
    with safetensors.safe_open(FIRST / "svc.jk", "numpy") as file:
        metadata = file.metadata()
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    digest = hashlib.sha256(metadata["document"].encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode() + tensor.tobytes())
    assert digest.hexdigest() == metadata["sha256"]
    fitted = json.loads(metadata["document"])["model"]["fitted"]
    vectors, coef, intercept = (
        tensors[fitted[name]["name"]] for name in ("support_vectors_", "dual_coef_", "intercept_")
    )
    squares = ((X[:10, None] - vectors) ** 2).sum(axis=2)
    values = np.exp(-squares / (2 * fitted["kernel_"]["arguments"]["sigma"] ** 2)) @ coef[0]
    expected = json.loads((FIRST / "expected.json").read_text())["svc"]["decision_function"]
    np.testing.assert_allclose(values + intercept, expected, rtol=1e-9)


def test_a_ridge_model_of_version_1_says_why_it_has_no_deviation():
    with pytest.raises(ValueError, match="Fit it again"):
        jk.load(FIXTURES / "0.1.0/ridge.jk").predict(X, return_std=True)
