"""The KL divergence between the softmaxes of two rows, with its hand-written gradient.

With ``d = log q - log p``, the usual ``Σ q·d`` adds terms of both signs, and for a student close to its teacher
leaves mostly their rounding. Adding ``Σ (p - q) = 0`` gives ``Σ q·(exp(-d) - 1 + d)``: no term is negative, and an
error in either normaliser enters only squared.
"""

import functools
import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from jxent import _sharding, _softmax
from jxent._classes import Classes, gate, lift, step
from jxent._derivatives import Arrays, given, with_pullback
from jxent._scores import FAR, Scores

_SIDES = ("", "target_")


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
    position = {"counts": counts}
    for side, x in zip(_SIDES, (logits, target_logits), strict=True):
        stats = _softmax.statistics(
            x, axis, classes, dtype, counts=counts, temperature=temperature, forward_mode=forward_mode
        )
        position |= {side + name: stats[name] for name in ("peak", "log_sum")}
    measure, pullback = functools.partial(_measure, classes), functools.partial(_pullback, classes)

    def row_divergence(by_class: Arrays, position: Arrays, shared: Arrays) -> Array:
        row = _sharding.vary_alike(by_class | position | shared, classes.names, by_class)
        return with_pullback(measure, pullback, row, forward_mode)["kl"]

    by_class = {"logits": logits, "target_logits": target_logits}
    return lift(row_divergence, axis, by_class, position, given(temperature=temperature))


def _gap_difference(student: Scores, teacher: Scores) -> Array:
    """The teacher's gaps below its peak, less the student's. +inf where the student excludes a class."""
    # Close logits subtract exactly, so shift them first only if the rows lie at different offsets.
    apart = jnp.abs(teacher.peak - student.peak) > 8
    bases = [jnp.where(apart, side.peak, 0) for side in (student, teacher)]
    between_peaks = jnp.where(apart, 0, teacher.peak - student.peak)
    target = jnp.maximum(teacher.wide() - bases[1][None], float(jnp.finfo(teacher.peak.dtype).min))
    return (target - (student.wide() - bases[0][None])) - between_peaks[None]


def _series(d: Array) -> Array:
    """``exp(-d) - 1 + d`` for ``|d| <= 1``, to the dtype's precision."""
    order = 10 if d.dtype == np.float32 else 19
    total = d * ((-1) ** order / math.factorial(order))
    for k in range(order - 1, 1, -1):
        total = (total + (-1) ** k / math.factorial(k)) * d
    return total * d


def _measure(classes: Classes, row: Arrays) -> Arrays:
    student, teacher = (Scores.of(row, side) for side in _SIDES)
    log_sum, target_log_sum = (row[side + "log_sum"][None] for side in _SIDES)

    def term() -> Array:
        p, q = jnp.exp(student.shifted() - log_sum), jnp.exp(teacher.shifted() - target_log_sum)
        d = student.cool(_gap_difference(student, teacher)) - (target_log_sum - log_sum)
        d = gate(jnp.maximum(d, -FAR), step(q))
        far = step(jnp.abs(d) - 1)
        return far * (p - q + q * d) + q * _series(jnp.minimum(d, 2) * (1 - far))

    return {"kl": classes.sum(term)}


def _pullback(classes: Classes, row: Arrays, outputs: Arrays, cotangents: Arrays) -> Arrays:
    student, teacher = (Scores.of(row, side) for side in _SIDES)
    log_sum, target_log_sum = (_softmax.muted(row[side + "log_sum"], row["counts"]) for side in _SIDES)
    p, q = jnp.exp(student.finite() - log_sum), jnp.exp(teacher.finite() - target_log_sum)
    difference = _gap_difference(student, teacher)
    # Out there q is 0 or the divergence infinite, so any finite value will do.
    d = student.cool(jnp.where(jnp.abs(difference) < FAR, difference, FAR)) - (target_log_sum - log_sum)
    near = jnp.abs(d) <= 1
    small = jnp.where(near, d, 0)
    cotangent = cotangents["kl"][None]
    own = student.pull(classes, cotangent * jnp.where(near, q * (_series(small) - small), p - q))
    other = teacher.pull(classes, cotangent * q * (d - _softmax.muted(outputs["kl"], row["counts"])))
    if "temperature" in own:
        own["temperature"] += other["temperature"]
    return own | {"target_logits": other["logits"]}
