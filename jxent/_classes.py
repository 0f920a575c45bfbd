"""The class axis: lifting a row function over positions, and reducing a row on one device or several.

A row function sees arrays with the classes on axis 0, and values of its position without that axis.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jxent._sums import SHORT, Term, max_rows, step, sum_rows

_EXACT = 2**24  # float32 holds every class index up to here.


def headroom(logits: Array, stored_as: np.dtype) -> Array:
    """Positive unless the class is excluded, by -inf or by a finite stand-in for it."""
    # Just above -1e9, which bfloat16 rounds to -9.98e8.
    return lax.stop_gradient(logits) - max(-9.9e8, float(jnp.finfo(stored_as).min))


def lift(function: Callable[..., Any], axis: int, rows: Any, positions: Any = None, shared: Any = None) -> Any:
    """Apply a row function at every position.

    ``function`` gets those of ``rows`` (arrays with classes on ``axis``), ``positions`` (arrays without a class
    axis) and ``shared`` (scalars and vectors over the classes) that are given. Axes before the class axis are
    mapped by ``vmap``. Those after it ride along, because mapping them would transpose the logits.
    """
    trailing = jax.tree.leaves(rows)[0].ndim - axis - 1
    shared = jax.tree.map(lambda x: x.reshape(x.shape + (1,) * trailing * x.ndim), shared)

    def mapped(*arguments: Any) -> Any:
        return function(*(argument for argument in (*arguments, shared) if argument is not None))

    for _ in range(axis):
        mapped = jax.vmap(mapped)
    return mapped(rows, positions)


@dataclasses.dataclass(frozen=True)
class Classes:
    """``size`` classes on this device, and as many on each other device along the mesh axes ``names``."""

    size: int
    names: tuple[str, ...] = ()

    @property
    def count(self) -> int:
        return self.size * math.prod(lax.axis_size(name) for name in self.names)

    def indices(self, ndim: int) -> Array:
        """The global index of each class here."""
        return lax.broadcasted_iota(jnp.int32, (self.size,) + (1,) * (ndim - 1), 0) + self._first()

    def without(self, index: Array, term: Term) -> Term:
        """``term`` with 0 at the class ``index``."""
        indices = self.indices(index.ndim + 1)
        if self.size <= SHORT or self.count > _EXACT:
            return lambda: jnp.where(indices == index[None], 0, term())
        numbers, number = indices.astype(jnp.float32), index[None].astype(jnp.float32)

        def masked() -> Array:
            values = term()
            return values * jnp.minimum(jnp.abs(numbers - number), 1).astype(values.dtype)

        return masked

    def sum(self, term: Term) -> Array:
        return self.across(sum_rows(term, self.size))

    def across(self, part: Array) -> Array:
        """The sum of each device's part."""
        return lax.psum(part, self.names) if self.names else part

    def max(self, term: Term) -> Array:
        largest = max_rows(term, self.size)
        return lax.pmax(largest, self.names) if self.names else largest

    def min(self, term: Term) -> Array:
        return -self.max(lambda: -term())

    def lowest(self, vector: Array) -> Array:
        """The least entry of a vector over the classes, without a derivative."""
        return self.min(lambda: lax.stop_gradient(vector))

    def argmax(self, row: Array, peak: Array) -> Array:
        """The first class that holds ``peak``. As a minimum it is ten times faster on CPU than ``jnp.argmax``."""
        indices = self.indices(row.ndim)
        if self.count > _EXACT:
            first = jnp.where(row.astype(peak.dtype) == peak[None], indices, self.count).min(0)
            return lax.pmin(first, self.names) if self.names else first
        numbers = indices.astype(peak.dtype)
        return self.min(lambda: numbers + step(peak[None] - row.astype(peak.dtype)) * self.count).astype(jnp.int32)

    def pick(self, row: Array, index: Array, dtype: np.dtype) -> Array:
        """The entry of ``row`` at the global class ``index``."""
        if self.size <= SHORT or jax.typeof(row).sharding.mesh.auto_axes:
            # The compiler may have split the classes, and would collect them for a gather.
            return self.sum(lambda: jnp.where(self.indices(row.ndim) == index[None], row.astype(dtype), 0))
        return self.look_up(lambda local: jnp.take_along_axis(row, local[None], 0, mode="clip")[0], index).astype(dtype)

    def look_up(self, take: Callable[[Array], Array], index: Array) -> Array:
        """``take`` at the global class ``index``, from the device that holds that class."""
        if not self.names:
            return take(index)
        local = index - self._first()
        return self.across(jnp.where((local >= 0) & (local < self.size), take(local), 0))

    def _first(self) -> Array | int:
        return lax.axis_index(self.names) * self.size if self.names else 0
