"""Walk the kept positions in chunks, so that only one chunk's logits exist at a time. Knows no loss option.

A ``chunk_loss`` maps a chunk's logits to per-position outputs, one of them ``"loss"``. The walk differentiates it
inside the loop, while the logits are at hand.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jxent import _sharding
from jxent._classes import Classes
from jxent._derivatives import Arrays, nonzero
from jxent._projection import Head, Projection

# The logits in a chunk, and the least positions. Each chunk reads and writes the kernel's whole gradient, so one with
# fewer positions is bound by memory, not by the matmuls.
_CPU = (2**21, 512)
_ACCELERATOR = (2**29, 2048)
_LEAST_SPLIT = 256  # The quarters of a smaller chunk would save nothing.


class Operands(NamedTuple):
    heads: tuple[Head, ...]
    positions: Any  # Arrays of the positions' shape. All zeros must mean a dropped position.
    shared: Any  # Scalars, and vectors over the classes.

    def map(self, on_positions: Callable[[Array], Any], on_shared: Callable[[Array], Any]) -> "Operands":
        """Apply one function to the arrays that have position axes, and another to the rest."""
        heads = tuple(
            Head(on_positions(head.hidden), *jax.tree.map(on_shared, (head.kernel, head.bias))) for head in self.heads
        )
        return Operands(heads, jax.tree.map(on_positions, self.positions), jax.tree.map(on_shared, self.shared))


ChunkLoss = Callable[[tuple[Array, ...], Any, Any, Classes], Arrays]


@dataclasses.dataclass(frozen=True)
class Walk:
    chunk_loss: ChunkLoss
    projection: Projection
    chunk_size: int | None
    summed: bool  # Whether only the sum of "loss" is wanted.
    forward_mode: bool
    class_axes: tuple[str, ...]

    def __call__(self, operands: Operands, keep: Array) -> Arrays:
        """The chunk loss's outputs at every position, and 0 at those not to ``keep``."""
        batch_axes = _sharding.varying((operands, keep)) - set(self.class_axes)
        # Marked out here, the gradients are summed over the devices once, after the loop.
        operands, keep = _sharding.vary((operands, keep), batch_axes)
        operands = operands._replace(heads=_sharding.vary(operands.heads, self.class_axes))
        flat = operands.map(lambda x: x.reshape(keep.size, *x.shape[keep.ndim :]), lambda x: x)
        outputs = (self._scanned if self.forward_mode else self._fused)(flat, keep.ravel())
        return {name: x if self.summed and name == "loss" else x.reshape(keep.shape) for name, x in outputs.items()}

    def _fused(self, operands: Operands, keep: Array) -> Arrays:
        @jax.custom_vjp
        def walk(operands: Operands, keep: Array) -> Arrays:
            return self._finish(self._loop(operands, keep, {}, ())[0])

        def forward(primals: Operands, mask: Any) -> tuple[Arrays, Any]:
            operands, keep = jax.tree.map(lambda primal: primal.value, (primals, mask))
            wanted = tuple(i for i, primal in enumerate(jax.tree.leaves(primals)) if primal.perturbed)
            # The cotangent of a sum is one number, so its gradients can be formed now and scaled later.
            ones = {"loss": jnp.ones_like(keep, self.projection.dtype)} if self.summed else {}
            outputs, gradients = self._loop(operands, keep, ones, wanted if self.summed else ())
            # JAX 0.10 mixes up residuals whose structure depends on what is perturbed, so that goes in their shapes.
            leaves = range(len(jax.tree.leaves(operands)))
            marks = [jnp.zeros(int(i in wanted), bool) for i in leaves]
            return self._finish(outputs), (operands, keep, marks, [gradients.get(i, jnp.zeros(0)) for i in leaves])

        def backward(saved: Any, cotangents: dict[str, Any]) -> tuple[Operands, None]:
            operands, keep, marks, unscaled = saved
            wanted, cotangents = tuple(i for i, mark in enumerate(marks) if mark.size), nonzero(cotangents)
            if self.summed and set(cotangents) == {"loss"}:
                gradients = {i: unscaled[i] * cotangents["loss"] for i in wanted}
            else:
                cotangents = {name: jnp.broadcast_to(x, keep.shape) for name, x in cotangents.items()}
                gradients = self._loop(operands, keep, cotangents, wanted)[1] if cotangents else {}
            leaves, structure = jax.tree.flatten(operands)
            rounded = [gradients[i].astype(x.dtype) if i in gradients else None for i, x in enumerate(leaves)]
            return jax.tree.unflatten(structure, rounded), None

        walk.defvjp(forward, backward, symbolic_zeros=True)
        return walk(operands, keep)

    def _loop(
        self, operands: Operands, keep: Array, cotangents: Arrays, wanted: tuple[int, ...]
    ) -> tuple[Arrays, dict[int, Array]]:
        """The outputs, and the gradients of the ``wanted`` leaves of ``operands`` for these cotangents."""
        leaves, dtype = jax.tree.leaves(operands), self.projection.dtype
        output_types = jax.eval_shape(self._evaluate, operands)
        per_position = jax.tree.leaves(operands.map(lambda _: True, lambda _: False))

        def visit(size: int, order: Array, carry: Any) -> Any:
            start, outputs, gradients = carry
            index = lax.dynamic_slice_in_dim(order, start, size)
            chunk = operands.map(functools.partial(_take, index), lambda x: x)
            values, parts = self._differentiate(chunk, {name: _take(index, x) for name, x in cotangents.items()})
            outputs = {name: outputs[name].at[index].set(x, mode="drop") for name, x in values.items()}
            gradients = {
                i: total.at[index].set(parts[i], mode="drop") if per_position[i] else total + parts[i]
                for i, total in gradients.items()
            }
            return start + size, outputs, gradients

        def run(size: int) -> Any:
            # The kept positions first, then indices out of range, which read as zeros and are not written.
            order, kept = jnp.nonzero(keep, size=keep.size + size, fill_value=keep.size)[0], keep.sum(dtype=int)
            carry = (
                jnp.zeros_like(kept),
                {name: jnp.zeros_like(keep, x.dtype) for name, x in output_types.items()},
                {i: jnp.zeros_like(leaves[i], dtype) for i in wanted},
            )
            # A part-filled chunk costs as much as a full one, so less than half of one goes in quarters.
            for width, spare in [(size, size // 2), (size // 4, 0)] if size >= _LEAST_SPLIT else [(size, 0)]:
                carry = lax.while_loop(
                    lambda carry, spare=spare: kept - carry[0] > spare,  # type: ignore[misc]
                    functools.partial(visit, width, order),
                    carry,
                )
            return carry[1:]

        return self._with_chunk_size(run, operands, keep.size)

    def _differentiate(self, chunk: Operands, cotangents: Arrays) -> tuple[Arrays, list[Array]]:
        """One chunk's outputs, and its part of the gradient of every leaf. The compiler drops the unused ones."""

        def chunk_loss(*arguments: Any) -> tuple[Arrays, Arrays]:
            outputs = self._from_logits(*arguments)
            return {name: outputs[name] for name in cotangents}, outputs

        # Through vjp even without cotangents: a Hessian-vector product needs the chunk loss's forward rule.
        logits = tuple(map(self.projection.logits, chunk.heads))
        _, pull, outputs = jax.vjp(chunk_loss, logits, chunk.positions, chunk.shared, has_aux=True)
        if not cotangents:
            return outputs, []
        on_logits, *others = pull(cotangents)
        return outputs, jax.tree.leaves((tuple(map(self.projection.pull, chunk.heads, on_logits)), others))

    def _scanned(self, operands: Operands, keep: Array) -> Arrays:
        """A loop of fixed length over all positions, which JAX can differentiate in any mode, to any order."""
        # Widened out here, the kernel's gradient is summed over the chunks before it is rounded.
        operands = operands._replace(heads=jax.tree.map(lambda x: x.astype(self.projection.dtype), operands.heads))

        @functools.partial(jax.checkpoint, prevent_cse=False)
        def visit(index: Array) -> Arrays:
            return self._evaluate(operands.map(functools.partial(_take, index), lambda x: x))

        def run(size: int) -> Arrays:
            order = jnp.where(keep, jnp.arange(keep.size), keep.size)
            order = jnp.pad(order, (0, -keep.size % size), constant_values=keep.size).reshape(-1, size)
            return {name: x.ravel()[: keep.size] for name, x in lax.map(visit, order).items()}

        return self._finish(self._with_chunk_size(run, operands, keep.size))

    def _finish(self, outputs: Arrays) -> Arrays:
        return outputs | {"loss": outputs["loss"].sum()} if self.summed else outputs

    def _from_logits(self, logits: tuple[Array, ...], positions: Any, shared: Any) -> Arrays:
        return self.chunk_loss(logits, positions, shared, Classes(logits[0].shape[1], self.class_axes))

    def _evaluate(self, chunk: Operands) -> Arrays:
        return self._from_logits(tuple(map(self.projection.logits, chunk.heads)), chunk.positions, chunk.shared)

    def _with_chunk_size(self, run: Callable[[int], Any], operands: Operands, count: int) -> Any:
        classes = operands.heads[0].kernel.shape[1]
        on_cpu, elsewhere = (
            max(1, min(count, self.chunk_size or _chunk_size(classes, *budget))) for budget in (_CPU, _ACCELERATOR)
        )
        if on_cpu == elsewhere:
            return run(on_cpu)
        return lax.platform_dependent(cpu=lambda: run(on_cpu), default=lambda: run(elsewhere))


def _take(index: Array, values: Array) -> Array:
    if len(values) == 0:  # A gather from nothing is an error, even if every index is out of range.
        return jnp.zeros_like(values, shape=(len(index), *values.shape[1:]))
    return values.at[index].get(mode="fill", fill_value=values.dtype.type(0).item())


def _chunk_size(classes: int, logits: int, least: int) -> int:
    """The power of two that gives at most this many ``logits``, or else ``least``."""
    return max(least, 2 ** int(math.log2(max(1, logits // classes))))
