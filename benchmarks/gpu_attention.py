"""The parts of launch/gpu_check.sh that tune and time attention alone. Each yields its results a row at a time."""

import math
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from itertools import product
from timeit import timeit
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from farspan.config.model import ModelConfig
from farspan.kernels import cpu, flash, record, reference
from farspan.kernels.attention import attend
from farspan.kernels.choose import TOLERANCE, choose, describe, relative_error
from farspan.kernels.mask import Kernel, Mask
from farspan.kernels.triton import launch, spans

Row = dict[str, Any]
Attention = Callable[[Tensor, Tensor, Tensor], Tensor]
PACKINGS = "one", "packed"
MARGIN = 1.03  # a smaller lead over flash may be noise
TAIL = 128  # tokens checked against the dense reference
FLEX_BLOCK = 128

# fmt: off
CANDIDATES = {
    "forward": [(64, 32, 4, 3), (64, 64, 4, 2), (64, 64, 4, 3), (128, 32, 8, 3), (128, 64, 4, 3), (128, 64, 8, 3),
                (128, 128, 8, 2), (128, 128, 8, 3)],
    "backward_q": [(64, 32, 4, 3), (64, 64, 4, 2), (128, 32, 8, 3), (128, 64, 8, 2), (128, 64, 8, 3)],
    "backward_kv": [(32, 64, 4, 3), (64, 64, 4, 2), (32, 128, 8, 3), (32, 128, 8, 4), (64, 128, 8, 2), (64, 128, 8, 3)],
}
# fmt: on


@dataclass(frozen=True)
class Bench:
    device: torch.device
    dtype: torch.dtype
    shape: tuple[int, int, int]  # heads, key heads, head_dim
    windows: tuple[int | None, ...]
    lengths: tuple[int, ...]
    document: int  # mean tokens in a packed document

    @classmethod
    def of(cls, model: ModelConfig, on_cpu: bool) -> "Bench":
        if on_cpu:
            return cls(torch.device("cpu"), torch.float16, (2, 1, 32), (None,), (128,), 24)
        windows = tuple(dict.fromkeys([*(layer.window for layer in model.schedule), 128, 512, 1024, 4096, None]))
        shape = model.heads, model.kv_heads, model.head_dim
        return cls(torch.device("cuda", 0), torch.bfloat16, shape, windows, (8192, 32768, 131072), 512)

    def mask(self, length: int, packing: str, window: int | None) -> Mask:
        cuts = np.random.default_rng(0).integers(0, length, length // self.document * (packing == "packed"))
        return Mask(tuple(sorted({0, length, *cuts.tolist()})), length, window)

    def inputs(self, length: int) -> list[Tensor]:
        """dout, q, k and v."""
        heads, kv_heads, head_dim = self.shape
        sizes = heads, heads, kv_heads, kv_heads
        return [torch.randn(length, size, head_dim, device=self.device, dtype=self.dtype) for size in sizes]

    def key(self, window: int | None) -> str:
        return record.shape(self.dtype, *self.shape, window)

    def milliseconds(self, work: Callable[[], object]) -> float:
        """On the device, for work that has already run once: the median of three bursts of calls."""

        def burst(calls: int) -> float:
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            # Stall the card for about 1 ms a call. The host gets ahead of it, as it is in a training step.
            torch.cuda._sleep(calls * 2_000_000)
            start.record()
            for _ in range(calls):
                work()
            end.record()
            end.synchronize()
            return start.elapsed_time(end) / calls

        if self.device.type != "cuda":
            return 1e3 * timeit(work, number=1)
        once = burst(1)
        return once if once > 200 else statistics.median(burst(min(math.ceil(10 / once), 8)) for _ in range(3))


def _failure(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0][:200]


def _launches(tiles: launch.Tiles, inputs: list[Tensor], mask: Mask) -> tuple[dict[str, launch.Launch], list[Tensor]]:
    """Runs all three programs once. Gives each, to run again, and the results."""
    dout, q, k, v = inputs
    first, ends = spans(mask, q.device)
    out, dq, dk, dv = results = [torch.full_like(x, torch.nan) for x in (q, q, k, v)]
    lse = q.new_empty(q.shape[:2], dtype=torch.float32)
    steps = [launch.forward(tiles, q, k, v, first, None, out, lse)]
    steps += launch.backward(tiles, (dout, q, k, v, out, lse), first, ends, None, (dq, dk, dv), False)
    for step in steps:
        step.run()
    return {step.name: step for step in steps}, results


def sweep(bench: Bench) -> Iterator[Row]:
    """Times each program's tiles at each window, and records the best of those that agree with the first."""
    inputs = bench.inputs(bench.lengths[len(bench.lengths) // 2])
    for window in bench.windows:
        masks = [bench.mask(len(inputs[0]), packing, window) for packing in PACKINGS]
        base = launch.best_tiles(inputs[1], inputs[2], window, False)
        expected, best = [_launches(base, inputs, mask)[1] for mask in masks], dict(base)
        for name, candidates in CANDIDATES.items():
            candidates = candidates if bench.device.type == "cuda" else candidates[-1:]
            costs = {}
            for tile in dict.fromkeys([base[name], *(launch.Tile(*x) for x in candidates)]):
                row: Row = {"window": window, "program": name, "tile": tile}
                try:
                    runs = [_launches({**base, name: tile}, inputs, mask) for mask in masks]
                    errors = (map(relative_error, got, right) for (_, got), right in zip(runs, expected, strict=True))
                    row["error"] = max(map(max, errors))
                    row["ms"] = [bench.milliseconds(steps[name].run) for steps, _ in runs]
                    if row["error"] <= TOLERANCE[bench.dtype]:
                        costs[tile] = math.prod(row["ms"])  # so that both packings count alike
                except Exception as error:  # mostly a tile too large for this card
                    row["failed"] = _failure(error)
                yield row
            best[name] = min(costs, key=costs.__getitem__, default=base[name])
        record.add(bench.device, {bench.key(window): {"tiles": best, "beats": []}})


def flex_mask(mask: Mask, device: torch.device) -> BlockMask:
    """From the blocks' corners, since FlexAttention's own builder looks at every pair."""
    first = spans(mask, device)[0]
    starts = torch.arange(0, mask.keys, FLEX_BLOCK, device=device)
    top, bottom = first[::FLEX_BLOCK, None], first[FLEX_BLOCK - 1 :: FLEX_BLOCK, None]
    whole = (bottom <= starts) & (starts < starts[:, None])
    edge = (top < starts + FLEX_BLOCK) & (starts <= starts[:, None]) & ~whole

    def listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
        blocks = blocks.int()[None, None]
        return blocks.sum(-1).int(), blocks.argsort(dim=-1, descending=True, stable=True).int()

    return BlockMask.from_kv_blocks(
        *listed(edge), *listed(whole), FLEX_BLOCK, lambda b, h, i, j: (first[i] <= j) & (j <= i)
    )


def _heads_first(function: Callable[..., Tensor], **options: object) -> Attention:
    return lambda *x: function(*(y.transpose(0, 1)[None] for y in x), enable_gqa=True, **options)[0].transpose(0, 1)


@cache
def _compiled_flex() -> Callable[..., Tensor]:
    return torch.compile(flex_attention, dynamic=False, fullgraph=True)


def _flex(mask: Mask, device: torch.device) -> Attention | None:
    # On a CPU it has no backward pass.
    return _heads_first(_compiled_flex(), block_mask=flex_mask(mask, device)) if device.type == "cuda" else None


def _cudnn(mask: Mask, device: torch.device) -> Attention | None:
    if mask.window or len(mask.bounds) > 2:  # torch gives it neither windows nor documents
        return None
    only = sdpa_kernel(SDPBackend.CUDNN_ATTENTION if device.type == "cuda" else SDPBackend.MATH)
    return _heads_first(only(F.scaled_dot_product_attention), is_causal=True)


def _measure(bench: Bench, attention: Attention, inputs: list[Tensor], mask: Mask) -> tuple[Row, list[Tensor]]:
    """Forward plus backward. Only the last queries see the last keys, so all four results can be checked there."""
    leaves = [x.detach().requires_grad_() for x in inputs[1:]]

    def step() -> list[Tensor]:
        out = attention(*leaves)
        return [out.detach(), *torch.autograd.grad(out, leaves, inputs[0])]

    results = step()
    ms = bench.milliseconds(step)
    tail = Mask.between(mask.bounds, mask.keys - TAIL, mask.keys, mask.window)
    sizes = TAIL, TAIL, tail.keys, tail.keys
    dout, q, k, v = (x[-size:].float() for x, size in zip(inputs, sizes, strict=True))
    out, lse = reference.forward(q, k, v, tail, None)
    expected = out, *reference.backward(dout, q, k, v, out, lse, tail, None)
    error = max(relative_error(got[-TAIL:], right[-TAIL:]) for got, right in zip(results, expected, strict=True))
    verdict = {} if error <= TOLERANCE[bench.dtype] else {"failed": f"off the reference by {error:.1e}"}
    flops = 14 * mask.pairs * bench.shape[0] * bench.shape[2]  # 2 products forward and 5 backward, of visible pairs
    return {"ms": ms, "tflops": flops / ms / 1e9, "error": error, **verdict}, results


def attention(bench: Bench) -> Iterator[Row]:
    """Ours beside every flash library, recording those that it beats in every case of a window."""
    ours = choose("triton", bench.device, bench.dtype, *bench.shape, None)
    rivals: list[Kernel] = [cpu]
    if bench.device.type == "cuda":
        unable = flash.obstacle(bench.device, bench.dtype, bench.shape[2], False)
        rivals = [] if unable else list(flash.candidates(bench.device, bench.shape[2], False))
    for window in bench.windows:
        beats = {describe(rival) for rival in rivals}
        for length, packing in product(bench.lengths, PACKINGS):
            inputs, mask = bench.inputs(length), bench.mask(length, packing, window)
            own = None
            for kernel in ours, *rivals:
                row: Row = {"window": window, "length": length, "documents": packing, "kernel": describe(kernel)}
                try:
                    measured, results = _measure(bench, partial(attend, kernel, mask=mask), inputs, mask)
                    row |= measured
                    if kernel is ours:
                        own = row, results
                    elif own:  # the reference checks only the tail, and this every token
                        row["apart_from_triton"] = max(map(relative_error, own[1], results))
                except Exception as error:
                    row["failed"] = _failure(error)
                if kernel is not ours and not (own and wins(own[0], row, TOLERANCE[bench.dtype])):
                    beats.discard(row["kernel"])
                yield row
        tiles = launch.best_tiles(inputs[1], inputs[2], window, False)
        record.add(bench.device, {bench.key(window): {"tiles": tiles, "beats": sorted(beats)}})


def wins(ours: Row, rival: Row, tolerance: float) -> bool:
    right = "failed" not in ours | rival and rival["apart_from_triton"] <= tolerance
    return right and ours["ms"] * MARGIN < rival["ms"]


def peers(bench: Bench) -> Iterator[Row]:
    """The same cases through cuDNN and compiled FlexAttention, which `auto` does not choose between."""
    for name, build in ("cuDNN", _cudnn), ("FlexAttention", _flex):
        for length, window, packing in product(bench.lengths, bench.windows, PACKINGS):
            row: Row = {"window": window, "length": length, "documents": packing, "kernel": name}
            mask = bench.mask(length, packing, window)
            try:
                if function := build(mask, bench.device):
                    yield row | _measure(bench, function, bench.inputs(length), mask)[0]
            except Exception as error:
                yield row | {"failed": _failure(error)}
