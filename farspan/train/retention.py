"""Which of a run's checkpoints it goes on from, which it keeps, and which it sets aside."""

import math
import shutil
import uuid
from pathlib import Path
from typing import Any

from farspan import console, store
from farspan.errors import UserError, require
from farspan.parallel import ranks

LAST_SAVED = "last_saved"  # in the run folder: proof that there was a checkpoint, should they all go missing


def newest(run: Path, rank: int, world: int) -> Path | None:
    """The newest whole checkpoint, with damaged newer ones set aside. None only if the run never saved one."""
    damaged: dict[Path, str] = {}
    for name in ranks.gather([folder.name for folder in store.checkpoints(run)])[0]:
        folder = run / "checkpoints" / name
        try:
            with ranks.together():
                manifest = store.read_manifest(folder)
                store.check_files(folder, manifest, sorted(manifest["files"])[rank::world])
        except store.Damaged as error:
            damaged[folder] = str(error)
            continue
        with ranks.together():
            if rank == 0:
                for bad, reason in damaged.items():
                    aside = _set_aside(bad, "damaged")
                    console.warn(f"{reason}. It is set aside as {aside.name}, and the run goes on from {folder.name}")
        return folder
    require(
        not damaged and not (run / LAST_SAVED).exists(),
        f"{run} has no usable checkpoint: {'; '.join(damaged.values()) or 'its checkpoints are gone'}. "
        "Restore one from a backup, or start afresh in another run.dir",
    )
    return None


def prune(run: Path, keep: int) -> None:
    """Delete all but the newest `keep`, the last of each stage, and the newest sound one. One rank calls it."""
    manifests = _manifests(run)
    last_of_stage = {manifest["progress"]["stage"]: folder for folder, manifest in reversed(manifests.items())}
    sound = [folder for folder, manifest in manifests.items() if _is_sound(manifest)]
    for folder in list(manifests)[keep:]:
        if folder not in [*last_of_stage.values(), *sound[:1]]:
            try:
                _remove(_set_aside(folder, "partial"))  # renamed first, so that a kill leaves no half a checkpoint
            except OSError as error:
                console.warn(f"could not delete the old checkpoint {folder}: {error}")


def roll_back(run: Path) -> Path | None:
    """Set aside the checkpoints after the newest sound one, and give that one. One rank calls it."""
    manifests = _manifests(run)
    if not any(map(_is_sound, manifests.values())):
        (run / LAST_SAVED).unlink(missing_ok=True)
    for folder, manifest in manifests.items():
        if _is_sound(manifest):
            return folder
        _set_aside(folder, "diverged")
    return None


def remove_drafts(run: Path) -> None:
    for draft in run.glob("checkpoints/step-*.partial"):
        try:
            _remove(draft)
        except OSError as error:
            console.warn(f"could not delete {draft}: {error}")


def _manifests(run: Path) -> dict[Path, dict[str, Any]]:
    """Newest first. What cannot be read is left as it is."""
    found = {}
    for folder in store.checkpoints(run):
        try:
            found[folder] = store.read_manifest(folder)
        except (UserError, OSError):
            continue
    return found


def _is_sound(manifest: dict[str, Any]) -> bool:
    if "sound" in manifest:
        return manifest["sound"]
    # Format 1 has only the loss of its last step to go by.
    loss = manifest["progress"]["metrics"]["loss"]
    return loss is not None and loss <= 2 * math.log(manifest["config"]["model"]["vocab_size"])


def _set_aside(folder: Path, suffix: str) -> Path:
    return folder.rename(folder.with_name(f"{folder.name}.{uuid.uuid4().hex[:8]}.{suffix}"))


def _remove(folder: Path) -> None:
    """Of a checkpoint that was moved away and linked back, only the link goes."""
    if folder.is_symlink():
        folder.unlink()
    else:
        shutil.rmtree(folder)
