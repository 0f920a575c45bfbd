"""The entropy of a softmax, split at its most likely class so that a small entropy keeps its digits."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jxent._rows import split
from jxent._rows.arithmetic import finite_or
from jxent._rows.classes import Classes
from jxent._rows.scores import Scores
from jxent._rows.split import Split


class EntropyParts(NamedTuple):
    top: Split
    rest_mean: Array  # The mean score of the rest, weighted by their probabilities.

    def entropy(self) -> Array:
        """``-Σ p · log p``: the anchor's term, plus the rest's probability times their mean ``-log p``."""
        anchor_nll, rest_probability = self.top.anchor_nll(), jnp.exp(-self.top.rest_nll())
        return jnp.exp(-anchor_nll) * anchor_nll + rest_probability * (self.top.log_sum() - self.rest_mean)


def measure(classes: Classes, scores: Scores, prediction: Array) -> EntropyParts:
    total = classes.sum_exp_of_rest(scores.for_exp(backward=False), prediction)  # XLA shares it with the split below.
    again = scores.unshared()
    weighted = classes.sum(classes.exp_of_rest(again.for_exp(backward=False), prediction) * again.floored())
    return EntropyParts(split.measure(classes, scores, prediction), weighted / jnp.where(total == 0, 1, total))


def slopes(classes: Classes, scores: Scores, prediction: Array, parts: EntropyParts) -> EntropyParts:
    """The mean is ``m = Σ w · s``, where ``w`` is the softmax of the rest among themselves.

    Raising a score ``s_j`` raises its own term by ``w_j``, and moves weight towards class ``j`` from the average class,
    which adds ``w_j · (s_j - m)``.
    """
    top = split.slopes(classes, scores, prediction, parts.top)
    among_rest = top.log_rest
    return EntropyParts(top, among_rest * (1 + scores.finite() - finite_or(parts.rest_mean, 0)))
