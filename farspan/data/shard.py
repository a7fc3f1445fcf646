"""Tokenized documents, memory-mapped."""

from pathlib import Path
from typing import Any

import numpy as np


class Shard:
    """The documents of one source, or of all the sources of a list, in the order that they were read."""

    def __init__(self, folder: Path, facts: dict[str, Any], names: tuple[str, ...]) -> None:
        self.folder, self.facts = folder, facts
        self.digest: str = facts["digest"]  # of the ids and the ends
        self.skipped: int = facts["skipped"]
        self.ids = np.asarray(np.memmap(folder / "ids.bin", facts["dtype"], "r"))
        self.ends = np.asarray(np.memmap(folder / "ends.bin", np.int64, "r"))  # of each document in `ids`
        self.hashes = np.asarray(np.memmap(folder / "hashes.bin", np.uint64, "r"))  # of each document's text
        self.commits: dict[str, str] = {}  # of each hub data set that was read

        # The numbers of each source's documents, by the source's name.
        self.sources: dict[str, range] = {}
        first = 0
        for name, source in zip(names, facts.get("sources", [{"documents": len(self.ends)}]), strict=False):
            self.sources[name] = range(first, first + source["documents"])
            first += source["documents"]

    @property
    def sizes(self) -> np.ndarray:
        return np.diff(self.ends, prepend=0)
