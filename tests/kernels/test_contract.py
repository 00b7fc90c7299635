"""The contract test passes a sound kernel of a user's, and catches each kind of broken one."""

import jax
import jax.numpy as jnp
import pytest

import jaxkern as jk


class Cauchy(jk.Radial):
    sigma: float = jk.length()
    declared = jk.Validity.PSD

    def profile(self, u2):
        return 1 / (1 + u2)


class Overclaimed(Cauchy):
    def profile(self, u2):
        return 1 / (1 + u2**4)


class WrongBlock(Cauchy):
    def block(self, A, B):
        return 2 * super().block(A, B)


class CentresItself(Cauchy):
    def prepare(self, X, origin):
        return super().prepare(X, X.mean(axis=0))


class Promotes(Cauchy):
    def profile(self, u2):
        return super().profile(u2.astype(jnp.float64))


class HidesSlope(Cauchy):
    def profile(self, u2):
        return super().profile(u2 / 2 + jax.lax.stop_gradient(u2) / 2)


def test_a_new_kernel_needs_no_more_than_its_formula():
    jk.check_contract(Cauchy())
    assert repr(jk.parse("Cauchy(2) + Linear()")) == "Cauchy(sigma=2.0) + Linear()"


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (Overclaimed(1.0), "declares that it is PSD. Indefinite"),
        (WrongBlock(1.0), "block that differs"),
        (CentresItself(1.0), "depends on others"),
        (Promotes(1.0), "into float64"),
        (HidesSlope(1.0), "derivative of .* but a slope of"),
        (jk.Function(lambda _, x, z: jnp.log(x @ z)), "values that are not finite"),
        (jk.Function(lambda _, x, z: -jnp.linalg.norm(x - z)), "gradient to the rows"),
    ],
)
def test_a_broken_kernel_is_caught(kernel, message):
    with pytest.raises(AssertionError, match=message):
        jk.check_contract(kernel, n_features=2)
