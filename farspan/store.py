"""Checkpoint folders: whole or absent, versioned, and checked against their checksums. Imports no torch."""

import hashlib
import json
import os
import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import xxhash

from farspan.errors import UserError, require

FORMAT = 1
MANIFEST = "manifest.json"


class Damaged(UserError):
    """A checkpoint is not what was written."""


def folder_of(run: Path, step: int) -> Path:
    return run / "checkpoints" / f"step-{step:08d}"


def checkpoints(run: Path) -> list[Path]:
    """Newest first. Unfinished and damaged ones have a suffix, and are left out."""
    found = [path for path in run.glob("checkpoints/step-*") if re.fullmatch(r"step-\d+", path.name)]
    return sorted(found, key=lambda path: -int(path.name.removeprefix("step-")))


def sync(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def replace_file(path: Path, text: str) -> None:
    """A kill or a full disk leaves the old file or the new one."""
    draft = path.with_name(f"{path.name}.partial")
    draft.write_text(text, encoding="utf-8")
    sync(draft)
    draft.replace(path)


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def _seal(manifest: dict[str, Any]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(manifest, sort_keys=True).encode())


def publish(draft: Path, folder: Path, files: dict[str, str], state: dict[str, Any]) -> None:
    """Turn `draft` into the checkpoint `folder`. `files` maps its files, already synced, to their checksums."""
    manifest = json.loads(json.dumps({"format": FORMAT, "files": files, **state}))
    replace_file(draft / MANIFEST, json.dumps({**manifest, "checksum": _seal(manifest)}, indent=1))
    sync(draft)
    draft.rename(folder)
    sync(folder.parent)


def read_manifest(folder: Path) -> dict[str, Any]:
    try:
        manifest = dict(json.loads((folder / MANIFEST).read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):
        raise Damaged(f"checkpoint {folder} is damaged: {MANIFEST} is missing or unreadable") from None
    if manifest.pop("checksum", None) != _seal(manifest):
        raise Damaged(f"checkpoint {folder} is damaged: {MANIFEST} does not match its checksum")
    require(
        manifest["format"] <= FORMAT,
        f"checkpoint {folder} has format {manifest['format']}, and this farspan reads up to {FORMAT}; upgrade farspan",
    )
    return manifest


def check_files(folder: Path, manifest: dict[str, Any], names: Iterable[str]) -> None:
    def check(name: str) -> None:
        if not (folder / name).is_file():
            raise Damaged(f"checkpoint {folder} is damaged: {name} is missing")
        if checksum(folder / name) != manifest["files"][name]:
            raise Damaged(f"checkpoint {folder} is damaged: {name} does not match its checksum")

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(check, names))
