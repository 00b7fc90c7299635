"""The automatic estimators beside boosted trees, on a suite of small tables.

Usage: python benchmarks/auto.py --data FOLDER [--tables NAME ...]
"""

import time
from pathlib import Path

import numpy as np
import pandas as pd
from datasets import arguments
from sklearn.metrics import log_loss

import jaxkern as jk

CLASSES = "crx contraceptive page-blocks hypothyroid spambase magic phoneme german pima vehicle"
NUMBERS = "insurance compactiv puma32h airfoil concrete casp winequality-red"
MOST_ROWS = 1500


def read(folder, name):
    """A table's columns as they come, its target, and whether that holds classes."""
    file = Path(folder, "tables", f"{name}.csv")
    frame = pd.read_csv(file, sep=";" if name == "winequality-red" else ",")
    target = next(column for column in ("label", "target", "quality") if column in frame)
    return frame.drop(columns=target), frame[target].to_numpy(), target == "label"


def catboost(classifies, X):
    import catboost

    text = [name for name in X if not pd.api.types.is_numeric_dtype(X[name])]
    kind = catboost.CatBoostClassifier if classifies else catboost.CatBoostRegressor
    model = kind(cat_features=text, verbose=0, allow_writing_files=False)
    return model, X.astype(dict.fromkeys(text, object)).fillna(dict.fromkeys(text, "missing"))


def histogram(classifies, X):
    from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

    text = [name for name in X if not pd.api.types.is_numeric_dtype(X[name])]
    kind = HistGradientBoostingClassifier if classifies else HistGradientBoostingRegressor
    return kind(), X.astype(dict.fromkeys(text, "category"))


def ours(classifies, X):
    return (jk.AutoClassifier if classifies else jk.AutoRegressor)(), X


def measure(method, folder, name, seed, repeats):
    """The error in %, the log loss, and the seconds of the first and the last fit."""
    X, y, classifies = read(folder, name)
    train, test = np.split(np.random.default_rng(seed).permutation(len(y)), [int(0.7 * len(y))])
    train, seconds = train[:MOST_ROWS], []
    for _ in range(repeats):
        (model, X), began = method(classifies, X), time.perf_counter()
        model.fit(X.iloc[train], y[train])
        seconds.append(time.perf_counter() - began)
    predicted, truth = np.ravel(model.predict(X.iloc[test])), y[test]
    found = {"first": seconds[0], "seconds": seconds[-1]}
    if not classifies:
        return found | {"error": 100 * np.sqrt(np.mean((predicted - truth) ** 2)) / truth.std()}
    chances = model.predict_proba(X.iloc[test])
    loss = log_loss(truth, chances, labels=model.classes_)
    return found | {"error": 100 * np.mean(predicted != truth), "log loss": loss}


def scores(method, folder, names, splits):
    """Mean scores over the splits. The first split is fitted twice, and gives the times."""
    found = {}
    for name in names:
        runs = [measure(method, folder, name, seed, 1 + (not seed)) for seed in range(splits)]
        found[name] = pd.DataFrame(runs).mean().to_dict() | {
            key: runs[0][key] for key in ("first", "seconds")
        }
    return pd.DataFrame(found).T.reindex(columns=["error", "log loss", "first", "seconds"])


def summary(found, peer):
    """Geometric means of the ratios to the peer."""
    errors, classes = (found["error"] + 1) / (peer["error"] + 1), peer["log loss"].notna()
    ratios = {"all": errors, "classes": errors[classes], "numbers": errors[~classes]}
    ratios |= {key: found[key] / peer[key] for key in ("log loss", "first", "seconds")}
    return {key: np.exp(np.log(each).mean()) for key, each in ratios.items()} | {
        "worst": errors.max()
    }


def compare(folder, names, splits):
    methods = {"CatBoost": catboost, "HistGradientBoosting": histogram, "jaxkern": ours}
    found = {title: scores(method, folder, names, splits) for title, method in methods.items()}
    table = pd.concat(found, axis=1)
    table["jaxkern", "ratio"] = (found["jaxkern"]["error"] + 1) / (found["CatBoost"]["error"] + 1)
    print(table.round(3).to_string())
    means = {title: summary(each, found["CatBoost"]) for title, each in found.items()}
    print(pd.DataFrame(means).T.round(3).to_string())


if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument("--tables", nargs="+", help="files in FOLDER/tables, without .csv")
    parser.add_argument("--splits", type=int, default=3)
    options = parser.parse_args()
    compare(options.data, options.tables or f"{CLASSES} {NUMBERS}".split(), options.splits)
