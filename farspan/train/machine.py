"""What this device can do and has used."""

import os
import resource
import shutil
import sys
import sysconfig
import time
from functools import cache
from pathlib import Path

import psutil
import torch

from farspan.config.schema import Config
from farspan.device import dtype_of
from farspan.errors import require
from farspan.kernels.ops import linear
from farspan.parallel import ranks
from farspan.parallel.shares import check_sp

# The maker's dense bf16 TFLOP/s, by the first of these found in the card's name.
_RATED = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312, "B200": 2250}


def start(stages: list[Config]) -> torch.device:
    """Join the ranks on this rank's device, and refuse what the machine cannot do. Call it before preparing data."""
    for stage in stages:
        check_sp(stage.parallel.sp, ranks.world_size())
    device = ranks.connect()
    with ranks.together():  # nodes may differ
        for stage in stages:
            dtype_of(stage.train.precision, device)
        _check_compiler(stages, device)
    return device


def _check_compiler(stages: list[Config], device: torch.device) -> None:
    """torch.compile and Triton build C at their first call, and slim images lack what that takes."""
    on_gpu = device.type == "cuda"
    if any(on_gpu and stage.model.kernel == "triton" for stage in stages):
        user, way_out = "model.kernel=triton", "model.kernel=auto"
    elif any(stage.train.compile or (on_gpu and stage.train.compile is None) for stage in stages):
        user, way_out = "train.compile", "train.compile=false"
    else:
        return
    # These are the places where Triton, and inductor on a CPU, look.
    if on_gpu:
        compiler = os.environ.get("CC") or shutil.which("gcc") or "clang"
    else:
        compiler = os.environ.get("CXX") or ("clang++" if sys.platform == "darwin" else "g++")
    require(
        shutil.which(compiler),
        f"{user} needs a compiler, and there is no {compiler}; install one (apt install build-essential), "
        f"name yours in {'CC' if on_gpu else 'CXX'}, or set {way_out}",
    )
    headers = Path(sysconfig.get_path("include", "posix_prefix"))
    require(
        (headers / "Python.h").exists(),
        f"{user} needs Python's headers, and {headers} has none; install them "
        f"(apt install python{sysconfig.get_python_version()}-dev), or set {way_out}",
    )


@cache
def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """The rate that MFU is a share of: the card's rating if known, else the best of a few matrix products."""
    if device.type == "cuda" and dtype == torch.bfloat16:
        for name, rating in _RATED.items():
            if name in torch.cuda.get_device_name(device):
                return rating * 1e12
    size = 8192 if device.type == "cuda" else 1024
    a = torch.randn(size, size, device=device, dtype=dtype)
    times = []
    for _ in range(6):
        start = time.perf_counter()
        linear(a, a)[0, 0].item()
        times.append(time.perf_counter() - start)
    return 2 * size**3 / min(times)


def peak_memory(device: torch.device) -> int:
    """The most that tensors have taken on a GPU, or the whole process on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "linux":  # there, getrusage starts from the peak of whatever launched this process
        _, _, rest = Path("/proc/self/status").read_bytes().partition(b"VmHWM:")
        return 1024 * int(rest.split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def total_memory(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else psutil.virtual_memory().total


def out_of_memory(error: Exception) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)
