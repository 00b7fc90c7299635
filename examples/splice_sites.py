"""Classify DNA by the weighted degree kernel, and read from its weights where the signal lies.

Usage: python examples/splice_sites.py splice_dna.csv  # columns `sequence` and `label`
"""

import sys

import numpy as np
import pandas as pd
from sklearn.model_selection import train_test_split

import jaxkern as jk


def main(sequences, labels, seed=0):
    table = pd.DataFrame({"sequence": sequences, "label": labels}).drop_duplicates("sequence")
    train, test = train_test_split(table, test_size=0.3, random_state=seed)
    search = jk.GradientSearchCV(jk.SVC(kernel=jk.WeightedDegree(3))).fit(
        train.sequence, train.label
    )
    accuracy = search.score(test.sequence, test.label)
    places = 1 + np.argsort(-search.best_params_["kernel__weights"])[:5]
    print(f"Test accuracy {accuracy:.1%}. The heaviest substrings start at {places.tolist()}.")
    return accuracy, places


if __name__ == "__main__":
    main(*pd.read_csv(sys.argv[1])[["sequence", "label"]].to_numpy().T)
