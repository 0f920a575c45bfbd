import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest

import jxent
from tests import reference
from tests.edge_cases import CASES, INF, NAN
from tests.reference import assert_close, assert_matches, normal

SIZES = pytest.mark.parametrize("classes", [3, 507])  # Short and long class axes are reduced differently.


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
@pytest.mark.parametrize("traced", [False, True], ids=["eager", "jit"])
def test_known_values(case, traced):
    function = jax.value_and_grad(lambda x, y: case.function(x, y, **(case.options or {})))
    function = jax.jit(function) if traced else function
    arguments = jnp.array(case.predictions, case.dtype), jnp.array(case.labels, case.label_dtype)
    if case.bad == "shape" or (case.bad and not traced):
        with pytest.raises(ValueError):
            function(*arguments)
        return
    loss, grad = function(*arguments)
    if case.bad:
        assert jnp.isnan(loss) and jnp.isnan(grad).all()
        return
    np.testing.assert_allclose(loss, case.loss, rtol=1e-5)
    assert not jnp.isnan(grad).any()
    if case.grad is not None:
        np.testing.assert_allclose(grad.astype("float32"), case.grad, rtol=1e-5 if case.dtype == "float32" else 2**-8)


@SIZES
@pytest.mark.parametrize("one_hot", [False, True])
@pytest.mark.parametrize(
    ("offset", "options"), [(0, {}), (2**20, {"temperature": 0.7}), (0, {"softcap": 50.0, "class_weights": 0.3})]
)
def test_confident_rows_keep_relative_accuracy(classes, one_hot, offset, options):
    logits = normal(0, 9, classes) + np.float32(offset)
    logits[:, 1] += np.linspace(10, 35, 9, dtype=np.float32)
    labels = np.ones(9, int)
    temperature, cap, weight = options.get("temperature", 1), options.get("softcap"), options.get("class_weights", 1)
    if "class_weights" in options:
        options = options | {"class_weights": np.full(classes, weight)}
    function = jxent.cross_entropy if one_hot else jxent.sparse_cross_entropy
    losses, pull = jax.vjp(
        lambda x: function(x, np.eye(classes)[labels] if one_hot else labels, reduction="none", **options), logits
    )
    for row, loss, grad in zip(logits.tolist(), losses, pull(jnp.ones_like(losses))[0], strict=True):
        with mpmath.workdps(50):
            z = [(cap * mpmath.tanh(mpmath.mpf(x) / cap) if cap else mpmath.mpf(x)) / temperature for x in row]
            total = mpmath.fsum(mpmath.exp(score - z[1]) for score in z)
            slope = mpmath.sech(row[1] / cap) ** 2 if cap else 1
            expected = weight * mpmath.log(total), weight * (1 / total - 1) * slope / temperature
        np.testing.assert_allclose([loss, grad[1]], np.array(expected, float), rtol=1e-5)


@SIZES
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("one_hot", [False, True])
def test_every_stand_in_excludes_a_class(classes, dtype, one_hot):
    real, labels = jnp.asarray(normal(0, 5, classes), dtype), np.arange(5) % classes
    stand_ins = jnp.array([-INF, -1e9, -1e30, float(jnp.finfo(dtype).min)]).astype(dtype)
    padded = jnp.concatenate([real, jnp.tile(stand_ins, (5, 1))], 1)

    def loss(logits, temperature):
        function = jxent.cross_entropy if one_hot else jxent.sparse_cross_entropy
        y = np.eye(logits.shape[1])[labels] if one_hot else labels
        value, aux = function(logits, y, label_smoothing=0.2, softcap=3.0, temperature=temperature, return_aux=True)
        return value + aux.entropy.sum()

    step = jax.jit(jax.value_and_grad(loss, (0, 1)))
    value, (grad, along_temperature) = step(real, 0.5)
    expected = value, (jnp.pad(grad, ((0, 0), (0, 4))), along_temperature)
    assert_close(step(padded, 0.5), expected, 1e-5 if dtype == "float32" else float(jnp.finfo(dtype).eps))


@SIZES
def test_label_mass_on_an_excluded_class_is_infinite(classes):
    logits = normal(0, 3, classes)
    logits[:, 0] = -INF
    rows = np.eye(classes, dtype=np.float32)[[1, 1, 1]]
    rows[:, 0] = [1e-20, 0, -1e-4]  # The last is rounding noise.
    for loss in (jxent.cross_entropy, jxent.nll_loss):
        assert jnp.isposinf(loss(logits, rows, reduction="none")).tolist() == [True, False, False]
        assert jnp.isfinite(loss(logits[1:], rows[1:]))
    assert jxent.sparse_cross_entropy(logits, [0, 1, 1], focal_gamma=2.0) == INF
    weights = np.arange(classes) > 0
    assert jnp.isfinite(jxent.sparse_cross_entropy(logits, [0, 1, 1], class_weights=weights))


def test_an_infinite_loss_stays_infinite_under_a_mixing_factor():
    assert jxent.sparse_cross_entropy([-INF, 0, 1], 0, label_smoothing=0.1) == INF
    assert (jxent.binary_cross_entropy([INF, INF, -INF], [0, 0.5, 0.5], reduction="none") == INF).all()


@SIZES
@pytest.mark.parametrize("softcap", [None, 5.0])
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
            lambda x: jxent.log_loss(jax.nn.sigmoid(x), labels, reduction="none"),
        ]
    for function in functions:
        losses, pull = jax.vjp(function, logits)
        np.testing.assert_array_equal(jnp.isnan(losses), np.arange(300) < 3)
        np.testing.assert_array_equal(jnp.isnan(pull(jnp.ones_like(losses))[0]).any(1), np.arange(300) < 3)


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


@SIZES
@pytest.mark.parametrize("softcap", [None, 30.0])
def test_a_small_entropy_keeps_its_digits_whatever_the_label(classes, softcap):
    logits = normal(0, 512, classes)
    logits[:, 0] += 22
    aux = jxent.sparse_cross_entropy(logits, np.arange(512) % 2, softcap=softcap, return_aux=True)[1]
    expected = reference.in_float64(lambda x: reference.entropy(30 * jnp.tanh(x / 30) if softcap else x), logits)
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
