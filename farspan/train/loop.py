"""The training loop."""

import math
import time
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from farspan import console
from farspan.config.schema import Config
from farspan.data.rows import Rows
from farspan.errors import UserError
from farspan.eval import periodic
from farspan.eval.scoring import Scorer
from farspan.model import lora, weights
from farspan.model.decoder import Decoder
from farspan.model.load import load
from farspan.parallel import ranks
from farspan.plan import memory
from farspan.train import checkpoint, divergence, machine, preflight, retention, schedule, start, state
from farspan.train.engine import Engine
from farspan.train.health import Health
from farspan.train.logger import Logger
from farspan.train.schedule import Leg
from farspan.train.start import Run
from farspan.train.step import Work, accumulate, fetch
from farspan.train.stop import Stop


def train(stages: list[Config], command: Sequence[str] = ()) -> dict[str, Any]:
    """Run the stages to their end, or to a request to stop, from wherever the run folder has got to."""
    try:
        with (
            start.opened(stages, command) as run,
            Stop(run.folder, stages[0].run.time_limit) as stop,
            Logger(run) as logger,
        ):
            if run.unlogged:
                _log_the_saved_step(run, run.unlogged, logger)
            # The last job may have been killed before its verdict, or today's config may end the stage where it stands.
            if run.ends_stage and (fault := run.progress.health.verdict(run.progress.stage_step)):
                divergence.fail(run, fault)
            stopped = False
            while run.progress.step < run.steps and not stopped:
                leg = _enter_next_leg(run)
                with closing(_engine(leg.config, run.checkpoint)) as engine:
                    stopped = _train_leg(run, leg, engine, logger, stop)
    except (RuntimeError, MemoryError) as error:
        if not machine.out_of_memory(error):
            raise
        raise UserError(f"out of memory. {memory.ADVICE}") from None
    progress = run.progress
    finished = progress.step >= run.steps
    console.say(f"{'finished' if finished else 'the same command resumes'} at step {progress.step}: {run.checkpoint}")
    return {**progress.metrics, "finished": finished, "checkpoint": str(run.checkpoint)}


def _train_leg(run: Run, leg: Leg, engine: Engine, logger: Logger, stop: Stop) -> bool:
    """True if asked to stop. A leg ends with a checkpoint, and the next one starts from it as a resume would."""
    config, progress, health = leg.config, run.progress, run.progress.health
    rows = Rows(run.corpora[progress.stage], config, progress.place, leg.weights)
    progress.place = rows.place
    preflight.announce(leg, rows, engine.device)
    teacher, vocab_size = _teacher(config), config.model.vocab_size or 0
    row_numbers = range(progress.place.rows, progress.place.rows + config.train.rows)
    if teacher and health.ceiling is None:  # a loss against the teacher gives no scale for one against the text
        health.begin(divergence.probe(_scorer(engine), rows, row_numbers), row_numbers.start, vocab_size)

    machine.peak_flops(engine.device, engine.dtype)  # measured once, while the device has room for it
    work = fetch(engine, rows.train, row_numbers)
    while progress.stage_step < leg.until:
        began = time.perf_counter()
        lr = leg.schedule.rate(progress.stage_step + 1)
        own_loss = accumulate(engine, work, teacher, logger.within_step)
        next_row_numbers = range(row_numbers.stop, row_numbers.stop + config.train.rows)
        next_work = fetch(engine, rows.train, next_row_numbers)  # while a GPU may still be busy
        norm = engine.step(lr)
        (loss,) = ranks.reduce([own_loss.item()])

        progress.advance(len(row_numbers), sum(map(rows.tokens, row_numbers)), skipped=not math.isfinite(norm))
        progress.metrics = _metrics(engine, progress, work, loss, norm, lr, began)
        if not health.losses:
            health.begin(loss, row_numbers.start, vocab_size)
        health.note(loss, norm)

        stop_reasons = [reason for reason in ranks.gather(stop.reason()) if reason]
        saving = stop_reasons or progress.stage_step == leg.until or progress.step % config.train.save_every == 0
        fault = ""
        if health.bad_in_a_row >= config.train.max_skipped:
            fault = f"{health.bad_in_a_row} steps in a row had a wild loss or a non-finite gradient"
        elif saving:
            fault = _save(run, engine, rows, row_numbers.start, logger)
        if fault:
            logger.log(progress.metrics)
            divergence.fail(run, fault)

        pictures = _evaluate(run, engine, rows) if _evaluation_is_due(run, config) else {}
        logger.log(progress.metrics, pictures)
        if stop_reasons:
            console.say(f"stopped by {stop_reasons[0]}")
            stop.file.unlink(missing_ok=True)
            return True
        row_numbers, work = next_row_numbers, next_work
    return False


def _enter_next_leg(run: Run) -> Leg:
    progress, stages = run.progress, run.facts.stages
    if run.ends_stage:
        progress.stage, progress.stage_step, progress.health = progress.stage + 1, 0, Health()
    stage = stages[progress.stage]
    leg = next(leg for leg in schedule.legs(stage) if leg.until > progress.stage_step)
    for entry in stage.train.earlier:
        if entry["until"] == leg.until:
            console.say(f"train.earlier applies: {entry}")
    progress.health = progress.health.under(state.objective(leg.config, leg.weights))
    return leg


def _engine(config: Config, saved: Path | None) -> Engine:
    model, seed = config.model, config.run.seed
    frozen = weights.pretrained(model) if config.train.lora.rank else None
    if saved:
        engine = Engine(config, None, frozen)
        checkpoint.restore(saved, engine)
        return engine
    if frozen:
        return Engine(config, lora.fresh_adapters(model, config.train.lora, seed), frozen)
    return Engine(config, weights.pretrained(model) if model.pretrained else weights.fresh(model, seed))


def _teacher(config: Config) -> Decoder | None:
    if not config.train.distill:
        return None
    model = config.model
    alike = f"train.precision={config.train.precision}", f"model.kernel={model.kernel}"
    return load(str(model.pretrained), f"model.vocab_size={model.vocab_size}", *alike)


def _scorer(engine: Engine) -> Scorer:
    lockstep = engine.config.parallel.zero == 3
    return Scorer(engine.model, engine.device, engine.layout, lockstep, engine.shelf, chunk=engine.config.train.chunk)


def _metrics(
    engine: Engine, progress: state.Progress, work: Work, loss: float, norm: float, lr: float, began: float
) -> dict[str, Any]:
    used, sent = ranks.reduce([machine.peak_memory(engine.device), work.traffic.bytes_sent], largest=True)
    seconds = time.perf_counter() - began
    metrics = {
        "step": progress.step,
        "stage": progress.stage + 1,
        "loss": loss,
        "grad_norm": norm,
        "lr": lr,
        "tokens_seen": progress.tokens,
        "tokens_per_second": work.tokens / seconds,
        "mfu": work.flops / seconds / machine.peak_flops(engine.device, engine.dtype) / engine.layout.world,
        "peak_memory_bytes": int(used),
        "sp_bytes_sent": int(sent),
        "skipped_steps": progress.skipped,
    }
    return console.finite(metrics)


def _save(run: Run, engine: Engine, rows: Rows, first_row: int, logger: Logger) -> str:
    """Why the run has diverged, or nothing if it may go on."""
    progress, health = run.progress, run.progress.health
    if fault := divergence.weights_fault(_scorer(engine), rows, first_row, health):
        return fault
    divergence.compare_with_first_step(_scorer(engine), rows, engine.config.train.rows, health)
    fault = health.verdict(progress.stage_step) if run.ends_stage else ""
    if run.ends_stage and health.spiking and not fault:
        console.warn(f"the stage ends on a high loss, {health.last:.3g}, which may be a spike or just hard rows")

    # A run may recover from a spike, so it is saved meanwhile. Such a checkpoint never displaces the last sound one.
    logger.sync()
    try:
        run.checkpoint = checkpoint.save(run.folder, engine, progress, run.facts, health.sound)
    except checkpoint.NotFinite as error:
        return str(error)
    if engine.layout.rank == 0:
        retention.prune(run.folder, engine.config.train.keep)
    return fault


def _evaluation_is_due(run: Run, config: Config) -> bool:
    every = config.eval.every
    return every > 0 and (run.ends_stage or run.progress.step % every == 0)


def _evaluate(run: Run, engine: Engine, rows: Rows) -> dict[str, Path]:
    """Add the scores to the last step's metrics, and give the pictures."""
    scores, pictures = periodic.evaluate(_scorer(engine), engine.config, rows, run.progress.step)
    run.progress.metrics |= console.finite(scores)
    return pictures


def _log_the_saved_step(run: Run, config: Config, logger: Logger) -> None:
    """A step is saved before it is evaluated and logged, so a job can end in between."""
    progress, pictures = run.progress, {}
    if _evaluation_is_due(run, config):
        console.say(f"step {progress.step} was cut short, perhaps in its evaluation; eval.every=0 skips that")
        rows = Rows(run.corpora[progress.stage], config, weights=list(progress.place.weights.values()))
        with closing(_engine(config, run.checkpoint)) as engine:
            pictures = _evaluate(run, engine, rows)
    logger.log(progress.metrics, pictures)
