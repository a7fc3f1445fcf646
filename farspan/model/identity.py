"""A model is known by its content, wherever it lies. That is how a LoRA run finds the weights that it adapts."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from farspan import store
from farspan.config import saved
from farspan.config.pretrained import is_checkpoint, locate
from farspan.data.cache import fingerprint
from farspan.errors import UserError


def checksums(folder: Path, rank: int = 0, world: int = 1) -> list[str]:
    """Of a model's weights and settings. Several ranks may each read a share."""
    if is_checkpoint(folder):
        manifest = store.read_manifest(folder)
        weights = [manifest["files"][path.name] for path in store.listed(folder, "model-*")]
        return [*weights, fingerprint(manifest["config"]["model"])]
    files = [folder / "config.json", *sorted(folder.glob("model*.safetensors"))]
    return [store.checksum(path) for path in files[rank::world]]


def digest(all_checksums: Iterable[str]) -> str:
    return fingerprint(sorted(set(all_checksums)))


def lasting_name(model: str) -> str:
    """One that holds in any working folder."""
    path = Path(model).expanduser()
    return str(path.resolve()) if path.is_dir() else model


def base_of(checkpoint: Path) -> tuple[str, Path]:
    """The name and the folder of the frozen weights of a LoRA checkpoint, which holds only the adapters."""
    manifest = store.read_manifest(checkpoint)
    run = checkpoint.parent.parent
    for name, folder in _candidates(manifest, run):
        if digest(checksums(folder)) == manifest["pretrained"]:
            return name, locate(str(folder))  # which checks a checkpoint's files
    raise UserError(
        f"{checkpoint} holds LoRA adapters for {manifest['base']}, which is gone or has changed. If it has moved, "
        f"say where with: farspan train {run / saved.CONFIG} model.pretrained=PLACE"
    )


def _candidates(manifest: dict[str, Any], run: Path) -> Iterator[tuple[str, Path]]:
    """Under each name that the run has known. A base that is a run itself may have newer checkpoints by now."""
    for name in dict.fromkeys([manifest["base"], *saved.read_pretrained(run)]):
        with suppress(UserError):
            folders = store.checkpoints(Path(name).expanduser()) or [locate(name)]
            yield from ((name, folder) for folder in folders)
