"""Data sets on the hub: their commit, their files, and reading a file a range at a time.

`datasets` says which files make a subset and a split. They are then read like local ones, so that only the wanted
columns are fetched and a reader can start anywhere.
"""

import io
import os
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import xxhash

from farspan import console, store
from farspan.config.data import HUB, Source
from farspan.data.cache import cached, fingerprint
from farspan.data.sources import File, Listing, chosen, hidden, local_listing, saved_split
from farspan.errors import UserError, require
from farspan.retry import patiently

FORM = f"{HUB}OWNER/NAME[@REVISION][:SUBSET[:SPLIT]]"
LARGEST_REQUEST = 2**24  # bytes
TIMEOUT = 30  # seconds of silence, after which a request is made again

T = TypeVar("T")


@dataclass(frozen=True)
class Address:
    """
    >>> Address.of("hf:allenai/c4@v1:en")
    Address(name='allenai/c4', revision='v1', subset='en', split='')
    """

    name: str
    revision: str
    subset: str
    split: str

    @classmethod
    def of(cls, path: str) -> "Address":
        repository, subset, split, *rest = *path.removeprefix(HUB).split(":"), "", ""
        require(repository and not any(rest), f"{path} is not a data set's name; write it as {FORM}")
        name, _, revision = repository.partition("@")
        return cls(name, revision, subset, split)

    @property
    def branch(self) -> str:
        """What is pinned to one commit. The subsets and splits of a data set share it."""
        return f"{self.name}@{self.revision}" if self.revision else self.name


def current_commit(address: Address, root: Path | None) -> str:
    """The commit that the revision names now. While the hub is out of reach, the one that `root` last saw."""
    from huggingface_hub import HfApi

    if re.fullmatch(r"[0-9a-f]{40}", address.revision):
        return address.revision

    def ask() -> str:
        return str(HfApi().dataset_info(address.name, revision=address.revision or None, timeout=TIMEOUT).sha)

    if root is None:
        return _asking(address, ask)
    note = root / f".commit-{fingerprint(address.branch)}"
    last = note.read_text(errors="replace") if note.exists() else ""
    if re.fullmatch(r"[0-9a-f]{40}", last):
        try:
            commit = ask()
        except Exception:  # whatever the cause, data that is prepared should serve
            console.warn(f"the hub does not say whether {address.branch} has changed; using commit {last[:12]}")
            return last
    else:
        commit = _asking(address, ask)
    if commit != last:
        root.mkdir(parents=True, exist_ok=True)
        store.replace_file(note, commit)
    return commit


def hub_listing(source: Source, commit: str, root: Path | None) -> Listing:
    """With a `root`, the hub is asked once for each commit."""
    from huggingface_hub import hf_hub_url

    address = Address.of(source.path)

    def build(_: Path | None) -> dict[str, Any]:
        return _asking(address, partial(_list, address, commit, source))

    key = [address.name, commit, address.subset, address.split, source.files]
    listed = cached(root, "hub", key, build)[1] if root else build(None)
    url = partial(hf_hub_url, address.name, repo_type="dataset", revision=commit)
    files = [File(name, url(name), size, (blob,), remote=True) for name, size, blob in listed["files"]]
    return Listing(source, files, commit=commit, builder=listed["builder"])


def folder_listing(source: Source) -> Listing:
    """Of a local folder that is laid out as a data set."""
    address = Address.of(source.path)
    folder = Path(address.name).resolve()
    if saved := saved_split(folder, address.split or "train"):
        return replace(local_listing(replace(source, path=str(saved))), source=source)
    if _by_patterns_alone(address, source):
        return replace(local_listing(replace(source, path=str(folder))), source=source)
    builder, paths = _asking(address, partial(_split_files, address, None))
    named = {os.path.relpath(path, folder): Path(path) for path in paths}
    return Listing(source, [File.at(named[name], name) for name in chosen(named, source)], builder=builder)


def _asking(address: Address, call: Callable[[], T]) -> T:
    try:
        return patiently(call, address.name)
    except UserError:
        raise
    except Exception as error:  # `datasets` passes on whatever its file systems and parsers raise
        reason = " ".join(str(error).split())[:400]
        raise UserError(
            f"{HUB}{address.branch} cannot be read ({reason}); check the connection and `hf auth login`, "
            f"and write it as {FORM}"
        ) from None


def _by_patterns_alone(address: Address, source: Source) -> bool:
    """`files` chooses among all the files of a data set, unless a subset or split is named too."""
    return bool(source.files) and not address.subset and not address.split


def _split_files(address: Address, commit: str | None) -> tuple[str, list[str]]:
    import datasets

    builder = datasets.load_dataset_builder(address.name, address.subset or None, revision=commit)
    splits = {str(split): list(map(str, paths)) for split, paths in builder.config.data_files.items()}
    split = address.split or "train"
    require(split in splits, f"{HUB}{address.name} has no split {split!r}; name one of {list(splits)}, as in {FORM}")
    return builder.name, splits[split]


def _list(address: Address, commit: str, source: Source) -> dict[str, Any]:
    def entries(folders: Iterable[str]) -> dict[str, Any]:
        from huggingface_hub import HfApi

        top = os.path.commonpath(list(folders)) or None
        tree = HfApi().list_repo_tree(address.name, top, recursive=True, revision=commit, repo_type="dataset")
        return {entry.path: entry for entry in tree if hasattr(entry, "blob_id")}

    if _by_patterns_alone(address, source):
        builder, found = None, entries(map(_fixed_folder, source.files))
        names = sorted(name for name in found if not any(map(hidden, name.split("/"))))
    else:
        builder, urls = _split_files(address, commit)
        names = [url.partition(f"@{commit}/")[2] for url in urls]
        found = entries(name.rpartition("/")[0] for name in names)
    return {"builder": builder, "files": [[x, found[x].size, found[x].blob_id] for x in chosen(names, source)]}


def _fixed_folder(pattern: str) -> str:
    """The folder that holds all of a pattern's matches, which saves listing a whole data set.

    >>> _fixed_folder("data/python/*"), _fixed_folder("/data/c*/a.parquet"), _fixed_folder("python/")
    ('data/python', 'data', '')
    """
    fixed = re.split(r"[*?\[\\]", pattern.removeprefix("!").rstrip("/"))[0]
    return fixed.rpartition("/")[0].lstrip("/")


class RemoteFile(io.RawIOBase):
    """A file on the hub. What it fetches is kept in `spool`, where a reader that starts again finds it."""

    def __init__(self, file: File, spool: Path | None) -> None:
        self.file, self.spool, self.position = file, spool, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origin = {io.SEEK_SET: 0, io.SEEK_CUR: self.position, io.SEEK_END: self.file.size}[whence]
        self.position = origin + offset
        return self.position

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        first, last = self.position, min(self.position + len(view), self.file.size)
        for start in range(first, last, LARGEST_REQUEST):
            end = min(start + LARGEST_REQUEST, last)
            view[start - first : end - first] = self._spooled(start, end)
            self.position = end
        return self.position - first

    def _spooled(self, start: int, end: int) -> bytes:
        if self.spool is None:
            return self._fetch(start, end)
        kept = self.spool / f"{start}-{end}"
        with suppress(OSError):
            content = kept.read_bytes()
            if content[:8] == xxhash.xxh3_64_digest(content[8:]):
                return content[8:]
        content = self._fetch(start, end)
        with suppress(OSError):  # a full disk is reported when the tokens are written
            self.spool.mkdir(parents=True, exist_ok=True)
            kept.write_bytes(xxhash.xxh3_64_digest(content) + content)
        return content

    def _fetch(self, start: int, end: int) -> bytes:
        from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status, httpx

        def request() -> bytes:
            headers = build_hf_headers() | {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
            response = get_session().get(self.file.location, headers=headers, timeout=TIMEOUT)
            hf_raise_for_status(response)
            # A server may answer a request for a range with the whole file.
            content = response.content if response.status_code == 206 else response.content[start:end]
            if len(content) != end - start:
                raise httpx.ReadError("the answer was cut short")
            return content

        try:
            return patiently(request, self.file.name, reached=True)
        except (OSError, httpx.HTTPError) as error:
            reason = " ".join(str(error).split())[:400]
            raise UserError(f"{self.file.location} cannot be read ({reason}); check `hf auth login`") from None
