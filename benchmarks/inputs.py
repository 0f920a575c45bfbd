"""The arrays that a case runs on. They are made only when it is timed, so a plan can be of any size."""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

IGNORE = -100
_MOST_DRAWS = 4_194_301  # Larger arrays repeat. It is prime, so their rows still differ.


@dataclasses.dataclass(frozen=True)
class Input:
    shape: tuple[int, ...]
    dtype: str
    draw: Callable[[np.random.Generator, int], np.ndarray]  # That many values.
    finish: Callable[[jax.Array], jax.Array] = lambda values: values  # Applied at the full shape.

    def make(self, rng):
        values = self.draw(rng, min(math.prod(self.shape), _MOST_DRAWS)).astype(jnp.dtype(self.dtype))
        return jax.jit(lambda values: self.finish(jnp.resize(values, self.shape)))(values)

    def abstract(self, sharding=None):
        return jax.ShapeDtypeStruct(self.shape, self.dtype, sharding=sharding)


def normal(shape, dtype="float32", scale=1.0):
    return Input(shape, dtype, lambda rng, count: scale * rng.standard_normal(count, np.float32))


def uniform(shape, low, high, dtype="float32"):
    return Input(shape, dtype, lambda rng, count: rng.uniform(low, high, count))


def constant(shape, value, dtype="float32"):
    return Input(shape, dtype, lambda _, count: np.full(count, value))


def distributions(shape):
    """Rows that sum to 1."""
    return dataclasses.replace(uniform(shape, 0.01, 1), finish=lambda rows: rows / rows.sum(-1, keepdims=True))


def kept_count(count, ignored):
    return count - int(count * ignored)


def _keep(rng, count, ignored):
    return rng.permutation(count) < kept_count(count, ignored) if ignored else np.ones(count, bool)


def mask(shape, ignored=0.0):
    return Input(shape, "bool", lambda rng, count: _keep(rng, count, ignored))


def labels(shape, classes, ignored=0.0, dtype="int32"):
    def draw(rng, count):
        return np.where(_keep(rng, count, ignored), rng.integers(classes, size=count), IGNORE)

    return Input(shape, dtype, draw)


def head(positions, features, classes, dtype="float32"):
    """Hidden states and a kernel whose logits have a variance of 1."""
    return normal((*positions, features), dtype), normal((features, classes), dtype, features**-0.5)
