"""CSV and TSV, as spreadsheets and scripts write them."""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import IO, Any

from farspan.config.data import Source
from farspan.data import record as fields
from farspan.data.record import Records, require_short
from farspan.errors import UserError

TITLE_LINES = 20  # that may stand above the header
LOOK_AHEAD = 2**20  # characters that decide whether a TSV file quotes its fields


@dataclass(frozen=True)
class _Header:
    line: int
    names: list[str]
    separator: str
    spaced: bool  # whether a space follows each separator


def delimited_records(stream: IO[str], name: str, source: Source, tabs: bool) -> Records:
    csv.field_size_limit(fields.MAX_DOCUMENT)
    lines = _lines(stream, name)
    header = _header(lines, name, source, "\t,;" if tabs else ",;\t")
    if header is None:
        return
    fields.required(source, header.names, f"{name} line {header.line}")
    indices = {field: header.names.index(field) for field in fields.wanted(source, header.names)}
    if tabs and header.separator == "\t":
        rows = _tab_rows(lines, name, header)
    else:
        rows = _rows(lines, name, header, header.line + 1)
    for line, row in rows:
        yield f"{name} line {line}", {field: row[index] for field, index in indices.items()}


def _lines(stream: IO[str], name: str) -> Iterator[str]:
    while line := stream.readline(fields.MAX_DOCUMENT + 1):
        require_short(len(line), f"a line of {name}")
        yield line


def _header(lines: Iterator[str], name: str, source: Source, separators: str) -> _Header | None:
    """The first line that names the column. Lines above it must look like a title, and not like another header."""
    first, widest, after_gap = None, 0, False
    for number, line in enumerate(lines, 1):
        if re.fullmatch(r"(sep=.)?[\s,;]*", line):  # Excel may put a line such as `sep=;` on top
            after_gap = True
            continue
        splits = (_split(number, line, separator, source) for separator in separators)
        header = max(splits, key=lambda split: (bool(fields.wanted(source, split.names)), len(split.names)))
        filled = sum(map(bool, header.names))
        if fields.wanted(source, header.names) and (filled > widest or after_gap):
            return header
        first, widest, after_gap = first or header, max(widest, filled), False
        if number > TITLE_LINES:
            break
    if first is None:
        return None
    raise UserError(
        f"{name} line {first.line} has no column {source.column!r}; set data.column to one of {first.names[:40]}, "
        "or if that line is not the header, remove it"
    )


def _split(number: int, line: str, separator: str, source: Source) -> _Header:
    cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    # A column may be spelt in another case, unless one is spelt exactly.
    spelt = {field.lower(): field for field in (source.column, source.join) if field and field not in cells}
    names = [spelt.get(cell.strip().lower(), cell) for cell in cells]
    return _Header(number, names, separator, spaced=line.count(separator + " ") == len(names) - 1 > 0)


def _rows(
    lines: Iterator[str], name: str, header: _Header, first: int, quoted: bool = True
) -> Iterator[tuple[int, list[str]]]:
    """Each with the number of the line that it starts on."""
    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    rows = csv.reader(lines, delimiter=header.separator, skipinitialspace=header.spaced, quoting=quoting, strict=True)
    line, width = first, len(header.names)
    try:
        for row in rows:
            if len(row) == width:
                yield line, row
            elif "".join(row).strip():
                raise csv.Error(f"{len(row)} fields under a header of {width}")
            line = first + rows.line_num
    except csv.Error as error:
        if "field limit" in str(error):
            require_short(fields.MAX_DOCUMENT + 1, f"{name} line {line}")
        fix = "put quotes around its text, and double the quotes inside it"
        raise UserError(f"{name} line {line} is broken CSV ({error}); {fix}") from None


def _tab_rows(lines: Iterator[str], name: str, header: _Header) -> Iterator[tuple[int, list[str]]]:
    """Spreadsheets quote the fields of a TSV file, and most scripts do not. The first quotes show which this is."""
    number, tabs = header.line + 1, len(header.names) - 1
    for line in lines:
        if re.search(r'(^|\t) ?"', line):
            break
        yield from _rows(iter([line]), name, header, number)
        number += 1
    else:
        return

    ahead, size = [line], len(line)
    while size < LOOK_AHEAD and (line := next(lines, "")):
        ahead.append(line)
        size += len(line)
    could_be_bare = all(line.count("\t") == tabs or line.isspace() for line in ahead)
    quoted = not could_be_bare or _sound_quotes(ahead, header, whole=size < LOOK_AHEAD)

    for start, row in _rows(chain(ahead, lines), name, header, number, quoted):
        text = "".join(row)
        if could_be_bare and "\n" in text and "\t" in text:
            raise UserError(
                f"{name} line {start} opens a quote that a later row closes, so these are one document or several; "
                "if quotes enclose fields, name the file .csv, and if they are text, save it as JSON Lines"
            )
        yield start, row


def _sound_quotes(lines: list[str], header: _Header, whole: bool) -> bool:
    """Whether the lines can be read with quotes around fields. Unless they are `whole`, the last row may be cut."""
    rows = csv.reader(lines, delimiter="\t", skipinitialspace=header.spaced, strict=True)
    try:
        return all(len(row) == len(header.names) or not "".join(row).strip() for row in rows)
    except csv.Error:
        return not whole and rows.line_num == len(lines)
