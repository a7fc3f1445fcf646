"""Which keys each query sees, and the contract that every back end keeps.

T queries, S keys, H query heads, G key/value heads, D head width.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Protocol, Self

import numpy as np

if TYPE_CHECKING:  # `farspan plan` counts pairs, and should not wait for torch
    from torch import Tensor


@dataclass(frozen=True)
class Mask:
    """Causal attention inside packed documents. Host data only, and hashable, so back ends can cache their plans.

    The queries are the last T of the S keys. Only the first document may have keys before its first query.
    The exception is a `block` of keys that all lie before the queries.

    >>> mask = Mask.between((0, 5, 9), start=4, end=7, window=3)
    >>> mask.bounds, mask.queries, mask.earlier
    ((0, 3, 5), 3, 2)
    >>> mask.first.tolist(), mask.pairs
    ([0, 3, 3], 6)
    """

    bounds: tuple[int, ...]  # of the documents on the key axis, rising from 0 to S
    queries: int  # T, at least 1
    window: int | None  # key j is visible to the query at key i when 0 <= i - j < window; None for no limit
    causal: bool = True  # False in a `block`

    @classmethod
    def block(cls, queries: int, keys: int) -> Self:
        """Every query sees every key, and the queries follow the last key. Only the reference takes ALiBi here.

        >>> Mask.block(queries=3, keys=2).pairs
        6
        """
        return cls((0, keys), queries, None, causal=False)

    @classmethod
    def between(cls, bounds: Sequence[int], start: int, end: int, window: int | None) -> Self:
        """For the queries start..end of a row, over exactly the keys that they can see."""
        origin = first_visible(bounds, start, window)
        inner = bounds[bisect_right(bounds, start) : bisect_left(bounds, end)]
        return cls((0, *(bound - origin for bound in inner), end - origin), end - start, window)

    @property
    def keys(self) -> int:
        return self.bounds[-1]

    @property
    def earlier(self) -> int:
        """The keys before the first query: query t is key t + earlier."""
        return self.keys - self.queries if self.causal else self.keys

    @cached_property
    def first(self) -> np.ndarray:
        """[T] The first key that each query sees. It never falls."""
        if not self.causal:
            return np.zeros(self.queries, np.int64)
        own = np.arange(self.earlier, self.keys)
        bounds = np.asarray(self.bounds)
        starts = bounds[bounds.searchsorted(own, side="right") - 1]
        return starts if self.window is None else np.maximum(starts, own - self.window + 1)

    @property
    def seen(self) -> np.ndarray:
        """[T] How many keys each query sees."""
        last = np.minimum(self.earlier + np.arange(self.queries), self.keys - 1)
        return last - self.first + 1

    @property
    def pairs(self) -> int:
        return int(self.seen.sum())


def first_visible(bounds: Sequence[int], token: int, window: int | None) -> int:
    """The first token of a row that `token` sees."""
    start = bounds[bisect_right(bounds, token) - 1]
    return start if window is None else max(start, token - window + 1)


def overlap(one: range, other: range) -> range:
    return range(max(one.start, other.start), min(one.stop, other.stop))


def relative(inner: range, outer: range) -> slice:
    """Where the tokens `inner` lie in a tensor that holds the tokens `outer`."""
    return slice(inner.start - outer.start, inner.stop - outer.start)


Gradients = tuple["Tensor", "Tensor", "Tensor"]


class Kernel(Protocol):
    """A back end is a module with these two functions.

    q is [T, H, D], k and v are [S, G, D], and query head h reads key head h // (H / G). Only the last axis is sure to
    be contiguous. A score is q·k / sqrt(D), less slopes[h] * (i - j) when the fp32 ALiBi slopes [H] are given.
    """

    __name__: str

    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: Mask, slopes: Tensor | None) -> tuple[Tensor, Tensor]:
        """The output [T, H, D] in q's type, and the scores' natural log-sum-exp [T, H] in fp32 (fp64 for fp64)."""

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
        """dq, dk and dv. `out` and `lse` are final: they may include keys, such as sinks, that are not in k.

        With `into`, dk and dv are added to those fp32 tensors, which are returned.
        """


def add_into(into: tuple[Tensor, Tensor] | None, dq: Tensor, dk: Tensor, dv: Tensor) -> Gradients:
    """`into`, for back ends that cannot add in place."""
    return (dq, dk, dv) if into is None else (dq, into[0].add_(dk), into[1].add_(dv))
