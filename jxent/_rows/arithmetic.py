"""Elementwise functions whose values and derivatives stay accurate at the ends of their ranges."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jxent._backend import series

FAR = 1e15  # As far as infinity for exp, yet 0 * FAR * FAR, which a second derivative may form, is still 0.


def finite_or(value: Array, stand_in: float) -> Array:
    """``value``, or ``stand_in`` if it is NaN or beyond FAR. A zero cotangent would not cancel such a value."""
    return jnp.where(jnp.abs(value) < FAR, value, stand_in)


def exp_of_log_prob(log_prob: Array) -> Array:
    """A probability for a backward pass. It is finite even for a dropped row, whose logarithms may be anything."""
    # A real one is at most a rounding above 0. Any bound well above that, and below overflow, would do.
    return jnp.exp(jnp.where(log_prob < 30, log_prob, -FAR))


def log_or_far(value: Array) -> Array:
    """The logarithm, with -FAR in place of -inf."""
    is_zero = value == 0
    return jnp.where(is_zero, -FAR, jnp.log(jnp.where(is_zero, 1, value)))


def times(weight: Array, loss: Array) -> Array:
    """``weight · loss``, where 0 · inf is 0. An infinite loss gives its weight no derivative."""
    infinite = jnp.abs(loss) > jnp.finfo(loss.dtype).max  # jnp.isinf would make an inf for `debug_infs` to find.
    return jnp.where(infinite, lax.stop_gradient(weight), weight) * jnp.where(infinite & (weight == 0), 0, loss)


class BinaryNlls(NamedTuple):
    """``-log p`` and ``-log(1 - p)``, each less a finite part that they share."""

    own_if_one: Array
    own_if_zero: Array
    shared: Array
    # p and 1 - p, each times exp(shared).
    weight_of_one: Array
    weight_of_zero: Array

    @classmethod
    def of_logit(cls, logit: Array) -> BinaryNlls:
        """For ``p = sigmoid(logit)`` they are ``softplus(∓logit) = relu(∓logit) + log1p(exp(-|logit|))``.

        Every select tests the same side of 0, so JAX's derivatives of these are exact to all orders, at 0 too.
        """
        positive = logit > 0
        odds = jnp.exp(jnp.where(positive, -logit, logit))  # Those of the less likely outcome.
        own = jnp.where(positive, 0, -logit), jnp.where(positive, logit, 0)
        return cls(*own, series.log1p(odds), jnp.where(positive, 1, odds), jnp.where(positive, odds, 1))

    def if_one(self) -> Array:
        return self.own_if_one + self.shared

    def if_zero(self) -> Array:
        return self.own_if_zero + self.shared
