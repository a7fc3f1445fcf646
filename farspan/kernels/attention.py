"""The one autograd function over all back ends, and the sinks that it merges in."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from farspan.errors import require
from farspan.kernels.choose import choose
from farspan.kernels.mask import Kernel, Mask

Part = tuple[Tensor, Tensor]  # attention over some of the keys: its output [T, H, D] and log-sum-exp [T, H]


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    window: int | None = None,
    doc_lengths: Sequence[int] | None = None,
    kernel: str = "auto",
) -> Tensor:
    """Causal attention inside packed documents. q is [T, H, D]; k and v are [S, G, D], with the queries last.

    Key j is visible to query i when 0 <= i - j < window. `doc_lengths` add up to S.
    """
    require(
        q.ndim == k.ndim == 3 and k.shape == v.shape and q.shape[2] == k.shape[2] and 0 < len(q) <= len(k),
        f"q must be [T, H, D], and k and v [S, G, D] with S >= T; got {[list(x.shape) for x in (q, k, v)]}",
    )
    require(q.shape[1] % k.shape[1] == 0, f"{k.shape[1]} key heads do not divide {q.shape[1]} query heads")
    require(q.dtype == k.dtype == v.dtype, f"q, k and v must have one type; got {q.dtype}, {k.dtype} and {v.dtype}")
    require(window is None or window >= 1, f"window={window} must be at least 1; None is full attention")
    lengths = [len(k)] if doc_lengths is None else [int(length) for length in doc_lengths if length]
    require(sum(lengths) == len(k) and min(lengths) > 0, f"doc_lengths must be positive and add up to {len(k)}")
    mask = Mask.between((0, *accumulate(lengths)), len(k) - len(q), len(k), window)
    q, k, v = (x if x.stride(-1) == 1 else x.contiguous() for x in (q, k, v))
    back_end = choose(kernel, q.device, q.dtype, q.shape[1], k.shape[1], q.shape[2], window)
    return attend(back_end, q, k, v, mask)


def attend(
    kernel: Kernel,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Mask,
    slopes: Tensor | None = None,
    extra: Part | None = None,
    stored: tuple[Tensor, Tensor, Tensor, Tensor] | None = None,
) -> Tensor:
    """Attention over the keys in `mask` and the part `extra`, differentiable in q, k, v and `extra`.

    With `stored` (keys, values and their fp32 gradients so far, each [S, G, D]), k and v are the last rows of those.
    The backward pass adds to the stored gradients in place, and hands k and v their rows of the sum.
    """
    if len(k) > mask.keys:
        k, v = k[-mask.keys :], v[-mask.keys :]
    return _Attention.apply(q, k, v, *(extra or (None, None)), kernel, mask, slopes, stored)


def merge(one: Part, other: Part) -> Part:
    """Attention over the keys of both parts."""
    lse = torch.logaddexp(one[1], other[1])
    share = (other[1] - lse).exp()[..., None]
    return torch.lerp(one[0].to(lse.dtype), other[0].to(lse.dtype), share).to(one[0].dtype), lse


class _Attention(torch.autograd.Function):
    # Flash kernels drop the gradient of their log-sum-exp, so parts cannot be merged by autograd. Giving each part's
    # backward pass the merged output and log-sum-exp is exact.

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        extra_out: Tensor | None,
        extra_lse: Tensor | None,
        kernel: Kernel,
        mask: Mask,
        slopes: Tensor | None,
        stored: tuple[Tensor, ...] | None,
    ) -> Tensor:
        keys, values = stored[:2] if stored else (k, v)
        out, lse = kernel.forward(q, keys, values, mask, slopes)
        if extra_out is not None and extra_lse is not None:
            out, lse = merge((out, lse), (extra_out, extra_lse))
        ctx.save_for_backward(q, k, v, out, lse, extra_out, extra_lse)
        ctx.rest = kernel, mask, slopes, stored
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse, extra_out, extra_lse = ctx.saved_tensors
        kernel, mask, slopes, stored = ctx.rest
        dout = dout.contiguous()
        if stored:
            dq, dk, dv = kernel.backward(dout, q, *stored[:2], out, lse, mask, slopes, stored[2:])
            dk, dv = (x[-len(k) :].to(k.dtype, copy=True) for x in (dk, dv))
        else:
            dq, dk, dv = kernel.backward(dout, q, k, v, out, lse, mask, slopes)
        dextra_out = dextra_lse = None
        if extra_out is not None:
            dextra_out = dout * (extra_lse - lse).exp()[..., None]
            dextra_lse = (dextra_out * (extra_out.to(lse.dtype) - out)).sum(-1)
        return dq, dk, dv, dextra_out, dextra_lse, None, None, None, None
