"""Which device a process computes on, and in which precision."""

import os
from pathlib import Path

import torch

from farspan import console, launcher
from farspan.errors import UserError, require
from farspan.kernels import cpu

DEVICE_FILES = Path("/dev")  # NVIDIA's driver makes nvidia0, nvidia1, ... there
ON_PURPOSE = f'To use the CPU on purpose, set {launcher.CARDS}=""'


def default_device() -> torch.device:
    """This rank's GPU, or the CPU if it was given none."""
    if torch.cuda.is_available():
        require_cards(max(launcher.local_size(), launcher.local_rank() + 1))
        return torch.device("cuda", launcher.local_rank())
    _check_no_card_is_missed()
    cpu.tune()
    return torch.device("cpu")


def require_cards(ranks: int) -> None:
    """Each rank of a node needs a GPU of its own, unless the node has none."""
    count = torch.cuda.device_count()
    require(
        count == 0 or ranks <= count,
        f"{ranks} ranks on this node need {ranks} GPUs, and it has {count}; start fewer ranks. {ON_PURPOSE}",
    )


def _check_no_card_is_missed() -> None:
    """torch answers a driver that is too old for it as if there were no GPU."""
    hidden = launcher.CARDS in os.environ and not launcher.cards(os.environ[launcher.CARDS])
    if hidden or not any(DEVICE_FILES.glob("nvidia[0-9]*")):
        return
    if torch.version.cuda is None:
        console.warn(f"this machine has a GPU, but torch {torch.__version__} is built for the CPU alone. {ON_PURPOSE}")
        return
    try:
        torch.cuda.init()
    except RuntimeError as error:
        raise UserError(
            f"this machine has a GPU, but torch, built for CUDA {torch.version.cuda}, cannot use it: {error}\n"
            f"Update the driver, or install a torch built for the CUDA version that nvidia-smi shows. {ON_PURPOSE}"
        ) from None


def dtype_of(precision: str, device: torch.device) -> torch.dtype:
    """`auto` is bf16 on a GPU that multiplies it, which is Ampere or newer, and otherwise fp32."""
    if precision == "fp32":
        return torch.float32
    if device.type != "cuda":
        return torch.bfloat16 if precision == "bf16" else torch.float32
    if torch.cuda.get_device_capability(device)[0] >= 8:
        return torch.bfloat16
    require(precision == "auto", f"{torch.cuda.get_device_name(device)} has no bf16; set train.precision=fp32")
    return torch.float32
