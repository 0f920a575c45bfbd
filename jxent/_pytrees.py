"""Records that pass through JAX transformations, and differentiating only some of their arrays."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, dataclass_transform

import jax
from jax import Array


def static() -> Any:
    """Mark a field as part of the structure: a new value compiles anew."""
    return dataclasses.field(metadata={"static": True})


@dataclass_transform(frozen_default=True, field_specifiers=(static,))
def record[T](cls: type[T]) -> type[T]:
    """Make ``cls`` a frozen dataclass whose fields are pytree children."""
    return jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True)(cls))


def is_none(value: Any) -> bool:
    return value is None


def only_where_given[T](cotangents: Any, values: T) -> T:
    """``values``, with None wherever the same record of ``cotangents`` has None."""
    return jax.tree.map(lambda c, value: None if c is None else value, cotangents, values, is_leaf=is_none)


def restrict[T](
    function: Callable[[Any], T], tree: Any, chosen: Sequence[bool]
) -> tuple[Callable[..., T], list[Array]]:
    """``function`` as a function of the ``chosen`` leaves of ``tree`` alone, and those leaves."""
    leaves, structure = jax.tree.flatten(tree)

    def restricted(*values: Array) -> T:
        given = iter(values)
        return function(
            jax.tree.unflatten(structure, [next(given) if c else x for x, c in zip(leaves, chosen, strict=True)])
        )

    return restricted, [x for x, c in zip(leaves, chosen, strict=True) if c]
