"""What `farspan prepare` says of a corpus."""

from typing import Any

import numpy as np

from farspan.config.schema import Config
from farspan.data.corpus import Corpus


def report(corpus: Corpus, config: Config) -> dict[str, Any]:
    local = [layer.window for layer in config.model.schedule if layer.window]
    window = int(np.max(local or config.model.window))
    shards = corpus.shards.values()
    train, validation = [split.train for split in corpus.splits.values()], list(corpus.validation.values())
    sizes = np.concatenate([np.zeros(0, np.int64), *(shard.sizes for shard in shards)])
    rows = sum(map(len, train))
    trained = sum(int(packed.pieces[1].sum()) for packed in train)
    powers = np.bincount(np.frexp(sizes - 1)[1]), np.bincount(np.frexp(sizes - 1)[1], sizes)
    return {
        "documents": corpus.documents,
        "tokens": corpus.tokens,
        "digest": corpus.digest,
        "skipped": sum(shard.skipped for shard in shards),
        "vocabulary": corpus.tokenizer.size,
        "length": config.data.length,
        "rows": rows,
        "validation_rows": sum(map(len, validation)),
        "padding": 1 - trained / (rows * config.data.length) if rows else 0.0,
        "window": window,
        "beyond_window": _beyond(sizes, window),
        "beyond_window_in_rows": sum(_beyond(packed.pieces[1], window) for packed in train + validation),
        "histogram": [
            {"up_to": 2**power, "documents": int(documents), "tokens": int(tokens)}
            for power, (documents, tokens) in enumerate(zip(*powers, strict=True))
            if documents
        ],
    }


def _beyond(sizes: np.ndarray, window: int) -> int:
    """How many tokens cannot see their document's first token through the window."""
    return int((sizes - window).clip(0).sum())
