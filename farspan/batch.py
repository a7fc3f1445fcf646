"""A row of tokens on one flat axis, with the bounds of its documents."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

NO_TARGET = -100
PADDING_RUN = 128  # padding is cut into documents this short, so that full layers spend nothing on it


@dataclass(frozen=True)
class Batch:
    """
    >>> row = Batch.pack([[5, 6, 7], [8, 9]], length=6)
    >>> row.targets.tolist(), row.positions.tolist(), row.bounds
    ([6, 7, -100, 9, -100, -100], [0, 1, 2, 0, 1, 0], (0, 3, 5, 6))
    >>> row.piece(1, 4).targets.tolist(), row.piece(1, 4).bounds
    ([7, -100, 9], (0, 3, 5, 6))
    """

    tokens: Tensor  # [T] int64, as are the next three
    targets: Tensor  # the next token in the same document, or NO_TARGET
    positions: Tensor  # from the start of the token's document
    extents: Tensor  # the length of the token's document, which dynamic NTK scales by
    bounds: tuple[int, ...]  # of the whole row, even in a piece: any rank or chunk can work out its own mask
    skips: Tensor | None = None  # [T] what full layers add to the positions, under data.skip_positions
    # Under data.stand_ins, as data/stand_ins.py describes. They are given together, and only with `skips`.
    gaps: Tensor | None = None  # [T] how many gaps of the token's document lie wholly before it
    stands_for: Tensor | None = None  # [T] how many skipped tokens its key counts for besides itself

    @classmethod
    def pack(cls, documents: Sequence[ArrayLike], length: int = 0) -> Self:
        """The documents end to end, padded to `length` if they fall short of it."""
        parts = [np.asarray(document, dtype=np.int64) for document in documents]
        used = sum(map(len, parts))
        for start in range(used, length, PADDING_RUN):
            parts.append(np.zeros(min(PADDING_RUN, length - start), np.int64))
        tokens = np.concatenate(parts)
        lengths = np.array([len(part) for part in parts if len(part)])
        ends = lengths.cumsum()

        targets = np.roll(tokens, -1)
        targets[ends - 1] = NO_TARGET  # a document's last token
        targets[used:] = NO_TARGET  # the padding
        document_starts = (ends - lengths).repeat(lengths)
        positions = np.arange(len(tokens)) - document_starts
        extents = lengths.repeat(lengths)
        columns = [torch.from_numpy(column) for column in (tokens, targets, positions, extents)]
        return cls._of(columns, bounds=(0, *ends.tolist()))

    @classmethod
    def join(cls, rows: Sequence["Batch"]) -> Self:
        """The rows end to end, as one."""
        count = max(len(row.columns) for row in rows)
        # Zeros in an optional column change nothing.
        filled = [[*row.columns, *[torch.zeros_like(row.tokens)] * (count - len(row.columns))] for row in rows]
        columns = [torch.cat(parts) for parts in zip(*filled, strict=True)]
        lengths = (end - start for row in rows for start, end in pairwise(row.bounds))
        return cls._of(columns, (0, *accumulate(lengths)))

    @classmethod
    def _of(cls, columns: Iterable[Tensor], bounds: tuple[int, ...]) -> Self:
        tokens, targets, positions, extents, *optional = columns
        return cls(tokens, targets, positions, extents, bounds, *optional)

    @property
    def columns(self) -> tuple[Tensor, ...]:
        optional = [column for column in (self.skips, self.gaps, self.stands_for) if column is not None]
        return self.tokens, self.targets, self.positions, self.extents, *optional

    @property
    def unskipped(self) -> Self:
        return replace(self, skips=None, gaps=None, stands_for=None)

    @property
    def documents(self) -> list["Batch"]:
        """Each as a row of its own."""
        return [replace(self.piece(start, end), bounds=(0, end - start)) for start, end in pairwise(self.bounds)]

    def __len__(self) -> int:
        return len(self.tokens)

    def piece(self, start: int, end: int) -> "Batch":
        return self._of((column[start:end] for column in self.columns), self.bounds)

    def scored(self, where: Tensor) -> Self:
        """The same row with only the targets at `where`, a mask over the tokens that predict them."""
        return replace(self, targets=self.targets.where(where, NO_TARGET))

    def predicting(self, wanted: np.ndarray) -> Self:
        """The same row with only the `wanted` tokens as targets. The mask may end where the padding starts."""
        predicts_one = np.zeros(len(self), bool)
        predicts_one[: len(wanted) - 1] = wanted[1:]  # a token is predicted by the one before it
        return self.scored(torch.from_numpy(predicts_one))

    def to(self, device: torch.device) -> "Batch":
        if device.type == "cpu":
            return self
        # From pinned memory the copy is queued behind earlier work, and the host does not wait for it.
        return self._of(torch.stack(self.columns).pin_memory().to(device, non_blocking=True), self.bounds)
