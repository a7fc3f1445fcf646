"""Prepared data, memory-mapped."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from farspan.config.data import DataConfig
from farspan.data.cache import cached, fingerprint
from farspan.data.pack import pack
from farspan.data.shard import Shard
from farspan.data.tokenizer import Tokenizer

SLAB = 2**21  # documents packed together, which takes about 120 bytes for each


@dataclass(frozen=True)
class Packed:
    """The rows of one split."""

    ids: np.ndarray
    pieces: np.ndarray  # [2, pieces]: where each starts in `ids`, and its size
    bounds: np.ndarray  # [rows + 1]: where each row starts in `pieces`

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __getitem__(self, row: int) -> list[np.ndarray]:
        pieces = self.pieces[:, self.bounds[row] : self.bounds[row + 1]]
        return [self.ids[start : start + size] for start, size in pieces.T.tolist()]


def packed(shard: Shard, data: DataConfig) -> tuple[Packed, Packed]:
    """The training rows and the validation rows."""
    total = len(shard.ends)
    count = min(max(round(data.validation * total), 1), total - 1) if data.validation else 0

    def build(draft: Path) -> dict[str, Any]:
        # Chosen by a hash of the text, so that other seeds, orders and stages hold out the same documents.
        held, sizes = np.zeros(total, bool), shard.sizes
        dominant = sizes > max(len(shard.ids) / 4, np.median(sizes))  # such as a book beside its README
        held[np.lexsort((shard.hashes, dominant))[:count]] = True
        for split, chosen in (("train", ~held), ("validation", held)):
            pieces, counts = [], []
            for slab in np.array_split(np.flatnonzero(chosen), 1 + chosen.sum() // SLAB):
                packing = pack(shard.ends[slab] - sizes[slab], sizes[slab], data.length)
                pieces.append(packing[1:].copy())
                counts.append(np.bincount(packing[0]))
            np.save(draft / f"{split}-pieces.npy", np.hstack(pieces))
            np.save(draft / f"{split}-bounds.npy", np.hstack([0, *counts]).cumsum())
        return {}

    folder, _ = cached(shard.folder.parent, "rows", [shard.folder.name, data.length, count], build)
    train, validation = (
        Packed(shard.ids, *(np.load(folder / f"{split}-{part}.npy", "r") for part in ("pieces", "bounds")))
        for split in ("train", "validation")
    )
    return train, validation


@dataclass(frozen=True)
class Corpus:
    tokenizer: Tokenizer
    shards: dict[tuple[str, ...], Shard]  # by the sources in each; a synthetic source has none

    @property
    def documents(self) -> int:
        return sum(len(shard.ends) for shard in self.shards.values())

    @property
    def tokens(self) -> int:
        return sum(len(shard.ids) for shard in self.shards.values())

    @property
    def digest(self) -> str:
        """Of the token ids and document ends, in order."""
        return fingerprint([shard.digest for shard in self.shards.values()])
