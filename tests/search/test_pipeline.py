import numpy as np
import pandas as pd
import pytest
import sklearn
from numpy.testing import assert_allclose
from sklearn import svm
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.feature_selection import SelectKBest
from sklearn.model_selection import cross_val_predict
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import jaxkern as jk
from jaxkern.tuning.losses import log_likelihood

random = np.random.default_rng(0)
NOISE, Y = random.normal(size=(100, 500)), np.arange(100) % 2


def check_against_libsvm(step, X, y):
    model = Pipeline([("step", step), ("svc", jk.SVC(tol=1e-6))])
    search = jk.GradientSearchCV(model, max_iter=3).fit(X, y)
    theirs = clone(model).set_params(svc=svm.SVC(tol=1e-6)).set_params(**search.best_params_)
    values = cross_val_predict(theirs, X, y, cv=jk.folds(y), method="decision_function")
    each, _ = log_likelihood(values, 2.0 * y - 1, np.ones(len(y)))
    assert search.best_loss_ == pytest.approx(each.mean(), rel=1e-3)
    assert_allclose(search.decision_function(X), theirs.fit(X, y).decision_function(X), atol=1e-4)
    return search


def test_features_are_selected_inside_each_fold():
    # Selecting on all rows first would make this noise look 70 % predictable.
    assert check_against_libsvm(SelectKBest(k=4), NOISE, Y).best_loss_ > 0.66


def test_each_fold_has_its_own_wide_sparse_vocabulary():
    words = random.integers(0, 1500, (100, 15))
    words[:, :3] = random.integers(0, 8, (100, 3)) + 5 * Y[:, None]
    texts = [" ".join(f"w{word}" for word in row) for row in words]
    search = check_against_libsvm(TfidfVectorizer(), texts, Y)
    assert search.best_loss_ < search.history_[0]["loss"]


def test_lengths_keep_their_columns_when_a_fold_lacks_a_category():
    frame = pd.DataFrame({"kind": ["a"] + ["b"] * 49 + ["c"] * 50, "size": 3 * Y + NOISE[:, 0]})
    encode = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore"), ["kind"]), (StandardScaler(), ["size"])
    )
    model = make_pipeline(encode, jk.SVC(kernel=jk.Gaussian(per_feature=True)))
    search = jk.GradientSearchCV(model).fit(frame, Y)
    assert search.best_params_["svc__kernel__sigma"].shape == (4,)
    assert next(iter(search.relevance_)) == "standardscaler__size"
    assert not hasattr(encode, "transformers_")


def test_lengths_per_feature_are_refused_where_folds_select_other_features():
    model = make_pipeline(SelectKBest(k=4), jk.SVC(kernel=jk.Gaussian(per_feature=True)))
    with pytest.raises(ValueError, match="other features in one fold"):
        jk.GradientSearchCV(model).fit(NOISE, Y)


def test_a_target_that_is_left_out_has_no_weight_under_metadata_routing():
    rows = np.random.default_rng(0).normal(size=(60, 2))
    y = np.where(np.arange(60) == 5, 1e6, rows[:, 0])
    with sklearn.config_context(enable_metadata_routing=True):
        scaler = StandardScaler().set_fit_request(sample_weight=False)
        ridge = jk.KernelRidge().set_fit_request(sample_weight=True)
        model, scoring = make_pipeline(scaler, ridge), "neg_median_absolute_error"
        search = jk.GradientSearchCV(model, loss="huber", scoring=scoring, max_iter=3)
        with pytest.warns(UserWarning, match=r"positions \[5\]"):
            search.fit(rows, y)
    assert search.best_score_ > -0.1
