"""Meshes: what the types of the inputs say about their layout, and running a computation in that layout."""

import functools
import math
from collections.abc import Callable, Collection
from typing import Any, TypeVar

import jax
from jax import Array, lax
from jax.sharding import AbstractMesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jxent import _inputs
from jxent._derivatives import Arrays
from jxent._inputs import AxisName

T = TypeVar("T")


def mesh_of(tree: Any) -> AbstractMesh:
    """The mesh that the arrays lie on, or else the current one, which may be empty."""
    meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(tree))
    return next((mesh for mesh in meshes if not mesh.empty), jax.sharding.get_abstract_mesh())


def spec_of(array: Array) -> tuple[Any, ...]:
    """The Explicit mesh axes of each array axis. Types do not show Auto ones."""
    return tuple(jax.typeof(array).sharding.spec)


def varying(tree: Any) -> frozenset[str]:
    """The ``shard_map`` axes along which some array differs between devices."""
    return frozenset().union(*(jax.typeof(leaf).manual_axis_type.varying for leaf in jax.tree.leaves(tree)))


def vary(tree: T, axes: Collection[str]) -> T:
    """Mark arrays as differing along ``axes``. In the backward pass this sums their gradients over the devices."""

    def mark(leaf: Array) -> Array:
        missing = tuple(sorted(set(axes) - varying(leaf)))
        return lax.pcast(leaf, missing, to="varying") if missing else leaf

    return jax.tree.map(mark, tree)


def vary_alike(row: Arrays, class_axes: tuple[str, ...], split: Collection[str]) -> Arrays:
    """Give the inputs of a hand-written gradient the types of their gradients. ``split`` have a class axis."""
    batch_axes = varying(row) - set(class_axes)
    return {name: vary(x, batch_axes | set(class_axes) if name in split else batch_axes) for name, x in row.items()}


def class_shards(class_axis_name: AxisName) -> int:
    """The number of devices that the classes are split over."""
    names = _inputs.axis_names(class_axis_name)
    for name in names:
        if name not in jax.sharding.get_abstract_mesh().manual_axes or name not in varying(lax.axis_index(name)):
            raise ValueError(
                f"class_axis_name={name!r} must be an axis of an enclosing jax.shard_map with check_vma=True. Under "
                "pmap, vmap or check_vma=False the gradient would be too large; under plain jit, leave it out. A "
                "fused head may also name an axis of the mesh of its inputs, or of jax.set_mesh."
            )
    return math.prod(lax.axis_size(name) for name in names)


def with_auto_axes(function: Callable[..., T], out_specs: Any, *arguments: Any) -> T:
    """Let the compiler lay out ``function``'s intermediates along Explicit mesh axes too."""
    mesh = mesh_of(arguments)
    if not mesh.explicit_axes:
        return function(*arguments)
    shardings = jax.tree.map(functools.partial(NamedSharding, mesh), out_specs, is_leaf=lambda x: isinstance(x, P))
    with jax.sharding.use_abstract_mesh(mesh):
        automatic = jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=shardings)
        # An enclosing shard_map cannot save values typed with another mesh, so there they are recomputed.
        return (jax.checkpoint(automatic) if mesh.manual_axes else automatic)(*arguments)
