"""Bad values: an error where they are concrete, a checkify report where they are traced."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import checkify

from jxent._pytree import pytree, static

checkify_reports = jax.make_user_context(default_value=True)
"""``with checkify_reports(False):`` leaves the ``checkify`` reports out of traced losses.

A report is a JAX effect. It adds no computation, but a jitted function with an effect is dispatched from Python
and its export cannot be serialised. Bad values give NaN either way.
"""


class Check(NamedTuple):
    """A rule on values. ``bad`` and ``value`` broadcast against the positions."""

    bad: Array
    value: Array
    message: str | None  # Has one {} for the value. Without a message, the result is NaN but no error.


@pytree
class Fault:
    """The outcome of a check, small enough to leave a compiled function."""

    found: Array
    value: Array
    message: str = static()


def find(checks: Sequence[Check], counts: Array) -> list[Fault]:
    """Apply checks to the positions that count."""
    return [_fault(bad & counts, lax.stop_gradient(value), message) for bad, value, message in checks if message]


def _fault(bad: Array, value: Array, message: str) -> Fault:
    if jnp.issubdtype(value.dtype, jnp.integer):
        lowest = jnp.asarray(jnp.iinfo(value.dtype).min, value.dtype)
        return Fault(bad.any(), jnp.where(bad, value, lowest).max(initial=lowest), message)
    # XLA's CPU maximum can skip NaN, so the pass that finds a bad value also looks for that one.
    verdict = jnp.where(bad, 1 + jnp.isnan(value).astype(jnp.uint8), 0).max(initial=0)
    worst = jnp.where(bad, value, -jnp.inf).max(initial=-jnp.inf)
    return Fault(verdict > 0, jnp.where(verdict == 2, jnp.nan, worst), message)


def merged_under_vmap(faults: list[Fault]) -> list[Fault]:
    """The same faults, except that ``vmap`` gives one of each for its whole batch."""
    if not any(isinstance(fault.found, jax.core.Tracer) for fault in faults):
        return faults
    identity = jax.custom_batching.custom_vmap(lambda faults: faults)

    @identity.def_vmap
    def merge(_: int, __: Any, faults: list[Fault]) -> tuple[list[Fault], Any]:
        merged = merged_under_vmap([_fault(fault.found, fault.value, fault.message) for fault in faults])
        return merged, jax.tree.map(lambda _: False, merged)

    return identity(faults)


def report(faults: Sequence[Fault]) -> None:
    """Raise for a concrete fault; leave a traced one for ``checkify``."""
    for fault in faults:
        if not isinstance(fault.found, jax.core.Tracer):
            if fault.found:
                raise ValueError(fault.message.format(fault.value))
        elif checkify_reports.value:
            checkify.debug_check(~fault.found, fault.message, fault.value)
