"""Whether prepared files are as they were written. A corpus takes long to read, so a node reads it once for a start."""

import json
import os
import platform
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path

from filelock import FileLock

from farspan import store

STARTED = time.time()  # the ranks of a run have all come this far before one of them opens any data
SHARED_FROM = 2**26  # bytes; a smaller folder is read sooner than agreed on


def checksums_of(folder: Path, names: list[str]) -> dict[str, str]:
    with ThreadPoolExecutor(4) as pool:
        return dict(zip(names, pool.map(store.checksum, (folder / name for name in names)), strict=True))


def intact(folder: Path, checksums: dict[str, str]) -> bool:
    """A verdict holds until a file is written or replaced, and never for a process that starts after it."""
    stats = [(folder / name).stat() for name in checksums]
    stamps = [[stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns] for stat in stats]
    is_large = sum(stat.st_size for stat in stats) >= SHARED_FROM
    return _once_in_a_process(folder.absolute(), json.dumps([checksums, stamps]), is_large)


@cache
def _once_in_a_process(folder: Path, state: str, is_large: bool) -> bool:
    if is_large:
        with suppress(OSError):  # in a cache that is read-only or full, each process checks for itself
            return _once_on_a_node(folder, state)
    return _read(folder, state)


def _once_on_a_node(folder: Path, state: str) -> bool:
    """The first to come reads the files and leaves a note. The others wait for it."""
    note = folder.with_name(f".{folder.name}.checked-{platform.node()}-{os.getuid()}")
    with FileLock(f"{note}.lock"):
        with suppress(FileNotFoundError, ValueError, TypeError):
            noted_state, noted_at, verdict = json.loads(note.read_bytes())
            if noted_state == state and STARTED < noted_at <= time.time():
                return verdict
        verdict = _read(folder, state)
        store.replace_file(note, json.dumps([state, time.time(), verdict]))
        return verdict


def _read(folder: Path, state: str) -> bool:
    checksums, _ = json.loads(state)
    return checksums == checksums_of(folder, list(checksums))
