"""A linear head and its three matmuls."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jxent._inputs import arrays
from jxent._inputs.arrays import Shape
from jxent._pytrees import record
from jxent._rows.scores import is_included


@record
class Head:
    """Logits that are not computed yet, ``hidden @ kernel + bias``, for ``linear_loss``. It is a pytree.

    Attributes:
        hidden: ``[..., features]``. The leading axes are the positions.
        kernel: ``[features, classes]``. For a tied head, pass ``embedding.T``. It may be int8 or float8.
        bias: ``[classes]``, or None. ``-inf`` excludes a class.
    """

    hidden: Any
    kernel: Any
    bias: Any = None

    @property
    def shape(self) -> Shape:
        """The shape that the logits would have."""
        return (*np.shape(self.hidden)[:-1], np.shape(self.kernel)[1])


def parse_head(head: Head, prefix: str = "") -> Head:
    """The same head with checked JAX arrays. Errors name its fields with this ``prefix``."""
    hidden, kernel = arrays.floats(prefix + "hidden", head.hidden), arrays.array(prefix + "kernel", head.kernel)
    if hidden.ndim == 0 or kernel.ndim != 2 or kernel.shape[0] != hidden.shape[-1]:
        transposed = kernel.ndim == 2 and hidden.shape[-1:] == kernel.shape[1:]
        raise ValueError(
            f"{prefix}kernel has shape {kernel.shape}, but {prefix}hidden has shape {hidden.shape}; they must be "
            "[features, classes] and [..., features]."
            + (f" It looks transposed: pass {prefix}kernel.T." if transposed else "")
        )
    if kernel.dtype.itemsize > 1:
        kernel = arrays.floats(prefix + "kernel", kernel)
    bias = arrays.per_class(prefix + "bias", head.bias, kernel.shape[1])
    if bias is not None and bias.dtype == jnp.float16:
        # Its minimum excludes a class, but would no longer be recognised once added to a product.
        bias = bias.astype(jnp.float32) - jnp.where(is_included(bias), 0, np.float32(2e9))
    return Head(hidden, kernel, None if bias is None else arrays.floats(prefix + "bias", bias))


def is_not_finite(head: Head) -> Array:
    """Where the hidden state would spoil the kernel's gradient, even times a weight of 0."""
    return ~jnp.isfinite(head.hidden).all(-1)


class LogitGradient(NamedTuple):
    """The gradient of a chunk's logits: ``rows``, each times its ``factor`` if there is one."""

    rows: Array
    factor: Array | None = None

    def scaled(self, rows: Array) -> Array:
        return rows if self.factor is None else rows.astype(self.factor.dtype) * self.factor[:, None]

    def narrowed(self, dtype: np.dtype) -> LogitGradient:
        return self._replace(rows=self.rows.astype(dtype))


@dataclasses.dataclass(frozen=True)
class Matmuls:
    """How the matmuls run: their operands stay narrow, and their sums are in ``dtype``."""

    dtype: np.dtype
    precision: lax.PrecisionLike

    def logits(self, head: Head) -> Array:
        logits = self._matmul(head.hidden, head.kernel, 1, 0, _operand_dtype(head))
        return logits if head.bias is None else logits + head.bias.astype(self.dtype)[None]

    def gradient_dtype(self, head: Head) -> np.dtype:
        """The dtype of the gradient matmuls' operands. In float16 most probabilities would underflow."""
        return self.dtype if _operand_dtype(head) == jnp.float16 else _operand_dtype(head)

    def hidden_gradient(self, head: Head, on_logits: LogitGradient) -> Array:
        return on_logits.scaled(self._matmul(on_logits.rows, head.kernel, 1, 1, self.gradient_dtype(head)))

    def kernel_gradient(self, head: Head, on_logits: LogitGradient) -> Array:
        # XLA's CPU matmul is half as fast if it has to do this transpose itself.
        hidden = lax.optimization_barrier(on_logits.scaled(head.hidden).astype(self.gradient_dtype(head)).T)
        return self._matmul(hidden, on_logits.rows, 1, 0, self.gradient_dtype(head))

    def bias_gradient(self, on_logits: LogitGradient) -> Array:
        return on_logits.scaled(on_logits.rows).sum(0)

    def _matmul(self, a: Array, b: Array, a_axis: int, b_axis: int, operands: np.dtype) -> Array:
        dimensions = (((a_axis,), (b_axis,)), ((), ()))
        return lax.dot_general(a.astype(operands), b.astype(operands), dimensions, self.precision, self.dtype)


def _operand_dtype(head: Head) -> np.dtype:
    """The narrowest dtype that holds both operands exactly. Either half-precision dtype holds any 8-bit value."""
    wide = {x.dtype for x in (head.hidden, head.kernel) if x.dtype.itemsize > 1} or {np.dtype(jnp.bfloat16)}
    return wide.pop() if len(wide) == 1 else arrays.compute_dtype(head.hidden, head.kernel)
