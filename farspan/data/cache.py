"""Folders of prepared data: named by what they depend on, made once, whole or absent, and checked when opened."""

import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import xxhash
from filelock import FileLock, Timeout

from farspan import console, store
from farspan.data.checksums import checksums_of, intact
from farspan.errors import UserError, require

FORMAT = 2  # of a folder's content; format 1 had no checksums
NAMING = 1  # a part of every folder's name, so that formats 1 and 2 find the same folders
FACTS = "facts.json"
Facts = dict[str, Any]
Upgrade = Callable[[Path, Facts], Facts | None]


def fingerprint(value: object) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value).encode())


def folder_of(root: Path, kind: str, key: object) -> Path:
    return root / f"{kind}-{fingerprint([NAMING, key])}"


def cached(
    root: Path,
    kind: str,
    key: object,
    build: Callable[[Path], Facts],
    assist: Callable[[], None] = lambda: None,
    upgrade: Upgrade = lambda _, facts: facts,
) -> tuple[Path, Facts]:
    """The folder that `build` fills and the facts that it returns. A damaged folder is built again.

    Of many callers one builds, while the rest `assist` and then wait. `upgrade` brings a folder of format 1 up to
    date and gives its new facts, or None if it must be built again.
    """
    folder = folder_of(root, kind, key)
    facts = _checked(folder)
    if facts and facts["format"] == FORMAT:
        return folder, facts

    root.mkdir(parents=True, exist_ok=True)
    with _locked(folder, assist), writing(folder):
        return folder, _up_to_date(folder, upgrade) or _publish(folder, build)


def existing(root: Path, kind: str, key: object, upgrade: Upgrade) -> tuple[Path, Facts] | None:
    """As `cached`, for a folder that is never to be built under this key."""
    folder = folder_of(root, kind, key)
    if not folder.exists():
        return None
    facts = _checked(folder)
    if not facts or facts["format"] < FORMAT:
        with _locked(folder, lambda: None), writing(folder):
            facts = _up_to_date(folder, upgrade)
    return (folder, facts) if facts else None


def _up_to_date(folder: Path, upgrade: Upgrade) -> Facts | None:
    """The facts of a folder whose lock the caller holds. One that cannot serve is removed."""
    facts = _checked(folder)
    if facts and facts["format"] < FORMAT:
        upgraded = upgrade(folder, facts)
        facts = _seal(folder, upgraded) if upgraded is not None else None
    if not facts and folder.exists():
        console.warn(f"{folder} is damaged or out of date; preparing it again")
        shutil.rmtree(folder)
    return facts


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    """An error that names no file comes from a full disk or a quota."""
    try:
        yield
    except OSError as error:
        if error.filename:
            raise
        raise UserError(f"cannot write {folder} ({error}); free some space, or set data.cache") from None


@contextmanager
def _locked(folder: Path, assist: Callable[[], None]) -> Iterator[None]:
    lock = FileLock(folder.with_name(f".{folder.name}.lock"))
    if not acquire(lock, 0):
        assist()
        if not acquire(lock, 5):
            console.say(f"waiting for another process to prepare {folder}")
            lock.acquire()
    try:
        yield
    finally:
        lock.release()


def acquire(lock: FileLock, seconds: float) -> bool:
    try:
        lock.acquire(timeout=seconds)
    except Timeout:
        return False
    return True


def _checked(folder: Path) -> Facts | None:
    """The facts of a folder that is as it was written."""
    try:
        facts = dict(json.loads((folder / FACTS).read_bytes()))
        seal = facts.pop("seal", None)
        if seal is None and facts["format"] == 1:
            return facts if all((folder / x).stat().st_size == size for x, size in facts["sizes"].items()) else None
        if seal != fingerprint(facts):
            return None
        require(facts["format"] <= FORMAT, f"{folder} was prepared by a later farspan; upgrade, or set data.cache")
        return facts if intact(folder, facts["checksums"]) else None
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return None


def _seal(folder: Path, facts: Facts) -> Facts:
    names = sorted(file.name for file in folder.iterdir() if not file.name.startswith(FACTS))
    for name in names:
        store.sync(folder / name)
    # The round trip gives the builder the very facts that a later reader gets.
    facts = json.loads(json.dumps(facts | {"format": FORMAT, "checksums": checksums_of(folder, names)}))
    store.replace_file(folder / FACTS, json.dumps(facts | {"seal": fingerprint(facts)}))
    store.sync(folder)
    return facts


def _publish(folder: Path, build: Callable[[Path], Facts]) -> Facts:
    draft = folder.with_name(f".{folder.name}.draft")
    shutil.rmtree(draft, ignore_errors=True)  # left by a kill
    draft.mkdir()
    try:
        facts = _seal(draft, build(draft))
        draft.rename(folder)
        return facts
    finally:
        shutil.rmtree(draft, ignore_errors=True)
