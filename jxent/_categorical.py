"""Cross-entropy from logits."""

from typing import Any

from jax import Array, lax

from jxent import _inputs, _labels, _sharding, _softmax
from jxent._classes import lift
from jxent._derivatives import Arrays
from jxent._dispatch import Result, run
from jxent._inputs import ArrayLike, AxisName, Scalar
from jxent._labels import Labels
from jxent._metrics import aux_statistics, make_aux
from jxent._objective import Objective
from jxent._reduction import Common, Mode, Positions, Reduction


def sparse_cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    axis: int = -1,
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
    batch_axis_name: AxisName = None,
    class_axis_name: AxisName = None,
    forward_mode: bool = False,
) -> Any:
    """Softmax cross-entropy with class indices as labels: ``-log softmax(logits)[label]``.

    >>> logits = jnp.array([[2.0, 3.0, 4.0], [1.0, 0.0, -1.0]])
    >>> print(f"{jxent.sparse_cross_entropy(logits, [1, 0]):.4f}")
    0.9076
    >>> print(jxent.sparse_cross_entropy(logits, [1, -100], reduction="none").round(2))
    [1.41 0.  ]

    Args:
        logits: Unnormalised scores, ``[..., classes]``, with any number of position axes. ``-inf`` excludes a class.
        labels: Class indices of the positions' shape, or that with a trailing axis of size 1.
        axis: The class axis of ``logits``.
        ignore_index: A label that drops its position, or None.
        where: False or 0 drops a position. A scalar, or of the positions' rank.
        weights: A factor on each position's loss and on its share of the mean. Shaped as ``where``.
        class_weights: A factor for each class, ``[classes]``. The mean divides by the labels' weights.
        label_smoothing: The share of each label that is spread over the classes that are not excluded.
        focal_gamma: Multiplies the loss by ``(1 - p_label) ** focal_gamma``.
        z_loss: Adds ``z_loss * logsumexp(logits) ** 2``.
        temperature: Divides the logits.
        softcap: Bounds the logits to ``softcap * tanh(logits / softcap)``, before the temperature.
        reduction: ``"mean"`` over the positions that are not dropped, ``"sum"`` or ``"none"``.
        normalizer: Replaces the mean's denominator, as for gradient accumulation.
        return_aux: Also return an ``Aux`` of per-position results.
        batch_axis_name: Mapped axes over which ``"mean"`` and ``"sum"`` are taken too.
        class_axis_name: ``shard_map`` axes over which the classes are split evenly. Labels stay global.
        forward_mode: Allow ``jax.jvp``, ``jacfwd`` and ``linearize``.

    Returns:
        The loss in float32 (float64 for float64 logits), or ``(loss, Aux)``.

    Raises:
        ValueError: For a wrong shape or option, and for a bad label or weight whose value is concrete. A traced
            one makes its position's loss and gradient NaN, and ``checkify`` reports it.
    """
    logits = _inputs.floats("logits", logits)
    axis = _inputs.class_axis("logits", logits, axis, _sharding.class_shards(class_axis_name))
    labels = _labels.index_labels(labels, "logits", logits.shape, axis)
    dtype = _inputs.compute_dtype(logits)
    objective = Objective.parse(
        logits.shape[axis], dtype, class_weights, class_axis_name,
        label_smoothing=label_smoothing, focal_gamma=focal_gamma, z_loss=z_loss,
        temperature=temperature, softcap=softcap,
    )  # fmt: skip
    reducer = Reduction.parse(labels.shape, dtype, Common(where, weights, reduction, normalizer, batch_axis_name))
    return run(
        _body, logits, labels, objective, reducer,
        axis=axis, ignore_index=_labels.ignore_index(ignore_index), return_aux=return_aux, forward_mode=forward_mode,
        class_axis=axis,
    )  # fmt: skip


def cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    axis: int = -1,
    where: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    class_weights: ArrayLike | None = None,
    label_smoothing: Scalar = 0.0,
    z_loss: Scalar = 0.0,
    temperature: Scalar = 1.0,
    softcap: Scalar | None = None,
    reduction: Mode = "mean",
    normalizer: Scalar | None = None,
    return_aux: bool = False,
    batch_axis_name: AxisName = None,
    class_axis_name: AxisName = None,
    forward_mode: bool = False,
) -> Any:
    """Softmax cross-entropy with one-hot, soft or multi-hot rows as labels: ``-Σ labels · log softmax(logits)``.

    ``labels`` has the shape of ``logits``. Rows need not sum to 1, and a row of zeros drops its position. One-hot
    rows give what their indices give. The options are those of ``sparse_cross_entropy``.

    >>> print(f"{jxent.cross_entropy([2.0, 3.0, 4.0], [0, 1, 0]):.4f}")
    1.4076
    """
    logits = _inputs.floats("logits", logits)
    axis = _inputs.class_axis("logits", logits, axis, _sharding.class_shards(class_axis_name))
    labels = _labels.row_labels(labels, logits.shape, axis)
    dtype, shape = _inputs.compute_dtype(logits), _inputs.without(logits.shape, axis)
    objective = Objective.parse(
        logits.shape[axis], dtype, class_weights, class_axis_name,
        label_smoothing=label_smoothing, z_loss=z_loss, temperature=temperature, softcap=softcap,
    )  # fmt: skip
    reducer = Reduction.parse(shape, dtype, Common(where, weights, reduction, normalizer, batch_axis_name))
    return run(
        _body, logits, labels, objective, reducer,
        axis=axis, ignore_index=None, return_aux=return_aux, forward_mode=forward_mode, class_axis=axis,
    )  # fmt: skip


def evaluate(
    logits: Array,
    axis: int,
    labels: Labels,
    positions: Positions,
    objective: Objective,
    return_aux: bool,
    forward_mode: bool,
) -> tuple[Arrays, Positions, Array | None]:
    """Each position's weighted ``loss`` and statistics for ``Aux``; the positions left; their weight in the mean."""
    stats = _softmax.statistics(
        logits,
        axis,
        objective.classes,
        positions.weights.dtype,
        counts=positions.counts,
        forward_mode=forward_mode,
        index=labels.index,
        rows=labels.rows,
        mass=labels.mass,
        class_weights=objective.class_weights,
        temperature=objective.options.get("temperature"),
        softcap=objective.options.get("softcap"),
        smoothed=objective.smoothed,
        extras=return_aux,
    )
    positions = objective.narrowed(stats, positions, labels.index)
    outputs = {"loss": objective.loss(stats, positions, labels.index)}
    outputs |= aux_statistics(stats, positions) if return_aux else {}
    return outputs, positions, objective.weight(stats, positions, labels.index)


def _body(
    logits: Array,
    given: Array,
    objective: Objective,
    reduction: Reduction,
    *,
    axis: int,
    ignore_index: int | None,
    return_aux: bool,
    forward_mode: bool,
) -> Result:
    classes, dtype = objective.classes, reduction.dtype
    labels, present, check = _labels.read(given, logits.ndim, classes, axis, dtype, ignore_index)
    positions, faults = reduction.positions(present, [check, *objective.checks(reduction)])
    stats, positions, weight = evaluate(logits, axis, labels, positions, objective, return_aux, forward_mode)
    loss = reduction.reduce(stats["loss"], positions, weight)
    if not return_aux:
        return loss, None, faults
    if labels.index is not None:
        correct = stats["prediction"] == labels.index
    else:
        correct = lift(
            lambda row, index: classes.pick(row, index, dtype) == classes.max(row, dtype),
            axis,
            lax.stop_gradient(given),
            stats["prediction"],
        )
    return loss, make_aux(stats, positions, weight, correct), faults
