"""``-log p`` from each kind of prediction that is not a row of logits."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jxent import _tiny
from jxent._derivatives import Arrays, with_pullback

_TINY = float(np.finfo(np.float32).tiny)


def of_logit(logits: Array, forward_mode: bool) -> tuple[Array, Array]:
    """``-log p`` and ``-log(1 - p)`` for ``p = sigmoid(logits)``, from one ``exp`` and one ``log1p``."""

    def measure(inputs: Arrays) -> Arrays:
        x = inputs["logits"]
        tail = jnp.log1p(jnp.exp(-jnp.abs(x)))
        return {"one": jnp.maximum(-x, 0) + tail, "zero": jnp.maximum(x, 0) + tail}

    def pullback(inputs: Arrays, outputs: Arrays, cotangents: Arrays) -> Arrays:
        # p and 1 - p share a denominator, so neither is the other taken from 1, which would lose its digits.
        x = inputs["logits"]
        odds = jnp.exp(jnp.where(x > 0, -x, x))
        for_one, for_zero = jnp.where(x > 0, 1, odds), jnp.where(x > 0, odds, 1)
        return {"logits": (cotangents.get("zero", 0) * for_one - cotangents.get("one", 0) * for_zero) / (1 + odds)}

    surprises = with_pullback(measure, pullback, {"logits": logits}, forward_mode)
    return surprises["one"], surprises["zero"]


def of_probability(probs: Array) -> Array:
    """``-log p``, with the smallest normal float32 as the floor of ``p``."""
    return -_tiny.log(jnp.where(probs < _TINY, _TINY, probs))


def of_complement(probs: Array) -> Array:
    """``-log(1 - p)``, with the same floor."""
    certain = probs >= 1
    return jnp.where(certain, -math.log(_TINY), -jnp.log1p(-jnp.where(certain, 0, probs)))


def widen(probs: Array, dtype: np.dtype, forward_mode: bool) -> Array:
    """Probabilities in ``dtype``. Their gradient, ``-1/p``, saturates where their own dtype would overflow."""
    return probs.astype(dtype) if forward_mode else _saturating(probs, probs.dtype, dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def _saturating(probs: Array, narrow: np.dtype, wide: np.dtype) -> Array:
    return probs.astype(wide)


def _saturate(narrow: np.dtype, wide: np.dtype, _: None, cotangent: Array) -> tuple[Array]:
    largest = float(jnp.finfo(narrow).max)
    return (jnp.clip(cotangent, -largest, largest).astype(narrow),)


_saturating.defvjp(lambda probs, narrow, wide: (probs.astype(wide), None), _saturate)
