"""A row taken chunk by chunk, keeping only the keys that later chunks can see.

Generation, long evaluation and chunked training all use it.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from farspan.kernels.mask import first_visible
from farspan.model.attend import Rule, attend_at, earlier_keys


def chunk_tokens(device: torch.device) -> int:
    """Tokens per forward pass at inference: enough to fill a GPU, or few enough to stay in a CPU's cache."""
    return 16384 if device.type == "cuda" else 2048


class Dropped(NamedTuple):
    """What a local layer forgot over one chunk. It still has `before` rows in front of these, and `after` behind."""

    rows: Tensor
    before: int
    after: int


@dataclass
class Cache:
    """An `Attend` for the chunk at `start`. Run the model on the chunk, then `advance`.

    A call only reads `past` and writes `following`, so a recomputed layer may repeat it.
    """

    bounds: tuple[int, ...]  # of the whole row
    start: int = 0
    # Keys and values sit side by side as [tokens, 2 G, D].
    past: dict[int, Tensor] = field(default_factory=dict)  # local layers: the `earlier_keys` of this chunk
    following: dict[int, Tensor] = field(default_factory=dict)  # local layers: those of the next chunk
    whole: dict[int, Tensor] = field(default_factory=dict)  # full layers: room for the row, filled in place
    gradients: dict[int, Tensor] = field(default_factory=dict)  # of `whole` in chunked training, [2, tokens, G, D]
    _dropped: dict[int, Dropped] = field(default_factory=dict)

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, rule: Rule) -> Tensor:
        return self._full(q, k, v, rule) if rule.window is None else self._local(q, k, v, rule)

    def advance(self, tokens: int, reversible: bool = False) -> dict[int, Dropped]:
        """Move past a chunk. If `reversible`, the result is what `rewind` needs to come back."""
        dropped = {n: x._replace(rows=x.rows.clone()) for n, x in self._dropped.items()} if reversible else {}
        self.start, self.past, self.following, self._dropped = self.start + tokens, self.following, {}, {}
        return dropped

    def rewind(self, tokens: int, dropped: dict[int, Dropped]) -> None:
        """Undo an `advance`. Each key is stored once, however many chunks see it."""
        self.start -= tokens
        for layer, (rows, before, after) in dropped.items():
            kept = self.past[layer].detach()
            self.past[layer] = torch.cat([kept[:before], rows, kept[before : before + after]])

    def _local(self, q: Tensor, k: Tensor, v: Tensor, rule: Rule) -> Tensor:
        own, end = torch.cat([k, v], 1), self.start + len(k)
        past = self.past.get(rule.layer, own[:0].detach())
        both = torch.cat([past, own])
        sinks, reach = earlier_keys(self.bounds, end, rule)
        continued = sinks.start < self.start
        at = 0 if continued else len(both) - (end - sinks.start)
        self.following[rule.layer] = torch.cat([both[at : at + len(sinks)], both[len(both) - len(reach) :]])
        before, after = min(len(sinks), len(past)) * continued, max(0, self.start - reach.start)
        self._dropped[rule.layer] = Dropped(past.detach()[before : len(past) - after], before, after)
        keys, values = both.chunk(2, 1)
        return attend_at(self.bounds, self.start, q, keys, values, rule) if len(q) else q

    def _full(self, q: Tensor, k: Tensor, v: Tensor, rule: Rule) -> Tensor:
        if rule.layer not in self.whole:
            self.whole[rule.layer] = k.new_empty(self.bounds[-1], 2 * k.shape[1], k.shape[2])
        whole, end = self.whole[rule.layer], self.start + len(k)
        torch.cat([k.detach(), v.detach()], 1, out=whole[self.start : end])
        if not len(q):
            return q
        seen = slice(first_visible(self.bounds, self.start, None), end)
        keys, values = whole[seen].chunk(2, 1)
        if not k.requires_grad:
            return attend_at(self.bounds, self.start, q, keys, values, rule)
        if rule.layer not in self.gradients:
            wide = torch.promote_types(k.dtype, torch.float32)
            self.gradients[rule.layer] = k.new_zeros(2, len(whole), *k.shape[1:], dtype=wide)
        dkeys, dvalues = self.gradients[rule.layer][:, seen]
        return attend_at(self.bounds, self.start, q, k, v, rule, (keys, values, dkeys, dvalues))
