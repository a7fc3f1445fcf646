"""A shard's documents as rows, those for training apart from those for validation."""

from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from farspan.data.cache import cached
from farspan.data.chat.spans import Spans
from farspan.data.pack import pack
from farspan.data.shard import Shard
from farspan.data.validation import HeldOut
from farspan.errors import require

SLAB = 2**21  # documents packed together, which takes about 120 bytes for each


@dataclass(frozen=True)
class Packed:
    """Rows of pieces of documents. Every piece opens with the tokenizer's prefix, as passages do in evaluation.

    A conversation is one piece, just as its template wrote it.
    """

    ids: np.ndarray
    pieces: np.ndarray  # [2, pieces]: where each starts in `ids`, and its size; both include room for the prefix
    bounds: np.ndarray  # [rows + 1]: where each row starts in `pieces`
    prefix: list[int]
    spans: Spans

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __getitem__(self, row: int) -> list[np.ndarray]:
        parts = [self.ids[start : start + size].copy() for start, size in self.pieces_of(row).T.tolist()]
        for part in compress(parts, ~self.spans.in_conversation(*self.pieces_of(row))):
            part[: len(self.prefix)] = self.prefix
        return parts

    def targets_of(self, row: int) -> np.ndarray:
        """For each token of the row's pieces, whether it is predicted."""
        return np.concatenate([self.spans.targets(start, size) for start, size in self.pieces_of(row).T.tolist()])

    def pieces_of(self, row: int) -> np.ndarray:
        return self.pieces[:, self.bounds[row] : self.bounds[row + 1]]


@dataclass(frozen=True)
class Split:
    train: Packed
    validation: dict[str, Packed]  # by source


def split(shard: Shard, held_out: HeldOut, length: int, prefix: list[int]) -> Split:
    require(length > len(prefix), f"data.length={length} leaves no room after the tokenizer's prefix; raise it")

    def build(draft: Path) -> dict[str, Any]:
        sizes = shard.sizes
        held = held_out.tokens_of(shard.hashes, sizes)
        fits = ~shard.too_long(length)  # the others are here only with data.unfit=skip
        trained = (held < sizes) & fits
        _save_rows(draft, "train", (shard.ends - sizes)[trained], (sizes - held)[trained], length, len(prefix))
        for number, name in enumerate(shard.sources):
            documents = held_out.documents_in(shard, name)
            documents = documents[fits[documents]]
            # A tail starts inside its document, so it needs room for the prefix before it.
            spans = np.minimum(held[documents] + len(prefix), sizes[documents])
            _save_rows(draft, f"validation-{number}", shard.ends[documents] - spans, spans, length, len(prefix))
        return {}

    def load_rows(name: str) -> Packed:
        pieces, bounds = (np.load(folder / f"{name}-{part}.npy", "r") for part in ("pieces", "bounds"))
        return Packed(shard.ids, pieces, bounds, prefix, shard.spans)

    counts = [len(documents) for documents in shard.sources.values()]
    key = [shard.folder.name, shard.digest, counts, held_out.digest, length]
    folder, _ = cached(shard.folder.parent, "rows", key, build)
    validation = {name: load_rows(f"validation-{number}") for number, name in enumerate(shard.sources)}
    return Split(load_rows("train"), validation)


def _save_rows(folder: Path, name: str, starts: np.ndarray, sizes: np.ndarray, length: int, prefix: int) -> None:
    pieces, counts = [], []
    for slab in np.array_split(np.arange(len(starts)), 1 + len(starts) // SLAB):
        packing = pack(starts[slab], sizes[slab], length, prefix)
        pieces.append(packing[1:].copy())
        counts.append(np.bincount(packing[0]))
    np.save(folder / f"{name}-pieces.npy", np.hstack(pieces))
    np.save(folder / f"{name}-bounds.npy", np.hstack([0, *counts]).cumsum())
