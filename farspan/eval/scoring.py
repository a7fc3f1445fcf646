"""Teacher-forced scores for rows of any length, in bounded memory, spread over the ranks."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import islice, pairwise

import torch
from torch import Tensor

from farspan.batch import NO_TARGET, Batch
from farspan.kernels.loss import token_scores
from farspan.model.cache import Cache, chunk_tokens
from farspan.parallel.exchange import Traffic
from farspan.parallel.ranks import Layout, gather_tensor
from farspan.parallel.sharded import shard

WORTH_A_PASS = 512  # unscored tokens at the start of a row


@dataclass(frozen=True)
class Scorer:
    model: Callable[..., Tensor]  # a Decoder, or the DeepSpeed engine around one
    device: torch.device
    layout: Layout = field(default_factory=Layout)
    lockstep: bool = False  # under ZeRO-3, every rank must make the same forward passes

    def __call__(self, rows: Iterable[Batch]) -> Iterator[tuple[Batch, Tensor]]:
        """Each row with its `token_scores` [T, 2] on the host: the loss, and whether the target was the top guess.

        Every rank passes the same rows, and gets all the results.
        """
        rows, layout = iter(rows), self.layout
        while turn := list(islice(rows, layout.dp)):
            own = turn[layout.dp_rank] if layout.dp_rank < len(turn) else Batch.pack([], 1)
            length = max(layout.sp, *map(len, turn if self.lockstep else [own]))
            if len(own) < length:
                own = Batch.join([own, Batch.pack([], length - len(own))])
            pieces = gather_tensor(self._score(own).cpu())
            for team, row in enumerate(turn):
                yield row, torch.cat(pieces[team * layout.sp : (team + 1) * layout.sp])[: len(row)]

    @torch.no_grad()
    def _score(self, row: Batch) -> Tensor:
        if self.layout.sp > 1:
            piece, attend = shard(row, self.layout, Traffic())
            piece = piece.to(self.device)
            return self.model(piece, attend, partial(token_scores, targets=piece.targets))
        cache, step, scores = Cache(row.bounds), chunk_tokens(self.device), torch.zeros(len(row), 2)
        # Up to the first target only keys are needed, which spares the last layer. In lockstep all ranks cut alike.
        first = 0 if self.lockstep else int((row.targets != NO_TARGET).byte().argmax())
        first *= first >= WORTH_A_PASS
        for start, end in pairwise([*range(0, first, step), *range(first, len(row), step), len(row)]):
            piece = row.piece(start, end)
            scored, piece = (piece.targets != NO_TARGET).any(), piece.to(self.device)
            result = self.model(piece, cache, partial(token_scores, targets=piece.targets) if scored else None)
            if scored:
                scores[start:end] = result
            cache.advance(len(piece))
        return scores
