"""Where the targets of a shard's conversations lie. Plain text has no entry, as all of it is trained on."""

from dataclasses import dataclass

import numpy as np


def edges_of(targets: np.ndarray) -> np.ndarray:
    """Where each run of targets starts, and where it ends.

    >>> edges_of(np.array([False, True, True, False, True])).tolist()
    [1, 3, 4, 5]
    """
    return np.flatnonzero(np.diff(targets, prepend=False, append=False))


@dataclass(frozen=True)
class Spans:
    """A piece is a whole conversation or lies in plain text. A conversation has a target, but never its first token.

    >>> spans, starts, sizes = Spans(np.array([1, 3, 4, 5])), np.array([0, 5]), np.array([5, 3])
    >>> spans.in_conversation(starts, sizes).tolist(), spans.count(starts, sizes).tolist()
    ([True, False], [3, 2])
    >>> spans.targets(0, 5).astype(int).tolist(), spans.targets(5, 3).astype(int).tolist()
    ([0, 1, 1, 0, 1], [0, 1, 1])
    """

    edges: np.ndarray  # as `edges_of` gives them, over the whole shard

    def in_conversation(self, starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        return self._passed(starts + sizes) > self._passed(starts)

    def count(self, starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """The targets in each piece."""
        before = np.concatenate([[0], (self.edges[1::2] - self.edges[::2]).cumsum()])
        in_spans = before[self._passed(starts + sizes) // 2] - before[self._passed(starts) // 2]
        return np.where(in_spans > 0, in_spans, sizes - 1)

    def targets(self, start: int, size: int) -> np.ndarray:
        """[size] of bool."""
        first, last = self._passed(np.array([start, start + size]))
        if first == last:
            return np.arange(size) > 0
        runs = np.diff([start, *self.edges[first:last], start + size])
        return np.repeat(np.arange(len(runs)) % 2 == 1, runs)

    def _passed(self, offsets: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.edges, offsets, "right")
