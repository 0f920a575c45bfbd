"""From logits to the scores a softmax sees: the softcap, the shift by the row's peak, and the temperature."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jxent._classes import Classes, headroom
from jxent._derivatives import Arrays
from jxent._sums import step

FAR = 1e15  # Infinitely far for exp, yet 0 * FAR * FAR, as in a second derivative, is 0.


class Scores(NamedTuple):
    """The scores of one row. Every method computes afresh, so that each pass fuses its own copy."""

    logits: Array
    peak: Array  # The largest logit, in the dtype of the arithmetic. Any shift gives the same softmax: a constant.
    temperature: Array | None
    softcap: Array | None

    @classmethod
    def of(cls, row: Arrays, prefix: str = "") -> "Scores":
        return cls(row[prefix + "logits"], row[prefix + "peak"], row.get("temperature"), row.get("softcap"))

    def wide(self) -> Array:
        return self.logits.astype(self.peak.dtype)

    def headroom(self) -> Array:
        return headroom(self.wide(), self.logits.dtype)

    def included(self) -> Array:
        return step(self.headroom())

    def cool(self, value: Array) -> Array:
        return value if self.temperature is None else value * (1 / self.temperature)

    def offset(self) -> Array:
        """What the shift took off each score."""
        peak = lax.stop_gradient(self._cap(self.peak))
        return self.cool(jnp.where(jnp.isfinite(peak), peak, 0))

    def shifted(self) -> Array:
        """Scores of at most 0. The shift comes first: dividing 1e8 by a temperature would round the gaps away."""
        return self.cool(self._gaps(self.wide()))

    def of_logit(self, logit: Array) -> Array:
        """The shifted score of one logit of the row."""
        score = self.cool(self._gaps(logit[None])[0])
        # A softcap rounds differently from one fusion to the next, so the peak's own score is set, not computed.
        return jnp.where(logit == self.peak, 0 * score, score)

    def finite(self) -> Array:
        """``shifted`` with a floor in place of -inf and NaN, for derivatives, where 0 times either would be NaN."""
        gaps = self._gaps(self.wide() if self.softcap is None else self._without_nan())
        return self.cool(jnp.where(gaps > -FAR, gaps, -FAR))

    def pull(self, classes: Classes, cotangent: Array) -> Arrays:
        """The gradients for a cotangent on the shifted scores."""
        gradients = {"logits": self.cool(cotangent)}
        if self.temperature is not None:
            gradients["temperature"] = -classes.across((gradients["logits"] * self.finite()).sum())
        if self.softcap is not None:
            capped = self.headroom() > 0
            ratio = jnp.clip(self._without_nan(), -1e9, 1e9) / self.softcap
            # sech², in a form that keeps its digits where 1 - tanh² cancels.
            decay = jnp.exp(-2 * jnp.abs(ratio))
            slope = 4 * decay / jnp.square(1 + decay)
            along_cap = jnp.where(capped, jnp.tanh(ratio) - ratio * slope, 0)
            gradients["softcap"] = classes.across((gradients["logits"] * along_cap).sum())
            gradients["logits"] *= jnp.where(capped, slope, 1)
        return gradients

    def _without_nan(self) -> Array:
        return jnp.where(jnp.isnan(self.wide()), 0, self.wide())

    def _gaps(self, logits: Array) -> Array:
        return self._cap(logits) - lax.stop_gradient(self._cap(self.peak))[None]

    def _cap(self, logits: Array) -> Array:
        if self.softcap is None:
            return logits
        capped = step(headroom(logits, self.logits.dtype))
        # The abs stops a compiler from expanding (1 - 0) * -inf to -inf - 0 * -inf.
        excluded = jnp.abs(1 - capped) * jnp.minimum(logits, 0)
        return capped * self.softcap * jnp.tanh(logits * (1 / self.softcap)) + excluded
