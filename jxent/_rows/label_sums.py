"""``-Σ r · log p`` for a weighting ``r`` of the classes: a label row, or the uniform row of label smoothing."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jxent._inputs.options import Options
from jxent._rows.arithmetic import times
from jxent._rows.classes import Classes
from jxent._rows.rule import CONSTANT
from jxent._rows.scores import Scores, is_included
from jxent._rows.split import Split


class PerWeighting[T](NamedTuple):
    """Something for each weighting that a call needs, and None for the others."""

    labels: T | None = None
    weighted_labels: T | None = None  # The label row times the class weights.
    uniform: T | None = None  # The class weights, or 1, on the classes that are not excluded.

    def of_labels(self) -> PerWeighting[T]:
        return self._replace(uniform=None)

    def map[R](self, function: Callable[..., R], *others: PerWeighting) -> PerWeighting[R]:
        return PerWeighting(
            *(None if x is None else function(x, *more) for x, *more in zip(self, *others, strict=True))
        )


def weightings(
    labels: Array | None, logits: Array, class_weights: Array | None, options: Options
) -> PerWeighting[Array]:
    weighted_labels = uniform = None
    if labels is not None:
        labels = labels.astype(options.dtype)
        weighted_labels = None if class_weights is None else times(labels, class_weights)
    if options.label_smoothing is not None:
        uniform = jnp.where(is_included(logits), options.dtype.type(1) if class_weights is None else class_weights, 0)
    return PerWeighting(labels, weighted_labels, uniform)


def takes_part(weighting: Array, included: Array) -> Array:
    """An excluded class adds nothing, unless a label is really on it. Then the loss is huge or infinite."""
    return included | ~(weighting <= 0)


class LabelSums(NamedTuple):
    """The sum in three parts. The anchor is kept apart, because ``log_sum - score`` would lose its digits."""

    anchor_weight: Array
    rest_weight: Array  # Σ r over the rest.
    rest_score: Array  # Σ r · score over the rest.

    def mass(self) -> Array:
        return self.anchor_weight + self.rest_weight

    def rest_nll(self, split: Split) -> Array:
        return self.rest_weight * split.log_sum() - self.rest_score

    def nll(self, split: Split) -> Array:
        return times(self.anchor_weight, split.anchor_nll()) + self.rest_nll(split)


def in_rest(classes: Classes, scores: Scores, anchor: Array, weighting: Array) -> Array:
    return ~classes.one_hot(anchor) & takes_part(weighting, is_included(scores.logits))


def measure(classes: Classes, scores: Scores, anchor: Array, weighting: Array, anchor_weight: Array) -> LabelSums:
    is_rest = in_rest(classes, scores, anchor, weighting)
    rest_weight = classes.sum(jnp.where(is_rest, weighting, 0))
    rest_gap = classes.sum(weighting * jnp.where(is_rest, scores.gaps(), 0))
    return LabelSums(anchor_weight, rest_weight, scores.scale(rest_gap))


def score_slopes(classes: Classes, scores: Scores, anchor: Array, weighting: Array) -> LabelSums:
    """Only ``rest_score`` depends on the scores, and it is linear in them with the weighting as its slope."""
    return LabelSums(CONSTANT, CONSTANT, jnp.where(in_rest(classes, scores, anchor, weighting), weighting, 0))


def weighting_slopes(classes: Classes, scores: Scores, anchor: Array, weighting: Array) -> LabelSums:
    """All three are linear in the weighting: their slopes are 1 at the anchor, 1 in the rest, and the rest's scores."""
    is_anchor, is_rest = classes.one_hot(anchor), in_rest(classes, scores, anchor, weighting)
    rest_scores = jnp.where(is_rest, scores.finite(), 0)
    return LabelSums(is_anchor.astype(rest_scores.dtype), is_rest.astype(rest_scores.dtype), rest_scores)
