"""All the statistics of a softmax that the cross-entropies need, gathered into one row function.

Each kind has a file of its own, with a ``measure`` and the matching slopes: ``split``, ``label_sums``, ``entropy`` and
``focal``. The backward pass multiplies each statistic's slope by its cotangent, and adds the products.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jxent._backend.meshes import Axes
from jxent._rows import entropy, focal, label_sums, rule, split
from jxent._rows.arithmetic import finite_or
from jxent._rows.classes import Classes
from jxent._rows.entropy import EntropyParts
from jxent._rows.focal import FocalSlopes, FocalSums
from jxent._rows.label_sums import LabelSums, PerWeighting
from jxent._rows.rule import CONSTANT, Row, chain
from jxent._rows.scores import Scores, is_included
from jxent._rows.split import Split


class Statistics(NamedTuple):
    """Those that a call does not need are None. The same record holds their cotangents, and their slopes."""

    split: Split  # Anchored at the label if that is an index, and otherwise at the leading class.
    sums: PerWeighting[LabelSums] = PerWeighting()
    focal: PerWeighting[FocalSums] = PerWeighting()
    entropy: EntropyParts | None = None


class Constants(NamedTuple):
    """Results that have no derivative."""

    shift: Array
    leader: Array | None = None  # The anchor, if there is no index label.
    prediction: Array | None = None
    correct: Array | None = None
    included_count: Array | None = None  # For smoothing with class weights. Without them it is the uniform mass.
    lowest_label: Array | None = None  # For judging a label row.


def statistics(row: Row, axis: int, class_axes: Axes, with_aux: bool) -> tuple[Statistics, Constants]:
    """The statistics of each position's logits, for labels that are an index, a row, or absent."""
    extras = row.targets, row.options.label_smoothing, row.options.temperature, row.options.softcap
    can_stream = not with_aux and all(extra is None for extra in extras)
    return rule.evaluate(functools.partial(_measure, with_aux), _pullback, row, axis, class_axes, can_stream=can_stream)


def _measure(with_aux: bool, classes: Classes, row: Row) -> tuple[Statistics, Constants]:
    logits, options, gamma = row.predictions, row.options, row.options.focal_gamma
    if row.label is not None:
        largest, anchor = classes.max(logits), row.label
    else:
        # A low temperature sets close logits far apart, and focal loss relies on the anchor being the likeliest class.
        largest, anchor = classes.leader(logits, exactly=options.temperature is not None or gamma is not None)
    scores = Scores.shifted_by(largest.astype(options.dtype), classes, logits, options.temperature, options.softcap)
    weightings = label_sums.weightings(row.targets, logits, options.class_weights, options)
    # The anchor's weights come from its own entries, because a CPU would write out a whole weighting to read one.
    inputs = weightings.labels, logits, options.class_weights
    anchor_label, anchor_logit, anchor_class_weight = jax.tree.map(lambda x: classes.pick(x, anchor), inputs)
    anchor_weights = label_sums.weightings(anchor_label, anchor_logit, anchor_class_weight, options)

    anchored, focal_sums = split.measure(classes, scores, anchor), PerWeighting[FocalSums]()
    # Smoothing, z-loss and label rows read the margin's two terms too, so for them it would be a third cotangent.
    if row.label is not None and options.label_smoothing is None and options.z_loss is None:
        anchored = anchored._replace(stored_margin=anchored.margin())
    scores = scores.unshared()
    sums = weightings.map(functools.partial(label_sums.measure, classes, scores, anchor), anchor_weights)
    if gamma is not None:
        focal_sums = weightings.of_labels().map(lambda r: focal.measure(classes, scores, anchor, anchored, r, gamma))
    prediction = entropy_parts = correct = None
    if with_aux:
        prediction, labels = classes.argmax(logits), weightings.labels
        entropy_parts = entropy.measure(classes, scores.unshared(), prediction)
        correct = prediction == anchor if labels is None else _holds_largest(classes, labels, prediction)
    needs_count = weightings.uniform is not None and options.class_weights is not None
    constants = Constants(
        shift=scores.shift,
        leader=anchor if row.label is None else None,
        prediction=prediction,
        correct=correct,
        included_count=classes.sum(is_included(logits).astype(options.dtype)) if needs_count else None,
        lowest_label=None if weightings.labels is None else classes.min(weightings.labels),
    )
    return Statistics(anchored, sums, focal_sums, entropy_parts), constants


def _holds_largest(classes: Classes, labels: Array, index: Array) -> Array:
    """Whether no entry of ``labels`` is above the one at ``index``. Only a tie is settled by comparing values."""
    best = classes.argmax(labels)
    return (index == best) | (classes.pick(labels, index) >= classes.pick(labels, best))


def _pullback(classes: Classes, row: Row, statistics: Statistics, constants: Constants, cotangents: Statistics) -> Row:
    """For a plain index label, only ``split.slopes`` and ``scores.pullback`` do any work: the rest is None."""
    options, gamma = row.options, row.options.focal_gamma
    anchor = constants.leader if row.label is None else row.label
    assert anchor is not None
    scores = Scores(classes, row.predictions, constants.shift, options.temperature, options.softcap)

    # The weightings are elementwise products of the labels and the class weights, so JAX derives that step.
    def weigh(labels: Array | None, class_weights: Array | None) -> PerWeighting[Array]:
        return label_sums.weightings(labels, row.predictions, class_weights, options).map(lambda r: finite_or(r, 0))

    labels = None if row.targets is None else finite_or(row.targets.astype(options.dtype), 0)
    weightings, pull_weightings = jax.vjp(weigh, labels, options.class_weights)
    focal_slopes, entropy_slopes = PerWeighting[FocalSlopes](), None
    if gamma is not None:
        focal_slopes = weightings.of_labels().map(
            lambda r, sums: focal.slopes(classes, scores, anchor, statistics.split, r, gamma, sums), statistics.focal
        )
    if statistics.entropy is not None and constants.prediction is not None:
        entropy_slopes = entropy.slopes(classes, scores, constants.prediction, statistics.entropy)

    score_slopes = Statistics(
        split=split.slopes(classes, scores, anchor, statistics.split),
        sums=weightings.map(lambda r: label_sums.score_slopes(classes, scores, anchor, r)),
        focal=focal_slopes.map(lambda slopes: slopes.scores),
        entropy=entropy_slopes,
    )
    gradients = scores.pullback(chain(cotangents, score_slopes))

    def on_weighting(r: Array, on_sums: LabelSums, on_focal: FocalSums | None, slopes: FocalSlopes | None) -> Array:
        sum_slopes = label_sums.weighting_slopes(classes, scores, anchor, r)
        gradient = chain((on_sums, on_focal), (sum_slopes, None if slopes is None else slopes.weighting))
        return jnp.zeros_like(r) if gradient is CONSTANT else gradient

    on_labels, on_class_weights = pull_weightings(
        weightings.map(on_weighting, cotangents.sums, cotangents.focal, focal_slopes)
    )
    on_gamma = chain(cotangents.focal, focal_slopes.map(lambda slopes: slopes.gamma))
    on_options = options.gradients(
        class_weights=on_class_weights,
        temperature=gradients.temperature,
        softcap=gradients.softcap,
        focal_gamma=None if on_gamma is CONSTANT else on_gamma,
    )
    return Row(gradients.logits, on_options, on_labels)
