"""One differentiable exchange for all of sequence parallelism: each rank has a box of a tensor, and wants others."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch import distributed as dist

from farspan.kernels.attention import Memo
from farspan.parallel.ranks import Layout
from farspan.parallel.shares import Box


class Route(NamedTuple):
    """For one tensor, by rank. The boxes in `have` do not overlap; those in `want` may."""

    have: Sequence[Box]
    want: Sequence[Box]


@dataclass
class Traffic:
    bytes_sent: int = 0


class _InFlight(NamedTuple):
    work: Any
    reply: Tensor
    incoming: list[list[Box]]  # by peer, then by tensor
    wanted: list[Box]  # by tensor


class Exchange:
    """Several tensors in one all-to-all. Work done between `start` and `finish` overlaps it, backward as well.

    Every rank must call both and use the result, even an empty one, or its backward pass leaves the others waiting.
    """

    def __init__(
        self, routes: Sequence[Route], layout: Layout, traffic: Traffic, memo: Memo | None = None, name: str = ""
    ) -> None:
        """A layer that runs again finds the result in `memo` under `name`, and sends nothing."""
        self.routes, self.layout, self.traffic = routes, layout, traffic
        self.memo, self.name = memo, name
        self._in_flight: _InFlight | None = None

    def start(self, *tensors: Tensor) -> Tensor:
        """A ticket for `finish`."""
        return _Start.apply(self, *tensors)

    def finish(self, ticket: Tensor) -> tuple[Tensor, ...]:
        return _Finish.apply(self, ticket)

    def __call__(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return self.finish(self.start(*tensors))

    def send(self, tensors: Sequence[Tensor], routes: Sequence[Route]) -> None:
        rank, peers = self.layout.sp_rank, range(self.layout.sp)
        outgoing = [[route.have[rank] & route.want[peer] for route in routes] for peer in peers]
        incoming = [[route.have[peer] & route.want[rank] for route in routes] for peer in peers]
        sent_rows = [sum(box.size for box in boxes) for boxes in outgoing]
        received_rows = [sum(box.size for box in boxes) for boxes in incoming]
        width = tensors[0].shape[-1]
        message = tensors[0].new_empty(sum(sent_rows), width)
        reply = tensors[0].new_empty(sum(received_rows), width)
        for index, box, rows in _pieces(message, outgoing):
            rows.copy_(tensors[index][box.within(routes[index].have[rank])])
        self.traffic.bytes_sent += (sum(sent_rows) - sent_rows[rank]) * width * message.element_size()
        work = dist.all_to_all_single(reply, message, received_rows, sent_rows, self.layout.group, async_op=True)
        self._in_flight = _InFlight(work, reply, incoming, [route.want[rank] for route in routes])

    def receive(self) -> tuple[Tensor, ...]:
        assert self._in_flight, "`send` comes first"
        work, reply, incoming, wanted = self._in_flight
        self._in_flight = None
        work.wait()
        # Adding is a plain copy forward. Backward it sums the gradients of a key that several ranks used.
        results = [reply.new_zeros(len(box.tokens), len(box.heads), reply.shape[-1]) for box in wanted]
        for index, box, rows in _pieces(reply, incoming):
            results[index][box.within(wanted[index])].add_(rows)
        return tuple(results)


def _pieces(flat: Tensor, boxes_by_peer: list[list[Box]]) -> Iterator[tuple[int, Box, Tensor]]:
    """A message cut up: each tensor's number, a box of it, and the rows that carry that box."""
    start = 0
    for boxes in boxes_by_peer:
        for index, box in enumerate(boxes):
            if box.size:
                yield index, box, flat[start : start + box.size].unflatten(0, (len(box.tokens), -1))
                start += box.size


class _Start(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, exchange: Exchange, *tensors: Tensor) -> Tensor:
        ctx.exchange = exchange
        if exchange.memo is None or exchange.name not in exchange.memo:
            exchange.send(tensors, exchange.routes)
        return tensors[0].new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.exchange.receive()


class _Finish(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, exchange: Exchange, ticket: Tensor) -> tuple[Tensor, ...]:
        ctx.exchange = exchange
        if exchange.memo is None:
            return exchange.receive()
        if exchange.name not in exchange.memo:
            exchange.memo[exchange.name] = exchange.receive()
        results = exchange.memo[exchange.name]
        exchange.memo = None  # the graph holds the exchange until the step ends
        return tuple(x.detach() for x in results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[None, Tensor]:
        back = [Route(have=route.want, want=route.have) for route in ctx.exchange.routes]
        ctx.exchange.send(gradients, back)
        return None, gradients[0].new_empty(0)
