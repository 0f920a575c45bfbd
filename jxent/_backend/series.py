"""A ``log1p`` for the one range that the losses need. XLA's serves every range, and takes three times as long."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

# The coefficients of (log(1 + x) - x) / x² on [0, 1], highest first. Their error is far below float32's rounding.
_FIT = np.polynomial.Chebyshev.interpolate(lambda x: (np.log1p(x) - x) / x**2, 11, domain=[0, 1])
_COEFFICIENTS = _FIT.convert(kind=np.polynomial.Polynomial).coef[::-1].tolist()


@jax.custom_jvp
def log1p(x: Array) -> Array:
    """``log(1 + x)`` for ``x`` in [0, 1]."""
    if x.dtype != jnp.float32:
        return jnp.log1p(x)
    polynomial = functools.reduce(lambda total, coefficient: total * x + coefficient, _COEFFICIENTS)
    # If x is an exponential, XLA would turn x * x into a second one.
    return x + x * (x * polynomial)


# Where JAX 0.11 drops this rule, as ``old_jax`` explains, the polynomial's own derivatives stand in.
log1p.defjvps(lambda tangent, _, x: tangent / (1 + x))
