"""Time farspan beside its peers. Each part prints a Markdown table, and writes benchmarks/results/PART.json."""

import json
import os
from collections.abc import Iterable
from importlib import import_module, metadata
from pathlib import Path

import click
import cpuinfo
import torch

from benchmarks.step import product_rate

PARTS = ["headline", "compiled", "breakdown", "train", "features", "attention", "sft", "recompute", "balance"]
PARTS += ["long", "chunks", "memory", "parallel", "inference", "prepare", "sources", "commands", "plan"]
UNTIMED = ["balance", "memory"]


def print_row(cells: Iterable[object]) -> None:
    """
    >>> print_row(["small", 2048.4, 1.234, None])
    | small | 2,048 | 1.23 |  |
    """

    def shown(cell: object) -> str:
        if isinstance(cell, int | float):
            return f"{cell:,.0f}" if abs(cell) >= 100 else f"{cell:.3g}"
        return "" if cell is None else str(cell)

    print("| " + " | ".join(map(shown, cells)) + " |", flush=True)


def write(part: str, machine: dict, rows: list[dict]) -> None:
    lines = ",\n".join(f"  {json.dumps(row)}" for row in rows)
    path = Path(__file__).parent / "results" / f"{part}.json"
    path.write_text(f'{{"machine": {json.dumps(machine)}, "rows": [\n{lines}\n]}}\n')


@click.command(help=f"{__doc__} PARTS are any of {', '.join(PARTS)}; by default, all.")
@click.argument("parts", nargs=-1, type=click.Choice(PARTS), metavar="[PARTS]...")
@click.option("--text", default="stdlib:", help="A folder of long text.")
@click.option("--quick", is_flag=True, help="Only small inputs, and write nothing.")
def main(parts: tuple[str, ...], text: str, quick: bool) -> None:
    versions = {name: metadata.version(name) for name in ("torch", "deepspeed", "transformers", "datasets")}
    cpu = {"cpu": cpuinfo.get_cpu_info().get("brand_raw"), "instructions": torch.backends.cpu.get_cpu_capability()}
    machine = {**cpu, "cores": os.cpu_count(), **versions}
    for part in parts or PARTS:
        product_rate.cache_clear()  # a machine drifts
        rate = {} if part in UNTIMED else {"product_gflops": round(product_rate() / 1e9)}
        print(f"\n{part}: {json.dumps(machine | rate)}\n")
        rows = []
        for row in import_module(f"benchmarks.{part}").run(quick, text):
            if not rows:
                print_row(row.keys())
                print("|---" * len(row) + "|")
            print_row(row.values())
            rows.append(row)
            if not quick:  # after each row, so that a part that is stopped keeps what it has measured
                write(part, machine | rate, rows)


if __name__ == "__main__":
    main()
