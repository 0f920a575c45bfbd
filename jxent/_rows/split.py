"""A softmax as a contest between one class, the *anchor*, and the rest.

With ``t = logsumexp(scores of the rest) - score of the anchor``, the anchor's ``-log p`` is ``softplus(t)`` and its
``1 - p`` is ``sigmoid(t)``. Neither subtracts nearly equal numbers, so a confident row keeps its digits and no rounding
can make a loss negative. Any class is a correct anchor. The most likely one keeps the most digits.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jxent._rows.arithmetic import FAR, BinaryNlls, exp_of_log_prob, finite_or, log_or_far
from jxent._rows.classes import Classes
from jxent._rows.scores import Scores


class Split(NamedTuple):
    anchor_score: Array
    log_rest: Array  # The log-sum-exp of the other classes' scores.
    # Their difference, as a statistic of its own. A loss that reads only this has one cotangent for a row, not two.
    stored_margin: Array | None = None

    def margin(self) -> Array:
        """How far the anchor leads the rest: ``-t``."""
        return self.anchor_score - self.log_rest if self.stored_margin is None else self.stored_margin

    def anchor_nll(self) -> Array:
        """``-log p`` of the anchor."""
        return BinaryNlls.of_logit(self.margin()).if_one()

    def rest_nll(self) -> Array:
        """``-log(1 - p)`` of the anchor."""
        return BinaryNlls.of_logit(self.margin()).if_zero()

    def log_sum(self) -> Array:
        """The log-sum-exp of all the scores, counted from the larger side."""
        margin = self.margin()
        return jnp.where(margin > 0, self.anchor_score, self.log_rest) + BinaryNlls.of_logit(margin).shared

    def is_nan(self) -> Array:
        return jnp.isnan(self.margin())

    def finite(self) -> Split:
        """The same for a backward pass, which must be finite even in a dropped row. The margin is taken afresh."""
        return Split(finite_or(self.anchor_score, -FAR), finite_or(self.log_rest, -FAR))

    def log_probs(self, scores: Array, is_anchor: Array) -> Array:
        return jnp.where(is_anchor, -self.anchor_nll(), scores - self.log_sum())


def measure(classes: Classes, scores: Scores, anchor: Array) -> Split:
    rest = classes.sum_exp_of_rest(scores.for_exp(backward=False), anchor)
    return Split(scores.at(anchor), log_or_far(rest))


def slopes(classes: Classes, scores: Scores, anchor: Array, split: Split) -> Split:
    """The derivative of each statistic for each score.

    The anchor's score depends on the anchor alone. The derivative of a log-sum-exp is a softmax, here that of the rest
    among themselves: ``exp(score - log_rest)``. It is 0 if the rest have no probability at all.
    """
    is_anchor = classes.one_hot(anchor)
    among_rest = exp_of_log_prob(scores.for_exp(backward=True) - finite_or(split.log_rest, 0))
    of_margin = None if split.stored_margin is None else jnp.where(is_anchor, 1, -among_rest)
    return Split(is_anchor.astype(among_rest.dtype), jnp.where(is_anchor, 0, among_rest), of_margin)
