"""Losses in which every element is a yes-or-no prediction of its own."""

import jax.numpy as jnp
from jax import Array

from jxent import _inputs, _labels, _surprise
from jxent._dispatch import Result, run
from jxent._faults import Check
from jxent._inputs import ArrayLike, AxisName, Options, Scalar
from jxent._objective import binary_objective
from jxent._reduction import Common, Mode, Reduction


def binary_cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    ignore_index: int | None = -100,
    where: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    pos_weight: ArrayLike | None = None,
    label_smoothing: Scalar = 0.0,
    focal_gamma: Scalar = 0.0,
    reduction: Mode = "mean",
    normalizer: Scalar | None = None,
    batch_axis_name: AxisName = None,
    forward_mode: bool = False,
) -> Array:
    """Sigmoid cross-entropy: ``-(pos_weight · t · log p + (1 - t) · log(1 - p))`` with ``p = sigmoid(logits)``.

    Every element is a position, so multi-label predictions need nothing extra.

    >>> print(f"{jxent.binary_cross_entropy([2.0, -2.0], [1, 0]):.4f}")
    0.1269

    Args:
        logits: Log-odds, of any shape.
        labels: Targets from 0 to 1, of the same shape, give or take a trailing axis of size 1.
        pos_weight: A factor on the positive term: a scalar, or a vector along the last axis. It does not enter the
            mean's denominator.
        label_smoothing: Moves each target this share of the way to 1/2.
        focal_gamma: Multiplies the loss by ``(1 - p_t) ** focal_gamma``, where ``p_t = t·p + (1 - t)·(1 - p)``.

    The other options are those of ``sparse_cross_entropy``.
    """
    common = Common(where, weights, reduction, normalizer, batch_axis_name)
    return _loss(
        logits, labels, common, from_logits=True, ignore_index=ignore_index, pos_weight=pos_weight,
        label_smoothing=label_smoothing, focal_gamma=focal_gamma, forward_mode=forward_mode,
    )  # fmt: skip


def binary_log_loss(
    probs: ArrayLike,
    labels: ArrayLike,
    *,
    ignore_index: int | None = -100,
    where: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    pos_weight: ArrayLike | None = None,
    label_smoothing: Scalar = 0.0,
    focal_gamma: Scalar = 0.0,
    reduction: Mode = "mean",
    normalizer: Scalar | None = None,
    batch_axis_name: AxisName = None,
    forward_mode: bool = False,
) -> Array:
    """``binary_cross_entropy`` for probabilities. Prefer logits: a saturated sigmoid has lost its gradient.

    A ``p`` or ``1 - p`` below the smallest normal float32 counts as that number: loss 87.3365, gradient 0.

    >>> print(f"{jxent.binary_log_loss([0.9, 0.2], [1, 0]):.4f}")
    0.1643
    """
    common = Common(where, weights, reduction, normalizer, batch_axis_name)
    return _loss(
        probs, labels, common, from_logits=False, ignore_index=ignore_index, pos_weight=pos_weight,
        label_smoothing=label_smoothing, focal_gamma=focal_gamma, forward_mode=forward_mode,
    )  # fmt: skip


def _loss(
    predictions: ArrayLike,
    labels: ArrayLike,
    common: Common,
    *,
    from_logits: bool,
    ignore_index: int | None,
    pos_weight: ArrayLike | None,
    label_smoothing: Scalar,
    focal_gamma: Scalar,
    forward_mode: bool,
) -> Array:
    name = "logits" if from_logits else "probs"
    predictions = _inputs.floats(name, predictions)
    shape, dtype = predictions.shape, _inputs.compute_dtype(predictions)
    labels = _labels.binary_labels(labels, name, shape)
    pos_weight = _inputs.optional_array("pos_weight", pos_weight)
    if pos_weight is not None and pos_weight.shape not in ((), (1,), shape[-1:]):
        raise ValueError(
            f"pos_weight has shape {pos_weight.shape}; pass a scalar, or shape {shape[-1:]} to run along the last "
            f"axis of {name}."
        )
    options = _inputs.options(dtype, label_smoothing=label_smoothing, focal_gamma=focal_gamma)
    return run(
        _body, predictions, labels, pos_weight, options, Reduction.parse(shape, dtype, common),
        from_logits=from_logits, ignore_index=_labels.ignore_index(ignore_index), forward_mode=forward_mode,
        class_axis=None,
    )  # fmt: skip


def _body(
    predictions: Array,
    labels: Array,
    pos_weight: Array | None,
    options: Options,
    reduction: Reduction,
    *,
    from_logits: bool,
    ignore_index: int | None,
    forward_mode: bool,
) -> Result:
    dtype = reduction.dtype
    targets, present, check = _labels.read_binary(labels, ignore_index, dtype)
    checks = [check, *_inputs.option_checks(options)]
    if pos_weight is not None:
        pos_weight = jnp.broadcast_to(pos_weight.astype(dtype).squeeze(), reduction.shape)
        checks.append(Check(~(pos_weight >= 0), pos_weight, "pos_weight must be at least 0, got {}."))
    if from_logits:
        predictions = predictions.astype(dtype)
    else:
        predictions = _surprise.widen(predictions, dtype, forward_mode)
        message = "probs must be between 0 and 1, got {}. For logits use jxent.binary_cross_entropy."
        checks.append(Check((predictions < 0) | (predictions > 1), predictions, message))
    positions, faults = reduction.positions(present, checks)

    positions = positions.narrowed(jnp.isfinite(predictions))
    x = positions.guard(predictions)
    if from_logits:
        surprises = _surprise.of_logit(x, forward_mode)
    else:
        surprises = _surprise.of_probability(x), _surprise.of_complement(x)
    loss = positions.weigh(binary_objective(surprises, targets, pos_weight, options))
    return reduction.reduce(loss, positions), None, faults
