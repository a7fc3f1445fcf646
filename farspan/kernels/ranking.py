"""Which back ends can do a kind of layer's work on this machine, and which of them should be fastest."""

from importlib import import_module
from importlib.util import find_spec
from typing import cast, get_args

from farspan.config.model import KernelName
from farspan.errors import require
from farspan.kernels import cudnn, flash, gpu, record
from farspan.kernels.gpu import Workload
from farspan.kernels.mask import Kernel


def candidates(name: str, work: Workload) -> list[str]:
    """The back ends that a value of model.kernel allows, best first. Raises if none can do the work."""
    require(name in get_args(KernelName), f"there is no kernel {name!r}; use one of {', '.join(get_args(KernelName))}")
    if name == "cudnn" and (work.window or work.alibi):  # it is named for the full layers of a hybrid
        name = "auto"
    if name == "auto" and not gpu.major(work.device):
        require(work.device.type == "cpu", f"no fused kernel runs on {work.device}; use model.kernel=reference")
        return ["cpu"]
    if name == "auto":
        able = [one for one in _by_design(work) if not obstacle(one, work)]
        require(
            able,
            f"no fused kernel can run. flash: {obstacle('flash-torch', work)}. triton: {obstacle('triton', work)}. "
            "Short rows can use model.kernel=reference",
        )
        return _by_record(able, work)
    if name == "flash":
        able = [one for one in flash.LIBRARIES if not obstacle(one, work)]
        require(able, f"kernel flash cannot run: {obstacle('flash-torch', work)}")
        return _by_record(able, work)
    # Only when it is named may FlashAttention-3 be fetched from the hub.
    found = flash.limit(name, work) if name == "flash3" else obstacle(name, work)
    require(not found, f"kernel {name} cannot run: {found}")
    return [name]


def _by_design(work: Workload) -> list[str]:
    """The order to expect with no measurement. Never the dense reference.

    FlashAttention-2 uses Ampere's matrix instructions, and so reaches about 60% of a newer card's rate. cuDNN uses
    the newer ones on Hopper and Blackwell. So do our Triton kernels on Hopper, with no spills up to head_dim 128.
    """
    major = gpu.major(work.device)
    order = ["flash4", "flash3"]
    if major == gpu.HOPPER or major in gpu.BLACKWELL:
        order.append("cudnn")
    if major == gpu.HOPPER and work.window and work.head_dim <= 128:
        return [*order, "triton", "flash2", "flash-torch"]
    return [*order, "flash2", "flash-torch", "triton"]


def _by_record(names: list[str], work: Workload) -> list[str]:
    """Those that were timed on this kind of card change places among themselves. The others keep theirs."""
    timed = [name for name in record.read(work).get("order", []) if name in names]
    fastest = iter(timed)
    return [next(fastest) if name in timed else name for name in names]


def obstacle(name: str, work: Workload) -> str | None:
    """Why one back end cannot do the work, with the fix."""
    if name in flash.LIBRARIES:
        return flash.obstacle(name, work)
    if name == "cudnn":
        return cudnn.obstacle(work) or flash.obstacle("flash-torch", work)
    if name == "triton":
        if not find_spec("triton"):
            return "Triton is not installed; run `pip install triton`"
        return import_module("farspan.kernels.triton").obstacle(work)
    if name == "cpu" and work.device.type != "cpu":
        return f"it needs a CPU, not {work.device}; use model.kernel=auto"
    return None


def build(name: str) -> Kernel:
    """One of the `candidates`."""
    if name in flash.LIBRARIES:
        return flash.kernel(name)
    if name == "cudnn":
        return cudnn.kernel(rest=flash.kernel("flash-torch"))
    return cast(Kernel, import_module(f"farspan.kernels.{name}"))


def faster_install(chosen: str, work: Workload) -> str | None:
    """Advice, if this card's own FlashAttention is missing and nothing shows that it would be no faster."""
    best = "flash3" if gpu.major(work.device) == gpu.HOPPER else "flash4"
    if chosen in ("flash3", "flash4") or flash.limit(best, work):
        return None
    installed = not flash.obstacle(best, work)
    if installed or _by_record([best, chosen], work)[0] == chosen:
        return None
    return f"{best} is likely faster on this card: {flash.LIBRARIES[best].install}"
