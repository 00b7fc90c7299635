"""Time of the first search of a process. Compilation is counted, and imports are not.

python benchmarks/tune.py --data FOLDER [--sets phoneme,letter26:3000] [--methods jaxkern,grid]

A set may have a limit on its rows. `cached` is jaxkern with its compilation cache filled,
and `optuna` runs on oneDAL. A regression's target is standardised.
"""

import itertools
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import datasets
import numpy as np
from quality import GRIDS
from timing import describe_machine, geometric_mean

SUITES = {
    "small": "pima,german,vehicle,crx,contraceptive",
    "large": "spambase,phoneme,ring,page-blocks,letter26:3000",
    "regression": "airfoil,concrete",
}


def jaxkern(regression, folder):
    import jaxkern as jk

    return jk.GradientSearchCV(jk.SVR() if regression else jk.SVC()).fit


def cached(regression, folder):
    import jaxkern as jk

    jk.enable_cache(folder / "cache")
    return jaxkern(regression, folder)


def grid(regression, folder):
    from sklearn.model_selection import GridSearchCV
    from sklearn.svm import SVC, SVR

    points = {name: 2.0 ** np.array(powers) for name, powers in GRIDS[regression].items()}
    return GridSearchCV(SVR() if regression else SVC(), points, cv=5, n_jobs=2).fit


def optuna(regression, folder):
    import optuna
    from sklearn.model_selection import cross_val_score
    from sklearnex.svm import SVC, SVR

    kind, ranges = SVR if regression else SVC, GRIDS[regression].items()
    optuna.logging.set_verbosity(optuna.logging.ERROR)

    def fit(X, y):
        def score(trial):
            point = {
                n: trial.suggest_float(n, 2.0 ** p[0], 2.0 ** p[-1], log=True) for n, p in ranges
            }
            return cross_val_score(kind(**point), X, y, cv=5).mean()

        sampler = optuna.samplers.TPESampler(seed=0)
        study = optuna.create_study(direction="maximize", sampler=sampler)
        study.optimize(score, n_trials=30)
        return kind(**study.best_params).fit(X, y)

    return fit


METHODS = {method.__name__: method for method in (jaxkern, cached, grid, optuna)}


def in_this_process(method, folder):
    X, y, X_test, y_test = np.load(folder / "data.npz").values()
    fit, start = METHODS[method](y.dtype.kind == "f", folder), time.perf_counter()
    model = fit(X, y)
    seconds = time.perf_counter() - start
    print(json.dumps([seconds, model.score(X_test, y_test), len(getattr(model, "history_", ()))]))


def in_fresh_process(method, folder, cap):
    """Seconds, test accuracy or R², and evaluations, or None after `cap` seconds."""
    command = [sys.executable, __file__, "--child", method, folder]
    child = subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True)
    try:
        return json.loads(child.communicate(timeout=cap)[0])
    except subprocess.TimeoutExpired:
        return None
    finally:
        if child.poll() is None:
            os.killpg(child.pid, signal.SIGKILL)


def measure(data, case, seed, methods, cap):
    """Each method's result on one split of one set."""
    name, *rows = case.split(":")
    X, y, X_test, y_test = datasets.load(data, name, *map(int, rows), seed=seed)
    if name in SUITES["regression"].split(","):
        targets = [(side - y.mean()) / y.std() for side in (y, y_test)]
    else:
        targets = [np.searchsorted(np.unique(y), side) for side in (y, y_test)]
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        np.savez(Path(folder, "data.npz"), X, targets[0], X_test, targets[1])
        for method in methods:
            for _ in range(1 + (method == "cached")):
                results[method] = found = in_fresh_process(method, folder, cap)
            text = f"> {cap:g} s"
            if found:
                text = f"{found[0]:.2f} s, {found[1]:.2%}" + f", {found[2]} steps" * bool(found[2])
            print(f"{name} ({len(X)} rows), {method}: {text}", flush=True)
    return results


def main():
    # Leaving by an exception stops the child, which would otherwise disturb later timings.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    parser = datasets.arguments(__doc__)
    parser.add_argument("--sets", nargs="+", default=SUITES.values(), help="each list gets a mean")
    parser.add_argument("--methods", default="jaxkern,grid", help=", ".join(METHODS))
    parser.add_argument("--cap", type=float, default=900, help="seconds that a method may take")
    parser.add_argument("--splits", type=int, default=1, help="random splits of each set")
    arguments = parser.parse_args()
    print(describe_machine())
    for suite in arguments.sets:
        methods = arguments.methods.split(",")
        cases = itertools.product(suite.split(","), range(arguments.splits))
        rows = [measure(arguments.data, *case, methods, arguments.cap) for case in cases]
        if pairs := [(r["jaxkern"], r["grid"]) for r in rows if r.get("jaxkern") and r.get("grid")]:
            ratios = [theirs[0] / ours[0] for ours, theirs in pairs]
            lead = np.mean([ours[1] - theirs[1] for ours, theirs in pairs])
            print(
                f"{geometric_mean(ratios):.1f} times as fast as the grid, {min(ratios):.1f} at "
                f"worst, and {100 * lead:+.2f} points on the test rows"
            )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        in_this_process(sys.argv[2], Path(sys.argv[3]))
    else:
        main()
