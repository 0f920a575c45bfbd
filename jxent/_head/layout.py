"""Share the chunk loop among the devices of a mesh.

Left to the compiler, the loop would run whole on every device, or reduce the kernel's gradient once a chunk. Inside
``shard_map`` each device sorts and visits its own positions, and the gradients are reduced once.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array, lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from jxent._backend import meshes
from jxent._backend.meshes import Axes
from jxent._head.chunk import Operands
from jxent._head.matmuls import Head
from jxent._inputs import arrays


@dataclasses.dataclass(frozen=True)
class Layout:
    """The mesh axes that split each position axis, and those that split the classes."""

    positions: tuple[Axes, ...]
    classes: Axes

    @property
    def batch_axes(self) -> Axes:
        return sum(self.positions, ())

    @classmethod
    def choose(cls, heads: Sequence[Head], asked: Axes, follow_kernel: bool) -> Layout:
        """Follow Explicit axes. Auto axes hide the inputs' layout, so they split positions, where they divide.

        The classes are split along the axes ``asked`` for. If ``follow_kernel``, they may be split along others too.
        """
        mesh, hidden = meshes.mesh_of(heads), heads[0].hidden
        if mesh.manual_axes:  # The compiler cannot transpose one shard_map nested in another.
            return cls((), ())
        spec = map(arrays.axis_names, meshes.spec_of(hidden)[:-1])
        positions = [tuple(name for name in axes if name not in asked) for axes in spec]
        taken = sum(positions, ())
        named = (arrays.axis_names(meshes.spec_of(heads[0].kernel)[1]) if follow_kernel else ()) + asked
        classes = tuple(name for name in dict.fromkeys(named) if name in mesh.axis_names and name not in taken)

        def divides(size: int, axes: Axes) -> bool:
            return size % math.prod(mesh.shape[name] for name in axes) == 0

        for head in heads:
            if not divides(head.shape[-1], classes):
                raise ValueError(
                    f"The mesh axes {classes} in class_axis_name do not split the kernel's {head.shape[-1]} classes "
                    "evenly. Pad the kernel, and give the padding a bias of -inf."
                )
        for name in (name for name in mesh.auto_axes if name not in classes):
            fits = [i for i, axes in enumerate(positions) if divides(hidden.shape[i], (*axes, name))]
            if fits:
                positions[fits[0]] += (name,)
            elif follow_kernel and divides(heads[0].shape[-1], (*classes, name)):
                classes += (name,)
        return cls(tuple(positions), classes)

    def run(
        self, local: Callable[[Operands, Array], tuple[Array, Any]], operands: Operands, keep: Array, summed: bool
    ) -> tuple[Array, Any]:
        """``local(operands, keep)``, with each device doing its share. Shared vectors are split like the classes."""
        batch_axes, positions = self.batch_axes, P(*self.positions)
        if not batch_axes + self.classes:
            return local(operands, keep)

        def share(operands: Operands, keep: Array) -> tuple[Array, Any]:
            loss, aux = local(operands, keep)
            return meshes.sum_over(batch_axes, loss) if summed else loss, aux

        specs = operands.map(lambda _: positions, lambda x: P(*[None] * (x.ndim - 1), self.classes) if x.ndim else P())
        return jax.shard_map(
            share,
            mesh=meshes.mesh_of(operands),
            in_specs=(specs, positions),
            out_specs=(P() if summed else positions, positions),
            axis_names=set(batch_axes + self.classes),
        )(operands, keep)


class Groups(Layout):
    """The same split of the positions by ``vmap``, over one group for each device, in the caller's Explicit mesh.

    ``shard_map`` cannot close over an array on an Explicit mesh, so a loss that does is run this way.
    """

    def run(
        self, local: Callable[[Operands, Array], tuple[Array, Any]], operands: Operands, keep: Array, summed: bool
    ) -> tuple[Array, Any]:
        mesh, shape = meshes.mesh_of(operands), keep.shape
        axes = tuple(name for name in self.batch_axes if name in mesh.explicit_axes)
        groups = math.prod(mesh.shape[name] for name in axes)

        def grouped(x: Array) -> Array:
            sizes = groups, keep.size // groups, *x.shape[len(shape) :]
            sharding = NamedSharding(mesh, P(axes))  # A reshape ignores it for an array that is not on the mesh yet.
            return jax.sharding.reshard(lax.reshape(x, sizes, out_sharding=sharding), sharding)

        def ungrouped(x: Array) -> Array:
            spec = P(*meshes.spec_of(operands.heads[0].hidden)[:-1])
            return lax.reshape(x, (*shape, *x.shape[2:]), out_sharding=NamedSharding(mesh, spec))

        inputs = operands.map(grouped, lambda x: jax.sharding.reshard(x, NamedSharding(mesh, P())))
        with jax.sharding.use_abstract_mesh(mesh):
            losses, aux = jax.vmap(local, (operands.map(lambda _: 0, lambda _: None), 0))(inputs, grouped(keep))
        return losses.sum() if summed else ungrouped(losses), jax.tree.map(ungrouped, aux)
