"""Estimators in a model file: a class's name, its arguments, and its fitted fields."""

import dataclasses
import inspect
from typing import Any

import jax
import numpy as np
from sklearn.base import BaseEstimator

from jaxkern.estimators.expansion import KernelModel
from jaxkern.estimators.inputs import count_rows
from jaxkern.estimators.wrappers import WRAPPERS, split_pipeline
from jaxkern.kernels.base import Kernel
from jaxkern.kernels.domains import name_of
from jaxkern.kernels.gram import gram
from jaxkern.kernels.sparse_input import dense
from jaxkern.machines.model import Model
from jaxkern.saving import fields
from jaxkern.saving.kernels import KernelReader, KernelWriter, WrongCode, build
from jaxkern.saving.values import Writer
from jaxkern.search.gradient_search import GradientSearchCV
from jaxkern.search.pipelines import with_our_estimator
from jaxkern.solver.state import Status

_PROBED_ROWS = 4


@dataclasses.dataclass(frozen=True, repr=False)
class NotSaved:
    """A placeholder for an argument such as a splitter. A new fit fails until it is set again."""

    description: str

    def __repr__(self) -> str:
        return f"<{self.description}, which the model file did not keep: set it again>"


class ModelWriter(KernelWriter):
    """Also encodes estimators."""

    def encode(self, value: Any) -> Any:
        if isinstance(value, Status):
            return {"type": "status", "name": value.name}
        if isinstance(value, Model):
            return self._model(value)
        if type(value) in fields.FIELDS:
            return self._estimator(value)
        if isinstance(value, BaseEstimator):
            raise TypeError(
                f"A model file cannot hold a {type(value).__module__}.{type(value).__name__}. It "
                "takes jaxkern's estimators, and pipelines of them with Preprocessor, "
                "StandardScaler, MinMaxScaler or MaxAbsScaler."
            )
        return super().encode(value)

    def _model(self, model: Model) -> dict[str, Any]:
        if np.ndim(model.X) != 2:
            raise TypeError("This is a batch of models from vmap. Save each one by itself.")
        arguments = {name: getattr(model, name) for name in fields.MODEL}
        node = {"type": "model", "arguments": self.each(jax.device_get(arguments))}
        return node | ({"probe": self(_probe(model))} if self.code and len(model.X) else {})

    def _estimator(self, estimator: BaseEstimator) -> dict[str, Any]:
        given = estimator.get_params(deep=False)
        if isinstance(estimator, GradientSearchCV):
            last = split_pipeline(given["estimator"], WRAPPERS)[1]
            if type(last) not in fields.FIELDS:
                given["estimator"] = with_our_estimator(given["estimator"])
        arguments = {
            name: self._setting(value) if name in fields.FOR_FITTING else self(value)
            for name, value in given.items()
            if name not in fields.LOCAL
        }
        node = {"type": "estimator", "class": type(estimator).__name__, "arguments": arguments}
        if state := fields.fitted_state(estimator):
            node["fitted"] = self.each(state)
            if self.code and (probe := _probe(estimator)) is not None:
                node["probe"] = self(probe)
        # scikit-learn has no public way to read what `set_output` chose.
        if hasattr(estimator, "_sklearn_output_config"):
            node["output"] = self(dict(estimator._sklearn_output_config))
        return node

    def _setting(self, value: Any) -> Any:
        """An argument that only fitting reads: itself if it is plain data, else its description."""
        try:
            Writer()(value)
        except TypeError:
            description = value.description if isinstance(value, NotSaved) else name_of(value)
            return {"type": "not saved", "description": description}
        return self(value)


class ModelReader(KernelReader):
    """Decodes what a `ModelWriter` made."""

    def decode(self, kind: str, node: dict[str, Any]) -> Any:
        match kind:
            case "status":
                return Status[node["name"]]
            case "not saved":
                return NotSaved(node["description"])
            case "model":
                model = Model(**self.each(node["arguments"]), warm=None)
                if "probe" in node:
                    _compare(model, self(node["probe"]))
                return model
            case "estimator":
                return self._estimator(node)
        return super().decode(kind, node)

    def _estimator(self, node: dict[str, Any]) -> BaseEstimator:
        # A path from a file must not decide what a later fit reads or writes.
        arguments = {n: value for n, value in node["arguments"].items() if n not in fields.LOCAL}
        # A newer scikit-learn may have saved an option that this one lacks. Drop it if it is off.
        if (kind := fields.KINDS.get(node["class"])) and kind.__module__.startswith("sklearn."):
            known = inspect.signature(kind).parameters
            arguments = {n: value for n, value in arguments.items() if value or n in known}
        estimator = build(fields.KINDS, node["class"], self.each(arguments))
        if "fitted" in node:
            fields.restore(estimator, self.each(node["fitted"]))
        if "output" in node:
            estimator.set_output(**self(node["output"]))
        if "probe" in node:
            _compare(estimator, self(node["probe"]))
        return estimator


def _probe(model: Model | BaseEstimator) -> np.ndarray | None:
    """A fitted model's Gram matrix on its first few centres, if it has a kernel to evaluate.

    It is saved beside the names of a user's functions, to detect other functions on loading.
    """
    centres: Any
    if isinstance(model, Model):
        kernel, centres = model.kernel, model.X
    elif isinstance(model, KernelModel):
        fitted = model.function()
        kernel, centres = fitted.kernel, fitted.centres
    else:
        return None
    if not callable(kernel) or not count_rows(centres):
        return None
    rows = centres[:_PROBED_ROWS]
    if not isinstance(kernel, Kernel):
        return kernel(rows, rows)
    with jax.enable_x64(True):
        return np.asarray(gram(kernel, dense(rows)))


def _compare(model: Model | BaseEstimator, saved: np.ndarray) -> None:
    advice = "Pass the function that the model was trained with."
    try:
        found = _probe(model)
    except Exception as error:
        raise WrongCode(f"The kernel fails on the model's rows ({error!r}). {advice}") from error
    assert found is not None
    # Loose enough for a function that works in float32 on another processor.
    if np.abs(found - saved).max() > 1e-4 * np.abs(saved).max():
        raise WrongCode(f"The kernel gives other values than when it was saved. {advice}")
