"""All code that exists for a CPU alone. As a module, this package is the attention back end `cpu`."""

from farspan.kernels.cpu.attention import backward, forward
from farspan.kernels.cpu.tuning import release_freed_memory, tune

__all__ = ["backward", "forward", "release_freed_memory", "tune"]
