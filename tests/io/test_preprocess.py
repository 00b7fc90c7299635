import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from scipy.spatial.distance import pdist
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MaxAbsScaler, OneHotEncoder, StandardScaler
from sklearn.svm import SVC

import jaxkern as jk
from jaxkern.io.preprocess import Preprocessor


def frame(seed, rows=60):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "size": np.where(rng.random(rows) < 0.2, np.nan, rng.normal(5, 3, rows)),
            "weight": rng.exponential(1e6, rows),
            "colour": rng.choice(["red", "green", "blue"], rows),
        }
    )


@pytest.mark.parametrize("seed", range(3))
def test_agrees_with_scikit_learn_on_new_rows(seed):
    train, test = frame(seed), frame(seed + 10)
    test.loc[0, "colour"] = "pink"
    oracle = make_column_transformer(
        (make_pipeline(SimpleImputer(strategy="median"), StandardScaler()), ["size", "weight"]),
        (OneHotEncoder(handle_unknown="ignore"), ["colour"]),
    )
    np.testing.assert_allclose(
        Preprocessor().fit(train).transform(test), oracle.fit(train).transform(test), atol=1e-12
    )


def test_a_flag_weighs_the_same_however_rare_and_however_written():
    flag = np.arange(100) == 0
    expected = pdist(Preprocessor().fit_transform(pd.DataFrame({"a": np.where(flag, "y", "n")})))
    assert expected.max() == pytest.approx(np.sqrt(2))
    for column in (flag, flag * 1.0, flag * 50 - 7):
        features = Preprocessor().fit_transform(pd.DataFrame({"a": column}))
        np.testing.assert_allclose(pdist(features), expected)


def test_what_did_not_vary_in_training_has_no_effect():
    train = np.array([[1.0, 0.1, np.nan], [2, 0.1, np.nan], [4, 0.1, np.nan]])
    assert not Preprocessor().fit(train).transform([[1, 1e9, 5]])[0, 1:].any()


def test_folds_have_the_same_features_and_learn_nothing_from_other_rows():
    table = pd.DataFrame({"c": pd.Categorical(list("aabbz"))})
    fitted = Preprocessor().fit(table[:4])
    assert fitted.transform(table[3:]).tolist() == [[0, 1, 0], [0, 0, 0]]
    assert "'c' has 'z' in 1 row" in fitted.notes(table)[0]


def test_columns_match_by_name():
    table = frame(0)
    fitted = Preprocessor().fit(table)
    shuffled = table.iloc[:, ::-1].rename(columns=str.upper).assign(label="a")
    np.testing.assert_array_equal(fitted.transform(shuffled), fitted.transform(table))
    with pytest.raises(ValueError, match="no column 'weight'"):
        fitted.transform(table.drop(columns="weight"))
    with pytest.raises(ValueError, match="'weight' held numbers"):
        fitted.transform(table.assign(weight="heavy"))
    with pytest.raises(ValueError, match="Give a data frame"):
        fitted.transform(np.ones((1, 3)))


def test_bad_training_columns():
    with pytest.raises(ValueError, match=r"Row 3 has 'x' in column 'a'.* astype"):
        Preprocessor().fit(pd.DataFrame({"a": ["1", "2", "x"]}))
    with pytest.raises(ValueError, match="'x2' contains infinity"):
        Preprocessor().fit([[1, np.inf], [2, 0]])
    with pytest.raises(ValueError, match="'x2' is too large"):
        Preprocessor().fit([[1, 1e300], [2, 0], [3, -1e300]])


def test_names_sources_and_notes():
    table = pd.DataFrame({"c": ["p", None, "q"], "x": [1, np.nan, 2]})
    fitted = Preprocessor().fit(table)
    assert list(fitted.get_feature_names_out()) == ["c=(missing)", "c=p", "c=q", "x"]
    assert list(fitted.feature_sources()) == list("cccx")
    assert fitted.features_of(["X", "c"]) == [3, 0, 1, 2]
    assert fitted.notes(table) == ["Filled 1 missing number with the training median, in 'x'."]
    assert Preprocessor().fit(np.eye(3)).features_of(["x2"]) == [1]


def test_the_scaling_is_the_stated_affine_map():
    X = np.random.default_rng(0).normal(3, 2, (20, 3))
    fitted = Preprocessor().fit(X)
    np.testing.assert_allclose([fitted.center_, 1 / fitted.factor_], [X.mean(0), X.std(0)])
    np.testing.assert_array_equal(fitted.transform(X), (X - fitted.center_) * fitted.factor_)
    np.testing.assert_array_equal(Preprocessor(scale=False).fit_transform(X), X)


def test_sparse_stays_sparse():
    X = sparse.csr_array(sparse.random(30, 5000, 0.01, random_state=0)) * -40
    before = X.copy()
    features = Preprocessor().fit_transform(X)
    assert features.nnz == X.nnz
    assert abs(features - MaxAbsScaler().fit_transform(X)).max() < 1e-15
    assert (before != X).nnz == 0


@pytest.mark.parametrize("X", [frame(0), np.eye(3), sparse.csr_array(3 * np.eye(3))])
def test_it_comes_back_from_a_file(X, tmp_path):
    fitted = Preprocessor().fit(X)
    jk.save(fitted, tmp_path / "model.jk")
    assert abs(jk.load(tmp_path / "model.jk").transform(X) - fitted.transform(X)).max() == 0


def test_a_constant_or_empty_column_of_a_frame_has_no_effect():
    train = pd.DataFrame({"x": [1.0, 2, 4], "batch": "first", "empty": np.nan})
    fitted = Preprocessor().fit(train)
    later = train.assign(batch="second", empty="text")
    np.testing.assert_array_equal(fitted.transform(later), fitted.transform(train))


def test_ordered_categories_and_dates_get_no_other_features():
    grade = pd.Categorical(["low", "high"] * 20, ["low", "high"], ordered=True)
    fitted = Preprocessor().fit(pd.DataFrame({"g": grade, "d": pd.date_range("2020", periods=40)}))
    assert list(fitted.get_feature_names_out()) == ["g=high", "g=low", "d"]


def test_in_a_pipeline_under_cross_validation():
    table = frame(0, rows=90)
    scores = cross_val_score(make_pipeline(Preprocessor(), SVC()), table, table.colour == "red")
    assert scores.mean() > 0.95


def test_categories_match_however_pandas_read_them():
    written = pd.DataFrame({"flag": ["true", "false"], "code": ["1", "2"]}, dtype="category")
    read = pd.DataFrame({"flag": [True, False], "code": [1.0, 2.0]})
    prepare = Preprocessor().fit(written)
    np.testing.assert_array_equal(prepare.transform(read), prepare.transform(written))
    assert np.ptp(prepare.transform(read), axis=0).all()
