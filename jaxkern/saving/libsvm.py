"""A fitted model in the text formats of LIBSVM's `svm-predict` and `svm-scale`."""

import dataclasses
import re
import warnings
from typing import Any

import numpy as np
import scipy.sparse
from jaxtyping import Float
from sklearn.base import is_classifier, is_outlier_detector
from sklearn.preprocessing import MaxAbsScaler, MinMaxScaler, StandardScaler
from sklearn.utils.validation import check_is_fitted

from jaxkern.auto.estimators import AutoEstimator
from jaxkern.estimators import one_vs_one
from jaxkern.estimators.base import MachineEstimator
from jaxkern.estimators.logistic import KernelLogistic
from jaxkern.estimators.one_vs_one import pairs
from jaxkern.estimators.wrappers import split_pipeline
from jaxkern.io.preprocess import Preprocessor
from jaxkern.kernels.base import Columns, Weighted
from jaxkern.kernels.catalogue.dot import Linear, Polynomial, Tanh
from jaxkern.kernels.catalogue.radial import RBF, Gaussian
from jaxkern.kernels.parameters import spread_shared
from jaxkern.kernels.sparse_input import dense

# Six digits of a value this many lengths from zero are wrong by a two-thousandth of a length.
_FAR = 100


@dataclasses.dataclass(frozen=True)
class _Form:
    """A kernel as `weight * (one of LIBSVM's on stretched features) + offset`."""

    header: dict[str, Any]
    stretch: Float[np.ndarray, " d"]
    weight: float = 1.0
    offset: float = 0.0


class Export:
    """A model, a search or a pipeline in LIBSVM's terms.

    LIBSVM has one `gamma` and sees every feature, so a length per feature and a choice of columns
    move into the scaling.

    Attributes:
        labels: The whole number that stands for each class. LIBSVM has no other labels.
        needs_encoding: Whether the columns must be encoded first, which `svm-scale` cannot do.
    """

    def __init__(self, model: Any) -> None:
        self.head, self.estimator, _ = split_pipeline(getattr(model, "best_estimator_", model))
        if isinstance(self.estimator, AutoEstimator):
            raise ValueError(
                "LIBSVM has no form for a learned kernel of this kind. For a model to export, "
                'tune with --kernel "Gaussian()".'
            )
        if not isinstance(self.estimator, MachineEstimator) or isinstance(
            self.estimator, KernelLogistic
        ):
            raise ValueError(f"LIBSVM has no {type(self.estimator).__name__}. Export an SVM.")
        check_is_fitted(self.estimator)
        kernel = self.estimator.kernel_
        if not hasattr(kernel, "walk"):
            raise _no_form(kernel)
        self.form = _form(spread_shared(kernel), self.estimator.n_features_in_)
        # With probabilities, svm-predict prints six digits of a label.
        calibrated = len(getattr(self.estimator, "probA_", ())) > 0
        self.labels = _whole_labels(getattr(self.estimator, "classes_", ()), 6 if calibrated else 9)
        if getattr(self.estimator, "break_ties", False) and len(self.labels) > 2 and not calibrated:
            warnings.warn(
                "LIBSVM has no break_ties. Where votes tie, it predicts the first of the classes.",
                stacklevel=2,
            )
        self.steps = [] if self.head is None else [step for _, step in self.head.steps]
        self.needs_encoding = any(getattr(step, "categories_", None) for step in self.steps)

    def model(self) -> str:
        """The model file. It takes rows that were scaled by `ranges`, or written by `rows`."""
        estimator, form = self.estimator, self.form
        fitted, sign = estimator.expansion(), one_vs_one.sign(len(self.labels))
        centres, coef, intercept = (
            fitted.centres,
            sign * dense(fitted.coef),
            sign * fitted.intercept,
        )
        if coef.shape[1] > 1 and not self.labels:
            raise ValueError("LIBSVM predicts one target. Fit a model to each.")
        rho = -(intercept + form.offset * coef.sum(axis=0))
        blocks = _by_class(form.weight * coef, max(len(self.labels), 2))
        order = np.concatenate([rows for rows, _ in blocks])
        header = {"svm_type": _svm_type(estimator), **form.header, "nr_class": len(blocks)}
        header |= {"total_sv": len(order), "rho": _numbers(rho)}
        if self.labels:
            header["label"] = " ".join(map(str, self.labels.values()))
            if len(estimator.probA_):
                header |= {"probA": _numbers(estimator.probA_), "probB": _numbers(estimator.probB_)}
            header["nr_sv"] = " ".join(str(len(rows)) for rows, _ in blocks)
        starts = [_numbers(row) for _, table in blocks for row in table]
        lines = [f"{name} {value}\n" for name, value in header.items()]
        return "".join(lines) + "SV\n" + self._lines(starts, centres[order])

    def ranges(self) -> str:
        """The file for `svm-scale -r`: for each feature, the values that go to 0 and to 1."""
        zero, factor = self._scaling()
        # svm-scale leaves out a feature whose two values are equal.
        one = zero + 1 / np.where(factor, factor, np.inf)
        ends = enumerate(zip(zero, one, strict=True), 1)
        return "x\n0 1\n" + "".join(f"{index} {_numbers(pair)}\n" for index, pair in ends)

    @property
    def scales(self) -> bool:
        """Whether `ranges` changes any row."""
        zero, factor = self._scaling()
        return bool(zero.any() or (factor != 1).any())

    @property
    def needs_digits(self) -> bool:
        """Whether the six digits that `svm-scale` writes are too few for the scaled rows."""
        centres = self.estimator.expansion().centres
        if not centres.shape[0]:
            return False
        low, high = (
            dense(end).ravel() * self.form.stretch for end in (centres.min(0), centres.max(0))
        )
        unit = np.where(high > low, high - low, np.inf)
        if self.form.header["kernel_type"] == "rbf":
            unit = self.form.header["gamma"] ** -0.5
        return bool((np.maximum(-low, high) > _FAR * unit).any())

    def _scaling(self) -> tuple[np.ndarray, np.ndarray]:
        """All steps as `(x - zero) * factor`."""
        zero, factor = np.zeros(len(self.form.stretch)), np.ones(len(self.form.stretch))
        for step in self.steps:
            centre, slope = _affine(step)
            zero, factor = zero + centre / np.where(factor, factor, 1), factor * slope
        return zero, factor * self.form.stretch

    def rows(self, X: Any, y: Any = None) -> str:
        """Rows as the model takes them, encoded and scaled. A row without a label gets 0."""
        X = X if self.head is None else self.head.transform(X)
        if y is None:
            y = np.zeros(X.shape[0], int)
        elif self.labels:
            unseen = max(self.labels.values()) + 1
            y = [self.labels.get(str(label), unseen) for label in y]
        return self._lines(list(map(str, y)), X)

    def _lines(self, starts: list[str], X: Any) -> str:
        X = scipy.sparse.csr_array(X) @ scipy.sparse.diags_array(self.form.stretch)
        X.sort_indices()
        cells = [f"{j + 1}:{x!r}" for j, x in zip(X.indices.tolist(), X.data.tolist(), strict=True)]
        spans = zip(starts, X.indptr, X.indptr[1:], strict=False)
        return "".join(" ".join([start, *cells[low:high]]) + "\n" for start, low, high in spans)


def _form(kernel: Any, width: int) -> _Form:
    kind = type(kernel)
    if kind is Weighted:
        inner, weight = _form(kernel.kernel, width), float(kernel.weight)
        return _Form(inner.header, inner.stretch, weight * inner.weight, weight * inner.offset)
    if kind is Columns:
        inner = _form(kernel.kernel, len(kernel.columns))
        squares = np.bincount(np.mod(kernel.positions(width), width), inner.stretch**2, width)
        return dataclasses.replace(inner, stretch=np.sqrt(squares))
    if kind is Linear:
        return _Form({"kernel_type": "linear"}, np.ones(width), offset=float(kernel.c))
    if kind in (Gaussian, RBF):
        header: dict[str, Any] = {"kernel_type": "rbf"}
        gamma = kernel.gamma if kind is RBF else 0.5 / kernel.sigma**2
    elif kind is Polynomial:
        header, gamma = {"kernel_type": "polynomial", "degree": kernel.degree}, kernel.scale
    elif kind is Tanh:
        header, gamma = {"kernel_type": "sigmoid"}, kernel.scale
    else:
        raise _no_form(kernel)
    header["gamma"] = float(np.max(gamma))
    if kind in (Polynomial, Tanh):
        header["coef0"] = float(kernel.c)
    return _Form(header, np.sqrt(np.broadcast_to(gamma, width) / header["gamma"]))


def _no_form(kernel: Any) -> ValueError:
    name = kernel if isinstance(kernel, str) else type(kernel).__name__
    return ValueError(
        f"LIBSVM has no {name} kernel. Train with one Gaussian, RBF, Linear, Polynomial or Tanh."
    )


def _affine(step: Any) -> tuple[Any, Any]:
    """A step as `(x - centre) * slope`."""
    if isinstance(step, Preprocessor):
        return step.center_, step.factor_
    if isinstance(step, StandardScaler):
        return step.mean_ if step.with_mean else 0, 1 / step.scale_ if step.with_std else 1
    clips = getattr(step, "clip", False)
    if isinstance(step, MinMaxScaler) and not clips:
        return -step.min_ / step.scale_, step.scale_
    if isinstance(step, MaxAbsScaler) and not clips:
        return 0, 1 / step.scale_
    raise ValueError(f"svm-scale cannot do what {step!r} does. Export the last step alone.")


def _by_class(coef: Float[np.ndarray, "s k"], n_classes: int) -> list[tuple[np.ndarray, Any]]:
    """For each class, its centres and their coefficients in its pairs.

    LIBSVM lets a centre count only in the pairs of one class. A support vector does. A landmark
    counts in all pairs, and is listed once for each class that has some of them left.
    """
    first, second = pairs(n_classes)
    signs = np.eye(n_classes)[first] - np.eye(n_classes)[second]
    counts = (coef != 0).astype(float) @ np.abs(signs)
    owner = np.argmax(counts + (np.sign(coef) @ signs > 0) / 2, axis=1)
    shared = counts.max(axis=1) < np.count_nonzero(coef, axis=1)
    left, blocks = coef.copy(), []
    for label, own in enumerate(signs.T != 0):
        rows = np.flatnonzero((shared | (owner == label)) & left[:, own].any(axis=1))
        blocks.append((rows, left[np.ix_(rows, own)]))
        left[np.ix_(rows, own)] = 0
    return blocks


def _whole_labels(classes: Any, digits: int) -> dict[str, int]:
    """The classes' own numbers if they are distinct and short, and else 0, 1, 2 and so on."""
    names = list(map(str, classes))
    found = [re.fullmatch(rf"([+-]?[0-9]{{1,{digits}}})(\.0*)?", name) for name in names]
    numbers = [int(match[1]) for match in found if match]
    own = len(set(numbers)) == len(names)
    return dict(zip(names, numbers if own else range(len(names)), strict=True))


def _svm_type(estimator: Any) -> str:
    if is_outlier_detector(estimator):
        return "one_class"
    if is_classifier(estimator):
        return "nu_svc" if hasattr(estimator, "nu") else "c_svc"
    return "nu_svr" if hasattr(estimator, "nu") else "epsilon_svr"


def _numbers(values: Any) -> str:
    return " ".join(repr(float(value)) for value in values)
