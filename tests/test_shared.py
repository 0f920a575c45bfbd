"""Properties that every loss has."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

import jxent
from tests.losses import LOSSES, POSITIONS, every_loss
from tests.reference import assert_close, assert_matches, in_float64, normal, uniform

WHERE, WEIGHTS = uniform(0, *POSITIONS) > 0.8, uniform(1, *POSITIONS)


def spoiled(values, where, garbage):
    values = values.copy()
    values[where] = garbage if values.dtype.kind == "f" else 12345
    return values


@every_loss
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_value_and_every_gradient(loss, reduction):
    inputs = {"x": loss.predictions, "weights": WEIGHTS} | ({"y": loss.labels} if loss.labels.dtype.kind == "f" else {})

    def call(function, x, weights, y=loss.labels):
        return function(x, y, weights=weights, where=WHERE, reduction=reduction)

    assert_matches(functools.partial(call, loss.function), functools.partial(call, loss.definition), inputs)


@every_loss
@pytest.mark.parametrize("mask", ["where", "weights"])
def test_dropped_positions_may_hold_anything(loss, mask):
    @jax.jit
    def derivatives(x, y, keep):
        def value(x):
            return loss.function(x, y, **{mask: keep}, **loss.options)

        second = jax.jvp(jax.grad(value), (x,), (jnp.ones_like(x).at[..., 0].set(0),))[1]
        return jax.value_and_grad(value)(x), second

    expected = derivatives(loss.predictions, loss.labels, WHERE)
    for garbage in (np.nan, np.inf, -np.inf, np.finfo(np.float32).min):
        for labels in (loss.labels, spoiled(loss.labels, ~WHERE, garbage)):
            actual = derivatives(spoiled(loss.predictions, ~WHERE, garbage), labels, WHERE)
            assert_close(actual, expected, 1e-6)
            assert (actual[0][1][~WHERE] == 0).all()
    assert all((x == 0).all() for x in jax.tree.leaves(derivatives(loss.predictions, loss.labels, WHERE & False)))


@every_loss
def test_the_derivative_for_a_weight_of_zero_is_its_loss_if_finite(loss):
    predictions = spoiled(loss.predictions, (0, 0), np.nan)
    total = jax.grad(lambda weights: loss.function(predictions, loss.labels, weights=weights, reduction="sum"))
    expected = in_float64(functools.partial(loss.definition, reduction="none"), loss.predictions, loss.labels)
    assert_close(jax.jit(total)(np.zeros(POSITIONS, np.float32)), spoiled(expected, (0, 0), 0))


@every_loss
def test_microbatches_add_up_under_scan_and_checkpoint(loss):
    def accumulated(x):
        @jax.checkpoint
        def add(total, part):
            return total + loss.function(*part[:2], weights=part[2], normalizer=WEIGHTS.sum()), None

        return jax.lax.scan(add, jnp.float32(0), (x, loss.labels, WEIGHTS))[0]

    assert_matches(accumulated, lambda x: loss.definition(x, loss.labels, weights=WEIGHTS), {"x": loss.predictions})


@every_loss
def test_vmap_gives_per_example_losses(loss):
    def mapped(function, x):
        return jax.vmap(lambda x, y, where: function(x, y, where=where))(x, loss.labels, WHERE)

    assert_matches(*(functools.partial(mapped, f) for f in (loss.function, loss.definition)), {"x": loss.predictions})


@every_loss
def test_second_order_and_forward_mode(loss):
    direction = normal(0, *loss.predictions.shape)

    def derivatives(function, x, direction, reverse_options, **forward_options):
        value = functools.partial(function, **forward_options)
        slope = jax.grad(lambda x: function(x, loss.labels, **reverse_options))
        return {
            "hessian-vector": jax.jvp(jax.grad(lambda x: function(x, loss.labels)), (x,), (direction,))[1],
            "grad of grad": jax.grad(lambda x: jnp.vdot(slope(x), direction))(x),
            "jvp": jax.jvp(lambda x: value(x, loss.labels, reduction="none"), (x,), (direction,))[1],
        }

    fused = loss.predictions is LOSSES["linear"].predictions
    actual = jax.jit(lambda x, v: derivatives(loss.function, x, v, {"forward_mode": fused}, forward_mode=True))
    expected = in_float64(lambda x, v: derivatives(loss.definition, x, v, {}), loss.predictions, direction)
    assert_close(actual(loss.predictions, direction), expected)


@every_loss
def test_second_order_through_a_scan(loss):
    def product(function, x, direction):
        @jax.checkpoint
        def total(x):
            return jax.lax.map(lambda part: function(*part, **loss.options), (x, loss.labels)).sum()

        return jax.jvp(jax.grad(total), (x,), (direction,))[1]

    inputs = loss.predictions, normal(0, *loss.predictions.shape)
    expected = in_float64(functools.partial(product, loss.definition), *inputs)
    assert_close(jax.jit(functools.partial(product, loss.function))(*inputs), expected)


@pytest.mark.parametrize("depth", [1, 2, 3, 4])
def test_second_order_through_nested_scans_is_right_or_an_error(depth):
    def nested(depth, p, scale):
        def step(share):
            if depth == 1:
                return scale * share * jxent.binary_log_loss(p, share > 0)
            return nested(depth - 1, p, scale * share)

        return jax.lax.map(step, jnp.float32([0.25, 0.75])).sum()

    try:
        second = jax.hessian(lambda p: nested(depth, p, 1.0))(np.float32(0.25))
    except NotImplementedError as error:
        assert depth > 2 and "use JAX 0.12" in str(error)
    else:
        assert_close(second, np.float32(16))


@every_loss
@pytest.mark.parametrize("dtype", ["bfloat16", "float64"])
def test_results_are_wide_and_gradients_are_rounded_once(loss, dtype):
    with jax.enable_x64(dtype == "float64"):
        x = jnp.asarray(loss.predictions, dtype)
        value, grad = jax.jit(jax.value_and_grad(loss.function))(x, loss.labels)
    assert (value.dtype, grad.dtype) == ("float64" if dtype == "float64" else "float32", dtype)
    expected_value, expected_grad = in_float64(jax.value_and_grad(loss.definition), x, loss.labels)
    assert_close(value, expected_value, 1e-13 if dtype == "float64" else 1e-5)
    np.testing.assert_allclose(np.float64(grad), expected_grad, rtol=1e-10 if dtype == "float64" else 2**-8 + 1e-5)


@every_loss
def test_lists_and_no_positions(loss):
    x, y = loss.predictions[0, 0], loss.labels[0, 0]
    assert_close(loss.function(x.tolist(), y.tolist()), in_float64(loss.definition, x, y))
    assert loss.function(loss.predictions[:0], loss.labels[:0]) == 0


@pytest.mark.parametrize("name", [name for name, loss in LOSSES.items() if loss.bad_label is not None])
def test_a_bad_label_is_an_error_or_a_nan_with_a_report(name):
    loss = LOSSES[name]
    labels = loss.labels.copy()
    labels[1, 2] = loss.bad_label
    with pytest.raises(ValueError, match=f"labels must .* got {loss.bad_label}"):
        loss.function(loss.predictions, labels)
    step = jax.jit(checkify.checkify(jax.value_and_grad(loss.function)))
    error, (value, grad) = step(loss.predictions, labels)
    assert f"got {loss.bad_label}" in error.get()
    assert jnp.isnan(value) and jnp.isnan(grad[1, 2]).all() and jnp.isnan(grad).sum() == grad[1, 2].size
    assert step(loss.predictions, loss.labels)[0].get() is None


@every_loss
def test_a_mean_refuses_weights_that_it_would_cancel(loss):
    with pytest.raises(ValueError, match=r"one scalar.*normalizer.*sum"):
        loss.function(loss.predictions, loss.labels, weights=2.0)
    with pytest.raises(ValueError, match=r"weights holds -.*normalizer.*sum"):
        loss.function(loss.predictions, loss.labels, weights=-WEIGHTS)
