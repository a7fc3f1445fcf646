"""Which rank holds, and which works on, each part of a row. Plain arithmetic that imports no torch."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from farspan.errors import require
from farspan.kernels.mask import Mask, first_visible, overlap, relative


class Box(NamedTuple):
    """Part of a [tokens, heads, D] tensor that is spread over the ranks."""

    tokens: range
    heads: range

    def __and__(self, other: "Box") -> "Box":
        return Box(overlap(self.tokens, other.tokens), overlap(self.heads, other.heads))

    @property
    def size(self) -> int:
        return len(self.tokens) * len(self.heads)

    def within(self, outer: "Box") -> tuple[slice, ...]:
        """Where it lies in a tensor that holds `outer`."""
        return relative(self.tokens, outer.tokens), relative(self.heads, outer.heads)


def check_sp(sp: int, world: int) -> None:
    divisors = [n for n in range(1, world + 1) if world % n == 0]
    require(
        world % sp == 0,
        f"parallel.sp={sp} does not divide the {world} rank{'s' * (world > 1)}; use one of {divisors}, "
        f"or launch with `deepspeed --num_gpus {sp}`",
    )


def shards(tokens: range, sp: int) -> list[range]:
    """The tokens that each rank holds.

    >>> shards(range(7), 2)
    [range(0, 3), range(3, 7)]
    """
    return [tokens[len(tokens) * rank // sp : len(tokens) * (rank + 1) // sp] for rank in range(sp)]


def deal(costs: Sequence[float], dp: int) -> list[list[int]]:
    """The rows of each dp rank, so that the dearest rank is near the mean. No rank has two more rows than another.

    Rows go out in rounds, dearest first, and in each round the dearest goes to the rank that has the least so far.
    So the rows of one round are alike too, which matters where ZeRO makes the ranks wait for each other in each pass.

    >>> deal([9, 8, 1, 2], dp=2)
    [[0, 2], [1, 3]]
    """
    dearest_first = sorted(range(len(costs)), key=lambda row: -costs[row])
    hands: list[list[int]] = [[] for _ in range(dp)]
    loads = [0.0] * dp
    for start in range(0, len(costs), dp):
        idlest_first = sorted(range(dp), key=lambda rank: loads[rank])
        for rank, row in zip(idlest_first, dearest_first[start : start + dp], strict=False):
            hands[rank].append(row)
            loads[rank] += costs[row]
    return hands


def head_split(sp: int, heads: int, kv_heads: int) -> int:
    """Into how many equal parts the heads go. A part is whole groups, or an equal share of one.

    >>> head_split(4, 9, 3), head_split(6, 9, 3), head_split(4, 4, 1)
    (1, 3, 4)
    """
    for parts in range(sp, 1, -1):
        even = sp % parts == 0 and heads % parts == 0
        if even and (kv_heads % parts == 0 or parts % kv_heads == 0):
            return parts
    return 1


@lru_cache(maxsize=4)
def head_shares(
    bounds: tuple[int, ...], tokens: range, window: int | None, sp: int, heads: int, kv_heads: int
) -> tuple[list[Box], list[range]]:
    """Each rank's queries among `tokens`, and the key heads that those read.

    As in Ulysses, each rank takes all tokens for a share of the heads. Where the heads do not divide that far, the
    ranks that share them cut the queries so that each has as many visible pairs. Here two ranks share each head:

    >>> queries, _ = head_shares((0, 8), range(8), None, sp=4, heads=2, kv_heads=2)
    >>> [(box.tokens, box.heads[0]) for box in queries]
    [(range(0, 6), 0), (range(0, 6), 1), (range(6, 8), 0), (range(6, 8), 1)]
    """
    parts = head_split(sp, heads, kv_heads)
    runs = sp // parts
    pairs = Mask.between(bounds, tokens.start, tokens.stop, window).seen.cumsum()
    cuts = [0]
    for number in range(1, runs):
        even = int(pairs.searchsorted(pairs[-1] * number / runs)) + 1
        earliest, latest = cuts[-1] + 1, len(tokens) - (runs - number)  # no run is empty
        cuts.append(min(max(even, earliest), latest))
    group = heads // kv_heads
    queries, key_heads = [], []
    for start, stop in pairwise([*cuts, len(tokens)]):
        for own in shards(range(heads), parts):
            queries.append(Box(tokens[start:stop], own))
            key_heads.append(range(own[0] // group, own[-1] // group + 1))
    return queries, key_heads


def full_shares(bounds: tuple[int, ...], sp: int, heads: int, kv_heads: int) -> tuple[list[Box], list[Box]]:
    """Each rank's queries in a full layer over a whole row, and the keys that they see."""
    queries, key_heads = head_shares(bounds, range(bounds[-1]), None, sp, heads, kv_heads)
    seen = [range(first_visible(bounds, box.tokens.start, None), box.tokens.stop) for box in queries]
    return queries, [Box(tokens, heads) for tokens, heads in zip(seen, key_heads, strict=True)]
