"""From the sources of a config to their tokenizer and their shards."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from farspan import console, store
from farspan.config.data import HUB, SYNTHETIC, DataConfig, Group
from farspan.config.schema import Config
from farspan.data.cache import cached, fingerprint
from farspan.data.encode import Encoder
from farspan.data.read import documents, texts
from farspan.data.shard import Shard
from farspan.data.sources import files
from farspan.data.tokenizer import Tokenizer
from farspan.data.vocabulary import tokenizer_for
from farspan.errors import require

SAMPLE, SAMPLE_PER_DOCUMENT = 2**24, 2**20  # characters that a new tokenizer learns from


class Sources:
    """`commits` is for a run that resumes: the commit at which it read each hub data set, from `Shard.commits`."""

    def __init__(self, config: Config, commits: dict[str, str] | None = None) -> None:
        self.config, self.data = config, config.data
        self.root = Path(
            self.data.cache or Path(config.run.dir).expanduser().resolve().parent / "prepared"
        ).expanduser()
        self.groups = [group for group in self.data.mixture if not _synthetic(group[0])]

    def tokenizer(self) -> Tokenizer:
        data = self.data
        if tokenizer := tokenizer_for(self.config):
            if data.vocab_size != DataConfig.vocab_size:
                name = data.tokenizer or self.config.model.pretrained
                console.warn(f"data.vocab_size={data.vocab_size} is for a tokenizer trained here; using that of {name}")
            return tokenizer
        if not self.groups:
            return Tokenizer.train([], 257)
        key = [*map(self._key, self.groups), data.vocab_size]
        return Tokenizer.load(cached(self.root, "tokenizer", key, partial(_train, self.groups, data))[0])

    def shards(self, tokenizer: Tokenizer) -> dict[Group, Shard]:
        """One for each group of `data.mixture` that is not synthetic."""
        return {group: self._shard(group, tokenizer) for group in self.groups}

    def validation_shards(self, tokenizer: Tokenizer) -> dict[str, Shard]:
        """One for each source of `data.validation_path`, by its name."""
        return {source.name: self._shard((source.path,), tokenizer) for source in self.data.validation_sources}

    def _key(self, group: Group) -> list[str]:
        return [_content(source, self.root) for source in group] + [self.data.column, self.data.encoding]

    def _shard(self, group: Group, tokenizer: Tokenizer) -> Shard:
        build = partial(_tokenize, group, self.data, tokenizer)
        return Shard(*cached(self.root, "tokens", [self._key(group), tokenizer.digest], build), group)


def _synthetic(source: str) -> bool:
    if source.startswith(SYNTHETIC):
        from farspan.data.synthetic import TASKS  # imports torch

        known = [SYNTHETIC + task for task in TASKS]
        require(source in known, f"data.path names {source}, which does not exist; use one of {known}")
    return source.startswith(SYNTHETIC)


def _stamps(source: str) -> list[tuple[str, int, int, int]]:
    stats = {str(file.absolute()): file.stat() for file in files(source)}
    return [(name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats.items()]


def _content(source: str, root: Path) -> str:
    """A hash of what the source holds. Its files are read again only when their names, sizes or times change."""

    def build(_: Path) -> dict[str, Any]:
        hashes = []
        for file in files(source):
            require(file.is_file(), f"{file} is a pipe or a device, and data is read twice; save it to a file")
            hashes.append([file.suffixes[-2:], store.checksum(file)])  # the suffixes decide how it is read
        return {"content": fingerprint(hashes)}

    stamps = _stamps(source)
    if source.startswith(HUB):
        return fingerprint([source, stamps])
    return cached(root, "files", stamps, build)[1]["content"]


def _train(groups: list[Group], data: DataConfig, draft: Path) -> dict[str, Any]:
    sample = []
    for group in groups:
        room = SAMPLE // len(groups)
        for text in (text for source in group for text in documents(source, data.column, data.encoding)):
            sample.append(text[:SAMPLE_PER_DOCUMENT])
            if (room := room - len(sample[-1])) <= 0:
                break
    console.say(f"training a tokenizer of {data.vocab_size:,} tokens on {sum(map(len, sample)):,} characters")
    tokenizer = Tokenizer.train(sample, data.vocab_size)
    if sample and tokenizer.size < data.vocab_size:
        console.warn(f"the text is enough for only {tokenizer.size:,} tokens of data.vocab_size={data.vocab_size}")
    tokenizer.save(draft)
    return {}


def _tokenize(group: Group, data: DataConfig, tokenizer: Tokenizer, draft: Path) -> dict[str, Any]:
    name, stamps = ", ".join(group), [_stamps(source) for source in group]
    size = sum(size for each in stamps for _, size, _, _ in each) if all(stamps) else None  # the hub gives none
    console.say(f"tokenizing {name}" + (f" ({console.size(size)})" if size else ""))
    encoder, skipped, tokens = Encoder(tokenizer), 0, 0
    sources: list[dict[str, int]] = []
    id_hash, end_hash = xxhash.xxh3_128(), xxhash.xxh3_128()
    with (
        console.progress() as bar,
        (draft / "ids.bin").open("wb") as id_file,
        (draft / "ends.bin").open("wb") as end_file,
        (draft / "hashes.bin").open("wb") as hash_file,
    ):
        advance = partial(bar.advance, bar.add_task("tokenizing", total=size))

        def stream() -> Iterator[bytes]:
            nonlocal skipped
            for source in group:
                sources.append({"documents": 0})
                for text in map(str.encode, texts(source, data.column, data.encoding, advance)):
                    skipped += not text
                    if text:
                        sources[-1]["documents"] += 1
                        hash_file.write(xxhash.xxh3_64_digest(text))
                        yield text

        for ids, ends in encoder(stream()):
            id_file.write(ids.data)
            id_hash.update(ids.astype(np.uint32).data)
            end_file.write((ends + tokens).data)
            end_hash.update((ends + tokens).data)
            tokens += len(ids)
    require(tokens, f"{name} holds no text (empty documents: {skipped:,}); check data.path and data.column")
    require(stamps == [_stamps(source) for source in group], f"{name} changed while it was read; run again")
    return {
        "dtype": encoder.dtype.str,
        "skipped": skipped,
        "sources": sources,
        "digest": id_hash.hexdigest() + end_hash.hexdigest(),
    }
