"""What a command asks of its own process. Imports no torch."""

import ctypes
import platform


def keep_freed_memory() -> None:
    """Blocks of up to 32 MiB. Handing them back and faulting them in again is a fifth of a step on a CPU.

    Keeping larger ones too would leave gaps in the heap: half as much memory again with a 128K vocabulary.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold, libc = -1, -3, ctypes.CDLL(None)
        libc.mallopt(trim_threshold, -1)  # never trim
        libc.mallopt(mmap_threshold, 2**25)
