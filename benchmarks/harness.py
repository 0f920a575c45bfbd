"""Times the contenders of one case in turns, after checking that they agree."""

import dataclasses
import math
import time
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

FLOOR = "floor"
_COMPARED = 2**20  # The entries of each result that the contenders must agree on.
_SHORTEST_TURN = 0.02  # Seconds. Quicker calls are repeated.
_LONG_CALL = 0.5  # Seconds.


@dataclasses.dataclass(frozen=True)
class Case:
    """One loss, as each contender writes it. "optax" and "optax: other" are two forms, of which the faster counts."""

    name: str
    shape: str
    inputs: tuple  # Pytrees of ``Input``.
    forms: dict[str, Callable]
    differentiated: tuple[int, ...] = (0,)  # Empty for the value alone.
    in_torch: Callable | None = None  # It takes ``torch.nn.functional``, then the tensors.
    floor: Callable | None = None  # The work that no contender can avoid for the loss and its gradients.
    jit: bool = True

    @property
    def title(self):
        return f"{self.name}, {self.shape}"

    def step(self, form):
        return jax.value_and_grad(self.forms[form], self.differentiated) if self.differentiated else self.forms[form]


class Result(NamedTuple):
    seconds: np.ndarray  # One time for each round.
    temporary_mib: float | None = None  # These three are known only under ``jit``.
    output_mib: float | None = None
    compile_seconds: float | None = None


class _Contender(NamedTuple):
    run: Callable
    plan: tuple = ()  # The fields of ``Result`` after the first.


def temporary_mib(compiled):
    return compiled.memory_analysis().temp_size_in_bytes / 2**20


def measure(case, rounds, torch_peers=()):
    """Each contender's ``Result``, the floor's included. ``torch_peers`` may hold "PyTorch" and "torch.compile"."""
    rng = np.random.default_rng(0)
    arrays = jax.tree.map(lambda x: x.make(rng), case.inputs)
    contenders = {form: _in_jax(case.step(form), arrays, case.jit) for form in case.forms}
    if case.in_torch:
        contenders |= {peer: _in_torch(case, arrays, compiled=peer == "torch.compile") for peer in torch_peers}
    _check_agreement(case, contenders, arrays)
    if case.floor:
        contenders[FLOOR] = _in_jax(case.floor, arrays, jit=True)

    turns = np.array([[_time(contender.run) for contender in contenders.values()] for _ in range(rounds)])
    results = {}
    for (form, contender), seconds in zip(contenders.items(), turns.T, strict=True):
        name = form.split(":")[0]
        if name not in results or np.median(seconds) < np.median(results[name].seconds):
            results[name] = Result(seconds, *contender.plan)
    return results


def _in_jax(function, arrays, jit):
    if not jit:
        return _Contender(lambda: jax.block_until_ready(function(*arrays)))
    # Time the jitted function rather than the executable, because its dispatch is what a user pays for.
    jitted, start = jax.jit(function), time.perf_counter()
    compiled = jitted.lower(*arrays).compile()
    compile_seconds = time.perf_counter() - start
    plan = temporary_mib(compiled), compiled.memory_analysis().output_size_in_bytes / 2**20, compile_seconds
    return _Contender(lambda: jax.block_until_ready(jitted(*arrays)), plan)


def _in_torch(case, arrays, compiled):
    import torch

    tensors = [torch.from_dlpack(x).clone() for x in arrays]
    tensors = [x.long() if x.dtype == torch.int32 else x for x in tensors]
    differentiated = [tensors[i].requires_grad_() for i in case.differentiated]
    function = case.in_torch
    if compiled:
        torch.compiler.reset()  # Or it would compile for dynamic shapes from the second case on.
        function = torch.compile(function)

    def run():
        loss = function(torch.nn.functional, *tensors)
        gradients = torch.autograd.grad(loss, differentiated)
        if loss.is_cuda:
            torch.cuda.synchronize()
        return loss, gradients

    return _Contender(run)


def _check_agreement(case, contenders, arrays):
    """This is also each contender's warm-up."""
    is_exact = jax.default_backend() == "cpu" and all(x.dtype != "bfloat16" for x in jax.tree.leaves(arrays))
    tolerance = 1e-3 if is_exact else 2e-2
    samples = {name: list(map(_sample, jax.tree.leaves(contender.run()))) for name, contender in contenders.items()}
    for name, sample in samples.items():
        for i, (actual, expected) in enumerate(zip(sample, samples["jxent"], strict=True)):
            error, size = np.linalg.norm(actual - expected), np.linalg.norm(expected)
            if not error <= tolerance * size:
                raise AssertionError(f"{case.title}: result {i} of {name} is {error:.3g} from jxent's, of {size:.3g}.")


def _sample(x):
    if isinstance(x, jax.Array):
        return np.asarray(x.ravel()[:_COMPARED], np.float64)
    return x.detach().flatten()[:_COMPARED].double().cpu().numpy()


def _time(run):
    def mean_of(repeats):
        start = time.perf_counter()
        for _ in range(repeats):
            run()
        return (time.perf_counter() - start) / repeats

    # XLA frees a call's buffers during the next one, so a turn's first call pays for another contender. Skip it,
    # unless it is too long for that to matter.
    first = mean_of(1)
    return first if first > _LONG_CALL else mean_of(math.ceil(_SHORTEST_TURN / first))
