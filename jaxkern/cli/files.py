"""The files that a command names: reading them with their notes, and guarding its outputs."""

import csv
import dataclasses
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd
from sklearn.base import is_classifier

from jaxkern.cli.options import Dialect, Roles
from jaxkern.cli.terminal import say
from jaxkern.estimators.wrappers import split_pipeline
from jaxkern.io.atomic import check_writable
from jaxkern.io.dataset import read_like, read_training
from jaxkern.io.preprocess import Preprocessor
from jaxkern.saving.files import Saved, read_saved
from jaxkern.tables.encoder import TableEncoder
from jaxkern.tables.schema import Column, Dataset, Schema

# LIBSVM text of more features than this is kept sparse.
_WIDE = 1000


def check_outputs(outputs: Sequence[Path | None], inputs: Sequence[Path | None]) -> None:
    """Refuse, before any work, a place that cannot be written or that is needed otherwise."""
    written, read = [p for p in outputs if p], [p for p in inputs if p]
    for output, other in [*itertools.product(written, read), *itertools.combinations(written, 2)]:
        same_file = output.is_file() and other.is_file() and output.samefile(other)
        if same_file or (not output.exists() and output.resolve() == other.resolve()):
            raise ValueError(f"Writing {output} would overwrite {other}. Choose another name.")
    for output in written:
        check_writable(output)


def training_data(path: Path, dialect: Dialect, roles: Roles) -> Dataset:
    if roles.time and roles.no_time:
        raise ValueError("--time and --no-time contradict each other. Give one.")
    data = read_training(
        path,
        target=roles.target,
        task=roles.task,
        drop=_names(roles.drop),
        keep=_names(roles.keep),
        categorical=_names(roles.categorical),
        numeric=_names(roles.numeric),
        group=roles.group,
        weight=roles.weight,
        time=roles.time or not roles.no_time,
        **dataclasses.asdict(dialect),
    )
    say(*data.notes)
    return data


def later_data(path: Path, schema: Schema, dialect: Dialect, labelled: bool) -> Dataset:
    data = read_like(path, schema, labelled=labelled, **dataclasses.asdict(dialect))
    say(*(f"{path}: {note}" for note in data.notes))
    return data


def preprocessing_notes(model: Any, X: Any) -> list[str]:
    first = _first_step(model)
    return first.notes(X) if isinstance(first, Preprocessor | TableEncoder) else []


def open_model(path: Path) -> tuple[Saved, Schema]:
    """A saved model that predicts, and how its files are read."""
    saved = read_saved(path)
    model = getattr(saved.model, "best_estimator_", saved.model)
    if not hasattr(model, "predict") or hasattr(model, "best_params_"):
        raise ValueError(
            f"{path} holds a {type(model).__name__} that does not predict. Open it in Python, "
            "with jaxkern.load."
        )
    return saved._replace(model=model), saved.schema or _schema_of(model)


def as_given(model: Any, X: Any) -> Any:
    """A table as a bare matrix, for a model from Python that was fitted to one."""
    return X.to_numpy() if isinstance(X, pd.DataFrame) and not _columns(model) else X


def _names(given: list[str] | None) -> list[str]:
    """Each option is a row of CSV, so a name with a comma goes in double quotes."""
    rows = csv.reader((text.replace("\n", " ") for text in given or []), skipinitialspace=True)
    return [name.strip() for row in rows for name in row if name.strip()]


def _first_step(model: Any) -> Any:
    head, estimator, _ = split_pipeline(model)
    return getattr(estimator, "encoder_", estimator) if head is None else head[0]


def _columns(model: Any) -> list[str]:
    if not getattr(first := _first_step(model), "named_", True):
        return []
    return list(getattr(first, "columns_", None) or getattr(first, "feature_names_in_", []))


def _schema_of(model: Any) -> Schema:
    """For a model that was saved from Python. Its target, if it is wanted, is called y."""
    names, first = _columns(model), _first_step(model)
    known = {name: Column(name, "category") for name in getattr(first, "categories_", {})}
    known |= {
        name: Column(name, "date", form) for name, form in getattr(first, "dates_", {}).items()
    }
    known |= {n: Column(n, "number", decimal=m) for n, m in getattr(first, "marks_", {}).items()}
    known |= {names[j]: Column(names[j], "unused") for j in getattr(first, "ignored_", ()) if names}
    columns = [known.get(name, Column(name, "number")) for name in names]
    target = next(name for name in ("y" + "'" * n for n in itertools.count()) if name not in names)
    return Schema(
        format="table" if names else "npz",
        target=target,
        task="classification" if is_classifier(model) else "regression",
        classes=tuple(map(str, getattr(model, "classes_", ()))),
        width=model.n_features_in_,
        columns=(*columns, Column(target, "target")) if names else (),
        header=bool(names),
        decimal=getattr(first, "decimal_", "."),
        sparse=not names and model.n_features_in_ > _WIDE,
    )
