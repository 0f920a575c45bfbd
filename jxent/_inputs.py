"""Turn what users pass into canonical arrays and options, or say what is wrong with its shape, type or range."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jxent._faults import Check

ArrayLike: TypeAlias = jax.typing.ArrayLike | Sequence[Any]
Scalar: TypeAlias = jax.typing.ArrayLike
AxisName: TypeAlias = str | tuple[str, ...] | None
Shape: TypeAlias = tuple[int, ...]
Options: TypeAlias = dict[str, Array]
"""The scalar options that are switched on, by name."""


def array(name: str, value: ArrayLike) -> Array:
    """A JAX array of real numbers."""
    if not isinstance(value, jax.Array):
        try:
            in_jax = any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value))
            value = jnp.asarray(value if in_jax else _saturate(np.asarray(value)))
        except (TypeError, ValueError) as error:
            raise TypeError(f"{name} must be an array of numbers, got {type(value).__name__}: {error}") from None
    if jnp.issubdtype(value.dtype, jnp.complexfloating):
        raise TypeError(f"{name} has dtype {value.dtype}; pass real numbers.")
    return value


def _saturate(value: np.ndarray) -> np.ndarray:
    """Without x64, JAX wraps 64-bit integers, which would turn the label 2**32 + 1 into class 1."""
    if value.dtype.kind not in "iu" or value.dtype.itemsize < 8:
        return value
    limits = np.iinfo(jax.dtypes.canonicalize_dtype(value.dtype))
    return value.clip(limits.min, limits.max)


def optional_array(name: str, value: ArrayLike | None) -> Array | None:
    return None if value is None else array(name, value)


def compute_dtype(*predictions: Array) -> np.dtype:
    """float32, or float64 when a prediction is."""
    return np.dtype(np.float64 if any(x.dtype == np.float64 for x in predictions) else np.float32)


def floats(name: str, value: ArrayLike) -> Array:
    """Predictions: floats keep their dtype, so that no wide copy is made, and integers are promoted."""
    value = array(name, value)
    return value if jnp.issubdtype(value.dtype, jnp.floating) else value.astype(jnp.float32)


def axis_names(name: AxisName) -> tuple[str, ...]:
    return () if name is None else tuple(name) if isinstance(name, tuple | list) else (name,)


def integer(name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be a Python integer, fixed at trace time; got {value!r}.") from None


def class_axis(name: str, predictions: Array, axis: int, shards: int = 1) -> int:
    """The class axis as a non-negative number."""
    shape, axis = predictions.shape, integer("axis", axis)
    if not -len(shape) <= axis < len(shape):
        raise ValueError(f"axis={axis} is out of range for {name} of shape {shape}; it names the axis of classes.")
    if shape[axis] * shards < 2:
        raise ValueError(
            f"{name} has shape {shape}, with {shape[axis]} class on axis {axis}: at least 2 are needed. For one "
            "score per example use jxent.binary_cross_entropy; otherwise check which axis holds the classes."
        )
    return axis % len(shape)


def without(shape: Sequence[Any], axis: int) -> tuple[Any, ...]:
    return (*shape[:axis], *shape[axis + 1 :])


def per_class(name: str, value: ArrayLike | None, classes: int) -> Array | None:
    """``class_weights`` or ``bias``."""
    value = optional_array(name, value)
    if value is not None and value.shape != (classes,):
        raise ValueError(f"{name} has shape {value.shape}; pass one value for each class, shape ({classes},).")
    return value


def as_column_of(value: Array, shape: Shape) -> Array:
    """Add or remove a trailing axis of size 1 where that gives ``shape``."""
    return value.reshape(shape) if value.shape == (*shape, 1) or shape == (*value.shape, 1) else value


def per_position(name: str, value: ArrayLike | None, shape: Shape) -> Array | None:
    """``where`` or ``weights``: a scalar, or of the positions' rank."""
    value = optional_array(name, value)
    if value is None or value.ndim == 0:
        return value
    value = as_column_of(value, shape)
    if value.ndim == len(shape) and all(size in (1, full) for size, full in zip(value.shape, shape, strict=True)):
        return value
    fix = "Pass that shape, that rank with axes of size 1, or a scalar."
    if value.ndim < len(shape):
        padding = ["None"] * (len(shape) - value.ndim)
        leading, trailing = (", ".join(parts) for parts in ([":"] * value.ndim + padding, padding + [":"] * value.ndim))
        fix = f"A lower rank is ambiguous: pass {name}[{leading}] or {name}[{trailing}] to say which axes it spans."
    raise ValueError(f"{name} has shape {value.shape}, but the positions have shape {shape}. {fix}")


class _Range(NamedTuple):
    off: float | None  # The value that changes nothing, and so is not computed with.
    holds: Callable[[Any], Any]
    text: str


_POSITIVE = (lambda v: (v > 0) & (v < math.inf), "positive and finite")
_NON_NEGATIVE = (lambda v: (v >= 0) & (v < math.inf), "finite and at least 0")
_RANGES = {
    "label_smoothing": _Range(0.0, lambda v: (v >= 0) & (v <= 1), "between 0 and 1"),
    "focal_gamma": _Range(0.0, *_NON_NEGATIVE),
    "z_loss": _Range(0.0, *_NON_NEGATIVE),
    "temperature": _Range(1.0, *_POSITIVE),
    "softcap": _Range(None, *_POSITIVE),
    "normalizer": _Range(None, *_NON_NEGATIVE),
}


def options(dtype: np.dtype, **given: Scalar | None) -> Options:
    """Check the scalar options that are concrete, and leave out those that are switched off."""
    result: dict[str, Any] = {}
    for name, value in given.items():
        off, holds, text = _RANGES[name]
        if value is None and off is None:
            continue
        if value is None:
            raise TypeError(f"{name} must be a number; {off} turns it off.")
        if not isinstance(value, int | float | np.generic | np.ndarray):  # Those stay concrete, even under jit.
            value = array(name, value)
        if getattr(value, "shape", ()) != ():
            raise ValueError(f"{name} must be a scalar, got shape {np.shape(value)}.")
        if isinstance(value, jax.core.Tracer):
            result[name] = jnp.asarray(value, dtype)
        elif not holds(number := float(value)):
            raise ValueError(f"{name} must be {text}, got {number}.")
        elif number != off:
            result[name] = dtype.type(number)
    return result


def option_checks(given: Options) -> list[Check]:
    """The same ranges, for options that were traced."""
    return [
        Check(~_RANGES[name].holds(value), value, f"{name} must be {_RANGES[name].text}, got {{}}.")
        for name, value in given.items()
    ]
