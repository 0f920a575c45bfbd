"""Two steps of a head's chunk, each in the form that saves a CPU an array."""

import jax.numpy as jnp
from jax import Array, lax


def either_maximum(of_this_pass: Array, found_earlier: Array) -> Array:
    """The shift for a chunk's second attempt. Both are each row's largest logit.

    A GPU takes the one from the first attempt, so that its exponentials need not wait for a maximum. A CPU makes a pass
    for the maximum anyway, and waiting for it lets the exponentials overwrite the logits.
    """
    return lax.platform_dependent(cpu=lambda: of_this_pass, default=lambda: found_earlier)


def with_entries(rows: Array, columns: Array, entries: Array, dtype: jnp.dtype) -> Array:
    """``rows`` in ``dtype``, each with one entry set. A column that is out of range sets none."""

    def scattered(rows: Array) -> Array:
        """A select would cost a GPU another pass, as the entries are known only when the first is done."""
        places = rows.astype(dtype).at[jnp.arange(len(rows), dtype=columns.dtype), columns]
        return places.set(entries.astype(dtype), mode="drop", wrap_negative_indices=False, unique_indices=True)

    def selected(rows: Array) -> Array:
        """A scatter would cost a CPU a second array of this size."""
        is_set = lax.broadcasted_iota(columns.dtype, rows.shape, 1) == columns[:, None]
        return jnp.where(is_set, entries[:, None], rows).astype(dtype)

    return lax.platform_dependent(rows, cpu=selected, default=scattered)
