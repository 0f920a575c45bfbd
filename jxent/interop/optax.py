"""optax's cross-entropy losses, computed by jxent: its signatures, its broadcasting, and one loss for each example.

optax itself is not needed. Programs written for it mask the losses afterwards, so a label may be any placeholder, and
the native losses' label checks would turn ``loss * mask`` into NaN. These functions therefore share the native losses'
row functions and gradients, but read labels as optax does.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from numpy.lib.array_utils import normalize_axis_tuple

from jxent._backend import recompute
from jxent._inputs import arrays
from jxent._inputs.arrays import ArrayLike, Shape
from jxent._inputs.checks import nan_where
from jxent._inputs.labels import read_indices
from jxent._inputs.options import Options
from jxent._losses.call import Result, run
from jxent._objective import binary
from jxent._rows import softmax
from jxent._rows.arithmetic import BinaryNlls, times
from jxent._rows.rule import Row

__all__ = [
    "safe_softmax_cross_entropy",
    "sigmoid_binary_cross_entropy",
    "sigmoid_focal_loss",
    "softmax_cross_entropy",
    "softmax_cross_entropy_with_integer_labels",
]


def softmax_cross_entropy(
    logits: ArrayLike, labels: ArrayLike, axis: int | tuple[int, ...] | None = -1, where: ArrayLike | None = None
) -> Array:
    """``-Σ labels · log softmax(logits)`` over ``axis``, for labels of any sign that broadcast against ``logits``.

    ``where`` is boolean. At the rank of ``logits`` it picks the classes, and without ``axis`` it picks the examples.
    An example with no class left has loss 0.
    """
    logits, labels = arrays.floats("logits", logits), arrays.array("labels", labels)
    axes = _class_axes(axis, logits.ndim)
    inputs, axis = _laid_out(logits, labels, _mask(where, logits.ndim, axes), axes, indexed=False)
    if inputs.logits.shape[axis] == 0:
        return inputs.logits.sum(axis, dtype=arrays.compute_dtype(logits))
    return run(_with_rows, inputs, axis=axis, class_axis=axis, forward_mode=True)


def safe_softmax_cross_entropy(logits: ArrayLike, labels: ArrayLike) -> Array:
    """``softmax_cross_entropy``, in which a logit of ``-inf`` under a label of 0 already adds nothing."""
    return softmax_cross_entropy(logits, labels)


def softmax_cross_entropy_with_integer_labels(
    logits: ArrayLike, labels: ArrayLike, axis: int | tuple[int, ...] = -1, where: ArrayLike | None = None
) -> Array:
    """``-log softmax(logits)[label]``. For a tuple ``axis``, a label is a flat index into those axes, in that order.

    A negative label counts from the last class, and one that is out of range gives NaN. ``where`` is that of
    ``softmax_cross_entropy``. If it leaves out the label's class, that class is left out of the normaliser only.

    >>> print(softmax_cross_entropy_with_integer_labels([[2.0, 3.0, 4.0], [1.0, 0.0, -1.0]], [1, 0]).round(2))
    [1.41 0.41]
    """
    logits, labels = arrays.floats("logits", logits), arrays.array("labels", labels)
    axes = _class_axes(axis, logits.ndim)
    if not jnp.issubdtype(labels.dtype, jnp.integer):
        raise TypeError(f"labels has dtype {labels.dtype}; pass integers, or give rows to softmax_cross_entropy.")
    if labels.ndim != logits.ndim - len(axes):
        raise ValueError(
            f"labels has shape {labels.shape}, but logits has shape {logits.shape} with axis={axis}. Pass one class "
            "index for each example, or give rows to softmax_cross_entropy."
        )
    inputs, axis = _laid_out(logits, jnp.expand_dims(labels, axes), _mask(where, logits.ndim, axes), axes, indexed=True)
    return run(_with_indices, inputs, axis=axis, class_axis=axis, forward_mode=True)


def sigmoid_binary_cross_entropy(logits: ArrayLike, labels: ArrayLike) -> Array:
    """``-labels · log p - (1 - labels) · log(1 - p)`` for each element, with ``p = sigmoid(logits)``."""
    return _binary(logits, labels, None, None)


def sigmoid_focal_loss(
    logits: ArrayLike, labels: ArrayLike, *, alpha: ArrayLike | None = None, gamma: ArrayLike = 2.0
) -> Array:
    """``sigmoid_binary_cross_entropy`` times ``(1 - p_t) ** gamma``, where ``p_t`` is the label's probability.

    ``alpha`` weighs the positives and ``1 - alpha`` the negatives. All four arguments broadcast against each other.
    """
    return _binary(logits, labels, arrays.optional_array("alpha", alpha), arrays.array("gamma", gamma))


class _Inputs(NamedTuple):
    """Arrays of one shape, except that indices, and a mask of whole examples, have size 1 on the class axis."""

    logits: Array
    labels: Array
    where: Array | None


def _class_axes(axis: int | tuple[int, ...] | None, rank: int) -> Shape:
    """The class axes, counted from the end so that broadcasting does not move them."""
    return tuple(axis - rank for axis in normalize_axis_tuple(range(rank) if axis is None else axis, rank, "axis"))


def _mask(where: ArrayLike | None, rank: int, axes: Shape) -> Array | None:
    where = arrays.optional_array("where", where)
    if where is not None and where.dtype != bool:
        raise TypeError(f"where has dtype {where.dtype}; pass a boolean mask, such as mask != 0.")
    if where is None or where.ndim == rank:
        return where
    # A mask of the examples may lack leading axes, as in broadcasting.
    return jnp.expand_dims(where.reshape((1,) * (rank - len(axes) - where.ndim) + where.shape), axes)


def _broadcast_shape(**named: Array | None) -> Shape:
    shapes = {name: value.shape for name, value in named.items() if value is not None}
    try:
        return jnp.broadcast_shapes(*shapes.values())
    except ValueError:
        listed = ", ".join(f"{name} {shape}" for name, shape in shapes.items())
        raise ValueError(f"These shapes must broadcast against each other: {listed}.") from None


def _laid_out(logits: Array, labels: Array, where: Array | None, axes: Shape, indexed: bool) -> tuple[_Inputs, int]:
    """The inputs, broadcast and with their class axes merged into one, and the number of that axis."""
    shape = _broadcast_shape(logits=logits, labels=labels, where=where)
    if any(logits.shape[axis] != shape[axis] for axis in axes):
        raise ValueError(
            f"logits has shape {logits.shape}, with fewer classes than labels or where, which broadcast to {shape}. "
            "For one score per example use sigmoid_binary_cross_entropy."
        )
    examples = tuple(1 if axis in axes else shape[axis] for axis in range(-len(shape), 0))

    def lay_out(value: Array, per_example: bool) -> Array:
        value = jnp.broadcast_to(value, examples if per_example else shape)
        if len(axes) == 1:
            return value
        value, kept = jnp.moveaxis(value, axes, range(-len(axes), 0)), len(shape) - len(axes)
        return value.reshape(*value.shape[:kept], math.prod(value.shape[kept:]))

    if where is not None:
        where = lay_out(where, per_example=all(where.shape[axis] == 1 for axis in axes))
    inputs = _Inputs(lay_out(logits, per_example=False), lay_out(labels, per_example=indexed), where)
    return inputs, len(shape) + axes[0] if len(axes) == 1 else len(shape) - len(axes)


def _split_mask(where: Array | None, axis: int) -> tuple[Array, Array | None]:
    """The examples that have a class left, and the mask again if it tells classes apart."""
    if where is None:
        return jnp.array(True), None
    return where.any(axis), None if where.shape[axis] == 1 else where


def _zeroed[T](keep: Array, values: T) -> T:
    """Select rather than multiply, and before any nonlinear step: the statistics of a dropped example may be NaN."""
    return jax.tree.map(lambda value: jnp.where(keep, value, 0), values)


def _with_rows(inputs: _Inputs, *, axis: int) -> Result:
    logits, labels, where = inputs
    keep, classes_kept = _split_mask(where, axis)
    if classes_kept is not None:
        logits, labels = (
            jnp.where(classes_kept, logits, -jnp.inf),
            jnp.where(classes_kept, labels, labels.dtype.type(0)),
        )
    row = Row(logits, Options.parse(arrays.compute_dtype(logits)), labels)
    statistics, constants = softmax.statistics(row, axis, (), with_aux=False)
    split, sums = statistics.split, statistics.sums.labels
    assert sums is not None
    # A row of zeros keeps its gradient for the labels, -log p, unless its logits have no softmax.
    keep &= ~(split.is_nan() & (sums.mass() == 0) & (constants.lowest_label == 0))
    split, sums = _zeroed(keep, (split, sums))
    return Result(sums.nll(split), checks=[])


def _with_indices(inputs: _Inputs, *, axis: int) -> Result:
    logits, labels, where = inputs
    classes, dtype = logits.shape[axis], arrays.compute_dtype(logits)
    labels = labels.astype(jnp.int32) if labels.dtype.itemsize < 4 else labels  # Adding to a narrow type would wrap.
    index, reading = read_indices(jnp.where(labels < 0, labels + classes, labels), classes, ignore_index=None)
    keep, classes_kept = _split_mask(where, axis)
    kept_logits = logits if classes_kept is None else jnp.where(classes_kept, logits, -jnp.inf)
    row = Row(kept_logits, Options.parse(dtype), label=index.squeeze(axis))
    statistics, constants = softmax.statistics(row, axis, (), with_aux=False)
    split, shift = _zeroed(keep, (statistics.split, constants.shift))
    losses = split.anchor_nll()
    if classes_kept is not None:
        # optax still reads the logit of a label that is masked, which a contrastive loss may rely on.
        label_logits, label_kept = (
            jnp.take_along_axis(x, index, axis, mode="clip").squeeze(axis) for x in (logits, classes_kept)
        )
        losses = jnp.where(label_kept, losses, split.log_rest + (shift - label_logits.astype(dtype)))
    # Unlike the native losses' NaN, this one leaves the gradient alone, so that a later jnp.where can remove it.
    bad = reading.check.bad.squeeze(axis)
    return Result(_zeroed(keep, jnp.where(bad, nan_where(bad & keep, dtype), losses)), checks=[])


class _Elements(NamedTuple):
    logits: Array
    labels: Array
    alpha: Array | None
    gamma: Array | None


def _binary(logits: ArrayLike, labels: ArrayLike, alpha: Array | None, gamma: Array | None) -> Array:
    elements = _Elements(arrays.floats("logits", logits), arrays.array("labels", labels), alpha, gamma)
    logits = jnp.broadcast_to(elements.logits, _broadcast_shape(**elements._asdict()))
    return run(_with_elements, elements._replace(logits=logits), class_axis=None, forward_mode=True)


def _with_elements(elements: _Elements) -> Result:
    dtype = arrays.compute_dtype(elements.logits)

    def losses(elements: _Elements) -> Array:
        shape = elements.logits.shape
        logits, labels, alpha, gamma = jax.tree.map(lambda x: jnp.broadcast_to(x.astype(dtype), shape), elements)
        loss = binary.loss(BinaryNlls.of_logit(logits), labels, None, Options.parse(dtype).replace(focal_gamma=gamma))
        loss = loss if alpha is None else times(alpha * labels + (1 - alpha) * (1 - labels), loss)
        # On a CPU, XLA would move the last products into the caller's mean and write out each of their factors. It
        # stops at a select, which is also how the native loss ends.
        return jnp.where(recompute.behind_barrier(jnp.array(True)), loss, 0)

    return Result(recompute.elementwise(losses, elements, summed=False), checks=[])
