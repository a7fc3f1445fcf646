"""Our own fused kernels, for small windows and packed short documents, as custom ops.

The ops see a mask only as two index tensors, so a graph that holds them serves any document lengths.
"""

from functools import lru_cache

import torch
import triton
from torch import Tensor

from farspan.kernels import gpu
from farspan.kernels.gpu import MASKS_KEPT, MAX_HEAD_DIM, Workload, upload
from farspan.kernels.mask import Gradients, Mask, add_into
from farspan.kernels.triton import launch

INTERPRETED = triton.knobs.runtime.interpret  # fixed when the programs are defined


def obstacle(work: Workload) -> str | None:
    """Why these kernels cannot do a job, with the fix."""
    device, dtype, head_dim = work.device, work.dtype, work.head_dim
    if not gpu.major(device) and not INTERPRETED:
        return f"it needs a CUDA device, not {device}; use auto, or start with TRITON_INTERPRET=1 to emulate it slowly"
    if dtype not in (torch.float32, torch.float16, torch.bfloat16):
        return f"it does not take {dtype}; use fp32, fp16 or bf16"
    if dtype == torch.bfloat16 and INTERPRETED:
        return "Triton's interpreter gets bf16 wrong; set train.precision=fp32, or unset TRITON_INTERPRET"
    if dtype != torch.float32 and not INTERPRETED and gpu.major(device) < 8:
        return "it takes only fp32 on cards older than Ampere; set train.precision=fp32"
    if head_dim > MAX_HEAD_DIM:
        return f"head_dim={head_dim} is too wide; use at most {MAX_HEAD_DIM}"
    return None


@lru_cache(MASKS_KEPT)
def spans(mask: Mask, device: torch.device) -> tuple[Tensor, Tensor]:
    """The first key that each query sees [T], and how many queries start at or before each key [S].

    >>> [x.tolist() for x in spans(Mask((0, 4, 6), 3, 2), torch.device("cpu"))]
    [[2, 4, 4], [0, 0, 1, 1, 3, 3]]
    """
    first = upload(mask.first, device)
    keys = torch.arange(mask.keys, dtype=torch.int32, device=device)
    return first, torch.searchsorted(first, keys, right=True, out_int32=True)


@torch.library.custom_op("farspan::spans", mutates_args=())
def _spans_op(
    bounds: list[int], queries: int, window: int | None, causal: bool, device: torch.device
) -> tuple[Tensor, Tensor]:
    first, ends = spans(Mask(tuple(bounds), queries, window, causal), device)
    return first.clone(), ends.clone()  # a compiled graph may reuse an op's results as scratch


@_spans_op.register_fake
def _(bounds: list[int], queries: int, window: int | None, causal: bool, device: torch.device) -> tuple[Tensor, Tensor]:
    first = torch.empty(queries, dtype=torch.int32, device=device)
    return first, first.new_empty(bounds[-1])


def _spans(mask: Mask, device: torch.device) -> tuple[Tensor, Tensor]:
    if torch.compiler.is_compiling():  # which can trace neither the cache nor the pinned copy
        return _spans_op(list(mask.bounds), mask.queries, mask.window, mask.causal, device)
    return spans(mask, device)


def _outputs(q: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=torch.float32)


@torch.library.custom_op("farspan::attention_forward", mutates_args=())
def forward_op(
    q: Tensor, k: Tensor, v: Tensor, first: Tensor, slopes: Tensor | None, window: int | None, causal: bool = True
) -> tuple[Tensor, Tensor]:
    """`window` only selects the tiles."""
    out, lse = _outputs(q)
    tiles = launch.best_tiles(q, k, window, slopes is not None)
    launch.forward(tiles, q, k, v, first, slopes, out, lse, causal).run()
    return out, lse


@torch.library.custom_op("farspan::attention_backward", mutates_args=("dk", "dv"))
def backward_op(
    inputs: list[Tensor],
    first: Tensor,
    ends: Tensor,
    slopes: Tensor | None,
    window: int | None,
    dk: Tensor,
    dv: Tensor,
    add: bool,
    causal: bool = True,
) -> Tensor:
    """From dout, q, k, v, out and lse, returns dq and fills dk and dv, or adds to them."""
    q, k = inputs[1:3]
    dq = q.new_empty(q.shape)
    tiles = launch.best_tiles(q, k, window, slopes is not None)
    for step in launch.backward(tiles, tuple(inputs), first, ends, slopes, (dq, dk, dv), add, causal):
        step.run()
    return dq


forward_op.register_fake(_outputs)
backward_op.register_fake(lambda inputs, *_: inputs[1].new_empty(inputs[1].shape))


def forward(q: Tensor, k: Tensor, v: Tensor, mask: Mask, slopes: Tensor | None) -> tuple[Tensor, Tensor]:
    slopes = None if slopes is None else slopes.contiguous()
    first, _ = _spans(mask, q.device)
    return forward_op(q, k, v, first, slopes, mask.window, mask.causal)


def backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    mask: Mask,
    slopes: Tensor | None,
    into: tuple[Tensor, Tensor] | None = None,
) -> Gradients:
    slopes = None if slopes is None else slopes.contiguous()
    inputs = [dout, q, k, v, out, lse]
    first, ends = _spans(mask, q.device)
    copies = gpu.key_copies(mask)
    if copies > 1:
        dk, dv = (k.new_zeros(copies * len(k), *k.shape[1:], dtype=torch.float32) for _ in range(2))
        dq = backward_op(inputs, first, ends, slopes, mask.window, dk, dv, True, mask.causal)
        dk, dv = (gpu.sum_copies(x, copies).to(k.dtype) for x in (dk, dv))
        return add_into(into, dq, dk, dv)
    if into is not None and into[0].is_contiguous() and into[1].is_contiguous():
        dq = backward_op(inputs, first, ends, slopes, mask.window, *into, True, mask.causal)
        return dq, *into
    dk, dv = k.new_empty(k.shape), v.new_empty(v.shape)
    dq = backward_op(inputs, first, ends, slopes, mask.window, dk, dv, False, mask.causal)
    return add_into(into, dq, dk, dv)
