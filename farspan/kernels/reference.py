"""Dense attention, short enough to check by eye. The only place that holds a [T, S] tensor."""

import torch
from torch import Tensor

from farspan.kernels.mask import Gradients, Mask, add_into


def _wide(x: Tensor, heads: int) -> Tensor:
    """At least fp32, with one copy of a key head for each query head that reads it."""
    return x.to(torch.promote_types(x.dtype, torch.float32)).repeat_interleave(heads // x.shape[1], dim=1)


def _scores(q: Tensor, k: Tensor, mask: Mask, slopes: Tensor | None) -> Tensor:
    key = torch.arange(mask.keys, device=q.device)
    query = torch.arange(mask.queries, device=q.device) + mask.earlier
    age = query[:, None] - key[None, :]
    scores = torch.einsum("thd,shd->hts", q, k) * q.shape[-1] ** -0.5
    if slopes is not None:
        scores = scores - slopes[:, None, None].to(scores.dtype) * age
    if not mask.causal:
        return scores
    document = torch.bucketize(key, torch.tensor(mask.bounds, device=q.device), right=True)
    same_document = document[query, None] == document[None, :]
    visible = same_document & (age >= 0) & (age < (mask.window or mask.keys))
    return scores.masked_fill(~visible, -torch.inf)


def forward(q: Tensor, k: Tensor, v: Tensor, mask: Mask, slopes: Tensor | None) -> tuple[Tensor, Tensor]:
    dtype = q.dtype
    q, k, v = (_wide(x, q.shape[1]) for x in (q, k, v))
    scores = _scores(q, k, mask, slopes)
    return torch.einsum("hts,shd->thd", scores.softmax(-1), v).to(dtype), scores.logsumexp(-1).T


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
    dtype, groups = q.dtype, k.shape[1]
    dout, q, k, v, out = (_wide(x, q.shape[1]) for x in (dout, q, k, v, out))
    weights = (_scores(q, k, mask, slopes) - lse.T[..., None]).exp()
    dweights = torch.einsum("thd,shd->hts", dout, v)
    dscores = weights * (dweights - (dout * out).sum(-1).T[..., None]) * q.shape[-1] ** -0.5
    dq = torch.einsum("hts,shd->thd", dscores, k)
    dk = torch.einsum("hts,thd->shd", dscores, q).unflatten(1, (groups, -1)).sum(2)
    dv = torch.einsum("hts,thd->shd", weights, dout).unflatten(1, (groups, -1)).sum(2)
    return add_into(into, dq.to(dtype), dk.to(dtype), dv.to(dtype))
