"""Time from a fresh process to a tuned model, imports and compilation included.

python benchmarks/tune.py --data FOLDER [--sets phoneme,pima] [--methods jaxkern,cached,grid,optuna]

`--quick` leaves out the grid and Optuna. `cached` is jaxkern with its compilation cache filled.
"""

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
from timing import describe_machine


def jaxkern(X, y, folder):
    import jaxkern as jk

    return jk.GradientSearchCV(jk.SVC()).fit(X, y)


def cached(X, y, folder):
    import jaxkern as jk

    jk.enable_cache(folder / "cache")
    return jaxkern(X, y, folder)


def grid(X, y, folder):
    from sklearn.model_selection import GridSearchCV
    from sklearn.svm import SVC

    guide = {"C": 2.0 ** np.arange(-5, 16, 2), "gamma": 2.0 ** np.arange(-15, 4, 2)}
    return GridSearchCV(SVC(), guide, cv=5, n_jobs=2).fit(X, y)


def optuna(X, y, folder):
    import optuna
    from sklearn.model_selection import cross_val_score
    from sklearnex.svm import SVC

    def accuracy(trial):
        C = trial.suggest_float("C", 2**-5, 2**15, log=True)
        gamma = trial.suggest_float("gamma", 2**-15, 2**3, log=True)
        return cross_val_score(SVC(C=C, gamma=gamma), X, y, cv=5).mean()

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=0))
    study.optimize(accuracy, n_trials=30)
    return SVC(**study.best_params).fit(X, y)


METHODS = {method.__name__: method for method in (jaxkern, cached, grid, optuna)}


def in_this_process(method, folder):
    X, y, X_test, y_test = np.load(folder / "data.npz").values()
    model = METHODS[method](X, y, folder)
    done = time.time()
    print(json.dumps([done, model.score(X_test, y_test), len(getattr(model, "history_", ()))]))


def in_fresh_process(method, folder, cap):
    """Seconds, test accuracy and evaluations, or None after `cap` seconds."""
    start = time.time()
    command = [sys.executable, __file__, "--child", method, folder]
    child = subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True)
    try:
        done, *rest = json.loads(child.communicate(timeout=cap)[0])
    except subprocess.TimeoutExpired:
        return None
    finally:
        if child.poll() is None:
            os.killpg(child.pid, signal.SIGKILL)
    return done - start, *rest


def main():
    # Leaving by an exception stops the child, which would otherwise disturb later timings.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    parser = datasets.arguments(__doc__)
    parser.add_argument("--sets", default="spambase,phoneme,ring,banana,magic,pima,german,vehicle")
    parser.add_argument("--methods", default=",".join(METHODS))
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--cap", type=float, default=900, help="seconds that a method may take")
    arguments = parser.parse_args()
    print(describe_machine())
    for name in arguments.sets.split(","):
        with tempfile.TemporaryDirectory() as folder:
            X, y, X_test, y_test = datasets.load(arguments.data, name)
            classes = np.unique(y)
            labels = [np.searchsorted(classes, side) for side in (y, y_test)]
            np.savez(Path(folder, "data.npz"), X, labels[0], X_test, labels[1])
            for method in (
                ["jaxkern", "cached"] if arguments.quick else arguments.methods.split(",")
            ):
                for _ in range(1 + (method == "cached")):
                    found = in_fresh_process(method, folder, arguments.cap)
                result = f"> {arguments.cap:g} s"
                if found:
                    result = f"{found[0]:.1f} s, {found[1]:.2%}"
                    result += f", {found[2]} evaluations" * bool(found[2])
                print(f"{name} ({len(X)} rows), {method}: {result}", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        in_this_process(sys.argv[2], Path(sys.argv[3]))
    else:
        main()
