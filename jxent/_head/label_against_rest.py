"""A quicker chunk for a loss that needs only the label's ``Split``: one pass over the logits in place of three.

The gradient of such a loss is the rest's exponentials times one factor for each row, apart from the label's entry. So
the pass that sums the exponentials also writes them as the operand of the gradient matmuls, and the factors go on the
hidden states, which are small. The shift is the label's own logit, which saves waiting for the maximum. If that
overflows, the chunk is done again with the maximum, which the same pass has found.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jxent._backend import chunks
from jxent._head.matmuls import LogitGradient
from jxent._inputs.checks import nan_where
from jxent._rows.arithmetic import finite_or, log_or_far
from jxent._rows.classes import Classes, lift
from jxent._rows.split import Split

_LIMIT = 50.0  # Beyond a gap of this size, a row's factor times a small hidden state could underflow.


class Attempt(NamedTuple):
    is_second: Array
    largest: Array  # Each row's largest logit, as the first attempt found it.

    @classmethod
    def first(cls, positions: Array, dtype: np.dtype) -> Attempt:
        return cls(jnp.zeros_like(positions, bool, ()), jnp.zeros_like(positions, dtype))


class Contest(NamedTuple):
    split: Split
    shift: Array
    exponentials: Array  # Of the rest's scores: 0 at the label.
    total: Array
    next_attempt: Attempt  # If this is a second one, nothing from the chunk may be used yet.


def measure(classes: Classes, logits: Array, label: Array, attempt: Attempt) -> Contest:
    def row(logits: Array, label: Array, earlier_largest: Array, is_second: Array) -> tuple[Array, ...]:
        label_logit, largest = classes.pick(logits, label), classes.max(logits)
        shift = lax.stop_gradient(jnp.where(is_second, chunks.either_maximum(largest, earlier_largest), label_logit))
        # The bound also replaces a NaN, so that a factor of 0 can cancel the row.
        scores = jnp.where(logits - shift < _LIMIT, logits - shift, _LIMIT)
        exponentials = jnp.where(classes.one_hot(label), 0, jnp.exp(scores))
        return label_logit, shift, classes.sum(exponentials), largest, exponentials

    *columns, exponentials = lift(
        row, -1, logits, label[:, None], attempt.largest[:, None], attempt.is_second[None, None]
    )
    label_logit, shift, total, largest = (column[:, 0] for column in columns)
    overflows = total > np.exp(_LIMIT - 1).item()
    # With the maximum as its shift, only a row that holds a NaN still reaches the bound.
    log_rest = log_or_far(total) + (nan_where(overflows & attempt.is_second, total.dtype) - 1)
    next_attempt = Attempt(overflows.any() & ~attempt.is_second, largest)
    # An attempt that failed must add nothing, and its cotangents of 0 would not cancel a NaN.
    anchor_score, log_rest, shift = (
        jnp.where(next_attempt.is_second, 0, x) for x in (label_logit - shift, log_rest, shift)
    )
    return Contest(Split(anchor_score, log_rest), shift, exponentials, total, next_attempt)


def gradient(
    classes: Classes, contest: Contest, label: Array, slopes: Split, cotangent: Array, dtype: np.dtype
) -> LogitGradient:
    """The logits' gradient, from the ``slopes`` of each loss for its split, and the ``cotangent`` of each loss.

    The rest get ``slopes.log_rest · exponentials / total``, which defines the factor. The label gets
    ``slopes.anchor_score``. That is ``-slopes.log_rest``, or ``-factor · total``, plus an excess from z-loss.
    """
    factor = slopes.log_rest * jnp.exp(-finite_or(contest.split.log_rest, 0))
    excess = slopes.anchor_score + slopes.log_rest
    # If the rest have no gradient, a factor too small to give them one still has to carry the excess.
    factor += lax.stop_gradient(jnp.where(factor == 0, excess * 2.0**-30 / jnp.maximum(contest.total, 1), 0))
    entry = excess / jnp.where(factor == 0, 1, factor) - contest.total
    rows = chunks.with_entries(contest.exponentials, classes.local_index(label), entry, dtype)
    return LogitGradient(rows, factor * cotangent)
