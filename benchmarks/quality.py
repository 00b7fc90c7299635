"""Test error of tuned models, beside a grid and Optuna over LIBSVM, as a mean over splits.

    python benchmarks/quality.py --data FOLDER --splits 10 --jobs 2

Errors are in per cent, or RMSE for regression. Nothing is timed here, so the peers get their Gram
matrices precomputed, which is quicker and gives the same models.
"""

import itertools
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import datasets
import joblib
import numpy as np
from sklearn import svm
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import KFold, StratifiedKFold
from sklearn.preprocessing import scale

RAETSCH = ["banana", "breast-cancer", "german", "image", "splice", "thyroid", "titanic", "waveform"]
MADE = ["xor", "half-noise"]
REGRESSION = ["airfoil", "concrete", "winequality-red"]
# The training sizes of Rätsch's splits, for the two sets that come unsplit.
POOLS = {"splice": 1000, "thyroid": 140}

# Powers of two. For classification this is the LIBSVM guide's grid. The regression grid is for a
# standardised target.
GRIDS = {
    False: {"C": range(-5, 16, 2), "gamma": range(-15, 4, 2)},
    True: {"C": range(-1, 10, 2), "gamma": range(-7, 2, 2), "epsilon": range(-5, 0, 2)},
}
TRIALS = 30


def load(folder, name, split):
    random = np.random.default_rng(split)
    if name in REGRESSION:
        return datasets.load(folder, name, seed=split)
    if name == "xor":
        X = random.normal(size=(10500, 20))
        y, size = np.sign(X[:, 0] * X[:, 1]), 500
    elif name == "half-noise":
        y, size = random.choice([-1, 1], 10500), 500
        X = random.normal(size=(10500, 10)) + np.outer(y / 2, np.arange(10) < 5)
    elif name in POOLS:
        pool, size = np.load(Path(folder, "raetsch", f"{name}_pool.npz")), POOLS[name]
        order = random.permutation(len(pool["y"]))
        X, y = pool["x"].astype(float)[order], pool["y"].ravel()[order]
        X = (X - X[:size].mean(axis=0)) / X[:size].std(axis=0)
    else:
        file = np.load(Path(folder, "raetsch", f"{name}_10splits.npz"))
        X, y, X_test, y_test = (file[k][split] for k in ("x_train", "y_train", "x_test", "y_test"))
        return datasets.Split(X.astype(float), y.ravel(), X_test.astype(float), y_test.ravel())
    return datasets.Split(X[:size], y[:size], X[size:], y[size:])


def cross_validate(X, y, gamma, **arguments):
    """LIBSVM's mean score over five folds: its accuracy, or minus its squared error."""
    regression, K, scores = "epsilon" in arguments, rbf_kernel(X, gamma=gamma), []
    model = (svm.SVR if regression else svm.SVC)(kernel="precomputed", **arguments)
    splitter = (KFold if regression else StratifiedKFold)(5, shuffle=True, random_state=0)
    for train, test in splitter.split(X, y):
        found = model.fit(K[np.ix_(train, train)], y[train]).predict(K[np.ix_(test, train)])
        scores.append(np.mean(-((found - y[test]) ** 2) if regression else found == y[test]))
    return np.mean(scores)


def grid(score, ranges):
    points = [dict(zip(ranges, p, strict=True)) for p in itertools.product(*ranges.values())]
    return max(points, key=score)


def optuna(score, ranges):
    import optuna

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=0))
    study.optimize(
        lambda trial: score({n: trial.suggest_float(n, r[0], r[-1]) for n, r in ranges.items()}),
        n_trials=TRIALS,
    )
    return study.best_params


def peer(search, data, regression, cache):
    """The predictions of LIBSVM with the powers of two that `search` picks."""
    y, remembered = scale(data.y) if regression else data.y, joblib.Memory(cache, verbose=0)
    validate = remembered.cache(cross_validate)

    def arguments(powers):
        return {name: 2.0**power for name, power in powers.items()}

    best = search(lambda powers: validate(data.X, y, **arguments(powers)), GRIDS[regression])
    model = (svm.SVR if regression else svm.SVC)(**arguments(best)).fit(data.X, y)
    found = model.predict(data.X_test)
    return found * data.y.std() + data.y.mean() if regression else found


def ours(per_feature, data, regression):
    import jaxkern as jk

    model = (jk.SVR if regression else jk.SVC)(kernel=jk.Gaussian(per_feature=per_feature))
    return jk.GradientSearchCV(model, n_jobs=1).fit(data.X, data.y).predict(data.X_test)


def error(folder, cache, name, method, split):
    data, regression = load(folder, name, split), name in REGRESSION
    if method in ("grid", "optuna"):
        found = peer(grid if method == "grid" else optuna, data, regression, cache)
    else:
        found = ours(method == "per-feature", data, regression)
    if regression:
        return np.sqrt(np.mean((found - data.y_test) ** 2))
    return 100 * np.mean(found != data.y_test)


def main():
    methods, sets = ["grid", "optuna", "shared", "per-feature"], RAETSCH + MADE + REGRESSION
    parser = datasets.arguments(__doc__)
    parser.add_argument("--sets", nargs="+", default=sets, choices=sets)
    parser.add_argument("--methods", nargs="+", default=methods, choices=methods)
    parser.add_argument("--splits", type=int, default=10, choices=range(1, 11))
    parser.add_argument("--jobs", type=int, default=1, help="processes")
    parser.add_argument("--cache", help="a folder that keeps the peers' scores between runs")
    given = parser.parse_args()
    print(
        f"| Data | Splits | {' | '.join(given.methods)} |\n|---|---|{'---|' * len(given.methods)}"
    )
    means = {}

    def show(title, count, row):
        print(f"| {title} | {count} | {' | '.join(f'{mean:.3f}' for mean in row)} |", flush=True)

    # A forked process would inherit JAX's threads in a broken state.
    with ProcessPoolExecutor(given.jobs, multiprocessing.get_context("spawn")) as pool:
        for name in given.sets:
            # The file of image repeats its first split as the tenth.
            splits = range(min(given.splits, 9 if name == "image" else 10))
            jobs = [
                [pool.submit(error, given.data, given.cache, name, method, k) for k in splits]
                for method in given.methods
            ]
            means[name] = [np.mean([job.result() for job in each]) for each in jobs]
            show(name, len(splits), means[name])
    if set(RAETSCH) <= set(means):
        show("Mean of Rätsch's eight", "", np.mean([means[name] for name in RAETSCH], axis=0))


if __name__ == "__main__":
    main()
