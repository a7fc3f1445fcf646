"""Taking a run folder for one job."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from farspan import store
from farspan.config import saved
from farspan.errors import UserError, require
from farspan.parallel import ranks
from farspan.train import retention
from farspan.train.stop import STOP_FILE


@contextmanager
def taken(folder: Path, rank: int) -> Iterator[None]:
    """Every rank must call it. The folder is this job's until the block ends."""
    lock = FileLock(folder / "lock", timeout=0)
    try:
        with ranks.together():
            if rank == 0:
                _take(folder, lock)
        yield
    finally:
        lock.release()


def _take(folder: Path, lock: FileLock) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    store.own(folder / "lock")
    try:
        lock.acquire()
    except Timeout:
        raise UserError(f"another job is writing {folder}; stop it, or set another run.dir") from None

    config, checkpoints = folder / saved.CONFIG, folder / "checkpoints"
    ours = saved.has_header(config) if config.is_file() else not (folder / "metrics.jsonl").exists()
    require(
        ours or store.checkpoints(folder),
        f"{folder} holds a config.yaml or metrics.jsonl that training would overwrite; set another run.dir",
    )
    # Checkpoints may be linked in from a larger disk. A link to any other folder would have that one written to.
    if not (checkpoints.is_dir() and all(path.name.startswith("step-") for path in checkpoints.iterdir())):
        store.own(checkpoints)
    retention.remove_drafts(folder)
    (folder / STOP_FILE).unlink(missing_ok=True)  # it was meant for an earlier job
