"""Attention over a row that is cut across ranks: a halo for local layers, an all-to-all for full ones."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from farspan.batch import Batch
from farspan.model.attend import Attend, Packed, Rule, attend_at, earlier_keys
from farspan.parallel.exchange import Exchange, Route, Traffic
from farspan.parallel.ranks import Layout
from farspan.parallel.shares import Box, full_shares, shards


def shard(row: Batch, layout: Layout, traffic: Traffic) -> tuple[Batch, Attend]:
    """This rank's piece of a row, and how it attends."""
    if layout.sp == 1:
        return row, Packed(row.bounds)
    own = shards(len(row), layout.sp)[layout.sp_rank]
    return row.piece(own.start, own.stop), Sharded(row.bounds, layout, traffic)


@dataclass(frozen=True)
class Sharded:
    bounds: tuple[int, ...]
    layout: Layout
    traffic: Traffic

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, rule: Rule) -> Tensor:
        return self._full(q, k, v, rule) if rule.window is None else self._local(q, k, v, rule, rule.window)

    def _held(self, x: Tensor) -> list[Box]:
        return [Box(tokens, range(x.shape[1])) for tokens in shards(self.bounds[-1], self.layout.sp)]

    def _exchange(self, *routes: Route) -> Exchange:
        return Exchange(routes, self.layout.sp_rank, self.layout.group, self.traffic)

    def _local(self, q: Tensor, k: Tensor, v: Tensor, rule: Rule, window: int) -> Tensor:
        held = self._held(k)
        start = held[self.layout.sp_rank].tokens.start
        wanted = zip(*(earlier_keys(self.bounds, box.tokens.start, rule) for box in held), strict=True)
        sinks, halo = (Route(held, [Box(tokens, held[0].heads) for tokens in ranges]) for ranges in wanted)
        exchange = self._exchange(sinks, halo, sinks, halo)
        ticket = exchange.start(k, k, v, v)
        # Past the first window the queries need nothing from other ranks, so they go while the halo travels.
        # Sink tokens are seen from everywhere, so then nothing can.
        edge = len(q) if rule.sink_tokens else min(max(window - 1, 1), len(q))
        q_edge, q_inner = q.split([edge, len(q) - edge])
        inner = [attend_at(self.bounds, start + edge, q_inner, k, v, rule)] if len(q_inner) else []
        k_sinks, k_halo, v_sinks, v_halo = exchange.finish(ticket)
        keys, values = torch.cat([k_sinks, k_halo, k[:edge]]), torch.cat([v_sinks, v_halo, v[:edge]])
        return torch.cat([attend_at(self.bounds, start, q_edge, keys, values, rule), *inner])

    def _full(self, q: Tensor, k: Tensor, v: Tensor, rule: Rule) -> Tensor:
        queries, keys = full_shares(self.bounds, self.layout.sp, q.shape[1], k.shape[1])
        there, back = Route(self._held(q), queries), Route(queries, self._held(q))
        q, k, v = self._exchange(there, *[Route(self._held(k), keys)] * 2)(q, k, v)
        tokens, heads = queries[self.layout.sp_rank]
        slopes, logits = (x if x is None else x[heads.start : heads.stop] for x in (rule.slopes, rule.sink_logits))
        out = attend_at(self.bounds, tokens.start, q, k, v, replace(rule, slopes=slopes, sink_logits=logits))
        return self._exchange(back)(out)[0]
