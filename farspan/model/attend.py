"""Attention for queries with some keys before them, wherever those keys are kept."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Protocol

import torch
from torch import Tensor

from farspan.kernels.attention import Call, Memo, Part, StoredKeys, attend
from farspan.kernels.mask import Kernel, Mask, first_visible, overlap, relative


@dataclass(frozen=True)
class AttentionSpec:
    """How one layer attends in one pass."""

    layer: int
    kernel: Kernel
    window: int | None = None
    sink_tokens: int = 0
    slopes: Tensor | None = None  # [H] ALiBi
    sink_logits: Tensor | None = None  # [H] learned
    memo: Memo | None = None  # where attention leaves its results, if the layer will run again
    wanted: tuple[range, ...] | None = None  # the tokens whose output is used, if not all; the others may get zeros


class Attend(Protocol):
    """The model's only view of where earlier keys live: in the same tensor, on other ranks, or in a cache."""

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, spec: AttentionSpec, /) -> Tensor:
        """q [T, H, D], and k and v [T, G, D] of the same tokens, to [T, H, D].

        q has no rows when the model wants no output from this layer, and only a cache has a use for the call.
        """


@dataclass(frozen=True)
class WholeRow:
    """An `Attend` for a row whose tokens are all here."""

    bounds: tuple[int, ...]

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, spec: AttentionSpec) -> Tensor:
        return attend_at(self.bounds, 0, q, k, v, spec)


def earlier_keys(bounds: Sequence[int], start: int, spec: AttentionSpec) -> tuple[range, range]:
    """The tokens before `start` that queries from there on can see: sink tokens, then the window's reach.

    >>> earlier_keys((0, 4, 20), 12, AttentionSpec(0, None, window=3, sink_tokens=2))
    (range(4, 6), range(10, 12))
    """
    document = first_visible(bounds, start, None)
    first = first_visible(bounds, start, spec.window)
    return range(document, min(document + spec.sink_tokens, first)), range(first, start)


_mask = lru_cache(maxsize=16)(Mask.between)  # layers of one kind share a mask, and whatever it has worked out


def attend_at(
    bounds: tuple[int, ...],
    start: int,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    spec: AttentionSpec,
    stored: Callable[[range], StoredKeys | None] | None = None,
) -> Tensor:
    """For the queries from `start` on. k and v begin with at least the `earlier_keys`, and end with the queries' own.

    `stored` gives any further keys that a run of queries sees.
    """
    queries = range(start, start + len(q))

    def attend_run(run: range, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        mask = _mask(bounds, run.start, run.stop, spec.window)
        sink_tokens = list(sink_parts(bounds, run, len(k), spec))
        call = Call(spec.kernel, mask, spec.slopes, sink_tokens, stored(run) if stored else None, spec.memo, name=run)
        return attend(q, k, v, call, spec.sink_logits)

    if spec.wanted is None:
        return attend_run(queries, q, k, v)
    runs = [overlap(queries, run) for run in spec.wanted if overlap(queries, run)]
    out = torch.zeros_like(q)
    # With nothing wanted here, one query still runs: other ranks and chunks wait for this one's backward pass.
    for run in runs or [queries[:1]]:
        rows = relative(run, queries)
        later_tokens = queries.stop - run.stop
        seen = slice(0, len(k) - later_tokens)
        out[rows] = attend_run(run, q[rows], k[seen], v[seen])
    return out


def sink_parts(bounds: Sequence[int], queries: range, keys: int, spec: AttentionSpec) -> Iterator[Part]:
    """Attention to the sink tokens that have left the window, for each document that is longer than the window.

    Sink tokens leave it one by one. For those first queries this is causal attention, shifted by the window. All later
    queries see every sink token. With a window of 3, queries 3 and 4 are the first, and 5 to 8 the later ones:

    >>> parts = sink_parts((0, 9), range(9), 9, AttentionSpec(0, None, window=3, sink_tokens=2))
    >>> [(part.queries.start, part.queries.stop, part.mask.causal) for part in parts]
    [(3, 5, True), (5, 9, False)]
    """
    if not spec.sink_tokens or spec.window is None:
        return
    origin = queries.stop - keys  # the token of the first key, if none is skipped
    first_document = bisect_right(bounds, queries.start) - 1
    last_document = bisect_right(bounds, queries.stop - 1) - 1
    for index in range(first_document, last_document + 1):
        document = bounds[index]
        # If the keys skip from a document's sink tokens to the window, those tokens are the first keys.
        first_key = max(0, document - origin)
        all_left = document + spec.window + spec.sink_tokens
        leaving = overlap(queries, range(document + spec.window, min(all_left, bounds[index + 1])))
        later = overlap(queries, range(all_left, bounds[index + 1]))
        if leaving:
            count = leaving.stop - spec.window - document
            mask = Mask((0, count), len(leaving), None)
            yield Part(relative(leaving, queries), slice(first_key, first_key + count), mask, spec.window)
        if later:
            count = spec.sink_tokens
            mask = Mask.block(len(later), count)
            distance = later.start - (document + count)
            yield Part(relative(later, queries), slice(first_key, first_key + count), mask, distance)
