"""Visit the kept positions in chunks, so that only one chunk's logits exist at a time.

The loop has a trip count that depends on the mask, and so no reverse derivative. It differentiates each chunk itself,
while the logits are at hand.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jxent._backend import meshes
from jxent._backend.meshes import Axes
from jxent._head.chunk import ChunkLoss, Operands, Outputs, Request, Results, select_rows
from jxent._head.label_against_rest import Attempt
from jxent._pytrees import is_none

_Carry = tuple[Array, Results, Attempt | None]  # The number of positions done, and the results so far.

# The logits or hidden states in a chunk, and the least positions. Each chunk reads and writes the kernel's whole
# gradient, so one with fewer positions is bound by memory, not by the matmuls.
_CPU = (2**21, 512)
_ACCELERATOR = (2**27, 2048)  # On an H100 larger chunks save little time.
_LEAST_SPLIT = 256  # The quarters of a smaller chunk would save nothing.


@dataclasses.dataclass(frozen=True)
class Loop:
    """Its methods take operands with one axis of positions. Outputs are 0 at the positions not to ``keep``."""

    chunk_loss: ChunkLoss
    chunk_size: int | None
    lockstep: Axes  # Mesh axes whose devices must take equally many turns, because each turn holds a collective.

    def run(self, operands: Operands, keep: Array, request: Request) -> Results:
        """The results of all chunks together. The ``saved`` gradients hold the kept positions first."""
        chunks = _Chunks(operands, keep, self.lockstep)
        has_positions = operands._replace(label=None).map(lambda _: True, lambda _: False)

        @jax.jit  # So that it is traced once for its shapes and for the loop.
        def evaluate(index: Array, attempt: Attempt | None) -> tuple[Results, Attempt | None]:
            cotangents = jax.tree.map(lambda x: x.at[index].get(mode="fill", fill_value=0), request.cotangents)
            return self.chunk_loss(chunks.take(index), request._replace(cotangents=cotangents), attempt)

        def turn(order: Array, size: int, carry: _Carry) -> _Carry:
            start, totals, attempt = carry
            index, slots = lax.dynamic_slice_in_dim(order, start, size), start + jnp.arange(size, dtype=start.dtype)
            parts, attempt = evaluate(index, attempt)

            def add_gradient(total: Array | None, part: Array, is_per_position: bool) -> Array | None:
                return None if total is None else _put(index, total, part) if is_per_position else total + part

            totals = Results(
                jax.tree.map(functools.partial(_put, index), totals.outputs, parts.outputs),
                jax.tree.map(add_gradient, totals.gradients, parts.gradients, has_positions, is_leaf=is_none),
                jax.tree.map(functools.partial(_put, slots), totals.saved, parts.saved),
            )
            return start + (size if attempt is None else jnp.where(attempt.is_second, 0, size)), totals, attempt

        def first_attempt(index: Array) -> Attempt | None:
            return None if operands.label is None else Attempt.first(index, self.chunk_loss.matmuls.dtype)

        def is_left(spare: int, carry: _Carry) -> Array:
            return chunks.count - carry[0] > spare

        def run(size: int) -> Results:
            order, start = kept_first(keep, size), jnp.zeros_like(chunks.count)
            parts = meshes.result_types(evaluate, order[:size], first_attempt(order[:size]))[0]
            rows = functools.partial(chunks.zeros, keep)
            gradients = parts.gradients.map(rows, functools.partial(chunks.zeros, None))
            totals = Results(jax.tree.map(rows, parts.outputs), gradients, jax.tree.map(rows, parts.saved))
            # A part-filled chunk costs as much as a full one, so less than half of one goes in quarters.
            for width, spare in [(size, size // 2), (size // 4, 0)] if size >= _LEAST_SPLIT else [(size, 0)]:
                carry, body = (start, totals, first_attempt(order[:width])), functools.partial(turn, order, width)
                start, totals, _ = lax.while_loop(functools.partial(is_left, spare), body, carry)
            return totals

        return self._with_chunk_size(run, operands, keep.size)

    def scan(self, operands: Operands, keep: Array) -> Outputs:
        """The outputs from a loop of fixed length, which JAX can differentiate in any mode, to any order."""
        outputs = self._scan(operands, keep)
        # A position that turns out not to count would leak its NaN into the gradient, so it is left out of a second go.
        return (
            outputs
            if outputs.dropped is None
            else outputs._replace(loss=self._scan(operands, keep & ~outputs.dropped).loss)
        )

    def _scan(self, operands: Operands, keep: Array) -> Outputs:
        # Widened out here, the kernel's gradient is summed over the chunks before it is rounded.
        dtype = self.chunk_loss.matmuls.dtype
        operands = operands._replace(heads=jax.tree.map(lambda x: x.astype(dtype), operands.heads))
        chunks = _Chunks(operands, keep, self.lockstep)

        def evaluate(index: Array) -> Outputs:
            outputs = self.chunk_loss(chunks.take(index), Request.nothing(operands), None)[0].outputs
            return meshes.vary(outputs, meshes.varying(index))

        @functools.partial(jax.checkpoint, prevent_cse=False)
        def turn(start_and_index: tuple[Array, Array]) -> Outputs:
            start, index = start_and_index
            zeros = jax.tree.map(functools.partial(chunks.zeros, index), meshes.result_types(evaluate, index))
            return lax.cond(start < chunks.count, evaluate, lambda _: zeros, index)

        def run(size: int) -> Outputs:
            order = kept_first(keep, -keep.size % size)
            outputs = lax.map(turn, (jnp.arange(0, keep.size, size, jnp.int32), order.reshape(-1, size)))
            return jax.tree.map(
                lambda x: _put(order, chunks.zeros(keep, jax.typeof(x[0])), lax.collapse(x, 0, 2)), outputs
            )

        return self._with_chunk_size(run, operands, keep.size)

    def _with_chunk_size[T](self, run: Callable[[int], T], operands: Operands, count: int) -> T:
        width = max(max(head.kernel.shape) for head in operands.heads)
        on_cpu, elsewhere = (
            min(count, self.chunk_size or _chunk_size(width, *budget)) for budget in (_CPU, _ACCELERATOR)
        )
        if on_cpu == elsewhere:
            return run(on_cpu)
        return lax.platform_dependent(cpu=lambda: run(on_cpu), default=lambda: run(elsewhere))


class _Chunks:
    """Reads chunks. Their padding copies a kept position, because a loss may give NaN on anything else."""

    def __init__(self, operands: Operands, keep: Array, lockstep: Axes) -> None:
        self.operands, self.size, self.count = operands, keep.size, keep.sum(dtype=jnp.int32)
        self.first, self.borrowed = jnp.argmax(keep).astype(jnp.int32), None
        if lockstep:  # A device that keeps nothing takes its turns too, so the busiest one lends its padding to all.
            lender = jnp.argmax(lax.all_gather(self.count, lockstep))
            self.borrowed = operands.map(lambda x: lax.all_gather(x[self.first], lockstep)[lender], lambda _: None)
            self.count = lax.pmax(self.count, lockstep)

    def zeros(self, positions: Array | None, part: Any) -> Array:
        """Zeros of the type of a chunk's ``part``. With ``positions``, there is a row for each of those."""
        shape = part.shape if positions is None else (len(positions), *part.shape[1:])
        # Constant zeros would be hoisted out of the caller's scan and copied at each step, at twice the memory.
        zeros = jnp.broadcast_to((self.count < 0).astype(part.dtype), shape)
        return meshes.vary(zeros, meshes.varying(positions) | part.manual_axis_type.varying)

    def take(self, index: Array) -> Operands:
        is_real = index < self.size
        in_range = jnp.where(is_real, index, self.first)
        chunk = self.operands.map(lambda x: x.at[in_range].get(mode="promise_in_bounds"))
        if self.borrowed is None:
            return chunk
        return jax.tree.map(
            lambda padding, x: x if padding is None else select_rows(is_real, x, padding[None]),
            self.borrowed,
            chunk,
            is_leaf=is_none,
        )


def kept_first(keep: Array, extra: int) -> Array:
    """The indices of the kept positions, then an index that is out of range, for ``extra`` more than all positions."""
    return jnp.nonzero(keep, size=keep.size + extra, fill_value=keep.size)[0].astype(jnp.int32)


def _put(index: Array, whole: Array, rows: Array) -> Array:
    return whole.at[index].set(rows, mode="drop")


def _chunk_size(width: int, elements: int, least: int) -> int:
    """The most positions of this ``width``, as a power of two, that fit in ``elements``; or else ``least``."""
    return max(least, 2 ** int(math.log2(max(1, elements // width))))
