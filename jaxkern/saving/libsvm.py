"""A fitted model in the text formats of LIBSVM's `svm-predict` and `svm-scale`."""

import dataclasses
import re
import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np
import scipy.sparse
from jaxtyping import Float
from sklearn.base import BaseEstimator, is_classifier, is_outlier_detector
from sklearn.preprocessing import MaxAbsScaler, MinMaxScaler, StandardScaler
from sklearn.utils.validation import check_is_fitted

from jaxkern.auto.estimators import AutoEstimator
from jaxkern.estimators import one_vs_one
from jaxkern.estimators.base import MachineEstimator
from jaxkern.estimators.ridge import KernelRidge
from jaxkern.estimators.svc import Classifier, NuSVC
from jaxkern.estimators.svm import SupportVectorMachine
from jaxkern.estimators.svr import NuSVR
from jaxkern.estimators.wrappers import final_model, split_pipeline
from jaxkern.io.preprocess import Preprocessor
from jaxkern.kernels.base import Columns, Kernel, Weighted
from jaxkern.kernels.catalogue.dot import Linear, Polynomial, Tanh
from jaxkern.kernels.catalogue.radial import RBF, Gaussian
from jaxkern.kernels.parameters import spread_shared
from jaxkern.kernels.sparse_input import dense
from jaxkern.tables.column_reader import ColumnReader, Numbers

# svm-scale rounds to six digits. This many kernel lengths from zero, the error is 1/2000 of one.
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
        calibrated: Whether the model has probabilities.
        needs_encoding: Whether the columns must be encoded first, which `svm-scale` cannot do.
    """

    def __init__(self, model: BaseEstimator) -> None:
        self.head, estimator, _ = split_pipeline(final_model(model))
        if isinstance(estimator, AutoEstimator):
            raise ValueError(
                "LIBSVM has no form for a learned kernel of this kind. For a model to export, "
                'tune with --kernel "Gaussian()".'
            )
        if not isinstance(estimator, SupportVectorMachine | KernelRidge):
            raise ValueError(f"LIBSVM has no {type(estimator).__name__}. Export an SVM.")
        check_is_fitted(estimator)
        if not isinstance(estimator.kernel_, Kernel):
            raise _no_form(estimator.kernel_)
        self.estimator = estimator
        self.form = _form(spread_shared(estimator.kernel_), estimator.n_features_in_)
        self.labels: dict[str, int] = {}
        self.calibrated = False
        if isinstance(estimator, Classifier):
            self.calibrated = len(estimator.probA_) > 0
            # With probabilities, svm-predict prints six digits of a label.
            self.labels = _whole_labels(estimator.classes_, 6 if self.calibrated else 9)
            if estimator.break_ties and len(self.labels) > 2 and not self.calibrated:
                warnings.warn(
                    "LIBSVM has no break_ties. Where votes tie, it predicts the first of the "
                    "classes.",
                    stacklevel=2,
                )
        self.steps = [] if self.head is None else [step for _, step in self.head.steps]
        self.needs_encoding = any(isinstance(s, ColumnReader) and s.categories_ for s in self.steps)

    def model(self) -> str:
        """The model file. It takes rows that were scaled by `ranges`, or written by `rows`."""
        estimator, form = self.estimator, self.form
        fitted, sign = estimator.expansion(), one_vs_one.sign(len(self.labels))
        coef, intercept = sign * dense(fitted.coef), sign * fitted.intercept
        if coef.shape[1] > 1 and not self.labels:
            raise ValueError("LIBSVM predicts one target. Fit a model to each.")
        rho = -(intercept + form.offset * coef.sum(axis=0))
        blocks = _by_class(form.weight * coef, max(len(self.labels), 2))
        order = np.concatenate([rows for rows, _ in blocks])
        header = {"svm_type": _svm_type(estimator), **form.header, "nr_class": len(blocks)}
        header |= {"total_sv": len(order), "rho": _numbers(rho)}
        if self.labels:
            header["label"] = " ".join(map(str, self.labels.values()))
            if self.calibrated:
                header |= {"probA": _numbers(estimator.probA_), "probB": _numbers(estimator.probB_)}
            header["nr_sv"] = " ".join(str(len(rows)) for rows, _ in blocks)
        starts = [_numbers(row) for _, table in blocks for row in table]
        lines = [f"{name} {value}\n" for name, value in header.items()]
        return "".join(lines) + "SV\n" + self._lines(starts, fitted.centres[order])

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

    def _lines(self, starts: list[str], rows: Numbers) -> str:
        X = scipy.sparse.csr_array(rows) @ scipy.sparse.diags_array(self.form.stretch)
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


def _no_form(kernel: object) -> ValueError:
    name = kernel if isinstance(kernel, str) else type(kernel).__name__
    return ValueError(
        f"LIBSVM has no {name} kernel. Train with one Gaussian, RBF, Linear, Polynomial or Tanh."
    )


def _affine(step: BaseEstimator) -> tuple[np.ndarray | float, np.ndarray | float]:
    """A step as `(x - centre) * slope`."""
    if isinstance(step, Preprocessor):
        return step.center_, step.factor_
    if isinstance(step, StandardScaler):
        return step.mean_ if step.with_mean else 0, 1 / step.scale_ if step.with_std else 1
    clips = step.get_params().get("clip", False)
    if isinstance(step, MinMaxScaler) and not clips:
        return -step.min_ / step.scale_, step.scale_
    if isinstance(step, MaxAbsScaler) and not clips:
        return 0, 1 / step.scale_
    raise ValueError(f"svm-scale cannot do what {step!r} does. Export the last step alone.")


def _by_class(
    coef: Float[np.ndarray, "s k"], n_classes: int
) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each class, its centres and their coefficients in its pairs.

    LIBSVM lists a centre under one class, with coefficients only for that class's pairs. That suits
    a support vector. A landmark has a coefficient in every pair, so it is listed under several
    classes, each time with the coefficients that are not yet written.
    """
    first, second = one_vs_one.pairs(n_classes)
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


def _whole_labels(classes: np.ndarray, digits: int) -> dict[str, int]:
    """The classes' own numbers if they are distinct and short, and else 0, 1, 2 and so on."""
    names = list(map(str, classes))
    found = [re.fullmatch(rf"([+-]?[0-9]{{1,{digits}}})(\.0*)?", name) for name in names]
    numbers = [int(match[1]) for match in found if match]
    own = len(set(numbers)) == len(names)
    return dict(zip(names, numbers if own else range(len(names)), strict=True))


def _svm_type(estimator: MachineEstimator) -> str:
    if is_outlier_detector(estimator):
        return "one_class"
    if is_classifier(estimator):
        return "nu_svc" if isinstance(estimator, NuSVC) else "c_svc"
    return "nu_svr" if isinstance(estimator, NuSVR) else "epsilon_svr"


def _numbers(values: Iterable[float]) -> str:
    return " ".join(repr(float(value)) for value in values)
