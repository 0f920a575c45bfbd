"""From logits to the scores that a softmax sees: ``(softcap · tanh(logits / softcap) - shift) / temperature``."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jxent._backend import recompute
from jxent._rows.arithmetic import FAR, finite_or
from jxent._rows.classes import Classes
from jxent._rows.rule import CONSTANT


def is_included(logits: Array) -> Array:
    """False for a class that is excluded, by -inf or by a finite stand-in for it."""
    # The bound is just above -1e9, which bfloat16 rounds to -9.98e8.
    wide = logits if logits.dtype == jnp.float64 else logits.astype(jnp.float32)
    return wide > max(-9.9e8, float(jnp.finfo(logits.dtype).min))


class ScoreGradients(NamedTuple):
    logits: Array
    temperature: Array | None
    softcap: Array | None


class Scores(NamedTuple):
    """The scores of one row.

    The ``shift`` is about the largest capped logit, so that ``exp`` cannot overflow. Any shift gives the same softmax,
    so it is a constant. It comes before the temperature, which would round away the gaps between large logits.
    """

    classes: Classes
    logits: Array  # In the dtype that they came in. The shift has the dtype of the arithmetic.
    shift: Array
    temperature: Array | None
    softcap: Array | None

    @classmethod
    def shifted_by(
        cls, logit: Array, classes: Classes, logits: Array, temperature: Array | None, softcap: Array | None
    ) -> Scores:
        """The scores in which ``logit``, which has the dtype of the arithmetic, becomes 0."""
        unshifted = cls(classes, logit.astype(logits.dtype), logit, temperature, softcap)
        return cls(classes, logits, unshifted.capped(), temperature, softcap)

    def unshared(self) -> Scores:
        """The same scores, for another sum. If two sums shared one softcap, a GPU would store the capped logits."""
        # The backward pass reads the softcap through one barrier, so with only one XLA would merge the two.
        return self._replace(softcap=recompute.behind_barrier(recompute.behind_barrier(self.softcap)))

    def capped(self) -> Array:
        """The logits after the softcap, which skips excluded classes so that they stay excluded."""
        logits = self.classes.local.widened(self.logits, self.shift.dtype)
        if self.softcap is None:
            return logits
        return jnp.where(is_included(self.logits), self.softcap * jnp.tanh(self._ratio(self.softcap)), logits)

    def gaps(self) -> Array:
        return self.capped() - self.shift

    def scale(self, value: Array) -> Array:
        return value if self.temperature is None else value * (1 / self.temperature)

    def floored(self) -> Array:
        """The scores for a forward pass. The floor keeps 0 · score finite, and lets a NaN through."""
        gaps = self.gaps()
        return self.scale(jnp.where(gaps < -FAR, -FAR, gaps))

    def finite(self) -> Array:
        """The scores for a backward pass, which must be finite even in a dropped row that holds NaN."""
        return self.scale(finite_or(self.gaps(), -FAR))

    def for_exp(self, *, backward: bool) -> Array:
        """The scores for a plain exponential, which needs no floor unless a temperature multiplies them first."""
        return self.gaps() if self.temperature is None else self.finite() if backward else self.floored()

    def at(self, index: Array) -> Array:
        """The score of one class, with no floor."""
        return self.scale(self._replace(logits=self.classes.pick(self.logits, index)).gaps())

    def pullback(self, cotangent: Array) -> ScoreGradients:
        """The chain rule from the scores ``s`` to the inputs. With ``r = logit / softcap``:

        ∂s/∂logit = sech²(r) / T,    ∂s/∂T = -s / T,    ∂s/∂softcap = (tanh(r) - r · sech²(r)) / T.
        """
        if cotangent is CONSTANT:
            cotangent = jnp.zeros_like(self.logits, self.shift.dtype)
        on_capped = self.scale(cotangent)
        on_temperature = None if self.temperature is None else -self.classes.sum(on_capped * self.finite())
        if self.softcap is None:
            return ScoreGradients(on_capped, on_temperature, None)
        # An excluded class has a ratio of 0, which gives the slopes of no cap at all.
        ratio = self._ratio(self.softcap)
        decay = jnp.exp(-2 * jnp.abs(ratio))
        sech_squared = 4 * decay / jnp.square(1 + decay)  # 1 - tanh² would cancel where the cap saturates.
        on_softcap = self.classes.sum(on_capped * (jnp.tanh(ratio) - ratio * sech_squared))
        return ScoreGradients(on_capped * sech_squared, on_temperature, on_softcap)

    def _ratio(self, softcap: Array) -> Array:
        logits = jnp.where(is_included(self.logits), self.logits.astype(self.shift.dtype), 0)
        return jnp.minimum(logits, 1e9) * (1 / softcap)
