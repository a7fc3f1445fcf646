"""What a checkpoint of format 1 left unsaid, worked out once when its run resumes."""

from collections.abc import Sequence

import numpy as np

from farspan.config.data import DataConfig
from farspan.data.cache import fingerprint
from farspan.data.corpus import Corpus
from farspan.data.shard import Shard
from farspan.data.validation import HeldOut


def held_out(begun: Sequence[Corpus]) -> HeldOut:
    """The documents that some source held out, and of which no stage that has begun had a copy for training."""
    held, trained, digests = [np.zeros(0, np.uint64)], [np.zeros(0, np.uint64)], []
    for corpus in begun:
        for shard in corpus.shards.values():
            chosen = _chosen(shard, corpus.data)
            held.append(shard.hashes[chosen])
            trained.append(shard.hashes[~chosen])
            digests.append(shard.digest)
    documents = np.setdiff1d(np.concatenate(held), np.concatenate(trained))
    seen = np.unique(np.concatenate(held + trained).astype(np.uint32))
    return HeldOut(documents, {}, tuple(digests), seen)


def _chosen(shard: Shard, data: DataConfig) -> np.ndarray:
    """Whether each document was held out. Its prepared rows say so, or else the rule that would make them again."""
    total = len(shard.ends)
    count = min(max(round(data.validation * total), 1), total - 1) if data.validation else 0
    rows = shard.folder.with_name(f"rows-{fingerprint([1, [shard.folder.name, data.length, count]])}")
    chosen = np.zeros(total, bool)
    if rows.exists():
        starts, _ = np.load(rows / "validation-pieces.npy")
        chosen[np.searchsorted(shard.ends, starts, "right")] = True
    else:
        dominant = shard.sizes > max(len(shard.ids) / 4, np.median(shard.sizes))
        chosen[np.lexsort((shard.hashes, dominant))[:count]] = True
    return chosen
