"""Every loss on four devices. ``make test`` runs this folder with four simulated CPU devices."""

import functools
import re

import jax
import numpy as np
import pytest
from jax.experimental import checkify
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jxent
from tests import test_docs
from tests.losses import LOSSES, every_loss
from tests.reference import assert_close, indices, normal, uniform

pytestmark = pytest.mark.skipif(jax.device_count() < 4, reason="needs JAX_NUM_CPU_DEVICES=4")

BOTH = ("data", "model")
# The mesh axes of the batch, the sequence, the kernel's features and the classes.
LAYOUTS = {
    "batch": (BOTH, None, None, None),
    "sequence": (None, BOTH, None, None),
    "classes": (None, None, None, BOTH),
    "fsdp": (BOTH, None, BOTH, None),
    "2-d": ("data", None, "data", "model"),
    "batch and sequence": ("data", "model", None, None),
}
MODES = ["auto", "explicit", "shard_map"]


def make_mesh(mode):
    return jax.make_mesh((2, 2), BOTH, (AxisType.Auto if mode == "auto" else AxisType.Explicit,) * 2)


def make_inputs(batch=4, length=12, features=8, classes=100):
    # The last class shard holds only -inf, and the masks differ from shard to shard.
    real = classes * 3 // 4 - 2
    bias = np.where(np.arange(classes) < real, normal(0, classes), -np.inf).astype(np.float32)
    labels = indices(1, real, batch, length, ignored=0.3)
    labels[0], labels[:, : length // 4] = -100, -100
    return {
        "logits": normal(2, batch, length, classes).round(1) + bias,
        "target_logits": normal(3, batch, length, classes) + bias,
        "rows": uniform(4, batch, length, classes) * np.isfinite(bias),
        "hidden": normal(5, batch, length, features),
        "target_hidden": normal(6, batch, length, 4),
        "kernel": normal(7, features, classes),
        "target_kernel": normal(8, 4, classes),
        "bias": bias,
        "target_bias": bias,
        "class_weights": uniform(9, classes),
        "weights": uniform(10, batch, length),
        "temperature": np.float32(1.3),
        "labels": labels,
        "where": labels >= 0,
    }


def specs_of(layout):
    batch, sequence, features, classes = LAYOUTS[layout]
    groups = {
        ("logits", "target_logits", "rows"): P(batch, sequence, classes),
        ("hidden", "target_hidden", "weights", "labels", "where"): P(batch, sequence),
        ("kernel", "target_kernel"): P(features, classes),
        ("bias", "target_bias", "class_weights"): P(classes),
        ("temperature",): P(),
    }
    return {name: spec for names, spec in groups.items() for name in names}


RICH = {"label_smoothing": 0.1, "z_loss": 0.01, "return_aux": True}
CALLS = {
    "sparse": (jxent.sparse_cross_entropy, "logits labels class_weights weights temperature", RICH),
    "rows": (lambda rows, **x: jxent.cross_entropy(labels=rows, **x), "logits rows where class_weights", RICH),
    "kl": (jxent.kl_divergence, "logits target_logits where temperature", {}),
    "linear": (jxent.linear_cross_entropy, "hidden kernel labels bias class_weights weights temperature", RICH),
    "linear none": (jxent.linear_cross_entropy, "hidden kernel labels", {"reduction": "none", "chunk_size": 5}),
    "linear scan": (jxent.linear_cross_entropy, "hidden kernel labels", {"forward_mode": True, "chunk_size": 5}),
    "linear kl": (jxent.linear_kl_divergence, "hidden kernel target_hidden target_kernel bias target_bias where", {}),
    "linear plain": (jxent.linear_cross_entropy, "hidden kernel labels", {"chunk_size": 32}),
    "sparse plain": (jxent.sparse_cross_entropy, "logits labels", {}),
}


def flatten(*axes):
    return tuple(name for names in axes if names for name in ((names,) if isinstance(names, str) else names))


def build(call, mode=None, layout=None, inputs=None, **extra):
    """A jitted function that returns the gradients and the results, and its arguments."""
    function, names, options = CALLS[call]
    inputs = {name: (inputs or make_inputs())[name] for name in names.split()}

    def results(inputs, **axes):
        result = function(**inputs, **options, **extra, **axes)
        return result if isinstance(result, tuple) else (result, None)

    apply = results
    if mode:
        mesh, specs = make_mesh(mode), specs_of(layout)
        inputs = {name: jax.device_put(x, NamedSharding(mesh, specs[name])) for name, x in inputs.items()}
    if mode == "shard_map":
        batch, sequence, features, classes = LAYOUTS[layout]

        def local(inputs):
            if features:
                inputs |= {k: jax.lax.all_gather(x, features, tiled=True) for k, x in inputs.items() if "kernel" in k}
            return results(inputs, batch_axis_name=flatten(batch, sequence), class_axis_name=classes)

        out_specs = (P(batch, sequence) if options.get("reduction") else P(), P(batch, sequence))
        apply = jax.shard_map(local, mesh=mesh, in_specs=({name: specs[name] for name in inputs},), out_specs=out_specs)

    def objective(floats, others):
        loss, aux = apply(floats | others)
        return (loss * loss).sum(), (loss, aux)

    floats = {name: x for name, x in inputs.items() if x.dtype == np.float32}
    return jax.jit(jax.grad(objective, has_aux=True)), floats, {k: x for k, x in inputs.items() if k not in floats}


def run(*arguments, **extra):
    step, *inputs = build(*arguments, **extra)
    return step(*inputs)


one_device = functools.cache(run)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("call", "layout"),
    [(call, layout) for call in ("sparse", "linear") for layout in ("classes", "2-d")]
    + [(call, "2-d") for call in ("rows", "kl", "linear none", "linear scan", "linear kl")],
)
def test_every_option_as_on_one_device(call, layout, mode):
    assert_close(run(call, mode, layout), one_device(call))


def collectives(text, *names):
    """The element count of each array that a collective of these kinds gives."""
    results = re.findall(rf"= (.*?) (?:{'|'.join(names)})(?:-start)?\(", text)
    return [np.prod(list(map(int, shape.split(",")))) for r in results for shape in re.findall(r"\[([\d,]+)\]", r)]


LARGE = make_inputs(4, 256, 32, 2000)
large_on_one_device = functools.cache(lambda call: run(call, inputs=LARGE))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_logits_stay_where_they_are(layout, mode):
    step, *inputs = build("sparse plain", mode, layout, LARGE)
    step = step.lower(*inputs).compile()
    assert_close(step(*inputs), large_on_one_device("sparse plain"))
    assert max(collectives(step.as_text(), "all-gather", "all-reduce", "all-to-all"), default=0) <= 4 * 256


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_device_does_its_share_of_the_head(layout, mode):
    classes = LAYOUTS[layout][3]
    hint = {"class_axis_name": classes} if mode == "auto" else {}
    step, *inputs = build("linear plain", mode, layout, LARGE, **hint)
    step = step.lower(*inputs).compile()
    assert_close(step(*inputs), large_on_one_device("linear plain"))
    text, class_shards = step.as_text(), 2 ** len(flatten(classes))
    local_classes, local_tokens = 2000 // class_shards, 1024 * class_shards // 4
    # A chunk spans only this device's classes, and the walk only its tokens, whose count bounds the loop.
    assert f"f32[32,{local_classes}]" in text and f"s32[{local_tokens + 32}]" in text
    assert 4 * 256 * 32 not in collectives(text, "all-gather"), "the hidden states were gathered"
    reductions = re.findall(r".* (?:all-reduce|reduce-scatter)\(.*", text)
    in_loop = "\n".join(line for line in reductions if "while/body" in line)
    assert max(collectives(in_loop, "all-reduce", "reduce-scatter"), default=0) <= 32, "more than a value per token"
    assert sum(size >= 32 * local_classes / 4 for size in collectives(text, "all-reduce", "reduce-scatter")) <= 2
    assert step.memory_analysis().temp_size_in_bytes < 4 * 4 * 32 * (2 * local_classes + local_tokens)


@pytest.mark.parametrize("layout", ["classes", "2-d"])
def test_auto_axes_need_no_hint(layout):
    assert_close(run("linear plain", "auto", layout), one_device("linear plain"))


def test_auto_axes_that_divide_nothing():
    inputs, mesh = make_inputs(3, 7, 8, 101), make_mesh("auto")
    step, *arguments = build("linear plain", inputs=inputs)
    assert_close(step(*jax.device_put(arguments, NamedSharding(mesh, P()))), step(*arguments))


OTHERS = pytest.mark.parametrize("name", ["binary", "binary_log", "nll", "log_rows"])


@OTHERS
@pytest.mark.parametrize("mode", ["auto", "explicit"])
def test_the_other_losses_under_a_mesh(name, mode):
    loss, mesh = LOSSES[name], make_mesh(mode)
    x, y = (v[:, :4, :6] if v.ndim == 3 else v[:, :4] for v in (loss.predictions, loss.labels))
    y = y % 6 if name == "nll" else y
    step = jax.value_and_grad(functools.partial(loss.function, label_smoothing=0.1))
    spec = P("data", None, "model") if x.ndim == 3 else P("data", "model")
    with jax.set_mesh(mesh):
        actual = jax.jit(step)(jax.device_put(x, spec), jax.device_put(y, P(*spec[: y.ndim])))
    assert_close(actual, step(x, y))


@pytest.mark.parametrize("mode", ["auto", "explicit"])
def test_entropy_eagerly_on_sharded_classes(mode):
    logits = make_inputs()["logits"]
    sharded = jax.device_put(logits, NamedSharding(make_mesh(mode), P("data", None, "model")))
    assert_close(jxent.entropy(sharded), jxent.entropy(logits))
    with pytest.raises(ValueError, match="got 100"):
        jxent.sparse_cross_entropy(sharded, np.full((4, 12), 100))


@every_loss
def test_batch_axis_name_under_every_kind_of_map(loss):
    where = uniform(0, 4, 5) > np.float32([[3], [1.5], [1], [0]])

    def value(scale, x, y, where, **axis):
        return loss.function(scale * x, y, where=where, **axis)

    def customary(*batch):
        result, grad = jax.value_and_grad(value)(np.float32(0.9), *batch, batch_axis_name="data")
        return result, jax.lax.pmean(grad, "data")

    batch = loss.predictions, loss.labels, where
    expected = jax.jit(jax.value_and_grad(value))(np.float32(0.9), *batch)
    for mapped in (jax.pmap(customary, "data"), jax.jit(jax.vmap(customary, axis_name="data"))):
        assert_close(jax.tree.map(lambda x: np.asarray(x)[0], mapped(*batch)), expected)
    mesh = jax.make_mesh((4,), ("data",), (AxisType.Auto,))
    complete = functools.partial(jax.value_and_grad(value), np.float32(0.9), batch_axis_name="data")
    assert_close(jax.jit(jax.shard_map(complete, mesh=mesh, in_specs=P("data"), out_specs=P()))(*batch), expected)


@pytest.mark.parametrize("name", ["sparse", "linear", "binary"])
def test_vmap_over_an_explicit_axis(name):
    loss, mesh = LOSSES[name], make_mesh("explicit")
    step = jax.jit(jax.vmap(jax.value_and_grad(loss.function)))
    with jax.set_mesh(mesh):
        actual = step(*jax.device_put((loss.predictions, loss.labels), P("data")))
    assert_close(actual, step(loss.predictions, loss.labels))


def test_vmap_over_an_explicit_axis_with_split_classes():
    arrays = [make_inputs()[name] for name in ("hidden", "kernel", "labels")]
    step = jax.jit(jax.vmap(jax.value_and_grad(jxent.linear_cross_entropy, (0, 1)), (0, None, 0)))
    with jax.set_mesh(make_mesh("explicit")):
        actual = step(*map(jax.device_put, arrays, (P("data"), P(None, "model"), P("data"))))
    assert_close(actual, step(*arrays))


@pytest.mark.parametrize("mode", ["auto", "explicit"])
@pytest.mark.parametrize("name", ["sparse", "linear"])
def test_a_shard_map_over_some_of_the_axes(name, mode):
    loss = LOSSES[name]
    local = functools.partial(loss.function, batch_axis_name="data")
    with jax.set_mesh(make_mesh(mode)):
        mapped = jax.shard_map(local, in_specs=P("data"), out_specs=P(), axis_names={"data"})
        actual = jax.jit(jax.value_and_grad(mapped))(*jax.device_put((loss.predictions, loss.labels), P("data")))
    assert_close(actual, jax.value_and_grad(loss.function)(loss.predictions, loss.labels))


@pytest.mark.parametrize("mode", ["auto", "explicit"])
@pytest.mark.parametrize("name", ["sparse", "linear"])
def test_checkify_reports_under_a_mesh(name, mode):
    loss = LOSSES[name]
    with jax.set_mesh(make_mesh(mode)):
        batch = jax.device_put((loss.predictions, loss.labels + 7), P("data"))
        # Older versions cannot carry a report on into the shard_map of a head's backward pass.
        step = loss.function if name == "linear" and jax.__version_info__ < (0, 12) else jax.grad(loss.function)
        error, _ = checkify.checkify(jax.jit(step))(*batch)
    assert "labels must be whole numbers" in error.get()


def test_class_axis_name_raises_where_the_gradient_would_be_too_large():
    def loss(logits):
        return jxent.sparse_cross_entropy(logits, 0, class_axis_name="model")

    mesh = jax.make_mesh((4,), ("model",), (AxisType.Auto,))
    unchecked = jax.shard_map(lambda x: loss(x[0]), mesh=mesh, in_specs=P("model"), out_specs=P(), check_vma=False)
    for mapped in (jax.pmap(loss, "model"), jax.vmap(loss, axis_name="model"), jax.jit(unchecked)):
        with pytest.raises(ValueError, match="check_vma=True"):
            mapped(normal(0, 4, 3))


@pytest.mark.parametrize("call", ["sparse plain", "linear plain"])
def test_hessian_vector_products_across_class_shards(call):
    def product(*arguments):
        step, floats, others = build(call, *arguments)
        direction = jax.tree.map(lambda x: jax.numpy.tanh(x), floats)
        return jax.jit(lambda x, v, others: jax.jvp(lambda x: step(x, others)[0], (x,), (v,))[1])(
            floats, direction, others
        )

    assert_close(product("shard_map", "2-d"), product())


def test_the_snippets_of_the_scaling_page():
    test_docs.run("scaling.md")
