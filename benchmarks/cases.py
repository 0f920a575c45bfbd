"""Each loss as jxent, optax and PyTorch write it."""

import functools

import jax
import jax.numpy as jnp
import optax

import jxent
from benchmarks import inputs
from benchmarks.harness import Case

index_loss = optax.softmax_cross_entropy_with_integer_labels
_FEW_CLASSES = 100  # Below this, optax can be faster with one-hot labels.
_FLOOR_CHUNK = 512


def wide(x):
    """optax computes in its input's dtype, which in bfloat16 would not give the same loss."""
    return x.astype("float32")


def full_logits(hidden, kernel):
    return jnp.dot(hidden, kernel, preferred_element_type="float32")


def masked_mean(losses, keep):
    return jnp.where(keep, losses, 0).sum() / keep.sum()


def _mean_over_labels(losses_of, ignored):
    """The mean of ``losses_of(*arrays, labels)``. optax pays for a mask only if some labels are ignored."""

    def mean(*arrays):
        *others, labels = arrays
        return masked_mean(losses_of(*others, labels.clip(0)), labels >= 0) if ignored else losses_of(*arrays).mean()

    return mean


def describe(shape, dtype="float32"):
    return "×".join(map(str, shape)) + (" bf16" if dtype == "bfloat16" else "")


def _read_and_write(logits, *_):
    return logits * 2


def _optax_index_losses(logits, labels, axis=-1, label_smoothing=0.0, z_loss=0.0, softcap=None, temperature=None):
    """jxent's options, written around optax. Smoothing is in closed form, which is quicker than ``smooth_labels``."""
    logits = wide(logits)
    if softcap:
        logits = softcap * jnp.tanh(logits / softcap)
    if temperature:
        logits = logits / temperature
    losses = index_loss(logits, labels, axis=axis)
    if label_smoothing:
        uniform_losses = jax.nn.logsumexp(logits, axis) - logits.mean(axis)
        losses = (1 - label_smoothing) * losses + label_smoothing * uniform_losses
    if z_loss:
        losses += z_loss * jax.nn.logsumexp(logits, axis) ** 2
    return losses


def _torch_has(options):
    return options.keys() <= {"label_smoothing"}


def sparse(shape, dtype="float32", *, name="Index labels", ignored=0.0, axis=-1, **options):
    classes, positions = shape[axis], shape[:axis] + shape[axis:][1:]

    def one_hot(x, y):
        return optax.softmax_cross_entropy(wide(x), jax.nn.one_hot(y, classes, axis=axis), axis=axis)

    def in_torch(functional, x, y):
        x, y = (x, y) if axis == 1 else (x.flatten(0, -2), y.flatten())
        return functional.cross_entropy(x.float(), y, **options)

    forms = {
        "jxent": functools.partial(jxent.sparse_cross_entropy, axis=axis, **options),
        "optax": _mean_over_labels(functools.partial(_optax_index_losses, axis=axis, **options), ignored),
    }
    if classes < _FEW_CLASSES and not options:
        forms["optax: one-hot"] = _mean_over_labels(one_hot, ignored)
    arrays = inputs.normal(shape, dtype), inputs.labels(positions, classes, ignored)
    peer = in_torch if _torch_has(options) else None
    return Case(name, describe(shape, dtype), arrays, forms, in_torch=peer, floor=_read_and_write)


def soft(shape, dtype="float32", *, name="Soft labels", ignored=0.0):
    def in_optax(x, y, keep=None):
        losses = optax.softmax_cross_entropy(wide(x), y)
        return losses.mean() if keep is None else masked_mean(losses, keep)

    def in_torch(functional, x, y, keep=None):
        losses = functional.cross_entropy(x.float(), y, reduction="none")
        return losses.mean() if keep is None else losses.where(keep, 0).sum() / keep.sum()

    forms = {"jxent": lambda x, y, keep=None: jxent.cross_entropy(x, y, where=keep), "optax": in_optax}
    masks = [inputs.mask(shape[:-1], ignored)] if ignored else []
    arrays = inputs.normal(shape, dtype), inputs.distributions(shape), *masks
    return Case(name, describe(shape, dtype), arrays, forms, in_torch=in_torch, floor=_read_and_write)


def binary(shape, dtype="float32", *, name="Binary labels", ignored=0.0):
    def in_torch(functional, x, y):
        losses = functional.binary_cross_entropy_with_logits(x.float(), y, reduction="none")
        return losses.where(y >= 0, 0).sum() / (y >= 0).sum()

    forms = {
        "jxent": functools.partial(jxent.binary_cross_entropy, ignore_index=inputs.IGNORE if ignored else None),
        "optax": _mean_over_labels(lambda x, y: optax.sigmoid_binary_cross_entropy(wide(x), y), ignored),
    }
    arrays = inputs.normal(shape, dtype), inputs.labels(shape, 2, ignored, "float32")
    return Case(name, describe(shape, dtype), arrays, forms, in_torch=in_torch, floor=_read_and_write)


def with_aux(shape, dtype="float32", *, name="return_aux"):
    """The accuracy is added to the loss, so that neither side can skip it."""

    def in_jxent(x, y):
        loss, aux = jxent.sparse_cross_entropy(x, y, return_aux=True)
        return loss + aux.correct.mean()

    forms = {"jxent": in_jxent, "optax": lambda x, y: (index_loss(wide(x), y) + (x.argmax(-1) == y)).mean()}
    return Case(name, describe(shape, dtype), sparse(shape, dtype).inputs, forms)


def with_every_option(shape, dtype="float32", *, name="Every option"):
    """Those that change how the logits are read, with the entropy and the accuracy added to the loss."""
    options = {"label_smoothing": 0.1, "z_loss": 1e-4, "softcap": 30.0, "temperature": 2.0}

    def in_jxent(x, y):
        loss, aux = jxent.sparse_cross_entropy(x, y, return_aux=True, **options)
        return loss + (aux.entropy + aux.correct).mean()

    def in_optax(x, y):
        scores = options["softcap"] * jnp.tanh(wide(x) / options["softcap"]) / options["temperature"]
        entropy = optax.softmax_cross_entropy(scores, jax.nn.softmax(scores))
        return (_optax_index_losses(x, y, **options) + entropy + (x.argmax(-1) == y)).mean()

    return Case(name, describe(shape, dtype), sparse(shape, dtype).inputs, {"jxent": in_jxent, "optax": in_optax})


def optax_kl(logits, target_logits):
    log_probs, target_log_probs = (jax.nn.log_softmax(wide(x)) for x in (logits, target_logits))
    return optax.losses.kl_divergence_with_log_targets(log_probs, target_log_probs)


def optax_js(logits, target_logits):
    sides = [jax.nn.log_softmax(wide(x)) for x in (logits, target_logits)]
    log_mixture = jnp.logaddexp(*sides) - jnp.log(2)
    return sum(optax.losses.kl_divergence_with_log_targets(log_mixture, side) for side in sides) / 2


def _with_each_matmul(form_with, dtype):
    """optax's forms of a head. bfloat16 logits can be rounded and then widened, or be float32 from the start."""
    forms = {"optax": form_with(jnp.matmul)}
    if dtype == "bfloat16":
        forms["optax: float32 logits"] = form_with(full_logits)
    return forms


def head(shape, dtype="float32", *, name="Head", ignored=0.0, class_axis_name=None, **options):
    *positions, features, classes = shape

    def in_optax(matmul):
        return _mean_over_labels(lambda h, k, labels: _optax_index_losses(matmul(h, k), labels, **options), ignored)

    def in_torch(functional, hidden, kernel, labels):
        return functional.cross_entropy((hidden @ kernel).float(), labels, **options)

    def floor(hidden, kernel, _):
        return _three_matmuls(hidden[: inputs.kept_count(len(hidden), ignored)], kernel)

    forms = {
        "jxent": functools.partial(jxent.linear_cross_entropy, class_axis_name=class_axis_name, **options),
        **_with_each_matmul(in_optax, dtype),
    }
    arrays = *inputs.head(positions, features, classes, dtype), inputs.labels(tuple(positions), classes, ignored)
    return Case(name, describe(shape, dtype), arrays, forms, (0, 1), in_torch if _torch_has(options) else None, floor)


def _three_matmuls(hidden, kernel):
    """A head with no softmax. On a CPU it reuses one chunk's buffers, or mapping fresh memory would add to its time."""
    count = -(-len(hidden) // _FLOOR_CHUNK) if jax.default_backend() == "cpu" else 1
    chunks = hidden[: len(hidden) // count * count].reshape(count, -1, hidden.shape[1])

    def add_chunk(on_kernel, chunk):
        logits = full_logits(chunk, kernel).astype(chunk.dtype)
        # XLA's CPU matmul is half as fast if it has to do this transpose itself.
        on_kernel += full_logits(jax.lax.optimization_barrier(chunk.T), logits)
        return on_kernel, jnp.einsum("pc,fc->pf", logits, kernel, preferred_element_type="float32")

    return jax.lax.scan(add_chunk, jnp.zeros(kernel.shape, "float32"), chunks)


def distillation_head(shape, dtype="float32", *, name="Distillation head", class_axis_name=None):
    """The KL divergence to a teacher with twice the features."""
    *positions, features, classes = shape

    def in_jxent(hidden, kernel, target_hidden, target_kernel):
        return jxent.linear_kl_divergence(
            hidden, kernel, target_hidden=target_hidden, target_kernel=target_kernel, class_axis_name=class_axis_name
        )

    def in_optax(matmul):
        return lambda hidden, kernel, *teacher: optax_kl(matmul(hidden, kernel), matmul(*teacher)).mean()

    arrays = *inputs.head(positions, features, classes, dtype), *inputs.head(positions, 2 * features, classes, dtype)
    return Case(name, describe(shape, dtype), arrays, {"jxent": in_jxent, **_with_each_matmul(in_optax, dtype)}, (0, 1))


def training_step(shape):
    """A Flax MLP's whole step with Adam. ``shape`` is the batch, then each layer's width."""
    from flax import linen

    batch, features, width, classes = shape
    model, optimizer = linen.Sequential([linen.Dense(width), linen.gelu, linen.Dense(classes)]), optax.adam(1e-3)
    images = inputs.normal((batch, features))
    params = jax.eval_shape(model.init, jax.random.key(0), images.abstract())

    def step(loss_of, params, state, x, y):
        loss, gradients = jax.value_and_grad(lambda params: loss_of(model.apply(params, x), y))(params)
        updates, state = optimizer.update(gradients, state)
        return loss, optax.apply_updates(params, updates), state

    arrays = (
        jax.tree.map(lambda x: inputs.normal(x.shape, scale=features**-0.5), params),
        jax.tree.map(lambda x: inputs.constant(x.shape, 0, x.dtype), jax.eval_shape(optimizer.init, params)),
        images,
        inputs.labels((batch,), classes),
    )
    forms = {name: functools.partial(step, loss_of) for name, loss_of in sparse((batch, classes)).forms.items()}
    return Case("An MLP's whole step", describe(shape), arrays, forms, differentiated=())
