"""The Jensen-Shannon divergence ``β · KL(q ‖ m) + (1 - β) · KL(p ‖ m)``, where ``m = β · q + (1 - β) · p``."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jxent._backend.meshes import Axes
from jxent._backend.reductions import COSTLIEST
from jxent._rows import pair, rule
from jxent._rows.arithmetic import finite_or
from jxent._rows.classes import Classes
from jxent._rows.pair import Constants, Pair, Splits
from jxent._rows.rule import CONSTANT, Row, chain

_BOUND = 40.0


class Statistics(NamedTuple):
    js: Array
    # The backward pass reads the others, so second derivatives need their slopes.
    teacher_kl: Array  # KL(q ‖ m)
    student_kl: Array  # KL(p ‖ m)
    splits: Splits


def divergence(row: Row, axis: int, class_axes: Axes) -> tuple[Array, Array]:
    """The divergence at each position, for a ``beta`` strictly between 0 and 1, and where the logits give NaN."""
    statistics, _ = rule.evaluate(_measure, _pullback, row, axis, class_axes, extra_steps=COSTLIEST)
    return statistics.js, statistics.splits.is_nan()


def _log_ratios_to_mixture(log_ratio: Array, beta: Array) -> tuple[Array, Array]:
    """``log(q / m)`` and ``log(p / m)``, each as the ``log1p`` of a positive number, so that neither cancels."""
    teacher_leads = log_ratio > 0
    gap = jnp.where(teacher_leads, log_ratio, -log_ratio)
    large_share, small_share = jnp.where(teacher_leads, beta, 1 - beta), jnp.where(teacher_leads, 1 - beta, beta)
    # The larger probability is the smaller one times 1 + excess. Beyond the bound, the smaller no longer changes m.
    bounded = jnp.where(gap < _BOUND, gap, _BOUND)
    excess = jnp.expm1(bounded)
    of_larger = jnp.log1p(small_share * excess / (1 + large_share * excess))
    of_smaller = -jnp.log1p(large_share * excess) - (gap - bounded)
    return jnp.where(teacher_leads, of_larger, of_smaller), jnp.where(teacher_leads, of_smaller, of_larger)


def _measure(classes: Classes, row: Row) -> tuple[Statistics, Constants]:
    rows, splits, constants = pair.measure(classes, row)
    beta, (p, q, log_ratio) = row.options.beta, rows.distributions(splits, finite=True)
    assert beta is not None
    mixture = beta * q + (1 - beta) * p
    teacher_ratio, student_ratio = _log_ratios_to_mixture(log_ratio, beta)
    teacher_kl = classes.sum(pair.kl_terms(mixture, q, teacher_ratio))
    student_kl = classes.sum(pair.kl_terms(mixture, p, student_ratio))
    return Statistics(beta * teacher_kl + (1 - beta) * student_kl, teacher_kl, student_kl, splits), constants


def _pullback(classes: Classes, row: Row, statistics: Statistics, constants: Constants, cotangents: Statistics) -> Row:
    """Write ``A = KL(q ‖ m)``, ``B = KL(p ‖ m)`` and ``h = p · q / m``.

    With ``m`` held still, the slope of A for the teacher's scores is ``q · (log(q / m) - A)``, as for any KL, and B's
    for the student's is alike. Let ``k = h - q · Σ h``. For the teacher, the movement of ``m`` adds ``(1 - β) · k`` to
    A's slope and ``-β · k`` to B's. The student is the mirror image. In ``β · A + (1 - β) · B`` these additions cancel.
    So do the terms from ``∂m/∂β = q - p``, which leaves ``A - B`` as the slope for β.
    """
    rows, beta = Pair.of(classes, row, constants), row.options.beta
    assert beta is not None
    p, q, log_ratio = rows.distributions(statistics.splits, finite=True)
    teacher_ratio, student_ratio = _log_ratios_to_mixture(log_ratio, beta)
    teacher_kl, student_kl = finite_or(statistics.teacher_kl, 0), finite_or(statistics.student_kl, 0)
    teacher_own, student_own = q * (teacher_ratio - teacher_kl), p * (student_ratio - student_kl)
    q_over_m, p_over_m = jnp.exp(teacher_ratio), jnp.exp(student_ratio)
    overlap = p * q_over_m
    teacher_moved, student_moved = (overlap - side * classes.sum(overlap) for side in (q, p))

    for_student, for_teacher = rows.split_slopes(statistics.splits)
    student_slopes = Statistics(
        js=(1 - beta) * student_own,
        teacher_kl=-(1 - beta) * student_moved,
        student_kl=student_own + beta * student_moved,
        splits=for_student,
    )
    teacher_slopes = Statistics(
        js=beta * teacher_own,
        teacher_kl=teacher_own + (1 - beta) * teacher_moved,
        student_kl=-beta * teacher_moved,
        splits=for_teacher,
    )
    beta_slopes = Statistics(
        js=teacher_kl - student_kl,
        teacher_kl=classes.sum(q_over_m * (p - q)),
        student_kl=classes.sum(p_over_m * (p - q)),
        splits=jax.tree.map(lambda _: CONSTANT, statistics.splits),
    )
    on_beta = chain(cotangents, beta_slopes)
    on_student, on_teacher = chain(cotangents, student_slopes), chain(cotangents, teacher_slopes)
    return rows.pullback(row, on_student, on_teacher, None if on_beta is CONSTANT else on_beta)
