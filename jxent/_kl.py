"""The KL divergence between the softmaxes of two rows, with its hand-written gradient.

With ``d = log q - log p``, the usual ``Σ q·d`` adds terms of both signs, and for a student close to its teacher
leaves mostly their rounding. Adding ``Σ (p - q) = 0`` gives ``Σ q·(exp(-d) - 1 + d)``: no term is negative, and an
error in either normaliser enters only squared.
"""

import functools
import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array

from jxent import _sharding, _softmax
from jxent._classes import Classes, lift
from jxent._derivatives import Arrays, given, with_pullback
from jxent._scores import FAR, Scores
from jxent._sums import gate, step

_SIDES = ("", "target_")
_NEAR = 0.5


def divergence(
    logits: Array,
    target_logits: Array,
    axis: int,
    classes: Classes,
    dtype: np.dtype,
    *,
    counts: Array,
    temperature: Array | None,
    forward_mode: bool,
) -> Array:
    """KL(softmax(target_logits) ‖ softmax(logits)) at each position."""
    measure, pullback = functools.partial(_measure, classes), functools.partial(_pullback, classes)

    def row_divergence(by_class: Arrays, position: Arrays, shared: Arrays) -> Array:
        peaks = {side + "peak": classes.max(by_class[side + "logits"], dtype) for side in _SIDES}
        row = _sharding.vary_alike(by_class | position | shared | peaks, classes.names, by_class)
        return with_pullback(measure, pullback, row, forward_mode)["kl"]

    by_class = {"logits": logits, "target_logits": target_logits}
    return lift(row_divergence, axis, by_class, {"counts": counts}, given(temperature=temperature))


def _log_ratio(student: Scores, teacher: Scores, log_sums: Array, bound: Callable[[Array], Array]) -> Array:
    """``d``, given the teacher's ``log_sum`` less the student's. ``bound`` deals with infinite differences."""
    # Close logits subtract exactly, so shift them first only if the rows lie at different offsets.
    apart = (jnp.abs(teacher.peak - student.peak) > 0.25) | (jnp.abs(teacher.peak) > 1e8)
    logits, target = (side.wide() - jnp.where(apart, side.peak, 0)[None] for side in (student, teacher))
    between_peaks = jnp.where(apart | jnp.isnan(teacher.peak - student.peak), 0, teacher.peak - student.peak)
    return student.cool(bound(jnp.maximum(target, -FAR) - logits) - between_peaks[None]) - log_sums


def _series(d: Array) -> Array:
    """``exp(-d) - 1 + d`` for ``|d| <= _NEAR``, to the dtype's precision."""
    order = 7 if d.dtype == np.float32 else 15
    total = d * ((-1) ** order / math.factorial(order))
    for k in range(order - 1, 1, -1):
        total = (total + (-1) ** k / math.factorial(k)) * d
    return total * d


def _measure(classes: Classes, row: Arrays) -> Arrays:
    # Only rows that are both confident of the same class need the anchor, so the teacher's serves both.
    anchor = classes.argmax(row["target_logits"], row["target_peak"])
    result = {side + "log_sum": _softmax.normalise(classes, Scores.of(row, side), anchor)["log_sum"] for side in _SIDES}
    log_sum, target_log_sum = (result[side + "log_sum"][None] for side in _SIDES)

    def parts(row: Arrays) -> tuple[Array, Array, Array]:
        student, teacher = (Scores.of(row, side) for side in _SIDES)
        d = _log_ratio(student, teacher, target_log_sum - log_sum, lambda difference: difference)
        return jnp.exp(teacher.shifted() - target_log_sum), d, step(jnp.abs(d) - _NEAR)

    def near(row: Arrays) -> Array:
        q, d, is_far = parts(row)
        return q * _series(jnp.minimum(d, 1) * (1 - is_far))

    def far(row: Arrays) -> Array:
        q, d, is_far = parts(row)
        return is_far * (jnp.exp(Scores.of(row).shifted() - log_sum) + q * (gate(d, step(q)) - 1))

    # Two passes, because XLA's CPU back end would not fuse a term as long as both together.
    return result | {"kl": classes.sum(near, row) + classes.sum(far, row)}


def _pullback(classes: Classes, row: Arrays, outputs: Arrays, cotangents: Arrays) -> Arrays:
    student, teacher = (Scores.of(row, side) for side in _SIDES)
    log_sum, target_log_sum = (_softmax.muted(outputs[side + "log_sum"], row["counts"]) for side in _SIDES)
    p, q = jnp.exp(student.finite() - log_sum), jnp.exp(teacher.finite() - target_log_sum)

    def bound(difference: Array) -> Array:
        # Where q is 0 or the divergence infinite, any finite value will do.
        return jnp.where((q > 0) & jnp.isfinite(student.cool(difference)), difference, FAR)

    d = _log_ratio(student, teacher, target_log_sum - log_sum, bound)
    near = jnp.abs(d) <= _NEAR
    small = jnp.where(near, d, 0)
    kl = _softmax.muted(outputs["kl"], row["counts"])

    def pull(scores: Scores, slopes: Arrays) -> Arrays:
        terms = (cotangents[name][None] * slope for name, slope in slopes.items() if name in cotangents)
        return scores.pull(classes, sum(terms, jnp.zeros_like(p)))

    own = pull(student, {"kl": jnp.where(near, q * (_series(small) - small), p - q), "log_sum": p})
    other = pull(teacher, {"kl": q * (d - kl), "target_log_sum": q})
    if "temperature" in own:
        own["temperature"] += other["temperature"]
    return own | {"target_logits": other["logits"]}
