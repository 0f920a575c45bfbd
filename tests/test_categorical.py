import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.test_util import check_grads

import jxent
from tests import reference
from tests.compare import assert_close, assert_matches, expect, in_float64, weighted_sum
from tests.reference import indices, normal, uniform
from tests.tiers import crossed, each

OPTIONS = {"label_smoothing": 0.1, "z_loss": 0.01, "temperature": 1.7, "softcap": 4.0}
seeded = settings(derandomize=True, deadline=None, max_examples=12, database=None)


@st.composite
def problems(draw):
    positions = tuple(draw(st.lists(st.integers(1, 5), max_size=3)))
    axis, classes = draw(st.integers(0, len(positions))), draw(st.sampled_from([2, 7, 21, 22, 131]))
    shape = (*positions[:axis], classes, *positions[axis:])
    available = OPTIONS | {"class_weights": uniform(1, classes), "weights": uniform(2, *positions)}
    names = draw(st.sets(st.sampled_from(sorted(available))))
    inputs = {"logits": normal(0, *shape, scale=2)} | {name: np.float32(available[name]) for name in names}
    return inputs, positions, {"axis": axis, "reduction": draw(st.sampled_from(["sum", "none"]))}


@pytest.mark.exhaustive
@seeded
@given(problems(), st.booleans())
def test_sparse_matches_the_definition(problem, focal):
    inputs, positions, fixed = problem
    labels = indices(3, inputs["logits"].shape[fixed["axis"]], *positions, ignored=0.2)
    inputs |= {"focal_gamma": np.float32(1.5)} if focal else {}
    functions = (jxent.sparse_cross_entropy, reference.cross_entropy)
    assert_matches(*(functools.partial(f, labels=labels, **fixed) for f in functions), inputs)


@pytest.mark.exhaustive
@seeded
@given(problems())
def test_rows_match_the_definition(problem):
    inputs, _, fixed = problem
    inputs["labels"] = uniform(3, *inputs["logits"].shape)
    assert_matches(*(functools.partial(f, **fixed) for f in (jxent.cross_entropy, reference.cross_entropy)), inputs)


@crossed(option=[*OPTIONS, "class_weights"], labels=["indices", "rows"])
def test_each_option_alone_with_the_classes_first(option, labels):
    value = np.float32(OPTIONS.get(option, uniform(1, 23)))
    inputs, fixed = {"logits": normal(0, 23, 2, 3, scale=2), option: value}, {"axis": 0, "reduction": "sum"}
    if labels == "rows":
        ours, inputs["labels"] = jxent.cross_entropy, uniform(2, 23, 2, 3)
    else:
        ours, fixed["labels"] = jxent.sparse_cross_entropy, indices(2, 23, 2, 3, ignored=0.2)
    assert_matches(*(functools.partial(f, **fixed) for f in (ours, reference.cross_entropy)), inputs)


@each("classes", [5, 123], always=[123])
def test_one_hot_rows_equal_their_indices(classes):
    labels = indices(1, classes, 3, 7, ignored=0.3)
    inputs = {"logits": normal(0, 3, 7, classes), "class_weights": uniform(2, classes), "weights": uniform(3, 3, 7)}
    inputs |= jax.tree.map(np.float32, OPTIONS)
    inputs["logits"] += labels[..., None] == np.arange(classes)  # At chance, smoothing's derivative would be about 0.

    def step(function, labels):
        return jax.value_and_grad(lambda x: function(labels=labels, return_aux=True, **x), has_aux=True)

    expected = expect(step(reference.cross_entropy, labels), inputs)
    assert_close(jax.jit(step(jxent.sparse_cross_entropy, labels))(inputs), expected)
    assert_close(jax.jit(step(jxent.cross_entropy, labels[..., None] == np.arange(classes)))(inputs), expected)


@pytest.mark.parametrize("rows", [False, True])
def test_a_vocabulary_that_is_summed_in_blocks(rows):
    classes = 2**15 + 2051
    labels = uniform(4, 3, classes, low=0, high=1e-4) if rows else np.array([0, 2**15, classes - 1])
    inputs = {"logits": normal(0, 3, classes, scale=2), "class_weights": uniform(2, classes)}
    functions = jxent.cross_entropy if rows else jxent.sparse_cross_entropy, reference.cross_entropy
    assert_matches(*(functools.partial(f, labels=labels, **OPTIONS) for f in functions), inputs)
    aux = functions[0](inputs["logits"], labels, return_aux=True)[1]
    np.testing.assert_array_equal(aux.prediction, inputs["logits"].argmax(1))


def test_a_contest_of_two_keeps_its_digits_at_every_margin():
    margins = np.float32(np.concatenate([np.linspace(0, 4, 100_001), np.linspace(4, 87, 10_000)]))
    exact = np.log1p(np.exp(-np.float64(margins)))
    losses = jxent.binary_cross_entropy(margins, np.ones_like(margins), reduction="none")
    np.testing.assert_allclose(losses, exact, rtol=3 * np.finfo(np.float32).eps)


def test_many_long_rows_with_one_class_left_lose_exactly_nothing():
    logits, labels = np.full((507, 123), -np.inf, np.float32), indices(0, 123, 507)
    logits[::2], logits[np.arange(507), labels] = -1e9, 3
    assert not jxent.sparse_cross_entropy(logits, labels, reduction="none").any()


def test_agrees_with_optax():
    logits, labels, rows = normal(0, 507, 123), indices(1, 123, 507), uniform(2, 507, 123, low=0, high=0.02)
    for ours, theirs, y in [
        (jxent.sparse_cross_entropy, optax.softmax_cross_entropy_with_integer_labels, labels),
        (jxent.cross_entropy, optax.softmax_cross_entropy, rows),
        (jxent.binary_cross_entropy, optax.sigmoid_binary_cross_entropy, rows),
    ]:
        expected = expect(jax.value_and_grad(lambda x, y, f=theirs: f(x, y).mean()), logits, y)
        assert_close(jax.jit(jax.value_and_grad(ours))(logits, y), expected)


@each("one_hot", [False, True], always=[False])
def test_derivatives_to_second_order_for_every_input(one_hot):
    def loss(logits, rows, class_weights, weights, options):
        function = jxent.cross_entropy if one_hot else functools.partial(jxent.sparse_cross_entropy, focal_gamma=2.0)
        labels = rows if one_hot else indices(1, 4, 3)
        value, aux = function(logits, labels, class_weights=class_weights, weights=weights, return_aux=True, **options)
        return value + (aux.entropy + 2 * aux.log_z + 3 * aux.nll).sum()

    with jax.enable_x64():
        inputs = (normal(0, 3, 4), uniform(2, 3, 4), uniform(3, 4), uniform(4, 3), OPTIONS)
        check_grads(jax.jit(loss), jax.tree.map(jnp.float64, inputs), order=2, modes=["rev"])


@pytest.mark.parametrize(("classes", "axis"), [(5, 1), (123, 2), (123, 0)])
def test_aux(classes, axis):
    logits, labels = normal(0, 6, 5, classes).round(), indices(1, classes, 6, 5, ignored=0.3)  # Rounded, for ties.
    options = {"weights": uniform(2, 6, 5), "class_weights": uniform(3, classes), "label_smoothing": 0.1}

    def fields(module, x):
        _, aux = module.sparse_cross_entropy(x, labels, axis=axis, temperature=2.0, return_aux=True, **options)
        return weighted_sum(jnp.stack([aux.nll, aux.log_z, aux.entropy])), aux

    x = np.moveaxis(logits, -1, axis)
    ours, exact = (jax.grad(functools.partial(fields, module), has_aux=True) for module in (jxent, reference))
    grad, aux = jax.jit(ours)(x)
    assert_close((grad, aux), expect(exact, x))
    np.testing.assert_array_equal(aux.prediction, np.where(labels >= 0, logits.argmax(-1), -1))
    np.testing.assert_array_equal(aux.correct, logits.argmax(-1) == labels)
    assert aux.prediction.dtype == np.int32  # With x64 too.


def test_a_row_is_correct_on_any_of_its_largest_values():
    rows = [[0.4, 0.4, 0.2], [0.5, 0.4, 0.1], [0, 0, 0]]
    _, aux = jxent.cross_entropy([[0, 1, 0]] * 3, rows, return_aux=True)
    assert aux.correct.tolist() == [True, False, False]


def test_metrics_of_unequal_batches_add_up():
    logits, labels, weights = normal(0, 11, 4), indices(1, 4, 11, ignored=0.2), uniform(2, 11)

    @jax.jit
    def add(total, logits, labels, weights):
        _, aux = jxent.sparse_cross_entropy(
            logits, labels, weights=weights, class_weights=[1, 2, 3, 4], return_aux=True
        )
        return total + jxent.Metrics.from_aux(aux)

    total = jxent.Metrics.zero()
    assert (total.nll, total.accuracy, total.perplexity) == (0, 0, 1)
    for part in (slice(3), slice(3, None)):
        total = add(total, logits[part], labels[part], weights[part])
    nll = in_float64(functools.partial(reference.cross_entropy, weights=weights), logits, labels)
    weight = weights[labels >= 0].sum()
    assert_close(
        (total.nll, total.bits, total.perplexity, total.accuracy, total.total_weight),
        (nll, nll / np.log(2), np.exp(nll), weights[logits.argmax(1) == labels].sum() / weight, weight),
    )


def test_a_large_mean_counts_its_positions():
    logits, labels = normal(0, 2**17 + 1, 2), indices(1, 2, 2**17 + 1, ignored=0.4)
    assert_close(jxent.sparse_cross_entropy(logits, labels), in_float64(reference.cross_entropy, logits, labels))


class TestVariants(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True, with_device=True, without_device=True)
    def test_worked_example(self):
        logits = np.float32([[2, 3, 4]])
        for function, labels in [(jxent.sparse_cross_entropy, [1]), (jxent.cross_entropy, [[0, 1, 0]])]:
            np.testing.assert_allclose(self.variant(function)(logits, np.array(labels)), 1.4076059644, rtol=1e-6)


def test_schedules_and_masks_do_not_retrace():
    @jax.jit
    @chex.assert_max_traces(n=1)
    def loss(labels, options):
        return jxent.sparse_cross_entropy(normal(0, 4, 3), labels, **options)

    def exact(logits, labels, options):
        return reference.cross_entropy(logits, labels, **options)

    for seed, value in enumerate([0.0, 0.1, 1.0]):
        options = {"label_smoothing": value, "z_loss": value, "temperature": 1 + value}
        labels = indices(seed, 3, 4, ignored=0.3)
        assert_close(loss(labels, options), in_float64(exact, normal(0, 4, 3), labels, options))
