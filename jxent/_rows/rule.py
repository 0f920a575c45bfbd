"""Turn a row function and its hand-written gradient into a function of whole arrays with derivatives of every order.

A row function comes in two parts:

- ``measure(classes, row)`` returns *statistics*, which have derivatives, and *constants*, which have none. JAX never
  differentiates it.
- ``pullback(classes, row, statistics, constants, cotangents)`` returns the row's gradients, with None for an input that
  has none. It must be linear in the cotangents, of which the unused ones are None. JAX differentiates it for second
  derivatives, so each value that it reads must be an input, a statistic, or a constant on which no result depends.

The ``custom_vjp`` calls the pullback and the ``custom_jvp`` transposes it, so one formula serves both modes.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero, zero_from_primal

from jxent._backend import meshes, old_jax, recompute, reductions
from jxent._backend.meshes import Axes
from jxent._inputs.options import Options
from jxent._pytrees import is_none
from jxent._rows.classes import Classes, lift

forward_mode = jax.make_user_context(default_value=False)
"""Whether to leave out the ``custom_vjp``, through which JAX cannot push a tangent."""

CONSTANT: Any = object()
"""The slope of a statistic for an input on which it does not depend. A slope that is merely left out is an error."""


class Row(NamedTuple):
    """The inputs of a row function, or their gradients."""

    predictions: Array
    options: Options
    targets: Array | None = None  # A label row, or a teacher's logits.
    label: Array | None = None  # A class index.


def chain[S](cotangents: S, slopes: S) -> Any:
    """``Σ cotangent · slope`` over the statistics in use, or ``CONSTANT`` if none of them depends on the input."""
    slope_at = dict(jax.tree.leaves_with_path(slopes))
    terms = []
    for path, cotangent in jax.tree.leaves_with_path(cotangents):
        if path not in slope_at:
            raise NotImplementedError(f"The statistic {jax.tree_util.keystr(path)} has no derivative rule.")
        if slope_at[path] is not CONSTANT:
            terms.append(cotangent * slope_at[path])
    return functools.reduce(jnp.add, terms) if terms else CONSTANT


def evaluate[S, K](
    measure: Callable[[Classes, Row], tuple[S, K]],
    pullback: Callable[[Classes, Row, S, K, S], Row],
    row: Row,
    axis: int,
    class_axes: Axes = (),
    whole_rows: bool = True,
    extra_steps: int = 0,
    can_stream: bool = False,
) -> tuple[S, K]:
    """The statistics and constants at every position of ``row``, whose classes are on ``axis``.

    ``whole_rows`` is False for a ``measure`` that reads only one entry of a row, and so needs no fast reductions.
    ``extra_steps`` says how much dearer its terms are than the inputs suggest, which decides the form of its sums.
    ``can_stream`` says that it reads whole rows only for their maximum and for one ``Split`` of the bare logits.
    """
    classes = Classes(row.predictions.shape[axis], class_axes)
    row, axis = _aligned(row, axis, class_axes), axis - row.predictions.ndim
    extra_steps += _extra_steps(row)

    # Each of the rules below calls it, and this way it is traced once.
    @meshes.in_current_mesh
    @jax.jit
    def measure_all(row: Row) -> tuple[S, K]:
        def with_reductions(local: reductions.Reductions, axis: int, row: Row) -> tuple[S, K]:
            return lift(functools.partial(measure, dataclasses.replace(classes, local=local)), axis, row)

        if not whole_rows:
            return with_reductions(classes.local, axis, row)
        return reductions.over_rows(with_reductions, row, axis, extra_steps, can_stream)

    def pull(row: Row, results: tuple[S, K], cotangents: S) -> Row:
        options, results, cotangents = recompute.behind_barrier((row.options, results, cotangents))
        arguments = row._replace(options=options), *results, cotangents
        gradients = lift(functools.partial(pullback, classes), axis, *arguments)
        gradients = jax.tree.map(_shaped_like, row, gradients, is_leaf=is_none)
        steps = extra_steps + (row.targets is not None)  # The backward pass also has to make a label row finite.
        return gradients._replace(predictions=recompute.in_one_loop(gradients.predictions, axis, steps))

    def push(row: Row, results: tuple[S, K], tangents: Row) -> tuple[S, K]:
        moving = without_zeros(tangents)

        def pull_moving(cotangents: S) -> Row:
            return jax.tree.map(_gradient_or_zeros, moving, pull(row, results, cotangents), is_leaf=is_none)

        # The pullback is the Jacobian's transpose, so transposing it again pushes tangents forward.
        statistics, constants = results
        return jax.linear_transpose(pull_moving, statistics)(moving)[0], zero_from_primal(constants, True)

    both_modes = old_jax.with_jvp(measure_all, push)

    def forward(primals: Row) -> tuple[tuple[S, K], tuple[Row, tuple[S, K]]]:
        row = jax.tree.map(lambda primal: primal.value, primals)
        results = both_modes(row)  # A Hessian pushes tangents through this rule.
        return results, (row, results)

    def backward(saved: tuple[Row, tuple[S, K]], cotangents: tuple[S, K]) -> tuple[Row]:
        row, results = jax.tree.map(jnp.asarray, saved)  # A constant comes back as a Python scalar.
        return (pull(row, results, without_zeros(cotangents[0])),)

    reverse_mode = jax.custom_vjp(measure_all)
    reverse_mode.defvjp(forward, backward, symbolic_zeros=True)
    results = (both_modes if forward_mode.value else reverse_mode)(row)
    statistics, constants = jax.tree.map(lambda x: x.squeeze(axis), results)
    return statistics, jax.lax.stop_gradient(constants)


def _extra_steps(row: Row) -> int:
    """About how much more than an exponential the terms of a sum take."""
    options, focal_gamma = row.options, None if row.targets is None else row.options.focal_gamma
    steps = [(row.targets, 1), (options.temperature, 1), (options.label_smoothing, 1), (options.softcap, 2)]
    return sum(count for value, count in [*steps, (focal_gamma, 2)] if value is not None)


def _aligned(row: Row, axis: int, class_axes: Axes) -> Row:
    """Give every input the rank of the predictions and, inside ``shard_map``, the type that its gradient will have."""
    rank, batch_axes = row.predictions.ndim, meshes.varying(row) - set(class_axes)

    def along_classes(option: Array) -> Array:
        shaped = jnp.reshape(option, [-1 if i == axis else 1 for i in range(rank)])
        return meshes.vary(shaped, class_axes) if option.ndim else shaped

    predictions, targets = meshes.vary((row.predictions, row.targets), class_axes)
    index = None if row.label is None else jnp.expand_dims(row.label, axis)
    return meshes.vary(Row(predictions, jax.tree.map(along_classes, row.options), targets, index), batch_axes)


def _shaped_like(value: Array | None, gradient: Array | None) -> Array | None:
    """Sum a gradient over the positions that share ``value``, and round it, once, to the dtype of ``value``."""
    if value is None or gradient is None or not jnp.issubdtype(value.dtype, jnp.floating):
        return None
    shared = [axis for axis, size in enumerate(value.shape) if size != gradient.shape[axis]]
    return (gradient.sum(shared, keepdims=True) if shared else gradient).astype(value.dtype)


def without_zeros[S](derivatives: S) -> S:
    return jax.tree.map(lambda x: None if isinstance(x, SymbolicZero) or x.dtype == jax.float0 else x, derivatives)


def _gradient_or_zeros(tangent: Array | None, gradient: Array | None) -> Array | None:
    return None if tangent is None else jnp.zeros_like(tangent) if gradient is None else gradient
