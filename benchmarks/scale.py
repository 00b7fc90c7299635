"""Time, peak memory and accuracy of `SVC(n_landmarks=...)`, beside Nystroem with LinearSVC.

Both get the same landmarks, gamma = 1/20 and C = 1, and otherwise their defaults. Every fit has its
own process, whose peak resident memory includes the imports and the data. Our time includes
compilation. Accuracy is on 200,000 new rows.

Usage: python benchmarks/scale.py [--landmarks M] [--cap SECONDS] [ROWS ...]
"""

import argparse
import resource
import sys
import time

import numpy as np
from timing import describe_machine, in_own_process

FEATURES, TEST_ROWS = 20, 200_000


def ringnorm(n_rows, random):
    """Breiman's wide Gaussian cloud around a narrow one. Few rows are near the margin."""
    X, y = random.normal(size=(n_rows, FEATURES)), random.random(n_rows) < 0.5
    X *= np.where(y, 2, 1)[:, None]
    X += np.where(y, 0, FEATURES**-0.5)[:, None]
    X /= 1.6
    return X, y


def waves(n_rows, random):
    """A noisy ball with a wave and a saddle on it. About a third of the rows are in the margin."""
    X = random.normal(size=(n_rows, FEATURES))
    height = np.einsum("ij,ij->i", X[:, :10], X[:, :10])
    height += 3 * np.sin(2 * X[:, 10]) + 2 * X[:, 11] * X[:, 12]
    return X, height + random.normal(size=n_rows) > 9.5


def ours(count):
    from jaxkern import SVC

    return SVC(gamma=1 / FEATURES, n_landmarks=count).fit


def peer(landmarks):
    from sklearn.kernel_approximation import Nystroem
    from sklearn.pipeline import make_pipeline
    from sklearn.svm import LinearSVC

    def fit(X, y):
        features = Nystroem(gamma=1 / FEATURES, n_components=len(landmarks)).fit(landmarks)
        return make_pipeline(features, LinearSVC().fit(features.transform(X), y))

    return fit


def measure(load, argument, problem, n_rows):
    fit, (X, y) = load(argument), problem(n_rows, np.random.default_rng(0))
    began = time.perf_counter()
    model = fit(X, y)
    seconds = time.perf_counter() - began
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    gigabytes = peak * (1 if sys.platform == "darwin" else 1024) / 1e9
    accuracy = model.score(*problem(TEST_ROWS, np.random.default_rng(1)))
    text = f"{seconds:6.1f} s {gigabytes:5.2f} GB {accuracy:7.2%}"
    return seconds, text, getattr(model, "landmarks_", None)


def measured(cap, *arguments):
    return in_own_process(cap, measure, *arguments) or (cap, f"stopped after {cap:g} s", None)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("rows", type=int, nargs="*", default=[100_000, 1_000_000])
    parser.add_argument("--landmarks", type=int, default=300)
    parser.add_argument("--cap", type=float, default=300, help="seconds that a process may take")
    given = parser.parse_args()
    print(f"{describe_machine()}, {given.landmarks} landmarks")
    for problem in ringnorm, waves:
        for n_rows in given.rows:
            fast, text, landmarks = measured(given.cap, ours, given.landmarks, problem, n_rows)
            print(f"{problem.__name__:<9}{n_rows:>10,} rows  jaxkern {text}", end="", flush=True)
            if landmarks is not None:
                slow, text, _ = measured(given.cap, peer, landmarks, problem, n_rows)
                print(f"  scikit-learn {text}  {slow / fast:4.1f} times as fast", end="")
            print(flush=True)
