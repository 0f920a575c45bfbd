"""Ways round faults of JAX 0.11. This file can go once JAX 0.12 is the minimum."""

from collections.abc import Callable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp

from jxent._pytrees import is_none


def with_jvp[T, R](function: Callable[[T], R], push: Callable[[T, R, T], R]) -> Callable[[T], R]:
    """A ``jax.custom_jvp`` whose tangent is ``push(inputs, result, tangents)``, with symbolic zeros.

    When JAX differentiates a scan it drops a bare custom_jvp's rule, which silently spoils the next derivative. A
    checkpoint (this one recomputes nothing) shields the rule, but is itself dropped if another surrounds the scan,
    so there are two layers. A custom_vjp is never dropped, so the innermost one raises if both layers go.
    """

    def rule(primals: tuple[T], tangents: tuple[T]) -> tuple[R, R]:
        result = outermost(*primals)
        return result, push(*primals, result, *tangents)

    def layer(inner: Callable[[T], R]) -> Callable[[T], R]:
        custom: Any = jax.custom_jvp(lambda inputs: inner(inputs))
        custom.defjvp(rule, symbolic_zeros=True)
        return jax.checkpoint(custom, prevent_cse=False, policy=jax.checkpoint_policies.everything_saveable)

    guard = jax.custom_vjp(function)
    guard.defvjp(_rule_was_lost, _rule_was_lost)
    outermost = layer(layer(guard))
    return outermost


def _rule_was_lost(*_: Any) -> NoReturn:
    raise NotImplementedError(
        "This version of JAX lost a loss's derivative rule among nested scans and checkpoints. Take the inner "
        "gradient inside the scan, or use JAX 0.12 or later."
    )


def pack(residuals: Any) -> Any:
    """A pytree of residuals in which each None becomes an empty array, and each array gains a leading axis of size 1.

    JAX mixes up the residuals of a custom_vjp if their structure depends on which inputs are differentiated. Their
    shapes may depend on that.
    """
    return jax.tree.map(lambda x: jnp.zeros(0) if x is None else x[None], residuals, is_leaf=is_none)


def unpack(packed: Any) -> Any:
    return jax.tree.map(lambda x: x[0] if len(x) else None, packed)
