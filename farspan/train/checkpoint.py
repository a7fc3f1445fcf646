"""Saving and restoring a run.

A checkpoint holds each fp32 weight and Adam moment whole, under its parameter's name, in safetensors. So it opens on
any number of ranks, under any sp or ZeRO stage, and nothing in it is ever unpickled.
"""

import shutil
import uuid
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from farspan import console, store
from farspan.data.tokenizer import Tokenizer
from farspan.errors import UserError, require
from farspan.model.weights import stored
from farspan.parallel import ranks
from farspan.train.engine import MOMENTS, Engine

FILE_BYTES = 2**28  # a rank holds this much in host memory, and one tensor more, before it writes
LAST_SAVED = "last_saved"  # in the run folder: proof that there was a checkpoint, should they all go missing


@dataclass
class Progress:
    """Where a run is. The order of the rows and the learning rate are functions of it."""

    step: int = 0
    stage: int = 0
    stage_step: int = 0
    rows: int = 0
    skipped: int = 0
    skipped_in_a_row: int = 0
    metrics: dict[str, Any] = field(default_factory=dict)  # of the last step


def save(run: Path, engine: Engine, progress: Progress, tokenizer: Tokenizer, corpus: dict[str, Any]) -> Path:
    """Every rank must call it. A failure leaves the earlier checkpoints as they were."""
    folder, first = store.folder_of(run, progress.step), engine.layout.rank == 0
    draft = folder.with_name(f"{folder.name}.{ranks.gather(uuid.uuid4().hex[:8])[0]}.partial")
    state = {"progress": asdict(progress), "updates": engine.updates, "config": asdict(engine.config)}
    try:
        with ranks.together():
            draft.mkdir(parents=True, exist_ok=True)
        with ranks.together():
            files = _write_tensors(draft, engine)
        files = {name: checksum for part in ranks.gather(files) for name, checksum in part.items()}
        with ranks.together():
            if first:
                missing = [name for name in files if not (draft / name).exists()]
                require(not missing, "some ranks wrote to another disk; put run.dir on one that all nodes share")
                tokenizer.save(draft)
                files |= dict(_sealed(path) for path in draft.iterdir() if path.name not in files)
                store.publish(draft, folder, files, {**state, "tokenizer": tokenizer.digest, "corpus": corpus})
                store.replace_file(run / LAST_SAVED, f"{folder.name}\n")
    except (OSError, UserError) as error:
        shutil.rmtree(draft, ignore_errors=True)
        fix = "; make room on the disk, or mend it, and run the same command" if isinstance(error, OSError) else ""
        raise UserError(f"could not save {folder}: {error}{fix}. Earlier checkpoints are intact.") from None
    if first and not progress.skipped_in_a_row:
        for old in store.checkpoints(run)[engine.config.train.keep :]:
            shutil.rmtree(old.rename(old.with_name(f"{old.name}.partial")))  # a kill leaves no half under a real name
    return folder


def _sealed(path: Path) -> tuple[str, str]:
    store.sync(path)
    return path.name, store.checksum(path)


def _write(path: Path, tensors: dict[str, Tensor]) -> None:
    try:
        save_file(tensors, path)
    except SafetensorError as error:
        raise OSError(str(error)) from None
    for name, tensor in tensors.items() if path.name.startswith("model-") else ():
        require(tensor.sum().isfinite(), f"{name} is not finite; lower train.lr and run the same command")


def _write_tensors(draft: Path, engine: Engine) -> dict[str, str]:
    """Each tensor goes to the rank that has written least. Files are synced while the next are gathered."""
    loads, held, sealing = [0] * engine.layout.world, dict[str, Tensor](), list[Future[tuple[str, str]]]()
    failures: list[Exception] = []  # raised at the end: the other ranks still need this one for their gathers

    def flush(kind: str) -> None:
        path = draft / f"{kind}-{engine.layout.rank:05d}-{len(sealing):03d}.safetensors"
        try:
            if held and not failures:
                _write(path, held)
                sealing.append(pool.submit(_sealed, path))
        except (OSError, UserError) as error:
            failures.append(error)
        held.clear()

    with ThreadPoolExecutor(4) as pool:
        for moment in (None, *MOMENTS):
            kind = "optimizer" if moment else "model"
            for name, tensor in engine.whole(moment):
                writer = loads.index(min(loads))
                loads[writer] += tensor.nbytes
                if writer == engine.layout.rank:
                    held[f"{name}/{moment}" if moment else name] = tensor.cpu()
                    if sum(x.nbytes for x in held.values()) >= FILE_BYTES:
                        flush(kind)
            flush(kind)
    if failures:
        raise failures[0]
    return dict(future.result() for future in sealing)


def newest(run: Path, rank: int, world: int) -> Path | None:
    """The newest whole checkpoint, with damaged newer ones set aside. None only if the run never saved one."""
    damaged: dict[Path, str] = {}
    for folder in map(Path, ranks.gather(list(map(str, store.checkpoints(run))))[0]):
        try:
            with ranks.together():
                manifest = store.read_manifest(folder)
                store.check_files(folder, manifest, sorted(manifest["files"])[rank::world])
        except store.Damaged as error:
            damaged[folder] = str(error)
            continue
        with ranks.together():
            for bad, reason in damaged.items() if rank == 0 else ():
                aside = bad.rename(bad.with_name(f"{bad.name}.{uuid.uuid4().hex[:8]}.damaged"))
                console.warn(f"{reason}. It is set aside as {aside.name}, and the run goes on from {folder.name}")
        return folder
    require(
        not damaged and not (run / LAST_SAVED).exists(),
        f"{run} has no usable checkpoint: {'; '.join(damaged.values()) or 'its checkpoints are gone'}. "
        "Restore one from a backup, or start afresh in another run.dir",
    )
    return None


def remove_drafts(run: Path) -> None:
    for draft in run.glob("checkpoints/*.partial"):
        shutil.rmtree(draft, ignore_errors=True)


def restore(folder: Path, engine: Engine) -> None:
    tensors = stored(folder, "*.safetensors")
    engine.load_weights(lambda name: tensors[name]())
    engine.load_moments(lambda name, moment: tensors[f"{name}/{moment}"](), store.read_manifest(folder)["updates"])
