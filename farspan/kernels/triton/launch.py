"""From tensors to launches of the programs: their tiles, grids and arguments."""

from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from farspan.kernels import gpu, record
from farspan.kernels.triton import programs


class Tile(NamedTuple):
    rows: int  # queries times the heads of a group
    keys: int
    warps: int
    stages: int  # of the loads' pipeline


Tiles = dict[str, Tile]  # by the name of the program
PROGRAMS = "forward", "backward_q", "backward_kv"

# By WIDTH, in the order of PROGRAMS. Chosen from the compiler's reports of registers and shared memory.
_HOPPER = {
    64: [(128, 64, 8, 3), (128, 64, 8, 3), (64, 64, 4, 3)],
    128: [(128, 64, 8, 3), (128, 64, 8, 3), (32, 128, 8, 3)],
    256: [(128, 32, 8, 3), (64, 32, 4, 2), (32, 64, 8, 2)],
}
_OTHER = {  # these fit the 99 KiB of the smallest cards since Ampere
    64: [(128, 64, 4, 3), (128, 32, 4, 3), (32, 64, 4, 3)],
    128: [(128, 32, 8, 3), (64, 32, 4, 3), (32, 64, 8, 3)],
    256: [(64, 32, 4, 2), (32, 32, 4, 2), (32, 32, 8, 2)],
}
_FP32 = [(16, 16, 4, 1)] * 3  # exact products use no matrix unit, and hold their operands in registers


def _width(head_dim: int) -> int:
    return max(16, 1 << (head_dim - 1).bit_length())


def default_tiles(major: int, dtype: torch.dtype, head_dim: int) -> Tiles:
    by_width = _HOPPER if major == 9 else _OTHER
    tiles = _FP32 if dtype == torch.float32 else by_width[max(64, _width(head_dim))]
    return {name: Tile(*tile) for name, tile in zip(PROGRAMS, tiles, strict=True)}


def best_tiles(q: Tensor, k: Tensor, window: int | None, alibi: bool) -> Tiles:
    """Those that a sweep found on this kind of card, else the defaults."""
    _, heads, head_dim = q.shape
    measured = record.read(gpu.Workload(q.device, q.dtype, heads, k.shape[1], head_dim, window, alibi))
    if "tiles" in measured:
        return {name: Tile(*tile) for name, tile in measured["tiles"].items()}
    major = gpu.major(q.device)
    if not major:  # the interpreter is fastest with the largest tiles
        return default_tiles(9, torch.bfloat16, head_dim)
    return default_tiles(major, q.dtype, head_dim)


class Launch(NamedTuple):
    """Kept apart from running, so that it can also be compiled with no GPU, or timed alone."""

    name: str
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]
    options: dict[str, Any]

    def run(self) -> None:
        with torch.cuda.device_of(self.arguments[0]):
            getattr(programs, self.name)[self.grid](*self.arguments, **self.options)


def _launch(
    name: str, tiles: Tiles, causal: bool, q: Tensor, k: Tensor, v: Tensor, *rest: Tensor | None, **extra: bool
) -> Launch:
    queries, heads, head_dim = q.shape
    keys, kv_heads, _ = k.shape
    group = heads // kv_heads
    tile = tiles[name]
    count = triton.cdiv(keys, tile.keys) if name == "backward_kv" else triton.cdiv(queries * group, tile.rows)
    options = {
        "Q": q.stride(0),
        "K": k.stride(0),
        "V": v.stride(0),
        "KV_HEADS": kv_heads,
        "GROUP": group,
        "DIM": head_dim,
        "WIDTH": _width(head_dim),
        "ROWS": tile.rows,
        "KEYS": tile.keys,
        "num_warps": tile.warps,
        "num_stages": tile.stages,
        **extra,
    }
    earlier = keys - queries if causal else keys
    return Launch(name, (count * kv_heads,), (q, k, v, *rest, queries, keys, earlier), options)


def forward(
    tiles: Tiles,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    first: Tensor,
    slopes: Tensor | None,
    out: Tensor,
    lse: Tensor,
    causal: bool = True,
) -> Launch:
    """Fills `out` and `lse`."""
    q, k, v = map(gpu.aligned, (q, k, v))
    return _launch("forward", tiles, causal, q, k, v, first, slopes, out, lse)


def backward(
    tiles: Tiles,
    inputs: tuple[Tensor, ...],
    first: Tensor,
    ends: Tensor,
    slopes: Tensor | None,
    gradients: tuple[Tensor, ...],
    add: bool,
    causal: bool = True,
) -> tuple[Launch, Launch]:
    """Run in order, they fill the contiguous dq, dk and dv from dout, q, k, v, out and lse. `add` adds to dk and dv.

    dk and dv may be several times as long as k: see `gpu.key_copies`.
    """
    dout, q, k, v, out, lse = inputs
    dq, dk, dv = gradients
    dout, q, k, v, out = map(gpu.aligned, (dout.contiguous(), q, k, v, out.contiguous()))
    # The first program leaves these two numbers of each row for the second.
    row_lse = lse.new_empty(lse.numel())
    row_delta = lse.new_empty(lse.numel())
    for_queries = first, slopes, out, lse.contiguous(), dout, dq, row_lse, row_delta
    for_keys = ends, slopes, dout, row_lse, row_delta, dk, dv
    query_launch = _launch("backward_q", tiles, causal, q, k, v, *for_queries)
    key_launch = _launch("backward_kv", tiles, causal, q, k, v, *for_keys, ADD=add)
    return query_launch, key_launch._replace(grid=(*key_launch.grid, len(dk) // len(k)))
