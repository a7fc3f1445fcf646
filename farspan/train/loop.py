"""The training loop."""

import math
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from farspan import console
from farspan.config.schema import Config, TrainConfig
from farspan.data.rows import Rows
from farspan.errors import UserError, require
from farspan.eval import during
from farspan.eval.scoring import Scorer
from farspan.model import weights
from farspan.model.load import load
from farspan.parallel import ranks
from farspan.plan import memory
from farspan.train import checkpoint, machine, start
from farspan.train.engine import Engine
from farspan.train.step import accumulate, fetch
from farspan.train.stop import Stop
from farspan.train.watch import Watch


def learning_rate(train: TrainConfig, step: int) -> float:
    """For step 1 to train.steps of a stage.

    >>> wsd = TrainConfig(steps=10, lr=1, warmup=2, schedule="wsd", decay=0.4, final_lr=0)
    >>> [learning_rate(wsd, step) for step in (1, 2, 6, 8, 10)]
    [0.5, 1.0, 1.0, 0.5, 0.0]
    """
    warmup = train.warmup if train.warmup >= 1 else round(train.warmup * train.steps)
    if step <= warmup or train.schedule == "constant":
        return train.lr * min(step / max(warmup, 1), 1)
    if train.schedule == "cosine":
        height = (1 + math.cos(math.pi * (step - warmup) / (train.steps - warmup))) / 2
    else:
        height = min((train.steps - step) / (train.decay * train.steps), 1) if train.decay else 1
    return train.lr * (train.final_lr + (1 - train.final_lr) * height)


def train(stages: list[Config]) -> dict[str, Any]:
    """Run the stages to their end, or to a request to stop, from wherever the run folder has got to."""
    try:
        with (
            start.opened(stages) as run,
            closing(Watch(run)) as watch,
            Stop(run.folder, stages[0].run.time_limit) as stop,
        ):
            progress, last = run.progress, run.steps
            while progress.step < last or watch.behind:
                if progress.stage_step >= run.stages[progress.stage].train.steps and not watch.behind:
                    progress.stage, progress.stage_step = progress.stage + 1, 0
                if not _train_stage(run, watch, stop):
                    break
    except (RuntimeError, MemoryError) as error:
        if not machine.out_of_memory(error):
            raise
        raise UserError(f"out of memory. {memory.ADVICE}") from None
    finished = progress.step >= last
    console.say(f"{'finished' if finished else 'the same command resumes'} at step {progress.step}: {run.checkpoint}")
    return {**progress.metrics, "finished": finished, "checkpoint": str(run.checkpoint)}


def _train_stage(run: start.Run, watch: Watch, stop: Stop) -> bool:
    """False if asked to stop. A stage ends with a checkpoint, and the next one starts from it as a resume would."""
    progress, config, corpus = run.progress, run.stages[run.progress.stage], run.corpora[run.progress.stage]
    rows, saved = Rows(corpus, config), progress.step
    start.announce(config, rows.epoch, ranks.connect(), ranks.layout(config.parallel.sp))
    if rows.epoch and progress.stage and not progress.stage_step and config.data != run.stages[progress.stage - 1].data:
        progress.rows += -progress.rows % rows.epoch  # new rows start with a whole pass
    with closing(_engine(config, run.checkpoint)) as engine:
        if watch.behind:
            if config.eval.every:  # were it the evaluation that ended the last job, this one would end alike
                console.say(f"step {progress.step} was cut short, perhaps in its evaluation; eval.every=0 skips that")
            _report(run, engine, rows, watch)
            if progress.stage_step >= config.train.steps:
                return True
        for _ in _steps(engine, rows, progress):
            require(
                progress.skipped_in_a_row < config.train.max_skipped,
                f"{progress.skipped_in_a_row} steps in a row had a non-finite gradient, up to step {progress.step}. "
                f"Last checkpoint: {run.checkpoint or 'none'}. Lower train.lr or look at the data, and run it again",
            )
            stopping = bool(ranks.reduce([bool(stop.reason())])[0])
            ends = progress.stage_step == config.train.steps
            due = progress.step // config.train.save_every > saved // config.train.save_every
            if stopping or ends or (due and not progress.skipped_in_a_row):
                watch.sync()
                saved = progress.step
                run.checkpoint = checkpoint.save(
                    run.folder, engine, progress, corpus.tokenizer, start.fingerprint(corpus)
                )
            _report(run, engine, rows, watch)
            if stopping:
                console.say(f"stopped by {next(filter(None, ranks.gather(stop.reason())), 'request')}")
                stop.file.unlink(missing_ok=True)
                return False
    return True


def _report(run: start.Run, engine: Engine, rows: Rows, watch: Watch) -> None:
    """Log the last step, with an evaluation if one is due."""
    progress, config, pictures = run.progress, engine.config, dict[str, Path]()
    if config.eval.every and (progress.stage_step == config.train.steps or progress.step % config.eval.every == 0):
        scorer = Scorer(engine.model, engine.device, engine.layout, lockstep=config.parallel.zero == 3)
        tokenizer, folder = run.corpora[progress.stage].tokenizer, run.folder / "eval" / f"step-{progress.step:08d}"
        held = [row for each in rows.validation(config.eval.rows).values() for row in each]
        scores, pictures = during.report(scorer, config, tokenizer, held, folder)
        progress.metrics |= console.finite(scores)
    watch.log(progress.metrics, pictures)


def _engine(config: Config, saved: Path | None) -> Engine:
    if saved:
        engine = Engine(config, None)
        checkpoint.restore(saved, engine)
        return engine
    model = config.model
    return Engine(config, weights.pretrained(model) if model.pretrained else weights.fresh(model, config.run.seed))


def _steps(engine: Engine, rows: Rows, progress: checkpoint.Progress) -> Iterator[None]:
    """Take the stage's remaining steps, and yield when each is recorded in `progress`."""
    train, model = engine.config.train, engine.config.model
    alike = f"train.precision={train.precision}", f"model.kernel={model.kernel}"
    teacher = load(str(model.pretrained), *alike) if train.distill else None
    peak = machine.peak_flops(engine.device, engine.dtype) * engine.layout.world
    following = fetch(engine, rows.train, range(progress.rows, progress.rows + train.rows))
    while progress.stage_step < train.steps:
        began, work = time.perf_counter(), following
        progress.step, progress.stage_step = progress.step + 1, progress.stage_step + 1
        progress.rows += train.rows
        loss = accumulate(engine, work, teacher)
        following = fetch(engine, rows.train, range(progress.rows, progress.rows + train.rows))  # while the GPU works
        lr = learning_rate(train, progress.stage_step)
        norm = engine.step(lr)
        progress.skipped += not math.isfinite(norm)
        progress.skipped_in_a_row = 0 if math.isfinite(norm) else progress.skipped_in_a_row + 1
        (mean_loss,) = ranks.reduce([loss.item()])
        used, sent = ranks.reduce([machine.peak_memory(engine.device), work.traffic.bytes_sent], largest=True)
        seconds = time.perf_counter() - began
        progress.metrics = console.finite(
            {
                "step": progress.step,
                "stage": progress.stage + 1,
                "loss": mean_loss,
                "grad_norm": norm,
                "lr": lr,
                "tokens_per_second": work.tokens / seconds,
                "mfu": work.flops / seconds / peak,
                "peak_memory_bytes": int(used),
                "sp_bytes_sent": int(sent),
                "skipped_steps": progress.skipped,
            }
        )
        yield
