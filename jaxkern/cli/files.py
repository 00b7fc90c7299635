"""The files that a command names: reading them with their notes, and guarding its outputs."""

import csv
import dataclasses
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd
from sklearn.base import BaseEstimator, is_classifier

from jaxkern.auto.estimators import AutoEstimator
from jaxkern.cli.options import Dialect, Roles
from jaxkern.cli.terminal import say, say_of
from jaxkern.estimators.wrappers import final_model, split_pipeline
from jaxkern.io.atomic import check_writable
from jaxkern.io.dataset import read_like, read_training
from jaxkern.io.from_matrix import NARROW
from jaxkern.saving.files import read_saved
from jaxkern.search.gradient_search import GradientSearchCV
from jaxkern.tables.column_reader import ColumnReader
from jaxkern.tables.schema import Column, Dataset, Schema


def check_outputs(outputs: Sequence[Path | None], inputs: Sequence[Path | None]) -> None:
    """Refuse an output that cannot be written, or would overwrite an input or another output."""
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
    say_of(path, data.notes)
    return data


def preprocessing_notes(model: BaseEstimator, X: Any) -> list[str]:
    first = _first_step(model)
    return first.notes(X) if isinstance(first, ColumnReader) else []


def open_model(path: Path) -> tuple[BaseEstimator, Schema]:
    """A saved model that predicts, and how its files are read."""
    saved = read_saved(path)
    model = final_model(saved.model)
    # What is still a search has made no final fit.
    if isinstance(model, GradientSearchCV) or not hasattr(model, "predict"):
        raise ValueError(
            f"{path} holds a {type(model).__name__} that does not predict. Open it in Python, "
            "with jaxkern.load."
        )
    return model, saved.schema or _schema_of(model)


def as_given(model: BaseEstimator, X: Any) -> Any:
    """`X` without its column names, if the model was fitted without any."""
    return X.to_numpy() if isinstance(X, pd.DataFrame) and not _feature_columns(model) else X


def _names(given: list[str] | None) -> list[str]:
    """Each option is a row of CSV, so a name with a comma goes in double quotes."""
    rows = csv.reader((text.replace("\n", " ") for text in given or []), skipinitialspace=True)
    return [name.strip() for row in rows for name in row if name.strip()]


def _first_step(model: BaseEstimator) -> BaseEstimator:
    """The part of a model that is given the user's rows."""
    head, estimator, _ = split_pipeline(model)
    if head is not None:
        return head[0]
    return estimator.encoder_ if isinstance(estimator, AutoEstimator) else estimator


def _feature_columns(model: BaseEstimator) -> list[Column]:
    """The columns that a model was fitted to, or none if they had no names."""
    first = _first_step(model)
    if isinstance(first, ColumnReader):
        return first.schema_columns()
    return [Column(name, "number") for name in getattr(first, "feature_names_in_", [])]


def _schema_of(model: BaseEstimator) -> Schema:
    """A schema for a model that was saved from Python. Its target is called y."""
    columns, first = _feature_columns(model), _first_step(model)
    target, classifies = "y", is_classifier(model)
    while any(column.name == target for column in columns):
        target += "'"
    return Schema(
        format="table" if columns else "npz",
        target=target,
        task="classification" if classifies else "regression",
        classes=tuple(map(str, model.classes_)) if classifies else (),
        width=model.n_features_in_,
        columns=(*columns, Column(target, "target")) if columns else (),
        header=bool(columns),
        decimal=first.decimal_ if isinstance(first, ColumnReader) else ".",
        sparse=not columns and model.n_features_in_ > NARROW,
    )
