"""Sharing the parts of a shard among processes.

Whoever wants a shard works on it: the ranks of a run, a `farspan prepare` on each node, and the workers that those
start for their spare cores. Each takes the first part that is needed and not locked. They share only the cache.
"""

import fcntl
import math
import os
import pickle
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
from filelock import FileLock

from farspan import console, launcher
from farspan.data import parts
from farspan.data.cache import acquire, writing
from farspan.data.encode import Encoder
from farspan.data.parts import Part
from farspan.data.sources import Listing
from farspan.data.tokenizer import Tokenizer

MOST_THREADS, MOST_PROCESSES = 8, 32  # more threads only queue for the GIL, and a process takes about 400 MB
SAY_EVERY = 30  # seconds between lines of progress, where there is no terminal
MOST_TOKENS_PER_BYTE = 4  # of compressed text; assumed until some of it has been tokenized


@dataclass(frozen=True)
class Job:
    """The tokenizing of some sources into parts under `work`, for the folder `shard`."""

    parts: list[list[Part]]  # for each source
    tokenizer: Tokenizer
    work: Path
    shard: Path

    @contextmanager
    def using_parts(self) -> Iterator[None]:
        """Once the shard is whole, the last process to leave `work` deletes the shard's parts.

        Jobs for other shards may share the folder, and even some parts, so each holds a shared lock on it.
        """
        with self.work.with_name(f".lock{self.work.name}").open("a+b") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH)
            yield
            fcntl.flock(lock, fcntl.LOCK_UN)
            with suppress(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if self.shard.exists():
                    self._delete_parts()

    def _delete_parts(self) -> None:
        for each in self.parts:
            for part in each:
                part.discard()
        for lock in self.work.glob("*.lock"):
            lock.unlink()
        with suppress(OSError):  # it still holds the parts of a job that was stopped
            self.work.rmdir()

    def run(self) -> None:
        """Return once every part that the shard needs is there, whoever made it."""
        cores = max(1, _cores() // launcher.local_size())
        enough = sum(min(len(each), _expected_size(each[0].listing) // parts.PART + 1) for each in self.parts)
        processes = max(1, min(cores // 2, enough, MOST_PROCESSES))
        threads = min(cores // processes, MOST_THREADS)
        with self._workers(processes - 1, threads):
            self.work_on(threads)

    def work_on(self, threads: int) -> None:
        encoder = Encoder(self.tokenizer)
        with writing(self.shard):
            for each in self.parts:
                self._work_on_source(each, encoder, threads)

    def _work_on_source(self, all_parts: list[Part], encoder: Encoder, threads: int) -> None:
        self.work.mkdir(parents=True, exist_ok=True)
        with _Progress(all_parts) as progress:
            while not self.shard.exists() and next(needed(all_parts), None):
                for part, limit in needed(all_parts):
                    lock = FileLock(self.work / f"{part.folder.name}.lock")
                    if acquire(lock, 0):
                        try:
                            if not part.state.finished:
                                part.extend(encoder, limit, threads, progress.update)
                        finally:
                            lock.release()
                        break
                else:
                    progress.update()
                    time.sleep(0.1)

    @contextmanager
    def _workers(self, count: int, threads: int) -> Iterator[None]:
        """They say nothing. If one fails, this process comes to its part and meets the same error."""
        with ExitStack() as stack:
            if count:
                tokenizer = stack.enter_context(TemporaryDirectory())
                self.tokenizer.save(tokenizer)
                order = pickle.dumps((self.parts, tokenizer, self.work, self.shard, threads))
            environment = os.environ | {"RAYON_NUM_THREADS": str(threads), "PYTHONPATH": os.pathsep.join(sys.path)}
            workers = []
            for _ in range(count):
                command, silent = [sys.executable, "-P", "-m", __name__], subprocess.DEVNULL
                worker = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=silent, stderr=silent, env=environment)
                stack.enter_context(worker)
                stack.callback(worker.kill)
                workers.append(worker)
            for worker in workers:
                assert worker.stdin
                worker.stdin.write(order)
                worker.stdin.flush()
            yield


def needed(all_parts: list[Part]) -> Iterator[tuple[Part, float]]:
    """The parts of a source that need work, each with the tokens that it should reach.

    Under a budget that is exact for the first. For later ones it is what the parts before them seem likely to leave.
    """
    budget = all_parts[0].listing.source.max_tokens
    left, tokens, size = budget or math.inf, 0, 0
    for part in all_parts:
        if left <= 0:
            return
        state = part.state
        tokens, size = tokens + state.tokens, size + state.position.bytes_read
        if state.finished or state.tokens >= left:
            left -= state.tokens
        else:
            yield part, left
            left -= max(state.tokens, part.size * (tokens / size if size else MOST_TOKENS_PER_BYTE))


def _cores() -> int:
    """That this process may use, which under Slurm or in a container is not all of the machine's."""
    process = psutil.Process()
    return len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else os.cpu_count() or 1


def _expected_size(listing: Listing) -> int:
    """The bytes that will be read, roughly."""
    budget = listing.source.max_tokens
    return min(listing.size, 4 * budget) if budget else listing.size


class _Progress:
    """Bytes read and time left, over all the processes: a bar on a terminal, and a line now and then in a log."""

    def __init__(self, all_parts: list[Part]) -> None:
        self.parts, self.source = all_parts, all_parts[0].listing.source
        self.size = sum(part.size for part in all_parts)
        self.bar = console.progress()
        self.start = self.said = time.monotonic()
        self.first, _ = self._done()
        self.task = self.bar.add_task(self.source.name, total=1)
        self.bar.update(self.task, completed=self.first)

    def __enter__(self) -> "_Progress":
        resumed = f", from {self.first:.0%}" if self.first else ""
        budget = f"{self.source.max_tokens:,} tokens of " if self.source.max_tokens else ""
        console.say(f"tokenizing {budget}{self.source.name} ({console.size(self.size)}){resumed}")
        self.bar.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self.bar.stop()

    def update(self) -> None:
        (share, read), now = self._done(), time.monotonic()
        text = f"{self.source.name}: read {console.size(read)}"
        self.bar.update(self.task, description=text, completed=share)
        if self.bar.disable and now > self.said + SAY_EVERY and share > self.first:
            minutes = (now - self.start) * (1 - share) / (share - self.first) / 60
            console.say(f"{text}, {share:.0%} done, about {minutes:,.1f} minutes left")
            self.said = now

    def _done(self) -> tuple[float, int]:
        """The share of the work that is done, and the bytes read. Parts are begun in order, so few are looked at."""
        tokens = read = untouched = 0
        for part in self.parts:
            state = part.state
            tokens, read = tokens + state.tokens, read + state.position.bytes_read
            untouched = 0 if state.files else untouched + 1
            if untouched > MOST_PROCESSES:
                break
        return min(max(read / max(self.size, 1), tokens / (self.source.max_tokens or math.inf)), 1), read


def _serve() -> None:
    """A worker takes its order from its parent on stdin, and ends when the parent does."""
    all_parts, tokenizer, work, shard, threads = pickle.load(sys.stdin.buffer)

    def outlive_no_parent() -> None:
        os.read(sys.stdin.fileno(), 1)
        os._exit(0)

    threading.Thread(target=outlive_no_parent, daemon=True).start()
    Job(all_parts, Tokenizer.load(tokenizer), work, shard).work_on(threads)


if __name__ == "__main__":
    _serve()
