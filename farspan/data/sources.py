"""Which files a source names."""

import glob
import json
import os
import re
import sysconfig
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from farspan.config.data import HUB, STDLIB, Source
from farspan.errors import UserError, require

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

Rules = tuple[tuple[Path, "GitIgnoreSpec"], ...]  # of each .gitignore above a path, with its folder
CLUTTER = {"__pycache__", "__MACOSX", "Thumbs.db", "desktop.ini"}  # hidden in all but name
NOT_STDLIB = {"site-packages", "dist-packages", "test", "tests", "idle_test"}


@dataclass(frozen=True, slots=True)
class File:
    name: str  # relative to the source's folder, with forward slashes
    location: str  # a path, or a URL on the hub
    size: int
    version: tuple[int | str, ...]  # changes when the content does: the times of a local file, the hub's id of another
    remote: bool = False

    @classmethod
    def at(cls, path: Path, name: str) -> "File":
        stat = path.stat()
        return cls(name, str(path), stat.st_size, (stat.st_mtime_ns, stat.st_ctime_ns))

    @property
    def stamp(self) -> list[int | str]:
        """Tells this file, as it is now, from any other."""
        return [self.name if self.remote else str(Path(self.location).absolute()), self.size, *self.version]

    @property
    def changed(self) -> bool:
        return not self.remote and File.at(Path(self.location), self.name) != self


@dataclass(frozen=True)
class Listing:
    """A source with its files, in the order that they are read."""

    source: Source
    files: list[File]
    ignored: int = 0  # files left out of joined folders
    commit: str | None = None  # of a hub data set
    builder: str | None = None  # how `datasets` reads the archives of a data set

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)


def files(path: str) -> list[Path]:
    """The local files that a path names. A data set on the hub has none."""
    if path.startswith(HUB):
        folder, _, split, *_ = *path.removeprefix(HUB).split(":"), "", ""
        if not Path(folder).is_dir():
            return []
        return files(str(saved_split(Path(folder), split or "train") or folder))
    return [Path(file.location) for file in local_listing(Source(path)).files]


def local_listing(source: Source, outputs: Iterable[Path] = ()) -> Listing:
    """`outputs` are the folders that this run writes, which are never its data."""
    walk = _Walk(CLUTTER, outputs)
    if source.path == STDLIB:
        root, walk = Path(sysconfig.get_path("stdlib")), _Walk(CLUTTER | NOT_STDLIB, outputs)
        matches = [path for path in walk.files(root) if path.suffix == ".py"]
    else:
        root, matches = _matches(source.path, walk)

    if source.join == "folder":
        tops = walk.children(root) if matches == [root] else matches
        paths = [path for top in _once(tops) for path in walk.repository(top)]
    else:
        paths = _once(path for match in matches for path in walk.files(match))
    require(paths, f"{source.path} holds no files, or only hidden ones; name a folder of text")

    named = {path.relative_to(root).as_posix(): path for path in paths}
    return Listing(source, [File.at(named[name], name) for name in chosen(named, source)], walk.ignored)


def chosen(names: Iterable[str], source: Source) -> list[str]:
    """Those that the source's `files` asks for. Its patterns are written as in a .gitignore."""
    names = list(names)
    if not source.files:
        return names
    matched = list(filter(_patterns(source.files).match_file, names))
    others = f", such as {names[0]}" if names else ""
    require(matched, f"files: {', '.join(source.files)} matches none of the files of {source.path}{others}")
    return matched


def hidden(name: str) -> bool:
    return name.startswith(".") or name in CLUTTER


def saved_split(folder: Path, split: str) -> Path | None:
    """The folder of one split, if `datasets` saved this folder with `save_to_disk`."""
    if (folder / "dataset_dict.json").is_file():
        splits = sorted(path.parent.name for path in folder.glob("*/state.json"))
        require(split in splits, f"{folder} has no split {split!r}; name the folder of one of {splits}")
        return folder / split
    return folder if (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file() else None


def _matches(text: str, walk: "_Walk") -> tuple[Path, list[Path]]:
    """The folder that names are relative to, and the files and folders that a path or glob stands for."""
    require(text.strip(), "a data path is empty; name a file, folder or glob")
    # In an ASCII locale, a name in another script reaches the file system only as its UTF-8 bytes.
    path = Path(os.fsdecode(text.encode(errors="surrogateescape"))).expanduser()
    if path.exists():
        return path if path.is_dir() else path.parent, [path]
    # The part that exists is taken as it is, so that brackets in a folder's name are not a pattern.
    root = next(parent for parent in path.parents if parent.exists())
    matches = sorted(walk.glob(root, path.relative_to(root).parts), key=lambda match: [*map(os.fsencode, match.parts)])
    forms = f"a file, folder or glob, or a hub data set as {HUB}OWNER/NAME[:SUBSET[:SPLIT]]"
    require(matches, f"no file matches {text}; name {forms}")
    return root, matches


def _once(paths: Iterable[Path]) -> list[Path]:
    """Links and overlapping matches lead to the same file by several paths. The first stands."""
    first: dict[str, Path] = {}
    for path in paths:
        first.setdefault(os.path.realpath(path), path)
    return list(first.values())


class _Walk:
    """Goes through folders in the order of their names, and through each only once."""

    def __init__(self, skipped: set[str], outputs: Iterable[Path]) -> None:
        self.skipped = skipped
        self.outputs = {os.path.realpath(folder) for folder in outputs}
        self.visited: set[str] = set()
        self.ignored = 0

    def children(self, folder: Path) -> list[Path]:
        children = sorted(folder.iterdir(), key=os.fsencode)
        return [child for child in children if not child.name.startswith(".") and self._wanted(child)]

    def glob(self, folder: Path, parts: tuple[str, ...]) -> Iterator[Path]:
        """Python's own `**` follows a loop of links forty times round."""
        if not parts or parts == ("**",):
            yield folder
        elif parts[0] == "**":
            for below in self._folders(folder, set()):
                yield from self.glob(below, parts[1:])
        else:
            for name in glob.glob(parts[0], root_dir=folder):  # noqa: PTH207
                if self._wanted(folder / name):
                    yield from self.glob(folder / name, parts[1:])

    def files(self, path: Path) -> Iterator[Path]:
        if not path.is_dir():
            yield path
        elif saved := saved_split(path, "train"):
            yield from _saved_files(saved)
        elif (real := os.path.realpath(path)) not in self.visited:
            self.visited.add(real)
            for child in self.children(path):
                yield from self.files(child)

    def repository(self, path: Path, rules: Rules = ()) -> Iterator[Path]:
        """The files of a folder that is joined. Its links are left out, as they may lead to private files."""
        if not path.is_dir():
            yield path
            return
        if (path / ".gitignore").is_file():
            rules = (*rules, (path, _rules(path / ".gitignore")))
        for child in sorted(path.iterdir(), key=os.fsencode):
            if child.is_symlink() or not (child.is_file() or child.is_dir()):
                self.ignored += 1
            elif hidden(child.name) or not self._wanted(child) or _ignored(child, rules):
                self.ignored += _count_files(child)
            else:
                yield from self.repository(child, rules)

    def _folders(self, folder: Path, seen: set[str]) -> Iterator[Path]:
        if folder.is_dir() and (real := os.path.realpath(folder)) not in seen:
            seen.add(real)
            yield folder
            for child in self.children(folder):
                yield from self._folders(child, seen)

    def _wanted(self, path: Path) -> bool:
        if path.name in self.skipped:
            return False
        return not (path.is_dir() and (os.path.realpath(path) in self.outputs or _written_by_farspan(path)))


def _written_by_farspan(folder: Path) -> bool:
    """Another run's folder, or prepared data."""
    if re.fullmatch(r"[a-z]+-[0-9a-f]{32}", folder.name):
        return (folder / "facts.json").exists()
    return (folder / "config.yaml").exists() and any((folder / name).exists() for name in ("metrics.jsonl", "lock"))


def _saved_files(folder: Path) -> list[Path]:
    """Other Arrow files in the folder are what `Dataset.map` has cached."""
    try:
        state = json.loads((folder / "state.json").read_bytes())
        return [folder / Path(file["filename"]).name for file in state["_data_files"]]
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{folder / 'state.json'} does not list a data set's files; save the data set again") from None


def _patterns(lines: Iterable[str]) -> "GitIgnoreSpec":
    from pathspec import GitIgnoreSpec  # only for sources that have patterns, as an offline host may lack it

    return GitIgnoreSpec.from_lines(lines)


def _rules(file: Path) -> "GitIgnoreSpec":
    def valid(line: str) -> bool:
        try:
            _patterns([line])
        except (ValueError, re.error):  # git passes over such a line too
            return False
        return True

    return _patterns(filter(valid, file.read_text("utf-8-sig", "replace").splitlines()))


def _count_files(path: Path) -> int:
    return sum(len(names) for _, _, names in os.walk(path)) if path.is_dir() else 1


def _ignored(path: Path, rules: Rules) -> bool:
    """As in git, the nearest .gitignore that mentions the path decides."""
    ending = "/" if path.is_dir() else ""
    for folder, spec in reversed(rules):
        verdict = spec.check_file(path.relative_to(folder).as_posix() + ending).include
        if verdict is not None:
            return verdict
    return False
