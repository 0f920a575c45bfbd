"""Every function, interface and option against optax, on shapes drawn at random."""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jxent
import jxent.interop.torch
from benchmarks import cases
from benchmarks.cases import index_loss, normal, wide
from benchmarks.harness import Case, measure


def variant(name, ours, theirs, make=cases.sparse, prepare=lambda *arrays: arrays):
    """A case on the arrays of ``make``, with other functions."""

    def case(shape, dtype):
        forms = {"jxent": ours, "optax": lambda x, y: theirs(wide(x), y)}
        return Case(cases.title(name, shape, dtype), prepare(*make(shape, dtype).arrays), forms)

    return case


def option(theirs, **options):
    return variant(next(iter(options)), functools.partial(jxent.sparse_cross_entropy, **options), theirs)


def class_weights(x):
    return jnp.linspace(1, 2, x.shape[-1])


def with_aux(x, y):
    loss, aux = jxent.sparse_cross_entropy(x, y, return_aux=True)
    return loss + aux.correct.mean()


def focal(x, y):
    losses = index_loss(x, y)
    return (jnp.expm1(-losses) ** 2 * losses).mean()


def picked(x, y):
    return jnp.take_along_axis(x, y[..., None], -1)


def probabilities(x, y):
    return jax.nn.sigmoid(x.clip(-3, 3)), y


def head(make):
    return lambda shape, dtype: make((shape[0], 128, shape[1]), dtype)


KINDS = [
    cases.sparse,
    functools.partial(cases.sparse, smoothing=0.1),
    cases.soft,
    cases.binary,
    cases.kl,
    head(cases.head),
    head(cases.head_kl),
    option(lambda x, y: index_loss(x / 2, y).mean(), temperature=2.0),
    option(lambda x, y: index_loss(30 * jnp.tanh(x / 30), y).mean(), softcap=30.0),
    option(lambda x, y: (index_loss(x, y) + 1e-4 * jax.nn.logsumexp(x, -1) ** 2).mean(), z_loss=1e-4),
    option(focal, focal_gamma=2.0),
    variant(
        "class_weights",
        lambda x, y: jxent.sparse_cross_entropy(x, y, class_weights=class_weights(x)),
        lambda x, y: jnp.average(index_loss(x, y), weights=class_weights(x)[y]),
    ),
    variant(
        "weights",
        lambda x, y: jxent.sparse_cross_entropy(x, y, weights=1 + y % 3),
        lambda x, y: jnp.average(index_loss(x, y), weights=1 + y % 3),
    ),
    variant("return_aux", with_aux, lambda x, y: (index_loss(x, y) + (x.argmax(-1) == y)).mean()),
    variant("interop.torch", jxent.interop.torch.cross_entropy, lambda x, y: index_loss(x, y).mean()),
    variant(
        "entropy",
        lambda x, _: jxent.entropy(x).mean(),
        lambda x, _: optax.softmax_cross_entropy(x, jax.nn.softmax(x)).mean(),
    ),
    # optax has no losses on probabilities; these are the bare formulas.
    variant("nll_loss", jxent.nll_loss, lambda x, y: -picked(x, y).mean()),
    variant("log_loss", jxent.log_loss, lambda p, y: -jnp.log(picked(p, y)).mean(), prepare=probabilities),
    variant(
        "binary_log_loss",
        jxent.binary_log_loss,
        lambda p, y: -(y * jnp.log(p) + (1 - y) * jnp.log1p(-p)).mean(),
        cases.binary,
        probabilities,
    ),
]


def mapped(case):
    """The same work as two halves under vmap."""
    rows = len(case.arrays[0])
    axes = tuple(
        0 if len(x) == rows and (i != 1 or "head" not in case.name) else None for i, x in enumerate(case.arrays)
    )
    arrays = tuple(
        x if axis is None else x.reshape(2, -1, *x.shape[1:]) for x, axis in zip(case.arrays, axes, strict=True)
    )
    forms = {name: lambda *xs, f=f: jax.vmap(f, axes)(*xs).sum() for name, f in case.jax.items()}
    return dataclasses.replace(case, arrays=arrays, jax=forms)


INTERFACES = {
    "gradient": lambda case: measure(case, rounds=3),
    "loss only": lambda case: measure(case, gradient=False, rounds=3),
    "eager gradient": lambda case: measure(case, jit=False, rounds=3),
    "vmap gradient": lambda case: measure(mapped(case), rounds=3),
}


def cells(seed):
    """Yields each cell's interface, name and ratio of optax's time to jxent's."""
    rng = np.random.default_rng(seed)
    for kind, (interface, run) in itertools.product(KINDS, INTERFACES.items()):
        classes, elements = (
            round(2 ** rng.uniform(1, 18)),
            2 ** rng.uniform(*rng.choice([(11, 14), (22, 24.5)], p=[0.25, 0.75])),
        )
        shape = (2 * max(2, min(round(elements / classes / 2), 200_000)), classes)
        case = kind(shape, rng.choice(["float32", "bfloat16"]).item())
        results = run(dataclasses.replace(case, torch={}, floor=None))
        yield interface, case.name, results["optax"].seconds / results["jxent"].seconds


def flax_step():
    """A whole training step of a small classifier."""
    from flax import nnx

    rngs = nnx.Rngs(0)
    graph, params = nnx.split(nnx.Sequential(nnx.Linear(784, 256, rngs=rngs), nnx.gelu, nnx.Linear(256, 10, rngs=rngs)))
    leaves, structure = jax.tree.flatten(params)

    def through(loss):
        return lambda x, y, *leaves: loss(nnx.merge(graph, jax.tree.unflatten(structure, leaves))(x), y)

    forms = {name: through(f) for name, f in cases.sparse((256, 10)).jax.items()}
    arrays = normal(0, (256, 784)), cases.labels(256, 10), *leaves
    return Case("Flax MLP 256×784×256×10", arrays, forms, differentiated=tuple(range(2, len(arrays))))
