"""Fits on a GPU, beside our CPU path and LIBSVM on the same host, and the device's own rate.

python benchmarks/gpu.py --data FOLDER [--cases magic:100,fashion:10] [--tables churn] [--cap 60]
"""

import time

import datasets
import jax
import numpy as np
import tabarena
from auto import ours
from timing import Worker, best_time, describe_machine

CASES = "magic:1,magic:100,a9a:1,shirts:100,rings:1,fashion:10"
TABLES = "credit-g,splice,wine_quality,bank-marketing,physiochemical_protein"


def load(folder, name):
    """`rings` is synthetic: 200,000 rows of 20 features, labelled by the first five's norm."""
    if name != "rings":
        return datasets.load(folder, name)
    random = np.random.default_rng(0)
    X = random.normal(size=(210_000, 20))
    y = np.sum(X[:, :5] ** 2, axis=1) + random.normal(size=len(X)) > 4.35
    return datasets.Split(X[:200_000], y[:200_000], X[200_000:], y[200_000:])


def on_cpu():
    jax.config.update("jax_platforms", "cpu")


def time_fit(library, folder, name, C):
    """Seconds for the first fit and for a compiled one, and the accuracy on 2,000 test rows."""
    if library == "jaxkern":
        from jaxkern import SVC
    else:
        from sklearn.svm import SVC
    X, y, X_test, y_test = load(folder, name)
    start = time.perf_counter()
    model = SVC(C=C).fit(X, y)
    first = again = time.perf_counter() - start
    if library == "jaxkern":
        again, model = best_time(lambda: SVC(C=C).fit(X, y))
        assert model.fit_status_ == 0
    return first, again, model.score(X_test[:2000], y_test[:2000])


def time_automatic_fit(folder, name):
    """The same for an automatic estimator, with its error over TabArena's for CatBoost."""
    about = datasets.tabarena_index(folder).loc[name]
    split = datasets.tabarena_frames(folder, name)
    found = tabarena.fitted(ours, split, about.task != "regression", repeats=2)
    return found["first"], found["seconds"], found["error"] / about.catboost


def product_rates():
    product = jax.jit(lambda A: jax.numpy.matmul(A, A, precision="highest"))
    with jax.enable_x64(True):
        for dtype in ("float32", "float64"):
            A = jax.numpy.ones((8192, 8192), dtype)
            product(A).block_until_ready()
            seconds, _ = best_time(lambda A=A: product(A).block_until_ready())
            print(f"{dtype} products at full precision: {2 * 8192**3 / seconds / 1e12:.1f} TFLOP/s")


def main():
    parser = datasets.arguments(__doc__)
    parser.add_argument("--cases", default=CASES, help="pairs of data set and C")
    parser.add_argument("--tables", default=TABLES, help="TabArena's, for the automatic estimators")
    parser.add_argument("--cap", type=float, default=60, help="seconds per baseline, or 0 for none")
    arguments = parser.parse_args()
    if jax.default_backend() != "gpu":
        raise SystemExit("JAX finds no GPU. Install the `cuda` extra.")
    print(f"{jax.devices()[0].device_kind}, {describe_machine()}")
    product_rates()
    worker, cap = Worker(on_cpu), arguments.cap

    def report(title, results, quality):
        cells = [f"{r[1]:.3g} s ({r[2]:{quality}})" if r else f"> {cap:g} s" for r in results]
        print(f"| {title} | {results[0][0]:.3g} s | {' | '.join(cells)} |", flush=True)

    print("| Data | C | GPU, first fit | GPU | CPU | LIBSVM |")
    for case in filter(None, arguments.cases.split(",")):
        name, C = case.split(":")
        task = (arguments.data, name, float(C))
        results = [time_fit("jaxkern", *task)]
        for library in ("jaxkern", "LIBSVM") if cap else ():
            results.append(worker.run(cap, time_fit, library, *task))
        report(f"{name} | {C}", results, ".2%")
    print("| Table | GPU, first fit | GPU | CPU |")
    for name in filter(None, arguments.tables.split(",")):
        results = [time_automatic_fit(arguments.data, name)]
        if cap:
            results.append(worker.run(cap, time_automatic_fit, arguments.data, name))
        report(name, results, ".3f")
    worker.close()


if __name__ == "__main__":
    main()
