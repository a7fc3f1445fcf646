"""What `farspan prepare` says of a corpus."""

from typing import Any

import numpy as np

from farspan.config.data import Group, Source
from farspan.config.schema import Config
from farspan.data.corpus import Corpus
from farspan.data.hub import Address


def report(corpus: Corpus, config: Config) -> dict[str, Any]:
    local = [layer.window for layer in config.model.schedule if layer.window]
    window = int(np.max(local or config.model.window))
    train, validation = [split.train for split in corpus.splits.values()], list(corpus.validation.values())
    sizes = np.concatenate([np.zeros(0, np.int64), *(shard.sizes for shard in corpus.shards.values())])
    rows = sum(map(len, train))
    trained = sum(int(packed.pieces[1].sum()) for packed in train)
    sources = [_source(source, corpus, config) for source in config.data.sources]
    return {
        "documents": corpus.documents,
        "tokens": corpus.tokens,
        "targets": sum(int(packed.spans.count(*packed.pieces).sum()) for packed in train),
        "digest": corpus.digest,
        "skipped": sum(source.get("left_out", {}).get("empty", 0) for source in sources),
        "vocabulary": corpus.tokenizer.size,
        "length": config.data.length,
        "rows": rows,
        "validation_rows": sum(map(len, validation)),
        "padding": 1 - trained / (rows * config.data.room) if rows else 0.0,
        "window": window,
        "beyond_window": _beyond(sizes, window),
        "beyond_window_in_rows": sum(_beyond(packed.pieces[1], window) for packed in train + validation),
        "histogram": _histogram(sizes),
        "sources": sources,
    }


def _source(source: Source, corpus: Corpus, config: Config) -> dict[str, Any]:
    weights = config.data.mixture
    group = next(group for group in weights if source.name in group)
    share = weights[group] / sum(weights.values())
    if source.synthetic:
        return {"name": source.name, "share": share}

    shard = corpus.shards[group]
    span = shard.sources[source.name]
    sizes = shard.sizes[span.start : span.stop]
    too_long = int(shard.too_long(config.data.room)[span.start : span.stop].sum())
    return {
        "name": source.name,
        "share": share * int(sizes.sum()) / len(shard.ids),
        "passes": _rows_trained(corpus, config) * share / len(corpus.splits[group].train),
        "documents": len(sizes),
        "tokens": int(sizes.sum()),
        "median_length": int(np.median(sizes)) if len(sizes) else 0,
        "longest": int(sizes.max(initial=0)),
        "histogram": _histogram(sizes),
        "left_out": shard.left_out[source.name] | {"too_long": too_long},
        "commit": shard.commits.get(Address.of(source.path).branch) if source.on_hub else None,
    }


def _rows_trained(corpus: Corpus, config: Config) -> float:
    """In the whole stage. An epoch is as many rows as the text has, with the synthetic ones that come between."""
    if config.train.epochs is None:
        return config.train.steps * config.train.rows
    weights: dict[Group, float] = config.data.mixture
    share_of_text = sum(weights[group] for group in corpus.splits) / sum(weights.values())
    return config.train.epochs * sum(len(split.train) for split in corpus.splits.values()) / share_of_text


def _histogram(sizes: np.ndarray) -> list[dict[str, int]]:
    """Documents and tokens by length, in buckets up to each power of two.

    >>> _histogram(np.array([3, 4, 5]))
    [{'up_to': 4, 'documents': 2, 'tokens': 7}, {'up_to': 8, 'documents': 1, 'tokens': 5}]
    """
    _, powers = np.frexp(sizes - 1)
    buckets = enumerate(zip(np.bincount(powers), np.bincount(powers, sizes), strict=True))
    return [
        {"up_to": 2**power, "documents": int(documents), "tokens": int(tokens)}
        for power, (documents, tokens) in buckets
        if documents
    ]


def _beyond(sizes: np.ndarray, window: int) -> int:
    """How many tokens cannot see their document's first token through the window."""
    return int((sizes - window).clip(0).sum())
