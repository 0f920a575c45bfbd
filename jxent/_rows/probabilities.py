"""``-log p`` of predictions that are already probabilities or log-probabilities, and its sums over a row."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jxent._inputs.options import Options
from jxent._pytrees import only_where_given
from jxent._rows import label_sums, rule
from jxent._rows.arithmetic import FAR, BinaryNlls, finite_or
from jxent._rows.classes import Classes
from jxent._rows.label_sums import PerWeighting
from jxent._rows.rule import Row
from jxent._rows.scores import is_included

_TINY = float(np.finfo(np.float32).tiny)


def nll_of(probs: Array) -> Array:
    """``-log p``, for ``p`` clipped to 1 and to the smallest normal float32."""
    return -jnp.log(jnp.where(probs < _TINY, _TINY, jnp.where(probs > 1, 1, probs)))


def nlls_of_both_outcomes(probs: Array) -> BinaryNlls:
    """``-log p`` and ``-log(1 - p)``, with the same bounds."""
    probs = jnp.where(probs < 0, 0, jnp.where(probs > 1, 1, probs))
    certain = probs == 1
    complement = jnp.where(certain, -math.log(_TINY), -jnp.log1p(-jnp.where(certain, 0, probs)))
    return BinaryNlls(nll_of(probs), complement, jnp.zeros_like(probs), probs, 1 - probs)


def with_saturating_gradient(probs: Array) -> Array:
    """The same probabilities. Their gradient, ``-1 / p``, stops at its dtype's largest value instead of overflowing."""
    return probs if rule.forward_mode.value else _saturating(probs)


@jax.custom_vjp
def _saturating(probs: Array) -> Array:
    return probs


def _saturate(_: None, cotangent: Array) -> tuple[Array]:
    largest = float(jnp.finfo(cotangent.dtype).max)
    return (jnp.clip(cotangent, -largest, largest),)


_saturating.defvjp(lambda probs: (probs, None), _saturate)


class Sums(NamedTuple):
    mass: Array  # Σ r
    nll: Array  # -Σ r · log p


class Statistics(NamedTuple):
    at_label: Array | None  # The prediction for a label that is an index.
    sums: PerWeighting[Sums]


class Constants(NamedTuple):
    lowest: Array  # The extremes of the predictions that the loss reads.
    highest: Array
    included_count: Array | None
    lowest_label: Array | None


def statistics(row: Row, axis: int, logarithms: bool) -> tuple[Statistics, Constants]:
    whole_rows = row.targets is not None or row.options.label_smoothing is not None
    measure = functools.partial(_measure, logarithms) if whole_rows else _measure_label
    with rule.forward_mode(True):  # This rule saves nothing, so a custom_vjp would gain nothing.
        return rule.evaluate(measure, functools.partial(_pullback, logarithms), row, axis, whole_rows=whole_rows)


def _sums(
    logarithms: bool, classes: Classes, predictions: Array, labels: Array | None, stored: Array, options: Options
) -> PerWeighting[Sums]:
    nlls = -predictions if logarithms else nll_of(predictions)

    def sums(weighting: Array) -> Sums:
        takes_part = label_sums.takes_part(weighting, is_included(stored)) | jnp.isnan(nlls)
        return Sums(classes.sum(weighting), classes.sum(weighting * jnp.where(takes_part, nlls, 0)))

    return label_sums.weightings(labels, stored, options.class_weights, options).map(sums)


def _measure_label(classes: Classes, row: Row) -> tuple[Statistics, Constants]:
    assert row.label is not None
    at_label = classes.pick(row.predictions, row.label).astype(row.options.dtype)
    return Statistics(at_label, PerWeighting()), Constants(at_label, at_label, None, None)


def _measure(logarithms: bool, classes: Classes, row: Row) -> tuple[Statistics, Constants]:
    dtype, included = row.options.dtype, is_included(row.predictions)
    predictions = row.predictions.astype(dtype)
    statistics = Statistics(
        at_label=None if row.label is None else classes.pick(predictions, row.label),
        sums=_sums(logarithms, classes, predictions, row.targets, row.predictions, row.options),
    )
    constants = Constants(
        lowest=classes.min(predictions),
        highest=classes.max(predictions),
        included_count=classes.sum(included.astype(dtype)),
        lowest_label=None if row.targets is None else classes.min(row.targets.astype(dtype)),
    )
    return statistics, constants


def _pullback(
    logarithms: bool, classes: Classes, row: Row, _: Statistics, __: Constants, cotangents: Statistics
) -> Row:
    """Every statistic is a plain sum of elementwise terms, so JAX derives the rule, at inputs that are made finite."""
    options, dtype = row.options, row.options.dtype

    def statistics_in_use(predictions: Array, labels: Array | None, class_weights: Array | None) -> Statistics:
        at_label = None
        if row.label is not None:
            # As a masked sum, its gradient fuses as a scatter would not. The factor 0 spreads a bad label's NaN.
            at_label = classes.sum(jnp.where(classes.one_hot(row.label), predictions, 0 * predictions))
        sums = _sums(
            logarithms, classes, predictions, labels, row.predictions, options.replace(class_weights=class_weights)
        )
        return only_where_given(cotangents, Statistics(at_label, sums))

    predictions = finite_or(row.predictions.astype(dtype), -FAR)
    labels = None if row.targets is None else finite_or(row.targets.astype(dtype), 0)
    pull = jax.vjp(statistics_in_use, predictions, labels, options.class_weights)[1]
    on_predictions, on_labels, on_class_weights = pull(cotangents)
    return Row(on_predictions, options.gradients(class_weights=on_class_weights), on_labels)
