"""`TableKernel` against its definition, written out for one pair of rows at a time."""

import jax
import numpy as np
import pytest

import jaxkern as jk

RANDOM = np.random.default_rng(0)
# Two numbers, a column of indicators and a column of codes.
X = np.column_stack([RANDOM.normal(size=(12, 2)), RANDOM.integers(0, 3, (12, 2))])
KNOTS = np.array([[-1, -2], [0, -0.5], [0.5, 0], [1.5, 1]])
SETTINGS = {
    "numbers": [0, 1],
    "knots": KNOTS,
    "steps": [[2, 2, 0], [0, 1, 0.1], [0, 1, 0.3]],
    "codes": [3],
    "exponents": [1.6, 0.9],
    "metric": RANDOM.normal(0, 0.3, (2, 2)),
    **{name: RANDOM.uniform(0.1, 0.6, 9) for name in ("means", "heights", "linear")},
    **{name: RANDOM.uniform(0.1, 0.6, 3) for name in ("amplitudes", "step_heights")},
    "rises": RANDOM.uniform(0.1, 0.6, (2, 3, 2)),
    "comparisons": RANDOM.uniform(0.1, 0.6, (3, 1)),
}
KERNEL = jk.TableKernel(**SETTINGS)


def features(x):
    ramps = [np.interp(x[j], KNOTS[k : k + 2, j], [0, 1]) for k in range(3) for j in range(2)]
    return np.array([*ramps, x[2] == 0, x[2] == 1, np.interp(x[0], [0.1, 0.3], [0, 1])])


def by_definition(x, z):
    s, change, differ = SETTINGS, features(x) - features(z), x[3] != z[3]
    first, second = (change[:6].reshape(3, 2) * s["rises"]).sum(axis=1)
    parts = (
        [first, first @ s["metric"], change * s["heights"]],
        [second, change[6:] * s["step_heights"]],
    )
    squares = [np.sum(np.concatenate(each) ** 2) for each in parts] + differ * s["comparisons"][
        :2, 0
    ]
    profiles = [
        jk.PoweredExponential(sigma=1.0, exponent=p, rounding=0.02)(np.zeros(1), np.sqrt([square]))
        for p, square in zip(s["exponents"], squares, strict=True)
    ]
    additive = (features(x) - s["means"]) * (features(z) - s["means"]) @ s["linear"] ** 2
    return s["amplitudes"] @ [*profiles, 1] + additive + (not differ) * s["comparisons"][2, 0]


def test_matches_its_definition():
    with jax.enable_x64(True):
        expected = [[by_definition(x, z) for z in X] for x in X]
        np.testing.assert_allclose(jk.gram(KERNEL, X), expected, atol=1e-10)


def test_an_empty_additive_term_is_one_of_zeros():
    empty, zeros = (jk.TableKernel(**SETTINGS | {"linear": np.zeros(size)}) for size in (0, 9))
    np.testing.assert_allclose(jk.gram(jk.parse(repr(empty)), X), jk.gram(zeros, X), atol=1e-12)


def test_keeps_the_contract():
    jk.check_contract(KERNEL, X)


def test_comes_back_from_text_and_from_a_model_file(tmp_path):
    jk.save(KERNEL, tmp_path / "kernel.jk")
    for again in (jk.parse(repr(KERNEL)), jk.load(tmp_path / "kernel.jk")):
        np.testing.assert_array_equal(jk.gram(again, X), jk.gram(KERNEL, X))


def test_a_length_is_the_change_that_adds_one_to_the_distance():
    rises = np.stack([np.diff(KNOTS, axis=0) / [2, 5]] * 2)
    plain = {"rises": rises, "metric": np.zeros((2, 2)), "heights": np.zeros(9)}
    found = jk.TableKernel(**SETTINGS | plain).lengths(4)
    np.testing.assert_allclose(found, [2, 5, np.nan, np.nan])


def test_wrong_shapes_and_columns_are_named():
    with pytest.raises(ValueError, match=r"heights must have shape \(9,\)"):
        jk.TableKernel(**SETTINGS | {"heights": np.ones(8)})
    with pytest.raises(ValueError, match="reads column 3"):
        jk.KernelRidge(kernel=KERNEL).fit(X[:, :3], X[:, 0])
