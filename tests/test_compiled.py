"""What the compiled programs do: their matmuls, their memory, and how they lower for accelerators."""

import functools
import math
import re

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import pytest

import jxent
from tests.compare import assert_close
from tests.reference import indices, normal, uniform
from tests.tiers import crossed

on_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="reads the CPU compiler's output")


def spec(*shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, dtype)


def compiled(function, *arguments):
    return jax.jit(function).lower(*arguments).compile()


def temporary_bytes(function, *arguments):
    return compiled(function, *arguments).memory_analysis().temp_size_in_bytes


def with_options(function):
    def loss(logits, labels):
        options = {"label_smoothing": 0.1, "z_loss": 1e-4, "softcap": 30.0, "temperature": 2.0}
        return function(logits, labels, class_weights=uniform(0, logits.shape[-1]), return_aux=True, **options)

    return loss


def mapped(function):
    return lambda logits, labels: jax.vmap(function)(logits, labels).sum()


# Each loss, and whether it takes class indices.
UNFUSED = {
    "sparse": (jxent.sparse_cross_entropy, True),
    "rows": (jxent.cross_entropy, False),
    "options": (with_options(jxent.sparse_cross_entropy), True),
    "row options": (with_options(jxent.cross_entropy), False),
    "vmap": (mapped(jxent.sparse_cross_entropy), True),
    "kl": (lambda x, t: jxent.kl_divergence(x, target_logits=t, temperature=2.0), False),
    "binary": (jxent.binary_cross_entropy, False),
    "vmap rows": (mapped(jxent.cross_entropy), False),
    "entropy": (lambda x, _: jxent.entropy(x).sum(), False),
    "binary options": (functools.partial(jxent.binary_cross_entropy, label_smoothing=0.1, pos_weight=3.0), False),
}


@on_cpu
@crossed(name=UNFUSED, dtype=["bfloat16", "float32"])
def test_no_temporary_of_the_logits_size(name, dtype):
    # About 60 million logits, beside which the few MiB that blocks take are small. Nothing is run.
    shape = (7, 1733, 5003) if "options" in name or dtype == "float32" else (7, 173, 50257)
    function, takes_indices = UNFUSED[name]
    logits = spec(*shape, dtype=dtype)
    labels = spec(*shape[:-1], dtype="int32") if takes_indices else logits
    for step in (function, jax.value_and_grad(function, has_aux=name in ("options", "row options"))):
        assert temporary_bytes(step, logits, labels) < logits.size / 2  # Even a mask would take a byte each.


@on_cpu
def test_binary_focal_loss_holds_at_most_four_arrays():
    # XLA's CPU back end may write out each exponential that the gradient uses more than once.
    logits, loss = spec(1733, 5003), functools.partial(jxent.binary_cross_entropy, focal_gamma=2.0)
    assert temporary_bytes(jax.value_and_grad(loss), logits, logits) < 4.1 * 4 * logits.size


def test_only_the_inputs_are_saved_for_the_backward_pass():
    logits = jnp.asarray(normal(0, 5, 123))
    _, pull = jax.vjp(lambda x: jxent.sparse_cross_entropy(x, indices(1, 123, 5), label_smoothing=0.1), logits)
    (saved,) = (x for x in jax.tree.leaves(pull) if x.size >= logits.size)
    assert (saved == logits).all()


@on_cpu
def test_unused_aux_costs_nothing():
    def cost(return_aux):
        def loss(*arguments):
            # With smoothing, both calls measure whole rows. Without it, a call with no Aux has a shorter way.
            result = jxent.linear_cross_entropy(*arguments, label_smoothing=0.1, return_aux=return_aux)
            return result[0] if return_aux else result

        analysis = compiled(jax.grad(loss), spec(64, 8), spec(8, 507), spec(64, dtype="int32")).cost_analysis()
        return analysis["flops"], analysis["transcendentals"]

    assert cost(True) == cost(False)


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


def run_and_record_matmuls(jaxpr, arguments, record):
    """Evaluate a jaxpr, and give ``record`` the number of multiplications of each matmul whenever it is executed."""

    def run(inner, *arguments):
        return run_and_record_matmuls(inner, arguments, record)

    constants, jaxpr = getattr(jaxpr, "consts", ()), getattr(jaxpr, "jaxpr", jaxpr)
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))

    def read(variable):
        return variable.val if isinstance(variable, jax.extend.core.Literal) else values[variable]

    for equation in jaxpr.eqns:
        inputs, name, parameters = list(map(read, equation.invars)), equation.primitive.name, equation.params
        if name == "while":
            first, second = parameters["cond_nconsts"], parameters["cond_nconsts"] + parameters["body_nconsts"]
            test = functools.partial(run, parameters["cond_jaxpr"], *inputs[:first])
            body = functools.partial(run, parameters["body_jaxpr"], *inputs[first:second])
            outputs = jax.lax.while_loop(lambda c, f=test: f(*c)[0], lambda c, f=body: f(*c), inputs[second:])
        elif name == "cond" and not parameters.get("branches_platforms"):
            outputs = jax.lax.switch(
                inputs[0], [functools.partial(run, b) for b in parameters["branches"]], *inputs[1:]
            )
        elif name == "cond":
            platforms = parameters["branches_platforms"]
            here = next(i for i, names in enumerate(platforms) if names is None or jax.default_backend() in names)
            outputs = run(parameters["branches"][here], *inputs[1:])
        elif name != "scan" and (inner := parameters.get("jaxpr", parameters.get("call_jaxpr"))) and name != "reduce":
            outputs = run(inner, *inputs)
        else:
            outputs = equation.primitive.bind(*inputs, **parameters)
            outputs = outputs if equation.primitive.multiple_results else [outputs]
        if name == "dot_general":
            (summed, _), _ = parameters["dimension_numbers"]
            size = outputs[0].size * math.prod(inputs[0].shape[axis] for axis in summed)
            jax.debug.callback(functools.partial(record, size))
        values.update(zip(equation.outvars, outputs, strict=True))
    return list(map(read, jaxpr.outvars))


@pytest.mark.parametrize(("chunk_size", "step"), [(19, 19), (256, 64)])  # A large chunk ends in quarters.
def test_dropped_positions_are_not_computed(chunk_size, step):
    hidden, kernel, sizes = normal(0, 1000, 2), normal(1, 2, 11), []
    step_of = jax.value_and_grad(functools.partial(jxent.linear_cross_entropy, chunk_size=chunk_size), (0, 1))
    jaxpr = jax.make_jaxpr(step_of)(hidden, kernel, indices(0, 11, 1000))
    counted = jax.jit(lambda *arguments: run_and_record_matmuls(jaxpr, arguments, sizes.append))
    for ignored in (1.0, 0.9, 0.7):
        labels = indices(0, 11, 1000, ignored=ignored)
        sizes.clear()
        jax.block_until_ready(counted(hidden, kernel, labels))
        jax.effects_barrier()
        kept, computed = (labels >= 0).sum(), sum(sizes) / (3 * kernel.size)
        assert kept <= computed < kept + step


@on_cpu
@crossed(reduction=["mean", "none"], tokens=[8192, 81920])
def test_head_memory_is_a_fraction_of_the_logits(reduction, tokens):
    factor = {8192: 8, 81920: 30}[tokens]

    def loss(*arguments):
        return jnp.square(jxent.linear_cross_entropy(*arguments, reduction=reduction)).sum()

    used = temporary_bytes(jax.grad(loss, (0, 1)), spec(tokens, 768), spec(768, 50257), spec(tokens, dtype="int32"))
    assert used * factor < 2 * 4 * tokens * 50257  # Plain autodiff holds the logits and their gradient.


@on_cpu
def test_a_narrow_head_does_not_copy_its_hidden_states():
    hidden, kernel = spec(10**6, 256, dtype="bfloat16"), spec(256, 5, dtype="bfloat16")
    assert temporary_bytes(jxent.linear_cross_entropy, hidden, kernel, spec(10**6, dtype="int32")) < hidden.size / 2


def test_more_than_two_to_the_31_logits():
    tokens, classes = 2**16 + 1, 2**15 + 3
    labels, kernel, expected = np.full(tokens, -100), np.zeros((1, classes), np.float32), np.zeros(tokens)
    labels[-1], kernel[0, -1], expected[-1] = classes - 1, 10, np.log1p((classes - 1) * np.exp(-10))
    assert_close(
        jxent.linear_cross_entropy(np.ones((tokens, 1), np.float32), kernel, labels, reduction="none"), expected
    )


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_accelerator_matmuls_are_bfloat16_in_large_chunks(platform):
    arguments = spec(32768, 2560, dtype="bfloat16"), spec(2560, 128256, dtype="bfloat16"), spec(32768, dtype="int32")
    step = jax.jit(jax.value_and_grad(jxent.linear_cross_entropy, (0, 1)))
    text = jax.export.export(step, platforms=[platform])(*arguments).mlir_module()
    matmuls = re.findall(r"dot_general.*: \(tensor<(\w+)>, tensor<(\w+)>\) -> tensor<(\w+)>", text)
    assert len(matmuls) == 6  # Three for whole chunks, three for the remainder.
    assert all(a.endswith("bf16") and b.endswith("bf16") and out.endswith("xf32") for a, b, out in matmuls)
    assert "2048x128256xf32" in {out for *_, out in matmuls}
