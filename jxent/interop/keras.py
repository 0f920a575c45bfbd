"""Keras's cross-entropy losses, computed by jxent. Needs Keras 3.16 or later, on its JAX back end.

Import this module before loading a model that was compiled with one of them.
"""

import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

import jxent
from jxent._inputs import arrays
from jxent._inputs.arrays import ArrayLike, Shape

_SET_BACKEND = "set the environment variable KERAS_BACKEND=jax before Keras is first imported"

try:
    import keras

    # Keras has no public way to reach a mask, or to reduce losses without first casting the labels.
    from keras.src.backend.common.masking import get_keras_mask, set_keras_mask
    from keras.src.losses.loss import reduce_weighted_values
except ImportError as error:
    # Importing Keras also fails when its default back end, TensorFlow, is missing.
    raise ImportError(
        f"jxent.interop.keras could not import Keras ({error}). Run pip install keras, and {_SET_BACKEND}."
    ) from error
if keras.backend.backend() != "jax":
    raise ImportError(f"jxent.interop.keras needs the JAX back end, not {keras.backend.backend()!r}: {_SET_BACKEND}.")

__all__ = ["BinaryCrossentropy", "CategoricalCrossentropy", "SparseCategoricalCrossentropy"]


class _Crossentropy(keras.losses.Loss):
    """Keras's masks, sample weights and reductions. A *sample* is what gets one loss: an example, a token, a pixel."""

    _options: ClassVar[tuple[str, ...]] = ("from_logits", "label_smoothing", "axis")
    _shape_advice: ClassVar[str]

    def __init__(
        self, from_logits: bool, label_smoothing: float, axis: int, reduction: str | None, name: str, dtype: Any
    ) -> None:
        super().__init__(name=name, reduction=reduction, dtype=dtype)
        self.from_logits, self.label_smoothing, self.axis = from_logits, label_smoothing, axis

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {name: getattr(self, name) for name in self._options}

    def __call__(self, y_true: ArrayLike, y_pred: ArrayLike, sample_weight: ArrayLike | None = None) -> Array:
        # Keras's own __call__ casts the labels to the loss's dtype, and masks by multiplying, which lets NaN through.
        if type(self).call is _Crossentropy.call:
            return self._evaluate(y_true, y_pred, sample_weight, self.reduction)[0]
        return self._through_call(y_true, y_pred, sample_weight)

    def call(self, y_true: ArrayLike, y_pred: ArrayLike) -> Array:
        """Each sample's loss, or 0 where it is masked or ignored. A subclass may override this, as in Keras."""
        losses, present = self._evaluate(y_true, y_pred, None, None)
        set_keras_mask(losses, present)
        return losses

    def _through_call(self, y_true: Any, y_pred: Any, sample_weight: ArrayLike | None) -> Array:
        """What Keras's ``__call__`` does, except that no input is cast to half precision."""
        mask, dtype = get_keras_mask(y_pred), jax.dtypes.canonicalize_dtype(self.dtype)
        wide = "float64" if dtype == jnp.float64 else "float32"
        y_true, y_pred = keras.tree.map_structure(lambda x: keras.ops.convert_to_tensor(x, wide), (y_true, y_pred))
        if mask is not None:
            set_keras_mask(y_pred, mask)  # A cast loses the mask, which ``call`` needs to keep NaN out of the gradient.
        losses = self.call(y_true, y_pred)
        if (own_mask := get_keras_mask(losses)) is not None:
            mask = own_mask if mask is None else jnp.logical_and(mask, own_mask)
        return reduce_weighted_values(losses, sample_weight, mask, self.reduction, wide).astype(dtype)

    def _evaluate(
        self, y_true: ArrayLike, y_pred: ArrayLike, sample_weight: ArrayLike | None, reduction: str | None
    ) -> tuple[Array, Array | None]:
        """The loss, and the samples whose label is not ignored."""
        mask, dtype = get_keras_mask(y_pred), jax.dtypes.canonicalize_dtype(self.dtype)
        y_pred = arrays.floats("y_pred", y_pred)
        y_pred = y_pred.astype(dtype) if dtype == jnp.float64 else y_pred
        y_true, y_pred = self._match(arrays.array("y_true", y_true), y_pred)
        axes = normalize_axis_tuple(range(y_pred.ndim) if self.axis is None else self.axis, y_pred.ndim, "axis")
        samples = tuple(size for axis, size in enumerate(y_pred.shape) if axis not in axes)
        weights = _per_sample("sample_weight", sample_weight, samples)
        keep = present = self._present(y_true)
        if (mask := _per_sample("The mask of y_pred", mask, samples)) is not None:
            keep = mask.astype(bool) if present is None else mask.astype(bool) & present
        if reduction in (None, "none"):
            normalizer = None
        elif reduction == "sum" or not samples:  # Keras leaves a lone sample's loss undivided.
            normalizer = 1
        else:
            counted = weights if reduction == "mean_with_sample_weight" else None
            normalizer = _denominator(counted, keep, samples, arrays.compute_dtype(y_pred))
        return self._loss(y_true, y_pred, axes, keep, weights, normalizer).astype(dtype), present

    def _match(self, y_true: Array, y_pred: Array) -> tuple[Array, Array]:
        """Settle a trailing axis of size 1 as Keras does: a vector gains it, and a higher rank loses it."""
        shorter, longer = sorted((y_true.shape, y_pred.shape), key=len)
        if longer not in (shorter, (*shorter, 1)):
            raise ValueError(
                f"y_true has shape {y_true.shape}, but y_pred has shape {y_pred.shape}. {self._shape_advice}"
            )
        shape = longer if len(shorter) == 1 else shorter
        return y_true.reshape(shape), y_pred.reshape(shape)

    def _present(self, y_true: Array) -> Array | None:
        """The samples whose label is not ignored, or None for all."""
        return None

    def _loss(
        self, y_true: Array, y_pred: Array, axes: Shape, keep: Array | None, weights: Array | None, normalizer: Any
    ) -> Array:
        """The weighted sum over ``normalizer``, or each sample's loss if that is None."""
        options: dict[str, Any] = {"axis": self.axis, **self._native_options(keep, weights, normalizer)}
        if y_true.shape != y_pred.shape:
            options["ignore_index"] = None  # ``keep`` covers ignore_class, and -100 means nothing to Keras.
        if not self.from_logits:
            return jxent.log_loss(_renormalised(y_pred, self.axis), y_true, **options)
        loss = jxent.cross_entropy if y_true.shape == y_pred.shape else jxent.sparse_cross_entropy
        return loss(y_pred, y_true, **options)

    def _native_options(self, keep: Array | None, weights: Array | None, normalizer: Any) -> dict[str, Any]:
        return {
            "where": keep,
            "weights": weights,
            "label_smoothing": self.label_smoothing,
            "reduction": "none" if normalizer is None else "mean",
            "normalizer": normalizer,
            "forward_mode": True,
        }


@keras.saving.register_keras_serializable(package="jxent")
class SparseCategoricalCrossentropy(_Crossentropy):
    """``keras.losses.SparseCategoricalCrossentropy``: class indices against probabilities or logits."""

    _options = (*_Crossentropy._options, "ignore_class")

    def __init__(
        self,
        from_logits: bool = False,
        ignore_class: int | None = None,
        reduction: str | None = "sum_over_batch_size",
        axis: int = -1,
        label_smoothing: float = 0.0,
        name: str = "sparse_categorical_crossentropy",
        dtype: Any = None,
    ) -> None:
        super().__init__(from_logits, label_smoothing, axis, reduction, name, dtype)
        self.ignore_class = ignore_class

    def _match(self, y_true: Array, y_pred: Array) -> tuple[Array, Array]:
        axis = normalize_axis_index(self.axis, y_pred.ndim)
        samples = arrays.without(y_pred.shape, axis)
        if y_true.shape not in (samples, (*samples, 1), (*samples[:axis], 1, *samples[axis:])):
            raise ValueError(
                f"y_true has shape {y_true.shape}, but y_pred of shape {y_pred.shape} with axis={self.axis} needs "
                f"class indices of shape {samples}. For one-hot rows use CategoricalCrossentropy."
            )
        return y_true.reshape(samples), y_pred

    def _present(self, y_true: Array) -> Array | None:
        # Compared as floats, since a narrow integer type would wrap: as uint8, -1 is 255.
        return None if self.ignore_class is None else y_true.astype(jnp.float32) != float(self.ignore_class)


@keras.saving.register_keras_serializable(package="jxent")
class CategoricalCrossentropy(_Crossentropy):
    """``keras.losses.CategoricalCrossentropy``: one-hot or soft rows against probabilities or logits."""

    _shape_advice = "Pass the same shape, or use SparseCategoricalCrossentropy for class indices."

    def __init__(
        self,
        from_logits: bool = False,
        label_smoothing: float = 0.0,
        axis: int = -1,
        reduction: str | None = "sum_over_batch_size",
        name: str = "categorical_crossentropy",
        dtype: Any = None,
    ) -> None:
        super().__init__(from_logits, label_smoothing, axis, reduction, name, dtype)


@keras.saving.register_keras_serializable(package="jxent")
class BinaryCrossentropy(_Crossentropy):
    """``keras.losses.BinaryCrossentropy``: a sample's loss is the mean over ``axis``."""

    _shape_advice = "Pass one label for each output. For one label per example, end the model in a single unit."

    def __init__(
        self,
        from_logits: bool = False,
        label_smoothing: float = 0.0,
        axis: int = -1,
        reduction: str | None = "sum_over_batch_size",
        name: str = "binary_crossentropy",
        dtype: Any = None,
    ) -> None:
        super().__init__(from_logits, label_smoothing, axis, reduction, name, dtype)

    def _loss(
        self, y_true: Array, y_pred: Array, axes: Shape, keep: Array | None, weights: Array | None, normalizer: Any
    ) -> Array:
        keep, weights = (None if x is None else jnp.expand_dims(x, axes) for x in (keep, weights))
        if normalizer is not None:
            normalizer *= math.prod(y_pred.shape[axis] for axis in axes)
        loss = jxent.binary_cross_entropy if self.from_logits else jxent.binary_log_loss
        losses = loss(y_pred, y_true, ignore_index=None, **self._native_options(keep, weights, normalizer))
        return losses.mean(axes) if normalizer is None else losses


def _per_sample(name: str, value: ArrayLike | None, samples: Shape) -> Array | None:
    """``value`` at the samples' rank, matched from the batch axis."""
    if value is None:
        return None
    value = arrays.array(name, value)
    padded = value.shape + (1,) * (len(samples) - value.ndim)
    shape, rest = padded[: len(samples)], padded[len(samples) :]
    if math.prod(rest) != 1 or any(size not in (1, full) for size, full in zip(shape, samples, strict=True)):
        raise ValueError(
            f"{name} has shape {value.shape}, but the losses have shape {samples}: that of y_pred less its axis of "
            "classes or binary outputs. Pass that shape, its leading axes or a scalar. For one loss per binary "
            "output, give y_true and y_pred a trailing axis of size 1."
        )
    return value.reshape(shape)


def _denominator(weights: Array | None, keep: Array | None, samples: Shape, dtype: Any) -> Any:
    """The sum of the weights that are kept, or without weights the number of samples that are."""
    if weights is None:
        return math.prod(samples) if keep is None else jnp.broadcast_to(keep, samples).sum().astype(dtype)
    # As in Keras, the weights are summed at the shape they came in, unless a mask spreads them.
    return jnp.where(True if keep is None else keep, weights.astype(dtype), 0).sum()


def _renormalised(probs: Array, axis: int) -> Array:
    """Rows scaled to sum to 1. One that cannot be is passed on as it is, for jxent to drop or report."""
    probs = probs.astype(arrays.compute_dtype(probs))
    total = probs.sum(axis, keepdims=True)
    return probs / jnp.where((total > 0) & (total < jnp.inf), total, 1)
