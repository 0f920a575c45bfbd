"""Each loss as jxent, optax and PyTorch write it."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jxent
from benchmarks.harness import Case, torch

F = torch and torch.nn.functional
index_loss = optax.softmax_cross_entropy_with_integer_labels


def normal(seed, shape, dtype="float32", scale=1.0):
    return (scale * jax.random.normal(jax.random.key(seed, impl="rbg"), shape)).astype(dtype)


def labels(shape, classes, ignored=0.0):
    rng = np.random.default_rng(0)
    return jnp.asarray(np.where(rng.random(shape) < ignored, -100, rng.integers(classes, size=shape)), "int32")


def wide(x):
    """optax computes in its input's dtype, which in bfloat16 would not give the same loss."""
    return x.astype("float32")


def masked_mean(losses_of, y):
    return jnp.where(y >= 0, losses_of(y.clip(0)), 0).sum() / (y >= 0).sum()


def in_torch(function):
    return {"PyTorch": function, "torch.compile": torch.compile(function)} if torch else {}


def title(kind, shape, dtype):
    return f"{kind} {'×'.join(map(str, shape))}{' bf16' if dtype == 'bfloat16' else ''}"


def copy(x, *_):
    return x * 2


def sparse(shape, dtype="float32", axis=-1, smoothing=0.0):
    classes = shape[axis]

    def one_hot(x, y):
        rows = jax.nn.one_hot(y, classes, axis=axis)
        return optax.softmax_cross_entropy(wide(x), optax.smooth_labels(rows, smoothing, axis=axis), axis=axis).mean()

    def by_index(x, y):
        x = wide(x)
        loss = index_loss(x, y, axis=axis).mean()
        if smoothing:
            loss = (1 - smoothing) * loss + smoothing * (jax.nn.logsumexp(x, axis) - x.mean(axis)).mean()
        return loss

    forms = {"jxent": functools.partial(jxent.sparse_cross_entropy, axis=axis, label_smoothing=smoothing)}
    if smoothing or classes < 100:
        forms["optax: one-hot"] = one_hot
    forms["optax"] = by_index

    def peer(x, y):
        x, y = (x, y) if axis == 1 else (x.flatten(0, -2), y.flatten())
        return F.cross_entropy(x.float(), y, label_smoothing=smoothing)

    name = title("smoothed" if smoothing else "sparse", shape, dtype) + (", axis 1" if axis == 1 else "")
    return Case(name, (normal(0, shape, dtype), labels(np.delete(shape, axis), classes)), forms, in_torch(peer), copy)


def smooth_labels(shape):
    """Against optax's own way to smooth, in place of the closed form that `sparse` derives for it."""
    case = sparse(shape, smoothing=0.1)
    del case.jax["optax"]
    return dataclasses.replace(case, name=f"{case.name}, optax.smooth_labels")


def soft(shape, dtype="float32"):
    forms = {"jxent": jxent.cross_entropy, "optax": lambda x, y: optax.softmax_cross_entropy(wide(x), y).mean()}
    arrays = normal(0, shape, dtype), jax.nn.softmax(normal(1, shape))
    peers = in_torch(lambda x, y: F.cross_entropy(x.float(), y))
    return Case(title("soft labels", shape, dtype), arrays, forms, peers, copy)


def binary(shape, dtype="float32"):
    forms = {
        "jxent": jxent.binary_cross_entropy,
        "optax": lambda x, y: optax.sigmoid_binary_cross_entropy(wide(x), y).mean(),
    }
    peers = in_torch(lambda x, y: F.binary_cross_entropy_with_logits(x.float(), y))
    return Case(
        title("binary", shape, dtype), (normal(0, shape, dtype), wide(normal(1, shape) > 0)), forms, peers, copy
    )


def optax_kl(x, target):
    return optax.losses.kl_divergence_with_log_targets(*(jax.nn.log_softmax(wide(v)) for v in (x, target))).mean()


def kl(shape, dtype="float32"):
    forms = {"jxent": lambda x, target: jxent.kl_divergence(x, target_logits=target), "optax": optax_kl}
    peers = in_torch(
        lambda x, t: F.kl_div(
            x.float().log_softmax(-1), t.float().log_softmax(-1), reduction="batchmean", log_target=True
        )
    )
    return Case(title("KL", shape, dtype), (normal(0, shape, dtype), normal(1, shape, dtype)), forms, peers, copy)


def full_logits(hidden, kernel):
    return jnp.dot(hidden, kernel, preferred_element_type="float32")


def head(shape, dtype="float32", ignored=0.0, tied=False, frozen=False):
    tokens, features, classes = shape
    kernel, y = normal(1, (features, classes), dtype, features**-0.5), labels(tokens, classes, ignored)
    kept = int((y >= 0).sum())

    def turn(kernel):
        return kernel.T if tied else kernel

    def matmuls(hidden, kernel, _):
        logits = hidden[:kept] @ turn(kernel)
        return logits @ turn(kernel).T, None if frozen else jax.lax.optimization_barrier(hidden[:kept].T) @ logits

    forms = {
        "jxent": lambda h, k, y: jxent.linear_cross_entropy(h, turn(k), y),
        "optax": lambda h, k, y: masked_mean(functools.partial(index_loss, full_logits(h, turn(k))), y),
    }
    peers = in_torch(lambda h, k, y: F.cross_entropy((h @ turn(k)).float(), y))
    if hasattr(F, "linear_cross_entropy"):
        options = torch.nn.LinearCrossEntropyOptions()
        peers["PyTorch chunked"] = lambda h, k, y: F.linear_cross_entropy(h, turn(k).T, y, options=options)
    notes = [title("head", shape, dtype), ignored and f"{ignored:.0%} ignored", tied and "tied", frozen and "frozen"]
    arrays = normal(0, (tokens, features), dtype), turn(kernel), y
    return Case(", ".join(filter(None, notes)), arrays, forms, peers, matmuls, (0,) if frozen else (0, 1))


def head_kl(shape, dtype="float32"):
    tokens, features, classes = shape
    arrays = [
        normal(seed, size, dtype, scale)
        for seed, width in [(0, features), (2, 2 * features)]
        for seed, size, scale in [(seed, (tokens, width), 1), (seed + 1, (width, classes), width**-0.5)]
    ]
    forms = {
        "jxent": lambda h, k, th, tk: jxent.linear_kl_divergence(h, k, target_hidden=th, target_kernel=tk),
        "optax": lambda h, k, th, tk: optax_kl(full_logits(h, k), full_logits(th, tk)),
    }
    return Case(title("KL head", shape, dtype) + ", teacher twice as wide", tuple(arrays), forms, differentiated=(0, 1))
