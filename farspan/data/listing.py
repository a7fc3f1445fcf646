"""The held-out documents as text, for reading and for `farspan eval perplexity`."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from farspan import store
from farspan.data.chat.tokens import IGNORED
from farspan.data.corpus import Corpus
from farspan.data.shard import Shard

FOLDER = "held-out"  # in the run folder


def clear(run: Path) -> None:
    for path in store.own(run / FOLDER).glob(f"*-{'[0-9a-f]' * 8}.jsonl"):
        path.unlink()


def write(run: Path, corpus: Corpus, again: bool) -> None:
    """A JSON Lines file for each source that has validation rows. Only with `again` is one that exists replaced."""
    for shard in (corpus.validation_shards or corpus.shards).values():
        for number, name in enumerate(shard.sources):
            if name not in corpus.validation:
                continue
            label = re.sub(r"\W+", "-", name, flags=re.ASCII)[-60:].strip("-") or "source"
            path = store.own_folder(run, FOLDER) / f"{label}-{number}-{shard.digest[:8]}.jsonl"
            if again or not path.exists():
                store.replace_file(path, _records(corpus, shard, name))


def _records(corpus: Corpus, shard: Shard, source: str) -> Iterator[bytes]:
    tokenizer, is_conversation = corpus.tokenizer, shard.is_conversation
    for number in corpus.held_out.documents_in(shard, source):
        start, end = (shard.ends[number - 1] if number else 0), shard.ends[number]
        record = {"source": source, "document": int(number) - shard.sources[source].start}
        if is_conversation[number]:
            ids = shard.ids[start:end].astype(np.int64)
            labels = np.where(shard.spans.targets(start, end - start), ids, IGNORED).tolist()
            fields = {"rendered": tokenizer.decode(ids.tolist()), "input_ids": ids.tolist(), "labels": labels}
            yield json.dumps(record | fields).encode() + b"\n"
            continue
        start += len(tokenizer.prefix)
        tail = corpus.held_out.tail_of(shard.hashes[number])
        if tail:
            start = max(start, end - tail)
        text = tokenizer.decode(shard.ids[start : end - 1].tolist())  # reading adds the end token again
        yield json.dumps(record | {"tail": bool(tail), "text": text}).encode() + b"\n"
