"""Tokenized documents: how a shard is put together from its parts, and how it is read, memory-mapped."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import xxhash

from farspan import console
from farspan.config.data import Group
from farspan.data.cache import Facts
from farspan.data.parts import DOCUMENT, DOCUMENTS, IDS, Part, hashes_of
from farspan.data.read import Reader
from farspan.data.sources import Listing
from farspan.errors import require

# Beside IDS, each of these files holds one number for each document.
ENDS, EXACT_HASHES, HASHES = "ends.bin", "hashes.bin", "stripped-hashes.bin"
LEFT_OUT = "empty", "short", "binary", "ignored"  # what is counted for each source, beside its documents


class Shard:
    """The documents of one source, or of all the sources of a list, in the order that they were read."""

    def __init__(self, folder: Path, facts: Facts, names: Group, commits: dict[str, str]) -> None:
        self.folder = folder
        self.digest: str = facts["digest"]  # of the ids and the ends
        self.commits = commits  # of each hub data set that was read
        self.ids = self._map(IDS, facts["dtype"])
        self.ends = self._map(ENDS, "int64")  # of each document in `ids`
        # Of each document's text. Copies that differ only in a final newline or the like have the same one.
        self.hashes = self._map(HASHES, "uint64")
        self.exact_hashes = self._map(EXACT_HASHES, "uint64")  # by which format 1 chose its validation documents

        self.sources: dict[str, range] = {}  # the numbers of each source's documents, by its name
        self.left_out: dict[str, dict[str, int]] = {}
        first = 0
        for name, counts in zip(names, facts["sources"], strict=True):
            self.sources[name] = range(first, first + counts["documents"])
            self.left_out[name] = {kind: counts.get(kind, 0) for kind in LEFT_OUT}
            first += counts["documents"]

    @property
    def sizes(self) -> np.ndarray:
        return np.diff(self.ends, prepend=0)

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
    ):
        for parts in sources:
            listing = parts[0].listing
            counts = {"documents": 0, "empty": 0, "short": 0, "binary": 0, "ignored": listing.ignored}
            budget_end = tokens + (listing.source.max_tokens or np.inf)
            for part in parts:
                if tokens >= budget_end:
                    break
                state = part.state
                documents = np.fromfile(part.folder / DOCUMENTS, DOCUMENT, state.documents)
                starts = tokens + documents["size"].cumsum() - documents["size"]
                documents = documents[starts < budget_end]
                size = int(documents["size"].sum())

                ids.writelines(part.chunks(IDS, size * dtype.itemsize))
                ends.write((tokens + documents["size"].cumsum()).tobytes())
                exact_hashes.write(documents["exact"].tobytes())
                hashes.write(documents["hash"].tobytes())
                tokens += size
                counts["documents"] += len(documents)
                counts["empty"] += state.position.empty
                counts["binary"] += state.position.binary
                counts["short"] += state.short
            counted.append(counts)
    require(tokens, "; ".join(_why_empty(parts[0].listing, x) for parts, x in zip(sources, counted, strict=True)))
    return {"dtype": dtype.str, "sources": counted, "digest": _digest(draft, dtype)}


def _why_empty(listing: Listing, counts: dict[str, int]) -> str:
    source = listing.source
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
        found.append(np.fromiter((hashes_of(text.encode()) for text in reader), np.dtype((np.uint64, 2))))
        counted.append({"documents": len(found[-1]), "empty": reader.position.empty})
    exact_hashes, hashes = np.concatenate(found).T
    if not np.array_equal(exact_hashes, stored):
        return None
    hashes.tofile(folder / HASHES)
    return facts | {"sources": counted}
