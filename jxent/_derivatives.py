"""Make a function differentiable to every order, in both modes, from one hand-written pullback."""

from collections.abc import Callable, Iterable
from typing import Any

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


def with_pullback(measure: Measure, pullback: Pullback, inputs: Arrays, forward_mode: bool) -> Arrays:
    """``measure(inputs)``, differentiated by ``pullback(inputs, outputs, cotangents)``.

    JAX never differentiates ``measure``, so it may use any trick. It does differentiate ``pullback``, for second
    derivatives. ``pullback`` gets only the cotangents in use and must be linear in them. It may return more
    gradients than are wanted, in a wider dtype; one it leaves out is zero.
    """

    def pull(inputs: Arrays, outputs: Arrays, cotangents: Arrays, wanted: Iterable[str]) -> Arrays:
        gradients = pullback(inputs, outputs, cotangents) if cotangents else {}
        return {name: gradients[name].astype(inputs[name].dtype) for name in wanted if name in gradients}

    plain = jax.custom_jvp(measure)

    def push(primals: tuple[Arrays], tangents: tuple[Arrays]) -> tuple[Arrays, Arrays]:
        (inputs,), moving = primals, nonzero(tangents[0])
        outputs = plain(inputs)

        def pull_moving(cotangents: Arrays) -> Arrays:
            return jax.tree.map(jnp.zeros_like, moving) | pull(inputs, outputs, cotangents, moving)

        return outputs, jax.linear_transpose(pull_moving, outputs)(moving)[0]

    plain.defjvp(push, symbolic_zeros=True)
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
