"""Meshes: what the types of the inputs say about their layout, and running a computation in that layout."""

import functools
import math
from collections.abc import Callable, Collection
from typing import Any

import jax
from jax import Array, lax
from jax.sharding import AbstractMesh, NamedSharding
from jax.sharding import PartitionSpec as P

type Axes = tuple[str, ...]


def mesh_of(tree: Any) -> AbstractMesh:
    """The mesh that the arrays lie on, or else the current one, which may be empty."""
    meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(tree))
    return next((mesh for mesh in meshes if not mesh.empty), jax.sharding.get_abstract_mesh())


def may_be_split(tree: Any) -> bool:
    """Whether the compiler may have split the arrays among devices, so that slicing them would move data."""
    mesh = mesh_of(tree)
    return any(mesh.shape[name] > 1 for name in mesh.auto_axes + mesh.explicit_axes)


def spec_of(array: Array) -> tuple[Any, ...]:
    """The Explicit mesh axes of each array axis. Types do not show Auto ones."""
    return tuple(jax.typeof(array).sharding.spec)


def varying(tree: Any) -> frozenset[str]:
    """The ``shard_map`` axes along which some array differs between devices."""
    return frozenset().union(*(jax.typeof(leaf).manual_axis_type.varying for leaf in jax.tree.leaves(tree)))


def vary[T](tree: T, axes: Collection[str]) -> T:
    """Mark arrays as differing along ``axes``. In the backward pass this sums their gradients over the devices."""

    def mark(leaf: Array) -> Array:
        missing = tuple(sorted(set(axes) - varying(leaf)))
        return lax.pcast(leaf, missing, to="varying") if missing else leaf

    return jax.tree.map(mark, tree) if axes else tree


def sum_over[T](axes: Axes, part: T) -> T:
    """The sum of each device's part."""
    return lax.psum(part, axes) if axes else part


def class_shards(axes: Axes) -> int:
    """The number of devices that the classes are split over."""
    for name in axes:
        if name not in jax.sharding.get_abstract_mesh().manual_axes or name not in varying(lax.axis_index(name)):
            raise ValueError(
                f"class_axis_name={name!r} must be an axis of an enclosing jax.shard_map with check_vma=True. Under "
                "pmap, vmap or check_vma=False the gradient would be too large; under plain jit, leave it out. A "
                "fused head may also name an axis of the mesh of its inputs, or of jax.set_mesh."
            )
    return math.prod(lax.axis_size(name) for name in axes)


def with_auto_axes[T](function: Callable[..., T], out_specs: Any, *arguments: Any) -> T:
    """Let the compiler lay out ``function``'s intermediates along Explicit mesh axes too."""
    mesh = mesh_of(arguments)
    if not mesh.explicit_axes:
        return function(*arguments)
    shardings = jax.tree.map(functools.partial(NamedSharding, mesh), out_specs, is_leaf=lambda x: isinstance(x, P))
    with jax.sharding.use_abstract_mesh(mesh):
        automatic = jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=shardings)
        # An enclosing shard_map cannot save values typed with another mesh, so there they are recomputed.
        return (jax.checkpoint(automatic) if mesh.manual_axes else automatic)(*arguments)


def in_current_mesh[T](function: Callable[..., T]) -> Callable[..., T]:
    """``function``, for JAX to call later, as it does a derivative rule, under the mesh that is current now."""
    mesh = jax.sharding.get_abstract_mesh()

    def later(*arguments: Any) -> T:
        with jax.sharding.use_abstract_mesh(mesh):
            return function(*arguments)

    return later


def merged_under_vmap[T](merge: Callable[[T], T], values: T) -> T:
    """``values``, except that a ``vmap`` gives its whole batch one result, by calling ``merge`` on the batch."""
    identity = jax.custom_batching.custom_vmap(lambda values: values)

    @identity.def_vmap
    def rule(_: int, __: Any, values: T) -> tuple[T, Any]:
        merged = merged_under_vmap(merge, merge(values))
        return merged, jax.tree.map(lambda _: False, merged)

    return identity(values)


def result_types[T](function: Callable[..., T], *arguments: Any) -> T:
    """As ``jax.eval_shape``, whose results lose their mesh inside a ``shard_map`` over only some of its axes."""
    jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
    return jax.tree.unflatten(jax.tree.structure(shapes), jaxpr.out_avals)
