"""Large blocks as separate products through oneDNN, on the cores where the fused kernel's products run at half speed.

Tensors by query are [G, R, B, ...] and those by key [G, S, D], as `attention.py` lays them out. Scores are in base 2.
"""

import math

import torch
from torch import Tensor

from farspan.kernels.cpu.dense import LOG2_E
from farspan.kernels.cpu.matmul import SMALL, onednn, onednn_times
from farspan.kernels.cpu.tiles import Block, Sizes

# A tile's scores should stay in the cores' own caches.
SIZES = Sizes(rows=512, keys=1024, band_reach=320, masks_whole_tiles=False)
LSE_RANGE = 55  # within which fp32 holds a sum of exponentials with no maximum taken off


def repays(q: Tensor, block: Block) -> bool:
    """Whether the block is large enough for separate products to beat the fused kernel."""
    _, group, height, head_dim = q.shape
    rows = group * height
    return rows >= 64 and block.keys >= 64 and rows * block.keys * head_dim >= SMALL


def _stacked(x: Tensor, scale: float) -> Tensor:
    """[G, R, B, ...] to a scaled, contiguous [G, R * B, ...] in fp32."""
    return torch.mul(x.float(), scale, out=x.new_empty(x.shape, dtype=torch.float32)).flatten(1, 2)


def block_forward(q: Tensor, k: Tensor, v: Tensor, block: Block) -> tuple[Tensor, Tensor] | None:
    """Taking no maximum off the scores saves three passes. The result is None if they then leave fp32's range."""
    _, group, height, head_dim = q.shape
    rows = _stacked(q, head_dim**-0.5 * LOG2_E)
    outs = torch.zeros_like(rows)
    sums = rows.new_zeros(rows.shape[:2])
    for queries, keys, values, out, total in zip(rows, k, v, outs, sums, strict=True):
        for tile in block.tiles:
            scores = onednn(queries, keys[tile.keys].float())
            for edge in tile.edges:
                scores.view(group, height, -1)[..., edge.columns].add_(edge.mask)
            weights = scores.exp2_()
            out.add_(onednn(weights, values[tile.keys].float().contiguous().T))
            total.add_(weights.sum(1))
    lse = sums.log()
    if not lse.abs().max() < LSE_RANGE:
        return None
    return outs.div_(sums[..., None]), lse


def block_backward(by_query: list[Tensor], by_key: list[Tensor], block: Block, dq: Tensor) -> None:
    """Fills dq, and adds to the dk and dv in `by_key`.

    Scores are keys by rows here, so that the log-sum-exp and the softmax's own term are the products' biases.
    """
    dout, q, out, lse = by_query
    _, group, height, head_dim = q.shape
    scale = head_dim**-0.5
    stacked = _stacked(dout, 1), _stacked(q, scale * LOG2_E), _stacked(lse, -LOG2_E)
    deltas = (dout.float() * out).sum(-1).neg_().flatten(1).contiguous()
    for drows, queries, shift, delta, k, v, dk, dv, head_dq in zip(*stacked, deltas, *by_key, dq, strict=True):
        total = queries.new_zeros(head_dim, group * height)
        for tile in block.tiles:
            keys = k[tile.keys].float().contiguous()
            scores = onednn(keys, queries, shift)
            for edge in tile.edges:
                scores[edge.columns].view(-1, group, height).add_(edge.transposed)
            weights = scores.exp2_()
            dscores = onednn_times(weights, v[tile.keys].float(), drows, delta)
            dv[tile.keys].add_(onednn(weights, drows.T))
            dk[tile.keys].add_(onednn(dscores, queries.T), alpha=math.log(2))
            total.add_(onednn(keys.T, dscores.T))
        torch.mul(total.T.unflatten(0, (group, height)), scale, out=head_dq)
