"""Which pieces of which documents share a row."""

import math
from bisect import bisect_left, insort

import numpy as np

TOLERANCE = 0.005  # share of padding below which no tighter packing is tried
Pieces = np.ndarray  # [3, pieces]: the row, the offset of the first token, and the size


def pack(starts: np.ndarray, sizes: np.ndarray, length: int, prefix: int = 0) -> Pieces:
    """
    Every token once, sorted by row. A document that fits a row is never cut.

    >>> pack(np.array([0, 10, 13]), np.array([10, 3, 1]), length=4).T.tolist()
    [[0, 0, 4], [1, 4, 4], [2, 13, 1], [2, 10, 3], [3, 8, 2]]

    Documents open with `prefix` tokens. So that each piece can too, it overlaps the one before by as many.

    >>> pack(np.array([0]), np.array([9]), length=4, prefix=1).T.tolist()
    [[0, 0, 4], [1, 3, 4], [2, 6, 3]]
    """
    stride = length - prefix
    fills, rests = np.divmod(np.maximum(sizes - prefix, 0), stride)
    row = np.arange(fills.sum())
    row_in_document = row - (fills.cumsum() - fills).repeat(fills)
    full = np.stack([row, starts.repeat(fills) + row_in_document * stride, np.full_like(row, length)])

    order = np.random.RandomState(0).permutation(np.flatnonzero(rests))  # numpy never changes this generator
    starts, sizes, is_tail = (starts + fills * stride)[order], rests[order] + prefix, fills[order] > 0
    enough = np.ceil((sizes.sum() + TOLERANCE * (sizes.sum() + len(row) * length)) / length)
    best = np.stack([_mixed_fit(sizes, length), starts, sizes])
    if _count(best[0]) > enough:
        best = _fewer_rows(best, np.stack([_best_fit(sizes, length, []), starts, sizes]))
    if _count(best[0]) > enough and is_tail.any():
        best = _fewer_rows(best, _pour(starts, sizes, is_tail, length, prefix))
    best[0] += len(row)
    return np.concatenate([full, best[:, np.argsort(best[0], kind="stable")]], axis=1)


def _fewer_rows(first: Pieces, second: Pieces) -> Pieces:
    return second if _count(second[0]) < _count(first[0]) else first


def _count(rows: np.ndarray) -> int:
    return int(rows.max(initial=-1)) + 1


def _best_fit(sizes: np.ndarray, length: int, spaces: list[tuple[int, int, int]]) -> np.ndarray:
    """
    The row of each piece: largest first, into the fullest row that has room.

    `spaces` holds (room, first row, rows) in order. Equal pieces go into equal rows in one step, so the time follows
    the number of distinct sizes, not of pieces.
    """
    order = np.argsort(-sizes, kind="stable")
    rows, done = np.empty_like(sizes), 0
    spaces = [*spaces, (length, sum(count for *_, count in spaces), len(sizes))]
    values, counts = np.unique(sizes, return_counts=True)
    for size, left in zip(values[::-1].tolist(), counts[::-1].tolist(), strict=True):
        while left:
            room, first, count = spaces.pop(bisect_left(spaces, (size,)))
            each = min(room // size, left)
            used = min(count, left // each)
            rows[order[done : done + used * each]] = np.arange(first, first + used).repeat(each)
            done, left = done + used * each, left - used * each
            if room > each * size:
                insort(spaces, (room - each * size, first, used))
            if count > used:
                insort(spaces, (room, first + used, count - used))
    return rows


def _mixed_fit(sizes: np.ndarray, length: int) -> np.ndarray:
    """Best fit alone fills rows with documents of one size, so first deal out most short ones as they come."""
    short = np.flatnonzero(sizes <= length // 8)
    dealt = short[: len(short) * 2 // 3]
    hands = (sizes[dealt].cumsum() - sizes[dealt]) // (length * 3 // 4)
    room = length - np.bincount(hands, sizes[dealt]).astype(np.int64)
    order = np.argsort(room, kind="stable")
    spaces = zip(*(part.tolist() for part in np.unique(room[order], True, return_counts=True)), strict=True)
    rows = np.full_like(sizes, -1)
    rows[dealt] = np.argsort(order)[hands]
    rows[rows < 0] = _best_fit(sizes[rows < 0], length, list(spaces))
    return rows


def _pour(starts: np.ndarray, sizes: np.ndarray, is_tail: np.ndarray, length: int, prefix: int) -> Pieces:
    """For sizes that do not add up to rows: cut the tails of long documents again, to fill the widest gaps."""
    rows = _best_fit(sizes[~is_tail], length, [])
    whole = np.stack([rows, starts[~is_tail], sizes[~is_tail]])
    starts, sizes = starts[is_tail], sizes[is_tail]

    # A gap's first piece may come from the middle of a tail, so each gap sets aside room for one more prefix.
    room = np.maximum(length - prefix - np.bincount(rows, whole[2]).astype(np.int64), 0)
    new_rows = math.ceil(max(sizes.sum() - room.sum(), 0) / (length - prefix))
    room = np.append(room, np.full(new_rows, length - prefix))
    widest = np.argsort(-room, kind="stable")

    # Lay the gaps and the tails along one line. A piece ends wherever either does.
    gap_ends, tail_ends = room[widest].cumsum(), sizes.cumsum()
    ends = np.union1d(gap_ends[gap_ends < tail_ends[-1]], tail_ends)
    tail = np.searchsorted(tail_ends, ends)
    end_in_tail = ends - (tail_ends - sizes)[tail]
    start_in_tail = np.maximum(end_in_tail - np.diff(ends, prepend=0) - prefix, 0)
    cut = np.stack([widest[np.searchsorted(gap_ends, ends)], starts[tail] + start_in_tail, end_in_tail - start_in_tail])
    return np.concatenate([whole, cut[:, cut[2] > prefix]], axis=1)
