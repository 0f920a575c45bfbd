"""The benchmark suites. Each yields the rows of one table, as dictionaries."""

import dataclasses
import importlib.util
import os
import statistics

import jax
import numpy as np

import jxent
import jxent.interop.torch
from benchmarks import cases, sweep
from benchmarks.harness import Case, measure

LOGITS = [
    (cases.sparse, (2048, 32000), {}),
    (cases.sparse, (2048, 32000), {"dtype": "bfloat16"}),
    (cases.sparse, (2048, 32000), {"smoothing": 0.1}),
    (cases.sparse, (4, 21, 512, 512), {"axis": 1}),
    (cases.sparse, (4, 512, 512, 21), {}),
    (cases.sparse, (1_000_000, 10), {}),
    (cases.sparse, (4_000_000, 2), {}),
    (cases.soft, (16384, 1000), {}),
    (cases.binary, (16384, 1000), {}),
]
MORE_LOGITS = [
    (cases.smooth_labels, (2048, 32000), {}),
    (cases.sparse, (512, 128256), {"dtype": "bfloat16"}),
    (cases.kl, (16384, 1000), {}),
]
HEADS = [
    (cases.head, (4096, 256, 32768), {}),
    (cases.head, (4096, 768, 50257), {}),
    (cases.head, (4096, 256, 32768), {"ignored": 0.6}),
    (cases.head, (4096, 768, 30522), {"ignored": 0.85}),
]
HEAD_VARIANTS = [
    (cases.head, (4096, 256, 32768), options) for options in ({"dtype": "bfloat16"}, {"tied": True}, {"frozen": True})
] + [(cases.head_kl, (8192, 256, 32768), {})]
ACCELERATOR = [(cases.sparse, (16384, 131072), {"dtype": dtype}) for dtype in ("bfloat16", "float32")] + [
    (cases.head, shape, {"dtype": "bfloat16", "ignored": ignored})
    for shape in [(32768, 2560, 128256), (8192, 4096, 151936)]
    for ignored in (0.0, 0.6)
]


def row(case, **how):
    """Milliseconds for each contender, then the ratio, memory and compile time of jxent and optax."""
    results = measure(case, **how)
    ours, theirs = results["jxent"], results["optax"]
    cells = {"case": case.name} | {name: results[name].seconds * 1e3 for name in sorted(results, key=_column)}
    cells["optax ÷ jxent"] = theirs.seconds / ours.seconds
    if ours.temporary is not None:
        cells["MiB"] = f"{ours.temporary / 2**20:.0f} / {theirs.temporary / 2**20:.0f}"
        cells["compile s"] = f"{ours.compile_seconds:.2f} / {theirs.compile_seconds:.2f}"
    return cells


def _column(name):
    return ["jxent", "optax", "PyTorch", "torch.compile", "PyTorch chunked", "tokamax", "floor"].index(name)


def rows(table, resize=lambda size: size, **how):
    for make, shape, options in table:
        yield row(make(tuple(max(2, round(resize(size))) for size in shape), **options), **how)


def logits():
    return rows(LOGITS + MORE_LOGITS)


def loss_only():
    yield from rows(LOGITS + MORE_LOGITS, gradient=False)
    yield from rows(HEADS[:1], gradient=False, rounds=3)


def heads():
    return rows(HEADS + HEAD_VARIANTS, rounds=3)


def tokamax():
    """Its chunked loss has no mask, and needs a recent release."""
    if not importlib.util.find_spec("tokamax"):
        return
    fused = importlib.import_module("tokamax").linear_softmax_cross_entropy_loss
    for make, shape, options in HEADS[:2]:
        case = make(shape, **options)
        case.jax["tokamax"] = lambda h, k, y: fused(h, y, k, reduction="mean", implementation="chunked_xla")
        yield row(case, rounds=3, peers=False)


def redrawn():
    rng = np.random.default_rng(2027)

    def resize(size):
        return size * rng.uniform(0.6, 1.3)

    measured = list(rows(LOGITS, resize))
    yield from measured
    yield {"case": "geometric mean", "optax ÷ jxent": statistics.geometric_mean(r["optax ÷ jxent"] for r in measured)}
    fastest = [
        min(r.get(name, np.inf) for name in ("optax", "PyTorch", "torch.compile")) / r["jxent"] for r in measured
    ]
    yield {"case": "the same, for the fastest peer", "optax ÷ jxent": statistics.geometric_mean(fastest)}
    yield from rows(HEADS, resize, rounds=3)


def calls():
    """Small calls, where dispatch is most of the time."""
    small = dataclasses.replace(cases.sparse((256, 10)), torch={}, floor=None)

    def named(suffix, case=small, **how):
        return row(dataclasses.replace(case, name=f"{case.name}, {suffix}"), rounds=15, **how)

    yield named("jit, gradient")
    with jxent.checkify_reports(False):
        yield named("jit, gradient, no checkify reports")
    yield named("eager, gradient", jit=False)
    yield named("eager, loss only", jit=False, gradient=False)
    if importlib.util.find_spec("flax"):
        yield named("jit, gradient", sweep.flax_step())


def interop():
    forms = {"torch": jxent.interop.torch.cross_entropy}
    if importlib.util.find_spec("keras"):
        os.environ["KERAS_BACKEND"] = "jax"
        loss = importlib.import_module("jxent.interop.keras").SparseCategoricalCrossentropy(from_logits=True)
        forms["keras"] = lambda x, y: loss(y, x)
    for shape in [(256, 10), (8192, 1000), (2048, 32000)]:
        case = cases.sparse(shape)
        results = measure(Case(case.name, case.arrays, {"jxent": case.jax["jxent"]} | forms), rounds=15)
        native = results["jxent"].seconds
        yield {"case": case.name, "jxent": native * 1e3} | {f"{k} ÷ native": results[k].seconds / native for k in forms}


def growth():
    """Ten times the positions, the classes or the kept tokens."""
    for make, shape, options in [
        (cases.sparse, (2000, 10000), {}),
        (cases.sparse, (20000, 10000), {}),
        (cases.sparse, (2000, 100000), {}),
        (cases.head, (2048, 256, 8000), {}),
        (cases.head, (20480, 256, 8000), {}),
        (cases.head, (20480, 256, 8000), {"ignored": 0.9}),
        (cases.head, (2048, 256, 80000), {}),
    ]:
        case = make(shape, **options)
        ours = measure(dataclasses.replace(case, jax={"jxent": case.jax["jxent"]}, torch={}, floor=None), rounds=3)[
            "jxent"
        ]
        yield {
            "case": case.name,
            "ms": ours.seconds * 1e3,
            "MiB": ours.temporary / 2**20,
            "compile s": ours.compile_seconds,
        }


def memory():
    """From the compiler's plan: the largest case needs more memory than most machines have."""
    for tokens in (8192, 81920):
        arrays = [jax.ShapeDtypeStruct(*x) for x in [((tokens, 768), "f"), ((768, 50257), "f"), ((tokens,), "int32")]]
        for reduction, finish in [("mean", lambda x: x.mean()), ("none", lambda x: (x * x).sum())]:
            forms = {
                "jxent": lambda h, k, y, r=reduction: jxent.linear_cross_entropy(h, k, y, reduction=r),
                "optax": lambda h, k, y: cases.index_loss(h @ k, y),
            }
            used = {
                name: jax.jit(jax.value_and_grad(lambda *x, f=f, finish=finish: finish(f(*x)), (0, 1)))
                .lower(*arrays).compile().memory_analysis().temp_size_in_bytes / 2**20
                for name, f in forms.items()
            }  # fmt: skip
            yield {
                "case": f"head {tokens}×768×50257, {reduction}",
                **used,
                "optax ÷ jxent": used["optax"] / used["jxent"],
            }


def random_cells(seed=0):
    cells = []
    with jxent.checkify_reports(False):
        for cell in sweep.cells(seed):
            print(*cell, sep="\t", flush=True)
            cells.append(cell)
    for interface in sweep.INTERFACES:
        ranked = sorted((ratio, name) for kind, name, ratio in cells if kind == interface)
        yield {
            "interface": interface,
            "geometric mean": statistics.geometric_mean(ratio for ratio, _ in ranked),
            "below 0.9": f"{sum(ratio < 0.9 for ratio, _ in ranked)} of {len(ranked)}",
            "worst three": "; ".join(f"{name} ({ratio:.2f})" for ratio, name in ranked[:3]),
        }


SUITES = {
    f.__name__: f for f in (logits, loss_only, heads, tokamax, memory, calls, interop, redrawn, growth, random_cells)
}
