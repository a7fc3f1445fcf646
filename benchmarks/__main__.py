"""Time every door into farspan beside its peers, and write benchmarks/results/PART.json."""

import json
import os
from importlib import import_module, metadata
from pathlib import Path

import click
import cpuinfo

from benchmarks.step import row
from farspan import console

PARTS = ["attention", "train", "inference", "prepare", "commands", "parallel"]
PARTS += ["recompute", "balance", "long", "chunks", "sft", "memory", "plan"]
UNTIMED = ["balance", "memory"]


def product_rates() -> dict:
    import torch

    from farspan.kernels.cpu.rates import fastest
    from farspan.kernels.ops import linear

    a = torch.randn(2048, 2048)
    ours, plain = (2 * 2048**3 / fastest(f, 8) / 1e9 for f in (lambda: linear(a, a), lambda: a @ a.T))
    return row("fp32 matrix product", "GFLOP/s", ours, plain, "torch.mm")


@click.command(help=f"{__doc__} PARTS are any of {', '.join(PARTS)}; by default, all.")
@click.argument("parts", nargs=-1, type=click.Choice(PARTS), metavar="[PARTS]...")
@click.option("--text", default="stdlib:", help="A folder of long text.")
@click.option("--quick", is_flag=True, help="Only small inputs, and write nothing.")
def main(parts: tuple[str, ...], text: str, quick: bool) -> None:
    versions = {name: metadata.version(name) for name in ("torch", "deepspeed", "transformers", "datasets")}
    machine = {"cpu": cpuinfo.get_cpu_info().get("brand_raw"), "cores": os.cpu_count(), **versions}
    for part in parts or PARTS:
        rows = [] if part in UNTIMED else [product_rates()]
        rows += import_module(f"benchmarks.{part}").run(quick, text)
        shown = [
            [f"{x:,.5g}" if isinstance(x, float) else "" if x is None else x for x in one.values()] for one in rows
        ]
        console.table(list(rows[0]), shown, part)
        if not quick:
            lines = ",\n".join(f"  {json.dumps(one)}" for one in rows)
            path = Path(__file__).parent / "results" / f"{part}.json"
            path.write_text(f'{{"machine": {json.dumps(machine)}, "rows": [\n{lines}\n]}}\n')


if __name__ == "__main__":
    main()
