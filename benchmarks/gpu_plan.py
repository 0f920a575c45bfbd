"""Compiles jxent and optax for H100s, with no GPU, and reports the compiler's plans. Nothing is run or timed.

It needs JAX's CUDA plug-in, which ``make gpu-plan`` installs. The table in docs/benchmarks.md is the record.
"""

import argparse
import concurrent.futures
import dataclasses
import functools
import itertools
import math
import os
import re
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from benchmarks import cases, hlo, pages
from benchmarks.harness import temporary_mib

PAGE, SECTION = pages.DOCS / "benchmarks.md", "gpu-plan"
_SLACK = 1.01  # A few small buffers more are not a worse plan.

# XLA's description of an 80 GB H100 SXM, in the text form of its GpuTargetConfigProto.
_H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
runtime_version { major: 12 minor: 9 }
dnn_version_info { major: 9 minor: 7 }
gpu_device_info {
  cuda_compute_capability { major: 9 }
  clock_rate_ghz: 1.98
  core_count: 132
  fpus_per_core: 128
  threads_per_warp: 32
  threads_per_block_limit: 1024
  threads_per_core_limit: 2048
  registers_per_block_limit: 65536
  registers_per_core_limit: 65536
  block_dim_limit_x: 2147483647
  block_dim_limit_y: 65535
  block_dim_limit_z: 65535
  shared_memory_per_block: 49152
  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  l2_cache_size: 52428800
  device_memory_size: 84929347584
  memory_bandwidth: 3352320000000
}
"""


class Layout(NamedTuple):
    name: str
    mesh: tuple[int, int]  # The sizes of "data" and "model".
    kernel: P


ONE = Layout("1", (1, 1), P())
FSDP = Layout("8, FSDP", (8, 1), P("data"))
DATA_AND_MODEL = Layout("4 data × 2 model", (4, 2), P(None, "model"))


@dataclasses.dataclass(frozen=True)
class Subject:
    name: str
    make: Callable  # A function of ``cases``.
    shape: tuple[int, ...]  # Positions, for a head its features, and classes.
    layout: Layout = ONE
    options: dict = dataclasses.field(default_factory=dict)

    @property
    def is_head(self):
        return len(self.shape) == 3

    def key(self):
        return {"Case": self.name, "Shape": cases.describe(self.shape), "Devices": self.layout.name}

    def case(self):
        axes = {"class_axis_name": "model"} if self.is_head and self.layout.mesh[1] > 1 else {}
        return self.make(self.shape, "bfloat16", **self.options, **axes)

    def specs(self):
        """A head's inputs are hidden states and kernels in turn, and perhaps labels."""
        if self.is_head:
            return [self.layout.kernel if i % 2 else P("data") for i in range(len(self.case().inputs))]
        return [P("data", "model"), P("data")]


_LOGITS, _HEAD = (16384, 128256), (32768, 2560, 128256)
SUBJECTS = [
    Subject("Logits", cases.sparse, _LOGITS),
    Subject("Logits, with `Aux`", cases.with_aux, _LOGITS),
    Subject("Logits, smoothing and z-loss", cases.sparse, _LOGITS, options={"label_smoothing": 0.1, "z_loss": 1e-4}),
    Subject("Logits, softcap", cases.sparse, _LOGITS, options={"softcap": 30.0}),
    Subject("Logits, all those, a temperature and the entropy", cases.with_every_option, _LOGITS),
    Subject("Head", cases.head, _HEAD),
    Subject("Head, z-loss", cases.head, _HEAD, options={"z_loss": 1e-4}),
    Subject("Head, softcap", cases.head, _HEAD, options={"softcap": 30.0}),
    Subject("Head, softcap and smoothing", cases.head, _HEAD, options={"softcap": 30.0, "label_smoothing": 0.1}),
    Subject("Head", cases.head, (8192, 4096, 151936)),
    Subject("Head", cases.head, (32768, 768, 50257)),
    Subject("Distillation head", cases.distillation_head, _HEAD),
    *(
        Subject(name, make, shape, layout)
        for layout in (FSDP, DATA_AND_MODEL)
        for name, make, shape in [
            ("Logits", cases.sparse, (131072, 128256)),
            ("Head", cases.head, (131072, 4096, 128256)),
            ("Distillation head", cases.distillation_head, (131072, 2560, 128256)),
        ]
    ),
]


@functools.cache
def _devices():
    jax.devices()  # Starting the CPU's back end is what registers the CUDA plug-in.
    return topologies.get_topology_desc(platform="cuda", topology="1x1x8", target_config=_H100).devices


def _compile(subject, form):
    case, sizes = subject.case(), subject.layout.mesh
    mesh = Mesh(np.reshape(_devices()[: math.prod(sizes)], sizes), ("data", "model"))
    shardings = [NamedSharding(mesh, spec) for spec in subject.specs()]
    # Each gradient must end up laid out as its input is, as an optimiser needs it.
    step = jax.jit(case.step(form), out_shardings=(None, tuple(shardings[i] for i in case.differentiated)))
    shapes = [x.abstract(sharding) for x, sharding in zip(case.inputs, shardings, strict=True)]
    return step.trace(*shapes).lower(lowering_platforms=("cuda",)).compile()


def _passes(subject, form, program):
    classes, kernel_rows = subject.shape[-1], set()
    if subject.is_head:
        # A chunk of logits can have a kernel's shape. With a few features less the two can be told apart.
        subject = dataclasses.replace(subject, shape=(subject.shape[0], subject.shape[1] - 64, classes))
        program = hlo.parse(_compile(subject, form).as_text())
        kernel_rows = {x.shape[0] // parts for x in subject.case().inputs[1::2] for parts in (1, 2, 4, 8)}

    def is_logits(array):
        rows = array.rows_of(classes) or array.rows_of(classes // subject.layout.mesh[1])
        return rows > 1 and rows not in kernel_rows

    return hlo.Traffic(program, is_logits).passes()


class Plan(NamedTuple):
    passes: list[hlo.Pass]
    temporary_mib: float
    collectives: list[hlo.Collective]

    def cells(self):
        mib, looped = sum(x.size for x in self.collectives) / 2**20, sum(x.in_loop for x in self.collectives)
        collectives = f"{len(self.collectives)} ({mib:,.0f} MiB)" + f", {looped} in loops" * bool(looped)
        return {
            "Bytes per logit": str(hlo.bytes_per_logit(self.passes)),
            "MiB": f"{self.temporary_mib:,.0f}",
            "Collectives": collectives if self.collectives else "0",
        }


def plan(subject, form):
    compiled = _compile(subject, form)
    program = hlo.parse(compiled.as_text())
    return Plan(_passes(subject, form, program), temporary_mib(compiled), list(hlo.collectives(program)))


def _row(subject, plans):
    cells = {form: each.cells() for form, each in plans.items()}
    return subject.key() | {f"{name}, {form}": cells[form][name] for name in cells["jxent"] for form in cells}


def _numbers(cell):
    return [int(digits.replace(",", "")) for digits in re.findall(r"\d+(?:,\d{3})*", cell)]


def regressions(rows, recorded_rows):
    """A sentence for each of the cells in ``rows`` that is worse than the record's."""
    for row in rows:
        key = {name: row[name] for name in SUBJECTS[0].key()}
        title = "; ".join(key.values())
        recorded = next((other for other in recorded_rows if key.items() <= other.items()), None)
        if recorded is None:
            yield f"{title}: it has no recorded plan."
            continue
        for column in row.keys() - key.keys():
            pairs = itertools.zip_longest(_numbers(row[column]), _numbers(recorded[column]), fillvalue=0)
            if any(now > _SLACK * before for now, before in pairs):
                yield f"{title}: '{column}' went from {recorded[column]} to {row[column]}."


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_plan", description=__doc__)
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--write", action="store_true", help="record the plans")
    mode.add_argument("--check", action="store_true", help="fail if one of jxent's plans is worse than the record")
    mode.add_argument("--explain", metavar="REGEX", help="list the kernels of the cases whose name and devices match")
    arguments = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    _devices()

    subjects = [x for x in SUBJECTS if re.search(arguments.explain or "", "; ".join(x.key().values()), re.I)]
    forms = ["jxent"] if arguments.check else ["jxent", "optax"]
    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        plans = list(pool.map(lambda subject: {form: plan(subject, form) for form in forms}, subjects))
    rows = list(map(_row, subjects, plans, strict=True))
    print(pages.table(rows))

    if arguments.explain:
        for subject, its_plans in zip(subjects, plans, strict=True):
            for form, its_plan in its_plans.items():
                print(f"\n{form}: {'; '.join(subject.key().values())}. Bytes per logit of each kernel:")
                print(*(f"{each.bytes_per_logit:4}  {each.kernel}" for each in its_plan.passes), sep="\n")
    if arguments.write:
        pages.write(PAGE, SECTION, f"{pages.table(rows)}\n\nCompiled by jax {jax.__version__} for an 80 GB H100.")
    if arguments.check and (worse := list(regressions(rows, pages.rows_of(pages.read(PAGE, SECTION))))):
        raise SystemExit("\n".join([*worse, "If that is intended, record the new plans with `make gpu-plan`."]))


if __name__ == "__main__":
    main()
