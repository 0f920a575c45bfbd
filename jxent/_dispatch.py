"""Run the body of a loss as one compiled function, then report its bad values."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import Array
from jax.sharding import PartitionSpec as P

from jxent import _inputs, _sharding
from jxent._faults import Fault, merged_under_vmap, report
from jxent._metrics import Aux

Result = tuple[Array, Aux | None, list[Fault]]


def run(body: Callable[..., Result], predictions: Any, *arguments: Any, class_axis: int | None, **fixed: Any) -> Any:
    """``body(predictions, *arguments, **fixed)``.

    The results lie like the first array in ``predictions`` (logits, or a head's hidden states), less ``class_axis``.
    Compiling here makes an eager call one dispatch, and lets it fuse as it would under the caller's ``jit``.
    """
    loss, aux, faults = _compiled(body, class_axis, tuple(fixed.items()), predictions, *arguments)
    # checkify sorts a batch of reports, which it cannot do along an Explicit mesh axis.
    report(merged_under_vmap(faults) if _sharding.mesh_of(predictions).explicit_axes else faults)
    return loss if aux is None else (loss, aux)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _compiled(body: Callable[..., Result], class_axis: int | None, fixed: Any, *arguments: Any) -> Result:
    spec = _sharding.spec_of(jax.tree.leaves(arguments)[0])
    per_position = P(*(spec if class_axis is None else _inputs.without(spec, class_axis)))

    def by_rank(*arguments: Any) -> tuple[Any, Any]:
        loss, aux, faults = body(*arguments, **dict(fixed))
        return ((None, aux), (loss, faults)) if loss.ndim == 0 else ((loss, aux), (None, faults))

    (losses, aux), (loss, faults) = _sharding.with_auto_axes(by_rank, (per_position, P()), *arguments)
    return losses if loss is None else loss, aux, faults
