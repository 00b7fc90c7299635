"""The gradient of one prediction with respect to the training points.

It shows which rows the prediction rests on, and how they would have to move to change it. A row
that is no support vector has none.

Usage: python examples/influence.py
"""

import jax
import numpy as np
from sklearn.datasets import make_moons

import jaxkern as jk

POINT = np.array([[0.5, 0.3]])


def data():
    X, labels = make_moons(60, noise=0.2, random_state=0)
    return X, 2.0 * labels - 1


def prediction(X, y):
    return jk.fit_svc(jk.RBF(1.0), X, y, C=10.0, tol=1e-8)(POINT)[0]


def main():
    X, y = data()
    with jax.enable_x64(True):
        value, gradient = jax.device_get(jax.jit(jax.value_and_grad(prediction))(X, y))
    size = np.linalg.norm(gradient, axis=1)
    print(f"The value at {POINT[0]} is {value:.3f}. It rests on {np.count_nonzero(size)} rows.")
    for row in np.argsort(-size)[:5]:
        print(f"row {row:2} at {X[row].round(2)}, label {y[row]:+.0f}: {gradient[row].round(2)}")
    return gradient


if __name__ == "__main__":
    main()
