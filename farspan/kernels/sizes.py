"""How much is worked on at a time. `farspan plan` reads these too, so nothing here imports torch."""


def slice_tokens(vocabulary: int, on_gpu: bool) -> int:
    """Enough tokens to keep the products efficient; on a CPU, few enough for the logits to stay in cache."""
    return max(2**27 // vocabulary, 2048) if on_gpu else min(max(2**21 // vocabulary, 512), 4096)


# Tokens that go through a layer's products together on a CPU. More would leave the cache, and come from fresh pages.
CPU_SLICE = 1024


def bucket(parameters: int, on_gpu: bool) -> int:
    """Elements in each of ZeRO's communication buffers. DeepSpeed's own default takes 2 GB, whatever the model."""
    return min(parameters + parameters % 2, 50_000_000 if on_gpu else 2**21)  # it refuses an odd number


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
