"""Loss on text: overall, by position in the document, and with the context cut short."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import tee
from typing import Any

import numpy as np
import torch

from farspan.batch import NO_TARGET, Batch
from farspan.data.chat.messages import Unfit
from farspan.data.chat.render import Rendered
from farspan.data.chat.tokens import Conversation
from farspan.data.encode import Encoder
from farspan.data.tokenizer import Tokenizer
from farspan.errors import UserError, require
from farspan.eval.scoring import Scorer
from farspan.kernels.sizes import inference_chunk

EDGES = torch.tensor([0, *(2**n for n in range(4, 32))])  # of the buckets of positions


def passages(texts: Iterable[str], tokenizer: Tokenizer, length: int, limit: int | None = None) -> Iterator[np.ndarray]:
    """Each document in pieces of at most `length` tokens, each opening with the tokenizer's prefix.

    They end once they hold `limit` targets.
    """
    prefix, left = np.array(tokenizer.prefix, np.int64), limit or math.inf
    room, pending, opened = length - len(prefix), prefix[:0], len(prefix)
    require(room > 0, f"a length of {length} leaves no room after the tokenizer's prefix; use a longer one")
    for run, ends in Encoder(tokenizer)(text.encode() for text in texts):
        for index, part in enumerate(np.split(run, ends)):
            closed, pending = index < len(ends), np.concatenate([pending, part])
            while len(pending) >= opened + room or (closed and len(pending)):
                passage = np.concatenate([prefix, pending[opened : opened + room]])[: int(min(left + 1, length))]
                pending, opened, left = pending[opened + room :], 0, left - (len(passage) - 1)
                if len(passage) > 1:
                    yield passage
                if left <= 0:
                    return
            if closed:
                opened = len(prefix)


def examples(
    read: Callable[[], Iterable[str | Conversation]], tokenizer: Tokenizer, length: int, limit: int | None = None
) -> Iterator[np.ndarray | Rendered]:
    """The passages of the plain text and then, if there are any, the conversations, which `read` must give again."""
    left, has_conversations = limit or math.inf, False

    def texts() -> Iterator[str]:
        nonlocal has_conversations
        for document in read():
            if isinstance(document, str):
                yield document
            else:
                has_conversations = True

    for passage in passages(texts(), tokenizer, length, limit):
        left -= len(passage) - 1
        yield passage
    if not has_conversations:
        return
    for document in read():
        if left <= 0:
            return
        if isinstance(document, Conversation):
            ids, targets = _whole(document, tokenizer, length)
            yield Rendered(ids, targets & (targets.cumsum() <= left))
            left -= targets.sum()


def _whole(conversation: Conversation, tokenizer: Tokenizer, length: int) -> Rendered:
    try:
        rendered, _ = conversation.tokenize(tokenizer)
    except Unfit as error:
        raise UserError(f"{conversation.place} {error}") from None
    size = len(rendered.ids)
    require(size <= length, f"{conversation.place} has {size:,} tokens and is never cut; use a --length that holds it")
    return rendered


def _cut_short(
    example: np.ndarray | Rendered, context: int | None, prefix: int
) -> Iterator[tuple[Batch, torch.Tensor]]:
    """Overlapping windows that give each target from half of `context` to all of it, with their true positions."""
    passage, targets = example if isinstance(example, Rendered) else (example, np.ones(len(example), bool))
    predicts, context = torch.from_numpy(np.append(targets[1:], False)), context or len(passage)
    done = 0  # targets
    while done < len(passage) - 1:
        start = max(0, done - (context + prefix) // 2)
        window = Batch.pack([np.concatenate([passage[:prefix], passage[start + prefix : start + context + 1]])])
        places = window.positions + start
        # Dynamic scaling must see the same length as in the whole passage, or more than the context would differ.
        window = replace(window, extents=torch.full_like(places, len(passage)))
        yield window.scored((places >= done) & predicts[places]), places
        done = start + context


def _joined(pieces: Iterable[tuple[Batch, torch.Tensor]], size: int) -> Iterator[tuple[Batch, torch.Tensor]]:
    """Short pieces share a row, so that they share a forward pass."""
    group: list[tuple[Batch, torch.Tensor]] = []
    used = 0
    for piece in pieces:
        if group and used + len(piece[0]) > size:
            yield Batch.join([row for row, _ in group]), torch.cat([places for _, places in group])
            group, used = [], 0
        group.append(piece)
        used += len(piece[0])
    if group:
        yield Batch.join([row for row, _ in group]), torch.cat([places for _, places in group])


def _report(score: Scorer, pieces: Iterable[tuple[Batch, torch.Tensor]]) -> dict[str, Any]:
    pieces, ahead = tee(pieces)
    sums, counts, last = torch.zeros(len(EDGES), dtype=torch.float64), torch.zeros_like(EDGES), -1
    for (_, places), (row, scores) in zip(pieces, score(row for row, _ in ahead), strict=True):
        counted = row.targets != NO_TARGET
        buckets = torch.bucketize(places[counted], EDGES, right=True) - 1
        sums.index_add_(0, buckets, scores[counted, 0].double())
        counts += buckets.bincount(minlength=len(EDGES))
        last = max(last, int(places.where(counted, -1).max()))
    require(last >= 0, "the data holds no tokens to score; name a file or folder of text")
    loss = sums.sum() / counts.sum()
    by_position = [
        {"start": start, "end": min(end, last + 1), "tokens": count, "loss": total / count}
        for start, end, count, total in zip(*(x.tolist() for x in (EDGES, EDGES[1:], counts, sums)), strict=False)
        if count
    ]
    return {
        "loss": float(loss),
        "perplexity": float(loss.exp()),
        "tokens": int(counts.sum()),
        "by_position": by_position,
    }


def of_rows(score: Scorer, rows: Sequence[Batch]) -> dict[str, Any]:
    """For rows that are already packed."""
    return _report(score, ((row, row.positions) for row in rows))


def pooled(reports: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """The report that their rows would have had together."""
    buckets: dict[int, list[dict[str, Any]]] = {}
    for report in reports:
        for bucket in report["by_position"]:
            buckets.setdefault(bucket["start"], []).append(bucket)
    by_position = [
        {"start": start, "end": max(part["end"] for part in parts), **_mean(parts)}
        for start, parts in sorted(buckets.items())
    ]
    return {**_mean(reports), "by_position": by_position}


def _mean(parts: Sequence[dict[str, Any]]) -> dict[str, Any]:
    tokens = sum(part["tokens"] for part in parts)
    return {"tokens": tokens, "loss": sum(part["loss"] * part["tokens"] for part in parts) / tokens}


def evaluate(
    score: Scorer, documents: Iterable[np.ndarray | Rendered], context: int | None = None, prefix: int = 0
) -> dict[str, Any]:
    """Each document is scored alone, whole or with at most `context` tokens before a target.

    A shortened context keeps the document's first `prefix` tokens, since a model that has them relies on them.
    """
    require(not context or context > prefix + 1, f"a context of {context} is too short; use at least {prefix + 2}")
    pieces = (piece for document in documents for piece in _cut_short(document, context, prefix))
    return _report(score, _joined(pieces, inference_chunk(score.device.type == "cuda")))
