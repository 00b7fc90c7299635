"""Our decision values beside LIBSVM's on real data, and the LIBSVM guide's case svmguide1.

    python benchmarks/exact.py --data FOLDER [--rows 1000] [--part machines kernels guide]

The reference is LIBSVM, through scikit-learn, at a tolerance of 1e-6. A kernel that it lacks is
computed with NumPy and SciPy and given to it precomputed. Each line has the largest difference from
the reference on the test rows: ours at 1e-6, ours at the default of 1e-3, and LIBSVM's own at 1e-3.
LIBSVM stores kernel values in float32, which at large C limits the reference itself, so the last
two columns have each solution's violation of the optimality conditions at 1e-6, in float64.
"""

import datasets
import numpy as np
from scipy.spatial.distance import cdist
from sklearn import decomposition, kernel_ridge, svm

import jaxkern as jk

TIGHT, DEFAULT = 1e-6, 1e-3
MACHINES = [
    ("SVC", "phoneme", {}),
    ("SVC", "phoneme", {"C": 1e3}),
    ("SVC", "vehicle", {"C": 10, "decision_function_shape": "ovo"}),
    ("NuSVC", "phoneme", {}),
    ("NuSVC", "vehicle", {"decision_function_shape": "ovo"}),
    ("SVR", "airfoil", {}),
    ("SVR", "airfoil", {"C": 1e3}),
    ("NuSVR", "airfoil", {"C": 10}),
    ("OneClassSVM", "phoneme", {"nu": 0.1}),
]


def cauchy(params, x, z):
    return 1 / (1 + ((x - z) ** 2).sum() / params["width"])


def gaussian(A, B):
    return np.exp(-cdist(A, B, "sqeuclidean") / 2)


# Each kernel, with the same formula written without jaxkern.
KERNELS = {
    "Linear": (jk.Linear(), lambda A, B: A @ B.T),
    "Polynomial": (jk.Polynomial(3, 0.2, 1.0), lambda A, B: (0.2 * A @ B.T + 1) ** 3),
    "Gaussian": (jk.Gaussian(1.0), gaussian),
    "RBF": (jk.RBF(0.2), lambda A, B: np.exp(-0.2 * cdist(A, B, "sqeuclidean"))),
    "Laplace": (jk.Laplace(2.0), lambda A, B: np.exp(-cdist(A, B) / 2)),
    "a length per feature": (
        jk.Gaussian(np.arange(1.0, 6) / 2),
        lambda A, B: gaussian(2 * A / np.arange(1, 6), 2 * B / np.arange(1, 6)),
    ),
    "Function": (
        jk.Function(cauchy, {"width": 2.0}),
        lambda A, B: 1 / (1 + cdist(A, B, "sqeuclidean") / 2),
    ),
    "sum, weight, Constant": (
        2 * jk.Gaussian(1.0) + jk.Linear() + jk.Constant(1.0),
        lambda A, B: 2 * gaussian(A, B) + A @ B.T + 1,
    ),
    "product, columns": (
        jk.Gaussian(1.0).on([0, 1, 2]) * jk.Laplace(1.0).on([3, 4]),
        lambda A, B: gaussian(A[:, :3], B[:, :3]) * np.exp(-cdist(A[:, 3:], B[:, 3:])),
    ),
}


def values(model, X):
    return getattr(model, "decision_function", model.predict)(X)


def violation(model, K, y):
    """LIBSVM's stopping measure for a two-class SVC, from its attributes."""
    coef, y = np.zeros(len(y)), np.where(y == model.classes_[1], 1.0, -1.0)
    coef[model.support_] = model.dual_coef_[0]
    pull = y - K @ coef
    return max(0, pull[coef < model.C * (y > 0)].max() - pull[coef > -model.C * (y < 0)].min())


def report(title, *figures):
    print(f"{title:58}" + "".join(f"{figure:12.1e}" for figure in figures), flush=True)


def differences(ours, X_test, theirs, their_test):
    reference = values(theirs[0], their_test)
    found = [*(values(model, X_test) for model in ours), values(theirs[1], their_test)]
    return [np.abs(each - reference).max() for each in found]


def machines(folder, rows):
    for name, data, arguments in MACHINES:
        X, y, X_test, _ = datasets.load(folder, data, rows)
        ours, theirs = (
            [getattr(library, name)(tol=tol, **arguments).fit(X, y) for tol in (TIGHT, DEFAULT)]
            for library in (jk, svm)
        )
        shown = {key: value for key, value in arguments.items() if key in ("C", "nu")}
        report(f"{name} {shown or ''} on {data}", *differences(ours, X_test, theirs, X_test))
    X, y, X_test, _ = datasets.load(folder, "airfoil", rows)
    ridge = [
        m.KernelRidge(0.01, kernel="rbf").fit(X, y).predict(X_test) for m in (jk, kernel_ridge)
    ]
    report("KernelRidge on airfoil, against scikit-learn", np.ptp(ridge, axis=0).max())
    pca = [m.KernelPCA(5, kernel="rbf").fit(X).transform(X_test) for m in (jk, decomposition)]
    report("KernelPCA on airfoil, against scikit-learn", np.ptp(pca, axis=0).max())


def kernels(folder, rows):
    X, y, X_test, _ = datasets.load(folder, "phoneme", rows)
    for name, (kernel, formula) in KERNELS.items():
        K = formula(X, X)
        for C in (1, 1000):
            ours = [jk.SVC(kernel=kernel, C=C, tol=tol).fit(X, y) for tol in (TIGHT, DEFAULT)]
            theirs = [svm.SVC(kernel="precomputed", C=C, tol=t).fit(K, y) for t in (TIGHT, DEFAULT)]
            figures = differences(ours, X_test, theirs, formula(X_test, X))
            violations = [violation(models[0], K, y) for models in (ours, theirs)]
            report(f"SVC on phoneme, C={C}, {name}", *figures, *violations)


def guide(folder, rows):
    X, y, X_test, y_test = datasets.load(folder, "svmguide1")
    print("svmguide1, C=1, gamma=0.25, where the guide has 96.15 %:")
    for title, library in [("ours", jk), ("LIBSVM", svm)]:
        for tol in (DEFAULT, TIGHT):
            model = library.SVC(C=1, gamma=0.25, tol=tol).fit(X, y)
            score, found = 100 * model.score(X_test, y_test), model.decision_function(X_test)
            closest = found[np.abs(found).argmin()]
            print(f"  {title} at {tol:g}: {score:.3f} %, closest test row at {closest:.1e}")
    search = jk.GradientSearchCV(jk.SVC()).fit(X, y)
    tuned = 100 * search.score(X_test, y_test)
    print(f"svmguide1, tuned: {tuned:.3f} % (the guide's grid has 96.875 %), {search.best_params_}")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (machines, kernels, guide)}
    parser = datasets.arguments("Decision values beside LIBSVM's.")
    parser.add_argument("--rows", type=int, default=1000, help="the most training rows")
    parser.add_argument("--part", nargs="+", choices=parts, default=list(parts))
    options = parser.parse_args()
    columns = ["ours 1e-6", "ours 1e-3", "LIBSVM 1e-3", "KKT ours", "KKT LIBSVM"]
    print(" " * 58 + "".join(f"{column:>12}" for column in columns))
    for name in options.part:
        parts[name](options.data, options.rows)
