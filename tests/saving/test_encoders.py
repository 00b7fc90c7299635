"""Encoders in model files: what is kept of text, and files of version 1."""

import numpy as np
import pandas as pd
import pytest

import jaxkern as jk
from jaxkern.saving import container
from tests.saving.fixtures import automatic
from tests.saving.test_saved import FIXTURES, assert_same

LONG = "ж" * 1000


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.jk"


def test_an_encoder_comes_back_with_every_attribute(path):
    X = automatic.MIXED.assign(zoned=automatic.DAYS.tz_localize("Asia/Tokyo"), id=range(30))
    jk.save(fitted := jk.TableEncoder().fit(X), path)
    assert_same(jk.load(path), fitted)
    np.testing.assert_array_equal(jk.load(path).transform(X), fitted.transform(X))


@pytest.mark.parametrize("others", [{}, {"x": np.arange(20_000) / 7}])
def test_text_that_occurs_once_is_not_stored(others, path):
    X = pd.DataFrame({"text": [f"{LONG}{k}" for k in range(20_000)], **others})
    jk.save(jk.TableEncoder().fit(X), path)
    assert path.stat().st_size < 10_000


def test_long_categories_are_told_apart_without_being_stored(path):
    X = pd.DataFrame({"text": [f"{LONG}{k // 2}" for k in range(200)], "x": np.arange(200) / 7})
    jk.save(jk.TableEncoder().fit(X), path)
    assert path.stat().st_size < 100 * len(LONG) / 2
    codes = jk.load(path).transform(X)[:, 0]
    assert sorted(codes[::2]) == list(range(100))
    np.testing.assert_array_equal(codes[::2], codes[1::2])


@pytest.mark.parametrize(
    ("classes", "message"),
    [
        (np.array([LONG * 20_000, "b"], object), "MB of text"),
        (np.array([LONG * 300, "b"]), "Shorten the labels"),
    ],
    ids=["header", "width"],
)
def test_what_could_not_be_loaded_is_not_written(classes, message, path):
    model = jk.load(FIXTURES / "0.1.0/svc.jk")
    model.classes_ = classes
    with pytest.raises(ValueError, match=message):
        jk.save(model, path)
    assert not path.exists()


def load_version_1(model, tensors, path):
    document = {"model": model, "code": [], "schema": None, "report": None}
    container.write(path, document, tensors)
    return jk.load(path)


def test_a_preprocessor_of_version_1_opens(path):
    state = {
        "version": 1,
        "scale": True,
        "sparse": False,
        "width": 2,
        "columns": ["x", "c"],
        "categories": {"c": ["p", LONG]},
    }
    tensors = {"fill": np.r_[5.0, 0, 0], "center": np.r_[1.0, 0, 0], "factor": np.r_[0.5, 1, 1]}
    arrays = {name: {"type": "tensor", "name": name} for name in tensors}
    node = {"type": "preprocessor", "state": state, "arrays": arrays}
    with pytest.raises(ValueError, match="do not fit its columns"):
        load_version_1(node, tensors | {"fill": np.r_[5.0]}, path)
    found = load_version_1(node, tensors, path)
    assert found.transform([{"c": LONG, "x": None}]).tolist() == [[2, 0, 1]]
    unfitted = load_version_1({"type": "preprocessor", "scale": False}, {}, path)
    assert vars(unfitted) == {"scale": False}


def test_an_encoder_of_version_1_takes_other_frames_and_keeps_its_features():
    encoder = jk.load(FIXTURES / "0.1.0-automatic/auto_numbers.jk").encoder_
    expected = encoder.transform(automatic.MIXED)
    assert "grade" in encoder.get_feature_names_out()[list(encoder.categorical_)]
    assert not [name for name in encoder.get_feature_names_out() if "weekday" in name]
    np.testing.assert_array_equal(encoder.transform(automatic.MIXED.to_dict("records")), expected)
