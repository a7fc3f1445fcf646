"""Tuning all layers together: on text towards the original's predictions, and on answers towards the right ones.

Fitted layer by layer, a chat model predicts text well, but more often goes on with a long passage when it should answer
the question after it. Only the sinks and the queries' biases are tuned, and a step runs only the end of a passage, on
the keys that were made of the rest. A bias that reached the keys directly would learn to tell the new from the stale.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from farspan import console
from farspan.batch import Batch
from farspan.convert.passages import Passage
from farspan.kernels.loss import Teacher, summed_loss
from farspan.model.cache import Cache
from farspan.model.decoder import Block, Decoder, hidden_states

SINK_LR, BIAS_LR = 1e-2, 2e-3
TEXT_TOKENS = 64  # that a step runs of the text before the question
TEXT_WEIGHT = 4  # of its divergence, beside the loss on the answer


class Tuned(NamedTuple):
    parameter: Tensor
    master: Tensor  # its first values in fp32, since bf16 would round small steps away
    rate: float


def distill(hybrid: Decoder, original: Decoder, groups: Sequence[Sequence[Passage]]) -> None:
    """One step of Adam for each passage. Those of a group differ only in their ends."""
    tuned, steps = list(_tuned(hybrid)), sum(map(len, groups))
    optimizer = torch.optim.Adam([{"params": [each.master], "lr": each.rate} for each in tuned], betas=(0.8, 0.95))
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
    losses = (loss for group in groups for loss in _losses(hybrid, original, group))
    with console.progress() as bar:
        for loss in bar.track(losses, total=steps, description="distilling"):
            gradients = torch.autograd.grad(loss, [each.parameter for each in tuned])
            for each, gradient in zip(tuned, gradients, strict=True):
                each.master.grad = gradient[: len(each.master)].float()
            optimizer.step()
            schedule.step()
            for each in tuned:
                each.parameter.data[: len(each.master)] = each.master
    hybrid.requires_grad_(False)


def _tuned(hybrid: Decoder) -> Iterator[Tuned]:
    def own(parameter: Tensor, count: int, rate: float) -> Tuned:
        parameter.data = parameter.data.clone()  # it may be the original's too
        return Tuned(parameter.requires_grad_(), parameter.data[:count].float().clone(), rate)

    for block in cast(Sequence[Block], hybrid.blocks):
        attention = block.attention
        yield own(attention.get_parameter("qkv.bias"), attention.qkv.widths[0], BIAS_LR)
        if attention.layer.window is not None:
            yield own(attention.get_parameter("sinks"), hybrid.config.heads, SINK_LR)


def _losses(hybrid: Decoder, original: Decoder, group: Sequence[Passage]) -> Iterator[Tensor]:
    """Each is made when it is asked for, and so with the newest parameters."""
    shared = _shared_tokens(group)
    start = max(shared - TEXT_TOKENS, shared // 2)
    bounds = 0, max(len(passage.tokens) for passage in group)
    # As in training, these keep every key for another visit.
    own_cache, original_cache = Cache(bounds, training=True), Cache(bounds, training=True)

    def piece(passage: Passage, tokens: range) -> Batch:
        own_cache.chunk = original_cache.chunk = tokens
        row = replace(Batch.pack([passage.tokens]), bounds=bounds)
        return row.piece(tokens.start, tokens.stop).to(hybrid.device)

    with torch.no_grad():
        opening = piece(group[0], range(start))
        hybrid(opening, own_cache, head=None)
        original(opening, original_cache, head=None)

    for passage in group:
        end = piece(passage, range(start, len(passage.tokens) - 1))
        answer = torch.from_numpy(passage.answers[start + 1 :]).to(hybrid.device)
        hidden = hybrid(end, own_cache, hidden_states)
        teacher = Teacher(original(end, original_cache, hidden_states)[~answer], original.output, share=1)
        divergence = summed_loss(hidden[~answer], hybrid.output, end.targets[~answer], teacher) / (~answer).sum()
        answer_loss = summed_loss(hidden[answer], hybrid.output, end.targets[answer]) / answer.sum()
        yield TEXT_WEIGHT * divergence + answer_loss


def _shared_tokens(group: Sequence[Passage]) -> int:
    """How many the passages have in common at their start, before any answer."""
    before_answers = min(passage.answers.argmax() for passage in group)
    starts = np.stack([passage.tokens[:before_answers] for passage in group])
    return int((starts == starts[0]).all(0).cumprod().sum())
