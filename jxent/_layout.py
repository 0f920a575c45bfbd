"""Share the chunk walk of a linear head among the devices of a mesh.

Left to the compiler, the walk would run whole on every device, or reduce the kernel's gradient once a chunk. Inside
``shard_map`` each device sorts and walks its own positions, and the gradients are reduced once.
"""

import dataclasses
import math

import jax
from jax import Array, lax
from jax.sharding import PartitionSpec as P

from jxent import _inputs, _sharding
from jxent._chunking import Operands, Walk
from jxent._derivatives import Arrays
from jxent._inputs import AxisName

Axes = tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class Layout:
    """The mesh axes that split each position axis, and those that split the classes."""

    positions: tuple[Axes, ...]
    classes: Axes

    @classmethod
    def choose(cls, hidden: Array, kernel: Array, class_axis_name: AxisName) -> "Layout":
        """Follow Explicit axes. Auto axes hide the inputs' layout, so they split positions, where they divide."""
        mesh = _sharding.mesh_of((hidden, kernel))
        if mesh.manual_axes:  # The compiler cannot transpose one shard_map nested in another.
            return cls((), ())
        asked = _inputs.axis_names(class_axis_name)
        spec = map(_inputs.axis_names, _sharding.spec_of(hidden)[:-1])
        positions = [tuple(name for name in axes if name not in asked) for axes in spec]
        taken = sum(positions, ())
        named = _inputs.axis_names(_sharding.spec_of(kernel)[1]) + asked
        classes = tuple(name for name in dict.fromkeys(named) if name in mesh.axis_names and name not in taken)

        def divides(size: int, axes: Axes) -> bool:
            return size % math.prod(mesh.shape[name] for name in axes) == 0

        if not divides(kernel.shape[1], classes):
            raise ValueError(
                f"class_axis_name={class_axis_name!r} does not split the kernel's {kernel.shape[1]} classes evenly. "
                "Pad the kernel, and give the padding a bias of -inf."
            )
        for name in (name for name in mesh.auto_axes if name not in classes):
            fits = [i for i, axes in enumerate(positions) if divides(hidden.shape[i], (*axes, name))]
            if fits:
                positions[fits[0]] += (name,)
            elif divides(kernel.shape[1], (*classes, name)):
                classes += (name,)
        return cls(tuple(positions), classes)

    def run(self, walk: Walk, operands: Operands, keep: Array) -> Arrays:
        """``walk(operands, keep)``, with each device doing its share."""
        mesh, batch_axes = _sharding.mesh_of(operands), sum(self.positions, ())
        if not batch_axes + self.classes:
            return walk(operands, keep)
        walk = dataclasses.replace(walk, class_axes=walk.class_axes + self.classes)

        def local(operands: Operands, keep: Array) -> tuple[Array | None, Arrays]:
            outputs = walk(operands, keep)
            return lax.psum(outputs.pop("loss"), batch_axes) if walk.summed else None, outputs

        positions = P(*self.positions)
        specs = operands.map(lambda _: positions, lambda x: P(*[None] * (x.ndim - 1), self.classes) if x.ndim else P())
        total, outputs = jax.shard_map(
            local,
            mesh=mesh,
            in_specs=(specs, positions),
            out_specs=(P(), positions),
            axis_names=set(batch_axes + self.classes),
        )(operands, keep)
        return outputs if total is None else outputs | {"loss": total}


def manual_axes(class_axis_name: AxisName, head: tuple[Array, Array]) -> Axes:
    """The names in ``class_axis_name`` that the caller's own ``shard_map`` has split, rather than ``Layout``."""
    mesh = _sharding.mesh_of(head)
    return tuple(
        name for name in _inputs.axis_names(class_axis_name) if name not in mesh.auto_axes + mesh.explicit_axes
    )
