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


def argmax(row: Array, axis: int) -> Array:
    return lax.argmax(row, axis, jnp.int32)


def in_equal_parts(reduce: Callable[[Array, int], Array], row: Array) -> Array:
    """A sum, minimum, maximum or ``argmax`` over axis 0, which is kept with size 1."""
    length, width = row.shape[0], None
    if not jax.export.is_symbolic_dim(length) and length > _LONGEST and not meshes.may_be_split(row):
        width = next((width for width in range(_LONGEST, _SHORTEST - 1, -1) if length % width == 0), None)

    def in_one_step(row: Array) -> Array:
        return reduce(row, 0)[None]

    def in_two_steps(row: Array) -> Array:
        parts = row.reshape(-1, width, *row.shape[1:])
        results = lax.optimization_barrier(reduce(parts, 1))  # Or XLA would merge the two steps again.
        if reduce is not argmax:
            return in_one_step(results)
        best = in_one_step(parts.max(1))
        return best * parts.shape[1] + jnp.take_along_axis(results, best, 0, mode="promise_in_bounds")

    return lax.platform_dependent(row, cuda=in_two_steps, default=in_one_step) if width else in_one_step(row)
