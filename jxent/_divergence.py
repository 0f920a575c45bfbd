"""Entropy and KL divergence from logits."""

from jax import Array, lax

from jxent import _inputs, _kl, _sharding, _softmax
from jxent._classes import Classes
from jxent._dispatch import Result, run
from jxent._inputs import ArrayLike, AxisName, Options, Scalar
from jxent._reduction import Common, Mode, Positions, Reduction


def entropy(logits: ArrayLike, *, axis: int = -1, temperature: Scalar = 1.0) -> Array:
    """The entropy of ``softmax(logits / temperature)`` at each position, in nats. Excluded classes add 0.

    >>> print(jxent.entropy([[0.0, 0.0, -jnp.inf], [0.0, 0.0, 0.0]]).round(2))
    [0.69 1.1 ]
    """
    logits = _inputs.floats("logits", logits)
    axis, dtype = _inputs.class_axis("logits", logits, axis), _inputs.compute_dtype(logits)
    reduction = Reduction.parse(_inputs.without(logits.shape, axis), dtype, Common(reduction="none"))
    return run(_entropy, logits, _inputs.options(dtype, temperature=temperature), reduction, axis=axis, class_axis=axis)


def _entropy(logits: Array, options: Options, reduction: Reduction, *, axis: int) -> Result:
    positions, faults = reduction.positions(True, _inputs.option_checks(options))
    stats = _softmax.statistics(
        logits, axis, Classes(logits.shape[axis]), reduction.dtype,
        counts=positions.counts, temperature=options.get("temperature"), extras=True, forward_mode=True,
    )  # fmt: skip
    return stats["entropy"] * positions.poison(), None, faults


def kl_divergence(
    logits: ArrayLike,
    *,
    target_logits: ArrayLike,
    axis: int = -1,
    where: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    temperature: Scalar = 1.0,
    reduction: Mode = "mean",
    normalizer: Scalar | None = None,
    batch_axis_name: AxisName = None,
    class_axis_name: AxisName = None,
    forward_mode: bool = False,
) -> Array:
    """``KL(softmax(target_logits / T) ‖ softmax(logits / T))``, with no ``T²`` factor.

    It is never negative, and keeps its digits when the two are close. Both sides have gradients; one that is not
    differentiated costs nothing. The options are those of ``sparse_cross_entropy``.

    >>> print(f"{jxent.kl_divergence([1.0, 2.0], target_logits=[2.0, 1.0], temperature=2.0):.4f}")
    0.1225
    """
    logits, target_logits = _inputs.floats("logits", logits), _inputs.floats("target_logits", target_logits)
    axis = _inputs.class_axis("logits", logits, axis, _sharding.class_shards(class_axis_name))
    if target_logits.shape != logits.shape:
        raise ValueError(
            f"target_logits has shape {target_logits.shape}, but logits has shape {logits.shape}. Pass the "
            "teacher's logits for the same positions and classes."
        )
    dtype, shape = _inputs.compute_dtype(logits, target_logits), _inputs.without(logits.shape, axis)
    return run(
        _divergence, logits, target_logits, _inputs.options(dtype, temperature=temperature),
        Reduction.parse(shape, dtype, Common(where, weights, reduction, normalizer, batch_axis_name)),
        axis=axis, classes=Classes(logits.shape[axis], _inputs.axis_names(class_axis_name)),
        forward_mode=forward_mode, class_axis=axis,
    )  # fmt: skip


def evaluate(
    logits: Array,
    target: Array,
    axis: int,
    classes: Classes,
    positions: Positions,
    options: Options,
    forward_mode: bool,
) -> Array:
    """Each position's weighted divergence."""
    kl = _kl.divergence(
        logits, target, axis, classes, positions.weights.dtype,
        counts=positions.counts, temperature=options.get("temperature"), forward_mode=forward_mode,
    )  # fmt: skip
    positions = positions.narrowed(lax.is_finite(kl))
    return positions.weigh(positions.clean(kl) * positions.poison())


def _divergence(
    logits: Array,
    target: Array,
    options: Options,
    reduction: Reduction,
    *,
    axis: int,
    classes: Classes,
    forward_mode: bool,
) -> Result:
    positions, faults = reduction.positions(True, _inputs.option_checks(options))
    losses = evaluate(logits, target, axis, classes, positions, options, forward_mode)
    return reduction.reduce(losses, positions), None, faults
