"""Writes results into docs/benchmarks.md, and draws its chart."""

import importlib.metadata
import os
import platform
import re
from pathlib import Path

import jax

DOCS = Path(__file__).parent.parent / "docs"


def text(value):
    if isinstance(value, str):
        return value
    return f"{value:.0f}" if value >= 100 else f"{value:#.3g}".rstrip(".")


def table(rows):
    columns = list(dict.fromkeys(name for row in sorted(rows, key=len, reverse=True) for name in row))
    lines = [columns, ["---"] * len(columns), *([text(row.get(name, "")) for name in columns] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def setting():
    installed = {package.name.lower(): package.version for package in importlib.metadata.distributions()}
    versions = ", ".join(
        f"{name} {installed[name]}" for name in ("jax", "optax", "torch", "tokamax") if name in installed
    )
    return f"{jax.devices()[0].device_kind}, {platform.machine()}, {os.cpu_count()} cores; {versions}."


def write(suite, rows):
    page, start, end = DOCS / "benchmarks.md", f"<!-- {suite} -->", f"<!-- /{suite} -->"
    section = f"{start}\n{table(rows)}\n\n{setting()}\n{end}"
    page.write_text(re.sub(f"{start}.*{end}", lambda _: section, page.read_text(), flags=re.S))


def chart(rows):
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(figsize=(8, 0.33 * len(rows) + 1), layout="constrained")
    for shift, peer in [(-0.2, "optax"), (0.2, "torch.compile")]:
        timed = {i + shift: row[peer] / row["jxent"] for i, row in enumerate(rows) if peer in row}
        axes.bar_label(axes.barh(list(timed), list(timed.values()), 0.4, label=peer), fmt="%.1f", padding=2, size=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(rows)), [row["case"] for row in rows], size=9)
    axes.set(xlabel="peer's time ÷ jxent's, loss and gradient (above 1, jxent is faster)", ylim=(len(rows) - 0.5, -0.5))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(DOCS / "speed.png", dpi=110)
