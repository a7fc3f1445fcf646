"""Which tokens need an output. With a long document and a short answer, the last layer and the head skip the rest."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from farspan.batch import NO_TARGET, Batch

WORTH_SKIPPING = 0.25  # the share of tokens with no target from which picking out the others pays
SHORTEST_GAP = 128  # tokens between two targets, under which one call of attention serves both
MOST_RUNS = 16  # each costs a call of attention, and a gradient as large as the keys


class Wanted(NamedTuple):
    rows: Tensor  # [N] of the tensors of this piece of the row, on its device
    runs: tuple[range, ...]  # of the row's tokens; they cover what is wanted in the pieces that attend together


NO_TOKENS = Wanted(torch.zeros(0, dtype=torch.int64, device="cpu"), ())


def wanted_tokens(row: Batch, together: range, own: range, device: torch.device) -> Wanted | None:
    """Those with a target among the tokens `own`, which attend `together` with other ranks'. None stands for all."""
    has_target = row.targets[together.start : together.stop] != NO_TARGET
    tokens = np.flatnonzero(has_target.numpy()) + together.start
    if len(tokens) > (1 - WORTH_SKIPPING) * len(together):
        return None
    rows = tokens[(own.start <= tokens) & (tokens < own.stop)] - own.start
    # With no target here, one token still goes through, so that every parameter gets a gradient on every rank.
    index = torch.from_numpy(rows) if len(rows) else torch.zeros(1, dtype=torch.int64)
    if device.type == "cuda":
        index = index.pin_memory().to(device, non_blocking=True)
    return Wanted(index, runs_over(tokens))


def runs_over(tokens: np.ndarray) -> tuple[range, ...]:
    """A few runs that cover these rising numbers, and leave out the widest gaps.

    >>> runs_over(np.array([3, 4, 9, 500, 501]))
    (range(3, 10), range(500, 502))
    """
    if not len(tokens):
        return ()
    gaps = np.diff(tokens)
    widest = np.argsort(-gaps, kind="stable")[: MOST_RUNS - 1]
    cuts = np.sort(widest[gaps[widest] > SHORTEST_GAP]) + 1
    return tuple(range(run[0], run[-1] + 1) for run in np.split(tokens, cuts))
