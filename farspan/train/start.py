"""Before the first step: take the run folder, prepare the data, and hold the settings against the checkpoint."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from farspan import console, store
from farspan.config import saved as kept
from farspan.config.model import SECTIONS, RopeConfig
from farspan.config.pretrained import settings_of
from farspan.config.schema import Config
from farspan.config.tree import differences, merge
from farspan.data.corpus import Corpus
from farspan.data.prepare import hold_out, tokenize
from farspan.data.tokenizer import Tokenizer
from farspan.device import dtype_of
from farspan.errors import UserError, require
from farspan.eval import during
from farspan.kernels.choose import choose, describe, self_check
from farspan.parallel import ranks
from farspan.plan import budget, compute, memory
from farspan.plan.warnings import warnings
from farspan.train import checkpoint, format1, machine, room
from farspan.train.checkpoint import Progress
from farspan.train.stop import STOP_FILE

HEADER = "# Written by farspan: this run's settings, with every key spelt out.\n"
# A change to these makes it another run, with another model or other rows. Only the kernel is free.
_FROZEN = ("model.", "run.seed", "data.length", "data.validation")


@dataclass
class Run:
    folder: Path
    stages: list[Config]  # with model.vocab_size filled in
    corpora: list[Corpus]  # one for each stage
    checkpoint: Path | None  # the newest
    progress: Progress
    changes: list[str]  # to the settings, since that checkpoint

    @property
    def steps(self) -> int:
        """The last step, under today's settings."""
        at = self.progress
        return at.step + sum(
            max(0, c.train.steps - at.stage_step * (n == 0)) for n, c in enumerate(self.stages[at.stage :])
        )


@contextmanager
def opened(stages: list[Config]) -> Iterator[Run]:
    """Every rank must call it. The folder is this job's until the block ends."""
    device, layout = machine.start(stages), ranks.layout(1)
    folder = Path(stages[0].run.dir).expanduser()
    lock = FileLock(folder / "lock", timeout=0)
    try:
        with ranks.together():
            if layout.rank == 0:
                _take(folder, lock)
        newest = checkpoint.newest(folder, layout.rank, layout.world)
        run = _prepare(folder, stages, newest)
        with ranks.together():
            for stage in run.stages[run.progress.stage :]:
                during.check(stage, run.corpora[0].tokenizer)
                _check_fit(stage, device, layout.world)
            if layout.rank == 0:
                kept.write_config(folder, run.stages)
                if (source := stages[0].model.pretrained) and not newest:
                    kept.write_pretrained(folder, {source: settings_of(source)})
        yield run
    finally:
        lock.release()


def _take(folder: Path, lock: FileLock) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock.acquire()
    except Timeout:
        raise UserError(f"another job is writing {folder}; stop it, or set another run.dir") from None
    resolved = folder / "config.yaml"
    ours = (
        resolved.read_bytes().startswith(HEADER.encode())
        if resolved.exists()
        else not (folder / "metrics.jsonl").exists()
    )
    require(
        ours or store.checkpoints(folder),
        f"{folder} holds a config.yaml or metrics.jsonl that training would overwrite; set another run.dir",
    )
    checkpoint.remove_drafts(folder)
    (folder / STOP_FILE).unlink(missing_ok=True)  # it was meant for an earlier job


def _prepare(folder: Path, stages: list[Config], newest: Path | None) -> Run:
    saved = store.read_manifest(newest) if newest else {}
    tokenizer, data = None, stages[0].data
    if (
        newest
        and all(saved["config"]["data"][key] == getattr(data, key) for key in ("tokenizer", "vocab_size"))
        and not data.tokenizer
    ):
        tokenizer = Tokenizer.load(newest)  # trained again by a newer library, it might come out otherwise
    corpora = tokenize(stages, tokenizer)
    tokenizer = corpora[0].tokenizer
    corpora = hold_out(corpora, format1.held_out(corpora if saved.get("format") == 1 else []))
    size = stages[0].model.vocab_size or tokenizer.size
    require(size >= tokenizer.size, f"model.vocab_size={size} is less than the tokenizer's {tokenizer.size}; raise it")
    stages = [replace(stage, model=replace(stage.model, vocab_size=size)) for stage in stages]
    progress = Progress(**saved.get("progress", {}))
    require(progress.stage < len(stages), f"{folder} has reached stage {progress.stage + 1}, which this config lacks")
    changes = _changes(folder, saved, stages[progress.stage], corpora[progress.stage]) if newest else []
    return Run(folder, stages, corpora, newest, progress, changes)


def fingerprint(corpus: Corpus) -> dict[str, Any]:
    return {"digest": corpus.digest, "documents": corpus.documents, "tokens": corpus.tokens}


def _changes(folder: Path, saved: dict[str, Any], config: Config, corpus: Corpus) -> list[str]:
    """What is new since the checkpoint and takes effect. Anything else is refused."""
    # A key that the checkpoint's release did not have had its default.
    before, after = merge(asdict(Config()), saved["config"]), asdict(config)
    for model in (before["model"], after["model"]):  # what each kind of layer gets counts, not how it was spelt
        ropes = {name: RopeConfig(**model["rope"]).of(kind) for kind, name in SECTIONS.items()}
        model["rope"] = {name: {"theta": rope.theta, **rope.scaled} for name, rope in ropes.items()}
    changed = differences(before, after)
    refused = [change for key, change in changed.items() if key.startswith(_FROZEN) and key != "model.kernel"]
    other = differences(
        {"tokenizer": saved["tokenizer"], "corpus": saved["corpus"]},
        {"tokenizer": corpus.tokenizer.digest, "corpus": fingerprint(corpus)},
    )
    if other:
        refused += [*other.values(), *(change for key, change in changed.items() if key.startswith("data."))]
    listed = "".join(f"\n  {change}" for change in dict.fromkeys(refused))
    require(
        not refused,
        f"{folder} cannot resume, because these differ from its checkpoint:{listed}\n"
        f"Change them back; or go on from its weights in another run.dir, with model.pretrained={folder}",
    )
    return list(changed.values())


def _check_fit(config: Config, device: torch.device, world: int) -> None:
    dtype = dtype_of(config.train.precision, device)
    here = room.this_machine(device)
    needed, there = sum(memory.peak(config, here, budget.least(config)).values()), here.memory
    # Short of the plan's own error, try: a failed allocation is reported too. A CPU's kernel would just kill the run.
    require(
        needed < 1.25 * there,
        f"this needs about {console.size(needed)} and the device has {console.size(there)}. {memory.ADVICE}",
    )
    for kind in _kinds(config):
        choose(config.model.kernel, device, dtype, *kind)


def _kinds(config: Config) -> list[tuple[int, int, int, int | None, bool]]:
    model = config.model
    kinds = ((layer.window, layer.positions == "alibi") for layer in model.schedule)
    return [(model.heads, model.kv_heads, model.head_dim, *kind) for kind in dict.fromkeys(kinds)]


def announce(config: Config, epoch: int | None, device: torch.device, layout: ranks.Layout) -> None:
    """Say what a stage will run on, check its kernels against the reference, and warn of what looks unmeant."""
    model, dtype = config.model, dtype_of(config.train.precision, device)
    console.say(
        f"model: {compute.parameters(model):,} parameters, layers {compute.letters(model)}, "
        f"rows of {config.data.length:,} tokens, {str(dtype).removeprefix('torch.')} on {device.type}, "
        f"dp {layout.dp} x sp {layout.sp}, ZeRO-{config.parallel.zero}"
    )
    if epoch:
        passes = config.train.steps * config.train.rows / epoch
        console.say(f"data: {epoch:,} training rows, so {config.train.steps:,} steps make {passes:,.2f} passes")
    errors: dict[str, float] = {}
    with ranks.together():
        for kind in _kinds(config):
            kernel = choose(model.kernel, device, dtype, *kind)
            errors[describe(kernel)] = max(errors.get(describe(kernel), 0), self_check(kernel, device, dtype, *kind))
    for name, error in errors.items():
        console.say(f"kernel: {name}, within {error:.0e} of the reference")
    for warning in warnings(config, layout.dp):
        console.warn(warning)
