"""Which files a source names."""

import glob
import os
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from farspan.config.data import HUB, STDLIB
from farspan.errors import require

CLUTTER = {"__pycache__", "__MACOSX", "Thumbs.db", "desktop.ini"}  # hidden in all but name
NOT_STDLIB = {"site-packages", "dist-packages", "test", "tests", "idle_test"}


def _walk(path: Path, skip: set[str], above: tuple[Path, ...] = ()) -> Iterator[Path]:
    if not path.is_dir():
        yield path
    elif (real := path.resolve()) not in above:  # a link back up would repeat the folder
        for child in sorted(path.iterdir(), key=os.fsencode):
            if not child.name.startswith(".") and child.name not in skip:
                yield from _walk(child, skip, (*above, real))


def files(source: str) -> list[Path]:
    """In the order that they are read. A data set on the hub has none."""
    if source == STDLIB:
        root = Path(sysconfig.get_path("stdlib"))
        return [file for file in _walk(root, CLUTTER | NOT_STDLIB) if file.suffix == ".py"]
    if source.startswith(HUB):
        folder = source.removeprefix(HUB).split(":")[0]
        return files(folder) if Path(folder).is_dir() else []
    require(source.strip(), "a data path is empty; name a file, folder or glob")
    # In an ASCII locale, a name in another script reaches the file system only as its UTF-8 bytes.
    path = Path(os.fsdecode(source.encode(errors="surrogateescape"))).expanduser()
    # The part that exists is taken as it is, so that brackets in a folder's name are not a pattern.
    root = next(part for part in (path, *path.parents) if part.exists())
    pattern = str(path.relative_to(root))
    matches = ["."] if root == path else glob.glob(pattern, root_dir=root, recursive=True)  # noqa: PTH207
    require(
        matches,
        f"no file matches {source}; name a file, folder or glob, or a hub data set as {HUB}OWNER/NAME[:SUBSET[:SPLIT]]",
    )
    wanted = [Path(match) for match in matches if CLUTTER.isdisjoint(Path(match).parts)]
    wanted.sort(key=lambda match: [*map(os.fsencode, match.parts)])
    found = dict.fromkeys(file for match in wanted for file in _walk(root / match, CLUTTER))
    require(found, f"{source} holds no files, or only hidden ones; name a folder of text")
    return list(found)
