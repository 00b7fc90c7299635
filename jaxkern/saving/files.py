"""Saving and loading models. docs/file-format.md describes the file."""

from collections.abc import Mapping
from importlib.metadata import version
from os import PathLike
from typing import Any, NamedTuple

from sklearn.base import BaseEstimator
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted

from jaxkern.auto.estimators import AutoEstimator
from jaxkern.io.preprocess import Preprocessor
from jaxkern.kernels.base import Kernel
from jaxkern.kernels.domains import name_of
from jaxkern.machines.model import Model
from jaxkern.saving import container
from jaxkern.saving.estimators import ModelReader, ModelWriter
from jaxkern.saving.kernels import WrongCode
from jaxkern.saving.migration import migrated
from jaxkern.saving.values import Unknown
from jaxkern.search.gradient_search import GradientSearchCV
from jaxkern.tables.names import listing
from jaxkern.tables.schema import Schema


class Saved(NamedTuple):
    """A file's content. The command line adds how it read the training file, and its report."""

    model: BaseEstimator | Kernel | Model
    schema: Schema | None = None
    report: dict[str, Any] | None = None


def save(model: BaseEstimator | Kernel | Model, path: str | PathLike[str]) -> None:
    """Write a fitted estimator, search or pipeline, a `Model` or a kernel, without pickle.

    An existing file is replaced in one step, or not at all. The file holds training rows: the
    support vectors.
    """
    write_saved(Saved(model), path)


def load(path: str | PathLike[str], functions: Any = ()) -> Any:
    """The model in a file from `save` or the command line. No code in the file is run.

    Args:
        functions: The code of your own that the kernel used: functions, `Kernel` subclasses, and
            for a neural network one of the same structure. Give one, a list, or a dict by the
            names that the error lists.
    """
    return read_saved(path, functions).model


def write_saved(saved: Saved, path: str | PathLike[str]) -> None:
    if not isinstance(saved.model, BaseEstimator | Kernel | Model):
        raise TypeError(
            "save(model, path) takes a fitted estimator such as jaxkern.SVC, a Model or a kernel, "
            f"but got a {type(saved.model).__name__}."
        )
    writer = ModelWriter()
    document = {
        "written_by": version("jaxkern"),
        "model": writer(saved.model),
        "code": list(writer.code),
        "schema": saved.schema and saved.schema.to_dict(),
        "report": saved.report,
    }
    if isinstance(saved.model, GradientSearchCV):
        # With refit=False it has no final model, but still has its results.
        check_is_fitted(saved.model, "best_params_")
    elif isinstance(saved.model, BaseEstimator):
        check_is_fitted(saved.model)
    container.write(path, document, writer.tensors)


def read_saved(path: str | PathLike[str], functions: Any = ()) -> Saved:
    document, tensors = container.read(path)
    try:
        reader = ModelReader(tensors, _matched(document["code"], functions))
        model = reader(migrated(document["model"]))
        schema = document["schema"] and Schema.from_dict(document["schema"])
        if schema and isinstance(model, Pipeline) and isinstance(model[0], Preprocessor):
            model[0].follow(schema)
        if schema and isinstance(model, AutoEstimator):
            model.encoder_.follow(schema)
        return Saved(model, schema, document["report"])
    except WrongCode as error:
        raise ValueError(f"{path}: {error}") from error
    except Unknown as error:
        raise ValueError(
            f"{path} holds {error}, which this jaxkern does not have. Upgrade jaxkern."
        ) from None
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        if document_version := isinstance(document, dict) and document.get("written_by"):
            raise ValueError(
                f"{path}, from jaxkern {document_version}, cannot be read ({error!r}). "
                f"This is jaxkern {version('jaxkern')}: upgrade it if it is older."
            ) from error
        raise container.damaged(path, repr(error)) from error


def _matched(needed: list[str], functions: Any) -> Mapping[str, Any]:
    """The user's code by the names in the file. If one is needed and one given, they match."""
    if not isinstance(functions, Mapping):
        given = functions if type(functions) in (list, tuple) else [functions]
        alone = len(needed) == len(given) == 1
        functions = {needed[0] if alone else name_of(code): code for code in given}
    if absent := [name for name in needed if name not in functions]:
        raise WrongCode(
            f"The kernel uses {listing(absent)}, which is code and so is not in the file. Pass it "
            f"in from Python: jaxkern.load(path, functions={{{absent[0]!r}: ...}})."
        )
    return functions
