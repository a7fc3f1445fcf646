"""The gradient of one optimizer step: this rank's part of the mean loss over every rank's targets."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from farspan.batch import NO_TARGET, Batch
from farspan.kernels.loss import summed_loss
from farspan.model.attend import Attend
from farspan.model.cache import Cache
from farspan.model.decoder import Decoder
from farspan.parallel import ranks
from farspan.parallel.exchange import Traffic
from farspan.parallel.sharded import shard
from farspan.plan.compute import training_flops
from farspan.train.engine import Engine


@dataclass(frozen=True)
class Work:
    passes: list[tuple[Batch, Attend]]  # this rank's, on its device
    traffic: Traffic
    targets: int  # on all ranks, as are the next two
    tokens: int
    flops: float


def fetch(engine: Engine, row: Callable[[int], Batch], numbers: Sequence[int]) -> Work:
    """Deal the rows `numbers` out to the teams, and start this rank's pieces on their way to the device."""
    config, layout, traffic = engine.config, engine.layout, Traffic()
    rows = [row(number) for number in numbers[layout.dp_rank :: layout.dp]]
    targets = sum(int((row.targets != NO_TARGET).sum()) for row in rows)
    flops = sum(training_flops(config.model, row.bounds) for row in rows)
    totals = ranks.reduce([count * (layout.sp_rank == 0) for count in (targets, sum(map(len, rows)), flops)])
    # Every rank makes the same number of passes, since ZeRO communicates in each.
    if len(rows) * layout.dp < len(numbers):
        rows.append(Batch.pack([], config.data.length))
    joined = (Batch.join(rows[at : at + config.micro_rows]) for at in range(0, len(rows), config.micro_rows))
    passes = [(piece.to(engine.device), attend) for piece, attend in (shard(x, layout, traffic) for x in joined)]
    return Work(passes, traffic, int(totals[0]), int(totals[1]), totals[2])


def accumulate(engine: Engine, work: Work, teacher: Decoder | None = None) -> Tensor:
    """Run every pass forward and backward. The results of all ranks add up to the step's loss."""
    # DeepSpeed takes the mean over ranks, and a mean over tokens needs their sum.
    total, scale = torch.zeros((), device=engine.device), engine.layout.world / max(work.targets, 1)
    for number, (batch, attend) in enumerate(work.passes, 1):
        last = number == len(work.passes)
        if engine.config.train.chunk:
            total += _in_chunks(engine, batch, engine.config.train.chunk, scale, last)
        else:
            loss = _loss(engine, batch, attend, teacher) * scale
            engine.backward(loss, last)
            total += loss.detach()
    return total / engine.layout.world


def _loss(engine: Engine, batch: Batch, attend: Attend, teacher: Decoder | None = None) -> Tensor:
    taught = None
    if teacher:
        taught = teacher(batch, attend, lambda hidden, _: hidden), teacher.output, engine.config.train.distill
    head = partial(summed_loss, targets=batch.targets, teacher=taught, compile=engine.compile)
    return engine.model(batch, attend, head)


def _in_chunks(engine: Engine, row: Batch, chunk: int, scale: float, last: bool) -> Tensor:
    """Forward through the chunks keeping only keys, then back through them, recomputing each. Exact."""
    pieces = [row.piece(start, start + chunk) for start in range(0, len(row), chunk)]
    cache, trail = Cache(row.bounds), []
    with torch.no_grad():
        for piece in pieces[:-1]:
            engine.model(piece, cache, None)
            trail.append(cache.advance(chunk, reversible=True))

    total = torch.zeros((), device=engine.device)
    owed: dict[int, Tensor] = {}  # by local layer, the later chunks' gradient for the keys that this one hands on
    for piece in reversed(pieces):
        past = {layer: keys.requires_grad_() for layer, keys in cache.past.items()}
        loss = _loss(engine, piece, cache) * scale
        # This term has exactly the gradient that is owed. Full layers collect theirs in the cache, in place.
        handed_on = sum((cache.following[layer] * gradient).sum(dtype=loss.dtype) for layer, gradient in owed.items())
        engine.backward(loss + handed_on, last and not trail)
        total += loss.detach()
        owed = {layer: keys.grad for layer, keys in past.items() if keys.grad is not None}
        if trail:
            cache.rewind(chunk, trail.pop())
    return total
