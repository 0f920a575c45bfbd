"""From per-position statistics to losses. Smoothing, class weights, focal loss and z-loss are all here."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jxent import _inputs, _tiny
from jxent._classes import Classes
from jxent._derivatives import Arrays
from jxent._faults import Check
from jxent._inputs import ArrayLike, AxisName, Options, Scalar
from jxent._pytree import pytree, static
from jxent._reduction import Positions, Reduction, times


def _focal(miss: Array, loss: Array, gamma: Array) -> Array:
    """``miss**gamma · loss``, whose gradient is finite at both ends of the range."""
    hit = miss == 0
    factor = jnp.where(hit, (gamma == 0).astype(miss.dtype), _tiny.power(jnp.where(hit, 1, miss), gamma))
    return times(jnp.where(jnp.isinf(loss) & ~hit, 1, factor), loss)


@pytree
class Objective:
    """The options of a loss over classes."""

    class_weights: Array | None
    options: Options
    classes: Classes = static()

    @classmethod
    def parse(
        cls,
        size: int,
        dtype: np.dtype,
        class_weights: ArrayLike | None,
        class_axis_name: AxisName = None,
        **options: Scalar | None,
    ) -> "Objective":
        class_weights = _inputs.per_class("class_weights", class_weights, size)
        return cls(
            None if class_weights is None else class_weights.astype(dtype),
            _inputs.options(dtype, **options),
            Classes(size, _inputs.axis_names(class_axis_name)),
        )

    @property
    def smoothed(self) -> bool:
        return "label_smoothing" in self.options

    def checks(self, reduction: Reduction) -> list[Check]:
        checks = _inputs.option_checks(self.options)
        if self.class_weights is not None:
            checks += reduction.weight_checks("class_weights", self.classes.min(self.class_weights, reduction.dtype))
        return checks

    def narrowed(self, stats: Arrays, positions: Positions, index: Array | None) -> Positions:
        """Drop the positions of weight 0 whose loss is not finite."""
        if not positions.weighted:
            return positions
        return positions.narrowed(jnp.isfinite(self._unweighted(stats, positions, index) + stats["nll"]))

    def weight(self, stats: Arrays, positions: Positions, index: Array | None) -> Array | None:
        """Each position's weight in the mean, if class weights change it. Only label rows need ``stats``."""
        if self.class_weights is None:
            return None
        return positions.weigh(self._class_weight(positions.clean(stats), positions, index))

    def loss(self, stats: Arrays, positions: Positions, index: Array | None) -> Array:
        """Each position's weighted loss. ``index`` is None for label rows."""
        return positions.weigh(self._unweighted(stats, positions, index) * positions.poison())

    def _unweighted(self, stats: Arrays, positions: Positions, index: Array | None) -> Array:
        stats, options = positions.clean(stats), self.options
        class_weight = self._class_weight(stats, positions, index)
        loss = stats["nll"]
        if self.class_weights is not None:
            loss = stats["weighted"] if index is None else times(class_weight, loss)
        if self.smoothed:
            smoothing = options["label_smoothing"]
            loss = times(1 - smoothing, loss) + smoothing * stats["uniform"] / jnp.maximum(stats["count"], 1)
        if "focal_gamma" in options:
            loss = _focal(-jnp.expm1(-stats["nll"]), loss, options["focal_gamma"])
        if "z_loss" in options:
            loss += class_weight * options["z_loss"] * jnp.square(stats["log_z"])
        return loss

    def _class_weight(self, stats: Arrays, positions: Positions, index: Array | None) -> Array:
        weights = self.class_weights
        if weights is None:
            return jnp.ones((), positions.weights.dtype)
        if index is None:
            return stats["weighted_mass"] / jnp.where(positions.keep, stats["nll_mass"], 1)
        return self.classes.look_up(lambda local: weights.at[local].get(mode="clip"), index)


def binary_objective(
    surprises: tuple[Array, Array], targets: Array, pos_weight: Array | None, options: Options
) -> Array:
    """The loss of each element, from ``-log p`` and ``-log(1 - p)``."""
    if_one, if_zero = surprises
    smoothing = options.get("label_smoothing")
    on_one, on_zero = targets, 1 - targets
    if smoothing is not None:
        on_one, on_zero = ((1 - smoothing) * share + smoothing / 2 for share in (on_one, on_zero))
    loss = times(on_one if pos_weight is None else pos_weight * on_one, if_one) + times(on_zero, if_zero)
    if "focal_gamma" in options:
        miss = -targets * jnp.expm1(-if_one) - (1 - targets) * jnp.expm1(-if_zero)
        loss = _focal(miss, loss, options["focal_gamma"])
    return loss
