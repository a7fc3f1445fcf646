"""Matrix products. torch gives fp32 to MKL. Where that is slow, on AMD cores, they go to oneDNN, also in torch."""

import math
import os
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

# Chosen by the CPU's features and never by timing, so that a resumed run rounds as it did before. Only AMD has SSE4a.
AMD = torch.backends.mkldnn.is_available() and bool(torch.cpu.get_capabilities().get("sse4a"))
ONEDNN = AMD and torch.backends.cpu.get_cpu_capability() == "AVX512"  # there, MKL runs at half its rate
FEW = 32  # rows up to which oneDNN is the faster on other AMD cores too
# Without instructions for it, torch multiplies bf16 8 to 60 times slower than fp32, in which it sums anyway.
WIDEN = not (torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported())
SMALL = 1 << 21  # multiply-adds under which oneDNN's set-up costs more than it saves
BLOCK = 1 << 21  # values of a matrix that change type together
LOG2_E = math.log2(math.e)  # exp goes through MKL too, and exp2 is four times as fast there


# Its two caches of compiled kernels would each grow to 1,024 entries, or half a gigabyte.
for _name in ("LRU_CACHE_CAPACITY", "ONEDNN_PRIMITIVE_CACHE_CAPACITY"):
    os.environ.setdefault(_name, "192")


def _to_onednn(a: Tensor, b: Tensor) -> bool:
    # Reading b costs as much as 8 rows of products.
    large = max(len(a), 8) * b.numel() >= SMALL
    return a.is_cpu and a.dtype == torch.float32 and large and (ONEDNN or (AMD and len(a) <= FEW))


def product(a: Tensor, b: Tensor, bias: Tensor | None = None, always: bool = False) -> Tensor:
    """a [M, K] times the transpose of b [N, K], plus bias [N]. Not differentiable. `always` takes oneDNN unasked."""
    if b.dtype != a.dtype:
        return _converted(a, b, bias)
    if WIDEN and a.is_cpu and a.dtype == torch.bfloat16 and len(a) > 8:  # fewer rows do not repay widening b
        return product(a.float(), b.float(), bias if bias is None else bias.float()).to(a.dtype)
    if not (always or _to_onednn(a, b)):
        return F.linear(a, b, bias)
    # oneDNN takes b in either orientation, but falls to a scalar loop on gaps between its rows.
    b = b if b.is_contiguous() or b.T.is_contiguous() else b.contiguous()
    return torch.ops.mkldnn._linear_pointwise.default(a, b, bias, "none", [], "")


def _converted(a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
    """b takes a's type a block of rows at a time, in the cache. A whole copy would cost more than the product."""
    block = a.new_empty(min(len(b), max(BLOCK // b.shape[1] // 64 * 64, 64)), b.shape[1])
    out = torch.cat([product(a, block[: len(rows)].copy_(rows)) for rows in b.split(len(block))], 1)
    return out if bias is None else out.add_(bias)


def _plain(a: Tensor, b: Tensor) -> bool:
    return a.dtype == torch.float32 and not _to_onednn(a, b)


def product_over(spent: Tensor | None, a: Tensor, b: Tensor) -> Tensor:
    """`product`, written over an earlier result where it can be: fresh pages cost a CPU as much as the product."""
    return torch.mm(a, b.T, out=spent[: len(a)]) if spent is not None and _plain(a, b) else product(a, b)


def product_times(factor: Tensor, a: Tensor, b: Tensor, bias: Tensor) -> Tensor:
    """`product` through oneDNN, times factor [M, N] while the result is still in registers."""
    return torch.ops.mkldnn._linear_pointwise.binary(a, factor, b, bias, "mul")


def weight_gradient(dout: Tensor, x: Tensor) -> Tensor:
    """dout.T @ x. oneDNN copies its transposed left side, so the narrower one goes there."""
    # With few tokens, turning the result back would cost more than that saves.
    if _to_onednn(x.T, dout.T) and x.shape[1] < dout.shape[1] and len(x) >= 512:
        return product(x.T, dout.T).T
    return product(dout.T, x.T)


def add_weight_gradient(total: Tensor | None, dout: Tensor, x: Tensor) -> Tensor:
    """Summed in at least fp32."""
    if total is None:
        return weight_gradient(dout, x).to(torch.promote_types(x.dtype, torch.float32))
    return total.addmm_(dout.T, x) if _plain(dout.T, x.T) else total.add_(weight_gradient(dout, x))


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """A differentiable `product`."""
    return _Linear.apply(x, weight, bias) if torch.is_grad_enabled() else product(x, weight, bias)


class _Linear(torch.autograd.Function):
    # It keeps the parameter itself, where torch keeps a transposed view that ZeRO-3 could not free.

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.biased = bias is not None
        return product(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        x, weight = ctx.saved_tensors
        return product(dout, weight.T), weight_gradient(dout, x), dout.sum(0) if ctx.biased else None
