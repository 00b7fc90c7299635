"""The Gaussian processes whose time is linear in the rows. Each kernel is a Matérn 3/2 with a
length per feature, learned by the evidence. Error is the RMSE for numbers, and 1 − AUC for classes.

- `exact`: the local fit beside the exact one, with one kernel, on 10,000 rows.
- `vecchia`: learning and predicting beside GPBoost's Vecchia model (`pip install gpboost`).
- `million`: learning and fitting on generated rows of 20 columns.

A timed run has its own process, and counts compilation but not imports.
"""

import resource
import sys
import time

import datasets
import numpy as np
from scipy.stats import norm
from sklearn.metrics import roc_auc_score
from timing import describe_machine, in_own_process

TABLES = "physiochemical_protein houses diamonds bank-marketing jm1 heloc"


def is_numeric(y):
    return y.dtype.kind == "f"


def error(y, values):
    return np.sqrt(np.mean((y - values) ** 2)) if is_numeric(y) else 1 - roc_auc_score(y, values)


def search_for(y):
    import jaxkern as jk

    kind = jk.KernelRidge if is_numeric(y) else jk.KernelLogistic
    return jk.GradientSearchCV(kind(kernel=jk.Matern(nu=1.5, per_feature=True)), loss="evidence")


def values_of(model, y):
    return model.predict if is_numeric(y) else model.decision_function


def ours(y):
    search = search_for(y)
    return lambda X, new: values_of(search.fit(X, y), y)(new)


def vecchia(y):
    import gpboost

    def run(X, new):
        model = gpboost.GPModel(
            gp_coords=X,
            cov_function="matern_ard",
            cov_fct_shape=1.5,
            gp_approx="vecchia",
            likelihood="gaussian" if is_numeric(y) else "bernoulli_logit",
        )
        model.fit(y=y, X=np.ones(len(y)))
        return model.predict(gp_coords_pred=new, X_pred=np.ones(len(new)))["mu"]

    return run


def generated(n_rows, classes, smooth=False):
    """A function of six columns, or a `smooth` one of all twenty, with noise."""
    random = np.random.default_rng(0)
    directions, X = random.normal(size=(20, 30)) / 4, random.normal(size=(n_rows + 10_000, 20))
    if smooth:
        y = np.sin(X @ directions + np.arange(30)).sum(axis=1) / 4
    else:
        y = np.sin(2 * X[:, 0] * X[:, 1]) + np.abs(X[:, 2]) + np.tanh(X[:, 3] + X[:, 4]) * X[:, 5]
    y += 0.3 * random.normal(size=len(y)) - y.mean()
    y = y > 0 if classes else y
    return X[:n_rows], y[:n_rows], X[n_rows:], y[n_rows:]


def measure(method, load, *arguments):
    """The seconds, the peak gigabytes and the error."""
    X, y, X_test, y_test = load(*arguments)
    run, began = method(y), time.perf_counter()
    values = run(X, X_test)
    seconds, peak = time.perf_counter() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return seconds, peak * (1 if sys.platform == "darwin" else 1024) / 1e9, error(y_test, values)


def beside_exact(given):
    import jax

    from jaxkern.machines.local.fit import Layout
    from jaxkern.operators.tiled import Tiled

    splits = {name: datasets.tabarena(given.data, name) for name in TABLES.split()}
    splits["magic"] = datasets.load(given.data, "magic")
    splits["letter"] = datasets.load(given.data, "letter")
    splits |= {"six columns": generated(10_000, False), "smooth": generated(10_000, False, True)}
    for name, (X, y, X_test, y_test) in splits.items():
        rows = np.random.default_rng(0).permutation(len(y))[:10_000]
        X, y, X_test, y_test = X[rows], y[rows], X_test[:10_000], y_test[:10_000]
        search = search_for(y).set_params(refit=False).fit(X, y)
        model, results = search.estimator.set_params(**search.best_params_), []
        for solver in ("exact", "local"):
            began = time.perf_counter()
            model.set_params(solver=solver).fit(X, y)
            seconds = time.perf_counter() - began
            values, deviations = values_of(model, y)(X_test, return_std=True)
            text = f"{solver} {seconds:4.1f} s, deviation {deviations.mean():.3f}"
            if is_numeric(y):
                reach = norm.ppf(0.95) * np.sqrt(deviations**2 + model.noise_variance_)
                text += f", covers {np.mean(np.abs(values - y_test) < reach):.1%}"
            results.append((error(y_test, values), text))
        with jax.enable_x64(True):
            machine = model._machine()
            precisions = np.full(len(y), machine.amplitude / machine.noise)
            gain = Layout.of(Tiled(model.kernel_, X), precisions, None).halo_gain
        print(f"{name}, {len(y)} rows, gain from the outer halo {gain:.2%}")
        (exact, first), (local, second) = results
        print(f"  error {exact:.4f}, {local / exact - 1:+.2%}; {first}; {second}")


def some_rows(folder, name, count):
    X, y, X_test, y_test = datasets.tabarena(folder, name)
    rows = np.sort(np.random.default_rng(0).permutation(len(y))[:count])
    return X[rows], y[rows], X_test, y_test


def beside_vecchia(given):
    for name in given.tables or ("physiochemical_protein", "bank-marketing"):
        arguments = some_rows, given.data, name, given.rows
        seconds, _, own = in_own_process(given.cap, measure, ours, *arguments)
        text = f"not finished after {given.cap:g} s, or {given.cap / seconds:.0f} times ours"
        if found := in_own_process(given.cap, measure, vecchia, *arguments):
            text = f"{found[0]:.0f} s, or {found[0] / seconds:.1f} times ours, error {found[2]:.4f}"
        print(f"{name}: {seconds:.1f} s, error {own:.4f}. GPBoost: {text}")


def on_a_million(given):
    for classes in (False, True):
        for n_rows in (100_000, 1_000_000):
            found = in_own_process(given.cap, measure, ours, generated, n_rows, classes)
            text = "{:.1f} s, {:.2f} GB, error {:.4f}".format(*found) if found else "not finished"
            print(f"{n_rows:,} rows, {'classes' if classes else 'numbers'}: {text}")


if __name__ == "__main__":
    parts = {"exact": beside_exact, "vecchia": beside_vecchia, "million": on_a_million}
    parser = datasets.arguments(__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--cap", type=float, default=300, help="seconds that a process may take")
    parser.add_argument("--tables", nargs="+", help="for vecchia: others than the two")
    parser.add_argument("--rows", type=int, help="for vecchia: the most training rows")
    given = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    print(describe_machine())
    parts[given.part](given)
