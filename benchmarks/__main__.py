"""Times jxent and its peers on whatever device JAX has."""

import argparse
import importlib.metadata
import os
import platform
import secrets
import time
from pathlib import Path

import jax
import numpy as np

from benchmarks import cases, harness, pages, suites


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("suites", nargs="*", metavar="suite", help=f"any of {', '.join(suites.SUITES)}; by default all but the last")
    add("--seed", type=int, default=secrets.randbelow(10**6), help="repeat the shapes of an earlier run")
    add("--no-torch", action="store_true", help="leave out PyTorch and torch.compile")
    add("--only", default="", metavar="REGEX", help="run only the cases whose name and shape match")
    add("--rounds", type=int, help="the turns that each contender takes, in place of each suite's own number")
    add("--scale", type=float, default=1.0, help="multiply every size by this")
    add("--write", action="store_true", help="fill the tables of benchmarks.md; with logits and heads, draw speed.png")
    add("--docs", type=Path, default=pages.DOCS, metavar="FOLDER", help="where those two files are")
    arguments = parser.parse_args()
    arguments.suites = arguments.suites or list(suites.ON_ANY_DEVICE)
    if unknown := set(arguments.suites) - set(suites.SUITES):
        parser.error(f"no such suite: {', '.join(unknown)}")
    if arguments.write and arguments.only:
        parser.error("--write takes whole suites: leave out --only")
    if arguments.write and "accelerator" in arguments.suites and jax.default_backend() == "cpu":
        parser.error("--write would put a CPU's times in the GPU's table: leave out --write or accelerator")
    return arguments


def device():
    return f"{os.cpu_count()} CPU cores" if jax.default_backend() == "cpu" else jax.devices()[0].device_kind


def setting(arguments):
    packages = ["jax", "optax"] + ["torch"] * (not arguments.no_torch)
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages)
    scale = f" --scale {arguments.scale:g}" * (arguments.scale != 1)
    return f"{device()}, {platform.machine()}; {versions}; `--seed {arguments.seed}{scale}`."


def main():
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch may share the GPU.
    arguments = parse_arguments()
    print(setting(arguments), flush=True)
    harness.measure(cases.sparse((3, 5)), rounds=1)  # So that no case's compile time includes starting the compiler.

    measured = {}
    for name in arguments.suites:
        # Each suite has a stream of its own, so a seed gives it the same shapes whichever others run.
        rng = np.random.default_rng([arguments.seed, *name.encode()])
        run = suites.Run(rng, arguments.scale, arguments.rounds, not arguments.no_torch, arguments.only)
        print(f"\n{name}", flush=True)
        start, rows = time.perf_counter(), []
        for row in suites.SUITES[name](run):
            rows.append(row)
            lines = pages.table(rows).splitlines()
            print(*lines[-1 if len(rows) > 1 else 0 :], sep="\n", flush=True)
        print(f"{name} took {time.perf_counter() - start:.0f} s.", flush=True)
        measured[name] = run.measured
        if arguments.write:
            pages.write(arguments.docs / "benchmarks.md", name, f"{pages.table(rows)}\n\n{setting(arguments)}")

    if arguments.write and {"logits", "heads"} <= set(measured):
        from benchmarks import chart

        chart.draw(measured["logits"] + measured["heads"], arguments.docs / "speed.png", device())


if __name__ == "__main__":
    main()
