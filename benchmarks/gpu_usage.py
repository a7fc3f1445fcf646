"""The parts of launch/gpu_check.sh that use farspan as a user does, through its commands. Each yields rows."""

import json
import shutil
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from farspan.config.load import load_config

Row = dict[str, Any]
APART = 0.03  # in loss or gradient norm, between runs that differ only by bf16's rounding
REHEARSAL = (
    "model.layers=2 model.pattern=LF model.window=16 model.dim=32 model.heads=4 model.kv_heads=2 model.head_dim=8 "
    "model.mlp_dim=64 data.vocab_size=300 data.length=128"
)


@dataclass(frozen=True)
class Session:
    config: str  # the recipe
    data: str
    scratch: Path  # for run folders, which are too large to keep
    on_cpu: bool

    def farspan(self, *arguments: object, ranks: int = 1) -> str:
        """Runs a command, and gives its stdout. Its stderr goes to the part's log. Only `train` takes `ranks`."""
        command = [sys.executable, "-m", "farspan", *map(str, arguments)]
        if ranks > 1:
            with socket.create_server(("127.0.0.1", 0)) as probe:
                port = probe.getsockname()[1]
            # Given --num_gpus, the launcher would ignore CUDA_VISIBLE_DEVICES, and might take someone else's cards.
            count = ["--num_gpus", str(ranks)] if self.on_cpu else []
            launcher = ["deepspeed.launcher.runner", "--hostfile", "/dev/null", "--master_port", str(port), *count]
            command = [sys.executable, "-m", *launcher, "--module", "farspan.train", *map(str, arguments[1:])]
        print("$", *command, file=sys.stderr, flush=True)
        return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout

    def recipe(self, *settings: str) -> list[str]:
        """CONFIG and overrides for the recipe itself."""
        config = self.config
        common = [f"data.path={self.data}", f"data.cache={self.scratch / 'prepared'}", "wandb.mode=disabled"]
        if self.on_cpu:
            config, common = "tiny", common + REHEARSAL.split()
        return [config, *common, *settings]

    def two_layers(self, *settings: str) -> list[str]:
        """The same for one local and one full layer of its width, which starts quickly."""
        config, *overrides = self.recipe()
        model = load_config(config, overrides).model
        window = next((layer.window for layer in model.schedule if layer.window), 1024)
        shape = "model.layers=2", "model.pattern=LF", f"model.window={window}"
        return self.recipe(*shape, "train.steps=3", "train.rows=2", "eval.every=0", *settings)

    @property
    def length(self) -> int:
        config, *overrides = self.recipe()
        return load_config(config, overrides).data.length

    def train(self, name: str, arguments: Sequence[str], ranks: int = 1) -> list[Row]:
        """The metrics of each step."""
        folder = self.scratch / name
        self.farspan("train", *arguments, f"run.dir={folder}", ranks=ranks)
        return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]

    def figures(self, arguments: Sequence[str], steps: list[Row], ranks: int = 1) -> Row:
        """A run's speed after the first step, which compiles, and its peak memory beside `farspan plan`'s."""
        device = "cpu" if self.on_cpu else "gpu"
        plan = json.loads(self.farspan("plan", *arguments, "--devices", ranks, "--device", device, "--json"))
        return {
            "loss": steps[-1]["loss"],
            "tokens_per_second": statistics.median(step["tokens_per_second"] for step in steps[1:]),
            "mfu": statistics.median(step["mfu"] for step in steps[1:]),
            "peak_memory_bytes": max(step["peak_memory_bytes"] for step in steps),
            "planned_memory_bytes": plan["peak_memory_bytes"],
        }


def attempt(case: str, work: Callable[..., Row], *arguments: Any) -> Row:
    """A case that fails is a row too, so that those after it still run."""
    began = time.monotonic()
    try:
        row = work(*arguments)
    except Exception as error:
        row = {"failed": f"{type(error).__name__}: {error}"[-300:]}
    return {"case": case, **row, "seconds": round(time.monotonic() - began, 1)}


def compare(steps: list[Row], expected: list[Row]) -> Row:
    """The gradient's norm is compared too, since Adam would hide a wrong factor from the loss."""
    keys = "loss", "grad_norm"
    pairs = [(one[key], other[key]) for one, other in zip(steps, expected, strict=True) for key in keys]
    if not pairs or any(None in pair for pair in pairs):
        return {"failed": "a step is missing or not finite"}
    apart = max(abs(got / right - 1) for got, right in pairs)
    return {"apart": apart} | ({} if apart <= APART else {"failed": f"{apart:.1%} from the run that it should match"})


def train(session: Session) -> Iterator[Row]:
    """The recipe on real text, whose documents are of mixed lengths; then a resume from its middle, and an export."""
    arguments = session.recipe("train.steps=8", "train.save_every=4", "train.rows=4", "eval.rows=2")
    folder = session.scratch / "run"
    unbroken: list[Row] = []

    def first() -> Row:
        unbroken.extend(session.train(folder.name, arguments))
        learnt = unbroken[-1]["loss"] < unbroken[0]["loss"]
        return session.figures(arguments, unbroken) | ({} if learnt else {"failed": "the loss did not fall"})

    def resume() -> Row:
        shutil.rmtree(max((folder / "checkpoints").glob("step-*")))
        resumed = session.train(folder.name, arguments)
        # Timings tell a step that was kept from one that was run again.
        if resumed[:4] != unbroken[:4] or resumed[4] == unbroken[4]:
            return {"failed": "it did not go on from step 4"}
        return compare(resumed[4:], unbroken[4:])

    def export() -> Row:
        session.farspan("export", folder, session.scratch / "exported")  # which checks its logits in transformers
        return {}

    for case, work in ("train", first), ("resume", resume), ("export", export):
        yield attempt(case, work)


def _alike(session: Session, common: Sequence[str], variants: Sequence[str], ranks: int = 1) -> Iterator[Row]:
    """A plain run on one card, then variants on `ranks` that must take the same steps."""
    plain: list[Row] = []

    def run(settings: Sequence[str], is_plain: bool) -> Row:
        arguments = session.two_layers(*settings)
        count = 1 if is_plain else ranks
        try:
            steps = session.train("run", arguments, count)
        finally:
            shutil.rmtree(session.scratch / "run", ignore_errors=True)
        if is_plain:
            plain.extend(steps)
        return session.figures(arguments, steps, count) | compare(steps, plain)

    yield attempt(" ".join(common) or "plain", run, common, True)
    for variant in variants:
        settings = [*common, *variant.split()]
        yield attempt(" ".join(settings) + f" on {ranks} ranks" * (ranks > 1), run, settings, False)


def zero(session: Session) -> Iterator[Row]:
    stages = ["parallel.zero=2", "parallel.zero=3"]
    yield from _alike(session, [], [*stages, *(f"{stage} parallel.offload=true" for stage in stages)])


def chunks(session: Session) -> Iterator[Row]:
    chunk = f"train.chunk={session.length // 4}"
    yield from _alike(session, [], ["train.recompute=true", chunk, f"{chunk} parallel.offload_keys=host"])
    # Four heads' learned sinks are 8 bytes, which would misalign whatever ZeRO packs behind them.
    sinks = ["model.sink_tokens=4", "model.learned_sinks=true", "model.heads=4", "model.kv_heads=2"]
    yield from _alike(session, sinks, [f"{chunk} train.recompute=true"])


def ranks(session: Session) -> Iterator[Row]:
    """On every visible card. With one there is nothing to run."""
    count = 2 if session.on_cpu else torch.cuda.device_count()
    if count < 2:
        yield {"case": "several ranks", "skipped": "one card"}
        return
    sp = f"parallel.sp={count}"
    variants = ["parallel.zero=1", "parallel.zero=2", sp, f"{sp} parallel.zero=3 train.recompute=true"]
    variants.append(f"{sp} train.chunk={session.length // 4}")
    yield from _alike(session, [f"train.rows={count}"], variants, count)

    def verify() -> Row:
        session.farspan("verify", *session.two_layers(sp))
        return {}

    yield attempt(f"verify {sp}", verify)


def inference(session: Session) -> Iterator[Row]:
    """Evaluation and generation at the recipe's length. Their kernels are held against the plainest one."""
    model, length = session.scratch / "run", session.length
    plainest = "model.kernel=reference" if session.on_cpu else "model.kernel=flash-torch"

    def learn() -> Row:
        return {"loss": session.train(model.name, session.two_layers("train.steps=10"))[-1]["loss"]}

    def perplexity() -> Row:
        options = "--data", session.data, "--length", length, "--max-tokens", 8 * length, "--json"
        loss, expected = (
            json.loads(session.farspan("eval", "perplexity", model, kernel, *options))["loss"]
            for kernel in ("model.kernel=auto", plainest)
        )
        return {"loss": loss} | ({} if abs(loss / expected - 1) < 2e-3 else {"failed": f"{plainest} gives {expected}"})

    def retrieval() -> Row:
        options = "--lengths", max(length, 512), "--depths", "0.5", "--samples", 2, "--generate"
        session.farspan("eval", "retrieval", model, "--tasks", "needle", *options)
        return {}

    def generate() -> Row:
        """Each new token is a new key length, which is where a kernel that plans every shape would show."""
        prompts = "--prompt", "import os\n" * min(length // 8, 4096), "--prompt", "def main("
        seconds = []
        for tokens in 8, length // 32 + 8:
            began = time.monotonic()
            session.farspan("generate", model, *prompts, "--max-tokens", tokens, "--ignore-eos")
            seconds.append(time.monotonic() - began)
        return {"ms_per_token": 1e3 * (seconds[1] - seconds[0]) / (length // 32)}

    for case, work in ("train", learn), ("perplexity", perplexity), ("retrieval", retrieval), ("generate", generate):
        yield attempt(case, work)
