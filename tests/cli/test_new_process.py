import os
import subprocess
import sys
from pathlib import Path

import numpy as np

import jaxkern as jk


def python(*arguments, **environment):
    kept = {k: v for k, v in os.environ.items() if not k.startswith("JAX_")} | environment
    command, root = [sys.executable, *map(str, arguments)], Path(__file__).parents[2]
    return subprocess.check_output(command, cwd=root, env=kept, text=True)


def test_help_loads_no_numerical_library():
    script = """if True:
        import sys
        from jaxkern.cli.app import main
        assert main([]) == main(["tune", "--help"]) == main(["--version"]) == 0
        assert not {"jax", "sklearn", "numpy", "matplotlib"} & set(sys.modules)
    """
    assert "Start with" in python("-c", script)


def test_predictions_are_identical_and_the_cache_is_private(tmp_path):
    # No other test has this width, so none has compiled these programs with other options.
    X = np.random.default_rng(0).normal(size=(40, 23))
    model = jk.KernelRidge(kernel=jk.Gaussian(np.pi)).fit(X[:30], X[:30, 0])
    jk.save(model, tmp_path / "m.jk")
    np.savez(tmp_path / "new.npz", X=X[30:])
    arguments = "predict", tmp_path / "m.jk", tmp_path / "new.npz"
    printed = python("-m", "jaxkern", *arguments, XDG_CACHE_HOME=str(tmp_path))
    assert list(map(float, printed.split())) == model.predict(X[30:]).tolist()
    assert (tmp_path / "jaxkern").stat().st_mode & 0o077 == 0
    assert any((tmp_path / "jaxkern").iterdir())
