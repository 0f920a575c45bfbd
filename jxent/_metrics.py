"""What a loss can report besides its value, and running totals of that for evaluation."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jxent._derivatives import Arrays
from jxent._pytree import pytree
from jxent._reduction import Positions, times


class Aux(NamedTuple):
    """Per-position results of ``return_aux=True``. The float fields are differentiable.

    Dropped positions hold 0, with ``prediction`` -1 and ``correct`` False. Under ``jit`` a field that is not used
    is not computed.

    Attributes:
        nll: ``-Σ q·log p``, without weights, smoothing, focal factor or z-loss.
        weight: The position's share of the mean's denominator: ``weights`` times its label's class weight.
        sample_weight: ``weights`` alone, 1 by default.
        log_z: The log-sum-exp of the logits, after softcap and temperature.
        entropy: The entropy of the predicted distribution, in nats.
        prediction: The class of the largest logit, the first on ties; -1 where the logits give NaN.
        correct: Whether that class is the label, or holds the largest value of the label's row.
    """

    nll: Array
    weight: Array
    sample_weight: Array
    log_z: Array
    entropy: Array
    prediction: Array
    correct: Array


def aux_statistics(stats: Arrays, positions: Positions) -> Arrays:
    """The statistics that ``make_aux`` needs."""
    result = positions.clean({name: stats[name] for name in ("nll", "log_z", "entropy")})
    predicted = positions.keep & ~jnp.isnan(result["log_z"])
    return result | {"prediction": jnp.where(predicted, stats["prediction"], -1)}


def make_aux(stats: Arrays, positions: Positions, weight: Array | None, correct: Array) -> Aux:
    nll, log_z, entropy = stats["nll"], stats["log_z"], stats["entropy"]
    prediction = jnp.where(positions.keep, stats["prediction"], -1)
    correct &= (prediction >= 0) & ~positions.bad
    sample_weight = positions.clean(positions.weights)
    weight = sample_weight if weight is None else weight
    return Aux(nll * positions.poison(), weight, sample_weight, log_z, entropy, prediction, correct)


@pytree
class Metrics:
    """Sums over positions, so that adding batches of unequal size gives the metrics of all of them together.

    Positions are weighted by ``weights``, never by class weights. With no weight at all, the means are 0.

    >>> _, aux = jxent.sparse_cross_entropy([[0.0, 0.0], [9.0, 0.0]], [1, -100], return_aux=True)
    >>> metrics = jxent.Metrics.zero() + jxent.Metrics.from_aux(aux)
    >>> print(metrics.bits, metrics.perplexity, metrics.accuracy, metrics.total_weight)
    1.0 2.0 0.0 1.0
    """

    nll_sum: Array
    correct_sum: Array
    total_weight: Array

    @classmethod
    def zero(cls, dtype: jax.typing.DTypeLike = jnp.float32) -> "Metrics":
        """The empty total. A ``scan`` over float64 logits needs ``dtype`` to match."""
        return cls(*(jnp.zeros((), dtype) for _ in range(3)))

    @classmethod
    def from_aux(cls, aux: Aux) -> "Metrics":
        """The totals of one batch."""
        weight = aux.sample_weight
        return cls(times(weight, aux.nll).sum(), jnp.where(aux.correct, weight, 0).sum(), weight.sum())

    def __add__(self, other: "Metrics") -> "Metrics":
        dtype = np.promote_types(self.nll_sum.dtype, other.nll_sum.dtype)
        return jax.tree.map(lambda a, b: a.astype(dtype) + b.astype(dtype), self, other)

    @property
    def nll(self) -> Array:
        """The mean negative log-likelihood, in nats."""
        return self._mean(self.nll_sum)

    @property
    def bits(self) -> Array:
        """The same in bits."""
        return self.nll / math.log(2)

    @property
    def perplexity(self) -> Array:
        return jnp.exp(self.nll)

    @property
    def accuracy(self) -> Array:
        return self._mean(self.correct_sum)

    def _mean(self, total: Array) -> Array:
        return total / jnp.where(self.total_weight == 0, jnp.inf, self.total_weight)
