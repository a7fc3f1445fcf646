"""What a command asks of its own process. Imports no torch."""

import ctypes
import gc
import platform
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def importing() -> Iterator[None]:
    """For large libraries. A third of their start-up goes on searches for garbage that find next to none."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()  # or the searches would only come later
        gc.enable()


def keep_freed_memory() -> None:
    """Blocks of up to 32 MiB. Handing them back and faulting them in again is a fifth of a step on a CPU.

    Keeping larger ones too would leave gaps in the heap: half as much memory again with a 128K vocabulary.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold, libc = -1, -3, ctypes.CDLL(None)
        libc.mallopt(trim_threshold, -1)  # never trim
        libc.mallopt(mmap_threshold, 2**25)
