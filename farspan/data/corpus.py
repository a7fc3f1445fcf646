"""Prepared data, memory-mapped."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from farspan.config.schema import Config, DataConfig
from farspan.data.cache import cached, fingerprint
from farspan.data.pack import pack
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


class Shard:
    """The tokenized documents of one source, or of all the sources of a list."""

    def __init__(self, folder: Path, facts: dict[str, Any]) -> None:
        self.folder, self.digest, self.skipped = folder, facts["digest"], facts["skipped"]
        self.ids = np.asarray(np.memmap(folder / "ids.bin", facts["dtype"], "r"))
        self.ends = np.asarray(np.memmap(folder / "ends.bin", np.int64, "r"))

    @property
    def sizes(self) -> np.ndarray:
        return np.diff(self.ends, prepend=0)

    def packed(self, data: DataConfig) -> tuple[Packed, Packed]:
        """The training rows and the validation rows."""
        total = len(self.ends)
        count = min(max(round(data.validation * total), 1), total - 1) if data.validation else 0

        def build(draft: Path) -> dict[str, Any]:
            # Chosen by a hash of the text, so that other seeds, orders and stages hold out the same documents.
            held, sizes = np.zeros(total, bool), self.sizes
            dominant = sizes > max(len(self.ids) / 4, np.median(sizes))  # such as a book beside its README
            held[np.lexsort((np.fromfile(self.folder / "hashes.bin", np.uint64), dominant))[:count]] = True
            for split, chosen in (("train", ~held), ("validation", held)):
                pieces, counts = [], []
                for slab in np.array_split(np.flatnonzero(chosen), 1 + chosen.sum() // SLAB):
                    packing = pack(self.ends[slab] - sizes[slab], sizes[slab], data.length)
                    pieces.append(packing[1:].copy())
                    counts.append(np.bincount(packing[0]))
                np.save(draft / f"{split}-pieces.npy", np.hstack(pieces))
                np.save(draft / f"{split}-bounds.npy", np.hstack([0, *counts]).cumsum())
            return {}

        folder, _ = cached(self.folder.parent, "rows", [self.folder.name, data.length, count], build)
        train, validation = (
            Packed(self.ids, *(np.load(folder / f"{split}-{part}.npy", "r") for part in ("pieces", "bounds")))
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

    def report(self, config: Config) -> dict[str, Any]:
        local = [layer.window for layer in config.model.schedule if layer.window]
        window = int(np.max(local or config.model.window))
        shards = self.shards.values()
        splits = [shard.packed(config.data) for shard in shards]
        sizes = np.concatenate([np.zeros(0, np.int64), *(shard.sizes for shard in shards)])
        rows = sum(len(train) for train, _ in splits)
        trained = sum(int(train.pieces[1].sum()) for train, _ in splits)
        powers = np.bincount(np.frexp(sizes - 1)[1]), np.bincount(np.frexp(sizes - 1)[1], sizes)
        return {
            "documents": self.documents,
            "tokens": self.tokens,
            "digest": self.digest,
            "skipped": sum(shard.skipped for shard in shards),
            "vocabulary": self.tokenizer.size,
            "length": config.data.length,
            "rows": rows,
            "validation_rows": sum(len(validation) for _, validation in splits),
            "padding": 1 - trained / (rows * config.data.length) if rows else 0.0,
            "window": window,
            "beyond_window": _beyond(sizes, window),
            "beyond_window_in_rows": sum(_beyond(split.pieces[1], window) for both in splits for split in both),
            "histogram": [
                {"up_to": 2**power, "documents": int(documents), "tokens": int(tokens)}
                for power, (documents, tokens) in enumerate(zip(*powers, strict=True))
                if documents
            ],
        }


def _beyond(sizes: np.ndarray, window: int) -> int:
    """How many tokens cannot see their document's first token through the window."""
    return int((sizes - window).clip(0).sum())
