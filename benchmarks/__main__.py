"""Runs the benchmarks on whatever device JAX has. Peers that are not installed are left out."""

import argparse
import os

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the GPU.

from benchmarks import report, suites

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("suites", nargs="*", metavar="suite", help=f"any of {', '.join(suites.SUITES)}; all by default")
parser.add_argument("--write", action="store_true", help="update docs/benchmarks.md and its chart")
parser.add_argument("--accelerator", type=float, metavar="SCALE", help="run accelerator sizes instead, times SCALE")
arguments = parser.parse_args()
if unknown := set(arguments.suites) - set(suites.SUITES):
    parser.error(f"no such suite: {', '.join(unknown)}")

print(report.setting())
if arguments.accelerator:
    for row in suites.rows(suites.ACCELERATOR, lambda size: size * arguments.accelerator, peers=False):
        print(report.table([row]), end="\n\n", flush=True)
else:
    results = {}
    for name in arguments.suites or suites.SUITES:
        results[name] = list(suites.SUITES[name]())
        if not results[name]:  # Its peer is not installed.
            continue
        print(f"\n{name}\n{report.table(results[name])}", flush=True)
        if arguments.write:
            report.write(name, results[name])
    if arguments.write and {"logits", "heads"} <= set(results):
        report.chart(results["logits"] + results["heads"][: len(suites.HEADS)])
