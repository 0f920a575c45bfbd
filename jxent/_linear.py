"""Losses of a linear head whose logits are never held whole."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jxent import _categorical, _divergence, _inputs, _labels, _layout, _sharding
from jxent._chunking import ChunkLoss, Operands, Walk
from jxent._classes import Classes
from jxent._derivatives import Arrays
from jxent._dispatch import Result, run
from jxent._inputs import ArrayLike, AxisName, Options, Scalar
from jxent._labels import Labels
from jxent._layout import Layout
from jxent._metrics import make_aux
from jxent._objective import Objective
from jxent._projection import Head, Projection
from jxent._reduction import Common, Mode, Positions, Reduction


def linear_cross_entropy(
    hidden: ArrayLike,
    kernel: ArrayLike,
    labels: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    ignore_index: int | None = -100,
    where: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    class_weights: ArrayLike | None = None,
    label_smoothing: Scalar = 0.0,
    focal_gamma: Scalar = 0.0,
    z_loss: Scalar = 0.0,
    temperature: Scalar = 1.0,
    softcap: Scalar | None = None,
    reduction: Mode = "mean",
    normalizer: Scalar | None = None,
    return_aux: bool = False,
    chunk_size: int | None = None,
    precision: jax.lax.PrecisionLike = None,
    batch_axis_name: AxisName = None,
    class_axis_name: AxisName = None,
    forward_mode: bool = False,
) -> Any:
    """``sparse_cross_entropy(hidden @ kernel + bias, labels)``, a chunk of positions at a time.

    Positions dropped by ``ignore_index`` or ``where`` cost no matmul work. A scalar loss and its gradients take
    three matmuls; ``reduction="none"`` or a differentiated ``Aux`` takes a fourth.

    >>> hidden, kernel = jnp.ones((2, 5, 8)), jnp.zeros((8, 1000))
    >>> print(f"{jxent.linear_cross_entropy(hidden, kernel, jnp.zeros((2, 5), int)):.4f}")
    6.9078

    Args:
        hidden: The head's input, ``[..., features]``.
        kernel: ``[features, classes]``. For a tied head, pass ``embedding.T``.
        labels: Class indices of the positions' shape.
        bias: ``[classes]``. ``-inf`` excludes a class, such as the padding of a vocabulary.
        chunk_size: Positions per chunk. By default it is chosen from the class count and the platform.
        precision: Passed to the matmuls, which take the inputs' dtype and sum in float32.
        class_axis_name: As for ``sparse_cross_entropy``. Outside ``shard_map`` it may name Auto mesh axes that
            split the kernel's classes, so that the kernel stays split.
        forward_mode: Allow ``jax.jvp``, ``jacfwd``, ``linearize`` and ``grad`` of ``grad``. This route is slower:
            it computes dropped positions, with float32 matmuls, and recomputes the logits for the gradient.

    The other options are those of ``sparse_cross_entropy``.
    """
    head, class_axes = _parse_head(hidden, kernel, bias, class_axis_name)
    shape, classes = head.hidden.shape[:-1], head.kernel.shape[1]
    labels = _labels.index_labels(labels, "hidden @ kernel", (*shape, classes), len(shape))
    dtype = _inputs.compute_dtype(head.hidden, head.kernel)
    objective = Objective.parse(
        classes, dtype, class_weights, class_axes,
        label_smoothing=label_smoothing, focal_gamma=focal_gamma, z_loss=z_loss,
        temperature=temperature, softcap=softcap,
    )  # fmt: skip
    reducer = Reduction.parse(shape, dtype, Common(where, weights, reduction, normalizer, batch_axis_name))
    chunk_loss = _cross_entropy_of_chunk(return_aux, forward_mode)
    return run(
        _cross_entropy, head, labels, objective, reducer,
        walk=_walk(chunk_loss, reducer, chunk_size, precision, forward_mode, class_axes),
        layout=Layout.choose(head.hidden, head.kernel, class_axis_name),
        ignore_index=_labels.ignore_index(ignore_index), class_axis=len(shape),
    )  # fmt: skip


def linear_kl_divergence(
    hidden: ArrayLike,
    kernel: ArrayLike,
    *,
    target_hidden: ArrayLike,
    target_kernel: ArrayLike,
    bias: ArrayLike | None = None,
    target_bias: ArrayLike | None = None,
    where: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    temperature: Scalar = 1.0,
    reduction: Mode = "mean",
    normalizer: Scalar | None = None,
    chunk_size: int | None = None,
    precision: jax.lax.PrecisionLike = None,
    batch_axis_name: AxisName = None,
    class_axis_name: AxisName = None,
    forward_mode: bool = False,
) -> Array:
    """``kl_divergence`` between two linear heads, holding the logits of neither.

    The teacher (``target_*``) shares the student's positions and classes, and may have another number of features.
    It costs one matmul, and more only if it is differentiated. The options are those of ``linear_cross_entropy``.

    >>> student, teacher = jnp.ones((5, 8)), jnp.ones((5, 16))
    >>> kernel, target_kernel = jnp.zeros((8, 3)), jnp.eye(16, 3) * jnp.arange(3.0)[None]
    >>> loss = jxent.linear_kl_divergence(student, kernel, target_hidden=teacher, target_kernel=target_kernel)
    >>> print(f"{loss:.4f}")
    0.2662
    """
    head, class_axes = _parse_head(hidden, kernel, bias, class_axis_name)
    target, _ = _parse_head(target_hidden, target_kernel, target_bias, class_axis_name, "target_")
    shape, target_shape = ((*side.hidden.shape[:-1], side.kernel.shape[1]) for side in (head, target))
    if shape != target_shape:
        raise ValueError(
            f"target_hidden @ target_kernel has shape {target_shape}, but hidden @ kernel has shape {shape}. Only "
            "the number of features may differ."
        )
    dtype = _inputs.compute_dtype(head.hidden, head.kernel, target.hidden, target.kernel)
    reducer = Reduction.parse(shape[:-1], dtype, Common(where, weights, reduction, normalizer, batch_axis_name))
    return run(
        _kl_divergence, head, target, _inputs.options(dtype, temperature=temperature), reducer,
        walk=_walk(_divergence_of_chunk(forward_mode), reducer, chunk_size, precision, forward_mode, class_axes),
        layout=Layout.choose(head.hidden, head.kernel, class_axis_name), class_axis=len(shape) - 1,
    )  # fmt: skip


def _parse_head(
    hidden: ArrayLike, kernel: ArrayLike, bias: ArrayLike | None, class_axis_name: AxisName, prefix: str = ""
) -> tuple[Head, tuple[str, ...]]:
    hidden, kernel = _inputs.floats(prefix + "hidden", hidden), _inputs.floats(prefix + "kernel", kernel)
    class_axes = _layout.manual_axes(class_axis_name, (hidden, kernel))
    return Head.parse(hidden, kernel, bias, _sharding.class_shards(class_axes), prefix), class_axes


def _walk(
    chunk_loss: ChunkLoss,
    reduction: Reduction,
    chunk_size: int | None,
    precision: jax.lax.PrecisionLike,
    forward_mode: bool,
    class_axes: tuple[str, ...],
) -> Walk:
    if chunk_size is not None and _inputs.integer("chunk_size", chunk_size) < 1:
        raise ValueError(f"chunk_size must be a positive number of positions, or None; got {chunk_size}.")
    projection = Projection(reduction.dtype, precision)
    return Walk(chunk_loss, projection, chunk_size, reduction.mode != "none", forward_mode, class_axes)


def _with_sound_hidden(positions: Positions, *heads: Head) -> Positions:
    """A zero gradient times a NaN hidden state would still spoil the kernel's gradient."""
    for head in heads:
        positions = positions.narrowed(jnp.isfinite(head.hidden).all(-1))
    return positions


# These are cached so that equal options give the same function, and so the same compiled program.
@functools.cache
def _cross_entropy_of_chunk(return_aux: bool, forward_mode: bool) -> ChunkLoss:
    def chunk_loss(logits: tuple[Array, ...], chunk: Any, objective: Objective, classes: Classes) -> Arrays:
        labels, positions = chunk
        objective = dataclasses.replace(objective, classes=classes)
        return _categorical.evaluate(logits[0], 1, labels, positions, objective, return_aux, forward_mode)[0]

    return chunk_loss


@functools.cache
def _divergence_of_chunk(forward_mode: bool) -> ChunkLoss:
    def chunk_loss(logits: tuple[Array, ...], positions: Positions, options: Options, classes: Classes) -> Arrays:
        return {"loss": _divergence.evaluate(logits[0], logits[1], 1, classes, positions, options, forward_mode)}

    return chunk_loss


def _cross_entropy(
    head: Head,
    raw_labels: Array,
    objective: Objective,
    reduction: Reduction,
    *,
    walk: Walk,
    layout: Layout,
    ignore_index: int | None,
) -> Result:
    index, present, check = _labels.read_indices(raw_labels, objective.classes.count, ignore_index)
    positions, faults = reduction.positions(present, [check, *objective.checks(reduction)])
    positions = _with_sound_hidden(positions, head)
    stats = layout.run(walk, Operands((head,), (Labels(index), positions), objective), positions.keep)
    # Outside the walk, because as one of its outputs the mean's denominator would cost the fourth matmul.
    weight = objective.weight({}, positions, index)
    aux = make_aux(stats, positions, weight, stats["prediction"] == index) if "prediction" in stats else None
    return reduction.reduce(stats["loss"], positions, weight), aux, faults


def _kl_divergence(
    head: Head, target: Head, options: Options, reduction: Reduction, *, walk: Walk, layout: Layout
) -> Result:
    positions, faults = reduction.positions(True, _inputs.option_checks(options))
    positions = _with_sound_hidden(positions, head, target)
    losses = layout.run(walk, Operands((head, target), positions, options), positions.keep)["loss"]
    return reduction.reduce(losses, positions), None, faults
