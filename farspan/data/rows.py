"""The endless stream of training rows. Each is a function of the seed and its index, so there is no state to save."""

from fractions import Fraction

import numpy as np
import xxhash

from farspan.batch import Batch
from farspan.config.data import SYNTHETIC
from farspan.config.schema import Config
from farspan.data import synthetic
from farspan.data.corpus import Corpus, packed


def shuffled(index: int, count: int, key: object) -> int:
    """
    Item `index` of a random permutation of range(count), with no table: a Feistel cipher, applied until in range.

    >>> sorted(shuffled(index, 5, key=0) for index in range(5))
    [0, 1, 2, 3, 4]
    """
    bits = max(3, (count.bit_length() + 1) // 2)
    while True:
        left, right = divmod(index, 1 << bits)
        for turn in range(4):
            left, right = right, (left + xxhash.xxh3_64_intdigest(f"{key} {turn} {right}".encode())) % (1 << bits)
        if (index := left << bits | right) < count:
            return index


def interleave(index: int, weights: list[Fraction]) -> tuple[int, int]:
    """
    Whose turn row `index` is, and how many turns that source had before. Each takes its share of what is left.

    >>> [interleave(index, [Fraction(3), Fraction(1)]) for index in range(5)]
    [(0, 0), (0, 1), (1, 0), (0, 2), (0, 3)]
    """
    rest = sum(weights)
    for source, weight in enumerate(weights[:-1]):
        before, after = ((2 * rows * weight + rest) // (2 * rest) for rows in (index, index + 1))
        if after > before:
            return source, before
        index, rest = index - before, rest - weight
    return len(weights) - 1, index


class Rows:
    def __init__(self, corpus: Corpus, config: Config) -> None:
        self.tokenizer, self.seed, self.length = corpus.tokenizer, config.run.seed, config.data.length
        weights = config.data.mixture
        self.groups, self.weights = list(weights), [Fraction(str(weight)) for weight in weights.values()]
        shards = {source: corpus.shards[group] for source, group in enumerate(weights) if group in corpus.shards}
        self.packed = {source: packed(shard, config.data) for source, shard in shards.items()}
        # Rows in one pass. The sources of a mixture each repeat at their own pace, and synthetic ones never do.
        self.epoch: int | None = len(self.packed[0][0]) if len(weights) == len(shards) == 1 else None

    def train(self, index: int) -> Batch:
        source, turn = interleave(index, self.weights)
        if (name := self.groups[source][0]).startswith(SYNTHETIC):
            rng = np.random.default_rng([self.seed, source, turn])
            return synthetic.row(name.removeprefix(SYNTHETIC), self.tokenizer, self.length, rng)
        rows, _ = self.packed[source]
        epoch, place = divmod(turn, len(rows))
        return Batch.pack(rows[shuffled(place, len(rows), (self.seed, source, epoch))], self.length)

    def validation(self, limit: int) -> list[Batch]:
        """Up to `limit` held-out rows, from the sources by their weights, and the same for every seed."""
        turns = sorted(
            (turn / self.weights[source], source, shuffled(turn, len(rows), "validation"))
            for source, (_, rows) in self.packed.items()
            for turn in range(min(limit, len(rows)))
        )
        return [Batch.pack(self.packed[source][1][row], self.length) for _, source, row in turns[:limit]]
