"""Statistics of the softmax of each row, with their hand-written gradient. Nothing here knows a loss.

Each row has an *anchor*: its label, or its largest logit when there is no index label. The sum of exponentials
leaves the anchor out and goes through ``log1p``, and the anchor's gradient is that sum's share rather than
``p - 1``, so a confident row keeps its digits.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jxent import _sharding
from jxent._classes import Classes, lift, zeroed_at
from jxent._derivatives import Arrays, given, with_pullback
from jxent._scores import FAR, Scores
from jxent._sums import gate, step


def statistics(
    logits: Array,
    axis: int,
    classes: Classes,
    dtype: np.dtype,
    *,
    counts: Array,
    forward_mode: bool,
    index: Array | None = None,
    rows: Array | None = None,
    mass: Array | None = None,
    class_weights: Array | None = None,
    temperature: Array | None = None,
    softcap: Array | None = None,
    smoothed: bool = False,
    extras: bool = False,
) -> Arrays:
    """Per-position statistics for labels given as ``index``, as ``rows`` that sum to ``mass``, or not at all.

    - ``log_sum`` and ``log_z``: the log-sum-exp, with and without the shift by the largest logit.
    - ``nll``: ``-Σ q·log p``. With ``rows``, also ``nll_mass``, which is ``Σ q``.
    - ``weighted`` and ``weighted_mass``: the same for ``class_weights·rows``.
    - If ``smoothed``, ``uniform`` and ``uniform_mass``: the same for ``class_weights`` on the classes that are not
      excluded, of which there are ``count``.
    - If ``extras``: ``entropy`` and ``prediction``.

    A row that is not finite gets a gradient of zero unless it ``counts``.
    """
    measure = functools.partial(_measure, classes, smoothed, extras)
    pullback = functools.partial(_pullback, classes, smoothed)

    def row_statistics(by_class: Arrays, position: Arrays, shared: Arrays) -> Arrays:
        peak = classes.max(by_class["logits"], dtype)
        result = {"prediction": classes.argmax(by_class["logits"], peak)} if extras or index is None else {}
        row = by_class | position | shared | result | {"peak": peak}
        row["anchor"] = row["prediction" if index is None else "index"]
        split = ("logits", "rows", "class_weights")
        result |= with_pullback(measure, pullback, _sharding.vary_alike(row, classes.names, split), forward_mode)
        if rows is None:
            result["nll"] = result["anchor_nll"]
        return result | {"log_z": result["log_sum"] + Scores.of(row).offset()}

    by_class, position = given(logits=logits, rows=rows), given(counts=counts, index=index, mass=mass)
    shared = given(class_weights=class_weights, temperature=temperature, softcap=softcap)
    return lift(row_statistics, axis, by_class, position, shared)


def targets_of(row: Arrays, included: Array, smoothed: bool) -> Arrays:
    """The weightings ``r`` of the classes for which ``-Σ r·log p`` is wanted."""
    targets = {}
    if "rows" in row:
        targets["nll"] = row["rows"].astype(included.dtype)
        if "class_weights" in row:
            targets["weighted"] = row["class_weights"] * targets["nll"]
    if smoothed:
        targets["uniform"] = row.get("class_weights", 1) * included
    return targets


def normalise(classes: Classes, scores: Scores, anchor: Array) -> Arrays:
    """``log_sum``, and the anchor's ``-log p`` and ``1 - p``."""

    def off_anchor(logits: Array, numbers: Array) -> Array:
        return zeroed_at(anchor, numbers, jnp.exp(scores._replace(logits=logits).shifted()))

    others = classes.sum(off_anchor, scores.logits, classes.numbers(scores.logits.ndim))
    anchor_score = scores.of_logit(classes.pick(scores.logits, anchor, scores.peak.dtype))
    rest = others + (jnp.exp(anchor_score) - 1)  # The sum of exponentials, less the peak's 1.
    log_sum = jnp.log1p(rest)
    return {"log_sum": log_sum, "anchor_nll": log_sum - anchor_score, "miss": others / (1 + rest)}


def _measure(classes: Classes, smoothed: bool, extras: bool, row: Arrays) -> Arrays:
    scores = Scores.of(row)
    result = normalise(classes, scores, row["anchor"])
    row = row | {"numbers": classes.numbers(scores.logits.ndim)}

    def depth(row: Arrays, exact: bool = "rows" in row) -> Array:
        if scores.softcap is None or not exact:
            return -Scores.of(row).shifted()
        # Exactly 0 at the peak, however the cap rounds.
        return -zeroed_at(row["prediction"], row["numbers"], Scores.of(row).shifted())

    def target(name: str, row: Arrays) -> Array:
        return targets_of(row, Scores.of(row).included(), smoothed)[name]

    def weighted_depth(name: str, row: Arrays) -> Array:
        weight = target(name, row)
        if name == "uniform":
            return weight * jnp.minimum(depth(row), FAR)
        # An excluded class adds 0 without a label on it, and its full (maybe infinite) depth with one.
        return weight * gate(depth(row), step(jnp.maximum(Scores.of(row).headroom(), weight)))

    for name in targets_of(row, scores.included(), smoothed):
        mass = row["mass"] if name == "nll" else classes.sum(functools.partial(target, name), row)
        result[name + "_mass"] = mass
        result[name] = mass * result["log_sum"] + classes.sum(functools.partial(weighted_depth, name), row)
    if smoothed and "class_weights" in row:
        result["count"] = classes.sum(lambda row: Scores.of(row).included(), row)
    elif smoothed:
        result["count"] = result["uniform_mass"]
    if extras:
        # Anchored at the peak, whatever the label: a confident mistake has a small entropy too.
        log_sum = (normalise(classes, scores, row["prediction"]) if "index" in row else result)["log_sum"]
        depths = classes.sum(lambda row: jnp.exp(Scores.of(row).shifted()) * jnp.minimum(depth(row, True), FAR), row)
        result["entropy"] = log_sum + depths * jnp.exp(-log_sum)
    return result


def muted(statistic: Array, counts: Array) -> Array:
    """A statistic with a class axis, made finite where it does not count: a zero cotangent removes no NaN."""
    return jnp.where(counts | jnp.isfinite(statistic), statistic, 0)[None]


def _pullback(classes: Classes, smoothed: bool, row: Arrays, stats: Arrays, cotangents: Arrays) -> Arrays:
    stats = {name: muted(value, row["counts"]) for name, value in stats.items()}
    cotangents = {name: value[None] for name, value in cotangents.items()}
    scores = Scores.of(row)
    weightings = {"class_weights": row["class_weights"]} if "class_weights" in row else {}
    if "rows" in row:
        rows = row["rows"].astype(scores.peak.dtype)
        weightings["rows"] = jnp.where(jnp.abs(rows) < FAR, rows, 0)
    included = (scores.headroom() > 0).astype(scores.peak.dtype)  # Unlike `scores.included`, never NaN.
    targets, pull_targets = jax.vjp(lambda weightings: targets_of(weightings, included, smoothed), weightings)

    log_p = scores.finite() - stats["log_sum"]
    p = jnp.exp(log_p)
    indices, anchor = classes.indices(p.ndim), row["anchor"][None]
    excess = jnp.where(indices == anchor, -stats["miss"], p)  # p less the anchor's one-hot row

    slopes = {"log_sum": p, "anchor_nll": excess}
    # mass·p - target, with p as 1 - miss only where that has more digits.
    dominant = indices == jnp.where(stats["miss"] < 0.5, anchor, -1)
    for name, target in targets.items():
        mass = stats[name + "_mass"]
        slopes[name] = mass * jnp.where(dominant, -stats["miss"], p) + (jnp.where(dominant, mass, 0) - target)
    if "miss" in cotangents:
        slopes["miss"] = jnp.exp(-stats["anchor_nll"]) * excess
    if "entropy" in cotangents:
        slopes["entropy"] = -p * (log_p + stats["entropy"])
    terms = [cotangents[name] * slope for name, slope in slopes.items() if name in cotangents]
    gradients = scores.pull(classes, functools.reduce(jnp.add, terms)) if terms else {}

    surprise = jnp.where(scores.logits == -jnp.inf, 0, -log_p)
    on_targets = {name: cotangents.get(name, 0) * surprise + cotangents.get(name + "_mass", 0) for name in targets}
    return gradients | pull_targets(on_targets)[0]
