"""Logarithms and powers of positive numbers so small that JAX's own second derivatives overflow.

Those form ``x**-2`` on its own, although the tangent or cotangent beside it is as small as ``x``, or 0. Here ``x`` is
split into a constant and a 1 that carries its derivatives, so that each order divides by ``x`` once more, in turn.
"""

import jax.numpy as jnp
from jax import Array, lax

from jxent._derivatives import with_slopes


def _ones(x: Array) -> Array:
    # A constant to the compiler, but not to vmap, which fails on a constant whose tangent is batched.
    ones = jnp.ones_like(x)
    return lax.select(x > 0, ones, ones)


_one = with_slopes(_ones, lambda t, _, x: t / lax.stop_gradient(x))


def log(x: Array) -> Array:
    return jnp.log(lax.stop_gradient(x)) + jnp.log(_one(x))


# Split only in the derivative: a first derivative that went through the power itself could underflow.
power = with_slopes(
    lambda x, exponent: x**exponent,
    lambda t, _, x, exponent: t * (exponent * lax.stop_gradient(x) ** (exponent - 1)) * _one(x) ** (exponent - 1),
    lambda t, result, x, _: t * (result * log(x)),
)
