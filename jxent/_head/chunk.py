"""One chunk of positions: its logits, its losses, and its part of each gradient."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jxent._backend.meshes import Axes
from jxent._head import label_against_rest
from jxent._head.label_against_rest import Attempt, Contest
from jxent._head.matmuls import Head, LogitGradient, Matmuls
from jxent._pytrees import only_where_given, restrict
from jxent._rows.classes import Classes


class Operands(NamedTuple):
    """The inputs of the loop. The same record holds their gradients, and flags for those that are wanted."""

    heads: tuple[Head, ...]
    per_position: Any  # Arrays whose leading axes are the positions.
    shared: Any  # Arrays that every position sees whole.
    label: Any = None  # If given, the loss sees this class's Split and the shift, in place of the one head's logits.

    def map(self, on_positions: Callable[[Array], Any], on_shared: Callable[[Array], Any] = lambda x: x) -> Operands:
        """Apply one function to the arrays that have position axes, and another to the rest."""
        heads = tuple(
            Head(jax.tree.map(on_positions, head.hidden), *jax.tree.map(on_shared, (head.kernel, head.bias)))
            for head in self.heads
        )
        per_position, label = jax.tree.map(on_positions, (self.per_position, self.label))
        return Operands(heads, per_position, jax.tree.map(on_shared, self.shared), label)


class Outputs(NamedTuple):
    """What a position gives. The same record holds their cotangents."""

    loss: Array
    aux: Any = None
    dropped: Array | None = None  # True if the position turned out not to count, and must get no gradient.


type PositionLoss = Callable[[tuple[Any, ...], Any, Any], Outputs]
"""The loss of one position, from its logits under each head, its slice of ``per_position``, and ``shared``."""


class Request(NamedTuple):
    """The gradients to form."""

    cotangents: Outputs | None
    wanted: Operands
    saving: tuple[int, ...] = ()  # The heads for which to keep the logits' gradient, in place of forming the kernel's.

    @classmethod
    def nothing(cls, operands: Operands) -> Request:
        return cls(None, jax.tree.map(lambda _: False, operands))


class Results(NamedTuple):
    outputs: Outputs
    gradients: Operands  # None for those that are not wanted.
    saved: tuple[LogitGradient | None, ...]


class _Gradients(NamedTuple):
    """The gradients for the arguments of a position's loss."""

    logits: tuple[Any, ...]  # A LogitGradient for each head that is wanted.
    per_position: Any
    shared: Any


@dataclasses.dataclass(frozen=True)
class ChunkLoss:
    position_loss: PositionLoss
    matmuls: Matmuls
    class_axes: Axes

    def inputs(self, chunk: Operands, attempt: Attempt | None) -> tuple[Any, Contest | None]:
        """The arguments of ``position_loss`` at each position."""
        logits = tuple(map(self.matmuls.logits, chunk.heads))
        if attempt is None:
            return (logits, chunk.per_position, chunk.shared), None
        contest = label_against_rest.measure(self._classes(chunk), logits[0], chunk.label, attempt)
        return ((contest.split, contest.shift), chunk.per_position, chunk.shared), contest

    def __call__(self, chunk: Operands, request: Request, attempt: Attempt | None) -> tuple[Results, Attempt | None]:
        """The chunk's results and, if it has a ``label``, the attempt to make next."""
        inputs, contest = self.inputs(chunk, attempt)
        if contest is None:
            outputs, gradients = self._on_logits(inputs, request)
            return self._through_matmuls(chunk, request, outputs, gradients), None
        outputs, gradients = self._on_split(chunk, inputs, request, contest)
        return self._through_matmuls(chunk, request, outputs, gradients), contest.next_attempt

    def _on_logits(self, inputs: Any, request: Request) -> tuple[Outputs, _Gradients]:
        logits_wanted = tuple(any(jax.tree.leaves(head)) for head in request.wanted.heads)
        outputs, pull = self._vjp(inputs, logits_wanted, request)
        on_logits, on_positions, on_shared = pull(request.cotangents)
        if (dropped := outputs.dropped) is not None:
            on_logits, on_positions = jax.tree.map(lambda x: select_rows(~dropped, x, 0), (on_logits, on_positions))
        return outputs, _Gradients(jax.tree.map(LogitGradient, on_logits), on_positions, on_shared)

    def _on_split(self, chunk: Operands, inputs: Any, request: Request, contest: Contest) -> tuple[Outputs, _Gradients]:
        head_wanted = any(jax.tree.leaves(request.wanted.heads))
        outputs, pull = self._vjp(inputs, (jax.tree.map(lambda _: head_wanted, contest.split), False), request)
        cotangents = jax.tree.map(lambda x: jnp.where(contest.next_attempt.is_second, 0, x), request.cotangents)
        _, on_positions, on_shared = pull(cotangents)
        on_logits = None
        if head_wanted:
            (slopes, _), _, _ = pull(jax.tree.map(jnp.ones_like, cotangents))
            classes, dtype = self._classes(chunk), self.matmuls.gradient_dtype(chunk.heads[0])
            on_logits = label_against_rest.gradient(classes, contest, chunk.label, slopes, cotangents.loss, dtype)
        return outputs, _Gradients((on_logits,), on_positions, on_shared)

    def _vjp(self, inputs: Any, first_wanted: Any, request: Request) -> tuple[Outputs, Callable[[Outputs | None], Any]]:
        """The outputs, and their pullback to the wanted inputs. It gives None for the others."""

        def losses(inputs: Any) -> tuple[Outputs | None, Outputs]:
            outputs = jax.vmap(self.position_loss, (0, 0, None))(*inputs)
            return only_where_given(request.cotangents, outputs), outputs

        chosen, structure = jax.tree.flatten((first_wanted, request.wanted.per_position, request.wanted.shared))
        restricted, primals = restrict(losses, inputs, chosen)
        _, pull_chosen, outputs = jax.vjp(restricted, *primals, has_aux=True)

        def pull(cotangents: Outputs | None) -> Any:
            pulled = iter(pull_chosen(cotangents))
            return jax.tree.unflatten(structure, [next(pulled) if is_chosen else None for is_chosen in chosen])

        return outputs, pull

    def _through_matmuls(self, chunk: Operands, request: Request, outputs: Outputs, gradients: _Gradients) -> Results:
        on_heads, saved = [], []
        for i, (head, wants, on_logits) in enumerate(
            zip(chunk.heads, request.wanted.heads, gradients.logits, strict=True)
        ):
            is_saved = i in request.saving
            on_hidden = self.matmuls.hidden_gradient(head, on_logits) if wants.hidden else None
            on_kernel = self.matmuls.kernel_gradient(head, on_logits) if wants.kernel and not is_saved else None
            on_heads.append(Head(on_hidden, on_kernel, self.matmuls.bias_gradient(on_logits) if wants.bias else None))
            saved.append(on_logits.narrowed(self.matmuls.gradient_dtype(head)) if is_saved else None)
        on_operands = Operands(tuple(on_heads), gradients.per_position, gradients.shared)
        return Results(outputs, jax.tree.map(self._widened, on_operands), tuple(saved))

    def _classes(self, chunk: Operands) -> Classes:
        return Classes(chunk.heads[0].shape[-1], self.class_axes)

    def _widened(self, gradient: Array) -> Array:
        """A sum over many chunks would stall in half precision."""
        return gradient.astype(self.matmuls.dtype) if gradient.dtype.itemsize < 4 else gradient


def select_rows(chosen: Array, rows: Array, other: Any) -> Array:
    return jnp.where(chosen.reshape(-1, *[1] * (rows.ndim - 1)), rows, other)
