"""A source is tokenized in parts of a few files. A part is a log on disk, which any process can take up and extend."""

import json
import shutil
import time
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass, field, replace
from itertools import accumulate, groupby
from pathlib import Path

import numpy as np
import xxhash

from farspan import store
from farspan.data import encode
from farspan.data.cache import fingerprint
from farspan.data.chat.messages import Unfit
from farspan.data.chat.render import Rendered
from farspan.data.chat.spans import edges_of
from farspan.data.chat.tokens import Conversation, tokenize_all
from farspan.data.encode import Encoder
from farspan.data.read import Position, Reader, folder_of
from farspan.data.sources import File, Listing
from farspan.errors import UserError, require

PART = 2**26  # bytes of files, at least
IN_FLIGHT = 2**26  # bytes of text that wait for a thread, beyond which no more is read
SAVE_EVERY = 1.0  # seconds; what comes from the hub is saved after every batch
IDS, DOCUMENTS, STATE = "ids.bin", "documents.bin", "state.json"
# Of conversations alone: the edges of their runs of targets in IDS, and a line of JSON with the place of each.
SPANS, PLACES = "spans.bin", "places.jsonl"
MOST_PROBLEMS = 5  # that are kept, of a source's unfit conversations
# What is kept of each document: its tokens, a hash of its text, and one of its text without the whitespace around it.
DOCUMENT = np.dtype([("size", np.int64), ("exact", np.uint64), ("hash", np.uint64)])


@dataclass
class State:
    """How far a part has come. Its files may hold more, which a kill left and which is then dropped."""

    position: Position = field(default_factory=Position)
    documents: int = 0
    tokens: int = 0
    short: int = 0  # documents under min_length
    unfit: int = 0  # conversations that cannot be trained on
    problems: list[str] = field(default_factory=list)  # with the first of those
    finished: bool = False
    files: dict[str, tuple[int, int]] = field(default_factory=dict)  # the size and CRC of each


@dataclass(frozen=True)
class Tokenized:
    """A batch of documents."""

    ids: np.ndarray
    documents: np.ndarray  # of DOCUMENT
    short: int
    edges: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))  # of the runs of targets in `ids`
    places: Sequence[str] = ()  # of the conversations
    problems: Sequence[str] = ()  # one for each conversation that was left out as unfit


def hashes_of(text: bytes) -> tuple[int, int]:
    """The `exact` and `hash` of a DOCUMENT."""
    exact, stripped = xxhash.xxh3_64_digest(text), xxhash.xxh3_64_digest(text.strip())
    return int.from_bytes(exact, "little"), int.from_bytes(stripped, "little")


def tokenize(documents: Sequence[bytes | Conversation], encoder: Encoder, min_length: int) -> Tokenized:
    texts = [document for document in documents if isinstance(document, bytes)]
    if len(texts) == len(documents):
        return _tokenize_texts(texts, encoder, min_length)
    chats = iter(tokenize_all([x for x in documents if isinstance(x, Conversation)], encoder.tokenizer))
    each = []
    for document in documents:
        if isinstance(document, bytes):
            each.append(_tokenize_texts([document], encoder, min_length))
        else:
            each.append(_of_chat(document.place, next(chats), encoder.dtype, min_length))
    starts = accumulate((len(one.ids) for one in each), initial=0)
    return Tokenized(
        np.concatenate([one.ids for one in each]),
        np.concatenate([one.documents for one in each]),
        sum(one.short for one in each),
        np.concatenate([one.edges + start for one, start in zip(each, starts, strict=False)]),
        [place for one in each for place in one.places],
        [problem for one in each for problem in one.problems],
    )


def _of_chat(place: str, result: tuple[Rendered, bytes] | Unfit, dtype: np.dtype, min_length: int) -> Tokenized:
    nothing = np.zeros(0, dtype), np.zeros(0, DOCUMENT)
    if isinstance(result, Unfit):
        return Tokenized(*nothing, short=0, problems=[f"{place} {result}"])
    (ids, targets), identity = result
    if len(ids) < min_length:
        return Tokenized(*nothing, short=1)
    document = np.array([(len(ids), *hashes_of(identity))], DOCUMENT)
    return Tokenized(ids.astype(dtype), document, 0, edges_of(targets), [place])


def _tokenize_texts(texts: list[bytes], encoder: Encoder, min_length: int) -> Tokenized:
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
            try:
                for chunk in self.chunks(name, size):
                    crc = zlib.crc32(chunk, crc)
            except UserError:
                return False
            if crc != wanted:
                return False
        return True

    def discard(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
        self._state = State()

    def chunks(self, name: str, size: int) -> Iterator[bytes]:
        """The first `size` bytes of one of its files."""
        path = self.folder / name
        if path.exists():
            with path.open("rb") as file:
                while size and (chunk := file.read(min(size, 2**24))):
                    size -= len(chunk)
                    yield chunk
        require(not size, f"{path} was removed or cut short while it was in use; run again")

    def extend(self, encoder: Encoder, limit: float, threads: int, saved: Callable[[], None]) -> None:
        """Go on until the part ends or holds `limit` tokens. The caller holds its lock, and is told of each save."""
        state = replace(self.state, files=dict(self.state.files))
        self.folder.mkdir(parents=True, exist_ok=True)
        for name in (IDS, DOCUMENTS, SPANS, PLACES):
            with (self.folder / name).open("ab") as file:
                file.truncate(state.files.setdefault(name, (0, 0))[0])

        reader = Reader(self.listing, self.files, state.position, self.folder / "fetched")
        last_save, wait = time.monotonic(), 0 if self.listing.commit else SAVE_EVERY
        for batch, position, finished in self._batches(reader, encoder, limit - state.tokens, threads):
            self._append(IDS, batch.ids, state)
            self._append(DOCUMENTS, batch.documents, state)
            if batch.places:
                self._append(SPANS, state.tokens + batch.edges, state)
                lines = "".join(json.dumps(place) + "\n" for place in batch.places)
                self._append(PLACES, np.frombuffer(lines.encode(), np.uint8), state)
            state.unfit += len(batch.problems)
            state.problems = [*state.problems, *batch.problems][:MOST_PROBLEMS]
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
        for name, (size, _) in state.files.items():
            if size:
                store.sync(self.folder / name)
        saved = asdict(state)
        store.replace_file(self.folder / STATE, json.dumps([saved, fingerprint(saved)]))


def _take(documents: Iterator[str | Conversation], size: float) -> tuple[list[bytes | Conversation], int, bool]:
    """Documents of about `size` bytes in all, their true size, and whether they are the last."""
    texts, taken = list[bytes | Conversation](), 0
    for text in documents:
        texts.append(text.encode() if isinstance(text, str) else text)
        taken += len(texts[-1]) + 2  # the start and end tokens
        if taken >= size:
            return texts, taken, False
    return texts, taken, True
