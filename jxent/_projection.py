"""The three matmuls of a linear head."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jxent import _inputs
from jxent._classes import headroom
from jxent._inputs import ArrayLike
from jxent._pytree import pytree


@pytree
class Head:
    """Logits that are not computed yet: ``hidden @ kernel + bias``."""

    hidden: Array
    kernel: Array
    bias: Array | None

    @classmethod
    def parse(cls, hidden: Array, kernel: Array, bias: ArrayLike | None, shards: int, prefix: str) -> "Head":
        if hidden.ndim == 0 or kernel.ndim != 2 or kernel.shape[0] != hidden.shape[-1]:
            transposed = kernel.ndim == 2 and hidden.shape[-1:] == kernel.shape[1:]
            raise ValueError(
                f"{prefix}kernel has shape {kernel.shape}, but {prefix}hidden has shape {hidden.shape}; they must be "
                "[features, classes] and [..., features]."
                + (f" It looks transposed: pass {prefix}kernel.T." if transposed else "")
            )
        _inputs.class_axis(prefix + "kernel", kernel, 1, shards)
        bias = _inputs.per_class(prefix + "bias", bias, kernel.shape[1])
        if bias is not None and bias.dtype == jnp.float16:
            # Its minimum excludes a class, but would no longer be recognised once added to a product.
            wide = bias.astype(jnp.float32)
            bias = jnp.where(headroom(wide, bias.dtype) > 0, wide, wide - 2e9)
        return cls(hidden, kernel, None if bias is None else _inputs.floats(prefix + "bias", bias))


@dataclasses.dataclass(frozen=True)
class Projection:
    """How the matmuls run: operands in the inputs' dtype, sums in ``dtype``."""

    dtype: np.dtype
    precision: Any

    def logits(self, head: Head) -> Array:
        logits = self._matmul(head.hidden, head.kernel, 1, 0, _operand_dtype(head))
        return logits if head.bias is None else logits + head.bias.astype(self.dtype)[None]

    def pull(self, head: Head, cotangent: Array) -> Head:
        """The gradients for a cotangent on the logits, not yet rounded to the inputs' dtypes."""
        operands = _operand_dtype(head)
        if operands == jnp.float16:  # Most probabilities over a large vocabulary would underflow.
            operands = self.dtype
        return Head(
            self._matmul(cotangent, head.kernel, 1, 1, operands),
            # XLA's CPU matmul is half as fast if it has to do this transpose itself.
            self._matmul(lax.optimization_barrier(head.hidden.T), cotangent, 1, 0, operands),
            None if head.bias is None else cotangent.sum(0),
        )

    def _matmul(self, a: Array, b: Array, a_axis: int, b_axis: int, operands: np.dtype) -> Array:
        dimensions = (((a_axis,), (b_axis,)), ((), ()))
        return lax.dot_general(a.astype(operands), b.astype(operands), dimensions, self.precision, self.dtype)


def _operand_dtype(head: Head) -> np.dtype:
    same = head.hidden.dtype == head.kernel.dtype
    return head.hidden.dtype if same else _inputs.compute_dtype(head.hidden, head.kernel)
