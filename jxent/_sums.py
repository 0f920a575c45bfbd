"""Sums and maxima that XLA's CPU back end computes without a temporary. Other platforms get the plain ones.

That back end fuses the terms of a long reduction only if they are pure arithmetic, so such terms use ``step`` and
``gate`` where ``jnp.where`` would be natural. Its ``minimum`` and ``maximum`` can lose a NaN, so a NaN must reach a
sum through products and sums.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.xla_metadata import set_xla_metadata

Term = Callable[..., Array]
"""Computes the terms of a reduction from its operands. Those of the highest rank have the axis to be reduced."""

SHORT = 22  # An axis up to this long is unrolled, and its terms may be anything.
_TILE = 2**15  # Along a longer axis, XLA's fused reduction writes out every intermediate and is ten times slower.
_BLOCK = 2**11
_LARGE = 2**17  # A smaller temporary stays in the cache.


def step(value: Array) -> Array:
    """1 where ``value`` is positive, else 0."""
    return jnp.minimum(jnp.maximum(value, 0) * (1 / float(jnp.finfo(value.dtype).tiny)), 1)


def gate(value: Array, is_open: Array) -> Array:
    """``value`` where ``is_open`` is 1, and at most 0 where it is 0, even if ``value`` is +inf."""
    return jnp.minimum(value, is_open / (1 - is_open))


class Monoid(NamedTuple):
    reduce: Callable[[Array, int], Array]
    start: float
    combine: Callable[[Array, Array], Array]  # With a select, so that XLA does not recognise it.


SUM = Monoid(jnp.sum, 0.0, lambda a, b: lax.select(a != a, a, a + b))
MAX = Monoid(jnp.max, -np.inf, lambda a, b: lax.select(a > b, a, b))


def reduce_rows(monoid: Monoid, term: Term | None, *operands: Any) -> Array:
    """Reduce ``term(*operands)``, or else the only operand, over axis 0. Not for differentiation."""
    widest = max(jax.tree.leaves(operands), key=jnp.ndim)
    length, terms = len(widest), term or (lambda operand: operand)

    @jax.jit  # So that it is traced once for all platforms.
    def plain(*operands: Any) -> Array:
        return monoid.reduce(terms(*operands), 0)

    def unrolled(*operands: Any) -> Array:
        # XLA unrolls and fuses a short reduction that it does not recognise.
        values = terms(*operands)
        return lax.reduce(values, np.array(monoid.start, values.dtype), monoid.combine, (0,))

    def isolated(*operands: Any) -> Array:
        # Inlined, two passes would share `logits - peak` through a temporary of the logits' size.
        return set_xla_metadata(plain(*operands), inlineable="false")

    def blocked(*operands: Any) -> Array:
        def block(start: Array | int, size: int) -> Array:
            def window(x: Array) -> Array:
                return lax.dynamic_slice_in_dim(x, start, size) if x.ndim == widest.ndim else x

            # Inlined, the widening of bfloat16 would be hoisted out of the loop, as a copy of the whole array.
            return set_xla_metadata(jax.jit(lambda: plain(*jax.tree.map(window, operands)))(), inlineable="false")

        blocks = (length - 1) // _BLOCK
        last = block(blocks * _BLOCK, length - blocks * _BLOCK)
        # Stacked, since a running total over thousands of blocks would lose digits.
        whole = lax.map(lambda start: block(start, _BLOCK), jnp.arange(blocks, dtype=jnp.int32) * _BLOCK)
        return monoid.combine(monoid.reduce(whole, 0), last)

    on_cpu = isolated
    if jax.device_count() == 1:  # The other two could not be split among devices.
        on_cpu = unrolled if length <= SHORT else blocked if term and length > _TILE else isolated
    return lax.platform_dependent(*operands, cpu=on_cpu, default=plain)


def count(mask: Array, dtype: np.dtype) -> Array:
    """How many entries of ``mask`` are true."""

    def plain() -> Array:
        return mask.astype(dtype).sum()

    def fused() -> Array:
        # Only a reduction of several operands takes in the comparisons behind a mask. Both must be used.
        # The barrier keeps the compiler from folding a constant mask, which takes it seconds per million.
        ones, zero = lax.optimization_barrier(mask).astype(jnp.int32), np.int32(0)
        number, some = lax.reduce(
            (ones, -ones), (zero, zero), lambda a, b: (a[0] + b[0], a[1] | b[1]), range(mask.ndim)
        )
        return (number & some).astype(dtype)

    if not _LARGE <= mask.size < 2**31 or jax.device_count() > 1:
        return plain()
    return lax.platform_dependent(cpu=fused, default=plain)
