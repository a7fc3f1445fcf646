"""The one place that chooses between a CPU's dense operations and the plain ones."""

from types import ModuleType

from torch import Tensor

from farspan.kernels import dense
from farspan.kernels.cpu import dense as cpu_dense


def ops(x: Tensor) -> ModuleType:
    """The functions of `kernels.dense`, for the device that x is on."""
    return cpu_dense if x.is_cpu else dense


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return ops(x).linear(x, weight, bias)
