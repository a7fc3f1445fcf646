"""How much is worked on at a time. `farspan plan` reads these too, so nothing here imports torch."""

from itertools import pairwise

BUCKET = 50_000_000  # elements in each of ZeRO's communication buffers; DeepSpeed's own default takes 2 GB


def slice_tokens(vocabulary: int, on_gpu: bool) -> int:
    """Tokens whose logits exist together: enough for efficient products, and on a CPU few enough to stay in cache."""
    if on_gpu:
        return max(2**27 // vocabulary, 2048)
    return min(max(2**21 // vocabulary, 512), 4096)


def inference_chunk(on_gpu: bool) -> int:
    """Tokens in a forward pass at inference: enough to fill a GPU, or few enough to stay in a CPU's cache."""
    return 16384 if on_gpu else 2048


def chunks(tokens: range, size: int, sp: int = 1) -> list[range]:
    """The last one is longer if the rest would not give each rank a token.

    >>> chunks(range(9), 4, sp=1), chunks(range(9), 4, sp=2)
    ([range(0, 4), range(4, 8), range(8, 9)], [range(0, 4), range(4, 9)])
    """
    starts = range(tokens.start, tokens.stop - sp + 1, size)
    if not starts:
        return []
    return [range(start, stop) for start, stop in pairwise([*starts, tokens.stop])]


def padded_vocabulary(vocabulary: int) -> int:
    """Matrix units want rows of a multiple of 16 bytes. Once the head must be copied, it may as well fill a tile.

    >>> padded_vocabulary(50257), padded_vocabulary(32008)
    (50304, 32008)
    """
    if vocabulary % 8 == 0:
        return vocabulary
    return vocabulary + -vocabulary % 64


def bucket(parameters: int) -> int:
    return min(parameters + parameters % 2, BUCKET)  # DeepSpeed refuses an odd number


def runs(sizes: dict[str, int], limit: float) -> list[list[str]]:
    """The names in order, cut into runs of at most `limit`. A name that is over it stands alone.

    >>> runs({"a": 2, "b": 2, "c": 9, "d": 1}, 4)
    [['a', 'b'], ['c'], ['d']]
    """
    found, room = list[list[str]](), -1.0
    for name, size in sizes.items():
        if size > room:
            found.append([])
            room = limit
        found[-1].append(name)
        room -= size
    return found
