"""The evidence of a Gaussian process with its gradient, beside GPyTorch and GPJax.

Each takes a Gaussian kernel with a length per feature, factors its matrix exactly, and runs in a
process of its own. Install the peers with `pip install gpytorch gpjax`.
"""

import time

import datasets
import numpy as np
from timing import best_time, describe_machine, in_own_process

LENGTH, NOISE = 2.0, 0.1


def ours(X, y):
    import jax

    import jaxkern as jk

    def evidence(logs):
        amplitude, lengths, noise = jax.tree.map(jax.numpy.exp, logs)
        return jk.fit_gp(amplitude * jk.Gaussian(lengths), X, y, noise).log_evidence

    logs = 0.0, np.full(X.shape[1], np.log(LENGTH), X.dtype), float(np.log(NOISE))
    both = jax.jit(jax.value_and_grad(evidence))
    return lambda: jax.block_until_ready(both(logs))[0]


def gpjax(X, y):
    import equinox as eqx
    import gpjax as gpx
    import jax
    import paramax

    kernel = gpx.kernels.RBF(lengthscale=jax.numpy.full(X.shape[1], LENGTH))
    prior = gpx.gps.Prior(kernel=kernel, mean_function=gpx.mean_functions.Zero())
    posterior = prior * gpx.likelihoods.Gaussian(obs_stddev=NOISE**0.5)
    data = gpx.Dataset(jax.numpy.asarray(X), jax.numpy.asarray(y[:, None]))

    @eqx.filter_jit
    @eqx.filter_value_and_grad
    def both(posterior):
        return gpx.objectives.conjugate_mll(paramax.unwrap(posterior), data)

    return lambda: jax.block_until_ready(both(posterior))[0]


def gpytorch(X, y):
    import gpytorch as gpt
    import torch

    class Model(gpt.models.ExactGP):
        def forward(self, X):
            return gpt.distributions.MultivariateNormal(X.new_zeros(len(X)), self.kernel(X))

    X, y = torch.as_tensor(X), torch.as_tensor(y)
    model = Model(X, y, gpt.likelihoods.GaussianLikelihood())
    model.kernel = gpt.kernels.ScaleKernel(gpt.kernels.RBFKernel(ard_num_dims=X.shape[1]))
    model.to(X.dtype).train()
    model.kernel.outputscale, model.kernel.base_kernel.lengthscale = 1.0, LENGTH
    model.likelihood.noise = NOISE
    per_row = gpt.mlls.ExactMarginalLogLikelihood(model.likelihood, model)

    def both():
        model.zero_grad()
        with gpt.settings.fast_computations(False, False, False):
            value = per_row(model(X), y) * len(y)
        value.backward()
        return value.detach()

    return both


def measure(method, X, y):
    """The seconds of a first call, those of a later one, and the log evidence."""
    import jax

    jax.config.update("jax_enable_x64", X.dtype == np.float64)
    work, start = method(X, y), time.perf_counter()
    work()
    first = time.perf_counter() - start
    seconds, value = best_time(work, budget=5)
    return first, seconds, float(value)


def main():
    parser = datasets.arguments(__doc__)
    parser.add_argument("--rows", type=int, default=2000)
    given = parser.parse_args()
    print(describe_machine())
    X, y, _, _ = datasets.load(given.data, "casp", given.rows)
    y = (y - y.mean()) / y.std()
    # GPJax asks for float64, and GPyTorch's default is float32.
    for dtype, peers in [(np.float64, [gpytorch, gpjax]), (np.float32, [gpytorch])]:
        own = None
        for method in [ours, *peers]:
            data = X.astype(dtype), y.astype(dtype)
            first, seconds, value = in_own_process(300, measure, method, *data)
            own = own or seconds
            print(
                f"{dtype.__name__} {method.__name__:8} first {first:.2f} s, then {seconds:.3f} s "
                f"({seconds / own:.2f} times ours), log evidence {value:.2f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
