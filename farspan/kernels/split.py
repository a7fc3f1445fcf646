"""One attention call made as several, each over a part of the queries and keys and by a kernel that suits it."""

from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from farspan.kernels.gpu import MASKS_KEPT
from farspan.kernels.mask import Gradients, Kernel, Mask


class Call(NamedTuple):
    kernel: Kernel
    keys: slice
    mask: Mask


class Band(NamedTuple):
    """Consecutive queries, and the calls that between them cover each key that those see, once."""

    queries: slice
    calls: list[Call]


def documents(mask: Mask, first: int, stop: int, kernel: Kernel) -> Band:
    """The documents first..stop of a causal mask, as one call.

    >>> queries, [(_, keys, mask)] = documents(Mask((0, 5, 7, 10), 8, None), 0, 2, None)
    >>> queries, keys, mask.bounds, mask.queries
    (slice(0, 5, None), slice(0, 7, None), (0, 5, 7), 5)
    """
    keys = slice(mask.bounds[first], mask.bounds[stop])
    queries = slice(max(keys.start - mask.earlier, 0), keys.stop - mask.earlier)
    bounds = tuple(bound - keys.start for bound in mask.bounds[first : stop + 1])
    return Band(queries, [Call(kernel, keys, Mask(bounds, queries.stop - queries.start, mask.window))])


class Split:
    """A back end that makes the calls which `plan` lists for a mask. The bands cover the queries in order."""

    def __init__(self, name: str, plan: Callable[[Mask], Iterable[Band]]) -> None:
        self.__name__ = name
        self.plan = lru_cache(MASKS_KEPT)(lambda mask: list(plan(mask)))

    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: Mask, slopes: Tensor | None) -> tuple[Tensor, Tensor]:
        bands = self.plan(mask)
        if len(bands) == 1:
            out, lse = _forward(bands[0], q, k, v, slopes)
            return out.to(q.dtype), lse
        out, lse = q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=torch.float32)
        for band in bands:
            out[band.queries], lse[band.queries] = _forward(band, q, k, v, slopes)
        return out, lse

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
        bands = self.plan(mask)
        calls = [call for band in bands for call in band.calls]
        if len(calls) == 1:
            return calls[0].kernel.backward(dout, q, k, v, out, lse, mask, slopes, into)
        keys_shared = sum(call.mask.keys for call in calls) > mask.keys
        if keys_shared and into is None:  # their gradients are sums, which are made in fp32 and rounded once
            sums = k.new_zeros(k.shape, dtype=torch.float32), v.new_zeros(v.shape, dtype=torch.float32)
            dq, dk, dv = self.backward(dout, q, k, v, out, lse, mask, slopes, sums)
            return dq, dk.to(k.dtype), dv.to(v.dtype)

        dq = q.new_empty(q.shape)
        dk, dv = into or (k.new_empty(k.shape), v.new_empty(v.shape))
        for rows, band_calls in bands:
            total = None
            for kernel, keys, part in band_calls:
                # Each call is given the merged output and log-sum-exp, so it makes its exact share of the gradients.
                inputs = dout[rows], q[rows], k[keys], v[keys], out[rows], lse[rows]
                if into:
                    share, _, _ = kernel.backward(*inputs, part, slopes, (dk[keys], dv[keys]))
                else:
                    share, dk[keys], dv[keys] = kernel.backward(*inputs, part, slopes)
                total = share if total is None else total.float().add_(share)
            assert total is not None
            dq[rows] = total
        return dq, dk, dv


def _forward(band: Band, q: Tensor, k: Tensor, v: Tensor, slopes: Tensor | None) -> tuple[Tensor, Tensor]:
    """Several calls are merged by their log-sum-exp, in fp32."""
    parts = (kernel.forward(q[band.queries], k[keys], v[keys], mask, slopes) for kernel, keys, mask in band.calls)
    out, lse = next(parts)
    for other_out, other_lse in parts:
        share = torch.sigmoid(other_lse - lse)[..., None]
        out = out.float().mul_(1 - share).addcmul_(other_out, share)
        lse = torch.logaddexp(lse, other_lse)
    return out, lse
