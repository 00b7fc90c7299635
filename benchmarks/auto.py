"""The automatic estimators beside boosted trees. docs/auto.md has the method.

Usage: python benchmarks/auto.py --data FOLDER [--large | --ablation] [--tables NAME ...]
"""

import contextlib
import itertools
import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
from datasets import arguments
from sklearn.metrics import log_loss

import jaxkern as jk
from jaxkern.auto import kernels as table_kernel
from jaxkern.auto import recipe
from jaxkern.auto import targets as means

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
    return model, X.fillna(dict.fromkeys(text, "missing"))


def histogram(classifies, X):
    from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

    text = [name for name in X if not pd.api.types.is_numeric_dtype(X[name])]
    kind = HistGradientBoostingClassifier if classifies else HistGradientBoostingRegressor
    return kind(), X.astype(dict.fromkeys(text, "category"))


def ours(classifies, X):
    return (jk.AutoClassifier if classifies else jk.AutoRegressor)(), X


def measure(method, folder, name, seed, most_rows, repeats=1):
    """The error in %, the log loss, and the seconds of the first and the last fit."""
    X, y, classifies = read(folder, name)
    train, test = np.split(np.random.default_rng(seed).permutation(len(y)), [int(0.7 * len(y))])
    train, seconds = train[:most_rows], []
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


def scores(method, folder, names, splits, timed=True):
    """Mean scores over the splits. The first split is fitted twice, and gives the times."""
    found = {}
    for name in names:
        runs = [
            measure(method, folder, name, seed, MOST_ROWS, 1 + (timed and not seed))
            for seed in range(splits)
        ]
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


def with_peak(*given):
    return measure(*given) | {"GB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20}


def large(folder, names, splits):
    """70 % of all rows, each fit in a process of its own."""
    for name, method in itertools.product(names, (catboost, histogram, ours)):
        runs = []
        for seed in range(splits):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                runs.append(pool.submit(with_peak, method, folder, name, seed, None).result())
        print(name, method.__name__, pd.DataFrame(runs).round(3).to_dict("list"), flush=True)


def with_kernel(change):
    """The recipe with `change(kernel, X)` in place of its starting kernel."""

    def starting_kernel(X, *more):
        return change(table_kernel.starting_kernel(X, *more), X)

    return mock.patch.object(recipe, "starting_kernel", starting_kernel)


def main_term(kernel):
    return next(node for node in kernel.walk() if isinstance(node, jk.Tabular))


def with_main_term(change):
    def whole(kernel, X):
        main = main_term(kernel)

        def visit(node):
            return change(main, X) if node is main else node.map_parts(visit)

        return visit(kernel)

    return with_kernel(whole)


def like(main, inner, **changes):
    return jk.Tabular(inner, **{"knots": main.knots, "categorical": main.categorical} | changes)


def with_metric(main, X):
    """Two learned directions in the values and ramps, as a factor."""
    width = main.input_width(X.shape[1])
    matrix = np.random.default_rng(0).normal(size=(2, width)) / 10
    lengths = jk.initialize(main, X)
    fixed = {"sigma": jk.Fixed(lengths.sigma), "height": jk.Fixed(lengths.height)}
    return main * like(main, jk.Projected(jk.Gaussian(jk.Fixed(1.0)), matrix), **fixed)


ABLATIONS = {
    "The recipe": contextlib.nullcontext(),
    "No ramps": mock.patch.object(table_kernel, "BINS", 1),
    "Knots that ignore the classes": mock.patch.object(
        table_kernel, "_balanced", return_value=None
    ),
    "No knots at thresholds": mock.patch.object(table_kernel, "thresholds", return_value=[]),
    "A Gaussian profile": with_main_term(lambda main, X: like(main, jk.Gaussian(jk.Fixed(1.0)))),
    "No second term": with_kernel(lambda kernel, X: main_term(kernel)),
    "No square root": mock.patch.object(means, "_is_skewed", return_value=False),
    "No SVM": mock.patch.object(recipe, "_FEWEST", np.inf),
    "An additive term": with_kernel(lambda k, X: k + like(main_term(k), jk.Linear())),
    "A metric of low rank": with_main_term(with_metric),
}


def ablation(folder, names, splits):
    peer = scores(catboost, folder, names, splits, timed=False)
    for title, change in ABLATIONS.items():
        with change:
            found = summary(scores(ours, folder, names, splits, timed=False), peer)
        shown = ("classes", "log loss", "numbers", "worst")
        print(f"{title:30}", *(f"{key} {found[key]:.3f}" for key in shown), flush=True)


if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument("--tables", nargs="+", help="files in FOLDER/tables, without .csv")
    parser.add_argument("--splits", type=int, default=3)
    parser.add_argument("--large", action="store_true", help="magic and casp at their full size")
    parser.add_argument("--ablation", action="store_true", help="change one step at a time")
    options = parser.parse_args()
    if options.large:
        large(options.data, options.tables or ["magic", "casp"], options.splits)
    else:
        names = options.tables or f"{CLASSES} {NUMBERS}".split()
        (ablation if options.ablation else compare)(options.data, names, options.splits)
