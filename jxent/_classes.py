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

from jxent._sums import MAX, SHORT, SUM, Term, reduce_rows, step

_EXACT = 2**24  # float32 holds every class index up to here.


def headroom(logits: Array, stored_as: np.dtype) -> Array:
    """Positive unless the class is excluded, by -inf or by a finite stand-in for it."""
    # Just above -1e9, which bfloat16 rounds to -9.98e8.
    return lax.stop_gradient(logits) - max(-9.9e8, float(jnp.finfo(stored_as).min))


def zeroed_at(index: Array, numbers: Array, values: Array) -> Array:
    """``values`` with 0 at the class ``index``. ``numbers`` are from ``Classes.numbers``."""
    if numbers.dtype == jnp.int32:
        return jnp.where(numbers == index[None], 0, values)
    return values * jnp.minimum(jnp.abs(numbers - index[None].astype(numbers.dtype)), 1).astype(values.dtype)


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

    def numbers(self, ndim: int) -> Array:
        """``indices`` for ``zeroed_at``: floats where that saves a select in a long sum."""
        indices = self.indices(ndim)
        return indices.astype(jnp.float32) if self.size > SHORT and self.count <= _EXACT else indices

    def sum(self, term: Term, *operands: Any) -> Array:
        return self.across(reduce_rows(SUM, term, *operands))

    def across(self, part: Array) -> Array:
        """The sum of each device's part."""
        return lax.psum(part, self.names) if self.names else part

    def max(self, row: Array, dtype: np.dtype) -> Array:
        """The largest entry, without a derivative."""
        return self._max(None if row.dtype == dtype else lambda row: row.astype(dtype), lax.stop_gradient(row))

    def min(self, row: Array, dtype: np.dtype) -> Array:
        return -self._max(lambda row: -row.astype(dtype), lax.stop_gradient(row))

    def argmax(self, row: Array, peak: Array) -> Array:
        """The first class that holds ``peak``. As a maximum it is ten times faster on CPU than ``jnp.argmax``."""
        row, indices = lax.stop_gradient(row), self.indices(row.ndim)
        if self.count > _EXACT:
            first = jnp.where(row.astype(peak.dtype) == peak[None], indices, self.count).min(0)
            return lax.pmin(first, self.names) if self.names else first

        bounded = jnp.minimum(peak, jnp.finfo(peak.dtype).max)  # So that +inf less itself is no NaN.

        def rank(row: Array, numbers: Array) -> Array:
            return step(bounded[None] - row.astype(peak.dtype)) * -self.count - numbers

        return (-self._max(rank, row, indices.astype(peak.dtype))).astype(jnp.int32)

    def pick(self, row: Array, index: Array, dtype: np.dtype) -> Array:
        """The entry of ``row`` at the global class ``index``."""
        if self.size <= SHORT or jax.typeof(row).sharding.mesh.auto_axes:
            # The compiler may have split the classes, and would collect them for a gather.
            return self.sum(lambda x, i: jnp.where(i == index[None], x.astype(dtype), 0), row, self.indices(row.ndim))
        return self.look_up(lambda local: jnp.take_along_axis(row, local[None], 0, mode="clip")[0], index).astype(dtype)

    def look_up(self, take: Callable[[Array], Array], index: Array) -> Array:
        """``take`` at the global class ``index``, from the device that holds that class."""
        if not self.names:
            return take(index)
        local = index - self._first()
        return self.across(jnp.where((local >= 0) & (local < self.size), take(local), 0))

    def _max(self, term: Term | None, *operands: Any) -> Array:
        largest = reduce_rows(MAX, term, *operands)
        return lax.pmax(largest, self.names) if self.names else largest

    def _first(self) -> Array | int:
        return lax.axis_index(self.names) * self.size if self.names else 0
