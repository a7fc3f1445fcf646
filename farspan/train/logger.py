"""Everything that shows a run as it goes: the terminal, `metrics.jsonl` and wandb. Only rank 0 writes."""

import math
import time
from dataclasses import asdict
from datetime import timedelta
from pathlib import Path
from typing import Self

from farspan import console
from farspan.parallel import ranks
from farspan.train.dashboard import Dashboard
from farspan.train.history import History, Record
from farspan.train.start import Run

LINE_SECONDS = 10  # between progress lines, where there is no terminal to draw a bar on
LONG_STEP_SECONDS = 30  # between such lines within one step


class Logger:
    def __init__(self, run: Run) -> None:
        self.run, self.history = run, History(run.folder)
        self.dashboard = Dashboard(run.facts.stages[-1].wandb, run.folder)
        self.first = run.progress.step + 1  # of this job's steps
        self.began = self.heard = time.monotonic()  # the pace is measured from one; the other is the last sign of life
        self.said = -math.inf  # when the last line about a whole step was shown
        self.bar = console.progress()
        self.task = self.bar.add_task("starting", total=run.steps, completed=run.progress.step)

    def __enter__(self) -> Self:
        run, stages = self.run, self.run.facts.stages
        if run.checkpoint:
            console.say(f"resuming from {run.checkpoint}")
            for change in run.changes:
                console.say(f"  changed {change}")
        elif self.history.path.exists():
            console.warn(f"{run.folder} has no checkpoint, so it starts again from step 1")

        settings = asdict(stages[-1])
        if len(stages) > 1:
            settings["stages"] = [asdict(stage) for stage in stages]
        with ranks.together():
            if console.FIRST_RANK:
                self.history.rewind(run.progress.step)
                self.dashboard.open(settings, self.history, run.progress.step, bool(run.changes))
        self.bar.start()
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        self.bar.stop()
        self.dashboard.close(failed=error is not None)

    def log(self, record: Record, pictures: dict[str, Path] | None = None) -> None:
        if console.FIRST_RANK:
            self.history.append(record)
            self.dashboard.log(record, pictures)
            self._show(record)

    def within_step(self, share: float) -> None:
        """`share` of the step is done. A step on very long rows takes minutes, and must not look like a hang."""
        step, now = self.run.progress.step + 1, time.monotonic()
        self.bar.update(self.task, completed=step - 1 + share)
        if self.bar.disable and share < 1 and now - self.heard >= LONG_STEP_SECONDS:
            console.say(f"step {step}/{self.run.steps} is {share:.0%} done")
            self.heard = now

    def sync(self) -> None:
        """Before a checkpoint, so that a power cut cannot leave it without the history that led to it."""
        if console.FIRST_RANK:
            self.history.sync()

    def _show(self, record: Record) -> None:
        step, last, now = record["step"], self.run.steps, time.monotonic()
        self.heard = now
        if step == self.first:  # start-up and compiling say nothing of the pace
            self.began = now
        if record["grad_norm"] is None or record["loss"] is None:
            console.warn(f"step {step} was skipped: its gradient is not finite")
            return
        line = f"step {step}/{last}  loss {record['loss']:.4f}  {record['tokens_per_second']:,.0f} tokens/s"
        self.bar.update(self.task, completed=step, description=line)

        scores = ""
        for key, value in record.items():
            if key.endswith(("validation_loss", "effective_length")) and value is not None:
                scores += f"  {key} {value:.4f}"
        quiet_too_long = self.bar.disable and now - self.said >= LINE_SECONDS
        if scores or step in (self.first, last) or quiet_too_long:
            if step > self.first:
                pace = (now - self.began) / (step - self.first)
                line += f"  {timedelta(seconds=round(pace * (last - step)))} left"
            console.say(line + scores)
            self.said = now
