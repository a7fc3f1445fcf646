"""Where a record becomes a document: which of its fields are read, and what they must hold."""

from collections.abc import Iterator, Sequence
from typing import Any

from farspan.config.data import Source
from farspan.data.chat.messages import EXTRAS, LISTS, chat_fields, continues, lists_messages
from farspan.data.chat.tokens import Conversation
from farspan.errors import UserError, require

MAX_DOCUMENT = 2**29  # characters
PATH_FIELDS = "path", "file_path", "max_stars_repo_path"  # where data sets of code keep a file's path
TEXT_FIELDS = "text", "content"  # where a string is text, even that of a JSON file of messages
Records = Iterator[tuple[str, Any]]  # where a record is, and its fields or its bare text


def wanted(source: Source, names: Sequence[str]) -> list[str]:
    """Which of the fields `names` must be fetched. None of them, if they hold no document."""
    if source.join:
        others = [source.join, *PATH_FIELDS] if source.column in names else []
    else:
        # Beside a text, `input_ids` are only that text again.
        beside_text = source.column in names and source.column != "input_ids"
        others = chat_fields([name for name in names if not (beside_text and name == "input_ids")])
        if source.column in names:  # it may hold messages
            others += ["prompt", *EXTRAS]
    return [name for name in dict.fromkeys([source.column, *others]) if name in names]


def required(source: Source, names: Sequence[str], place: str) -> list[str]:
    """As `wanted`, but a missing field is refused."""
    if not (fields := wanted(source, names)):
        require(not chat_fields(names), f"{place} holds a conversation, which cannot be joined; remove `join`")
        raise UserError(
            f"{place} has no field {source.column!r}; set data.column to one of {list(names)[:40]}. "
            "A conversation needs `messages`, `conversations`, `prompt` with `completion`, or `input_ids`"
        )
    if source.join and source.join not in names:
        raise UserError(f"{place} has no field {source.join!r}; set `join` to `folder` or one of {list(names)[:40]}")
    return fields


def document_of(record: Any, source: Source, place: str) -> str | Conversation:
    """The text in the source's column if there is one, or else the record's conversation."""
    if not isinstance(record, dict):
        return text_of(record, source, place)
    value, is_chat_column = record.get(source.column), source.column in (*LISTS, "input_ids")
    if isinstance(value, str) and value and not _is_list_as_text(value, source.column):
        return text_of(record, source, place)

    filled = {name: each for name, each in record.items() if each is not None}
    if "prompt" in filled and "completion" in record:
        filled.setdefault("completion", "")  # so that it is reported, and not taken for an empty record
    if value and source.column == "input_ids":
        filled = {name: each for name, each in filled.items() if name not in (*LISTS, "prompt")}
    elif value and is_chat_column:
        filled["messages"] = value
    elif lists_messages(value):
        is_completion = filled.get("prompt") and continues(filled["prompt"], value)
        filled = {name: each for name, each in filled.items() if name not in LISTS}
        filled["completion" if is_completion else "messages"] = value
    elif value:
        return text_of(record, source, place)
    if names := chat_fields(filled):
        return Conversation(place, {name: filled[name] for name in names})
    return "" if chat_fields(record) else text_of(record, source, place)


def _is_list_as_text(value: str, column: str) -> bool:
    if column in (*LISTS, "input_ids"):
        return value.lstrip().startswith("[")
    return column not in TEXT_FIELDS and lists_messages(value)


def text_of(record: Any, source: Source, place: str) -> str:
    """Empty for a null or blank record."""
    if isinstance(record, dict):
        if source.column not in record:
            required(source, list(record), place)
        record = record[source.column]
    if record is None:
        return ""
    if _lists_files(record):
        joined = Joined(place)
        for file in record:
            joined.add(path_of(file), text_of(file.get("content"), source, place))
        return joined.text
    if not isinstance(record, str):
        raise UserError(f"{place} holds {record!r:.60} and not text; data.column={source.column} must name text")
    require_short(len(record), place)
    try:
        record.isascii() or record.encode()
    except UnicodeEncodeError as error:
        raise UserError(f"{place} holds {record[error.start]!a}, half of a surrogate pair; mend the record") from None
    return "" if record.isspace() else record


def path_of(record: dict[str, Any]) -> str:
    return str(next(filter(None, map(record.get, PATH_FIELDS)), ""))


def _lists_files(value: Any) -> bool:
    """The Stack v3 has a record for each repository, with a list of its files."""
    if not isinstance(value, list) or not all(isinstance(file, dict) and path_of(file) for file in value):
        return False
    return not value or any("content" in file for file in value)


def require_short(characters: int, place: str) -> None:
    if characters > MAX_DOCUMENT:
        raise UserError(f"{place} is a document of over {MAX_DOCUMENT:,} characters; split it, or leave it out")


class Joined:
    r"""Files that make one document, each under its path.

    >>> joined = Joined("demo")
    >>> joined.add("demo/a.py", "x = 1"), joined.add("demo/b.py", "y = 2\n")
    (None, None)
    >>> joined.text
    '### demo/a.py\nx = 1\n\n### demo/b.py\ny = 2\n'
    """

    def __init__(self, place: str) -> None:
        self.place, self.size = place, 0
        self.files: list[tuple[str, str]] = []

    def add(self, path: str, text: str) -> None:
        if text.strip():
            # The name of a file need not be valid UTF-8.
            heading = f"### {path.encode(errors='replace').decode()}\n" if path else ""
            self.files.append((path, heading + text.removesuffix("\n") + "\n"))
            self.size += len(self.files[-1][1]) + 1
            require_short(self.size, self.place)

    @property
    def text(self) -> str:
        """In the order of the paths. Records that have none stay as they came."""
        return "\n".join(text for _, text in sorted(self.files, key=lambda file: file[0].split("/")))
