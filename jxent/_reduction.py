"""Which positions count, what they weigh, and how their losses become a mean or a sum."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jxent import _inputs
from jxent._derivatives import with_slopes
from jxent._faults import Check, Fault, find
from jxent._inputs import ArrayLike, AxisName, Options, Scalar, Shape
from jxent._pytree import pytree, static
from jxent._sums import count

Mode: TypeAlias = Literal["mean", "sum", "none"]
T = TypeVar("T")


def _times(factor: Array, value: Array) -> Array:
    """A product in which 0·inf is 0, as in 0·log 0."""
    # Infinities stay out of the product itself, which a compiler may expand: (1 - t)·inf to inf - t·inf.
    return jnp.where(jnp.isinf(value), jnp.where(factor == 0, 0, jnp.sign(factor) * value), factor * value)


# By hand, so that the gradient of a loss does not need the loss itself, which would be kept in a temporary.
times = with_slopes(
    _times, lambda t, _, __, value: t * jnp.where(jnp.isinf(value), 0, value), lambda t, _, factor, __: t * factor
)


@pytree
class Positions:
    """The state of each position. All-zero fields are a dropped one."""

    keep: Array  # Not dropped.
    counts: Array  # Kept, with a weight other than 0. Only here can a bad value or a NaN matter.
    bad: Array  # Counts, and has a bad value.
    weights: Array
    weighted: bool = static()  # If not, ``counts`` is ``keep``.

    def narrowed(self, sound: Array) -> "Positions":
        """Drop the positions of weight 0 that are not ``sound``: they must add exactly 0."""
        return dataclasses.replace(self, keep=self.keep & (self.counts | sound)) if self.weighted else self

    def clean(self, values: T) -> T:
        """Zeros where dropped. Select rather than multiply: 0 * NaN would leak from a dropped row."""
        return jax.tree.map(lambda value: jnp.where(self.keep, value, jnp.zeros((), value.dtype)), values)

    def poison(self) -> Array:
        """NaN where bad, else 1. As a factor it spoils the gradient too, which a select would not."""
        return jnp.where(self.bad, jnp.nan, 1).astype(self.weights.dtype)

    def guard(self, predictions: Array, axis: int | tuple[()] = ()) -> Array:
        """Predictions that plain autodiff can take: harmless where dropped, NaN where bad. ``axis`` has classes."""
        keep, poison = jnp.expand_dims(self.keep, axis), jnp.expand_dims(self.poison(), axis)
        return jnp.where(keep, predictions, 0.5) * poison

    def weigh(self, values: Array) -> Array:
        return self.clean(times(self.weights, values) if self.weighted else self.weights * values)


class Common(NamedTuple):
    """The options that every loss shares, as given."""

    where: ArrayLike | None = None
    weights: ArrayLike | None = None
    reduction: Mode = "mean"
    normalizer: Scalar | None = None
    batch_axis_name: AxisName = None


@pytree
class Reduction:
    """Those options, checked against positions of this ``shape``."""

    where: Array | None
    weights: Array | None
    options: Options
    mode: Mode = static()
    axis_names: tuple[str, ...] = static()
    shape: Shape = static()
    dtype: np.dtype = static()

    @classmethod
    def parse(cls, shape: Shape, dtype: np.dtype, common: Common) -> "Reduction":
        where, weights, reduction, normalizer, batch_axis_name = common
        if reduction not in ("mean", "sum", "none"):
            raise ValueError(f'reduction must be "mean", "sum" or "none", got {reduction!r}.')
        if normalizer is not None and reduction != "mean":
            raise ValueError(f'normalizer is the denominator of reduction="mean", but reduction is {reduction!r}.')
        weights = _inputs.per_position("weights", weights, shape)
        where = _inputs.per_position("where", where, shape)
        options = _inputs.options(dtype, normalizer=normalizer)
        self = cls(where, weights, options, reduction, _inputs.axis_names(batch_axis_name), shape, dtype)
        if self.divides_by_weight and weights is not None and weights.ndim == 0 and math.prod(shape) > 1:
            raise ValueError(f"weights is one scalar for positions of shape {shape}, {_CANCELS}")
        return self

    @property
    def divides_by_weight(self) -> bool:
        return self.mode == "mean" and not self.options

    def weight_checks(self, name: str, weights: Array) -> list[Check]:
        """A weighted mean has no meaning for negative weights."""
        return [Check(weights < 0, weights, f"{name} holds {{}}, a sign {_CANCELS}")] if self.divides_by_weight else []

    def positions(self, present: Array | bool, checks: Sequence[Check]) -> tuple[Positions, list[Fault]]:
        """Combine the labels' own verdict with ``where``, ``weights`` and the checks on values."""
        keep = jnp.broadcast_to(present, self.shape)
        if self.where is not None:
            keep &= self.where.astype(bool)
        checks = [*checks, *_inputs.option_checks(self.options)]
        if self.options:
            normalizer = self.options["normalizer"]
            checks.append(Check(normalizer == 0, normalizer, "normalizer is {}, but some positions count."))
        if self.weights is None:
            weights, counts = jnp.ones(self.shape, self.dtype), keep
        else:
            weights = jnp.broadcast_to(self.weights.astype(self.dtype), self.shape)
            counts = keep & (weights != 0)
            checks += self.weight_checks("weights", weights)
        bad = functools.reduce(jnp.logical_or, (check.bad for check in checks), jnp.zeros(self.shape, bool))
        positions = Positions(keep, counts, bad & counts, weights, self.weights is not None).narrowed(~bad)
        positions = dataclasses.replace(positions, weights=positions.clean(weights))
        return positions, find(checks, counts)

    def reduce(self, losses: Array, positions: Positions, weights: Array | None = None) -> Array:
        """Reduce weighted losses, or partial sums of them. ``weights`` replace those of ``positions`` in the mean."""
        if self.mode == "none":
            return losses
        total = self._across(losses.sum())
        if self.mode == "sum":
            return total
        if not self.divides_by_weight:
            denominator = self.options["normalizer"]
        elif weights is None and not positions.weighted:
            denominator = self._across(count(positions.keep, self.dtype))
        else:
            denominator = self._across((positions.clean(positions.weights) if weights is None else weights).sum())
        return total / jnp.where(denominator == 0, jnp.inf, denominator)

    def _across(self, part: Array) -> Array:
        return lax.psum(part, self.axis_names) if self.axis_names else part


_CANCELS = (
    'which reduction="mean" would cancel by dividing by the sum of the weights. Pass normalizer (the number of '
    'positions, say) or use reduction="sum".'
)
