"""On a GPU, reduce a long row in equal parts.

XLA cuts such a row itself, but for most lengths it pads the row first. The pass that reduces it can then write nothing
else, and a head's logits have to be read once more.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jxent._backend import meshes

_SHORTEST, _LONGEST = 2**7, 2**13  # Classes in a part.


def in_equal_parts(reduce: Callable[[Array, int], Array], row: Array) -> Array:
    """A sum, minimum or maximum over axis 0, which is kept with size 1."""

    def of_row(row: Array) -> Array:
        return reduce(row, 0)[None]

    # Without the barrier XLA would merge the two steps again.
    return _choose(row, of_row, lambda parts: of_row(lax.optimization_barrier(reduce(parts, 1))))


def argmax_in_equal_parts(row: Array) -> Array:
    def of_row(row: Array) -> Array:
        return lax.argmax(row, 0, jnp.int32)[None]

    def of_parts(parts: Array) -> Array:
        best, within = of_row(parts.max(1)), lax.optimization_barrier(lax.argmax(parts, 1, jnp.int32))
        return best * parts.shape[1] + jnp.take_along_axis(within, best, 0, mode="promise_in_bounds")

    return _choose(row, of_row, of_parts)


def _choose(row: Array, of_row: Callable[[Array], Array], of_parts: Callable[[Array], Array]) -> Array:
    """On a GPU, ``of_parts`` of a long row as ``[parts, classes in a part]``, if it divides. Otherwise ``of_row``."""
    length = row.shape[0]
    if jax.export.is_symbolic_dim(length) or length <= _LONGEST or meshes.may_be_split(row):
        return of_row(row)
    width = next((width for width in range(_LONGEST, _SHORTEST - 1, -1) if length % width == 0), None)
    if width is None:
        return of_row(row)
    parts = length // width, width, *row.shape[1:]
    return lax.platform_dependent(row, cuda=lambda row: of_parts(row.reshape(parts)), default=of_row)
