"""Everything that shows a run as it goes: the terminal, `metrics.jsonl` and wandb. Only rank 0 writes."""

import sys
import time
from dataclasses import asdict
from datetime import timedelta
from pathlib import Path

from farspan import console
from farspan.parallel import ranks
from farspan.train.dashboard import Dashboard
from farspan.train.history import History, Record
from farspan.train.start import Run

LINE_SECONDS = 10  # between progress lines, where there is no terminal to draw a bar on


class Watch:
    def __init__(self, run: Run) -> None:
        progress, last = run.progress, run.stages[-1]
        self.history, self.dashboard = History(run.folder), Dashboard(last.wandb, run.folder)
        self.first, self.last, self.began, self.said = progress.step, run.steps, time.monotonic(), -float("inf")
        if run.checkpoint:
            console.say(f"resuming from {run.checkpoint}" + "".join(f"\n  changed {change}" for change in run.changes))
        elif self.history.path.exists():
            console.warn(f"{run.folder} ended before its first checkpoint, so it starts again from step 1")
        with ranks.together():
            behind = console.FIRST_RANK and self.history.rewind(progress.step)
            if console.FIRST_RANK:
                stages = {"stages": [asdict(stage) for stage in run.stages]} if len(run.stages) > 1 else {}
                self.dashboard.open(asdict(last) | stages, self.history, progress.step, bool(run.changes))
        self.behind = ranks.gather(behind)[0]  # killed after a save, before that step was evaluated and logged
        self.bar = console.progress()
        self.task = self.bar.add_task("starting", total=self.last, completed=progress.step)
        self.bar.start()

    def log(self, record: Record, pictures: dict[str, Path]) -> None:
        self.behind = False
        if not console.FIRST_RANK:
            return
        self.history.append(record)
        self.dashboard.log(record, pictures)
        step, now = record["step"], time.monotonic()
        if step == self.first + 1:  # start-up and compiling say nothing of the pace
            self.began = now
        if record["grad_norm"] is None:
            console.warn(f"step {step} was skipped: its gradient is not finite")
            return
        line = f"step {step}/{self.last}  loss {record['loss']:.4f}  {record['tokens_per_second']:,.0f} tokens/s"
        self.bar.update(self.task, completed=step, description=line)
        scores = [
            f"  {key} {x:.4f}"
            for key, x in record.items()
            if key.endswith(("validation_loss", "effective_length")) and x is not None
        ]
        if scores or step in (self.first + 1, self.last) or (self.bar.disable and now - self.said >= LINE_SECONDS):
            if (timed := step - self.first - 1) > 0:
                line += f"  {timedelta(seconds=round((now - self.began) / timed * (self.last - step)))} left"
            console.say(line + "".join(scores))
            self.said = now

    def sync(self) -> None:
        """Before a checkpoint, so that a power cut cannot leave it without the history that led to it."""
        if console.FIRST_RANK:
            self.history.sync()

    def close(self) -> None:
        self.bar.stop()
        self.dashboard.close(failed=sys.exception() is not None)
