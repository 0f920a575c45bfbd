"""Comparison with float64, entry by entry.

An entry must agree to ``rtol`` of itself. That is too much to ask where terms cancel, as in ``p - q`` for ``p`` near
``q``, so an entry may also be off by its own *floor*: as far as its exact value moves when the inputs, and the terms
that the definition marks as ``rounded``, each move by a few float32 roundings. An entry that is small without
cancelling has a floor that is small in proportion.
"""

import contextlib
import contextvars
import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np

# For the float64 definitions, and for programs whose values are not checked.
_COMPILE_QUICKLY = {"xla_backend_optimization_level": 0}

_ROUNDINGS = 8 * float(np.finfo(np.float32).eps)
_DRAWS = 8
_ERRORS = 4099  # How many different errors one draw gives to the rounded terms.
_rounding = contextvars.ContextVar("rounding", default=(None, None))


@dataclasses.dataclass(frozen=True)
class Expected:
    """An exact array, and the floor of each of its entries."""

    value: np.ndarray
    floor: np.ndarray

    def __getitem__(self, index):
        return Expected(self.value[index], self.floor[index])


def jit_unoptimised(function):
    return jax.jit(function, compiler_options=_COMPILE_QUICKLY)


@contextlib.contextmanager
def lenient():
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


def _widened(x):
    x = np.asarray(x)
    return x.astype(np.float64) if jnp.issubdtype(x.dtype, jnp.floating) else x


def _largest(x):
    return np.abs(x[np.isfinite(x)]).max(initial=0)


def rounded(x):
    """Mark a term that any float32 program has to round. This is ``x``, except that ``expect`` moves it a little."""
    errors, calls = _rounding.get()
    if errors is None:
        return x
    start = 997 * next(calls)  # Another error for each entry of each term.
    return x * (1 + errors[(start + jnp.arange(x.size).reshape(x.shape)) % _ERRORS])


@functools.cache
def _compiled(function):
    def with_errors(errors, *arguments):
        token = _rounding.set((errors, itertools.count()))
        try:
            return function(*arguments)
        finally:
            _rounding.reset(token)

    return jit_unoptimised(with_errors)


def _evaluate(function, errors, arguments):
    with jax.enable_x64(), lenient():
        return jax.tree.map(np.asarray, _compiled(function)(errors, *jax.tree.map(_widened, arguments)))


def in_float64(function, *arguments):
    """``function(*arguments)`` as NumPy arrays. Calls with the same function and shapes share one compilation."""
    return _evaluate(function, None, arguments)


def expect(function, *arguments, noise=_ROUNDINGS, ceiling=1e-5):
    """``in_float64``, with a floor for each entry.

    ``noise`` is the relative size of the random moves. No floor is above ``ceiling`` times its array's largest entry.
    """
    rng = np.random.default_rng(0)

    def moved(x):
        x = _widened(x)
        if x.dtype != np.float64:
            return x
        is_label = (x == 1) | (x == -100)  # A certain label and an ignored one are exact.
        return np.where(is_label, x, x * (1 + noise * rng.standard_normal(x.shape)))

    def with_floor(exact, *draws):
        if exact.dtype.kind != "f":
            return exact
        with np.errstate(invalid="ignore"):
            distance = np.nan_to_num(np.abs(np.stack(draws) - exact)).max(0)
        return Expected(exact, np.minimum(distance, ceiling * _largest(exact)))

    draws = [
        _evaluate(function, noise * rng.standard_normal(_ERRORS), jax.tree.map(moved, arguments)) for _ in range(_DRAWS)
    ]
    return jax.tree.map(with_floor, _evaluate(function, np.zeros(_ERRORS), arguments), *draws)


def assert_close(actual, expected, rtol=1e-5):
    """Each entry is within ``rtol`` of its expected value, or within its floor if ``expect`` gave it one."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for (path, a), e in zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True):
        e, floor = (e.value, e.floor) if isinstance(e, Expected) else (e, 0)
        a, e, name = np.asarray(a).astype(np.float64), np.asarray(e).astype(np.float64), jax.tree_util.keystr(path)
        assert a.shape == e.shape, name
        assert not np.isnan(e).any(), name
        bound = np.where(np.isfinite(e), np.maximum(rtol * np.abs(e), floor), 0)
        with np.errstate(invalid="ignore"):
            excess = np.where(a == e, 0, np.abs(a - e) / np.maximum(bound, np.finfo(np.float32).tiny))
        if not (excess <= 1).all():
            worst = tuple(map(int, np.unravel_index(np.argmax(excess), a.shape)))
            raise AssertionError(
                f"result{name}: {np.sum(~(excess <= 1))} of {a.size} entries are wrong. "
                f"At {worst}, {a[worst]:.9g} is not within {bound[worst]:.3g} of {e[worst]:.9g}."
            )


def weighted_sum(values):
    """A scalar that gives every entry another cotangent."""
    cotangents = (1.5 + np.cos(np.arange(values.size))).astype(np.float32)
    return (values * cotangents.reshape(values.shape).astype(values.dtype)).sum()


def differentiated(function):
    """From ``inputs`` and other keywords to the gradient for each of ``inputs``, and ``function``'s result."""

    def scalar(inputs, others=None):
        result = function(**inputs, **(others or {}))
        return weighted_sum(result), result

    return jax.grad(scalar, has_aux=True)


def assert_matches(function, definition, inputs):
    """``function(**inputs)`` and its gradient for every input agree with ``definition`` in float64."""
    assert_close(jax.jit(differentiated(function))(inputs), expect(differentiated(definition), inputs))


def assert_all_zero(values):
    for leaf in jax.tree.leaves(values):
        np.testing.assert_array_equal(leaf, 0)
