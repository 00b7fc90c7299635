"""What each special case earns: the same work with it and without it, and with other optimisers.

    python benchmarks/ablations.py --data FOLDER [--parts narrower,optimizers,units,...]

An error is the share of wrong labels, or the RMSE over the target's standard deviation, in %. A
ratio of errors adds one point to both, and all means of ratios are geometric.
"""

import contextlib
import itertools
import warnings
from functools import partial
from unittest import mock

import datasets
import numpy as np
import optax
import scipy.optimize
from timing import best_time, describe_machine, geometric_mean

import jaxkern as jk
from jaxkern.machines.nystrom.machine import LowRank, LowRankTube
from jaxkern.search import gradient_search as search
from jaxkern.solver.working_set import Growth
from jaxkern.tuning import held_out, stages, tune
from jaxkern.tuning.held_out import HeldOut
from jaxkern.tuning.objective import Objective

CLASSES = "crx contraceptive page-blocks hypothyroid spambase magic phoneme german pima vehicle"
NUMBERS = "insurance compactiv puma32h airfoil concrete casp winequality-red"


class SciPy:
    """SciPy's L-BFGS-B, as the optimiser of a search."""

    def __init__(self, tol):
        self.tol = tol

    def minimize(self, objective, prior, current, curvature=None):
        origin, count, seen = current.point, objective.criterion.count, [current]

        def value(found):
            return (found.measure.nats + prior.penalty(found.point)) / count

        def with_slope(step):
            found = current
            if step.any():
                found = objective.evaluate(origin + step * prior.free, min(seen, key=value))
            if found.failed:
                return value(current) + 1, 0 * step
            seen.append(found)
            slope = objective.gradient(found) + prior.gradient(found.point)
            return value(found), slope * prior.free / count

        bounds, options = [(-8, 8)] * len(origin), {"ftol": self.tol / 10, "gtol": self.tol / 10}
        scipy.optimize.minimize(with_slope, 0 * origin, jac=True, bounds=bounds, options=options)
        return min(seen, key=value)


def tuned(folder, name, seed, rows, patches=(), scale=1.0, optimizer=None, spoil=None, **arguments):
    """The test error, the evaluations and the length of one search.

    `spoil` makes other data of the standardised split, given the table's raw features too.
    """
    X, y = datasets.table(folder, name)
    X = np.where(np.isnan(X), np.nan_to_num(np.nanmedian(X, axis=0)), X)
    data, numeric = datasets.split(X, y, seed, rows), name in NUMBERS.split()
    X, y, X_test, y_test = spoil(data, X) if spoil else data
    model = (jk.SVR if numeric else jk.SVC)(kernel=jk.Gaussian(), **arguments)
    model = jk.GradientSearchCV(model, optimizer=optimizer, n_jobs=1)
    with contextlib.ExitStack() as stack:
        for patch in patches:
            stack.enter_context(mock.patch.object(*patch))
        model.fit(X, scale * y if numeric else y)
    found = model.predict(X_test)
    if numeric:
        error = np.sqrt(np.mean((found / scale - y_test) ** 2)) / np.std(y_test)
    else:
        error = np.mean(found != y_test)
    return 100 * error, model.n_iter_, model.best_params_["kernel__sigma"]


def compare(folder, names, rows, variants, seeds=(1, 2), **shared):
    """Print how each variant differs from the defaults."""
    cases = list(itertools.product(names.split(), seeds))
    ours, *others = (
        np.array([tuned(folder, *case, rows, **shared, **variant) for case in cases])
        for variant in [{}, *variants.values()]
    )
    for title, theirs in zip(variants, others, strict=True):
        ratios = (theirs[:, 0] + 1) / (ours[:, 0] + 1)
        apart = [f"{c[0]} {r:.2f}" for c, r in zip(cases, ratios, strict=True) if abs(r - 1) > 0.03]
        print(
            f"{title}: {geometric_mean(ratios):.3f} of the error ({', '.join(apart)}), "
            f"{theirs[:, 1].mean():.1f} evaluations against {ours[:, 1].mean():.1f}",
            flush=True,
        )


def narrower(folder):
    """The look at a narrower kernel, on the tables that have more than 3,000 training rows."""
    names = "banana ring letter spambase magic page-blocks compactiv puma32h casp"
    without = {"patches": [(stages, "try_narrower", lambda *_: None)]}
    compare(folder, names, 4000, {"without the look": without}, seeds=[1])
    compare(folder, "phoneme", 4000, {"on five splits of phoneme": without}, seeds=range(5))


def _unscaled(data, raw):
    return data._replace(X=data.X * raw.std(axis=0), X_test=data.X_test * raw.std(axis=0))


def exploring(folder):
    """The jumps off a plateau and the look at small features, on tables in their own units."""
    variants = {
        f"without {stage}": {"patches": [(stages, stage, lambda *_: None)]}
        for stage in ("leave_plateau", "try_small_features")
    }
    compare(folder, CLASSES, 500, variants, spoil=_unscaled)

    def chessboard(data, _):
        random = np.random.default_rng(len(data.y_test))
        sides = [random.uniform(0, 8, (count, 2)) for count in (800, 2000)]
        return itertools.chain(*((X, X.astype(int).sum(axis=1) % 2) for X in sides))

    print("On chessboards:")
    compare(folder, "pima german crx vehicle phoneme", 500, variants, seeds=[1], spoil=chessboard)


def trial(folder):
    """The trial that chooses the default loss, where one target is a slip or the top is a peak."""

    def slip(data, _):
        return data._replace(y=np.append(1e4 * data.y.std(), data.y[1:]))

    def peak(data, _):
        y, y_test = (np.exp(2 * (part - data.y.mean()) / data.y.std()) for part in data[1::2])
        return data._replace(y=y, y_test=y_test)

    variants = {
        f"always {loss}": {"patches": [(search, "default_loss", lambda *_, loss=loss: loss)]}
        for loss in ("huber", "squared_error")
    }
    for spoil in (slip, peak):
        print(f"With a {spoil.__name__}:")
        compare(folder, NUMBERS, 500, variants, spoil=spoil)


def subsample(folder):
    """The second look at the start, when a search goes from a subsample to all rows."""
    asked = Objective.is_hopeless

    def never(objective, *arguments):
        return objective.stage == "descend" or asked(objective, *arguments)

    without = {"patches": [(Objective, "is_hopeless", never)]}
    compare(folder, "magic letter casp", 8000, {"without the second look": without})

    def waves(data, _):
        X = np.random.default_rng(len(data.y_test)).normal(size=(3500, 6))
        y = np.sin(3 * X[:, 0]) + 0.3 * X[:, 1] > 0
        return X[:500], y[:500], X[500:], y[500:]

    with mock.patch.object(held_out, "_SUBSAMPLE", 80):
        compare(folder, CLASSES, 500, {"on waves, from 80 rows": without}, [1], spoil=waves)


def optimizers(folder):
    """Our L-BFGS beside SciPy's and optax's."""
    variants = {
        "SciPy": {"patches": [(tune, "LBFGS", SciPy)]},
        "optax": {"optimizer": optax.lbfgs()},
    }
    compare(folder, f"{CLASSES} {NUMBERS}", 1000, variants, seeds=[1])


def units(folder):
    """How far the tuned length moves when the target is multiplied by 1,000."""
    for title, patches in [("with", []), ("without", [(held_out, "UnitFree", HeldOut)])]:
        lengths = [
            [tuned(folder, name, seed, 1000, patches, scale)[2] for scale in (1.0, 1000.0)]
            for name, seed in itertools.product(NUMBERS.split(), (1, 2))
        ]
        print(f"{title} the rounding: by up to {np.ptp(np.log(lengths), axis=1).max():.1%}")


def landmarks(folder):
    """The wider Huber zone of a search on landmarks."""
    narrow = {"patches": [(kind, "tuning_tol", 0.0) for kind in (LowRank, LowRankTube)]}
    names = "page-blocks spambase magic phoneme compactiv casp"
    compare(folder, names, 3000, {"at the fit's own tol": narrow}, n_landmarks=100)


def growth(folder):
    """The time of a fit whose working sets grow whenever they are crowded, or never."""
    times = []
    settings = [{"C": 1}, {"C": 100}, {"C": 3000}, {"gamma": 1}]
    for name, setting in itertools.product(("spambase", "ring", "magic", "letter"), settings):
        work = partial(jk.SVC(**setting).fit, *datasets.load(folder, name, 8000, seed=1)[:2])
        for rule in (Growth._is_slow, lambda *_: True, lambda *_: False):
            with mock.patch.object(Growth, "_is_slow", rule):
                times.append(work() and best_time(work, 1)[0])
    ours, *others = np.reshape(times, (-1, 3)).T
    for title, theirs in zip(("whenever", "never"), others, strict=True):
        ratios = theirs / ours
        print(f"{title}: {geometric_mean(ratios):.2f} of the time, {ratios.max():.1f} at worst")


if __name__ == "__main__":
    every = narrower, exploring, trial, subsample, optimizers, units, landmarks, growth
    parts = {part.__name__: part for part in every}
    parser = datasets.arguments(__doc__)
    parser.add_argument("--parts", default=",".join(parts))
    arguments = parser.parse_args()
    print(describe_machine())
    warnings.simplefilter("ignore")
    for name in arguments.parts.split(","):
        parts[name](arguments.data)
