"""Sums and maxima that XLA's CPU back end computes without a temporary. Other platforms get the plain ones.

That back end fuses the terms of a long reduction only if they are pure arithmetic, so such terms use ``step`` and
``gate`` where ``jnp.where`` would be natural. Its ``minimum`` and ``maximum`` can lose a NaN, so a NaN must reach a
sum through products and sums.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.xla_metadata import set_xla_metadata

Term = Callable[[], Array]
"""The terms of a reduction. It is a function so that each reduction computes its own, rather than share an array."""

SHORT = 22  # An axis up to this long is unrolled, and its terms may be anything.
_LARGE = 2**17  # A smaller temporary stays in the cache.


def step(value: Array) -> Array:
    """1 where ``value`` is positive, else 0."""
    return jnp.minimum(jnp.maximum(value, 0) * (1 / float(jnp.finfo(value.dtype).tiny)), 1)


def gate(value: Array, is_open: Array) -> Array:
    """``value`` where ``is_open`` is 1, and at most 0 where it is 0, even if ``value`` is +inf."""
    return jnp.minimum(value, is_open / (1 - is_open))


def sum_rows(term: Term, length: int) -> Array:
    """The sum over axis 0, which has this ``length``. Not for differentiation."""
    return _reduce(term, length, jnp.sum, 0.0, lambda a, b: lax.select(a != a, a, a + b))


def max_rows(term: Term, length: int) -> Array:
    return _reduce(term, length, jnp.max, -np.inf, lambda a, b: lax.select(a > b, a, b))


def _reduce(
    term: Term, length: int, reduce: Callable[..., Array], start: float, combine: Callable[..., Array]
) -> Array:
    def plain() -> Array:
        return reduce(term(), 0)

    def unrolled() -> Array:
        # XLA unrolls and fuses a reduction that it does not recognise. It could not all-reduce one, though.
        terms = term()
        return lax.reduce(terms, np.array(start, terms.dtype), combine, (0,))

    def isolated() -> Array:
        # Inlined, two passes would share `logits - peak` through a temporary of the logits' size.
        return set_xla_metadata(jax.jit(plain)(), inlineable="false")

    return lax.platform_dependent(
        cpu=unrolled if length <= SHORT and jax.device_count() == 1 else isolated, default=plain
    )


def count(mask: Array, dtype: np.dtype) -> Array:
    """How many entries of ``mask`` are true."""

    def plain() -> Array:
        return mask.astype(dtype).sum()

    def fused() -> Array:
        # Only a reduction of several operands takes in the comparisons behind a mask. Both must be used.
        ones, zero = mask.astype(jnp.int32), np.int32(0)
        number, some = lax.reduce(
            (ones, -ones), (zero, zero), lambda a, b: (a[0] + b[0], a[1] | b[1]), range(mask.ndim)
        )
        return (number & some).astype(dtype)

    if not _LARGE <= mask.size < 2**31 or jax.device_count() > 1:
        return plain()
    return lax.platform_dependent(cpu=fused, default=plain)
