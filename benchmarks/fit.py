"""Time to fit, once compiled, beside LIBSVM and oneDAL. Every fit of ours is checked in float64.

python benchmarks/fit.py --data FOLDER [--sets magic,casp] [--C 1] [--peers LIBSVM] [--out FILE]
"""

import json
import math
import time
from functools import partial

import datasets
import numpy as np
from sklearn.metrics.pairwise import rbf_kernel
from timing import Worker, best_time, describe_machine, geometric_mean

SETS = "spambase,phoneme,ring,banana,magic,letter,letter26,a9a,shirts,casp"
PEERS = ("LIBSVM", "oneDAL")


def load(folder, name):
    if name != "casp":
        return datasets.load(folder, name)
    X, y, X_test, y_test = datasets.load(folder, name, rows=20_000)
    return datasets.Split(X, (y - y.mean()) / y.std(), X_test, (y_test - y.mean()) / y.std())


def estimator(library, name, C):
    if library == "jaxkern":
        import jaxkern as module
    elif library == "oneDAL":
        from sklearnex import svm as module
    else:
        from sklearn import svm as module
    return (module.SVR if name == "casp" else module.SVC)(C=C)


def warm_up(peers):
    for library in peers:
        estimator(library, "", 1.0).fit(np.arange(8.0).reshape(4, 2), [0, 0, 1, 1])


def time_peer(library, folder, name, C):
    X, y, *_ = load(folder, name)
    return best_time(lambda: estimator(library, name, C).fit(X, y))[0]


def violation(model, X, y):
    """LIBSVM's stopping measure at its worst over the machines, from NumPy's kernel values."""
    gamma, worst = 1 / (X.shape[1] * X.var()), 0.0
    for rows, coef, targets, margin in _machines(model, y):
        centres, weights = X[rows[coef != 0]], coef[coef != 0]
        parts = np.array_split(X[rows], 1 + len(rows) // 1000)
        pull = targets - np.concatenate([rbf_kernel(p, centres, gamma) @ weights for p in parts])
        regression = not hasattr(model, "classes_")
        rises = coef < np.where(regression | (targets > 0), model.C, 0)
        falls = coef > np.where(regression | (targets < 0), -model.C, 0)
        up, down = (
            pull + np.where(coef < 0, 1, -1) * margin,
            pull + np.where(coef > 0, -1, 1) * margin,
        )
        worst = max(worst, up[rises].max() - down[falls].min())
    return worst


def _machines(model, y):
    table = np.zeros((len(model.dual_coef_), len(y)))
    table[:, model.support_] = model.dual_coef_
    if not hasattr(model, "classes_"):
        yield np.arange(len(y)), table[0], y, model.epsilon
        return
    labels, sign = np.searchsorted(model.classes_, y), -1 if len(model.classes_) == 2 else 1
    for first, second in zip(*np.triu_indices(len(model.classes_), 1), strict=True):
        rows = np.flatnonzero((labels == first) | (labels == second))
        is_first = labels[rows] == first
        coef = sign * table[np.where(is_first, second - 1, first), rows]
        yield rows, coef, np.where(is_first, 1.0, -1.0), 0.0


def time_ours(folder, name, C, cap):
    X, y, *_ = load(folder, name)

    def fit():
        return estimator("jaxkern", name, C).fit(X, y)

    start = time.perf_counter()
    model = fit()
    first = ours = time.perf_counter() - start
    # A long fit is not repeated, so its time includes compiling.
    if first < cap / 2:
        ours, model = best_time(fit)
    found = {"first": first, "jaxkern": ours, "violation": violation(model, X, y)}
    return found | {"support": len(model.support_)}


def measure(folder, name, C, worker, cap, peers):
    """A row of times, with None for a fit that was stopped. Ours may take twice the cap."""
    ours = worker.run(2 * cap, time_ours, folder, name, C, cap) or {"first": None, "jaxkern": None}
    row = {"set": name, "C": C, "cap": cap} | ours
    return row | {p: worker.run(cap, time_peer, p, folder, name, C) for p in peers}


def ratio(row, peer):
    """How many times faster we are, or None if that is open. A stopped peer counts as its cap."""
    if row[peer] is None and (row["jaxkern"] or math.inf) > row["cap"]:
        return None
    return (row[peer] or row["cap"]) / (row["jaxkern"] or 2 * row["cap"])


def main():
    parser = datasets.arguments(__doc__)
    parser.add_argument("--sets", default=SETS)
    parser.add_argument("--C", type=float, nargs="+", default=[1, 100, 10_000])
    parser.add_argument("--peers", nargs="+", default=PEERS, choices=PEERS)
    parser.add_argument("--cap", type=float, default=60, help="seconds that a peer may take")
    parser.add_argument("--out", help="a file to append JSON lines to")
    arguments = parser.parse_args()
    print(describe_machine())
    peers = arguments.peers
    print(f"| Data | C | First fit | jaxkern | {' | '.join(peers)} | Violation |")
    worker, rows = Worker(partial(warm_up, peers)), []
    for name in arguments.sets.split(","):
        for C in arguments.C:
            rows.append(row := measure(arguments.data, name, C, worker, arguments.cap, peers))
            times = [row[key] for key in ("first", "jaxkern", *peers)]
            cells = [
                f"{each:.3g}" if each else "stopped" for each in [*times, row.get("violation")]
            ]
            print(f"| {name} | {C:g} | {' | '.join(cells)} |", flush=True)
            if arguments.out:
                with open(arguments.out, "a") as file:
                    print(json.dumps(row), file=file)
    worker.close()
    for peer in peers:
        ratios = [found for row in rows if (found := ratio(row, peer))]
        mean, worst = geometric_mean(ratios), min(ratios)
        print(f"{peer}: {mean:.2f} times faster, {worst:.2f} at worst, in {len(ratios)} cases")


if __name__ == "__main__":
    main()
