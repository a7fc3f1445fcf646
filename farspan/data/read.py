"""The documents of a source, streamed."""

import bz2
import codecs
import csv
import glob
import gzip
import io
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import pyarrow as pa

from farspan.config.data import HUB
from farspan.data.sources import files
from farspan.errors import UserError, require


class _Zstd(pa.CompressedInputStream):
    """Arrow reports a truncated frame, where `zstandard` ends in silence, but it does not count what it has read."""

    def __init__(self, packed: IO[bytes]) -> None:
        super().__init__(packed, "zstd")
        self.position = 0

    def read(self, size: int | None = None) -> bytes:
        self.position += len(data := super().read(size))
        return data

    def tell(self) -> int:
        return self.position


MAX_DOCUMENT = 2**29  # characters
UNPACK: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open, ".zst": _Zstd, ".zstd": _Zstd}
Records = Iterator[tuple[str, Any]]  # where a record is, and its fields or its bare text


def documents(path: str, column: str = "text", encoding: str = "utf-8") -> Iterator[str]:
    """The documents of a source in a stable order, without the empty ones."""
    return filter(None, texts(path, column, encoding))


def texts(path: str, column: str, encoding: str, advance: Callable[[int], None] = lambda _: None) -> Iterator[str]:
    """As `documents`, with "" for each null or blank one. `advance` is told of the bytes read from disk."""
    try:
        "".encode(encoding)
    except LookupError:
        raise UserError(f"data.encoding={encoding} is unknown; use a name such as utf-8, utf-16 or cp1252") from None
    codec = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
    readers = [_hub(path, column)] if path.startswith(HUB) else (_file(f, column, codec, advance) for f in files(path))
    for records in readers:
        for place, record in records:
            yield _text(record, column, place)


def _text(record: Any, column: str, place: str) -> str:
    if isinstance(record, dict):
        if column not in record:
            raise UserError(f"{place} has no field {column!r}; set data.column to one of {list(record)}")
        record = record[column]
    if record is None:
        return ""
    if not isinstance(record, str):
        raise UserError(f"{place} holds {record!r:.60} and not text; data.column={column} must name a text field")
    if len(record) > MAX_DOCUMENT:
        raise UserError(f"{place} is a document of over {MAX_DOCUMENT:,} characters; split it")
    try:
        record.isascii() or record.encode()
    except UnicodeEncodeError as error:
        raise UserError(f"{place} holds {record[error.start]!a}, half of a surrogate pair; mend the record") from None
    return "" if record.isspace() else record


def _file(file: Path, column: str, codec: str, advance: Callable[[int], None]) -> Records:
    name = Path(file.name.lower())
    unpack = UNPACK.get(name.suffix)
    kind = Path(name.stem).suffix if unpack else name.suffix
    if name.suffix in (".parquet", ".arrow"):
        yield from _columnar(file, column)
        advance(file.stat().st_size)
        return
    reader = {".json": _json, ".jsonl": _json, ".ndjson": _json, ".csv": _csv, ".tsv": _csv}.get(kind, _plain)
    with file.open("rb") as disk, io.TextIOWrapper(unpack(disk) if unpack else disk, codec) as stream:
        done = 0
        try:
            for count, record in enumerate(reader(stream, str(file), column)):
                yield record
                if count % 64 == 0:
                    advance(disk.tell() - done)
                    done = disk.tell()
        except UnicodeError as error:
            place = ""
            if isinstance(error, UnicodeDecodeError):
                place = f" at byte {stream.buffer.tell() - len(error.object) + error.start:,}"
            raise UserError(
                f"{file} is not {codec.removesuffix('-sig')} text{place}; set data.encoding to its encoding, "
                "such as cp1252 or utf-16, or leave the file out with a glob"
            ) from None
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            raise UserError(f"{file} is damaged or cut short ({error}); fetch it again") from None
        advance(disk.tell() - done)


def _plain(stream: IO[str], file: str, column: str) -> Records:
    text = stream.read(MAX_DOCUMENT + 1)
    require(
        "\0" not in text,
        f"{file} has a zero byte at character {text.find(chr(0)):,}, so it is binary or UTF-16; "
        "leave it out with a glob, or set data.encoding",
    )
    yield file, text if text.endswith("\n") else text + "\n"


def _json(stream: IO[str], file: str, column: str) -> Records:
    """JSON Lines and arrays alike, as a run of values, holding only a few in memory."""
    decode, blank = json.JSONDecoder(strict=False).raw_decode, re.compile(r"[\s\ufeff]*").match
    text, at, line, in_array, ended = "", 0, 1, False, False
    while True:
        start = blank(text, at).end()  # type: ignore[union-attr]
        line, at = line + text.count("\n", at, start), start
        if at < len(text) and text[at] in (",]" if in_array else "["):
            in_array, at = text[at] != "]", at + 1
            continue
        try:
            record, end = decode(text, at)
        except json.JSONDecodeError as error:
            if ended and at == len(text) and not in_array:
                return
            unfinished = error.pos > len(text) - 16 or error.msg.startswith("Unterminated")
            require(
                unfinished and not ended,
                f"{file} line {line} starts a broken JSON record ({error.msg.removesuffix(' at')}); mend or remove it",
            )
            require(len(text) - at <= MAX_DOCUMENT, f"{file} line {line} is over {MAX_DOCUMENT:,} characters; split it")
            more = stream.read(max(2**20, len(text) - at))
            text, at, ended = text[at:] + more, 0, not more
            continue
        yield f"{file} line {line}", record
        line, at = line + text.count("\n", at, end), end


def _csv(stream: IO[str], file: str, column: str) -> Records:
    csv.field_size_limit(MAX_DOCUMENT)
    lines = enumerate(stream, 1)  # Excel may put a line such as `sep=;` above the header
    first, header = next(((n, line) for n, line in lines if not re.fullmatch(r"(sep=.)?\s*", line)), (1, column))
    marks = "\t" if ".tsv" in Path(file.lower()).suffixes else ",;\t"
    splits = {mark: next(csv.reader([header], delimiter=mark, skipinitialspace=True)) for mark in marks}
    mark, names = max(splits.items(), key=lambda split: (column in split[1], len(split[1])))
    folded = [name.strip().lower() for name in names]
    require(
        column.lower() in folded, f"{file} line {first} has no column {column!r}; set data.column to one of {names}"
    )
    index, line = names.index(column) if column in names else folded.index(column.lower()), first + 1
    spaced = header.count(mark + " ") == len(names) - 1 > 0
    rows = csv.reader(stream, delimiter=mark, skipinitialspace=spaced, strict=True)
    try:
        for row in rows:
            if len(row) == len(names):
                yield f"{file} line {line}", row[index]
            elif "".join(row).strip():
                raise csv.Error(f"{len(row)} fields under a header of {len(names)}")
            line = first + rows.line_num + 1
    except csv.Error as error:
        raise UserError(f"{file} line {line} is broken CSV ({error}); put quotes around its text") from None


def _columnar(file: Path, column: str) -> Records:
    import datasets

    def stream() -> Any:
        if file.suffix.lower() == ".arrow":
            return datasets.Dataset.from_file(str(file))
        return datasets.Dataset.from_parquet(glob.escape(str(file)), streaming=True, batch_size=64)

    return _dataset(stream, str(file), column, "check that the file is whole")


def _hub(source: str, column: str) -> Records:
    import datasets

    name, subset, split, *rest = *source.removeprefix(HUB).split(":"), "", ""
    form = f"write it as {HUB}OWNER/NAME[@REVISION][:SUBSET[:SPLIT]]"
    require(name and not any(rest), f"{source} is not a data set's name; {form}")
    name, _, revision = name.partition("@")
    options = {"name": subset or None, "split": split or "train", "revision": revision or None}
    fix = f"check the connection and `hf auth login`, and {form}"
    return _dataset(lambda: datasets.load_dataset(name, streaming=True, **options), source, column, fix)


def _dataset(stream: Callable[[], Any], name: str, column: str, fix: str) -> Records:
    try:
        dataset = stream()
        with suppress(ValueError):  # a missing column is reported by the first record, with the others' names
            dataset = dataset.select_columns(column)
        batches = dataset.with_format("arrow").iter(64)
        for row, record in enumerate((record for batch in batches for record in batch.to_pylist()), 1):
            yield f"{name} row {row}", record
    except Exception as error:  # `datasets` passes on whatever its file systems and parsers raise
        raise UserError(f"{name} cannot be read ({error}); {fix}") from None
