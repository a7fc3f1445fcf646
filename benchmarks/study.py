"""Full, local and hybrid attention on equal tokens: loss, retrieval, speed and cache.

python -m benchmarks.study [--text PATH] [--runs FOLDER] [key=value ...]
"""

import argparse
import json
import platform
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure

from farspan import console
from farspan.batch import Batch
from farspan.config.load import load_stages
from farspan.config.model import PositionsConfig
from farspan.config.schema import Config
from farspan.data.prepare import prepare
from farspan.data.rows import Rows
from farspan.data.tokenizer import Tokenizer
from farspan.errors import UserError, require
from farspan.eval import perplexity, retrieval
from farspan.eval.scoring import Scorer
from farspan.eval.tasks import Suite
from farspan.kernels.loss import summed_loss
from farspan.model.attend import WholeRow
from farspan.model.decoder import Decoder
from farspan.model.load import load
from farspan.plan.compute import cache_values
from farspan.train.loop import train

VARIANTS = {"full": "F", "local": "L", "hybrid": "LLLF", "hybrid-no-positions": "LLLF"}
LENGTHS = 256, 1024, 4096, 16384  # the first is that of training
TEXT_LENGTH = 4096  # of the longer held-out rows
TEXT_TOKENS = 2**17  # held out and scored, at each length
WINDOW = 64
STEPS = 2000


def stages_of(name: str, text: str, runs: Path, overrides: list[str]) -> list[Config]:
    """The `recall` recipe, with text in its last stage, where the variant's pattern takes over.

    All variants share the short warm-up as hybrids, since its tiny windows are what starts the copying.
    """
    last = [f"model.pattern={VARIANTS[name]}", f"model.window={WINDOW}", f"train.steps={STEPS}"]
    common = [f"run.dir={runs / name}", "data.validation=0.1", "wandb.mode=disabled"]
    stages = load_stages("recall", [*(f"stages.2.{x}" for x in last), *common, *overrides])
    if name != "hybrid-no-positions":
        stages = [replace(stage, model=replace(stage.model, positions=PositionsConfig())) for stage in stages]
    mixture = {text: 2, "synthetic:shuffle": 1, "synthetic:copy": 1}
    return [*stages[:-1], replace(stages[-1], data=replace(stages[-1].data, path=mixture))]


def held_out(config: Config, tokenizer: Tokenizer, length: int) -> list[Batch]:
    config = replace(config, data=replace(config.data, length=length))
    by_source = Rows(prepare(config, tokenizer), config).validation(TEXT_TOKENS // length)
    rows = [row for each in by_source.values() for row in each]
    require(rows, "--text has too few documents to hold any out; name a folder with at least ten")
    return rows


def speed(model: Decoder, length: int) -> float:
    """Tokens per CPU-second, forward and backward, so that other work on the machine does not count."""
    row = Batch.pack(
        list(np.random.default_rng(0).integers(model.embed.num_embeddings, size=(max(1, 4096 // length), length)))
    )
    model.requires_grad_()
    seconds = []
    for _ in range(3):
        start = time.process_time()
        model(row, WholeRow(row.bounds), partial(summed_loss, targets=row.targets)).backward()
        seconds.append(time.process_time() - start)
    return len(row) / min(seconds)


def measure(stages: list[Config]) -> dict[str, Any]:
    run = train(stages)
    require(run["finished"], "training was stopped; the same command resumes it")
    model, tokenizer = load(run["checkpoint"], device="cpu"), Tokenizer.load(run["checkpoint"])
    score = Scorer(model, torch.device("cpu"))
    losses = {n: perplexity.of_rows(score, held_out(stages[-1], tokenizer, n)) for n in (LENGTHS[0], TEXT_LENGTH)}
    # Depth 1 lies next to the question, where any window reaches.
    far = Suite(("copy",), LENGTHS, depths=(0.0, 0.25, 0.5), samples=4, controls=False)
    near = Suite(("copy",), LENGTHS[:1], depths=tuple(n / 12 for n in range(13)), samples=16, controls=False)
    by_distance: dict[Any, list[float]] = {}
    for outcome in retrieval.teacher_forced(score, near.prompts(tokenizer)):
        by_distance.setdefault(outcome.distance, []).append(outcome.accuracy)
    by_length = retrieval.evaluate(score, far, tokenizer, None)["by_length"]
    return {
        "tokens": sum(stage.train.steps * stage.train.rows * stage.data.length for stage in stages),
        "loss": {length: report["loss"] for length, report in losses.items()},
        "loss_by_position": {bucket["end"]: bucket["loss"] for bucket in losses[TEXT_LENGTH]["by_position"]},
        "copy_by_distance": {distance: float(np.mean(found)) for distance, found in sorted(by_distance.items())},
        "copy_by_length": {row["length"]: row["accuracy"] for row in by_length},
        "tokens_per_cpu_second": {length: speed(model, length) for length in (LENGTHS[0], LENGTHS[-1])},
        "cache_values": {length: cache_values(model.config, length) for length in LENGTHS},
    }


def show(results: dict[str, Any]) -> None:
    forms = {"loss": ".3f", "copy_by_length": ".0%", "tokens_per_cpu_second": ",.0f", "cache_values": ","}
    rows = [
        [f"{figure.replace('_', ' ')} at {length:,}", *(format(one[figure][length], form) for one in results.values())]
        for figure, form in forms.items()
        for length in results["full"][figure]
    ]
    console.table(["", *results], rows)


def draw(results: dict[str, Any], file: Path) -> None:
    panels = {
        "loss_by_position": (
            "Loss on held-out text",
            "position, up to",
            "nats per byte",
            LENGTHS[0],
            "training length",
        ),
        "copy_by_distance": (f"Copying in {LENGTHS[0]} tokens", "distance", "accuracy", WINDOW, "window"),
        "copy_by_length": ("Copying from a prompt's first half", "length", "accuracy", LENGTHS[0], "training length"),
    }
    figure = Figure((11, 3.7), layout="constrained")
    for axes, (key, (title, x, y, mark, meaning)) in zip(figure.subplots(1, 3), panels.items(), strict=True):
        lines = [
            axes.plot(list(one[key]), list(one[key].values()), marker=marker, fillstyle="none", label=name)[0]
            for (name, one), marker in zip(results.items(), "sv^o", strict=True)
        ]
        axes.axvline(mark, color="grey", linestyle=":")
        axes.text(mark, 0.5, f" {meaning}", color="grey", transform=axes.get_xaxis_transform(), rotation=90, ha="right")
        if key != "copy_by_distance":
            axes.set_xscale("log", base=4)
        axes.xaxis.set_major_formatter("{x:,.0f}")
        axes.set(title=title, xlabel=f"{x} (tokens)", ylabel=y)
        axes.grid(alpha=0.3)
    figure.legend(handles=lines, loc="outside lower center", ncols=len(lines), frameon=False)
    figure.savefig(file, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--text", default="stdlib:", help="a folder or glob of documents; a tenth is held out")
    parser.add_argument("--runs", type=Path, default=Path("runs/study"), help="for the runs, study.json and study.png")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="for all four models")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    try:
        results = {x: measure(stages_of(x, arguments.text, arguments.runs, arguments.overrides)) for x in VARIANTS}
    except UserError as error:
        raise SystemExit(f"Error: {error}") from None
    setting = {"text": arguments.text, "overrides": arguments.overrides, "python": platform.python_version()}
    (arguments.runs / "study.json").write_text(json.dumps(setting | {"variants": results}, indent=1) + "\n")
    draw(results, arguments.runs / "study.png")
    show(results)
    console.say(f"wrote study.json and study.png in {arguments.runs}")


if __name__ == "__main__":
    main()
