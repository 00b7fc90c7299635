"""What estimators do to the process that they run in."""

import gc
import os
import re
import signal
import subprocess
import sys
import threading

import jax
import numpy as np
import pytest
import threadpoolctl

import jaxkern as jk
from jaxkern.runtime import compiling, threads

IMPORT_FIT_AND_FORK = """
import jax
from jax._src import xla_bridge

flags = dict(jax.config.values)
import jaxkern as jk

for name in jk.__all__:
    getattr(jk, name)
assert not xla_bridge.backends_are_initialized()

import numpy as np
from sklearn.model_selection import GridSearchCV

X = 1e9 + np.arange(20.0)[:, None]
y = np.arange(20) % 2
model = jk.SVC(gamma=10.0).fit(X, y)
assert model.score(X, y) == 1 and model.decision_function(X).dtype == float
search = GridSearchCV(model, {"C": [2.0]}, cv=2, n_jobs=2, error_score="raise").fit(X, y)
assert search.score(X, y) == 1
assert {name: jax.config.values[name] for name in flags} == flags
"""

FORK = """
import multiprocessing
import pickle
import sys

import jax
import numpy as np
import jaxkern as jk

X, y = np.arange(20.0)[:, None], np.repeat([-1, 1], 10)
calls = [
    "jk.SVC().fit(X, y).score(X, y)",
    "jk.SVR(kernel=jk.Gaussian(), n_landmarks=5).fit(X, y)",
    "jk.KernelRidge().fit(X, y)",
    "jk.KernelPCA().fit(X)",
    "jk.Nystroem().fit(X)",
    "jk.RandomFourierFeatures().fit(X)",
    "jk.GradientSearchCV(jk.SVC()).fit(X, y)",
    "jk.gram(jk.Gaussian(1.0), X)",
    "jk.fit_svc(jk.Gaussian(), X, y)",
    "jk.fit_svr(jk.Gaussian(), X, y)",
]
uses = [
    "model.predict(X)",
    "pickle.loads(pickle.dumps(model)).predict(X)",
    "jk.load(sys.argv[1]).predict(X)",
    "jk.relevance(model)",
    "jk.diagnose(model)",
    "jk.contributions(model, X)",
]


def attempt(call):
    try:
        return str(eval(call))
    except RuntimeError as error:
        return str(error)


def in_child(calls):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.map_async(attempt, calls).get(timeout=100)


assert in_child(calls[:1]) == ["1.0"]
jax.numpy.ones(3).sum()
assert all("spawn" in message for message in in_child(calls))
model = jk.SVC(kernel=jk.Gaussian()).fit(X, y)
jk.save(model, sys.argv[1])
assert all("spawn" in message for message in in_child(calls + uses))
assert model.score(X, y) == 1
"""

LONG_FIT = """
import signal
import numpy as np
import jaxkern as jk

signal.signal(signal.SIGINT, signal.default_int_handler)
random = np.random.default_rng(0)
X, y = random.normal(size=(30_000, 4)), random.integers(3, size=30_000)
try:
    jk.SVC(C=1e6, verbose=True, n_jobs=2).fit(X, y)
except KeyboardInterrupt:
    print("stopped")
"""


def test_importing_starts_nothing_and_a_parallel_search_after_a_fit_finishes(tmp_path):
    # The workers then reuse what their parent compiled.
    cache = {
        "JAX_COMPILATION_CACHE_DIR": tmp_path,
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    command = [sys.executable, "-c", IMPORT_FIT_AND_FORK]
    subprocess.run(command, check=True, timeout=300, env=os.environ | cache)


@pytest.mark.skipif(sys.platform != "linux", reason="Elsewhere forking is unsafe, or absent.")
def test_a_forked_child_fits_or_names_spawn(tmp_path):
    subprocess.run([sys.executable, "-c", FORK, tmp_path / "model.jk"], check=True, timeout=400)


@pytest.mark.skipif(sys.platform == "win32", reason="There is no SIGINT to send.")
def test_ctrl_c_stops_a_long_fit_at_its_next_step():
    with subprocess.Popen(
        [sys.executable, "-c", LONG_FIT], stdout=subprocess.PIPE, text=True
    ) as fit:
        try:
            assert fit.stdout.readline().startswith("round")
            fit.send_signal(signal.SIGINT)
            rest = fit.communicate(timeout=60)[0]
        finally:
            fit.kill()
    assert rest.endswith("stopped\n")
    assert rest.count("round") <= 4


def test_threads_keep_to_the_cores_that_the_process_may_use(monkeypatch, request):
    # Smaller pairs of classes would be solved in one batch.
    X, y = np.random.default_rng(0).normal(size=(1500, 2)), np.arange(1500) % 3
    jax.devices()  # Starting JAX takes a thread.
    started, start = [], threading.Thread.start
    monkeypatch.setattr(threading.Thread, "start", lambda self: started.append(start(self)))
    # joblib takes the least of this, the affinity and the container's quota.
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")
    threads._cores.cache_clear()
    request.addfinalizer(threads._cores.cache_clear)
    jk.SVC().fit(X, y)
    assert not started
    jk.SVC(n_jobs=2).fit(X, y)
    assert started


def test_a_fit_leaves_blas_its_threads(table):
    with threadpoolctl.threadpool_limits(2, "blas"):
        before = threadpoolctl.threadpool_info()
        jk.GradientSearchCV(jk.SVC(), max_iter=2).fit(table.X, table.three)
        assert threadpoolctl.threadpool_info()[: len(before)] == before


def test_the_device_in_use_decides_which_code_runs(monkeypatch):
    cpu = jax.devices("cpu")[0]
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert not compiling.on_cpu()
    for device in (cpu, "cpu"):
        with jax.default_device(device):
            assert compiling.on_cpu()
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    with jax.default_device("gpu"):
        assert not compiling.on_cpu()


def test_compiled_programs_do_not_pile_up(monkeypatch):
    monkeypatch.setattr(compiling, "_MOST_PROGRAMS", 3)
    X, y, counts = np.random.default_rng(0).normal(size=(20, 60)), np.arange(20) % 2, []
    for width in range(35, 60):
        jk.SVC().fit(X[:, :width], y).predict(X[:, :width])
        gc.collect()
        counts.append(len(jax.devices()[0].client.live_executables()))
    assert max(counts[12:]) <= max(counts[:12])


def test_the_solver_is_not_compiled_again_for_another_kernel_or_width(table, caplog):
    jk.SVC().fit(table.X, table.three)
    with jax.log_compiles():
        jk.SVC(kernel=jk.Gaussian() * jk.RationalQuadratic()).fit(table.X[:, :3], table.three)
    assert set(re.findall(r"Compiling jit\((\w+)\)", caplog.text)) == {"_prepare", "tile_values"}


def test_a_fit_imports_only_what_it_needs():
    script = "import sys, jaxkern as jk; jk.SVC().fit([[0], [1]], [0, 1]); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    unneeded = (
        "optax matplotlib typer sklearn.metrics sklearn.model_selection jaxkern.tuning.stages"
    )
    unneeded += " rich sklearn.preprocessing jaxkern.io jaxkern.machines.nystrom.host"
    assert not set(unneeded.split()) & set(modules)


def test_sweeps_do_not_recompile(table):
    compiled = []

    def listen(event, duration, **_):
        compiled.append(event.endswith("backend_compile_duration"))

    def sweep(gamma, Cs):
        compiled.clear()
        for i, C in enumerate(Cs):
            model = jk.SVC(kernel=jk.Gaussian(gamma), C=C).fit(table.X[i:], table.two[i:])
        for n_rows in range(1, 201):
            model.predict(np.ones((n_rows, 4)))
        return sum(compiled)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        jax.jit(lambda x: x + 1)(1.0)
        assert sum(compiled) == 1
        assert sweep(1.0, np.logspace(-2, 2, 50)) <= 10
        assert sweep(2, [*np.logspace(-1.9, 1.9, 49), 3]) == 0
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
