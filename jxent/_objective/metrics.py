"""Running totals for evaluation."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jxent._inputs import checks
from jxent._inputs.checks import Check, Fault
from jxent._objective.from_logits import Aux
from jxent._objective.reduction import mean
from jxent._pytrees import record
from jxent._rows.arithmetic import times


@record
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
    # What each of the three sums has lost to rounding. Without them a float32 total drifts over many batches.
    remainders: tuple[Array, Array, Array]

    @classmethod
    def zero(cls, dtype: jax.typing.DTypeLike = jnp.float32) -> Metrics:
        """The empty total. A ``scan`` over float64 logits needs ``dtype`` to match."""
        return _exactly(*(jnp.zeros((), dtype) for _ in range(3)))

    @classmethod
    def from_aux(cls, aux: Aux) -> Metrics:
        """The totals of one batch. A negative weight raises a ``ValueError``, or under ``jit`` makes them NaN."""
        metrics, fault = _totals(aux)
        checks.report([fault])
        return metrics

    def __add__(self, other: Metrics) -> Metrics:
        return _add(self, other)

    @property
    def nll(self) -> Array:
        """The mean negative log-likelihood, in nats."""
        return mean(self.nll_sum, self.total_weight)

    @property
    def bits(self) -> Array:
        """The same in bits."""
        return self.nll / math.log(2)

    @property
    def perplexity(self) -> Array:
        return jnp.exp(self.nll)

    @property
    def accuracy(self) -> Array:
        return mean(self.correct_sum, self.total_weight)


def _exactly(nll: Array, correct: Array, weight: Array) -> Metrics:
    return Metrics(nll, correct, weight, (jnp.zeros_like(nll), jnp.zeros_like(correct), jnp.zeros_like(weight)))


@jax.jit
def _totals(aux: Aux) -> tuple[Metrics, Fault]:
    weight = aux.sample_weight
    message = "Metrics needs weights of at least 0, got {}. Take its Aux from a call without the signed weights."
    fault = checks.fault_of(Check(weight < 0, weight, message))
    sums = times(weight, aux.nll).sum(), jnp.where(aux.correct, weight, 0).sum(), weight.sum()
    return _exactly(*(total * checks.nan_where(fault.found, weight.dtype) for total in sums)), fault


@jax.jit
def _add(first: Metrics, second: Metrics) -> Metrics:
    dtype = np.promote_types(first.nll_sum.dtype, second.nll_sum.dtype)
    # The barrier hides constants from the compiler, which would simplify (a + constant) - constant to a.
    first, second = lax.optimization_barrier(jax.tree.map(lambda x: x.astype(dtype), (first, second)))
    nll, correct, weight = (
        _add_with_remainder(a, b, a_remainder + b_remainder)
        for a, b, a_remainder, b_remainder in zip(
            _sums(first), _sums(second), first.remainders, second.remainders, strict=True
        )
    )
    return Metrics(nll[0], correct[0], weight[0], (nll[1], correct[1], weight[1]))


def _sums(metrics: Metrics) -> tuple[Array, Array, Array]:
    return metrics.nll_sum, metrics.correct_sum, metrics.total_weight


def _add_with_remainder(a: Array, b: Array, remainder: Array) -> tuple[Array, Array]:
    """``a + b + remainder`` as the nearest float, and what that leaves out: Knuth's two-sum, then a renormalisation."""
    rounded = a + b
    b_part = rounded - a
    remainder += (a - (rounded - b_part)) + (b - b_part)
    finite = jnp.isfinite(rounded)
    total = rounded + jnp.where(finite, remainder, 0)
    return total, jnp.where(finite, remainder - (total - rounded), 0)
