"""The automatic estimators on TabArena, beside CatBoost. docs/auto.md has the method.

Usage: python benchmarks/tabarena.py --data FOLDER {tables,rows,ablation,time,million}
"""

import contextlib
import multiprocessing
import resource
import time
from unittest import mock

import numpy as np
import pandas as pd
from auto import catboost, ours
from datasets import Split, arguments, tabarena_frames, tabarena_index
from scipy.special import expit
from scipy.stats import gmean
from sklearn.metrics import log_loss, roc_auc_score, root_mean_squared_error

from jaxkern.auto import basis, learning, recipe, targets
from jaxkern.auto.kernels import TableFamily

CURVES = "houses", "physiochemical_protein", "bank-marketing", "in_vehicle_coupon_recommendation"
# CatBoost is stopped after about this many seconds, and counted as taking them.
PATIENCE = 60
ROWS = 200, 500, 1000, 2000, 3000, 3500, 6000, 12_000, 13_000, 20_000, None


def fitted(method, split, classifies, repeats=1, **settings):
    """TabArena's error, the seconds of the first and the last fit, and the peak memory."""
    X, y, X_test, y_test = split
    seconds = []
    for _ in range(repeats):
        (model, rows), began = method(classifies, X), time.perf_counter()
        (model.set_params(**settings) if settings else model).fit(rows, y)
        seconds.append(time.perf_counter() - began)
    peak, new = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, method(classifies, X_test)[1]
    if not classifies:
        error = root_mean_squared_error(y_test, model.predict(new))
    elif (chances := model.predict_proba(new)).shape[1] == 2:
        error = 1 - roc_auc_score(y_test, chances[:, 1])
    else:
        error = log_loss(y_test, chances, labels=model.classes_)
    return {"error": error, "first": seconds[0], "seconds": seconds[-1], "GB": peak / 2**20}


def on_table(method, options, name, repeats=1, rows=None, **settings):
    X, y, *test = tabarena_frames(options.data, name, options.fold)
    chosen = np.random.default_rng(0).permutation(len(y))[:rows] if rows else slice(None)
    classifies = tabarena_index(options.data).task[name] != "regression"
    return fitted(method, Split(X.iloc[chosen], y[chosen], *test), classifies, repeats, **settings)


def in_new_process(function, *given, timeout=None):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply_async(function, given).get(timeout)


def tables(options):
    index, found = tabarena_index(options.data), {}
    for name in options.tables or index.index:
        own = in_new_process(on_table, ours, options, name, 2)
        try:
            peer = in_new_process(on_table, catboost, options, name, timeout=PATIENCE + 10)
        except multiprocessing.TimeoutError:
            peer = {"error": np.nan, "seconds": PATIENCE}
        found[name] = {
            "error": own["error"] / index.catboost[name],
            "CatBoost's error": peer["error"] / index.catboost[name],
            "first": own["first"],
            "seconds": own["seconds"],
            "CatBoost's seconds": peer["seconds"],
        }
        print(name, *(f"{value:.3f}" for value in found[name].values()), flush=True)
    published = index.loc[:, "catboost_tuned":"tabpfn_3"].div(index.catboost, axis=0)
    table = pd.DataFrame(found).T.join(published)
    sizes = pd.cut(index.rows[table.index], [0, 3200, 16_000, np.inf])
    print(table.groupby(sizes, observed=True).agg(gmean).T.round(3).to_string())
    print(table.agg([gmean, "max"]).T.round(3).to_string())


def rows(options):
    """Error against the number of training rows."""
    index = tabarena_index(options.data)
    for name in options.tables or CURVES:
        counts = [count for count in ROWS if not count or count < index.rows[name] * 2 / 3]
        errors = {count: on_table(ours, options, name, rows=count)["error"] for count in counts}
        print(name, *(f"{n or 'all'}: {e / index.catboost[name]:.3f}" for n, e in errors.items()))


def times(options):
    """Error and seconds against `max_time`."""
    index = tabarena_index(options.data)
    for name in options.tables or CURVES[1::2]:
        on_table(ours, options, name)
        for limit in (3, 10, None, 100):
            found = on_table(ours, options, name, max_time=limit)
            print(
                name, limit, f"{found['error'] / index.catboost[name]:.3f} {found['seconds']:.1f}"
            )


def on_generated(method, classifies):
    """Of 20 normal columns, ten act: in waves, products, steps and a line."""
    random = np.random.default_rng(0)
    X = random.normal(size=(1_050_000, 20))
    a, b, c, d, e, f, g = X.T[:7]
    truth = (
        np.sin(2 * a) * b + np.cos(c * d) + (e > 0.5) * f + np.abs(g) + X[:, 7:10].sum(axis=1) / 3
    )
    y = (
        random.random(len(X)) < expit(2 * (truth - 1.5))
        if classifies
        else random.normal(truth, 0.5)
    )
    X = pd.DataFrame(X, copy=False)
    return fitted(method, Split(X[: 10**6], y[: 10**6], X[10**6 :], y[10**6 :]), classifies)


def million(options):
    for classifies in (False, True):
        for method in (catboost, ours):
            found = in_new_process(on_generated, method, classifies)
            print("classes" if classifies else "numbers", method.__name__, found, flush=True)


def without(**factors):
    """The family's kernels, with some of their parameters multiplied by zero."""
    whole = TableFamily.kernel

    def kernel(self, blocks, gain):
        found = whole(self, blocks, gain)
        return found.replace(**{name: getattr(found, name) * a for name, a in factors.items()})

    return mock.patch.object(TableFamily, "kernel", kernel)


def one_pair():
    whole = recipe.make_plan
    return mock.patch.object(recipe, "make_plan", lambda *given: whole(*given)._replace(pairs=1))


def one_loss(kind):
    whole = recipe.Recipe.run

    def run(self):
        self.losses = [self.losses[kind]] * 2
        whole(self)

    return mock.patch.object(recipe.Recipe, "run", run)


def ablation(options):
    """The error with one part changed, over that of the whole recipe."""
    import jax

    changes = {
        "The recipe": contextlib.nullcontext(),
        "One pair": one_pair(),
        "The first loss alone": one_loss(0),
        "The second loss alone": one_loss(1),
        "Fixed widths": mock.patch.object(learning, "_ADAPT_RATE", 0),
        "No jumps": mock.patch.object(basis, "find_jumps", return_value=[]),
        "No square root": mock.patch.object(targets, "_is_skewed", return_value=False),
        "No additive term": without(linear=0),
        "No second term": without(amplitudes=np.float32([1, 0, 1])),
        "No metric": without(metric=0),
    }
    names, whole = options.tables or tabarena_index(options.data).index[:8], None
    for title, change in changes.items():
        if title.endswith(("term", "metric")):
            jax.clear_caches()
        with change:
            errors = np.array([on_table(ours, options, name)["error"] for name in names])
        ratios = errors / (whole := errors if whole is None else whole)
        print(
            f"{title:24} {gmean(ratios):.3f} {np.median(ratios):.3f}", ratios.round(2), flush=True
        )


if __name__ == "__main__":
    runs = {"tables": tables, "rows": rows, "time": times, "million": million, "ablation": ablation}
    parser = arguments(__doc__)
    parser.add_argument("run", choices=runs)
    parser.add_argument("--tables", nargs="+", help="names in FOLDER/tabarena/index.tsv")
    parser.add_argument("--fold", type=int, default=0, help="the published errors are of fold 0")
    options = parser.parse_args()
    runs[options.run](options)
