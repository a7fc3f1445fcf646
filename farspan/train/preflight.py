"""Whether this machine can run the stages, and what it will run them with."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from farspan import console
from farspan.config.schema import Config
from farspan.data.rows import Rows
from farspan.device import dtype_of
from farspan.errors import UserError
from farspan.kernels.choose import settle
from farspan.parallel import ranks
from farspan.parallel.shares import head_split
from farspan.plan import budget, compute, memory
from farspan.plan.hardware import Machine
from farspan.plan.warnings import warnings
from farspan.train import room
from farspan.train.schedule import Leg

PLAN_ERROR = 1.25  # a run is tried unless the plan is this many times the memory that there is


def check(stages: Sequence[Config], device: torch.device) -> None:
    """Needs no data, so that a refusal comes before hours of preparing it. Every rank must call it."""
    lines = []
    for stage in stages:
        # Until the tokenizer is known, the smallest vocabulary refuses nothing that would fit.
        check_memory(replace(stage, model=replace(stage.model, vocab_size=stage.model.vocab_size or 257)), device)
        model, dtype = stage.model, dtype_of(stage.train.precision, device)
        lines += settle(model, device, dtype, ranks.gather, head_split(stage.parallel.sp, model.heads, model.kv_heads))
    for line in dict.fromkeys(lines):
        console.say(line)


def check_memory(stage: Config, device: torch.device) -> None:
    """By an estimate only a CPU run is refused, since the system would kill it. A GPU reports a failed allocation."""
    here = room.this_machine(device)
    with ranks.together():
        room.check(stage, here)
        if device.type == "cpu" and (shortfall := _shortfall(stage, here)):
            raise UserError(shortfall)


def _shortfall(stage: Config, here: Machine) -> str:
    needed = sum(memory.peak(stage, here, budget.least(stage)).values())
    if needed < PLAN_ERROR * here.memory:
        return ""
    return f"this needs about {console.size(needed)} and the device has {console.size(here.memory)}. {memory.ADVICE}"


def announce(leg: Leg, rows: Rows, device: torch.device) -> None:
    """Say what a leg will run, and warn of what looks unmeant."""
    config, layout = leg.config, ranks.layout(leg.config.parallel.sp)
    dtype = str(dtype_of(config.train.precision, device)).removeprefix("torch.")
    console.say(
        f"model: {compute.parameters(config.model):,} parameters, layers {compute.letters(config.model)}, "
        f"rows of {config.data.length:,} tokens, {dtype} on {device.type}, "
        f"dp {layout.dp} x sp {layout.sp}, ZeRO-{config.parallel.zero}"
    )
    for source, packed in rows.packed.items():
        steps, share = leg.until - leg.start, float(rows.weights[source] / sum(rows.weights))
        passes = steps * config.train.rows * share / len(packed)
        name = ", ".join(rows.groups[source]) if len(rows.groups) > 1 else "data"
        console.say(f"{name}: {len(packed):,} training rows, so {steps:,} steps make {passes:,.2f} passes")

    doubts = [*warnings(config, layout.dp), _shortfall(config, room.this_machine(device))]
    if config.data.validation and not config.data.validation_sources:
        names = [name for shard in rows.corpus.shards.values() for name in shard.sources]
        bare = ", ".join(name for name in names if name not in rows.corpus.validation)
        if bare:
            doubts.append(f"{bare} has no validation loss, as it has no text to spare that the run has not had")
    for warning in filter(None, doubts):
        console.warn(warning)
