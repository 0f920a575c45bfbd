import functools

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest

import jxent
from tests import reference
from tests.compare import Expected, assert_close, assert_matches, expect, in_float64
from tests.edge_cases import CASES, INF, NAN
from tests.reference import normal
from tests.tiers import crossed, each

CLASSES = 3, 507  # Short class axes are unrolled, and long ones are streamed or summed in blocks.
SIZES = pytest.mark.parametrize("classes", CLASSES)
BY_NAME = {case.name: case for case in CASES}


def losses_and_gradient(function, x):
    """The losses of each position, and the gradient of their sum."""

    def both(x):
        losses, pull = jax.vjp(function, x)
        return losses, pull(jnp.ones_like(losses))[0]

    return jax.device_get(jax.jit(both)(x))


def step_and_arguments(case):
    step = jax.value_and_grad(lambda x, y: case.function(x, y, **(case.options or {})))
    return step, (np.array(case.predictions, case.dtype), np.array(case.labels, case.label_dtype))


@pytest.mark.parametrize("name", [case.name for case in CASES if case.bad])
def test_known_errors(name):
    case = BY_NAME[name]
    step, arguments = step_and_arguments(case)
    with pytest.raises(ValueError, match=case.message):
        step(*arguments)
    if case.bad == "shape":
        with pytest.raises(ValueError, match=case.message):
            jax.jit(step)(*arguments)
    else:
        loss, grad = jax.jit(step)(*arguments)
        assert np.isnan(loss) and np.isnan(grad).all()


@crossed(name=[case.name for case in CASES if not case.bad], how=["eager", "jit"])
def test_known_values(name, how):
    case = BY_NAME[name]
    step, arguments = step_and_arguments(case)
    loss, grad = (jax.jit(step) if how == "jit" else step)(*arguments)
    grad = np.float32(grad)
    np.testing.assert_allclose(loss, case.loss, rtol=1e-5)
    assert not np.isnan(grad).any()
    if case.grad is not None:
        np.testing.assert_allclose(grad, case.grad, rtol=1e-5 if case.dtype == "float32" else 2**-8)


CONFIDENT = {
    "plain": (0, {}),
    "offset": (2**20, {"temperature": 0.7}),
    "capped": (0, {"softcap": 50.0, "class_weights": 0.3}),
}


@pytest.mark.parametrize("labels", ["indices", "one-hot"])
@crossed(variant=CONFIDENT, classes=CLASSES)
def test_confident_rows_keep_relative_accuracy(classes, labels, variant):
    one_hot, (offset, options) = labels == "one-hot", CONFIDENT[variant]
    logits = normal(0, 9, classes) + np.float32(offset)
    logits[:, 1] += np.linspace(10, 35, 9, dtype=np.float32)
    labels = np.ones(9, int)
    temperature, cap, weight = options.get("temperature", 1), options.get("softcap"), options.get("class_weights", 1)
    if "class_weights" in options:
        options = options | {"class_weights": np.full(classes, weight)}
    function = jxent.cross_entropy if one_hot else jxent.sparse_cross_entropy
    y = np.eye(classes, dtype=np.float32)[labels] if one_hot else labels
    losses, grads = losses_and_gradient(lambda x: function(x, y, reduction="none", **options), logits)
    for row, loss, grad in zip(logits.tolist(), losses, grads, strict=True):
        with mpmath.workdps(50):
            z = [(cap * mpmath.tanh(mpmath.mpf(x) / cap) if cap else mpmath.mpf(x)) / temperature for x in row]
            total = mpmath.fsum(mpmath.exp(score - z[1]) for score in z)
            slope = mpmath.sech(row[1] / cap) ** 2 if cap else 1
            expected = weight * mpmath.log(total), weight * (1 / total - 1) * slope / temperature
        np.testing.assert_allclose([loss, grad[1]], np.array(expected, float), rtol=1e-5)


@crossed(dtype=["float32", "bfloat16", "float16"], classes=CLASSES, labels=["indices", "one-hot"])
def test_every_stand_in_excludes_a_class(classes, dtype, labels):
    real, index = normal(0, 5, classes).astype(dtype), np.arange(5) % classes
    with np.errstate(over="ignore"):
        stand_ins = np.array([-INF, -1e9, -1e30, float(jnp.finfo(dtype).min)]).astype(dtype)
    padded = np.concatenate([real, np.tile(stand_ins, (5, 1))], 1)

    def loss(module, logits, temperature):
        function = module.cross_entropy if labels == "one-hot" else module.sparse_cross_entropy
        y = np.eye(logits.shape[1])[index] if labels == "one-hot" else index
        value, aux = function(logits, y, label_smoothing=0.2, softcap=3.0, temperature=temperature, return_aux=True)
        return value + aux.entropy.sum()

    ours, exact = (jax.value_and_grad(functools.partial(loss, module), (0, 1)) for module in (jxent, reference))
    value, (grad, along_temperature) = jax.device_get(jax.jit(ours)(padded, 0.5))
    expected_value, (expected_grad, expected_along_temperature) = expect(exact, real, 0.5)
    assert_close((value, along_temperature), (expected_value, expected_along_temperature))
    assert (grad[:, classes:] == 0).all()
    # Below the smallest normal float16, rounding is no longer relative.
    floor = expected_grad.floor + float(jnp.finfo(dtype).smallest_subnormal)
    assert_close(grad[:, :classes], Expected(expected_grad.value, floor), max(1e-5, float(jnp.finfo(dtype).eps)))


@crossed(classes=[*CLASSES, 123], temperature=[1.0, 0.01])
def test_stand_ins_and_dropped_rows_beside_an_index_label(classes, temperature):
    real, labels = normal(0, 5, classes, scale=temperature), np.array([0, 1, 2, 0, -100])
    padded = np.concatenate([real, np.tile(np.float32([-INF, -1e9, np.finfo("f").min]), (5, 1))], 1)
    padded[4, :3] = NAN, INF, -INF
    ours, exact = (
        functools.partial(module.sparse_cross_entropy, labels=labels, temperature=temperature, reduction="none")
        for module in (jxent, reference)
    )
    losses, grad = losses_and_gradient(ours, padded)
    assert_close((losses, grad[:, :classes]), expect(lambda x: (exact(x), jax.grad(lambda x: exact(x).sum())(x)), real))
    assert (grad[:, classes:] == 0).all()


@each("classes", CLASSES, always=[507])
def test_label_mass_on_an_excluded_class_is_infinite(classes):
    logits = normal(0, 3, classes)
    logits[:, 0] = -INF
    rows = np.eye(classes, dtype=np.float32)[[1, 1, 1]]
    rows[:, 0] = [1e-20, 0, -1e-4]  # The last is rounding noise.
    for loss in (jxent.cross_entropy, jxent.nll_loss):
        assert np.isposinf(loss(logits, rows, reduction="none")).tolist() == [True, False, False]
        assert np.isfinite(loss(logits, rows, where=[False, True, True]))
    assert jxent.sparse_cross_entropy(logits, [0, 1, 1], focal_gamma=2.0) == INF
    weights = np.arange(classes) > 0
    assert np.isfinite(jxent.sparse_cross_entropy(logits, [0, 1, 1], class_weights=weights))


def test_an_infinite_loss_stays_infinite_under_a_mixing_factor():
    assert jxent.sparse_cross_entropy([-INF, 0, 1], 0, label_smoothing=0.1) == INF
    assert (jxent.binary_cross_entropy([INF, INF, -INF], [0, 0.5, 0.5], reduction="none") == INF).all()


@crossed(classes=CLASSES, softcap=[5.0, None])
def test_nan_is_never_hidden(classes, softcap):
    logits = normal(0, 300, classes)
    logits[np.arange(3), np.arange(3)] = NAN
    labels = np.ones(300, int)
    functions = [
        lambda x: jxent.sparse_cross_entropy(x, labels, softcap=softcap, reduction="none"),
        lambda x: jxent.cross_entropy(x, np.eye(classes)[labels], softcap=softcap, reduction="none"),
    ]
    if softcap is None:
        functions += [
            jxent.entropy,
            lambda x: jxent.kl_divergence(x, target_logits=normal(1, 300, classes), reduction="none"),
            lambda x: jxent.kl_divergence(normal(1, 300, classes), target_logits=x, reduction="none"),
            lambda x: jxent.log_loss(jax.nn.sigmoid(x), np.eye(classes)[labels], reduction="none"),
        ]
    for function in functions:
        losses, grad = losses_and_gradient(function, logits)
        np.testing.assert_array_equal(np.isnan(losses), np.arange(300) < 3)
        np.testing.assert_array_equal(np.isnan(grad).any(1), np.arange(300) < 3)


def test_a_nan_probability_on_the_label_is_not_hidden():
    losses, grad = losses_and_gradient(
        lambda p: jxent.log_loss(p, [0, 0], reduction="none"), np.float32([[NAN, 0.5], [0.5, 0.5]])
    )
    assert np.isnan(losses).tolist() == np.isnan(grad[:, 0]).tolist() == [True, False]


@pytest.mark.parametrize("gamma", [0.0, 0.5, 2.0])
def test_focal_loss_of_a_certain_prediction_has_finite_gradients(gamma):
    for function, logits in [(jxent.sparse_cross_entropy, [[200.0, 0.0]]), (jxent.binary_cross_entropy, [-200.0])]:
        grads = jax.grad(lambda x, g, f=function: f(x, [0], focal_gamma=g), (0, 1))(jnp.array(logits, "float32"), gamma)
        assert all((grad == 0).all() for grad in grads)


@SIZES
def test_a_softcap_bounds_an_infinite_logit(classes):
    logits = np.where(np.eye(3, classes, dtype=bool), INF, 0)
    loss, aux = jxent.cross_entropy(logits, np.eye(classes)[[1, 2, 0]], softcap=30.0, return_aux=True)
    np.testing.assert_allclose(loss, 30, rtol=1e-6)
    assert aux.prediction.tolist() == [0, 1, 2]


@crossed(classes=CLASSES, softcap=[None, 30.0])
def test_a_small_entropy_keeps_its_digits_whatever_the_label(classes, softcap):
    logits = normal(0, 512, classes)
    logits[:, 0] += 22
    aux = jxent.sparse_cross_entropy(logits, np.arange(512) % 2, softcap=softcap, return_aux=True)[1]
    expected = in_float64(lambda x: reference.entropy(30 * jnp.tanh(x / 30) if softcap else x), logits)
    np.testing.assert_allclose(aux.entropy, expected, rtol=1e-5)


def test_label_noise_on_a_stand_in_adds_nothing():
    np.testing.assert_allclose(jxent.nll_loss([-1e9, -1.5, -0.25], [-1e-7, 1, 0]), 1.5)


def test_a_class_weight_of_zero_drops_nothing():
    inputs = {"logits": normal(0, 4, 3), "class_weights": np.float32([0, 1, 2])}
    options = {"labels": np.array([0, 0, 1, 2]), "label_smoothing": 0.3}
    assert_matches(
        lambda **x: jxent.sparse_cross_entropy(**x, **options),
        lambda **x: reference.cross_entropy(**x, **options),
        inputs,
    )


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_the_gradient_of_a_probability_saturates(dtype):
    probs = jnp.array([[1e-6 if dtype == "float16" else 1e-37, 1.0]], dtype)
    for loss in (lambda p: jxent.log_loss(p, [0]), lambda p: jxent.binary_log_loss(p[:, 0], [1])):
        assert jax.grad(lambda p, loss=loss: 1e3 * loss(p))(probs)[0, 0] == jnp.finfo(dtype).min


def test_probabilities_at_the_floor_have_no_gradient():
    value, grad = jax.value_and_grad(jxent.binary_log_loss)(np.float32([0, 1, 1e-40]), [1, 0, 1])
    np.testing.assert_allclose(value, 87.3365447505531, rtol=1e-6)
    assert (grad == 0).all()


def test_more_classes_than_float32_can_count():
    classes = 2**24 + 3
    logits = jnp.zeros(classes, jnp.bfloat16).at[-2].set(30)
    loss, aux = jxent.sparse_cross_entropy(logits, classes - 2, return_aux=True)
    np.testing.assert_allclose(loss, np.log1p((classes - 1) * np.exp(-30)), rtol=1e-5)
    assert aux.prediction == classes - 2


@pytest.mark.parametrize("classes", [5, 123, 507])
@pytest.mark.parametrize(("value", "dtype"), [(-1e9, "float32"), (1e6, "float32"), (-1e9, "bfloat16")])
def test_a_row_of_equal_huge_logits_that_is_scaled_in_the_same_jit(classes, value, dtype):
    loss = jax.jit(lambda x: jxent.sparse_cross_entropy(x / 0.7, np.zeros(3, int)))
    np.testing.assert_allclose(loss(jnp.full((3, classes), value, dtype)), np.log(classes), rtol=1e-6)


@pytest.mark.parametrize("loss", [jxent.sparse_cross_entropy, jxent.nll_loss], ids=["sparse", "nll"])
def test_a_nan_row_of_weight_zero_gives_its_weight_no_gradient(loss):
    logits = np.float32([[-1, -2], [NAN, NAN]])
    assert jax.grad(lambda weights: loss(logits, [0, 1], weights=weights))(np.float32([1, 0]))[1] == 0
