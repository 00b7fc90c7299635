"""Run by test_mesh.py, since the number of devices is fixed when JAX starts. Prints JSON."""

import json
import pickle

import jax
import numpy as np
from jax.extend.core import jaxprs_in_params
from sklearn.base import clone

import jaxkern as jk
from jaxkern.machines.duals import SoftMargin
from jaxkern.machines.problems import Problem
from jaxkern.operators.mesh import checked_mesh, kernel_matrix
from jaxkern.operators.tiled import Tiled
from jaxkern.solver.pure import advance_on_mesh
from jaxkern.solver.state import blank

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_enable_x64", True)
mesh = jax.make_mesh((4,), ("any_name",))
random = np.random.default_rng(0)
X = random.normal(size=(1601, 3))
signal = X[:, 0] * X[:, 1] + 0.3 * random.normal(size=len(X))
found = {}

classifier = clone(jk.SVC(C=3.0, gamma=0.5, tol=1e-8, mesh=mesh)).fit(X, signal > 0)
found["classifier"] = classifier.decision_function(X[:50]).tolist()
with jax.set_mesh(mesh):
    found["under_set_mesh"] = (
        clone(classifier).fit(X, signal > 0).decision_function(X[:50]).tolist()
    )
found["unpickled_mesh"] = pickle.loads(pickle.dumps(classifier)).mesh

# Three devices divide neither the rows nor their padded number.
three = jax.sharding.Mesh(jax.devices()[:3], ("x",))
regressor = jk.NuSVR(gamma=0.5, tol=1e-8, mesh=three).fit(X[:700], signal[:700])
found["regressor"] = regressor.predict(X[:50]).tolist()

held_out = np.arange(len(X)) % 5 == 0
problems, options = (
    [Problem(np.arange(len(X)), np.sign(signal), 1.0 * ~held_out)],
    classifier._options(),
)
for name, devices in [("mesh", checked_mesh(mesh)), ("single", None)]:
    machine, matrix = SoftMargin(np.float64(3.0)), Tiled(jk.RBF(0.5), X, devices)
    fits = machine.train(matrix, problems, options)
    gradient = machine.pullback(matrix, problems, fits, [np.sign(signal) * held_out], options)
    found[f"{name}_gradient"] = [float(leaf) for leaf in jax.tree.leaves(gradient)]


def total(kernel, X):
    return jk.fit_svc(kernel, X, np.sign(signal[:100]), mesh=mesh)(X).sum()


# Explicit axes fail while tracing, so nothing needs compiling.
split = jax.device_put(X[:100], jax.NamedSharding(mesh, jax.P("any_name")))
traced = [jax.eval_shape(total, jk.Gaussian(), split)]
with jax.set_mesh(mesh):
    traced.append(jax.eval_shape(jax.grad(total), jk.Gaussian(1.0), split).sigma)
found["explicit_shapes"] = [each.shape for each in traced]


def equations(jaxpr):
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from equations(inner)


def bytes_per_round(n_rows):
    """The size of the results of all collective operations inside the loop of rounds."""

    def run(X, y):
        dual = SoftMargin(1.0).dual(y, y * y)
        matrix = kernel_matrix(jk.RBF(0.5), X, checked_mesh(mesh))
        return advance_on_mesh(matrix, dual, blank(0 * y, n_rows, 512), (1e-3, 10), True)

    whole = jax.make_jaxpr(run)(np.ones((n_rows, 20)), np.ones(n_rows)).jaxpr
    loop = next(each for each in equations(whole) if each.primitive.name == "while")
    return sum(
        result.aval.size * result.aval.dtype.itemsize
        for inner in jaxprs_in_params(loop.params)
        for each in equations(inner)
        if each.primitive.name.startswith(("psum", "pmax", "all_", "ppermute"))
        for result in each.outvars
    )


found["bytes"] = [bytes_per_round(n) for n in (4000, 400_000)]
print(json.dumps(found))
