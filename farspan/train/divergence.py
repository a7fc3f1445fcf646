"""Finding that a run has diverged, and leaving its folder so that one command recovers it."""

import math
import shlex
from dataclasses import replace
from typing import NoReturn

from farspan import console, store
from farspan.batch import NO_TARGET
from farspan.config.load import from_manifest
from farspan.config.saved import CONFIG
from farspan.data.rows import Rows
from farspan.errors import UserError
from farspan.eval.scoring import Scorer
from farspan.parallel import ranks
from farspan.train import retention, schedule
from farspan.train.health import Health
from farspan.train.start import Run

PROBES = 4  # broken weights fail on any row, while sound ones may fail on an odd one
HIGHEST_ADVISED_LR = 1e-3


def probe(score: Scorer, rows: Rows, first: int) -> float:
    """The loss on the training rows from `first` on, one for each dp rank. Every rank must call it."""
    total = count = 0.0
    for row, scores in score(rows.train(first + offset) for offset in range(score.layout.dp)):
        counted = row.targets != NO_TARGET
        total, count = total + scores[counted, 0].sum().item(), count + int(counted.sum())
    return total / max(count, 1)


def weights_fault(score: Scorer, rows: Rows, first: int, health: Health) -> str:
    """A step's loss says nothing of its own update, so weights are tried before they are saved. Empty if sound."""
    loss = math.nan
    for attempt in range(PROBES):
        loss = probe(score, rows, first + attempt * score.layout.dp)
        if not health.wild(loss):
            return ""
    return f"its weights give a loss of {loss:.4g}"


def fail(run: Run, fault: str) -> NoReturn:
    """Every rank must call it."""
    advice = ""
    with ranks.together():
        if console.FIRST_RANK:
            advice = _roll_back(run)
    raise UserError(f"the run diverged at step {run.progress.step}: {fault}. {ranks.gather(advice)[0]}")


def _roll_back(run: Run) -> str:
    sound, number, stages = retention.roll_back(run.folder), run.progress.stage, list(run.facts.stages)
    failed = next(leg for leg in schedule.legs(stages[number]) if leg.until >= run.progress.stage_step)
    lr, step = min(failed.config.train.lr / 3, HIGHEST_ADVISED_LR), 0
    if sound:
        manifest = store.read_manifest(sound)
        if manifest["progress"]["stage"] == number:
            step = manifest["progress"]["stage_step"]
            held = next(leg for leg in schedule.legs(from_manifest(manifest["config"])) if leg.until >= step)
            if 0 < held.config.train.lr < failed.config.train.lr:
                lr = held.config.train.lr

    # The steps after that checkpoint are given up, and their settings must not outlive them in train.earlier.
    latest = replace(stages[number], train=replace(stages[number].train, earlier=[]))
    stages[number] = schedule.shortened(schedule.continued(stages[number], step, latest))
    run.facts = replace(run.facts, stages=stages)
    run.write_config()

    key = f"stages.{number}.train.lr" if len(stages) > 1 else "train.lr"
    command = shlex.join(["farspan", "train", str(run.folder / CONFIG), f"{key}={lr:.3g}"])
    start = f"goes on from the last sound checkpoint, {sound}" if sound else "starts again"
    return f"Look at the data near that step, or lower the learning rate. This {start}:\n  {command}"
