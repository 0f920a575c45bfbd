"""The definition of each loss, written naively, for evaluation in float64 by plain autodiff."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np


@contextlib.contextmanager
def lenient():
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


def in_float64(function, *arguments):
    def widen(x):
        x = np.asarray(x)
        return x.astype(np.float64) if jnp.issubdtype(x.dtype, jnp.floating) else x

    with jax.enable_x64(), lenient():
        return jax.tree.map(np.asarray, jax.jit(function)(*jax.tree.map(widen, arguments)))


def assert_close(actual, expected, rtol=1e-5):
    """Each array agrees to ``rtol`` of its largest entry."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for (path, a), e in zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True):
        a, e = np.asarray(a).astype(np.float64), np.asarray(e).astype(np.float64)
        assert a.shape == e.shape and not np.isnan(e).any()
        scale = np.abs(e[np.isfinite(e)]).max(initial=0)
        np.testing.assert_allclose(a, e, rtol=0, atol=rtol * scale, err_msg=jax.tree_util.keystr(path))


def assert_matches(function, definition, inputs, rtol=1e-5):
    """``function(**inputs)`` and its gradient for every input agree with ``definition`` in float64."""

    def differentiated(f):
        def scalar(inputs):
            loss = f(**inputs)
            # Unequal cotangents, in case the result is per position.
            cotangents = 1.5 + jnp.cos(jnp.arange(loss.size, dtype=loss.dtype))
            return (loss.ravel() * cotangents).sum(), loss

        return jax.grad(scalar, has_aux=True)

    assert_close(jax.jit(differentiated(function))(inputs), in_float64(differentiated(definition), inputs), rtol)


def normal(seed, *shape, scale=1.0):
    return (scale * np.random.default_rng(seed).standard_normal(shape)).astype(np.float32)


def uniform(seed, *shape, low=0.2, high=2.0):
    return np.random.default_rng(seed).uniform(low, high, shape).astype(np.float32)


def indices(seed, classes, *shape, ignored=0.0):
    rng = np.random.default_rng(seed)
    return np.where(rng.random(shape) < ignored, -100, rng.integers(classes, size=shape)).astype(np.int32)


def reduce(loss, weight, where=None, weights=None, reduction="mean", normalizer=None):
    factor = (1 if weights is None else weights) * (1 if where is None else where)
    loss, weight = loss * factor, jnp.broadcast_to(weight * factor, loss.shape)
    if reduction == "mean":
        total = weight.sum() if normalizer is None else normalizer
        return loss.sum() / jnp.where(total == 0, 1, total)
    return loss.sum() if reduction == "sum" else loss


def scores(logits, axis=-1, temperature=1.0, softcap=None):
    logits = jnp.moveaxis(logits, axis, -1)
    included = logits > -9e8
    logits = jnp.where(included, logits, -1e9)
    if softcap is not None:
        logits = jnp.where(included, softcap * jnp.tanh(logits / softcap), logits)
    return logits / temperature, included


def from_log_probs(
    log_p, labels, axis, included, log_z, class_weights=None, label_smoothing=0, focal_gamma=None, z_loss=0, **common
):
    classes = log_p.shape[-1]
    rows = jnp.moveaxis(labels, axis, -1) if labels.ndim == log_p.ndim else jax.nn.one_hot(labels, classes)
    class_weights = jnp.ones(classes) if class_weights is None else class_weights
    present = (rows != 0).any(-1)
    smoothed = (1 - label_smoothing) * rows + label_smoothing * included / included.sum(-1, keepdims=True)
    loss = -(class_weights * smoothed * log_p).sum(-1)
    if focal_gamma is not None:
        loss *= (1 - (rows * jnp.exp(log_p)).sum(-1)) ** focal_gamma
    u = (class_weights * rows).sum(-1) / jnp.where(present, rows.sum(-1), 1)
    return reduce(present * (loss + u * z_loss * log_z**2), present * u, **common)


def cross_entropy(logits, labels, axis=-1, temperature=1.0, softcap=None, **options):
    z, included = scores(logits, axis, temperature, softcap)
    return from_log_probs(jax.nn.log_softmax(z), labels, axis, included, jax.nn.logsumexp(z, -1), **options)


def linear_cross_entropy(hidden, kernel, labels, bias=0, **options):
    return cross_entropy(hidden @ kernel + bias, labels, **options)


def nll_loss(log_probs, labels, axis=-1, **options):
    log_p, included = scores(log_probs, axis)
    return from_log_probs(log_p, labels, axis, included, 0, **options)


def log_loss(probs, labels, **options):
    return nll_loss(jnp.log(probs), labels, **options)


def binary_log_loss(probs, labels, pos_weight=1, label_smoothing=0, focal_gamma=0, **common):
    present = labels != -100
    labels = jnp.where(present, labels, 0)
    t = (1 - label_smoothing) * labels + label_smoothing / 2
    loss = -(pos_weight * t * jnp.log(probs) + (1 - t) * jnp.log1p(-probs))
    loss *= (1 - labels * probs - (1 - labels) * (1 - probs)) ** focal_gamma
    return reduce(present * loss, present, **common)


def binary_cross_entropy(logits, labels, **options):
    return binary_log_loss(jax.nn.sigmoid(logits), labels, **options)


def entropy(logits, axis=-1, temperature=1.0):
    log_p = jax.nn.log_softmax(scores(logits, axis, temperature)[0])
    return -(jnp.exp(log_p) * log_p).sum(-1)


def kl_divergence(logits, target_logits, axis=-1, temperature=1.0, **common):
    log_p, log_q = (jax.nn.log_softmax(scores(x, axis, temperature)[0]) for x in (logits, target_logits))
    return reduce((jnp.exp(log_q) * (log_q - log_p)).sum(-1), 1.0, **common)


def linear_kl_divergence(hidden, kernel, target_hidden, target_kernel, bias=0, target_bias=0, **options):
    return kl_divergence(hidden @ kernel + bias, target_hidden @ target_kernel + target_bias, **options)
