"""Train a neural network inside a kernel, through the SVM, with an optax loop.

Two of twelve features hold a parabola, and the rest are noise that drowns a plain Gaussian
kernel. The loss is that of held-out rows, so the network cannot win by memorising labels.

Usage: python examples/deep_kernel.py
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxkern as jk

FEATURES, HIDDEN, OUTPUTS = 12, 16, 2
# A larger penalty can prune the parabola's first feature before the network has found its use.
PENALTY = 0.03
OPTIMIZER = optax.adam(0.03)


def parabola(size, random):
    X = random.normal(size=(size, FEATURES))
    return X, np.where(X[:, 1] > 1.5 * X[:, 0] ** 2 - 1, 1.0, -1.0)


def network(layers, x):
    return jax.nn.gelu(x @ layers["inner"] + layers["bias"]) @ layers["outer"]


def kernel(layers):
    return jk.Transformed(jk.Gaussian(1.0), network, layers)


def loss(layers, X, y, folds):
    held_out = jk.cv_loss(partial(jk.fit_svc, kernel(layers), C=1.0), X, y, folds)
    # Inputs that do not help are driven to zero together.
    return held_out + PENALTY * jnp.linalg.norm(layers["inner"], axis=1).sum()


@jax.jit
def step(layers, state, *data):
    value, gradient = jax.value_and_grad(loss)(layers, *data)
    updates, state = OPTIMIZER.update(gradient, state)
    return optax.apply_updates(layers, updates), state, value


def main(steps=60, seed=0):
    random = np.random.default_rng(seed)
    (X, y), (X_test, y_test) = parabola(360, random), parabola(1000, random)
    layers = {
        "inner": 0.1 * random.normal(size=(FEATURES, HIDDEN)),
        "bias": np.zeros(HIDDEN),
        "outer": 0.3 * random.normal(size=(HIDDEN, OUTPUTS)),
    }
    folds, state = jk.folds(y, cv=3), OPTIMIZER.init(layers)
    for number in range(steps):
        layers, state, value = step(layers, state, X, y, folds)
        if number % 20 == 0:
            print(f"step {number:2}: loss {value:.3f}")
    accuracy = jk.SVC(kernel=kernel(layers)).fit(X, y).score(X_test, y_test)
    plain = jk.SVC().fit(X, y).score(X_test, y_test)
    print(f"Test accuracy: {accuracy:.3f} with the network, {plain:.3f} without.")
    return accuracy, plain


if __name__ == "__main__":
    main()
