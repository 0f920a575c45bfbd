"""On a CPU, evaluate a large array one block at a time.

If the terms of a long sum hold a comparison, XLA's CPU back end writes them out before it adds them. For a whole array
that is a temporary of the logits' size, and five times slower. A block's terms stay in the cache, and all the sums
share one read of the inputs.

The arrays of one call have the same rank, and broadcast against each other.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.xla_metadata import set_xla_metadata

from jxent._backend import meshes

type Shape = tuple[int, ...]

# Elements in a block. A smaller one is not shared among threads, and a larger one leaves the cache.
SMALLEST, _LARGEST = 2**17, 2**19
_MOST_COLUMNS = 2**13  # A sum over a middle axis is slower if many more elements follow it.


class _Cut(NamedTuple):
    """A negative ``axis`` of this ``length``, cut into blocks of this ``size``."""

    axis: int
    length: int
    size: int

    @property
    def blocks(self) -> int:
        return -(-self.length // self.size)


def rows_in_blocks[T, R](function: Callable[[T], R], axis: int, *, is_fused: bool) -> Callable[[T], R]:
    """``function`` on blocks of whole rows. It must take any number of axes before the negative ``axis``.

    If its sums are fused with their terms, it needs blocks only for an odd number of rows: see ``_cuts``.
    """

    def cuts_for(shape: Shape) -> list[_Cut]:
        if is_fused:
            return _cuts(shape, _LARGEST, axis) if math.prod(shape) // shape[axis] % 2 else []
        has_many_columns = math.prod(shape[axis:][1:]) > _MOST_COLUMNS
        return _cuts(shape, min(_LARGEST, _MOST_COLUMNS * shape[axis]) if has_many_columns else _LARGEST, axis)

    def on_block(arrays: T, _: Array) -> R:
        # Fused with the update that stores them, a block's sums would run on one thread.
        return jax.tree.map(lambda x: apart(lambda x: x, x) if is_fused else x, function(arrays))

    return _in_blocks(function, on_block, cuts_for, summed=0)


def total[T, R](terms: Callable[[T], R], arrays: T) -> R:
    """The sum of each array that the elementwise function ``terms`` returns. It has no derivative."""
    rank = max(leaf.ndim for leaf in jax.tree.leaves(arrays))

    def sums(arrays: T) -> R:
        return jax.tree.map(lambda x: x.sum(range(-rank, 0), keepdims=True), terms(arrays))

    def block_sums(arrays: T, is_new: Array) -> R:
        # XLA's reduction library is slow with a mask that it has to broadcast, so first sum the axes that share it.
        shared = [axis for axis in range(-rank, 0) if is_new.shape[axis] == 1]
        parts = jax.tree.map(lambda x: jnp.where(is_new, x.sum(shared, keepdims=True), 0), terms(arrays))
        return jax.tree.map(lambda x: x.sum(range(-rank, 0), keepdims=True), parts)

    aligned = jax.tree.map(lambda x: lax.broadcast_to_rank(x, rank), arrays)
    on_cpu = _in_blocks(sums, block_sums, lambda shape: _cuts(shape, _LARGEST), summed=rank)
    totals = sums(aligned) if meshes.may_be_split(arrays) else lax.platform_dependent(aligned, cpu=on_cpu, default=sums)
    return jax.tree.map(jnp.squeeze, totals)


def _in_blocks[T, R](
    on_all: Callable[[T], R], on_block: Callable[[T, Array], R], cuts_for: Callable[[Shape], list[_Cut]], summed: int
) -> Callable[[T], R]:
    """``on_block`` on each block, with its results added along the last ``summed`` axes; or else ``on_all``."""

    @jax.custom_batching.custom_vmap
    def blocked(arrays: T) -> R:
        shape = jnp.broadcast_shapes(*(leaf.shape for leaf in jax.tree.leaves(arrays)))
        can_cut = not (meshes.may_be_split(arrays) or jax.export.is_symbolic_dim(math.prod(shape)))
        cuts = cuts_for(shape) if can_cut else []
        return _visit_blocks(on_block, arrays, cuts, summed) if cuts else on_all(arrays)

    @blocked.def_vmap
    def treat_as_another_axis(size: int, batched: Any, arrays: T) -> tuple[R, Any]:
        results = blocked(jax.tree.map(lambda x, is_batched: x if is_batched else x[None], arrays, *batched))
        results = jax.tree.map(lambda x: jnp.broadcast_to(x, (size, *x.shape[1:])), results)
        return results, jax.tree.map(lambda _: True, results)

    return blocked


def _visit_blocks[T, R](function: Callable[[T, Array], R], arrays: T, cuts: list[_Cut], summed: int) -> R:
    """A last block overlaps the one before it, so that all have one shape and ``function`` is compiled once.

    The function's second argument is False on the overlap. A summed axis of its results has one slot for each block.
    """
    grid, rank = [cut.blocks for cut in cuts], jax.tree.leaves(arrays)[0].ndim

    @jax.jit  # So that it is traced once for its shapes and for the loop.
    def visit(number: Array) -> tuple[R, list[Array]]:
        starts, slots, is_new = [], [], jnp.ones((1,) * rank, bool)
        for i, cut in enumerate(cuts):
            index = lax.rem(lax.div(number, np.int32(math.prod(grid[i + 1 :]))), np.int32(cut.blocks))
            starts.append(jnp.minimum(index * cut.size, cut.length - cut.size))
            slots.append(index if -cut.axis <= summed else starts[-1])
            if -cut.axis <= summed:
                offsets = jnp.arange(cut.size, dtype=jnp.int32).reshape(-1, *[1] * (-cut.axis - 1))
                is_new &= lax.broadcast_to_rank(starts[-1] + offsets >= index * cut.size, rank)
        return function(jax.tree.map(functools.partial(_block, cuts, starts), arrays), is_new), slots

    def room_for(part: Any) -> Array:
        shape = _along(cuts, [cut.blocks if -cut.axis <= summed else cut.length for cut in cuts], part.shape)
        return meshes.vary(jnp.zeros(shape, part.dtype), part.manual_axis_type.varying)

    def turn(results: R, number: Array) -> tuple[R, None]:
        parts, slots = visit(number)
        corner = _along(cuts, slots, [np.int32(0)] * rank)
        put = functools.partial(lax.dynamic_update_slice, start_indices=corner, allow_negative_indices=False)
        return jax.tree.map(put, results, parts), None

    numbers = jnp.arange(math.prod(grid), dtype=jnp.int32)
    results, _ = lax.scan(turn, jax.tree.map(room_for, meshes.result_types(visit, numbers[0])[0]), numbers)
    return jax.tree.map(lambda x: x.sum(range(-summed, 0), keepdims=True), results) if summed else results


def _cuts(shape: Shape, largest: int, whole_axis: int | None = None) -> list[_Cut]:
    """Cut the leading axes, one after another, until a block is small enough."""
    elements, cuts = math.prod(shape), []
    # Threads would share a single row unevenly, so a block has at least two.
    limit = max(min(max(elements // 16, SMALLEST), largest), 2 * shape[whole_axis] if whole_axis else 0)
    for axis in range(-len(shape), 0):
        if elements > limit and shape[axis] > 1 and axis != whole_axis:
            size = max(1, limit * shape[axis] // elements)
            # XLA does not vectorise a loop that its threads cannot share evenly, which is seven times slower.
            cuts.append(_Cut(axis, shape[axis], size - size % 192 if size > 1024 else size))
            elements = elements // shape[axis] * cuts[-1].size
    return cuts


def _along(cuts: list[_Cut], values: Sequence[Any], others: Sequence[Any]) -> list[Any]:
    """An entry for each axis: from ``values`` where it is cut, and from ``others`` elsewhere."""
    chosen = {cut.axis: value for cut, value in zip(cuts, values, strict=True)}
    return [chosen.get(axis, others[axis]) for axis in range(-len(others), 0)]


def _block(cuts: list[_Cut], starts: list[Array], x: Array) -> Array:
    """An axis of size 1 is shared by all blocks, as the slice clamps its start to 0."""
    sizes = _along(cuts, [min(cut.size, x.shape[cut.axis]) for cut in cuts], x.shape)
    return lax.dynamic_slice(x, _along(cuts, starts, [np.int32(0)] * x.ndim), sizes, allow_negative_indices=False)


def apart[R](function: Callable[..., R], *arguments: Any) -> R:
    """A call that XLA does not inline, so that nothing is fused or moved across it."""
    return set_xla_metadata(jax.jit(function)(*arguments), inlineable="false")
