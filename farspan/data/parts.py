"""A source is tokenized in parts of a few files. A part is a log on disk, which any process can take up and extend."""

import json
import shutil
import time
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass, field, replace
from itertools import groupby
from pathlib import Path

import numpy as np
import xxhash

from farspan import store
from farspan.data import encode
from farspan.data.cache import fingerprint
from farspan.data.encode import Encoder
from farspan.data.read import Position, Reader, folder_of
from farspan.data.sources import File, Listing

PART = 2**26  # bytes of files, at least
IN_FLIGHT = 2**26  # bytes of text that wait for a thread, beyond which no more is read
SAVE_EVERY = 1.0  # seconds; what comes from the hub is saved after every batch
IDS, DOCUMENTS, STATE = "ids.bin", "documents.bin", "state.json"
# What is kept of each document: its tokens, a hash of its text, and one of its text without the whitespace around it.
DOCUMENT = np.dtype([("size", np.int64), ("exact", np.uint64), ("hash", np.uint64)])


@dataclass
class State:
    """How far a part has come. Its files may hold more, which a kill left and which is then dropped."""

    position: Position = field(default_factory=Position)
    documents: int = 0
    tokens: int = 0
    short: int = 0  # documents under min_length
    finished: bool = False
    files: dict[str, tuple[int, int]] = field(default_factory=dict)  # the size and CRC of each


@dataclass(frozen=True)
class Tokenized:
    """A batch of documents."""

    ids: np.ndarray
    documents: np.ndarray  # of DOCUMENT
    short: int


def hashes_of(text: bytes) -> tuple[int, int]:
    """The `exact` and `hash` of a DOCUMENT."""
    exact, stripped = xxhash.xxh3_64_digest(text), xxhash.xxh3_64_digest(text.strip())
    return int.from_bytes(exact, "little"), int.from_bytes(stripped, "little")


def tokenize(texts: list[bytes], encoder: Encoder, min_length: int) -> Tokenized:
    ids, sizes = encoder.whole(texts)
    documents = np.array([(size, *hashes_of(text)) for size, text in zip(sizes.tolist(), texts, strict=True)], DOCUMENT)
    kept = sizes >= min_length
    if not kept.all():
        ids, documents = ids[np.repeat(kept, sizes)], documents[kept]
    return Tokenized(ids, documents, len(texts) - len(documents))


def parts_of(listing: Listing, work: Path, tokenizer: str) -> list["Part"]:
    """A document never spans two parts, so a source that is joined by a field is one part."""
    source = listing.source
    if source.join == "folder":
        units = [list(files) for _, files in groupby(listing.files, folder_of)]
    elif source.join:
        units = [listing.files]
    else:
        units = [[file] for file in listing.files]

    groups: list[list[File]] = [[]]
    size = 0
    for unit in units:
        if size >= PART:
            groups.append([])
            size = 0
        groups[-1] += unit
        size += sum(file.size for file in unit)
    options = [source.name, source.column, source.encoding, source.min_length, source.join, tokenizer]
    return [Part(work / fingerprint([options, [file.stamp for file in files]]), listing, files) for files in groups]


class Part:
    def __init__(self, folder: Path, listing: Listing, files: list[File]) -> None:
        self.folder, self.listing, self.files = folder, listing, files
        self.size = sum(file.size for file in files)
        # Bytes of text in a batch, which a kill may lose a few of. A small hub data set gets small ones.
        self.batch_size = encode.BLOCK * 7 // 8
        if listing.commit:
            self.batch_size = min(self.batch_size, max(listing.size // 128, 2**16))
        self._state = State()

    @property
    def state(self) -> State:
        if not self._state.finished:
            try:
                saved, seal = json.loads((self.folder / STATE).read_bytes())
                sound = seal == fingerprint(saved)
            except (FileNotFoundError, ValueError, TypeError):
                sound = False
            self._state = State(**saved | {"position": Position(**saved["position"])}) if sound else State()
        return self._state

    def sound(self) -> bool:
        """Whether its files still hold what was written."""
        for name, (size, wanted) in self.state.files.items():
            crc = 0
            for chunk in self.chunks(name, size):
                crc = zlib.crc32(chunk, crc)
            if crc != wanted:
                return False
        return True

    def discard(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
        self._state = State()

    def chunks(self, name: str, size: int) -> Iterator[bytes]:
        """The first `size` bytes of one of its files."""
        if (self.folder / name).exists():
            with (self.folder / name).open("rb") as file:
                while size and (chunk := file.read(min(size, 2**24))):
                    size -= len(chunk)
                    yield chunk

    def extend(self, encoder: Encoder, limit: float, threads: int, saved: Callable[[], None]) -> None:
        """Go on until the part ends or holds `limit` tokens. The caller holds its lock, and is told of each save."""
        state = replace(self.state, files=dict(self.state.files))
        self.folder.mkdir(parents=True, exist_ok=True)
        for name in (IDS, DOCUMENTS):
            with (self.folder / name).open("ab") as file:
                file.truncate(state.files.setdefault(name, (0, 0))[0])

        reader = Reader(self.listing, self.files, state.position, self.folder / "fetched")
        last_save, wait = time.monotonic(), 0 if self.listing.commit else SAVE_EVERY
        for batch, position, finished in self._batches(reader, encoder, limit - state.tokens, threads):
            self._append(IDS, batch.ids, state)
            self._append(DOCUMENTS, batch.documents, state)
            state.documents += len(batch.documents)
            state.tokens += len(batch.ids)
            state.short += batch.short
            state.position, state.finished = position, finished
            if finished or state.tokens >= limit or time.monotonic() >= last_save + wait:
                self._save(state)
                reader.forget(position)
                last_save = time.monotonic()
                saved()

    def _batches(
        self, reader: Reader, encoder: Encoder, wanted: float, threads: int
    ) -> Iterator[tuple[Tokenized, Position, bool]]:
        """In order, each with the position after it and whether it is the last. This thread reads, and others encode.

        A byte makes about one token at most, so reading no more bytes than tokens are `wanted` never reads too far.
        """
        documents, min_length = iter(reader), self.listing.source.min_length or 0
        jobs: deque[tuple[Future[Tokenized], int, Position, bool]] = deque()
        waiting, finished = 0, False  # bytes in the jobs, and whether the reader has ended
        with ThreadPoolExecutor(threads) as pool:
            while wanted > 0 and (jobs or not finished):
                room = min(wanted, IN_FLIGHT) - waiting
                if not finished and room > 0 and len(jobs) <= threads and not (jobs and jobs[0][0].done()):
                    texts, size, finished = _take(documents, min(room, self.batch_size))
                    jobs.append((pool.submit(tokenize, texts, encoder, min_length), size, reader.position, finished))
                    waiting += size
                else:
                    job, size, position, last = jobs.popleft()
                    batch = job.result()
                    waiting, wanted = waiting - size, wanted - len(batch.ids)
                    yield batch, position, last

    def _append(self, name: str, values: np.ndarray, state: State) -> None:
        size, crc = state.files[name]
        content = values.view(np.uint8).data
        with (self.folder / name).open("ab") as file:
            file.write(content)
        state.files[name] = size + values.nbytes, zlib.crc32(content, crc)

    def _save(self, state: State) -> None:
        for name in state.files:
            store.sync(self.folder / name)
        saved = asdict(state)
        store.replace_file(self.folder / STATE, json.dumps([saved, fingerprint(saved)]))


def _take(documents: Iterator[str], size: float) -> tuple[list[bytes], int, bool]:
    """Documents of about `size` bytes in all, their true size, and whether they are the last."""
    texts, taken = [], 0
    for text in documents:
        texts.append(text.encode())
        taken += len(texts[-1]) + 2  # the start and end tokens
        if taken >= size:
            return texts, taken, False
    return texts, taken, True
