"""Tokenized documents: how a shard is put together from its parts, and how it is read, memory-mapped."""

import json
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import BinaryIO

import numpy as np
import xxhash

from farspan import console, store
from farspan.config.data import Group
from farspan.data.cache import Facts
from farspan.data.chat.messages import listed_problems
from farspan.data.chat.spans import Spans
from farspan.data.parts import DOCUMENT, DOCUMENTS, IDS, MOST_PROBLEMS, PLACES, SPANS, Part, hashes_of
from farspan.data.read import Reader
from farspan.data.sources import Listing
from farspan.errors import require

# Beside IDS, each of these files holds one number for each document.
ENDS, EXACT_HASHES, HASHES = "ends.bin", "hashes.bin", "stripped-hashes.bin"
LEFT_OUT = "empty", "short", "binary", "ignored", "unfit"  # what is counted for each source, beside its documents


class Shard:
    """The documents of one source, or of all the sources of a list, in the order that they were read."""

    def __init__(self, folder: Path, facts: Facts, names: Group, commits: dict[str, str]) -> None:
        self.folder = folder
        self.digest: str = facts["digest"]  # of the ids, the ends and the spans
        self.commits = commits  # of each hub data set that was read
        self.ids = self._map(IDS, facts["dtype"])
        self.ends = self._map(ENDS, "int64")  # of each document in `ids`
        # Of each document's text. Copies that differ only in a final newline or the like have the same one.
        self.hashes = self._map(HASHES, "uint64")
        self.exact_hashes = self._map(EXACT_HASHES, "uint64")  # by which format 1 chose its validation documents
        self.spans = Spans(self._map(SPANS, "int64") if (folder / SPANS).exists() else np.zeros(0, np.int64))

        self.sources: dict[str, range] = {}  # the numbers of each source's documents, by its name
        self.left_out: dict[str, dict[str, int]] = {}
        self.problems: dict[str, list[str]] = {}  # with the first of each source's unfit conversations
        first = 0
        for name, counts in zip(names, facts["sources"], strict=True):
            self.sources[name] = range(first, first + counts["documents"])
            self.left_out[name] = {kind: counts.get(kind, 0) for kind in LEFT_OUT}
            self.problems[name] = counts.get("problems", [])
            first += counts["documents"]

    @property
    def sizes(self) -> np.ndarray:
        return np.diff(self.ends, prepend=0)

    @property
    def is_conversation(self) -> np.ndarray:
        """For each document."""
        if not len(self.spans.edges):
            return np.zeros(len(self.ends), bool)
        sizes = self.sizes
        return self.spans.in_conversation(self.ends - sizes, sizes)

    def too_long(self, length: int) -> np.ndarray:
        """For each document, whether it is a conversation that does not fit a row."""
        return self.is_conversation & (self.sizes > length)

    def place_of(self, conversation: int) -> str:
        """Where the document of this number was read."""
        with (self.folder / PLACES).open("rb") as lines:
            return json.loads(next(islice(lines, int(self.is_conversation[:conversation].sum()), None)))

    def _map(self, name: str, dtype: str) -> np.ndarray:
        return np.asarray(np.memmap(self.folder / name, dtype, "r"))


def assemble(sources: Sequence[Sequence[Part]], dtype: np.dtype, draft: Path) -> Facts:
    """Join the parts of each source, up to the document that reaches its budget."""
    counted, tokens = [], 0
    with (
        (draft / IDS).open("wb") as ids,
        (draft / ENDS).open("wb") as ends,
        (draft / EXACT_HASHES).open("wb") as exact_hashes,
        (draft / HASHES).open("wb") as hashes,
        (draft / SPANS).open("wb") as spans,
        (draft / PLACES).open("wb") as places,
    ):
        for parts in sources:
            listing = parts[0].listing
            counts: Facts = {"documents": 0, **dict.fromkeys(LEFT_OUT, 0), "ignored": listing.ignored, "problems": []}
            budget_end = tokens + (listing.source.max_tokens or np.inf)
            for part in parts:
                if tokens >= budget_end:
                    break
                state = part.state
                documents = np.frombuffer(b"".join(part.chunks(DOCUMENTS, state.files[DOCUMENTS][0])), DOCUMENT)
                starts = tokens + documents["size"].cumsum() - documents["size"]
                documents = documents[starts < budget_end]
                size = int(documents["size"].sum())

                ids.writelines(part.chunks(IDS, size * dtype.itemsize))
                ends.write((tokens + documents["size"].cumsum()).tobytes())
                exact_hashes.write(documents["exact"].tobytes())
                hashes.write(documents["hash"].tobytes())
                spans.write((tokens + _copy_places(part, documents["size"], places)).tobytes())
                tokens += size
                counts["documents"] += len(documents)
                counts["empty"] += state.position.empty
                counts["binary"] += state.position.binary
                counts["short"] += state.short
                counts["unfit"] += state.unfit
                counts["problems"] = [*counts["problems"], *state.problems][:MOST_PROBLEMS]
            counted.append(counts)
    if not (draft / SPANS).stat().st_size:  # a shard of plain text has neither file, as in format 1
        (draft / SPANS).unlink()
        (draft / PLACES).unlink()
    require(tokens, "; ".join(_why_empty(parts[0].listing, x) for parts, x in zip(sources, counted, strict=True)))
    return {"dtype": dtype.str, "sources": counted, "digest": _digest(draft, dtype)}


def _copy_places(part: Part, sizes: np.ndarray, places: BinaryIO) -> np.ndarray:
    """Those of the conversations among a part's first documents, of these sizes. Gives the edges of their targets."""
    edges = np.frombuffer(b"".join(part.chunks(SPANS, part.state.files[SPANS][0])), np.int64)
    if len(edges):
        conversations = Spans(edges).in_conversation(sizes.cumsum() - sizes, sizes).sum()
        with (part.folder / PLACES).open("rb") as lines:
            places.writelines(islice(lines, int(conversations)))
    return edges[edges <= sizes.sum()]


def _why_empty(listing: Listing, counts: Facts) -> str:
    source = listing.source
    if counts["unfit"]:
        return listed_problems(source.name, counts["unfit"], counts["unfit"] + counts["short"], counts["problems"])
    if counts["short"]:
        return f"all {counts['short']:,} documents of {source.path} are under min_length={source.min_length}; lower it"
    return f"{source.name} holds no text (empty documents: {counts['empty']:,}); check data.path and data.column"


def _digest(folder: Path, dtype: np.dtype) -> str:
    """The ids count as 32 bits each, however they are stored."""
    digest = ""
    for name, stored, hashed in ((IDS, dtype, np.dtype(np.uint32)), (ENDS, np.dtype(np.int64), np.dtype(np.int64))):
        running = xxhash.xxh3_128()
        with (folder / name).open("rb") as file:
            while chunk := file.read(2**20):
                running.update(np.frombuffer(chunk, stored).astype(hashed).data)
        digest += running.hexdigest()
    if (folder / SPANS).exists():
        digest += store.checksum(folder / SPANS)
    return digest


def upgrade(listings: Sequence[Listing] | None, sources: int, folder: Path, facts: Facts) -> Facts | None:
    """Add to a shard of format 1 what it lacks. None if it is damaged, or if its files were misread.

    The files are read again, but not tokenized. Hub data sets, whose commit was not kept, have no `listings`.
    """
    if _digest(folder, np.dtype(facts["dtype"])) != facts["digest"]:
        return None
    stored = np.fromfile(folder / EXACT_HASHES, np.uint64)
    if listings is None:
        stored.tofile(folder / HASHES)
        counted = [{"documents": len(stored), "empty": facts["skipped"]}, *[{"documents": 0}] * (sources - 1)]
        return facts | {"sources": counted}

    console.say(f"checking {folder}, which an earlier release prepared, against its files")
    counted, found = [], []
    for listing in listings:
        reader = Reader(listing)
        texts = (text.encode() if isinstance(text, str) else b"" for text in reader)  # it held no conversation
        found.append(np.fromiter(map(hashes_of, texts), np.dtype((np.uint64, 2))))
        counted.append({"documents": len(found[-1]), "empty": reader.position.empty})
    exact_hashes, hashes = np.concatenate(found).T
    if not np.array_equal(exact_hashes, stored):
        return None
    hashes.tofile(folder / HASHES)
    return facts | {"sources": counted}
