"""Cross-entropy and KL divergence of a linear head whose logits are never held whole."""

import functools
from typing import Any, Literal, Unpack, overload

import jax.numpy as jnp
from jax import Array
from jax.lax import PrecisionLike

from jxent._backend.meshes import Axes
from jxent._head.chunk import Operands, Outputs, PositionLoss
from jxent._head.fused import Fused
from jxent._head.matmuls import Head, is_not_finite, parse_head
from jxent._inputs import arrays
from jxent._inputs import labels as label_kinds
from jxent._inputs.arrays import ArrayLike, AxisName, Scalar
from jxent._inputs.options import Options
from jxent._losses.call import Result, run
from jxent._losses.keywords import LinearKeywords
from jxent._objective import categorical
from jxent._objective.from_logits import Aux, weighted_losses
from jxent._objective.reduction import Common, Mode, Positions, Reduction
from jxent._rows import kl, rule, softmax
from jxent._rows.classes import Classes
from jxent._rows.rule import Row


@overload
def linear_cross_entropy(
    hidden: ArrayLike,
    kernel: ArrayLike,
    labels: ArrayLike,
    *,
    return_aux: Literal[False] = ...,
    **options: Unpack[LinearKeywords],
) -> Array: ...
@overload
def linear_cross_entropy(
    hidden: ArrayLike,
    kernel: ArrayLike,
    labels: ArrayLike,
    *,
    return_aux: Literal[True],
    **options: Unpack[LinearKeywords],
) -> tuple[Array, Aux]: ...
@overload
def linear_cross_entropy(
    hidden: ArrayLike, kernel: ArrayLike, labels: ArrayLike, *, return_aux: bool, **options: Unpack[LinearKeywords]
) -> Array | tuple[Array, Aux]: ...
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
    precision: PrecisionLike = None,
    batch_axis_name: AxisName = None,
    class_axis_name: AxisName = None,
    forward_mode: bool = False,
) -> Array | tuple[Array, Aux]:
    """``sparse_cross_entropy(hidden @ kernel + bias, labels)``, a chunk of positions at a time.

    Positions dropped by ``ignore_index`` or ``where`` cost no matmul work. A scalar loss and its gradients take
    three matmuls. A differentiated ``Aux``, or the kernel's gradient through ``reduction="none"``, takes a fourth.

    >>> hidden, kernel = jnp.ones((2, 5, 8)), jnp.zeros((8, 1000))
    >>> print(f"{jxent.linear_cross_entropy(hidden, kernel, jnp.zeros((2, 5), int)):.4f}")
    6.9078

    Args:
        hidden: The head's input, ``[..., features]``.
        kernel: ``[features, classes]``. For a tied head, pass ``embedding.T``.
        labels: Class indices of the positions' shape.
        bias: ``[classes]``. ``-inf`` excludes a class, such as the padding of a vocabulary.
        chunk_size: Positions per chunk. By default it is chosen from the kernel's shape and the platform.
        precision: Passed to the matmuls, which take the inputs' dtype and sum in float32.
        class_axis_name: As for ``sparse_cross_entropy``. Outside ``shard_map`` it may name Auto mesh axes that
            split the kernel's classes, so that the kernel stays split.
        forward_mode: Allow ``jax.jvp``, ``jacfwd``, ``linearize`` and ``grad`` of ``grad``. This route is slower:
            its matmuls are float32, and it recomputes the logits for the gradient.

    The other options are those of ``sparse_cross_entropy``.
    """
    head = parse_head(Head(hidden, kernel, bias))
    fused = Fused.parse([head], chunk_size, precision, class_axis_name, follow_kernel=True)
    *shape, classes = head.shape
    labels = label_kinds.index_labels(labels, "hidden @ kernel", head.shape, len(shape))
    options = Options.parse(
        fused.matmuls.dtype, arrays.per_class("class_weights", class_weights, classes),
        label_smoothing=label_smoothing, focal_gamma=focal_gamma, z_loss=z_loss,
        temperature=temperature, softcap=softcap,
    )  # fmt: skip
    common = Common(where, weights, reduction, normalizer, batch_axis_name)
    return run(
        _cross_entropy, head, labels, options, Reduction.parse(common, labels.shape, options),
        fused=fused, ignore_index=label_kinds.ignore_index(ignore_index), return_aux=return_aux,
        class_axis=len(shape), forward_mode=forward_mode,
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
    softcap: Scalar | None = None,
    target_softcap: Scalar | None = None,
    reduction: Mode = "mean",
    normalizer: Scalar | None = None,
    chunk_size: int | None = None,
    precision: PrecisionLike = None,
    batch_axis_name: AxisName = None,
    class_axis_name: AxisName = None,
    forward_mode: bool = False,
) -> Array:
    """``kl_divergence`` between two linear heads, holding the logits of neither.

    The teacher (``target_*``) shares the student's positions and classes, and may have another number of features.
    It costs one matmul, and more only if it is differentiated. The options are those of ``linear_cross_entropy``
    and ``kl_divergence``.

    >>> student, teacher = jnp.ones((5, 8)), jnp.ones((5, 16))
    >>> kernel, target_kernel = jnp.zeros((8, 3)), jnp.eye(16, 3) * jnp.arange(3.0)[None]
    >>> loss = jxent.linear_kl_divergence(student, kernel, target_hidden=teacher, target_kernel=target_kernel)
    >>> print(f"{loss:.4f}")
    0.2662
    """
    head = parse_head(Head(hidden, kernel, bias))
    target = parse_head(Head(target_hidden, target_kernel, target_bias), "target_")
    if head.shape != target.shape:
        raise ValueError(
            f"target_hidden @ target_kernel has shape {target.shape}, but hidden @ kernel has shape {head.shape}. Only "
            "the number of features may differ."
        )
    fused = Fused.parse([head, target], chunk_size, precision, class_axis_name, follow_kernel=True)
    options = Options.parse(
        fused.matmuls.dtype, temperature=temperature, softcap=softcap, target_softcap=target_softcap
    )
    common, shape = Common(where, weights, reduction, normalizer, batch_axis_name), head.shape[:-1]
    return run(
        _kl_divergence, (head, target), options, Reduction.parse(common, shape, options),
        fused=fused, class_axis=len(shape), forward_mode=forward_mode,
    )  # fmt: skip


def _cross_entropy(
    head: Head,
    labels: Array,
    options: Options,
    reduction: Reduction,
    *,
    fused: Fused,
    ignore_index: int | None,
    return_aux: bool,
) -> Result:
    classes = Classes(head.shape[-1], fused.manual_class_axes)
    index, positions, checks = categorical.index_positions(labels, ignore_index, classes, options, reduction)
    positions = positions.dropping(is_not_finite(head))
    reads_logits = any(x is not None for x in (options.label_smoothing, options.softcap, options.temperature))
    if reads_logits or return_aux or rule.forward_mode.value:
        one_position: PositionLoss = functools.partial(_cross_entropy_at, fused.class_axes, return_aux)
        operands = Operands((head,), (index, positions), options)
    else:
        one_position, operands = _cross_entropy_of_split, Operands((head,), positions, options, label=index)
    losses, aux = fused(one_position, operands, positions.keep, reduction)
    if return_aux:
        # The loop leaves zeros at dropped positions, and the weights would cost a matmul if their gradients went in it.
        prediction = jnp.where(positions.keep, aux.prediction, -1)
        aux = aux._replace(weight=positions.share(), sample_weight=positions.sample_weight(), prediction=prediction)
    return Result(reduction.reduce(losses, positions.share()), checks, aux)


def _cross_entropy_at(
    class_axes: Axes, return_aux: bool, logits: tuple[Array, ...], position: tuple[Array, Positions], options: Options
) -> Outputs:
    index, positions = position
    statistics, constants = softmax.statistics(Row(logits[0], options, label=index), 0, class_axes, return_aux)
    return Outputs(*weighted_losses(statistics, constants, positions, options)[:2])


def _cross_entropy_of_split(measured: tuple[Any, ...], positions: Positions, options: Options) -> Outputs:
    split, shift = measured
    return Outputs(*weighted_losses(softmax.Statistics(split), softmax.Constants(shift), positions, options)[:2])


def _kl_divergence(heads: tuple[Head, Head], options: Options, reduction: Reduction, *, fused: Fused) -> Result:
    positions, checks = reduction.positions(heads[0].shape[:-1], options.checks())
    positions = positions.dropping(is_not_finite(heads[0]) | is_not_finite(heads[1]))
    one_position = functools.partial(_kl_divergence_at, fused.class_axes)
    losses, _ = fused(one_position, Operands(heads, positions, options), positions.keep, reduction)
    return Result(reduction.reduce(losses, positions.share()), checks)


def _kl_divergence_at(class_axes: Axes, logits: tuple[Array, ...], positions: Positions, options: Options) -> Outputs:
    values, is_nan = kl.divergence(Row(logits[0], options, logits[1]), 0, class_axes)
    return Outputs(positions.with_nans(is_nan).weigh(values))
