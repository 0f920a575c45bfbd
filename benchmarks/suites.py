"""The benchmark suites. Each takes a ``Run`` and yields the rows of one table."""

import dataclasses
import functools
import re

import jax
import numpy as np

import jxent
from benchmarks import cases, recipes, sweep
from benchmarks.harness import FLOOR, measure, temporary_mib
from benchmarks.pages import number

_PEERS = "optax", "PyTorch", "torch.compile"


@dataclasses.dataclass
class Run:
    """The settings of one suite's run, and what it has measured."""

    rng: np.random.Generator
    scale: float = 1.0
    rounds: int | None = None
    with_torch: bool = True
    only: str = ""
    measured: list = dataclasses.field(default_factory=list)  # Each case, with its results.

    def scaled(self, *shape):
        return tuple(max(2, round(size * self.scale)) for size in shape)

    def draw(self, *shape):
        """A shape near this one, so that no code can be tuned to the benchmark's sizes."""
        return self.scaled(*(size * self.rng.uniform(0.7, 1.2) for size in shape))

    def wants(self, title):
        return re.search(self.only, title, re.I)

    def measure(self, all_cases, rounds, torch_peers=()):
        for case in all_cases:
            if self.wants(case.title):
                results = measure(case, self.rounds or rounds, torch_peers if self.with_torch else ())
                self.measured.append((case, results))
                yield case, results


def speedups(results, *peers):
    """In each round, the time of the fastest of these peers over jxent's."""
    fastest = min((results[peer].seconds for peer in peers if peer in results), key=np.median)
    return fastest / results["jxent"].seconds


def _spread(ratios):
    return f"{np.median(ratios):.2f} ({min(ratios):.2f}–{max(ratios):.2f})"


def _geometric_mean(ratios_by_case):
    return np.exp(np.log(ratios_by_case).mean(axis=0))


def _milliseconds(case, results):
    return {"Case": case.name, "Shape": case.shape, "jxent, ms": number(1e3 * np.median(results["jxent"].seconds))}


def _against_peers(results):
    return {f"vs {peer}": _spread(speedups(results, peer)) for peer in _PEERS if peer in results}


def _memory(results, peer):
    return f"{results['jxent'].temporary_mib:,.0f} / {results[peer].temporary_mib:,.0f}"


def _speed_and_memory(case, results):
    over_floor = {"Time ÷ floor": _spread(1 / speedups(results, FLOOR))} if FLOOR in results else {}
    return _milliseconds(case, results) | _against_peers(results) | over_floor | {"MiB": _memory(results, "optax")}


def _full_row(case, results):
    compile_times = f"{results['jxent'].compile_seconds:.2f} / {results['optax'].compile_seconds:.2f}"
    return _speed_and_memory(case, results) | {"Compile, s": compile_times}


def logits(run):
    sparse, soft, binary = (functools.partial(make, ignored=0.1) for make in (cases.sparse, cases.soft, cases.binary))
    nine = [
        sparse(run.draw(2048, 32000), name="Large vocabulary"),
        sparse(run.draw(2048, 32000), "bfloat16", name="Large vocabulary in bfloat16"),
        sparse(run.draw(2048, 32000), name="Label smoothing", label_smoothing=0.1),
        sparse(run.draw(4, 21, 512, 512), name="Segmentation, classes first", axis=1),
        sparse(run.draw(4, 512, 512, 21), name="Segmentation, classes last"),
        sparse(run.draw(1_000_000, 10), name="Few classes"),
        sparse((*run.draw(4_000_000), 2), name="Two classes"),
        soft(run.draw(16384, 1000)),
        binary(run.draw(16384, 1000), name="Multi-label"),
    ]
    for case, results in run.measure(nine, 5, ["PyTorch", "torch.compile"]):
        yield _full_row(case, results)
    if not run.measured:
        return

    def mean_against(*peers):
        return _spread(_geometric_mean([speedups(results, *peers) for _, results in run.measured]))

    peers = [peer for peer in _PEERS if peer in run.measured[0][1]]
    yield {"Case": "**Geometric mean**"} | {f"vs {peer}": mean_against(peer) for peer in peers}
    if len(peers) > 1:
        yield {"Case": f"**Against each case's fastest peer: {mean_against(*peers)}**"}


def heads(run):
    five = [
        cases.head(run.draw(4096, 256, 32768), name="LM head"),
        cases.head(run.draw(4096, 768, 50257), name="LM head, more features"),
        cases.head(run.draw(4096, 256, 32768), "bfloat16", name="LM head in bfloat16"),
        cases.head(run.draw(4096, 256, 32768), name="LM head, 60% of tokens ignored", ignored=0.6),
        cases.head(run.draw(4096, 768, 30522), name="LM head, 85% of tokens ignored", ignored=0.85),
    ]
    for case, results in run.measure(five, 3, ["torch.compile"]):
        yield _full_row(case, results)


def recipes_on_heads(run):
    on_tokens = [
        recipes.plain,
        recipes.grpo,
        recipes.live_teacher,
        recipes.top_k_teacher,
        recipes.dpo,
        recipes.lora,
        recipes.int8,
    ]
    all_cases = [make(run.draw(2048, 256, 32768)) for make in on_tokens]
    all_cases += [make(run.draw(8192, 256)) for make in (recipes.clip, recipes.siglip)]
    for case, results in run.measure(all_cases, 3):
        [peer] = set(results) - {"jxent"}
        comparison = {"Against": peer, "Speed-up": _spread(speedups(results, peer)), "MiB": _memory(results, peer)}
        yield _milliseconds(case, results) | comparison


def every_function(run):
    """Prints every cell, worst first, and yields a summary for each way of calling."""
    cells = []
    try:
        for call, case in sweep.cells(run.rng, run.scale):
            if run.wants(f"{call}: {case.title}"):
                results = measure(case, run.rounds or 3)
                cells.append((speedups(results, "optax"), call, case, results))
    finally:  # An interrupted sweep still shows what it has measured.
        cells.sort(key=lambda cell: np.median(cell[0]))
        for ratios, call, case, results in cells:
            print(f"{_spread(ratios):22}{_milliseconds(case, results)['jxent, ms']:>8} ms  {call}: {case.title}")

    for call in sweep.CALLS:
        if ranked := [(ratios, case) for ratios, its_call, case, _ in cells if its_call == call]:
            yield {
                "Call": call,
                "vs optax, geometric mean": _spread(_geometric_mean([ratios for ratios, _ in ranked])),
                "Cases below 0.9": f"{sum(np.median(ratios) < 0.9 for ratios, _ in ranked)} of {len(ranked)}",
                "The worst three": "<br>".join(f"{np.median(r):.2f}: {case.title}" for r, case in ranked[:3]),
            }


def small(run):
    tiny = dataclasses.replace(cases.sparse((*run.draw(256), 10)), floor=None)
    all_cases = [
        cases.training_step((*run.draw(32, 64, 64), 10)),
        cases.training_step((*run.draw(256, 784, 256), 10)),
        dataclasses.replace(tiny, name="Loss and gradient"),
        dataclasses.replace(tiny, name="Loss and gradient, eager", jit=False),
        dataclasses.replace(tiny, name="Loss only, eager", jit=False, differentiated=()),
    ]
    for case, results in run.measure(all_cases, 15):
        yield _milliseconds(case, results) | _against_peers(results)


def _squared(losses):
    return (losses**2).sum()


def _under_vmap(loss):
    return lambda hidden, kernel, labels: jax.vmap(loss, (0, None, 0))(hidden, kernel, labels).mean()


def _in_scan(loss):
    return lambda hidden, kernel, labels: jax.lax.map(lambda x: loss(x[0], kernel, x[1]), (hidden, labels)).mean()


def memory(run):
    """From the compiler's plan, so nothing runs and the shapes are fixed."""
    head = cases.head(run.scaled(8192, 768, 50257))
    sequences = cases.head(run.scaled(32, 128, 768, 50257))
    unreduced = {
        "jxent": lambda *arrays: _squared(jxent.linear_cross_entropy(*arrays, reduction="none")),
        "optax": lambda hidden, kernel, labels: _squared(cases.index_loss(hidden @ kernel, labels)),
    }

    def transformed(name, transform):
        forms = {form: transform(loss) for form, loss in sequences.forms.items()}
        return dataclasses.replace(sequences, name=name, forms=forms)

    for case in [
        head,
        cases.head(run.scaled(81920, 768, 50257), name="Head, ten times the tokens"),
        dataclasses.replace(head, name='Head with `reduction="none"`', forms=unreduced),
        cases.distillation_head(run.scaled(8192, 768, 50257)),
        transformed("Head under `vmap` over sequences", _under_vmap),
        transformed("Head in a `scan` over sequences", _in_scan),
        transformed("The same with `checkpoint`", lambda loss: _in_scan(jax.checkpoint(loss))),
    ]:
        if run.wants(case.title):
            shapes = [x.abstract() for x in case.inputs]
            used = {form: temporary_mib(jax.jit(case.step(form)).lower(*shapes).compile()) for form in case.forms}
            yield {"Case": case.name, "Shape": case.shape} | {f"{form}, MiB": f"{used[form]:,.0f}" for form in used}


def accelerator(run):
    """The shapes are fixed, to be those of real models and of the GPU plan."""
    logits_shape, head_shape = run.scaled(16384, 128256), run.scaled(32768, 2560, 128256)
    sparse, head = functools.partial(cases.sparse, ignored=0.1), functools.partial(cases.head, dtype="bfloat16")
    all_cases = [
        sparse(logits_shape, "bfloat16", name="Logits"),
        sparse(run.scaled(8192, 128256), name="Logits"),
        sparse(logits_shape, "bfloat16", name="Logits, smoothing and z-loss", label_smoothing=0.1, z_loss=1e-4),
        sparse(logits_shape, "bfloat16", name="Logits, softcap", softcap=30.0),
        cases.with_aux(logits_shape, "bfloat16", name="Logits, with `Aux`"),
        sparse(run.scaled(32, 21, 512, 512), name="Segmentation, classes first", axis=1),
        sparse(run.scaled(32, 512, 512, 21), name="Segmentation, classes last"),
        cases.soft(run.scaled(131072, 1000), ignored=0.1),
        cases.binary(run.scaled(131072, 1000), name="Multi-label", ignored=0.1),
        head(head_shape),
        head(run.scaled(8192, 4096, 151936)),
        head(run.scaled(32768, 768, 50257)),
        head(head_shape, name="Head, 60% of tokens ignored", ignored=0.6),
        cases.distillation_head(head_shape, "bfloat16"),
    ]
    for case, results in run.measure(all_cases, 5, ["torch.compile"]):
        yield _speed_and_memory(case, results)


ON_ANY_DEVICE = {
    "logits": logits,
    "heads": heads,
    "recipes": recipes_on_heads,
    "sweep": every_function,
    "small": small,
    "memory": memory,
}
SUITES = ON_ANY_DEVICE | {"accelerator": accelerator}
