"""Ordinary code gets the right value or an error, never a plausible wrong value or a false alarm."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

import jxent
from jxent.interop import torch as functional
from tests import reference
from tests.compare import assert_all_zero, assert_close, assert_matches, expect, in_float64, jit_unoptimised
from tests.losses import LOSSES, POSITIONS, UNFUSED, every_loss
from tests.reference import indices, normal, uniform
from tests.tiers import each

INF, NAN = np.inf, np.nan
LOGITS, LABELS = np.float32([[1, 2, 3], [1, 0, -1], [0, 2, 0]]), np.int32([2, 1, 0])
WHERE = uniform(0, *POSITIONS) > 0.8


def _one_hot(labels, like):
    return np.float32(np.asarray(labels)[..., None] == np.arange(like.shape[-1]))


# Each gives the same loss from the same logits and class indices.
CATEGORICAL = {
    "sparse": jxent.sparse_cross_entropy,
    "one-hot": lambda x, y, **options: jxent.cross_entropy(x, _one_hot(y, x), **options),
    "linear": lambda x, y, **options: jxent.linear_cross_entropy(x, np.eye(3, dtype=np.float32), y, **options),
    "nll": lambda x, y, **options: jxent.nll_loss(jax.nn.log_softmax(x), y, **options),
    "nll rows": lambda x, y, **options: jxent.nll_loss(jax.nn.log_softmax(x), _one_hot(y, x), **options),
    "log": lambda x, y, **options: jxent.log_loss(jax.nn.softmax(x), y, **options),
    "log rows": lambda x, y, **options: jxent.log_loss(jax.nn.softmax(x), _one_hot(y, x), **options),
}
BINARY = {
    "binary": jxent.binary_cross_entropy,
    "binary_log": lambda x, y, **options: jxent.binary_log_loss(jax.nn.sigmoid(x), y, **options),
}
WITH_AUX = "sparse", "one-hot", "linear"


@every_loss
def test_a_step_has_no_effect_and_serialises_for_any_platform(name):
    loss = LOSSES[name]
    step = jax.jit(jax.value_and_grad(loss.function))
    assert not step.trace(loss.predictions, loss.labels).jaxpr.effects
    exported = jax.export.export(step, platforms=["cpu", "cuda", "tpu"])(loss.predictions, loss.labels)
    assert jax.export.deserialize(exported.serialize()).out_avals == exported.out_avals


@each("name", UNFUSED, always=["sparse", "binary", "log_rows", "kl"])
def test_export_with_a_symbolic_batch(name):
    loss = LOSSES[name]
    inputs = loss.predictions, loss.labels
    specs = jax.export.symbolic_args_specs(inputs, "b, ...")
    exported = jax.export.export(jax.jit(jax.value_and_grad(loss.function)))(*specs)
    actual = jax.export.deserialize(exported.serialize()).call(*inputs)
    assert_close(actual, expect(jax.value_and_grad(loss.definition), *inputs))


def test_export_with_a_symbolic_number_of_classes():
    def step(module):
        return jax.value_and_grad(lambda x: module.sparse_cross_entropy(x, np.array([0, 1, -100, 2])))

    exported = jax.export.export(jax.jit(step(jxent)))(*jax.export.symbolic_args_specs([normal(0, 4, 3)], "4, k"))
    for logits in (normal(0, 4, 3), normal(1, 4, 131)):
        assert_close(exported.call(logits), in_float64(step(reference), logits))


def test_export_of_entropy_and_aux_with_symbolic_positions():
    def evaluate(module, logits, labels):
        return module.entropy(logits), module.sparse_cross_entropy(logits, labels, return_aux=True)

    inputs = normal(0, 3, 5, 40), indices(1, 40, 3, 5, ignored=0.3)
    specs = jax.export.symbolic_args_specs(inputs, "b, t, ...")
    exported = jax.export.export(jax.jit(functools.partial(evaluate, jxent)))(*specs)
    assert_close(exported.call(*inputs), expect(functools.partial(evaluate, reference), *inputs))


WIDE = 2048
_WIDE_ROWS, _KEEP = np.eye(2, WIDE, dtype=np.float32), np.array([False, True])
DROPPING_THE_FIRST_ROW = {
    "sparse": lambda x: jxent.sparse_cross_entropy(x, [-100, 1]),
    "sparse softcap": lambda x: jxent.sparse_cross_entropy(x, [-100, 1], softcap=30.0),
    "rows": lambda x: jxent.cross_entropy(x, _WIDE_ROWS, where=_KEEP),
    "rows softcap": lambda x: jxent.cross_entropy(x, _WIDE_ROWS * _KEEP[:, None], softcap=30.0),
    "weight 0": lambda x: jxent.sparse_cross_entropy(x, [0, 1], weights=np.float32(_KEEP), label_smoothing=0.1),
    "entropy": lambda x: jxent.sparse_cross_entropy(x, [-100, 1], return_aux=True)[1].entropy.sum(),
    "kl": lambda x: jxent.kl_divergence(x, target_logits=x[:, ::-1], where=_KEEP),
    "linear softcap": lambda x: jxent.linear_cross_entropy(x[:, :4], normal(0, 4, WIDE), [-100, 1], softcap=30.0),
    "nll": lambda x: jxent.nll_loss(x, [-100, 1], label_smoothing=0.1),
    "log": lambda x: jxent.log_loss(x, _WIDE_ROWS, where=_KEEP),
}


@each("name", DROPPING_THE_FIRST_ROW, always=["sparse", "sparse softcap", "rows", "rows softcap", "kl"])
def test_a_long_dropped_row_that_holds_nan_has_no_gradient(name):
    # A maximum over this many classes can lose a NaN, so the row's shift may be anything.
    step, x = jax.jit(jax.value_and_grad(DROPPING_THE_FIRST_ROW[name])), np.zeros((2, WIDE), np.float32)
    expected, classes = step(x), np.arange(WIDE)
    masks = [classes == 0, classes == 1, classes == WIDE - 1, classes % 2 == 0, classes < WIDE // 2, classes >= 0]
    for mask in masks:
        for inside, outside in [(NAN, 100), (100, NAN), (NAN, -100), (INF, NAN)]:
            x[0] = np.where(mask, inside, outside)
            value, grad = jax.device_get(step(x))
            assert_all_zero(grad[0])
            assert_close((value, grad), expected, 1e-6)


@pytest.mark.parametrize("name", BINARY)
def test_binary_labels_may_overshoot(name):
    step, exact = jax.jit(jax.value_and_grad(BINARY[name])), jax.value_and_grad(reference.binary_cross_entropy)
    resized_ones = np.full(4, 1.0000002, np.float32)
    assert_close(step(np.zeros(4, np.float32), resized_ones)[0], 0.693147)
    x, labels = np.float32([0.5, -1, 1, 0.25]), np.float32([-0.25, -1e-7, 1.25, 1.1])
    assert_close(step(x, labels), expect(exact, x, labels))
    assert_close(BINARY[name](x, labels), in_float64(exact, x, labels)[0])
    for beyond in (-0.26, 1.26):
        labels[0] = beyond
        assert np.isnan(step(x, labels)[0])
        with pytest.raises(ValueError, match=f"labels must .* got {str(beyond)[:3]}"):
            BINARY[name](x, labels)


@pytest.mark.parametrize("name", BINARY)
def test_a_focal_loss_is_finite_for_labels_that_overshoot(name):
    x, labels = np.float32([15, -15, 3, -3]), np.float32([1.0000002, -1e-7, 1.25, -0.25])
    value, grad = jax.jit(jax.value_and_grad(functools.partial(BINARY[name], focal_gamma=0.5)))(x, labels)
    assert np.isfinite(value) and np.isfinite(grad).all()


def test_the_torch_adapter_takes_labels_that_overshoot():
    loss = jax.jit(functional.binary_cross_entropy_with_logits)(np.zeros(4, "f"), np.full(4, 1.0000002, "f"))
    assert_close(loss, 0.693147)


@pytest.mark.parametrize("name", ["cross_entropy", "nll_loss", "log_loss"])
def test_label_rows_may_undershoot(name):
    x = {"cross_entropy": LOGITS, "nll_loss": -1.5 - LOGITS, "log_loss": (LOGITS + 2) / 8}[name]
    ours, exact = (jax.value_and_grad(getattr(module, name)) for module in (jxent, reference))
    rows = np.float32([[-0.25, 0.25, 1], [-0.1, 1.2, -0.1], [1, 0, -0.02]])
    step = jax.jit(ours)
    assert_close(step(x, rows), expect(exact, x, rows))
    rows[0, 0] = -0.265625
    assert np.isnan(step(x, rows)[0])
    with pytest.raises(ValueError, match=r"labels must .* got -0\.265625"):
        getattr(jxent, name)(x, rows)


@pytest.mark.parametrize(
    ("function", "labels"),
    [
        (jxent.log_loss, np.int32([0, 0])),
        (jxent.log_loss, np.float32([[1, 0], [0.5, 0.5]])),
        (functools.partial(jxent.log_loss, label_smoothing=0.1), np.int32([0, 1])),
        (jxent.binary_log_loss, np.float32([[1, 0], [0, 1]])),
        (jxent.binary_log_loss, np.float32([[0, 1], [0.5, 0.5]])),
    ],
    ids=["indices", "rows", "smoothed", "binary, right", "binary, wrong"],
)
def test_probabilities_just_outside_their_range_are_clipped(function, labels):
    probs = np.float32([[1.009, -0.009], [-1e-7, 1.0000002]])
    losses = function(probs, labels, reduction="none")
    assert_close(losses, function(probs.clip(0, 1), labels, reduction="none"))
    assert np.isfinite(losses).all() and np.all(np.asarray(losses) >= 0)
    for beyond in (1.015625, -0.015625):
        probs[0, 0] = beyond
        with pytest.raises(ValueError, match=f"probs must .* got {beyond}"):
            function(probs, labels, reduction="none")


def test_smoothing_reads_and_checks_every_probability():
    with pytest.raises(ValueError, match=r"probs must .* got 1\.5"):
        jxent.log_loss(np.float32([[0.5, 1.5]] * 2), np.int32([0, 0]), label_smoothing=0.1, reduction="none")


@pytest.mark.parametrize("tokens_per_batch", [1e3, 1e6])
def test_metrics_keep_their_digits_over_a_million_batches(tokens_per_batch):
    logits, labels = np.tile(np.float32([2, 0]), (1000, 1)), np.int32(np.arange(1000) % 10 == 0)
    with jax.enable_x64(False):
        weights = np.full(1000, tokens_per_batch / 1000, np.float32)
        batch = jxent.Metrics.from_aux(jxent.sparse_cross_entropy(logits, labels, weights=weights, return_aux=True)[1])
        total = jax.lax.fori_loop(0, 10**6, lambda _, total: total + batch, jxent.Metrics.zero())
        for metrics, batches in [(total, 1e6), (total + total, 2e6)]:
            expected = np.log1p(np.exp(-2)) + 0.2, 0.9, tokens_per_batch * batches
            assert_close((metrics.nll, metrics.accuracy, metrics.total_weight), expected)


@pytest.mark.parametrize("name", WITH_AUX)
def test_metrics_refuse_signed_weights(name):
    def aux_of(advantages):
        return CATEGORICAL[name](LOGITS, LABELS, weights=advantages, normalizer=3, return_aux=True)[1]

    aux = aux_of(np.float32([1, -0.5, -0.5]))
    with pytest.raises(ValueError, match=r"(?s)(?=.*Metrics)(?=.*weight)"):
        jxent.Metrics.from_aux(aux)
    metrics = jax.jit(lambda aux: jxent.Metrics.zero() + jxent.Metrics.from_aux(aux))(aux)
    assert np.isnan([metrics.nll, metrics.accuracy, metrics.perplexity]).all()
    assert_close(jxent.Metrics.from_aux(aux_of(np.float32([1, 0, 3]))).accuracy, 0.25)


def test_a_dropped_position_may_have_a_negative_weight_in_metrics():
    _, aux = jxent.sparse_cross_entropy(
        LOGITS, np.int32([2, -100, 0]), weights=np.float32([1, -1, 3]), normalizer=3, return_aux=True
    )
    assert_close(jxent.Metrics.from_aux(aux).accuracy, 0.25)


@pytest.mark.parametrize("where", [[0, 0, -INF], np.int8([0, 0, -1]), np.float16([0, 0, -65504])], ids=str)
def test_an_additive_mask_is_refused(where):
    with pytest.raises(ValueError, match="where must be"):
        jxent.sparse_cross_entropy(LOGITS, LABELS, where=where)


def masked(values):
    return np.ma.masked_array(values, np.arange(values.size).reshape(values.shape) == values.size - 1)


@every_loss
def test_masked_arrays_are_refused(name):
    loss = LOSSES[name]
    arrays = {"x": loss.predictions, "y": loss.labels, "weights": np.float32(WHERE), "where": WHERE}
    for key, array in arrays.items():
        x, y, weights, where = (arrays | {key: masked(array)}).values()
        with pytest.raises(TypeError, match=r"numpy\.ma.*where"):
            loss.function(x, y, weights=weights, where=where)


def test_masked_arrays_are_refused_by_entropy_and_the_torch_adapter():
    for call in (lambda: jxent.entropy(masked(LOGITS)), lambda: functional.cross_entropy(LOGITS, masked(LABELS))):
        with pytest.raises(TypeError, match=r"numpy\.ma.*where"):
            call()


@every_loss
def test_the_mean_of_a_single_position_refuses_weights_that_it_would_cancel(name):
    loss = LOSSES[name]
    x, y = loss.predictions[0], loss.labels[0]
    options = [{"weights": 2.0}] + [{key: value} for key, value in loss.options.items() if key == "class_weights"]
    for option in options:
        function = functools.partial(loss.function, **option)
        for call in (lambda f=function: f(x[0], y[0]), lambda f=function: jax.vmap(jax.grad(f))(x, y)):
            with pytest.raises(ValueError, match=r'(?s)(?=.*reduction="none")(?=.*normalizer)'):
                call()


@pytest.mark.parametrize("remedy", [{"reduction": "none"}, {"normalizer": 1}, {"batch_axis_name": "batch"}], ids=str)
def test_weighted_losses_of_single_examples(remedy):
    options = {"class_weights": np.float32([1, 2, 4])}
    ours = jax.vmap(functools.partial(jxent.sparse_cross_entropy, **options, **remedy), axis_name="batch")

    def exact(logits):
        if "batch_axis_name" in remedy:
            return jnp.full(3, reference.cross_entropy(logits, LABELS, **options))
        return reference.cross_entropy(logits, LABELS, reduction="none", **options)

    assert_matches(lambda logits: ours(logits, LABELS), exact, {"logits": LOGITS})


def test_a_batch_of_one_and_the_torch_adapter_still_take_class_weights():
    weight = np.float32([1, 2, 4])
    assert_close(jxent.sparse_cross_entropy(LOGITS[:1], LABELS[:1], class_weights=weight), 0.40760596)
    assert_close(functional.cross_entropy(LOGITS[0], LABELS[0], weight), 0.40760596)


@functools.cache
def class_weighted_step(name):
    def loss(logits, class_weights, normalizer):
        return CATEGORICAL[name](logits, LABELS[:2], class_weights=class_weights, normalizer=normalizer)

    return jax.jit(jax.value_and_grad(loss))


def _class_weighted(logits):
    return reference.cross_entropy(logits, LABELS[:2], class_weights=np.float32([1, 2, 4]))


@each("name", CATEGORICAL, always=["sparse", "one-hot", "log rows"])
def test_an_infinite_weight_on_a_class_that_no_label_uses(name):
    value, grad = class_weighted_step(name)(LOGITS[:2], np.float32([INF, 2, 4]), None)
    assert_close(value, 0.740939)
    assert_close(grad, expect(jax.grad(_class_weighted), LOGITS[:2]))


@pytest.mark.parametrize("name", BINARY)
def test_an_infinite_pos_weight_where_no_label_is_positive(name):
    labels = np.float32([[0, 1, 0], [0, 0, 1], [0, 1, 1]])
    assert_matches(
        lambda x: BINARY[name](x, labels, pos_weight=np.float32([INF, 2, 4])),
        lambda x: reference.binary_cross_entropy(x, labels, pos_weight=np.float32([1, 2, 4])),
        {"x": LOGITS},
    )


@each("name", CATEGORICAL, always=["sparse", "one-hot", "linear", "nll"])
def test_a_normalizer_of_zero_for_labels_whose_classes_weigh_nothing(name):
    step = class_weighted_step(name)
    assert_all_zero(step(LOGITS[:2], np.float32([1, 0, 0]), np.float32(0)))
    assert np.isnan(step(LOGITS[:2], np.float32([1, 0, 1]), np.float32(0))[0])
    assert_close(step(LOGITS[:2], np.float32([INF, 2, 4]), np.float32(6))[0], 0.740939)


def test_a_normalizer_of_zero_is_no_error_when_nothing_has_weight():
    assert jxent.sparse_cross_entropy(LOGITS, [1, 1, 2], class_weights=[1, 0, 0], normalizer=0) == 0


@each("name", LOSSES, always=["binary", "kl"])
def test_a_normalizer_of_zero_for_weights_of_zero(name):
    loss = LOSSES[name]
    step = jax.value_and_grad(
        lambda x, weights: loss.function(x, loss.labels, weights=weights, normalizer=weights.sum())
    )
    assert_all_zero(jax.jit(step)(loss.predictions, np.zeros(POSITIONS, np.float32)))


_PADDED = np.float32([[1, 2, 3], [1, 0, -INF]])
_EYE, _BIAS = np.eye(3, dtype=np.float32), np.float32([0, 0, -INF])
# Finite at the first position and infinite at the second. `t` is a teacher, or whatever else has a gradient.
INFINITE = {
    "kl": lambda x, t, **o: jxent.kl_divergence(x, target_logits=t, temperature=t[0, 1], **o),
    "linear_kl": lambda x, t, **o: jxent.linear_kl_divergence(
        x.clip(-9), _EYE, bias=_BIAS, target_hidden=t, target_kernel=_EYE * np.float32([1, 1, 200]), **o
    ),
    "sparse": lambda x, t, **o: jxent.sparse_cross_entropy(x, [0, 2], weights=t[:, 1], focal_gamma=2.0, **o),
    "rows": lambda x, t, **o: jxent.cross_entropy(x, jnp.abs(t), temperature=t[0, 1], **o),
    "linear": lambda x, t, **o: jxent.linear_cross_entropy(x.clip(-9), _EYE * t[0, 1], [0, 2], bias=_BIAS, **o),
    "nll": lambda x, t, **o: jxent.nll_loss(x - 4, jnp.abs(t), **o),
    "binary": lambda x, t, **o: jxent.binary_cross_entropy(x[:, 2], t[:, 1] / 4, **o),
}


@each("name", INFINITE, always=["kl", "linear_kl", "rows", "binary"])
def test_an_infinite_loss_that_is_masked_afterwards_has_no_gradient(name):
    def first(x, t):
        losses = INFINITE[name](x, t, reduction="none")
        return jnp.where(np.array([True, False]), losses, 0).sum(), losses

    step, teacher = jax.jit(jax.grad(first, (0, 1), has_aux=True)), np.float32([[1, 2, -3], [2, 1, 3]])
    grads, losses = jax.device_get(step(_PADDED, teacher))
    assert np.isfinite(losses[0]) and losses[1] == INF
    assert_all_zero([grad[1] for grad in grads])
    assert_close(grads, step(np.float32([[1, 2, 3], [1, 0, 0]]), teacher)[0])


def _training_step(name):
    """A step on finite input, with dropped positions, and the user's own logarithm of ``u`` after the loss."""
    loss = LOSSES["sparse" if name == "entropy" else name]

    def objective(x, u):
        if name == "entropy":
            return jxent.entropy(x, temperature=0.7).sum() + jnp.log(u)
        if name not in ("sparse", "rows", "linear"):
            return loss.function(x, loss.labels, where=WHERE, **loss.options) + jnp.log(u)
        value, aux = loss.function(x, loss.labels, where=WHERE, return_aux=True, **loss.options)
        return value + aux.entropy.sum() + jxent.Metrics.from_aux(aux).nll + jnp.log(u)

    def with_and_without_options(x, u):
        return objective(x, u) + loss.function(x, loss.labels)

    return functools.partial(jax.value_and_grad(with_and_without_options), loss.predictions)


@each("name", [*LOSSES, "entropy"], always=["sparse", "binary"])
def test_debug_nans_and_debug_infs_stop_only_at_the_users_own_mistake(name):
    # Without jit, JAX looks at the result of every operation inside the loss.
    with jax.disable_jit(), jax.debug_nans(True), jax.debug_infs(True):
        assert np.isfinite(_training_step(name)(np.float32(1))[0])
        with pytest.raises(FloatingPointError, match=r"invalid value \(nan\) encountered in log"):
            _training_step(name)(np.float32(-1))


def test_debug_infs_is_quiet_when_a_temperature_divides_the_lowest_float():
    logits = jnp.float32([0, 1, np.finfo("f").min])
    with jax.disable_jit(), jax.debug_infs(True):
        assert_close(jxent.sparse_cross_entropy(logits, 0, temperature=0.5), np.log1p(np.exp(2)))


@each("name", LOSSES, always=["sparse", "binary_log"])
def test_debug_infs_is_quiet_on_an_eager_call(name):
    loss = LOSSES[name]
    with jax.debug_nans(True), jax.debug_infs(True):
        assert np.isfinite(jax.value_and_grad(loss.function)(loss.predictions, loss.labels, where=WHERE)[0])


@each("name", [*LOSSES, "entropy"], always=["rows", "binary_log"])
def test_float_checks_report_only_the_users_own_mistake(name):
    checked = jit_unoptimised(checkify.checkify(_training_step(name), checkify.float_checks))
    assert checked(np.float32(1))[0].get() is None
    assert "nan generated by primitive: log" in checked(np.float32(-1))[0].get()


@pytest.mark.parametrize("function", [jxent.sparse_cross_entropy, jxent.nll_loss, jxent.log_loss])
def test_index_labels_may_keep_a_class_axis_of_size_one(function):
    x, labels = uniform(0, 2, 3, 4, 5, low=0.1, high=0.9), indices(1, 3, 2, 4, 5, ignored=0.2)
    expected = in_float64(functools.partial(getattr(reference, function.__name__), axis=1, reduction="none"), x, labels)
    for shaped in (labels, labels[:, None], labels[..., None]):
        assert_close(function(x, shaped, axis=1, reduction="none"), expected)
