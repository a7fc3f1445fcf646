"""Which device a process computes on, and in which precision."""

import os

import torch


def default_device() -> torch.device:
    """This rank's GPU if there is one."""
    return torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else "cpu")


def dtype_of(precision: str, device: torch.device) -> torch.dtype:
    return torch.bfloat16 if precision == "bf16" or (precision == "auto" and device.type == "cuda") else torch.float32
