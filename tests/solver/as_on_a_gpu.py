"""Run by test_gpu_path.py: the code for a GPU, on whichever device there is. Prints JSON.

It needs a process of its own, since compiled programs remember the backend that they saw.
"""

import json

import jax
import numpy as np
from jax.extend.core import jaxprs_in_params

jax.default_backend = lambda: "gpu"

import jaxkern as jk  # noqa: E402
from jaxkern.kernels.catalogue.counts import ChiSquared  # noqa: E402
from jaxkern.operators.matrix import KernelMatrix  # noqa: E402
from jaxkern.solver import working_set  # noqa: E402
from jaxkern.solver.dual import Dual  # noqa: E402

random = np.random.default_rng(0)
X = random.normal(size=(2100, 3))
signal = X[:, 0] * X[:, 1] + 0.3 * random.normal(size=len(X))
three = np.digitize(signal, [-0.3, 0.3])
found = {}

found["large"] = jk.SVC(gamma=0.5, tol=1e-5).fit(X, signal > 0).decision_function(X[:20]).tolist()
model = jk.NuSVC(gamma=0.5, tol=1e-5, decision_function_shape="ovo").fit(X[:300], three[:300])
found["batch"] = model.decision_function(X[:20]).tolist()


def equations(jaxpr, inside=()):
    for equation in jaxpr.eqns:
        yield equation, inside
        for inner in jaxprs_in_params(equation.params):
            yield from equations(inner, (*inside, equation.primitive.name))


def descend(K, y):
    dual = Dual(y, -y * y, y * y, jax.numpy.zeros(1))
    problem = working_set.Subproblem(dual, 0 * y, y, np.float32(1e-3), np.int32(300))
    return working_set.by_projected_gradient(K, problem)


traced = list(equations(jax.make_jaxpr(descend)(np.eye(64), np.ones(64)).jaxpr))
found["loops"] = [inside for each, inside in traced if each.primitive.name == "while"]
found["products"] = [inside for each, inside in traced if each.primitive.name == "dot_general"]


def total(gamma, X):
    return KernelMatrix.of(ChiSquared(gamma), X).times(X[:, 0], X[:, 0] > 0).sum()


gradient = jax.make_jaxpr(jax.grad(total))(1.0, jax.ShapeDtypeStruct((40_000, 100), np.float32))
results = [out.aval for each, _ in equations(gradient.jaxpr) for out in each.outvars]
found["largest_array"] = max(each.size * each.dtype.itemsize for each in results)
print(json.dumps(found))
