"""Attention for queries with some keys before them, wherever those keys are kept."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Protocol

import torch
from torch import Tensor

from farspan.kernels import attention
from farspan.kernels.mask import Kernel, Mask, first_visible


@dataclass(frozen=True)
class Rule:
    """How one layer attends."""

    layer: int
    kernel: Kernel
    window: int | None = None
    sink_tokens: int = 0
    slopes: Tensor | None = None  # [H] ALiBi
    sink_logits: Tensor | None = None  # [H] learned


class Attend(Protocol):
    """The model's only view of where earlier keys live: in the same tensor, on other ranks, or in a cache."""

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, rule: Rule, /) -> Tensor:
        """q [T, H, D], and k and v [T, G, D] of the same tokens, to [T, H, D].

        q has no rows when the model wants no output from this layer, and only a cache has a use for the call.
        """


@dataclass(frozen=True)
class Packed:
    """The whole row is here."""

    bounds: tuple[int, ...]

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, rule: Rule) -> Tensor:
        return attend_at(self.bounds, 0, q, k, v, rule)


def earlier_keys(bounds: Sequence[int], start: int, rule: Rule) -> tuple[range, range]:
    """The tokens before `start` that queries from there on can see: sink tokens, then the window's reach.

    >>> earlier_keys((0, 4, 20), 12, Rule(0, None, window=3, sink_tokens=2))
    (range(4, 6), range(10, 12))
    """
    document, first = first_visible(bounds, start, None), first_visible(bounds, start, rule.window)
    return range(document, min(document + rule.sink_tokens, first)), range(first, start)


_mask = lru_cache(maxsize=16)(Mask.between)  # layers of one kind share a mask, and whatever it has worked out


def attend_at(
    bounds: tuple[int, ...],
    start: int,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    rule: Rule,
    stored: tuple[Tensor, Tensor, Tensor, Tensor] | None = None,
) -> Tensor:
    """For the queries from `start` on. k and v hold `earlier_keys`, then the queries' own.

    With `stored`, as in `attention.attend`, they hold the queries' own alone.
    """
    mask = _mask(bounds, start, start + len(q), rule.window)
    sinks = _sinks(bounds, start, q, k, v, rule)
    return attention.attend(rule.kernel, q, k, v, mask, rule.slopes, sinks, stored)


def _sinks(bounds: Sequence[int], start: int, q: Tensor, k: Tensor, v: Tensor, rule: Rule) -> attention.Part | None:
    """Attention over what the window leaves out: sink tokens behind it, and the learned logit."""
    part = _sink_tokens(bounds, start, q, k, v, rule, rule.window) if rule.sink_tokens and rule.window else None
    if rule.sink_logits is None:
        return part
    wide = torch.promote_types(q.dtype, torch.float32)
    learned = q.new_zeros(()).expand(q.shape), rule.sink_logits.to(wide).expand(q.shape[:2])
    return learned if part is None else attention.merge(part, learned)


def _sink_tokens(
    bounds: Sequence[int], start: int, q: Tensor, k: Tensor, v: Tensor, rule: Rule, window: int
) -> attention.Part | None:
    # Only documents longer than the window have any to add, so the loop is short however many documents there are.
    end, wide = start + len(q), torch.promote_types(q.dtype, torch.float32)
    cuts, documents = [start], []
    for index in range(bisect_right(bounds, start) - 1, bisect_right(bounds, end - 1)):
        first, last = max(bounds[index] + window, start), min(bounds[index + 1], end)
        if first < last:
            cuts += [first, last]
            documents.append((bounds[index], first, last))
    if not documents:
        return None
    pieces = q.split([b - a for a, b in zip(cuts, [*cuts[1:], end], strict=True)])
    parts = [(torch.zeros_like(x), x.new_full(x.shape[:2], -torch.inf, dtype=wide)) for x in pieces[::2]]
    for number, (document, first, last) in enumerate(documents):
        count = min(rule.sink_tokens, last - window - document)
        at = 0 if document <= start else len(k) - (end - document)
        queries = pieces[2 * number + 1].unflatten(1, (k.shape[1], -1)).to(wide)
        scores = torch.einsum("tgrd,sgd->tgrs", queries, k[at : at + count].to(wide) * q.shape[-1] ** -0.5)
        age = torch.arange(first - document, last - document, device=q.device)[:, None, None, None]
        age = age - torch.arange(count, device=q.device)
        if rule.slopes is not None:
            scores = scores - rule.slopes.view(k.shape[1], -1, 1) * age
        scores = scores.masked_fill(age < window, -torch.inf)  # the kernel has those
        out = torch.einsum("tgrs,sgd->tgrd", scores.softmax(-1).to(q.dtype), v[at : at + count])
        parts.insert(2 * number + 1, (out.flatten(1, 2), scores.logsumexp(-1).flatten(1)))
    return torch.cat([out for out, _ in parts]), torch.cat([lse for _, lse in parts])
