"""How a target depends on the function's value.

A likelihood gives only its log density. `gp.exact` finds the mode and differentiates it.
"""

import abc

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxkern.solver.arrays import AnyArray


class Likelihood(eqx.Module):
    """A log density that is concave in the function's value. Its leaves are its parameters."""

    @abc.abstractmethod
    def log_density(self, y: Float[Array, " n"], values: Float[Array, " n"]) -> Float[Array, " n"]:
        """That of each target, with its constants, given the function's value on its row."""

    def slopes(self, y: Float[Array, " n"], values: Float[Array, " n"]) -> Float[Array, " n"]:
        """The first derivative of each `log_density` in its value."""
        return jax.grad(lambda at: self.log_density(y, at).sum())(values)

    def precisions(self, y: Float[Array, " n"], values: Float[Array, " n"]) -> Float[Array, " n"]:
        """The negative of the second derivative."""
        return -jax.jvp(lambda at: self.slopes(y, at), (values,), (jnp.ones_like(values),))[1]


class Normal(Likelihood):
    """Normal noise with the variance `noise`. Its posterior is exact."""

    noise: Float[AnyArray, ""]

    def log_density(self, y: Float[Array, " n"], values: Float[Array, " n"]) -> Float[Array, " n"]:
        return -((y - values) ** 2 / self.noise + jnp.log(2 * jnp.pi * self.noise)) / 2


class Bernoulli(Likelihood):
    """Labels −1 and +1, whose log odds are the function. A target between is a mean of labels."""

    def log_density(self, y: Float[Array, " n"], values: Float[Array, " n"]) -> Float[Array, " n"]:
        return ((1 + y) * jax.nn.log_sigmoid(values) + (1 - y) * jax.nn.log_sigmoid(-values)) / 2
