"""The SVM layer of few-shot learning, forward and backward, beside qpth on the same episodes.

    python benchmarks/svm_layer.py --data FOLDER  # after pip install torch qpth

An episode is five classes of letter with 5 labelled rows and 10 queries each. Both solve one dual
for each class against the rest, and differentiate the queries' cross-entropy in all rows.
"""

import datasets
import jax
import numpy as np
import torch
from qpth.qp import QPFunction
from timing import best_time, describe_machine

import jaxkern as jk

WAYS, SHOTS, QUERIES, SIGMA, C = 5, 5, 10, 3.0, 10.0
SHOWN, ASKED = (np.repeat(np.arange(WAYS), count) for count in (SHOTS, QUERIES))


@jax.jit
@jax.value_and_grad
def ours(batch):
    def episode(shown, asked):
        values = jk.fit_multiclass(jk.Gaussian(SIGMA), shown, SHOWN, WAYS, C=C)(asked)
        return -jax.nn.log_softmax(values)[np.arange(len(ASKED)), ASKED].mean()

    return jax.vmap(episode)(*batch).mean()


def theirs(batch):
    shown, asked = (torch.tensor(part, requires_grad=True) for part in batch)
    count, n = shown.shape[:2]

    def gram(X):
        squares = (X**2).sum(2)[:, :, None] + (shown**2).sum(2)[:, None] - 2 * X @ shown.mT
        return torch.exp(-squares / (2 * SIGMA**2)).repeat_interleave(WAYS, dim=0)

    y = torch.tensor(np.where(np.arange(WAYS)[:, None] == SHOWN, 1.0, -1.0)).repeat(count, 1)
    K, eye = gram(shown), torch.eye(n, dtype=y.dtype)
    bounds = torch.cat([(C * y).clamp(min=0), (-C * y).clamp(min=0)], dim=1)
    constraints = torch.cat([eye, -eye]), bounds, torch.ones_like(y[:1]), torch.zeros_like(y[0, :1])
    coef = QPFunction(verbose=-1, check_Q_spd=False)(K + 1e-8 * eye, -y, *constraints)
    free = ((coef.abs() > 1e-4) & (coef.abs() < C - 1e-4)).double()
    intercept = (free * (y - (K @ coef[:, :, None])[:, :, 0])).sum(1) / free.sum(1)
    values = (gram(asked) @ coef[:, :, None])[:, :, 0] + intercept[:, None]
    labels = torch.tensor(ASKED).repeat(count, 1)
    loss = torch.nn.functional.cross_entropy(values.reshape(count, WAYS, -1), labels)
    return loss.item(), [part.numpy() for part in torch.autograd.grad(loss, (shown, asked))]


if __name__ == "__main__":
    X, y, *_ = datasets.load(datasets.arguments(__doc__).parse_args().data, "letter26")
    print(f"{describe_machine()}, torch {torch.__version__}")
    random, members = np.random.default_rng(0), [X[y == label] for label in np.unique(y)]
    for count in (1, 16, 128):
        classes = [random.choice(len(members), WAYS, replace=False) for _ in range(count)]
        rows = np.array(
            [[random.choice(members[c], SHOTS + QUERIES, False) for c in cs] for cs in classes]
        )
        batch = [part.reshape(count, -1, X.shape[1]) for part in np.split(rows, [SHOTS], axis=2)]
        with jax.enable_x64(True):
            works = (lambda b=batch: jax.block_until_ready(ours(b))), (lambda b=batch: theirs(b))
            (a, found), (b, expected) = (work() and best_time(work) for work in works)
        apart = np.linalg.norm(np.array(found[1][0]) - expected[1][0]) / np.linalg.norm(
            expected[1][0]
        )
        print(
            f"{count} episodes: jaxkern {1e3 * a:.2f} ms, qpth {1e3 * b:.1f} ms, "
            f"{b / a:.0f} times; losses {found[0]:.4f} and {expected[0]:.4f}, "
            f"gradients {apart:.1%} apart"
        )
