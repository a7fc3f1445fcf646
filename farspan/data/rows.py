"""The endless stream of training rows. Each is a function of the seed, its number, and a few counts in `Place`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from fractions import Fraction

import numpy as np
import xxhash

from farspan.batch import Batch
from farspan.config.data import SYNTHETIC
from farspan.config.reach import context_length
from farspan.config.schema import Config
from farspan.data import synthetic
from farspan.data.corpus import Corpus
from farspan.data.skips import with_skips
from farspan.data.split import Packed
from farspan.data.stand_ins import STRETCH_EVERY, span_sizes, with_stand_ins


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
        index = left << bits | right
        if index < count:
            return index


def turns_before(index: int, weights: Sequence[Fraction]) -> list[int]:
    """
    How many of the first `index` rows each source gave. Each takes its share of what those before it left.

    >>> turns_before(5, [Fraction(3), Fraction(1)])
    [4, 1]
    """
    turns, rest = [], sum(weights)
    for weight in weights:
        turns.append((2 * index * weight + rest) // (2 * rest))  # rounded to the nearest
        index, rest = index - turns[-1], rest - weight
    return turns


def interleave(index: int, weights: Sequence[Fraction]) -> tuple[int, int]:
    """
    Whose turn row `index` is, and how many turns that source had before.

    >>> [interleave(index, [Fraction(3), Fraction(1)]) for index in range(5)]
    [(0, 0), (0, 1), (1, 0), (0, 2), (0, 3)]
    """
    before, after = turns_before(index, weights), turns_before(index + 1, weights)
    source = next(source for source in range(len(weights)) if after[source] > before[source])
    return source, before[source]


@dataclass
class Place:
    """Where a run is in its data. Sources are known by the keys that `source_keys` gives."""

    weights: dict[str, float] = field(default_factory=dict)  # of the mixture in force
    rows: int = 0  # taken from that mixture
    earlier: dict[str, int] = field(default_factory=dict)  # rows that each source gave to earlier mixtures
    seeds: dict[str, int] = field(default_factory=dict)  # of each source's order: its position when it first came

    @property
    def fractions(self) -> list[Fraction]:
        return [Fraction(str(weight)) for weight in self.weights.values()]

    @property
    def turns(self) -> dict[str, int]:
        """The rows that each source has given in all."""
        turns = dict(self.earlier)
        for key, count in zip(self.weights, turns_before(self.rows, self.fractions), strict=True):
            turns[key] = turns.get(key, 0) + count
        return turns

    def under(self, weights: dict[str, float]) -> "Place":
        """The same place in another mixture. Each source goes on from where it was.

        >>> Place({"a": 1, "b": 1}, rows=40).under({"a": 3, "b": 1}).earlier
        {'a': 20, 'b': 20}
        """
        if list(weights.items()) == list(self.weights.items()):
            return self
        return Place(weights, 0, self.turns, {key: position for position, key in enumerate(weights)} | self.seeds)


def source_keys(corpus: Corpus) -> list[str]:
    """For each group of the mixture, a name that depends on its rows and not on its path."""
    paths, keys = {source.name: source.path for source in corpus.data.sources}, list[str]()
    for group in corpus.data.mixture:
        key = f"{corpus.shards[group].digest}/{corpus.data.room}" if group in corpus.shards else paths[group[0]]
        while key in keys:
            key += "+"  # the same text under a second name is a second source
        keys.append(key)
    return keys


class Rows:
    """`weights`, one for each group of the mixture, stand in for those of the config."""

    def __init__(
        self, corpus: Corpus, config: Config, place: Place | None = None, weights: Sequence[float] | None = None
    ) -> None:
        self.corpus, self.seed, self.length = corpus, config.run.seed, config.data.room
        self.stand_ins = config.data.length - config.data.room  # tokens
        self.skip_to = context_length(config.model) if config.data.skip_positions else None
        self.groups, self.keys = list(corpus.data.mixture), source_keys(corpus)
        weights = weights or list(corpus.data.mixture.values())
        self.place = (place or Place()).under(dict(zip(self.keys, weights, strict=True)))
        self.weights = self.place.fractions
        self.packed = {self.groups.index(group): split.train for group, split in corpus.splits.items()}

    @property
    def epoch(self) -> int | None:
        """The rows of a pass: as many as the text has, with the synthetic ones that come between. None without text."""
        if not self.packed:
            return None
        share = sum(self.weights[source] for source in self.packed) / sum(self.weights)
        return math.ceil(sum(map(len, self.packed.values())) / share)

    def train(self, number: int) -> Batch:
        """Rows are numbered from the start of the mixture, so the next is `place.rows`."""
        source, turn = self._turn(number)
        row = self._unskipped(source, turn)
        if not self.skip_to:
            return row
        rng = np.random.default_rng([self.seed, self.place.seeds[self.keys[source]], turn, self.skip_to])
        if not self.stand_ins:
            return with_skips(row, self.skip_to, rng)
        if self._stays_short(source, turn):
            return row
        spans = [self._other_text(size, rng) for size in span_sizes(self.stand_ins)]
        return with_stand_ins(row, spans, self.skip_to, self.corpus.tokenizer.line_ends, rng)

    def _stays_short(self, source: int, turn: int) -> bool:
        return source in self.packed and turn % STRETCH_EVERY != 0

    def _other_text(self, size: int, rng: np.random.Generator) -> np.ndarray:
        """From a random training row, so never a held-out document. It has no token that starts or ends one."""
        sources = list(self.packed)
        weights = np.array([self.weights[source] for source in sources], float)
        rows = self.packed[rng.choice(sources, p=weights / weights.sum())]
        tokens = np.concatenate(rows[int(rng.integers(len(rows)))])
        tokens = tokens[~np.isin(tokens, list(self.corpus.tokenizer.special))]
        start = rng.integers(max(len(tokens) - size, 0), endpoint=True)
        return np.resize(tokens[start:], size)

    def _unskipped(self, source: int, turn: int) -> Batch:
        if source in self.packed:
            return self._batch(self.packed[source], self._row(source, turn))
        key = self.keys[source]
        rng = np.random.default_rng([self.seed, self.place.seeds[key], turn])
        return synthetic.row(key.removeprefix(SYNTHETIC).rstrip("+"), self.corpus.tokenizer, self.length, rng)

    def tokens(self, number: int) -> int:
        """Of a training row, without its padding."""
        source, turn = self._turn(number)
        if source not in self.packed:
            return self.corpus.data.length
        own = int(self.packed[source].pieces_of(self._row(source, turn))[1].sum())
        return own if self._stays_short(source, turn) else own + self.stand_ins

    def _batch(self, rows: Packed, number: int) -> Batch:
        batch = Batch.pack(rows[number], self.length)
        return batch.predicting(rows.targets_of(number)) if len(rows.spans.edges) else batch

    def _turn(self, number: int) -> tuple[int, int]:
        source, turn = interleave(number, self.weights)
        return source, turn + self.place.earlier.get(self.keys[source], 0)

    def _row(self, source: int, turn: int) -> int:
        count = len(self.packed[source])
        epoch, index = divmod(turn, count)
        return shuffled(index, count, (self.seed, self.place.seeds[self.keys[source]], epoch))

    def validation(self, limit: int) -> dict[str, list[Batch]]:
        """About `limit` held-out rows, as many from each source as from the next. They are the same for every seed."""
        chosen = {}
        for name, rows in self.corpus.validation.items():
            count = min(math.ceil(limit / len(self.corpus.validation)), len(rows))
            numbers = [shuffled(index, len(rows), "validation") for index in range(count)]
            chosen[name] = [self._batch(rows, number) for number in numbers]
        return chosen

    def validation_weights(self) -> dict[str, float]:
        """How much each source counts in the validation loss: as in training, or else by its size."""
        if self.corpus.validation_shards:
            return {name: len(shard.ids) for name, shard in self.corpus.validation_shards.items()}
        weights = {}
        for group, shard in self.corpus.shards.items():
            for name, span in shard.sources.items():
                start = shard.ends[span.start - 1] if span.start else 0
                size = shard.ends[span.stop - 1] - start if span else 0
                weights[name] = float(self.weights[self.groups.index(group)]) * int(size) / len(shard.ids)
        return weights
