"""Finding that a run has diverged, and leaving its folder so that one command recovers it."""

import math
import shlex
from dataclasses import replace
from typing import NoReturn

from farspan import console, store
from farspan.batch import NO_TARGET
from farspan.config.load import from_manifest
from farspan.config.saved import CONFIG
from farspan.config.schema import Config
from farspan.data.rows import Rows
from farspan.errors import UserError
from farspan.eval.scoring import Scorer
from farspan.parallel import ranks
from farspan.train import retention, schedule
from farspan.train.health import Health
from farspan.train.start import Run

PROBES = 4  # broken weights fail on any row, while sound ones may fail on an odd one
HIGHEST_ADVISED_LR = 1e-3


def probe(score: Scorer, rows: Rows, numbers: range) -> float:
    """The loss on some training rows. Every rank must call it."""
    total = count = 0.0
    for row, scores in score(map(rows.train, numbers)):
        counted = row.targets != NO_TARGET
        total, count = total + scores[counted, 0].sum().item(), count + int(counted.sum())
    return total / max(count, 1)


def weights_fault(score: Scorer, rows: Rows, first: int, health: Health) -> str:
    """A step's loss says nothing of its own update, so weights are tried before they are saved. Empty if sound."""
    loss, dp = math.nan, score.layout.dp
    for start in range(first, first + PROBES * dp, dp):
        loss = probe(score, rows, range(start, start + dp))
        if not health.wild(loss):
            return ""
    return f"its weights give a loss of {loss:.4g}"


def compare_with_first_step(score: Scorer, rows: Rows, step_rows: int, health: Health) -> None:
    """A loss far above the first may be a blow-up, or the first rows may have been easy. Scoring them again tells."""
    limit = health.limit(health.first)
    if health.last > limit and not health.risen:
        first_rows = range(health.first_row, health.first_row + step_rows)
        if probe(score, rows, first_rows) > limit:
            health.back_to, health.lost = limit, True


def fail(run: Run, fault: str) -> NoReturn:
    """Every rank must call it."""
    advice = ""
    with ranks.together():
        if console.FIRST_RANK:
            advice = _roll_back(run)
    raise UserError(f"the run diverged at step {run.progress.step}: {fault}. {ranks.gather(advice)[0]}")


def _roll_back(run: Run) -> str:
    sound, number, stages = retention.roll_back(run.folder), run.progress.stage, list(run.facts.stages)
    manifest = store.read_manifest(sound) if sound else None
    failed, step, held_lr = stages[number], 0, 0.0
    if manifest and manifest["progress"]["stage"] == number:
        step = manifest["progress"]["stage_step"]
        held_lr = _lr_at(from_manifest(manifest["config"]), step)

    # The steps after that checkpoint are given up, and their settings must not outlive them in train.earlier.
    recovery = schedule.continued(failed, step, replace(failed, train=replace(failed.train, earlier=[])))
    failed_lr = _lr_at(failed, run.progress.stage_step)
    lr = held_lr if 0 < held_lr < failed_lr else _lowered(failed_lr, failed, recovery, step)

    # A run that starts again has no checkpoint to take its held-out documents from, and chooses them anew.
    stages[number] = schedule.shortened(recovery)
    run.facts = replace(run.facts, stages=stages, replanned=run.facts.replanned and sound is not None)
    run.write_config()

    key = f"stages.{number}.train.lr" if len(stages) > 1 else "train.lr"
    command = shlex.join(["farspan", "train", str(run.folder / CONFIG), f"{key}={lr}"])
    start = f"goes on from the last sound checkpoint, {sound}" if sound else "starts again"
    return f"Look at the data near that step, or lower the learning rate. This {start}:\n  {command}"


def _lr_at(stage: Config, step: int) -> float:
    return next(leg for leg in schedule.legs(stage) if leg.until >= step).config.train.lr


def _lowered(lr: float, failed: Config, recovery: Config, step: int) -> float:
    """A train.lr under which the rate after `step` peaks at a third of what it did, or less.

    That can be far below a third of `lr`: a stage that was made longer runs at the rate that it had decayed to, while
    a new train.lr begins a new schedule.
    """
    lr = min(lr / 3, HIGHEST_ADVISED_LR)
    wanted = _peak_rate(failed, step) / 3
    peak = _peak_rate(replace(recovery, train=replace(recovery.train, lr=lr)), step)
    if peak > wanted:
        lr *= wanted / peak
    return float(f"{lr:.3g}")


def _peak_rate(stage: Config, after: int) -> float:
    legs = schedule.legs(stage)
    return max(leg.schedule.rate(step + 1) for leg in legs for step in range(max(leg.start, after), leg.until))
