"""What the compiled programs do: their matmuls, their memory, and how they lower for accelerators."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest

import jxent
from tests.losses import every_loss
from tests.reference import indices, normal

on_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="reads the CPU compiler's output")


def spec(*shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, dtype)


def compiled(function, *arguments):
    return jax.jit(function).lower(*arguments).compile()


def temporary_bytes(function, *arguments):
    return compiled(function, *arguments).memory_analysis().temp_size_in_bytes


@on_cpu
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", ["sparse", "options", "rows", "row options", "kl"])
def test_no_temporary_of_the_logits_size(name, dtype):
    classes = 5003 if "options" in name or dtype == "float32" else 50257  # The larger is summed in blocks.
    options = {"label_smoothing": 0.1, "z_loss": 1e-4, "softcap": 30.0, "temperature": 2.0, "return_aux": True}
    options["class_weights"] = jnp.arange(classes)
    function = {
        "sparse": jxent.sparse_cross_entropy,
        "options": functools.partial(jxent.sparse_cross_entropy, **options),
        "rows": jxent.cross_entropy,
        "row options": functools.partial(jxent.cross_entropy, **options),
        "kl": lambda x, t: jxent.kl_divergence(x, target_logits=t, temperature=2.0),
    }[name]
    logits = spec(7, 73, classes, dtype=dtype)
    labels = spec(7, 73, dtype="int32") if name in ("sparse", "options") else logits
    for step in (function, jax.value_and_grad(function, has_aux="options" in name)):
        assert temporary_bytes(step, logits, labels) < logits.size / 2  # Even a mask would take a byte each.


def test_only_the_inputs_are_saved_for_the_backward_pass():
    logits = jnp.asarray(normal(0, 5, 123))
    _, pull = jax.vjp(lambda x: jxent.sparse_cross_entropy(x, indices(1, 123, 5), label_smoothing=0.1), logits)
    (saved,) = (x for x in jax.tree.leaves(pull) if x.size >= logits.size)
    assert (saved == logits).all()


@on_cpu
def test_unused_aux_costs_nothing():
    def flops(return_aux):
        def loss(*arguments):
            result = jxent.linear_cross_entropy(*arguments, return_aux=return_aux)
            return result[0] if return_aux else result

        text = compiled(jax.grad(loss), spec(64, 8), spec(8, 507), spec(64, dtype="int32")).as_text()
        return text.count(" exponential("), text.count(" reduce(")

    assert flops(True) == flops(False)


def head_loss(hidden, kernel, labels, **options):
    return jxent.linear_cross_entropy(hidden, kernel, labels, chunk_size=64, **options)


def distilled(hidden, kernel, labels):
    target_hidden, target_kernel = (jax.lax.stop_gradient(2 * x) for x in (hidden, kernel))
    return jxent.linear_kl_divergence(
        hidden, kernel, target_hidden=target_hidden, target_kernel=target_kernel, chunk_size=64
    )


@on_cpu
@pytest.mark.parametrize(
    ("function", "matmuls"),
    [
        (head_loss, 1),
        (jax.value_and_grad(head_loss), 2),
        (jax.value_and_grad(head_loss, (0, 1)), 3),
        (
            jax.value_and_grad(
                functools.partial(head_loss, return_aux=True, class_weights=jnp.ones(507)), (0, 1), has_aux=True
            ),
            3,
        ),
        (jax.value_and_grad(lambda *x: jnp.square(head_loss(*x, reduction="none")).sum(), (0, 1)), 4),
        (jax.value_and_grad(lambda *x: head_loss(*x, return_aux=True)[1].entropy.sum(), (0, 1)), 4),
        (jax.value_and_grad(distilled, (0, 1)), 4),
    ],
    ids=["loss", "frozen", "both", "aux", "none", "aux differentiated", "kl"],
)
def test_matmul_count(function, matmuls):
    text = compiled(function, spec(300, 32), spec(32, 507), spec(300, dtype="int32")).as_text()
    assert text.count(" dot(") == matmuls


def test_dropped_positions_are_not_computed(monkeypatch):
    chunks, logits = [], jxent._projection.Projection.logits

    def counted(self, head):
        jax.debug.callback(lambda hidden: chunks.append(len(hidden)), head.hidden)
        return logits(self, head)

    monkeypatch.setattr(jxent._projection.Projection, "logits", counted)
    labels = indices(0, 11, 1000, ignored=0.9)
    jxent.linear_cross_entropy(normal(0, 1000, 2), normal(1, 2, 11), labels, chunk_size=19).block_until_ready()
    jax.effects_barrier()
    assert (labels >= 0).sum() <= sum(chunks) < (labels >= 0).sum() + 19


@on_cpu
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize(("tokens", "factor"), [(8192, 8), (81920, 30)])
def test_head_memory_is_a_fraction_of_the_logits(reduction, tokens, factor):
    def loss(*arguments):
        return jnp.square(jxent.linear_cross_entropy(*arguments, reduction=reduction)).sum()

    used = temporary_bytes(jax.grad(loss, (0, 1)), spec(tokens, 768), spec(768, 50257), spec(tokens, dtype="int32"))
    assert used * factor < 2 * 4 * tokens * 50257  # Plain autodiff holds the logits and their gradient.


def test_more_than_two_to_the_31_logits():
    tokens, classes = 2**16 + 1, 2**15 + 3
    labels = jnp.full(tokens, -100).at[-1].set(classes - 1)
    kernel = jnp.zeros((1, classes), "float32").at[0, -1].set(10)
    losses = jxent.linear_cross_entropy(jnp.ones((tokens, 1), "float32"), kernel, labels, reduction="none")
    assert abs(losses[-1] - jnp.log1p((classes - 1) * jnp.exp(jnp.float32(-10)))) < 1e-5 and (losses[:-1] == 0).all()


def lowered(function, platform, *arguments):
    return jax.export.export(jax.jit(function), platforms=[platform])(*arguments).mlir_module()


@every_loss
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_lowers_for_accelerators_without_cpu_tricks(loss, platform):
    text = lowered(jax.value_and_grad(loss.function), platform, loss.predictions, loss.labels)
    assert "inlineable" not in text and "custom_call" not in text
    assert text.count("stablehlo.reduce(") == text.count(" applies stablehlo."), "a reduction with its own combiner"


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_accelerator_matmuls_are_bfloat16_in_large_chunks(platform):
    arguments = spec(32768, 2560, dtype="bfloat16"), spec(2560, 128256, dtype="bfloat16"), spec(32768, dtype="int32")
    text = lowered(jax.value_and_grad(jxent.linear_cross_entropy, (0, 1)), platform, *arguments)
    matmuls = re.findall(r"dot_general.*: \(tensor<(\w+)>, tensor<(\w+)>\) -> tensor<(\w+)>", text)
    assert len(matmuls) == 6  # Three for whole chunks, three for the remainder.
    assert all(a.endswith("bf16") and b.endswith("bf16") and out.endswith("xf32") for a, b, out in matmuls)
    assert "4096x128256xf32" in {out for *_, out in matmuls} and "inlineable" not in text
    assert "exponential" in lowered(jax.grad(lambda x: jxent.entropy(x).sum()), platform, arguments[0])
