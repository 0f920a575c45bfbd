"""The numeric options of the losses, and their ranges."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jxent._inputs import arrays
from jxent._inputs.arrays import Scalar
from jxent._inputs.checks import Check
from jxent._pytrees import record, static


class _Range(NamedTuple):
    off: float | None  # The value that changes nothing, and so is not computed with.
    holds: Callable[[Any], Any]
    text: str


_LARGEST = float(np.finfo(np.float32).max)
_SHARE = (lambda v: (v >= 0) & (v <= 1), "between 0 and 1")
_POSITIVE = (lambda v: (v > 0) & (v <= _LARGEST), "positive and finite")
_NON_NEGATIVE = (lambda v: (v >= 0) & (v <= _LARGEST), "finite and at least 0")
_RANGES = {
    "label_smoothing": _Range(0.0, *_SHARE),
    "focal_gamma": _Range(0.0, *_NON_NEGATIVE),
    "z_loss": _Range(0.0, *_NON_NEGATIVE),
    "temperature": _Range(1.0, *_POSITIVE),
    "softcap": _Range(None, *_POSITIVE),
    "target_softcap": _Range(None, *_POSITIVE),
    "beta": _Range(0.0, *_SHARE),
    "normalizer": _Range(None, *_NON_NEGATIVE),
}


@record
class Options:
    """The options of one call, in the ``dtype`` of its arithmetic. One that is switched off is None."""

    dtype: np.dtype = static()
    traced: tuple[str, ...] = static()  # The names of those whose range could not be checked yet.
    class_weights: Array | None = None
    label_smoothing: Array | None = None
    focal_gamma: Array | None = None
    z_loss: Array | None = None
    temperature: Array | None = None
    softcap: Array | None = None
    target_softcap: Array | None = None
    beta: Array | None = None
    normalizer: Array | None = None

    @classmethod
    def parse(cls, dtype: np.dtype, class_weights: Array | None = None, **scalars: Scalar | None) -> Options:
        values = {name: _scalar(name, value, dtype) for name, value in scalars.items()}
        traced = tuple(name for name, value in values.items() if isinstance(value, jax.core.Tracer))
        return cls(dtype, traced, None if class_weights is None else class_weights.astype(dtype), **values)

    def replace(self, **values: Any) -> Options:
        return dataclasses.replace(self, **values)

    def gradients(self, **gradients: Array | None) -> Options:
        """A record of the same kind that holds only these gradients."""
        return Options(self.dtype, self.traced, **gradients)

    def checks(self) -> list[Check]:
        values = {name: getattr(self, name) for name in self.traced}
        return [
            Check(~_RANGES[name].holds(value), value, f"{name} must be {_RANGES[name].text}, got {{}}.")
            for name, value in values.items()
        ]


def _scalar(name: str, value: Scalar | None, dtype: np.dtype) -> Any:
    off, holds, text = _RANGES[name]
    if value is None:
        if off is None:
            return None
        raise TypeError(f"{name} must be a number; {off} turns it off.")
    arrays.refuse_masked(name, value)
    if not isinstance(value, int | float | np.generic | np.ndarray):  # Those stay concrete, even under jit.
        value = arrays.array(name, value)
    if getattr(value, "shape", ()) != ():
        raise ValueError(f"{name} must be a scalar, got shape {np.shape(value)}.")
    if isinstance(value, jax.core.Tracer):
        return jnp.asarray(value, dtype)
    if not holds(number := float(value)):
        raise ValueError(f"{name} must be {text}, got {number}.")
    return None if number == off else dtype.type(number)
