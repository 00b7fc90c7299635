import jax
import numpy as np
import pytest
from scipy import special

from jaxkern.kernels.catalogue.bessel import scaled_bessel

# Multiples of 1/64 have exact squares, so the phase of a large argument is not rounded.
T = np.round(64 * np.concatenate([np.linspace(0.1, 60, 300), np.geomspace(60, 1e5, 100)])) / 64
bessel = jax.jit(scaled_bessel, static_argnums=0)


def by_scipy(order, t):
    return np.exp(special.gammaln(order + 1) + order * np.log(2 / t)) * special.jv(order, t)


@pytest.mark.parametrize("order", [0, 1, 1.5, 2.3, 9, 40.5])
def test_matches_scipy_near_and_far(order):
    found, expected = bessel(order, T**2), by_scipy(order, T)
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-13)
    far = max(25, order) < T
    envelope = np.exp(special.gammaln(order + 1) + (order + 0.5) * np.log(2 / T[far]))
    assert np.abs((found - expected)[far] / envelope).max() < 1e-11


def test_half_integer_orders_are_elementary():
    np.testing.assert_allclose(bessel(-0.5, T**2), np.cos(T), rtol=0, atol=1e-14)
    np.testing.assert_allclose(bessel(0.5, T**2), np.sin(T) / T, rtol=0, atol=1e-15)


def test_a_high_order_matches_its_integral():
    # Λ is the mean of cos(t·x) under the weight (1 − x²)^(order − ½).
    x, weights = special.roots_jacobi(200, 390.5, 390.5)
    t = T[T < 600]
    expected = np.cos(t[:, None] * x) @ weights / weights.sum()
    np.testing.assert_allclose(bessel(391, t**2), expected, rtol=0, atol=1e-13)


def test_is_the_power_series_at_zero():
    t2 = np.array([0, 1e-300, 1e-20, 1e-9])
    np.testing.assert_allclose(bessel(1, t2), 1 - t2 / 8, rtol=0, atol=3e-16)
    assert bessel(1, t2)[0] == 1


def test_float32_is_as_good_as_its_dtype():
    t = T[T < 60]
    found = bessel(1, (t**2).astype(np.float32))
    assert found.dtype == np.float32
    np.testing.assert_allclose(found, by_scipy(1, t), rtol=0, atol=5e-7)


def test_derivative_matches_scipy():
    slopes = jax.jit(jax.vmap(jax.grad(lambda t: scaled_bessel(0, t**2))))(T)
    np.testing.assert_allclose(slopes, special.jvp(0, T), rtol=0, atol=1e-13)
