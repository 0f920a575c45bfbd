"""The three kinds of label: class indices, rows over the classes, and binary targets.

The ``*_labels`` functions check shapes and dtypes at trace time; the ``read*`` functions look at the values.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jxent import _inputs
from jxent._classes import Classes, lift
from jxent._faults import Check
from jxent._inputs import ArrayLike, Shape
from jxent._pytree import pytree

_NOISE = -0.01  # A label row may dip this far below zero: resampling and two-hot encoding round that way.


@pytree
class Labels:
    """Labels over classes: an ``index`` that is in range, or ``rows`` and their sums, which have no derivative."""

    index: Array | None = None
    rows: Array | None = None
    mass: Array | None = None


def ignore_index(value: int | None) -> int | None:
    return None if value is None else _inputs.integer("ignore_index", value)


def index_labels(labels: ArrayLike, name: str, shape: Shape, axis: int) -> Array:
    """Class indices for predictions called ``name`` of ``shape``."""
    positions = _inputs.without(shape, axis)
    labels = _inputs.array("labels", labels)
    if labels.shape == (*positions, 1):
        labels = labels.reshape(positions)
    if labels.shape == shape:
        raise ValueError(
            f"labels has shape {shape}, the same as {name}: these look like one-hot rows. Use jxent.cross_entropy, "
            f"or pass class indices of shape {positions}."
        )
    if labels.shape != positions:
        raise ValueError(
            f"labels has shape {labels.shape}, but {name} of shape {shape} with classes on axis {axis} needs class "
            f"indices of shape {positions}." + (" Predictions come first." if labels.ndim > len(shape) else "")
        )
    if jnp.issubdtype(labels.dtype, jnp.floating) and labels.dtype.itemsize < 4:
        raise TypeError(
            f"labels has dtype {labels.dtype}, which cannot hold every class index (bfloat16 rounds 257 to 256). "
            "Keep labels as integers."
        )
    return labels


def row_labels(labels: ArrayLike, shape: Shape, axis: int) -> Array:
    """One row of class weights for each position of logits of ``shape``."""
    labels = _inputs.array("labels", labels)
    if labels.shape == shape:
        return labels
    positions = _inputs.without(shape, axis)
    fix = "Pass one row over the classes for each position."
    if labels.shape in (positions, (*positions, 1)):
        fix = "These look like class indices: use jxent.sparse_cross_entropy, or pass one-hot rows."
    raise ValueError(f"labels has shape {labels.shape}, but logits has shape {shape}. {fix}")


def binary_labels(labels: ArrayLike, name: str, shape: Shape) -> Array:
    """One target for each element of predictions called ``name``."""
    labels = _inputs.as_column_of(_inputs.array("labels", labels), shape)
    if labels.shape != shape:
        raise ValueError(
            f"labels has shape {labels.shape}, but {name} has shape {shape}. Pass one label for each element; for "
            "class indices use jxent.sparse_cross_entropy."
        )
    return labels


def _widened(labels: Array) -> Array:
    """Narrow types wrap what they are compared with: as uint8, -100 is 156."""
    if labels.dtype.itemsize >= 4:
        return labels
    return labels.astype(jnp.float32 if jnp.issubdtype(labels.dtype, jnp.floating) else jnp.int32)


def _present(labels: Array, ignore_index: int | None) -> Array:
    limits = jnp.iinfo if jnp.issubdtype(labels.dtype, jnp.integer) else jnp.finfo
    if ignore_index is None or not limits(labels.dtype).min <= ignore_index <= limits(labels.dtype).max:
        return jnp.ones(labels.shape, bool)
    return labels != labels.dtype.type(ignore_index)


def read(
    labels: Array, ndim: int, classes: Classes, axis: int, dtype: np.dtype, ignore_index: int | None
) -> tuple[Labels, Array, Check]:
    """Labels for predictions of rank ``ndim``, which positions they keep, and which of them are bad."""
    if labels.ndim == ndim:
        return _read_rows(labels, classes, axis, dtype)
    index, present, check = read_indices(labels, classes.count, ignore_index)
    return Labels(index), present, check


def read_indices(labels: Array, classes: int, ignore_index: int | None) -> tuple[Array, Array, Check]:
    labels = _widened(lax.stop_gradient(labels))
    valid = (labels >= 0) & (labels < classes) & (jnp.floor(labels) == labels)
    message = (
        f"labels must be whole numbers in [0, {classes}), got {{}}. To drop such positions, pass that value as "
        f"ignore_index (now {ignore_index}) or mask them with where."
    )
    indices = jnp.where(valid, labels, 0).astype(jnp.int32)
    return indices, _present(labels, ignore_index), Check(~valid, labels, message)


def _read_rows(labels: Array, classes: Classes, axis: int, dtype: np.dtype) -> tuple[Labels, Array, Check]:
    def entries(row: Array) -> Array:
        # One pass gives the mass and the verdict: an entry below the noise drags the sum far below zero.
        return row.astype(dtype) + jnp.minimum(row.astype(dtype) - _NOISE, 0) * 1e30

    def summarise(row: Array) -> tuple[Array, Array]:
        return classes.sum(entries, row), classes.min(row, dtype)

    mass, lowest = lift(summarise, axis, lax.stop_gradient(labels))
    valid = jnp.isfinite(mass) & (mass > -1e15)
    message = (
        "labels must be rows of finite, non-negative weights, got {}. Predictions come first and labels second; "
        "for a teacher's logits use jxent.kl_divergence."
    )
    check = Check(~valid, jnp.where(lowest < _NOISE, lowest, mass), message)
    return Labels(rows=labels, mass=mass), mass != 0, check


def read_binary(labels: Array, ignore_index: int | None, dtype: np.dtype) -> tuple[Array, Array, Check]:
    labels = _widened(labels)
    valid = (labels >= 0) & (labels <= 1)
    message = "labels must be between 0 and 1, got {}. Map -1/+1 labels to 0/1; drop others with ignore_index or where."
    targets = jnp.where(valid, labels, 0).astype(dtype)
    # With nothing to ignore this is all true, but not as a constant: XLA's CPU back end would then drop the final
    # select, split the loss into several loops and double the memory.
    present = (labels <= 1) | ~valid if ignore_index is None else _present(labels, ignore_index)
    return targets, present, Check(~valid, labels, message)
