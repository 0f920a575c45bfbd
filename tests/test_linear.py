import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jxent
from tests import reference
from tests.compare import assert_close, assert_matches, expect, in_float64, lenient
from tests.reference import indices, normal, uniform
from tests.tiers import case, crossed

HIDDEN, KERNEL, LABELS = normal(0, 3, 41, 13), normal(1, 13, 507, scale=0.3), indices(2, 500, 3, 41, ignored=0.4)
BIAS = np.where(np.arange(507) < 500, normal(3, 507), -np.inf).astype(np.float32)
HEAD = {"hidden": HIDDEN, "kernel": KERNEL, "bias": BIAS}
OPTIONS = jax.tree.map(
    np.float32, {"label_smoothing": 0.1, "focal_gamma": 1.5, "z_loss": 0.01, "temperature": 1.7, "softcap": 4.0}
) | {"class_weights": uniform(4, 507), "weights": uniform(5, 3, 41)}


ROUTES = {"one chunk": {}, "chunks": {"chunk_size": 17}, "forward mode": {"chunk_size": 17, "forward_mode": True}}


@pytest.mark.parametrize(
    ("route", "reduction"),
    [case(route, reduction, always=route == "chunks") for route in ROUTES for reduction in ("none", "mean")],
)
def test_every_option_and_gradient(reduction, route):
    fixed = {"labels": LABELS, "reduction": reduction}
    ours = functools.partial(jxent.linear_cross_entropy, **fixed, **ROUTES[route])
    assert_matches(ours, functools.partial(reference.linear_cross_entropy, **fixed), HEAD | OPTIONS)


# With fewer positions than features, the head keeps the logits' gradient, and otherwise the kernel's.
@pytest.mark.parametrize(("positions", "features"), [(600, 601), (601, 601)])
def test_any_number_of_kept_positions_without_retracing(positions, features):
    head = normal(0, positions, features), normal(1, features, 31, scale=features**-0.5), normal(3, 31)
    # On this grid the logits are exact, in whatever order a CPU's matmul adds 601 products.
    head, labels = tuple(np.round(x * 2**8) / 2**8 for x in head), indices(2, 31, positions)

    def step(module):
        def loss(head, labels):
            return module.linear_cross_entropy(head[0], head[1], labels, bias=head[2], chunk_size=256)

        return lambda *arguments: jax.value_and_grad(loss)(*arguments)

    ours, exact = jax.jit(chex.assert_max_traces(step(jxent), n=1)), step(reference)
    chex.clear_trace_counter()
    for kept in (0, 1, 64, 65, 128, 129, 192, 193, 256, 257, 385, 513, positions):  # Around each quarter of a chunk.
        keep = np.random.default_rng(kept).permutation(positions) < kept
        masked, spoiled = np.where(keep, labels, -100), np.where(keep[:, None], head[0], np.nan)
        assert_close(ours((spoiled, *head[1:]), masked), expect(exact, head, masked))


@crossed(positions=[12, 13], name=["linear_cross_entropy", "linear_kl_divergence"])
def test_every_option_with_about_as_many_positions_as_features(positions, name):
    inputs = HEAD | {"hidden": HIDDEN[0, :positions], "weights": uniform(5, positions)}
    fixed = {"where": LABELS[1, :positions] >= 0, "chunk_size": 8}
    if name == "linear_cross_entropy":
        # With so few positions, the gradient for a higher temperature cancels to nearly 0 and is mostly rounding.
        inputs, fixed["labels"] = OPTIONS | inputs | {"temperature": np.float32(0.6)}, LABELS[0, :positions]
    else:
        inputs |= {"target_hidden": normal(6, positions, 7), "target_kernel": normal(7, 7, 507), "target_bias": BIAS}
    assert_matches(*(functools.partial(getattr(module, name), **fixed) for module in (jxent, reference)), inputs)


def test_aux_and_its_gradient():
    def objective(module, head):
        loss, aux = module.linear_cross_entropy(**head, labels=LABELS, chunk_size=32, return_aux=True, **OPTIONS)
        return loss + (aux.entropy * aux.nll + aux.log_z).mean(), aux

    ours, exact = (jax.grad(functools.partial(objective, module), has_aux=True) for module in (jxent, reference))
    assert_close(jax.jit(ours)(HEAD), expect(exact, HEAD))


def test_tied_head_under_eager_grad():
    def loss(module, embedding):
        return module.linear_cross_entropy(embedding[np.abs(LABELS)], embedding.T, LABELS)

    expected = expect(jax.grad(functools.partial(loss, reference)), KERNEL.T)
    assert_close(jax.grad(functools.partial(loss, jxent))(jnp.asarray(KERNEL.T)), expected)


@pytest.mark.parametrize(
    "dtypes",
    [
        case(("bfloat16",) * 2, always=True),
        case(("float16",) * 2, always=True),
        case(("bfloat16", "float32"), always=False),
    ],
)
def test_low_precision_is_as_good_as_full_logits(dtypes):
    # Many small chunks: a kernel gradient summed in its own dtype would stall.
    hidden, kernel = jnp.asarray(1 + normal(0, 2003, 13), dtypes[0]), jnp.asarray(KERNEL, dtypes[1])
    labels = indices(1, 3, 2003)

    def full(hidden, kernel):
        with lenient():
            return jxent.sparse_cross_entropy(hidden @ kernel, labels)

    def fused(hidden, kernel):
        return jxent.linear_cross_entropy(hidden, kernel, labels, chunk_size=4)

    exact = in_float64(jax.grad(reference.linear_cross_entropy, (0, 1)), hidden, kernel, labels)
    ours, peer = (jax.jit(jax.grad(f, (0, 1)))(hidden, kernel) for f in (fused, full))
    assert tuple(grad.dtype for grad in ours) == dtypes
    for a, b, e in zip(ours, peer, exact, strict=True):
        errors = [np.linalg.norm(np.float64(grad) - e) / np.linalg.norm(e) for grad in (a, b)]
        assert errors[0] <= max(1.1 * errors[1], 1e-6)


def test_the_minimum_of_a_float16_bias_excludes_its_class():
    def loss(floor):
        bias = np.float16(np.where(np.isinf(BIAS), floor, BIAS))
        return jxent.linear_cross_entropy(HIDDEN, KERNEL, LABELS, bias=bias, label_smoothing=0.1, softcap=5.0)

    assert_close(loss(np.finfo(np.float16).min), loss(-np.inf))


def test_grad_of_grad_raises_without_forward_mode():
    slope = jax.grad(lambda hidden: jxent.linear_cross_entropy(hidden, KERNEL, LABELS))
    with pytest.raises(ValueError, match="Reverse-mode differentiation"):
        jax.eval_shape(jax.grad(lambda hidden: jnp.square(slope(hidden)).sum()), HIDDEN)


def test_gradients_do_not_depend_on_what_was_differentiated_before():
    def loss(hidden, kernel):
        logits = hidden @ kernel
        return jxent.linear_cross_entropy(hidden, kernel, LABELS) + jxent.kl_divergence(logits, target_logits=-logits)

    def distilled(student, teacher):
        return jxent.kl_divergence(student, target_logits=teacher)

    for function, arguments in [(loss, (HIDDEN, KERNEL)), (distilled, (KERNEL, -KERNEL))]:
        first = jax.jit(jax.grad(jax.checkpoint(function), 0))(*arguments)
        jax.eval_shape(jax.grad(function, 1), *arguments)
        assert_close(jax.jit(jax.grad(functools.partial(function), 0))(*arguments), first)


def test_vmap_over_kernels():
    def losses(module, kernels):
        return jax.vmap(lambda kernel: module.linear_cross_entropy(HIDDEN, kernel, LABELS))(kernels)

    assert_matches(*(functools.partial(losses, m) for m in (jxent, reference)), {"kernels": normal(0, 2, 13, 507)})


def test_linear_kl_with_a_teacher_of_another_size():
    teacher = {"target_hidden": normal(6, 3, 41, 7), "target_kernel": normal(7, 7, 507), "target_bias": BIAS}
    inputs = HEAD | teacher | {"temperature": np.float32(2)}
    ours = functools.partial(jxent.linear_kl_divergence, chunk_size=17)
    assert_matches(ours, reference.linear_kl_divergence, inputs)


@pytest.mark.parametrize("z_loss", [0.0, 0.01])
def test_labels_far_above_and_far_below_the_other_logits(z_loss):
    # The plain head shifts by the label's logit, and must start a chunk again if that overflows.
    hidden, kernel, labels = normal(0, 23, 3), normal(1, 3, 11), indices(2, 11, 23)
    hidden[5:8] *= 3000  # So sure that the others' probability is 0 in float64 too.
    hidden[8:12] *= 100
    logits = hidden @ kernel
    labels[5:8], labels[8:12] = logits[5:8].argmax(1), logits[8:12].argmin(1)
    fixed = {"labels": labels, "z_loss": z_loss, "reduction": "none"}
    ours = functools.partial(jxent.linear_cross_entropy, chunk_size=4, **fixed)
    inputs = {"hidden": hidden, "kernel": kernel, "bias": normal(3, 11)}
    assert_matches(ours, functools.partial(reference.linear_cross_entropy, **fixed), inputs)
