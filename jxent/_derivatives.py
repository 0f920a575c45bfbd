"""Make a function differentiable to every order, in both modes, from one hand-written derivative."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

Arrays = dict[str, Array]
Measure = Callable[[Arrays], Arrays]
Pullback = Callable[[Arrays, Arrays, Arrays], Arrays]


def given(**arrays: Array | None) -> Arrays:
    return {name: value for name, value in arrays.items() if value is not None}


def nonzero(derivatives: dict[str, Any]) -> Arrays:
    """The tangents or cotangents that JAX does not know to be zero."""
    return {
        name: value
        for name, value in derivatives.items()
        if not isinstance(value, SymbolicZero) and value.dtype != jax.dtypes.float0
    }


def _lost(*_: Any) -> NoReturn:
    raise NotImplementedError(
        "This version of JAX lost a loss's derivative rule among nested scans and checkpoints. Take the inner "
        "gradient inside the scan, or use JAX 0.12 or later."
    )


def with_jvp(function: Callable[..., Any], push: Callable[[tuple, Any, tuple], Any]) -> Callable[..., Any]:
    """``function``, whose tangent is ``push(primals, result, tangents)``. Those known to be zero are symbolic."""

    def rule(primals: tuple, tangents: tuple) -> tuple[Any, Any]:
        result = outermost(*primals)
        return result, push(primals, result, tangents)

    def layer(inner: Callable[..., Any]) -> Callable[..., Any]:
        custom = jax.custom_jvp(lambda *primals: inner(*primals))
        custom.defjvp(rule, symbolic_zeros=True)
        return jax.checkpoint(custom, prevent_cse=False, policy=jax.checkpoint_policies.everything_saveable)

    # Differentiating a scan, JAX 0.10 drops a bare custom_jvp's rule, which silently spoils the next derivative. A
    # checkpoint (this one recomputes nothing) shields it, but is itself dropped if another surrounds the scan: hence
    # two layers. A custom_vjp is never dropped, so the innermost one raises if both layers go.
    guard = jax.custom_vjp(function)
    guard.defvjp(_lost, _lost)
    outermost = layer(layer(guard))
    return outermost


def with_slopes(function: Callable[..., Array], *slopes: Callable[..., Array]) -> Callable[..., Array]:
    """An elementwise ``function``, with a ``slope(tangent, result, *arguments)`` for each argument."""

    def push(primals: tuple, result: Array, tangents: tuple) -> Array:
        moving = [(slope, t) for slope, t in zip(slopes, tangents, strict=True) if not isinstance(t, SymbolicZero)]
        return functools.reduce(jnp.add, [slope(t, result, *primals) for slope, t in moving])

    return with_jvp(function, push)


def with_pullback(measure: Measure, pullback: Pullback, inputs: Arrays, forward_mode: bool) -> Arrays:
    """``measure(inputs)``, differentiated by ``pullback(inputs, outputs, cotangents)``.

    JAX never differentiates ``measure``, so it may use any trick. It does differentiate ``pullback``, for second
    derivatives. ``pullback`` gets only the cotangents in use and must be linear in them. It may return more
    gradients than are wanted, in a wider dtype; one it leaves out is zero.
    """

    def pull(inputs: Arrays, outputs: Arrays, cotangents: Arrays, wanted: Iterable[str]) -> Arrays:
        gradients = pullback(inputs, outputs, cotangents) if cotangents else {}
        return {name: gradients[name].astype(inputs[name].dtype) for name in wanted if name in gradients}

    def push(primals: tuple[Arrays], outputs: Arrays, tangents: tuple[Arrays]) -> Arrays:
        (inputs,), moving = primals, nonzero(tangents[0])

        def pull_moving(cotangents: Arrays) -> Arrays:
            return jax.tree.map(jnp.zeros_like, moving) | pull(inputs, outputs, cotangents, moving)

        return jax.linear_transpose(pull_moving, outputs)(moving)[0]

    plain = with_jvp(measure, push)
    if forward_mode:
        return plain(inputs)

    def forward(primals: dict[str, Any]) -> tuple[Arrays, Any]:
        inputs = {name: primal.value for name, primal in primals.items()}
        outputs = plain(inputs)  # Not `reverse`: a Hessian pushes tangents through this rule.
        return outputs, (inputs, outputs)

    def backward(saved: Any, cotangents: dict[str, Any]) -> tuple[dict[str, Array | None]]:
        inputs, outputs = jax.tree.map(jnp.asarray, saved)  # A constant comes back as a Python scalar.
        floats = [name for name, value in inputs.items() if jnp.issubdtype(value.dtype, jnp.floating)]
        gradients = pull(inputs, outputs, nonzero(cotangents), floats)
        return ({name: gradients.get(name) for name in inputs},)

    reverse = jax.custom_vjp(measure)
    reverse.defvjp(forward, backward, symbolic_zeros=True)
    return reverse(inputs)
