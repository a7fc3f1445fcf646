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
import triton
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from farspan.config.model import ModelConfig
from farspan.kernels import ranking, record, reference
from farspan.kernels.attention import Call, attend
from farspan.kernels.choose import TOLERANCE, relative_error
from farspan.kernels.gpu import Workload
from farspan.kernels.mask import Mask
from farspan.kernels.triton import launch, spans

Row = dict[str, Any]
Attention = Callable[[Tensor, Tensor, Tensor], Tensor]
PACKINGS = "one", "packed", "mixed"  # one document; short ones; one that takes half of the row, then short ones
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
        # The long document of a mixed row has no round length, as a real one would not.
        start = {"one": length, "packed": 0, "mixed": length // 2 + 3}[packing]
        cuts = np.random.default_rng(0).integers(start, length + 1, (length - start) // self.document)
        return Mask(tuple(sorted({0, start, length, *cuts.tolist()})), length, window)

    def inputs(self, length: int) -> list[Tensor]:
        """dout, q, k and v."""
        heads, kv_heads, head_dim = self.shape
        sizes = heads, heads, kv_heads, kv_heads
        return [torch.randn(length, size, head_dim, device=self.device, dtype=self.dtype) for size in sizes]

    def work(self, window: int | None) -> Workload:
        return Workload(self.device, self.dtype, *self.shape, window)

    def record(self, window: int | None, **measured: Any) -> None:
        card = torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else "no card"
        measured_on = f"{card}, torch {torch.__version__}, triton {triton.__version__}"
        record.update(self.work(window), measured_on=measured_on, **measured)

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
        masks = [bench.mask(len(inputs[0]), packing, window) for packing in ("one", "packed")]
        base = launch.best_tiles(inputs[1], inputs[2], window, False)
        expected = [_launches(base, inputs, mask)[1] for mask in masks]
        best = dict(base)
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
        bench.record(window, tiles=best)


def flex_mask(mask: Mask, device: torch.device) -> BlockMask:
    """From the blocks' corners, since FlexAttention's own builder looks at every pair."""
    first = spans(mask, device)[0]
    starts = torch.arange(0, mask.keys, FLEX_BLOCK, device=device)
    top = first[::FLEX_BLOCK, None]
    bottom = first[FLEX_BLOCK - 1 :: FLEX_BLOCK, None]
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


def _cudnn_sdpa(device: torch.device) -> Attention:
    """For one document with no window. A rehearsal takes SDPA's plain back end in its place."""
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
    """Times every back end that can do each window, and records them in order of speed, with wrong ones last."""
    for window in bench.windows:
        work = bench.work(window)
        names = ranking.candidates("auto", work) if bench.device.type == "cuda" else ["cpu", "triton"]
        names.sort(key=lambda name: name != "flash-torch")  # the most used goes first, and the others must agree
        kernels = {name: ranking.build(name) for name in names}
        costs = dict.fromkeys(names, 0.0)  # milliseconds for each token, summed over the cases
        for length, packing in product(bench.lengths, PACKINGS):
            mask = bench.mask(length, packing, window)
            functions = {name: partial(attend, call=Call(kernel, mask)) for name, kernel in kernels.items()}
            if window is None and packing == "one":
                functions["SDPA cuDNN"] = _cudnn_sdpa(bench.device)
            for row in _side_by_side(bench, functions, mask):
                if row["kernel"] in costs:
                    costs[row["kernel"]] += math.inf if "failed" in row else row["ms"] / length
                yield {"window": window, "length": length, "documents": packing, **row}
        order = sorted(costs, key=costs.__getitem__)
        bench.record(window, order=order)
        yield {"window": window, "auto": order[0]}


def _side_by_side(bench: Bench, functions: dict[str, Attention], mask: Mask) -> Iterator[Row]:
    """The reference can check only the tail of a long row, so every token is also held against the first to pass."""
    inputs = bench.inputs(mask.keys)
    expected = None
    for name, function in functions.items():
        try:
            row, results = _measure(bench, function, inputs, mask)
        except Exception as error:
            yield {"kernel": name, "failed": _failure(error)}
            continue
        if expected is not None:
            row["apart"] = max(map(relative_error, results, expected))
            if row["apart"] > TOLERANCE[bench.dtype]:
                row["failed"] = f"off the first kernel by {row['apart']:.1e}"
        elif "failed" not in row:
            expected = results
        yield {"kernel": name, **row}


def peers(bench: Bench) -> Iterator[Row]:
    """The same cases through compiled FlexAttention. On a CPU it has no backward pass."""
    if bench.device.type != "cuda":
        return
    for length, window, packing in product(bench.lengths, bench.windows, PACKINGS):
        mask = bench.mask(length, packing, window)
        flex = _heads_first(_compiled_flex(), block_mask=flex_mask(mask, bench.device))
        for row in _side_by_side(bench, {"FlexAttention": flex}, mask):
            yield {"window": window, "length": length, "documents": packing, **row}
