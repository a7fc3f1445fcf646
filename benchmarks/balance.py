"""How near the dearest of 8 ranks is to their mean, by counted FLOPs, with two rows each of a mixed corpus."""

from dataclasses import replace
from itertools import accumulate

import numpy as np

from benchmarks.step import row
from farspan.config.load import load_config
from farspan.data.pack import pack
from farspan.parallel.shares import deal
from farspan.plan.compute import training_flops

RANKS, ROWS_EACH = 8, 2


def row_costs(length: int, pattern: str, rng: np.random.Generator) -> np.ndarray:
    """Half the tokens are in web pages of about 1,000 tokens, and half in books of about 100,000."""
    model = replace(load_config("1b").model, vocab_size=49152, pattern=pattern)
    sizes = np.concatenate([rng.lognormal(6.4, 1, 100_000), rng.lognormal(11, 1, 1000)]).astype(np.int64) + 2
    rows, _, pieces = pack(sizes.cumsum() - sizes, sizes, length)
    by_row = np.split(pieces, np.flatnonzero(np.diff(rows)) + 1)
    return np.array([training_flops(model, (0, *accumulate(lengths.tolist()))) for lengths in by_row])


def run(quick: bool, text: str) -> list[dict]:
    rows = []
    for length, pattern in [(32768, "LLLLLF"), (131072, "LLLLLF"), (32768, "F")][: 1 if quick else None]:
        rng = np.random.default_rng(0)
        costs = rng.permutation(row_costs(length, pattern, rng))
        steps = costs[: len(costs) // (RANKS * ROWS_EACH) * RANKS * ROWS_EACH].reshape(-1, RANKS * ROWS_EACH)
        by_cost = sum(max(step[hand].sum() for hand in deal(step.tolist(), RANKS)) for step in steps)
        by_turns = steps.reshape(-1, ROWS_EACH, RANKS).sum(1).max(1).sum()
        mean = steps.sum() / RANKS
        rows.append(
            row(
                f"1b {pattern}, {length:,}",
                "dearest / mean",
                float(by_cost / mean),
                float(by_turns / mean),
                "dealt by turns",
            )
        )
    return rows
