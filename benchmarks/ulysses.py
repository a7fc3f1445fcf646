"""DeepSpeed's own sequence parallelism around our kernel, so that only the exchange differs."""

from typing import Any

from deepspeed.sequence import layer
from torch import Tensor

from farspan.model.attend import AttentionSpec, attend_at
from farspan.parallel.exchange import Traffic
from farspan.parallel.ranks import Layout

_all_to_all = layer.dist.all_to_all_single


class Ulysses:
    def __init__(self, bounds: tuple[int, ...], layout: Layout, traffic: Traffic) -> None:
        self.bounds, self.layout, sp = bounds, layout, layout.sp

        def counted(output: Tensor, tensor: Tensor, **options: Any) -> Any:
            traffic.bytes_sent += tensor.nbytes * (sp - 1) // sp  # as ours: not what a rank keeps
            return _all_to_all(output, tensor, **options)

        layer.dist.all_to_all_single = counted

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, spec: AttentionSpec) -> Tensor:
        def whole_row(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            return attend_at(self.bounds, 0, q[0], k[0], v[0], spec)[None]

        attention = layer.DistributedAttention(whole_row, self.layout.group, 2, 1)
        return attention(q[None], k[None], v[None], 0)[0]
