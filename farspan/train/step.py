"""The gradient of one optimizer step: this rank's part of the mean loss over every rank's targets."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from farspan.batch import NO_TARGET, Batch
from farspan.kernels.loss import Teacher, summed_loss
from farspan.kernels.sizes import chunks
from farspan.model.attend import Attend
from farspan.model.cache import Cache
from farspan.model.decoder import Decoder
from farspan.model.wanted import Wanted, wanted_tokens
from farspan.parallel.exchange import Traffic
from farspan.parallel.sharded import chunk_attention, row_attention
from farspan.parallel.shares import deal, shards
from farspan.plan.compute import training_flops
from farspan.train.engine import Engine

Report = Callable[[float], None]  # is told what share of the step is done
# The losses of a pass, each with whether it is the last. One must go backward before the next is made.
Losses = Iterator[tuple[Tensor, bool]]
FIRST_PASS_SHARE = 0.25  # roughly, of the time that a row takes in chunks


@dataclass(frozen=True)
class Work:
    passes: list[Batch]  # each is some rows joined, which this rank shares with the other sp ranks
    traffic: Traffic
    targets: int  # on all ranks, as are the next two
    tokens: int
    flops: float


def fetch(engine: Engine, row: Callable[[int], Batch], numbers: Sequence[int]) -> Work:
    """Deal the rows `numbers` out to the dp ranks by their cost, and join this rank's into passes."""
    config, layout = engine.config, engine.layout
    rows = [row(number) for number in numbers]
    costs = [training_flops(config.model, row.bounds, frozen=config.train.lora.rank > 0) for row in rows]
    own = [rows[index] for index in deal(costs, layout.dp)[layout.dp_rank]]
    # Every rank makes the same number of passes, since ZeRO communicates in each.
    if len(own) * layout.dp < len(rows):
        own.append(Batch.pack([], config.data.length))
    per_pass = engine.budget.pass_rows
    passes = [Batch.join(own[start : start + per_pass]) for start in range(0, len(own), per_pass)]
    targets = sum(int((row.targets != NO_TARGET).sum()) for row in rows)
    return Work(passes, Traffic(), targets, sum(map(len, rows)), sum(costs))


def accumulate(engine: Engine, work: Work, teacher: Decoder | None = None, report: Report = lambda _: None) -> Tensor:
    """Run every pass forward and backward. The results of all ranks add up to the step's loss."""
    # DeepSpeed takes the mean over ranks, and a mean over tokens needs their sum.
    scale = engine.layout.world / max(work.targets, 1)
    losses_of = _chunk_losses if engine.config.train.chunk else _row_losses
    total = torch.zeros((), device=engine.device)
    for number, rows in enumerate(work.passes):
        last_pass = number == len(work.passes) - 1

        def report_pass(share: float, before: int = number) -> None:
            report((before + share) / len(work.passes))

        for loss, last_of_pass in losses_of(engine, rows, work.traffic, teacher, report_pass):
            loss = loss * scale
            engine.backward(loss, last=last_pass and last_of_pass)
            total += loss.detach()
    return total / engine.layout.world


def _row_losses(engine: Engine, row: Batch, traffic: Traffic, teacher: Decoder | None, report: Report) -> Losses:
    """The whole row at once."""
    attend = row_attention(row.bounds, engine.layout, traffic)
    piece, wanted = _own_piece(engine, row, range(len(row)))
    teacher_hidden = teacher(piece, attend, _hidden_states, wanted) if teacher else None
    yield _loss(engine, piece, attend, wanted, teacher, teacher_hidden), True
    report(1)


def _chunk_losses(engine: Engine, row: Batch, traffic: Traffic, teacher: Decoder | None, report: Report) -> Losses:
    """Forward through the chunks to store their keys, then the loss of each from last to first.

    The backward pass of a chunk adds to the gradient of earlier keys in the cache, where the chunks that made those
    keys pick it up in their turn. So the gradient is exact.
    """
    layout, shelf = engine.layout, engine.shelf
    all_chunks = chunks(range(len(row)), engine.config.train.chunk or len(row), layout.sp)
    shelf.clear()

    if teacher:
        cache = Cache(row.bounds, shelf)
        attend = chunk_attention(cache, layout, traffic)
        for cache.chunk in all_chunks:
            piece, wanted = _own_piece(engine, row, cache.chunk)
            shelf.put(("teacher", cache.chunk), teacher(piece, attend, _hidden_states, wanted).contiguous())
        for layer in range(teacher.config.layers):
            cache.forget(layer)

    cache = Cache(row.bounds, shelf, training=True, keep_outputs=engine.budget.keep_outputs)
    attend = chunk_attention(cache, layout, traffic)
    with torch.no_grad():
        for cache.chunk in all_chunks[:-1]:
            piece, _ = _own_piece(engine, row, cache.chunk)
            engine.model(piece, attend, None)
            report(FIRST_PASS_SHARE * cache.chunk.stop / len(row))
    for cache.chunk in reversed(all_chunks):
        piece, wanted = _own_piece(engine, row, cache.chunk)
        teacher_hidden = shelf.get(("teacher", cache.chunk)) if teacher else None
        yield _loss(engine, piece, attend, wanted, teacher, teacher_hidden), cache.chunk.start == 0
        report(1 - (1 - FIRST_PASS_SHARE) * cache.chunk.start / len(row))
    shelf.clear()


def _own_piece(engine: Engine, row: Batch, tokens: range) -> tuple[Batch, Wanted | None]:
    """This rank's shard of these tokens, on its device, and which of them need an output."""
    own = shards(tokens, engine.layout.sp)[engine.layout.sp_rank]
    return row.piece(own.start, own.stop).to(engine.device), wanted_tokens(row, tokens, own, engine.device)


def _hidden_states(hidden: Tensor, _: Tensor) -> Tensor:
    return hidden


def _loss(
    engine: Engine,
    piece: Batch,
    attend: Attend,
    wanted: Wanted | None,
    teacher: Decoder | None,
    teacher_hidden: Tensor | None,
) -> Tensor:
    """Summed over the piece's targets."""
    targets = piece.targets[wanted.rows] if wanted else piece.targets
    head = partial(summed_loss, targets=targets, compile=engine.compile)
    if teacher and teacher_hidden is not None:
        head = partial(head, teacher=Teacher(teacher_hidden, teacher.output, engine.config.train.distill))
    return engine.model(piece, attend, head, wanted)
