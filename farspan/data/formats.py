"""The records of a file. Its name says how it is read."""

import bz2
import codecs
import gzip
import io
import json
import lzma
import re
import sys
import zlib
from collections.abc import Iterator
from itertools import islice
from pathlib import PurePath
from typing import IO, Any

import pyarrow as pa

from farspan.config.data import Source
from farspan.data import record as fields
from farspan.data.delimited import delimited_records
from farspan.data.record import Records, require_short
from farspan.errors import UserError, require

FORMATS = {
    **dict.fromkeys([".json", ".jsonl", ".jsonlines", ".ndjson"], "json"),
    ".jl": "json or Julia",
    ".csv": "csv",
    ".tsv": "tsv",
    ".parquet": "parquet",
    ".arrow": "arrow",
}
# The longer mark first, as that of UTF-32 opens with that of UTF-16.
MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
LFS_POINTER = b"version https://git-lfs.github.com/spec/"
BATCH = 2**18  # bytes of a table that become Python objects at once


def _zstd() -> Any:
    """Imported only for a file that needs it, as an offline host may lack the backport."""
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd
    return zstd


def _open_zstd(packed: IO[bytes]) -> Any:
    """`zstd --long=31` makes windows that a reader must agree to."""
    zstd = _zstd()
    return zstd.open(packed, options={zstd.DecompressionParameter.window_log_max: 31})


UNPACK: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open, ".zst": _open_zstd, ".zstd": _open_zstd}
DAMAGE = OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError, pa.ArrowException


def format_of(name: str) -> tuple[str, str]:
    """How a file is read, and the suffix of its compression. A shard's number may follow either.

    >>> format_of("part.JSONL.0001"), format_of("a.json.gz-00000-of-00002"), format_of("json.py")
    (('json', ''), ('json', '.gz'), ('text', ''))
    """
    _, dot, suffixes = PurePath(name).name.lower().partition(".")
    path = PurePath("stem" + re.sub(r"[-._](part)?\d+(-of-\d+)?(?=\.|$)", "", dot + suffixes))
    if path.suffix in UNPACK:
        return FORMATS.get(PurePath(path.stem).suffix, "text"), path.suffix
    return FORMATS.get(path.suffix, "text"), ""


def records(raw: Any, name: str, source: Source, skip: int, request: int) -> Records:
    """Those after the first `skip`. `raw` is the unbuffered file, which is read `request` bytes at a time."""
    kind, compression = format_of(name)
    if raw.seek(0, io.SEEK_END) < 1024:
        raw.seek(0)
        pointer = raw.read(len(LFS_POINTER)) == LFS_POINTER
        require(not pointer, f"{name} is a Git LFS pointer, not the data; run `git lfs pull` in its repository")
    raw.seek(0)
    damage = (*DAMAGE, _zstd().ZstdError) if UNPACK.get(compression) is _open_zstd else DAMAGE
    try:
        if kind == "parquet" and not compression:
            yield from _parquet(raw, name, source, skip, request)
            return
        with io.BufferedReader(raw, request) as packed:
            stream = UNPACK[compression](packed) if compression else packed
            if kind == "parquet":
                yield from _parquet(stream, name, source, skip, request)
            elif kind == "arrow":
                yield from islice(_arrow(stream, name, source), skip, None)
            else:
                yield from islice(_decoded(stream, kind, name, source), skip, None)
    except damage as error:
        raise UserError(f"{name} cannot be read, as it is damaged or cut short ({error}); fetch it again") from None


def text_of_file(raw: Any, name: str, encoding: str) -> str | None:
    """The whole of a file in a joined folder, whatever its name. None for a binary file."""
    with io.BufferedReader(raw) as stream, _decoding(stream, encoding) as decoded:
        try:
            text = decoded.read(2**13)
            if "\0" not in text:
                text += decoded.read(fields.MAX_DOCUMENT + 1)
        except UnicodeError:
            return None
    require_short(len(text), name)
    return None if "\0" in text or text.startswith(LFS_POINTER.decode()) else text


def _decoding(stream: Any, encoding: str) -> io.TextIOWrapper:
    """A byte-order mark says what the file is, whatever the setting says."""
    start = stream.peek(4)
    return io.TextIOWrapper(stream, next((codec for mark, codec in MARKS.items() if start.startswith(mark)), encoding))


def _decoded(stream: Any, kind: str, name: str, source: Source) -> Records:
    if kind == "json or Julia":
        kind = "json" if stream.peek(1).lstrip(codecs.BOM_UTF8 + b" \r\n").startswith(b"{") else "text"
    with _decoding(stream, source.encoding) as decoded:
        try:
            if kind == "json":
                yield from _json(decoded, name, source)
            elif kind == "text":
                yield name, _text(decoded, name, source)
            else:
                yield from delimited_records(decoded, name, source, tabs=kind == "tsv")
        except UnicodeError as error:
            place = ""
            if isinstance(error, UnicodeDecodeError):
                place = f" at byte {stream.tell() - len(error.object) + error.start:,}"
            raise UserError(
                f"{name} is not {decoded.encoding.removesuffix('-sig')} text{place}; set data.encoding to its "
                "encoding, such as cp1252, or leave the file out with a glob or the source's `files`"
            ) from None


def _text(stream: IO[str], name: str, source: Source) -> str:
    text = stream.read(fields.MAX_DOCUMENT + 1)
    require(
        "\0" not in text,
        f"{name} has a zero byte at character {text.find(chr(0)):,}, so it is binary, or UTF-16 with no mark; "
        "leave it out with a glob or the source's `files`, or set data.encoding",
    )
    require(
        not _opens_with_record(text, source),
        f"{name} holds JSON records, but its name says that it is one text; end its name in .jsonl",
    )
    return text if text.endswith("\n") else text + "\n"


def _opens_with_record(text: str, source: Source) -> bool:
    """Whether the first line is a JSON object that holds a document."""
    line = re.match(r"\s*(\{.*)", text)
    try:
        return bool(line and fields.wanted(source, list(json.loads(line[1]))))
    except (ValueError, RecursionError):
        return False


def _json(stream: IO[str], name: str, source: Source) -> Records:
    """JSON Lines and arrays alike."""
    values = _json_values(stream, name)
    opening = list(islice(values, 1))
    if opening and (wrapped := _wrapped(opening[0][1], source)):
        opening += islice(values, 1)
        if len(opening) == 1:
            yield from ((f"{name} record {number}", record) for number, record in enumerate(wrapped, 1))
            return
    yield from opening
    yield from values


def _wrapped(value: Any, source: Source) -> list[Any] | None:
    """The records of a file such as `{"version": 2, "data": [...]}`."""
    if not isinstance(value, dict) or fields.wanted(source, list(value)):
        return None
    lists = [each for each in value.values() if isinstance(each, list) and each and isinstance(each[0], dict)]
    return lists[0] if len(lists) == 1 else None


def _json_values(stream: IO[str], name: str) -> Iterator[tuple[str, Any]]:
    """The values at the top of the file, or in the arrays at its top. Only a few are in memory at a time."""
    decode = json.JSONDecoder(strict=False).raw_decode
    blank: Any = re.compile(r"[\s\ufeff]*").match
    text, at, line, ended = "", 0, 1, False
    arrays, in_array, bare_strings = 0, False, False
    while True:
        start = blank(text, at).end()
        line, at = line + text.count("\n", at, start), start
        if at < len(text) and text[at] in (",]" if in_array else "["):
            arrays += text[at] == "["
            in_array, at = text[at] != "]", at + 1
            continue
        place = f"{name} line {line}"
        try:
            value, end = decode(text, at)
        except json.JSONDecodeError as error:
            if ended and at == len(text) and not in_array:
                return
            unfinished = error.pos > len(text) - 16 or error.msg.startswith("Unterminated")
            if ended or not unfinished:
                reason = error.msg.removesuffix(" at")
                raise UserError(f"{place} starts a broken JSON record ({reason}); mend or remove it") from None
            held = len(text) - at
            require_short(held, place)
            more = stream.read(min(max(2**16, held), fields.MAX_DOCUMENT + 1 - held))
            text, at, ended = text[at:] + more, 0, not more
            continue
        except (RecursionError, ValueError):
            raise UserError(f"{place} is nested too deeply, or holds too long a number; mend or remove it") from None

        bare_strings |= in_array and isinstance(value, str)
        if bare_strings and arrays > 1:
            raise UserError(f'{place} is a list of unnamed fields; write each record as an object: {{"text": "..."}}')
        yield place, value
        line, at = line + text.count("\n", at, end), end


def _parquet(file: Any, name: str, source: Source, skip: int, request: int) -> Records:
    import pyarrow.parquet as pq

    # With these options Arrow reads a page at a time, and nothing ahead.
    table = pq.ParquetFile(file, buffer_size=request, pre_buffer=False)
    columns = fields.required(source, table.schema_arrow.names, name)
    first = 0
    for number in range(table.num_row_groups):
        group = table.metadata.row_group(number)
        if first + group.num_rows > max(skip, first):
            rows = max(1, BATCH * group.num_rows // max(group.total_byte_size, BATCH))
            batches = table.iter_batches(rows, [number], columns, use_threads=False)
            yield from islice(_rows(batches, name, first), max(skip - first, 0), None)
        first += group.num_rows


def _arrow(stream: Any, name: str, source: Source) -> Records:
    """Arrow has a file format and a stream format, and both go by one extension."""
    if stream.peek(6).startswith(b"ARROW1"):
        reader = pa.ipc.open_file(stream)
        batches = map(reader.get_batch, range(reader.num_record_batches))
    else:
        batches = reader = pa.ipc.open_stream(stream)
    columns = fields.required(source, reader.schema.names, name)
    slices = (batch.slice(row, 64).select(columns) for batch in batches for row in range(0, len(batch), 64))
    return _rows(slices, name, 0)


def _rows(batches: Iterator[pa.RecordBatch], name: str, before: int) -> Records:
    rows = (record for batch in batches for record in _to_python(batch))
    return ((f"{name} row {number}", record) for number, record in enumerate(rows, before + 1))


def _to_python(batch: pa.RecordBatch) -> list[dict[str, Any]]:
    """A column gives each object in it the fields of all the others, as nulls, which a chat template would print."""
    records = batch.to_pylist()
    for name in (field.name for field in batch.schema if "struct<" in str(field.type)):
        for record in records:
            record[name] = _without_nulls(record[name])
    return records


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def archive_records(location: str, builder: str) -> Records:
    """The records of a data set's zip or tar file, as `datasets` unpacks them."""
    import datasets

    try:
        rows = datasets.load_dataset(builder, data_files=location, split="train", streaming=True)
        batches = (batch for table in rows.with_format("arrow").iter(64) for batch in table.to_batches())
        yield from _rows(batches, location, 0)
    except Exception as error:  # `datasets` passes on whatever its file systems and parsers raise
        raise UserError(f"{location} cannot be read ({error}); check that it is whole") from None
