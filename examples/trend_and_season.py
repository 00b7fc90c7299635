"""Forecast a daily series with a trend plus two seasons, tuned on splits that respect time.

The series is made up here, after the daily counts of a bicycle hire scheme. The yearly period is
learned from a rough guess. The last half year is kept for the test.

Usage: python examples/trend_and_season.py
"""

import numpy as np
import pandas as pd
from sklearn.model_selection import TimeSeriesSplit

import jaxkern as jk


def hires():
    day = np.arange(0.0, 4 * 365, 3)
    seasons = 1500 * np.sin(2 * np.pi * day / 365) - 700 * (day % 7 >= 5)
    noise = np.random.default_rng(0).normal(0, 300, len(day))
    return pd.DataFrame({"day": day}), 3000 + 2.5 * day + seasons + noise


def main():
    X, y = hires()
    past = (X.day < X.day.max() - 182).to_numpy()
    kernel = jk.Linear() + jk.Periodic(period=350.0) + jk.Periodic(period=jk.Fixed(7.0))
    search = jk.GradientSearchCV(jk.SVR(kernel=kernel), cv=TimeSeriesSplit(3, test_size=60))
    search.fit(X[past], y[past])
    period = search.best_params_["kernel__periodic_1__period"]
    rmse = np.sqrt(np.mean((search.predict(X[~past]) - y[~past]) ** 2))
    print(f"Yearly period: {period:.1f} days.")
    print(f"RMSE over the last half year: {rmse:.0f}, where the noise alone gives 300.")
    return period, rmse


if __name__ == "__main__":
    main()
