"""Tests, tunes and times the GPU path. Start it through launch/gpu_check.sh.

Name some parts to run only those. Each has a process and a time limit of its own, so one that fails or hangs costs
only itself.
"""

import json
import os
import platform
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click
import torch

from benchmarks import gpu_report, gpu_usage
from benchmarks import step as step_benchmark
from farspan import console
from farspan.config.load import load_config
from farspan.errors import UserError
from farspan.kernels import record

ROOT = Path(__file__).resolve().parent.parent
RESULTS = ROOT / "benchmarks" / "results" / "gpu.json"
KERNEL_PARTS = "sweep", "attention", "peers"  # the functions of gpu_attention
USAGE_PARTS = "train", "zero", "chunks", "inference", "ranks"  # the functions of gpu_usage
PARTS = "tests", *KERNEL_PARTS, "step", "transformers", *USAGE_PARTS
PACKAGES = "deepspeed", "transformers", "flash-attn", "flash-attn-3", "flash-attn-4"
Row = dict[str, Any]


def versions() -> dict[str, Any]:
    found = {"python": platform.python_version(), "torch": str(torch.__version__), "cuda": torch.version.cuda}
    found["cudnn"] = torch.backends.cudnn.version()
    if find_spec("triton"):  # asked of the module, since its distribution goes by several names
        found["triton"] = import_module("triton").__version__
    for name in PACKAGES:
        with suppress(PackageNotFoundError):
            found[name] = version(name)
    return found


def whole_steps(program: str, variants: list[list[str]], config: str, on_cpu: bool) -> Iterator[Row]:
    """The recipe's step on one document that fills a row. One that runs out of memory is tried with recomputation."""
    if on_cpu:
        config, variants = "tiny", [["data.length=256"]]
    for variant in variants:
        for settings in variant, [*variant, "train.recompute=true"]:
            row: Row = {"case": " ".join([program, *settings])}
            try:
                row |= step_benchmark.measure(program, config, "train.rows=1", "--warmup=2", *settings)
            except RuntimeError as error:
                row["out_of_memory" if "out of memory" in str(error) else "failed"] = str(error)[-500:]
            yield row
            if "out_of_memory" not in row:
                break


def transformers_settings() -> list[list[str]]:
    """Every attention that it has here, and the likeliest compiled too. The slowest come last."""
    installed = versions()
    flash = {"flash-attn-3": "flash_attention_3", "flash-attn": "flash_attention_2"}
    names = [name for package, name in flash.items() if package in installed] + ["flex_attention", "sdpa"]
    best, *others = (f"--attention={name}" for name in names)
    return [[best], [best, "train.compile=true"], *([other] for other in others)]


def measure(part: str, session: gpu_usage.Session, out: Path) -> None:
    """One part, in this process. Rows are written as they come, so those before a crash are kept."""
    if part == "step":
        rows = whole_steps("farspan", [[], ["model.pattern=F"]], session.config, session.on_cpu)
    elif part == "transformers":
        rows = whole_steps("transformers", transformers_settings(), session.config, session.on_cpu)
    elif part in USAGE_PARTS:
        rows = getattr(gpu_usage, part)(session)
    else:
        from benchmarks import gpu_attention  # only these parts need Triton

        if session.on_cpu:
            record.PATH = out / record.PATH.name
        bench = gpu_attention.Bench.of(load_config(session.config).model, session.on_cpu)
        rows = getattr(gpu_attention, part)(bench)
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


def run_part(part: str, config: str, data: str, on_cpu: bool, out: Path, seconds: float) -> Row:
    environment = dict(os.environ)
    if on_cpu:
        environment |= {"TRITON_INTERPRET": "1", "GPU_CHECK_ON_CPU": "1", "CUDA_VISIBLE_DEVICES": ""}
    lines = out / f"{part}.jsonl"
    lines.write_text("")
    began = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="farspan-gpu-check-") as scratch:
        if part == "tests":
            command = ["pytest", str(ROOT / "tests/kernels/test_gpu.py"), "-v", "-p", "no:cacheprovider"]
            if find_spec("xdist") and not on_cpu:  # most of their time goes to compiling, which processes can share
                command += ["-n", "4"]
        else:
            command = ["benchmarks.gpu", part, "--inside", scratch, "--config", config, "--data", data]
            command += ["--out", str(out), *(["--cpu"] if on_cpu else [])]
        status = supervise([sys.executable, "-m", *command], environment, seconds, out / f"{part}.log")
    rows = [json.loads(line) for line in lines.read_text().split("\n")[:-1]]  # a kill may have cut the last one
    if part != "sweep" and any("failed" in row for row in rows):  # a sweep is meant to meet tiles that do not fit
        status = "failed"
    elif status == "out of time" and rows:
        status = "partial"
    return {"status": status, "seconds": round(time.monotonic() - began), "rows": rows}


def earlier_parts(setup: Row, files: list[Path]) -> dict[str, Row]:
    """The parts that ran before on the same setup still hold. Later files overrule earlier ones."""
    parts = {}
    for file in files:
        results = json.loads(file.read_text()) if file.exists() else {}
        if all(results.get(key) == value for key, value in setup.items()):
            parts |= results["parts"]
    return parts


@click.command(help=__doc__, epilog=f"The parts: {', '.join(PARTS)}.")
@click.argument("parts", nargs=-1, type=click.Choice(PARTS), metavar="[PART]...")
@click.option("--config", default="1b", show_default=True, help="The recipe that is tuned, timed and trained.")
@click.option("--data", default="stdlib:", show_default=True, help="The text to train on, as data.path takes it.")
@click.option("--minutes", default=8.5, show_default=True, type=click.FloatRange(0), help="The limit of each part.")
@click.option("--out", default="runs/gpu_check", show_default=True, type=Path, help="The folder for results and logs.")
@click.option("--cpu", "on_cpu", is_flag=True, help="Rehearse at tiny sizes with no GPU. Writes only under --out.")
@click.option("--inside", "scratch", type=Path, hidden=True)
def main(
    parts: tuple[str, ...], config: str, data: str, minutes: float, out: Path, on_cpu: bool, scratch: Path | None
) -> None:
    if Path(config).is_file():  # whole steps run in the checkout's folder
        config = str(Path(config).resolve())
    if scratch:
        return measure(parts[0], gpu_usage.Session(config, data, scratch, on_cpu), out)
    if not (on_cpu or torch.cuda.is_available()):
        raise click.ClickException("torch sees no CUDA device; install a CUDA build of torch, or rehearse with --cpu")
    try:
        load_config(config)
        out.mkdir(parents=True, exist_ok=True)
    except (UserError, OSError) as error:
        raise click.ClickException(str(error)) from None
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that the running part is ended too

    card = "none: a rehearsal on the CPU, whose timings mean nothing" if on_cpu else torch.cuda.get_device_name(0)
    setup = {"card": card, "versions": versions(), "config": Path(config).name, "data": data}
    files = [out / RESULTS.name] if on_cpu else [out / RESULTS.name, RESULTS]
    known = earlier_parts(setup, files)
    done = {}
    for part in (name for name in PARTS if name in (parts or PARTS)):
        console.say(f"{part}: up to {60 * minutes:.0f} s, log in {out / part}.log")
        known[part] = done[part] = run_part(part, config, data, on_cpu, out, 60 * minutes)
        targets = gpu_report.targets({} if on_cpu else known)  # a rehearsal measures none
        results = setup | {"targets": targets, "parts": known}
        for file in files:
            file.write_text(json.dumps(results, indent=1) + "\n")
        if not on_cpu and record.PATH.exists():
            shutil.copy(record.PATH, out)
    gpu_report.show(done)
    gpu_report.show_targets(targets)
    console.say(f"wrote {' and '.join(map(str, files))}")
    sys.exit(0 if all(part["status"] in ("ok", "partial") for part in done.values()) else 1)


if __name__ == "__main__":
    main()
