"""Sums, maxima and argmaxima over the class axis, in the form that suits the compiler."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jxent._backend import blocks, gpu, meshes, recompute

# XLA's CPU back end unrolls a reduction only if it is short enough, and is ten times slower on one that it does not.
# These are the lengths for terms that are an exponential and no extra step, one, two, three, and more.
_SHORT = (21, 14, 10, 6, 4)
COSTLIEST = len(_SHORT) - 1  # The extra steps of a divergence's terms.
_STREAMED = range(2**7, 2**15 + 1)  # With fewer classes blocks are as fast, and with more they are ten times faster.
_HEAVY = 3  # From this many extra steps, the terms cost more than a transpose does.
_FEWEST_COLUMNS = 64  # With fewer positions than this, a transpose leaves too little to vectorise along.


class Reductions:
    """The forms that accelerators get. Each reduces axis 0 and keeps it with size 1."""

    def sum(self, terms: Array) -> Array:
        return gpu.in_equal_parts(functools.partial(jnp.sum, promote_integers=False), terms)

    def sum_exp_of_rest(self, row: Array, index: Array) -> Array:
        """``Σ exp`` without the entry at ``index``, which may be out of range."""
        return self.sum(exp_of_rest(row, index))

    def max(self, row: Array) -> Array:
        """It may skip a NaN, as XLA's CPU maximum does."""
        return gpu.in_equal_parts(jnp.max, row)

    def min(self, row: Array) -> Array:
        return gpu.in_equal_parts(jnp.min, row)

    def argmax(self, row: Array) -> Array:
        return gpu.argmax_in_equal_parts(row)

    def pick(self, row: Array, by_gather: Callable[[], Array], by_masked_sum: Callable[[], Array]) -> Array:
        """One entry of ``row``. A masked sum suits a split row, and on an accelerator a short one."""
        if meshes.may_be_split(row):
            return by_masked_sum()
        if jax.export.is_symbolic_dim(row.shape[0]) or len(row) > _SHORT[0]:
            return by_gather()
        return lax.platform_dependent(cpu=by_gather, default=by_masked_sum)

    def leader(self, row: Array) -> tuple[Array, Array] | None:
        """The maximum, and a class that is within 1/2 of it, if that is quicker to find than the argmax."""
        return None

    def widened(self, row: Array, dtype: np.dtype) -> Array:
        """The row in the dtype of the arithmetic, with the same rounding in every pass."""
        return recompute.widened(row, dtype)


class _ShortOnCpu(Reductions):
    """XLA fuses a short reduction with its terms if it does not recognise the combiner: twice as fast."""

    def sum(self, terms: Array) -> Array:
        return lax.reduce(terms, np.zeros((), terms.dtype), lambda a, b: lax.select(a != a, a, a + b), (0,))[None]

    def max(self, row: Array) -> Array:
        return lax.reduce(row, np.array(-np.inf, row.dtype), lambda a, b: lax.select(a > b, a, b), (0,))[None]

    def min(self, row: Array) -> Array:
        return -self.max(-row)

    def pick(self, row: Array, by_gather: Callable[[], Array], by_masked_sum: Callable[[], Array]) -> Array:
        return by_masked_sum()


class _LongOnCpu(Reductions):
    def sum(self, terms: Array) -> Array:
        """XLA hands a sum to a library, with the arithmetic before it. It is slower at most products."""
        return recompute.behind_select(terms).sum(0, terms.dtype, keepdims=True)

    def sum_exp_of_rest(self, row: Array, index: Array) -> Array:
        """The library takes the exponential too, which saves writing it out."""
        return exp_of_rest(row, index).sum(0, keepdims=True)

    def max(self, row: Array) -> Array:
        """The whole row at once, without the parts that a GPU needs."""
        return row.max(0, keepdims=True)

    def leader(self, row: Array) -> tuple[Array, Array] | None:
        if len(row) > 2**24:  # The indices must be exact as floats, whose maximum is the fast one.
            return None
        largest, indices = self.max(row), lax.broadcasted_iota(jnp.float32, row.shape, 0)
        # If a huge row is rounded differently here, so that no class is near, class 0 is as correct an anchor as any.
        is_near = row >= largest - 0.5
        return largest, self.max(jnp.where(is_near, indices, 0)).astype(jnp.int32)

    def argmax(self, row: Array) -> Array:
        """The best group of classes, then the best class in it: XLA's maximum is 30 times faster than its argmax."""
        length, width = len(row), math.isqrt(len(row))
        if length <= 32:
            return super().argmax(row)
        groups = row[: length - length % width].reshape(-1, width, *row.shape[1:])
        # The last group overlaps the one before it, so that it is as wide as the others.
        maxima = jnp.concatenate([groups.max(1), self.max(row[-width:])])
        start = jnp.minimum(super().argmax(maxima) * width, length - width)
        members = start + lax.broadcasted_iota(jnp.int32, (width, *row.shape[1:]), 0)
        return start + super().argmax(jnp.take_along_axis(row, members, 0, mode="promise_in_bounds"))


class _StreamedOnCpu(_LongOnCpu):
    """If a sum's terms hold no comparison, the library computes them as it reads the rows, and needs no blocks."""

    def sum_exp_of_rest(self, row: Array, index: Array) -> Array:
        distance = jnp.abs(lax.broadcasted_iota(row.dtype, row.shape, 0) - index.astype(row.dtype))
        return (jnp.exp(row) * jnp.minimum(distance, 1)).sum(0, keepdims=True)

    def widened(self, row: Array, dtype: np.dtype) -> Array:
        """The row is an argument of ``blocks.apart``, so it is stored and every pass reads the same bits."""
        return row.astype(dtype)


def one_hot(index: Array, size: int) -> Array:
    return lax.broadcasted_iota(jnp.int32, (size, *index.shape[1:]), 0) == index


def exp_of_rest(row: Array, index: Array) -> Array:
    """``exp(row)``, with 0 at ``index``."""
    return jnp.exp(jnp.where(one_hot(index, row.shape[0]), jnp.finfo(row.dtype).min, row))


def over_rows[T, R](
    function: Callable[[Reductions, int, T], R], arrays: T, axis: int, extra_steps: int, can_stream: bool
) -> R:
    """``function(reductions, axis, arrays)``, for a function that reduces the negative ``axis``. It has no derivative.

    ``extra_steps`` is about how much more than an exponential the terms of its sums take. ``can_stream`` says that it
    needs only a maximum and one ``sum_exp_of_rest``, whose row is plain arithmetic.
    """
    plain, rows = functools.partial(function, Reductions(), axis), jax.tree.leaves(arrays)[0]
    if meshes.may_be_split(arrays) or jax.export.is_symbolic_dim(rows.shape[axis]):
        return plain(arrays)

    def short(arrays: T) -> R:
        return function(_ShortOnCpu(), axis, jax.tree.map(recompute.widened_by_bits, arrays))

    def transposed(arrays: T) -> R:
        """With the classes before the positions, the terms are vectorised along the positions."""
        turned = jax.tree.map(functools.partial(blocks.apart, jnp.matrix_transpose), arrays)
        return jax.tree.map(jnp.matrix_transpose, function(_LongOnCpu(), -2, turned))

    # Widening a narrow type lengthens the loop that XLA has to unroll.
    is_short = rows.shape[axis] <= _SHORT[min(extra_steps + (rows.dtype.itemsize < 4), COSTLIEST)]
    on_cpu: Callable[[T], R]
    if can_stream and _streams_well(rows, axis):
        on_cpu = functools.partial(blocks.apart, functools.partial(function, _StreamedOnCpu(), axis))
    elif is_short:
        on_cpu = blocks.rows_in_blocks(short, axis, is_fused=True)
    elif extra_steps >= _HEAVY and _is_awkward(rows.shape, axis):
        on_cpu = blocks.rows_in_blocks(transposed, axis, is_fused=False)
    else:
        on_cpu = blocks.rows_in_blocks(functools.partial(function, _LongOnCpu(), axis), axis, is_fused=False)
    return lax.platform_dependent(arrays, cpu=on_cpu, default=plain)


def _streams_well(rows: Array, axis: int) -> bool:
    """Whether the library knows the dtype, and has enough to vectorise along: the classes, or the axes after them."""
    columns = math.prod(rows.shape[axis:][1:])
    if rows.dtype not in (jnp.bfloat16, jnp.float32) or jax.export.is_symbolic_dim(columns):
        return False
    return rows.shape[axis] in _STREAMED and (columns == 1 or columns >= 16)


def _is_awkward(shape: blocks.Shape, axis: int) -> bool:
    """Whether the classes are a last axis that is too short to vectorise along, while the axis before it is not."""
    # A symbolic shape cannot be cut into blocks, so its transpose would be a whole copy.
    if axis != -1 or len(shape) == 1 or jax.export.is_symbolic_dim(math.prod(shape)):
        return False
    return 9 <= shape[-1] <= 15 and shape[-2] >= _FEWEST_COLUMNS
