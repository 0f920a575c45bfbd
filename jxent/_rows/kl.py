"""The Kullback-Leibler divergence KL(q ‖ p) of a teacher's softmax ``q`` and a student's ``p``."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jxent._backend.meshes import Axes
from jxent._backend.reductions import COSTLIEST
from jxent._rows import pair, rule
from jxent._rows.classes import Classes
from jxent._rows.pair import Constants, Pair, Splits
from jxent._rows.rule import Row, chain


class Statistics(NamedTuple):
    kl: Array
    splits: Splits  # The backward pass reads these, so second derivatives need their slopes.


def divergence(row: Row, axis: int, class_axes: Axes) -> tuple[Array, Array]:
    """The divergence at each position, and where the logits give NaN."""
    statistics, _ = rule.evaluate(_measure, _pullback, row, axis, class_axes, extra_steps=COSTLIEST)
    return statistics.kl, statistics.splits.is_nan()


def _measure(classes: Classes, row: Row) -> tuple[Statistics, Constants]:
    rows, splits, constants = pair.measure(classes, row)
    return Statistics(classes.sum(pair.kl_terms(*rows.distributions(splits, finite=False))), splits), constants


def _pullback(classes: Classes, row: Row, statistics: Statistics, constants: Constants, cotangents: Statistics) -> Row:
    """KL is ``Σ q · d``. Raising the student's score of a class lowers that class's ``d`` by 1 and raises every ``d``
    by its ``p``, so the slope is ``p - q``. Raising the teacher's moves probability to that class from the average one,
    so the slope is ``q · (d - KL)``. The change in ``d`` itself adds nothing there, because ``q`` sums to 1.
    """
    rows = Pair.of(classes, row, constants)
    p, q, log_ratio = rows.distributions(statistics.splits, finite=True)
    kl = jnp.where(jnp.isfinite(statistics.kl), statistics.kl, 0)
    for_student, for_teacher = rows.split_slopes(statistics.splits)
    student_slopes = Statistics(pair.difference(p, q, log_ratio), for_student)
    teacher_slopes = Statistics(q * (log_ratio - kl), for_teacher)
    return rows.pullback(row, chain(cotangents, student_slopes), chain(cotangents, teacher_slopes))
