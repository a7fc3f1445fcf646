"""CPU attention alone, forward and backward, counting 14 H D FLOPs for each visible pair."""

from itertools import accumulate

import torch
from torch.nn import functional as F

import farspan
from benchmarks.step import row
from farspan.kernels.cpu.rates import fastest
from farspan.kernels.mask import Mask

CASES = {  # window, documents, heads, key heads, type
    "window 128": (128, [8192], 4, 2, torch.float32),
    "window 512": (512, [8192], 4, 2, torch.float32),
    "window 2,048": (2048, [8192], 4, 2, torch.float32),
    "full": (None, [8192], 4, 2, torch.float32),
    "window 512, 9/3 heads": (512, [8192], 9, 3, torch.float32),
    "window 512, bf16": (512, [8192], 4, 2, torch.bfloat16),
    "full, bf16": (None, [8192], 4, 2, torch.bfloat16),
    "full, 1,024 documents of 8": (None, [8] * 1024, 4, 2, torch.float32),
    "full, one document of 256": (None, [256], 4, 2, torch.float32),
}


def compare(name: str, window: int | None, lengths: list[int], heads: int, groups: int, dtype: torch.dtype) -> dict:
    mask = Mask((0, *accumulate(lengths)), sum(lengths), window)
    inputs = [torch.randn(mask.keys, n, 64, dtype=dtype, requires_grad=True) for n in (heads, groups, groups)]
    dout, key = torch.randn_like(inputs[0]), torch.arange(mask.keys)
    causal = window is None and len(lengths) == 1
    visible = None if causal else (key <= key[:, None]) & (key >= torch.from_numpy(mask.first)[:, None])

    def ours() -> None:
        torch.autograd.grad(farspan.attention(*inputs, window=window, doc_lengths=lengths), inputs, dout)

    def sdpa() -> None:
        q, k, v = (x.transpose(0, 1)[None] for x in inputs)
        out = F.scaled_dot_product_attention(q, k, v, visible, is_causal=causal, enable_gqa=True)
        torch.autograd.grad(out[0].transpose(0, 1), inputs, dout)

    work = 14 * heads * 64 * mask.pairs / 1e9
    repeats = 2 if mask.keys > 1000 else 20
    return row(name, "GFLOP/s", work / fastest(ours, 4 * repeats), work / fastest(sdpa, repeats), "torch SDPA")


def run(quick: bool, text: str) -> list[dict]:
    return [compare(name, *case) for name, case in list(CASES.items())[-1 if quick else 0 :]]
