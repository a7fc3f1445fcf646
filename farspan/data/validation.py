"""Which documents a run holds out. They are known by a hash of their text, so every copy is held out everywhere."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import xxhash
from safetensors import safe_open
from safetensors.numpy import save

from farspan.data.cache import cached
from farspan.data.shard import Shard

FILE = "validation.safetensors"  # in a checkpoint
SHORTEST_WITH_TAIL = 16  # tokens in a document


@dataclass(frozen=True)
class HeldOut:
    # The sorted hashes of the documents that are held out whole.
    documents: np.ndarray = field(default_factory=lambda: np.zeros(0, np.uint64))
    # By hash, the tokens held out at the end of a document that is too large a part of its source to be spared.
    tails: dict[int, int] = field(default_factory=dict)
    # The digests of the shards that have given their share.
    shards: tuple[str, ...] = ()
    # The sorted low halves of the hashes of all their documents. A source that joins later must choose among others.
    seen: np.ndarray = field(default_factory=lambda: np.zeros(0, np.uint32))

    @cached_property
    def digest(self) -> str:
        return xxhash.xxh3_128_hexdigest(self.documents.tobytes() + json.dumps(sorted(self.tails.items())).encode())

    def documents_in(self, shard: Shard, source: str) -> np.ndarray:
        """The numbers of a source's documents that are held out, whole or in part, with one copy of each."""
        span = shard.sources[source]
        hashes = shard.hashes[span.start : span.stop]
        numbers = np.flatnonzero(among(hashes, self.documents) | among(hashes, self._tail_hashes))
        _, first = np.unique(hashes[numbers], return_index=True)
        return span.start + np.sort(numbers[first])

    def tail_of(self, document: np.uint64) -> int:
        """0 for a document that is held out whole, or not at all."""
        return 0 if among(np.array(document), self.documents) else self.tails.get(int(document), 0)

    def tokens_of(self, hashes: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """How many tokens at the end of each document are held out."""
        tokens = np.zeros_like(sizes)
        for number in np.flatnonzero(among(hashes, self._tail_hashes)):
            tokens[number] = self.tails[int(hashes[number])]
        return np.where(among(hashes, self.documents), sizes, np.minimum(tokens, sizes))

    @cached_property
    def _tail_hashes(self) -> np.ndarray:
        return np.array(sorted(self.tails), np.uint64)

    def save(self, folder: Path) -> None:
        rest = {"rest": json.dumps({"tails": list(self.tails.items()), "shards": self.shards})}
        (folder / FILE).write_bytes(save({"documents": self.documents, "seen": self.seen}, rest))

    @classmethod
    def load(cls, folder: Path) -> Self:
        with safe_open(folder / FILE, "np") as file:
            rest = json.loads(file.metadata()["rest"])
            return cls(file.get_tensor("documents"), dict(rest["tails"]), (*rest["shards"],), file.get_tensor("seen"))


def among(values: np.ndarray, ordered: np.ndarray) -> np.ndarray:
    """`np.isin` for a sorted array, which is then not sorted again for every source."""
    return np.searchsorted(ordered, values, "right") > np.searchsorted(ordered, values, "left")


def choose(training: Sequence[Shard], validation: Sequence[Shard], share: float, earlier: HeldOut) -> HeldOut:
    """Add to `earlier` all the documents of `validation`, or with none, a `share` of each new source in `training`."""
    training = list({shard.digest: shard for shard in training if shard.digest not in earlier.shards}.values())
    validation = [shard for shard in validation if shard.digest not in earlier.shards]
    shards = [*training, *validation]
    if not shards:
        return earlier

    def build(draft: Path) -> dict[str, Any]:
        held = HeldOut(np.unique(np.concatenate([earlier.documents, *(x.hashes for x in validation)])), earlier.tails)
        if share:
            held = _take_shares(training, share, held, earlier.seen)
        seen = np.unique(np.concatenate([earlier.seen, *(shard.hashes.astype(np.uint32) for shard in training)]))
        digests = (*earlier.shards, *dict.fromkeys(shard.digest for shard in shards))
        HeldOut(held.documents, held.tails, digests, seen).save(draft)
        return {}

    # It is cached so that one rank does the sorting, which takes about 50 bytes for each document.
    sources = [[shard.folder.name, shard.digest, *map(len, shard.sources.values())] for shard in shards]
    key = [sources, len(training), share, earlier.digest, earlier.shards]
    folder, _ = cached(shards[0].folder.parent, "validation", key, build)
    return HeldOut.load(folder)


@dataclass(frozen=True)
class _Ranking:
    """A source's distinct documents, in the order that they are held out: by hash, and the dominant ones last."""

    hashes: np.ndarray
    sizes: np.ndarray
    dominant: np.ndarray  # such as a book beside its README
    divisible: np.ndarray  # whether it can give a tail; a conversation cannot

    @classmethod
    def of(cls, hashes: np.ndarray, sizes: np.ndarray, is_conversation: np.ndarray) -> Self:
        hashes, first = np.unique(hashes, return_index=True)
        sizes = sizes[first]
        dominant = sizes > max(sizes.sum() / 4, np.median(sizes))
        order = np.argsort(dominant, kind="stable")
        divisible = (sizes >= SHORTEST_WITH_TAIL) & ~is_conversation[first]
        return cls(hashes[order], sizes[order], dominant[order], divisible[order])


def _take_shares(shards: Sequence[Shard], share: float, held: HeldOut, seen: np.ndarray) -> HeldOut:
    rankings = []
    for shard in shards:
        columns = shard.hashes, shard.sizes, shard.is_conversation
        for span in filter(None, shard.sources.values()):
            rankings.append(_Ranking.of(*(column[span.start : span.stop] for column in columns)))
    # No source may be left empty by what another takes, so each keeps its last document for training.
    kept = np.sort(np.array([ranking.hashes[-1] for ranking in rankings], np.uint64))

    for ranking in rankings:
        unseen = ~among(ranking.hashes.astype(np.uint32), seen)
        taken = among(ranking.hashes, held.documents)
        free = ranking.hashes[unseen & ~taken & ~among(ranking.hashes, kept)]
        wanted = max(round(share * len(ranking.hashes)), 1)
        held = HeldOut(np.union1d(held.documents, free[: max(wanted - int(taken.sum()), 0)]), held.tails)

        tokens = held.tokens_of(ranking.hashes, ranking.sizes)
        too_little = not tokens.any() or (ranking.dominant[-1] and tokens.sum() < share * ranking.sizes.sum() / 2)
        if too_little and unseen[-1] and not tokens[-1] and ranking.divisible[-1]:
            tail = max(math.ceil(share * ranking.sizes[-1]), 2)
            held = HeldOut(held.documents, held.tails | {int(ranking.hashes[-1]): tail})
    return held
