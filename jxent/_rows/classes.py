"""The class axis: lifting a row function over positions, and reducing a row on one device or several."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jxent._backend import meshes
from jxent._backend.meshes import Axes
from jxent._backend.reductions import Reductions, exp_of_rest, one_hot


def lift[T](function: Callable[..., T], axis: int, *arguments: Any) -> T:
    """Apply a row function at every position of arrays that have one rank, and their classes on the negative ``axis``.

    The axes before the class axis are mapped by ``vmap``, and an array that has size 1 on one is shared along it. The
    axes after the class axis ride along, because mapping them would transpose the logits.
    """
    leaves, structure = jax.tree.flatten(arguments)
    if leaves[0].ndim == -axis:
        return function(*arguments)
    size = next((leaf.shape[0] for leaf in leaves if leaf.shape[0] != 1), 1)
    in_axes = [0 if leaf.shape[0] == size else None for leaf in leaves]
    leaves = [leaf if in_axis == 0 else lax.squeeze(leaf, (0,)) for leaf, in_axis in zip(leaves, in_axes, strict=True)]
    return jax.vmap(lambda leaves: lift(function, axis, *jax.tree.unflatten(structure, leaves)), (in_axes,))(leaves)


@dataclasses.dataclass(frozen=True)
class Classes:
    """``size`` classes on this device, and as many on each other device along the mesh axes ``names``."""

    size: int
    names: Axes = ()
    local: Reductions = dataclasses.field(default=Reductions(), compare=False)

    @property
    def count(self) -> int:
        return self.size * meshes.class_shards(self.names)

    def one_hot(self, index: Array) -> Array:
        """True at the class ``index``, which counts across all devices."""
        return one_hot(self.local_index(index), self.size)

    def sum(self, terms: Array) -> Array:
        return meshes.sum_over(self.names, self.local.sum(terms))

    def exp_of_rest(self, row: Array, index: Array) -> Array:
        """``exp(row)``, with 0 at the class ``index``."""
        return exp_of_rest(row, self.local_index(index))

    def sum_exp_of_rest(self, row: Array, index: Array) -> Array:
        """``Σ exp(row)`` over every class but ``index``. The row must be shifted so that no term overflows."""
        return meshes.sum_over(self.names, self.local.sum_exp_of_rest(row, self.local_index(index)))

    def max(self, row: Array) -> Array:
        """The largest entry. It has no derivative, and may skip a NaN."""
        largest = self.local.max(lax.stop_gradient(row))
        return lax.pmax(largest, self.names) if self.names else largest

    def min(self, row: Array) -> Array:
        smallest = self.local.min(lax.stop_gradient(row))
        return lax.pmin(smallest, self.names) if self.names else smallest

    def argmax(self, row: Array) -> Array:
        """The first class that holds the largest entry."""
        index = self.local.argmax(row)
        if not self.names:
            return index
        # Each device writes its best entry into its own slot, and the best slot wins.
        devices, device = Classes(self.count // self.size), lax.axis_index(self.names)
        is_own_slot = devices.one_hot(jnp.full_like(index, device))
        entries, indices = (
            lax.psum(jnp.where(is_own_slot, best, 0), self.names)
            for best in (Classes(self.size).pick(row, index), index + self._first())
        )
        return devices.pick(indices, devices.argmax(entries))

    def leader(self, row: Array, exactly: bool) -> tuple[Array, Array]:
        """The largest entry, and the class that holds it or, unless ``exactly``, any class within 1/2 of it."""
        if not exactly and not self.names and (found := self.local.leader(row)) is not None:
            return found
        index = self.argmax(row)
        return self.pick(row, index), index

    def pick(self, row: Array, index: Array) -> Array:
        """The entry of ``row`` at the class ``index``."""

        def by_gather() -> Array:
            whole = jnp.broadcast_to(row, (self.size, *index.shape[1:]))
            return self.look_up(lambda local: jnp.take_along_axis(whole, local, 0, mode="clip"), index)

        return self.local.pick(row, by_gather, lambda: self.sum(jnp.where(self.one_hot(index), row, 0)))

    def look_up(self, take: Callable[[Array], Array], index: Array) -> Array:
        """``take`` at the class ``index``, from the device that holds that class."""
        if not self.names:
            return take(index)
        local = self.local_index(index)
        return lax.psum(jnp.where((local >= 0) & (local < self.size), take(local), 0), self.names)

    def local_index(self, index: Array) -> Array:
        """The place of the class ``index`` on this device. It is out of range if another device holds the class."""
        return index - self._first() if self.names else index

    def _first(self) -> Array | int:
        return lax.axis_index(self.names) * self.size if self.names else 0
