"""Times the contenders of one case in turns, after checking that they agree."""

import dataclasses
import functools
import importlib.util
import math
import time
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

torch = importlib.import_module("torch") if importlib.util.find_spec("torch") else None


@dataclasses.dataclass
class Case:
    """One loss, as each contender writes it. "optax" and "optax: other" are two forms, of which the faster counts."""

    name: str
    arrays: tuple
    jax: dict[str, Callable]
    torch: dict[str, Callable] = dataclasses.field(default_factory=dict)
    floor: Callable | None = None  # The work that no contender can avoid for a loss and its gradient.
    differentiated: tuple[int, ...] = (0,)


class Result(NamedTuple):
    seconds: float
    temporary: float | None  # Bytes, as XLA counts them.
    compile_seconds: float


def _jax_runner(function, arrays, jit):
    if not jit:
        return lambda: jax.block_until_ready(function(*arrays)), None
    jitted = jax.jit(function)
    temporary = jitted.lower(*arrays).compile().memory_analysis().temp_size_in_bytes
    return lambda: jax.block_until_ready(jitted(*arrays)), temporary


def _torch_runner(function, case, gradient):
    tensors = [torch.from_dlpack(x).clone() for x in case.arrays]
    tensors = [x if x.is_floating_point() else x.long() for x in tensors]
    inputs = [tensors[i].requires_grad_(gradient) for i in case.differentiated]

    def run():
        loss = function(*tensors)
        result = (loss, torch.autograd.grad(loss, inputs)) if gradient else loss
        if loss.is_cuda:
            torch.cuda.synchronize()
        return result

    return run, None


def _summary(result):
    """The loss and the first rows of each gradient, on the host."""

    def head(x):
        x = x[:64] if x.ndim else x
        return np.asarray(x, np.float32) if isinstance(x, jax.Array) else x.detach().float().cpu().numpy()

    return [head(x) for x in jax.tree.leaves(result)]


def measure(case, gradient=True, jit=True, rounds=5, peers=True):
    """The median time of each contender, the floor included."""
    makers = {}
    for name, function in case.jax.items():
        function = jax.value_and_grad(function, case.differentiated) if gradient else function
        makers[name] = functools.partial(_jax_runner, function, case.arrays, jit)
    if peers and torch and (jax.default_backend() == "cpu" or torch.cuda.is_available()):
        torch.compiler.reset()  # Or it would compile for dynamic shapes from the second case on.
        makers |= {name: functools.partial(_torch_runner, f, case, gradient) for name, f in case.torch.items()}
    if case.floor and gradient:
        makers["floor"] = functools.partial(_jax_runner, case.floor, case.arrays, jit)

    runners, details, expected = {}, {}, None
    exact = jax.default_backend() == "cpu" and all(x.dtype.itemsize >= 4 for x in case.arrays)
    for name, make in makers.items():
        start = time.perf_counter()
        run, temporary = make()
        details[name] = temporary, time.perf_counter() - start
        if name != "floor":
            summary = _summary(run())
            expected = expected or summary
            errors = [float(np.linalg.norm(a - e) / np.linalg.norm(e)) for a, e in zip(summary, expected, strict=True)]
            if not all(error < (1e-3 if exact else 2e-2) for error in errors):
                assert not name.startswith(("jxent", "optax")), f"{case.name}: {name} disagrees by {errors}"
                print(f"{case.name}: {name} is left out, as it disagrees by {errors}")
                continue
        runners[name] = run

    times = {name: [] for name in runners}
    for _ in range(rounds):
        for name, run in runners.items():
            times[name].append(_time(run))
    best = {}
    for name in sorted(times, key=lambda name: -np.median(times[name])):
        best[name.split(":")[0]] = Result(float(np.median(times[name])), *details[name])
    return best


def _time(run):
    # XLA frees a call's buffers during the next one, so the first call pays for another contender: skip it, unless
    # it is too long for that to matter.
    start = time.perf_counter()
    run()
    first = time.perf_counter() - start
    if first > 1:
        return first
    repeats, start = math.ceil(0.02 / first), time.perf_counter()
    for _ in range(repeats):
        run()
    return (time.perf_counter() - start) / repeats
