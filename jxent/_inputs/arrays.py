"""Arrays: their dtypes and shapes, which are checked while tracing."""

import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

type ArrayLike = jax.typing.ArrayLike | Sequence[Any]
type Scalar = jax.typing.ArrayLike
type AxisName = str | tuple[str, ...] | None
type Shape = tuple[int, ...]


def array(name: str, value: ArrayLike) -> Array:
    """A JAX array of real numbers."""
    if not isinstance(value, jax.Array):
        leaves = jax.tree.leaves(value)
        refuse_masked(name, *leaves)
        try:
            in_jax = any(isinstance(leaf, jax.Array) or jax.export.is_symbolic_dim(leaf) for leaf in leaves)
            value = jnp.asarray(value if in_jax else _saturate(np.asarray(value)))
        except (TypeError, ValueError) as error:
            raise TypeError(f"{name} must be an array of numbers, got {type(value).__name__}: {error}") from None
    if jnp.issubdtype(value.dtype, jnp.complexfloating):
        raise TypeError(f"{name} has dtype {value.dtype}; pass real numbers.")
    return value


def refuse_masked(name: str, *values: Any) -> None:
    if any(isinstance(value, np.ma.MaskedArray) for value in values):
        raise TypeError(
            f"{name} is a numpy.ma array, whose mask JAX would lose. Pass {name}.filled(0), and drop the masked "
            f"positions with where=~numpy.ma.getmaskarray({name})."
        )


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
    if shape[axis] * shards in (0, 1):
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
