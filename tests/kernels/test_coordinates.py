import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern as jk

KERNEL = (
    jk.Fixed(0.5) * jk.Gaussian(jk.Bounded(2.0, 1.0, 2.5))
    + 3.0 * jk.Laplace(jk.Shared("width", [0.3, 4.0])) * jk.Matern(jk.Shared("width"))
    + jk.Projected(jk.Linear(), [[1.0, -2.0]])
)
X = np.random.default_rng(0).normal(size=(6, 2))


def test_the_start_is_the_kernel():
    free, rebuild = jk.unconstrain(KERNEL)
    np.testing.assert_allclose(jk.gram(rebuild(free), X), jk.gram(KERNEL, X))
    assert len(free) == 4


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("size", [0.1, 10, 1e6])
def test_markers_hold_after_any_step(size, x64):
    with jax.enable_x64(x64):
        free, rebuild = jk.unconstrain(KERNEL)
        random = np.random.default_rng(1)
        moved = jax.tree.map(lambda a: a + jnp.asarray(size * random.normal(size=a.shape)), free)
        found = jk.parameters(jax.jit(rebuild)(moved))
    assert (found["gaussian__weight"], found["linear__c"]) == (0.5, 0)
    assert 1 <= found["gaussian__sigma"] <= 2.5
    assert ((found["width"] > 0) & np.isfinite(found["width"])).all()


def test_the_gradient_is_that_of_finite_differences():
    free, rebuild = jk.unconstrain(KERNEL)
    along = jax.jit(lambda t: jk.gram(rebuild(jax.tree.map(lambda a: a + t, free)), X).sum())
    assert jax.grad(along)(0.0) == pytest.approx(float(along(1e-6) - along(-1e-6)) / 2e-6, rel=1e-6)


def test_a_length_that_is_left_out_needs_rows():
    with pytest.raises(ValueError, match="pass X"):
        jk.unconstrain(jk.Laplace())
    free, rebuild = jk.unconstrain(jk.Laplace(), [[0.0], [4.0]])
    assert rebuild(free).sigma == pytest.approx(2)


@pytest.mark.parametrize("start", [1.0, 3.0])
def test_a_value_that_starts_on_a_bound_can_leave_it(start):
    free, rebuild = jk.unconstrain(jk.Gaussian(jk.Bounded(start, 1.0, 3.0)))
    slope = jax.jit(jax.grad(lambda free: (rebuild(free).sigma - 2) ** 2))
    for _ in range(200):
        free = jax.tree.map(lambda value, change: value - 0.5 * change, free, slope(free))
    assert rebuild(free).sigma == pytest.approx(2, abs=1e-3)
