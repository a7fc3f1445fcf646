"""Tests, tunes and times the GPU path. Start it through launch/gpu_check.sh.

The parts are tests, sweep, attention, peers and step; name some to run only those. Each has a process and a share of
the time of its own, so one that fails or hangs costs only itself.
"""

import json
import os
import platform
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click
import torch

from benchmarks import step as step_benchmark
from farspan import console
from farspan.config.load import load_config
from farspan.errors import UserError

ROOT = Path(__file__).resolve().parent.parent
RESULTS = ROOT / "benchmarks" / "results" / "gpu.json"
SHARES = {"tests": 30, "sweep": 13, "attention": 9, "peers": 13, "step": 35}  # of the time, plus any unspent
PACKAGES = "torch", "triton", "deepspeed", "transformers", "flash-attn", "flash-attn-3", "flash-attn-4"
Row = dict[str, Any]


def versions() -> dict[str, str | None]:
    found = {"python": platform.python_version(), "cuda": torch.version.cuda}
    for name in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


def step(config: str, on_cpu: bool) -> Iterator[Row]:
    """The recipe's whole step on one row, by each program. The settings that take longest to start come last."""
    source = str(Path(config).resolve()) if Path(config).is_file() else config
    fused = ["flash_attention_2"] * ("flash-attn" in versions()) + ["flash_attention_3"] * (
        "flash-attn-3" in versions()
    )
    best, *others = (f"--attention={name}" for name in (*reversed(fused), "flex_attention", "sdpa"))
    runs = [["farspan"], ["transformers", best], ["farspan", "model.pattern=F"]]
    runs += [["transformers", other] for other in others] + [["transformers", best, "train.compile=true"]]
    if on_cpu:
        source, runs = "tiny", [["farspan", "data.length=256"], ["transformers", "data.length=256"]]
    for who, *settings in runs:
        for last_resort in [], ["train.recompute=true"]:
            row: Row = {"program": who, "settings": " ".join(settings + last_resort)}
            try:
                row |= step_benchmark.measure(who, source, "train.rows=1", "--warmup=2", *settings, *last_resort)
            except RuntimeError as error:
                row["out_of_memory" if "out of memory" in str(error) else "failed"] = str(error)[-500:]
            yield row
            if "out_of_memory" not in row:
                break


def measure(part: str, config: str, on_cpu: bool, out: Path) -> None:
    """One part, in this process. Rows are written as they come, so those before a crash are kept."""
    if part == "step":
        rows = step(config, on_cpu)
    else:
        from benchmarks import gpu_attention
        from farspan.kernels import record

        if on_cpu:
            record.PATH = out / record.PATH.name
        rows = getattr(gpu_attention, part)(gpu_attention.Bench.of(load_config(config).model, on_cpu))
    with (out / f"{part}.jsonl").open("w") as file:
        for row in rows:
            print(json.dumps(row), file=file, flush=True)


def supervise(command: list[str], environment: dict[str, str], seconds: float, log: Path) -> str:
    """Runs a command to its end or for `seconds`, and leaves none of its children behind."""
    with log.open("w") as file:
        process = subprocess.Popen(command, env=environment, stdout=file, stderr=file, start_new_session=True)
        try:
            return "failed" if process.wait(seconds) else "ok"
        except subprocess.TimeoutExpired:
            return "out of time"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def run_part(part: str, config: str, on_cpu: bool, out: Path, seconds: float) -> Row:
    command = ["benchmarks.gpu", part, "--inside", "--config", config, "--out", str(out), *["--cpu"] * on_cpu]
    if part == "tests":
        # Most of their time goes to compiling, which several processes can share.
        workers = ["-n", "4"] if find_spec("xdist") and not on_cpu else []
        command = ["pytest", str(ROOT / "tests/kernels/test_gpu.py"), "-v", "-p", "no:cacheprovider", *workers]
    rehearsal = {"TRITON_INTERPRET": "1", "GPU_CHECK_ON_CPU": "1", "CUDA_VISIBLE_DEVICES": ""} if on_cpu else {}
    lines, began = out / f"{part}.jsonl", time.monotonic()
    lines.write_text("")
    status = supervise([sys.executable, "-m", *command], {**os.environ, **rehearsal}, seconds, out / f"{part}.log")
    rows = [json.loads(line) for line in lines.read_text().split("\n")[:-1]]
    if part != "sweep" and any("failed" in row for row in rows):  # a sweep is meant to meet tiles that do not fit
        status = "failed"
    elif status == "out of time" and rows:
        status = "partial"
    return {"status": status, "seconds": round(time.monotonic() - began), "rows": rows}


def step_figures(row: Row) -> list[str]:
    if "seconds" not in row:
        return ["failed" if "failed" in row else "out of memory"]
    return [f"{row['tokens_per_second']:,.0f}", f"{row['mfu']:.0%}", console.size(row["peak_memory_bytes"])]


def show(parts: dict[str, Row]) -> None:
    rows = {name: parts.get(name, {}).get("rows", []) for name in SHARES}
    cases: dict[tuple, dict[str, str]] = {}
    for row in rows["attention"] + rows["peers"]:
        case = cases.setdefault((row["window"] or "full", row["length"], row["documents"]), {})
        case[row["kernel"]] = "failed" if "failed" in row else f"{row['ms']:.2f}"
    kernels = list(dict.fromkeys(kernel for case in cases.values() for kernel in case))
    if cases:
        lines = ([*case, *(times.get(kernel, "") for kernel in kernels)] for case, times in cases.items())
        console.table(["window", "tokens", "documents", *kernels], lines, "attention, forward and backward, ms")
    if rows["step"]:
        lines = ([f"{row['program']} {row['settings']}", *step_figures(row)] for row in rows["step"])
        console.table(["program", "tokens/s", "MFU", "memory"], lines, "the whole step")
    console.table(["part", "status", "seconds"], ([name, x["status"], x["seconds"]] for name, x in parts.items()))


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(list(SHARES)), metavar="[PART]...")
@click.option("--config", default="1b", show_default=True, help="The recipe whose shapes are tuned and timed.")
@click.option("--minutes", default=7.5, show_default=True, type=click.FloatRange(0), help="For all parts together.")
@click.option("--out", default="runs/gpu_check", show_default=True, type=Path, help="The folder for the logs.")
@click.option("--cpu", "on_cpu", is_flag=True, help="Rehearse at tiny sizes with no GPU. Writes only under --out.")
@click.option("--inside", is_flag=True, hidden=True)
def main(parts: tuple[str, ...], config: str, minutes: float, out: Path, on_cpu: bool, inside: bool) -> None:
    if inside:
        return measure(parts[0], config, on_cpu, out)
    if not (on_cpu or torch.cuda.is_available()):
        raise click.ClickException("torch sees no CUDA device; install a CUDA build of torch, or rehearse with --cpu")
    try:
        load_config(config)
        out.mkdir(parents=True, exist_ok=True)
    except (UserError, OSError) as error:
        raise click.ClickException(str(error)) from None
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that the running part is ended too
    target = out / RESULTS.name if on_cpu else RESULTS
    card = "none: a rehearsal on the CPU, whose timings mean nothing" if on_cpu else torch.cuda.get_device_name(0)
    results: Row = {"card": card, "versions": versions(), "config": config, "parts": {}}
    done = {}
    earlier = json.loads(target.read_text()) if target.exists() else {}
    if {**earlier, "parts": {}} == results:  # the parts that do not run again still hold
        results = earlier
    waiting, deadline = [part for part in SHARES if part in (parts or SHARES)], time.monotonic() + 60 * minutes
    for index, part in enumerate(waiting):
        seconds = (deadline - time.monotonic()) * SHARES[part] / sum(SHARES[name] for name in waiting[index:])
        console.say(f"{part}: up to {max(seconds, 0):.0f} s, log in {out / part}.log")
        results["parts"][part] = done[part] = run_part(part, config, on_cpu, out, seconds)
        target.parent.mkdir(exist_ok=True)
        target.write_text(json.dumps(results, indent=1) + "\n")
    show(done)
    console.say(f"wrote {target}")
    sys.exit(0 if all(part["status"] in ("ok", "partial") for part in done.values()) else 1)


if __name__ == "__main__":
    main()
