"""Losses for models that already end in a log-softmax or a softmax."""

import functools

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jxent import _inputs, _labels, _sharding, _surprise
from jxent._classes import Classes, headroom, lift
from jxent._derivatives import Arrays, given, with_pullback
from jxent._dispatch import Result, run
from jxent._faults import Check
from jxent._inputs import ArrayLike, AxisName, Scalar
from jxent._objective import Objective
from jxent._reduction import Common, Mode, Reduction
from jxent._softmax import targets_of
from jxent._sums import step


def nll_loss(
    log_probs: ArrayLike,
    labels: ArrayLike,
    *,
    axis: int = -1,
    ignore_index: int | None = -100,
    where: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    class_weights: ArrayLike | None = None,
    label_smoothing: Scalar = 0.0,
    reduction: Mode = "mean",
    normalizer: Scalar | None = None,
    batch_axis_name: AxisName = None,
    forward_mode: bool = False,
) -> Array:
    """Negative log-likelihood of log-probabilities, which are used as they are.

    ``labels`` are class indices, or rows if they have the shape of ``log_probs``. The options are those of
    ``sparse_cross_entropy``; forward-mode derivatives work with or without ``forward_mode``.

    >>> print(f"{jxent.nll_loss(jax.nn.log_softmax(jnp.array([2.0, 3.0, 4.0])), 1):.4f}")
    1.4076
    """
    common = Common(where, weights, reduction, normalizer, batch_axis_name)
    return _loss(
        log_probs, labels, common, logarithms=True, axis=axis, ignore_index=ignore_index,
        class_weights=class_weights, label_smoothing=label_smoothing, forward_mode=forward_mode,
    )  # fmt: skip


def log_loss(
    probs: ArrayLike,
    labels: ArrayLike,
    *,
    axis: int = -1,
    ignore_index: int | None = -100,
    where: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    class_weights: ArrayLike | None = None,
    label_smoothing: Scalar = 0.0,
    reduction: Mode = "mean",
    normalizer: Scalar | None = None,
    batch_axis_name: AxisName = None,
    forward_mode: bool = False,
) -> Array:
    """``nll_loss`` for probabilities, which are not renormalised. Prefer logits: a softmax that has rounded a
    probability to 0 has lost its gradient.

    A probability below the smallest normal float32 counts as that number: loss 87.3365, gradient 0.

    >>> print(f"{jxent.log_loss([[0.1, 0.9], [0.8, 0.2]], [1, 0]):.4f}")
    0.1643
    """
    common = Common(where, weights, reduction, normalizer, batch_axis_name)
    return _loss(
        probs, labels, common, logarithms=False, axis=axis, ignore_index=ignore_index,
        class_weights=class_weights, label_smoothing=label_smoothing, forward_mode=forward_mode,
    )  # fmt: skip


def _loss(
    predictions: ArrayLike,
    labels: ArrayLike,
    common: Common,
    *,
    logarithms: bool,
    axis: int,
    ignore_index: int | None,
    class_weights: ArrayLike | None,
    label_smoothing: Scalar,
    forward_mode: bool,
) -> Array:
    name = "log_probs" if logarithms else "probs"
    predictions, labels = _inputs.floats(name, predictions), _inputs.array("labels", labels)
    shape, dtype = predictions.shape, _inputs.compute_dtype(predictions)
    axis = _inputs.class_axis(name, predictions, axis)
    if labels.shape != shape:
        labels = _labels.index_labels(labels, name, shape, axis)
    objective = Objective.parse(shape[axis], dtype, class_weights, label_smoothing=label_smoothing)
    return run(
        _body, predictions, labels, objective, Reduction.parse(_inputs.without(shape, axis), dtype, common),
        logarithms=logarithms, axis=axis, ignore_index=_labels.ignore_index(ignore_index),
        forward_mode=forward_mode, class_axis=axis,
    )  # fmt: skip


def _body(
    predictions: Array,
    raw_labels: Array,
    objective: Objective,
    reduction: Reduction,
    *,
    logarithms: bool,
    axis: int,
    ignore_index: int | None,
    forward_mode: bool,
) -> Result:
    classes, dtype, stored_as = objective.classes, reduction.dtype, predictions.dtype
    labels, present, check = _labels.read(raw_labels, predictions.ndim, classes, axis, dtype, ignore_index)
    checks = [check, *objective.checks(reduction)]
    if logarithms:
        predictions = predictions.astype(dtype)
    else:
        excess, worst = lift(functools.partial(_stray, classes, dtype), axis, lax.stop_gradient(predictions))
        predictions = _surprise.widen(predictions, dtype, forward_mode)
        message = "probs must be between 0 and 1, got {}. For logits use jxent.sparse_cross_entropy or cross_entropy."
        checks.append(Check(excess > 0, worst, message))
        checks.append(Check(jnp.isnan(excess), excess, None))
    positions, faults = reduction.positions(present, checks)

    def row_statistics(by_class: Arrays, position: Arrays, shared: Arrays) -> Arrays:
        x = by_class["predictions"]

        def surprise(x: Array) -> Array:
            return -x if logarithms else _surprise.of_probability(x)

        included = step(headroom(x, stored_as))
        stats = {"count": included.sum(0)}
        if "index" in position:
            stats["nll"] = surprise(_pick(classes, x, position["index"]))
        for name, target in targets_of(by_class | shared, included, objective.smoothed).items():
            stats[name] = (target * jnp.where((target <= 0) & (included == 0), 0, surprise(x))).sum(0)
            stats[name + "_mass"] = target.sum(0)
        return stats

    def statistics(predictions: Array, rows: Array | None) -> Arrays:
        by_class, shared = given(predictions=predictions, rows=rows), given(class_weights=objective.class_weights)
        return lift(row_statistics, axis, by_class, given(index=labels.index), shared)

    if positions.weighted:
        positions = objective.narrowed(statistics(predictions, labels.rows), positions, labels.index)
    rows = (
        None if labels.rows is None else jnp.where(jnp.expand_dims(positions.keep, axis), labels.rows.astype(dtype), 0)
    )
    stats = statistics(positions.guard(predictions, axis), rows)
    loss, weight = objective.loss(stats, positions, labels.index), objective.weight(stats, positions, labels.index)
    return reduction.reduce(loss, positions, weight), None, faults


def _pick(classes: Classes, row: Array, index: Array) -> Array:
    """``row[index]``. Its gradient is a select, which fuses with its neighbours as a scatter would not."""

    def measure(inputs: Arrays) -> Arrays:
        return {"entry": classes.pick(inputs["row"], inputs["index"], row.dtype)}

    def pullback(inputs: Arrays, _: Arrays, cotangents: Arrays) -> Arrays:
        return {"row": jnp.where(classes.indices(row.ndim) == inputs["index"][None], cotangents["entry"][None], 0)}

    inputs = _sharding.vary_alike({"row": row, "index": index}, (), ())
    return with_pullback(measure, pullback, inputs, forward_mode=True)["entry"]


def _stray(classes: Classes, dtype: np.dtype, probs: Array) -> tuple[Array, Array]:
    """How far a row strays outside [0, 1] in all (NaN if it holds one), and the entry to blame."""

    def outside(probs: Array) -> Array:
        p = probs.astype(dtype)
        return jnp.abs(p - jnp.minimum(jnp.abs(p), 1))  # A clip would not fuse with the sum.

    excess, lowest, highest = classes.sum(outside, probs), classes.min(probs, dtype), classes.max(probs, dtype)
    return excess, jnp.where(lowest < 0, lowest, highest)
