"""`farspan.load`."""

from pathlib import Path

import torch

from farspan.config.load import load_model
from farspan.config.schema import Config
from farspan.device import default_device, dtype_of
from farspan.model import weights
from farspan.model.decoder import Decoder


def load(model: str | Path, *overrides: str, device: str | torch.device | None = None) -> Decoder:
    """A run folder, Hugging Face folder or hub id, frozen for inference, on the GPU if there is one.

    Overrides are `model.*` settings and `train.precision`.
    """
    return from_config(load_model(model, overrides), device)


def from_config(config: Config, device: str | torch.device | None = None) -> Decoder:
    place = default_device() if device is None else torch.device(device)
    dtype = dtype_of(config.train.precision, place)
    return weights.build(config.model, weights.pretrained(config.model), place, dtype).requires_grad_(False)
