"""The work around a plain fit. Each part is a function here, whose docstring says what it times.

python benchmarks/workloads.py --data FOLDER [--parts first,small,pure,solvers,widths,predict,...]
"""

import itertools
import re
import resource
import time
from functools import partial
from pathlib import Path

import datasets
import numpy as np
from timing import best_time, describe_machine, in_own_process


def _first_fit(folder):
    import jaxkern as jk

    (X, y, X_test, _), model = datasets.load(folder, "pima"), jk.SVC()
    return best_time(lambda: model.fit(X, y).predict(X_test), budget=0)[0]


def first(folder):
    """The first fit and prediction of a process on pima, with compilation and without imports."""
    times = [in_own_process(None, _first_fit, folder) for _ in range(5)]
    print(f"first fit and prediction: {np.median(times):.2f} s, the median of five processes")


def small(folder):
    """Fit and predict on small tables with many classes, many columns or a costly kernel."""
    import jax.numpy as jnp
    from sklearn.datasets import load_digits
    from sklearn.metrics.pairwise import chi2_kernel, euclidean_distances
    from sklearn.svm import SVC

    import jaxkern as jk

    random = np.random.default_rng(0)

    def blobs(count):
        y = np.arange(20 * count) % count
        return 1.5 * random.normal(size=(count, 10))[y] + random.normal(size=(len(y), 10)), y

    pixels, digits = (part[:700] for part in load_digits(return_X_y=True))
    own = jk.Function(lambda width, x, z: 1 / (1 + jnp.sum((x - z) ** 2) / width), 10.0)

    def cauchy(X, Z):
        return 1 / (1 + euclidean_distances(X, Z, squared=True) / 10)

    for title, (X, y), ours, theirs in [
        ("20 classes", blobs(20), "rbf", "rbf"),
        ("100 classes", blobs(100), "rbf", "rbf"),
        ("50 × 20,000", (random.normal(size=(50, 20_000)), np.arange(50) % 2), "rbf", "rbf"),
        ("chi-squared", (pixels / 160, digits), "chi2", chi2_kernel),
        ("Function", (pixels / 16, digits), own, cauchy),
    ]:
        gamma = 1.0 if ours == "chi2" else "scale"
        models = jk.SVC(kernel=ours, gamma=gamma), SVC(kernel=theirs)
        models[0].fit(X, y).predict(X)
        (a, found), (b, expected) = (
            best_time(lambda m=m, X=X, y=y: m.fit(X, y).predict(X), 3) for m in models
        )
        print(
            f"{title}: jaxkern {a:.4f} s, LIBSVM {b:.4f} s, {np.mean(found == expected):.1%} alike"
        )


def pure(folder):
    """`jit(fit_svc)`, in JAX's default float32, beside the estimator."""
    import jax

    import jaxkern as jk

    fit = jax.jit(jk.fit_svc)
    for name, C in itertools.product(("spambase", "phoneme", "magic"), (1.0, 100.0)):
        X, y, *_ = datasets.load(folder, name)
        given = jk.RBF(1 / X.shape[1]), X, np.where(y == y[0], 1.0, -1.0), C
        works = (
            partial(lambda *a: jax.block_until_ready(fit(*a)), *given),
            partial(jk.SVC(C=C).fit, X, y),
        )
        (a, model), (b, _) = (work() and best_time(work, 3) for work in works)
        status = jk.Status(int(model.status)).name
        print(f"{name}, C = {C:g}: pure {a:.3f} s ({status}), estimator {b:.3f} s", flush=True)


def solvers(folder):
    """A fit by default, by projected gradient alone, without shrinking, and without a cache."""
    import jaxkern as jk

    variants = [{}, {"solver": "projected_gradient"}, {"shrinking": False}, {"cache_size": 0}]
    for name, C, kernel in [
        ("vehicle", 100, "rbf"),
        ("spambase", 1, "rbf"),
        ("phoneme", 100, "rbf"),
        ("magic", 100, "rbf"),
        ("spambase", 100, "laplacian"),
    ]:
        X, y, *_ = datasets.load(folder, name)
        works = (partial(jk.SVC(C=C, kernel=kernel, **each).fit, X, y) for each in variants)
        times = [f"{work() and best_time(work)[0]:.3g}" for work in works]
        print(f"{name}, C = {C}, {kernel}: {', '.join(times)} s", flush=True)


def widths(folder):
    """Memory and memory maps, on Linux, while 500 tables of different widths are fitted."""
    in_own_process(None, _widths)


def _widths():
    import jaxkern as jk

    X, seen = np.random.default_rng(0).normal(size=(100, 500)), []
    for width in range(1, 501):
        jk.SVC(kernel=jk.Gaussian()).fit(X[:, :width], X[:, 0] > 0).predict(X[:, :width])
        maps, pages = (Path("/proc/self", name).read_text() for name in ("maps", "statm"))
        seen.append([maps.count("\n"), int(pages.split()[1]) * resource.getpagesize() / 1e6])
        if width % 100 == 0:
            print(
                "to {}: at most {:.0f} maps, {:.0f} MB".format(width, *np.max(seen[-100:], 0)),
                flush=True,
            )


def predict(folder):
    """100,000 rows through a model that each library fitted at C = 1."""
    from sklearn.svm import SVC
    from sklearnex.svm import SVC as OneDAL

    import jaxkern as jk

    for name in ("phoneme", "spambase", "magic"):
        X, y, X_test, _ = datasets.load(folder, name)
        rows = X_test[np.random.default_rng(0).integers(len(X_test), size=100_000)]
        models = [kind().fit(X, y) for kind in (jk.SVC, SVC, OneDAL)]
        models[0].predict(rows[:10_000])
        ours, libsvm, dal = (best_time(lambda m=m, Z=rows: m.predict(Z))[0] for m in models)
        print(f"predict {name}: jaxkern {ours:.3f} s, LIBSVM {libsvm:.2f} s, oneDAL {dal:.3f} s")


def kernels(folder):
    """Kernels that scikit-learn needs a NumPy callable for, on 10,000 rows of magic."""
    import jax.numpy as jnp
    from sklearn.metrics.pairwise import euclidean_distances, rbf_kernel
    from sklearn.svm import SVC

    import jaxkern as jk

    def three(X, Z):
        product = X @ Z.T
        return rbf_kernel(X, Z, gamma=0.1) + 0.1 * product + (0.1 * product + 1) ** 2

    def cauchy(X, Z):
        return 1 / (1 + euclidean_distances(X, Z, squared=True) / 10)

    X, y, X_test, _ = datasets.load(folder, "magic", rows=10_000)
    own = jk.Function(lambda width, x, z: 1 / (1 + jnp.sum((x - z) ** 2) / width), 10.0)
    for title, kernel, function in [
        ("sum of three", jk.RBF(0.1) + 0.1 * jk.Linear() + jk.Polynomial(2, 0.1), three),
        ("Function", own, cauchy),
    ]:
        jk.SVC(kernel=kernel).fit(X, y)
        ours, model = best_time(lambda k=kernel: jk.SVC(kernel=k).fit(X, y))
        theirs, peer = best_time(lambda k=function: SVC(kernel=k).fit(X, y))
        apart = np.abs(model.decision_function(X_test) - peer.decision_function(X_test)).max()
        print(f"{title}: jaxkern {ours:.2f} s, callable {theirs:.2f} s, values within {apart:.0e}")


def lengths(folder):
    """The 5-fold loss and its gradient on 3,000 rows of 100 features, with 1 and 100 lengths."""
    import jax

    import jaxkern as jk

    random = np.random.default_rng(0)
    X = random.normal(size=(3000, 100))
    y = np.sign(X[:, :5].sum(axis=1) + random.normal(size=len(X)))
    folds = jk.folds(y)
    both = jax.jit(jax.value_and_grad(lambda k: jk.cv_loss(partial(jk.fit_svc, k), X, y, folds)))
    for sigma in (10.0, np.full(100, 10.0)):
        work = lambda sigma=sigma: jax.block_until_ready(both(jk.Gaussian(sigma)))  # noqa: E731
        work()
        print(f"loss and gradient, {np.size(sigma)} lengths: {best_time(work, 5)[0]:.2f} s")


def limit(folder):
    """A fit in passes over its n × (support vectors) entries, and a pass in the machine's rates."""
    import jax

    import jaxkern as jk
    from jaxkern.operators.tiled import Tiled

    def seconds(function, *arguments):
        compiled, arguments = jax.jit(function), jax.device_put(arguments)
        jax.block_until_ready(compiled(*arguments))
        return best_time(lambda: jax.block_until_ready(compiled(*arguments)))[0]

    square = np.ones((2048, 2048), np.float32)
    flops = 2 * 2048**3 / seconds(lambda A: A @ A, square)
    exps = square.size / seconds(lambda A: jax.numpy.exp(A).sum(axis=1), square)
    print(f"float32: {flops / 1e9:.0f} GFLOP/s in products, {exps / 1e9:.1f} G exp/s")
    for name in ("magic", "shirts"):
        X, y, *_ = datasets.load(folder, name)
        matrix, used = Tiled(jk.RBF(1 / X.shape[1]), X), np.arange(len(X))[None] < 256
        with jax.enable_x64(True):
            block = best_time(lambda m=matrix, v=used: m.times(1.0 * v, v, exact=False))[0]
        per_entry, ideal = block / (256 * len(X)), 2 * X.shape[1] / flops + 1 / exps
        print(f"{name}: a pass takes {per_entry / ideal:.1f} times its products and exps")
        for C in (1, 100):
            jk.SVC(C=C).fit(X, y)
            fit, model = best_time(lambda C=C, X=X, y=y: jk.SVC(C=C).fit(X, y))
            print(f"  C = {C}: {fit / (per_entry * len(X) * len(model.support_)):.1f} passes")


def _peak(n_rows, task):
    import jaxkern as jk

    random = np.random.default_rng(0)
    X = random.normal(size=(n_rows, 10))
    y = np.sum(X[:, :3] ** 2, axis=1) + 0.2 * random.normal(size=n_rows) > 2.37
    start = time.perf_counter()
    sizes = []

    def enough(step):
        sizes.append(step["rows"])
        return sizes.count(n_rows) == 2

    model = jk.GradientSearchCV(jk.SVC(), callback=enough) if task == "tune" else jk.SVC()
    model.fit(X, y).predict(X)
    # Unlike getrusage, Linux's own record does not count the parent's peak.
    peak = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]
    return time.perf_counter() - start, int(peak) / 1e6


def memory(folder):
    """Peak memory of a process that fits, or tunes for two steps on all rows, and predicts."""
    for n_rows, task in [(25_000, "fit"), (100_000, "fit"), (100_000, "tune")]:
        seconds, peak = in_own_process(None, _peak, n_rows, task)
        print(f"{task} and predict on {n_rows} rows: {peak:.2f} GB, {seconds:.0f} s", flush=True)


def fashion(folder):
    """All ten classes of Fashion-MNIST at C = 10, compilation included."""
    from sklearn.svm import SVC

    import jaxkern as jk

    X, y, X_test, y_test = datasets.load(folder, "fashion")
    for title, model in [("jaxkern", jk.SVC(C=10)), ("LIBSVM", SVC(C=10))]:
        seconds, _ = best_time(lambda model=model: model.fit(X, y), budget=0)
        accuracy = model.score(X_test[:2000], y_test[:2000])
        print(f"{title}: {seconds:.1f} s, {accuracy:.2%} of the first 2,000 test rows", flush=True)


if __name__ == "__main__":
    every = first, small, pure, solvers, widths, predict, kernels, lengths, limit, memory, fashion
    parts = {part.__name__: part for part in every}
    parser = datasets.arguments(__doc__)
    parser.add_argument("--parts", default=",".join(parts))
    arguments = parser.parse_args()
    print(describe_machine())
    for name in arguments.parts.split(","):
        parts[name](arguments.data)
