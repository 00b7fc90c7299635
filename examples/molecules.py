"""Solubility from fingerprints, by a learned sum of Tanimoto kernels and by a grid over each one.

Usage: python examples/molecules.py esol.csv  # columns `smiles` and `target`; it needs RDKit
"""

import sys

import numpy as np
import pandas as pd
from sklearn import svm
from sklearn.metrics import root_mean_squared_error
from sklearn.model_selection import GridSearchCV, ShuffleSplit

import jaxkern as jk

GRID = {"C": 2.0 ** np.arange(-1, 9), "epsilon": [0.03, 0.1, 0.3]}


def fingerprints(smiles):
    from rdkit import Chem
    from rdkit.Chem import rdFingerprintGenerator as generators

    molecules = [Chem.MolFromSmiles(text) for text in smiles]
    kinds = {
        "Morgan": generators.GetMorganGenerator(radius=2, fpSize=2048),
        "paths": generators.GetRDKitFPGenerator(fpSize=2048),
        "atom pairs": generators.GetAtomPairGenerator(fpSize=2048),
    }
    return {
        n: np.array(list(map(kind.GetFingerprintAsNumPy, molecules))) for n, kind in kinds.items()
    }


def main(bits, y, splits=5):
    """The mean test RMSE of each way. `bits` has a matrix for each kind of fingerprint."""
    matrices = [np.asarray(jk.gram(jk.Tanimoto(), each), float) for each in bits.values()]
    kernel, errors = sum(jk.Given(position) for position in range(len(bits))), []
    for train, test in ShuffleSplit(splits, test_size=0.2, random_state=0).split(y):
        known, new = ([K[np.ix_(rows, train)] for K in matrices] for rows in (train, test))
        grid = GridSearchCV(svm.SVR(kernel="precomputed"), GRID, scoring="neg_mean_squared_error")
        found = [grid.fit(K, y[train]).predict(K_new) for K, K_new in zip(known, new, strict=True)]
        search = jk.GradientSearchCV(jk.SVR(kernel=kernel)).fit(known, y[train])
        errors.append([root_mean_squared_error(y[test], p) for p in [*found, search.predict(new)]])
    means = dict(zip([*bits, "learned sum"], np.mean(errors, axis=0).tolist(), strict=True))
    print(*(f"{name}: RMSE {error:.3f}" for name, error in means.items()), sep="\n")
    return means


if __name__ == "__main__":
    table = pd.read_csv(sys.argv[1])
    main(fingerprints(table["smiles"]), table["target"].to_numpy())
