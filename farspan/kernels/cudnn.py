"""cuDNN's attention, which ships with torch, for the long documents of full layers.

torch gives it one sequence at a time, either causal with as many keys as queries or with no mask, and cuDNN builds
and keeps a plan for every new shape. So a document is cut into causal squares and unmasked blocks of a few fixed
sizes. What is too small for that goes to another kernel.

Every size is a multiple of 128, because cuDNN's backward pass has given NaN gradients on partly filled tiles.
"""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from farspan.kernels import gpu
from farspan.kernels.mask import Gradients, Kernel, Mask, add_into
from farspan.kernels.split import Band, Call, Split, documents

STEP = 512  # every size is a multiple of this, and fewer queries or keys are not worth a call
LONG = 4096  # the keys that make a document long; shorter ones are better served many to a call
LARGEST = 65536  # queries or keys in a call, which also bounds cuDNN's workspace and the padded copies


def obstacle(work: gpu.Workload) -> str | None:
    """Why cuDNN cannot do the work, with the fix."""
    if work.window or work.alibi:
        return "it takes neither windows nor ALiBi; use model.kernel=auto"
    if shared := gpu.library_obstacle(work):
        return shared
    if work.head_dim > 128 and gpu.major(work.device) != gpu.HOPPER:
        return f"it takes head_dim={work.head_dim} only on Hopper; use model.kernel=auto"
    if torch.are_deterministic_algorithms_enabled():
        return "its gradients are not deterministic; use model.kernel=auto"
    return None


def kernel(rest: Kernel) -> Split:
    """cuDNN, with `rest` for short documents and left-over keys."""
    return Split("cudnn", partial(_plan, rest))


def padded_size(tokens: int) -> int:
    """There are 16 sizes to each doubling, so a long document grows by 3% on average.

    >>> [padded_size(tokens) for tokens in (4096, 4097, 20_000, 32_767, 40_000)]
    [4096, 4608, 20480, 32768, 40960]
    """
    step = max(STEP, 2 ** tokens.bit_length() // 32)
    return -(-tokens // step) * step


def _plan(rest: Kernel, mask: Mask) -> Iterator[Band]:
    if not mask.causal:
        if mask.queries < STEP:
            yield Band(slice(0, mask.queries), [Call(rest, slice(0, mask.keys), mask)])
            return
        for rows in _cut(0, mask.queries):
            yield Band(rows, _blocks(rest, rows, slice(0, mask.keys)))
        return

    count = len(mask.bounds) - 1
    planned = 0  # documents
    for index in range(count):
        first_key, end = mask.bounds[index : index + 2]
        first_query = max(first_key, mask.earlier)  # on the key axis
        if end - first_key < LONG or end - first_query < STEP:
            continue
        if planned < index:
            yield documents(mask, planned, index, rest)
        planned = index + 1
        for own in _cut(first_query, end):
            size = own.stop - own.start
            square = Call(_PADDED, own, Mask((0, size), size, None))
            rows = slice(own.start - mask.earlier, own.stop - mask.earlier)
            yield Band(rows, [square, *_blocks(rest, rows, slice(first_key, own.start))])
    if planned < count:
        yield documents(mask, planned, count, rest)


def _cut(start: int, stop: int) -> list[slice]:
    return [slice(at, min(at + LARGEST, stop)) for at in range(start, stop, LARGEST)]


def _blocks(rest: Kernel, rows: slice, keys: slice) -> list[Call]:
    """For keys that all the rows see. No mask would hide padding here, so they are taken in powers of two."""
    calls = []
    start = keys.start
    while start < keys.stop:
        left = keys.stop - start
        if left < STEP:
            by, size = rest, left
        else:
            by, size = _PADDED, min(2 ** (left.bit_length() - 1), LARGEST)
        calls.append(Call(by, slice(start, start + size), Mask.block(rows.stop - rows.start, size)))
        start += size
    return calls


class _Padded:
    """One call of cuDNN: a causal square, or a block.

    Zeros are added after the last query, and in a square after the last key, where no real query sees them. The added
    queries have a zero `dout`, so they add nothing to any gradient.
    """

    __name__ = "cudnn"

    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: Mask, slopes: Tensor | None) -> tuple[Tensor, Tensor]:
        out, lse, *_ = torch.ops.aten._scaled_dot_product_cudnn_attention(
            *_inputs(q, k, v, mask), attn_bias=None, compute_log_sumexp=True, is_causal=mask.causal
        )
        return _unpadded(out, len(q)), _unpadded(lse, len(q)).squeeze(2)

    def backward(
        self,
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
        inputs = _inputs(q, k, v, mask)
        queries, keys = inputs[0].shape[2], inputs[1].shape[2]
        # torch finds a plan by the layouts of q, k and v alone. One that was built for another layout of dout, out or
        # lse would silently misread them, so these three always have the same layout.
        dout, out = (_padded(x.contiguous(), queries) for x in (dout, out))
        packed_lse = lse.new_zeros(1, q.shape[1], queries, 1)
        packed_lse[0, :, : len(q), 0] = lse.T
        seed = q.new_empty((), dtype=torch.int64)  # read only with dropout
        dq, dk, dv = torch.ops.aten._scaled_dot_product_cudnn_attention_backward(
            dout,
            *inputs,
            out,
            packed_lse,
            philox_seed=seed,
            philox_offset=seed,
            attn_bias=None,
            cum_seq_q=None,
            cum_seq_k=None,
            max_q=queries,
            max_k=keys,
            dropout_p=0.0,
            is_causal=mask.causal,
        )
        return add_into(into, _unpadded(dq, len(q)), _unpadded(dk, len(k)), _unpadded(dv, len(v)))


_PADDED: Kernel = _Padded()


def _inputs(q: Tensor, k: Tensor, v: Tensor, mask: Mask) -> tuple[Tensor, Tensor, Tensor]:
    queries = padded_size(len(q))
    keys = queries if mask.causal else len(k)
    return _padded(q, queries), _padded(k, keys), _padded(v, keys)


def _padded(x: Tensor, tokens: int) -> Tensor:
    """[T, H, D] to [1, H, tokens, D], with a token's heads still side by side in memory."""
    if len(x) < tokens:
        x = torch.cat([x, x.new_zeros(tokens - len(x), *x.shape[1:])])
    return gpu.aligned(x)[None].transpose(1, 2)


def _unpadded(x: Tensor, tokens: int) -> Tensor:
    return x[0].transpose(0, 1)[:tokens]
