"""How fast this CPU is, for `farspan plan`. Measuring takes about a second."""

import time
from collections.abc import Callable

import torch

from farspan.kernels.cpu import attention
from farspan.kernels.cpu.matmul import matmul
from farspan.kernels.mask import Mask


def fastest(work: Callable[[], object], repeats: int = 4) -> float:
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - start)
    return min(seconds)


def matmul_flops(dtype: torch.dtype) -> float:
    size = 1024
    a = torch.randn(size, size).to(dtype)
    return 2 * size**3 / fastest(lambda: matmul(a, a), repeats=8)


def attention_flops(dtype: torch.dtype, head_dim: int) -> float:
    """Forward and backward, for some late queries of a long document."""
    mask = Mask.block(queries=768, keys=2048)
    q = torch.randn(mask.queries, 4, head_dim).to(dtype)
    k = torch.randn(mask.keys, 2, head_dim).to(dtype)

    def both_ways() -> None:
        out, lse = attention.forward(q, k, k, mask, None)
        attention.backward(q, q, k, k, out, lse, mask, None)

    return 14 * q[0].numel() * mask.pairs / fastest(both_ways)


def bytes_per_second() -> float:
    """Through a tensor that is too large for the caches."""
    x = torch.zeros(2**25)
    return 2 * x.nbytes / fastest(lambda: x.add_(1))
