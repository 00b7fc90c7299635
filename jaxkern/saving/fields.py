"""What a model file holds for each kind of estimator. docs/file-format.md repeats these lists.

They are a promise: a file keeps these names and meanings when the classes change. Whoever renames
or adds an attribute translates old files in `migration`, and raises `container.VERSION` if an older
release would misread the new ones.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import MaxAbsScaler, MinMaxScaler, StandardScaler

from jaxkern.auto.estimators import AutoClassifier, AutoRegressor
from jaxkern.estimators.feature_maps import Nystroem, RandomFourierFeatures
from jaxkern.estimators.logistic import KernelLogistic
from jaxkern.estimators.one_class import OneClassSVM
from jaxkern.estimators.pca import KernelPCA
from jaxkern.estimators.ridge import KernelRidge
from jaxkern.estimators.svc import SVC, NuSVC
from jaxkern.estimators.svr import SVR, NuSVR
from jaxkern.io.preprocess import Preprocessor
from jaxkern.saving.values import Unknown
from jaxkern.search.gradient_search import GradientSearchCV
from jaxkern.tables.encoder import TableEncoder


class Fields(NamedTuple):
    """Attribute names, separated by spaces.

    A fitted model has all of `always`, all of one of `forms`, and any of `sometimes`.
    """

    always: str
    sometimes: str = ""
    forms: tuple[str, ...] = ("",)

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(" ".join([self.always, *self.forms, self.sometimes]).split()))

    def complete(self, names: Iterable[str]) -> bool:
        return any(set(f"{self.always} {form}".split()) <= set(names) for form in self.forms)


_INPUT = "n_features_in_ feature_names_in_"
_MACHINE = "kernel_ status_ fit_status_ shape_fit_"
_SOLVED = "intercept_ n_iter_ gap_ violation_"
_SUPPORT = (
    "support_ support_vectors_ dual_coef_ n_support_ n_rows_ "
    "slacks_ at_bound_ squared_norm_ penalty_"
)
_LANDMARKS = "landmarks_ landmark_indices_ landmark_coef_"


def _svm(more: str = "") -> Fields:
    return Fields(f"{_MACHINE} {_SOLVED} {more}", f"{_INPUT} X_fit_", (_SUPPORT, _LANDMARKS))


_CLASSIFIER = _svm("classes_ class_weight_ probA_ probB_")
_RIDGE = "X_fit_ noise_variance_ alpha_ weights_"
_AUTO = (
    "kernel_ encoder_ X_fit_ members_ intercept_ known_keys_ known_offsets_ "
    "machines_ notes_ history_ stop_reason_"
)
_COLUMNS = (
    "n_features_in_ names_ categories_ ordered_ dates_ marks_ decimal_ from_file_ ignored_ sparse_"
)

FIELDS: dict[type, Fields] = {
    SVC: _CLASSIFIER,
    NuSVC: _CLASSIFIER,
    SVR: _svm(),
    NuSVR: _svm(),
    OneClassSVM: _svm("offset_"),
    KernelRidge: Fields(
        _MACHINE,
        _INPUT,
        (f"dual_coef_ {_RIDGE}", f"cells_ {_RIDGE}", f"{_LANDMARKS} {_SOLVED}"),
    ),
    KernelLogistic: Fields(
        f"{_MACHINE} classes_ X_fit_ intercept_ C_ has_intercept_ weights_",
        _INPUT,
        ("dual_coef_", "cells_"),
    ),
    AutoClassifier: Fields(f"{_AUTO} classes_", _INPUT),
    AutoRegressor: Fields(
        f"{_AUTO} root_ center_ scale_ polynomial_ correction_ least_ left_out_", _INPUT
    ),
    TableEncoder: Fields(f"{_COLUMNS} summary_ flagged_ date_parts_ free_text_ fit_notes_", _INPUT),
    Preprocessor: Fields(f"{_COLUMNS} fill_ center_ factor_", _INPUT),
    KernelPCA: Fields(
        "kernel_ X_fit_ eigenvalues_ eigenvectors_ kernel_means_ gamma_",
        f"{_INPUT} X_transformed_fit_ dual_coef_ inverse_kernel_",
    ),
    Nystroem: Fields("kernel_ components_ component_indices_ normalization_", _INPUT),
    RandomFourierFeatures: Fields("kernel_ frequencies_ phases_ amplitude_", _INPUT),
    GradientSearchCV: Fields(
        "best_params_ best_loss_ best_index_ history_ shrinkage_ stop_reason_",
        "best_estimator_ refit_time_",
    ),
    Pipeline: Fields(""),
    StandardScaler: Fields("mean_ var_ scale_ n_samples_seen_", _INPUT),
    MinMaxScaler: Fields("min_ scale_ data_min_ data_max_ data_range_ n_samples_seen_", _INPUT),
    MaxAbsScaler: Fields("scale_ max_abs_ n_samples_seen_", _INPUT),
}
KINDS = {kind.__name__: kind for kind in FIELDS}
# The fields of a pure `Model`, without its state for a warm start.
MODEL = [
    "kernel",
    "X",
    "coef",
    "intercept",
    "status",
    "violation",
    "gap",
    "rounds",
    "support",
    "classifies",
    "columns",
]

# Arguments that belong to one process or one machine. A loaded model has their defaults.
LOCAL = ("mesh", "callback", "checkpoint", "memory")
# Arguments that only a new fit reads. One that is no plain data is saved as a description.
FOR_FITTING = ("cv", "loss", "optimizer", "random_state", "scoring", "refit")


def fitted_state(estimator: BaseEstimator) -> dict[str, Any]:
    """The listed attributes that the estimator has, or none if it is not fitted."""
    kind, fields = type(estimator), FIELDS[type(estimator)]
    public = [name for name in vars(estimator) if name.endswith("_") and name[0] != "_"]
    unlisted = [name for name in public if name not in fields.names]
    if unlisted and kind.__module__.startswith("jaxkern."):
        raise TypeError(
            f"The file format has no place for {kind.__name__}'s {unlisted[0]}. "
            "Delete that attribute, and keep it elsewhere."
        )
    if not fields.complete(public):
        if "kernel_" in public:
            raise TypeError(f"The {kind.__name__} lacks some of its attributes. Fit it again.")
        return {}
    return {name: vars(estimator)[name] for name in fields.names if name in public}


def restore(estimator: BaseEstimator, state: dict[str, Any]) -> None:
    """Give a new estimator what `fitted_state` found."""
    fields = FIELDS[type(estimator)]
    if unlisted := state.keys() - fields.names:
        raise Unknown(f"a {type(estimator).__name__} with {min(unlisted)}")
    if not fields.complete(state):
        raise ValueError(f"the {type(estimator).__name__} lacks some of its fields")
    vars(estimator).update(state)
    if isinstance(estimator, Preprocessor):
        # An array of one entry would be broadcast over all features in silence.
        shapes = {np.shape(state[name]) for name in ("fill_", "center_", "factor_")}
        if shapes != {estimator.feature_sources().shape}:
            raise ValueError("the Preprocessor's arrays do not fit its columns")
