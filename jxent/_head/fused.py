"""The way into the fused head: its options, and turning a loss for one position into a closed function for the loop."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import eval_jaxpr

from jxent._backend import meshes
from jxent._backend.meshes import Axes
from jxent._head import batching
from jxent._head.chunk import ChunkLoss, Operands, Outputs, PositionLoss
from jxent._head.label_against_rest import Attempt
from jxent._head.layout import Layout
from jxent._head.loop import Loop
from jxent._head.matmuls import Head, Matmuls
from jxent._inputs import arrays
from jxent._inputs.arrays import AxisName
from jxent._inputs.checks import checkify_reports
from jxent._objective.reduction import Reduction
from jxent._rows import rule


@dataclasses.dataclass(frozen=True)
class Fused:
    matmuls: Matmuls
    chunk_size: int | None
    layout: Layout
    manual_class_axes: Axes  # Those that the caller's own shard_map has split, rather than the layout.

    @classmethod
    def parse(
        cls,
        heads: Sequence[Head],
        chunk_size: int | None,
        precision: lax.PrecisionLike,
        class_axis_name: AxisName,
        follow_kernel: bool,
    ) -> Fused:
        if chunk_size is not None and arrays.integer("chunk_size", chunk_size) < 1:
            raise ValueError(f"chunk_size must be a positive number of positions, or None; got {chunk_size}.")
        mesh, asked = meshes.mesh_of(heads), arrays.axis_names(class_axis_name)
        manual = tuple(name for name in asked if name not in mesh.auto_axes + mesh.explicit_axes)
        for head in heads:
            arrays.class_axis("kernel", head.kernel, 1, meshes.class_shards(manual))
        dtype = arrays.compute_dtype(*(x for head in heads for x in (head.hidden, head.kernel)))
        return cls(Matmuls(dtype, precision), chunk_size, Layout.choose(heads, asked, follow_kernel), manual)

    @property
    def class_axes(self) -> Axes:
        """All the mesh axes that split the logits which a position's loss sees."""
        return self.manual_class_axes + self.layout.classes

    def __call__(
        self, position_loss: PositionLoss, operands: Operands, keep: Array, reduction: Reduction
    ) -> tuple[Array, Any]:
        """The losses, or their sum, and the auxiliary outputs. Both are 0 at the positions not to ``keep``."""
        on_one_device = functools.partial(self._on_one_device, position_loss, reduction)
        return self.layout.run(on_one_device, operands, keep, reduction.summed)

    def _on_one_device(
        self, position_loss: PositionLoss, reduction: Reduction, operands: Operands, keep: Array
    ) -> tuple[Array, Any]:
        shape, batch_axes = keep.shape, meshes.varying((operands, keep)) - set(self.class_axes)
        flat = functools.partial(_flattened, len(shape))
        keep = lax.optimization_barrier(keep)  # The compiler would take seconds to fold the sort of a constant mask.
        # Marked out here, the gradients are summed over the devices once, after the loop.
        operands, keep = meshes.vary((operands.map(flat), flat(keep)), batch_axes)
        operands = operands._replace(heads=meshes.vary(operands.heads, self.class_axes))

        chunk_loss, captured = self._close(position_loss, operands)
        if extra_axes := meshes.varying(captured) - batch_axes - set(self.class_axes):
            operands, keep = meshes.vary((operands, keep), batch_axes := batch_axes | extra_axes)
            chunk_loss, captured = self._close(position_loss, operands)
        operands = operands._replace(shared=(operands.shared, captured))
        # A captured array could not be marked before it was used, so its gradient is summed inside the loop.
        unmarked = any(batch_axes - meshes.varying(x) for x in captured if isinstance(x, jax.core.Tracer))
        loop = Loop(chunk_loss, self.chunk_size, lockstep=tuple(sorted(batch_axes)) if unmarked else ())

        # That sum mixes the devices' gradients, which is right only if their losses will be added too.
        summed = reduction.summed and set(loop.lockstep) <= {*reduction.axis_names, *self.layout.batch_axes}
        if rule.forward_mode.value:
            losses, aux, _ = loop.scan(operands, keep)
        else:
            losses, aux = batching.foldable(loop, summed, operands, keep)
        unflat = functools.partial(_unflattened, shape)
        return losses.sum() if reduction.summed else unflat(losses), jax.tree.map(unflat, aux)

    def _close(self, position_loss: PositionLoss, operands: Operands) -> tuple[ChunkLoss, list[Array]]:
        """Trace the loss once, and make what it closes over part of ``shared``, where the loop can differentiate it."""
        chunk_loss, first = ChunkLoss(position_loss, self.matmuls, self.class_axes), operands.map(lambda x: x[:1])
        attempt = None if first.label is None else Attempt.first(first.label, self.matmuls.dtype)
        (logits, position, shared), _ = chunk_loss.inputs(first, attempt)  # Only their types are used.
        logits, position = jax.tree.map(lambda x: x[0], (logits, position))
        # The loop calls jax.vjp itself, and a Hessian pushes tangents through it. It has no way to carry out a report.
        with rule.forward_mode(True), checkify_reports(False):
            jaxpr, shapes = jax.make_jaxpr(position_loss, return_shape=True)(logits, position, shared)
        if split := jaxpr.out_avals[0].manual_axis_type.varying & set(self.class_axes):
            raise ValueError(
                f"loss_fn gives a different loss on each device along {tuple(split)}, since it sees only a share of "
                "the classes. It must pass class_axis_name on to each loss that it calls."
            )
        program, structure = jaxpr.jaxpr, jax.tree.structure(shapes)

        def closed(logits: tuple[Array, ...], position: Any, shared: tuple[Any, list[Array]]) -> Outputs:
            arguments, captured = jax.tree.leaves((logits, position, shared[0])), shared[1]
            return jax.tree.unflatten(structure, eval_jaxpr(program, captured, *arguments))

        return dataclasses.replace(chunk_loss, position_loss=closed), list(jaxpr.consts)


def _flattened(rank: int, x: Array) -> Array:
    """One axis of positions. The loop needs a position to read, so a batch without any gets one that is dropped."""
    x = x.reshape(math.prod(x.shape[:rank]), *x.shape[rank:])
    return x if len(x) else jnp.zeros_like(x, shape=(1, *x.shape[1:]))


def _unflattened(shape: tuple[int, ...], x: Array) -> Array:
    return x[: math.prod(shape)].reshape((*shape, *x.shape[1:]))
