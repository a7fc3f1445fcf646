"""From a kernel's name to a back end that can do the job, checked against the reference before a run trusts it."""

from importlib import import_module
from importlib.util import find_spec
from typing import cast, get_args

import torch

from farspan.config.model import KernelName
from farspan.errors import require
from farspan.kernels import flash, record, reference
from farspan.kernels.mask import Kernel, Mask

# Relative error, by norm, that rounding alone stays under.
TOLERANCE = {torch.float64: 1e-10, torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}


def choose(
    name: str,
    device: torch.device,
    dtype: torch.dtype,
    heads: int,
    kv_heads: int,
    head_dim: int,
    window: int | None,
    alibi: bool = False,
) -> Kernel:
    """The back end for one kind of layer. Only `auto` may fall back; any other name is used or refused."""
    require(name in get_args(KernelName), f"there is no kernel {name!r}; use one of {', '.join(get_args(KernelName))}")
    if name == "auto" and device.type != "cpu":
        return _fastest(device, dtype, heads, kv_heads, head_dim, window, alibi)
    if name == "flash":
        obstacle = flash.obstacle(device, dtype, head_dim, alibi)
        require(not obstacle, f"kernel flash cannot run: {obstacle}")
        return flash.candidates(device, head_dim, alibi)[0]
    if name == "triton":
        obstacle = _triton_obstacle(device, dtype, head_dim)
        require(not obstacle, f"kernel triton cannot run: {obstacle}")
    require(name != "cpu" or device.type == "cpu", f"kernel cpu cannot run on {device}; use auto")
    return _module("cpu" if name == "auto" else name)


def _module(name: str) -> Kernel:
    return cast(Kernel, import_module(f"farspan.kernels.{name}"))


def _triton_obstacle(device: torch.device, dtype: torch.dtype, head_dim: int) -> str | None:
    if not find_spec("triton"):
        return "Triton is not installed; run `pip install triton`"
    return import_module("farspan.kernels.triton").obstacle(device, dtype, head_dim)


def _fastest(
    device: torch.device, dtype: torch.dtype, heads: int, kv_heads: int, head_dim: int, window: int | None, alibi: bool
) -> Kernel:
    """Flash, unless it cannot do the job or this card's record shows ours faster. Never the dense reference."""
    no_flash, no_triton = flash.obstacle(device, dtype, head_dim, alibi), _triton_obstacle(device, dtype, head_dim)
    require(
        not (no_flash and no_triton),
        f"no fused kernel can run. flash: {no_flash}. triton: {no_triton}. Short rows can use model.kernel=reference",
    )
    if no_flash:
        return _module("triton")
    rival = flash.candidates(device, head_dim, alibi)[0]
    if no_triton or alibi:  # the record holds no timings with ALiBi
        return rival
    found = record.measured(device).get(record.shape(dtype, heads, kv_heads, head_dim, window))
    return _module("triton") if found and describe(rival) in found["beats"] else rival


def describe(kernel: Kernel) -> str:
    """Such as "cpu", "triton" or "flash (flash-attn 3)"."""
    return kernel.__name__.rpartition(".")[2]


def relative_error(got: torch.Tensor, expected: torch.Tensor) -> float:
    """By norm. NaN comes out as infinity, so that it cannot pass a comparison."""
    got, expected = got.detach().double(), expected.detach().double()
    error = (got - expected).norm() / expected.norm().clamp_min(1e-30)
    return float(error.nan_to_num(torch.inf, torch.inf))


def self_check(
    kernel: Kernel,
    device: torch.device,
    dtype: torch.dtype,
    heads: int,
    kv_heads: int,
    head_dim: int,
    window: int | None,
    alibi: bool = False,
) -> float:
    """The largest error of the output and gradients on a tiny packed case. Raises if rounding cannot explain it."""
    mask = Mask((0, 90, 91, 150), 140, window and 7)
    generator = torch.Generator().manual_seed(0)
    shapes = [(mask.queries, heads, head_dim)] * 2 + [(mask.keys, kv_heads, head_dim)] * 2
    inputs = [torch.randn(shape, generator=generator).to(device, dtype) for shape in shapes]
    slopes = torch.rand(heads, generator=generator).to(device) if alibi else None

    def results(kernel: Kernel, dout: torch.Tensor, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> tuple:
        out, lse = kernel.forward(q, k, v, mask, slopes)
        return out, lse, *kernel.backward(dout, q, k, v, out, lse, mask, slopes)

    expected = results(cast(Kernel, reference), *(x.double() for x in inputs))
    error = max(map(relative_error, results(kernel, *inputs), expected))
    require(
        error <= TOLERANCE[dtype],
        f"kernel {describe(kernel)} is off the reference by {error:.1e} on this machine; set another model.kernel",
    )
    return error
