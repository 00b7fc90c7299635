"""The benchmark data, split and scaled the same way for every method.

The folder given as `--data` holds `tables/*.csv`, `libsvm/*` and `raetsch/*.npz`, which
`docs/benchmarks.md` describes. Fashion-MNIST comes from Debian's `dataset-fashion-mnist`.
"""

import argparse
import gzip
from pathlib import Path
from typing import NamedTuple

import numpy as np

FASHION = Path("/usr/share/datasets/fashion-mnist")


class Split(NamedTuple):
    X: np.ndarray
    y: np.ndarray
    X_test: np.ndarray
    y_test: np.ndarray


def arguments(description):
    """A parser with the `--data` option."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", type=Path, required=True, help="the folder of data sets")
    return parser


def load(folder, name, rows=None, seed=0):
    """A data set by name, with at most `rows` training rows.

    A table is shuffled, split 70:30 and standardised. `letter` is its first 13 classes against the
    rest and `letter26` has them all. `shirts` is Fashion-MNIST's shirts against its T-shirts.
    """
    if name in ("a9a", "svmguide1"):
        X, y, X_test, y_test = _libsvm(folder, name)
    elif name == "fashion":
        X, y, X_test, y_test = (*_images("train"), *_images("t10k"))
    elif name == "shirts":
        X, y = map(np.concatenate, zip(_images("train"), _images("t10k"), strict=True))
        X, y, X_test, y_test = split(X[np.isin(y, (0, 6))], y[np.isin(y, (0, 6))], seed, rows)
    else:
        X, y, X_test, y_test = split(*table(folder, name), seed, rows)
    return Split(X[:rows], y[:rows], X_test, y_test)


def table(folder, name):
    """The unscaled features and the target of one of the tables."""
    import pandas as pd

    file = Path(folder, "tables", f"{name.removesuffix('26')}.csv")
    frame = pd.read_csv(file, sep=";" if name == "winequality-red" else ",")
    y = frame.pop(next(c for c in ("label", "target", "quality") if c in frame)).to_numpy()
    if name == "letter":
        y = np.isin(y, np.unique(y)[:13]).astype(int)
    return pd.get_dummies(frame).to_numpy(float), y


def split(X, y, seed=0, rows=None):
    """A shuffled 70:30 split, standardised on the training rows."""
    train, test = np.split(np.random.default_rng(seed).permutation(len(y)), [int(0.7 * len(y))])
    train = train[:rows]
    mean, deviation = X[train].mean(axis=0), X[train].std(axis=0)
    X = (X - mean) / np.where(deviation > 0, deviation, 1)
    return Split(X[train], y[train], X[test], y[test])


def _libsvm(folder, name):
    """The published split. `svmguide1` is scaled to [−1, 1], as in the LIBSVM guide."""
    from sklearn.datasets import load_svmlight_files

    X, y, X_test, y_test = load_svmlight_files(
        [Path(folder, "libsvm", name + s) for s in ("", ".t")]
    )
    X, X_test = X.toarray(), X_test.toarray()
    if name == "svmguide1":
        low, span = X.min(axis=0), np.ptp(X, axis=0)
        X, X_test = (2 * (side - low) / span - 1 for side in (X, X_test))
    return X, y, X_test, y_test


def _images(part):
    pixels = gzip.decompress((FASHION / f"{part}-images-idx3-ubyte.gz").read_bytes())
    labels = gzip.decompress((FASHION / f"{part}-labels-idx1-ubyte.gz").read_bytes())
    images = np.frombuffer(pixels, np.uint8, offset=16).reshape(-1, 784)
    return images / 255, np.frombuffer(labels, np.uint8, offset=8)


def tabarena_index(folder):
    """Each TabArena table's task, categorical columns and published errors."""
    import pandas as pd

    return pd.read_csv(Path(folder, "tabarena", "index.tsv"), sep="\t", index_col=0)


def tabarena_frames(folder, name, fold=0):
    """A TabArena table as it comes, tested on one of its folds. Classes are numbered."""
    import pandas as pd

    about = tabarena_index(folder).loc[name]
    X = pd.read_csv(Path(folder, "tabarena", f"{name}.csv.gz"))
    test, y = X.pop("fold").to_numpy() == fold, X.pop("target").to_numpy()
    for column in X:
        if column in str(about.categorical).split(",") or X[column].dtype.kind not in "fiub":
            X[column] = X[column].map(str).astype("category")
    if about.task != "regression":
        y = np.unique(y.astype(str), return_inverse=True)[1]
    return Split(X[~test], y[~test], X[test], y[test])


def tabarena(folder, name, fold=0):
    """A TabArena table, tested on one of its folds. Text is one-hot, and all is standardised.

    Numeric targets are standardised too, and classes are numbered.
    """
    import pandas as pd

    about = tabarena_index(folder).loc[name]
    frame = pd.read_csv(Path(folder, "tabarena", f"{name}.csv.gz"))
    test, y = frame.pop("fold").to_numpy() == fold, frame.pop("target").to_numpy()
    frame = pd.get_dummies(frame).astype(float)
    X = frame.fillna(frame[~test].median()).to_numpy()
    X = X[:, X[~test].std(axis=0) > 0]
    X = (X - X[~test].mean(axis=0)) / X[~test].std(axis=0)
    if about.task == "regression":
        y = (y - y[~test].mean()) / y[~test].std()
    else:
        y = np.unique(y.astype(str), return_inverse=True)[1]
    return Split(X[~test], y[~test], X[test], y[test])
