"""`farspan.load`."""

import os
from pathlib import Path

import torch

from farspan.config.load import load_model
from farspan.config.schema import Config
from farspan.model import weights
from farspan.model.decoder import Decoder


def default_device() -> torch.device:
    """This rank's GPU if there is one."""
    return torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else "cpu")


def dtype_of(precision: str, device: torch.device) -> torch.dtype:
    return torch.bfloat16 if precision == "bf16" or (precision == "auto" and device.type == "cuda") else torch.float32


def load(model: str | Path, *overrides: str, device: str | torch.device | None = None) -> Decoder:
    """A run folder, Hugging Face folder or hub id, frozen for inference, on the GPU if there is one.

    Overrides are `model.*` settings and `train.precision`.
    """
    return from_config(load_model(model, overrides), device)


def from_config(config: Config, device: str | torch.device | None = None) -> Decoder:
    place = default_device() if device is None else torch.device(device)
    dtype = dtype_of(config.train.precision, place)
    return weights.build(config.model, weights.pretrained(config.model), place, dtype).requires_grad_(False)
