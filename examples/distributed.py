"""Fit one SVM, and differentiate it, with the rows spread over several processes.

On one machine, with two processes that listen on loopback only:

    python examples/distributed.py --process 0 & python examples/distributed.py --process 1

`docs/scale.md` has the lines for SLURM.
"""

import argparse
import json
from functools import partial

import jax
import numpy as np
from jaxlib import _jax

import jaxkern as jk


def load(process):
    """This process's own rows. A real program reads its own file here."""
    random = np.random.default_rng(process)
    X = random.normal(size=(300 + 51 * process, 3))
    return X, np.sign(X[:, 0] * X[:, 1] + 0.3 * random.normal(size=len(X)))


def connect_on_loopback(arguments):
    """On a cluster, `jax.distributed.initialize()` takes the place of all this."""
    # JAX has no option for the address of its CPU collectives, which is the host name's.
    _jax.make_gloo_tcp_collectives = partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
    # Processes on one machine would compete for one GPU.
    jax.config.update("jax_platforms", "cpu")
    address = f"127.0.0.1:{arguments.port}"
    jax.distributed.initialize(
        address,
        arguments.processes,
        arguments.process,
        coordinator_bind_address=address,
        heartbeat_timeout_seconds=arguments.timeout,
        shutdown_timeout_seconds=arguments.timeout,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--process", type=int, required=True)
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--port", type=int, default=29400)
    parser.add_argument("--timeout", type=int, default=60, help="seconds until a peer is given up")
    parser.add_argument("--steps", type=int, default=5)
    arguments = parser.parse_args()

    jax.config.update("jax_enable_x64", True)
    connect_on_loopback(arguments)
    mesh = jax.make_mesh((jax.device_count(),), ("rows",))
    X, y, weights = jk.shard_rows(mesh, *load(arguments.process))

    @jax.jit
    @jax.value_and_grad
    def validation_loss(log_sigma, X, y, weights):
        # Weights choose the rows, so that none moves to another process.
        held_out = jax.numpy.where(X[:, 2] > 0.5, weights, 0)
        kernel = jk.Gaussian(jax.numpy.exp(log_sigma))
        model = jk.fit_svc(kernel, X, y, weights=weights - held_out, tol=1e-8, mesh=mesh)
        return jax.numpy.average(jax.nn.softplus(-y * model(X)), weights=held_out)

    log_sigma = 0.0
    for _ in range(arguments.steps):
        loss, slope = map(float, validation_loss(log_sigma, X, y, weights))
        print(json.dumps({"sigma": np.exp(log_sigma), "loss": loss, "slope": slope}), flush=True)
        log_sigma -= slope


if __name__ == "__main__":
    main()
