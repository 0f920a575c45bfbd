"""What the divergences share: the softmaxes ``p`` of a student and ``q`` of a teacher, and ``d = log q - log p``.

The usual ``Σ q · d`` adds terms of both signs, and for a student close to its teacher leaves mostly their rounding.
Adding ``Σ (p - q) = 0`` gives ``Σ q · (exp(-d) - 1 + d)``. No term of that is negative, and an error in either
normaliser enters it only squared.
"""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jxent._rows import split
from jxent._rows.arithmetic import FAR, exp_of_log_prob
from jxent._rows.classes import Classes
from jxent._rows.rule import CONSTANT, Row
from jxent._rows.scores import Scores
from jxent._rows.split import Split

_NEAR = 0.5  # Up to this size of d, exp(-d) - 1 + d comes from its series.
_CONSTANT = Split(CONSTANT, CONSTANT)


class Splits(NamedTuple):
    student: Split
    teacher: Split

    def is_nan(self) -> Array:
        """Whether either row gives NaN. The terms of a divergence are kept finite, and so do not show it."""
        return self.student.is_nan() | self.teacher.is_nan()


class Constants(NamedTuple):
    anchor: Array  # The teacher's prediction. It serves both rows: only a shared confident class needs an anchor.
    student_shift: Array
    teacher_shift: Array


class Distributions(NamedTuple):
    p: Array
    q: Array
    log_ratio: Array  # d. It is finite wherever q is 0.


class Pair(NamedTuple):
    classes: Classes
    anchor: Array
    student: Scores
    teacher: Scores

    @classmethod
    def of(cls, classes: Classes, row: Row, constants: Constants) -> Pair:
        assert row.targets is not None
        options = row.options
        student = Scores(classes, row.predictions, constants.student_shift, options.temperature, options.softcap)
        teacher = Scores(classes, row.targets, constants.teacher_shift, options.temperature, options.target_softcap)
        return cls(classes, constants.anchor, student, teacher)

    def distributions(self, splits: Splits, *, finite: bool) -> Distributions:
        """If ``finite``, as a backward pass needs, nothing is NaN, and FAR stands in for an infinite ``d``."""
        student, teacher, is_anchor = self.student, self.teacher, self.classes.one_hot(self.anchor)
        student_split, teacher_split = (side.finite() for side in splits) if finite else splits
        p, q = (
            exp_of_log_prob(side.log_probs(scores.finite(), is_anchor))
            for scores, side in [(student, student_split), (teacher, teacher_split)]
        )
        # Close logits subtract exactly, so the rows are shifted before that only if they lie at different offsets.
        offset = teacher.shift - student.shift
        close = (jnp.abs(offset) <= 0.25) & (jnp.abs(teacher.shift) < 1e8)
        logits, target = (side.capped() - jnp.where(close, 0, side.shift) for side in (student, teacher))
        difference = jnp.where(q > 0, target, 0) - jnp.where(q > 0, logits, 0) - jnp.where(close, offset, 0)
        if finite:
            largest: Any = jnp.finfo(difference.dtype).max
            if student.temperature is not None:
                largest *= jnp.minimum(student.temperature, 1) / 2
            difference = jnp.where(jnp.abs(difference) <= largest, difference, FAR)
        log_ratio = student.scale(difference) - (teacher_split.log_sum() - student_split.log_sum())
        log_ratio = jnp.where(is_anchor, student_split.anchor_nll() - teacher_split.anchor_nll(), log_ratio)
        return Distributions(p, q, jnp.where(q > 0, log_ratio, -FAR))

    def split_slopes(self, splits: Splits) -> tuple[Splits, Splits]:
        """The slopes of both splits for the student's scores, and then for the teacher's."""
        student = split.slopes(self.classes, self.student, self.anchor, splits.student)
        teacher = split.slopes(self.classes, self.teacher, self.anchor, splits.teacher)
        return Splits(student, _CONSTANT), Splits(_CONSTANT, teacher)

    def pullback(self, row: Row, on_student: Array, on_teacher: Array, on_beta: Array | None = None) -> Row:
        """From cotangents on both rows' scores to the gradients of the inputs."""
        student = self.student.pullback(on_student)
        teacher = self.teacher.pullback(on_teacher)
        temperature = None
        if student.temperature is not None and teacher.temperature is not None:
            temperature = student.temperature + teacher.temperature
        options = row.options.gradients(
            temperature=temperature, softcap=student.softcap, target_softcap=teacher.softcap, beta=on_beta
        )
        return Row(student.logits, options, teacher.logits)


def measure(classes: Classes, row: Row) -> tuple[Pair, Splits, Constants]:
    assert row.targets is not None
    options, anchor = row.options, classes.argmax(row.targets)
    largest = classes.max(row.predictions).astype(options.dtype)
    student = Scores.shifted_by(largest, classes, row.predictions, options.temperature, options.softcap)
    largest = classes.pick(row.targets, anchor).astype(options.dtype)
    teacher = Scores.shifted_by(largest, classes, row.targets, options.temperature, options.target_softcap)
    splits = Splits(split.measure(classes, student, anchor), split.measure(classes, teacher, anchor))
    rows = Pair(classes, anchor, student.unshared(), teacher.unshared())
    return rows, splits, Constants(anchor, student.shift, teacher.shift)


def kl_terms(p: Array, q: Array, log_ratio: Array) -> Array:
    """``q · (exp(-d) - 1 + d)``, whose sum is KL(q ‖ p)."""
    near = jnp.abs(log_ratio) <= _NEAR
    return jnp.where(near, q * _series(jnp.where(near, log_ratio, 0)), p + q * (log_ratio - 1))


def difference(p: Array, q: Array, log_ratio: Array) -> Array:
    """``p - q``, as ``q · (exp(-d) - 1)`` where the subtraction would lose its digits."""
    near = jnp.abs(log_ratio) <= _NEAR
    small = jnp.where(near, log_ratio, 0)
    return jnp.where(near, q * (_series(small) - small), p - q)


def _series(d: Array) -> Array:
    """``exp(-d) - 1 + d`` for small ``d``, to the dtype's precision."""
    order = 7 if d.dtype == np.float32 else 15
    total = d * ((-1) ** order / math.factorial(order))
    for k in range(order - 1, 1, -1):
        total = (total + (-1) ** k / math.factorial(k)) * d
    return total * d
