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
        self.path = run / "metrics.jsonl"

    def rewind(self, step: int) -> bool:
        """Cut off what came after the checkpoint at `step`. True if that step's own line, written later, is missing."""
        self.path.touch()
        size = reached = 0
        with self.path.open("r+b") as file:
            for line in file:
                record = _parse(line)
                if not line.endswith(b"\n") or record.get("step", 0) > step:
                    break
                size, reached = size + len(line), record.get("step", reached)
            file.truncate(size)
        return reached < step

    def append(self, record: Record) -> None:
        try:
            with self.path.open("a", encoding="utf-8") as file:
                file.write(json.dumps(record) + "\n")
        except OSError as error:
            raise UserError(f"could not write {self.path}: {error}; make room and run the same command") from None

    def sync(self) -> None:
        store.sync(self.path)

    def after(self, step: int) -> Iterator[Record]:
        with self.path.open("rb") as file:
            yield from (record for record in map(_parse, file) if record.get("step", 0) > step)


def _parse(line: bytes) -> Record:
    try:
        return json.loads(line)
    except ValueError:  # a line torn by a power cut must not keep a run from resuming
        return {}
