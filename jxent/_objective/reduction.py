"""Which positions count, what they weigh, and how their losses become a mean or a sum."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jxent._backend import meshes
from jxent._inputs import arrays
from jxent._inputs.arrays import ArrayLike, AxisName, Scalar, Shape
from jxent._inputs.checks import Check, nan_where
from jxent._inputs.labels import Reading
from jxent._inputs.options import Options
from jxent._pytrees import record, static
from jxent._rows.arithmetic import times

type Mode = Literal["mean", "sum", "none"]


@record
class Positions:
    """The state of each position."""

    keep: Array  # Not dropped.
    counts: Array  # Kept, with a weight other than 0. Only here can a bad value or a NaN matter.
    bad: Array  # Counts, and has a bad value.
    weights: Array | None
    class_weight: Array | None  # The class weight of the position's label.
    dtype: np.dtype = static()

    def dropping(self, unusable: Array) -> Positions:
        """Drop the positions of weight 0 that are ``unusable``, so that they still add exactly 0."""
        if self.weights is None:
            return self
        return dataclasses.replace(self, keep=self.keep & (self.counts | ~unusable))

    def with_nans(self, is_nan: Array) -> Positions:
        """Make a position NaN, in value and in gradient, if it counts. Otherwise drop it."""
        return dataclasses.replace(self, bad=self.bad | (self.counts & is_nan)).dropping(is_nan)

    def clean[T](self, values: T) -> T:
        """Zeros where dropped. Select rather than multiply: 0 * NaN would leak from a dropped row."""
        return jax.tree.map(lambda value: jnp.where(self.keep, value, jnp.zeros((), value.dtype)), values)

    def nan_factor(self) -> Array:
        return nan_where(self.bad, self.dtype)

    def weigh(self, losses: Array) -> Array:
        """Each position's part of the result: 0 where dropped, and NaN where bad."""
        weighted = losses if self.weights is None else times(*self.clean((self.weights, losses)))
        return self.clean(weighted * self.nan_factor())

    def sample_weight(self) -> Array:
        return self.keep.astype(self.dtype) if self.weights is None else self.clean(self.weights)

    def share(self) -> Array:
        """Each position's part of the mean's denominator."""
        if self.class_weight is None:
            return self.sample_weight()
        return times(self.sample_weight(), self.clean(self.class_weight))


class Common(NamedTuple):
    """The options that every loss shares, as given."""

    where: ArrayLike | None = None
    weights: ArrayLike | None = None
    reduction: Mode = "mean"
    normalizer: Scalar | None = None
    batch_axis_name: AxisName = None


@record
class Reduction:
    """Those options, checked."""

    where: Array | None
    weights: Array | None
    options: Options  # The normalizer.
    mode: Mode = static()
    axis_names: tuple[str, ...] = static()

    @classmethod
    def parse(cls, common: Common, shape: Shape, options: Options) -> Reduction:
        """For positions of this ``shape``, and a loss with these ``options``."""
        where, weights, reduction, normalizer, batch_axis_name = common
        if reduction not in ("mean", "sum", "none"):
            raise ValueError(f'reduction must be "mean", "sum" or "none", got {reduction!r}.')
        if normalizer is not None and reduction != "mean":
            raise ValueError(f'normalizer is the denominator of reduction="mean", but reduction is {reduction!r}.')
        where, weights = arrays.per_position("where", where, shape), arrays.per_position("weights", weights, shape)
        own = Options.parse(options.dtype, normalizer=normalizer)
        self = cls(where, weights, own, reduction, arrays.axis_names(batch_axis_name))
        if self.divides_by_weight and weights is not None and weights.ndim == 0 and math.prod(shape) not in (0, 1):
            raise ValueError(f"weights is one scalar for positions of shape {shape}, {_CANCELS}")
        weighted_by = "weights" if weights is not None else "class_weights" if options.class_weights is not None else ""
        if self.divides_by_weight and weighted_by and shape == () and not self.axis_names:
            raise ValueError(
                f'reduction="mean" of a single position, as under vmap or in linear_loss, would cancel '
                f'{weighted_by} by dividing by them. Use reduction="none", or pass normalizer.'
            )
        return self

    @property
    def summed(self) -> bool:
        return self.mode != "none"

    @property
    def divides_by_weight(self) -> bool:
        return self.mode == "mean" and self.options.normalizer is None

    def weight_checks(self, name: str, weights: Array) -> list[Check]:
        """A weighted mean has no meaning for negative weights."""
        return [Check(weights < 0, weights, f"{name} holds {{}}, a sign {_CANCELS}")] if self.divides_by_weight else []

    def positions(
        self, shape: Shape, checks: Sequence[Check], labels: Reading | None = None, class_weight: Array | None = None
    ) -> tuple[Positions, list[Check]]:
        """Combine the labels, ``where`` and ``weights``, and limit the checks to the positions that count."""
        keep = jnp.ones(shape, bool) if labels is None else jnp.broadcast_to(labels.present, shape)
        checks = [*([] if labels is None else [labels.check]), *checks, *self.options.checks()]
        if self.where is not None:
            keep &= self.where.astype(bool)
        weights, counts = None, keep
        if self.weights is not None:
            weights = jnp.broadcast_to(self.weights.astype(self.options.dtype), shape)
            counts = keep & (weights != 0)
            checks += self.weight_checks("weights", weights)
        if (normalizer := self.options.normalizer) is not None:
            is_empty = normalizer == 0 if class_weight is None else (normalizer == 0) & (class_weight != 0)
            checks.append(Check(is_empty, normalizer, "normalizer is {}, but some positions count."))
        unusable = _any(checks, shape)
        checks = [check._replace(bad=check.bad & counts) for check in checks]

        if self.where is not None and not jnp.issubdtype(self.where.dtype, jnp.bool_):
            # An additive mask would keep only the padding, whose labels may be ignored, so this is bad anywhere.
            additive = ~(jnp.isfinite(self.where) & (self.where >= 0))
            checks.insert(0, Check(additive, self.where, _ADDITIVE))
            keep, counts = keep | additive, counts | additive
        positions = Positions(keep, counts, _any(checks, shape), weights, class_weight, self.options.dtype)
        return positions.dropping(unusable), checks

    def reduce(self, losses: Array, shares: Array) -> Array:
        """Reduce weighted losses and the positions' shares of the mean, or partial sums of them."""
        if self.mode == "none":
            return losses
        total = meshes.sum_over(self.axis_names, losses.sum())
        if self.mode == "sum":
            return total
        normalizer = self.options.normalizer
        return mean(total, meshes.sum_over(self.axis_names, shares.sum()) if normalizer is None else normalizer)


def mean(total: Array, weight: Array) -> Array:
    """``total / weight``, or 0 for no weight at all. A NaN in ``total`` stays."""
    is_empty = weight == 0
    return jnp.where(is_empty & ~jnp.isnan(total), 0, total / jnp.where(is_empty, 1, weight))


def _any(checks: Sequence[Check], shape: Shape) -> Array:
    return functools.reduce(jnp.logical_or, (check.bad for check in checks), jnp.zeros(shape, bool))


_CANCELS = (
    'which reduction="mean" would cancel by dividing by the sum of the weights. Pass normalizer (the number of '
    'positions, say) or use reduction="sum".'
)
_ADDITIVE = (
    "where must be a mask that is False or 0 at the positions to drop, got {}. For an additive mask pass mask == 0."
)
