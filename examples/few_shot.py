"""Few-shot learning: a network is trained so that an SVM on its outputs learns from five examples.

Each episode has five classes, with five labelled rows each. The classes of the test episodes were
never seen in training. The same network is also trained for nearest class means.

Usage: python examples/few_shot.py letter.csv  # UCI's letter recognition, with a column `label`
"""

import sys
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd

import jaxkern as jk

WAYS, SHOTS, QUERIES, BATCH = 5, 5, 10, 16
SHOWN, ASKED = (np.repeat(np.arange(WAYS), count) for count in (SHOTS, QUERIES))
OPTIMIZER = optax.adam(1e-3)


def episodes(X, y, count, random):
    """The labelled rows and the queries of each episode, class by class."""
    members = [np.flatnonzero(y == label) for label in np.unique(y)]
    classes = [random.choice(len(members), WAYS, replace=False) for _ in range(count)]
    rows = X[[[random.choice(members[c], SHOTS + QUERIES, False) for c in cs] for cs in classes]]
    return [part.reshape(count, -1, X.shape[1]) for part in np.split(rows, [SHOTS], axis=2)]


def svm(shown, asked):
    return jk.fit_multiclass(jk.Gaussian(3.0), shown, SHOWN, WAYS, C=10.0)(asked)


def class_means(shown, asked):
    means = shown.reshape(WAYS, SHOTS, -1).mean(axis=1)
    return -jnp.sum((asked[:, None] - means[None]) ** 2, axis=2) / 10


def scores(head, network, shown, asked):
    return head(jax.vmap(network)(shown), jax.vmap(network)(asked))


def loss(network, head, *batch):
    logits = 5 * jax.vmap(partial(scores, head, network))(*batch)
    return -jax.nn.log_softmax(logits)[:, np.arange(len(ASKED)), ASKED].mean()


@eqx.filter_jit
def step(network, state, head, *batch):
    updates, state = OPTIMIZER.update(eqx.filter_grad(loss)(network, head, *batch), state)
    return eqx.apply_updates(network, updates), state


def main(X, y, steps=1000, tests=1000):
    X, random = (X - X.mean(axis=0)) / X.std(axis=0).clip(1e-9), np.random.default_rng(0)
    classes = random.permutation(np.unique(y))
    new = np.isin(y, classes[: max(WAYS, len(classes) // 3)])
    test, accuracy = episodes(X[new], y[new], tests, random), {}

    def score(head, network):
        found = eqx.filter_jit(jax.vmap(partial(scores, head, network)))(*test)
        return float(np.mean(found.argmax(axis=2) == ASKED[None]))

    for head in (svm, class_means):
        network = eqx.nn.MLP(X.shape[1], 32, 128, 2, key=jax.random.key(0))
        state, random = OPTIMIZER.init(eqx.filter(network, eqx.is_array)), np.random.default_rng(1)
        for _ in range(steps):
            network, state = step(network, state, head, *episodes(X[~new], y[~new], BATCH, random))
        accuracy[head.__name__] = score(head, lambda x: x), score(head, network)
        print(
            "{}: {:.1%} on raw features, {:.1%} trained".format(
                head.__name__, *accuracy[head.__name__]
            )
        )
    return accuracy


if __name__ == "__main__":
    table = pd.read_csv(sys.argv[1])
    main(table.drop(columns="label").to_numpy(float), table["label"].to_numpy(str))
