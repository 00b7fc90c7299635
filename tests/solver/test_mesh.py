"""Several devices and several processes give what one device gives."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from sklearn import svm

import jaxkern as jk

HERE = Path(__file__).parent
EXAMPLE = HERE.parents[1] / "examples" / "distributed.py"


@pytest.fixture(scope="module")
def on_four_devices():
    script = [sys.executable, HERE / "on_four_devices.py"]
    return json.loads(subprocess.run(script, stdout=subprocess.PIPE, check=True).stdout)


def test_devices_give_libsvms_values(on_four_devices):
    random = np.random.default_rng(0)
    X = random.normal(size=(1601, 3))
    signal = X[:, 0] * X[:, 1] + 0.3 * random.normal(size=len(X))
    classifier = svm.SVC(C=3.0, gamma=0.5, tol=1e-8).fit(X, signal > 0)
    regressor = svm.NuSVR(gamma=0.5, tol=1e-8).fit(X[:700], signal[:700])
    # LIBSVM rounds its kernel values to float32.
    expected = classifier.decision_function(X[:50])
    np.testing.assert_allclose(on_four_devices["classifier"], expected, atol=1e-4)
    np.testing.assert_allclose(on_four_devices["regressor"], regressor.predict(X[:50]), atol=1e-4)


def test_devices_give_one_devices_tuning_gradient(on_four_devices):
    found = on_four_devices
    np.testing.assert_allclose(found["mesh_gradient"], found["single_gradient"], rtol=1e-6)


def test_a_round_exchanges_the_same_bytes_for_any_number_of_rows(on_four_devices):
    few, many = on_four_devices["bytes"]
    features = 512 * 20 * 8
    assert features < few == many < 2 * features


def test_a_callers_explicit_axes_are_accepted(on_four_devices):
    assert on_four_devices["explicit_shapes"] == [[], []]
    assert on_four_devices["under_set_mesh"] == on_four_devices["classifier"]


def test_a_pickled_estimator_has_no_mesh(on_four_devices):
    assert on_four_devices["unpickled_mesh"] is None


def test_a_wrong_mesh_is_refused():
    with pytest.raises(ValueError, match="mesh must be a JAX mesh with one axis"):
        jk.SVC(mesh=4).fit([[0.0], [1.0]], [0, 1])


def held_out_loss(sigma):
    """The example's loss, by LIBSVM on all the rows."""
    X, y = [], []
    for process in range(2):
        random = np.random.default_rng(process)
        X.append(random.normal(size=(300 + 51 * process, 3)))
        y.append(np.sign(X[-1][:, 0] * X[-1][:, 1] + 0.3 * random.normal(size=len(X[-1]))))
    X, y = np.concatenate(X), np.concatenate(y)
    held_out = X[:, 2] > 0.5
    model = svm.SVC(gamma=0.5 / sigma**2, tol=1e-10).fit(X[~held_out], y[~held_out])
    return np.logaddexp(0, -y[held_out] * model.decision_function(X[held_out])).mean()


def test_two_processes_agree_with_libsvm_and_one_fails_when_the_other_is_killed():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, EXAMPLE, f"--port={port}", "--timeout=30", "--steps=1000000"]
    # gRPC would send loopback traffic to a configured proxy.
    environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    first, second = (
        subprocess.Popen([*command, f"--process={i}"], stdout=subprocess.PIPE, env=environment)
        for i in range(2)
    )
    try:
        steps = [
            json.loads(next(line for line in process.stdout if line.startswith(b"{")))
            for process in (first, second)
        ]
        second.kill()
        first.communicate(timeout=120)
    finally:
        for process in (first, second):
            process.kill()
            process.communicate()
    assert first.returncode != 0
    assert steps[0] == steps[1]
    assert steps[0]["loss"] == pytest.approx(held_out_loss(1.0), abs=1e-5)
    slope = (held_out_loss(np.exp(1e-3)) - held_out_loss(np.exp(-1e-3))) / 2e-3
    assert steps[0]["slope"] == pytest.approx(slope, rel=1e-2)
