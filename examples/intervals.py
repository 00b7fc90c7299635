"""Prediction intervals around a tuned SVR, by MAPIE's conformal prediction.

Usage: python examples/intervals.py  # after pip install mapie
"""

import numpy as np
from mapie.regression import SplitConformalRegressor
from sklearn.datasets import make_friedman1

import jaxkern as jk


def main(size=500):
    train, held_out, (X, y) = (
        make_friedman1(count, noise=1.0, random_state=seed)
        for seed, count in enumerate([size, 500, 5000])
    )
    search = jk.GradientSearchCV(jk.SVR(kernel=jk.Gaussian(per_feature=True))).fit(*train)
    conformal = SplitConformalRegressor(search, confidence_level=0.9).conformalize(*held_out)
    low, high = conformal.predict_interval(X)[1][:, :, 0].T
    coverage, width = np.mean((low <= y) & (y <= high)), np.mean(high - low)
    print(f"90 % intervals hold {coverage:.1%} of new targets, and are {width:.2f} wide.")
    return coverage, width


if __name__ == "__main__":
    main()
