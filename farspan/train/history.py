"""`metrics.jsonl`, the record of a run: one line for each step that its checkpoints descend from."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from farspan import store
from farspan.errors import UserError

Record = dict[str, Any]


class History:
    def __init__(self, run: Path) -> None:
        self.path = store.own(run / "metrics.jsonl")

    def last_step(self) -> int:
        """0 if no step was recorded."""
        return max((record["step"] for record in self.after(0)), default=0)

    def after(self, step: int) -> Iterator[Record]:
        for _, record in self._lines():
            if record and record["step"] > step:
                yield record

    def rewind(self, step: int) -> None:
        """Cut off what came after the checkpoint at `step`."""
        size = 0
        for line, record in self._lines():
            if record and record["step"] > step:
                break
            size += len(line)
        with self.path.open("ab") as file:
            file.truncate(size)

    def append(self, record: Record) -> None:
        try:
            with self.path.open("a", encoding="utf-8") as file:
                file.write(json.dumps(record) + "\n")
        except OSError as error:
            raise UserError(f"could not write {self.path}: {error}; make room and run the same command") from None

    def sync(self) -> None:
        store.sync(self.path)

    def _lines(self) -> Iterator[tuple[bytes, Record | None]]:
        """Each line that was written to its end, with its record."""
        if not self.path.exists():
            return
        with self.path.open("rb") as file:
            for line in file:
                if line.endswith(b"\n"):
                    yield line, _parse(line)


def _parse(line: bytes) -> Record | None:
    """None for a line that a power cut has spoilt, which must not keep a run from resuming."""
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return record if isinstance(record, dict) and isinstance(record.get("step"), int) else None
