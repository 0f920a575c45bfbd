"""What XLA recomputes, and what it shares.

It recomputes the caller's logits inside each pass, and may round them differently each time. And it merges equal
expressions: left alone, it would share the forward pass's exponentials with the backward pass, through temporaries of
the logits' size, although computing them again is faster.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jxent._backend import blocks, meshes, old_jax
from jxent._pytrees import restrict

# The longest rows whose gradient XLA unrolls, if each entry takes an exponential and no extra step, one, two, and more.
_UNROLLED = (15, 13, 8, 4)


def widened(x: Array, dtype: np.dtype) -> Array:
    """``x`` in a ``dtype`` that is at least as wide, rounded as it would be if it were stored first.

    One rounding matters only for huge logits, such as a row that is all -1e9 and then divided by a temperature.
    """
    if x.dtype == dtype:
        return behind_select(x)  # Or the caller's last product and our first subtraction become one fused multiply-add.
    stored = jnp.finfo(x.dtype)
    return lax.reduce_precision(x.astype(dtype), 8, stored.nmant) if stored.bits == 16 else x.astype(dtype)


def widened_by_bits(x: Array) -> Array:
    """bfloat16 as float32. With ``astype`` XLA may skip the caller's rounding, or fail to unroll the loop."""
    if x.dtype != jnp.bfloat16:
        return x
    upper_half = lax.bitcast_convert_type(x, jnp.uint16).astype(jnp.uint32) << 16
    return lax.bitcast_convert_type(upper_half, jnp.float32)


def behind_select(x: Array) -> Array:
    """The same values. Arithmetic cannot be merged across the select, which costs no memory."""
    return lax.select(x != x, -x, x)


def behind_barrier[T](small_arrays: T) -> T:
    """The same values, which the compiler does not recognise, so that it shares nothing computed from them."""
    return jax.tree.map(lax.optimization_barrier, small_arrays)


def in_one_loop(gradient: Array, axis: int, extra_steps: int) -> Array:
    """The same values. A CPU computes them in one flat loop if their rows, on the negative ``axis``, would be slow.

    ``extra_steps`` is about how much more than an exponential each entry takes. The price of a flat loop is that the
    gradient is stored, even if the caller goes on to scale it.
    """
    size, length = gradient.size, gradient.shape[-1]
    if axis != -1 or meshes.may_be_split(gradient) or jax.export.is_symbolic_dim(size) or length > 16:
        return gradient
    # XLA vectorises along rows of 16 or more, and across rows that it can unroll and its threads can share evenly.
    is_rolled = _UNROLLED[min(extra_steps, len(_UNROLLED) - 1)] < length < 16
    is_even_only_if_flat = size >= blocks.SMALLEST and size % 2 == 0 and size // length % 2 == 1
    if not (is_rolled or is_even_only_if_flat):
        return gradient
    return lax.platform_dependent(
        gradient, cpu=lambda x: lax.optimization_barrier(x.ravel()).reshape(x.shape), default=lambda x: x
    )


def elementwise[T, R](function: Callable[[T], R], arrays: T, summed: bool) -> R:
    """An elementwise ``function`` of ``arrays`` or, if ``summed``, the sum of each of its results."""
    shapes = {leaf.shape for leaf in jax.tree.leaves(arrays) if leaf.size != 1}
    if (
        len(shapes) == 1
        and len(shape := shapes.pop()) > 1
        and shape[-1] in range(64)
        and not meshes.may_be_split(arrays)
    ):
        # A CPU vectorises only along the last axis, so a short one is merged with the others.
        results = elementwise(function, jax.tree.map(lambda x: x.ravel() if x.ndim else x, arrays), summed)
        return results if summed else jax.tree.map(lambda x: x.reshape(shape), results)

    def times_one(x: Array) -> Array:
        """A barrier on a large array would force it into memory, so it goes on a factor of 1."""
        return x * behind_barrier(jnp.ones((), x.dtype)) if jnp.issubdtype(x.dtype, jnp.floating) else x

    def again(arrays: T) -> R:
        results = function(jax.tree.map(times_one, arrays))
        return jax.tree.map(jnp.sum, results) if summed else results

    def push(arrays: T, _: R, tangents: T) -> R:
        moving = [not isinstance(tangent, SymbolicZero) for tangent in jax.tree.leaves(tangents)]
        return jax.jvp(*restrict(again, arrays, moving), restrict(again, tangents, moving)[1])[1]

    def value(arrays: T) -> R:
        # The select keeps the terms' products from XLA's reduction library, which is slow at them.
        return blocks.total(lambda x: jax.tree.map(behind_select, function(x)), arrays) if summed else function(arrays)

    return old_jax.with_jvp(value, push)(arrays)
