"""Every loss on four devices. ``make test`` runs this folder with four simulated CPU devices."""

import functools
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jxent
from tests import made_logits, reference, test_docs
from tests.compare import assert_close, expect
from tests.losses import LOSSES
from tests.reference import indices, normal, uniform
from tests.tiers import case, crossed, each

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
    "sparse": ("sparse_cross_entropy", "logits labels class_weights weights temperature", RICH),
    "rows": ("cross_entropy", "logits rows where class_weights", RICH),
    "kl": ("kl_divergence", "logits target_logits where temperature", {}),
    "linear": ("linear_cross_entropy", "hidden kernel labels bias class_weights weights temperature", RICH),
    "linear none": ("linear_cross_entropy", "hidden kernel labels", {"reduction": "none", "chunk_size": 5}),
    "linear scan": ("linear_cross_entropy", "hidden kernel labels", {"forward_mode": True, "chunk_size": 5}),
    "linear kl": ("linear_kl_divergence", "hidden kernel target_hidden target_kernel bias target_bias where", {}),
    "linear plain": ("linear_cross_entropy", "hidden kernel labels", {"chunk_size": 32}),
    "sparse plain": ("sparse_cross_entropy", "logits labels", {}),
}


def flatten(*axes):
    return tuple(name for names in axes if names for name in ((names,) if isinstance(names, str) else names))


def build(call, mode=None, layout=None, inputs=None, module=jxent, **extra):
    """A function that returns the gradients and the results, and its arguments."""
    function, names, options = CALLS[call]
    inputs = {name: (inputs or make_inputs())[name] for name in names.split()}

    def results(inputs, **axes):
        inputs = dict(inputs)
        if "rows" in inputs:  # A label on an excluded class would have an infinite derivative.
            inputs["labels"] = jnp.where(jnp.isfinite(inputs["logits"]), inputs.pop("rows"), 0)
        result = getattr(module, function)(**inputs, **options, **extra, **axes)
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
    return jax.grad(objective, has_aux=True), floats, {k: x for k, x in inputs.items() if k not in floats}


def run(*arguments, **extra):
    step, *inputs = build(*arguments, **extra)
    return jax.jit(step)(*inputs)


LARGE = make_inputs(4, 256, 32, 2000)


@functools.cache
def exact(call, large=False):
    return expect(*build(call, inputs=LARGE if large else None, module=reference))


@crossed(
    call=["sparse", "linear kl", "linear", "linear none", "rows", "kl", "linear scan"],
    mode=["explicit", "auto", "shard_map"],
)
def test_every_option_on_a_two_dimensional_layout(call, mode):
    assert_close(run(call, mode, "2-d"), exact(call))


@pytest.mark.parametrize(
    ("call", "mode"),
    [case(*pair, always=pair == ("sparse", "shard_map")) for pair in itertools.product(["sparse", "linear"], MODES)],
)
def test_every_option_with_four_shares_of_the_classes(call, mode):
    assert_close(run(call, mode, "classes"), exact(call))


@pytest.mark.parametrize(
    ("kind", "mode", "maker", "classes"),
    [
        case(kind, mode, list(made_logits.MAKERS)[(i + j) % 5], [4, 44, 1000][(i + j) % 3], always=i % 6 == 2 + 2 * j)
        for (i, kind), (j, mode) in itertools.product(enumerate(made_logits.KINDS), enumerate(["auto", "explicit"]))
        if kind in made_logits.SOFTMAX or (i + j) % 2 == 0
    ],
)
def test_logits_made_inside_the_jit(kind, mode, maker, classes):
    mesh = make_mesh(mode)
    spec = P("data", None, None if kind in made_logits.HEADS else "model")

    def on_the_mesh(step):
        def run(parameters, batch):
            with jax.set_mesh(mesh):
                batch = {name: jax.device_put(x, P(*spec[: x.ndim])) for name, x in batch.items()}
                return jax.jit(step)(parameters, batch)

        return run

    made_logits.check(kind, (4, 67, classes), maker=maker, reduction="mean", compile=on_the_mesh)


@each("kind", made_logits.SOFTMAX, always=["one-hot"])
def test_logits_made_on_one_device_of_several(kind):
    made_logits.check(kind, (3, 21847, 2), maker="scaled")


def result_sizes(text, *names):
    """The element count of each array that an operation of these kinds gives."""
    results = re.findall(rf"= (.*?) (?:{'|'.join(names)})(?:-start)?\(", text)
    return [np.prod(list(map(int, shape.split(",")))) for r in results for shape in re.findall(r"\[([\d,]+)\]", r)]


@crossed(layout=LAYOUTS, mode=MODES)
def test_logits_stay_where_they_are(layout, mode):
    step, *inputs = build("sparse plain", mode, layout, LARGE)
    step = jax.jit(step).lower(*inputs).compile()
    assert_close(step(*inputs), exact("sparse plain", large=True))
    assert max(result_sizes(step.as_text(), "all-gather", "all-reduce", "all-to-all"), default=0) <= 4 * 256


@crossed(layout=LAYOUTS, mode=MODES[1:] + MODES[:1])
def test_each_device_does_its_share_of_the_head(layout, mode):
    classes = LAYOUTS[layout][3]
    hint = {"class_axis_name": classes} if mode == "auto" else {}
    step, *inputs = build("linear plain", mode, layout, LARGE, **hint)
    step = jax.jit(step).lower(*inputs).compile()
    assert_close(step(*inputs), exact("linear plain", large=True))
    text, class_shards = step.as_text(), 2 ** len(flatten(classes))
    local_classes, local_tokens = 2000 // class_shards, 1024 * class_shards // 4
    assert max(result_sizes(text, "dot")) == 32 * local_classes, "a chunk spans other devices' classes"
    gathered = set(result_sizes(text, "all-gather")) - {32 * local_classes}  # That one is the kernel.
    assert max(gathered, default=0) <= 32 * local_tokens and 32 * 1024 not in gathered, "hidden states were gathered"
    reductions = re.findall(r".* (?:all-reduce|reduce-scatter)\(.*", text)
    in_loop = "\n".join(line for line in reductions if "while/body" in line)
    assert max(result_sizes(in_loop, "all-reduce", "reduce-scatter"), default=0) <= 32, "more than a value per token"
    assert sum(size >= 32 * local_classes / 4 for size in result_sizes(text, "all-reduce", "reduce-scatter")) <= 2
    assert step.memory_analysis().temp_size_in_bytes < 4 * 4 * 32 * (2 * local_classes + local_tokens)


@each("layout", ["classes", "2-d"], always=["2-d"])
def test_auto_axes_need_no_hint(layout):
    assert_close(run("linear plain", "auto", layout), exact("linear plain"))


def test_auto_axes_that_divide_nothing():
    inputs, mesh = make_inputs(3, 7, 8, 101), make_mesh("auto")
    step, *arguments = build("linear plain", inputs=inputs)
    actual = jax.jit(step)(*jax.device_put(arguments, NamedSharding(mesh, P())))
    assert_close(actual, expect(*build("linear plain", inputs=inputs, module=reference)))


@crossed(name=["binary", "binary_log", "nll", "log_rows"], mode=["auto", "explicit"])
def test_the_other_losses_under_a_mesh(name, mode):
    loss, mesh = LOSSES[name], make_mesh(mode)
    x, y = (v[:, :4, :6] if v.ndim == 3 else v[:, :4] for v in (loss.predictions, loss.labels))
    y = y % 6 if name == "nll" else y
    step, definition = (jax.value_and_grad(functools.partial(f, label_smoothing=0.1)) for f in loss[:2])
    spec = P("data", None, "model") if x.ndim == 3 else P("data", "model")
    with jax.set_mesh(mesh):
        actual = jax.jit(step)(jax.device_put(x, spec), jax.device_put(y, P(*spec[: y.ndim])))
    assert_close(actual, expect(definition, x, y))


@pytest.mark.parametrize("mode", ["auto", "explicit"])
def test_entropy_eagerly_on_sharded_classes(mode):
    logits = make_inputs()["logits"]
    sharded = jax.device_put(logits, NamedSharding(make_mesh(mode), P("data", None, "model")))
    assert_close(jxent.entropy(sharded), expect(reference.entropy, logits))
    with pytest.raises(ValueError, match="got 100"):
        jxent.sparse_cross_entropy(sharded, np.full((4, 12), 100))


@crossed(name=LOSSES, kind=["pmap", "vmap", "shard_map"])
def test_batch_axis_name_under_every_kind_of_map(name, kind):
    loss, scale = LOSSES[name], np.float32(0.9)
    batch = loss.predictions, loss.labels, uniform(0, 4, 5) > np.float32([[3], [1.5], [1], [0]])

    def step(function, scale, x, y, where, **axis):
        return jax.value_and_grad(lambda scale: function(scale * x, y, where=where, **axis))(scale)

    local = functools.partial(step, loss.function, scale, batch_axis_name="data")

    def averaged(*batch):
        value, grad = local(*batch)
        return value, jax.lax.pmean(grad, "data")

    if kind == "shard_map":
        mesh = jax.make_mesh((4,), ("data",), (AxisType.Auto,))
        actual = jax.jit(jax.shard_map(local, mesh=mesh, in_specs=P("data"), out_specs=P()))(*batch)
    else:
        mapped = jax.pmap(averaged, "data") if kind == "pmap" else jax.jit(jax.vmap(averaged, axis_name="data"))
        actual = jax.tree.map(lambda x: np.asarray(x)[0], mapped(*batch))
    assert_close(actual, expect(functools.partial(step, loss.definition), scale, *batch))


@each("name", ["sparse", "linear", "binary"], always=["sparse", "binary"])
def test_vmap_over_an_explicit_axis(name):
    loss, mesh = LOSSES[name], make_mesh("explicit")
    step = jax.jit(jax.vmap(jax.value_and_grad(loss.function)))
    with jax.set_mesh(mesh):
        actual = step(*jax.device_put((loss.predictions, loss.labels), P("data")))
    assert_close(actual, expect(jax.vmap(jax.value_and_grad(loss.definition)), loss.predictions, loss.labels))


def test_vmap_over_an_explicit_axis_with_split_classes():
    arrays = [make_inputs()[name] for name in ("hidden", "kernel", "labels")]
    step, definition = (
        jax.vmap(jax.value_and_grad(m.linear_cross_entropy, (0, 1)), (0, None, 0)) for m in (jxent, reference)
    )
    with jax.set_mesh(make_mesh("explicit")):
        actual = jax.jit(step)(*map(jax.device_put, arrays, (P("data"), P(None, "model"), P("data")), strict=True))
    assert_close(actual, expect(definition, *arrays))


@crossed(name=["sparse", "linear"], mode=["auto", "explicit"])
def test_a_shard_map_over_some_of_the_axes(name, mode):
    loss = LOSSES[name]
    local = functools.partial(loss.function, batch_axis_name="data")
    with jax.set_mesh(make_mesh(mode)):
        mapped = jax.shard_map(local, in_specs=P("data"), out_specs=P(), axis_names={"data"})
        actual = jax.jit(jax.value_and_grad(mapped))(*jax.device_put((loss.predictions, loss.labels), P("data")))
    assert_close(actual, expect(jax.value_and_grad(loss.definition), loss.predictions, loss.labels))


@crossed(name=["sparse", "linear"], mode=["explicit", "auto"])
def test_checkify_reports_under_a_mesh(name, mode):
    loss = LOSSES[name]
    with jax.set_mesh(make_mesh(mode)), jxent.checkify_reports(True):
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
    def product(*arguments, **module):
        step, *inputs = build(call, *arguments, **module)
        return lambda x, others: jax.jvp(lambda x: step(x, others)[0], (x,), (jax.tree.map(jnp.tanh, x),))[1], *inputs

    function, *inputs = product("shard_map", "2-d")
    assert_close(jax.jit(function)(*inputs), expect(*product(module=reference)))


def test_the_snippets_of_the_scaling_page():
    test_docs.run("scaling.md")
